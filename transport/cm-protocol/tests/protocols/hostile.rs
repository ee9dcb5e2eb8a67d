//! What must hold whatever bytes arrive. The property tests and the fuzz targets both run these checks.

use std::collections::HashMap;
use std::iter;
use std::time::{Duration, Instant};

use udapl_cm_protocol::datagram::{self, Config, DatagramCm, Id};
use udapl_cm_protocol::socket::{self, Handshake, Stop};
use udapl_cm_protocol::wire::{self, Block, MAX_LEN, Message, Offer, Op, Service};

use super::fixtures::{PORT, adapter, data, offer};

/// Whatever decodes, encodes to the same message.
pub fn message(bytes: &[u8]) {
    if let Ok(Some(adapter)) = wire::read_handshake(bytes) {
        assert_eq!(wire::read_handshake(&wire::handshake(adapter)), Ok(Some(adapter)));
    }
    if let Ok(message) = Message::decode(bytes) {
        let again = message.encode();
        assert!(again.len() <= bytes.len().min(MAX_LEN));
        assert_eq!(Message::decode(&again), Ok(message));
    }
}

/// Either side of a stream establishes at most once and then finishes, however the stream is split.
pub fn stream(input: &[u8]) {
    let Some((&piece, bytes)) = input.split_first() else { return };
    let socket_message = |op| Message::new(op, &offer(1, b""), Block::socket(([192, 0, 2, 1], 0).into()));
    let deadline = Instant::now();
    for mut side in [Handshake::initiate(&socket_message(Op::Request)), Handshake::respond()] {
        let mut seen = Vec::new();
        for piece in bytes.chunks(usize::from(piece) + 1).map(Some).chain([None]) {
            match piece {
                Some(piece) => side.handle_bytes(piece),
                None => side.handle_stop(Stop::Closed),
            }
            while let Some(event) = side.poll_event() {
                seen.push(match event {
                    socket::Event::Requested(_) => {
                        assert!(side.accept(&socket_message(Op::Reply), deadline));
                        'r'
                    }
                    socket::Event::Replied(_) => {
                        side.confirm();
                        'c'
                    }
                    socket::Event::Established => 'c',
                    socket::Event::Ended(_) => 'e',
                });
            }
        }
        let story: String = seen.into_iter().collect();
        assert!(["e", "ce", "re", "rce", "rc"].contains(&story.as_str()), "{story}");
        assert!(side.is_finished() && side.poll_timeout().is_none());
    }
}

/// Three adapters. The server has a connection to the bystander, and a script plays havoc with the third's messages.
struct Fabric {
    managers: [DatagramCm; 3],
    now: Instant,
    in_flight: Vec<Message>,
    ids: Vec<(usize, Id)>,
    /// For each connection, the last of requested (1), established (2) and ended (3).
    stages: HashMap<(usize, Id), u8>,
}

const SERVER: usize = 0;
const SUSPECT: usize = 1;
const BYSTANDER: usize = 2;

impl Fabric {
    fn connect(&mut self, from: usize, to: usize, service: Service) {
        let offer = Offer { service, ..offer(from as u32, b"hello") };
        if let Ok(id) = self.managers[from].connect(adapter(to as u32), PORT, &offer) {
            self.ids.push((from, id));
        }
    }

    fn deliver(&mut self, message: &Message) {
        let to = (0..3).find(|host| adapter(*host as u32).gid == message.destination.address().gid);
        if let Some(to) = to {
            self.managers[to].handle_message(message, self.now);
        }
    }

    fn serve(&mut self) {
        for (host, manager) in self.managers.iter_mut().enumerate() {
            manager.handle_timeout(self.now);
            while let Some((id, event)) = manager.poll_event() {
                let stage = match event {
                    datagram::Event::Requested { .. } => {
                        self.ids.push((host, id));
                        1
                    }
                    datagram::Event::Replied(_) => {
                        manager.confirm(id, self.now);
                        2
                    }
                    datagram::Event::Established => 2,
                    datagram::Event::Ended(_) => 3,
                };
                assert!(self.stages.insert((host, id), stage) < Some(stage), "{event:?} is repeated or out of order");
            }
            self.in_flight.extend(iter::from_fn(|| manager.poll_transmit(self.now)).map(|transmit| transmit.message));
        }
    }

    fn deliver_all(&mut self) {
        self.serve();
        while let Some(message) = self.in_flight.pop() {
            self.deliver(&message);
            self.serve();
        }
    }

    fn play(&mut self, [action, which, offset, value]: [u8; 4]) {
        let pick = |len: usize| usize::from(which).checked_rem(len);
        let (message, now) = (pick(self.in_flight.len()), self.now);
        let id = pick(self.ids.len()).map(|index| self.ids[index]);
        match (action % 16, message, id) {
            (0, ..) => self.connect(SUSPECT, SERVER, Service::Reliable),
            (1, ..) => self.connect(SERVER, SUSPECT, [Service::Reliable, Service::Datagram][usize::from(value & 1)]),
            (2..=5, Some(index), _) => {
                let message = self.in_flight.swap_remove(index);
                self.deliver(&message);
            }
            (6, Some(index), _) => self.deliver(&{ self.in_flight[index] }),
            (7, Some(index), _) => {
                self.deliver(&Message { op: Op::ALL[usize::from(value % 7)], ..self.in_flight[index] })
            }
            (8, Some(index), _) => {
                let mut bytes = self.in_flight[index].encode();
                let len = bytes.len();
                bytes[usize::from(offset) % len] ^= value;
                // A provider checks the sender against the packet, so nobody can pass for the bystander.
                let honest = |message: &Message| message.sender().gid == self.in_flight[index].sender().gid;
                if let Some(message) = Message::decode(&bytes).ok().filter(honest) {
                    self.deliver(&message);
                }
            }
            (9, Some(index), _) => drop(self.in_flight.swap_remove(index)),
            (10 | 11, _, Some((host, id))) => drop(self.managers[host].accept(id, &offer(host as u32, b"yes"), now)),
            (12, _, Some((host, id))) if value & 1 == 0 => self.managers[host].reject(id, data(b"no"), now),
            (12, _, Some((host, id))) => drop(self.managers[host].handle_data(id, now)),
            (13, _, Some((host, id))) => self.managers[host].close(id, now),
            (14, ..) if value < 32 => self.managers[SERVER].handle_peer_lost(adapter(SUSPECT as u32), now),
            _ => self.now += Duration::from_millis(u64::from(offset) << (value % 10)),
        }
        self.serve();
    }
}

/// Lost, repeated, reordered and damaged messages repeat no event, disturb no other connection and leak no record.
pub fn datagrams(script: &[u8]) {
    let (config, now) = (Config { max_records: 12, backlog: 4, ..Config::default() }, Instant::now());
    let mut managers = [0, 1, 2].map(|host| DatagramCm::new(config, adapter(host), true, host.into(), now));
    managers.iter_mut().for_each(|manager| assert!(manager.listen(PORT)));
    let mut fabric = Fabric { managers, now, in_flight: Vec::new(), ids: Vec::new(), stages: HashMap::new() };

    fabric.connect(BYSTANDER, SERVER, Service::Reliable);
    fabric.deliver_all();
    let innocent = std::mem::take(&mut fabric.ids);
    fabric.managers[SERVER].accept(innocent[1].1, &offer(SERVER as u32, b""), now);
    fabric.deliver_all();

    script.as_chunks().0.iter().for_each(|step| fabric.play(*step));
    assert!(innocent.iter().all(|id| fabric.stages[id] == 2), "the bystander's connection was disturbed");

    for (host, id) in fabric.ids.iter().chain(&innocent) {
        fabric.managers[*host].close(*id, fabric.now);
    }
    fabric.serve();
    while let Some(next) = fabric.managers.iter().filter_map(|manager| manager.poll_timeout(fabric.now)).min() {
        fabric.now = fabric.now.max(next);
        fabric.serve();
    }
    assert_eq!(fabric.managers.map(|manager| manager.load().entries), [0; 3]);
}
