/* The rights of regions, and the states of windows. */
#include "card.h"

#include <dlfcn.h>
#include <search.h>
#include <stdio.h>
#include <string.h>
#include <sys/mman.h>
#include <unistd.h>

/* Regions of two devices may have one key. */
struct region {
    const struct ibv_pd *pd;
    uint32_t key;
    int access;
};

static void *regions;
/* For tests to read: the bytes that have been registered without relaxed ordering. */
__attribute__((visibility("default"))) _Atomic uint64_t card_strictly_ordered_bytes;

static int by_key(const void *one, const void *other) {
    const struct region *a = one, *b = other;
    if (a->pd != b->pd) return (uintptr_t)a->pd < (uintptr_t)b->pd ? -1 : 1;
    return (a->key > b->key) - (a->key < b->key);
}

static struct ibv_mr *remember(struct ibv_mr *mr, int access) {
    if (!mr) return NULL;
    if (!(access & IBV_ACCESS_RELAXED_ORDERING)) card_strictly_ordered_bytes += mr->length;
    struct region *region = malloc(sizeof *region);
    *region = (struct region){mr->pd, mr->lkey, access};
    pthread_mutex_lock(&lock);
    tsearch(region, &regions, by_key);
    pthread_mutex_unlock(&lock);
    return mr;
}

static void *symbol_of(const char *library, const char *name) {
    void *handle = dlopen(library, RTLD_LAZY | RTLD_NOLOAD);
    return handle ? dlsym(handle, name) : NULL;
}

/* Registers pages of the host under a GPU's address for them. */
static struct ibv_mr *register_as(struct ibv_pd *pd, void *pages, size_t len, uint64_t iova, int access) {
    __typeof__(ibv_reg_mr_iova2) *reg_mr = symbol_of("libibverbs.so.1", "ibv_reg_mr_iova2");
    return remember(reg_mr(pd, pages, len, iova, access), access);
}

static bool is_shared_page_of_a_file(uintptr_t address) {
    FILE *maps = fopen("/proc/self/maps", "re");
    char line[4096], rights[5];
    uintptr_t start, end;
    bool found = false;
    while (!found && fgets(line, sizeof line, maps) && sscanf(line, "%lx-%lx %4s", &start, &end, rights) == 3) {
        found = start <= address && address < end;
    }
    fclose(maps);
    return found && rights[3] == 's' && !strstr(line, " /dev/") && !strstr(line, " /memfd:");
}

struct ibv_mr *card_ibv_reg_mr(struct ibv_pd *pd, void *start, size_t len, int access) {
    /* The right to bind a window pins for writing too: ib_access_writable in Linux's include/rdma/ib_verbs.h. */
    bool is_for_writing = access & (IBV_ACCESS_LOCAL_WRITE | IBV_ACCESS_MW_BIND);
    if (card->max_region && len > card->max_region) return refuse(EINVAL);
    if (card->refuses_file_pages && is_for_writing && is_shared_page_of_a_file((uintptr_t)start)) return refuse(EFAULT);
    void *(*card_view)(void *) = card->has_peer_memory ? symbol_of("libcuda.so.1", "stand_in_card_view") : NULL;
    void *pages = card_view ? card_view(start) : NULL;
    if (pages) return register_as(pd, pages, len, (uintptr_t)start, access);
    return remember(real_ibv_reg_mr(pd, start, len, access), access);
}

struct ibv_mr *card_ibv_reg_dmabuf_mr(struct ibv_pd *pd, uint64_t offset, size_t len, uint64_t iova, int file, int access) {
    if (!card->takes_dma_buf) return real_ibv_reg_dmabuf_mr(pd, offset, len, iova, file, access);
    if ((offset ^ iova) % getpagesize()) violation("a dma-buf's offset and its iova lie at different places in their pages");
    if (!(access & IBV_ACCESS_RELAXED_ORDERING)) violation("without relaxed ordering, some hosts pass a GPU's data slowly");
    char *pages = mmap(NULL, offset + len, PROT_READ | PROT_WRITE, MAP_SHARED, file, lseek(file, 0, SEEK_CUR));
    if (pages == MAP_FAILED) return NULL;
    struct ibv_mr *mr = register_as(pd, pages + offset, len, iova, access);
    /* The region has pinned the pages. */
    munmap(pages, offset + len);
    return mr;
}

int card_ibv_dereg_mr(struct ibv_mr *mr) {
    struct region wanted = {.pd = mr->pd, .key = mr->lkey};
    /* The lock keeps a new region from taking the key meanwhile. */
    pthread_mutex_lock(&lock);
    int code = real_ibv_dereg_mr(mr);
    if (!code) {
        struct region *region = *(struct region **)tfind(&wanted, &regions, by_key);
        tdelete(&wanted, &regions, by_key);
        free(region);
    }
    pthread_mutex_unlock(&lock);
    return code;
}

/* 0 for a key of no region in that domain. */
int access_of(const struct ibv_pd *pd, uint32_t local_key) {
    struct region wanted = {.pd = pd, .key = local_key};
    pthread_mutex_lock(&lock);
    struct region **found = tfind(&wanted, &regions, by_key);
    int access = found ? (*found)->access : 0;
    pthread_mutex_unlock(&lock);
    return access;
}

/* Soft-RoCE checks an access against the window's region, so each binding gets a region of its own size. */
static struct binding {
    struct binding *next;
    struct ibv_mw *window;
    struct ibv_mr *part;
    uint32_t key;
    bool is_valid;
} *bindings;

int prepare_bind(struct ibv_send_wr *bind) {
    struct ibv_mw_bind_info *range = &bind->bind_mw.bind_info;
    int access = access_of(range->mr->pd, range->mr->lkey) & (IBV_ACCESS_LOCAL_WRITE | IBV_ACCESS_MW_BIND);
    struct ibv_mr *part = real_ibv_reg_mr(range->mr->pd, (void *)range->addr, range->length, access);
    if (!part) return errno;
    range->mr = part;
    struct binding *binding = malloc(sizeof *binding);
    pthread_mutex_lock(&lock);
    *binding = (struct binding){bindings, bind->bind_mw.mw, part, bind->bind_mw.rkey, true};
    bindings = binding;
    pthread_mutex_unlock(&lock);
    return 0;
}

/* Returns whether the key was valid. */
bool invalidate(uint32_t key) {
    pthread_mutex_lock(&lock);
    struct binding *binding = bindings;
    while (binding && binding->key != key) binding = binding->next;
    bool was_valid = binding && binding->is_valid;
    if (binding) binding->is_valid = false;
    pthread_mutex_unlock(&lock);
    return was_valid;
}

int card_dealloc_mw(struct ibv_mw *window) {
    pthread_mutex_lock(&lock);
    int code = real_ops.dealloc_mw(window);
    for (struct binding **link = &bindings, *binding; !code && (binding = *link);) {
        if (binding->window != window) {
            link = &binding->next;
            continue;
        }
        *link = binding->next;
        real_ibv_dereg_mr(binding->part);
        free(binding);
    }
    pthread_mutex_unlock(&lock);
    return code;
}
