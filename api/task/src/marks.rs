//! What the two ends of a connection tell each other beside the consumer's bytes.
//!
//! A mark is an empty write with immediate data. That needs no key, and keeps its place among the messages. Messages hold
//! the consumer's bytes and nothing else.

use dat_core::{Completion, Op, RemoteMemory, Work};

/// The most bytes in one message under credits.
pub(crate) const CHUNK: usize = 128 << 10;
/// The most messages that a receiver gives credit for, less those that it holds unread.
pub(crate) const WINDOW: u32 = 16;
/// What every receive holds, and so the most that a stream sends at once before its first credit.
pub(crate) const SHORTEST_RECEIVE: usize = 1024;

/// `uD`. The next two bits give the kind, and the rest its value.
const PREFIX: u32 = 0x7544_0000;
const VALUE_BITS: u32 = 14;
const VALUE: u32 = (1 << VALUE_BITS) - 1;
const LONG: u32 = 2 << VALUE_BITS;
const OPEN: u32 = 0x5301;
const END: u32 = 0x5302;

/// On an adapter that has no immediate data, a message of these bytes stands for [`Mark::End`].
pub(crate) const END_MESSAGE: &[u8; 16] = b"uDS\x02\x9b\x4e\xe1\x37\xc8\x05\x7a\xd2\x63\xbf\x1c\x90";

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Mark {
    /// A stream begins.
    Open,
    /// Every byte came before this. A transport reports a peer that disconnects and one that dies alike, so only this
    /// makes an end clean.
    End,
    /// There are receives of [`CHUNK`] bytes for all messages before this number, of which only the low bits travel.
    Credit(u32),
    /// The next so many messages are one.
    Long(u32),
}

impl Mark {
    pub fn work(self) -> Work {
        Work::WriteWithImmediate(RemoteMemory::default(), self.immediate())
    }

    pub fn immediate(self) -> u32 {
        let low = match self {
            Self::Open => OPEN,
            Self::End => END,
            Self::Credit(limit) => limit & VALUE,
            Self::Long(chunks) => LONG | chunks,
        };
        PREFIX | low
    }

    /// Whether an empty write with this immediate data could be taken for a mark.
    pub fn is_reserved(immediate: u32) -> bool {
        immediate >> 16 == PREFIX >> 16
    }

    /// The mark that a message has the form of.
    pub fn of(message: &Completion) -> Option<Self> {
        let immediate = message.immediate.filter(|_| (message.op, message.len) == (Op::ReceiveImmediate, 0))?;
        match immediate ^ PREFIX {
            OPEN => Some(Self::Open),
            END => Some(Self::End),
            low @ ..=VALUE => Some(Self::Credit(low)),
            low if low & !VALUE == LONG => Some(Self::Long(low & VALUE)),
            _ => None,
        }
    }
}

/// The number nearest to `near` that has the low bits of a credit.
pub(crate) fn whole_credit(low: u32, near: u32) -> u32 {
    let unused = u32::BITS - VALUE_BITS;
    near.wrapping_add_signed((low.wrapping_sub(near) << unused).cast_signed() >> unused)
}

/// How far a wrapping count is ahead of another, or 0 if it is behind.
pub(crate) fn lead(count: u32, other: u32) -> u32 {
    count.wrapping_sub(other).cast_signed().max(0).cast_unsigned()
}

/// How far one direction has got.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) enum Phase {
    /// It carries messages.
    #[default]
    Messages,
    Stream,
    Ended,
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_credit_is_understood_across_every_wrap() {
        for near in [0, 5, VALUE - 3, VALUE + 1, u32::MAX - 3] {
            for limit in [-40, -1, 0, 1, 16].map(|step| near.wrapping_add_signed(step)) {
                assert_eq!(whole_credit(limit & VALUE, near), limit);
            }
        }
    }
}
