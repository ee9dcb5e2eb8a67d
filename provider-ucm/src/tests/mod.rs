//! The connection manager with its real thread, timers and wake-ups, on any system.

mod device;

use std::net::UdpSocket;
use std::time::Duration;

use cm::datagram::Config;
use cm::wire::Op;
use dat_core::ConnChange::{self, Disconnected, Established, NonPeerRejected, PeerRejected, Unreachable};
use dat_core::{Close, ConnEvent, ConnRequest, Endpoint, EndpointConfig, Event, EventQueue, Listener};
use device::Opened;

const PATIENCE: Option<Duration> = Some(Duration::from_secs(30));

/// No timer fires within a test's patience, so only a wake-up can move the thread.
fn untimed() -> Config {
    let mut config = Config::default();
    [config.reply_time, config.ready_time, config.disconnect_time, config.dead_peer_time] =
        [Duration::from_secs(600); 4];
    config
}

fn hasty() -> Config {
    let mut config = untimed();
    [config.reply_time, config.ready_time, config.disconnect_time] = [Duration::from_millis(20); 3];
    config
}

struct End {
    endpoint: Endpoint,
    events: EventQueue,
}

impl End {
    fn on(side: &Opened) -> Self {
        let (zone, events) = (side.adapter.create_zone().unwrap(), side.adapter.create_queue(8).unwrap());
        let mut config = EndpointConfig::new(&zone, &events);
        config.connection_queue = Some(events.clone());
        Self { endpoint: side.adapter.create_endpoint(&config).unwrap(), events }
    }

    #[track_caller]
    fn changes(&self, expected: ConnChange) -> ConnEvent {
        match self.events.wait(PATIENCE).unwrap() {
            Event::Connection(event) if event.change == expected => event,
            other => panic!("{other:?} is not {expected:?}"),
        }
    }
}

struct Pair {
    client: Opened,
    server: Opened,
    listener: Listener,
    requests: EventQueue,
}

impl Pair {
    /// By IP, the adapters also have listening and liveness sockets.
    fn new(config: Config, by_ip: bool) -> Self {
        let [client, server] = [(); 2].map(|()| device::open(config, by_ip));
        let requests = server.adapter.create_queue(256).unwrap();
        Self { listener: server.adapter.listen(None, &requests).unwrap(), client, server, requests }
    }

    fn both_ways(config: Config) -> [Self; 2] {
        [false, true].map(|by_ip| Self::new(config, by_ip))
    }

    fn dial(&self, data: &[u8]) -> End {
        let near = End::on(&self.client);
        near.endpoint.connect(self.server.adapter.address(), self.listener.qualifier(), data, None).unwrap();
        near
    }

    fn request(&self) -> ConnRequest {
        let Ok(Event::Request(request)) = self.requests.wait(PATIENCE) else { panic!("no request came") };
        request
    }

    fn connect(&self) -> [End; 2] {
        let (near, far, request) = (self.dial(b"ask"), End::on(&self.server), self.request());
        assert!(request.private_data().starts_with(b"ask"));
        request.accept(&far.endpoint, b"answer").unwrap();
        assert!(near.changes(Established).private_data.starts_with(b"answer"));
        far.changes(Established);
        [near, far]
    }
}

#[test]
fn either_side_disconnects_with_no_timer() {
    for pair in Pair::both_ways(untimed()) {
        for side in 0..2 {
            let ends = pair.connect();
            ends[side].endpoint.disconnect(Close::Graceful).unwrap();
            ends.iter().for_each(|end| drop(end.changes(Disconnected)));
        }
    }
}

#[test]
fn a_reject_carries_its_data_and_a_freed_listener_refuses() {
    for pair in Pair::both_ways(untimed()) {
        let near = pair.dial(b"");
        pair.request().reject(b"no").unwrap();
        assert!(near.changes(PeerRejected).private_data.starts_with(b"no"));
        pair.listener.free().unwrap();
        pair.dial(b"").changes(NonPeerRejected);
    }
}

#[test]
fn the_sleeping_thread_is_woken_to_repeat_each_lost_message() {
    for pair in Pair::both_ways(hasty()) {
        let lose = |side: &Opened, ops: &[Op]| side.losses.lock().unwrap().extend(ops.repeat(2));
        lose(&pair.client, &[Op::Request, Op::Ready, Op::Disconnect]);
        lose(&pair.server, &[Op::Reply]);
        let [near, far] = pair.connect();
        near.endpoint.disconnect(Close::Abrupt).unwrap();
        far.changes(Disconnected);
        assert!([&pair.client, &pair.server].iter().all(|side| side.losses.lock().unwrap().is_empty()));
        assert!(pair.requests.try_next().unwrap().is_none(), "a repeated request was reported again");
    }
}

#[test]
fn a_request_that_is_always_lost_is_given_up() {
    let mut config = hasty();
    config.transmissions = 3;
    let pair = Pair::new(config, false);
    pair.client.losses.lock().unwrap().extend([Op::Request; 10_000]);
    pair.dial(b"").changes(Unreachable);
}

#[test]
fn a_request_follows_either_sides_queue_pair_to_its_new_number() {
    let (by_ip, by_fabric) = (Pair::new(untimed(), true), Pair::new(untimed(), false));
    let cases =
        [(&by_ip, &by_ip.server), (&by_ip, &by_ip.client), (&by_ip, &by_ip.server), (&by_fabric, &by_fabric.client)];
    for (pair, side) in cases {
        side.failures.lock().unwrap().push(Op::Request);
        pair.connect();
        assert!(side.failures.lock().unwrap().is_empty());
        assert!(pair.requests.try_next().unwrap().is_none(), "a repeated request was reported again");
    }
}

#[test]
fn a_request_that_always_fails_a_queue_pair_is_given_up() {
    for side in 0..2 {
        let pair = Pair::new(untimed(), true);
        [&pair.client, &pair.server][side].failures.lock().unwrap().extend([Op::Request; 10_000]);
        assert!(pair.dial(b"").changes(Unreachable).cause.contains("queue pair keeps failing"));
    }
}

#[test]
fn closing_an_adapter_ends_its_thread_and_its_peers_connections() {
    for pair in Pair::both_ways(untimed()) {
        let [_near, far] = pair.connect();
        pair.client.adapter.close(Close::Abrupt).unwrap();
        far.changes(Disconnected);
        assert_eq!(pair.client.completions.try_recv(), Err(std::sync::mpsc::TryRecvError::Disconnected));
    }
}

#[test]
fn closing_an_adapter_repeats_its_lost_disconnects() {
    // With no liveness socket, only the message can tell the peer.
    let pair = Pair::new(Config { disconnect_time: Duration::from_millis(50), ..untimed() }, false);
    let [_near, far] = pair.connect();
    pair.client.losses.lock().unwrap().extend([Op::Disconnect; 9]);
    pair.client.adapter.close(Close::Abrupt).unwrap();
    far.changes(Disconnected);
}

#[test]
fn a_peer_whose_last_messages_are_lost_is_noticed_by_its_socket() {
    let pair = Pair::new(untimed(), true);
    let [_near, far] = pair.connect();
    pair.client.losses.lock().unwrap().extend([Op::Disconnect; 100]);
    pair.client.adapter.close(Close::Abrupt).unwrap();
    far.changes(Disconnected);
}

#[test]
fn the_thread_serves_its_device_its_datagrams_and_its_sockets_at_once() {
    let (pair, device) = (Pair::new(untimed(), true), UdpSocket::bind("127.0.0.1:0").unwrap());
    let address = (std::net::Ipv4Addr::LOCALHOST, cm::provider::tcp_port(pair.listener.qualifier()).unwrap());
    let mut kept = Vec::new();
    for round in 0..20 {
        device.send_to(&[round], pair.server.device).unwrap();
        let mut socket = std::net::TcpStream::connect(address).unwrap();
        kept.push(pair.connect());
        assert_eq!(pair.server.completions.recv_timeout(PATIENCE.unwrap()), Ok(round));
        socket.set_read_timeout(PATIENCE).unwrap();
        std::io::Read::read_exact(&mut socket, &mut [0; cm::wire::HEADER_LEN]).unwrap();
    }
}
