//! The private data of a connection that is made by name.

use std::net::{IpAddr, Ipv6Addr, SocketAddr};

use zerocopy::little_endian::{U16, U64};
use zerocopy::{FromBytes, Immutable, IntoBytes, KnownLayout};

/// The last byte is the version.
pub(super) const MAGIC: [u8; 4] = *b"uDN\x01";
/// The RDMA addresses that an offer can hold.
pub(super) const MAX_PLACES: usize = 6;

/// An IP address and a port. An IPv4 address is mapped.
#[derive(Clone, Copy, Default, FromBytes, IntoBytes, Immutable, KnownLayout)]
#[repr(C)]
pub(super) struct Place {
    ip: [u8; 16],
    port: U16,
}

impl From<SocketAddr> for Place {
    fn from(address: SocketAddr) -> Self {
        let ip = match address.ip() {
            IpAddr::V4(ip) => ip.to_ipv6_mapped(),
            IpAddr::V6(ip) => ip,
        };
        Self { ip: ip.octets(), port: address.port().into() }
    }
}

impl From<Place> for SocketAddr {
    fn from(place: Place) -> Self {
        Self::new(Ipv6Addr::from(place.ip).to_canonical(), place.port.get())
    }
}

/// It fits the 56 bytes of a request on cma.
#[derive(Clone, Copy, Default, FromBytes, IntoBytes, Immutable, KnownLayout)]
#[repr(C)]
pub(super) struct Hello {
    pub magic: [u8; 4],
    /// The transports that the client would use.
    pub transports: u8,
    /// From the offer, or 0 before there has been one.
    pub token: U64,
    /// The address that the client called, and from the offer the one that it was seen at.
    pub server: Place,
    pub client: Place,
}

/// An answer's `verdict`.
pub(super) const ACCEPTED: u8 = 1;
pub(super) const OFFER: u8 = 2;
pub(super) const BACKLOG_FULL: u8 = 3;
pub(super) const NO_RESOURCES: u8 = 4;

/// It fits the 144 bytes of a reject on cma.
#[derive(Clone, Copy, Default, FromBytes, IntoBytes, Immutable, KnownLayout)]
#[repr(C)]
pub(super) struct Answer {
    pub magic: [u8; 4],
    pub verdict: u8,
    /// The transports that the server listens on.
    pub transports: u8,
    /// The address that the client was seen at.
    pub client: Place,
}

/// Follows an answer that is an offer, which is made on tcp only.
#[derive(Clone, Copy, Default, FromBytes, IntoBytes, Immutable, KnownLayout)]
#[repr(C)]
pub(super) struct Offer {
    pub token: U64,
    pub shm_qualifier: U64,
    /// Those with port 0 are unused.
    pub rdma: [Place; MAX_PLACES],
}

impl Hello {
    pub fn decode(data: &[u8]) -> Option<Self> {
        Self::read_from_prefix(data).ok().map(|(hello, _)| hello).filter(|hello| hello.magic == MAGIC)
    }
}

impl Answer {
    pub fn decode(data: &[u8]) -> Option<(Self, Option<Offer>)> {
        let (answer, rest) = Self::read_from_prefix(data).ok().filter(|(answer, _)| answer.magic == MAGIC)?;
        let offer = Offer::read_from_prefix(rest).ok().filter(|_| answer.verdict == OFFER);
        Some((answer, offer.map(|(offer, _)| offer)))
    }
}
