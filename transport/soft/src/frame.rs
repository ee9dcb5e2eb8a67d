//! What queue pairs say to each other. Each link has its own encoding.

use dat_core::{Access, RemoteMemory, Work};
use zerocopy::TryFromBytes;

/// What a frame is. The numbers are part of the links' wire formats.
#[derive(Clone, Copy, Debug, PartialEq, Eq, TryFromBytes)]
#[repr(u8)]
pub enum Kind {
    /// Carries only its `ack`.
    Ack = 1,
    /// The next request needs a receive and has none. It and all after it are being discarded.
    NotReady,
    /// There is a receive now.
    Ready,
    /// The discarded requests follow again.
    Restart,
    /// The data of the oldest unanswered read, or the old value of an atomic, which is little-endian.
    Response,
    /// A message for the next receive. `operand` counts the earlier requests in flight, if the link carries it.
    Send,
    /// A send that also revokes the window `key`.
    SendInvalidate,
    /// A write to `address` under `key`. Unless its sender is waiting for it, `swap` is 1 more than the requests in flight.
    Write,
    /// A write that then uses up a receive to deliver `operand`.
    WriteImmediate,
    /// The same for `len` bytes that the requester has placed itself.
    Immediate,
    /// Asks for `len` bytes.
    Read,
    /// Adds `operand`.
    FetchAdd,
    /// Stores `swap` where `operand` is found.
    CompareSwap,
    /// A datagram for the queue pair numbered `key`.
    Datagram,
}

impl Kind {
    /// The kind with this number.
    #[inline]
    pub fn from_number(number: u8) -> Option<Self> {
        Self::try_read_from_bytes(&[number]).ok()
    }

    /// Whether `ack` and `len` are its only fields, so that a link can leave out the rest.
    #[inline]
    pub fn is_short(self) -> bool {
        self as u8 <= Self::Send as u8
    }

    /// The right that it needs to the peer's memory, if it reaches any.
    #[inline]
    pub fn right(self) -> Option<Access> {
        match self {
            Self::Write | Self::WriteImmediate => Some(Access::REMOTE_WRITE),
            Self::Read => Some(Access::REMOTE_READ),
            Self::FetchAdd | Self::CompareSwap => Some(Access::REMOTE_ATOMIC),
            _ => None,
        }
    }

    /// Whether a [`Response`](Self::Response) answers it.
    #[inline]
    pub fn is_answered(self) -> bool {
        matches!(self, Self::Read | Self::FetchAdd | Self::CompareSwap)
    }

    #[inline]
    pub(crate) fn takes_receive(self) -> bool {
        matches!(self, Self::Send | Self::SendInvalidate | Self::WriteImmediate | Self::Immediate)
    }
}

/// A frame's header. Everything in one that arrives is untrusted, and is checked by the queue pair.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Frame {
    /// What it is.
    pub kind: Kind,
    /// How many of the other side's requests the sender has carried out, modulo 2^32.
    pub ack: u32,
    /// The operation's length.
    pub len: u32,
    /// See [`Kind`].
    pub key: u32,
    /// See [`Kind`].
    pub address: u64,
    /// See [`Kind`].
    pub operand: u64,
    /// See [`Kind`].
    pub swap: u64,
}

impl Frame {
    /// A frame whose other fields are 0.
    #[inline]
    pub fn new(kind: Kind, len: u32) -> Self {
        Self { kind, ack: 0, len, key: 0, address: 0, operand: 0, swap: 0 }
    }

    /// The number of bytes that follow the header.
    #[inline]
    pub fn payload_len(&self) -> u32 {
        use Kind::{Datagram, Response, Send, SendInvalidate, Write, WriteImmediate};
        if matches!(self.kind, Response | Send | SendInvalidate | Write | WriteImmediate | Datagram) {
            self.len
        } else {
            0
        }
    }

    /// Gives `None` for work that no frame carries.
    #[inline(always)]
    pub(crate) fn for_work(work: &Work, len: u32) -> Option<Self> {
        let at = |kind, memory: RemoteMemory, operand| Self {
            key: memory.key,
            address: memory.address,
            operand,
            ..Self::new(kind, len)
        };
        Some(match *work {
            Work::Send => Self::new(Kind::Send, len),
            Work::SendWithInvalidate(key) => Self { key, ..Self::new(Kind::SendInvalidate, len) },
            Work::Write(to) => at(Kind::Write, to, 0),
            Work::WriteWithImmediate(to, value) => at(Kind::WriteImmediate, to, value.into()),
            Work::Read(from) => at(Kind::Read, from, 0),
            Work::FetchAdd(word, add) => at(Kind::FetchAdd, word, add),
            Work::CompareSwap { at: word, expected, new } => {
                Self { swap: new, ..at(Kind::CompareSwap, word, expected) }
            }
            _ => return None,
        })
    }

    /// Carries out an atomic, and returns the old value.
    #[inline]
    pub fn apply(&self, word: &std::sync::atomic::AtomicU64) -> u64 {
        use std::sync::atomic::Ordering::SeqCst;
        match self.kind {
            Kind::FetchAdd => word.fetch_add(self.operand, SeqCst),
            _ => word.compare_exchange(self.operand, self.swap, SeqCst, SeqCst).unwrap_or_else(|old| old),
        }
    }
}
