/* Endpoints, service points and requests. */
#include "check.h"

static DAT_EP_STATE state_of(DAT_EP_HANDLE ep) {
    DAT_EP_STATE state;
    OK(dat_ep_get_status(ep, &state, NULL, NULL));
    return state;
}

static void check_data(DAT_EVENT event, const char *expected) {
    DAT_CONNECTION_EVENT_DATA *data = &event.event_data.connect_event_data;
    CHECK(data->private_data_size > (int)strlen(expected) && strcmp(data->private_data, expected) == 0);
}

CASE(private_data_travels_with_request_accept_and_reject) {
    struct adapter adapter = open_adapter();
    struct side client = new_side(&adapter), server = new_side(&adapter);
    DAT_CR_PARAM request;

    start_connect(&adapter, &client, "first");
    DAT_CR_ARRIVAL_EVENT_DATA arrival = NEXT(adapter.requests, DAT_CONNECTION_REQUEST_EVENT).event_data.cr_arrival_event_data;
    CHECK(arrival.sp_handle.psp_handle == adapter.psp && arrival.conn_qual == adapter.qualifier);
    CHECK(arrival.local_ia_address_ptr->sa_family == adapter.limits.ia_address_ptr->sa_family);
    FAILS_WITH(DAT_INVALID_PARAMETER, DAT_INVALID_ARG3, dat_cr_accept(arrival.cr_handle, server.ep, MEMORY_SIZE, server.memory));
    OK(dat_cr_reject(arrival.cr_handle, 3, "no"));
    check_data(NEXT(client.connections, DAT_CONNECTION_EVENT_PEER_REJECTED), "no");

    OK(dat_ep_reset(client.ep));
    start_connect(&adapter, &client, "second");
    DAT_CR_HANDLE cr = next_request(adapter.requests);
    OK(dat_cr_query(cr, DAT_CR_FIELD_ALL, &request));
    CHECK(strcmp(request.private_data, "second") == 0 && request.local_ep_handle == NULL);
    /* Consumers edit the request's own copy, and answer with it. */
    *(char *)request.private_data = 'S';
    OK(dat_cr_accept(cr, server.ep, 7, request.private_data));
    FAILS(DAT_INVALID_HANDLE, dat_cr_query(cr, DAT_CR_FIELD_ALL, &request));
    check_data(NEXT(client.connections, DAT_CONNECTION_EVENT_ESTABLISHED), "Second");
}

CASE(adapters_can_share_a_connection_dispatcher) {
    struct adapter first = open_adapter(), second = open_adapter();
    struct side server = new_side(&first), client = new_side(&second);
    client.connections = new_evd(&first, DAT_EVD_CONNECTION_FLAG);
    OK(dat_ep_modify(client.ep, DAT_EP_FIELD_CONNECT_EVD_HANDLE, &(DAT_EP_PARAM){.connect_evd_handle = client.connections}));
    connect_sides(&first, &client, &server);
    exchange(&client, &server);
    OK(dat_ia_close(first.ia, DAT_CLOSE_ABRUPT_FLAG));
    OK(dat_ep_free(client.ep));
}

CASE(a_request_can_be_handed_to_another_qualifier) {
    struct adapter adapter = open_adapter();
    struct side client = new_side(&adapter), server = new_side(&adapter);
    DAT_EVD_HANDLE elsewhere = new_evd(&adapter, DAT_EVD_CR_FLAG);
    DAT_CONN_QUAL qualifier;
    DAT_PSP_HANDLE psp;
    DAT_CR_PARAM request;
    OK(dat_psp_create_any(adapter.ia, &qualifier, elsewhere, DAT_PSP_CONSUMER_FLAG, &psp));
    start_connect(&adapter, &client, "moved");
    DAT_CR_HANDLE cr = next_request(adapter.requests);
    FAILS_WITH(DAT_INVALID_PARAMETER, DAT_INVALID_ARG2, dat_cr_handoff(cr, 1));
    OK(dat_cr_handoff(cr, qualifier));
    FAILS(DAT_INVALID_HANDLE, dat_cr_reject(cr, 0, NULL));
    DAT_CR_ARRIVAL_EVENT_DATA arrival = NEXT(elsewhere, DAT_CONNECTION_REQUEST_EVENT).event_data.cr_arrival_event_data;
    CHECK(arrival.sp_handle.psp_handle == psp && arrival.conn_qual == qualifier);
    OK(dat_cr_query(arrival.cr_handle, DAT_CR_FIELD_ALL, &request));
    CHECK(strcmp(request.private_data, "moved") == 0);
    accept_and_establish(arrival.cr_handle, &client, &server);
    exchange(&client, &server);
}

CASE(the_provider_can_supply_the_endpoint) {
    struct adapter adapter = open_adapter();
    struct side client = new_side(&adapter), server = new_side(&adapter);
    DAT_CR_PARAM request;
    DAT_PSP_PARAM listener;
    OK(dat_psp_create_any(adapter.ia, &adapter.qualifier, adapter.requests, DAT_PSP_PROVIDER_FLAG, &adapter.psp));
    OK(dat_psp_query(adapter.psp, DAT_PSP_FIELD_ALL, &listener));
    CHECK(listener.ia_handle == adapter.ia && listener.evd_handle == adapter.requests);
    CHECK(listener.conn_qual == adapter.qualifier && listener.psp_flags == DAT_PSP_PROVIDER_FLAG);

    start_connect(&adapter, &client, NULL);
    DAT_CR_HANDLE cr = next_request(adapter.requests);
    OK(dat_cr_query(cr, DAT_CR_FIELD_ALL, &request));
    CHECK(state_of(request.local_ep_handle) == DAT_EP_STATE_TENTATIVE_CONNECTION_PENDING);
    OK(dat_cr_reject(cr, 0, NULL));
    FAILS(DAT_INVALID_HANDLE, dat_ep_query(request.local_ep_handle, DAT_EP_FIELD_ALL, &(DAT_EP_PARAM){0}));
    NEXT(client.connections, DAT_CONNECTION_EVENT_PEER_REJECTED);

    OK(dat_ep_reset(client.ep));
    start_connect(&adapter, &client, NULL);
    cr = next_request(adapter.requests);
    OK(dat_cr_query(cr, DAT_CR_FIELD_ALL, &request));
    FAILS_WITH(DAT_INVALID_HANDLE, DAT_INVALID_HANDLE_EP, dat_cr_accept(cr, server.ep, 0, NULL));
    server.ep = request.local_ep_handle;
    DAT_EP_PARAM parts = {.pz_handle = adapter.pz, .recv_evd_handle = server.received,
                          .request_evd_handle = server.sent, .connect_evd_handle = server.connections};
    OK(dat_ep_modify(server.ep, DAT_EP_FIELD_PZ_HANDLE | DAT_EP_FIELD_RECV_EVD_HANDLE | DAT_EP_FIELD_REQUEST_EVD_HANDLE |
                                    DAT_EP_FIELD_CONNECT_EVD_HANDLE, &parts));
    OK(dat_cr_accept(cr, DAT_HANDLE_NULL, 0, NULL));
    NEXT(client.connections, DAT_CONNECTION_EVENT_ESTABLISHED);
    NEXT(server.connections, DAT_CONNECTION_EVENT_ESTABLISHED);
    exchange(&client, &server);
}

CASE(a_reserved_service_point_brings_its_endpoint) {
    struct adapter adapter = open_adapter();
    struct side client = new_side(&adapter), server = new_side(&adapter);
    DAT_RSP_HANDLE rsp;
    DAT_RSP_PARAM listener;
    DAT_CR_PARAM request;
    OK(dat_psp_free(adapter.psp));
    OK(dat_rsp_create(adapter.ia, adapter.qualifier, server.ep, adapter.requests, &rsp));
    OK(dat_rsp_query(rsp, DAT_RSP_FIELD_ALL, &listener));
    CHECK(listener.ep_handle == server.ep && listener.conn_qual == adapter.qualifier);
    CHECK(state_of(server.ep) == DAT_EP_STATE_RESERVED);
    FAILS(DAT_INVALID_STATE, dat_ep_free(server.ep));
    start_connect(&adapter, &client, NULL);
    DAT_CR_HANDLE cr = next_request(adapter.requests);
    OK(dat_cr_query(cr, DAT_CR_FIELD_ALL, &request));
    CHECK(request.local_ep_handle == server.ep);
    OK(dat_cr_reject(cr, 0, NULL));
    CHECK(state_of(server.ep) == DAT_EP_STATE_UNCONNECTED);
}

CASE(a_common_service_point_listens_at_a_socket_address) {
    struct adapter adapter = open_adapter();
    struct side client = new_side(&adapter), server = new_side(&adapter);
    struct sockaddr_in address = *(struct sockaddr_in *)adapter.limits.ia_address_ptr;
    DAT_COMM stream = {AF_INET, SOCK_STREAM, 0}, datagram = {AF_INET, SOCK_DGRAM, 0};
    DAT_CSP_HANDLE csp;
    DAT_CSP_PARAM listener;
    if (address.sin_family != AF_INET) skip("an IPv4 address");
    OK(dat_psp_free(adapter.psp));
    address.sin_port = htons(adapter.qualifier);
    FAILS(DAT_COMM_NOT_SUPPORTED, dat_csp_create(adapter.ia, &datagram, (DAT_SOCK_ADDR *)&address, adapter.requests, &csp));
    OK(dat_csp_create(adapter.ia, &stream, (DAT_SOCK_ADDR *)&address, adapter.requests, &csp));
    FAILS(DAT_PORT_IN_USE, dat_csp_create(adapter.ia, &stream, (DAT_SOCK_ADDR *)&address, adapter.requests, &(DAT_HANDLE){0}));
    OK(dat_csp_query(csp, DAT_CSP_FIELD_ALL, &listener));
    CHECK(listener.comm->type == SOCK_STREAM && ((struct sockaddr_in *)listener.address_ptr)->sin_port == address.sin_port);
    OK(dat_ep_common_connect(client.ep, (DAT_SOCK_ADDR *)&address, TIME_LIMIT, 0, NULL));
    accept_and_establish(next_request(adapter.requests), &client, &server);
    OK(dat_csp_free(csp));
    FAILS(DAT_INVALID_HANDLE, dat_csp_free(csp));
    exchange(&server, &client);
}

CASE(a_query_of_an_endpoint_makes_another_like_it) {
    struct adapter adapter = open_adapter();
    struct side client = new_side(&adapter), server = new_side(&adapter);
    DAT_EP_PARAM now;
    OK(dat_ep_modify(client.ep, DAT_EP_FIELD_EP_ATTR_MAX_RECV_DTOS, &(DAT_EP_PARAM){.ep_attr.max_recv_dtos = 24}));
    FAILS_WITH(DAT_INVALID_PARAMETER, DAT_INVALID_ARG2, dat_ep_modify(client.ep, DAT_EP_FIELD_EP_STATE, &(DAT_EP_PARAM){0}));
    connect_sides(&adapter, &client, &server);
    FAILS(DAT_INVALID_STATE, dat_ep_modify(client.ep, DAT_EP_FIELD_EP_ATTR_MAX_RECV_DTOS, &(DAT_EP_PARAM){.ep_attr.max_recv_dtos = 4}));
    OK(dat_ep_query(client.ep, DAT_EP_FIELD_ALL, &now));
    CHECK(now.ia_handle == adapter.ia && now.pz_handle == adapter.pz && now.ep_state == DAT_EP_STATE_CONNECTED);
    CHECK(now.recv_evd_handle == client.received && now.request_evd_handle == client.sent);
    CHECK(now.connect_evd_handle == client.connections && now.remote_port_qual == adapter.qualifier);
    CHECK(memcmp(now.remote_ia_address_ptr, now.local_ia_address_ptr, sizeof(DAT_SOCK_ADDR)) == 0);
    CHECK(now.ep_attr.max_recv_dtos == 24 && now.ep_attr.max_request_dtos == 16 && now.ep_attr.max_request_iov == 4);

    struct side twin = new_side_with(&adapter, &now.ep_attr, NULL), other = new_side(&adapter);
    FAILS(DAT_INVALID_STATE, dat_ep_dup_connect(twin.ep, other.ep, TIME_LIMIT, 0, NULL, DAT_QOS_BEST_EFFORT));
    OK(dat_ep_dup_connect(twin.ep, client.ep, TIME_LIMIT, 0, NULL, DAT_QOS_BEST_EFFORT));
    accept_and_establish(next_request(adapter.requests), &twin, &other);
    exchange(&twin, &other);
}

CASE(posted_receives_are_counted_limited_and_flushed) {
    struct adapter adapter = open_adapter();
    DAT_EP_ATTR sizes = small_endpoint();
    struct side client = new_side(&adapter), server = new_side_with(&adapter, &sizes, NULL);
    DAT_BOOLEAN receives_idle, requests_idle;
    DAT_COUNT allocated, span;
    connect_sides(&adapter, &client, &server);
    for (int i = 0; i < sizes.max_recv_dtos; i++) post_receive(&server, i);
    FAILS(DAT_INSUFFICIENT_RESOURCES, dat_ep_post_recv(server.ep, 0, NULL, COOKIE(99), 0));
    OK(dat_ep_get_status(server.ep, NULL, &receives_idle, &requests_idle));
    CHECK(receives_idle == DAT_FALSE && requests_idle == DAT_TRUE);
    OK(dat_ep_recv_query(server.ep, &allocated, &span));
    CHECK(allocated == sizes.max_recv_dtos && span == allocated);
    OK(dat_ep_disconnect(client.ep, DAT_CLOSE_GRACEFUL_FLAG));
    NEXT(server.connections, DAT_CONNECTION_EVENT_DISCONNECTED);
    OK(dat_ep_free(server.ep));
    for (int i = 0; i < sizes.max_recv_dtos; i++) {
        DAT_EVENT flushed = COMPLETION(server.received, DAT_DTO_COMPLETION_EVENT, i, DAT_DTO_ERR_FLUSHED);
        CHECK(flushed.event_data.dto_completion_event_data.ep_handle == server.ep);
    }
}

CASE(a_shared_queue_reports_its_low_watermark_and_each_endpoint_that_leaves) {
    struct adapter adapter = open_adapter();
    DAT_SRQ_ATTR sizes = {.max_recv_dtos = 4, .max_recv_iov = 1};
    DAT_EP_ATTR attributes = small_endpoint();
    DAT_SRQ_HANDLE srq;
    DAT_SRQ_PARAM now;
    if (adapter.limits.max_srqs == 0) skip("shared receive queues");
    OK(dat_srq_create(adapter.ia, adapter.pz, &sizes, &srq));
    struct side client = new_side(&adapter), server = new_side_with(&adapter, &attributes, srq);
    DAT_LMR_TRIPLET room = local(&server, 0, 64);
    connect_sides(&adapter, &client, &server);
    FAILS_WITH(DAT_INVALID_STATE, DAT_INVALID_STATE_SRQ_IN_USE, dat_ep_post_recv(server.ep, 1, &room, COOKIE(0), 0));
    for (int i = 0; i < 4; i++) OK(dat_srq_post_recv(srq, 1, &room, COOKIE(i)));
    FAILS(DAT_INVALID_STATE, dat_srq_resize(srq, 3));
    FAILS(DAT_INVALID_PARAMETER, dat_srq_set_lw(srq, 1000));
    OK(dat_srq_set_lw(srq, 3));
    OK(dat_srq_query(srq, DAT_SRQ_FIELD_ALL, &now));
    CHECK(now.pz_handle == adapter.pz && now.low_watermark == 3 && now.outstanding_dto_count == 4);

    for (int i = 0; i < 3; i++) {
        OK(dat_ep_post_send(client.ep, 0, NULL, COOKIE(0), DAT_COMPLETION_SUPPRESS_FLAG));
        CHECK(DONE(server.received, i).event_data.dto_completion_event_data.ep_handle == server.ep);
    }
    DAT_ASYNCH_ERROR_EVENT_DATA low = NEXT(adapter.async, DAT_ASYNC_ERROR_EP_BROKEN).event_data.asynch_error_event_data;
    CHECK(low.dat_handle == srq && low.reason == DAT_SRQ_LOW_WATERMARK_EVENT);

    OK(dat_ep_disconnect(server.ep, DAT_CLOSE_ABRUPT_FLAG));
    CHECK(NEXT(adapter.async, DAT_ASYNC_ERROR_EP_BROKEN).event_data.asynch_error_event_data.dat_handle == server.ep);
    FAILS_WITH(DAT_INVALID_STATE, DAT_INVALID_STATE_SRQ_IN_USE, dat_srq_free(srq));
}
