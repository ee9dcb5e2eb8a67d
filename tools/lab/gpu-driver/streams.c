/* Streams, each with a thread that does its work late, and events. */
#include "driver.h"

#include <signal.h>
#include <unistd.h>

enum { LONGEST_DELAY_US = 600 };

struct work {
    struct work *next;
    /* A copy, if it has bytes. */
    CUdeviceptr to, from;
    size_t len;
    int value;
    /* One recording of an event, which this work is, or waits for. */
    CUevent event;
    unsigned recording;
    bool waits;
    CUhostFn function;
    void *argument;
};

struct CUstream_st {
    CUcontext context;
    struct work *first, **end;
    bool is_destroyed, is_capturing;
};

struct CUevent_st {
    CUcontext context;
    /* The work that names it, and the numbers of its last recording and of the last that has happened. */
    unsigned pending, recorded, reached;
    bool is_destroyed;
};

static __thread CUstreamCaptureMode capture_mode = CU_STREAM_CAPTURE_MODE_GLOBAL;
static bool is_any_capturing, is_capture_spoilt;

static void free_if_unused(CUevent event) {
    if (event->is_destroyed && !event->pending) free(event);
}

static void *serve(void *argument) {
    CUstream stream = argument;
    struct gpu *gpu = stream->context->gpu;
    unsigned seed = 1;
    bool follows_copy = false;
    LOCKED;
    while (stream->first || !stream->is_destroyed) {
        struct work *work = stream->first;
        bool must_wait = work && work->waits && work->event->reached < work->recording;
        if (!work || must_wait || (work->len && gpu->is_held && stream != stream->context->default_stream)) {
            pthread_cond_wait(&changed, &lock);
            continue;
        }
        if (work->function || (work->len && (!follows_copy || rand_r(&seed) % 64 == 0))) {
            pthread_mutex_unlock(&lock);
            if (work->function) work->function(work->argument);
            else usleep(rand_r(&seed) % LONGEST_DELAY_US);
            pthread_mutex_lock(&lock);
        }
        move_bytes(work->to, work->from, work->len, work->value);
        follows_copy = work->len > 0;
        gpu->queued -= follows_copy;
        if (work->event) {
            if (work->event->reached < work->recording) work->event->reached = work->recording;
            if (--work->event->pending) pthread_cond_broadcast(&changed);
            free_if_unused(work->event);
        }
        if (!(stream->first = work->next)) {
            stream->end = &stream->first;
            pthread_cond_broadcast(&changed);
        }
        free(work);
    }
    free(stream);
    return NULL;
}

CUstream new_stream(CUcontext context) {
    CUstream stream = calloc(1, sizeof *stream);
    *stream = (struct CUstream_st){.context = context, .end = &stream->first};
    sigset_t all, before;
    sigfillset(&all);
    sigdelset(&all, SIGSEGV);
    pthread_sigmask(SIG_BLOCK, &all, &before);
    pthread_t thread;
    if (pthread_create(&thread, NULL, serve, stream)) violation("the host has no thread for a stream");
    pthread_detach(thread);
    pthread_sigmask(SIG_SETMASK, &before, NULL);
    return stream;
}

/* Handles up to 2 are the default streams. */
static CUstream resolve(CUstream stream) { return (size_t)stream > 2 ? stream : current_context()->default_stream; }

static CUresult queue(CUstream given, struct work work) {
    NEEDS_CONTEXT;
    LOCKED;
    CUstream stream = resolve(given);
    struct gpu *gpu = stream->context->gpu;
    if (stream->context != current_context()) violation("a stream was used outside its context");
    if (work.event && !work.waits && work.event->context != stream->context) return CUDA_ERROR_INVALID_HANDLE;
    if (work.len && gpu->failing_copy && !--gpu->failing_copy) return CUDA_ERROR_UNKNOWN;
    gpu->queued += work.len > 0;
    gpu->unpinned_copies += work.from && (is_pageable(work.from) || is_pageable(work.to));
    if (work.event) {
        work.event->pending++;
        work.recording = work.waits ? work.event->recorded : ++work.event->recorded;
    }
    if (!stream->first) pthread_cond_broadcast(&changed);
    *stream->end = memcpy(malloc(sizeof work), &work, sizeof work);
    stream->end = &(*stream->end)->next;
    return CUDA_SUCCESS;
}

EXPORTED CUresult cuStreamCreate(CUstream *stream, unsigned flags) {
    NEEDS_CONTEXT;
    if (flags != CU_STREAM_NON_BLOCKING) violation("that stream would wait behind the program's default one");
    *stream = new_stream(current_context());
    return CUDA_SUCCESS;
}

EXPORTED CUresult cuStreamDestroy(CUstream stream) {
    LOCKED;
    stream->is_destroyed = true;
    pthread_cond_broadcast(&changed);
    return CUDA_SUCCESS;
}

EXPORTED CUresult cuStreamSynchronize(CUstream stream) {
    NEEDS_CONTEXT;
    LOCKED;
    while (resolve(stream)->first) pthread_cond_wait(&changed, &lock);
    return CUDA_SUCCESS;
}

EXPORTED CUresult cuCtxSynchronize(void) {
    NEEDS_CONTEXT;
    LOCKED;
    while (current_context()->gpu->queued) pthread_cond_wait(&changed, &lock);
    return CUDA_SUCCESS;
}

EXPORTED CUresult cuStreamGetCtx(CUstream stream, CUcontext *context) {
    if ((size_t)stream <= 2) NEEDS_CONTEXT;
    *context = resolve(stream)->context;
    return CUDA_SUCCESS;
}

EXPORTED CUresult cuMemcpyAsync(CUdeviceptr to, CUdeviceptr from, size_t len, CUstream stream) {
    return queue(stream, (struct work){.to = to, .from = from, .len = len});
}

EXPORTED CUresult cuMemcpy(CUdeviceptr to, CUdeviceptr from, size_t len) {
    NEEDS_CONTEXT;
    /* It adds no delay, so that a test looks at the memory as early as a kernel could. */
    cuStreamSynchronize(NULL);
    LOCKED;
    move_bytes(to, from, len, 0);
    return CUDA_SUCCESS;
}

EXPORTED CUresult cuMemsetD8Async(CUdeviceptr to, unsigned char value, size_t len, CUstream stream) {
    return queue(stream, (struct work){.to = to, .len = len, .value = value});
}

EXPORTED CUresult cuMemcpy2DAsync(const CUDA_MEMCPY2D *copy, CUstream stream) {
    bool is_unified = copy->srcMemoryType == CU_MEMORYTYPE_UNIFIED && copy->dstMemoryType == CU_MEMORYTYPE_UNIFIED;
    if (!is_unified || copy->srcPitch < copy->WidthInBytes || copy->dstPitch < copy->WidthInBytes) return CUDA_ERROR_INVALID_VALUE;
    CUresult result = CUDA_SUCCESS;
    for (size_t row = copy->Height; !result && row--;) {
        CUdeviceptr to = copy->dstDevice + row * copy->dstPitch, from = copy->srcDevice + row * copy->srcPitch;
        result = cuMemcpyAsync(to, from, copy->WidthInBytes, stream);
    }
    return result;
}

/* It takes the odd entries first, and each half from its end. */
CUresult copy_batch_12080(CUdeviceptr *to, CUdeviceptr *from, size_t *lens, size_t count, CUmemcpyAttributes *attributes,
                          size_t *firsts, size_t attribute_count, size_t *failed, CUstream stream) {
    bool has_attributes = attribute_count == 1 && !firsts[0] && attributes->srcAccessOrder == CU_MEMCPY_SRC_ACCESS_ORDER_STREAM;
    CUresult result = stream && count && has_attributes ? CUDA_SUCCESS : CUDA_ERROR_INVALID_VALUE;
    for (size_t parity = 2; parity--;) {
        for (size_t index = count; !result && index--;) {
            if (index % 2 == parity) result = cuMemcpyAsync(to[index], from[index], lens[*failed = index], stream);
        }
    }
    return result;
}

EXPORTED CUresult cuLaunchHostFunc(CUstream stream, CUhostFn function, void *argument) {
    return queue(stream, (struct work){.function = function, .argument = argument});
}

EXPORTED CUresult cuEventCreate(CUevent *event, unsigned flags) {
    NEEDS_CONTEXT;
    *event = calloc(1, sizeof **event);
    (*event)->context = current_context();
    return flags & ~CU_EVENT_DISABLE_TIMING ? CUDA_ERROR_INVALID_VALUE : CUDA_SUCCESS;
}

EXPORTED CUresult cuEventRecord(CUevent event, CUstream stream) { return queue(stream, (struct work){.event = event}); }

EXPORTED CUresult cuStreamWaitEvent(CUstream stream, CUevent event, unsigned flags) {
    return flags ? CUDA_ERROR_INVALID_VALUE : queue(stream, (struct work){.event = event, .waits = true});
}

EXPORTED CUresult cuEventQuery(CUevent event) {
    LOCKED;
    if (is_any_capturing && capture_mode == CU_STREAM_CAPTURE_MODE_GLOBAL) {
        is_capture_spoilt = true;
        return CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED;
    }
    return event->reached < event->recorded ? CUDA_ERROR_NOT_READY : CUDA_SUCCESS;
}

EXPORTED CUresult cuEventDestroy(CUevent event) {
    LOCKED;
    event->is_destroyed = true;
    free_if_unused(event);
    return CUDA_SUCCESS;
}

EXPORTED CUresult cuThreadExchangeStreamCaptureMode(CUstreamCaptureMode *mode) {
    CUstreamCaptureMode before = capture_mode;
    capture_mode = *mode;
    *mode = before;
    return CUDA_SUCCESS;
}

EXPORTED CUresult cuStreamBeginCapture(CUstream stream, CUstreamCaptureMode mode) {
    LOCKED;
    is_any_capturing = stream->is_capturing = true;
    is_capture_spoilt = false;
    return mode == CU_STREAM_CAPTURE_MODE_GLOBAL ? CUDA_SUCCESS : CUDA_ERROR_INVALID_VALUE;
}

EXPORTED CUresult cuStreamIsCapturing(CUstream stream, CUstreamCaptureStatus *status) {
    NEEDS_CONTEXT;
    LOCKED;
    *status = resolve(stream)->is_capturing ? CU_STREAM_CAPTURE_STATUS_ACTIVE : CU_STREAM_CAPTURE_STATUS_NONE;
    return CUDA_SUCCESS;
}

EXPORTED CUresult cuStreamEndCapture(CUstream stream, CUgraph *graph) {
    LOCKED;
    is_any_capturing = stream->is_capturing = false;
    *graph = NULL;
    return is_capture_spoilt ? CUDA_ERROR_STREAM_CAPTURE_INVALIDATED : CUDA_SUCCESS;
}
