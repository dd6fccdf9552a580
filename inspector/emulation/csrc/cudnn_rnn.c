/* cuDNN's recurrent layers: where each weight lies in their one buffer, and what else they take. */
#include <stdlib.h>
#include <string.h>
#include "emulator.h"

enum { DATA_FLOAT = 0, DATA_DOUBLE = 1, CELL_LSTM = 2, CELL_GRU = 3, PROJECTION = 8, TRAINING = 1, PADDED = 1 };

struct tensor { int type, rows, columns; };
struct rnn { int type, gates, directions, layers; size_t input, hidden, output; int is_padded, drops; };
struct sequences { size_t length, batch, tokens; };
struct dropout { float probability; };

int cudnnCreateTensorDescriptor(void **tensor) { *tensor = calloc(1, sizeof(struct tensor)); return OK; }
int cudnnDestroyTensorDescriptor(void *tensor) { free(tensor); return OK; }
int cudnnCreateRNNDescriptor(void **rnn) { *rnn = calloc(1, sizeof(struct rnn)); return OK; }
int cudnnDestroyRNNDescriptor(void *rnn) { free(rnn); return OK; }
int cudnnCreateRNNDataDescriptor(void **data) { *data = calloc(1, sizeof(struct sequences)); return OK; }
int cudnnDestroyRNNDataDescriptor(void *data) { free(data); return OK; }
int cudnnCreateDropoutDescriptor(void **dropout) { *dropout = calloc(1, sizeof(struct dropout)); return OK; }
int cudnnDestroyDropoutDescriptor(void *dropout) { free(dropout); return OK; }

int cudnnSetDropoutDescriptor(struct dropout *dropout, void *handle, float probability) {
    dropout->probability = probability;
    return OK;
}
int cudnnRestoreDropoutDescriptor(struct dropout *dropout, void *handle, float probability) {
    return cudnnSetDropoutDescriptor(dropout, handle, probability);
}

/* The generators' states are left out. They are a few MiB for the whole process, whatever its layers. */
int cudnnDropoutGetStatesSize(void *handle, size_t *size) { *size = 0; return OK; }

int cudnnSetRNNDataDescriptor(struct sequences *data, int type, int layout, int length, int batch, int width,
                              const int *lengths) {
    *data = (struct sequences){length, batch, 0};
    while (batch--) data->tokens += lengths[batch];
    return OK;
}

int cudnnGetTensorNdDescriptor(struct tensor *tensor, int wanted, int *type, int *rank, int *sizes, int *strides) {
    *type = tensor->type;
    *rank = 3;
    memcpy(sizes, (int[]){1, tensor->rows, tensor->columns}, 3 * sizeof(int));
    memcpy(strides, (int[]){tensor->rows * tensor->columns, tensor->columns, 1}, 3 * sizeof(int));
    return OK;
}

int cudnnSetRNNDescriptor_v8(struct rnn *rnn, int algorithm, int cell, int bias, int is_bidirectional,
                             int input_mode, int type, int precision, int math, int input, int hidden,
                             int projection, int layers, struct dropout *dropout, unsigned flags) {
    int gates = cell == CELL_LSTM ? 4 : cell == CELL_GRU ? 3 : 1;
    *rnn = (struct rnn){type, gates, 1 + is_bidirectional, layers, input, hidden, projection ? projection : hidden,
                        flags & PADDED, dropout && dropout->probability > 0};
    return OK;
}

static size_t element_bytes(struct rnn *rnn) { return rnn->type == DATA_DOUBLE ? 8 : rnn->type == DATA_FLOAT ? 4 : 2; }

/* Each direction of a layer is a "layer" here. It has the input's matrices, the state's, the
 * projection if there is one, and then the biases. */
static size_t input_width(struct rnn *rnn, int layer) {
    return layer < rnn->directions ? rnn->input : rnn->directions * rnn->output;
}
static size_t gate_elements(struct rnn *rnn, int layer) {
    return rnn->gates * rnn->hidden * (input_width(rnn, layer) + rnn->output);
}
static size_t matrix_elements(struct rnn *rnn, int layer) {
    return gate_elements(rnn, layer) + (rnn->output == rnn->hidden ? 0 : rnn->output * rnn->hidden);
}
static size_t elements_before(struct rnn *rnn, int layer) {
    size_t count = 0;
    while (layer--) count += matrix_elements(rnn, layer) + 2 * rnn->gates * rnn->hidden;
    return count;
}

int cudnnGetRNNWeightSpaceSize(void *handle, struct rnn *rnn, size_t *size) {
    *size = elements_before(rnn, rnn->layers * rnn->directions) * element_bytes(rnn);
    return OK;
}

int cudnnGetRNNWeightParams(void *handle, struct rnn *rnn, int layer, size_t size, char *weights, int number,
                            struct tensor *matrix, char **matrix_start, struct tensor *bias, char **bias_start) {
    char *start = weights + elements_before(rnn, layer) * element_bytes(rnn);
    size_t width = input_width(rnn, layer), offset = number * rnn->hidden * width;
    struct tensor shape = {rnn->type, rnn->hidden, width};
    if (number == PROJECTION) {
        offset = gate_elements(rnn, layer);
        shape = (struct tensor){rnn->type, rnn->output, rnn->hidden};
    } else if (number >= rnn->gates) {
        offset = rnn->hidden * (rnn->gates * width + (number - rnn->gates) * rnn->output);
        shape.columns = rnn->output;
    }
    if (matrix) *matrix = shape;
    if (matrix_start) *matrix_start = start + offset * element_bytes(rnn);
    if (bias) *bias = (struct tensor){rnn->type, rnn->hidden, 1};
    if (bias_start) *bias_start = start + (matrix_elements(rnn, layer) + number * rnn->hidden) * element_bytes(rnn);
    return OK;
}

/* ---- The reserve, which backward reads, and the workspace, which lasts for one call.
 *
 * The real library needs a GPU to finish its answer. These formulas follow the sizes that cuDNN 9.24
 * has worked out by then, and round up: tests/emulation/test_cudnn_rnn.py compares them. ---- */

static size_t larger(size_t a, size_t b) { return a > b ? a : b; }

static size_t reserve_bytes(struct rnn *rnn, struct sequences *data) {
    size_t layers = rnn->layers, tokens = rnn->directions * data->tokens;
    size_t positions = rnn->directions * data->length * data->batch;
    /* A layer keeps its gates and states, and its output unless that is the last, which torch keeps. */
    size_t vectors = rnn->gates == 4 ? 6 : rnn->gates == 3 ? 7 : 2;
    size_t width = (vectors * layers - 1) * rnn->hidden;
    if (rnn->output != rnn->hidden) width += layers * (rnn->hidden + rnn->output);
    size_t masks = rnn->drops * (layers - 1) * rnn->directions * (positions * rnn->output / 8 + 256);
    return tokens * width * element_bytes(rnn) + masks + 4096;
}

static size_t workspace_bytes(struct rnn *rnn, struct sequences *data, int is_training) {
    enum { STEPS_AT_ONCE = 256, BYTES_A_LAYER = 8 << 20 };
    size_t hidden = rnn->hidden, directions = rnn->directions, layers = directions * rnn->layers;
    size_t tokens = data->tokens, widest = larger(rnn->input, hidden);
    /* Sequences that are not packed are copied, in and out. */
    size_t copies = rnn->is_padded * (rnn->input + directions * rnn->output);
    size_t projected = rnn->output == hidden ? 0 : directions * hidden;
    size_t forward = tokens * (copies + projected), backward = tokens * (2 * copies + projected);
    if (directions == 1) {
        size_t steps = data->length < STEPS_AT_ONCE ? data->length : STEPS_AT_ONCE;
        forward += (steps * data->batch * rnn->gates + tokens * rnn->drops) * hidden;
        backward += tokens * (widest + (layers == 1) * hidden);
    } else {
        forward += 2 * tokens * (rnn->gates + 2) * hidden;
        backward += 2 * tokens * (2 * widest + (rnn->layers == 1 ? 1 : 2) * hidden);
    }
    size_t states = ((2 * rnn->gates + 2 + 4 * rnn->is_padded) * layers + 8 * is_training) * data->batch * hidden;
    size_t weights = elements_before(rnn, layers) + 256 * layers * hidden;
    size_t elements = larger(forward, is_training * backward) + states + weights;
    return elements * element_bytes(rnn) + layers * BYTES_A_LAYER + 8 * (data->batch + data->length) + 4096;
}

int cudnnGetRNNTempSpaceSizes(void *handle, struct rnn *rnn, int mode, struct sequences *data, size_t *workspace,
                              size_t *reserve) {
    inspector_unsized_calls++;
    *workspace = workspace_bytes(rnn, data, mode == TRAINING);
    if (reserve) *reserve = mode == TRAINING ? reserve_bytes(rnn, data) : 0;
    return OK;
}
