//! An in-process DAT fabric for tests, with injected faults and a clock that the test advances.
//!
//! Linking this crate registers the provider under the name `mock`.

mod adapter;
mod clock;
mod connector;
mod fabric;
mod faults;
mod handshake;
mod link;
mod network;
mod pipe;
mod port;
mod retry;
mod wire;

use dat_core::OpenError;
use dat_core::provider::{Entry, Host, Ia, inventory};
pub use fabric::Fabric;
pub use faults::{Message, Mishap};

inventory::submit!(Entry::new("mock", open, || vec![String::new()]));

/// Opens an adapter on the real-time fabric that `parameters` names.
fn open(parameters: &str, host: Host) -> Result<Box<dyn Ia>, OpenError> {
    Ok(adapter::open(&network::Network::named(parameters.trim()), host)?)
}
