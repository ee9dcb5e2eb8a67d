/* The InfiniBand extensions. */
#include "check.h"

#define EXTENDED(evd, cookie) COMPLETION(evd, DAT_IB_DTO_EVENT, cookie, DAT_DTO_SUCCESS)

CASE(immediate_data_arrives_with_the_write) {
    struct adapter adapter = open_adapter();
    require(&adapter, DAT_IB_ATTR_IMMED_DATA);
    struct side client = new_side(&adapter), server = new_side(&adapter);
    DAT_LMR_TRIPLET source = local(&client, 0, 10);
    DAT_RMR_TRIPLET target = remote(&server, 0, 10);
    connect_sides(&adapter, &client, &server);
    strcpy(client.memory, "immediate");
    post_receive(&server, 1);
    OK(dat_ib_post_rdma_write_immed(client.ep, 1, &source, COOKIE(2), &target, 0x81020304, 0));
    DAT_EVENT received = EXTENDED(server.received, 1), sent = EXTENDED(client.sent, 2);
    CHECK(EXTENSION(received)->type == DAT_IB_RDMA_WRITE_IMMED_DATA && EXTENSION(received)->val.immed.data == 0x81020304);
    CHECK(received.event_data.dto_completion_event_data.transfered_length == 10 && strcmp(server.memory, "immediate") == 0);
    CHECK(EXTENSION(sent)->type == DAT_IB_RDMA_WRITE_IMMED && EXTENSION(sent)->status == DAT_OP_SUCCESS);
}

CASE(atomics_take_all_64_bits) {
    struct adapter adapter = open_adapter();
    require(&adapter, DAT_IB_ATTR_CMP_AND_SWAP);
    struct side client = new_side(&adapter), server = new_side(&adapter);
    DAT_LMR_TRIPLET result = local(&client, 0, 8);
    DAT_RMR_TRIPLET word = remote(&server, 0, 8);
    uint64_t *old = (uint64_t *)client.memory, *value = (uint64_t *)server.memory, big = 1ul << 40;
    connect_sides(&adapter, &client, &server);
    *value = 5;
    OK(dat_ib_post_fetch_and_add(client.ep, big, &result, COOKIE(big + 1), &word, 0));
    DAT_EVENT done = EXTENDED(client.sent, big + 1);
    CHECK(EXTENSION(done)->type == DAT_IB_FETCH_AND_ADD && *old == 5 && *value == big + 5);
    OK(dat_ib_post_cmp_and_swap(client.ep, big + 5, big << 20, &result, COOKIE(2), &word, 0));
    done = EXTENDED(client.sent, 2);
    CHECK(EXTENSION(done)->type == DAT_IB_CMP_AND_SWAP && *old == big + 5 && *value == big << 20);
}

CASE(datagrams_go_to_a_resolved_address_handle) {
    struct adapter adapter = open_adapter();
    DAT_EP_ATTR attributes = small_endpoint();
    attributes.service_type = (DAT_SERVICE_TYPE)DAT_IB_SERVICE_TYPE_UD;
    if (strcmp(named_attribute(&adapter, DAT_IB_ATTR_UD), "TRUE") != 0) {
        struct side side = new_side(&adapter);
        FAILS(DAT_MODEL_NOT_SUPPORTED,
              dat_ep_create(adapter.ia, adapter.pz, side.received, side.sent, side.connections, &attributes, &side.ep));
        skip(DAT_IB_ATTR_UD);
    }
    struct side client = new_side_with(&adapter, &attributes, NULL), server = new_side_with(&adapter, &attributes, NULL);
    DAT_LMR_TRIPLET message = local(&client, 0, 9);
    start_connect(&adapter, &client, "asks");
    DAT_EVENT request = NEXT(adapter.requests, DAT_IB_UD_CONNECTION_REQUEST_EVENT);
    OK(dat_cr_accept(request.event_data.cr_arrival_event_data.cr_handle, server.ep, 8, "answers"));
    DAT_EVENT active = NEXT(client.connections, DAT_IB_UD_CONNECTION_EVENT_ESTABLISHED);
    DAT_EVENT passive = NEXT(server.connections, DAT_IB_UD_CONNECTION_EVENT_ESTABLISHED);
    CHECK(EXTENSION(active)->type == DAT_IB_UD_REMOTE_AH && EXTENSION(passive)->type == DAT_IB_UD_PASSIVE_REMOTE_AH);
    CHECK(strcmp(active.event_data.connect_event_data.private_data, "answers") == 0);
    CHECK(strcmp(passive.event_data.connect_event_data.private_data, "asks") == 0);
    OK(dat_ib_ud_cm_free(client.ep, EXTENSION(active)->context));
    FAILS(DAT_INVALID_PARAMETER, dat_ib_ud_cm_free(client.ep, EXTENSION(active)->context));
    OK(dat_ib_ud_ah_free(server.ep, &EXTENSION(passive)->remote_ah));

    strcpy(client.memory, "datagram");
    post_receive(&server, 1);
    OK(dat_ib_post_send_ud(client.ep, 1, &message, &EXTENSION(active)->remote_ah, COOKIE(2), 0));
    DAT_EVENT received = EXTENDED(server.received, 1), sent = EXTENDED(client.sent, 2);
    CHECK(EXTENSION(received)->type == DAT_IB_UD_RECV && EXTENSION(sent)->type == DAT_IB_UD_SEND);
    CHECK(received.event_data.dto_completion_event_data.transfered_length == 49);
    CHECK(strcmp(server.memory + 1024 + 40, "datagram") == 0);

    start_connect(&adapter, &client, NULL);
    request = NEXT(adapter.requests, DAT_IB_UD_CONNECTION_REQUEST_EVENT);
    OK(dat_cr_reject(request.event_data.cr_arrival_event_data.cr_handle, 0, NULL));
    NEXT(client.connections, DAT_IB_UD_CONNECTION_REJECT_EVENT);
}

/* The header's own macro for this names a constant that does not exist. */
static uint64_t counter(DAT_HANDLE object, int which, int reset) {
    DAT_UINT64 value;
    OK(dat_extension_op(object, DAT_IB_QUERY_COUNTERS_OP, which, &value, reset));
    return value;
}

CASE(counters_count_and_reset) {
    struct adapter adapter = open_adapter();
    struct side client = new_side(&adapter), server = new_side(&adapter);
    DAT_UINT64 all[DCNT_EP_ALL_COUNTERS + 1] = {[DCNT_EP_ALL_COUNTERS] = 7};
    connect_sides(&adapter, &client, &server);
    exchange(&client, &server);
    exchange(&client, &server);
    CHECK(counter(client.ep, DCNT_EP_POST_SEND, 1) == 2 && counter(client.ep, DCNT_EP_POST_SEND, 0) == 0);
    CHECK(counter(client.ep, DCNT_EP_POST_SEND_DATA, 0) == 20);
    OK(dat_extension_op(server.ep, DAT_IB_QUERY_COUNTERS_OP, DCNT_EP_ALL_COUNTERS, all, 0));
    CHECK(all[DCNT_EP_RECV] == 2 && all[DCNT_EP_RECV_DATA] == 20 && all[DCNT_EP_ALL_COUNTERS] == 7);
    CHECK(counter(server.received, DCNT_EVD_WAIT, 0) == 2);
    OK(dat_ep_free(client.ep));
    CHECK(counter(adapter.ia, DCNT_IA_EP_CREATE, 0) == 2 && counter(adapter.ia, DCNT_IA_EP_FREE, 0) == 1);
    CHECK(counter(adapter.ia, DCNT_IA_SP_CR_ACCEPTED, 0) == 1);
    FAILS(DAT_INVALID_PARAMETER, dat_extension_op(server.ep, DAT_IB_QUERY_COUNTERS_OP, DCNT_EP_ALL_COUNTERS + 1, all, 0));
    FAILS(DAT_INVALID_HANDLE, dat_extension_op(adapter.pz, DAT_IB_QUERY_COUNTERS_OP, 0, all, 0));
}

CASE(an_adapter_can_be_queried_by_name) {
    DAT_IA_ATTR limits;
    DAT_PROVIDER_ATTR provider;
    DAT_HANDLE query;
    OK(dat_ib_open_query(adapter_name, &query, DAT_IA_FIELD_ALL, &limits, DAT_PROVIDER_FIELD_ALL, &provider));
    CHECK(limits.max_dto_per_ep > 0 && limits.extension_supported == DAT_EXTENSION_IB && limits.extension_version == 209);
    CHECK(provider.dapl_version_major == 2 && provider.max_private_data_size >= 48);
    OK(dat_ib_close_query(query));
    FAILS(DAT_INVALID_HANDLE, dat_ib_close_query(query));
    FAILS(DAT_PROVIDER_NOT_FOUND, dat_ib_open_query("no-such-adapter", &query, 0, NULL, 0, NULL));
}
