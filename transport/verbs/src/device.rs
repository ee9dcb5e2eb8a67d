//! An open device, and one of its ports.

use std::ffi::{CStr, OsStr, c_char};
use std::io;
use std::os::fd::{BorrowedFd, RawFd};
use std::os::unix::ffi::OsStrExt;
use std::path::PathBuf;
use std::ptr::NonNull;
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, OnceLock};

use dat_core::provider::fork::{self, Process};
use dat_core::{Error, OpenError, Result};
use ibverbs_sys::*;

use crate::capabilities::Capabilities;
use crate::error::{check, check_descriptors, created, denied_node};
use crate::library::{Library, library};
use crate::port::{GidEntry, GidKind, Mtu, Port};
use crate::quirks::Quirks;
use crate::tunables::Tunables;

/// `IBV_QPF_GRH_REQUIRED`, a macro that the bindings lack.
const GRH_REQUIRED: u8 = 1;

/// Each port of each RDMA device on this host, as the device's name and the port's number.
///
/// # Errors
/// libibverbs is not installed.
pub fn device_ports() -> Result<Vec<(String, u8)>, OpenError> {
    let mut found = Vec::new();
    for (name, device) in DeviceList::get(library()?).iter() {
        // SAFETY: the list lives until the loop ends, and keeps the device valid.
        let folder = PathBuf::from(text(unsafe { &(*device).ibdev_path })).join("ports");
        let count = folder.read_dir().map_or(1, Iterator::count);
        found.extend((1..=u8::MAX).take(count).map(|port| (name.clone(), port)));
    }
    Ok(found)
}

/// The name of the device that another library's context is open on.
///
/// # Safety
/// `context` is open.
pub unsafe fn device_name_of(context: *mut ibv_context) -> String {
    // SAFETY: an open context keeps its device valid.
    text(unsafe { &(*(*context).device).name }).to_string_lossy().into_owned()
}

/// Closes a context that another library opened and can no longer close.
///
/// # Safety
/// `context` is open, and nothing uses it again.
pub unsafe fn close_orphan(context: *mut ibv_context) {
    if let Ok(library) = library() {
        // SAFETY: the caller's promise.
        unsafe { (library.ibv_close_device)(context) };
    }
}

struct DeviceList {
    library: &'static Library,
    devices: *mut *mut ibv_device,
    count: usize,
}

impl DeviceList {
    /// A kernel without RDMA support gives an empty list.
    fn get(library: &'static Library) -> Self {
        let mut count = 0;
        // SAFETY: `count` is writable.
        let devices = fork::hold_off(|| unsafe { (library.ibv_get_device_list)(&mut count) });
        Self { library, devices, count: if devices.is_null() { 0 } else { count as usize } }
    }

    fn iter(&self) -> impl Iterator<Item = (String, *mut ibv_device)> {
        // SAFETY: the list holds `count` devices until it is freed.
        (0..self.count).map(|index| unsafe {
            let device = *self.devices.add(index);
            (text(&(*device).name).to_string_lossy().into_owned(), device)
        })
    }
}

impl Drop for DeviceList {
    fn drop(&mut self) {
        if !self.devices.is_null() {
            // SAFETY: the list came from `ibv_get_device_list`. Devices that were opened stay valid.
            unsafe { (self.library.ibv_free_device_list)(self.devices) };
        }
    }
}

fn text(characters: &[c_char]) -> &OsStr {
    // SAFETY: `c_char` is a byte.
    let bytes = unsafe { std::slice::from_raw_parts(characters.as_ptr().cast::<u8>(), characters.len()) };
    OsStr::from_bytes(CStr::from_bytes_until_nul(bytes).map_or(bytes, CStr::to_bytes))
}

/// A device context. Everything made from it keeps it alive.
pub(crate) struct Context {
    pub library: &'static Library,
    raw: NonNull<ibv_context>,
    opener: Process,
}

// SAFETY: libibverbs is thread-safe.
unsafe impl Send for Context {}
// SAFETY: as above.
unsafe impl Sync for Context {}

impl Context {
    pub fn as_ptr(&self) -> *mut ibv_context {
        self.raw.as_ptr()
    }

    pub fn operations(&self) -> &ibv_context_ops {
        // SAFETY: the table is filled in at open, and never changes.
        unsafe { &(*self.as_ptr()).ops }
    }

    /// A forked child shares the kernel's objects with its parent, and must leave them alone.
    pub fn is_inherited(&self) -> bool {
        self.opener.is_inherited()
    }

    /// Runs `destroy`, a verb that returns an `errno`, unless the object is a parent process's.
    pub fn release(&self, what: &str, destroy: impl FnOnce(&Library) -> i32) {
        if let Err(cause) = self.try_release(destroy) {
            log::warn!("cannot destroy {what}: {cause}");
        }
    }

    pub fn try_release(&self, destroy: impl FnOnce(&Library) -> i32) -> io::Result<()> {
        if self.is_inherited() {
            return Ok(());
        }
        match check(destroy(self.library)) {
            // The device has been removed, and the kernel has destroyed everything on it.
            Err(cause) if cause.raw_os_error() == Some(libc::EIO) => Ok(()),
            other => other,
        }
    }
}

impl Drop for Context {
    fn drop(&mut self) {
        // SAFETY: every object made from the context holds it, so none is left.
        self.release("a device context", |library| unsafe { (library.ibv_close_device)(self.as_ptr()) });
    }
}

pub(crate) fn set_nonblocking(descriptor: RawFd) -> Result<()> {
    // SAFETY: callers pass a descriptor that they own.
    let descriptor = unsafe { BorrowedFd::borrow_raw(descriptor) };
    rustix::io::ioctl_fionbio(descriptor, true).map_err(|cause| Error::os("making a descriptor non-blocking", cause))
}

/// An open RDMA device, and the port of it that is used.
///
/// Each has a context of its own, so it gets only its own asynchronous events.
pub struct Device {
    pub(crate) context: Context,
    pub(crate) limits: ibv_device_attr,
    pub(crate) partition_index: u16,
    pub(crate) quirks: Quirks,
    /// Trying things takes a device, so this is set last.
    capabilities: OnceLock<Capabilities>,
    is_iwarp: bool,
    event_descriptor: RawFd,
    name: String,
    system_path: PathBuf,
    port: Port,
    gid_slots: u32,
    address_changes: AtomicU64,
    tunables: Tunables,
}

impl Device {
    /// Opens the device called `name`, to use port `port_number` (from 1).
    ///
    /// # Errors
    /// A different one for each of: libibverbs is missing, no such device or port, no permission, port down.
    pub fn open(name: &str, port_number: u8, tunables: Tunables) -> Result<Arc<Self>, OpenError> {
        let library = library()?;
        let list = DeviceList::get(library);
        let no_such_device =
            |device| OpenError::NoSuchDevice { device, present: list.iter().map(|(name, _)| name).collect() };
        let Some((_, device)) = list.iter().find(|(candidate, _)| candidate == name) else {
            check_descriptors()?;
            return Err(no_such_device(name.into()));
        };
        // SAFETY: the list keeps the device valid.
        let (node, system_path) = unsafe { (text(&(*device).dev_name), text(&(*device).dev_path).into()) };
        // SAFETY: as above.
        let raw = created("ibv_open_device", 0, || unsafe { (library.ibv_open_device)(device) })
            .map_err(|error| denied_node(node).unwrap_or(error.into()))?;
        let context = Context { library, raw, opener: Process::current() };

        let mut limits = ibv_device_attr::default();
        // SAFETY: the context is open, and `limits` is writable.
        check(unsafe { (library.ibv_query_device)(raw.as_ptr(), &mut limits) })
            .map_err(|cause| Error::os("ibv_query_device", cause))?;
        if !(1..=limits.phys_port_cnt).contains(&port_number) {
            return Err(no_such_device(format!("{name} with a port {port_number}")));
        }
        let state = query_port(&context, port_number)?;
        if state.state < ibv_port_state::IBV_PORT_ACTIVE {
            return Err(OpenError::PortDown { device: name.into(), port: port_number });
        }
        let active_mtu = Mtu::from_code(state.active_mtu as u8).unwrap_or(Mtu::Bytes1024);
        let port = Port {
            number: port_number,
            ethernet: u32::from(state.link_layer) == IBV_LINK_LAYER_ETHERNET,
            lid: state.lid,
            grh_required: state.flags & GRH_REQUIRED != 0,
            mtu: tunables.mtu.map_or(active_mtu, |mtu| mtu.min(active_mtu)),
            max_message: state.max_msg_sz,
        };
        // SAFETY: the list keeps the device valid, and the context is open.
        let (transport, event_descriptor) = unsafe { ((*device).transport_type, raw.as_ref().async_fd) };
        let device = Arc::new(Self {
            quirks: Quirks::of(&limits),
            capabilities: OnceLock::new(),
            is_iwarp: transport == IBV_TRANSPORT_IWARP,
            event_descriptor,
            partition_index: partition_index(&context, port_number, tunables.partition_key),
            context,
            limits,
            name: name.into(),
            system_path,
            port,
            // An address vector names its source in one byte.
            gid_slots: state.gid_tbl_len.clamp(0, 256) as u32,
            address_changes: AtomicU64::new(0),
            tunables,
        });
        set_nonblocking(event_descriptor)?;
        let mut capabilities = Capabilities::announced(&limits, device.tunables.max_depth, device.tunables.max_inline);
        if let Err(error) = capabilities.confirm(&device) {
            log::info!("{name}: taking the device's own word for its limits: {error}");
        }
        device.capabilities.get_or_init(|| capabilities);
        Ok(device)
    }

    pub(crate) fn capabilities(&self) -> &Capabilities {
        self.capabilities.get().expect("set before the device leaves `open`")
    }

    /// Whether it carries RDMA over TCP. Only rdma_cm can then connect its queue pairs.
    pub fn is_iwarp(&self) -> bool {
        self.is_iwarp
    }

    /// The device's name.
    pub fn name(&self) -> &str {
        &self.name
    }

    /// The port in use.
    pub fn port(&self) -> &Port {
        &self.port
    }

    /// The settings that the device was opened with.
    pub fn tunables(&self) -> &Tunables {
        &self.tunables
    }

    /// The port's LID at this moment. A subnet manager may assign another at any time.
    pub fn lid(&self) -> Result<u16> {
        Ok(query_port(&self.context, self.port.number)?.lid)
    }

    /// How many changes of its LID or its GID table the port has reported. A copy of either is good while this stays.
    pub fn address_changes(&self) -> u64 {
        self.address_changes.load(Ordering::Relaxed)
    }

    pub(crate) fn note_address_change(&self) {
        self.address_changes.fetch_add(1, Ordering::Relaxed);
    }

    /// The port's GIDs at this moment. On RoCE they follow the interface's IP addresses.
    pub fn gids(&self) -> Vec<GidEntry> {
        (0..self.gid_slots).filter_map(|index| self.gid(index as u8)).collect()
    }

    /// One entry of the GID table, if it is in use.
    pub fn gid(&self, index: u8) -> Option<GidEntry> {
        let mut entry = ibv_gid_entry::default();
        let query = self.context.library._ibv_query_gid_ex;
        // SAFETY: the context is open, `entry` is writable for the size given, and every view of a GID is plain bytes.
        let gid = unsafe {
            let size = size_of::<ibv_gid_entry>();
            check(query(self.context.as_ptr(), self.port.number.into(), index.into(), &mut entry, 0, size)).ok()?;
            entry.gid.raw
        };
        let kind = match entry.gid_type {
            IBV_GID_TYPE_ROCE_V1 => GidKind::RoceV1,
            IBV_GID_TYPE_ROCE_V2 => GidKind::RoceV2,
            _ => GidKind::InfiniBand,
        };
        (gid != [0; 16]).then_some(GidEntry { index, gid, kind, interface_index: entry.ndev_ifindex })
    }

    pub(crate) fn is_present(&self) -> bool {
        self.system_path.try_exists().unwrap_or(true)
    }

    pub(crate) fn event_descriptor(&self) -> RawFd {
        self.event_descriptor
    }
}

fn query_port(context: &Context, port: u8) -> Result<ibv_port_attr> {
    let mut state = ibv_port_attr::default();
    // SAFETY: the context is open, and `state` is writable.
    check(unsafe { (context.library.ibv_query_port)(context.as_ptr(), port, &mut state) })
        .map_err(|cause| Error::os("ibv_query_port", cause))?;
    Ok(state)
}

fn partition_index(context: &Context, port: u8, key: u16) -> u16 {
    if key == 0 {
        return 0;
    }
    // SAFETY: the context is open.
    let index = unsafe { (context.library.ibv_get_pkey_index)(context.as_ptr(), port, key.to_be()) };
    u16::try_from(index).unwrap_or_else(|_| {
        log::warn!("DAPL_IB_PKEY={key:#x} is not a partition of port {port}; using its first");
        0
    })
}
