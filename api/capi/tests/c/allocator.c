/* The library under a program that frees LMRs from inside its own malloc, as MVAPICH2 does. */
#include "check.h"

#include <errno.h>
#include <pthread.h>
#include <stdatomic.h>
#include <sys/wait.h>

enum { STALE = 400, THREADS = 4, ROUNDS = 40, FORKS = 50 };

void *__libc_malloc(size_t), *__libc_calloc(size_t, size_t), *__libc_realloc(void *, size_t);
void *__libc_memalign(size_t, size_t), __libc_free(void *);

/* Runs in every heap call of the process, on any thread. As in MVAPICH2, it does not run inside itself. */
static void (*_Atomic hook)(void);

static void *hooked(void *block) {
    static __thread int inside;
    void (*current)(void) = hook;
    if (current && !inside) {
        int error = errno;
        inside = 1;
        current();
        inside = 0;
        errno = error;
    }
    return block;
}

void *malloc(size_t size) { return hooked(__libc_malloc(size)); }
void *calloc(size_t count, size_t size) { return hooked(__libc_calloc(count, size)); }
void *realloc(void *block, size_t size) { return hooked(__libc_realloc(block, size)); }
void free(void *block) { __libc_free(hooked(block)); }

int posix_memalign(void **block, size_t alignment, size_t size) {
    *block = hooked(__libc_memalign(alignment, size));
    return *block ? 0 : ENOMEM;
}

static struct adapter adapter;
static struct side client, server;

static void connect_pair(void) {
    adapter = open_adapter();
    client = new_side(&adapter);
    server = new_side(&adapter);
    connect_sides(&adapter, &client, &server);
}

/* A region that has been used, like those of a registration cache. So its free has to visit the endpoint. */
static DAT_LMR_HANDLE used_region(const struct side *from, const struct side *to) {
    DAT_LMR_HANDLE lmr;
    DAT_LMR_TRIPLET source = local(from, 0, 8);
    DAT_RMR_TRIPLET target = remote(to, 0, 8);
    OK(dat_lmr_create(adapter.ia, DAT_MEM_TYPE_VIRTUAL, (DAT_REGION_DESCRIPTION){.for_va = to->memory}, 8, adapter.pz,
                      DAT_MEM_PRIV_ALL_FLAG, DAT_VA_TYPE_VA, &lmr, NULL, &target.rmr_context, NULL, NULL));
    OK(dat_ep_post_rdma_write(from->ep, 1, &source, COOKIE(1), &target, 0));
    DONE(from->sent, 1);
    return lmr;
}

static atomic_int calls;
static pthread_barrier_t barrier;

static void count(void) { calls++; }

/* A thread's first sleep is when it needs its thread-local values. */
static void *transfer_and_sleep(void *sides) {
    struct side *from = sides, *to = from + 1;
    DAT_EVENT event;
    DAT_COUNT more;
    /* glibc may allocate in a thread's first call, before that takes any lock. */
    OK(dat_ep_get_status(from->ep, NULL, NULL, NULL));
    pthread_barrier_wait(&barrier);
    pthread_barrier_wait(&barrier);
    FAILS(DAT_TIMEOUT_EXPIRED, dat_evd_wait(to->received, 20000, 1, &event, &more));
    for (int round = 0; round < ROUNDS; round++) {
        exchange(from, to);
        OK(dat_lmr_free(used_region(from, to)));
    }
    OK(dat_ep_disconnect(from->ep, DAT_CLOSE_GRACEFUL_FLAG));
    NEXT(to->connections, DAT_CONNECTION_EVENT_DISCONNECTED);
    OK(dat_ep_free(from->ep));
    OK(dat_ep_free(to->ep));
    pthread_barrier_wait(&barrier);
    pthread_barrier_wait(&barrier);
    return NULL;
}

CASE(connected_endpoints_never_call_the_programs_allocator) {
    struct side sides[THREADS][2];
    pthread_t threads[THREADS];
    adapter = open_adapter();
    const char *provider = named_attribute(&adapter, "DAT_IB_PROVIDER_NAME");
    if (strcmp(provider, "shm") != 0 && strcmp(provider, "tcp") != 0) skip("a data path without libibverbs, which allocates");
    CHECK(pthread_barrier_init(&barrier, NULL, THREADS + 1) == 0);
    for (int i = 0; i < THREADS; i++) {
        for (int end = 0; end < 2; end++) sides[i][end] = new_side(&adapter);
        connect_sides(&adapter, &sides[i][0], &sides[i][1]);
        CHECK(pthread_create(&threads[i], NULL, transfer_and_sleep, sides[i]) == 0);
    }
    pthread_barrier_wait(&barrier);
    hook = count;
    pthread_barrier_wait(&barrier);
    pthread_barrier_wait(&barrier);
    CHECK(calls == 0);
    /* This shows that the hook sees the calls of other libraries. */
    fclose(fopen("/dev/null", "r"));
    CHECK(calls > 0);
    pthread_barrier_wait(&barrier);
    for (int i = 0; i < THREADS; i++) pthread_join(threads[i], NULL);
}

static DAT_LMR_HANDLE stale[STALE];
static pthread_mutex_t cache_lock = PTHREAD_MUTEX_INITIALIZER;

/* The cache has a lock, so a free that waits for one thread also stops every other that allocates. */
static void free_one(void) {
    pthread_mutex_lock(&cache_lock);
    if (calls < STALE) OK(dat_lmr_free(stale[calls++]));
    pthread_mutex_unlock(&cache_lock);
}

CASE(an_lmr_can_be_freed_inside_every_heap_call) {
    connect_pair();
    for (int i = 0; i < STALE; i++) stale[i] = used_region(&client, &server);
    hook = free_one;
    struct side near = new_side(&adapter), far = new_side(&adapter);
    connect_sides(&adapter, &near, &far);
    exchange(&near, &far);
    exchange(&client, &server);
    OK(dat_lmr_free(used_region(&client, &server)));
    OK(dat_ep_disconnect(client.ep, DAT_CLOSE_ABRUPT_FLAG));
    NEXT(server.connections, DAT_CONNECTION_EVENT_DISCONNECTED);
    OK(dat_ep_reset(client.ep));
    OK(dat_ep_free(server.ep));
    OK(dat_ia_close(open_adapter().ia, DAT_CLOSE_ABRUPT_FLAG));
    hook = NULL;
    CHECK(calls > 0);
}

static atomic_int churning = 1;

/* Each call allocates. It takes no lock but the heap's, since a child finds any other as the fork left it. */
static void allocate(void) { FAILS(DAT_INVALID_PARAMETER, dat_extension_op(adapter.ia, DAT_IB_QUERY_COUNTERS_OP, 9999, &calls, 0)); }

static void *churn(void *unused) {
    while (churning) allocate();
    return unused;
}

static void allocate_if_open(void) {
    if (adapter.ia) allocate();
}

CASE(the_heap_is_whole_after_a_fork) {
    pthread_t thread;
    /* These come before the library's own, and so run while that holds its heap still. */
    CHECK(pthread_atfork(allocate_if_open, allocate_if_open, allocate_if_open) == 0);
    adapter = open_adapter();
    CHECK(pthread_create(&thread, NULL, churn, NULL) == 0);
    for (int i = 0; i < FORKS; i++) {
        int status;
        pid_t child = fork();
        if (child == 0) {
            alarm(TIME_LIMIT / 1000000);
            allocate();
            _exit(0);
        }
        CHECK(child > 0 && waitpid(child, &status, 0) == child && status == 0);
    }
    churning = 0;
    pthread_join(thread, NULL);
}
