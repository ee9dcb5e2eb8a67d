/* The GPUs, their contexts, and the look-up of functions. */
#include "driver.h"

#include <stdio.h>

struct gpu gpus[GPUS] = {
    {.name = "Stand-in with dma-buf", .has_gpudirect = true, .has_dma_buf = true, .orders_writes = true},
    {.name = "Stand-in that needs flushes", .has_gpudirect = true, .has_dma_buf = true, .can_flush = true},
    {.name = "Stand-in with no dma-buf", .has_gpudirect = true, .orders_writes = true},
    {.name = "Stand-in with no GPUDirect"},
    {.name = "Stand-in that cannot flush", .has_gpudirect = true, .has_dma_buf = true},
};

pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
pthread_cond_t changed = PTHREAD_COND_INITIALIZER;

static __thread CUcontext stack[16];
static __thread int depth;

void violation(const char *rule) {
    fprintf(stderr, "the stand-in for CUDA: %s\n", rule);
    abort();
}

CUcontext current_context(void) { return depth ? stack[depth - 1] : NULL; }

EXPORTED CUresult cuInit(unsigned flags) { return flags ? CUDA_ERROR_INVALID_VALUE : CUDA_SUCCESS; }

EXPORTED CUresult cuGetErrorString(CUresult error, const char **text) {
    *text = error == CUDA_ERROR_OUT_OF_MEMORY ? "out of memory" : "the stand-in refuses";
    return CUDA_SUCCESS;
}

EXPORTED CUresult cuDeviceGetCount(int *count) {
    *count = GPUS;
    return CUDA_SUCCESS;
}

/* A device's handle need not be its ordinal. */
enum { FIRST_HANDLE = 100 };

static struct gpu *gpu_of(CUdevice device) {
    if (device < FIRST_HANDLE || device >= FIRST_HANDLE + GPUS) violation("that is no device's handle");
    return &gpus[device - FIRST_HANDLE];
}

EXPORTED CUresult cuDeviceGet(CUdevice *device, int ordinal) {
    *device = FIRST_HANDLE + ordinal;
    return ordinal >= 0 && ordinal < GPUS ? CUDA_SUCCESS : CUDA_ERROR_INVALID_DEVICE;
}

EXPORTED CUresult cuDeviceGetName(char *name, int len, CUdevice device) {
    snprintf(name, len, "%s", gpu_of(device)->name);
    return CUDA_SUCCESS;
}

/* Each claims the place of the host bridge, which every machine with PCI has. */
EXPORTED CUresult cuDeviceGetPCIBusId(char *address, int len, CUdevice device) {
    gpu_of(device);
    snprintf(address, len, "0000:00:00.0");
    return CUDA_SUCCESS;
}

EXPORTED CUresult cuDeviceGetAttribute(int *value, CUdevice_attribute attribute, CUdevice device) {
    struct gpu *gpu = gpu_of(device);
    switch (attribute) {
    case CU_DEVICE_ATTRIBUTE_MAX_PITCH: *value = 0x7fffffff; break;
    case CU_DEVICE_ATTRIBUTE_GPU_DIRECT_RDMA_SUPPORTED: *value = gpu->has_gpudirect; break;
    case CU_DEVICE_ATTRIBUTE_DMA_BUF_SUPPORTED: *value = gpu->has_dma_buf; break;
    case CU_DEVICE_ATTRIBUTE_GPU_DIRECT_RDMA_FLUSH_WRITES_OPTIONS:
        *value = gpu->can_flush ? CU_FLUSH_GPU_DIRECT_RDMA_WRITES_OPTION_HOST : 0;
        break;
    case CU_DEVICE_ATTRIBUTE_GPU_DIRECT_RDMA_WRITES_ORDERING:
        *value = gpu->orders_writes ? CU_GPU_DIRECT_RDMA_WRITES_ORDERING_OWNER : CU_GPU_DIRECT_RDMA_WRITES_ORDERING_NONE;
        break;
    default: return CUDA_ERROR_INVALID_VALUE;
    }
    return CUDA_SUCCESS;
}

static CUcontext new_context(struct gpu *gpu) {
    CUcontext context = calloc(1, sizeof *context);
    context->gpu = gpu;
    context->default_stream = new_stream(context);
    return context;
}

EXPORTED CUresult cuDevicePrimaryCtxRetain(CUcontext *context, CUdevice device) {
    LOCKED;
    struct gpu *gpu = gpu_of(device);
    if (!gpu->primary) gpu->primary = new_context(gpu);
    gpu->retains++;
    *context = gpu->primary;
    return CUDA_SUCCESS;
}

EXPORTED CUresult cuDevicePrimaryCtxRelease(CUdevice device) {
    LOCKED;
    if (!gpu_of(device)->retains--) violation("a primary context was released more often than it was retained");
    return CUDA_SUCCESS;
}

EXPORTED CUresult cuDevicePrimaryCtxGetState(CUdevice device, unsigned *flags, int *is_active) {
    LOCKED;
    *flags = 0;
    *is_active = gpu_of(device)->retains > 0;
    return CUDA_SUCCESS;
}

EXPORTED CUresult cuCtxPushCurrent(CUcontext context) {
    if (!context) return CUDA_ERROR_INVALID_CONTEXT;
    if (depth == 16) violation("contexts are pushed and never popped");
    stack[depth++] = context;
    return CUDA_SUCCESS;
}

/* The newest header no longer declares this version, which every driver has. */
EXPORTED CUresult cuCtxCreate_v2(CUcontext *context, unsigned flags, CUdevice device) {
    *context = new_context(gpu_of(device));
    return flags ? CUDA_ERROR_INVALID_VALUE : cuCtxPushCurrent(*context);
}

EXPORTED CUresult cuCtxPopCurrent(CUcontext *context) {
    NEEDS_CONTEXT;
    *context = stack[--depth];
    return CUDA_SUCCESS;
}

EXPORTED CUresult cuCtxGetCurrent(CUcontext *context) {
    *context = current_context();
    return CUDA_SUCCESS;
}

/* The conditional has the compiler check each function against the type of its version. */
#define VERSIONED(name, version, function) {#name, version, (void *)(true ? function : (PFN_##name##_v##version)0)}
#define FUNCTION(name, version) {#name, version, (void *)(true ? name : (PFN_##name##_v##version)0)}

static const struct {
    const char *name;
    int version;
    void *function;
} functions[] = {
    FUNCTION(cuInit, 2000),
    FUNCTION(cuGetErrorString, 6000),
    FUNCTION(cuDeviceGetCount, 2000),
    FUNCTION(cuDeviceGet, 2000),
    FUNCTION(cuDeviceGetName, 2000),
    FUNCTION(cuDeviceGetPCIBusId, 4010),
    FUNCTION(cuDeviceGetAttribute, 2000),
    FUNCTION(cuDevicePrimaryCtxRetain, 7000),
    FUNCTION(cuDevicePrimaryCtxRelease, 11000),
    FUNCTION(cuDevicePrimaryCtxGetState, 7000),
    FUNCTION(cuCtxGetCurrent, 4000),
    FUNCTION(cuCtxPushCurrent, 4000),
    FUNCTION(cuCtxPopCurrent, 4000),
    FUNCTION(cuThreadExchangeStreamCaptureMode, 10010),
    FUNCTION(cuPointerGetAttributes, 7000),
    FUNCTION(cuPointerSetAttribute, 6000),
    FUNCTION(cuMemAlloc, 3020),
    FUNCTION(cuMemFree, 3020),
    FUNCTION(cuMemsetD8Async, 3020),
    FUNCTION(cuMemHostRegister, 6050),
    FUNCTION(cuMemHostUnregister, 4000),
    FUNCTION(cuMemcpyAsync, 4000),
    FUNCTION(cuMemcpy2DAsync, 3020),
    VERSIONED(cuMemcpyBatchAsync, 12080, copy_batch_12080),
    FUNCTION(cuStreamCreate, 2000),
    FUNCTION(cuStreamDestroy, 4000),
    FUNCTION(cuStreamSynchronize, 2000),
    FUNCTION(cuStreamWaitEvent, 3020),
    FUNCTION(cuStreamGetCtx, 9020),
    FUNCTION(cuStreamIsCapturing, 10000),
    FUNCTION(cuEventCreate, 2000),
    FUNCTION(cuEventRecord, 2000),
    FUNCTION(cuEventQuery, 2000),
    FUNCTION(cuEventDestroy, 4000),
    FUNCTION(cuFlushGPUDirectRDMAWrites, 11030),
    FUNCTION(cuMemGetHandleForAddressRange, 11070),
};

#undef cuGetProcAddress
EXPORTED CUresult cuGetProcAddress(const char *name, void **function, int version, cuuint64_t flags) {
    const char *lacking = getenv("STAND_IN_LACKS");
    *function = NULL;
    if (flags != CU_GET_PROC_ADDRESS_LEGACY_STREAM) violation("a stream of 0 must mean the legacy one");
    if (lacking && strstr(lacking, name)) return CUDA_ERROR_NOT_FOUND;
    for (size_t i = 0; i < sizeof functions / sizeof *functions; i++) {
        if (!strcmp(name, functions[i].name) && version == functions[i].version) *function = functions[i].function;
    }
    return *function ? CUDA_SUCCESS : CUDA_ERROR_NOT_FOUND;
}

/* The rest is for tests. */

EXPORTED void stand_in_hold(int ordinal, bool is_held) {
    LOCKED;
    gpus[ordinal].is_held = is_held;
    pthread_cond_broadcast(&changed);
}

EXPORTED void stand_in_fail_copy(int ordinal, unsigned number) {
    LOCKED;
    gpus[ordinal].failing_copy = number;
}

/* The copies that have been queued and not made. */
EXPORTED unsigned stand_in_queued(int ordinal) {
    LOCKED;
    return gpus[ordinal].queued;
}

EXPORTED unsigned stand_in_unpinned_copies(int ordinal) {
    LOCKED;
    return gpus[ordinal].unpinned_copies;
}
