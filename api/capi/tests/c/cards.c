/* What other drivers do differently when connecting. These need a card profile, which plays the faults. */
#include "check.h"

#include <dlfcn.h>

enum { CLOSED_PORT = 7007, SILENT_PORT = 7009 };

static struct adapter open_siw(void) {
    const char *card = getenv("UDAPL_CARD");
    if (!card || strcmp(card, "siw")) skip("it needs the card profile siw");
    return open_adapter();
}

static struct side connect_to(struct adapter adapter, DAT_CONN_QUAL port) {
    struct side client = new_side(&adapter);
    adapter.qualifier = port;
    start_connect(&adapter, &client, NULL);
    return client;
}

CASE(a_refusal_in_the_call_means_no_listener) {
    struct adapter adapter = open_siw();
    NEXT(connect_to(adapter, CLOSED_PORT).connections, DAT_CONNECTION_EVENT_NON_PEER_REJECTED);
}

CASE(a_connect_that_blocks_holds_up_no_other) {
    struct adapter adapter = open_siw();
    struct side blocked = connect_to(adapter, SILENT_PORT), client = new_side(&adapter), server = new_side(&adapter);
    connect_sides(&adapter, &client, &server);
    NEXT(blocked.connections, DAT_CONNECTION_EVENT_UNREACHABLE);
}

CASE(the_requester_probes_as_soon_as_it_is_connected) {
    struct adapter adapter = open_siw();
    struct side client = new_side(&adapter), server = new_side(&adapter);
    connect_sides(&adapter, &client, &server);
    CHECK(*(_Atomic unsigned *)dlsym(RTLD_DEFAULT, "card_empty_writes") >= 1);
}

CASE(connecting_outlasts_a_failure_of_the_managers_queue_pair) {
    void (*fail_queue_pairs)(void) = dlsym(RTLD_DEFAULT, "card_fail_datagram_queue_pairs");
    if (!fail_queue_pairs) skip("it needs a card profile");
    struct adapter adapter = open_adapter();
    /* The second connect starts from the number that the first has looked up. */
    for (int round = 0; round < 2; round++) {
        struct side client = new_side(&adapter), server = new_side(&adapter);
        fail_queue_pairs();
        connect_sides(&adapter, &client, &server);
        exchange(&client, &server);
    }
}
