/* Regions and windows. */
#include "check.h"

struct bound {
    struct adapter adapter;
    struct side client, server;
    DAT_RMR_HANDLE rmr;
    /* Bytes 100 to 163 of the server's memory. */
    DAT_RMR_TRIPLET window;
};

static void await_bind(const struct bound *bound, uint64_t cookie) {
    DAT_EVENT event = NEXT(bound->server.sent, DAT_RMR_BIND_COMPLETION_EVENT);
    DAT_RMR_BIND_COMPLETION_EVENT_DATA *done = &event.event_data.rmr_completion_event_data;
    CHECK(done->rmr_handle == bound->rmr && done->user_cookie.as_64 == cookie && done->status == DAT_RMR_BIND_SUCCESS);
}

static DAT_EVENT write_to(const struct bound *bound, DAT_RMR_TRIPLET target, unsigned status) {
    DAT_LMR_TRIPLET source = local(&bound->client, 0, 8);
    strcpy(bound->client.memory, "written");
    OK(dat_ep_post_rdma_write(bound->client.ep, 1, &source, COOKIE(5), &target, 0));
    return COMPLETION(bound->client.sent, DAT_DTO_COMPLETION_EVENT, 5, status);
}

/* Binds a window, and proves that it lets a write in. */
static struct bound bind_window(DAT_RETURN (*create)(DAT_PZ_HANDLE, DAT_RMR_HANDLE *)) {
    struct bound bound = {.adapter = open_adapter()};
    if (bound.adapter.limits.max_rmrs == 0) skip("windows");
    bound.client = new_side(&bound.adapter);
    bound.server = new_side(&bound.adapter);
    DAT_LMR_TRIPLET range = local(&bound.server, 100, 64);
    bound.window = remote(&bound.server, 100, 64);
    connect_sides(&bound.adapter, &bound.client, &bound.server);
    OK(create(bound.adapter.pz, &bound.rmr));
    OK(dat_rmr_bind(bound.rmr, bound.server.lmr, &range, DAT_MEM_PRIV_REMOTE_WRITE_FLAG, DAT_VA_TYPE_VA, bound.server.ep,
                    COOKIE(1), 0, &bound.window.rmr_context));
    await_bind(&bound, 1);
    CHECK(write_to(&bound, bound.window, DAT_DTO_SUCCESS).event_data.dto_completion_event_data.operation == DAT_DTO_RDMA_WRITE);
    CHECK(strcmp(bound.server.memory + 100, "written") == 0);
    memset(bound.server.memory, 0, MEMORY_SIZE);
    return bound;
}

static void check_refused(const struct bound *bound, DAT_RMR_TRIPLET target) {
    write_to(bound, target, DAT_DTO_ERR_REMOTE_ACCESS);
    for (int i = 0; i < MEMORY_SIZE; i++) CHECK(bound->server.memory[i] == 0);
}

CASE(a_window_holds_its_region_and_grants_only_its_rights) {
    struct bound bound = bind_window(dat_rmr_create);
    DAT_RMR_PARAM now;
    OK(dat_rmr_query(bound.rmr, DAT_RMR_FIELD_ALL, &now));
    CHECK(now.pz_handle == bound.adapter.pz && now.rmr_context == bound.window.rmr_context);
    CHECK(now.lmr_triplet.segment_length == 64 && now.mem_priv == DAT_MEM_PRIV_REMOTE_WRITE_FLAG);
    FAILS(DAT_INVALID_STATE, dat_lmr_free(bound.server.lmr));
    DAT_LMR_TRIPLET room = local(&bound.client, 0, 8);
    OK(dat_ep_post_rdma_read(bound.client.ep, 1, &room, COOKIE(2), &bound.window, 0));
    COMPLETION(bound.client.sent, DAT_DTO_COMPLETION_EVENT, 2, DAT_DTO_ERR_REMOTE_ACCESS);
}

CASE(binding_no_bytes_revokes_a_window) {
    struct bound bound = bind_window(dat_rmr_create);
    OK(dat_rmr_bind(bound.rmr, NULL, &(DAT_LMR_TRIPLET){0}, 0, DAT_VA_TYPE_VA, bound.server.ep, COOKIE(2), 0, NULL));
    await_bind(&bound, 2);
    check_refused(&bound, bound.window);
    OK(dat_lmr_free(bound.server.lmr));
}

CASE(freeing_a_window_revokes_it) {
    struct bound bound = bind_window(dat_rmr_create);
    OK(dat_rmr_free(bound.rmr));
    check_refused(&bound, bound.window);
}

CASE(a_send_can_invalidate_the_peers_window) {
    struct bound bound = bind_window(dat_rmr_create);
    post_receive(&bound.server, 3);
    OK(dat_ep_post_send_with_invalidate(bound.client.ep, 0, NULL, COOKIE(4), 0, DAT_TRUE, bound.window.rmr_context));
    DAT_DTO_COMPLETION_EVENT_DATA received = DONE(bound.server.received, 3).event_data.dto_completion_event_data;
    CHECK(received.operation == DAT_DTO_RECEIVE_WITH_INVALIDATE);
    CHECK(received.rmr_context == bound.window.rmr_context);
    DONE(bound.client.sent, 4);
    check_refused(&bound, bound.window);
}

CASE(a_read_can_land_in_a_window) {
    struct bound bound = bind_window(dat_rmr_create);
    DAT_RMR_TRIPLET source = remote(&bound.client, 0, 64), beyond = bound.window;
    strcpy(bound.client.memory, "fetched");
    beyond.virtual_address++;
    FAILS(DAT_PROTECTION_VIOLATION, dat_ep_post_rdma_read_to_rmr(bound.server.ep, &beyond, COOKIE(6), &source, 0));
    OK(dat_ep_post_rdma_read_to_rmr(bound.server.ep, &bound.window, COOKIE(6), &source, 0));
    CHECK(DONE(bound.server.sent, 6).event_data.dto_completion_event_data.operation == DAT_DTO_RDMA_READ);
    CHECK(strcmp(bound.server.memory + 100, "fetched") == 0);
    OK(dat_rmr_free(bound.rmr));
    FAILS(DAT_PROTECTION_VIOLATION, dat_ep_post_rdma_read_to_rmr(bound.server.ep, &bound.window, COOKIE(7), &source, 0));
}

CASE(a_region_can_be_registered_again_from_its_handle) {
    struct adapter adapter = open_adapter();
    struct side client = new_side(&adapter), server = new_side(&adapter);
    DAT_LMR_PARAM now;
    DAT_LMR_HANDLE first = server.lmr;
    connect_sides(&adapter, &client, &server);
    OK(dat_lmr_create(adapter.ia, DAT_MEM_TYPE_LMR, (DAT_REGION_DESCRIPTION){.for_lmr_handle = first}, 0, adapter.pz,
                      DAT_MEM_PRIV_LOCAL_WRITE_FLAG, DAT_VA_TYPE_VA, &server.lmr, &server.local_key, NULL, NULL, NULL));
    OK(dat_lmr_free(first));
    OK(dat_lmr_query(server.lmr, DAT_LMR_FIELD_ALL, &now));
    CHECK(now.registered_address == (uintptr_t)server.memory && now.registered_size == MEMORY_SIZE);
    CHECK(now.pz_handle == adapter.pz && now.lmr_context == server.local_key && now.mem_priv == DAT_MEM_PRIV_LOCAL_WRITE_FLAG);
    exchange(&client, &server);
}

CASE(memory_that_cannot_be_registered_is_refused) {
    struct adapter adapter = open_adapter();
    char bytes[8];
    DAT_REGION_DESCRIPTION memory = {.for_va = bytes}, null = {0};
    DAT_LMR_HANDLE lmr;
#define REGISTER(kind, memory, length, addressing) \
    dat_lmr_create(adapter.ia, kind, memory, length, adapter.pz, DAT_MEM_PRIV_ALL_FLAG, addressing, &lmr, NULL, NULL, NULL, NULL)
    FAILS(DAT_LENGTH_ERROR, REGISTER(DAT_MEM_TYPE_VIRTUAL, memory, 0, DAT_VA_TYPE_VA));
    FAILS_WITH(DAT_INVALID_PARAMETER, DAT_INVALID_ARG3, REGISTER(DAT_MEM_TYPE_VIRTUAL, null, 8, DAT_VA_TYPE_VA));
    FAILS_WITH(DAT_INVALID_PARAMETER, DAT_INVALID_ARG2, REGISTER(9, memory, 8, DAT_VA_TYPE_VA));
    FAILS(DAT_MODEL_NOT_SUPPORTED, REGISTER(DAT_MEM_TYPE_VIRTUAL, memory, 8, DAT_VA_TYPE_ZB));
    OK(REGISTER(DAT_MEM_TYPE_SHARED_VIRTUAL, memory, 8, DAT_VA_TYPE_VA));
}
