/* Writes that reach memory as late as a card's may.
 *
 * An empty write takes the place of each, and gives its completion. Its bytes are sent only when a request of another kind
 * follows on its queue pair. So a program that trusts a write's completion finds the old bytes, every time. */
#include "card.h"

#include <string.h>

struct late_write {
    struct late_write *next;
    struct ibv_send_wr request;
    struct ibv_sge segments[];
};

/* Its address is the id of each such write, which completes only if it fails. */
static const char late_id;

static void keep(struct queue_pair *ours, const struct ibv_send_wr *write) {
    size_t size = write->num_sge * sizeof *write->sg_list;
    struct late_write *late = malloc(sizeof *late + size);
    *late = (struct late_write){.request = *write};
    late->request.sg_list = memcpy(late->segments, write->sg_list, size);
    late->request.wr_id = (uintptr_t)&late_id;
    late->request.send_flags &= ~IBV_SEND_SIGNALED;
    *(ours->late_writes ? ours->after_late_writes : &ours->late_writes) = late;
    ours->after_late_writes = &late->next;
    ours->bytes_written += checked_length(write->sg_list, write->num_sge);
}

void forget_late_writes(struct queue_pair *ours) {
    while (ours->late_writes) {
        struct late_write *oldest = ours->late_writes;
        ours->late_writes = oldest->next;
        free(oldest);
    }
}

int post_with_late_writes(struct ibv_qp *qp, struct ibv_send_wr *request) {
    struct queue_pair *ours = qp->qp_context;
    struct ibv_send_wr *refused;
    int code = 0;
    pthread_mutex_lock(&lock);
    if (request->opcode != IBV_WR_RDMA_WRITE) {
        for (struct late_write *late = ours->late_writes; late && !code; late = late->next) {
            code = real_ops.post_send(qp, &late->request, &refused);
        }
        forget_late_writes(ours);
    } else if (request->num_sge) {
        keep(ours, request);
        request->num_sge = 0;
        request->send_flags &= ~IBV_SEND_INLINE;
    }
    if (!code) code = real_ops.post_send(qp, request, &refused);
    pthread_mutex_unlock(&lock);
    return code;
}

int poll_without_late_writes(struct ibv_cq *cq, int room, struct ibv_wc *entries) {
    int count = 0;
    while (count < room) {
        int found = real_ops.poll_cq(cq, 1, entries + count);
        if (found <= 0) return count ? count : found;
        count += entries[count].wr_id != (uintptr_t)&late_id;
    }
    return count;
}

/* For tests to call: how many queue pairs have written at least so many bytes. Each stays on one port of a bond. */
__attribute__((visibility("default"))) unsigned card_queue_pairs_that_wrote(uint64_t bytes) {
    unsigned count = 0;
    pthread_mutex_lock(&lock);
    for (struct queue_pair *ours = queue_pairs; ours; ours = ours->next) count += ours->bytes_written >= bytes;
    pthread_mutex_unlock(&lock);
    return count;
}
