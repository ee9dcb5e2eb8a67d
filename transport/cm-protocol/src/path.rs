//! Which GID, LID and MTU reach a peer.

use std::net::Ipv6Addr;

use crate::wire::{Address, Offer};

/// RoCE has no LIDs, and devices ignore that field. So in the socket protocol, this value there says that the sender's
/// best GID is RoCE v1.
const ROCE_V1_MARK: u16 = 1;

/// A path MTU: 256, 512, 1024, 2048 or 4096 bytes.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Mtu(u8);

impl Mtu {
    /// What the original takes a peer to mean by sending none.
    const UNSTATED: Mtu = Mtu(4);

    /// From the code that verbs and the wire share, 1 to 5.
    pub fn from_code(code: u8) -> Option<Mtu> {
        (1..=5).contains(&code).then_some(Mtu(code))
    }

    /// The code that verbs and the wire share.
    pub fn code(self) -> u8 {
        self.0
    }
}

/// An entry in a port's GID table.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct GidEntry {
    /// Its place in the table.
    pub index: u8,
    /// Its value.
    pub gid: Ipv6Addr,
    /// Whether it sends RoCE v2, which routers forward.
    pub roce_v2: bool,
    /// Whether the network interface holds the address. GID 0 is made from the MAC address even if it does not.
    pub on_interface: bool,
}

/// Who can talk to a GID: only another of the same class. The better class comes first.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Class {
    Ipv4,
    Ipv6,
    LinkLocal,
}

fn class(gid: Ipv6Addr) -> Class {
    match gid.to_ipv4_mapped() {
        Some(_) => Class::Ipv4,
        None if gid.is_unicast_link_local() => Class::LinkLocal,
        None => Class::Ipv6,
    }
}

/// How a port addresses its packets.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Link {
    /// By GID.
    Ethernet,
    /// By LID.
    InfiniBand {
        /// The port's LID.
        lid: u16,
        /// Whether packets carry GIDs too, for routers.
        global: bool,
    },
}

/// Why there is no path.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
#[allow(missing_docs)] // The messages say it.
pub enum PathError {
    #[error("the port has no GID; give its network interface an address")]
    NoGid,
    #[error("the port has no GID at index {0}; `ibv_devinfo -v` lists them")]
    NoSuchIndex(u8),
    #[error("no GID of this port is of the same IP family and scope as the peer's, {0}")]
    NoCommonFamily(Ipv6Addr),
    #[error("{0} is not a GID of this port")]
    NotOurs(Ipv6Addr),
    #[error("the peer's GID {0} is not the address of one host")]
    BadGid(Ipv6Addr),
    #[error("the peer's LID {0:#x} is not the address of one InfiniBand port")]
    BadLid(u16),
    #[error("the peer uses RoCE v1, and this port offers {0} only as RoCE v2")]
    NoRoceV1(Ipv6Addr),
}

/// A local port, and the choices that follow from it.
#[derive(Clone, Debug)]
pub struct Port {
    link: Link,
    /// The GIDs that may be used, best first. Never empty.
    gids: Vec<GidEntry>,
    mtu: Mtu,
    mtu_is_set: bool,
}

impl Port {
    /// `only_gid` and `wanted_mtu` are the user's overrides.
    pub fn new(
        link: Link,
        mut gids: Vec<GidEntry>,
        only_gid: Option<u8>,
        active_mtu: Mtu,
        wanted_mtu: Option<Mtu>,
    ) -> Result<Port, PathError> {
        gids.retain(|entry| !entry.gid.is_unspecified() && only_gid.is_none_or(|index| index == entry.index));
        match link {
            Link::Ethernet => gids.sort_by_key(|it| (!it.on_interface, !it.roce_v2, class(it.gid), it.index)),
            Link::InfiniBand { .. } => gids.sort_by_key(|entry| entry.index),
        }
        if gids.is_empty() {
            return Err(only_gid.map_or(PathError::NoGid, PathError::NoSuchIndex));
        }
        let mtu = wanted_mtu.map_or(active_mtu, |wanted| wanted.min(active_mtu));
        Ok(Port { link, gids, mtu, mtu_is_set: wanted_mtu.is_some() })
    }

    /// The same port, with the GIDs of least `rank` first. On InfiniBand the order stays, as peers know GID 0 alone.
    pub fn preferring<K: Ord>(mut self, rank: impl Fn(&GidEntry) -> K) -> Port {
        if self.link == Link::Ethernet {
            self.gids.sort_by_key(|entry| (!entry.on_interface, rank(entry)));
        }
        self
    }

    /// How the port addresses its packets.
    pub fn link(&self) -> Link {
        self.link
    }

    /// Whether a GID tells peers apart. Otherwise the LID does, and a peer's GID may be unknown.
    pub fn routes_by_gid(&self) -> bool {
        !matches!(self.link, Link::InfiniBand { global: false, .. })
    }

    /// The GIDs that may be used, best first.
    pub fn gids(&self) -> &[GidEntry] {
        &self.gids
    }

    /// The GID to be known by.
    pub fn best(&self) -> GidEntry {
        self.gids[0]
    }

    /// The address of a local queue pair.
    pub fn address(&self, local: GidEntry, qpn: u32) -> Address {
        let lid = match self.link {
            Link::Ethernet => 0,
            Link::InfiniBand { lid, .. } => lid,
        };
        Address { lid, gid: local.gid, qpn }
    }

    /// The MTU to offer. It never exceeds the active one.
    pub fn mtu(&self) -> Mtu {
        self.mtu
    }

    /// The MTU of the path to a peer that offered `theirs`.
    pub fn path_mtu(&self, theirs: Option<Mtu>) -> Mtu {
        let unstated = if self.mtu_is_set { self.mtu } else { Mtu::UNSTATED };
        theirs.unwrap_or(unstated).min(self.mtu)
    }

    /// The best GID that can talk to `peer`.
    pub fn towards(&self, peer: Ipv6Addr) -> Result<GidEntry, PathError> {
        self.find(|entry| class(entry.gid) == class(peer)).ok_or(PathError::NoCommonFamily(peer))
    }

    /// The best entry for a GID that a peer already knows us by.
    pub fn known_as(&self, gid: Ipv6Addr) -> Result<GidEntry, PathError> {
        self.find(|entry| entry.gid == gid).ok_or(PathError::NotOurs(gid))
    }

    fn find(&self, suits: impl Fn(&GidEntry) -> bool) -> Option<GidEntry> {
        match self.link {
            Link::Ethernet => self.gids.iter().copied().find(suits),
            Link::InfiniBand { .. } => Some(self.best()),
        }
    }

    /// GID 0, the only one that the original uses, if it can carry traffic.
    fn zeroth(&self) -> Option<GidEntry> {
        self.gids.iter().copied().find(|entry| entry.index == 0 && entry.on_interface)
    }

    /// The two GIDs of a socket request: one that the original can answer, and the one to prefer.
    pub fn to_offer(&self) -> (GidEntry, Option<GidEntry>) {
        match self.link {
            Link::Ethernet => (self.zeroth().unwrap_or(self.best()), Some(self.best())),
            Link::InfiniBand { .. } => (self.best(), None),
        }
    }

    /// Picks among the GIDs of a socket request: ours, and the requester's preferred one if that is taken.
    pub fn to_answer(&self, request: &Offer) -> Result<(GidEntry, Option<Ipv6Addr>), PathError> {
        if let Some(preferred) = request.preferred_gid
            && let Ok(local) = self.towards(preferred)
        {
            return Ok((local, Some(preferred)));
        }
        // GID 0 may be RoCE v1 where its twin is v2, and then only GID 0 can talk to the requester's.
        let theirs = request.address.gid;
        let zeroth = self.zeroth().filter(|entry| class(entry.gid) == class(theirs));
        Ok((zeroth.map_or_else(|| self.towards(theirs), Ok)?, None))
    }

    /// Marks a socket request or reply in which `local`, the preferred GID, is RoCE v1.
    pub fn state_version(&self, local: GidEntry, mut offer: Offer) -> Offer {
        if self.link == Link::Ethernet && !local.roce_v2 && offer.preferred_gid.is_some() {
            offer.address.lid = ROCE_V1_MARK;
        }
        offer
    }

    /// `local`, or its RoCE v1 twin if the peer's socket request or reply is marked. The two versions do not mix.
    pub fn match_version(&self, local: GidEntry, theirs: &Offer) -> Result<GidEntry, PathError> {
        if self.link != Link::Ethernet || theirs.address.lid != ROCE_V1_MARK || !local.roce_v2 {
            return Ok(local);
        }
        self.find(|entry| entry.gid == local.gid && !entry.roce_v2).ok_or(PathError::NoRoceV1(local.gid))
    }

    /// Checks that packets from `local` can be addressed to `peer`.
    pub fn check_path(&self, local: GidEntry, peer: Address) -> Result<(), PathError> {
        const UNICAST_LIDS: std::ops::RangeInclusive<u16> = 1..=0xbfff;
        let ip = peer.gid.to_canonical();
        match self.link {
            Link::InfiniBand { .. } if !UNICAST_LIDS.contains(&peer.lid) => Err(PathError::BadLid(peer.lid)),
            _ if self.routes_by_gid() && (ip.is_unspecified() || ip.is_multicast()) => Err(PathError::BadGid(peer.gid)),
            Link::Ethernet if class(local.gid) != class(peer.gid) => Err(PathError::NoCommonFamily(peer.gid)),
            _ => Ok(()),
        }
    }

    /// Whether two addresses name one queue pair, going by the parts that this link routes on.
    pub fn same_place(&self, one: Address, other: Address) -> bool {
        one.qpn == other.qpn && if self.routes_by_gid() { one.gid == other.gid } else { one.lid == other.lid }
    }
}
