/* Requests whose requester has given up by the time of the answer. */
#include "check.h"

enum { ROUNDS = 3, RECEIVES = 2, NEWS_US = 100000 };

static DAT_CR_HANDLE abandoned_request(const struct adapter *adapter) {
    struct side client = new_side(adapter);
    start_connect(adapter, &client, NULL);
    DAT_CR_HANDLE request = next_request(adapter->requests);
    OK(dat_ep_free(client.ep));
    /* Nothing tells of the departure. The cases hold whether or not it has arrived, and are harder if it has. */
    usleep(NEWS_US);
    return request;
}

static void free_side(const struct side *side) {
    DAT_EVENT event;
    OK(dat_ep_free(side->ep));
    while (dat_evd_dequeue(side->received, &event) == DAT_SUCCESS) {}
    OK(dat_lmr_free(side->lmr));
    OK(dat_evd_free(side->sent));
    OK(dat_evd_free(side->received));
    OK(dat_evd_free(side->connections));
}

static void check_still_serves(const struct adapter *adapter) {
    struct side client = new_side(adapter), server = new_side(adapter);
    connect_sides(adapter, &client, &server);
    exchange(&client, &server);
    OK(dat_ep_disconnect(client.ep, DAT_CLOSE_ABRUPT_FLAG));
    NEXT(server.connections, DAT_CONNECTION_EVENT_DISCONNECTED);
    free_side(&client);
    free_side(&server);
}

CASE(a_listener_outlives_accepting_a_departed_requester) {
    struct adapter adapter = open_adapter();
    for (int round = 0; round < ROUNDS; round++) {
        struct side server = new_side(&adapter);
        DAT_EVENT event;
        DAT_COUNT more;
        for (int i = 0; i < RECEIVES; i++) post_receive(&server, i);
        OK(dat_cr_accept(abandoned_request(&adapter), server.ep, 0, NULL));
        do OK(dat_evd_wait(server.connections, TIME_LIMIT, 1, &event, &more));
        while (event.event_number == DAT_CONNECTION_EVENT_ESTABLISHED);
        for (int i = 0; i < RECEIVES; i++) COMPLETION(server.received, DAT_DTO_COMPLETION_EVENT, i, DAT_DTO_ERR_FLUSHED);
        free_side(&server);
        check_still_serves(&adapter);
    }
    OK(dat_ia_close(adapter.ia, DAT_CLOSE_ABRUPT_FLAG));
}

CASE(a_listener_outlives_rejecting_a_departed_requester) {
    struct adapter adapter = open_adapter();
    for (int round = 0; round < ROUNDS; round++) {
        OK(dat_cr_reject(abandoned_request(&adapter), 0, NULL));
        check_still_serves(&adapter);
    }
    OK(dat_ia_close(adapter.ia, DAT_CLOSE_ABRUPT_FLAG));
}
