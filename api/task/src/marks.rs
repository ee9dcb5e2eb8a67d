//! The marks that open and end each direction of a byte stream.
//!
//! A transport reports a peer that disconnects and one that dies alike, so a stream has to say for itself that it is
//! whole. A mark is an empty write with immediate data, which needs no key, keeps its place among the messages, and
//! reads as no bytes at a peer of release 1. Messages hold the stream's bytes and nothing else.

use dat_core::{Completion, Op, RemoteMemory, Work};

/// The last mark in one direction.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) enum Mark {
    /// There is no stream yet, or its writer is of release 1.
    #[default]
    None,
    /// The stream is whole only if an end follows.
    Open,
    /// Every byte came before this.
    End,
}

/// `uDS`, and then the mark's number.
const PREFIX: u32 = 0x7544_5300;

impl Mark {
    fn immediate(self) -> u32 {
        PREFIX | self as u32
    }

    pub fn work(self) -> Work {
        Work::WriteWithImmediate(RemoteMemory::default(), self.immediate())
    }

    /// Moves on to the next mark if `message` is that one, and says whether it was.
    pub fn advance(&mut self, message: &Completion) -> bool {
        let next = match self {
            Self::None => Self::Open,
            Self::Open => Self::End,
            Self::End => return false,
        };
        let is_next = (message.op, message.len, message.immediate) == (Op::ReceiveImmediate, 0, Some(next.immediate()));
        if is_next {
            *self = next;
        }
        is_next
    }
}
