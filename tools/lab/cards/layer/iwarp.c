/* rdma_cm as it is on iWARP. */
#include "card.h"

enum { CONSUMER_DEFINED = 28 };

static pthread_cond_t connected = PTHREAD_COND_INITIALIZER;
static bool other_connect_is_made;

static int fail(int code) {
    errno = code;
    return -1;
}

int card_rdma_connect(struct rdma_cm_id *id, struct rdma_conn_param *parameters) {
    int port = card->connects_in_call ? ntohs(id->route.addr.dst_sin.sin_port) : 0;
    if (port == CLOSED_PORT) return fail(ECONNREFUSED);
    pthread_mutex_lock(&lock);
    while (port == SILENT_PORT && !other_connect_is_made) pthread_cond_wait(&connected, &lock);
    other_connect_is_made = true;
    pthread_cond_broadcast(&connected);
    for (struct queue_pair *ours = queue_pairs; ours; ours = ours->next) {
        if (ours->requester == id) ours->requester = NULL;
        if (ours->qp->qp_num == parameters->qp_num) ours->requester = id;
    }
    pthread_mutex_unlock(&lock);
    return port == SILENT_PORT ? fail(ETIMEDOUT) : real_rdma_connect(id, parameters);
}

/* Does the kernel's part for a requester. Returns whether it could. */
static bool connect_requester(struct rdma_cm_id *id) {
    pthread_mutex_lock(&lock);
    struct queue_pair *ours = queue_pairs;
    while (ours && ours->requester != id) ours = ours->next;
    bool is_ready = ours;
    for (int state = IBV_QPS_RTR, mask; is_ready && state <= IBV_QPS_RTS; state++) {
        struct ibv_qp_attr change = {.qp_state = state};
        is_ready = !real_rdma_init_qp_attr(id, &change, &mask) && !card_ibv_modify_qp(ours->qp, &change, mask);
    }
    pthread_mutex_unlock(&lock);
    return is_ready && !real_rdma_establish(id);
}

int card_rdma_get_cm_event(struct rdma_event_channel *channel, struct rdma_cm_event **found) {
    int code = real_rdma_get_cm_event(channel, found);
    if (code || !card->is_iwarp) return code;
    struct rdma_cm_event *event = *found;
    if (event->event == RDMA_CM_EVENT_CONNECT_RESPONSE) {
        event->event = connect_requester(event->id) ? RDMA_CM_EVENT_ESTABLISHED : RDMA_CM_EVENT_CONNECT_ERROR;
    } else if (event->event == RDMA_CM_EVENT_REJECTED) {
        event->status = event->status == CONSUMER_DEFINED && card->rejects_with_reset ? -ECONNRESET : -ECONNREFUSED;
    }
    return 0;
}
