//! Two hosts on a fabric, each with one endpoint and one queue.

use std::time::Duration;

use dat_core::{
    Adapter, AsyncError, Completion, ConnChange, ConnRequest, DatagramPeer, DtoStatus, Endpoint, EndpointConfig, Event,
    EventQueue, Listener, Zone,
};
use udapl_provider_mock::Fabric;

pub const DEAD_PEER: Duration = Duration::from_secs(30);
/// Longer than anything takes that needs no retry, and shorter than the first retry.
pub const MOMENT: Duration = Duration::from_millis(10);
pub const QUALIFIER: u64 = 7;

pub struct Host {
    pub fabric: Fabric,
    pub adapter: Adapter,
    pub zone: Zone,
    pub queue: EventQueue,
    pub endpoint: Endpoint,
    pub listener: Option<Listener>,
}

impl Host {
    pub fn new(fabric: &Fabric) -> Self {
        let mut options = dat_core::AdapterOptions::default();
        options.dead_peer_time = DEAD_PEER;
        Self::on(fabric, fabric.open_with(&options).unwrap())
    }

    pub fn on(fabric: &Fabric, adapter: Adapter) -> Self {
        let (zone, queue) = (adapter.create_zone().unwrap(), adapter.create_queue(16).unwrap());
        let endpoint = adapter.create_endpoint(&EndpointConfig::new(&zone, &queue)).unwrap();
        Self { fabric: fabric.clone(), adapter, zone, queue, endpoint, listener: None }
    }

    pub fn listening(mut self) -> Self {
        self.listener = Some(self.adapter.listen(QUALIFIER, &self.queue).unwrap());
        self
    }

    pub fn reconfigure(&self, change: impl FnOnce(&mut EndpointConfig)) {
        let mut config = self.endpoint.config().unwrap();
        change(&mut config);
        self.endpoint.modify(&config).unwrap();
    }

    pub fn dial(&self, server: &Host) {
        self.endpoint.connect(server.adapter.address(), QUALIFIER, b"hello", None).unwrap();
    }

    /// Connects, and returns the peer if the endpoints are for datagrams.
    #[track_caller]
    pub fn connect(&self, server: &Host) -> Option<DatagramPeer> {
        self.dial(server);
        server.accept();
        let Event::Connection(event) = self.next() else { panic!("no connection event") };
        assert_eq!((event.change, &*event.private_data), (ConnChange::Established, &b"welcome"[..]));
        assert_eq!(server.change(), ConnChange::Established);
        event.datagram.map(|link| link.peer)
    }

    #[track_caller]
    pub fn accept(&self) {
        self.request().accept(&self.endpoint, b"welcome").unwrap();
    }

    #[track_caller]
    pub fn next(&self) -> Event {
        self.fabric.wait(&self.queue, 4 * DEAD_PEER).unwrap()
    }

    #[track_caller]
    pub fn request(&self) -> ConnRequest {
        match self.next() {
            Event::Request(request) if request.private_data() == b"hello" => request,
            other => panic!("{other:?} is not the request"),
        }
    }

    #[track_caller]
    pub fn change(&self) -> ConnChange {
        match self.next() {
            Event::Connection(event) => event.change,
            other => panic!("{other:?} is no connection event"),
        }
    }

    #[track_caller]
    pub fn completion(&self) -> Completion {
        match self.next() {
            Event::Completion(done) => done,
            other => panic!("{other:?} is no completion"),
        }
    }

    /// The next completion's cookie and result. It must bring its buffer back.
    #[track_caller]
    pub fn outcome(&self) -> (u64, Result<(), DtoStatus>) {
        let done = self.completion();
        assert_eq!(done.buffers.len(), 1);
        (done.cookie, done.result)
    }

    #[track_caller]
    pub fn async_error(&self) -> AsyncError {
        match self.fabric.wait(&self.adapter.async_queue().unwrap(), DEAD_PEER).unwrap() {
            Event::Async(error) => error,
            other => panic!("{other:?} is no async error"),
        }
    }

    pub fn send(&self, bytes: &[u8], cookie: u64) {
        self.endpoint.post_send(self.zone.buffer_from(bytes).unwrap(), cookie).unwrap();
    }

    pub fn receive(&self, cookie: u64) {
        self.endpoint.post_recv(self.zone.buffer(128).unwrap(), cookie).unwrap();
    }

    #[track_caller]
    pub fn assert_empty(&self) {
        let event = self.queue.try_next().unwrap();
        assert!(event.is_none(), "{event:?}");
    }
}

/// A client and a listening server.
pub fn unconnected() -> (Fabric, Host, Host) {
    let fabric = Fabric::new(1);
    let (client, server) = (Host::new(&fabric), Host::new(&fabric).listening());
    (fabric, client, server)
}

pub fn connected() -> (Fabric, Host, Host) {
    let (fabric, client, server) = unconnected();
    client.connect(&server);
    (fabric, client, server)
}

pub fn datagram_pair() -> (Fabric, Host, Host, DatagramPeer) {
    let (fabric, client, server) = unconnected();
    for host in [&client, &server] {
        host.reconfigure(|config| config.shape.datagram = true);
    }
    let peer = client.connect(&server).unwrap();
    (fabric, client, server, peer)
}

#[track_caller]
pub fn assert_carries_data(from: &Host, to: &Host) {
    to.receive(1);
    from.send(b"ping", 2);
    assert_eq!(&*to.completion().buffers[0], b"ping");
    assert_eq!(from.outcome(), (2, Ok(())));
}

/// Shows that no retry or late message causes a further event.
#[track_caller]
pub fn assert_nothing_follows(one: &Host, other: &Host) {
    one.fabric.advance(10 * DEAD_PEER);
    one.assert_empty();
    other.assert_empty();
}

/// Shows that `time` has passed on the clock since `start`, give or take a moment.
#[track_caller]
pub fn assert_took(fabric: &Fabric, start: Duration, time: Duration) {
    let took = fabric.elapsed() - start;
    assert!((time..time + MOMENT).contains(&took), "it took {took:?}, not {time:?}");
}
