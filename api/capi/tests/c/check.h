/* What the cases share. They are consumers like any other: the system's headers, and whichever libdat2 is loaded. */
#define _GNU_SOURCE
#include <netinet/in.h>
#include <stdint.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include <dat2/udat.h>

#include <dat2/dat_ib_extensions.h>
#include <dat2/dat_registry.h>

/* Long enough for a loaded, emulated machine. Only a failing case waits it out. */
#define TIME_LIMIT 20000000

#define CASE(name)                                                                  \
    static void name(void);                                                         \
    __attribute__((constructor)) static void add_##name(void) { add_case(#name, name); } \
    static void name(void)

#define CHECK(condition) ((condition) ? (void)0 : fail(__FILE__, __LINE__, #condition, ""))
#define RETURNS(expected, call) check_code(__FILE__, __LINE__, #call, (call), (expected), ~0u)
#define OK(call) RETURNS(DAT_SUCCESS, call)
#define FAILS_WITH(type, subtype, call) RETURNS(DAT_CLASS_ERROR | (type) | (subtype), call)
#define FAILS(type, call) check_code(__FILE__, __LINE__, #call, (call), DAT_CLASS_ERROR | (type), ~DAT_SUBTYPE_MASK)
#define NEXT(evd, number) next_event(__FILE__, __LINE__, (evd), (number))
#define COMPLETION(evd, number, cookie, status) next_completion(__FILE__, __LINE__, (evd), (number), (cookie), (status))
#define DONE(evd, cookie) COMPLETION(evd, DAT_DTO_COMPLETION_EVENT, cookie, DAT_DTO_SUCCESS)

#define COOKIE(number) ((DAT_CONTEXT){.as_64 = (number)})
#define EXTENSION(event) ((DAT_IB_EXTENSION_EVENT_DATA *)(event).event_extension_data)
#define MEMORY_SIZE 4096

void add_case(const char *name, void (*body)(void));
_Noreturn void fail(const char *file, int line, const char *what, const char *detail);
_Noreturn void skip(const char *reason);
void check_code(const char *file, int line, const char *call, DAT_RETURN code, DAT_RETURN expected, DAT_RETURN mask);
DAT_EVENT next_event(const char *file, int line, DAT_EVD_HANDLE evd, unsigned number);
DAT_EVENT next_completion(const char *file, int line, DAT_EVD_HANDLE evd, unsigned number, uint64_t cookie,
                          unsigned status);

/* The original exports this, and declares it in no installed header. */
DAT_RETURN dats_get_ia_handle(DAT_IA_HANDLE handle, DAT_IA_HANDLE *other);

extern char *adapter_name;

/* An open adapter with a zone and a listener. */
struct adapter {
    DAT_IA_HANDLE ia;
    DAT_EVD_HANDLE async, requests;
    DAT_PZ_HANDLE pz;
    DAT_PSP_HANDLE psp;
    DAT_CONN_QUAL qualifier;
    DAT_IA_ATTR limits;
};

/* An endpoint with queues and memory of its own. */
struct side {
    DAT_EP_HANDLE ep;
    DAT_EVD_HANDLE sent, received, connections;
    DAT_LMR_HANDLE lmr;
    DAT_LMR_CONTEXT local_key;
    DAT_RMR_CONTEXT remote_key;
    char *memory;
};

struct adapter open_adapter(void);
/* A provider-specific attribute, or NULL. */
const char *named_attribute(const struct adapter *adapter, const char *name);
/* Skips the case unless the provider declares this attribute TRUE. */
void require(const struct adapter *adapter, const char *name);
DAT_EVD_HANDLE new_evd(const struct adapter *adapter, DAT_EVD_FLAGS flags);
DAT_EP_ATTR small_endpoint(void);
struct side new_side(const struct adapter *adapter);
struct side new_side_with(const struct adapter *adapter, const DAT_EP_ATTR *attributes, DAT_SRQ_HANDLE srq);
void start_connect(const struct adapter *adapter, const struct side *client, char *data);
DAT_CR_HANDLE next_request(DAT_EVD_HANDLE requests);
void accept_and_establish(DAT_CR_HANDLE request, const struct side *client, const struct side *server);
void connect_sides(const struct adapter *adapter, const struct side *client, const struct side *server);
DAT_LMR_TRIPLET local(const struct side *side, size_t offset, size_t length);
DAT_RMR_TRIPLET remote(const struct side *side, size_t offset, size_t length);
void post_receive(const struct side *side, uint64_t cookie);
/* Sends a message and checks that it arrives. */
void exchange(const struct side *from, const struct side *to);
