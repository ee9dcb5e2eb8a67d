/* Handles, their lifetimes, and arguments that make no sense. */
#include "check.h"

#include <pthread.h>
#include <sched.h>

static DAT_RETURN close_ia(DAT_HANDLE ia) { return dat_ia_close(ia, DAT_CLOSE_ABRUPT_FLAG); }
static DAT_RETURN reject(DAT_HANDLE cr) { return dat_cr_reject(cr, 0, NULL); }

/* In an order that frees each object before what it uses. */
static const struct kind {
    DAT_HANDLE_TYPE type;
    DAT_RETURN (*release)(DAT_HANDLE);
} kinds[] = {
    {DAT_HANDLE_TYPE_CR, reject},        {DAT_HANDLE_TYPE_PSP, dat_psp_free}, {DAT_HANDLE_TYPE_RSP, dat_rsp_free},
    {DAT_HANDLE_TYPE_EP, dat_ep_free},   {DAT_HANDLE_TYPE_RMR, dat_rmr_free}, {DAT_HANDLE_TYPE_SRQ, dat_srq_free},
    {DAT_HANDLE_TYPE_LMR, dat_lmr_free}, {DAT_HANDLE_TYPE_PZ, dat_pz_free},   {DAT_HANDLE_TYPE_EVD, dat_evd_free},
    {DAT_HANDLE_TYPE_CNO, dat_cno_free}, {DAT_HANDLE_TYPE_IA, close_ia},
};
enum { KINDS = sizeof kinds / sizeof *kinds };

static void make_one_of_each(DAT_HANDLE *handles) {
    struct adapter adapter = open_adapter();
    struct side client = new_side(&adapter), reserved = new_side(&adapter);
    DAT_SRQ_ATTR sizes = {.max_recv_dtos = 4, .max_recv_iov = 1};
    DAT_CONN_QUAL unused;
    DAT_PSP_HANDLE probe;
    if (adapter.limits.max_rmrs == 0 || adapter.limits.max_srqs == 0) skip("windows or shared receive queues");
    start_connect(&adapter, &client, NULL);
    handles[0] = next_request(adapter.requests);
    handles[1] = adapter.psp;
    OK(dat_psp_create_any(adapter.ia, &unused, adapter.requests, DAT_PSP_CONSUMER_FLAG, &probe));
    OK(dat_psp_free(probe));
    OK(dat_rsp_create(adapter.ia, unused, reserved.ep, adapter.requests, &handles[2]));
    handles[3] = reserved.ep;
    OK(dat_pz_create(adapter.ia, &handles[7]));
    OK(dat_rmr_create(handles[7], &handles[4]));
    OK(dat_srq_create(adapter.ia, handles[7], &sizes, &handles[5]));
    handles[6] = client.lmr;
    OK(dat_cno_create(adapter.ia, DAT_OS_WAIT_PROXY_AGENT_NULL, &handles[9]));
    OK(dat_evd_create(adapter.ia, 4, handles[9], DAT_EVD_SOFTWARE_FLAG, &handles[8]));
    handles[10] = adapter.ia;
}

static void check_dead(DAT_HANDLE handle) {
    DAT_HANDLE_TYPE type;
    DAT_CONTEXT context;
    for (int kind = 0; kind < KINDS; kind++) FAILS(DAT_INVALID_HANDLE, kinds[kind].release(handle));
    FAILS(DAT_INVALID_HANDLE, dat_get_handle_type(handle, &type));
    FAILS(DAT_INVALID_HANDLE, dat_get_consumer_context(handle, &context));
    FAILS(DAT_INVALID_HANDLE, dat_ep_post_send(handle, 0, NULL, COOKIE(0), 0));
    FAILS(DAT_INVALID_HANDLE, dat_evd_dequeue(handle, &(DAT_EVENT){0}));
    FAILS(DAT_INVALID_HANDLE, dat_pz_create(handle, &(DAT_HANDLE){0}));
    FAILS(DAT_INVALID_HANDLE, dat_ib_post_fetch_and_add(handle, 1, NULL, COOKIE(0), NULL, 0));
}

CASE(null_and_small_numbers_are_not_handles) {
    check_dead(DAT_HANDLE_NULL);
    check_dead((DAT_HANDLE)1);
    check_dead((DAT_HANDLE)-1);
}

CASE(a_handle_serves_its_own_kind_until_it_is_freed) {
    DAT_HANDLE handles[KINDS];
    make_one_of_each(handles);
    for (int own = 0; own < KINDS; own++) {
        DAT_HANDLE_TYPE type;
        DAT_CONTEXT context;
        for (int other = 0; other < KINDS; other++)
            if (other != own) FAILS(DAT_INVALID_HANDLE, kinds[other].release(handles[own]));
        OK(dat_get_handle_type(handles[own], &type));
        CHECK(type == kinds[own].type);
        OK(dat_get_consumer_context(handles[own], &context));
        CHECK(context.as_64 == 0);
        OK(dat_set_consumer_context(handles[own], COOKIE(~0ul - own)));
        OK(dat_get_consumer_context(handles[own], &context));
        CHECK(context.as_64 == ~0ul - own);
        OK(kinds[own].release(handles[own]));
        check_dead(handles[own]);
    }
}

CASE(an_abrupt_close_ends_every_handle_of_that_adapter_alone) {
    DAT_HANDLE handles[KINDS];
    struct adapter other = open_adapter();
    make_one_of_each(handles);
    FAILS_WITH(DAT_INVALID_STATE, DAT_INVALID_STATE_IA_IN_USE, dat_ia_close(handles[KINDS - 1], DAT_CLOSE_GRACEFUL_FLAG));
    FAILS_WITH(DAT_INVALID_PARAMETER, DAT_INVALID_ARG2, dat_ia_close(handles[KINDS - 1], 7));
    OK(close_ia(handles[KINDS - 1]));
    for (int kind = 0; kind < KINDS; kind++) check_dead(handles[kind]);
    OK(dat_psp_free(other.psp));
    OK(dat_evd_free(other.requests));
    OK(dat_pz_free(other.pz));
    OK(dat_ia_close(other.ia, DAT_CLOSE_GRACEFUL_FLAG));
    check_dead(other.async);
}

CASE(every_handle_points_to_the_provider_table) {
    DAT_HANDLE handles[KINDS];
    make_one_of_each(handles);
    OK(dats_get_ia_handle(handles[KINDS - 1], &handles[KINDS - 1]));
    for (int kind = 0; kind < KINDS; kind++) {
        DAT_HANDLE_TYPE type;
        CHECK(strcmp(DAT_HANDLE_TO_PROVIDER(handles[kind])->device_name, adapter_name) == 0);
        OK(DAT_GET_HANDLE_TYPE(handles[kind], &type));
        CHECK(type == kinds[kind].type);
    }
}

CASE(a_freed_handle_is_not_given_out_again_soon) {
    struct adapter adapter = open_adapter();
    DAT_CNO_HANDLE first, later;
    OK(dat_cno_create(adapter.ia, DAT_OS_WAIT_PROXY_AGENT_NULL, &first));
    OK(dat_cno_free(first));
    for (int i = 0; i < 1000; i++) {
        OK(dat_cno_create(adapter.ia, DAT_OS_WAIT_PROXY_AGENT_NULL, &later));
        FAILS(DAT_INVALID_HANDLE, dat_cno_free(first));
        OK(dat_cno_free(later));
    }
}

CASE(an_object_in_use_is_not_freed) {
    struct adapter adapter = open_adapter();
    struct side side = new_side(&adapter);
    FAILS_WITH(DAT_INVALID_STATE, DAT_INVALID_STATE_PZ_IN_USE, dat_pz_free(adapter.pz));
    FAILS_WITH(DAT_INVALID_STATE, DAT_INVALID_STATE_EVD_IN_USE, dat_evd_free(side.sent));
    FAILS_WITH(DAT_INVALID_STATE, DAT_INVALID_STATE_EVD_IN_USE, dat_evd_free(adapter.async));
    OK(dat_ep_free(side.ep));
    OK(dat_evd_free(side.sent));
}

CASE(a_bad_handle_among_the_arguments_is_named) {
    struct adapter adapter = open_adapter(), other = open_adapter();
    struct side side = new_side(&adapter);
    DAT_HANDLE ia = adapter.ia, made;
    FAILS_WITH(DAT_INVALID_HANDLE, DAT_INVALID_HANDLE_PZ,
               dat_ep_create(ia, other.pz, side.received, side.sent, side.connections, NULL, &made));
    FAILS_WITH(DAT_INVALID_HANDLE, DAT_INVALID_HANDLE_EVD_RECV,
               dat_ep_create(ia, adapter.pz, side.connections, side.sent, side.connections, NULL, &made));
    FAILS_WITH(DAT_INVALID_HANDLE, DAT_INVALID_HANDLE_EVD_REQUEST,
               dat_ep_create(ia, adapter.pz, side.received, side.lmr, side.connections, NULL, &made));
    FAILS_WITH(DAT_INVALID_HANDLE, DAT_INVALID_HANDLE_EVD_CONN,
               dat_ep_create(ia, adapter.pz, side.received, side.sent, side.sent, NULL, &made));
    FAILS_WITH(DAT_INVALID_HANDLE, DAT_INVALID_HANDLE_EVD_CR, dat_psp_create(ia, 4000, side.sent, 0, &made));
    FAILS_WITH(DAT_INVALID_HANDLE, DAT_INVALID_HANDLE_CNO, dat_evd_create(ia, 4, side.ep, DAT_EVD_DTO_FLAG, &made));
}

CASE(a_bad_argument_is_named) {
    struct adapter adapter = open_adapter();
    struct side side = new_side(&adapter);
    DAT_SOCK_ADDR *address = adapter.limits.ia_address_ptr;
    DAT_LMR_TRIPLET range = local(&side, 0, 8);
    DAT_EP_ATTR huge = small_endpoint();
    DAT_HANDLE made;
    DAT_EVENT event;
    DAT_COUNT more;
#define BAD(number, call) FAILS_WITH(DAT_INVALID_PARAMETER, DAT_INVALID_ARG##number, call)
    BAD(2, dat_pz_create(adapter.ia, NULL));
    BAD(3, dat_ep_query(side.ep, DAT_EP_FIELD_ALL, NULL));
    BAD(2, dat_evd_create(adapter.ia, 0, NULL, DAT_EVD_DTO_FLAG, &made));
    BAD(4, dat_evd_create(adapter.ia, 4, NULL, 0x4000, &made));
    BAD(2, dat_evd_dequeue(side.sent, NULL));
    BAD(3, dat_evd_wait(side.sent, 0, 0, &event, &more));
    BAD(3, dat_evd_wait(side.sent, 0, 1 << 30, &event, &more));
    BAD(4, dat_evd_wait(side.sent, 0, 1, NULL, &more));
    BAD(5, dat_evd_wait(side.sent, 0, 1, &event, NULL));
    BAD(2, dat_evd_resize(side.sent, adapter.limits.max_evd_qlen + 1));
    BAD(2, dat_ep_post_recv(side.ep, -1, &range, COOKIE(0), 0));
    BAD(3, dat_ep_post_recv(side.ep, 1, NULL, COOKIE(0), 0));
    BAD(5, dat_ep_post_rdma_write(side.ep, 1, &range, COOKIE(0), NULL, 0));
    BAD(2, dat_ep_connect(side.ep, NULL, 1, TIME_LIMIT, 0, NULL, 0, 0));
    BAD(4, dat_ep_connect(side.ep, address, 1, 0, 0, NULL, 0, 0));
    BAD(5, dat_ep_connect(side.ep, address, 1, TIME_LIMIT, MEMORY_SIZE, side.memory, 0, 0));
    BAD(6, dat_ep_connect(side.ep, address, 1, TIME_LIMIT, 4, NULL, 0, 0));
    BAD(2, dat_ep_disconnect(side.ep, 7));
    huge.max_recv_dtos = adapter.limits.max_dto_per_ep + 1;
    BAD(6, dat_ep_create(adapter.ia, adapter.pz, side.received, side.sent, side.connections, &huge, &made));
    FAILS(DAT_MODEL_NOT_SUPPORTED, dat_ep_connect(side.ep, address, 1, TIME_LIMIT, 0, NULL, DAT_QOS_PREMIUM, 0));
    FAILS(DAT_INVALID_ADDRESS, dat_ep_connect(side.ep, &(DAT_SOCK_ADDR){AF_UNIX, ""}, 1, TIME_LIMIT, 0, NULL, 0, 0));
    FAILS(DAT_INSUFFICIENT_RESOURCES, dat_evd_create(adapter.ia, adapter.limits.max_evd_qlen + 1, NULL, DAT_EVD_DTO_FLAG, &made));
    FAILS(DAT_CONN_QUAL_IN_USE, dat_psp_create(adapter.ia, adapter.qualifier, adapter.requests, 0, &made));
    FAILS_WITH(DAT_INVALID_STATE, DAT_INVALID_STATE_EP_UNCONNECTED, dat_ep_post_send(side.ep, 1, &range, COOKIE(0), 0));
    FAILS(DAT_NOT_IMPLEMENTED, dat_extension_op(adapter.ia, DAT_IB_COLLECTIVE_BARRIER_OP));
}

struct race {
    struct side side;
    int calls;
};

static void *call_until_refused(void *argument) {
    struct race *race = argument;
    DAT_LMR_TRIPLET room = local(&race->side, 0, 8);
    DAT_EVENT event;
    while (DAT_GET_TYPE(dat_ep_post_recv(race->side.ep, 1, &room, COOKIE(0), 0)) != DAT_INVALID_HANDLE) {
        dat_evd_dequeue(race->side.received, &event);
        if (__atomic_add_fetch(&race->calls, 1, __ATOMIC_RELAXED) % 64 == 0) sched_yield();
    }
    return NULL;
}

CASE(calls_may_race_with_free_and_close) {
    for (int round = 0; round < 10; round++) {
        struct adapter adapter = open_adapter();
        struct race race = {.side = new_side(&adapter)};
        pthread_t threads[2];
        for (int i = 0; i < 2; i++) CHECK(pthread_create(&threads[i], NULL, call_until_refused, &race) == 0);
        while (__atomic_load_n(&race.calls, __ATOMIC_RELAXED) < 100) sched_yield();
        if (round % 2) OK(dat_ep_free(race.side.ep));
        OK(close_ia(adapter.ia));
        for (int i = 0; i < 2; i++) pthread_join(threads[i], NULL);
    }
}
