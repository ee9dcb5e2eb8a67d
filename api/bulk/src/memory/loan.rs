//! Lending memory to peers, and taking it back.

use std::fmt;
use std::mem::ManuallyDrop;
use std::ops::{Deref, Range, RangeBounds};
use std::sync::{Arc, Weak};
use std::time::{Duration, Instant};

use dat_core::Access;
use dat_core::provider::fork;
use gpu::{Event, Gpu};
use locks::{Condvar, Mutex};
use rustc_hash::FxHashMap;
use zerocopy::little_endian::U64;
use zerocopy::{FromBytes, Immutable, IntoBytes, KnownLayout};

use super::{Claim, Memory, Registration, SliceMut, Use};
use crate::agent::AgentCore;
use crate::device::Device;
use crate::peer::PeerCore;
use crate::session::{COPY_TIME, Keys, Offer, Reach};
use crate::{Error, Result};

const MAGIC: [u8; 3] = *b"uDL";
const VERSION: u8 = 1;
const RIGHTS: Access = Access::REMOTE_READ.union(Access::REMOTE_WRITE);
/// Nothing announces that a frozen peer has resumed, so a loan that was dropped under one looks this often.
const REVOKE_PAUSE: Duration = Duration::from_millis(100);
/// Is set among the rights if the loan is of a mapped file.
const IS_FILE: u8 = 0x80;
/// Is set if it is a [`PageLoan`](crate::PageLoan).
const IS_PAGES: u8 = 0x40;

/// Names a [`Loan`] to a peer. It holds no address and no key, so it works on any path.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub struct Descriptor {
    pub(crate) id: u64,
    len: u64,
    access: u8,
}

#[derive(FromBytes, IntoBytes, Immutable, KnownLayout)]
#[repr(C)]
struct Encoded {
    magic: [u8; 3],
    version: u8,
    access: u8,
    id: U64,
    len: U64,
}

impl Descriptor {
    /// The size of [`to_bytes`](Self::to_bytes).
    pub const ENCODED_LEN: usize = size_of::<Encoded>();

    /// Stands for the staging buffer of a rail. No loan has its number.
    pub(crate) const STAGING: Self = Self { id: 0, len: 0, access: 0 };

    fn new(agent: &AgentCore, len: usize, access: Access, flags: u8) -> Result<Self> {
        if access.is_empty() || !RIGHTS.contains(access) {
            return Err(Error::invalid("a loan's access is REMOTE_READ, REMOTE_WRITE or both"));
        }
        Ok(Self { id: agent.ids.draw()?, len: len as u64, access: access.bits() as u8 | flags })
    }

    pub(crate) fn of_pages(agent: &AgentCore, len: usize, access: Access) -> Result<Self> {
        Self::new(agent, len, access, IS_PAGES)
    }

    #[cfg(test)]
    pub(crate) fn simulated(id: u64, len: usize, is_pages: bool) -> Self {
        Self { id, len: len as u64, access: RIGHTS.bits() as u8 | if is_pages { IS_PAGES } else { 0 } }
    }

    /// The size of the lent range.
    pub fn size(&self) -> usize {
        self.len.try_into().unwrap_or(usize::MAX)
    }

    pub(crate) fn allows(&self, right: Access) -> bool {
        Access::from_bits_truncate(self.access.into()).contains(right)
    }

    pub(crate) fn is_file(&self) -> bool {
        self.access & IS_FILE != 0
    }

    pub(crate) fn is_pages(&self) -> bool {
        self.access & IS_PAGES != 0
    }

    /// Encodes it: `uDL`, a version byte (1), a byte of flags, and then a random number and the size, each in 8 bytes
    /// and little-endian.
    pub fn to_bytes(&self) -> [u8; Self::ENCODED_LEN] {
        let Self { id, len, access } = *self;
        zerocopy::transmute!(Encoded { magic: MAGIC, version: VERSION, access, id: id.into(), len: len.into() })
    }

    /// Decodes exactly what [`to_bytes`](Self::to_bytes) gave.
    pub fn from_bytes(bytes: &[u8]) -> Result<Self> {
        let why = match (bytes.strip_prefix(&MAGIC), Encoded::read_from_bytes(bytes)) {
            (Some([VERSION, ..]), Ok(it)) => return Ok(Self { id: it.id.get(), len: it.len.get(), access: it.access }),
            (Some([VERSION, ..] | []), _) => format!("it has {} bytes, not {}", bytes.len(), Self::ENCODED_LEN),
            (Some([version, ..]), _) => format!("its format is version {version}, not {VERSION}"),
            (None, _) => "it does not begin with `uDL`".into(),
        };
        Err(Error::invalid(format_args!("that is no descriptor: {why}")))
    }
}

impl fmt::Debug for Descriptor {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let access = Access::from_bits_truncate(self.access.into());
        f.debug_struct("Descriptor").field("size", &self.len).field("access", &access).finish_non_exhaustive()
    }
}

/// A range that the agent's peers can reach. They name it by its [`Descriptor`], but all that the agent has admitted are
/// trusted with it. Dropping it revokes it.
#[must_use = "dropping it revokes it"]
pub struct Loan(Arc<Lent>);

pub(crate) struct Lent {
    pub descriptor: Descriptor,
    memory: Memory,
    range: Range<usize>,
    remote: Registration,
    /// Absent once it has been revoked.
    claim: Mutex<Option<Claim>>,
    /// The peers that have asked for its keys, by the keys of their sessions.
    users: Mutex<FxHashMap<u64, Weak<PeerCore>>>,
    /// Peers get no keys until these have happened.
    events: Mutex<Vec<Arc<dyn Event>>>,
    holds: Mutex<Holds>,
    released: Condvar,
}

#[derive(Default)]
struct Holds {
    count: usize,
    /// When one that is on a GPU last began or ended.
    changed_at: Option<Instant>,
    are_refused: bool,
}

/// Keeps a loan from being taken back while this side copies its bytes.
pub(crate) struct Hold(Arc<Lent>);

impl Deref for Hold {
    type Target = Lent;

    fn deref(&self) -> &Lent {
        &self.0
    }
}

impl Drop for Hold {
    fn drop(&mut self) {
        let mut holds = self.holds.lock();
        holds.count -= 1;
        holds.changed_at = self.gpu().map(|_| Instant::now());
        if holds.are_refused {
            self.released.notify_all();
        }
    }
}

impl Memory {
    /// Lets peers read a range, write to it or both: `access` has [`REMOTE_READ`](Access::REMOTE_READ) or
    /// [`REMOTE_WRITE`](Access::REMOTE_WRITE). Loans may overlap. Each is a registration on every RDMA device that a peer uses it
    /// through, so lend large ranges once, and [pages of them](crate::Peer::lend) for each request.
    pub fn lend(&self, range: impl RangeBounds<usize>, access: Access) -> Result<Loan> {
        let (range, agent) = (self.range(range)?, &self.0.agent);
        agent.check_process()?;
        let descriptor = Descriptor::new(agent, range.len(), access, if self.is_file() { IS_FILE } else { 0 })?;
        let (usage, rights) = match access.contains(Access::REMOTE_WRITE) {
            true => self.check_writable().map(|()| (Use::Target, access | Access::LOCAL_WRITE))?,
            false => (Use::Source, access),
        };
        let claim = Mutex::new(Some(self.claim(usage, range.clone())?));
        let addresses = self.0.address + range.start..self.0.address + range.end;
        // SAFETY: the claim allows these rights, and is kept until the registration has been revoked.
        let remote = unsafe { Registration::new(addresses, rights, self.0.source.clone()) };
        let (memory, users, holds, released) = (self.clone(), Mutex::default(), Mutex::default(), Condvar::new());
        let events = Mutex::default();
        let lent = Arc::new(Lent { descriptor, memory, range, remote, claim, users, events, holds, released });
        agent.loans.lock().insert(descriptor.id, Arc::downgrade(&lent));
        Ok(Loan(lent))
    }

    /// Where a loan of this memory's own agent lies.
    pub(crate) fn address_of(&self, descriptor: &Descriptor) -> Option<usize> {
        let agent = Some(&self.0.agent).filter(|agent| !agent.is_inherited())?;
        agent.find_loan(descriptor).map(|lent| lent.start())
    }

    /// The ranges of a loan of pages, if this memory's agent has made it.
    pub(crate) fn pages_of(&self, descriptor: &Descriptor) -> Option<Offer> {
        let agent = Some(&self.0.agent).filter(|agent| descriptor.is_pages() && !agent.is_inherited())?;
        let map = agent.page_loans.lock().get(descriptor)?.clone();
        Offer::new(*descriptor, map)
    }
}

impl Lent {
    pub fn check_file(&self, is_suspect: bool) -> Result<()> {
        self.memory.check_file(is_suspect)
    }

    /// The address of its first byte in this process.
    fn start(&self) -> usize {
        self.memory.as_ptr().addr() + self.range.start
    }

    /// The address by which batches reach its first byte.
    pub fn address(&self) -> usize {
        self.memory.0.address + self.range.start
    }

    pub fn gpu(&self) -> Option<&Arc<dyn Gpu>> {
        self.memory.gpu()
    }

    /// Gives none once it is being taken back.
    pub fn hold(self: Arc<Self>) -> Option<Hold> {
        let mut holds = Some(self.holds.lock()).filter(|holds| !holds.are_refused)?;
        holds.count += 1;
        holds.changed_at = self.gpu().map(|_| Instant::now());
        drop(holds);
        Some(Hold(self))
    }

    /// Refuses further holds, and waits for those that there are. Loans that one GPU holds up share the wait.
    fn end_holds(&self) -> Result<()> {
        let mut holds = self.holds.lock();
        let until = holds.changed_at.unwrap_or_else(Instant::now) + COPY_TIME;
        holds.are_refused = true;
        while holds.count > 0 && Instant::now() < until {
            self.released.wait_until(&mut holds, until);
        }
        if holds.count == 0 { Ok(()) } else { Err(Error::stuck_copies()) }
    }

    /// Those that have not been seen to happen.
    pub fn pending_events(&self) -> Vec<Arc<dyn Event>> {
        let mut events = self.events.lock();
        events.retain(|event| !matches!(event.has_happened(), Ok(true)));
        events.clone()
    }

    /// Has a peer told when it is revoked. This comes before the peer is given keys.
    pub fn add_user(&self, peer: &Arc<PeerCore>) {
        let mut users = self.users.lock();
        if users.len() == users.capacity() {
            users.retain(|_, user| user.strong_count() > 0);
            let live = users.len();
            users.reserve(live);
        }
        users.insert(peer.key, Arc::downgrade(peer));
    }

    /// Whether [`reach_on`](Self::reach_on) takes next to no time.
    pub fn is_quick_on(&self, device: &Device) -> bool {
        let is_short = self.gpu().is_none() && device.registers_quickly(self.range.len());
        is_short || self.remote.is_staged_on(device) || self.remote.known_keys(device, |_| ()).is_some()
    }

    /// What a peer needs in order to reach it on a device. It may block.
    pub fn reach_on(&self, device: &Arc<Device>) -> Result<(Keys, Reach)> {
        let needs_flush = self.gpu().is_some_and(|gpu| gpu.needs_flush());
        match self.remote.keys_on(device) {
            Ok(keys) => Ok((keys, if needs_flush { Reach::Flushed } else { Reach::Direct })),
            Err(_) if self.remote.is_staged_on(device) => Ok((Keys::default(), Reach::Staged)),
            Err(error) => Err(self.memory.explain(error, self.descriptor.allows(Access::REMOTE_WRITE))),
        }
    }
}

impl Loan {
    /// What a peer needs in order to use it.
    pub fn descriptor(&self) -> Descriptor {
        self.0.descriptor
    }

    /// Has peers' batches wait for an event, such as the end of the kernels that fill it. Call it before any peer has the
    /// descriptor.
    pub fn after(self, event: Arc<dyn Event>) -> Result<Self> {
        self.agent().pools.gpu.start()?;
        self.0.events.lock().push(event);
        Ok(self)
    }

    pub(crate) fn agent(&self) -> &Arc<AgentCore> {
        &self.0.memory.0.agent
    }

    pub(crate) fn start(&self) -> usize {
        self.0.start()
    }

    /// Registers it now on each RDMA device. Otherwise the first batch that uses it through a device waits for that, which takes
    /// about a second for each few gigabytes.
    pub fn pin(&self) -> Result<()> {
        let cards = self.agent().cards()?;
        cards.iter().filter(|_| !self.0.range.is_empty()).try_for_each(|card| self.0.reach_on(card).map(drop))
    }

    /// Ends it. Once this has succeeded, no peer reads or changes a byte through it, whether it is running, stopped or
    /// resumed. It needs no answer from any peer.
    ///
    /// It fails, with [`Busy`](crate::ErrorKind::Busy), only while a peer on shm is frozen in the middle of a copy,
    /// or a GPU does not finish one. Call it again.
    pub fn revoke(&self) -> Result<()> {
        let Lent { descriptor, memory, remote, claim, users, .. } = &*self.0;
        memory.0.agent.check_process()?;
        memory.0.agent.loans.lock().remove(&descriptor.id);
        let revoked = remote.revoke().and(self.0.end_holds());
        let users = std::mem::take(&mut *users.lock());
        users.values().filter_map(Weak::upgrade).for_each(|user| user.tell(|it| it.handle_revoked(descriptor.id)));
        revoked.map(|()| *claim.lock() = None)
    }

    /// [Revokes](Self::revoke) it, and gives its range as [`Memory::slice_mut`] does. If that fails, the loan has
    /// still ended.
    pub fn take_back(&self) -> Result<SliceMut> {
        self.revoke()?;
        self.0.memory.slice_mut(self.0.range.clone())
    }
}

impl Drop for Loan {
    fn drop(&mut self) {
        if self.0.memory.0.agent.is_inherited() {
            return std::mem::forget(self.0.clone());
        }
        let Err(error) = self.revoke() else { return };
        log::warn!("memory stays lent, and busy, until its copy has ended: {error}");
        // The frozen copy may still land, so the memory must outlive even a thread that cannot start.
        let kept = ManuallyDrop::new(Self(self.0.clone()));
        let retry = move || {
            while kept.revoke().is_err() {
                std::thread::sleep(REVOKE_PAUSE);
            }
            drop(ManuallyDrop::into_inner(kept));
        };
        if let Err(error) = fork::spawn("udapl-revoke", retry) {
            log::error!("leaking lent memory, since no thread can wait for its peer: {error}");
        }
    }
}

impl fmt::Debug for Loan {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Loan").field(&self.0.range).finish()
    }
}

#[test]
fn a_descriptors_format_is_fixed_and_other_bytes_are_named() {
    let (descriptor, bytes) =
        (Descriptor { id: 0x0102, len: 7, access: 4 }, b"uDL\x01\x04\x02\x01\0\0\0\0\0\0\x07\0\0\0\0\0\0\0");
    assert_eq!((&descriptor.to_bytes(), Descriptor::from_bytes(bytes).unwrap()), (bytes, descriptor));
    for (bytes, cause) in [(&bytes[..20], "20 bytes"), (b"uDL\x02", "version 2"), (b"", "`uDL`"), (b"uDL", "3 bytes")] {
        assert!(Descriptor::from_bytes(bytes).unwrap_err().to_string().contains(cause));
    }
}
