//! The records that follow the handshakes. Their version is the handshake's.
//!
//! The requester sends a [`HandshakeMessage`](soft::sockets::HandshakeMessage), and the listener answers with one.
//! After an accept, each side sends records. A header has 12 bytes, or 40 for types 7 to 14.
//!
//! | Offset | Size | Field, little-endian |
//! |---|---|---|
//! | 0 | 1 | The type |
//! | 1 | 1 | In a close frame, the fault; else zero |
//! | 2 | 2 | Zero |
//! | 4, 8, 12 | 4 each | The [`Frame`]'s `ack`, `len` and `key` |
//! | 16, 24, 32 | 8 each | Its `address`, `operand` and `swap` |
//!
//! | Type | Record |
//! |---|---|
//! | 1 to 14 | A frame of that [`Kind`]. 6 to 13 are requests, which are counted from 0 and carried out in order |
//! | 128 | More: the next piece of a payload follows |
//! | 129 | Close: nothing follows. It has a fault and an `ack` |
//! | 130 | Ping: sent after each eighth of the dead-peer time in which nothing came |
//! | 131 | Pong: answers a ping, unless other bytes are on their way |
//!
//! The other fields of types 128 to 131 are zero. The fault is 0 for none, 1 if the next request had no access, 2 if
//! its receive failed, and 3 if the memory of the oldest unanswered read was revoked.
//!
//! A payload travels in pieces of [`PIECE_LEN`] bytes, of which the last may be shorter. The first follows its header,
//! and each other follows a More. Only a close frame may come instead of a More, and it abandons that operation.
//!
//! At most 4,096 reads and atomics are unanswered. An atomic works on its word in the target's byte order. This
//! provider never sends type 10, and a datagram connection carries no requests.

use soft::{CloseFrame, Frame, Kind};

/// The length of every record's header but a [long](LONG_LEN) frame's.
pub const SHORT_LEN: usize = 12;
pub const LONG_LEN: usize = 40;
/// A payload stops for another header after each piece of this size, so that a close frame never waits for its end.
pub const PIECE_LEN: usize = 64 * 1024;

const MORE_TYPE: u8 = 0x80;
const CLOSE_TYPE: u8 = 0x81;
const PING_TYPE: u8 = 0x82;
const PONG_TYPE: u8 = 0x83;

/// What stands between the pieces of a payload.
pub const MORE: [u8; SHORT_LEN] = [MORE_TYPE, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0];

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Record {
    /// The first piece of its payload follows.
    Frame(Frame),
    /// The next piece follows.
    More,
    /// Nothing follows.
    Close(CloseFrame),
    /// Asks for any sign of life.
    Ping,
    Pong,
}

impl Record {
    /// Writes its header at the start of `bytes`, and returns that part.
    #[inline]
    pub fn encode<'a>(&self, bytes: &'a mut [u8; LONG_LEN]) -> &'a [u8] {
        let (kind, fault, ack, len) = match self {
            Self::Frame(frame) => (frame.kind as u8, 0, frame.ack, frame.len),
            Self::More => (MORE_TYPE, 0, 0, 0),
            Self::Close(close_frame) => (CLOSE_TYPE, close_frame.fault_number(), close_frame.ack, 0),
            Self::Ping => (PING_TYPE, 0, 0, 0),
            Self::Pong => (PONG_TYPE, 0, 0, 0),
        };
        bytes[..4].copy_from_slice(&[kind, fault, 0, 0]);
        bytes[4..8].copy_from_slice(&ack.to_le_bytes());
        bytes[8..12].copy_from_slice(&len.to_le_bytes());
        match self {
            Self::Frame(frame) if !frame.kind.is_short() => {
                bytes[12..16].copy_from_slice(&frame.key.to_le_bytes());
                bytes[16..24].copy_from_slice(&frame.address.to_le_bytes());
                bytes[24..32].copy_from_slice(&frame.operand.to_le_bytes());
                bytes[32..].copy_from_slice(&frame.swap.to_le_bytes());
                bytes
            }
            _ => &bytes[..SHORT_LEN],
        }
    }

    /// Reads a header from the start of `bytes`, with its length, or `None` if more must come first.
    #[inline]
    pub fn decode(bytes: &[u8]) -> Result<Option<(Self, usize)>, &'static str> {
        let Some(short) = bytes.first_chunk::<SHORT_LEN>() else { return Ok(None) };
        let (ack, len) = (u32::from_le_bytes(field(short, 4)), u32::from_le_bytes(field(short, 8)));
        let record = match (field(short, 0), ack, len) {
            ([MORE_TYPE, 0, 0, 0], 0, 0) => Self::More,
            ([CLOSE_TYPE, fault @ 0..=3, 0, 0], _, 0) => Self::Close(CloseFrame::from_numbers(ack, fault)),
            ([PING_TYPE, 0, 0, 0], 0, 0) => Self::Ping,
            ([PONG_TYPE, 0, 0, 0], 0, 0) => Self::Pong,
            ([number, 0, 0, 0], ..) => {
                let kind = Kind::from_number(number).ok_or("a record is of no known type")?;
                let frame = Frame { ack, ..Frame::new(kind, len) };
                if !kind.is_short() {
                    return Ok(bytes.first_chunk().map(|long| (Self::Frame(with_long_fields(frame, long)), LONG_LEN)));
                }
                Self::Frame(frame)
            }
            _ => return Err("a record's reserved bytes are not zero"),
        };
        Ok(Some((record, SHORT_LEN)))
    }
}

#[inline]
fn with_long_fields(frame: Frame, header: &[u8; LONG_LEN]) -> Frame {
    let [address, operand, swap] = [16, 24, 32].map(|at| u64::from_le_bytes(field(header, at)));
    Frame { key: u32::from_le_bytes(field(header, 12)), address, operand, swap, ..frame }
}

#[inline]
fn field<const LEN: usize>(header: &[u8], at: usize) -> [u8; LEN] {
    let mut field = [0; LEN];
    field.copy_from_slice(&header[at..][..LEN]);
    field
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_format_is_fixed() {
        let swap = Frame { kind: Kind::CompareSwap, ack: 1, len: 8, key: 2, address: 3, operand: 4, swap: 5 };
        let cases: [(Record, &[u8]); 6] = [
            (Record::Frame(Frame { ack: 0x0102, ..Frame::new(Kind::Send, 7) }), b"\x06\0\0\0\x02\x01\0\0\x07\0\0\0"),
            (
                Record::Frame(swap),
                b"\x0d\0\0\0\x01\0\0\0\x08\0\0\0\x02\0\0\0\x03\0\0\0\0\0\0\0\x04\0\0\0\0\0\0\0\x05\0\0\0\0\0\0\0",
            ),
            (Record::More, &MORE),
            (Record::Close(CloseFrame::from_numbers(9, 1)), b"\x81\x01\0\0\x09\0\0\0\0\0\0\0"),
            (Record::Ping, b"\x82\0\0\0\0\0\0\0\0\0\0\0"),
            (Record::Pong, b"\x83\0\0\0\0\0\0\0\0\0\0\0"),
        ];
        for (record, bytes) in cases {
            assert_eq!(record.encode(&mut [0xff; LONG_LEN]), bytes);
            assert_eq!(Record::decode(&[bytes, b"rest"].concat()), Ok(Some((record, bytes.len()))));
            (0..bytes.len()).for_each(|len| assert_eq!(Record::decode(&bytes[..len]), Ok(None)));
        }
    }
}
