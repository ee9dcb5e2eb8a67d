//! Adapter addresses as C sees them: a `sockaddr_in`, a `sockaddr_in6`, or a fabric address in the latter's clothes.

use std::cell::UnsafeCell;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr};

use dat_abi::*;
use dat_core::{Address, FabricAddress};

use crate::arguments::input;
use crate::failure::{Failure, Result};

const INET: u16 = libc::AF_INET as u16;
const INET6: u16 = libc::AF_INET6 as u16;
/// The last byte of a fabric address: the type of its queue pair, UD.
const FABRIC_MARK: u8 = 4;

/// | Bytes | IPv4 | IPv6 | Fabric |
/// |---|---|---|---|
/// | 0, 1 | family | family | IPv6's family |
/// | 2, 3 | port | port | LID |
/// | 4 to 7 | address | flow label | queue pair |
/// | 8 to 23 | | address | GID |
/// | 24 to 27 | | scope | ends in the mark |
pub type SocketBytes = [u8; 28];

/// Lays out an address. One that is not IP has no port.
pub fn encode(address: Address, port: u16) -> SocketBytes {
    let (family, port, word, long, tail) = match address {
        Address::Ip { ip: IpAddr::V4(ip), .. } => (INET, port, ip.octets(), [0; 16], [0; 4]),
        Address::Ip { ip: IpAddr::V6(ip), scope } => (INET6, port, [0; 4], ip.octets(), scope.to_ne_bytes()),
        Address::Fabric(FabricAddress { gid, lid, queue_pair }) => {
            (INET6, lid, queue_pair.to_be_bytes(), gid, [0, 0, 0, FABRIC_MARK])
        }
        _ => return SocketBytes::default(),
    };
    let parts = [&family.to_ne_bytes()[..], &port.to_be_bytes(), &word, &long, &tail];
    parts.concat().try_into().expect("the parts add up to 28 bytes")
}

/// Reads an address, and its port if it has one, for an adapter whose own address is `own`.
///
/// # Safety
/// `pointer` is null or points to a socket address of the family that it declares.
pub unsafe fn decode(pointer: DAT_IA_ADDRESS_PTR, own: Address, position: u32) -> Result<(Address, Option<u16>)> {
    // SAFETY: every socket address starts with 8 bytes or more.
    let [f0, f1, p0, p1, word @ ..] = unsafe { input::<[u8; 8]>(pointer.cast(), position) }?;
    let port = u16::from_be_bytes([p0, p1]);
    match u16::from_ne_bytes([f0, f1]) {
        INET => Ok((IpAddr::from(Ipv4Addr::from(word)).into(), Some(port))),
        INET6 => {
            // SAFETY: an address of this family has 28 bytes.
            let [long @ .., t0, t1, t2, t3] = unsafe { input::<[u8; 20]>(pointer.byte_add(8).cast(), position) }?;
            let queue_pair = u32::from_be_bytes(word);
            Ok(if queue_pair != 0 && (t3 == FABRIC_MARK || matches!(own, Address::Fabric(_))) {
                (Address::Fabric(FabricAddress { gid: long, lid: port, queue_pair }), None)
            } else {
                (
                    Address::Ip { ip: Ipv6Addr::from(long).into(), scope: u32::from_ne_bytes([t0, t1, t2, t3]) },
                    Some(port),
                )
            })
        }
        family => Err(Failure::new(
            DAT_INVALID_ADDRESS,
            DAT_INVALID_ADDRESS_UNSUPPORTED,
            format_args!("address family {family} is neither AF_INET nor AF_INET6"),
        )),
    }
}

/// Reads the address at `pointer` for an adapter whose own address is `own`, unless it is null or of no known family.
///
/// # Safety
/// `pointer` is null or points to a socket address of the family that it declares.
pub unsafe fn read(pointer: DAT_IA_ADDRESS_PTR, own: Address) -> Option<(Address, Option<u16>)> {
    // SAFETY: the caller's promise.
    unsafe { decode(pointer, own, 1) }.ok()
}

/// As [`decode`], for the calls that take their qualifier from the port.
///
/// # Safety
/// As for [`decode`].
pub unsafe fn decode_with_port(pointer: DAT_IA_ADDRESS_PTR, own: Address, position: u32) -> Result<(Address, u16)> {
    // SAFETY: the caller's promise.
    let (address, port) = unsafe { decode(pointer, own, position) }?;
    Ok((address, port.ok_or_else(|| Failure::unsupported("socket addresses on a fabric that has no IP"))?))
}

/// An address that the consumer is given a pointer to. It is aligned as a `sockaddr_storage` is.
#[derive(Default)]
#[repr(C, align(8))]
pub struct StableAddress(UnsafeCell<SocketBytes>);

// SAFETY: through a shared reference, Rust only hands out the pointer.
unsafe impl Sync for StableAddress {}

impl StableAddress {
    pub fn new(address: Address, port: u16) -> Self {
        Self(encode(address, port).into())
    }

    pub fn as_ptr(&self) -> DAT_IA_ADDRESS_PTR {
        self.0.get().cast()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn read_back(bytes: SocketBytes) -> (Address, Option<u16>) {
        // SAFETY: 28 bytes hold an address of any family.
        unsafe { read(bytes.as_ptr().cast_mut().cast(), Address::LOOPBACK) }.unwrap()
    }

    #[test]
    fn every_kind_of_address_survives_a_round_trip() {
        for (text, port) in [("192.0.2.1", Some(80)), ("fe80::1%2", Some(80)), ("fe80::1/3/17", None)] {
            let address = text.parse().unwrap();
            assert_eq!(read_back(encode(address, 80)), (address, port));
        }
    }

    #[test]
    fn a_fabric_address_has_the_layout_of_the_original() {
        let bytes = encode("fe80::1/258/66051".parse().unwrap(), 0);
        assert_eq!((&bytes[..10], &bytes[23..]), (&[10, 0, 1, 2, 0, 1, 2, 3, 0xfe, 0x80][..], &[1, 0, 0, 0, 4][..]));
    }
}
