//! A ring of bytes each way, in a memory file that two processes map.
//!
//! Each half of the file has a [`Header`] and then a ring. Positions count bytes from the stream's start. A writer that
//! finds its ring empty begins again at the front, so requests and answers stay in the same few cache lines and pages.
//!
//! The peer can write anything here at any time. So each side keeps its own position, checks the other's, and makes no
//! reference to the bytes.

use std::io::{self, ErrorKind};
use std::mem::MaybeUninit;
use std::os::fd::OwnedFd;
use std::ptr;
use std::sync::atomic::Ordering::{Relaxed, SeqCst};
use std::sync::atomic::{AtomicU32, AtomicU64};

use memmap2::{MmapOptions, MmapRaw, UncheckedAdvice};
use rustix::fs::{self, MemfdFlags, SealFlags};
use rustix::process::{Resource, getrlimit};

pub const CAPACITY: usize = 1 << 20;
/// It is a multiple of every page size.
const HALF_LEN: usize = CAPACITY + (64 << 10);
const FILE_LEN: usize = 2 * HALF_LEN;
/// The start of each half, which keeps its memory while the stream is idle.
const KEPT_LEN: usize = 16 << 10;
/// A longer write is published in pieces of this length, so that the reader's copy overlaps the writer's.
pub const PIECE_LEN: usize = 32 << 10;

/// Two cache lines, since processors fetch them in pairs.
#[repr(C, align(128))]
pub struct Header {
    written: AtomicU64,
    /// The position that lies at the ring's front. It changes only while the ring is empty.
    front: AtomicU64,
    read: AtomicU64,
    /// The rest are 0 or not. The writer will write no more.
    pub has_ended: AtomicU32,
    /// The reader's stream has been dropped.
    pub is_abandoned: AtomicU32,
    /// That side sleeps, and is to be woken through the socket. Whoever does so clears it.
    pub reader_is_armed: AtomicU32,
    pub writer_is_armed: AtomicU32,
}

pub struct Rings {
    mapping: MmapRaw,
    /// The offsets of the halves that this side writes and reads.
    outbound: usize,
    inbound: usize,
    /// This side's own copies. Each has one writer at a time, by the stream's locks.
    written: AtomicU64,
    front: AtomicU64,
    read: AtomicU64,
}

pub fn create_file() -> io::Result<OwnedFd> {
    // Growing a file past the limit would raise `SIGXFSZ`.
    if getrlimit(Resource::Fsize).current.is_some_and(|limit| limit < FILE_LEN as u64) {
        return Err(io::Error::other(format!("it needs a file of {FILE_LEN} bytes; raise `ulimit -f`")));
    }
    let file = fs::memfd_create("udapl-stream", MemfdFlags::CLOEXEC | MemfdFlags::ALLOW_SEALING)?;
    fs::ftruncate(&file, FILE_LEN as u64)?;
    fs::fcntl_add_seals(&file, SealFlags::SHRINK | SealFlags::SEAL)?;
    Ok(file)
}

/// Touching the mapping of a file that is short, or could shrink, would raise `SIGBUS`.
pub fn check_file(file: &OwnedFd) -> io::Result<()> {
    let is_sealed = fs::fcntl_get_seals(file).is_ok_and(|seals| seals.contains(SealFlags::SHRINK));
    if is_sealed && fs::fstat(file)?.st_size == FILE_LEN as _ {
        return Ok(());
    }
    Err(io::Error::new(ErrorKind::InvalidData, "the server passed a file that is not a stream's sealed memory"))
}

/// The bytes between two positions, one of which is the peer's.
fn unread(written: u64, read: u64) -> io::Result<usize> {
    let unread = Some(written.wrapping_sub(read)).filter(|unread| *unread <= CAPACITY as u64);
    let corrupt = || io::Error::new(ErrorKind::InvalidData, "the stream's shared memory is corrupt");
    unread.map(|unread| unread as usize).ok_or_else(corrupt)
}

fn offset(position: u64, front: u64) -> usize {
    (position.wrapping_sub(front) % CAPACITY as u64) as usize
}

impl Rings {
    /// The file is from [`create_file`], or has passed [`check_file`].
    pub fn map(file: &OwnedFd, is_server: bool) -> io::Result<Self> {
        let (outbound, inbound) = if is_server { (0, HALF_LEN) } else { (HALF_LEN, 0) };
        let mapping = MmapOptions::new().len(FILE_LEN).map_raw(file)?;
        Ok(Self { mapping, outbound, inbound, written: 0.into(), front: 0.into(), read: 0.into() })
    }

    pub fn outbound(&self) -> &Header {
        self.header(self.outbound)
    }

    pub fn inbound(&self) -> &Header {
        self.header(self.inbound)
    }

    fn header(&self, half: usize) -> &Header {
        // SAFETY: a half begins on a page of the mapping, which lasts as long as `self`. A header holds only atomics, for
        // which any bits are valid.
        unsafe { &*self.mapping.as_ptr().add(half).cast() }
    }

    fn bytes(&self, half: usize, offset: usize) -> *mut u8 {
        self.mapping.as_mut_ptr().wrapping_add(half + size_of::<Header>() + offset)
    }

    pub fn readable(&self) -> io::Result<usize> {
        unread(self.inbound().written.load(SeqCst), self.read.load(Relaxed))
    }

    pub fn unread_by_peer(&self) -> io::Result<usize> {
        unread(self.written.load(Relaxed), self.outbound().read.load(SeqCst))
    }

    /// Fills the start of `into` with bytes that lie together, and returns how many. The store that ends it is ordered
    /// before any later look at the peer's flags.
    pub fn read(&self, into: &mut [MaybeUninit<u8>]) -> io::Result<usize> {
        let (readable, read) = (self.readable()?, self.read.load(Relaxed));
        let offset = offset(read, self.inbound().front.load(Relaxed));
        let len = into.len().min(readable).min(CAPACITY - offset).min(4 * PIECE_LEN);
        if len > 0 {
            // SAFETY: `offset + len` is within the ring, and `len` within `into`, which is this process's own memory.
            unsafe { ptr::copy_nonoverlapping(self.bytes(self.inbound, offset), into.as_mut_ptr().cast(), len) };
            self.read.store(read + len as u64, Relaxed);
            self.inbound().read.store(read + len as u64, SeqCst);
        }
        Ok(len)
    }

    /// Copies the start of `bytes` to the ring, unseen until [`publish`](Self::publish). Returns how many, and whether they
    /// lie past the memory that an idle stream keeps.
    pub fn write(&self, bytes: &[u8]) -> io::Result<(usize, bool)> {
        let (unread, written) = (self.unread_by_peer()?, self.written.load(Relaxed));
        if unread == 0 {
            self.front.store(written, Relaxed);
        }
        let offset = offset(written, self.front.load(Relaxed));
        let len = bytes.len().min(CAPACITY - unread).min(CAPACITY - offset);
        // SAFETY: `offset + len` is within the ring, and `len` within `bytes`, which is this process's own memory.
        unsafe { ptr::copy_nonoverlapping(bytes.as_ptr(), self.bytes(self.outbound, offset), len) };
        self.written.store(written + len as u64, Relaxed);
        Ok((len, size_of::<Header>() + offset + len > KEPT_LEN))
    }

    /// The store is ordered before any later look at the peer's flags.
    pub fn publish(&self) {
        self.outbound().front.store(self.front.load(Relaxed), Relaxed);
        self.outbound().written.store(self.written.load(Relaxed), SeqCst);
    }

    /// The peer's position, to see whether it moves.
    pub fn read_by_peer(&self) -> u64 {
        self.outbound().read.load(Relaxed)
    }

    /// Gives the system the memory of the outbound ring, if that is empty. Nothing may be written meanwhile.
    pub fn release(&self) -> io::Result<bool> {
        let (kept, is_empty) = (KEPT_LEN.next_multiple_of(rustix::param::page_size()), self.unread_by_peer()? == 0);
        if is_empty {
            // SAFETY: this makes zeros of bytes past the header, and no reference to those exists.
            unsafe {
                self.mapping.unchecked_advise_range(UncheckedAdvice::Remove, self.outbound + kept, HALF_LEN - kept)
            }?;
        }
        Ok(is_empty)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn pair() -> [Rings; 2] {
        let file = create_file().unwrap();
        check_file(&file).unwrap();
        [true, false].map(|is_server| Rings::map(&file, is_server).unwrap())
    }

    #[test]
    fn a_position_that_cannot_be_is_an_error_and_any_front_is_safe() {
        let ([near, far], mut into) = (pair(), vec![MaybeUninit::uninit(); CAPACITY]);
        for wrong in [CAPACITY as u64 + 1, u64::MAX] {
            near.outbound().written.store(wrong, SeqCst);
            assert_eq!(far.read(&mut into).unwrap_err().kind(), ErrorKind::InvalidData);
            far.inbound().read.store(wrong.wrapping_neg(), SeqCst);
            assert_eq!(near.write(b"x").unwrap_err().kind(), ErrorKind::InvalidData);
        }
        near.outbound().written.store(CAPACITY as u64, SeqCst);
        near.outbound().front.store(3, SeqCst);
        assert_eq!(far.read(&mut into).unwrap(), 3);
    }

    #[test]
    fn a_file_that_could_shrink_is_refused() {
        let file = fs::memfd_create("unsealed", MemfdFlags::CLOEXEC).unwrap();
        fs::ftruncate(&file, FILE_LEN as u64).unwrap();
        assert_eq!(check_file(&file).unwrap_err().kind(), ErrorKind::InvalidData);
    }
}
