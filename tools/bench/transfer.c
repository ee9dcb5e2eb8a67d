/* Times transfers through the DAT C interface, between two processes on CPUs 0 and 1, on heap memory.
 *
 *   transfer ADAPTER send-latency|write-latency|send-bandwidth SIZE COUNT    prints microseconds for one message
 *   transfer ADAPTER cost SIZE COUNT     makes COUNT writes, each posted and dequeued inside a counted_* function
 */
#define _GNU_SOURCE
#include <dat2/udat.h>
#include <netinet/in.h>
#include <sched.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/wait.h>
#include <time.h>
#include <unistd.h>

enum { MAX_WINDOW = 64, RECEIVES = 128, WINDOW_BYTES = 2 << 20, TIME_LIMIT_US = 60000000, COST_WARM_UP = 500 };
enum { REQUEST, RECEIVE };

#define MUST(call)                                             \
  do {                                                         \
    DAT_RETURN status = (call);                                \
    if (status != DAT_SUCCESS) {                               \
      fprintf(stderr, "%s returned %#x\n", #call, status);     \
      exit(1);                                                 \
    }                                                          \
  } while (0)

/* What each side tells the other through a pipe. */
struct whereabouts {
  struct sockaddr_in6 address;
  DAT_CONN_QUAL qualifier;
  DAT_RMR_TRIPLET memory;
};

static DAT_EVD_HANDLE completions;
static DAT_EP_HANDLE endpoint;
static DAT_LMR_TRIPLET outbox, inbox;
static struct whereabouts peer;
static size_t size;
static long window, in_flight, received;

static double seconds(void) {
  struct timespec now;
  clock_gettime(CLOCK_MONOTONIC, &now);
  return now.tv_sec + now.tv_nsec / 1e9;
}

static void post_receive(void) {
  MUST(dat_ep_post_recv(endpoint, 1, &inbox, (DAT_DTO_COOKIE){.as_64 = RECEIVE}, DAT_COMPLETION_DEFAULT_FLAG));
}

/* Takes one completion, if there is one. */
static void poll_once(void) {
  DAT_EVENT event;
  DAT_RETURN polled = dat_evd_dequeue(completions, &event);
  if (DAT_GET_TYPE(polled) == DAT_QUEUE_EMPTY) return;
  MUST(polled);
  MUST((DAT_RETURN)event.event_data.dto_completion_event_data.status);
  if (event.event_data.dto_completion_event_data.user_cookie.as_64 == RECEIVE)
    received++;
  else
    in_flight--;
}

static void post_send(void) {
  while (in_flight == window) poll_once();
  in_flight++;
  MUST(dat_ep_post_send(endpoint, 1, &outbox, (DAT_DTO_COOKIE){.as_64 = REQUEST}, DAT_COMPLETION_DEFAULT_FLAG));
}

static void post_write(void) {
  while (in_flight == window) poll_once();
  in_flight++;
  MUST(dat_ep_post_rdma_write(endpoint, 1, &outbox, (DAT_DTO_COOKIE){.as_64 = REQUEST}, &peer.memory,
                              DAT_COMPLETION_DEFAULT_FLAG));
}

static void await_message(void) {
  while (!received) poll_once();
  received--;
}

static void send_latency(int is_client, long count) {
  for (long done = 0; done < count; done++) {
    if (is_client) post_send();
    if (is_client && done) post_receive();
    await_message();
    if (!is_client) post_send();
    if (!is_client || done == count - 1) post_receive();
  }
}

static void write_latency(int is_client, long count) {
  static unsigned char turn;
  volatile unsigned char *theirs = (unsigned char *)inbox.virtual_address + size - 1;
  unsigned char *ours = (unsigned char *)outbox.virtual_address + size - 1;
  for (long done = 0; done < count; done++) {
    *ours = ++turn;
    if (is_client) post_write();
    while (in_flight) poll_once();
    while (*theirs != turn) continue;
    if (!is_client) post_write();
    while (in_flight) poll_once();
  }
}

static void send_bandwidth(int is_client, long count) {
  for (long done = 0; done < count; done++) {
    if (is_client) {
      post_send();
    } else {
      await_message();
      post_receive();
    }
  }
  while (in_flight) poll_once();
}

__attribute__((noinline)) static void counted_post(void) { post_write(); }
__attribute__((noinline)) static void counted_dequeue(void) { poll_once(); }

/* The pause lets the write finish, so that the count holds no empty polls. The warm-up has none, and is long enough for
 * whatever a library does only at first. */
static void cost(int is_client, long count, int counted) {
  for (long done = 0; is_client && done < (counted ? count : COST_WARM_UP); done++) {
    counted ? counted_post() : post_write();
    if (counted) usleep(20000);
    while (in_flight) counted ? counted_dequeue() : poll_once();
  }
}

static void exchange(int in, int out, const void *ours, void *theirs, size_t len) {
  if (write(out, ours, len) != (ssize_t)len || read(in, theirs, len) != (ssize_t)len) {
    fprintf(stderr, "the other side has gone\n");
    exit(1);
  }
}

static DAT_RMR_CONTEXT allocate(DAT_IA_HANDLE ia, DAT_PZ_HANDLE zone, DAT_LMR_TRIPLET *segment) {
  DAT_REGION_DESCRIPTION memory = {.for_va = aligned_alloc(4096, (size + 4095) / 4096 * 4096)};
  DAT_LMR_HANDLE region;
  DAT_RMR_CONTEXT key;
  if (!memory.for_va) abort();
  memset(memory.for_va, 0, size);
  MUST(dat_lmr_create(ia, DAT_MEM_TYPE_VIRTUAL, memory, size, zone, DAT_MEM_PRIV_ALL_FLAG, DAT_VA_TYPE_VA, &region,
                      &segment->lmr_context, &key, NULL, NULL));
  segment->virtual_address = (DAT_VADDR)memory.for_va;
  segment->segment_length = size;
  return key;
}

static DAT_IA_HANDLE join(char *adapter, int is_client, int in, int out) {
  DAT_IA_HANDLE ia;
  DAT_EVD_HANDLE errors = DAT_HANDLE_NULL, changes, requests;
  DAT_PZ_HANDLE zone;
  DAT_PSP_HANDLE listener;
  DAT_IA_ATTR attributes;
  DAT_EVENT event;
  DAT_COUNT more;
  DAT_EP_ATTR shape = {.service_type = DAT_SERVICE_TYPE_RC, .max_recv_dtos = RECEIVES, .max_request_dtos = MAX_WINDOW,
                       .max_recv_iov = 1, .max_request_iov = 1, .max_rdma_read_in = 4, .max_rdma_read_out = 4};
  struct whereabouts ours = {.qualifier = 20000 + getpid() % 10000};
  MUST(dat_ia_open(adapter, 8, &errors, &ia));
  MUST(dat_ia_query(ia, &errors, DAT_IA_FIELD_ALL, &attributes, 0, NULL));
  MUST(dat_pz_create(ia, &zone));
  MUST(dat_evd_create(ia, RECEIVES + MAX_WINDOW, DAT_HANDLE_NULL, DAT_EVD_DTO_FLAG, &completions));
  MUST(dat_evd_create(ia, 8, DAT_HANDLE_NULL, DAT_EVD_CONNECTION_FLAG, &changes));
  MUST(dat_evd_create(ia, 8, DAT_HANDLE_NULL, DAT_EVD_CR_FLAG, &requests));
  MUST(dat_ep_create(ia, zone, completions, completions, changes, &shape, &endpoint));
  allocate(ia, zone, &outbox);
  ours.memory.rmr_context = allocate(ia, zone, &inbox);
  ours.memory.virtual_address = inbox.virtual_address;
  ours.memory.segment_length = size;
  memcpy(&ours.address, attributes.ia_address_ptr, sizeof ours.address);
  for (int posted = 0; posted < RECEIVES; posted++) post_receive();
  if (!is_client) MUST(dat_psp_create(ia, ours.qualifier, requests, DAT_PSP_CONSUMER_FLAG, &listener));
  exchange(in, out, &ours, &peer, sizeof ours);
  if (is_client) {
    MUST(dat_ep_connect(endpoint, (DAT_IA_ADDRESS_PTR)&peer.address, peer.qualifier, TIME_LIMIT_US, 0, NULL,
                        DAT_QOS_BEST_EFFORT, DAT_CONNECT_DEFAULT_FLAG));
  } else {
    MUST(dat_evd_wait(requests, TIME_LIMIT_US, 1, &event, &more));
    MUST(dat_cr_accept(event.event_data.cr_arrival_event_data.cr_handle, endpoint, 0, NULL));
  }
  MUST(dat_evd_wait(changes, TIME_LIMIT_US, 1, &event, &more));
  MUST((DAT_RETURN)(event.event_number != DAT_CONNECTION_EVENT_ESTABLISHED));
  return ia;
}

static void run(const char *test, int is_client, long count, int measured) {
  if (!strcmp(test, "send-latency")) send_latency(is_client, count);
  else if (!strcmp(test, "write-latency")) write_latency(is_client, count);
  else if (!strcmp(test, "send-bandwidth")) send_bandwidth(is_client, count);
  else if (!strcmp(test, "cost")) cost(is_client, count, measured);
  else exit((fprintf(stderr, "there is no test `%s`\n", test), 2));
}

int main(int argc, char **argv) {
  int down[2], up[2], status;
  long count = argc == 5 ? atol(argv[4]) : 0;
  if (count < 1 || atol(argv[3]) < 1) return fprintf(stderr, "usage: transfer ADAPTER TEST SIZE COUNT\n"), 2;
  size = atol(argv[3]);
  window = WINDOW_BYTES / size < 2 ? 2 : WINDOW_BYTES / size > MAX_WINDOW ? MAX_WINDOW : WINDOW_BYTES / size;
  if (pipe(down) || pipe(up)) return perror("pipe"), 1;
  pid_t server = fork();
  if (server < 0) return perror("fork"), 1;
  int is_client = server != 0, in = is_client ? up[0] : down[0], out = is_client ? down[1] : up[1];
  close(is_client ? up[1] : down[1]);

  /* The adapter opens first, so that its thread is not pinned. */
  DAT_IA_HANDLE ia = join(argv[1], is_client, in, out);
  cpu_set_t cpus;
  CPU_ZERO(&cpus);
  CPU_SET(is_client, &cpus);
  if (sched_setaffinity(0, sizeof cpus, &cpus)) return perror("sched_setaffinity"), 1;
  run(argv[2], is_client, count / 10 + 1, 0);
  double start = seconds();
  run(argv[2], is_client, count, 1);
  double elapsed = seconds() - start;

  char mark = 0;
  exchange(in, out, &mark, &mark, 1);
  MUST(dat_ia_close(ia, DAT_CLOSE_ABRUPT_FLAG));
  /* Ending by exec keeps a profiler from writing this side's profile over the client's. */
  if (!is_client) return execlp("true", "true", NULL), 1;
  printf("%f\n", elapsed * 1e6 / count / (strstr(argv[2], "latency") ? 2 : 1));
  return waitpid(server, &status, 0) != server || status != 0;
}
