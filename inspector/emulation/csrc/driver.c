/* The driver's interface, which Triton and torch's run-time compiler call directly. */
#define _GNU_SOURCE
#include <dlfcn.h>
#include "emulator.h"

int cudaGetDeviceCount(int *count);
int cudaDeviceGetAttribute(int *value, int attribute);
const char *cudaGetErrorString(int error);

static int succeed(void) { return OK; }

int cuGetProcAddress(const char *name, void **function) {
    /* By our own handle, so that a name which we lack never leads to another library. */
    *function = dlsym(dlopen("libcuda.so.1", RTLD_NOW | RTLD_NOLOAD), name);
    if (!*function) *function = succeed;
    return OK;
}
int cuGetProcAddress_v2(const char *name, void **function, int version, long flags, int *status) {
    if (status) *status = OK;
    return cuGetProcAddress(name, function);
}
int cudaGetDriverEntryPoint(const char *name, void **function, long flags, int *status) {
    return cuGetProcAddress_v2(name, function, CUDA_VERSION, flags, status);
}
int cudaGetDriverEntryPointByVersion(const char *name, void **function, int version, long flags, int *status) {
    return cuGetProcAddress_v2(name, function, version, flags, status);
}

/* A library with its own copy of the runtime asks for this, and then reports that it has no GPU. */
int cuGetExportTable(void) { return NOT_SUPPORTED; }

int cuGetErrorString(int error, const char **text) { *text = cudaGetErrorString(error); return OK; }
int cuGetErrorName(int error, const char **text) { return cuGetErrorString(error, text); }
int cuDriverGetVersion(int *version) { *version = CUDA_VERSION; return OK; }
int cuDeviceGetCount(int *count) { return cudaGetDeviceCount(count); }
int cuDeviceGet(int *device, int ordinal) { *device = ordinal; return OK; }
int cuDeviceGetAttribute(int *value, int attribute) { return cudaDeviceGetAttribute(value, attribute); }
int cuDevicePrimaryCtxGetState(int device, unsigned *flags, int *active) { *flags = 0; *active = 1; return OK; }
int cuCtxGetCurrent(void **context) { static int only; *context = &only; return OK; }
int cuDevicePrimaryCtxRetain(void **context) { return cuCtxGetCurrent(context); }
int cuCtxGetDevice(int *device) { return cuDeviceGet(device, inspector_current_device); }
int cuPointerGetAttribute(void **value, int attribute, void *address) { *value = address; return OK; }

int cuModuleLoad(void **module) { return inspector_new_handle(module); }
int cuModuleLoadData(void **module) { return inspector_new_handle(module); }
int cuModuleGetFunction(void **function) { return inspector_new_handle(function); }
int cuFuncGetAttribute(int *value, int attribute) {
    enum { MAX_THREADS = 0 };
    *value = attribute == MAX_THREADS ? 1024 : 0;
    return OK;
}

/* The profiler goes on without CUPTI. */
enum { CUPTI_NOT_INITIALIZED = 15 };
int cuptiGetVersion(void) { return CUPTI_NOT_INITIALIZED; }
int cuptiSubscribe(void) { return CUPTI_NOT_INITIALIZED; }
