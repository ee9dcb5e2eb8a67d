//! Facts about a port, and the way to a peer's.

use ibverbs_sys::{ibv_ah_attr, ibv_gid, ibv_global_route};

use crate::tunables::Tunables;

/// A port's global identifier. On RoCE v2 it is an IP address, IPv4 ones being mapped.
pub type Gid = [u8; 16];

/// The largest payload of one packet.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
#[non_exhaustive]
pub enum Mtu {
    /// 256 bytes.
    Bytes256 = 1,
    /// 512 bytes.
    Bytes512,
    /// 1024 bytes.
    Bytes1024,
    /// 2048 bytes.
    Bytes2048,
    /// 4096 bytes.
    Bytes4096,
}

impl Mtu {
    pub(crate) const ALL: [Self; 5] =
        [Self::Bytes256, Self::Bytes512, Self::Bytes1024, Self::Bytes2048, Self::Bytes4096];

    /// The MTU that InfiniBand numbers `code`, from 1 to 5.
    pub fn from_code(code: u8) -> Option<Self> {
        Self::ALL.into_iter().find(|mtu| mtu.code() == code)
    }

    /// Its number in InfiniBand's messages.
    pub fn code(self) -> u8 {
        self as u8
    }

    /// Its size.
    pub fn bytes(self) -> u32 {
        128 << self.code()
    }
}

/// A port, as it was when its device was opened.
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub struct Port {
    /// Its number on the device, from 1.
    pub number: u8,
    /// Whether the link is Ethernet (RoCE or iWARP) and not InfiniBand.
    pub ethernet: bool,
    /// Its local identifier; 0 on Ethernet. [`Device::lid`](crate::Device::lid) has the current one.
    pub lid: u16,
    /// Whether every packet needs a global route header, as on a virtual function of an InfiniBand card.
    pub grh_required: bool,
    /// The active MTU, or `DAPL_IB_MTU` if that is less.
    pub mtu: Mtu,
    /// The largest message or RDMA transfer.
    pub max_message: u32,
}

impl Port {
    /// Whether its packets have a global route header. Linux refuses an Ethernet address without one.
    pub fn sends_grh(&self, tunables: &Tunables) -> bool {
        self.ethernet || self.grh_required || tunables.global_routing
    }
}

/// How packets from a GID are framed.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum GidKind {
    /// InfiniBand.
    InfiniBand,
    /// Directly in Ethernet frames.
    RoceV1,
    /// In UDP.
    RoceV2,
}

/// One used entry of a port's GID table.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct GidEntry {
    /// Its place in the table.
    pub index: u8,
    /// The identifier.
    pub gid: Gid,
    /// Its framing.
    pub kind: GidKind,
    /// The network interface that it belongs to, or 0.
    pub interface_index: u32,
}

/// The way to a peer's port.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Route {
    /// The peer's GID. It is used wherever packets have a global route header.
    pub gid: Gid,
    /// The peer's LID. It is used on InfiniBand.
    pub lid: u16,
    /// The entry of the local GID table to send from.
    pub source_index: u8,
}

impl Route {
    pub(crate) fn address_vector(&self, port: &Port, tunables: &Tunables) -> ibv_ah_attr {
        let mut vector =
            ibv_ah_attr { dlid: self.lid, sl: tunables.service_level, port_num: port.number, ..Default::default() };
        if port.sends_grh(tunables) {
            vector.is_global = 1;
            vector.grh = ibv_global_route {
                dgid: ibv_gid { raw: self.gid },
                flow_label: 0,
                sgid_index: self.source_index,
                hop_limit: tunables.hop_limit,
                traffic_class: tunables.traffic_class,
            };
        }
        vector
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn vector(ethernet: bool, grh_required: bool, global_routing: bool) -> ibv_ah_attr {
        let port = Port { number: 2, ethernet, lid: 1, grh_required, mtu: Mtu::Bytes1024, max_message: 1 << 31 };
        let tunables = Tunables { global_routing, service_level: 3, hop_limit: 9, ..Tunables::from_environment(0) };
        Route { gid: [7; 16], lid: 40, source_index: 1 }.address_vector(&port, &tunables)
    }

    #[test]
    fn infiniband_goes_by_lid_alone() {
        let vector = vector(false, false, false);
        assert_eq!((vector.is_global, vector.dlid, vector.sl, vector.port_num), (0, 40, 3, 2));
    }

    #[test]
    fn ethernet_a_ports_demand_and_global_routing_add_a_header() {
        for vector in [vector(true, false, false), vector(false, true, false), vector(false, false, true)] {
            assert_eq!((vector.is_global, vector.grh.sgid_index, vector.grh.hop_limit), (1, 1, 9));
            // SAFETY: every view of a GID is plain bytes.
            assert_eq!(unsafe { vector.grh.dgid.raw }, [7; 16]);
        }
    }

    #[test]
    fn mtu_codes_are_those_of_infiniband() {
        let sizes = [0, 1, 3, 5, 6].map(|code| Mtu::from_code(code).map(Mtu::bytes));
        assert_eq!(sizes, [None, Some(256), Some(1024), Some(4096), None]);
    }
}
