//! Addresses and endpoints for tests.

use std::net::Ipv4Addr;

use udapl_cm_protocol::path::Mtu;
use udapl_cm_protocol::wire::{Address, Offer, PrivateData, Service};

pub const PORT: u16 = 0xb0c0;

/// The queue pair that carries the messages of host number `host`.
pub fn adapter(host: u32) -> Address {
    Address { lid: 0, gid: Ipv4Addr::from_bits(0xc612_0000 + host).to_ipv6_mapped(), qpn: 0x11 }
}

pub fn data(bytes: &[u8]) -> PrivateData {
    PrivateData::new(bytes).unwrap()
}

/// A reliable endpoint on that host.
pub fn offer(host: u32, bytes: &[u8]) -> Offer {
    Offer {
        address: Address { qpn: 0x1234, ..adapter(host) },
        service: Service::Reliable,
        reads_in: 4,
        mtu: Mtu::from_code(3),
        preferred_gid: None,
        data: data(bytes),
    }
}
