//! A device whose datagram queue pair is a UDP socket on loopback. Its endpoints connect, and carry no data.

use std::net::{Ipv4Addr, SocketAddr};
use std::sync::atomic::{AtomicU32, Ordering::Relaxed};
use std::sync::{Arc, Mutex, mpsc};

use cm::datagram::Config;
use cm::path::{GidEntry, Link, Mtu, Port};
use cm::provider::{Attempt, CM_QUEUE_PAIR, Path, Paths, Protocol, QueuePair, Site, start_thread};
use cm::wire::{self, Message, Op, PrivateData, Service};
use dat_core::provider::{self, ConnSink, EpConfig, ListenerSink, Poller, ProgressThread};
use dat_core::{Access, Adapter, AdapterOptions, Address, Attributes, DatagramPeer, Error, Result};
use mio::net::UdpSocket;
use mio::{Interest, Token};
use net::Interface;

use crate::io::DatagramPort;
use crate::manager::DatagramManager;

/// The token of a real device's completions.
const DEVICE: Token = Token(0);

/// The messages to lose: each entry takes the next one of its kind.
pub type Losses = Arc<Mutex<Vec<Op>>>;

struct UdpPort {
    socket: UdpSocket,
    losses: Losses,
    failures: Losses,
    thread: ProgressThread,
}

fn takes(losses: &Losses, message: &[u8]) -> bool {
    let (op, mut losses) = (Message::decode(message).unwrap().op, losses.lock().unwrap());
    losses.iter().position(|lost| *lost == op).map(|index| losses.remove(index)).is_some()
}

impl UdpPort {
    fn watch(&mut self) {
        self.thread.registry().register(&mut self.socket, CM_QUEUE_PAIR, Interest::READABLE).unwrap();
    }

    /// Returns whether the queue pair has failed at this message, and has been replaced.
    fn fails_at(&mut self, message: &[u8]) -> bool {
        let fails = takes(&self.failures, message);
        if fails {
            self.socket = bind();
            self.watch();
        }
        fails
    }
}

fn bind() -> UdpSocket {
    UdpSocket::bind((Ipv4Addr::LOCALHOST, 0).into()).unwrap()
}

/// A queue pair's number is its port.
impl DatagramPort for UdpPort {
    fn number(&self) -> u32 {
        self.socket.local_addr().unwrap().port().into()
    }

    fn send(&mut self, _: GidEntry, to: wire::Address, bytes: &[u8]) -> Result<bool> {
        if !takes(&self.losses, bytes) && !self.fails_at(bytes) {
            // Any error is a loss.
            _ = self.socket.send_to(bytes, (Ipv4Addr::LOCALHOST, to.qpn as u16).into());
        }
        Ok(true)
    }

    fn receive(&mut self, deliver: &mut dyn FnMut(wire::Address, &[u8])) -> bool {
        let (mut bytes, gid) = ([0; wire::MAX_LEN], Ipv4Addr::LOCALHOST.to_ipv6_mapped());
        loop {
            match self.socket.recv_from(&mut bytes) {
                Ok((len, _)) if self.fails_at(&bytes[..len]) => {}
                Ok((len, from)) => deliver(wire::Address { lid: 0, gid, qpn: from.port().into() }, &bytes[..len]),
                // Windows reports here that an earlier datagram found no socket.
                Err(error) if error.kind() == std::io::ErrorKind::ConnectionReset => {}
                Err(_) => return false,
            }
        }
    }
}

pub struct Opened {
    pub adapter: Adapter,
    pub losses: Losses,
    /// The messages, sent or received, at which the queue pair fails and gets a new number.
    pub failures: Losses,
    /// A datagram to this address stands for a completion. The thread passes its byte to `completions`.
    pub device: SocketAddr,
    pub completions: mpsc::Receiver<u8>,
}

pub fn open(config: Config, by_ip: bool) -> Opened {
    let (losses, mut events, (completed, completions)) = (Losses::default(), bind(), mpsc::channel());
    let (failures, device) = (Losses::default(), events.local_addr().unwrap());
    let adapter = Adapter::from_provider("udp", &AdapterOptions::default(), |host| {
        let gid = GidEntry { index: 0, gid: Ipv4Addr::LOCALHOST.to_ipv6_mapped(), roce_v2: true, on_interface: true };
        let port = Port::new(Link::Ethernet, vec![gid], None, Mtu::from_code(3).unwrap(), None).unwrap();
        let poller = Poller::new()?;
        let thread = poller.thread();
        let mut datagrams =
            UdpPort { socket: bind(), losses: losses.clone(), failures: failures.clone(), thread: thread.clone() };
        datagrams.watch();
        thread.registry().register(&mut events, DEVICE, Interest::READABLE).unwrap();
        let (paths, dead_peer_time) = (Paths::fixed(port.clone()), config.dead_peer_time);
        let site = Site { port, paths, thread: thread.clone(), dead_peer_time };
        let manager = DatagramManager::new(site, Box::new(datagrams), config, Interface::loopback(), by_ip);
        start_thread(poller, "udapl-udp", manager.clone(), move |ready, now| {
            let mut byte = [0];
            while ready.contains(&DEVICE) && events.recv(&mut byte).is_ok() {
                completed.send(byte[0]).unwrap();
            }
            host.run(now)
        })?;
        Ok(Box::new(Device { manager, thread }))
    });
    Opened { adapter: adapter.unwrap(), losses, failures, device, completions }
}

struct Device {
    manager: Arc<DatagramManager>,
    thread: ProgressThread,
}

// SAFETY: it touches no memory.
unsafe impl provider::Ia for Device {
    fn attributes(&self) -> Attributes {
        let mut attributes = Attributes::new("udp", self.manager.address());
        let limits = &mut attributes.limits;
        [limits.max_request_data, limits.max_accept_data, limits.max_reject_data] = [wire::MAX_PRIVATE_DATA as u32; 3];
        attributes
    }

    fn create_zone(&self) -> Result<Arc<dyn provider::Zone>> {
        Ok(Arc::new(Idle))
    }

    fn create_ep(&self, _: EpConfig<'_>) -> Result<(Arc<dyn provider::Ep>, Box<dyn provider::Qp>)> {
        static NEXT: AtomicU32 = AtomicU32::new(100);
        Ok((
            Arc::new(Endpoint { manager: self.manager.clone(), number: Number(NEXT.fetch_add(1, Relaxed)) }),
            Box::new(Idle),
        ))
    }

    fn listen(&self, qualifier: u64, sink: ListenerSink) -> Result<Box<dyn provider::Listener>> {
        self.manager.listen(qualifier, sink)
    }

    fn wake(&self) {
        self.thread.wake();
    }

    fn close(&self) {
        self.thread.stop();
        self.manager.close();
    }
}

struct Idle;

impl provider::Zone for Idle {
    unsafe fn register(&self, _: *mut u8, _: usize, _: Access) -> Result<Arc<dyn provider::Region>> {
        Err(Error::Unsupported("memory"))
    }
}

impl provider::Qp for Idle {
    fn post_requests(&mut self, _: &mut provider::Rings) -> Result<(), Box<Error>> {
        Err(Error::Unsupported("requests").into())
    }
}

#[derive(Clone, Copy)]
struct Number(u32);

impl QueuePair for Number {
    fn number(&self) -> u32 {
        self.0
    }

    fn service(&self) -> Service {
        Service::Reliable
    }

    fn reads_in(&self) -> u8 {
        0
    }

    fn join(&self, _: &Path) -> Result<Option<DatagramPeer>> {
        Ok(None)
    }
}

struct Endpoint {
    manager: Arc<DatagramManager>,
    number: Number,
}

impl provider::Ep for Endpoint {
    fn connect(&self, address: Address, qualifier: u64, data: &[u8], sink: ConnSink) -> Result<()> {
        let attempt = Attempt::new(Arc::new(self.number), sink);
        self.manager.connect(attempt, address, qualifier, PrivateData::new(data).unwrap())
    }

    fn accept(&self, request: Box<dyn provider::Request>, data: &[u8], sink: ConnSink) {
        self.manager.accept(Attempt::new(Arc::new(self.number), sink), request, PrivateData::new(data).unwrap());
    }

    fn disconnect(&self) {
        self.manager.disconnect(self.number.0);
    }
}
