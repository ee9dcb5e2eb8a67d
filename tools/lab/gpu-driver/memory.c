/* Device memory, as kernels see it and as cards do, and pinned host memory. */
#include "driver.h"

#include <fcntl.h>
#include <stdio.h>
#include <sys/mman.h>
#include <unistd.h>

enum { PAGE = 4096, GARBAGE = 0xa5 };
static const size_t CAPACITY = (size_t)4 << 30;

static struct allocation {
    struct allocation *next;
    /* Nothing is accessible there. It is not at the start of a page, as with a real driver's short allocations. */
    CUdeviceptr address;
    size_t len;
    struct gpu *gpu;
    /* That of memory from a pool is null. */
    CUcontext context;
    bool is_managed;
    /* The two are the same if the GPU orders a card's writes. */
    char *for_kernels, *for_cards;
    /* It holds `for_cards`. */
    int file;
} *allocations;

enum { START_IN_PAGE = 512 };

static struct pin {
    struct pin *next;
    char *start;
    size_t len;
} *pins;

static struct allocation *allocation_at(CUdeviceptr address) {
    struct allocation *it = allocations;
    while (it && address - it->address >= it->len) it = it->next;
    return it;
}

static size_t pages_len(size_t len) { return (START_IN_PAGE + len + PAGE - 1) / PAGE * PAGE; }

static char *map(size_t len, int rights, int file) {
    char *start = mmap(NULL, pages_len(len), rights, file < 0 ? MAP_PRIVATE | MAP_ANONYMOUS : MAP_SHARED, file, 0);
    if (start == MAP_FAILED) violation("the host has no memory for the GPU");
    if (rights) memset(start, GARBAGE, pages_len(len));
    return start + START_IN_PAGE;
}

static CUresult allocate(CUdeviceptr *address, size_t len, bool is_pooled, bool is_managed) {
    NEEDS_CONTEXT;
    if (!len || len > CAPACITY) return len ? CUDA_ERROR_OUT_OF_MEMORY : CUDA_ERROR_INVALID_VALUE;
    struct allocation *it = malloc(sizeof *it);
    *it = (struct allocation){.len = len, .gpu = current_context()->gpu, .is_managed = is_managed};
    it->context = is_pooled ? NULL : current_context();
    it->file = memfd_create("gpu", MFD_CLOEXEC);
    if (ftruncate(it->file, pages_len(len))) violation("the host has no memory for the GPU");
    it->for_cards = map(len, PROT_READ | PROT_WRITE, it->file);
    it->for_kernels = it->gpu->has_gpudirect && !it->gpu->orders_writes ? map(len, PROT_READ | PROT_WRITE, -1) : it->for_cards;
    *address = it->address = (CUdeviceptr)map(len, PROT_NONE, -1);
    LOCKED;
    it->next = allocations;
    allocations = it;
    return CUDA_SUCCESS;
}

EXPORTED CUresult cuMemAlloc(CUdeviceptr *address, size_t len) { return allocate(address, len, false, false); }

EXPORTED CUresult cuMemAllocAsync(CUdeviceptr *address, size_t len, CUstream stream) {
    return stream ? CUDA_ERROR_INVALID_VALUE : allocate(address, len, true, false);
}

EXPORTED CUresult cuMemAllocManaged(CUdeviceptr *address, size_t len, unsigned flags) {
    return flags == CU_MEM_ATTACH_GLOBAL ? allocate(address, len, false, true) : CUDA_ERROR_INVALID_VALUE;
}

/* The addresses stay reserved, so that a late copy faults. */
EXPORTED CUresult cuMemFree(CUdeviceptr address) {
    LOCKED;
    struct allocation **link = &allocations;
    while (*link && (*link)->address != address) link = &(*link)->next;
    struct allocation *it = *link;
    if (!it) violation("memory was freed that is not allocated");
    *link = it->next;
    munmap(it->for_cards - START_IN_PAGE, pages_len(it->len));
    if (it->for_kernels != it->for_cards) munmap(it->for_kernels - START_IN_PAGE, pages_len(it->len));
    close(it->file);
    free(it);
    return CUDA_SUCCESS;
}

void move_bytes(CUdeviceptr to, CUdeviceptr from, size_t len, int value) {
    struct allocation *target = allocation_at(to), *source = allocation_at(from);
    if (!len) return;
    if (target != allocation_at(to + len - 1) || (from && source != allocation_at(from + len - 1))) {
        violation("a copy runs past the end of an allocation");
    }
    char *first = target ? target->for_kernels + (to - target->address) : (char *)to;
    if (from) memmove(first, source ? source->for_kernels + (from - source->address) : (char *)from, len);
    else memset(first, value, len);
    if (target && target->for_cards != target->for_kernels) memcpy(target->for_cards + (to - target->address), first, len);
}

EXPORTED CUresult cuFlushGPUDirectRDMAWrites(CUflushGPUDirectRDMAWritesTarget target, CUflushGPUDirectRDMAWritesScope scope) {
    NEEDS_CONTEXT;
    if (target || scope != CU_FLUSH_GPU_DIRECT_RDMA_WRITES_TO_OWNER) return CUDA_ERROR_INVALID_VALUE;
    if (!current_context()->gpu->can_flush) return CUDA_ERROR_NOT_SUPPORTED;
    LOCKED;
    for (struct allocation *it = allocations; it; it = it->next) {
        if (it->gpu == current_context()->gpu) memcpy(it->for_kernels, it->for_cards, it->len);
    }
    return CUDA_SUCCESS;
}

EXPORTED CUresult cuPointerGetAttributes(unsigned count, CUpointer_attribute *names, void **values, CUdeviceptr address) {
    LOCKED;
    struct allocation *it = allocation_at(address);
    for (unsigned i = 0; i < count; i++) {
        switch (names[i]) {
        case CU_POINTER_ATTRIBUTE_CONTEXT: *(CUcontext *)values[i] = it ? it->context : NULL; break;
        case CU_POINTER_ATTRIBUTE_MEMORY_TYPE: *(unsigned *)values[i] = it ? CU_MEMORYTYPE_DEVICE : 0; break;
        case CU_POINTER_ATTRIBUTE_DEVICE_ORDINAL: *(int *)values[i] = it ? it->gpu - gpus : CU_DEVICE_INVALID; break;
        case CU_POINTER_ATTRIBUTE_IS_MANAGED: *(unsigned *)values[i] = it && it->is_managed; break;
        default: return CUDA_ERROR_INVALID_VALUE;
        }
    }
    return CUDA_SUCCESS;
}

EXPORTED CUresult cuPointerSetAttribute(const void *value, CUpointer_attribute name, CUdeviceptr address) {
    LOCKED;
    struct allocation *it = allocation_at(address);
    if (!it || name != CU_POINTER_ATTRIBUTE_SYNC_MEMOPS || *(unsigned *)value != 1) return CUDA_ERROR_INVALID_VALUE;
    return it->context ? CUDA_SUCCESS : CUDA_ERROR_NOT_SUPPORTED;
}

/* The "dma-buf" is the allocation's file, whose position is the start of the range. A card profile maps it from there. */
EXPORTED CUresult cuMemGetHandleForAddressRange(void *handle, CUdeviceptr start, size_t len, CUmemRangeHandleType kind,
                                                unsigned long long flags) {
    NEEDS_CONTEXT;
    LOCKED;
    struct allocation *it = allocation_at(start + START_IN_PAGE);
    if (!it || start % PAGE || len % PAGE || kind != CU_MEM_RANGE_HANDLE_TYPE_DMA_BUF_FD || flags) return CUDA_ERROR_INVALID_VALUE;
    size_t offset = start + START_IN_PAGE - it->address;
    if (offset + len > pages_len(it->len) || it->is_managed) return CUDA_ERROR_INVALID_VALUE;
    if (!it->gpu->has_dma_buf) return CUDA_ERROR_NOT_SUPPORTED;
    char path[32];
    snprintf(path, sizeof path, "/proc/self/fd/%d", it->file);
    int file = *(int *)handle = open(path, O_RDWR | O_CLOEXEC);
    return lseek(file, offset, SEEK_SET) < 0 ? CUDA_ERROR_OPERATING_SYSTEM : CUDA_SUCCESS;
}

/* Where a card finds a device address, or null. It serves the profile that has a peer-memory module, and tests. */
EXPORTED void *stand_in_card_view(CUdeviceptr address) {
    LOCKED;
    struct allocation *it = allocation_at(address);
    return it && it->gpu->has_gpudirect ? it->for_cards + (address - it->address) : NULL;
}

bool is_pageable(CUdeviceptr address) {
    struct pin *pin = pins;
    while (pin && address - (CUdeviceptr)pin->start >= pin->len) pin = pin->next;
    return !pin && !allocation_at(address);
}

EXPORTED CUresult cuMemHostRegister(void *start, size_t len, unsigned flags) {
    NEEDS_CONTEXT;
    if (flags != CU_MEMHOSTREGISTER_PORTABLE) violation("a buffer that any GPU may use must be pinned for all contexts");
    LOCKED;
    if (!is_pageable((CUdeviceptr)start)) violation("memory was freed while it was pinned");
    struct pin *pin = malloc(sizeof *pin);
    *pin = (struct pin){pins, start, len};
    pins = pin;
    return CUDA_SUCCESS;
}

EXPORTED CUresult cuMemHostUnregister(void *start) {
    NEEDS_CONTEXT;
    LOCKED;
    struct pin **link = &pins;
    while (*link && (*link)->start != start) link = &(*link)->next;
    struct pin *pin = *link;
    if (!pin) violation("memory was unpinned that is not pinned");
    if (msync((void *)((size_t)start / PAGE * PAGE), pin->len, MS_ASYNC)) violation("memory was freed while it was pinned");
    *link = pin->next;
    free(pin);
    return CUDA_SUCCESS;
}
