/* Streams, events and graphs. No kernel is launched, so all work is complete at once. */
#include <driver_types.h>
#include "emulator.h"

int cudaStreamCreate(void **stream) { return inspector_new_handle(stream); }
int cudaStreamCreateWithFlags(void **stream) { return inspector_new_handle(stream); }
int cudaStreamCreateWithPriority(void **stream) { return inspector_new_handle(stream); }
int cudaDeviceGetStreamPriorityRange(int *least, int *most) { *least = 0; *most = -5; return OK; }
int cudaStreamGetPriority(void *stream, int *priority) { *priority = 0; return OK; }
int cudaLaunchHostFunc(void *stream, void (*function)(void *), void *data) { function(data); return OK; }

long inspector_launches;
#define LAUNCH(name) int name(void) { inspector_launches++; return OK; }
LAUNCH(cudaLaunchKernel) LAUNCH(cudaLaunchKernelExC) LAUNCH(cuLaunchKernel) LAUNCH(cuLaunchKernelEx)
LAUNCH(__cudaLaunchKernel) LAUNCH(__cudaLaunchKernel_ptsz)

/* How many of the launches the host has waited for, which delayed_frees.py reads. */
long inspector_awaited_launches;
static long *launches_before(void *event) {
    static long recent[1 << 16];
    return recent + (uintptr_t)event / 256 % (1 << 16);
}
static int await(long launches) {
    if (launches > inspector_awaited_launches) inspector_awaited_launches = launches;
    return OK;
}
int cudaEventRecord(void *event) { *launches_before(event) = inspector_launches; return OK; }
int cudaEventRecordWithFlags(void *event) { return cudaEventRecord(event); }
int cudaEventSynchronize(void *event) { return await(*launches_before(event)); }
int cudaStreamSynchronize(void) { return await(inspector_launches); }
int cudaDeviceSynchronize(void) { return await(inspector_launches); }

int cudaEventCreate(void **event) { return inspector_new_handle(event); }
int cudaEventCreateWithFlags(void **event) { return inspector_new_handle(event); }
int cudaEventElapsedTime(float *ms) { *ms = 0.01f; return OK; } /* tuners divide by it */
int cudaEventElapsedTime_v2(float *ms) { return cudaEventElapsedTime(ms); }

/* While a graph is being captured, every stream but the default one counts as part of it. */
static void *capture;

int cudaStreamBeginCapture(void) { return inspector_new_handle(&capture); }
int cudaStreamEndCapture(void *stream, void **graph) { *graph = capture; capture = NULL; return OK; }
int cudaStreamIsCapturing(void *stream, int *status) {
    *status = stream && capture ? cudaStreamCaptureStatusActive : cudaStreamCaptureStatusNone;
    return OK;
}
int cudaStreamGetCaptureInfo(void *stream, int *status, void **id, void **graph) {
    if (id) *id = capture;
    if (graph) *graph = capture;
    return cudaStreamIsCapturing(stream, status);
}
int cudaStreamGetCaptureInfo_v2(void *stream, int *status, void **id, void **graph) {
    return cudaStreamGetCaptureInfo(stream, status, id, graph);
}
int cudaGraphGetNodes(void *graph, void **nodes, size_t *count) { *count = !nodes; return OK; }
int cudaGraphInstantiate(void **runnable) { return inspector_new_handle(runnable); }
int cudaGraphInstantiateWithFlags(void **runnable) { return inspector_new_handle(runnable); }

/* What nvcc puts around kernels. */
void *__cudaRegisterFatBinary(void) { static void *handle; return &handle; }
#define IGNORED(name) int name(void) { return OK; }
IGNORED(__cudaRegisterFatBinaryEnd) IGNORED(__cudaUnregisterFatBinary) IGNORED(__cudaInitModule)
IGNORED(__cudaRegisterFunction) IGNORED(__cudaRegisterVar) IGNORED(__cudaRegisterManagedVar)
IGNORED(__cudaPushCallConfiguration) IGNORED(__cudaPopCallConfiguration)
IGNORED(__cudaGetKernel)
