//! Setting up a connection: who can be reached, and what is passed with the greetings.

use std::io;
use std::os::fd::{AsFd, BorrowedFd};
use std::sync::Arc;
use std::time::Duration;

use dat_core::provider::{End, Memory};
use dat_core::{Abilities, Address, Attributes, Error, Result};
use mio::Interest;
use rustix::io::Errno;
use soft::sockets::{Answer, Greeting, Medium, Ticket, Verb};

use crate::arena::Arena;
use crate::link::ShmLink;
use crate::peer::Peers;
use crate::segment::Segment;
use crate::socket::Socket;

pub struct SharedMemory {
    arena: Arc<Arena>,
    peers: Peers,
}

impl SharedMemory {
    pub fn new() -> Result<Self> {
        let use_copy_calls = match std::env::var_os("UDAPL_SHM_COPY") {
            Some(choice) if choice == "ring" => false,
            Some(choice) if choice != "auto" => {
                log::warn!("ignoring UDAPL_SHM_COPY={}: it is neither `auto` nor `ring`", choice.display());
                true
            }
            _ => true,
        };
        Ok(Self { arena: Arena::new()?, peers: Peers::new(use_copy_calls) })
    }
}

fn broken(error: Error) -> End {
    End::Broken(error.to_string())
}

fn socket_failed(call: &'static str, error: Errno) -> End {
    if matches!(error, Errno::PIPE | Errno::CONNRESET) { End::Refused } else { broken(Error::os(call, error)) }
}

fn send(socket: &Socket, greeting: &Greeting, files: &[BorrowedFd<'_>]) -> Result<(), End> {
    socket.send(&greeting.encode(), files).map_err(|error| socket_failed("sending a greeting", error))
}

fn is_this_host(address: Address) -> Result<bool> {
    let Some(ip) = address.socket(0).map(|socket| socket.ip().to_canonical()) else {
        return Err(Error::InvalidAddress(format!("shm needs an IP address of this host, not {address}")));
    };
    let interfaces = || if_addrs::get_if_addrs().map_err(|error| Error::os("listing this host's addresses", error));
    Ok(ip.is_loopback() || interfaces()?.iter().any(|interface| interface.ip() == ip))
}

impl Medium for SharedMemory {
    type Listener = Socket;
    type Socket = Socket;
    type Link = ShmLink;

    const INTEREST: Interest = Interest::READABLE;

    fn attributes(&self) -> Attributes {
        let mut attributes = Attributes::new("shm", Address::LOOPBACK);
        attributes.abilities = soft::ABILITIES | Abilities::CROSS_PROCESS;
        attributes
    }

    fn allocate(&self, len: usize) -> Option<Result<Box<dyn Memory>>> {
        self.arena.allocate(len)
    }

    /// A socket's end shows most deaths at once. Ticks find a peer whose forked child has kept the socket open.
    fn tick_period(&self) -> Duration {
        Duration::from_secs(1)
    }

    fn listen(&self, qualifier: u64) -> Result<Socket> {
        Socket::listen(qualifier).map_err(|error| match error {
            Errno::ADDRINUSE => Error::QualifierInUse(qualifier),
            _ => Error::os("listening", error),
        })
    }

    fn accept(&self, listener: &Socket) -> io::Result<(Socket, Address, u64)> {
        Ok((listener.accept()?, Address::LOOPBACK, 0))
    }

    fn dial(&self, address: Address, qualifier: u64) -> Result<Result<Socket, End>> {
        if !is_this_host(address)? {
            return Ok(Err(End::Unreachable(format!("{address} is not this host, and shm reaches no other"))));
        }
        match Socket::connect(qualifier) {
            // Anyone can bind an abstract name, and the request carries this adapter's memory.
            Ok(socket) => Ok(socket.peer_process().map(|_| socket).map_err(End::Unreachable)),
            // A full backlog deserves the same brief retries as a listener that is not there yet.
            Err(Errno::CONNREFUSED | Errno::AGAIN) => Ok(Err(End::NoListener)),
            Err(error) => Err(Error::os("connecting", error)),
        }
    }

    fn send(&self, socket: &mut Socket, greeting: &Greeting) -> Result<(), End> {
        let arena = [self.arena.file.as_fd()];
        send(socket, greeting, if greeting.verb == Verb::Request { &arena } else { &[] })
    }

    fn receive(&self, socket: &mut Socket) -> Result<Option<Greeting>, End> {
        let process = socket.peer_process().map_err(End::Broken)?;
        let mut bytes = [0; Greeting::MAX_LEN];
        let (len, files) = match socket.receive(&mut bytes) {
            Ok((0, _)) => return Err(End::Refused),
            Err(Errno::AGAIN) => return Ok(None),
            received => received.map_err(|error| socket_failed("receiving a greeting", error))?,
        };
        let greeting = Greeting::decode(&bytes[..len]).map_err(End::Broken)?;
        let (greeting, _) = greeting.ok_or_else(|| End::Broken("the peer's greeting is cut short".into()))?;
        let mut files = files.into_iter();
        let mut file = || files.next().ok_or_else(|| End::Broken("the peer's greeting lacks its shared memory".into()));
        if matches!(greeting.verb, Verb::Request | Verb::Accept) {
            socket.peer = Some(self.peers.meet(file()?, process).map_err(broken)?);
        }
        if greeting.verb == Verb::Accept {
            socket.segment = Some(Segment::join(&file()?).map_err(broken)?);
        }
        Ok(Some(greeting))
    }

    fn link(&self, mut socket: Socket, ticket: Ticket, answer: Option<Answer<'_>>) -> Result<ShmLink, End> {
        if let Some(answer) = answer {
            let (segment, file) = Segment::create().map_err(broken)?;
            socket.segment = Some(segment);
            (answer.established)();
            send(&socket, answer.greeting, &[self.arena.file.as_fd(), file.as_fd()])
                .map_err(|end| if end == End::Refused { End::Disconnected } else { end })?;
        }
        let shared = socket.segment.take().zip(socket.peer.take());
        let (segment, peer) = shared.ok_or_else(|| End::Broken("the greetings were not exchanged".into()))?;
        Ok(ShmLink::new(socket, ticket, segment, peer, self.arena.clone()))
    }
}
