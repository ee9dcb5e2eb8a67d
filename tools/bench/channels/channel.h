/* What the benchmark's one loop asks of a library. Each file beside this one is built as a shared object. */
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

/* `Shared` in src/transfer/c_library.rs has the same layout. */
struct channel {
  const char *variant;
  size_t size, stride, slots;
  /* A socket to the other side, for addresses. */
  int control, is_client;
  /* Slot i is at i * stride. A library may replace these with zeroed memory of its own. */
  char *outgoing, *incoming;
  /* The library sets a slot's byte when its send has ended, or its message has arrived. */
  char *is_sent, *has_arrived;
};

void channel_open(struct channel *channel);
void channel_send(size_t slot);
void channel_receive(size_t slot);
void channel_poll(void);
void channel_close(void);

static struct channel channel;

/* With `many` in the variant, the slots take turns on so many endpoints. */
enum { MANY_ENDPOINTS = 64 };

static inline int has(const char *word) { return strstr(channel.variant, word) != NULL; }
static inline size_t endpoint_count(void) { return has("many") ? MANY_ENDPOINTS : 1; }
static inline char *outgoing(size_t slot) { return channel.outgoing + slot * channel.stride; }
static inline char *incoming(size_t slot) { return channel.incoming + slot * channel.stride; }

#define MUST(call)                                           \
  do {                                                       \
    long failure = (long)(call);                             \
    if (failure) {                                           \
      fprintf(stderr, "%s returned %#lx\n", #call, failure); \
      exit(1);                                               \
    }                                                        \
  } while (0)

static inline void exchange(const void *ours, void *theirs, size_t len) {
  MUST(write(channel.control, ours, len) != (ssize_t)len || read(channel.control, theirs, len) != (ssize_t)len);
}
