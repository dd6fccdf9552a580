/* cuDNN's older interface, which the real library answers only for a real GPU. */
#include "emulator.h"

/* Torch keeps its algorithms, so a workspace is asked for once and used many times. */
#define UNSIZED(name) int name(void) { inspector_unsized_calls++; return OK; }
UNSIZED(cudnnConvolutionForward)
UNSIZED(cudnnConvolutionBackwardData)
UNSIZED(cudnnConvolutionBackwardFilter)

const char *cudnnGetErrorString(void) { return "not supported by the emulated GPU"; }
void cudnnGetLastErrorString(char *text, size_t size) { if (size) *text = 0; }
int cudnnGetStream(void *handle, void **stream) { *stream = NULL; return OK; }

/* ---- Convolutions under TORCH_CUDNN_V8_API_DISABLED: one algorithm, with no workspace ---- */

struct algorithm { int number, status; float ms; size_t bytes; int is_deterministic, math, reserved[3]; };

static int one_algorithm(int *returned, struct algorithm *found) {
    *found = (struct algorithm){.number = 1, .is_deterministic = 1};
    *returned = 1;
    return OK;
}
#define ALGORITHMS(direction) \
    int cudnnGetConvolution##direction##Algorithm_v7( \
        void *handle, void *a, void *b, void *c, void *d, int wanted, int *returned, void *found) { \
        return one_algorithm(returned, found); } \
    int cudnnFindConvolution##direction##AlgorithmEx( \
        void *handle, void *a, void *b, void *c, void *d, void *e, void *f, void *g, int wanted, \
        int *returned, void *found) { return one_algorithm(returned, found); }
ALGORITHMS(Forward)
ALGORITHMS(BackwardData)
ALGORITHMS(BackwardFilter)

/* ---- Batch norm. It has no reserve unless an activation is fused in, which torch never asks for.
 * It has no workspace either, but for 1 to 3 MiB of partial sums with channels last. ---- */

int cudnnGetBatchNormalizationTrainingExReserveSpaceSize(void *handle, int mode, int fused, void *activation, void *x,
                                                         size_t *size) { *size = 0; return OK; }
int cudnnGetBatchNormalizationForwardTrainingExWorkspaceSize(
    void *handle, int mode, int fused, void *x, void *z, void *y, void *scale, void *activation,
    size_t *size) { *size = 0; return OK; }
int cudnnGetBatchNormalizationBackwardExWorkspaceSize(
    void *handle, int mode, int fused, void *x, void *y, void *dy, void *dz, void *dx, void *scale,
    void *activation, size_t *size) { *size = 0; return OK; }
