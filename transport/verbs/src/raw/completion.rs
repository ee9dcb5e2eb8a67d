//! Completion queues and their channel.

use std::ffi::c_int;
use std::mem::MaybeUninit;
use std::os::fd::RawFd;
use std::ptr;
use std::sync::Arc;

use dat_core::Result;
use ibverbs_sys::*;

use super::{Handle, provided};
use crate::device::{Device, set_nonblocking};
use crate::error::{allocation_failed, check, created};

/// What one completion takes in a device's queue, for reporting the locked-memory limit.
const ENTRY_BYTES: usize = 64;

/// A descriptor that is readable when an armed queue gets a completion.
pub(crate) struct Channel {
    raw: Handle<ibv_comp_channel>,
    device: Arc<Device>,
}

impl Channel {
    pub fn new(device: &Arc<Device>) -> Result<Arc<Self>> {
        let context = &device.context;
        // SAFETY: the context is open.
        let create = || unsafe { (context.library.ibv_create_comp_channel)(context.as_ptr()) };
        let channel = Self { raw: Handle(created("ibv_create_comp_channel", 0, create)?), device: device.clone() };
        set_nonblocking(channel.descriptor())?;
        Ok(Arc::new(channel))
    }

    pub fn descriptor(&self) -> RawFd {
        // SAFETY: the channel is alive.
        unsafe { (*self.raw.as_ptr()).fd }
    }

    /// Takes one notification, and gives the key of its queue.
    pub fn next(&self) -> Option<usize> {
        let library = self.device.context.library;
        let (mut queue, mut key) = (ptr::null_mut(), ptr::null_mut());
        // SAFETY: the channel is alive, and destroying the queue waits for the acknowledgement.
        unsafe {
            check((library.ibv_get_cq_event)(self.raw.as_ptr(), &mut queue, &mut key)).ok()?;
            (library.ibv_ack_cq_events)(queue, 1);
        }
        Some(key.addr())
    }
}

impl Drop for Channel {
    fn drop(&mut self) {
        // SAFETY: each queue holds its channel, so none is left.
        self.device.context.release("a completion channel", |library| unsafe {
            (library.ibv_destroy_comp_channel)(self.raw.as_ptr())
        });
    }
}

pub(crate) struct Cq {
    pub raw: Handle<ibv_cq>,
    poll: unsafe extern "C" fn(*mut ibv_cq, c_int, *mut ibv_wc) -> c_int,
    request_notification: unsafe extern "C" fn(*mut ibv_cq, c_int) -> c_int,
    channel: Arc<Channel>,
}

impl Cq {
    /// `key` names the queue in notifications and asynchronous events.
    pub fn new(channel: &Arc<Channel>, capacity: u32, key: usize) -> Result<Self> {
        let context = &channel.device.context;
        let poll = provided(context.operations().poll_cq, "completion queues")?;
        let request_notification = provided(context.operations().req_notify_cq, "completion events")?;
        let key = ptr::without_provenance_mut(key);
        // SAFETY: the context and the channel are alive, and the library never dereferences the key.
        let create = || unsafe {
            (context.library.ibv_create_cq)(context.as_ptr(), capacity as c_int, key, channel.raw.as_ptr(), 0)
        };
        let raw = Handle(created("ibv_create_cq", capacity as usize * ENTRY_BYTES, create)?);
        Ok(Self { raw, poll, request_notification, channel: channel.clone() })
    }

    /// Takes the oldest completions. A queue that has failed gives none, and raises an asynchronous event.
    #[inline]
    pub fn poll<'a, const N: usize>(&self, room: &'a mut MaybeUninit<[ibv_wc; N]>) -> &'a [ibv_wc] {
        let first = room.as_mut_ptr().cast::<ibv_wc>();
        // SAFETY: the queue is alive, `room` takes `N` entries, and the driver writes as many as it says.
        unsafe {
            let count = (self.poll)(self.raw.as_ptr(), N as c_int, first);
            std::slice::from_raw_parts(first, count.max(0) as usize)
        }
    }

    pub fn arm(&self) {
        // SAFETY: the queue is alive.
        if let Err(cause) = check(unsafe { (self.request_notification)(self.raw.as_ptr(), 0) }) {
            log::debug!("cannot arm a completion queue: {cause}");
        }
    }

    pub fn resize(&self, capacity: u32) -> Result<()> {
        // SAFETY: the queue is alive.
        check(unsafe { (self.channel.device.context.library.ibv_resize_cq)(self.raw.as_ptr(), capacity as c_int) })
            .map_err(|cause| allocation_failed("ibv_resize_cq", capacity as usize * ENTRY_BYTES, cause))
    }
}

impl Drop for Cq {
    fn drop(&mut self) {
        // SAFETY: each queue pair holds its completion queues, so none uses this one.
        self.channel
            .device
            .context
            .release("a completion queue", |library| unsafe { (library.ibv_destroy_cq)(self.raw.as_ptr()) });
    }
}
