//! The `cma` provider: RDMA endpoints that connect by IP address, through the kernel's rdma_cm.
//!
//! It talks to the original uDAPL's `libdaplofa.so.2`. Linking this crate registers the provider; open it as
//! `cma:INTERFACE` or `cma:ADDRESS`. librdmacm and libibverbs are loaded when the first adapter is opened.

mod channel;
mod connections;
mod handshake;
mod id;
mod interface;
mod manager;
mod service;
mod wire;

use dat_core::OpenError;
use dat_core::provider::{Entry, Host, Ia, inventory};
use verbs::{DataPath, Device, Tunables};

use crate::channel::Channel;
use crate::interface::Interface;
use crate::manager::CmaManager;
use crate::service::Lease;

const DEFAULT_MAX_INLINE: u32 = 64;

inventory::submit!(Entry::new("cma", open, discover));

/// Opens an adapter. `parameters` start with an interface, one of its addresses, or this host's name; if they are
/// empty or a wildcard address, the first interface that has an RDMA device is used.
pub fn open(parameters: &str, host: Host) -> Result<Box<dyn Ia>, OpenError> {
    let interface = match parameters.split_whitespace().next().map(Interface::find).transpose()? {
        // A listener on a wildcard would take requests for other devices, which its endpoints cannot accept.
        Some(interface) if !interface.is_wildcard() => interface,
        _ => Interface::find(discover().first().ok_or_else(|| OpenError::BadParameters {
            given: parameters.into(),
            expected: "an interface or address, as in `cma:eth0`; none on this host has an RDMA device".into(),
        })?)?,
    };
    let mut lease = Lease::take(interface.name())?;
    let (anchor, place) = lease.connections().channel()?.locate(&interface)?;
    let device = Device::open(&place.device, place.port, Tunables::from_environment(DEFAULT_MAX_INLINE))?;

    let mut attributes = device.attributes("cma", interface.address().into());
    attributes.limits.max_request_data = wire::MAX_REQUEST_DATA as u32;
    attributes.limits.max_accept_data = wire::MAX_ACCEPT_DATA as u32;
    attributes.limits.max_reject_data = wire::MAX_REJECT_DATA as u32;
    let path = DataPath::new(device, host)?;
    lease.serve(&path, anchor)?;
    Ok(path.clone().into_ia(attributes, CmaManager::new(lease, interface, path.device())))
}

/// The interfaces that are up and have an RDMA device, the default route's first.
pub fn discover() -> Vec<String> {
    // Most hosts have no device, and are spared loading and unloading librdmacm, which a fork can catch half-way.
    if verbs::device_ports().is_ok_and(|ports| ports.is_empty()) {
        return Vec::new();
    }
    let Ok(channel) = Channel::new("") else { return Vec::new() };
    let usable = net::interfaces().into_iter().filter(|interface| channel.locate(interface).is_ok());
    usable.map(|interface| interface.name().into()).collect()
}
