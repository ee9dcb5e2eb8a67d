/* The profiles, and how the layer gets between a provider and the libraries that it loads. */
#include "card.h"

#include <dlfcn.h>
#include <stdio.h>
#include <string.h>

#define MLX5 \
    .vendor = 0x02c9, .max_sge = 30, .max_sge_rd = 30, .max_inline = 512, .counts_blocks = true, \
    .misreads_empty_segments = true, .checks_windows = true, .needs_last_wqe = true, .orders_writes = true
#define IWARP \
    .is_iwarp = true, .max_sge_rd = 1, .cannot_resize_cq = true, .negates_codes = true, .lacks_atomics = true, \
    .lacks_windows = true

static const struct profile profiles[] = {
    {"mlx5", MLX5},
    {"mlx5-dma-buf", MLX5, .takes_dma_buf = true},
    {"mlx5-peermem", MLX5, .has_peer_memory = true},
    {"mlx5-ib", MLX5, .is_infiniband = true},
    {"mlx4", 0x02c9, 32, 30, .max_inline = 1024, .misreads_empty_segments = true, .needs_last_wqe = true},
    {"bnxt_re", 0x14e4, 6, 6, .max_inline = 96, .sets_no_errno = true, .only_announces_windows = true,
     .cannot_resize_cq = true, .needs_last_wqe = true},
    {"irdma", 0x8086, 13, 13, .max_inline = 101, .lacks_atomics = true, .lacks_srq = true, .cannot_restart = true},
    {"hns", 0x19e5, 32, 1, .max_inline = 32, .lowers_inline = true, .lacks_windows = true, .cannot_resize_cq = true,
     .needs_last_wqe = true},
    {"erdma", 0x1ded, 1, IWARP, .max_inline = 96, .lacks_srq = true, .reads_first_segment = true,
     .rejects_with_reset = true},
    {"cxgb4", 0x1425, 4, IWARP, .max_inline = 256, .lacks_immediate = true},
    {"siw", 0x626d74, 6, IWARP, .max_inline = 80, .lacks_immediate = true, .refuses_empty_receives = true,
     .rejects_with_reset = true, .connects_in_call = true},
    /* What bulk transfers meet on a cluster. The kit expects a write to land with no further request, so it cannot run here. */
    {"cluster", MLX5, .places_writes_late = true, .max_region = 4 << 20, .refuses_file_pages = true},
    /* Every rule that goes with all the optional verbs. It has both of qedr's: no resizing, and negative codes. */
    {"strict", 0x000001, 30, 1, .max_inline = 16, .lowers_inline = true, .cannot_resize_cq = true, .counts_blocks = true,
     .misreads_empty_segments = true, .reads_first_segment = true, .negates_codes = true, .checks_windows = true,
     .needs_last_wqe = true, .cannot_restart = true, .scrambles_completions = true},
};

const struct profile *card;
pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;

#define DEFINE_REAL(name) __typeof__(name) *real_##name;
REPLACED(DEFINE_REAL)
NEEDED(DEFINE_REAL)

void violation(const char *rule) {
    fprintf(stderr, "card profile %s: %s\n", card->name, rule);
    abort();
}

static void take_lock(void) { pthread_mutex_lock(&lock); }
static void release_lock(void) { pthread_mutex_unlock(&lock); }

__attribute__((constructor)) static void choose_profile(void) {
    const char *name = getenv("UDAPL_CARD");
    for (size_t i = 0; name && i < sizeof profiles / sizeof *profiles; i++) {
        if (!strcmp(name, profiles[i].name)) card = &profiles[i];
    }
    if (!card) {
        fprintf(stderr, "UDAPL_CARD=%s names no card profile\n", name ? name : "");
        exit(2);
    }
    pthread_atfork(take_lock, release_lock, release_lock);
}

/* The providers find each verb with dlsym, which plain preloading would not affect. */
__attribute__((visibility("default"))) void *dlsym(void *library, const char *name) {
    void *(*real_dlsym)(void *, const char *) = dlvsym(RTLD_NEXT, "dlsym", "GLIBC_2.34");
    void *found = real_dlsym(library, name);
    if (!found || library == RTLD_DEFAULT || library == RTLD_NEXT) return found;
#define NOTE(function) \
    if (!strcmp(name, #function)) real_##function = found;
#define REPLACE(function) \
    if (!strcmp(name, #function)) return real_##function = found, (void *)card_##function;
    NEEDED(NOTE)
    REPLACED(REPLACE)
    return found;
}
