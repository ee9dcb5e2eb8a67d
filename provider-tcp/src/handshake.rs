//! A socket while it connects and exchanges handshakes.

use std::io::{self, ErrorKind, IoSlice, Read};

use dat_core::Error;
use dat_core::provider::End;
use dat_core::provider::fork::CloseOnFork;
use mio::event::Source;
use mio::net::TcpStream;
use mio::{Interest, Registry, Token};
use soft::sockets::{HandshakeMessage, Verb};

use crate::stream::{Socket, is_peer_gone, is_unreachable};

pub struct PendingSocket {
    pub socket: Socket,
    pub unsent: Vec<u8>,
    /// The start of a handshake, or what came behind one.
    pub unread: Vec<u8>,
}

/// What a failed call means for an attempt to connect.
pub fn ending(call: &'static str, error: io::Error) -> End {
    match error.kind() {
        ErrorKind::ConnectionRefused => End::NoListener,
        _ if is_peer_gone(&error) => End::Refused,
        // The second is a firewall's refusal.
        kind if is_unreachable(&error) || kind == ErrorKind::PermissionDenied => End::Unreachable(error.to_string()),
        _ => End::Broken(Error::os(call, error).to_string()),
    }
}

impl PendingSocket {
    pub fn new(socket: CloseOnFork<TcpStream>) -> Self {
        Self { socket: Socket(socket), unsent: Vec::new(), unread: Vec::new() }
    }

    /// Sends a handshake, and keeps what the socket cannot take yet.
    pub fn send(&mut self, handshake: &HandshakeMessage) -> Result<(), End> {
        self.unsent = handshake.encode();
        self.push()
    }

    fn push(&mut self) -> Result<(), End> {
        while !self.unsent.is_empty() {
            match self.socket.send(&[IoSlice::new(&self.unsent)]) {
                Ok(Some(count)) => drop(self.unsent.drain(..count)),
                Ok(None) => break,
                // Windows keeps the cause of a failed connect apart, and says `NotConnected` while one is under way.
                Err(error) => {
                    return match self.socket.0.take_error().unwrap_or_else(Some) {
                        Some(cause) => Err(ending("connecting", cause)),
                        None if error.kind() == ErrorKind::NotConnected => Ok(()),
                        None => Err(ending("sending a handshake", error)),
                    };
                }
            }
        }
        Ok(())
    }

    /// Reads the peer's handshake, if all of it has come.
    pub fn receive(&mut self) -> Result<Option<HandshakeMessage>, End> {
        self.push()?;
        while self.unsent.is_empty() {
            if let Some((handshake, len)) = HandshakeMessage::decode(&self.unread).map_err(End::Broken)? {
                self.unread.drain(..len);
                return if self.is_echo(&handshake) { Err(End::NoListener) } else { Ok(Some(handshake)) };
            }
            let mut bytes = [0; HandshakeMessage::MAX_LEN];
            match (&*self.socket.0).read(&mut bytes) {
                Ok(0) => return Err(End::Refused),
                Ok(count) => self.unread.extend_from_slice(&bytes[..count]),
                Err(error) if error.kind() == ErrorKind::WouldBlock => break,
                Err(error) if error.kind() == ErrorKind::Interrupted => {}
                Err(error) => return Err(ending("receiving a handshake", error)),
            }
        }
        Ok(None)
    }

    /// A socket that dials a vacant local port may be given that very port, and so connect to itself.
    fn is_echo(&self, handshake: &HandshakeMessage) -> bool {
        let Socket(socket) = &self.socket;
        handshake.verb == Verb::Request && socket.local_addr().is_ok_and(|own| socket.peer_addr().ok() == Some(own))
    }
}

impl Source for PendingSocket {
    fn register(&mut self, registry: &Registry, token: Token, interest: Interest) -> io::Result<()> {
        self.socket.0.register(registry, token, interest)
    }

    fn reregister(&mut self, registry: &Registry, token: Token, interest: Interest) -> io::Result<()> {
        self.socket.0.reregister(registry, token, interest)
    }

    fn deregister(&mut self, registry: &Registry) -> io::Result<()> {
        self.socket.0.deregister(registry)
    }
}
