//! Another adapter's process, and the two ways into its memory: mapping its arena, and the kernel's copy calls.

use std::collections::HashMap;
use std::io;
use std::os::fd::OwnedFd;
use std::sync::{Arc, Weak};

use dat_core::Result;
use locks::Mutex;
use smallvec::SmallVec;
use soft::{Placement, Spans};

use crate::access::{BODY_ALONE, IN_ONE_CALL, LAST_BYTE_ALONE, MAX_VECTORS, Vector};
use crate::identity::Identity;
use crate::mapping::{self, Mapping};
use crate::process::{Process, id_of};

/// A peer's arena is mapped in aligned stretches of this size, so that many buffers share one mapping.
const STRETCH: u64 = 64 << 20;
/// The mappings that one link keeps.
const MAX_VIEWS: usize = 32;

/// The peers that an adapter has links to. They share descriptors and mappings, however many links there are.
pub struct Peers {
    /// By the inode of their arena, and by their identity, since inode numbers come round again.
    known: Mutex<HashMap<(u64, Identity), Weak<Peer>>>,
    use_copy_calls: bool,
}

pub struct Peer {
    arena: OwnedFd,
    arena_size: u64,
    /// Set if the kernel lets this process copy to and from that one, and its identity was found there.
    copy_target: Option<libc::pid_t>,
    pub identity: Identity,
    pub process: Process,
    views: Mutex<Vec<Weak<View>>>,
}

struct View {
    offset: u64,
    mapping: Mapping,
}

impl Peers {
    pub fn new(use_copy_calls: bool) -> Self {
        Self { known: Mutex::default(), use_copy_calls }
    }

    /// `process` is the id that the kernel gave, or 0 for a peer in another process namespace. It is used only if it can
    /// be shown to be the peer's.
    pub fn meet(
        &self,
        arena: OwnedFd,
        identity: Identity,
        process: libc::pid_t,
        pidfd: Option<OwnedFd>,
    ) -> Result<Arc<Peer>> {
        let (inode, arena_size) = mapping::inspect_file(&arena)?;
        let mut known = self.known.lock();
        if let Some(peer) = known.get(&(inode, identity)).and_then(Weak::upgrade) {
            return Ok(peer);
        }
        let copy_target = (self.use_copy_calls && identity.is_found_in(process)).then_some(process);
        let is_proven = copy_target.is_some() || pidfd.as_ref().and_then(id_of) == Some(process);
        let peer = Arc::new(Peer {
            arena,
            arena_size,
            copy_target,
            identity,
            process: Process::new(is_proven.then_some(process), pidfd),
            views: Mutex::default(),
        });
        if known.len() == known.capacity() {
            known.retain(|_, peer| peer.strong_count() > 0);
            let live = known.len();
            known.reserve(live);
        }
        known.insert((inode, identity), Arc::downgrade(&peer));
        Ok(peer)
    }
}

fn vector(start: *mut u8, len: usize) -> libc::iovec {
    libc::iovec { iov_base: start.cast(), iov_len: len }
}

type CopyCall = unsafe extern "C" fn(
    libc::pid_t,
    *const libc::iovec,
    libc::c_ulong,
    *const libc::iovec,
    libc::c_ulong,
    libc::c_ulong,
) -> isize;

impl Peer {
    pub fn allows_copy_calls(&self) -> bool {
        self.copy_target.is_some()
    }

    /// Fills `local` from the peer's memory. Here and below, `remote` is what the mark gave.
    pub fn read(&self, remote: &[Vector], local: Spans<'_>) -> io::Result<()> {
        self.copy(libc::process_vm_readv, local.pieces(), &remote[IN_ONE_CALL])
    }

    /// Copies `local` to the peer's memory, the last byte last.
    pub fn write(&self, remote: &[Vector], local: Spans<'_>) -> io::Result<()> {
        // The kernel copies one remote piece after another, and only x86 keeps such stores in order by itself.
        if cfg!(target_arch = "x86_64") {
            return self.copy(libc::process_vm_writev, local.pieces(), &remote[IN_ONE_CALL]);
        }
        let body = local.len() - 1;
        self.copy(libc::process_vm_writev, local.first(body).pieces(), &remote[BODY_ALONE])?;
        std::sync::atomic::fence(std::sync::atomic::Ordering::SeqCst);
        self.copy(libc::process_vm_writev, local.after(body).pieces(), &remote[LAST_BYTE_ALONE])
    }

    /// Carries out reads, or writes, in one call.
    pub fn copy_list(&self, is_read: bool, remote: &[Vector], list: &[Placement<'_>]) -> io::Result<()> {
        let call = if is_read { libc::process_vm_readv } else { libc::process_vm_writev };
        self.copy(call, list.iter().flat_map(|placement| placement.local.pieces()), remote)
    }

    /// The first of `remote` is the identity's spare byte, which only the peer has. The kernel stops at the first fault.
    fn copy(&self, call: CopyCall, local: impl Iterator<Item = (*mut u8, usize)>, remote: &[Vector]) -> io::Result<()> {
        let process = self.copy_target.ok_or(io::ErrorKind::PermissionDenied)?;
        let mut spare_byte = 0;
        let local = std::iter::once((&raw mut spare_byte, 1)).chain(local);
        let pieces: SmallVec<[_; 2 * MAX_VECTORS]> = local.map(|(start, len)| vector(start, len)).collect();
        // SAFETY: the local pieces are `spare_byte` and those of `Spans`. A `Vector` is laid out as an `iovec`, and the kernel
        // checks the remote ones.
        let copied =
            unsafe { call(process, pieces.as_ptr(), pieces.len() as _, remote.as_ptr().cast(), remote.len() as _, 0) };
        match usize::try_from(copied) {
            Ok(copied) if copied == pieces.iter().map(|piece| piece.iov_len).sum() => Ok(()),
            Ok(_) => Err(io::Error::from_raw_os_error(libc::EFAULT)),
            Err(_) => Err(io::Error::last_os_error()),
        }
    }

    fn view(&self, offset: u64, len: u64) -> Option<Arc<View>> {
        let end = offset.checked_add(len).filter(|end| *end <= self.arena_size)?;
        let mut views = self.views.lock();
        views.retain(|view| view.strong_count() > 0);
        if let Some(view) = views.iter().filter_map(Weak::upgrade).find(|view| view.find(offset, len).is_some()) {
            return Some(view);
        }
        let start = offset - offset % STRETCH;
        let size = end.checked_next_multiple_of(STRETCH)?.min(self.arena_size) - start;
        let mapping = Mapping::new(&self.arena, start, size.try_into().ok()?);
        let mapping = mapping.inspect_err(|error| log::info!("cannot map a peer's buffers: {error}")).ok()?;
        let view = Arc::new(View { offset: start, mapping });
        views.push(Arc::downgrade(&view));
        Some(view)
    }
}

impl View {
    #[inline]
    fn find(&self, offset: u64, len: u64) -> Option<*mut u8> {
        let within = offset.checked_sub(self.offset)?;
        (within.checked_add(len)? <= self.mapping.len() as u64)
            .then(|| self.mapping.start().as_ptr().wrapping_add(within as usize))
    }
}

/// A stretch of the peer's arena, which stays mapped while this lives.
pub struct Mapped {
    address: usize,
    _view: Arc<View>,
}

impl Mapped {
    #[inline(always)]
    pub fn start(&self) -> *mut u8 {
        std::ptr::with_exposed_provenance_mut(self.address)
    }
}

/// One link's mappings of its peer's arena.
pub struct Views {
    peer: Arc<Peer>,
    /// The most recently used first.
    views: Vec<Arc<View>>,
}

impl Views {
    pub fn new(peer: Arc<Peer>) -> Self {
        Self { peer, views: Vec::new() }
    }

    /// The address here of `len` bytes of the peer's arena. It is valid until the next call.
    #[inline]
    pub fn map(&mut self, offset: u64, len: u64) -> Option<*mut u8> {
        self.views.first().and_then(|view| view.find(offset, len)).or_else(|| self.map_anew(offset, len))
    }

    /// Keeps a stretch mapped, if it lies in the mapping that was used last.
    pub fn keep(&self, offset: u64, len: u64) -> Option<Mapped> {
        let view = self.views.first()?;
        Some(Mapped { address: view.find(offset, len)?.expose_provenance(), _view: view.clone() })
    }

    #[cold]
    fn map_anew(&mut self, offset: u64, len: u64) -> Option<*mut u8> {
        let view = match self.views.iter().position(|view| view.find(offset, len).is_some()) {
            Some(index) => self.views.remove(index),
            // The others may be what has used up the address space.
            None => self.peer.view(offset, len).or_else(|| {
                self.views.clear();
                self.peer.view(offset, len)
            })?,
        };
        self.views.truncate(MAX_VIEWS - 1);
        self.views.insert(0, view);
        self.views[0].find(offset, len)
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::access::Accessor;
    use crate::arena::Arena;
    use crate::identity::IdentityPage;
    use crate::process::own_pidfd;
    use crate::segment::Segment;

    /// A forked child, which has this process's memory at the same addresses.
    struct Twin(libc::pid_t);

    impl Twin {
        fn new() -> Self {
            // SAFETY: the child makes only system calls.
            unsafe {
                let child = libc::fork();
                assert!(child >= 0);
                if child == 0 {
                    libc::prctl(libc::PR_SET_PDEATHSIG, libc::SIGKILL);
                    loop {
                        libc::pause();
                    }
                }
                Self(child)
            }
        }
    }

    impl Drop for Twin {
        fn drop(&mut self) {
            // SAFETY: the id is that of a child which has not been waited for.
            unsafe { (libc::kill(self.0, libc::SIGKILL), libc::waitpid(self.0, std::ptr::null_mut(), 0)) };
        }
    }

    /// This process as a peer, which the kernel says is `process`.
    fn meet(page: &IdentityPage, process: libc::pid_t, use_copy_calls: bool) -> Peer {
        let arena = Arena::new().unwrap().file().try_clone_to_owned().unwrap();
        let peer = Peers::new(use_copy_calls).meet(arena, page.identity(), process, own_pidfd()).unwrap();
        Arc::into_inner(peer).unwrap()
    }

    #[test]
    fn a_twins_id_is_used_neither_for_copies_nor_to_see_whether_the_peer_has_stopped() {
        let (page, own) = (IdentityPage::new().unwrap(), std::process::id() as libc::pid_t);
        let twin = Twin::new();
        for use_copy_calls in [true, false] {
            let wrong = meet(&page, twin.0, use_copy_calls);
            assert!(!wrong.allows_copy_calls() && !wrong.process.is_visible());
        }
        assert_eq!(meet(&page, own, false).process.is_visible(), own_pidfd().is_some());
    }

    #[test]
    fn a_copy_call_fails_once_the_id_has_passed_to_another_process() {
        let (page, mut target) = (IdentityPage::new().unwrap(), [1u8; 16]);
        let (address, twin) = (target.as_mut_ptr().expose_provenance() as u64, Twin::new());
        let (mut peer, (segment, _file)) = (meet(&page, std::process::id() as _, true), Segment::create().unwrap());
        let remote = Accessor::new(page.identity()).begin_call(&segment, 7, address, 16);
        // An emulator or a sandbox may have no copy calls, and then every call must fail.
        let written = Spans::with_bytes(&mut [2; 16], |local| peer.write(remote, local));
        assert_eq!(
            (written.is_ok(), std::hint::black_box(target) == [2; 16]),
            (peer.allows_copy_calls(), written.is_ok())
        );
        peer.copy_target = Some(twin.0);
        let mut local = [3; 16];
        assert!(Spans::with_bytes(&mut local, |local| peer.write(remote, local).is_err()
            && peer.read(remote, local).is_err()));
        assert_eq!(local, [3; 16]);
    }
}
