//! The `openib` provider: an RDMA device opened by name and port, which connects through TCP sockets.
//!
//! It talks to the original uDAPL's `scm` provider. Programs reach it through the `udapl` crate, as
//! `openib:DEVICE:PORT`.

#![cfg(unix)]

mod address;
mod links;
mod manager;

use cm::provider::{Parameters, device};
use dat_core::OpenError;
use dat_core::provider::{Entry, Host, Ia, inventory};

const DEFAULT_INLINE: u32 = 200;

/// Opens an adapter. `parameters` is `DEVICE [PORT] [gid=INDEX]`, with blanks or colons between the words.
pub fn open(parameters: &str, host: Host) -> Result<Box<dyn Ia>, OpenError> {
    device::open("openib", &Parameters::parse(parameters, &[])?, DEFAULT_INLINE, host, |site, _| {
        let interface = address::choose(&site.paths)?;
        Ok(manager::SocketManager::new(site, interface))
    })
}

inventory::submit!(Entry::new("openib", open, device::discover));
