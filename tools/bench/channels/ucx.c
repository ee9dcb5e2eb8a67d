/* UCX, single-threaded. The variant has `tag`, `am` or `atomic`, and `allocated` for memory that UCX allocates. `many`
 * goes with `tag`, and gives each endpoint its own tag. `atomic` is as in dat.c. */
#include <ucp/api/ucp.h>

#include "channel.h"

enum { HANDLER = 1, MAX_ADDRESS = 4096, MAX_SLOTS = 1024 };

static ucp_context_h context;
static ucp_worker_h worker;
static ucp_ep_h endpoints[MANY_ENDPOINTS];
static size_t endpoint_mask;
static int uses_tags, adds;
static uint64_t peer_word;
static ucp_rkey_h peer_key;
/* Active messages: the slots that have been posted and filled, and the rendezvous requests that wait for one. */
static size_t posted, filled, announced;
static void *waiting[MAX_SLOTS];

static void finish(void *request, ucs_status_t status, void *flag) {
  MUST(status);
  *(char *)flag = 1;
  ucp_request_free(request);
}

static void finish_tagged(void *request, ucs_status_t status, const ucp_tag_recv_info_t *info, void *flag) {
  (void)info;
  finish(request, status, flag);
}

static void finish_fetch(void *request, ucs_status_t status, size_t len, void *flag) {
  (void)len;
  finish(request, status, flag);
}

#define SETTING(flag, kind, callback)                                                                          \
  &(ucp_request_param_t) {                                                                                     \
    .op_attr_mask = UCP_OP_ATTR_FIELD_CALLBACK | UCP_OP_ATTR_FIELD_USER_DATA | UCP_OP_ATTR_FIELD_MEMORY_TYPE, \
    .cb.kind = callback, .user_data = flag, .memory_type = UCS_MEMORY_TYPE_HOST                                \
  }

static void started(ucs_status_ptr_t request, char *flag) {
  MUST(UCS_PTR_IS_ERR(request));
  if (!request) *flag = 1;
}

static void fetch_waiting(void) {
  while (filled < announced && filled < posted) {
    void *descriptor = waiting[filled % MAX_SLOTS];
    size_t slot = filled++ % channel.slots;
    char *flag = &channel.has_arrived[slot];
    started(ucp_am_recv_data_nbx(worker, descriptor, incoming(slot), channel.size, SETTING(flag, recv_am, finish_fetch)), flag);
  }
}

static ucs_status_t on_message(void *argument, const void *header, size_t header_len, void *data, size_t len,
                               const ucp_am_recv_param_t *param) {
  (void)argument, (void)header, (void)header_len;
  if (param->recv_attr & UCP_AM_RECV_ATTR_FLAG_RNDV) {
    waiting[announced++ % MAX_SLOTS] = data;
    return UCS_INPROGRESS;
  }
  MUST(filled == posted);
  size_t slot = filled++ % channel.slots;
  memcpy(incoming(slot), data, len);
  channel.has_arrived[slot] = 1;
  return UCS_OK;
}

static char *allocate_slots(void) {
  ucp_mem_h memory;
  ucp_mem_attr_t found = {.field_mask = UCP_MEM_ATTR_FIELD_ADDRESS};
  ucp_mem_map_params_t wanted = {.field_mask = UCP_MEM_MAP_PARAM_FIELD_LENGTH | UCP_MEM_MAP_PARAM_FIELD_FLAGS,
                                 .length = channel.slots * channel.stride, .flags = UCP_MEM_MAP_ALLOCATE};
  MUST(ucp_mem_map(context, &wanted, &memory));
  MUST(ucp_mem_query(memory, &found));
  return memset(found.address, 0, wanted.length);
}

static void exchange_words(void) {
  struct { uint64_t address; char key[MAX_ADDRESS]; } ours = {.address = (uintptr_t)channel.incoming}, theirs;
  ucp_mem_map_params_t wanted = {.field_mask = UCP_MEM_MAP_PARAM_FIELD_ADDRESS | UCP_MEM_MAP_PARAM_FIELD_LENGTH,
                                 .address = channel.incoming, .length = channel.size};
  ucp_mem_h memory;
  void *key;
  size_t len;
  MUST(ucp_mem_map(context, &wanted, &memory));
  MUST(ucp_rkey_pack(context, memory, &key, &len));
  MUST(len > sizeof ours.key);
  memcpy(ours.key, key, len);
  exchange(&ours, &theirs, sizeof ours);
  peer_word = theirs.address;
  MUST(ucp_ep_rkey_unpack(endpoints[0], theirs.key, &peer_key));
}

static void fetch_and_add(size_t slot) {
  static const uint64_t one = 1;
  char *flag = &channel.has_arrived[slot];
  ucp_request_param_t *setting = SETTING(flag, send, finish);
  setting->op_attr_mask |= UCP_OP_ATTR_FIELD_DATATYPE | UCP_OP_ATTR_FIELD_REPLY_BUFFER;
  setting->datatype = ucp_dt_make_contig(sizeof one);
  setting->reply_buffer = incoming(slot);
  started(ucp_atomic_op_nbx(endpoints[0], UCP_ATOMIC_OP_ADD, &one, 1, peer_word, peer_key, setting), flag);
}

void channel_open(struct channel *given) {
  channel = *given;
  uses_tags = has("tag"), adds = has("atomic");
  endpoint_mask = endpoint_count() - 1;
  uint64_t features = uses_tags ? UCP_FEATURE_TAG : adds ? UCP_FEATURE_AMO64 : UCP_FEATURE_AM;
  ucp_config_t *config;
  ucp_address_t *address;
  size_t len;
  char ours[MAX_ADDRESS] = {0}, theirs[MAX_ADDRESS];
  MUST(ucp_config_read(NULL, NULL, &config));
  MUST(ucp_config_modify(config, "TLS", "sm,self"));
  MUST(ucp_init(&(ucp_params_t){.field_mask = UCP_PARAM_FIELD_FEATURES, .features = features}, config, &context));
  MUST(ucp_worker_create(
      context, &(ucp_worker_params_t){.field_mask = UCP_WORKER_PARAM_FIELD_THREAD_MODE, .thread_mode = UCS_THREAD_MODE_SINGLE},
      &worker));
  ucp_am_handler_param_t handler = {.field_mask = UCP_AM_HANDLER_PARAM_FIELD_ID | UCP_AM_HANDLER_PARAM_FIELD_CB,
                                    .id = HANDLER, .cb = on_message};
  if (features == UCP_FEATURE_AM) MUST(ucp_worker_set_am_recv_handler(worker, &handler));
  if (has("allocated")) {
    given->outgoing = channel.outgoing = allocate_slots();
    given->incoming = channel.incoming = allocate_slots();
  }
  MUST(ucp_worker_get_address(worker, &address, &len));
  MUST(len > MAX_ADDRESS || channel.slots > MAX_SLOTS);
  memcpy(ours, address, len);
  exchange(ours, theirs, MAX_ADDRESS);
  ucp_ep_params_t peer = {.field_mask = UCP_EP_PARAM_FIELD_REMOTE_ADDRESS, .address = (void *)theirs};
  for (size_t i = 0; i < endpoint_count(); i++) MUST(ucp_ep_create(worker, &peer, &endpoints[i]));
  if (adds) exchange_words();
}

void channel_send(size_t slot) {
  if (adds) return fetch_and_add(slot);
  char *flag = &channel.is_sent[slot];
  size_t index = slot & endpoint_mask;
  ucp_ep_h endpoint = endpoints[index];
  started(uses_tags ? ucp_tag_send_nbx(endpoint, outgoing(slot), channel.size, index, SETTING(flag, send, finish))
                    : ucp_am_send_nbx(endpoint, HANDLER, NULL, 0, outgoing(slot), channel.size, SETTING(flag, send, finish)),
          flag);
}

void channel_receive(size_t slot) {
  char *flag = &channel.has_arrived[slot];
  ucp_tag_t tag = slot & endpoint_mask;
  if (uses_tags) started(ucp_tag_recv_nbx(worker, incoming(slot), channel.size, tag, -1, SETTING(flag, recv, finish_tagged)), flag);
  else posted++;
}

void channel_poll(void) {
  ucp_worker_progress(worker);
  fetch_waiting();
}

/* Its shared memory has no name left by now, and goes with the process. */
void channel_close(void) {}
