/* What the device says of itself, and the objects that it makes. */
#include "card.h"

/* A card's real depths depend on its firmware. Deep queues are slow to make in the lab, so the first is on the low side. */
enum { MAX_QP_WR = 2048, MAX_BLOCKS = 32768, BLOCK = 64, MAX_REQUEST_BYTES = 512, LID = 1 };

struct queue_pair *queue_pairs;

struct ibv_context *card_ibv_open_device(struct ibv_device *device) {
    struct ibv_context *context = real_ibv_open_device(device);
    if (!context) return NULL;
    if (card->is_iwarp) device->transport_type = IBV_TRANSPORT_IWARP;
    replace_operations(context);
    start_events(context);
    return context;
}

int card_ibv_close_device(struct ibv_context *context) {
    stop_events(context);
    return real_ibv_close_device(context);
}

static int max_qp_wr(void) { return card->counts_blocks ? MAX_BLOCKS : MAX_QP_WR; }

/* With another vendor's number, the providers leave out their workarounds for Soft-RoCE. The layer has its own. */
int card_ibv_query_device(struct ibv_context *context, struct ibv_device_attr *device) {
    int code = real_ibv_query_device(context, device);
    device->vendor_id = card->vendor;
    device->max_qp_wr = max_qp_wr();
    device->max_sge = card->max_sge;
    device->max_sge_rd = card->max_sge_rd;
    device->local_ca_ack_delay = 0;
    if (card->max_region) device->max_mr_size = card->max_region;
    if (card->lacks_atomics) device->atomic_cap = IBV_ATOMIC_NONE;
    if (card->lacks_srq) device->max_srq = 0;
    if (card->lacks_windows) device->device_cap_flags &= ~(IBV_DEVICE_MEM_WINDOW_TYPE_2A | IBV_DEVICE_MEM_WINDOW_TYPE_2B);
    return code;
}

int card_ibv_query_port(struct ibv_context *context, uint8_t number, struct _compat_ibv_port_attr *answer) {
    int code = real_ibv_query_port(context, number, answer);
    struct ibv_port_attr *port = (void *)answer;
    if (card->is_infiniband) {
        port->link_layer = IBV_LINK_LAYER_INFINIBAND;
        port->lid = LID;
        port->flags |= IBV_QPF_GRH_REQUIRED;
    }
    return code;
}

int card__ibv_query_gid_ex(struct ibv_context *context, uint32_t port, uint32_t index, struct ibv_gid_entry *entry,
                           uint32_t flags, size_t size) {
    if (card->is_infiniband && index > 0) return ENODATA;
    int code = real__ibv_query_gid_ex(context, port, index, entry, flags, size);
    if (card->is_infiniband) entry->gid_type = IBV_GID_TYPE_IB, entry->ndev_ifindex = 0;
    return code;
}

struct ibv_cq *card_ibv_create_cq(struct ibv_context *context, int entries, void *key, struct ibv_comp_channel *channel,
                                  int vector) {
    return ON_DEVICE(context, real_ibv_create_cq(context, entries, key, channel, vector));
}

int card_ibv_resize_cq(struct ibv_cq *cq, int entries) {
    return card->cannot_resize_cq ? EOPNOTSUPP : real_ibv_resize_cq(cq, entries);
}

void *refuse(int code) {
    errno = code;
    return NULL;
}

struct ibv_srq *card_ibv_create_srq(struct ibv_pd *pd, struct ibv_srq_init_attr *wanted) {
    return card->lacks_srq ? refuse(EOPNOTSUPP) : ON_DEVICE(pd->context, real_ibv_create_srq(pd, wanted));
}

struct ibv_ah *card_ibv_create_ah(struct ibv_pd *pd, struct ibv_ah_attr *address) {
    return card->is_infiniband && !address->is_global ? refuse(EINVAL) : real_ibv_create_ah(pd, address);
}

static uint32_t round_up(uint32_t number, uint32_t unit) { return (number + unit - 1) / unit * unit; }

/* A reliable queue pair's requests have room for a bind, and a datagram one's for an address. */
static bool fits_blocks(const struct ibv_qp_init_attr *wanted) {
    uint32_t segments = 16 * wanted->cap.max_send_sge, inlined = round_up(4 + wanted->cap.max_inline_data, 16);
    uint32_t bytes = (wanted->qp_type == IBV_QPT_RC ? 192 : 64) + (segments > inlined ? segments : inlined);
    return bytes <= MAX_REQUEST_BYTES && wanted->cap.max_send_wr * (round_up(bytes, BLOCK) / BLOCK) <= MAX_BLOCKS;
}

struct ibv_qp *card_ibv_create_qp(struct ibv_pd *pd, struct ibv_qp_init_attr *wanted) {
    struct ibv_qp_cap *sizes = &wanted->cap;
    if (card->is_iwarp && wanted->qp_type != IBV_QPT_RC) return refuse(EOPNOTSUPP);
    if (sizes->max_inline_data > card->max_inline) {
        if (!card->lowers_inline) return card->sets_no_errno ? NULL : refuse(EINVAL);
        sizes->max_inline_data = card->max_inline;
    }
    uint32_t depth = max_qp_wr(), segments = card->max_sge, max_inline = sizes->max_inline_data;
    if (sizes->max_send_wr > depth || sizes->max_recv_wr > depth || sizes->max_send_sge > segments ||
        sizes->max_recv_sge > segments || (card->counts_blocks && !fits_blocks(wanted))) {
        return refuse(EINVAL);
    }
    /* A late write is in the queue twice, and outlasts its completion. */
    uint32_t factor = card->places_writes_late ? LATE_DEPTH_FACTOR : 1;
    sizes->max_send_wr *= factor;
    struct ibv_qp *qp = ON_DEVICE(pd->context, real_ibv_create_qp(pd, wanted));
    sizes->max_send_wr /= factor;
    if (!qp) return NULL;
    struct queue_pair *ours = qp->qp_context = calloc(1, sizeof *ours);
    sizes->max_inline_data = max_inline;
    pthread_mutex_lock(&lock);
    *ours = (struct queue_pair){.next = queue_pairs, .qp = qp, .max_inline = max_inline};
    queue_pairs = ours;
    pthread_mutex_unlock(&lock);
    return qp;
}

static void check_drained(const struct queue_pair *ours) {
    if (ours->may_hold_receives) violation("a queue pair on an SRQ was reset or destroyed before Last WQE Reached");
}

int card_ibv_modify_qp(struct ibv_qp *qp, struct ibv_qp_attr *given, int mask) {
    struct queue_pair *ours = qp->qp_context;
    struct ibv_qp_attr change = *given;
    int state = mask & IBV_QP_STATE ? (int)change.qp_state : -1;
    if (card->is_infiniband && mask & IBV_QP_AV && !change.ah_attr.is_global) return EINVAL;
    if (ours->is_dead && state != IBV_QPS_ERR && state != IBV_QPS_RESET) return EINVAL;
    if (state == IBV_QPS_RESET) check_drained(ours), ours->is_dead = card->cannot_restart;
    if (card->is_iwarp) change.rnr_retry = 0;
    /* Soft-RoCE takes 7 to mean no limit. */
    if (change.retry_cnt == 7) change.retry_cnt = 6;
    int code = real_ibv_modify_qp(qp, &change, mask);
    if (code || !qp->srq || !card->needs_last_wqe) return code;
    if (state == IBV_QPS_RTR) ours->may_hold_receives = true;
    if (state == IBV_QPS_ERR && !ours->last_wqe_is_raised) ours->last_wqe_is_raised = true, raise_last_wqe(qp);
    return 0;
}

int card_ibv_destroy_qp(struct ibv_qp *qp) {
    struct queue_pair *ours = qp->qp_context, **link = &queue_pairs;
    check_drained(ours);
    forget_events(qp);
    pthread_mutex_lock(&lock);
    while (*link != ours) link = &(*link)->next;
    *link = ours->next;
    pthread_mutex_unlock(&lock);
    forget_late_writes(ours);
    free(ours);
    return real_ibv_destroy_qp(qp);
}

/* For tests to call: fails each datagram queue pair, as one bad completion would. */
__attribute__((visibility("default"))) void card_fail_datagram_queue_pairs(void) {
    pthread_mutex_lock(&lock);
    for (struct queue_pair *ours = queue_pairs; ours; ours = ours->next) {
        struct ibv_qp_attr change = {.qp_state = IBV_QPS_ERR};
        if (ours->qp->qp_type == IBV_QPT_UD) real_ibv_modify_qp(ours->qp, &change, IBV_QP_STATE);
    }
    pthread_mutex_unlock(&lock);
}

int card_ibv_query_qp_data_in_order(struct ibv_qp *qp, enum ibv_wr_opcode opcode, uint32_t flags) {
    return card->orders_writes && qp->state == IBV_QPS_RTS && opcode == IBV_WR_RDMA_WRITE && !flags;
}
