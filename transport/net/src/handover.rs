//! Giving a provider a socket that is connected already, in place of one that it would dial or accept.
//!
//! A connection by name calls the name itself. If it then went on to a second port, a firewall could stop it, and a load
//! balancer could give it to another server. DAT's calls carry only an address and a qualifier, so the socket waits
//! beside the call, on the caller's thread.

use std::cell::Cell;

use dat_core::provider::fork::CloseOnFork;
use socket2::Socket;

const QUALIFIER: u64 = 0x7544_4154_736f_636b;

thread_local!(static SOCKET: Cell<Option<CloseOnFork<Socket>>> = const { Cell::new(None) });

/// Runs `call` with a qualifier that stands for a non-blocking TCP socket. On tcp and openib, a connect to it sends its
/// request there, and a listener on it takes one request from there. The socket is closed if nothing takes it.
pub fn hand_over<T>(socket: CloseOnFork<Socket>, call: impl FnOnce(u64) -> T) -> T {
    SOCKET.set(Some(socket));
    let result = call(QUALIFIER);
    SOCKET.set(None);
    result
}

/// The socket that a qualifier stands for, within [`hand_over`].
pub fn take_over(qualifier: u64) -> Option<CloseOnFork<Socket>> {
    if qualifier == QUALIFIER { SOCKET.take() } else { None }
}
