//! An rdma_cm id: a listener, or one end of a connection.

use std::ffi::c_int;
use std::io;
use std::net::SocketAddr;
use std::ptr::{self, NonNull};
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};

use dat_core::provider::fork;
use dat_core::{Error, Result};
use ibverbs_sys::{IBV_EVENT_COMM_EST, ibv_context, ibv_qp_attr, ibv_qp_attr_mask, ibv_qp_state};
use rdma_cm_sys::*;
use socket2::SockAddr;
use verbs::{QueuePair, ReadDepths};

use crate::channel::Channel;

pub(crate) struct Id {
    raw: *mut rdma_cm_id,
    /// Names it in events. Unlike its address, it is never used again.
    pub key: usize,
    channel: Arc<Channel>,
}

// SAFETY: librdmacm ties an id to no thread.
unsafe impl Send for Id {}
// SAFETY: a record's lock orders all calls on it but `rdma_connect`, which on a non-blocking channel only reads the id
// and makes a system call.
unsafe impl Sync for Id {}

/// Calls the library's function on the id. Many of those take a global lock of the library's.
macro_rules! call {
    ($id:expr, $function:ident $(, $argument:expr)*) => {
        fork::hold_off(|| check(($id.channel.library.$function)($id.raw $(, $argument)*)))
    };
}

pub(crate) fn check(code: c_int) -> io::Result<()> {
    if code == 0 { Ok(()) } else { Err(io::Error::last_os_error()) }
}

fn new_key() -> usize {
    static NEXT: AtomicUsize = AtomicUsize::new(1);
    NEXT.fetch_add(1, Ordering::Relaxed)
}

fn parameters(queue_pair: &QueuePair, reads: ReadDepths, private_data: &[u8]) -> rdma_conn_param {
    rdma_conn_param {
        private_data: private_data.as_ptr().cast(),
        private_data_len: private_data.len() as u8,
        responder_resources: reads.incoming,
        initiator_depth: reads.outgoing,
        flow_control: 1,
        retry_count: 7,
        rnr_retry_count: 7,
        srq: queue_pair.shares_receives().into(),
        qp_num: queue_pair.number(),
    }
}

impl Id {
    pub fn new(channel: &Arc<Channel>) -> Result<Self> {
        let (mut raw, key) = (ptr::null_mut(), new_key());
        let (create, context) = (channel.library.rdma_create_id, ptr::without_provenance_mut(key));
        // SAFETY: the channel is alive, and the library never dereferences the key.
        fork::hold_off(|| check(unsafe { create(channel.as_ptr(), &mut raw, context, RDMA_PS_TCP) }))
            .map_err(|cause| Error::os("rdma_create_id", cause))?;
        Ok(Self { raw, key, channel: channel.clone() })
    }

    /// # Safety
    /// `raw` has just come with a request on `channel`, and has no other owner.
    pub unsafe fn adopt(channel: &Arc<Channel>, raw: *mut rdma_cm_id) -> Self {
        let key = new_key();
        // SAFETY: the caller's promise.
        unsafe { (*raw).context = ptr::without_provenance_mut(key) };
        Self { raw, key, channel: channel.clone() }
    }

    /// The library's context on the device that it is bound to, and the port.
    pub fn device(&self) -> Option<(NonNull<ibv_context>, u8)> {
        // SAFETY: the id is alive.
        unsafe { Some((NonNull::new((*self.raw).verbs)?, (*self.raw).port_num)) }
    }

    /// The requester, for the id of a request. The kernel leaves out a link-local address's scope.
    pub fn peer(&self, scope: u32) -> Option<SocketAddr> {
        // SAFETY: the id is alive, and its storage holds a whole address of the family that it names.
        let (_, address) = unsafe {
            SockAddr::try_init(|storage, _| {
                storage.cast::<libc::sockaddr_storage>().write((*self.raw).route.addr.dst_storage);
                Ok(())
            })
        }
        .ok()?;
        let mut address = address.as_socket()?;
        if let SocketAddr::V6(address) = &mut address
            && address.ip().is_unicast_link_local()
        {
            address.set_scope_id(scope);
        }
        Some(address)
    }

    pub fn bind(&self, address: SocketAddr) -> io::Result<()> {
        // SAFETY: the id is alive, and the address is whole.
        unsafe { call!(self, rdma_bind_addr, SockAddr::from(address).as_ptr().cast()) }
    }

    pub fn listen(&self) -> io::Result<()> {
        // SAFETY: the id is alive. A backlog of 0 means the kernel's largest.
        unsafe { call!(self, rdma_listen, 0) }
    }

    pub fn set_type_of_service(&self, mut value: u8) -> io::Result<()> {
        // SAFETY: the id is alive, and the option is one byte.
        unsafe { call!(self, rdma_set_option, RDMA_OPTION_ID, RDMA_OPTION_ID_TOS, (&raw mut value).cast(), 1) }
    }

    pub fn resolve_address(&self, source: SocketAddr, destination: SocketAddr, timeout_ms: c_int) -> io::Result<()> {
        let (source, destination) = (SockAddr::from(source), SockAddr::from(destination));
        // SAFETY: the id is alive, and both addresses are whole.
        unsafe { call!(self, rdma_resolve_addr, source.as_ptr().cast(), destination.as_ptr().cast(), timeout_ms) }
    }

    pub fn resolve_route(&self, timeout_ms: c_int) -> io::Result<()> {
        // SAFETY: the id is alive.
        unsafe { call!(self, rdma_resolve_route, timeout_ms) }
    }

    /// What the handshake so far says a queue pair needs in order to enter `state`.
    pub fn attributes_for(&self, state: ibv_qp_state::Type) -> Result<(ibv_qp_attr, ibv_qp_attr_mask)> {
        let (mut attributes, mut mask) = (ibv_qp_attr { qp_state: state, ..Default::default() }, 0);
        // SAFETY: the id is alive, and both outputs are writable.
        unsafe { call!(self, rdma_init_qp_attr, &mut attributes, &mut mask) }
            .map_err(|cause| Error::os("rdma_init_qp_attr", cause))?;
        Ok((attributes, ibv_qp_attr_mask(mask as u32)))
    }

    pub fn connect(&self, queue_pair: &QueuePair, private_data: &[u8]) -> io::Result<()> {
        // SAFETY: the id is alive, and the data is at least as long as the parameters say.
        unsafe { call!(self, rdma_connect, &mut parameters(queue_pair, queue_pair.reads(), private_data)) }
    }

    pub fn accept(&self, queue_pair: &QueuePair, reads: ReadDepths, private_data: &[u8]) -> io::Result<()> {
        // SAFETY: as for `connect`.
        unsafe { call!(self, rdma_accept, &mut parameters(queue_pair, reads, private_data)) }
    }

    pub fn reject(&self, data: &[u8]) -> io::Result<()> {
        // SAFETY: as for `connect`.
        unsafe { call!(self, rdma_reject, data.as_ptr().cast(), data.len() as u8) }
    }

    /// Sends the requester's confirmation.
    pub fn establish(&self) -> io::Result<()> {
        // SAFETY: the id is alive.
        unsafe { call!(self, rdma_establish) }
    }

    /// Tells the kernel that data has come, so it need not wait for the confirmation.
    pub fn notify_established(&self) -> io::Result<()> {
        // SAFETY: the id is alive.
        unsafe { call!(self, rdma_notify, IBV_EVENT_COMM_EST) }
    }

    /// Sends a request to disconnect, or the answer to the peer's.
    pub fn disconnect(&self) -> io::Result<()> {
        // SAFETY: the id is alive.
        unsafe { call!(self, rdma_disconnect) }
    }
}

impl Drop for Id {
    /// The kernel rejects a handshake that is under way, and ends a connection.
    fn drop(&mut self) {
        if self.channel.is_inherited() {
            return;
        }
        // SAFETY: the id is alive, and this is its only owner.
        if let Err(cause) = unsafe { call!(self, rdma_destroy_id) } {
            log::debug!("cannot destroy an rdma_cm id: {cause}");
        }
    }
}
