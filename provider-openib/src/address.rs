//! The IP address that the adapter listens on.

use cm::provider::Paths;
use dat_core::OpenError;
use net::Interface;

/// The variable's interface; else the device's own, on RoCE; else any.
pub fn choose(paths: &Paths) -> Result<Interface, OpenError> {
    if let Some(name) = std::env::var("DAPL_SCM_NETDEV").ok().filter(|name| !name.is_empty()) {
        return Interface::find(&name);
    }
    // A link-local IPv6 address is the last resort, since the original cannot dial one.
    let own = paths.own_address();
    let others = net::addresses()?.into_iter().filter(|address| !address.ip().is_loopback());
    let best = own.clone().into_iter().chain(others).min_by_key(|address| {
        let is_own = own.as_ref() == Some(address);
        (
            address.needs_scope(),
            !is_own,
            address.is_link_local(),
            address.ip().is_ipv6(),
            address.interface().starts_with("ib"),
        )
    });
    best.map_or_else(|| Ok(Interface::loopback()), |address| Interface::from(address).when_ready())
}
