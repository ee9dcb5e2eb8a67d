//! An in-process DAT fabric for tests, with injected faults and a clock that the test advances.
//!
//! Adapters that are opened as `mock` or `mock:NAME` run in real time, so unchanged programs work on them.
//! [`Fabric::named`] gives a test their faults. [`Fabric::new`] makes a fabric with no thread, which repeats itself
//! from a seed and on which a timeout of minutes takes no time.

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
