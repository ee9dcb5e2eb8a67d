/* No pointer argument needs any alignment. Each here is at an odd address, which covers every lesser fault. */
#include "check.h"

#include <sched.h>

/* The library's build for tests checks each access, so a case also fails where the processor would not mind. */
static void *odd_copy(const void *value, size_t size) { return memcpy((char *)malloc(size + 1) + 1, value, size); }

#define ODD(value) ({ __auto_type value_ = (value); (__typeof__(value_) *)odd_copy(&value_, sizeof value_); })
#define ROOM(type) ((type *)((char *)calloc(1, sizeof(type) + 1) + 1))
#define GET(pointer) ({ __typeof__(*(pointer)) got_; memcpy(&got_, (const void *)(pointer), sizeof got_); got_; })
/* Runs a call that writes to `out`, and gives what it wrote. */
#define RESULT(type, call) ({ type *out = ROOM(type); OK(call); GET(out); })

static DAT_EVENT waited(DAT_EVD_HANDLE evd, unsigned number) {
    DAT_EVENT event = RESULT(DAT_EVENT, dat_evd_wait(evd, TIME_LIMIT, 1, out, ROOM(DAT_COUNT)));
    CHECK(event.event_number == number && event.evd_handle == evd);
    return event;
}

static void polled(DAT_EVD_HANDLE evd, unsigned number, uint64_t cookie) {
    static char room[sizeof(DAT_EVENT) + 8] __attribute__((aligned(8)));
    DAT_EVENT *volatile out = (DAT_EVENT *)(room + 1);
    DAT_RETURN code;
    while (DAT_GET_TYPE(code = dat_evd_dequeue(evd, out)) == DAT_QUEUE_EMPTY) sched_yield();
    OK(code);
    DAT_EVENT event = GET(out);
    DAT_DTO_COMPLETION_EVENT_DATA *done = &event.event_data.dto_completion_event_data;
    CHECK(event.event_number == number && done->user_cookie.as_64 == cookie && done->status == DAT_DTO_SUCCESS);
}

#define POLLED(evd, cookie) polled(evd, DAT_DTO_COMPLETION_EVENT, cookie)

/* Four bytes at `offset`, and four more after a gap of four. */
static DAT_LMR_TRIPLET *two_segments(const struct side *side, size_t offset) {
    DAT_LMR_TRIPLET list[] = {local(side, offset, 4), local(side, offset + 8, 4)};
    return odd_copy(list, sizeof list);
}

static DAT_SOCK_ADDR *odd_address(const struct adapter *adapter) {
    return odd_copy(adapter->limits.ia_address_ptr, sizeof(struct sockaddr_in6));
}

CASE(misaligned_lists_carry_every_transfer) {
    struct adapter adapter = open_adapter();
    struct side client = new_side(&adapter), server = new_side(&adapter);
    connect_sides(&adapter, &client, &server);
    strcpy(client.memory, "abcd----efg");
    OK(dat_ep_post_recv(server.ep, 2, two_segments(&server, 0), COOKIE(1), 0));
    OK(dat_ep_post_send_with_invalidate(client.ep, 2, two_segments(&client, 0), COOKIE(2), 0, DAT_FALSE, 0));
    waited(server.received, DAT_DTO_COMPLETION_EVENT);
    POLLED(client.sent, 2);
    CHECK(strcmp(server.memory, "abcd") == 0 && strcmp(server.memory + 8, "efg") == 0);
    OK(dat_ep_post_rdma_write(client.ep, 2, two_segments(&client, 0), COOKIE(3), ODD(remote(&server, 32, 8)), 0));
    OK(dat_ep_post_rdma_read(client.ep, 2, two_segments(&client, 32), COOKIE(4), ODD(remote(&server, 32, 8)), 0));
    OK(dat_ep_post_rdma_read_to_rmr(client.ep, ODD(remote(&client, 64, 8)), COOKIE(5), ODD(remote(&server, 32, 8)), 0));
    for (int cookie = 3; cookie <= 5; cookie++) POLLED(client.sent, cookie);
    CHECK(strcmp(client.memory + 40, "efg") == 0 && strcmp(client.memory + 64, "abcdefg") == 0);
    OK(dat_lmr_sync_rdma_read(adapter.ia, two_segments(&client, 0), 2));
    OK(dat_lmr_sync_rdma_write(adapter.ia, two_segments(&client, 0), 2));
    FAILS(DAT_INVALID_PARAMETER, dat_ep_post_send(client.ep, 1 << 30, two_segments(&client, 0), COOKIE(6), 0));

    /* Enough calls for the library to have warmed up. */
    for (int round = 0; round < 80; round++) {
        client.memory[0] = round;
        OK(dat_ep_post_recv(server.ep, 1, ODD(local(&server, 0, 1)), COOKIE(round), 0));
        OK(dat_ep_post_send(client.ep, 1, ODD(local(&client, 0, 1)), COOKIE(round), 0));
        POLLED(server.received, round);
        POLLED(client.sent, round);
        CHECK(server.memory[0] == round);
    }
}

CASE(misaligned_arguments_reach_the_extensions) {
    struct adapter adapter = open_adapter();
    struct side client = new_side(&adapter), server = new_side(&adapter);
    DAT_IA_ATTR *limits = ROOM(DAT_IA_ATTR);
    OK(dat_ib_close_query(RESULT(DAT_HANDLE, dat_ib_open_query(adapter_name, out, DAT_IA_FIELD_ALL, limits,
                                                               DAT_PROVIDER_FIELD_ALL, ROOM(DAT_PROVIDER_ATTR)))));
    CHECK(GET(limits).max_dto_per_ep == adapter.limits.max_dto_per_ep);
    CHECK(RESULT(DAT_UINT64, dat_extension_op(adapter.ia, DAT_IB_QUERY_COUNTERS_OP, DCNT_IA_EP_CREATE, out, 0)) == 2);
    require(&adapter, DAT_IB_ATTR_IMMED_DATA);
    require(&adapter, DAT_IB_ATTR_CMP_AND_SWAP);
    connect_sides(&adapter, &client, &server);
    post_receive(&server, 1);
    OK(dat_ib_post_rdma_write_immed(client.ep, 2, two_segments(&client, 0), COOKIE(2), ODD(remote(&server, 0, 8)), 9, 0));
    DAT_EVENT received = waited(server.received, DAT_IB_DTO_EVENT);
    CHECK(EXTENSION(received)->val.immed.data == 9);
    OK(dat_ib_post_fetch_and_add(client.ep, 5, ODD(local(&client, 16, 8)), COOKIE(3), ODD(remote(&server, 16, 8)), 0));
    OK(dat_ib_post_cmp_and_swap(client.ep, 5ul, 7ul, ODD(local(&client, 25, 8)), COOKIE(4), ODD(remote(&server, 16, 8)), 0));
    for (int cookie = 2; cookie <= 4; cookie++) polled(client.sent, DAT_IB_DTO_EVENT, cookie);
    CHECK(client.memory[25] == 5 && server.memory[16] == 7);
}

CASE(misaligned_arguments_send_a_datagram) {
    struct adapter adapter = open_adapter();
    DAT_EP_ATTR attributes = small_endpoint();
    require(&adapter, DAT_IB_ATTR_UD);
    attributes.service_type = (DAT_SERVICE_TYPE)DAT_IB_SERVICE_TYPE_UD;
    struct side client = new_side_with(&adapter, ODD(attributes), NULL), server = new_side_with(&adapter, ODD(attributes), NULL);
    start_connect(&adapter, &client, NULL);
    DAT_EVENT request = waited(adapter.requests, DAT_IB_UD_CONNECTION_REQUEST_EVENT);
    OK(dat_cr_accept(request.event_data.cr_arrival_event_data.cr_handle, server.ep, 0, NULL));
    DAT_EVENT resolved = waited(client.connections, DAT_IB_UD_CONNECTION_EVENT_ESTABLISHED);
    strcpy(client.memory, "abcd----efg");
    post_receive(&server, 1);
    OK(dat_ib_post_send_ud(client.ep, 2, two_segments(&client, 0), ODD(EXTENSION(resolved)->remote_ah), COOKIE(2), 0));
    polled(server.received, DAT_IB_DTO_EVENT, 1);
    CHECK(strcmp(server.memory + 1024 + 40, "abcdefg") == 0);
    OK(dat_ib_ud_ah_free(client.ep, ODD(EXTENSION(resolved)->remote_ah)));
}

CASE(misaligned_arguments_make_connections) {
    struct adapter adapter = open_adapter();
    struct side client = new_side(&adapter), server = new_side(&adapter), twin = new_side(&adapter);
    DAT_CONN_QUAL *qualifier = ROOM(DAT_CONN_QUAL);
    DAT_HANDLE point = RESULT(DAT_HANDLE, dat_psp_create_any(adapter.ia, qualifier, adapter.requests, 0, out));
    CHECK(RESULT(DAT_PSP_PARAM, dat_psp_query(point, DAT_PSP_FIELD_ALL, out)).conn_qual == GET(qualifier));
    OK(dat_ep_connect(client.ep, odd_address(&adapter), GET(qualifier), TIME_LIMIT, 5, odd_copy("asks", 5), 0, 0));
    DAT_CR_HANDLE request = waited(adapter.requests, DAT_CONNECTION_REQUEST_EVENT).event_data.cr_arrival_event_data.cr_handle;
    CHECK(strcmp(RESULT(DAT_CR_PARAM, dat_cr_query(request, DAT_CR_FIELD_ALL, out)).private_data, "asks") == 0);
    OK(dat_cr_accept(request, server.ep, 4, odd_copy("yes", 4)));
    CHECK(strcmp(waited(client.connections, DAT_CONNECTION_EVENT_ESTABLISHED).event_data.connect_event_data.private_data, "yes") == 0);
    OK(dat_ep_dup_connect(twin.ep, client.ep, TIME_LIMIT, 5, odd_copy("asks", 5), 0));
    OK(dat_cr_reject(next_request(adapter.requests), 3, odd_copy("no", 3)));
    CHECK(strcmp(waited(twin.connections, DAT_CONNECTION_EVENT_PEER_REJECTED).event_data.connect_event_data.private_data, "no") == 0);
    CHECK(RESULT(DAT_EP_STATE, dat_ep_get_status(client.ep, out, ROOM(DAT_BOOLEAN), ROOM(DAT_BOOLEAN))) == DAT_EP_STATE_CONNECTED);

    DAT_COMM stream = {AF_INET, SOCK_STREAM, 0};
    point = RESULT(DAT_HANDLE, dat_csp_create(adapter.ia, ODD(stream), odd_address(&adapter), adapter.requests, out));
    DAT_SOCK_ADDR *place = odd_copy(RESULT(DAT_CSP_PARAM, dat_csp_query(point, DAT_CSP_FIELD_ALL, out)).address_ptr, 28);
    OK(dat_ep_common_connect(new_side(&adapter).ep, place, TIME_LIMIT, 5, odd_copy("asks", 5)));
    next_request(adapter.requests);

    point = RESULT(DAT_HANDLE, dat_psp_create(adapter.ia, 4701, adapter.requests, 0, out));
    OK(dat_psp_free(point));
    point = RESULT(DAT_HANDLE, dat_rsp_create(adapter.ia, 4702, new_side(&adapter).ep, adapter.requests, out));
    CHECK(RESULT(DAT_RSP_PARAM, dat_rsp_query(point, DAT_RSP_FIELD_ALL, out)).conn_qual == 4702);
}

CASE(misaligned_arguments_make_and_query_objects) {
    DAT_HANDLE *async = ROOM(DAT_HANDLE), ia = RESULT(DAT_HANDLE, dat_ia_open(adapter_name, 8, async, out));
    CHECK(RESULT(DAT_HANDLE, dat_ia_query(ia, out, DAT_IA_FIELD_ALL, ROOM(DAT_IA_ATTR), DAT_PROVIDER_FIELD_ALL,
                                          ROOM(DAT_PROVIDER_ATTR))) == GET(async));
    CHECK(RESULT(DAT_HANDLE, dats_get_ia_handle(ia, out)) == ia);
    DAT_HANDLE pz = RESULT(DAT_HANDLE, dat_pz_create(ia, out));
    CHECK(RESULT(DAT_PZ_PARAM, dat_pz_query(pz, DAT_PZ_FIELD_ALL, out)).ia_handle == ia);
    CHECK(RESULT(DAT_HANDLE_TYPE, dat_get_handle_type(pz, out)) == DAT_HANDLE_TYPE_PZ);
    OK(dat_set_consumer_context(pz, COOKIE(7)));
    CHECK(RESULT(DAT_CONTEXT, dat_get_consumer_context(pz, out)).as_64 == 7);

    DAT_VADDR *start = ROOM(DAT_VADDR);
    DAT_REGION_DESCRIPTION memory = {.for_va = ROOM(uint64_t)};
    DAT_HANDLE lmr = RESULT(DAT_HANDLE, dat_lmr_create(ia, DAT_MEM_TYPE_VIRTUAL, memory, 8, pz, DAT_MEM_PRIV_ALL_FLAG, 0, out,
                                                       ROOM(DAT_UINT32), ROOM(DAT_UINT32), ROOM(DAT_VLEN), start));
    CHECK(RESULT(DAT_LMR_PARAM, dat_lmr_query(lmr, DAT_LMR_FIELD_ALL, out)).registered_address == GET(start));

    DAT_FD *descriptor = ROOM(DAT_FD);
    DAT_HANDLE cno = RESULT(DAT_HANDLE, dat_cno_fd_create(ia, descriptor, out));
    CHECK(RESULT(DAT_CNO_PARAM, dat_cno_query(cno, DAT_CNO_FIELD_ALL, out)).proxy.fd == GET(descriptor));
    OK(dat_cno_free(RESULT(DAT_HANDLE, dat_cno_create(ia, DAT_OS_WAIT_PROXY_AGENT_NULL, out))));
    DAT_HANDLE evd = RESULT(DAT_HANDLE, dat_evd_create(ia, 32, cno, DAT_EVD_SOFTWARE_FLAG | DAT_EVD_DTO_FLAG, out));
    CHECK(RESULT(DAT_EVD_PARAM, dat_evd_query(evd, DAT_EVD_FIELD_ALL, out)).cno_handle == cno);
    DAT_EVENT event = {DAT_SOFTWARE_EVENT, .event_data.software_event_data.pointer = start};
    OK(dat_evd_post_se(evd, ODD(event)));
    CHECK(RESULT(DAT_HANDLE, dat_cno_wait(cno, TIME_LIMIT, out)) == evd);
    CHECK(RESULT(DAT_EVENT, dat_evd_dequeue(evd, out)).event_data.software_event_data.pointer == start);
    FAILS(DAT_QUEUE_EMPTY, dat_cno_trigger(cno, ROOM(DAT_HANDLE)));

    DAT_HANDLE ep = RESULT(DAT_HANDLE, dat_ep_create(ia, pz, evd, evd, NULL, ODD(small_endpoint()), out));
    OK(dat_ep_modify(ep, DAT_EP_FIELD_EP_ATTR_MAX_RECV_DTOS, ODD(((DAT_EP_PARAM){.ep_attr.max_recv_dtos = 5}))));
    CHECK(RESULT(DAT_EP_PARAM, dat_ep_query(ep, DAT_EP_FIELD_ALL, out)).ep_attr.max_recv_dtos == 5);
    OK(dat_ep_recv_query(ep, ROOM(DAT_COUNT), ROOM(DAT_COUNT)));
}

CASE(misaligned_arguments_serve_shared_queues_and_windows) {
    struct adapter adapter = open_adapter();
    if (adapter.limits.max_srqs == 0 || adapter.limits.max_rmrs == 0) skip("shared receive queues or windows");
    DAT_SRQ_ATTR sizes = {.max_recv_dtos = 4, .max_recv_iov = 2};
    DAT_HANDLE srq = RESULT(DAT_HANDLE, dat_srq_create(adapter.ia, adapter.pz, ODD(sizes), out));
    struct side client = new_side(&adapter), server = new_side_with(&adapter, ODD(small_endpoint()), srq);
    OK(dat_srq_post_recv(srq, 2, two_segments(&server, 0), COOKIE(1)));
    CHECK(RESULT(DAT_SRQ_PARAM, dat_srq_query(srq, DAT_SRQ_FIELD_ALL, out)).outstanding_dto_count == 1);
    connect_sides(&adapter, &client, &server);
    strcpy(client.memory, "abcd----efg");
    OK(dat_ep_post_send(client.ep, 2, two_segments(&client, 0), COOKIE(2), 0));
    POLLED(server.received, 1);
    CHECK(strcmp(server.memory + 8, "efg") == 0);

    OK(dat_rmr_free(RESULT(DAT_HANDLE, dat_rmr_create_for_ep(adapter.pz, out))));
    DAT_HANDLE rmr = RESULT(DAT_HANDLE, dat_rmr_create(adapter.pz, out));
    DAT_RMR_CONTEXT key = RESULT(DAT_RMR_CONTEXT, dat_rmr_bind(rmr, server.lmr, ODD(local(&server, 0, 8)),
                                                               DAT_MEM_PRIV_REMOTE_READ_FLAG, 0, server.ep, COOKIE(3), 0, out));
    waited(server.sent, DAT_RMR_BIND_COMPLETION_EVENT);
    CHECK(RESULT(DAT_RMR_PARAM, dat_rmr_query(rmr, DAT_RMR_FIELD_ALL, out)).rmr_context == key);
}

static DAT_PROVIDER *packed_table;

static DAT_RETURN open_packed(const DAT_NAME_PTR name, DAT_COUNT length, DAT_EVD_HANDLE *async, DAT_IA_HANDLE *ia) {
    void *handle = &packed_table;
    (void)name, (void)length, (void)async;
    memcpy((void *)ia, &handle, sizeof handle);
    return DAT_SUCCESS;
}

static DAT_RETURN close_packed(DAT_IA_HANDLE ia, DAT_CLOSE_FLAGS flags) { return ia && !flags ? DAT_SUCCESS : DAT_ABORT; }

CASE(misaligned_arguments_reach_the_registry) {
    DAT_PROVIDER_INFO *first = ROOM(DAT_PROVIDER_INFO), *own = ODD(((DAT_PROVIDER_INFO){"packed", 2, 0, DAT_FALSE}));
    CHECK(strcmp(RESULT(const char *, dat_strerror(DAT_ABORT, out, ROOM(const char *))), "DAT_ABORT") == 0);
    packed_table = ODD(((DAT_PROVIDER){"packed", .ia_open_func = open_packed, .ia_close_func = close_packed}));
    OK(dat_registry_add_provider(packed_table, own));
    CHECK(RESULT(DAT_COUNT, dat_registry_list_providers(1, out, ODD(first))) == 1 && GET(first).dapl_version_major == 2);
    CHECK(RESULT(DAT_HA_RELATIONSHIP, dat_registry_providers_related("packed", "packed", out)) == DAT_HA_FALSE);
    OK(dat_ia_close(RESULT(DAT_HANDLE, dat_ia_open("packed", 8, ROOM(DAT_HANDLE), out)), DAT_CLOSE_ABRUPT_FLAG));
    OK(dat_registry_remove_provider(packed_table, own));
}
