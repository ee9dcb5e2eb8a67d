//! What travels on a connection's endpoint.
//!
//! Every send is a frame: up to a receive's worth of the program's bytes, and then a [`Trailer`]. It comes last so that a
//! buffer can be sent, and handed to its reader, with no copy. Nothing but plain sends is needed, and none is made before
//! its receive is posted, so the same protocol runs on every provider.
//!
//! Two limits hold a sender back. Each side keeps [`RECEIVES`] posted, and replaces each at once, so credit for frames
//! never depends on the program. The *window* limits what the program has yet to read.

use dat_core::{Buffer, Buffers};
use zerocopy::little_endian::{U16, U32, U64};
use zerocopy::{Immutable, IntoBytes, KnownLayout, TryFromBytes};

pub(crate) const RECEIVES: u64 = 16;
/// The bytes that a receive holds. A connection begins with small ones, and returns to them when its peer is idle.
pub(crate) const SMALL: usize = 1 << 10;
pub(crate) const LARGE: usize = 128 << 10;
/// The window at first, in bytes. A message may begin while any is left, and is then taken whole.
pub(crate) const WINDOW: u64 = 2 << 20;
/// What a message takes of the window beside its bytes.
pub(crate) const MESSAGE_OVERHEAD: u64 = 128;
pub(crate) const TRAILER_LEN: usize = size_of::<Trailer>();
/// The last byte is the version.
pub(super) const MAGIC: [u8; 4] = *b"uDC\x01";

#[derive(Clone, Copy, Debug, PartialEq, Eq, TryFromBytes, IntoBytes, Immutable)]
#[repr(u8)]
pub(crate) enum Kind {
    /// The trailer alone.
    Credit,
    /// A message, or the next part of one.
    Message,
    /// A stream's bytes, which have no boundaries.
    #[cfg_attr(not(feature = "tokio"), allow(dead_code, reason = "a peer may still send it"))]
    Bytes,
    /// Only credit follows. A transport reports a peer that disconnects and one that dies alike, so only this makes an
    /// end clean.
    End,
    /// Something was lost. The bytes say what.
    Reset,
}

#[derive(TryFromBytes, IntoBytes, Immutable, KnownLayout)]
#[repr(C)]
pub(super) struct Trailer {
    /// Where the sender's window ends, counted from the connection's start.
    pub window_end: U64,
    /// How many of its receives have been used, and so replaced.
    pub received: U64,
    /// The bytes of this message that later frames will bring.
    pub rest: U32,
    /// Bit `n % RECEIVES` says that its receive number `n` is large.
    pub large_receives: U16,
    pub kind: Kind,
    /// Whether it has use for large receives.
    pub wants_large: bool,
    /// Whether its program has the connection. Until then it takes no message that is longer than [`WINDOW`].
    pub is_accepted: bool,
    pub magic: [u8; 4],
}

impl Trailer {
    /// Takes it off the end of a frame.
    pub fn strip(frame: &mut Buffer) -> Option<Self> {
        let (bytes, trailer) = Self::try_read_from_suffix(frame).ok().filter(|(_, trailer)| trailer.magic == MAGIC)?;
        frame.set_len(bytes.len()).is_ok().then_some(trailer)
    }
}

/// The program's bytes, on their way out or in. They lie on the heap while no registered buffer is spare.
pub(crate) enum Payload {
    Registered(Buffers),
    Heap(Vec<u8>),
}

impl Payload {
    pub fn len(&self) -> usize {
        match self {
            Self::Registered(buffers) => buffers.iter().map(|buffer| buffer.len()).sum(),
            Self::Heap(bytes) => bytes.len(),
        }
    }

    /// The bytes from `offset` on, as far as they lie together.
    pub fn at(&self, mut offset: usize) -> &[u8] {
        match self {
            Self::Heap(bytes) => &bytes[offset..],
            Self::Registered(buffers) => {
                for buffer in buffers.iter() {
                    if offset < buffer.len() {
                        return &buffer[offset..];
                    }
                    offset -= buffer.len();
                }
                &[]
            }
        }
    }

    /// Adds bytes that it has room for.
    pub fn extend(&mut self, more: &[u8]) {
        match self {
            Self::Registered(buffers) => append(&mut buffers[0], more),
            Self::Heap(bytes) => bytes.extend_from_slice(more),
        }
    }

    pub fn into_buffers(self) -> Buffers {
        if let Self::Registered(buffers) = self { buffers } else { Buffers::none() }
    }
}

pub(crate) fn resize(buffer: &mut Buffer, len: usize) {
    buffer.set_len(len).expect("the caller has checked the capacity");
}

/// Adds bytes to a buffer that has room for them.
pub(crate) fn append(buffer: &mut Buffer, bytes: &[u8]) {
    let start = buffer.len();
    resize(buffer, start + bytes.len());
    buffer[start..].copy_from_slice(bytes);
}
