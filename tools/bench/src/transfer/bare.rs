//! The same work with no library: the limits that the machine sets.

use std::hint::black_box;
use std::io::{ErrorKind, IoSlice, Read, Write};
use std::net::{Ipv4Addr, TcpListener, TcpStream};
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::{Acquire, Release};
use std::time::Instant;

use anyhow::{Result, bail};
use rustix::mm::{MapFlags, ProtFlags, mmap_anonymous};

use super::{Channel, Pattern, Setup, check, fill, heap_slots};

/// Microseconds for one core to write a message, copy it and check the copy.
pub fn memcpy(size: usize, slots: usize, count: usize) -> Result<f64> {
    let [sources, targets] = [(); 2].map(|()| heap_slots(size, slots));
    let mut start = Instant::now();
    for number in 0..slots + count {
        if number == slots {
            start = Instant::now();
        }
        let at = (number & (slots - 1)) * size;
        let (source, target) = (&mut sources[at..][..size], &mut targets[at..][..size]);
        fill(source, number);
        target.copy_from_slice(black_box(source));
        check(black_box(target), size, number)?;
    }
    Ok(start.elapsed().as_secs_f64() * 1e6 / count as f64)
}

/// Processors fetch cache lines in pairs.
const LINES: usize = 128;

/// Messages that are written and read where they lie, with no copy. Each direction has a count of the receives that
/// have been posted, and then its slots. A slot starts with the number of messages that have been sent, up to its own.
#[derive(Clone, Copy)]
pub struct SharedMemory {
    start: *mut u8,
    stride: usize,
    direction_len: usize,
}

impl SharedMemory {
    pub fn map(size: usize, slots: usize) -> Result<Self> {
        let stride = (8 + size).next_multiple_of(LINES);
        let (direction_len, rights) = (LINES + slots * stride, ProtFlags::READ | ProtFlags::WRITE);
        // SAFETY: the kernel chooses the address.
        let start = unsafe { mmap_anonymous(std::ptr::null_mut(), 2 * direction_len, rights, MapFlags::SHARED) }?;
        Ok(Self { start: start.cast(), stride, direction_len })
    }

    pub(super) fn channel(self, setup: &Setup, pattern: Pattern) -> InPlace {
        let counts_receives = pattern == Pattern::Stream;
        let direction = |index: bool| self.start.wrapping_add(usize::from(index) * self.direction_len);
        let (ours, theirs) = (direction(setup.is_client), direction(!setup.is_client));
        let (size, slots) = (setup.size, setup.slots);
        InPlace {
            ours,
            theirs,
            stride: self.stride,
            size,
            slots,
            sent: 0,
            credit: 0,
            counts_receives,
            posted: 0,
            taken: 0,
        }
    }
}

pub struct InPlace {
    ours: *mut u8,
    theirs: *mut u8,
    stride: usize,
    size: usize,
    slots: usize,
    sent: usize,
    /// The peer's count of receives, when it was last read.
    credit: usize,
    /// In a ping-pong the answer shows that a slot is free.
    counts_receives: bool,
    posted: usize,
    taken: usize,
}

impl InPlace {
    fn slot(&self, direction: *mut u8, slot: usize) -> *mut u8 {
        direction.wrapping_add(LINES + slot * self.stride)
    }

    fn count_at(&self, place: *mut u8) -> &AtomicUsize {
        // SAFETY: callers pass the start of a direction or a slot, which is aligned, mapped for good, and used only so.
        unsafe { AtomicUsize::from_ptr(place.cast()) }
    }
}

impl Channel for InPlace {
    #[inline(always)]
    fn outgoing(&mut self, slot: usize) -> Option<&mut [u8]> {
        if self.sent >= self.credit {
            self.credit = if self.counts_receives { self.count_at(self.ours).load(Acquire) } else { self.taken + 1 };
        }
        // SAFETY: the slot is mapped, and the peer has finished with it, as its count or its answer shows.
        (self.sent < self.credit)
            .then(|| unsafe { std::slice::from_raw_parts_mut(self.slot(self.ours, slot).add(8), self.size) })
    }

    #[inline(always)]
    fn send(&mut self, slot: usize) -> Result<()> {
        self.sent += 1;
        self.count_at(self.slot(self.ours, slot)).store(self.sent, Release);
        Ok(())
    }

    #[inline(always)]
    fn incoming(&mut self, slot: usize) -> Option<&[u8]> {
        let start = self.slot(self.theirs, slot);
        (self.count_at(start).load(Acquire) > self.taken).then(|| {
            self.taken += 1;
            // SAFETY: the slot is mapped, and the peer leaves it alone until this side has finished with it.
            unsafe { std::slice::from_raw_parts(start.add(8), self.size) }
        })
    }

    #[inline(always)]
    fn receive(&mut self, _: usize) -> Result<()> {
        self.posted += 1;
        if self.counts_receives && self.posted & ((self.slots - 1) / 4) == 0 {
            self.count_at(self.theirs).store(self.posted, Release);
        }
        Ok(())
    }

    #[inline(always)]
    fn poll(&mut self) -> Result<()> {
        Ok(())
    }
}

/// As in `channels/dat.c`.
const GATHERED_PIECES: usize = 4;

/// A socket on this host. It is polled, or with `sleeps` it blocks. With `gather`, it sends each message from pieces.
pub struct Socket<S> {
    stream: S,
    gathers: bool,
    outgoing: &'static mut [u8],
    incoming: &'static mut [u8],
    size: usize,
    stride: usize,
    /// The slot that is being filled, and how much of it is.
    filling: (usize, usize),
}

impl Socket<TcpStream> {
    pub(super) fn connect(setup: &Setup) -> Result<Self> {
        let listener = TcpListener::bind((Ipv4Addr::LOCALHOST, 0))?;
        let port = setup.exchange(listener.local_addr()?.port().into())? as u16;
        let stream =
            if setup.is_client { TcpStream::connect((Ipv4Addr::LOCALHOST, port))? } else { listener.accept()?.0 };
        stream.set_nodelay(true)?;
        stream.set_nonblocking(!setup.has("sleeps"))?;
        Ok(Self::new(stream, setup))
    }
}

impl<S> Socket<S> {
    pub(super) fn new(stream: S, setup: &Setup) -> Self {
        let gathers = setup.has("gather");
        let [outgoing, incoming] = [(); 2].map(|()| heap_slots(setup.stride(), setup.slots));
        Self { stream, gathers, outgoing, incoming, size: setup.size, stride: setup.stride(), filling: (0, 0) }
    }
}

fn unless_blocked(result: std::io::Result<usize>) -> Result<usize> {
    match result {
        Ok(0) => bail!("the peer closed the socket"),
        Err(error) if error.kind() == ErrorKind::WouldBlock => Ok(0),
        other => Ok(other?),
    }
}

impl<S: Read + Write> Channel for Socket<S> {
    fn outgoing(&mut self, slot: usize) -> Option<&mut [u8]> {
        Some(&mut self.outgoing[slot * self.stride..][..self.size])
    }

    fn send(&mut self, slot: usize) -> Result<()> {
        let mut rest = &self.outgoing[slot * self.stride..][..self.size];
        if self.gathers {
            let start = |piece| self.size * piece / GATHERED_PIECES;
            let mut pieces: [_; GATHERED_PIECES] =
                std::array::from_fn(|piece| IoSlice::new(&rest[start(piece)..start(piece + 1)]));
            let mut unsent = &mut pieces[..];
            while !unsent.is_empty() {
                let written = unless_blocked(self.stream.write_vectored(unsent))?;
                IoSlice::advance_slices(&mut unsent, written);
            }
            return Ok(());
        }
        while !rest.is_empty() {
            rest = &rest[unless_blocked(self.stream.write(rest))?..];
        }
        Ok(())
    }

    fn incoming(&mut self, slot: usize) -> Option<&[u8]> {
        let is_whole = std::mem::replace(&mut self.filling.0, slot) == slot && self.filling.1 == self.size;
        is_whole.then(|| {
            self.filling.1 = 0;
            &self.incoming[slot * self.stride..][..self.size]
        })
    }

    fn receive(&mut self, _: usize) -> Result<()> {
        Ok(())
    }

    fn poll(&mut self) -> Result<()> {
        let (slot, done) = self.filling;
        self.filling.1 += unless_blocked(self.stream.read(&mut self.incoming[slot * self.stride..][done..self.size]))?;
        Ok(())
    }
}
