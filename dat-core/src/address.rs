//! Adapter addresses, and their text form.

use std::fmt;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr, SocketAddrV6};
use std::str::FromStr;

use crate::Error;

/// Where an adapter is. With a qualifier, it names a [listener](crate::Listener).
///
/// It prints as, and parses from, `192.0.2.1`, `2001:db8::1`, `fe80::1%2` or `GID/LID/QPN` (`fe80::1/0/17`).
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
#[non_exhaustive]
pub enum Address {
    /// An IP address.
    Ip {
        /// The address.
        ip: IpAddr,
        /// The interface index of a link-local IPv6 address, else 0.
        scope: u32,
    },
    /// A queue pair on an InfiniBand or RoCE fabric.
    Fabric(FabricAddress),
}

/// The address of a connection manager that runs over the fabric itself.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub struct FabricAddress {
    /// The port's global identifier.
    pub gid: [u8; 16],
    /// The port's local identifier; 0 on RoCE.
    pub lid: u16,
    /// The number of the queue pair that takes connection messages.
    pub queue_pair: u32,
}

impl Address {
    /// 127.0.0.1.
    pub const LOOPBACK: Self = Self::Ip { ip: IpAddr::V4(Ipv4Addr::LOCALHOST), scope: 0 };

    /// The socket address at `port`, if this is an IP address.
    pub fn socket(self, port: u16) -> Option<SocketAddr> {
        match self {
            Self::Ip { ip: IpAddr::V6(ip), scope } => Some(SocketAddrV6::new(ip, port, 0, scope).into()),
            Self::Ip { ip, .. } => Some(SocketAddr::new(ip, port)),
            Self::Fabric(_) => None,
        }
    }
}

impl From<IpAddr> for Address {
    fn from(ip: IpAddr) -> Self {
        Self::Ip { ip, scope: 0 }
    }
}

impl From<SocketAddr> for Address {
    /// Drops the port.
    fn from(socket: SocketAddr) -> Self {
        match socket {
            SocketAddr::V4(_) => socket.ip().into(),
            SocketAddr::V6(v6) => Self::Ip { ip: socket.ip(), scope: v6.scope_id() },
        }
    }
}

impl fmt::Display for Address {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Ip { ip: IpAddr::V6(ip), scope: scope @ 1.. } => write!(f, "{ip}%{scope}"),
            Self::Ip { ip, .. } => ip.fmt(f),
            Self::Fabric(FabricAddress { gid, lid, queue_pair }) => {
                write!(f, "{}/{lid}/{queue_pair}", Ipv6Addr::from(*gid))
            }
        }
    }
}

impl FromStr for Address {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self, Error> {
        parse(text.trim()).ok_or_else(|| {
            Error::InvalidAddress(format!("`{text}` is not an IP address, IPV6%INTERFACE_INDEX or GID/LID/QPN"))
        })
    }
}

fn parse(text: &str) -> Option<Address> {
    if let Some((gid, rest)) = text.split_once('/') {
        let (lid, queue_pair) = rest.split_once('/')?;
        let gid = gid.parse::<Ipv6Addr>().ok()?.octets();
        let queue_pair = queue_pair.parse().ok().filter(|number| *number < 1 << 24)?;
        return Some(Address::Fabric(FabricAddress { gid, lid: lid.parse().ok()?, queue_pair }));
    }
    let bare = text.strip_prefix('[').and_then(|inner| inner.strip_suffix(']')).unwrap_or(text);
    match bare.split_once('%') {
        Some((ip, scope)) => Some(Address::Ip { ip: IpAddr::V6(ip.parse().ok()?), scope: scope.parse().ok()? }),
        None => Some(bare.parse::<IpAddr>().ok()?.into()),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn text_survives_a_round_trip() {
        for text in ["192.0.2.1", "2001:db8::1", "fe80::1%2", "fe80::1/0/17", "::ffff:192.0.2.1/49151/16777215"] {
            assert_eq!(text.parse::<Address>().unwrap().to_string(), text);
        }
        assert_eq!(" [::1]\n".parse::<Address>().unwrap().to_string(), "::1");
    }

    #[test]
    fn bad_text_is_quoted_in_the_error() {
        for text in ["", "host", "192.0.2.1%2", "192.0.2.1:80", "::1/1", "::1/65536/1", "::1/0/16777216"] {
            assert!(text.parse::<Address>().unwrap_err().to_string().contains(&format!("`{text}`")));
        }
    }
}
