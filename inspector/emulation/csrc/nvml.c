/* What torch asks of NVML. Expandable segments crash without it. */
#include "emulator.h"

int nvmlInit(void) { return OK; }
int nvmlInit_v2(void) { return OK; }
int nvmlShutdown(void) { return OK; }
__attribute__((weak)) int cudaGetDeviceCount(int *count);
int nvmlDeviceGetCount_v2(int *count) { *count = 1; return cudaGetDeviceCount ? cudaGetDeviceCount(count) : OK; }
int nvmlDeviceGetHandleByPciBusId_v2(const char *bus, void **device) { *device = (void *)1; return OK; }
int nvmlDeviceGetGpuFabricInfoV(void) { return OK; }
int nvmlDeviceGetNvLinkRemoteDeviceType(void) { return OK; }
int nvmlDeviceGetNvLinkRemotePciInfo_v2(void) { return OK; }
int nvmlDeviceGetComputeRunningProcesses(void *device, unsigned *count) { *count = 0; return OK; }
int nvmlSystemGetCudaDriverVersion_v2(int *version) { *version = CUDA_VERSION; return OK; }

/* For scripts that log their memory with pynvml. */
__attribute__((weak)) int inspector_memory_of(int device, size_t *free, size_t *total);

int nvmlInitWithFlags(void) { return OK; }
int nvmlDeviceGetHandleByIndex_v2(unsigned index, uintptr_t *device) { *device = index + 1; return OK; }
int nvmlDeviceGetComputeRunningProcesses_v3(void *device, unsigned *count) { *count = 0; return OK; }

struct memory { size_t total, free, used; };
int nvmlDeviceGetMemoryInfo(uintptr_t device, struct memory *memory) {
    enum { UNSUPPORTED = 3 };
    if (!inspector_memory_of || device - 1 >= MAX_GPUS) return UNSUPPORTED;
    inspector_memory_of(device - 1, &memory->free, &memory->total);
    memory->used = memory->total - memory->free;
    return OK;
}
