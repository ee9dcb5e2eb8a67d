/* Makes 8-byte writes through the DAT C interface for a profiler, each posted and dequeued in a counted_* function.
 *
 *   cost ADAPTER COUNT
 */
#include <dat2/udat.h>
#include <netinet/in.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/wait.h>
#include <unistd.h>

enum { SIZE = 8, TIME_LIMIT_US = 60000000, WARM_UP = 500 };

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

static DAT_EVD_HANDLE completions;
static DAT_EP_HANDLE endpoint;
static DAT_LMR_TRIPLET source, target;
static struct peer_info peer;

static void post_write(void) {
  MUST(dat_ep_post_rdma_write(endpoint, 1, &source, (DAT_DTO_COOKIE){0}, &peer.memory, DAT_COMPLETION_DEFAULT_FLAG));
}

/* Returns whether there was a completion. */
static int dequeue(void) {
  DAT_EVENT event;
  DAT_RETURN polled = dat_evd_dequeue(completions, &event);
  if (DAT_GET_TYPE(polled) == DAT_QUEUE_EMPTY) return 0;
  MUST(polled);
  MUST((DAT_RETURN)event.event_data.dto_completion_event_data.status);
  return 1;
}

__attribute__((noipa)) static void counted_post(void) { post_write(); }
__attribute__((noipa)) static int counted_dequeue(void) { return dequeue(); }

static void make_writes(long count) {
  /* This is long enough for whatever a library does only at first. */
  for (int done = 0; done < WARM_UP; done++) {
    post_write();
    while (!dequeue()) continue;
  }
  for (long done = 0; done < count; done++) {
    counted_post();
    /* The write finishes meanwhile, so that the count holds no empty polls. */
    usleep(20000);
    while (!counted_dequeue()) continue;
  }
}

static void exchange(int in, int out, const void *ours, void *theirs, size_t len) {
  if (write(out, ours, len) != (ssize_t)len || read(in, theirs, len) != (ssize_t)len) {
    fprintf(stderr, "the other side has gone\n");
    exit(1);
  }
}

static DAT_RMR_CONTEXT allocate(DAT_IA_HANDLE ia, DAT_PZ_HANDLE zone, DAT_LMR_TRIPLET *segment) {
  DAT_REGION_DESCRIPTION memory = {.for_va = calloc(1, SIZE)};
  DAT_LMR_HANDLE region;
  DAT_RMR_CONTEXT key;
  if (!memory.for_va) abort();
  MUST(dat_lmr_create(ia, DAT_MEM_TYPE_VIRTUAL, memory, SIZE, zone, DAT_MEM_PRIV_ALL_FLAG, DAT_VA_TYPE_VA, &region,
                      &segment->lmr_context, &key, NULL, NULL));
  segment->virtual_address = (DAT_VADDR)memory.for_va;
  segment->segment_length = SIZE;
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
  DAT_EP_ATTR shape = {.service_type = DAT_SERVICE_TYPE_RC, .max_recv_dtos = 8, .max_request_dtos = 8,
                       .max_recv_iov = 1, .max_request_iov = 1, .max_rdma_read_in = 4, .max_rdma_read_out = 4};
  struct peer_info ours = {.qualifier = 20000 + getpid() % 10000};
  MUST(dat_ia_open(adapter, 8, &errors, &ia));
  MUST(dat_ia_query(ia, &errors, DAT_IA_FIELD_ALL, &attributes, 0, NULL));
  MUST(dat_pz_create(ia, &zone));
  MUST(dat_evd_create(ia, 8, DAT_HANDLE_NULL, DAT_EVD_DTO_FLAG, &completions));
  MUST(dat_evd_create(ia, 8, DAT_HANDLE_NULL, DAT_EVD_CONNECTION_FLAG, &changes));
  MUST(dat_evd_create(ia, 8, DAT_HANDLE_NULL, DAT_EVD_CR_FLAG, &requests));
  MUST(dat_ep_create(ia, zone, completions, completions, changes, &shape, &endpoint));
  allocate(ia, zone, &source);
  ours.memory.rmr_context = allocate(ia, zone, &target);
  ours.memory.virtual_address = target.virtual_address;
  ours.memory.segment_length = SIZE;
  memcpy(&ours.address, attributes.ia_address_ptr, sizeof ours.address);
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

int main(int argc, char **argv) {
  int down[2], up[2], status;
  long count = argc == 3 ? atol(argv[2]) : 0;
  if (count < 1) return fprintf(stderr, "usage: cost ADAPTER COUNT\n"), 2;
  if (pipe(down) || pipe(up)) return perror("pipe"), 1;
  pid_t server = fork();
  if (server < 0) return perror("fork"), 1;
  int is_client = server != 0, in = is_client ? up[0] : down[0], out = is_client ? down[1] : up[1];
  close(is_client ? up[1] : down[1]);

  DAT_IA_HANDLE ia = join(argv[1], is_client, in, out);
  if (is_client) make_writes(count);
  char mark = 0;
  exchange(in, out, &mark, &mark, 1);
  MUST(dat_ia_close(ia, DAT_CLOSE_ABRUPT_FLAG));
  /* Ending by exec keeps a profiler from writing this side's profile over the client's. */
  if (!is_client) return execlp("true", "true", NULL), 1;
  return waitpid(server, &status, 0) != server || status != 0;
}
