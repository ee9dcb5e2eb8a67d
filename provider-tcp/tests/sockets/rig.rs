//! An adapter under test, and a peer that writes the wire format by hand.

use std::io::{self, Read, Write};
use std::net::TcpStream;
use std::time::Duration;

use dat_core::{
    Adapter, AdapterOptions, Completion, ConnChange, ConnEvent, ConnRequest, Endpoint, EndpointConfig, Event,
    EventQueue, Listener, OpenError, RemoteMemory, Zone,
};

pub const TIME_LIMIT: Duration = Duration::from_secs(30);
pub const PIECE_LEN: usize = 65536;

pub const ACK: u8 = 1;
pub const NOT_READY: u8 = 2;
#[cfg(target_os = "linux")]
pub const RESPONSE: u8 = 5;
pub const SEND: u8 = 6;
pub const WRITE: u8 = 8;
#[cfg(target_os = "linux")]
pub const READ: u8 = 11;
pub const MORE: u8 = 0x80;
pub const CLOSE: u8 = 0x81;
pub const PING: u8 = 0x82;
pub const PONG: u8 = 0x83;

pub fn open(parameters: &str, dead_peer_time: Duration) -> Result<Adapter, OpenError> {
    let mut options = AdapterOptions::default();
    options.dead_peer_time = dead_peer_time;
    Adapter::from_provider("tcp", &options, |host| udapl_provider_tcp::open(parameters, host))
}

/// An endpoint, with one queue for all its events.
pub struct Side {
    pub endpoint: Endpoint,
    pub queue: EventQueue,
}

impl Side {
    pub fn completion(&self) -> Completion {
        match self.queue.wait(Some(TIME_LIMIT)).unwrap() {
            Event::Completion(completion) => completion,
            other => panic!("expected a completion, and got {other:?}"),
        }
    }

    /// The next connection event, past any completions.
    pub fn change(&self) -> ConnEvent {
        loop {
            if let Event::Connection(event) = self.queue.wait(Some(TIME_LIMIT)).unwrap() {
                return event;
            }
        }
    }
}

pub struct Rig {
    pub adapter: Adapter,
    pub zone: Zone,
    pub requests: EventQueue,
    pub listener: Listener,
}

impl Rig {
    /// Its dead-peer time is so long that no heartbeat comes, and nothing that waits for one passes.
    pub fn new() -> Self {
        Self::on("", 100 * TIME_LIMIT)
    }

    pub fn on(parameters: &str, dead_peer_time: Duration) -> Self {
        let adapter = open(parameters, dead_peer_time).unwrap();
        let requests = adapter.create_queue(16).unwrap();
        let listener = adapter.listen(None, &requests).unwrap();
        Self { zone: adapter.create_zone().unwrap(), adapter, requests, listener }
    }

    pub fn side(&self) -> Side {
        let queue = self.adapter.create_queue(256).unwrap();
        let mut config = EndpointConfig::new(&self.zone, &queue);
        config.shape.max_requests = 64;
        Side { endpoint: self.adapter.create_endpoint(&config).unwrap(), queue }
    }

    pub fn request(&self) -> ConnRequest {
        match self.requests.wait(Some(TIME_LIMIT)).unwrap() {
            Event::Request(request) => request,
            other => panic!("expected a request, and got {other:?}"),
        }
    }

    pub fn accept(&self, request: &ConnRequest) -> Side {
        let side = self.side();
        request.accept(&side.endpoint, &[]).unwrap();
        assert_eq!(side.change().change, ConnChange::Established);
        side
    }

    pub fn dial(&self, server: &Rig) -> Side {
        let side = self.side();
        side.endpoint.connect(server.adapter.address(), server.listener.qualifier(), &[], Some(TIME_LIMIT)).unwrap();
        side
    }

    /// This adapter's side of a new connection, and the server's.
    pub fn connect(&self, server: &Rig) -> (Side, Side) {
        let (active, passive) = (self.dial(server), server.accept(&server.request()));
        assert_eq!(active.change().change, ConnChange::Established);
        (active, passive)
    }

    pub fn knock(&self) -> Raw {
        Raw::new(TcpStream::connect(self.adapter.address().socket(self.listener.qualifier() as u16).unwrap()).unwrap())
    }

    pub fn connect_raw(&self) -> (Side, Raw) {
        let mut raw = self.knock();
        raw.write(&handshake(1, self.listener.qualifier()));
        let side = self.accept(&self.request());
        assert_eq!(raw.read(32)[..6], *b"uDAT\x01\x02");
        (side, raw)
    }

    pub fn check_carries(&self, (sender, receiver): &(Side, Side)) {
        receiver.endpoint.post_recv(self.zone.buffer(8).unwrap(), 0).unwrap();
        sender.endpoint.post_send(self.zone.buffer_from(b"alive").unwrap(), 0).unwrap();
        assert_eq!(receiver.completion().buffers.pop().unwrap()[..5], *b"alive");
        assert_eq!(sender.completion().result, Ok(()));
    }
}

pub fn handshake(verb: u8, qualifier: u64) -> Vec<u8> {
    [&b"uDAT\x01"[..], &[verb, 0, 0], &qualifier.to_le_bytes(), &[0; 16]].concat()
}

pub fn short(kind: u8, ack: u32, len: u32) -> Vec<u8> {
    [[kind, 0, 0, 0], ack.to_le_bytes(), len.to_le_bytes()].concat()
}

pub fn long(kind: u8, len: u32, at: RemoteMemory) -> Vec<u8> {
    [&short(kind, 0, len)[..], &at.key.to_le_bytes(), &at.address.to_le_bytes(), &[0; 16]].concat()
}

pub struct Raw(pub TcpStream);

impl Raw {
    pub fn new(socket: TcpStream) -> Self {
        socket.set_read_timeout(Some(TIME_LIMIT)).unwrap();
        socket.set_write_timeout(Some(TIME_LIMIT)).unwrap();
        socket.set_nodelay(true).unwrap();
        Self(socket)
    }

    pub fn write(&mut self, bytes: &[u8]) {
        self.0.write_all(bytes).unwrap();
    }

    pub fn read(&mut self, len: usize) -> Vec<u8> {
        let mut bytes = vec![0; len];
        self.0.read_exact(&mut bytes).unwrap();
        bytes
    }

    /// Reads until the other side closes or resets the socket.
    pub fn await_end(&mut self) {
        if let Err(error) = io::copy(&mut self.0, &mut io::sink()) {
            assert_eq!(error.kind(), io::ErrorKind::ConnectionReset);
        }
    }
}
