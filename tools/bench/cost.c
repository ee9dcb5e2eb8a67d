/* Makes 8-byte transfers through the DAT C interface for a profiler, which counts within the counted_* functions.
 *
 *   cost ADAPTER COUNT            COUNT writes to another process
 *   cost ADAPTER COUNT messages   A stream, in batches of COUNT, a multiple of 32. One thread takes both sides in
 *                                 turn, so that no poll comes before its event, however busy the machine is
 */
#include <dat2/udat.h>
#include <netinet/in.h>
#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/wait.h>
#include <unistd.h>

enum { SIZE = 8, TIME_LIMIT_US = 60000000, WARM_UP = 500, BATCHES = 15, WINDOW = 128, BURST = 32 };

#define MUST(call)                                             \
  do {                                                         \
    DAT_RETURN status = (call);                                \
    if (status != DAT_SUCCESS) {                               \
      fprintf(stderr, "%s returned %#x\n", #call, status);     \
      exit(1);                                                 \
    }                                                          \
  } while (0)

/* What each side tells the other through a pipe. */
struct peer_info {
  struct sockaddr_in6 address;
  DAT_CONN_QUAL qualifier;
  DAT_RMR_TRIPLET memory;
};

struct side {
  char *adapter;
  int is_client, in, out, depth;
  DAT_IA_HANDLE ia;
  DAT_EVD_HANDLE completions;
  DAT_EP_HANDLE endpoint;
  DAT_LMR_TRIPLET source, target;
  struct peer_info peer;
};

static struct side client, server;

static void post_write(void) {
  MUST(dat_ep_post_rdma_write(client.endpoint, 1, &client.source, (DAT_DTO_COOKIE){0}, &client.peer.memory,
                              DAT_COMPLETION_DEFAULT_FLAG));
}

static DAT_LMR_TRIPLET slot(DAT_LMR_TRIPLET first, uint64_t number) {
  first.virtual_address += number % WINDOW * SIZE;
  return first;
}

static void post_send(uint64_t number) {
  DAT_LMR_TRIPLET message = slot(client.source, number);
  *(uint64_t *)message.virtual_address = number;
  MUST(dat_ep_post_send(client.endpoint, 1, &message, (DAT_DTO_COOKIE){0}, DAT_COMPLETION_DEFAULT_FLAG));
}

static void post_receive(uint64_t number) {
  DAT_LMR_TRIPLET room = slot(server.target, number);
  MUST(dat_ep_post_recv(server.endpoint, 1, &room, (DAT_DTO_COOKIE){0}, DAT_COMPLETION_DEFAULT_FLAG));
}

/* Returns whether there was a completion. */
static int dequeue(struct side *side) {
  DAT_EVENT event;
  DAT_RETURN polled = dat_evd_dequeue(side->completions, &event);
  if (DAT_GET_TYPE(polled) == DAT_QUEUE_EMPTY) return 0;
  MUST(polled);
  MUST((DAT_RETURN)event.event_data.dto_completion_event_data.status);
  return 1;
}

__attribute__((noipa)) static void counted_post(void) { post_write(); }
__attribute__((noipa)) static void counted_sender_post(uint64_t number) { post_send(number); }
__attribute__((noipa)) static int counted_sender_dequeue(void) { return dequeue(&client); }
__attribute__((noipa)) static void counted_receiver_post(uint64_t number) { post_receive(number); }
__attribute__((noipa)) static int counted_receiver_dequeue(void) { return dequeue(&server); }
/* The profiler writes a profile at each call. */
__attribute__((noipa)) static void end_batch(void) {}

static void make_writes(long count) {
  /* This is long enough for whatever a library does only at first. */
  for (int done = 0; done < WARM_UP; done++) {
    post_write();
    while (!dequeue(&client)) continue;
  }
  for (long done = 0; done < count; done++) {
    counted_post();
    /* The write finishes meanwhile, so that the count holds no empty polls. */
    usleep(20000);
    while (!counted_sender_dequeue()) continue;
  }
}

/* Sends the next messages of a stream, and returns whether a poll found nothing. A send is dequeued only when the
 * window is full, by when it has been acknowledged. */
static int send_burst(int is_counted) {
  static uint64_t sent;
  uint64_t first = sent;
  int found_nothing = 0;
  sent += BURST;
  for (uint64_t number = first; number < sent; number++) is_counted ? counted_receiver_post(number) : post_receive(number);
  for (uint64_t number = first; number < sent; number++) is_counted ? counted_sender_post(number) : post_send(number);
  for (uint64_t number = first; number < sent; number++) {
    while (!(is_counted ? counted_receiver_dequeue() : dequeue(&server))) found_nothing = 1;
    MUST((DAT_RETURN)(*(uint64_t *)slot(server.target, number).virtual_address != number));
  }
  for (int done = 0; done < BURST && sent >= WINDOW; done++) {
    while (!(is_counted ? counted_sender_dequeue() : dequeue(&client))) {
      found_nothing = 1;
      MUST((DAT_RETURN)dequeue(&server));
    }
  }
  return found_nothing;
}

static void send_batches(long count) {
  int spoilt = 0;
  for (int batch = 0; batch < BATCHES; batch++) {
    int found_nothing = 0;
    /* The library's thread may have taken over while the last profile was written. */
    for (int done = 0; done < 4 * WINDOW; done += BURST) send_burst(0);
    for (long done = 0; done < count; done += BURST) found_nothing |= send_burst(1);
    end_batch();
    spoilt += found_nothing;
  }
  if (2 * spoilt > BATCHES) {
    fprintf(stderr, "%d of %d batches hold empty polls, so their median would too\n", spoilt, BATCHES);
    exit(1);
  }
}

static void exchange(int in, int out, const void *ours, void *theirs, size_t len) {
  if (write(out, ours, len) != (ssize_t)len || read(in, theirs, len) != (ssize_t)len) {
    fprintf(stderr, "the other side has gone\n");
    exit(1);
  }
}

static DAT_RMR_CONTEXT allocate(DAT_IA_HANDLE ia, DAT_PZ_HANDLE zone, DAT_LMR_TRIPLET *segment) {
  DAT_REGION_DESCRIPTION memory = {.for_va = calloc(WINDOW, SIZE)};
  DAT_LMR_HANDLE region;
  DAT_RMR_CONTEXT key;
  if (!memory.for_va) abort();
  MUST(dat_lmr_create(ia, DAT_MEM_TYPE_VIRTUAL, memory, WINDOW * SIZE, zone, DAT_MEM_PRIV_ALL_FLAG, DAT_VA_TYPE_VA, &region,
                      &segment->lmr_context, &key, NULL, NULL));
  segment->virtual_address = (DAT_VADDR)memory.for_va;
  segment->segment_length = SIZE;
  return key;
}

static void *join(void *given) {
  struct side *side = given;
  DAT_IA_HANDLE ia;
  DAT_EVD_HANDLE errors = DAT_HANDLE_NULL, changes, requests;
  DAT_PZ_HANDLE zone;
  DAT_PSP_HANDLE listener;
  DAT_IA_ATTR attributes;
  DAT_EVENT event;
  DAT_COUNT more;
  DAT_EP_ATTR shape = {.service_type = DAT_SERVICE_TYPE_RC, .max_recv_dtos = side->depth, .max_request_dtos = side->depth,
                       .max_recv_iov = 1, .max_request_iov = 1, .max_rdma_read_in = 4, .max_rdma_read_out = 4};
  struct peer_info ours = {.qualifier = 20000 + getpid() % 10000};
  MUST(dat_ia_open(side->adapter, 8, &errors, &ia));
  MUST(dat_ia_query(ia, &errors, DAT_IA_FIELD_ALL, &attributes, 0, NULL));
  MUST(dat_pz_create(ia, &zone));
  MUST(dat_evd_create(ia, side->depth, DAT_HANDLE_NULL, DAT_EVD_DTO_FLAG, &side->completions));
  MUST(dat_evd_create(ia, 8, DAT_HANDLE_NULL, DAT_EVD_CONNECTION_FLAG, &changes));
  MUST(dat_evd_create(ia, 8, DAT_HANDLE_NULL, DAT_EVD_CR_FLAG, &requests));
  MUST(dat_ep_create(ia, zone, side->completions, side->completions, changes, &shape, &side->endpoint));
  allocate(ia, zone, &side->source);
  ours.memory.rmr_context = allocate(ia, zone, &side->target);
  ours.memory.virtual_address = side->target.virtual_address;
  ours.memory.segment_length = SIZE;
  memcpy(&ours.address, attributes.ia_address_ptr, sizeof ours.address);
  if (!side->is_client) MUST(dat_psp_create(ia, ours.qualifier, requests, DAT_PSP_CONSUMER_FLAG, &listener));
  exchange(side->in, side->out, &ours, &side->peer, sizeof ours);
  if (side->is_client) {
    MUST(dat_ep_connect(side->endpoint, (DAT_IA_ADDRESS_PTR)&side->peer.address, side->peer.qualifier, TIME_LIMIT_US,
                        0, NULL, DAT_QOS_BEST_EFFORT, DAT_CONNECT_DEFAULT_FLAG));
  } else {
    MUST(dat_evd_wait(requests, TIME_LIMIT_US, 1, &event, &more));
    MUST(dat_cr_accept(event.event_data.cr_arrival_event_data.cr_handle, side->endpoint, 0, NULL));
  }
  MUST(dat_evd_wait(changes, TIME_LIMIT_US, 1, &event, &more));
  MUST((DAT_RETURN)(event.event_number != DAT_CONNECTION_EVENT_ESTABLISHED));
  side->ia = ia;
  return NULL;
}

int main(int argc, char **argv) {
  int down[2], up[2], status;
  int sends_messages = argc == 4 && !strcmp(argv[3], "messages");
  long count = argc == 3 || sends_messages ? atol(argv[2]) : 0;
  if (count < 1 || (sends_messages && count % BURST)) return fprintf(stderr, "usage: cost ADAPTER COUNT [messages]\n"), 2;
  if (pipe(down) || pipe(up)) return perror("pipe"), 1;
  client = (struct side){.adapter = argv[1], .is_client = 1, .in = up[0], .out = down[1]};
  server = (struct side){.adapter = argv[1], .in = down[0], .out = up[1]};
  client.depth = server.depth = sends_messages ? WINDOW : 8;
  if (sends_messages) {
    pthread_t accepting;
    MUST((DAT_RETURN)pthread_create(&accepting, NULL, join, &server));
    join(&client);
    pthread_join(accepting, NULL);
    send_batches(count);
    MUST(dat_ia_close(client.ia, DAT_CLOSE_ABRUPT_FLAG));
    MUST(dat_ia_close(server.ia, DAT_CLOSE_ABRUPT_FLAG));
    return 0;
  }
  pid_t child = fork();
  if (child < 0) return perror("fork"), 1;
  struct side *side = child ? &client : &server;
  close(child ? server.out : client.out);

  join(side);
  if (side->is_client) make_writes(count);
  char mark = 0;
  exchange(side->in, side->out, &mark, &mark, 1);
  MUST(dat_ia_close(side->ia, DAT_CLOSE_ABRUPT_FLAG));
  /* Ending by exec keeps a profiler from writing this side's profile over the client's. */
  if (!side->is_client) return execlp("true", "true", NULL), 1;
  return waitpid(child, &status, 0) != child || status != 0;
}
