//! Carries the protocol's messages to and from the adapter's queue pair.

use std::time::Instant;

use cm::datagram::{DatagramCm, Id, Transmit};
use cm::path::{GidEntry, Port};
use cm::wire::{Address, Message, Op};
use dat_core::Result;

/// A request whose path fails this often is given up. One failure may be just a lost neighbour look-up.
const PATH_FAILURES: u8 = 2;

/// The queue pair that carries the messages. Its descriptor makes the thread serve it.
pub trait DatagramPort: Send {
    /// The number that peers send to. A failure may change it.
    fn number(&self) -> u32;

    /// Returns `false` if there is no room yet.
    fn send(&mut self, from: GidEntry, to: Address, bytes: &[u8]) -> Result<bool>;

    /// Passes on what has arrived, each with its true sender. Returns `true` if more may be waiting.
    fn receive(&mut self, deliver: &mut dyn FnMut(Address, &[u8])) -> bool;
}

pub struct MessageIo {
    datagrams: Box<dyn DatagramPort>,
    /// A message that found no room.
    held: Option<Transmit>,
    more_to_receive: bool,
}

impl MessageIo {
    pub fn new(datagrams: Box<dyn DatagramPort>) -> MessageIo {
        MessageIo { datagrams, held: None, more_to_receive: false }
    }

    pub fn number(&self) -> u32 {
        self.datagrams.number()
    }

    pub fn is_blocked(&self) -> bool {
        self.held.is_some()
    }

    pub fn has_more(&self) -> bool {
        self.more_to_receive
    }

    pub fn receive(&mut self, port: &Port, protocol: &mut DatagramCm, now: Instant) {
        self.more_to_receive = self.datagrams.receive(&mut |sender, bytes| match Message::decode(bytes) {
            // Believing the message would let anyone end another's connection, or aim our answers at a third host.
            Ok(message) if !port.same_place(message.sender(), sender) => {
                log::debug!("dropped a message from {sender:?} that names {:?} as its sender", message.sender());
            }
            Ok(message) if port.known_as(message.destination.address().gid).is_err() => {
                log::debug!("dropped a message for {:?}, which is not this adapter", message.destination.address());
            }
            Ok(message) => protocol.handle_message(&message, now),
            Err(error) => log::debug!("dropped a message from {sender:?}: {error}"),
        });
    }

    /// Sends all that there is room for, or stops at a request that cannot be sent, and says why.
    pub fn send(&mut self, port: &Port, protocol: &mut DatagramCm, now: Instant) -> Result<(), (Id, String)> {
        while let Some(transmit) = self.held.take().or_else(|| protocol.poll_transmit(now)) {
            match self.send_one(port, &transmit) {
                Ok(true) => {}
                Ok(false) => {
                    self.held = Some(transmit);
                    break;
                }
                Err(cause) => {
                    let cause = format!("cannot send to GID {}: {cause}", transmit.to.gid);
                    let hopeless = transmit.message.op == Op::Request && transmit.message.resends >= PATH_FAILURES - 1;
                    match protocol.owner(&transmit).filter(|_| hopeless) {
                        Some(id) => return Err((id, cause)),
                        None => log::debug!("{cause}"),
                    }
                }
            }
        }
        Ok(())
    }

    fn send_one(&mut self, port: &Port, transmit: &Transmit) -> Result<bool, Box<dyn std::error::Error>> {
        let from = port.known_as(transmit.message.source.address().gid)?;
        port.check_path(from, transmit.to)?;
        Ok(self.datagrams.send(from, transmit.to, &transmit.message.encode())?)
    }
}
