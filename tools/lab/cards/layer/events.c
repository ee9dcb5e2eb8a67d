/* Last WQE Reached, which Soft-RoCE never raises. It comes a little late, as a card's would. */
#include "card.h"

#include <fcntl.h>
#include <sys/epoll.h>
#include <sys/timerfd.h>
#include <unistd.h>

enum { DELAY_NS = 2000000 };

/* The context's descriptor becomes one that is readable when the device's or the timer's is. */
static struct source {
    struct source *next;
    struct ibv_context *context;
    int device, timer;
    /* Whether the timer has expired since `pending` was last empty. */
    bool is_due;
    struct pending {
        struct pending *next;
        struct ibv_qp *qp;
    } *pending;
} *sources;

static pthread_cond_t acknowledged = PTHREAD_COND_INITIALIZER;

static struct source **find(const struct ibv_context *context) {
    struct source **link = &sources;
    while (*link && (*link)->context != context) link = &(*link)->next;
    return link;
}

void start_events(struct ibv_context *context) {
    struct source *source = calloc(1, sizeof *source);
    source->context = context;
    source->device = context->async_fd;
    source->timer = timerfd_create(CLOCK_MONOTONIC, TFD_NONBLOCK | TFD_CLOEXEC);
    fcntl(source->device, F_SETFL, O_NONBLOCK);
    /* If descriptors have run out, this is -1, and the provider's open fails on it. */
    context->async_fd = source->timer < 0 ? -1 : epoll_create1(EPOLL_CLOEXEC);
    struct epoll_event readable = {.events = EPOLLIN};
    epoll_ctl(context->async_fd, EPOLL_CTL_ADD, source->device, &readable);
    epoll_ctl(context->async_fd, EPOLL_CTL_ADD, source->timer, &readable);
    pthread_mutex_lock(&lock);
    source->next = sources;
    sources = source;
    pthread_mutex_unlock(&lock);
}

void stop_events(struct ibv_context *context) {
    pthread_mutex_lock(&lock);
    struct source **link = find(context), *source = *link;
    if (source) *link = source->next;
    pthread_mutex_unlock(&lock);
    /* librdmacm's own contexts are closed this way too. */
    if (!source) return;
    close(context->async_fd);
    close(source->timer);
    context->async_fd = source->device;
    free(source);
}

void swap_descriptors(struct ibv_context *context) {
    struct source *source = *find(context);
    int other = context->async_fd;
    context->async_fd = source->device;
    source->device = other;
}

void raise_last_wqe(struct ibv_qp *qp) {
    struct pending *event = malloc(sizeof *event);
    pthread_mutex_lock(&lock);
    struct source *source = *find(qp->context);
    if (!source->pending) {
        source->is_due = false;
        timerfd_settime(source->timer, 0, &(struct itimerspec){.it_value.tv_nsec = DELAY_NS}, NULL);
    }
    *event = (struct pending){source->pending, qp};
    source->pending = event;
    pthread_mutex_unlock(&lock);
}

static void remove_pending(struct pending **link) {
    struct pending *event = *link;
    *link = event->next;
    free(event);
}

void forget_events(struct ibv_qp *qp) {
    const struct queue_pair *ours = qp->qp_context;
    pthread_mutex_lock(&lock);
    struct pending **link = &(*find(qp->context))->pending;
    while (*link && (*link)->qp != qp) link = &(*link)->next;
    if (*link) remove_pending(link);
    while (ours->events_out) pthread_cond_wait(&acknowledged, &lock);
    pthread_mutex_unlock(&lock);
}

int card_ibv_get_async_event(struct ibv_context *context, struct ibv_async_event *event) {
    int code = 0;
    uint64_t expiries;
    pthread_mutex_lock(&lock);
    struct source *source = *find(context);
    source->is_due |= read(source->timer, &expiries, sizeof expiries) > 0;
    if (source->pending && source->is_due) {
        struct queue_pair *ours = source->pending->qp->qp_context;
        *event = (struct ibv_async_event){.element.qp = ours->qp, .event_type = IBV_EVENT_QP_LAST_WQE_REACHED};
        ours->may_hold_receives = false;
        ours->events_out++;
        remove_pending(&source->pending);
    } else {
        swap_descriptors(context);
        code = real_ibv_get_async_event(context, event);
        swap_descriptors(context);
    }
    pthread_mutex_unlock(&lock);
    return code;
}

void card_ibv_ack_async_event(struct ibv_async_event *event) {
    if (event->event_type != IBV_EVENT_QP_LAST_WQE_REACHED) return real_ibv_ack_async_event(event);
    pthread_mutex_lock(&lock);
    ((struct queue_pair *)event->element.qp->qp_context)->events_out--;
    pthread_cond_broadcast(&acknowledged);
    pthread_mutex_unlock(&lock);
}
