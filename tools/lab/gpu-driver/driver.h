/* A stand-in for libcuda.so.1, for tests. Its device addresses fault when the processor touches them. Its copies are late, and
 * out of order wherever CUDA allows that. A use that the real driver would punish silently aborts the process.
 *
 *   STAND_IN_LACKS   functions that it does not have, as an older driver
 *
 * docs/contributing.md says what it proves. */
#define _GNU_SOURCE
#include <cudaTypedefs.h>
#include <pthread.h>
#include <stdbool.h>
#include <stdlib.h>
#include <string.h>

#define EXPORTED __attribute__((visibility("default")))

struct gpu {
    const char *name;
    bool has_gpudirect, has_dma_buf;
    /* If a card's writes are not ordered, kernels and copies see them only after a flush. */
    bool orders_writes, can_flush;
    /* Set by tests. A GPU that is held starts no copy of the library's. */
    bool is_held;
    /* The call that queues the copy of this number fails, counting from 1. */
    unsigned failing_copy;
    unsigned retains, queued, unpinned_copies;
    CUcontext primary;
};

enum { GPUS = 5 };
extern struct gpu gpus[GPUS];

struct CUctx_st {
    struct gpu *gpu;
    CUstream default_stream;
};

/* One lock guards everything, and one condition announces every change. */
extern pthread_mutex_t lock;
extern pthread_cond_t changed;
static inline void unlock(int *held) {
    (void)held;
    pthread_mutex_unlock(&lock);
}
/* Holds the lock until the end of the block. */
#define LOCKED __attribute__((cleanup(unlock))) int held = pthread_mutex_lock(&lock)

/* devices.c */
_Noreturn void violation(const char *rule);
CUcontext current_context(void);
#define NEEDS_CONTEXT \
    if (!current_context()) return CUDA_ERROR_INVALID_CONTEXT

/* memory.c. These need the lock. A source of 0 stands for bytes of `value`. */
void move_bytes(CUdeviceptr to, CUdeviceptr from, size_t len, int value);
bool is_pageable(CUdeviceptr address);

/* streams.c */
CUstream new_stream(CUcontext context);
CUresult copy_batch_12080(CUdeviceptr *to, CUdeviceptr *from, size_t *lens, size_t count, CUmemcpyAttributes *attributes,
                          size_t *firsts, size_t attribute_count, size_t *failed, CUstream stream);
