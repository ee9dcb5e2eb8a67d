/* Event dispatchers and notification objects. */
#include "check.h"

#include <poll.h>
#include <pthread.h>
#include <semaphore.h>

static DAT_RETURN post(DAT_EVD_HANDLE evd, void *pointer) {
    DAT_EVENT event = {.event_number = DAT_SOFTWARE_EVENT, .event_data.software_event_data.pointer = pointer};
    return dat_evd_post_se(evd, &event);
}

static int readable(int descriptor, int milliseconds) {
    return poll(&(struct pollfd){.fd = descriptor, .events = POLLIN}, 1, milliseconds) == 1;
}

CASE(only_an_empty_transfer_queue_gives_a_bare_code) {
    struct adapter adapter = open_adapter();
    DAT_EVENT event;
    RETURNS(DAT_QUEUE_EMPTY, dat_evd_dequeue(new_evd(&adapter, DAT_EVD_DTO_FLAG), &event));
    FAILS(DAT_QUEUE_EMPTY, dat_evd_dequeue(adapter.requests, &event));
}

CASE(a_wait_honours_its_threshold_and_tells_what_remains) {
    struct adapter adapter = open_adapter();
    DAT_EVD_HANDLE evd = new_evd(&adapter, DAT_EVD_SOFTWARE_FLAG);
    DAT_EVENT event;
    DAT_COUNT more;
    OK(post(evd, &event));
    OK(post(evd, &more));
    FAILS(DAT_TIMEOUT_EXPIRED, dat_evd_wait(evd, 1000, 3, &event, &more));
    CHECK(more == 2);
    FAILS(DAT_INVALID_STATE, dat_evd_resize(evd, 1));
    OK(dat_evd_resize(evd, 100));
    OK(dat_evd_wait(evd, DAT_TIMEOUT_INFINITE, 2, &event, &more));
    CHECK(more == 1 && event.event_data.software_event_data.pointer == &event);
    FAILS_WITH(DAT_INVALID_PARAMETER, DAT_INVALID_ARG1, post(adapter.requests, NULL));
}

CASE(a_query_of_a_dispatcher_follows_its_state) {
    struct adapter adapter = open_adapter();
    DAT_EVD_HANDLE evd = new_evd(&adapter, DAT_EVD_DTO_FLAG | DAT_EVD_CONNECTION_FLAG);
    DAT_EVD_PARAM now;
    DAT_CNO_HANDLE cno;
    DAT_EVENT event;
    DAT_COUNT more;
    OK(dat_evd_query(evd, DAT_EVD_FIELD_ALL, &now));
    CHECK(now.ia_handle == adapter.ia && now.evd_qlen >= 32 && now.cno_handle == NULL);
    CHECK(now.evd_flags == (DAT_EVD_DTO_FLAG | DAT_EVD_CONNECTION_FLAG));
    CHECK(now.evd_state == (DAT_EVD_STATE_ENABLED | DAT_EVD_STATE_WAITABLE));
    OK(dat_cno_create(adapter.ia, DAT_OS_WAIT_PROXY_AGENT_NULL, &cno));
    OK(dat_evd_modify_cno(evd, cno));
    OK(dat_evd_disable(evd));
    OK(dat_evd_set_unwaitable(evd));
    OK(dat_evd_query(evd, DAT_EVD_FIELD_ALL, &now));
    CHECK(now.cno_handle == cno && now.evd_state == (DAT_EVD_STATE_DISABLED | DAT_EVD_STATE_UNWAITABLE));
    FAILS_WITH(DAT_INVALID_STATE, DAT_INVALID_STATE_EVD_UNWAITABLE, dat_evd_wait(evd, 0, 1, &event, &more));
    FAILS_WITH(DAT_INVALID_STATE, DAT_INVALID_STATE_CNO_IN_USE, dat_cno_free(cno));
    OK(dat_evd_clear_unwaitable(evd));
    FAILS(DAT_TIMEOUT_EXPIRED, dat_evd_wait(evd, 0, 1, &event, &more));
}

CASE(an_overflow_is_reported_on_the_async_dispatcher) {
    struct adapter adapter = open_adapter();
    DAT_EVD_HANDLE evd = new_evd(&adapter, DAT_EVD_SOFTWARE_FLAG);
    DAT_EVD_PARAM size;
    OK(dat_evd_query(evd, DAT_EVD_FIELD_ALL, &size));
    for (int i = 0; i < size.evd_qlen; i++) OK(post(evd, NULL));
    FAILS(DAT_QUEUE_FULL, post(evd, NULL));
    CHECK(NEXT(adapter.async, DAT_ASYNC_ERROR_EVD_OVERFLOW).event_data.asynch_error_event_data.dat_handle == adapter.ia);
}

CASE(a_descriptor_is_readable_while_its_notifier_is_triggered) {
    struct adapter adapter = open_adapter();
    struct side client = new_side(&adapter), server = new_side(&adapter);
    DAT_CNO_HANDLE cno;
    DAT_CNO_PARAM param;
    DAT_EVD_HANDLE ready;
    DAT_FD descriptor;
    connect_sides(&adapter, &client, &server);
    OK(dat_cno_fd_create(adapter.ia, &descriptor, &cno));
    OK(dat_cno_query(cno, DAT_CNO_FIELD_ALL, &param));
    CHECK(param.ia_handle == adapter.ia && param.proxy_type == DAT_PROXY_TYPE_FD && param.proxy.fd == descriptor);
    OK(dat_evd_modify_cno(server.received, cno));
    for (int round = 0; round < 2; round++) {
        CHECK(!readable(descriptor, 0));
        FAILS(DAT_QUEUE_EMPTY, dat_cno_trigger(cno, &ready));
        CHECK(ready == NULL);
        post_receive(&server, round);
        OK(dat_ep_post_send(client.ep, 0, NULL, COOKIE(0), DAT_COMPLETION_SUPPRESS_FLAG));
        CHECK(readable(descriptor, TIME_LIMIT / 1000) && readable(descriptor, 0));
        OK(dat_cno_trigger(cno, &ready));
        CHECK(ready == server.received);
        DONE(server.received, round);
    }
    FAILS(DAT_QUEUE_EMPTY, dat_cno_wait(cno, 1000, &ready));
}

struct agent {
    sem_t called;
    void *dequeued;
};

static void dequeue_in_agent(void *data, DAT_EVD_HANDLE evd) {
    struct agent *agent = data;
    DAT_EVENT event;
    OK(dat_evd_dequeue(evd, &event));
    agent->dequeued = event.event_data.software_event_data.pointer;
    sem_post(&agent->called);
}

CASE(an_agent_runs_once_and_may_dequeue) {
    struct adapter adapter = open_adapter();
    struct agent agent = {0};
    DAT_CNO_HANDLE cno;
    DAT_CNO_PARAM param;
    DAT_EVD_HANDLE evd, ready;
    sem_init(&agent.called, 0, 0);
    OK(dat_cno_create(adapter.ia, (DAT_OS_WAIT_PROXY_AGENT){&agent, dequeue_in_agent}, &cno));
    OK(dat_evd_create(adapter.ia, 4, cno, DAT_EVD_SOFTWARE_FLAG, &evd));
    OK(dat_cno_query(cno, DAT_CNO_FIELD_ALL, &param));
    CHECK(param.proxy_type == DAT_PROXY_TYPE_AGENT && param.proxy.agent.instance_data == &agent);
    OK(post(evd, &cno));
    sem_wait(&agent.called);
    CHECK(agent.dequeued == &cno);
    OK(dat_cno_query(cno, DAT_CNO_FIELD_ALL, &param));
    CHECK(param.proxy_type == DAT_PROXY_TYPE_NONE);
    OK(dat_cno_wait(cno, TIME_LIMIT, &ready));
    OK(post(evd, &param));
    CHECK(NEXT(evd, DAT_SOFTWARE_EVENT).event_data.software_event_data.pointer == &param);
}

static void *wait_for_ever(void *evd) {
    DAT_EVENT event;
    DAT_COUNT more;
    DAT_RETURN code;
    /* The other thread's look at the dispatcher can collide with the start of this wait. */
    do code = dat_evd_wait(evd, DAT_TIMEOUT_INFINITE, 1, &event, &more);
    while (DAT_GET_SUBTYPE(code) == DAT_INVALID_STATE_EVD_WAITER);
    return (void *)(uintptr_t)code;
}

CASE(closing_the_adapter_aborts_a_wait) {
    struct adapter adapter = open_adapter();
    DAT_EVENT event;
    pthread_t waiter;
    void *code;
    CHECK(pthread_create(&waiter, NULL, wait_for_ever, adapter.requests) == 0);
    while (DAT_GET_TYPE(dat_evd_dequeue(adapter.requests, &event)) != DAT_INVALID_STATE) usleep(1000);
    OK(dat_ia_close(adapter.ia, DAT_CLOSE_ABRUPT_FLAG));
    pthread_join(waiter, &code);
    FAILS(DAT_ABORT, (uintptr_t)code);
}

CASE(two_adapters_can_share_an_async_dispatcher) {
    struct adapter first = open_adapter();
    DAT_EVD_HANDLE shared = first.async, wrong = first.requests, told;
    DAT_IA_HANDLE second;
    FAILS_WITH(DAT_INVALID_HANDLE, DAT_INVALID_HANDLE_EVD_ASYNC, dat_ia_open(adapter_name, 8, &wrong, &second));
    OK(dat_ia_open(adapter_name, 0, &shared, &second));
    OK(dat_ia_close(first.ia, DAT_CLOSE_ABRUPT_FLAG));
    OK(dat_ia_query(second, &told, 0, NULL, 0, NULL));
    CHECK(told == first.async && shared == first.async);
    FAILS(DAT_QUEUE_EMPTY, dat_evd_dequeue(shared, &(DAT_EVENT){0}));
    OK(dat_ia_close(second, DAT_CLOSE_GRACEFUL_FLAG));
    FAILS(DAT_INVALID_HANDLE, dat_evd_dequeue(shared, &(DAT_EVENT){0}));
}
