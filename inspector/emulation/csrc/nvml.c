/* NVML: each GPU's identity and memory. Its sensors are those of an idle GPU, since no kernel runs.
 *
 * `stubs.py` answers NOT_SUPPORTED to every other call. A handle is a GPU's ordinal plus one.
 */
#include <stdio.h>
#include <unistd.h>
#include "emulator.h"
#include "visible.h"

enum { INVALID_ARGUMENT = 2, UNSUPPORTED = 3, NOT_FOUND = 6, INSUFFICIENT_SIZE = 7 };
enum { IDLE_CELSIUS = 30, IDLE_MILLIWATTS = 50000, MEGAHERTZ = 1500 };

/* A program other than Python loads this library alone, and then finds one GPU without details. */
extern struct gpu inspector_gpu __attribute__((weak));
__attribute__((weak)) int inspector_visible_count(void);
__attribute__((weak)) int inspector_memory_of(int device, size_t *free, size_t *total);

static unsigned gpu_count(void) { return inspector_visible_count ? inspector_visible_count() : visible_among(1); }
#define NEEDS(device) \
    if (!inspector_memory_of) return UNSUPPORTED; \
    if (device - 1 >= MAX_GPUS) return INVALID_ARGUMENT

static int text(char *buffer, unsigned size, const char *value) {
    return snprintf(buffer, size, "%s", value) < size ? OK : INSUFFICIENT_SIZE;
}

/* ---- The system ---- */

int nvmlInit(void) { return OK; }
int nvmlInit_v2(void) { return OK; }
int nvmlInitWithFlags(void) { return OK; }
int nvmlShutdown(void) { return OK; }
const char *nvmlErrorString(int error) { return error == OK ? "Success" : "Not supported by the emulated GPU"; }

/* A driver that runs any build of torch for this major version of CUDA. */
#if CUDA_VERSION >= 13000
#define DRIVER "580.65.06"
#else
#define DRIVER "575.51.03"
#endif
int nvmlSystemGetDriverVersion(char *version, unsigned size) { return text(version, size, DRIVER); }
int nvmlSystemGetNVMLVersion(char *version, unsigned size) {
    return text(version, size, CUDA_VERSION >= 13000 ? "13." DRIVER : "12." DRIVER);
}
int nvmlSystemGetCudaDriverVersion(int *version) { *version = CUDA_VERSION; return OK; }
int nvmlSystemGetCudaDriverVersion_v2(int *version) { return nvmlSystemGetCudaDriverVersion(version); }

/* ---- Finding a GPU ---- */

int nvmlDeviceGetCount_v2(unsigned *count) { *count = gpu_count(); return OK; }
int nvmlDeviceGetCount(unsigned *count) { return nvmlDeviceGetCount_v2(count); }

/* The number that CUDA_VISIBLE_DEVICES gives a GPU, or else its ordinal. */
static unsigned index_of(unsigned ordinal) {
    const char *entry = listed_as(ordinal);
    return entry && *entry <= '9' ? atoi(entry) : ordinal;
}

/* Torch asks by the numbers in CUDA_VISIBLE_DEVICES, and scripts often count from 0. Both work. */
int nvmlDeviceGetHandleByIndex_v2(unsigned index, uintptr_t *device) {
    *device = index < gpu_count() ? index + 1 : 0;
    for (unsigned ordinal = 0; ordinal < gpu_count(); ordinal++)
        if (index_of(ordinal) == index) *device = ordinal + 1;
    return *device ? OK : INVALID_ARGUMENT;
}
int nvmlDeviceGetHandleByIndex(unsigned index, uintptr_t *device) { return nvmlDeviceGetHandleByIndex_v2(index, device); }
int nvmlDeviceGetIndex(uintptr_t device, unsigned *index) { *index = index_of(device - 1); return OK; }
int nvmlDeviceGetMinorNumber(uintptr_t device, unsigned *number) { return nvmlDeviceGetIndex(device, number); }

/* As in the device's properties. */
enum { UUID_SIZE = 96 };
static void write_uuid(char *uuid, unsigned ordinal) {
    snprintf(uuid, UUID_SIZE, "GPU-00000000-0000-0000-0000-%012x", ordinal + 1);
}

/* Torch looks for each UUID in CUDA_VISIBLE_DEVICES among these. */
int nvmlDeviceGetUUID(uintptr_t device, char *buffer, unsigned size) {
    char uuid[UUID_SIZE];
    const char *entry = listed_as(device - 1);
    if (entry && *entry > '9') snprintf(uuid, sizeof uuid, "%.*s", (int)strcspn(entry, ","), entry);
    else write_uuid(uuid, device - 1);
    return text(buffer, size, uuid);
}
int nvmlDeviceGetHandleByUUID(const char *wanted, uintptr_t *device) {
    char own[UUID_SIZE], listed[UUID_SIZE];
    for (*device = 1; *device <= gpu_count(); ++*device) {
        write_uuid(own, *device - 1);
        nvmlDeviceGetUUID(*device, listed, sizeof listed);
        if (!strcmp(wanted, own) || !strcmp(wanted, listed)) return OK;
    }
    return NOT_FOUND;
}

/* Each GPU is alone on the bus whose number is its ordinal. */
struct pci { char legacy_id[16]; unsigned domain, bus, device, model, subsystem; char id[32]; };
int nvmlDeviceGetPciInfo_v3(uintptr_t device, struct pci *pci) {
    *pci = (struct pci){.bus = (device - 1) % MAX_GPUS};
    snprintf(pci->legacy_id, sizeof pci->legacy_id, "0000:%02X:00.0", pci->bus);
    snprintf(pci->id, sizeof pci->id, "00000000:%02X:00.0", pci->bus);
    return OK;
}
int nvmlDeviceGetHandleByPciBusId_v2(const char *id, uintptr_t *device) {
    unsigned bus;
    if (sscanf(id, "%*x:%x", &bus) != 1 || bus >= MAX_GPUS) return NOT_FOUND;
    *device = bus + 1;
    return OK;
}

/* ---- What it is ---- */

int nvmlDeviceGetName(uintptr_t device, char *name, unsigned size) {
    NEEDS(device);
    return text(name, size, inspector_gpu.name);
}
int nvmlDeviceGetCudaComputeCapability(uintptr_t device, int *major, int *minor) {
    NEEDS(device);
    *major = inspector_gpu.major;
    *minor = inspector_gpu.minor;
    return OK;
}

/* Expandable segments crash unless these succeed. */
int nvmlDeviceGetGpuFabricInfoV(void) { return OK; }
int nvmlDeviceGetNvLinkRemoteDeviceType(void) { return OK; }
int nvmlDeviceGetNvLinkRemotePciInfo_v2(void) { return OK; }

/* ---- Its memory, all of which is this process's ---- */

struct memory { size_t total, free, used; };
int nvmlDeviceGetMemoryInfo(uintptr_t device, struct memory *memory) {
    NEEDS(device);
    inspector_memory_of(device - 1, &memory->free, &memory->total);
    memory->used = memory->total - memory->free;
    return OK;
}
struct memory_v2 { unsigned version; size_t total, reserved, free, used; };
int nvmlDeviceGetMemoryInfo_v2(uintptr_t device, struct memory_v2 *memory) {
    struct memory plain = {0};
    int status = nvmlDeviceGetMemoryInfo(device, &plain);
    *memory = (struct memory_v2){memory->version, plain.total, 0, plain.free, plain.used};
    return status;
}

static int no_processes(uintptr_t device, unsigned *count) { *count = 0; return OK; }
#define NO_PROCESSES(name) int name(uintptr_t device, unsigned *count) __attribute__((alias("no_processes")));
NO_PROCESSES(nvmlDeviceGetGraphicsRunningProcesses_v2) NO_PROCESSES(nvmlDeviceGetGraphicsRunningProcesses_v3)
NO_PROCESSES(nvmlDeviceGetMPSComputeRunningProcesses_v2) NO_PROCESSES(nvmlDeviceGetMPSComputeRunningProcesses_v3)
NO_PROCESSES(nvmlDeviceGetGraphicsRunningProcesses)
NO_PROCESSES(nvmlDeviceGetComputeRunningProcesses) /* which torch would list when memory runs out */

struct process { unsigned pid; size_t used; unsigned gpu_instance, compute_instance; };
int nvmlDeviceGetComputeRunningProcesses_v3(uintptr_t device, unsigned *count, struct process *processes) {
    struct memory memory;
    unsigned room = *count;
    if (nvmlDeviceGetMemoryInfo(device, &memory)) return no_processes(device, count);
    *count = 1;
    if (!room || !processes) return INSUFFICIENT_SIZE;
    *processes = (struct process){getpid(), memory.used, -1, -1};
    return OK;
}
int nvmlDeviceGetComputeRunningProcesses_v2(uintptr_t device, unsigned *count, struct process *processes) {
    return nvmlDeviceGetComputeRunningProcesses_v3(device, count, processes);
}

/* ---- Its sensors ---- */

int nvmlDeviceGetUtilizationRates(uintptr_t device, unsigned *percent) { percent[0] = percent[1] = 0; return OK; }
int nvmlDeviceGetPowerUsage(uintptr_t device, unsigned *milliwatts) { *milliwatts = IDLE_MILLIWATTS; return OK; }
int nvmlDeviceGetTemperature(uintptr_t device, int sensor, unsigned *celsius) { *celsius = IDLE_CELSIUS; return OK; }
struct temperature { unsigned version, sensor, celsius; };
int nvmlDeviceGetTemperatureV(uintptr_t device, struct temperature *reading) {
    return nvmlDeviceGetTemperature(device, reading->sensor, &reading->celsius);
}
int nvmlDeviceGetClockInfo(uintptr_t device, int clock, unsigned *megahertz) { *megahertz = MEGAHERTZ; return OK; }
int nvmlDeviceGetMaxClockInfo(uintptr_t device, int clock, unsigned *megahertz) {
    return nvmlDeviceGetClockInfo(device, clock, megahertz);
}
