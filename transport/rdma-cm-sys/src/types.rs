//! Structures and constants.

use std::ffi::{c_int, c_uint, c_void};

use ibverbs_sys::{ibv_ah_attr, ibv_comp_channel, ibv_context, ibv_cq, ibv_gid, ibv_pd, ibv_qp, ibv_srq};
use libc::sockaddr_storage;

/// What an [`rdma_cm_event`] reports.
pub type rdma_cm_event_type = c_uint;
/// The destination address has a device.
pub const RDMA_CM_EVENT_ADDR_RESOLVED: rdma_cm_event_type = 0;
/// The destination address could not be resolved.
pub const RDMA_CM_EVENT_ADDR_ERROR: rdma_cm_event_type = 1;
/// A path to the destination is known.
pub const RDMA_CM_EVENT_ROUTE_RESOLVED: rdma_cm_event_type = 2;
/// No path to the destination was found.
pub const RDMA_CM_EVENT_ROUTE_ERROR: rdma_cm_event_type = 3;
/// A listener has a request. The event's `id` is new, and belongs to the receiver.
pub const RDMA_CM_EVENT_CONNECT_REQUEST: rdma_cm_event_type = 4;
/// The peer accepted a connection whose queue pair the caller manages.
pub const RDMA_CM_EVENT_CONNECT_RESPONSE: rdma_cm_event_type = 5;
/// The handshake failed.
pub const RDMA_CM_EVENT_CONNECT_ERROR: rdma_cm_event_type = 6;
/// The peer did not answer.
pub const RDMA_CM_EVENT_UNREACHABLE: rdma_cm_event_type = 7;
/// The peer refused; the status gives the reason.
pub const RDMA_CM_EVENT_REJECTED: rdma_cm_event_type = 8;
/// The handshake is complete.
pub const RDMA_CM_EVENT_ESTABLISHED: rdma_cm_event_type = 9;
/// The connection has ended.
pub const RDMA_CM_EVENT_DISCONNECTED: rdma_cm_event_type = 10;
/// The device is going away, and the id must be destroyed.
pub const RDMA_CM_EVENT_DEVICE_REMOVAL: rdma_cm_event_type = 11;
/// The interface behind the id's address has changed.
pub const RDMA_CM_EVENT_ADDR_CHANGE: rdma_cm_event_type = 14;
/// The queue pair of an ended connection may be used again.
pub const RDMA_CM_EVENT_TIMEWAIT_EXIT: rdma_cm_event_type = 15;

/// A space of port numbers.
pub type rdma_port_space = c_uint;
/// The ports of reliable connections.
pub const RDMA_PS_TCP: rdma_port_space = 0x0106;

/// The level of `rdma_set_option` that concerns the id itself.
pub const RDMA_OPTION_ID: c_int = 0;
/// The type of service, a `u8`.
pub const RDMA_OPTION_ID_TOS: c_int = 0;
/// Whether an address may be bound again, a `c_int`.
pub const RDMA_OPTION_ID_REUSEADDR: c_int = 1;

/// A source of events.
#[repr(C)]
pub struct rdma_event_channel {
    /// Readable while an event waits.
    pub fd: c_int,
}

/// The InfiniBand addresses of both ends.
#[repr(C)]
pub struct rdma_ib_addr {
    /// The local GID.
    pub sgid: ibv_gid,
    /// The peer's GID.
    pub dgid: ibv_gid,
    /// The partition key, big-endian.
    pub pkey: u16,
}

/// The addresses of both ends.
#[repr(C)]
pub struct rdma_addr {
    /// The local socket address.
    pub src_storage: sockaddr_storage,
    /// The peer's socket address.
    pub dst_storage: sockaddr_storage,
    /// The same ends on the fabric.
    pub addr: rdma_ib_addr,
}

/// The addresses of a connection, and the paths between them.
#[repr(C)]
pub struct rdma_route {
    /// Both ends.
    pub addr: rdma_addr,
    /// An array of `ibv_sa_path_rec`.
    pub path_rec: *mut c_void,
    /// The length of that array.
    pub num_paths: c_int,
}

/// A listener or one end of a connection.
#[repr(C)]
pub struct rdma_cm_id {
    /// The library's context on the device that the id is bound to, or null.
    pub verbs: *mut ibv_context,
    /// Where the id's events arrive.
    pub channel: *mut rdma_event_channel,
    /// The caller's value. A request's id inherits its listener's.
    pub context: *mut c_void,
    /// The queue pair, if the library manages it.
    pub qp: *mut ibv_qp,
    /// Addresses and paths.
    pub route: rdma_route,
    /// The port space.
    pub ps: rdma_port_space,
    /// The port of the device.
    pub port_num: u8,
    /// The last event of an id that has no channel.
    pub event: *mut rdma_cm_event,
    /// The send completion channel, if the library made it.
    pub send_cq_channel: *mut ibv_comp_channel,
    /// The send completion queue, if the library made it.
    pub send_cq: *mut ibv_cq,
    /// The receive completion channel, if the library made it.
    pub recv_cq_channel: *mut ibv_comp_channel,
    /// The receive completion queue, if the library made it.
    pub recv_cq: *mut ibv_cq,
    /// The shared receive queue, if the library made it.
    pub srq: *mut ibv_srq,
    /// The library's protection domain on the device.
    pub pd: *mut ibv_pd,
    /// An `ibv_qp_type`.
    pub qp_type: c_uint,
}

/// What the two ends of a connection tell each other.
#[repr(C)]
#[derive(Clone, Copy)]
pub struct rdma_conn_param {
    /// The consumer's data, or null.
    pub private_data: *const c_void,
    /// Its length. InfiniBand and RoCE deliver it padded.
    pub private_data_len: u8,
    /// How many reads and atomics may be in progress towards this end.
    pub responder_resources: u8,
    /// How many this end may have in progress.
    pub initiator_depth: u8,
    /// Whether the device does end-to-end flow control.
    pub flow_control: u8,
    /// Retransmissions after a timeout.
    pub retry_count: u8,
    /// Retransmissions to a peer with no receive posted; 7 means no limit.
    pub rnr_retry_count: u8,
    /// Whether the queue pair uses a shared receive queue.
    pub srq: u8,
    /// The number of the queue pair.
    pub qp_num: u32,
}

/// What a datagram service tells its client.
#[repr(C)]
#[derive(Clone, Copy)]
pub struct rdma_ud_param {
    /// The consumer's data, or null.
    pub private_data: *const c_void,
    /// Its length.
    pub private_data_len: u8,
    /// The way to the peer.
    pub ah_attr: ibv_ah_attr,
    /// The number of the peer's queue pair.
    pub qp_num: u32,
    /// Its queue key.
    pub qkey: u32,
}

/// The details of an event; the id's port space decides which.
#[repr(C)]
pub union rdma_cm_event_param {
    /// For a connection.
    pub conn: rdma_conn_param,
    /// For a datagram service.
    pub ud: rdma_ud_param,
}

/// One event, valid until it is acknowledged.
#[repr(C)]
pub struct rdma_cm_event {
    /// The id that it concerns.
    pub id: *mut rdma_cm_id,
    /// The listener, for a request.
    pub listen_id: *mut rdma_cm_id,
    /// What happened.
    pub event: rdma_cm_event_type,
    /// Zero, a negated `errno`, or the transport's reason for a rejection.
    pub status: c_int,
    /// The details.
    pub param: rdma_cm_event_param,
}
