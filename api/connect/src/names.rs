//! From a name to its addresses.

use std::io::ErrorKind;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr, ToSocketAddrs};

use crate::{Error, Result, unblock};

const LOOPBACK: [IpAddr; 2] = [IpAddr::V4(Ipv4Addr::LOCALHOST), IpAddr::V6(Ipv6Addr::LOCALHOST)];

/// At least one address. Only a name that needs the resolver takes a thread.
pub(crate) async fn resolve(name: &str) -> Result<Vec<SocketAddr>> {
    if let Ok(addresses) = name.split(',').map(|address| address.parse().map(canonical)).collect() {
        return Ok(addresses);
    }
    let parts = name.rsplit_once(':').and_then(|(host, port)| Some((host.to_owned(), port.parse::<u16>().ok()?)));
    let Some((host, port)) = parts.filter(|(host, _)| !host.is_empty()) else {
        return Err(Error::new(ErrorKind::InvalidInput, format_args!("`{name}` is no HOST:PORT")));
    };
    if host == "localhost" {
        return Ok(LOOPBACK.map(|ip| SocketAddr::new(ip, port)).into());
    }
    let bare = host.trim_start_matches('[').trim_end_matches(']').to_owned();
    let found = unblock(move || (bare, port).to_socket_addrs()).await?;
    let found = found.map_err(|error| Error::new(error.kind(), format_args!("looking up `{host}`: {error}")))?;
    let addresses: Vec<_> = found.map(canonical).collect();
    if addresses.is_empty() {
        return Err(Error::new(ErrorKind::NotFound, format_args!("`{host}` has no address")));
    }
    Ok(addresses)
}

pub(crate) fn canonical(mut address: SocketAddr) -> SocketAddr {
    address.set_ip(address.ip().to_canonical());
    address
}

/// The loopback address of the same family.
pub(crate) fn loopback_like(ip: IpAddr) -> IpAddr {
    LOOPBACK[usize::from(ip.is_ipv6())]
}

/// What a listener binds to if it takes calls to `called`, the most specific first. `::` takes IPv4 calls too.
pub(crate) fn listeners_at(called: SocketAddr) -> impl Iterator<Item = SocketAddr> {
    let wildcards = [IpAddr::V4(Ipv4Addr::UNSPECIFIED), IpAddr::V6(Ipv6Addr::UNSPECIFIED)];
    let covering = wildcards.into_iter().skip(called.is_ipv6().into());
    [called].into_iter().chain(covering.map(move |ip| SocketAddr::new(ip, called.port())))
}
