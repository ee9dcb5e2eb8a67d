//! Connecting and listening on this host. `tools/lab/test-paths` has the cases that need several hosts, or cards.

use std::future::poll_fn;
use std::io::{self, ErrorKind, Read, Write};
use std::net::{Shutdown, SocketAddr, TcpListener, TcpStream};
use std::sync::mpsc::{Receiver, channel};
use std::time::Duration;

use dat_core::{Endpoint, EndpointConfig, Event, EventQueue, Zone};
#[cfg(target_os = "linux")]
use provider_shm as _;
use provider_tcp as _;
use udapl_connect::{
    Adapters, Connector, Device, Direction, Error, Link, Listener, Options, Prepared, Request, Route, Service, Socket,
    Transport, block_on,
};

const TRANSPORTS: &[Transport] = if cfg!(windows) { &[Transport::Tcp] } else { &[Transport::Shm, Transport::Tcp] };

#[derive(Debug)]
struct End {
    endpoint: Endpoint,
    queue: EventQueue,
    zone: Zone,
    _device: Device,
}

impl Prepared for End {
    fn endpoint(&self) -> &Endpoint {
        &self.endpoint
    }

    fn queue(&self) -> &EventQueue {
        &self.queue
    }

    fn keep(&mut self, event: Event) {
        panic!("{event:?} came with no receive posted");
    }
}

fn make(device: &Device) -> io::Result<End> {
    let (zone, queue) = (device.create_zone().unwrap(), device.create_queue(64).unwrap());
    let endpoint = device.create_endpoint(&EndpointConfig::new(&zone, &queue)).unwrap();
    Ok(End { endpoint, queue, zone, _device: device.clone() })
}

fn anyone() -> Options {
    Options { insecure: true, ..Options::default() }
}

fn only(transport: Transport) -> Options {
    Options { transports: vec![transport], ..anyone() }
}

fn with_secret(secret: &str, options: Options) -> Options {
    Options { secret: Some(secret.into()), insecure: false, ..options }
}

fn connector(service: Service, options: &Options) -> Connector {
    Connector::new(service, options, &Adapters::kept()).unwrap()
}

struct Server {
    listener: Listener,
    accepted: Receiver<(Link<End>, Route)>,
}

impl Server {
    /// It answers a request's data with the same, and refuses `no`.
    fn new(service: Service, options: &Options, name: &str) -> Self {
        let (sender, accepted) = channel();
        let handler = move |request: Request| {
            let sender = sender.clone();
            async move {
                let (data, route) = (request.data.clone(), request.route.clone());
                if data == b"no" {
                    request.refuse("not today");
                } else if let Ok(link) = request.accept(&data, make).await {
                    let _ = sender.send((link, route));
                }
            }
        };
        Self { listener: block_on(connector(service, options).listen(name, handler)).unwrap(), accepted }
    }

    fn name(&self) -> String {
        self.listener.local_addr().to_string()
    }

    fn accept(&self) -> (Link<End>, Route) {
        self.accepted.recv().unwrap()
    }
}

fn connect(service: Service, options: &Options, name: &str) -> Result<(Link<End>, Route), Error> {
    block_on(connector(service, options).connect(name, make))
}

async fn read_byte(socket: &Socket) -> u8 {
    let mut byte = [0];
    let read = poll_fn(|context| socket.poll_io(Direction::Read, context, |mut it| it.read(&mut byte), |_| false));
    assert_eq!(read.await.unwrap(), 1);
    byte[0]
}

fn assert_carries(from: &Link<End>, to: &Link<End>) {
    match (from, to) {
        (Link::Socket(from), Link::Socket(to)) => {
            from.send(b"x").unwrap();
            assert_eq!(block_on(read_byte(to)), b'x');
        }
        (Link::Endpoint(from), Link::Endpoint(to)) => {
            to.endpoint.post_recv(to.zone.buffer(8).unwrap(), 0).unwrap();
            from.endpoint.inject(b"x").unwrap();
            let Event::Completion(done) = to.queue.wait(None).unwrap() else { panic!("the connection has ended") };
            assert_eq!(&*done.buffers[0], b"x");
        }
        _ => panic!("one side has a socket, and the other an endpoint"),
    }
}

#[track_caller]
fn assert_fails<T>(result: Result<T, Error>, kind: ErrorKind, cause: &str) -> Error {
    let Err(error) = result else { panic!("it succeeded") };
    assert!(error.kind() == kind && error.to_string().contains(cause), "{:?}: {error}", error.kind());
    error
}

/// Passes each TCP connection to the next of `servers`, as a load balancer does.
fn balancer(servers: Vec<SocketAddr>) -> String {
    let listener = TcpListener::bind("127.0.0.1:0").unwrap();
    let name = listener.local_addr().unwrap().to_string();
    std::thread::spawn(move || {
        for (client, server) in listener.incoming().flatten().zip(servers.iter().cycle()) {
            let server = TcpStream::connect(server).unwrap();
            for (mut from, mut to) in [(client.try_clone().unwrap(), server.try_clone().unwrap()), (server, client)] {
                std::thread::spawn(move || {
                    let _ = io::copy(&mut from, &mut to);
                    let _ = to.shutdown(Shutdown::Write);
                });
            }
        }
    });
    name
}

#[test]
fn a_stream_gets_a_socket_and_messages_get_an_endpoint_with_the_addresses_of_a_socket() {
    for name in ["127.0.0.1:0", "0.0.0.0:0"] {
        let server = Server::new(Service::Messages, &anyone(), name);
        for service in [Service::Stream, Service::Messages] {
            for &transport in TRANSPORTS {
                let (near, route) = connect(service, &only(transport), &server.name()).unwrap();
                let (far, far_route) = server.accept();
                assert_eq!(matches!(near, Link::Socket(_)), service == Service::Stream);
                assert_eq!((route.transport, route.local, route.peer), (transport, far_route.peer, far_route.local));
                assert_eq!((far_route.transport, far_route.listener), (transport, route.listener));
                assert_carries(&far, &near);
                assert_carries(&near, &far);
            }
        }
    }
}

#[test]
#[cfg_attr(windows, ignore = "it needs shm")]
fn each_transport_that_is_passed_over_has_its_reason() {
    let server = Server::new(Service::Stream, &only(Transport::Tcp), "127.0.0.1:0");
    let why = |options, name: &str| connect(Service::Stream, &options, name).unwrap().1.to_string();
    assert!(why(anyone(), &server.name()).starts_with("tcp (no shm: the server does not offer it; no rdma: "));
    assert_eq!(why(only(Transport::Tcp), &server.name()), "tcp (no shm: not allowed here; no rdma: not allowed here)");
    assert!(why(anyone(), &balancer(vec![server.listener.local_addr()])).contains("port is forwarded"));

    let server = Server::new(Service::Stream, &only(Transport::Shm), "127.0.0.1:0");
    let refused = connect(Service::Stream, &only(Transport::Tcp), &server.name());
    assert_fails(refused, ErrorKind::ConnectionRefused, "no tcp: the server does not offer it");
}

#[test]
#[cfg_attr(windows, ignore = "it needs shm")]
fn an_endpoint_that_cannot_be_made_passes_its_transport_over() {
    let server = Server::new(Service::Messages, &anyone(), "127.0.0.1:0");
    let picky = |device: &Device| match device.transport() {
        Transport::Shm => Err(io::Error::other("no room")),
        _ => make(device),
    };
    let (near, route) = block_on(connector(Service::Messages, &anyone()).connect(&server.name(), picky)).unwrap();
    assert!(route.to_string().starts_with("tcp (no shm: no room"), "{route}");
    assert_carries(&near, &server.accept().0);
}

#[test]
fn every_service_can_require_a_secret() {
    for service in [Service::Stream, Service::Messages] {
        let guarded = Server::new(service, &with_secret("a", anyone()), "127.0.0.1:0");
        let open = Server::new(service, &anyone(), "127.0.0.1:0");
        for &transport in TRANSPORTS {
            let [right, wrong] = ["a", "a\0"].map(|secret| with_secret(secret, only(transport)));
            for (options, server) in [(&wrong, &guarded), (&only(transport), &guarded), (&right, &open)] {
                let error = assert_fails(
                    connect(service, options, &server.name()),
                    ErrorKind::PermissionDenied,
                    "UDAPL_SECRET",
                );
                assert!(error.is_wrong_secret() && server.accepted.try_recv().is_err());
            }
            assert_carries(&connect(service, &right, &guarded.name()).unwrap().0, &guarded.accept().0);
        }
    }
}

#[test]
fn a_connect_through_a_load_balancer_gives_a_working_connection_each_time() {
    let options = with_secret("s", anyone());
    for service in [Service::Stream, Service::Messages, Service::Bulk] {
        let replicas = [(); 2].map(|()| Server::new(service, &options, "127.0.0.1:0"));
        let name = balancer(replicas.iter().map(|it| it.listener.local_addr()).collect());
        for replica in replicas.iter().cycle().take(4) {
            let near = match service {
                Service::Bulk => {
                    let remote = block_on(connector(service, &options).survey(&name)).unwrap();
                    Link::Endpoint(block_on(remote.dial(0, b"", make)).unwrap().0)
                }
                _ => connect(service, &options, &name).unwrap().0,
            };
            assert_carries(&near, &replica.accept().0);
        }
    }
}

#[test]
fn a_path_is_dialled_any_number_of_times_and_only_to_its_own_listener() {
    let server = Server::new(Service::Bulk, &anyone(), "127.0.0.1:0");
    let remote = block_on(connector(Service::Bulk, &anyone()).survey(&server.name())).unwrap();
    let paths = remote.paths();
    assert_eq!(Vec::from_iter(paths.iter().map(|path| &*path.name)), ["tcp 127.0.0.1", "shm"][..TRANSPORTS.len()]);
    for (index, path) in paths.iter().enumerate().cycle().take(6) {
        let (near, answer) = block_on(remote.dial(index, b"rail", make)).unwrap();
        let (far, route) = server.accept();
        assert_eq!((&*answer, route.transport), (&b"rail"[..], path.transport));
        assert_carries(&Link::Endpoint(near), &far);
    }
    let refused = assert_fails(block_on(remote.dial(0, b"no", make)), ErrorKind::ConnectionRefused, "not today");
    assert_eq!(refused.refusal(), Some("not today"));
    assert_fails(block_on(remote.dial(0, &[0; 2049], make)), ErrorKind::InvalidInput, "2048");

    let name = server.name();
    drop(server);
    assert_fails(block_on(remote.dial(0, b"", make)), ErrorKind::ConnectionRefused, "no udapl listener");
    let _successor = Server::new(Service::Bulk, &anyone(), &name);
    assert!(
        assert_fails(block_on(remote.dial(0, b"", make)), ErrorKind::ConnectionRefused, "restart").is_other_listener()
    );
}

#[test]
fn a_call_to_an_offered_address_that_a_stranger_passes_on_is_refused() {
    let server = Server::new(Service::Bulk, &anyone(), "127.0.0.1:0");
    let kind_of_answer = |port: u16| {
        // A probe with no credential or nonce, for any listener, at an address from an offer, which wants an offer.
        let called = [&std::net::Ipv4Addr::LOCALHOST.to_ipv6_mapped().octets()[..], &port.to_le_bytes()].concat();
        let hello = [b"uDC\x01\x01\x2e\0\0\x03", &[0; 25][..], &called, &[1, 1]].concat();
        let (mut socket, mut header) = (TcpStream::connect(server.name()).unwrap(), [0; 8]);
        socket.write_all(&hello).and_then(|()| socket.read_exact(&mut header)).unwrap();
        header[4]
    };
    let (offer, refusal, port) = (4, 7, server.listener.local_addr().port());
    assert_eq!([port, port ^ 1].map(kind_of_answer), [offer, refusal]);
}

#[test]
fn a_connector_that_may_use_only_cards_needs_one() {
    let options = Options { cards: vec!["^*".into()], ..only(Transport::Rdma) };
    assert_fails(
        Connector::new(Service::Bulk, &options, &Adapters::kept()),
        ErrorKind::Unsupported,
        "only rdma is allowed",
    );
}

#[test]
fn given_adapters_carry_the_data() {
    let given = || {
        let open = |host| provider_tcp::open("127.0.0.1", host);
        Options {
            adapters: vec![dat_core::Adapter::from_provider("tcp", &Default::default(), open).unwrap()],
            ..anyone()
        }
    };
    let server = Server::new(Service::Bulk, &given(), "127.0.0.1:0");
    let remote = block_on(connector(Service::Bulk, &given()).survey(&server.name())).unwrap();
    assert_eq!(Vec::from_iter(remote.paths().iter().map(|path| path.carries_data)), [false, true]);
    assert_carries(&Link::Endpoint(block_on(remote.dial(1, b"", make)).unwrap().0), &server.accept().0);
}

#[test]
fn another_kind_of_listener_or_another_version_says_so() {
    let server = Server::new(Service::Bulk, &anyone(), "127.0.0.1:0");
    assert_fails(
        connect(Service::Stream, &anyone(), &server.name()),
        ErrorKind::ConnectionRefused,
        "for bulk transfers",
    );

    let mut newer = TcpStream::connect(server.name()).unwrap();
    newer.write_all(b"uDC\x09\x01\0\0\0").unwrap();
    let mut answer = Vec::new();
    newer.read_to_end(&mut answer).unwrap();
    assert!(answer.starts_with(b"uDC\x01") && String::from_utf8_lossy(&answer).contains("version 9"));

    for (answer, kind, cause) in [
        (&b"uDC\x09\x06\0\0\0"[..], ErrorKind::Unsupported, "version 9"),
        (b"HTTP/1.1 400 Bad Request\r\n", ErrorKind::ConnectionRefused, "not this version's listener"),
        (b"uDC\x01\x06\xff\xff\xff", ErrorKind::ConnectionRefused, "not this version's listener"),
    ] {
        let stranger = TcpListener::bind("127.0.0.1:0").unwrap();
        let name = stranger.local_addr().unwrap().to_string();
        let talker =
            std::thread::spawn(move || stranger.accept().and_then(|(mut it, _)| it.write_all(answer).map(|()| it)));
        assert_fails(connect(Service::Stream, &anyone(), &name), kind, cause);
        talker.join().unwrap().unwrap();
    }
}

#[test]
fn the_timeout_ends_a_connect_that_gets_no_answer_under_any_executor() {
    let silent = TcpListener::bind("127.0.0.1:0").unwrap();
    let name = silent.local_addr().unwrap().to_string();
    let connector = connector(Service::Stream, &Options { timeout: Some(Duration::from_millis(20)), ..anyone() });
    let runtime = tokio::runtime::Builder::new_current_thread().enable_io().build().unwrap();
    for outcome in [
        block_on(connector.connect(&name, make)),
        runtime.block_on(connector.connect(&name, make)),
        runtime.block_on(async { block_on(connector.connect(&name, make)) }),
    ] {
        assert_fails(outcome, ErrorKind::TimedOut, "no answer came within the timeout of 20ms");
    }
}

#[test]
fn a_socket_outlives_the_runtime_that_first_waited_for_it() {
    let server = Server::new(Service::Stream, &anyone(), "127.0.0.1:0");
    let (connector, name) = (connector(Service::Stream, &anyone()), server.name());
    let runtime = tokio::runtime::Builder::new_current_thread().enable_io().build().unwrap();
    let spawned = runtime.spawn(async move { connector.connect(&name, make).await });
    let (near, far) = (runtime.block_on(spawned).unwrap().unwrap().0, server.accept().0);
    assert_carries(&far, &near);
    drop(runtime);
    assert_carries(&far, &near);
}

#[test]
fn callers_that_say_nothing_keep_no_other_out() {
    let server = Server::new(Service::Stream, &anyone(), "127.0.0.1:0");
    let _silent: Vec<_> = (0..50).map(|_| TcpStream::connect(server.name()).unwrap()).collect();
    assert_carries(&connect(Service::Stream, &only(Transport::Tcp), &server.name()).unwrap().0, &server.accept().0);
}

#[test]
fn names_fail_as_they_do_for_sockets() {
    for name in ["", ":7", "127.0.0.1", "127.0.0.1:70000"] {
        assert_fails(connect(Service::Stream, &anyone(), name), ErrorKind::InvalidInput, "is no HOST:PORT");
    }
    let server = Server::new(Service::Stream, &anyone(), "localhost:0");
    let name = format!("localhost:{}", server.listener.local_addr().port());
    connect(Service::Stream, &anyone(), &name).unwrap();
    let second = block_on(connector(Service::Stream, &anyone()).listen(&name, |_| async {}));
    assert_fails(second, ErrorKind::AddrInUse, "is in use");
}
