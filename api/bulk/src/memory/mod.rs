//! The program's memory, once an agent has it.

#[cfg(unix)]
mod areas;
#[cfg_attr(not(unix), path = "no_bus_errors.rs")]
mod bus_errors;
mod claims;
mod copying;
mod file;
mod loan;
mod on_gpu;
mod owner;
mod pages;
#[cfg_attr(not(unix), path = "no_program_mapping.rs")]
mod program_mapping;
mod registration;
mod slice;

use std::any::TypeId;
use std::fmt;
use std::fs::File;
use std::ops::{Bound, Range, RangeBounds};
use std::sync::Arc;

pub(crate) use bus_errors::{with_bus_errors, with_bus_errors_if_needed};
use claims::{Claim, Claims};
pub(crate) use claims::{Extent, Ticket, Use};
use dat_core::Access;
use file::MappedFile;
pub use loan::{Descriptor, Loan};
pub(crate) use loan::{Hold, Lent};
use locks::{Mutex, RwLock};
pub use on_gpu::CardAccess;
use on_gpu::OnGpu;
use owner::Owner;
use program_mapping::ProgramMapping;
use registration::Registration;
pub use slice::{Slice, SliceMut};

use crate::agent::AgentCore;
use crate::device::Device;
use crate::session::Keys;
use crate::{Error, ErrorKind, Result};

/// Registered bytes, which any number of batches and loans can use at once. Clones share them.
///
/// The program reaches a range as a slice only while nothing else may write to it, and as a mutable one only while nothing
/// else has it at all. A call that would break that rule fails with [`Busy`](super::ErrorKind::Busy).
#[derive(Clone)]
pub struct Memory(Arc<MemoryCore>);

struct MemoryCore {
    agent: Arc<AgentCore>,
    /// Where batches and copies find the bytes, and where the program does.
    address: usize,
    program_address: usize,
    len: usize,
    is_writable: bool,
    source: Source,
    file: Option<Arc<MappedFile>>,
    /// Absent unless the registered bytes are a mapped file, and once they have been unregistered.
    mapping: RwLock<Option<ProgramMapping>>,
    is_file: bool,
    /// For this side's batches. It gives peers no right.
    local: Registration,
    claims: Mutex<Claims>,
    copying: RwLock<()>,
    /// Absent once it has been unregistered.
    owner: Mutex<Option<Owner>>,
}

#[derive(Clone)]
enum Source {
    Private,
    /// Bytes that other code may write at any time.
    Foreign,
    File,
    /// Pages that peers on shm map.
    Shareable,
    Gpu(Arc<OnGpu>),
}

impl Source {
    #[inline]
    fn on_gpu(&self) -> Option<&OnGpu> {
        if let Self::Gpu(on_gpu) = self { Some(on_gpu) } else { None }
    }
}

impl MemoryCore {
    /// # Safety
    ///
    /// The bytes are valid for as long as `owner` is left alone, and for writes too if `is_writable`. Unless they are a
    /// file's or foreign, nothing else writes to them, or reads them if `is_writable`.
    unsafe fn new(
        agent: &Arc<AgentCore>,
        (owner, bytes): (Owner, *mut [u8]),
        is_writable: bool,
        source: Source,
        mapping: Option<ProgramMapping>,
    ) -> Self {
        let (program_address, len) = (bytes.expose_provenance(), bytes.len());
        let address = mapping.as_ref().map_or(program_address, |mapping| mapping.for_transfers(program_address));
        let (is_file, mapping) = (matches!(source, Source::File) || mapping.is_some(), RwLock::new(mapping));
        let access = if is_writable { Access::LOCAL_WRITE } else { Access::empty() };
        // SAFETY: the owner is kept until the registration has been revoked.
        let local = unsafe { Registration::new(address..address + len, access, source.clone()) };
        let (agent, owner, claims, copying) =
            (agent.clone(), Mutex::new(Some(owner)), Mutex::default(), RwLock::new(()));
        Self {
            agent,
            address,
            program_address,
            len,
            is_writable,
            source,
            file: None,
            mapping,
            is_file,
            local,
            claims,
            copying,
            owner,
        }
    }

    /// Must come before the owner is let go of, since that may unmap the bytes.
    fn release_mapping(&self) {
        self.mapping.write().take().inspect(ProgramMapping::discard_replacements);
    }
}

impl Memory {
    pub(super) fn of_writable<T: AsMut<[u8]> + Send + 'static>(agent: &Arc<AgentCore>, owner: T) -> Self {
        // SAFETY: the bytes are a mutable borrow of the owner.
        unsafe { Self::of_program::<T>(agent, Owner::new(owner, |owner| owner.as_mut()), true, Source::Private) }
    }

    pub(super) fn of_read_only<T: AsRef<[u8]> + Send + 'static>(agent: &Arc<AgentCore>, owner: T) -> Self {
        let owner = Owner::new(owner, |owner| std::ptr::from_ref((*owner).as_ref()).cast_mut());
        // SAFETY: the bytes are a shared borrow of the owner.
        unsafe { Self::of_program::<T>(agent, owner, false, Source::Private) }
    }

    /// # Safety
    ///
    /// As for [`Agent::register_raw`](super::Agent::register_raw).
    pub(super) unsafe fn of_raw<T: Send + 'static>(
        agent: &Arc<AgentCore>,
        bytes: *mut [u8],
        is_writable: bool,
        owner: T,
    ) -> Self {
        // SAFETY: the caller's promise.
        unsafe { Self::of_program::<T>(agent, Owner::new(owner, |_| bytes), is_writable, Source::Foreign) }
    }

    /// # Safety
    ///
    /// As for [`MemoryCore::new`].
    unsafe fn of_program<T: 'static>(
        agent: &Arc<AgentCore>,
        (owner, bytes): (Owner, *mut [u8]),
        is_writable: bool,
        source: Source,
    ) -> Self {
        let on_heap = [TypeId::of::<Vec<u8>>(), TypeId::of::<Box<[u8]>>(), TypeId::of::<Arc<[u8]>>()];
        let is_on_heap = matches!(source, Source::Private) && on_heap.contains(&TypeId::of::<T>());
        // SAFETY: the caller's promise, and the mapping is released before the owner.
        unsafe {
            let mapping =
                if is_on_heap { None } else { ProgramMapping::find(bytes.addr()..bytes.addr() + bytes.len()) };
            Self(Arc::new(MemoryCore::new(agent, (owner, bytes), is_writable, source, mapping)))
        }
    }

    pub(super) fn of_file(agent: &Arc<AgentCore>, file: &File, is_writable: bool) -> Result<Self> {
        let file = Arc::new(MappedFile::new(file, is_writable)?);
        // SAFETY: the owner has the mapping of those bytes, with that right.
        let mut core = unsafe {
            MemoryCore::new(agent, Owner::new(file.clone(), |it| it.bytes()), is_writable, Source::File, None)
        };
        core.program_address = file.program_start().expose_provenance();
        core.file = Some(file);
        Ok(Self(Arc::new(core)))
    }

    pub(super) fn allocate(agent: &Arc<AgentCore>, len: usize) -> Result<Self> {
        agent.check_process()?;
        let at = |start: *mut u8| std::ptr::slice_from_raw_parts_mut(start, len);
        let fits = |shm: &Arc<Device>| (1..=shm.adapter.attributes().limits.max_region).contains(&(len as u64));
        let has_cards = agent.connector.has_cards();
        let (owner, source) = match (!has_cards).then(|| agent.shm()).flatten().filter(fits) {
            Some(shm) => {
                let pages = shm.zone.expose(len, Access::empty())?;
                let start = std::ptr::with_exposed_provenance_mut(pages.remote().address as usize);
                (Owner::new(pages, |_| at(start)), Source::Shareable)
            }
            None => (Owner::new(pages::Pages::new(len, has_cards)?, |it| at(it.start())), Source::Private),
        };
        // SAFETY: either owner is a new allocation of `len` zeros, which gives peers no right.
        Ok(Self(Arc::new(unsafe { MemoryCore::new(agent, owner, true, source, None) })))
    }

    /// Its size in bytes.
    pub fn size(&self) -> usize {
        self.0.len
    }

    /// The address of its first byte, for code that orders its own accesses. It is valid while this value is, unless
    /// that is [unregistered](Self::unregister). That of a [GPU](Self::gpu)'s memory is a device pointer.
    pub fn as_ptr(&self) -> *mut u8 {
        std::ptr::with_exposed_provenance_mut(self.0.program_address)
    }

    /// The address by which batches and copies reach its first byte.
    pub(super) fn address(&self) -> usize {
        self.0.address
    }

    /// Fails if it is a file that the transfers so far may not have reached. See [`MappedFile::check`].
    pub(super) fn check_file(&self, is_suspect: bool) -> Result<()> {
        match &self.0.file {
            Some(file) => file.check(is_suspect),
            None if self.is_file() => self.0.mapping.read().as_ref().map_or(Ok(()), |it| it.check(is_suspect)),
            None => Ok(()),
        }
    }

    pub(crate) fn is_file(&self) -> bool {
        self.0.is_file
    }

    fn can_be_sliced(&self) -> bool {
        matches!(self.0.source, Source::Private | Source::Shareable)
    }

    /// It is the same for its clones, and for no other memory that lives.
    pub(crate) fn identity(&self) -> usize {
        Arc::as_ptr(&self.0).addr()
    }

    /// Registers it now on each RDMA device, for this side's batches. Otherwise the first batch that uses it on a device waits
    /// for that, which takes about a second for each few gigabytes.
    pub fn pin(&self) -> Result<()> {
        self.0.agent.cards()?.iter().filter(|_| self.size() > 0).try_for_each(|card| self.prepare_on(card))
    }

    /// Gives back what was registered, as the type that it had. It fails while a slice, a loan or a batch has any of it.
    /// After a success, every use of this value and its clones is refused.
    pub fn unregister<T: 'static>(&self) -> Result<T> {
        self.0.agent.check_process()?;
        let mut owner = self.0.owner.lock();
        let wrong_type =
            || Error::invalid(format_args!("the memory was not registered as a {}", std::any::type_name::<T>()));
        let mut claims = self.0.claims.lock();
        claims.close(self.size())?;
        if !owner.as_ref().is_some_and(Owner::is::<T>) {
            claims.reopen();
            return Err(wrong_type());
        }
        drop(claims);
        self.0.local.revoke().inspect_err(|_| self.0.claims.lock().reopen())?;
        self.0.release_mapping();
        owner.take().and_then(Owner::into_inner).ok_or_else(wrong_type)
    }

    pub(super) fn check_writable(&self) -> Result<()> {
        if self.0.is_writable { Ok(()) } else { Err(Error::invalid("the memory is read-only")) }
    }

    /// The key for this side's request at an offset, if the memory has been registered on the device.
    #[inline]
    pub(crate) fn known_keys<T>(&self, device: &Device, read: impl FnOnce(&Keys) -> T) -> Option<T> {
        self.0.local.known_keys(device, read)
    }

    /// Registers it on a device for this side's requests, unless that has been done. It may block.
    pub(crate) fn keys_on(&self, device: &Arc<Device>) -> Result<Keys> {
        self.0.local.keys_on(device).map_err(|error| self.explain(error, self.0.is_writable))
    }

    /// The same, where a GPU's memory that the device cannot reach is no failure, since it is staged.
    pub(crate) fn prepare_on(&self, device: &Arc<Device>) -> Result<()> {
        self.keys_on(device).map(drop).or_else(|error| if self.is_staged_on(device) { Ok(()) } else { Err(error) })
    }

    /// A card refuses a file's pages with no more than `EFAULT`.
    fn explain(&self, refusal: Error, is_written: bool) -> Error {
        if matches!(refusal.kind(), ErrorKind::Stale | ErrorKind::Io(std::io::ErrorKind::OutOfMemory)) {
            return refusal;
        }
        match self.check_file(true) {
            Err(damage) => damage,
            Ok(()) if self.is_file() && is_written => Error::new(
                refusal.kind(),
                format_args!(
                    "the bytes are a mapped file, and since Linux 6.5 a card can write to one only on tmpfs or hugetlbfs \
                     ({refusal})"
                ),
            ),
            Ok(()) => refusal,
        }
    }

    fn range(&self, range: impl RangeBounds<usize>) -> Result<Range<usize>> {
        let start = match range.start_bound() {
            Bound::Included(start) => *start,
            Bound::Excluded(before) => before.saturating_add(1),
            Bound::Unbounded => 0,
        };
        let end = match range.end_bound() {
            Bound::Included(last) => last.saturating_add(1),
            Bound::Excluded(end) => *end,
            Bound::Unbounded => self.size(),
        };
        if start > end || end > self.size() {
            return Err(Error::invalid(format_args!(
                "{start}..{end} is no range of the memory's {} bytes",
                self.size()
            )));
        }
        Ok(start..end)
    }
}

impl Drop for MemoryCore {
    fn drop(&mut self) {
        // A forked child's regions are its parent's, and it may have inherited their locks held.
        if self.agent.is_inherited() {
            return;
        }
        if let Err(error) = self.local.revoke() {
            log::error!("leaking {} registered bytes: {error}", self.len);
            std::mem::forget(self.owner.get_mut().take());
            std::mem::forget(self.mapping.get_mut().take());
        }
        self.release_mapping();
    }
}

impl fmt::Debug for Memory {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Memory").field("size", &self.size()).finish_non_exhaustive()
    }
}
