//! The check itself as a ucm adapter, on a queue pair of its own.

use std::time::Duration;

use cm::wire::{self, Block, Message, Op, Party, Service};
use dat_core::{Address, ConnChange, Endpoint, Listener};
use verbs::{CmQueuePair, Device, Route, Tunables};

use crate::Outcome;
use crate::side::{DEAD_PEER_TIME, Side, ghost};

const ADAPTER: &str = "ucm:rxe0:1:fabric";

struct Stranger {
    cm_queue_pair: CmQueuePair,
    server: wire::Address,
}

impl Stranger {
    fn new(server: &Side) -> Outcome<Stranger> {
        let Address::Fabric(address) = server.adapter.address() else { return Err("not a fabric address".into()) };
        let device = Device::open("rxe0", 1, Tunables::from_environment(0))?;
        let server = wire::Address { lid: address.lid, gid: address.gid.into(), qpn: address.queue_pair };
        Ok(Stranger { cm_queue_pair: CmQueuePair::new(&device, 64, 1024)?, server })
    }

    fn send(&mut self, bytes: &[u8]) -> Outcome {
        let route = Route { gid: self.server.gid.octets(), lid: 0, source_index: 1 };
        assert!(self.cm_queue_pair.send(&route, self.server.qpn, bytes)?);
        Ok(())
    }

    fn await_op(&mut self, op: Op) -> Outcome<Message> {
        for _ in 0..6000 {
            let mut found = None;
            self.cm_queue_pair
                .receive(|letter| found = found.or(Message::decode(letter.bytes).ok().filter(|it| it.op == op)));
            match found {
                Some(message) => return Ok(message),
                None => std::thread::sleep(Duration::from_millis(10)),
            }
        }
        Err(format!("no {op:?} came").into())
    }

    fn request(&self, listener: &Listener) -> Message {
        Message {
            from: Party { port: 1, qpn: self.cm_queue_pair.number(), record: 1 },
            to: Party { port: listener.qualifier() as u32, qpn: self.server.qpn, record: 0 },
            ..Message::new(Op::Request, &ghost(), Block::new(self.server, Service::Datagram))
        }
    }

    /// Returns the server's endpoint, and the confirmation that was sent.
    fn connect(&mut self, server: &Side, listener: &Listener) -> Outcome<(Endpoint, Message)> {
        let request = self.request(listener);
        self.send(&request.encode())?;
        let endpoint = server.accept()?;
        let reply = self.await_op(Op::Reply)?;
        let ready = Message { op: Op::Ready, to: reply.from, destination: reply.source, ..request };
        self.send(&ready.encode())?;
        server.expect(ConnChange::Established)?;
        Ok((endpoint, ready))
    }
}

pub fn nonsense_and_forgery_disturb_nothing() -> Outcome {
    // The first stranger's endpoint does not exist, and must not be found out during the check.
    let (client, server) = (Side::open(ADAPTER)?, Side::with_dead_peer_time(ADAPTER, Duration::from_secs(3600))?);
    let listener = server.listen(None)?;
    let endpoints = client.connect(&server, &listener)?;
    let (mut honest, mut forger) = (Stranger::new(&server)?, Stranger::new(&server)?);
    let (_endpoint, ready) = honest.connect(&server, &listener)?;

    let request = forger.request(&listener).encode();
    for len in [1, 147, 217, 1024] {
        let mut resized = request.clone();
        resized.resize(len, 0);
        forger.send(&resized)?;
    }
    // The version, the operation, each queue pair, the MTU, the sender's GID and type, and the receiver's GID.
    for offset in [1, 3, 11, 15, 32, 59, 63, 87] {
        let mut changed = request.clone();
        changed[offset] ^= 0x0c;
        forger.send(&changed)?;
    }
    let disconnect = Message { op: Op::Disconnect, ..ready }.encode();
    forger.send(&disconnect)?;
    server.expect_silence()?;

    honest.send(&disconnect)?;
    server.expect(ConnChange::Disconnected)?;
    honest.await_op(Op::Disconnected)?;
    client.send(&server, &endpoints)?;
    client.connect(&server, &listener).map(drop)
}

/// Like an original peer, the stranger does nothing to help.
pub fn a_peer_without_a_liveness_socket_is_found_dead() -> Outcome {
    let server = Side::with_dead_peer_time(ADAPTER, DEAD_PEER_TIME)?;
    let listener = server.listen(None)?;
    let _connection = Stranger::new(&server)?.connect(&server, &listener)?;
    server.expect(ConnChange::Broken).map(drop)
}
