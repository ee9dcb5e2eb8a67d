/* A provider that moves no data. It writes what happens to it in the file JOURNAL; other macros give it faults. */
#include <netinet/in.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include <dat2/udat.h>

#include <dat2/dat_registry.h>

DAT_RETURN dats_get_ia_handle(DAT_IA_HANDLE, DAT_IA_HANDLE *);

static DAT_PROVIDER table;
static DAT_PROVIDER_INFO added;

static void note(const char *what, const char *detail) {
    FILE *journal = fopen(JOURNAL, "a");
    if (!journal) return; /* The test has ended, and its folder has gone. */
    fprintf(journal, "%s%s\n", what, detail);
    fclose(journal);
}

__attribute__((constructor)) static void loaded(void) { note("load", ""); }
__attribute__((destructor)) static void unloaded(void) { note("unload", ""); }

static DAT_RETURN make(DAT_HANDLE *handle) {
    static DAT_PROVIDER *objects[64];
    static int made;
    objects[made] = &table;
    *handle = &objects[made++];
    return DAT_SUCCESS;
}

/* A listener gets one request at once, whose requester has gone by the time of the accept. */
static DAT_EVENT arrival;
static DAT_OS_WAIT_PROXY_AGENT waker;
static struct sockaddr_in address = {AF_INET, 0, {0x0100007f}};

static DAT_RETURN psp_create(DAT_IA_HANDLE ia, DAT_CONN_QUAL qualifier, DAT_EVD_HANDLE evd, DAT_PSP_FLAGS flags,
                             DAT_PSP_HANDLE *psp) {
    make(psp);
    arrival = (DAT_EVENT){DAT_CONNECTION_REQUEST_EVENT, evd};
    arrival.event_data.cr_arrival_event_data.sp_handle.psp_handle = *psp;
    make(&arrival.event_data.cr_arrival_event_data.cr_handle);
    waker.proxy_agent_func(waker.instance_data, evd);
    return DAT_SUCCESS;
}

static DAT_RETURN evd_dequeue(DAT_EVD_HANDLE evd, DAT_EVENT *event) {
    if (evd != arrival.evd_handle) return DAT_QUEUE_EMPTY;
    *event = arrival;
    arrival.evd_handle = NULL;
    return DAT_SUCCESS;
}

static DAT_RETURN cr_query(DAT_CR_HANDLE cr, DAT_CR_PARAM_MASK mask, DAT_CR_PARAM *param) {
    param->remote_ia_address_ptr = (DAT_IA_ADDRESS_PTR)&address;
    return DAT_SUCCESS;
}

static DAT_RETURN cr_accept() { return note("accept", ""), DAT_INVALID_PARAMETER; }
static DAT_RETURN cr_reject() { return note("reject", ""), DAT_SUCCESS; }

static DAT_RETURN ep_create(DAT_IA_HANDLE ia, DAT_PZ_HANDLE pz, DAT_EVD_HANDLE receives, DAT_EVD_HANDLE requests,
                            DAT_EVD_HANDLE changes, const DAT_EP_ATTR *attr, DAT_EP_HANDLE *ep) {
    return make(ep);
}

static DAT_RETURN succeed() { return DAT_SUCCESS; }
static DAT_RETURN empty() { return DAT_QUEUE_EMPTY; }

static DAT_RETURN ia_open(const DAT_NAME_PTR name, DAT_COUNT length, DAT_EVD_HANDLE *async, DAT_IA_HANDLE *ia) {
#ifdef NO_DEVICE
    return DAT_INVALID_ADDRESS;
#endif
    note("open ", name);
    make(async);
    return make(ia);
}

static DAT_RETURN ia_close(DAT_IA_HANDLE ia, DAT_CLOSE_FLAGS flags) {
#ifdef STUCK
    return DAT_INTERNAL_ERROR;
#endif
    note("close", "");
    return DAT_SUCCESS;
}

static DAT_RETURN ia_query(DAT_IA_HANDLE ia, DAT_EVD_HANDLE *async, DAT_IA_ATTR_MASK ia_mask, DAT_IA_ATTR *adapter,
                           DAT_PROVIDER_ATTR_MASK provider_mask, DAT_PROVIDER_ATTR *provider) {
    static DAT_NAMED_ATTR named[] = {{"DAT_IB_IMMED_DATA", "TRUE"}, {"DAT_IB_UD", "FALSE"}, {NULL, NULL}};
    strcpy(adapter->vendor_name, "test");
    adapter->ia_address_ptr = (DAT_IA_ADDRESS_PTR)&address;
    adapter->max_dto_per_ep = 77;
    adapter->max_rdma_read_per_ep_in = adapter->max_rdma_read_per_ep_out = 4;
    adapter->max_rmrs = 100;
    adapter->extension_supported = DAT_EXTENSION_IB;
    provider->dapl_version_major = 2;
    provider->num_provider_specific_attr = 3;
    provider->provider_specific_attr = named;
#ifdef OLD_ADAPTER
    provider->dapl_version_major = 1;
    provider->dapl_version_minor = 2;
#endif
#ifdef CALLS_BACK
    DAT_IA_HANDLE mapped = NULL;
    if (dats_get_ia_handle(ia, &mapped) == DAT_SUCCESS && mapped == ia) note("own handle mapped", "");
    if (DAT_GET_TYPE(dats_get_ia_handle(&address, &mapped)) == DAT_INVALID_HANDLE) note("other handle refused", "");
    if (DAT_GET_TYPE(dat_registry_add_provider(&table, &added)) == DAT_PROVIDER_ALREADY_REGISTERED) note("added already", "");
    if (DAT_GET_TYPE(dat_registry_remove_provider(&table, &added)) == DAT_PROVIDER_IN_USE) note("in use", "");
#endif
    return DAT_SUCCESS;
}

static DAT_RETURN cno_create(DAT_IA_HANDLE ia, DAT_OS_WAIT_PROXY_AGENT agent, DAT_CNO_HANDLE *cno) {
    waker = agent;
    return make(cno);
}

static DAT_RETURN pz_create(DAT_IA_HANDLE ia, DAT_PZ_HANDLE *pz) { return make(pz); }

static DAT_RETURN evd_create(DAT_IA_HANDLE ia, DAT_COUNT length, DAT_CNO_HANDLE cno, DAT_EVD_FLAGS flags, DAT_EVD_HANDLE *evd) {
    return make(evd);
}

/* It registers whole pages, as the standard allows. */
static DAT_RETURN lmr_create(DAT_IA_HANDLE ia, DAT_MEM_TYPE type, DAT_REGION_DESCRIPTION memory, DAT_VLEN length,
                             DAT_PZ_HANDLE pz, DAT_MEM_PRIV_FLAGS rights, DAT_VA_TYPE addressing, DAT_LMR_HANDLE *lmr,
                             DAT_LMR_CONTEXT *local, DAT_RMR_CONTEXT *remote, DAT_VLEN *size, DAT_VADDR *start) {
    *start = (DAT_VADDR)memory.for_va & ~4095ul;
    *size = (((DAT_VADDR)memory.for_va + length + 4095) & ~4095ul) - *start;
    return make(lmr);
}

static DAT_RETURN lmr_free(DAT_LMR_HANDLE lmr) {
#ifdef STUCK
    return DAT_INTERNAL_ERROR;
#endif
    note("free region", "");
    return DAT_SUCCESS;
}

#ifndef NO_ENTRY_POINT
void dat_provider_init(const DAT_PROVIDER_INFO *info, const char *parameters) {
    note("init ", parameters);
    table = (DAT_PROVIDER){
        .ia_open_func = ia_open, .ia_query_func = ia_query, .ia_close_func = ia_close,
        .cno_create_func = cno_create, .cno_modify_agent_func = succeed, .cno_wait_func = empty,
        .evd_create_func = evd_create, .evd_modify_cno_func = succeed, .evd_enable_func = succeed,
        .evd_disable_func = succeed, .evd_dequeue_func = evd_dequeue, .evd_free_func = succeed,
        .pz_create_func = pz_create, .pz_free_func = succeed, .lmr_create_func = lmr_create, .lmr_free_func = lmr_free,
        .psp_create_func = psp_create, .psp_free_func = succeed, .ep_create_func = ep_create, .ep_free_func = succeed,
        .cr_query_func = cr_query, .cr_accept_func = cr_accept, .cr_reject_func = cr_reject,
    };
    added = *info;
#ifdef OLD_TABLE
    added.dapl_version_major = 1;
    added.dapl_version_minor = 2;
#endif
#ifdef NO_DEQUEUE
    table.evd_dequeue_func = NULL;
#endif
#ifdef NO_LISTENING
    table.psp_create_func = NULL;
#endif
#ifndef ADDS_NOTHING
    if (dat_registry_add_provider(&table, &added) != DAT_SUCCESS) note("not added", "");
#endif
}
#endif

void dat_provider_fini(const DAT_PROVIDER_INFO *info) {
    note("fini ", info->ia_name);
    if (dat_registry_remove_provider(&table, info) != DAT_SUCCESS) note("not removed", "");
}
