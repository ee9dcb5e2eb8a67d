/* Posts and polls. A list is taken apart, so that each of its requests meets the rules. */
#include "card.h"

#include <string.h>

enum { KERNEL_WC_WITH_INV = 1 << 2, GARBAGE = 0xa5 };

struct ibv_context_ops real_ops;
/* For tests to read: the liveness probes that have been posted. */
__attribute__((visibility("default"))) _Atomic unsigned card_empty_writes;

static int answer(int code) { return card->negates_codes ? -code : code; }

uint64_t checked_length(const struct ibv_sge *segments, int count) {
    uint64_t length = 0;
    for (int i = 0; i < count; i++) {
        if (!segments[i].length && card->misreads_empty_segments) violation("a segment of 0 bytes means 2 GiB");
        length += segments[i].length;
    }
    return length;
}

static int check_read(const struct ibv_qp *qp, const struct ibv_send_wr *read) {
    if (card->reads_first_segment) {
        uint32_t first = read->sg_list->length;
        if (first != checked_length(read->sg_list, read->num_sge)) violation("a read fills only its first segment");
    }
    for (int i = 0; card->is_iwarp && i < read->num_sge; i++) {
        int access = access_of(qp->pd, read->sg_list[i].lkey);
        if (access & IBV_ACCESS_LOCAL_WRITE && !(access & IBV_ACCESS_REMOTE_WRITE)) {
            violation("on iWARP the target of a read needs REMOTE_WRITE");
        }
    }
    return read->num_sge > card->max_sge_rd ? EINVAL : 0;
}

static int check_request(struct ibv_qp *qp, struct ibv_send_wr *request) {
    const struct queue_pair *ours = qp->qp_context;
    uint64_t length = checked_length(request->sg_list, request->num_sge);
    if (request->send_flags & IBV_SEND_INLINE && length > ours->max_inline) return EINVAL;
    switch (request->opcode) {
    case IBV_WR_RDMA_WRITE: card_empty_writes += !length; return 0;
    case IBV_WR_RDMA_WRITE_WITH_IMM: return card->lacks_immediate ? EINVAL : 0;
    case IBV_WR_RDMA_READ: return check_read(qp, request);
    case IBV_WR_BIND_MW:
        return card->checks_windows && request->bind_mw.bind_info.length > 1ul << 31 ? EOPNOTSUPP : prepare_bind(request);
    case IBV_WR_LOCAL_INV:
        if (!invalidate(request->invalidate_rkey) && card->checks_windows) violation("a free window was invalidated");
        return 0;
    default: return 0;
    }
}

static int post_send(struct ibv_qp *qp, struct ibv_send_wr *given, struct ibv_send_wr **refused) {
    for (; given; given = given->next) {
        struct ibv_send_wr request = *given;
        request.next = NULL;
        int code = check_request(qp, &request);
        if (!code && card->places_writes_late) code = post_with_late_writes(qp, &request);
        else if (!code) code = real_ops.post_send(qp, &request, refused);
        if (code) return *refused = given, answer(code);
    }
    return 0;
}

/* To the shared queue if there is one, and otherwise to the queue pair. */
static int post_receives(struct ibv_qp *qp, struct ibv_srq *srq, struct ibv_recv_wr *given, struct ibv_recv_wr **refused) {
    for (; given; given = given->next) {
        struct ibv_recv_wr receive = *given;
        receive.next = NULL;
        checked_length(receive.sg_list, receive.num_sge);
        int code = card->refuses_empty_receives && !receive.num_sge ? EINVAL : 0;
        if (!code) code = srq ? real_ops.post_srq_recv(srq, &receive, refused) : real_ops.post_recv(qp, &receive, refused);
        if (code) return *refused = given, answer(code);
    }
    return 0;
}

static int post_recv(struct ibv_qp *qp, struct ibv_recv_wr *given, struct ibv_recv_wr **refused) {
    return post_receives(qp, NULL, given, refused);
}

static int post_srq_recv(struct ibv_srq *srq, struct ibv_recv_wr *given, struct ibv_recv_wr **refused) {
    return post_receives(NULL, srq, given, refused);
}

static void scramble(struct ibv_wc *entry) {
    struct ibv_wc kept = *entry;
    if (kept.status != IBV_WC_SUCCESS) {
        memset(entry, GARBAGE, sizeof *entry);
        entry->wr_id = kept.wr_id, entry->status = kept.status;
        entry->qp_num = kept.qp_num, entry->vendor_err = kept.vendor_err;
        return;
    }
    if (kept.opcode == IBV_WC_SEND || kept.opcode == IBV_WC_RDMA_WRITE) memset(&entry->byte_len, GARBAGE, 4);
    if (!(kept.wc_flags & (IBV_WC_WITH_IMM | IBV_WC_WITH_INV))) memset(&entry->imm_data, GARBAGE, 4);
}

static int poll_cq(struct ibv_cq *cq, int room, struct ibv_wc *entries) {
    int count = (card->places_writes_late ? poll_without_late_writes : real_ops.poll_cq)(cq, room, entries);
    for (struct ibv_wc *entry = entries; entry < entries + count; entry++) {
        /* Soft-RoCE passes on the kernel's flag. */
        if (entry->status == IBV_WC_SUCCESS && entry->wc_flags & (KERNEL_WC_WITH_INV | IBV_WC_WITH_INV)) {
            entry->wc_flags = (entry->wc_flags & ~KERNEL_WC_WITH_INV) | IBV_WC_WITH_INV;
            invalidate(entry->invalidated_rkey);
        }
        if (card->scrambles_completions) scramble(entry);
    }
    return count;
}

static struct ibv_mw *no_window(struct ibv_pd *pd, enum ibv_mw_type type) {
    (void)pd, (void)type;
    errno = EOPNOTSUPP;
    return NULL;
}

void replace_operations(struct ibv_context *context) {
    struct ibv_context_ops *ops = &context->ops;
    real_ops = *ops;
    ops->post_send = post_send;
    ops->post_recv = post_recv;
    ops->post_srq_recv = post_srq_recv;
    ops->poll_cq = poll_cq;
    ops->dealloc_mw = card_dealloc_mw;
    if (card->lacks_windows || card->only_announces_windows) ops->alloc_mw = no_window;
}
