//! Nonsense from outside, sent to the sockets on which the case's own adapter listens.

use std::io::{ErrorKind, Read};

use socket2::{SockAddr, Socket, Type};

use super::prelude::*;
use crate::os::{QUIET_SEND, listening_sockets};
use crate::outcome::Stop;

pub(super) const CASES: &[Case] = &[solo!(nonsense_at_a_listening_socket_is_turned_away, FAIL_8)];

pub(super) fn say((address, kind): &(SockAddr, Type), bytes: &[u8]) -> Outcome<Socket> {
    let socket = Socket::new(address.domain(), *kind, None)?;
    socket.connect(address)?;
    socket.set_read_timeout(Some(time_limit()))?;
    if !bytes.is_empty() {
        // The listener may hang up before it has heard everything.
        let _ = socket.send_with_flags(bytes, QUIET_SEND);
    }
    Ok(socket)
}

fn nonsense_at_a_listening_socket_is_turned_away(rig: &Rig) -> Outcome {
    let before = listening_sockets()?;
    let rig = rig.beside(rig.open_adapter(|_| {})?)?;
    let (links, psp) = (rig.loopback()?, rig.psp(4)?);
    let mut sockets = listening_sockets()?;
    sockets.retain(|socket| !before.contains(socket));
    if sockets.is_empty() {
        return Err(Stop::skipped("the provider listens on no socket"));
    }

    let mut lingering = Vec::new();
    for socket in &sockets {
        for bytes in [vec![0; 4096], vec![0xff; 4096], pattern(1, 4096), b"GET / HTTP/1.1\r\n\r\n".repeat(200)] {
            match say(socket, &bytes)?.read_to_end(&mut Vec::new()) {
                Err(error) if error.kind() == ErrorKind::WouldBlock => fail!("a peer that sent nonsense was kept"),
                _ => {}
            }
        }
        // Some say too little and leave, and some stay.
        for len in [0, 1, 7] {
            say(socket, &pattern(2, len))?;
            lingering.push(say(socket, &pattern(3, len))?);
        }
    }
    rig.exchange_between(&links)?;
    let link = rig.link()?;
    link.dial((rig.adapter.address(), psp.listener.qualifier()), b"sense")?;
    check!(psp.request()?.private_data().starts_with(b"sense"), "nonsense became a connection request");
    Ok(())
}
