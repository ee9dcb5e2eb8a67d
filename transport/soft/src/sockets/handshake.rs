//! The one message that each side sends before frames flow.
//!
//! | Offset | Size | Field, little-endian |
//! |---|---|---|
//! | 0 | 4 | `uDAT` |
//! | 4 | 1 | version: 1 |
//! | 5 | 1 | verb: 1 request, 2 accept, 3 reject, 4 no listener |
//! | 6 | 1 | flags: 1 datagram endpoint, 2 a route exists already |
//! | 7 | 1 | zero on tcp; on shm, the version of the shared segment |
//! | 8 | 8 | qualifier |
//! | 16 | 8 | the sender's adapter id |
//! | 24 | 4 | the sender's queue pair number |
//! | 28 | 4 | the length of the private data that follows, at most 256 |

const MAGIC: &[u8; 4] = b"uDAT";
const VERSION: u8 = 1;
const HEADER_LEN: usize = 32;
const MAX_DATA: usize = 256;
const DATAGRAM: u8 = 1;
const ROUTED: u8 = 2;

/// What a handshake says.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Verb {
    /// Asks to connect.
    Request = 1,
    /// Agrees.
    Accept,
    /// The consumer declines.
    Reject,
    /// The socket serves another qualifier.
    NoListener,
}

/// A connection request, or its answer.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct HandshakeMessage {
    /// What it says.
    pub verb: Verb,
    /// Whether it comes from a datagram endpoint.
    pub datagram: bool,
    /// In an accept for a datagram endpoint: the sender has an earlier route to the requester. If the requester has
    /// it too, it closes this socket in place of making it another.
    pub routed: bool,
    /// The listener that is meant.
    pub qualifier: u64,
    /// The sender's [`Nic::id`](crate::Nic::id).
    pub adapter: u64,
    /// The sender's queue pair.
    pub queue_pair: u32,
    /// The consumer's private data.
    pub private_data: Vec<u8>,
}

impl HandshakeMessage {
    /// The longest encoding.
    pub const MAX_LEN: usize = HEADER_LEN + MAX_DATA;

    pub(super) fn new(verb: Verb, private_data: &[u8]) -> Self {
        let private_data = private_data.to_vec();
        Self { verb, datagram: false, routed: false, qualifier: 0, adapter: 0, queue_pair: 0, private_data }
    }

    /// Its bytes.
    pub fn encode(&self) -> Vec<u8> {
        let flags = (u8::from(self.datagram) * DATAGRAM) | (u8::from(self.routed) * ROUTED);
        let data_len = self.private_data.len() as u32;
        let fields: [&[u8]; 7] = [
            MAGIC,
            &[VERSION, self.verb as u8, flags, 0],
            &self.qualifier.to_le_bytes(),
            &self.adapter.to_le_bytes(),
            &self.queue_pair.to_le_bytes(),
            &data_len.to_le_bytes(),
            &self.private_data,
        ];
        fields.concat()
    }

    /// Reads one from the start of `bytes`, with its length, or `None` if more must come first.
    pub fn decode(bytes: &[u8]) -> Result<Option<(Self, usize)>, String> {
        if !bytes.iter().zip(MAGIC).all(|(byte, magic)| byte == magic) {
            return Err("the peer does not speak this protocol".into());
        }
        if let Some(version) = bytes.get(4).filter(|version| **version != VERSION) {
            return Err(format!("the peer speaks version {version} of the protocol, and this side {VERSION}"));
        }
        let Some(header) = bytes.get(..HEADER_LEN) else { return Ok(None) };
        let number = |at: usize, len| header[at..][..len].iter().rfold(0, |value, byte| value << 8 | u64::from(*byte));
        let verbs = [Verb::Request, Verb::Accept, Verb::Reject, Verb::NoListener];
        let verb = verbs.into_iter().find(|verb| *verb as u8 == header[5]).ok_or("the peer's handshake is unknown")?;
        let data_len = number(28, 4) as usize;
        if data_len > MAX_DATA {
            return Err(format!("the peer's private data has {data_len} bytes, above the limit of {MAX_DATA}"));
        }
        Ok(bytes[HEADER_LEN..].get(..data_len).map(|data| {
            let handshake = Self {
                datagram: header[6] & DATAGRAM != 0,
                routed: header[6] & ROUTED != 0,
                qualifier: number(8, 8),
                adapter: number(16, 8),
                queue_pair: number(24, 4) as u32,
                ..Self::new(verb, data)
            };
            (handshake, HEADER_LEN + data_len)
        }))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn sample() -> HandshakeMessage {
        HandshakeMessage {
            datagram: true,
            qualifier: 0x0102,
            adapter: 7,
            queue_pair: 9,
            ..HandshakeMessage::new(Verb::Accept, b"hi")
        }
    }

    #[test]
    fn the_format_is_fixed() {
        let bytes = b"uDAT\x01\x02\x01\0\x02\x01\0\0\0\0\0\0\x07\0\0\0\0\0\0\0\x09\0\0\0\x02\0\0\0hi";
        assert_eq!(sample().encode(), bytes);
        assert_eq!(HandshakeMessage::decode(&[&bytes[..], b"frames"].concat()), Ok(Some((sample(), bytes.len()))));
    }

    #[test]
    fn every_prefix_asks_for_more() {
        let bytes = sample().encode();
        (0..bytes.len()).for_each(|len| assert_eq!(HandshakeMessage::decode(&bytes[..len]), Ok(None)));
    }

    #[test]
    fn each_fault_is_named() {
        for (at, value, cause) in [(0, b'G', "protocol"), (4, 2, "version 2"), (5, 0, "unknown"), (29, 1, "258 bytes")]
        {
            let mut bytes = sample().encode();
            bytes[at] = value;
            assert!(HandshakeMessage::decode(&bytes).unwrap_err().contains(cause));
        }
    }
}
