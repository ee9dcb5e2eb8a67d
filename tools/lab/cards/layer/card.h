/* A layer between the providers and libibverbs that makes Soft-RoCE behave as another driver does. It is for tests:
 * preload it, and name a profile in UDAPL_CARD. docs/contributing.md says what that proves. */
#define _GNU_SOURCE
#include <errno.h>
#include <infiniband/verbs.h>
#include <pthread.h>
#include <rdma/rdma_cma.h>
#include <stdbool.h>
#include <stdlib.h>

/* Each rule cites its source. A path under providers/, libibverbs/ or librdmacm/ is rdma-core's; one under hw/, sw/ or
 * core/ is in Linux's drivers/infiniband. */
struct profile {
    const char *name;
    uint32_t vendor;
    /* What ibv_query_device reports. A read with more segments than max_sge_rd is refused: providers/cxgb4/qp.c,
     * build_rdma_read. */
    int max_sge, max_sge_rd;
    bool lacks_atomics, lacks_srq, lacks_windows;
    /* The kernel announces windows, and the library has no alloc_mw: providers/bnxt_re/main.c. */
    bool only_announces_windows;
    /* The library has no resize_cq: the operation tables of providers/hns, cxgb4, erdma and siw. */
    bool cannot_resize_cq;
    /* More inline data than this fails ibv_create_qp with EINVAL: providers/irdma/uverbs.c, irdma_ucreate_qp. */
    uint32_t max_inline;
    /* ...or with errno untouched: providers/bnxt_re/verbs.c in v44, bnxt_re_check_qp_limits. */
    bool sets_no_errno;
    /* ...or is lowered silently, and a longer inline post is refused: providers/hns/hns_roce_u_verbs.c,
     * get_max_inline_data. */
    bool lowers_inline;
    /* max_qp_wr counts blocks of 64 bytes, and a request has at most 512 bytes: providers/mlx5/verbs.c,
     * mlx5_calc_sq_size. */
    bool counts_blocks;
    /* A segment of 0 bytes means 2 GiB: providers/mlx5/srq.c, mlx5_post_srq_recv; providers/mlx4/qp.c, __set_data_seg. */
    bool misreads_empty_segments;
    /* A receive with no segment is refused: providers/siw/siw.c, push_recv_wqe. */
    bool refuses_empty_receives;
    /* A read's first segment is used without a look at the count: providers/erdma/erdma_verbs.c, erdma_push_one_sqe. */
    bool reads_first_segment;
    /* A failed post returns a negative errno: providers/cxgb4/qp.c, c4iw_post_send. */
    bool negates_codes;
    /* A bind of over 2 GiB is refused with EOPNOTSUPP, and only a bound window can be invalidated: providers/mlx5/qp.c,
     * set_bind_wr and set_umr_control_seg. */
    bool checks_windows;
    /* A queue pair on an SRQ loses receives unless Last WQE Reached is seen before its reset: core/verbs.c in 6.12,
     * __ib_drain_srq. */
    bool needs_last_wqe;
    /* A reset enters the error state, which cannot be left: hw/irdma/verbs.c, irdma_modify_qp_roce. */
    bool cannot_restart;
    /* ibv_query_qp_data_in_order says yes in the state RTS: providers/mlx5/verbs.c, mlx5_query_qp_data_in_order. */
    bool orders_writes;
    /* A completion has garbage wherever ibv_poll_cq(3) promises nothing. */
    bool scrambles_completions;
    /* The port is InfiniBand, and refuses an address with no GRH: IBV_QPF_GRH_REQUIRED in ibv_modify_qp(3). */
    bool is_infiniband;
    /* No datagrams. The target of a read needs REMOTE_WRITE: core/rw.c, rdma_rw_init_one_mr. The kernel connects the
     * requester's queue pair: core/cma.c, cma_iw_handler. A send that finds no receive ends the connection:
     * sw/siw/siw_qp_rx.c, siw_proc_send. */
    bool is_iwarp;
    /* A write with immediate data is refused: providers/cxgb4/qp.c with older firmware; providers/siw/siw.c. */
    bool lacks_immediate;
    /* A consumer's rejection has the status -ECONNRESET: sw/siw/siw_cm.c, siw_proc_mpareply; hw/erdma/erdma_cm.c. */
    bool rejects_with_reset;
    /* rdma_connect makes the TCP connection, and returns its failure: sw/siw/siw_cm.c, siw_connect. */
    bool connects_in_call;
    /* The memory of tools/lab/gpu-driver can be registered: by a dma-buf, whose offset and iova have the same place in their
     * pages (libibverbs/man/ibv_reg_mr.3), or by its address. */
    bool takes_dma_buf, has_peer_memory;
    /* A write's completion shows that the peer's card has it, and only a later request on that queue pair, of another kind,
     * that it is in memory: thustorage/Sherman#23. */
    bool places_writes_late;
    /* max_mr_size, unless it is 0. A longer region is refused with EINVAL. It stands for gigabytes: kvcache-ai/Mooncake#2017. */
    size_t max_region;
    /* The shared pages of a file that is not on tmpfs cannot be pinned for writing, which gives EFAULT: Linux's mm/gup.c,
     * writable_file_mapping_allowed. Only files in /dev/shm count as on tmpfs, since a guest has no disk. */
    bool refuses_file_pages;
};

extern const struct profile *card;

/* With connects_in_call, the first port refuses at once. The second is silent until another connect is made. */
enum { CLOSED_PORT = 7007, SILENT_PORT = 7009 };

/* The functions that are replaced, and those that their replacements need. */
#define REPLACED(X) \
    X(ibv_open_device) X(ibv_close_device) X(ibv_query_device) X(ibv_query_port) X(_ibv_query_gid_ex) X(ibv_resize_cq) \
    X(ibv_create_cq) X(ibv_reg_mr) X(ibv_reg_dmabuf_mr) X(ibv_dereg_mr) X(ibv_create_srq) X(ibv_create_ah) \
    X(ibv_create_qp) X(ibv_modify_qp) X(ibv_destroy_qp) X(ibv_query_qp_data_in_order) X(ibv_get_async_event) \
    X(ibv_ack_async_event) X(rdma_connect) X(rdma_get_cm_event)
#define NEEDED(X) X(rdma_init_qp_attr) X(rdma_establish)

#undef ibv_query_port
#undef ibv_reg_mr
#define DECLARE_REAL(name) extern __typeof__(name) *real_##name;
#define DECLARE_OURS(name) __typeof__(name) card_##name;
REPLACED(DECLARE_REAL)
NEEDED(DECLARE_REAL)
REPLACED(DECLARE_OURS)

/* Guards every list and table of the layer. */
extern pthread_mutex_t lock;
/* Soft-RoCE's own posts and polls. */
extern struct ibv_context_ops real_ops;

/* It lies in the queue pair's context. */
struct queue_pair {
    struct queue_pair *next;
    struct ibv_qp *qp;
    uint32_t max_inline;
    bool may_hold_receives, last_wqe_is_raised, is_dead;
    /* Its events that have been read and not acknowledged. */
    int events_out;
    /* The id through which it is asking for a connection. */
    struct rdma_cm_id *requester;
    /* With places_writes_late: its writes that are not in memory yet, oldest first, and the bytes of all that it has had. */
    struct late_write *late_writes, **after_late_writes;
    uint64_t bytes_written;
};

extern struct queue_pair *queue_pairs;

/* Ends the process for a mistake that the driver would not report, and that would corrupt or lose data. */
_Noreturn void violation(const char *rule);

/* device.c */
void *refuse(int code);

/* memory.c */
int access_of(const struct ibv_pd *pd, uint32_t local_key);
int card_dealloc_mw(struct ibv_mw *window);
int prepare_bind(struct ibv_send_wr *bind);
bool invalidate(uint32_t key);

/* posts.c */
uint64_t checked_length(const struct ibv_sge *segments, int count);
void replace_operations(struct ibv_context *context);

/* late_writes.c */
enum { LATE_DEPTH_FACTOR = 4 };
int post_with_late_writes(struct ibv_qp *qp, struct ibv_send_wr *request);
int poll_without_late_writes(struct ibv_cq *cq, int room, struct ibv_wc *entries);
void forget_late_writes(struct queue_pair *ours);

/* events.c */
void start_events(struct ibv_context *context);
void stop_events(struct ibv_context *context);
void raise_last_wqe(struct ibv_qp *qp);
void forget_events(struct ibv_qp *qp);
void swap_descriptors(struct ibv_context *context);

/* For the verbs that pass the context's event descriptor to the kernel. */
#define ON_DEVICE(context, call)            \
    ({                                      \
        pthread_mutex_lock(&lock);          \
        swap_descriptors(context);          \
        __typeof__(call) result = (call);   \
        swap_descriptors(context);          \
        pthread_mutex_unlock(&lock);        \
        result;                             \
    })
