/* What the library leaves alone in the process that hosts it. */
#include "check.h"

#include <dirent.h>
#include <fcntl.h>
#include <pthread.h>
#include <signal.h>
#include <stdatomic.h>
#include <sys/wait.h>

enum { MAX_DESCRIPTORS = 256 };

static int entries(const char *folder) {
    DIR *listing = opendir(folder);
    int count = 0;
    CHECK(listing);
    while (readdir(listing)) count++;
    closedir(listing);
    return count;
}

/* An adapter that has been through everything that opens descriptors. */
static struct adapter busy_adapter(struct side *client, struct side *server) {
    struct adapter adapter = open_adapter();
    DAT_CNO_HANDLE cno;
    DAT_FD descriptor;
    *client = new_side(&adapter);
    *server = new_side(&adapter);
    OK(dat_cno_fd_create(adapter.ia, &descriptor, &cno));
    OK(dat_evd_modify_cno(server->received, cno));
    connect_sides(&adapter, client, server);
    exchange(client, server);
    return adapter;
}

static void check_exits_well(pid_t child) {
    int status;
    CHECK(child > 0 && waitpid(child, &status, 0) == child && status == 0);
}

CASE(no_thread_or_descriptor_outlasts_the_last_close) {
    int descriptors = entries("/proc/self/fd"), threads = entries("/proc/self/task");
    for (int round = 0; round < 2; round++) {
        struct side client, server;
        struct adapter first = busy_adapter(&client, &server), second = busy_adapter(&client, &server);
        CHECK(entries("/proc/self/fd") > descriptors);
        OK(dat_ia_close(first.ia, DAT_CLOSE_ABRUPT_FLAG));
        exchange(&client, &server);
        OK(dat_ia_close(second.ia, DAT_CLOSE_ABRUPT_FLAG));
        CHECK(entries("/proc/self/fd") == descriptors);
        /* The kernel lists a thread for a moment after it has been joined. */
        for (int i = 0; i < 1000 && entries("/proc/self/task") != threads; i++) usleep(1000);
        CHECK(entries("/proc/self/task") == threads);
    }
}

CASE(every_descriptor_closes_on_exec) {
    int before[MAX_DESCRIPTORS], opened = 0;
    struct side client, server;
    for (int i = 0; i < MAX_DESCRIPTORS; i++) before[i] = fcntl(i, F_GETFD);
    busy_adapter(&client, &server);
    for (int i = 0; i < MAX_DESCRIPTORS; i++) {
        if (before[i] >= 0 || fcntl(i, F_GETFD) < 0) continue;
        opened++;
        CHECK(fcntl(i, F_GETFD) & FD_CLOEXEC);
    }
    CHECK(opened > 0);
}

CASE(signal_handlers_and_the_mask_stay_as_they_were) {
    static struct sigaction before[NSIG], after;
    sigset_t mask_before, mask_after;
    struct side client, server;
    for (int number = 1; number < NSIG; number++) sigaction(number, NULL, &before[number]);
    pthread_sigmask(SIG_SETMASK, NULL, &mask_before);
    busy_adapter(&client, &server);
    pthread_sigmask(SIG_SETMASK, NULL, &mask_after);
    for (int number = 1; number < NSIG; number++) {
        if (sigaction(number, NULL, &after) == 0) CHECK(after.sa_handler == before[number].sa_handler);
        CHECK(sigismember(&mask_before, number) == sigismember(&mask_after, number));
    }
}

CASE(connections_survive_fork_and_system) {
    struct side client, server;
    struct adapter adapter = busy_adapter(&client, &server);
    CHECK(system("exit 3") == 3 << 8);
    for (int closes = 0; closes < 2; closes++) {
        pid_t child = fork();
        if (child == 0) {
            alarm(TIME_LIMIT / 1000000);
            if (closes) OK(dat_ia_close(adapter.ia, DAT_CLOSE_ABRUPT_FLAG));
            exit(0);
        }
        check_exits_well(child);
        exchange(&client, &server);
        exchange(&server, &client);
    }
    client = new_side(&adapter);
    server = new_side(&adapter);
    connect_sides(&adapter, &client, &server);
}

static atomic_int has_forked_enough;

static void *take_locks(void *given) {
    struct adapter *adapter = given;
    while (!has_forked_enough) {
        struct side side = new_side(adapter);
        OK(dat_ep_free(side.ep));
        OK(dat_lmr_free(side.lmr));
        OK(dat_evd_free(side.sent));
        OK(dat_evd_free(side.received));
        OK(dat_evd_free(side.connections));
    }
    return NULL;
}

static void *query_endpoint(void *ep) {
    DAT_EP_STATE state;
    while (!has_forked_enough) OK(dat_ep_get_status(ep, &state, NULL, NULL));
    return NULL;
}

CASE(a_forked_child_frees_its_handles_whatever_the_parents_threads_were_doing) {
    struct adapter adapter = open_adapter();
    struct side side = new_side(&adapter);
    pthread_t threads[2];
    CHECK(pthread_create(&threads[0], NULL, take_locks, &adapter) == 0);
    CHECK(pthread_create(&threads[1], NULL, query_endpoint, side.ep) == 0);
    for (int i = 0; i < 60; i++) {
        pid_t child = fork();
        if (child == 0) {
            alarm(TIME_LIMIT / 1000000);
            OK(dat_ep_free(side.ep));
            FAILS(DAT_INVALID_HANDLE, dat_ep_free(side.ep));
            OK(dat_lmr_free(side.lmr));
            OK(dat_evd_free(side.sent));
            OK(dat_psp_free(adapter.psp));
            OK(dat_ia_close(adapter.ia, DAT_CLOSE_ABRUPT_FLAG));
            _exit(0);
        }
        check_exits_well(child);
    }
    has_forked_enough = 1;
    for (int i = 0; i < 2; i++) CHECK(pthread_join(threads[i], NULL) == 0);
}

CASE(a_forked_child_can_open_an_adapter_of_its_own) {
    struct side client, server;
    busy_adapter(&client, &server);
    pid_t child = fork();
    if (child == 0) {
        alarm(TIME_LIMIT / 1000000);
        OK(dat_ia_close(busy_adapter(&client, &server).ia, DAT_CLOSE_ABRUPT_FLAG));
        exit(0);
    }
    check_exits_well(child);
    exchange(&client, &server);
}

CASE(sending_to_a_killed_peer_raises_no_sigpipe) {
    struct {
        struct sockaddr_in6 address;
        DAT_CONN_QUAL qualifier;
    } where = {0};
    int channel[2];
    DAT_EVENT event;
    DAT_COUNT more;
    signal(SIGPIPE, SIG_DFL);
    CHECK(pipe(channel) == 0);
    pid_t peer = fork();
    struct adapter adapter = open_adapter();
    struct side side = new_side(&adapter);
    if (peer == 0) {
        alarm(TIME_LIMIT / 1000000);
        memcpy(&where.address, adapter.limits.ia_address_ptr, sizeof where.address);
        where.qualifier = adapter.qualifier;
        CHECK(write(channel[1], &where, sizeof where) == sizeof where);
        OK(dat_cr_accept(next_request(adapter.requests), side.ep, 0, NULL));
        for (;;) pause();
    }
    CHECK(read(channel[0], &where, sizeof where) == sizeof where);
    OK(dat_ep_connect(side.ep, (DAT_SOCK_ADDR *)&where.address, where.qualifier, TIME_LIMIT, 0, NULL, 0, 0));
    NEXT(side.connections, DAT_CONNECTION_EVENT_ESTABLISHED);
    CHECK(kill(peer, SIGKILL) == 0 && waitpid(peer, NULL, 0) == peer);
    DAT_LMR_TRIPLET message = local(&side, 0, MEMORY_SIZE);
    for (int i = 0; i < 8; i++) OK(dat_ep_post_send(side.ep, 1, &message, COOKIE(i), 0));
    OK(dat_evd_wait(side.connections, TIME_LIMIT, 1, &event, &more));
    CHECK(event.event_number == DAT_CONNECTION_EVENT_DISCONNECTED || event.event_number == DAT_CONNECTION_EVENT_BROKEN);
    OK(dat_ia_close(adapter.ia, DAT_CLOSE_ABRUPT_FLAG));
}
