//! The description of memory that is passed to a peer.

use crate::{Error, Result};

const FORMAT_VERSION: u8 = 1;

/// Memory on a peer. The peer gets this from [`Exposed::remote`](crate::Exposed::remote) or from a bind, and sends it.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
pub struct RemoteMemory {
    /// The first byte's address in the peer.
    pub address: u64,
    /// The length. Operations ignore it: the peer checks them against what it registered.
    pub len: u64,
    /// The key.
    pub key: u32,
}

impl RemoteMemory {
    /// The size of [`to_bytes`](Self::to_bytes). It fits the private data of every provider.
    pub const ENCODED_LEN: usize = 21;

    /// The part that starts `offset` bytes in.
    #[must_use]
    #[inline]
    pub fn at(self, offset: u64) -> Self {
        Self { address: self.address.wrapping_add(offset), len: self.len.saturating_sub(offset), key: self.key }
    }

    /// Encodes it: a version byte (1), then the address, length and key, each big-endian.
    pub fn to_bytes(self) -> [u8; Self::ENCODED_LEN] {
        let mut bytes = [FORMAT_VERSION; Self::ENCODED_LEN];
        bytes[1..9].copy_from_slice(&self.address.to_be_bytes());
        bytes[9..17].copy_from_slice(&self.len.to_be_bytes());
        bytes[17..].copy_from_slice(&self.key.to_be_bytes());
        bytes
    }

    /// Decodes the start of `bytes`. What follows is ignored, since transports pad private data.
    pub fn from_bytes(bytes: &[u8]) -> Result<Self> {
        let number = |field: &[u8]| field.iter().fold(0, |value, byte| value << 8 | u64::from(*byte));
        let invalid = |why| Err(Error::invalid("remote memory description", why));
        match bytes.get(..Self::ENCODED_LEN) {
            Some([FORMAT_VERSION, rest @ ..]) => {
                Ok(Self { address: number(&rest[..8]), len: number(&rest[8..16]), key: number(&rest[16..]) as u32 })
            }
            Some(other) => invalid(format!("its format is version {}, not {FORMAT_VERSION}", other[0])),
            None => invalid(format!("it has {} bytes, not {}", bytes.len(), Self::ENCODED_LEN)),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const MEMORY: RemoteMemory = RemoteMemory { address: 0x0102_0304_0506_0708, len: 0x100, key: 0xa1b2_c3d4 };
    const BYTES: [u8; 21] = [1, 1, 2, 3, 4, 5, 6, 7, 8, 0, 0, 0, 0, 0, 0, 1, 0, 0xa1, 0xb2, 0xc3, 0xd4];

    #[test]
    fn the_format_is_fixed_and_padding_is_ignored() {
        assert_eq!(MEMORY.to_bytes(), BYTES);
        assert_eq!(RemoteMemory::from_bytes(&[&BYTES[..], &[0; 30]].concat()).unwrap(), MEMORY);
    }

    #[test]
    fn short_or_unknown_input_is_named() {
        assert!(RemoteMemory::from_bytes(&BYTES[..20]).unwrap_err().to_string().contains("20 bytes"));
        assert!(RemoteMemory::from_bytes(&[2; 21]).unwrap_err().to_string().contains("version 2"));
    }
}
