/* The DAT C interface. The variant is an adapter's name, and then any of these, each after a comma:
 *
 *   write       Messages are RDMA writes, to a target that polls its queue and its memory as an MPI library does
 *   atomic      A send adds 1 to the peer's first incoming word, and the old value arrives
 *   gather      Each message is sent from a list of pieces
 *   many        One queue serves many endpoints
 *   sleeps      A poll waits on the queue; with `notifier` on a CNO; and with `descriptor` too, on the CNO's descriptor
 */
#include <netinet/in.h>
#include <poll.h>

#define DAT_EXTENSIONS 1
#include <dat2/udat.h>
#include <dat2/dat_ib_extensions.h>

#include "channel.h"

enum { TIME_LIMIT_US = 60000000, GATHERED_PIECES = 4 };

struct address {
  struct sockaddr_in6 host;
  DAT_CONN_QUAL qualifier;
  DAT_RMR_TRIPLET memory;
};

static DAT_IA_HANDLE ia;
static DAT_EVD_HANDLE completions;
static DAT_CNO_HANDLE notifier;
static DAT_FD descriptor = -1;
static DAT_EP_HANDLE endpoints[MANY_ENDPOINTS];
static DAT_LMR_CONTEXT outgoing_key, incoming_key;
static struct address peer;
static int writes, adds, gathers, waits_on_queue;
static size_t next_written, endpoint_mask;

static DAT_RMR_CONTEXT register_slots(DAT_PZ_HANDLE zone, char *slots, DAT_LMR_CONTEXT *local_key) {
  DAT_LMR_HANDLE region;
  DAT_RMR_CONTEXT remote_key;
  DAT_MEM_PRIV_FLAGS rights = DAT_MEM_PRIV_ALL_FLAG | (adds ? DAT_IB_MEM_PRIV_REMOTE_ATOMIC : 0);
  MUST(dat_lmr_create(ia, DAT_MEM_TYPE_VIRTUAL, (DAT_REGION_DESCRIPTION){.for_va = slots}, channel.slots * channel.stride,
                      zone, rights, DAT_VA_TYPE_VA, &region, local_key, &remote_key, NULL, NULL));
  return remote_key;
}

void channel_open(struct channel *given) {
  channel = *given;
  writes = has("write"), adds = has("atomic"), gathers = has("gather");
  waits_on_queue = has("sleeps") && !has("notifier");
  endpoint_mask = endpoint_count() - 1;
  DAT_EVD_HANDLE errors = DAT_HANDLE_NULL, changes, requests;
  DAT_PZ_HANDLE zone;
  DAT_PSP_HANDLE listener;
  DAT_IA_ATTR attributes;
  DAT_EVENT event;
  DAT_COUNT more;
  DAT_EP_ATTR shape = {.service_type = DAT_SERVICE_TYPE_RC, .max_recv_dtos = channel.slots, .max_recv_iov = 1,
                       .max_request_dtos = channel.slots, .max_request_iov = gathers ? GATHERED_PIECES : 1,
                       .max_rdma_read_in = adds, .max_rdma_read_out = adds};
  struct address ours = {.memory.virtual_address = (DAT_VADDR)channel.incoming};
  MUST(dat_ia_open(strndup(channel.variant, strcspn(channel.variant, ",")), 8, &errors, &ia));
  MUST(dat_ia_query(ia, &errors, DAT_IA_FIELD_ALL, &attributes, 0, NULL));
  MUST(dat_pz_create(ia, &zone));
  if (has("descriptor")) MUST(dat_cno_fd_create(ia, &descriptor, &notifier));
  else if (has("notifier")) MUST(dat_cno_create(ia, DAT_OS_WAIT_PROXY_AGENT_NULL, &notifier));
  MUST(dat_evd_create(ia, 2 * channel.slots, notifier, DAT_EVD_DTO_FLAG, &completions));
  MUST(dat_evd_create(ia, 8, DAT_HANDLE_NULL, DAT_EVD_CONNECTION_FLAG, &changes));
  MUST(dat_evd_create(ia, 8, DAT_HANDLE_NULL, DAT_EVD_CR_FLAG, &requests));
  register_slots(zone, channel.outgoing, &outgoing_key);
  ours.memory.rmr_context = register_slots(zone, channel.incoming, &incoming_key);
  memcpy(&ours.host, attributes.ia_address_ptr, sizeof ours.host);
  if (!channel.is_client) MUST(dat_psp_create_any(ia, &ours.qualifier, requests, DAT_PSP_CONSUMER_FLAG, &listener));
  exchange(&ours, &peer, sizeof ours);
  for (size_t i = 0; i < endpoint_count(); i++) {
    MUST(dat_ep_create(ia, zone, completions, completions, changes, &shape, &endpoints[i]));
    if (channel.is_client) {
      MUST(dat_ep_connect(endpoints[i], (DAT_IA_ADDRESS_PTR)&peer.host, peer.qualifier, TIME_LIMIT_US, 0, NULL,
                          DAT_QOS_BEST_EFFORT, DAT_CONNECT_DEFAULT_FLAG));
    } else {
      MUST(dat_evd_wait(requests, TIME_LIMIT_US, 1, &event, &more));
      MUST(dat_cr_accept(event.event_data.cr_arrival_event_data.cr_handle, endpoints[i], 0, NULL));
    }
    MUST(dat_evd_wait(changes, TIME_LIMIT_US, 1, &event, &more));
    MUST(event.event_number != DAT_CONNECTION_EVENT_ESTABLISHED);
  }
}

/* The loop's messages end in a byte that is not 0. */
static volatile char *last_byte(size_t slot) { return incoming(slot) + channel.size - 1; }

void channel_send(size_t slot) {
  DAT_LMR_TRIPLET local = {(DAT_VADDR)outgoing(slot), channel.size, outgoing_key};
  DAT_DTO_COOKIE cookie = {.as_ptr = &channel.is_sent[slot]};
  DAT_EP_HANDLE endpoint = endpoints[slot & endpoint_mask];
  if (adds) {
    DAT_LMR_TRIPLET result = {(DAT_VADDR)incoming(slot), channel.size, incoming_key};
    DAT_RMR_TRIPLET word = {peer.memory.virtual_address, channel.size, peer.memory.rmr_context};
    cookie.as_ptr = &channel.has_arrived[slot];
    MUST(dat_ib_post_fetch_and_add(endpoint, 1, &result, cookie, &word, DAT_COMPLETION_DEFAULT_FLAG));
  } else if (gathers) {
    DAT_LMR_TRIPLET pieces[GATHERED_PIECES];
    for (size_t i = 0; i < GATHERED_PIECES; i++) {
      size_t start = channel.size * i / GATHERED_PIECES, end = channel.size * (i + 1) / GATHERED_PIECES;
      pieces[i] = (DAT_LMR_TRIPLET){local.virtual_address + start, end - start, outgoing_key};
    }
    MUST(dat_ep_post_send(endpoint, GATHERED_PIECES, pieces, cookie, DAT_COMPLETION_DEFAULT_FLAG));
  } else if (writes) {
    DAT_RMR_TRIPLET remote = {peer.memory.virtual_address + slot * channel.stride, channel.size, peer.memory.rmr_context};
    MUST(dat_ep_post_rdma_write(endpoint, 1, &local, cookie, &remote, DAT_COMPLETION_DEFAULT_FLAG));
  } else {
    MUST(dat_ep_post_send(endpoint, 1, &local, cookie, DAT_COMPLETION_DEFAULT_FLAG));
  }
}

void channel_receive(size_t slot) {
  DAT_LMR_TRIPLET local = {(DAT_VADDR)incoming(slot), channel.size, incoming_key};
  DAT_DTO_COOKIE cookie = {.as_ptr = &channel.has_arrived[slot]};
  if (writes) *last_byte(slot) = 0;
  else if (!adds) MUST(dat_ep_post_recv(endpoints[slot & endpoint_mask], 1, &local, cookie, DAT_COMPLETION_DEFAULT_FLAG));
}

static void await_notifier(void) {
  DAT_EVD_HANDLE triggered;
  if (descriptor < 0) {
    MUST(dat_cno_wait(notifier, DAT_TIMEOUT_INFINITE, &triggered));
  } else {
    MUST(poll(&(struct pollfd){.fd = descriptor, .events = POLLIN}, 1, -1) != 1);
    MUST(dat_cno_trigger(notifier, &triggered));
  }
}

void channel_poll(void) {
  DAT_EVENT event;
  DAT_COUNT more;
  DAT_RETURN polled = waits_on_queue ? dat_evd_wait(completions, DAT_TIMEOUT_INFINITE, 1, &event, &more)
                                     : dat_evd_dequeue(completions, &event);
  if (DAT_GET_TYPE(polled) != DAT_QUEUE_EMPTY) {
    MUST(polled);
    MUST(event.event_data.dto_completion_event_data.status);
    *(char *)event.event_data.dto_completion_event_data.user_cookie.as_ptr = 1;
  } else if (notifier) {
    await_notifier();
  }
  if (writes && !channel.has_arrived[next_written] && *last_byte(next_written)) {
    __atomic_thread_fence(__ATOMIC_ACQUIRE);
    channel.has_arrived[next_written] = 1;
    next_written = (next_written + 1) % channel.slots;
  }
}

void channel_close(void) { MUST(dat_ia_close(ia, DAT_CLOSE_ABRUPT_FLAG)); }
