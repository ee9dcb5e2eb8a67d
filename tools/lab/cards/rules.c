/* Shows that each rule of the card profiles takes effect.
 *
 *   rules                lists the rules, each with a profile that has it
 *   rules NAME ADDRESS   does what that rule forbids; exits 0 or aborts if the device noticed, and exits 1 if it did not
 */
#define _GNU_SOURCE
#include <arpa/inet.h>
#include <dlfcn.h>
#include <errno.h>
#include <infiniband/verbs.h>
#include <rdma/rdma_cma.h>
#include <stdbool.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <unistd.h>

/* The layer sees only what is looked up as the providers do it. */
#undef ibv_query_port
#undef ibv_reg_mr
#define VERB(name) ((__typeof__(name) *)dlsym(dlopen("libibverbs.so.1", RTLD_NOW), #name))
#define CM(name) ((__typeof__(name) *)dlsym(dlopen("librdmacm.so.1", RTLD_NOW), #name))
#define MUST(condition) ((condition) ? (void)0 : (fprintf(stderr, "rules: %s failed\n", #condition), exit(2)))

enum { PORT = 7005, CLOSED_PORT = 7007 };

static struct in_addr own_address;
static struct ibv_context *context;
static struct ibv_device_attr device;
static struct ibv_pd *pd;
static struct ibv_cq *cq;
static struct ibv_srq *srq;
static struct ibv_mr *mr;
static char memory[256];
static struct ibv_sge segments[2];

static struct ibv_qp *create(enum ibv_qp_type type, uint32_t depth, uint32_t max_inline) {
    uint32_t count = device.max_sge < 2 ? 1 : 2;
    struct ibv_qp_init_attr wanted = {NULL, cq, cq, srq, {depth, 4, count, count, max_inline}, type, 1};
    return VERB(ibv_create_qp)(pd, &wanted);
}

static int enter(struct ibv_qp *qp, enum ibv_qp_state state, int mask) {
    struct ibv_qp_attr change = {.qp_state = state, .port_num = 1, .path_mtu = IBV_MTU_1024, .dest_qp_num = qp->qp_num};
    change.qp_access_flags = IBV_ACCESS_REMOTE_READ | IBV_ACCESS_REMOTE_WRITE;
    change.max_rd_atomic = change.max_dest_rd_atomic = 1, change.rnr_retry = 7, change.min_rnr_timer = 1;
    change.ah_attr = (struct ibv_ah_attr){.is_global = 1, .port_num = 1, .grh = {.sgid_index = 1, .hop_limit = 1}};
    MUST(!VERB(ibv_query_gid)(context, 1, 1, &change.ah_attr.grh.dgid));
    return VERB(ibv_modify_qp)(qp, &change, IBV_QP_STATE | mask);
}

static int initialise(struct ibv_qp *qp) {
    return enter(qp, IBV_QPS_INIT, IBV_QP_PKEY_INDEX | IBV_QP_PORT | IBV_QP_ACCESS_FLAGS);
}

/* A queue pair that is connected to itself. */
static struct ibv_qp *connected(void) {
    struct ibv_qp *qp = create(IBV_QPT_RC, 4, 64);
    int receiving = IBV_QP_AV | IBV_QP_PATH_MTU | IBV_QP_DEST_QPN | IBV_QP_RQ_PSN | IBV_QP_MAX_DEST_RD_ATOMIC;
    int sending = IBV_QP_SQ_PSN | IBV_QP_TIMEOUT | IBV_QP_RETRY_CNT | IBV_QP_RNR_RETRY | IBV_QP_MAX_QP_RD_ATOMIC;
    MUST(qp && !initialise(qp) && !enter(qp, IBV_QPS_RTR, receiving | IBV_QP_MIN_RNR_TIMER));
    MUST(!enter(qp, IBV_QPS_RTS, sending));
    return qp;
}

static int post(enum ibv_wr_opcode opcode, int count, int flags) {
    struct ibv_send_wr request = {.sg_list = segments, .num_sge = count, .opcode = opcode, .send_flags = flags}, *refused;
    return ibv_post_send(connected(), &request, &refused);
}

static int receive(int count) {
    struct ibv_recv_wr request = {.sg_list = segments, .num_sge = count}, *refused;
    return ibv_post_recv(connected(), &request, &refused);
}

static struct rdma_cm_event *next_event(struct rdma_event_channel *channel) {
    struct rdma_cm_event *event;
    MUST(!CM(rdma_get_cm_event)(channel, &event));
    return event;
}

static struct rdma_event_channel *channel;

/* Returns what rdma_connect did. */
static int request(int port, struct ibv_qp *qp) {
    struct sockaddr_in address = {AF_INET, htons(port), own_address, {0}};
    struct rdma_cm_id *id;
    MUST(CM(rdma_init_qp_attr) && CM(rdma_establish));
    MUST(!CM(rdma_create_id)(channel, &id, NULL, RDMA_PS_TCP) && !CM(rdma_resolve_addr)(id, NULL, (void *)&address, 9000));
    MUST(next_event(channel)->event == RDMA_CM_EVENT_ADDR_RESOLVED && !CM(rdma_resolve_route)(id, 9000));
    MUST(next_event(channel)->event == RDMA_CM_EVENT_ROUTE_RESOLVED && !initialise(qp));
    return CM(rdma_connect)(id, &(struct rdma_conn_param){.qp_num = qp->qp_num});
}

/* The requester's event for an accept or a reject. */
static struct rdma_cm_event *answer(bool accepts) {
    struct sockaddr_in address = {AF_INET, htons(PORT), own_address, {0}};
    struct rdma_cm_id *id;
    MUST((channel = CM(rdma_create_event_channel)()) && !CM(rdma_create_id)(channel, &id, NULL, RDMA_PS_TCP));
    MUST(!CM(rdma_bind_addr)(id, (void *)&address) && !CM(rdma_listen)(id, 1) && !request(PORT, create(IBV_QPT_RC, 4, 0)));
    id = next_event(channel)->id;
    struct rdma_conn_param parameters = {.qp_num = create(IBV_QPT_RC, 4, 0)->qp_num};
    MUST(!(accepts ? CM(rdma_accept)(id, &parameters) : CM(rdma_reject)(id, "no", 2)));
    return next_event(channel);
}

static bool resize_cq(void) { return VERB(ibv_resize_cq)(cq, 1000) == EOPNOTSUPP; }
static bool inline_refused(void) { return !create(IBV_QPT_RC, 4, 128) && errno == EINVAL; }
static bool inline_without_errno(void) { return errno = 0, !create(IBV_QPT_RC, 4, 128) && errno == 0; }
static bool inline_lowered(void) { return post(IBV_WR_SEND, 1, IBV_SEND_INLINE) == EINVAL; }
static bool depth_in_blocks(void) { return !create(IBV_QPT_RC, 8193, 0); }
static bool empty_segment(void) { return segments[0].length = 0, receive(1); }
static bool empty_receive(void) { return receive(0) == -EINVAL; }
static bool scattered_read(void) { return post(IBV_WR_RDMA_READ, 2, 0) == EINVAL; }
static bool first_segment(void) { return post(IBV_WR_RDMA_READ, 2, 0); }
static bool negative_code(void) { return post(IBV_WR_RDMA_WRITE_WITH_IMM, 1, 0) < 0; }
static bool immediate_data(void) { return post(IBV_WR_RDMA_WRITE_WITH_IMM, 1, 0); }
static bool read_target(void) { return post(IBV_WR_RDMA_READ, 1, 0); }
static bool no_datagrams(void) { return !create(IBV_QPT_UD, 4, 0); }
static bool no_atomics(void) { return device.atomic_cap == IBV_ATOMIC_NONE; }
static bool no_srq(void) { return !VERB(ibv_create_srq)(pd, &(struct ibv_srq_init_attr){.attr = {4, 1, 0}}); }
static bool free_window(void) { return post(IBV_WR_LOCAL_INV, 0, 0); }
static bool ordered_writes(void) { return VERB(ibv_query_qp_data_in_order)(connected(), IBV_WR_RDMA_WRITE, 0); }
static bool established(void) { return answer(true)->event == RDMA_CM_EVENT_ESTABLISHED; }
static bool reset_for_reject(void) { return answer(false)->status == -ECONNRESET; }

static bool refused_in_call(void) {
    MUST(channel = CM(rdma_create_event_channel)());
    return request(CLOSED_PORT, create(IBV_QPT_RC, 4, 0)) && errno == ECONNREFUSED;
}

static bool announced_windows(void) {
    return device.device_cap_flags & IBV_DEVICE_MEM_WINDOW_TYPE_2B && !ibv_alloc_mw(pd, IBV_MW_TYPE_2);
}

static bool long_bind(void) {
    struct ibv_send_wr bind = {.opcode = IBV_WR_BIND_MW}, *refused;
    bind.bind_mw.mw = ibv_alloc_mw(pd, IBV_MW_TYPE_2);
    bind.bind_mw.bind_info = (struct ibv_mw_bind_info){mr, (uintptr_t)memory, 3ul << 30, 0};
    return ibv_post_send(connected(), &bind, &refused) == EOPNOTSUPP;
}

static bool early_reset(void) {
    MUST(srq = VERB(ibv_create_srq)(pd, &(struct ibv_srq_init_attr){.attr = {4, 1, 0}}));
    struct ibv_qp *qp = connected();
    return enter(qp, IBV_QPS_ERR, 0) || enter(qp, IBV_QPS_RESET, 0);
}

static bool restart(void) {
    struct ibv_qp *qp = connected();
    MUST(!enter(qp, IBV_QPS_RESET, 0));
    return initialise(qp);
}

static bool garbage(void) {
    struct ibv_wc entry;
    MUST(!post(IBV_WR_RDMA_WRITE, 0, 0));
    while (!ibv_poll_cq(cq, 1, &entry)) {}
    return entry.byte_len == 0xa5a5a5a5;
}

static bool no_rnr_retry(void) {
    struct ibv_qp_attr now;
    MUST(!VERB(ibv_query_qp)(connected(), &now, IBV_QP_RNR_RETRY, &(struct ibv_qp_init_attr){0}));
    return now.rnr_retry == 0;
}

static bool grh_required(void) {
    struct ibv_port_attr port = {0};
    MUST(!VERB(ibv_query_port)(context, 1, (void *)&port));
    struct ibv_ah_attr address = {.port_num = 1, .dlid = port.lid};
    return port.flags & IBV_QPF_GRH_REQUIRED && port.lid && !VERB(ibv_create_ah)(pd, &address);
}

static bool later_in_list(void) {
    struct ibv_send_wr second = {.sg_list = segments, .num_sge = 2, .opcode = IBV_WR_RDMA_READ}, *refused;
    struct ibv_send_wr first = {.next = &second, .opcode = IBV_WR_RDMA_WRITE};
    return ibv_post_send(connected(), &first, &refused) == EINVAL && refused == &second;
}

static bool late_write(void) {
    static volatile char target[64];
    struct ibv_mr *region = VERB(ibv_reg_mr)(pd, (void *)target, sizeof target, IBV_ACCESS_LOCAL_WRITE | IBV_ACCESS_REMOTE_WRITE);
    struct ibv_send_wr write = {.sg_list = segments, .num_sge = 1, .opcode = IBV_WR_RDMA_WRITE}, *refused;
    struct ibv_wc entry;
    MUST(region);
    memory[0] = 1, write.wr.rdma.remote_addr = (uintptr_t)target, write.wr.rdma.rkey = region->rkey;
    MUST(!ibv_post_send(connected(), &write, &refused));
    while (!ibv_poll_cq(cq, 1, &entry)) {}
    MUST(entry.status == IBV_WC_SUCCESS);
    return !target[0];
}

static bool long_region(void) { return !VERB(ibv_reg_mr)(pd, malloc(5 << 20), 5 << 20, 0) && errno == EINVAL; }

static bool file_pages(void) {
    char name[] = "/var/tmp/rules-XXXXXX";
    int file = mkstemp(name);
    MUST(file >= 0 && !unlink(name) && !ftruncate(file, 4096));
    void *page = mmap(NULL, 4096, PROT_READ | PROT_WRITE, MAP_SHARED, file, 0);
    MUST(page != MAP_FAILED && VERB(ibv_reg_mr)(pd, page, 4096, IBV_ACCESS_REMOTE_READ));
    return !VERB(ibv_reg_mr)(pd, page, 4096, IBV_ACCESS_LOCAL_WRITE) && errno == EFAULT;
}

#define RULE(name, profile) {#name, profile, name}
static const struct {
    const char *name, *profile;
    bool (*is_noticed)(void);
} rules[] = {
    RULE(resize_cq, "hns"),         RULE(inline_refused, "irdma"),      RULE(inline_without_errno, "bnxt_re"),
    RULE(inline_lowered, "hns"),    RULE(depth_in_blocks, "mlx5"),      RULE(empty_segment, "mlx4"),
    RULE(empty_receive, "siw"),     RULE(scattered_read, "hns"),        RULE(first_segment, "strict"),
    RULE(negative_code, "cxgb4"),   RULE(immediate_data, "cxgb4"),      RULE(read_target, "cxgb4"),
    RULE(no_datagrams, "erdma"),    RULE(no_atomics, "irdma"),          RULE(no_srq, "irdma"),
    RULE(free_window, "mlx5"),      RULE(ordered_writes, "mlx5"),       RULE(established, "cxgb4"),
    RULE(reset_for_reject, "siw"),  RULE(refused_in_call, "siw"),       RULE(announced_windows, "bnxt_re"),
    RULE(long_bind, "mlx5"),        RULE(early_reset, "mlx5"),          RULE(restart, "irdma"),
    RULE(garbage, "strict"),        RULE(no_rnr_retry, "cxgb4"),        RULE(grh_required, "mlx5-ib"),
    RULE(later_in_list, "hns"),     RULE(late_write, "cluster"),        RULE(long_region, "cluster"),
    RULE(file_pages, "cluster"),
};

int main(int argc, char **argv) {
    for (size_t i = 0; i < sizeof rules / sizeof *rules; i++) {
        if (argc == 1) printf("%s %s\n", rules[i].name, rules[i].profile);
        if (argc == 1 || strcmp(argv[1], rules[i].name)) continue;
        MUST(argc == 3 && inet_aton(argv[2], &own_address));
        struct ibv_device **devices = VERB(ibv_get_device_list)(NULL);
        MUST(devices && *devices && (context = VERB(ibv_open_device)(*devices)) && VERB(ibv_get_async_event));
        MUST(!VERB(ibv_query_device)(context, &device) && (pd = VERB(ibv_alloc_pd)(context)));
        MUST((cq = VERB(ibv_create_cq)(context, 16, NULL, NULL, 0)));
        MUST((mr = VERB(ibv_reg_mr)(pd, memory, sizeof memory, IBV_ACCESS_LOCAL_WRITE | IBV_ACCESS_MW_BIND)));
        for (int part = 0; part < 2; part++) segments[part] = (struct ibv_sge){(uintptr_t)memory + 64 * part, 64, mr->lkey};
        return !rules[i].is_noticed();
    }
    return argc == 1 ? 0 : 2;
}
