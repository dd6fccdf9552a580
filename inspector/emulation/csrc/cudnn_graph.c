/* cuDNN's graph interface, which torch uses for convolutions and attention.
 *
 * The real library ranks its engines and sizes their workspaces for a GPU that is only described to
 * it, so each descriptor here wraps a real one. Plans are ours, because building a real one can
 * compile and load a kernel. If the library cannot plan a graph, as an old one or for a GPU that it
 * has dropped, the graph is "unsized": it gets one engine with no workspace, and its runs are counted.
 */
#include <dlfcn.h>
#include <pthread.h>
#include <stdlib.h>
#include <string.h>
#include "emulator.h"

/* The numbers are cudnn_graph.h's. */
enum { ENGINE = 2, ENGINE_CONFIG = 3, HEURISTIC = 4, PLAN = 5, VARIANT_PACK = 16, DEVICE = 38 };
enum { TYPE_HANDLE = 0, TYPE_INT64 = 3, TYPE_DESCRIPTOR = 15, TYPE_INT32 = 23, TYPE_CHAR = 24 };
enum {
    HEURISTIC_GRAPH = 201, HEURISTIC_RESULTS = 202, HEURISTIC_DEVICE = 204,
    CONFIG_ENGINE = 300, CONFIG_WORKSPACE = 303, PLAN_CONFIG = 401, PLAN_WORKSPACE = 402,
    ENGINE_COUNT = 802, ENGINE_GRAPH = 1300, ENGINE_DEVICE = 1307, DEVICE_JSON = 2702,
};
enum { FIRST_VERSION_WITHOUT_A_DEVICE = 91100 };

struct descriptor {
    void *real;
    int kind, is_unsized;
    int status;        /* of a plan: whether its engine gave a workspace */
    int64_t workspace; /* of a plan */
};

static struct {
    int (*create)(int kind, void **descriptor);
    int (*destroy)(void *descriptor);
    int (*finalize)(void *descriptor);
    int (*set)(void *descriptor, int name, int type, int64_t count, const void *values);
    int (*get)(void *descriptor, int name, int type, int64_t wanted, int64_t *count, void *values);
    void *device; /* NULL if the library cannot plan for it */
} cudnn;

/* This waits for the first graph, so a model without one does not load cuDNN's engines. */
static void describe_device(void) {
    void *library = dlopen("libcudnn.so.9", RTLD_NOW | RTLD_NOLOAD), *device;
    size_t (*version)(void) = library ? dlsym(library, "cudnnGetVersion") : NULL;
    if (!version || version() < FIRST_VERSION_WITHOUT_A_DEVICE) return;
    cudnn.create = dlsym(library, "cudnnBackendCreateDescriptor");
    cudnn.destroy = dlsym(library, "cudnnBackendDestroyDescriptor");
    cudnn.finalize = dlsym(library, "cudnnBackendFinalize");
    cudnn.set = dlsym(library, "cudnnBackendSetAttribute");
    cudnn.get = dlsym(library, "cudnnBackendGetAttribute");
    const char *json = inspector_gpu.cudnn_json;
    if (cudnn.create(DEVICE, &device)) return;
    if (cudnn.set(device, DEVICE_JSON, TYPE_CHAR, strlen(json) + 1, json) || cudnn.finalize(device))
        cudnn.destroy(device);
    else
        cudnn.device = device;
}

int cudnnBackendCreateDescriptor(int kind, struct descriptor **made) {
    static pthread_once_t once = PTHREAD_ONCE_INIT;
    pthread_once(&once, describe_device);
    struct descriptor *self = *made = calloc(1, sizeof *self);
    self->kind = kind;
    if (kind != PLAN && kind != VARIANT_PACK) self->is_unsized = !cudnn.device || cudnn.create(kind, &self->real);
    return OK;
}

int cudnnBackendDestroyDescriptor(struct descriptor *self) {
    if (self && self->real) cudnn.destroy(self->real);
    free(self);
    return OK;
}

static int is_real(struct descriptor *self) { return self->real && !self->is_unsized; }

/* Torch expects some engines to be refused, and tries the next. Any other refusal would end the program. */
static int outcome(struct descriptor *self, int status) {
    if (self->kind == ENGINE || self->kind == ENGINE_CONFIG) return status;
    self->is_unsized |= status != OK;
    return OK;
}

static void **real_ones(struct descriptor **descriptors, int64_t count) {
    void **real = calloc(count, sizeof *real);
    for (int64_t index = 0; index < count; index++) real[index] = descriptors[index]->real;
    return real;
}

int cudnnBackendSetAttribute(struct descriptor *self, int name, int type, int64_t count, void *values) {
    struct descriptor **parts = values;
    if (type == TYPE_DESCRIPTOR)
        for (int64_t index = 0; index < count; index++) self->is_unsized |= parts[index]->is_unsized;
    if (name == PLAN_CONFIG && !self->is_unsized)
        self->status = cudnn.get(parts[0]->real, CONFIG_WORKSPACE, TYPE_INT64, 1, NULL, &self->workspace);
    if (!is_real(self) || type == TYPE_HANDLE) return OK;
    if (type != TYPE_DESCRIPTOR) return outcome(self, cudnn.set(self->real, name, type, count, values));

    /* The description stands in for the handle that would say which GPU the graph is for. */
    int device = name == HEURISTIC_GRAPH ? HEURISTIC_DEVICE : name == ENGINE_GRAPH ? ENGINE_DEVICE : 0;
    int status = device ? cudnn.set(self->real, device, TYPE_DESCRIPTOR, 1, &cudnn.device) : OK;
    void **real = real_ones(parts, count);
    if (status == OK) status = cudnn.set(self->real, name, type, count, real);
    free(real);
    return outcome(self, status);
}

int cudnnBackendFinalize(struct descriptor *self) {
    return is_real(self) ? outcome(self, cudnn.finalize(self->real)) : self->status;
}

/* The answers for what has nothing real behind it: one engine, with no knobs and no notes. */
static int get_ours(struct descriptor *self, int name, int type, int64_t wanted, int64_t *count, void *values) {
    int is_number = type == TYPE_INT64 || type == TYPE_INT32;
    int has_one = is_number || name == HEURISTIC_RESULTS || name == CONFIG_ENGINE;
    if (count) *count = has_one;
    if (wanted < 1 || !values) return OK;
    if (type == TYPE_INT64) *(int64_t *)values = name == PLAN_WORKSPACE ? self->workspace : name == ENGINE_COUNT;
    if (type == TYPE_INT32) *(int32_t *)values = 0;
    if (type == TYPE_CHAR) *(char *)values = 0;
    if (type == TYPE_DESCRIPTOR && has_one) (*(struct descriptor **)values)->is_unsized = 1;
    return OK;
}

int cudnnBackendGetAttribute(struct descriptor *self, int name, int type, int64_t wanted, int64_t *count, void *values) {
    if (!is_real(self)) return get_ours(self, name, type, wanted, count, values);
    void **real = type == TYPE_DESCRIPTOR && values ? real_ones(values, wanted) : NULL;
    int status = cudnn.get(self->real, name, type, wanted, count, real ? (void *)real : values);
    free(real);
    if (name == HEURISTIC_RESULTS && (status != OK || (count && !*count))) {
        self->is_unsized = 1;
        return get_ours(self, name, type, wanted, count, values);
    }
    return status;
}

/* Torch keeps its plans, so a workspace is asked for once and used many times. */
int cudnnBackendExecute(void *handle, struct descriptor *plan) {
    inspector_unsized_calls += plan->is_unsized;
    return OK;
}
