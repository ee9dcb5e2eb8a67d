#include "check.h"

struct adapter open_adapter(void) {
    struct adapter adapter = {0};
    OK(dat_ia_open(adapter_name, 8, &adapter.async, &adapter.ia));
    OK(dat_ia_query(adapter.ia, NULL, DAT_IA_FIELD_ALL, &adapter.limits, 0, NULL));
    OK(dat_pz_create(adapter.ia, &adapter.pz));
    adapter.requests = new_evd(&adapter, DAT_EVD_CR_FLAG);
    OK(dat_psp_create_any(adapter.ia, &adapter.qualifier, adapter.requests, DAT_PSP_CONSUMER_FLAG, &adapter.psp));
    return adapter;
}

const char *named_attribute(const struct adapter *adapter, const char *name) {
    DAT_PROVIDER_ATTR provider;
    OK(dat_ia_query(adapter->ia, NULL, 0, NULL, DAT_PROVIDER_FIELD_ALL, &provider));
    for (int i = 0; i < provider.num_provider_specific_attr; i++)
        if (strcmp(provider.provider_specific_attr[i].name, name) == 0) return provider.provider_specific_attr[i].value;
    return NULL;
}

void require(const struct adapter *adapter, const char *name) {
    const char *value = named_attribute(adapter, name);
    if (!value || strcmp(value, "TRUE") != 0) skip(name);
}

DAT_EVD_HANDLE new_evd(const struct adapter *adapter, DAT_EVD_FLAGS flags) {
    DAT_EVD_HANDLE evd;
    OK(dat_evd_create(adapter->ia, 32, DAT_HANDLE_NULL, flags, &evd));
    return evd;
}

DAT_EP_ATTR small_endpoint(void) {
    return (DAT_EP_ATTR){.max_recv_dtos = 8, .max_request_dtos = 8, .max_recv_iov = 2, .max_request_iov = 2,
                         .max_rdma_read_in = 2, .max_rdma_read_out = 2, .srq_soft_hw = DAT_HW_DEFAULT};
}

struct side new_side_with(const struct adapter *adapter, const DAT_EP_ATTR *attributes, DAT_SRQ_HANDLE srq) {
    struct side side = {
        .sent = new_evd(adapter, DAT_EVD_DTO_FLAG | DAT_EVD_RMR_BIND_FLAG),
        .received = new_evd(adapter, DAT_EVD_DTO_FLAG),
        .connections = new_evd(adapter, DAT_EVD_CONNECTION_FLAG),
        .memory = calloc(1, MEMORY_SIZE),
    };
    OK(dat_lmr_create(adapter->ia, DAT_MEM_TYPE_VIRTUAL, (DAT_REGION_DESCRIPTION){.for_va = side.memory}, MEMORY_SIZE,
                      adapter->pz, DAT_MEM_PRIV_ALL_FLAG | DAT_IB_MEM_PRIV_REMOTE_ATOMIC, DAT_VA_TYPE_VA, &side.lmr,
                      &side.local_key, &side.remote_key, NULL, NULL));
    if (srq)
        OK(dat_ep_create_with_srq(adapter->ia, adapter->pz, side.received, side.sent, side.connections, srq, attributes,
                                  &side.ep));
    else
        OK(dat_ep_create(adapter->ia, adapter->pz, side.received, side.sent, side.connections, attributes, &side.ep));
    return side;
}

struct side new_side(const struct adapter *adapter) { return new_side_with(adapter, NULL, DAT_HANDLE_NULL); }

void start_connect(const struct adapter *adapter, const struct side *client, char *data) {
    OK(dat_ep_connect(client->ep, adapter->limits.ia_address_ptr, adapter->qualifier, TIME_LIMIT,
                      data ? strlen(data) + 1 : 0, data, DAT_QOS_BEST_EFFORT, DAT_CONNECT_DEFAULT_FLAG));
}

DAT_CR_HANDLE next_request(DAT_EVD_HANDLE requests) {
    return NEXT(requests, DAT_CONNECTION_REQUEST_EVENT).event_data.cr_arrival_event_data.cr_handle;
}

void accept_and_establish(DAT_CR_HANDLE request, const struct side *client, const struct side *server) {
    OK(dat_cr_accept(request, server->ep, 0, NULL));
    CHECK(NEXT(client->connections, DAT_CONNECTION_EVENT_ESTABLISHED).event_data.connect_event_data.ep_handle == client->ep);
    CHECK(NEXT(server->connections, DAT_CONNECTION_EVENT_ESTABLISHED).event_data.connect_event_data.ep_handle == server->ep);
}

void connect_sides(const struct adapter *adapter, const struct side *client, const struct side *server) {
    start_connect(adapter, client, NULL);
    accept_and_establish(next_request(adapter->requests), client, server);
}

DAT_LMR_TRIPLET local(const struct side *side, size_t offset, size_t length) {
    return (DAT_LMR_TRIPLET){(uintptr_t)side->memory + offset, length, side->local_key};
}

DAT_RMR_TRIPLET remote(const struct side *side, size_t offset, size_t length) {
    return (DAT_RMR_TRIPLET){(uintptr_t)side->memory + offset, length, side->remote_key};
}

void post_receive(const struct side *side, uint64_t cookie) {
    DAT_LMR_TRIPLET room = local(side, 1024, 1024);
    OK(dat_ep_post_recv(side->ep, 1, &room, COOKIE(cookie), DAT_COMPLETION_DEFAULT_FLAG));
}

void exchange(const struct side *from, const struct side *to) {
    static int serial;
    int length = sprintf(from->memory, "message %d", __atomic_add_fetch(&serial, 1, __ATOMIC_RELAXED)) + 1;
    DAT_LMR_TRIPLET message = local(from, 0, length);
    post_receive(to, 71);
    OK(dat_ep_post_send(from->ep, 1, &message, COOKIE(72), DAT_COMPLETION_DEFAULT_FLAG));
    DAT_DTO_COMPLETION_EVENT_DATA received = DONE(to->received, 71).event_data.dto_completion_event_data;
    CHECK(received.ep_handle == to->ep && received.operation == DAT_DTO_RECEIVE);
    CHECK(received.transfered_length == (unsigned)length && strcmp(to->memory + 1024, from->memory) == 0);
    DAT_DTO_COMPLETION_EVENT_DATA sent = DONE(from->sent, 72).event_data.dto_completion_event_data;
    CHECK(sent.ep_handle == from->ep && sent.operation == DAT_DTO_SEND && sent.transfered_length == (unsigned)length);
}
