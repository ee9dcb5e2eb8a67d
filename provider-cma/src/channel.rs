//! The loaded librdmacm, and an event channel on it.

use std::io;
use std::mem::ManuallyDrop;
use std::os::fd::{BorrowedFd, RawFd};
use std::ptr::{self, NonNull};
use std::sync::Arc;
use std::sync::atomic::{AtomicPtr, Ordering};

use dat_core::provider::fork::{self, CloseOnFork, PerProcess, Process};
use dat_core::{Error, OpenError};
use ibverbs_sys::ibv_context;
use locks::Mutex;
use rdma_cm_sys::*;
use verbs::{ReadDepths, check_descriptors};

use crate::id::{Id, check};
use crate::interface::Interface;

/// Held while the library is loaded or unloaded, so that only one channel concludes that it has left.
static LOADER: PerProcess<Mutex<()>> = PerProcess::new();

pub(crate) struct Channel {
    pub library: ManuallyDrop<Library>,
    raw: *mut rdma_event_channel,
    /// The library's context on the device that was located last. No look-up since can have made it close that one.
    last_context: AtomicPtr<ibv_context>,
    opener: Process,
    /// The kernel ends this process's connections when the channel's last descriptor closes.
    descriptor: Option<CloseOnFork<BorrowedFd<'static>>>,
}

// SAFETY: librdmacm is thread-safe.
unsafe impl Send for Channel {}
// SAFETY: as above.
unsafe impl Sync for Channel {}

/// A port of an RDMA device.
pub(crate) struct Place {
    pub device: String,
    pub port: u8,
}

/// A copy of an event, which has been acknowledged.
pub(crate) struct Event {
    /// The key of the id that it concerns; for a request, of the listener.
    pub key: usize,
    pub kind: rdma_cm_event_type,
    pub status: i32,
    pub private_data: Vec<u8>,
    /// The depths that the peer's message asks of this side.
    pub reads: ReadDepths,
    pub request: Option<Id>,
}

/// librdmacm reports a device that it may not open as one that is not there.
fn no_device(interface: &str, node_prefix: &str) -> OpenError {
    verbs::denied_device_node(node_prefix).unwrap_or_else(|| OpenError::NoRdmaDevice { interface: interface.into() })
}

impl Channel {
    /// `interface` is named in the error if this host has no RDMA device.
    pub fn new(interface: &str) -> Result<Arc<Self>, OpenError> {
        let loaded = {
            let _loader = LOADER.get().lock();
            fork::hold_off(Library::load)
        };
        let library = loaded.or_else(|cause| {
            check_descriptors()?;
            Err(OpenError::LibraryMissing { library: SONAME.into(), detail: cause.to_string() })
        })?;
        let mut raw = ptr::null_mut();
        // SAFETY: the call has no precondition. A channel's descriptor is open until `drop`, which first lets go of this.
        let descriptor = CloseOnFork::open(|| unsafe {
            raw = (library.rdma_create_event_channel)();
            raw.as_ref().map(|channel| BorrowedFd::borrow_raw(channel.fd)).ok_or(())
        });
        let (library, descriptor) = (ManuallyDrop::new(library), descriptor.ok());
        let channel = Self { library, raw, last_context: AtomicPtr::default(), opener: Process::current(), descriptor };
        if raw.is_null() {
            check_descriptors()?;
            let devices = verbs::device_ports()?;
            if !devices.is_empty() && !std::path::Path::new("/dev/infiniband/rdma_cm").exists() {
                return Err(
                    Error::Provider("there is no /dev/infiniband/rdma_cm; run `modprobe rdma_ucm`".into()).into()
                );
            }
            return Err(no_device(interface, if devices.is_empty() { "uverbs" } else { "" }));
        }
        // SAFETY: the channel owns the descriptor.
        rustix::io::ioctl_fionbio(unsafe { BorrowedFd::borrow_raw(channel.descriptor()) }, true)
            .map_err(|cause| Error::os("making the event channel non-blocking", cause))?;
        Ok(Arc::new(channel))
    }

    pub fn as_ptr(&self) -> *mut rdma_event_channel {
        self.raw
    }

    pub fn descriptor(&self) -> RawFd {
        // SAFETY: `new` returns no channel with a null pointer.
        unsafe { (*self.raw).fd }
    }

    /// A forked child shares the kernel's objects with its parent, and must leave them alone.
    pub fn is_inherited(&self) -> bool {
        self.opener.is_inherited()
    }

    /// Finds the interface's RDMA device. The id is bound to it, and so is told of its removal.
    pub fn locate(self: &Arc<Self>, interface: &Interface) -> Result<(Id, Place), OpenError> {
        let id = Id::new(self)?;
        self.last_context.store(ptr::null_mut(), Ordering::Relaxed);
        let context = match id.bind(interface.address()) {
            Err(cause) if cause.kind() == io::ErrorKind::AddrNotAvailable => {
                let (ip, name) = (interface.address().ip(), interface.name());
                let why = format!("{ip} is not ready, or {name} has no RDMA device");
                return Err(Error::InvalidAddress(why).into());
            }
            Err(cause) if !matches!(cause.raw_os_error(), Some(libc::ENODEV | libc::ENOENT)) => {
                return Err(Error::os("rdma_bind_addr", cause).into());
            }
            bound => bound.ok().and_then(|()| id.device()),
        };
        let Some((context, port)) = context else {
            check_descriptors()?;
            return Err(no_device(interface.name(), "uverbs"));
        };
        self.last_context.store(context.as_ptr(), Ordering::Relaxed);
        // SAFETY: the id keeps the context open.
        Ok((id, Place { device: unsafe { verbs::device_name_of(context.as_ptr()) }, port }))
    }

    /// Takes one event, if one waits. Destroying an id blocks until its events are acknowledged, so this takes no lock.
    pub fn next_event(self: &Arc<Self>) -> io::Result<Event> {
        let mut raw = ptr::null_mut();
        // SAFETY: the channel is alive. The event, its data and its ids are valid until it is acknowledged, ids are all
        // of the connected kind, and the id of a request is ours to keep.
        unsafe {
            fork::hold_off(|| check((self.library.rdma_get_cm_event)(self.raw, &mut raw)))?;
            let event = &*raw;
            let details = event.param.conn;
            let is_request = event.event == RDMA_CM_EVENT_CONNECT_REQUEST;
            let copy = Event {
                key: (*if is_request { event.listen_id } else { event.id }).context.addr(),
                kind: event.event,
                status: event.status,
                private_data: NonNull::new(details.private_data.cast_mut()).map_or_else(Vec::new, |data| {
                    std::slice::from_raw_parts(data.as_ptr().cast(), details.private_data_len.into()).to_vec()
                }),
                reads: ReadDepths { incoming: details.responder_resources, outgoing: details.initiator_depth },
                request: is_request.then(|| Id::adopt(self, event.id)),
            };
            (self.library.rdma_ack_cm_event)(raw);
            Ok(copy)
        }
    }

    /// The device contexts that the library has open.
    fn contexts(&self) -> Vec<*mut ibv_context> {
        let mut count = 0;
        // SAFETY: `count` is writable, and a list that is not null holds that many contexts until it is freed.
        unsafe {
            let list = (self.library.rdma_get_devices)(&mut count);
            if list.is_null() {
                // The last device has gone, and the library then leaves its contexts as they are.
                return Some(self.last_context.load(Ordering::Relaxed))
                    .filter(|last| !last.is_null())
                    .into_iter()
                    .collect();
            }
            let contexts = std::slice::from_raw_parts(list, count as usize).to_vec();
            (self.library.rdma_free_devices)(list);
            contexts
        }
    }
}

impl Drop for Channel {
    /// librdmacm keeps two descriptors for each device for as long as it is loaded, and loses them when it is unloaded.
    /// So this unloads it, and closes them if nothing else in the process uses it.
    fn drop(&mut self) {
        if self.is_inherited() {
            return;
        }
        let _loader = LOADER.get().lock();
        let mut contexts = Vec::new();
        if self.descriptor.take().is_some() {
            // SAFETY: each id holds its channel, so none is left.
            unsafe { (self.library.rdma_destroy_event_channel)(self.raw) };
            contexts = fork::hold_off(|| self.contexts());
        }
        // SAFETY: the field is not used again.
        if unsafe { ManuallyDrop::take(&mut self.library) }.unload() {
            // SAFETY: they were open a moment ago, and the only code that knew of them has left the process.
            contexts.into_iter().for_each(|context| unsafe { verbs::close_orphan(context) });
        }
    }
}
