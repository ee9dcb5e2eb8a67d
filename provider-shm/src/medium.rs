//! Setting up a connection: who can be reached, and what is passed with the handshakes.

use std::io;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::sync::Arc;
use std::time::Duration;

use dat_core::provider::{End, Memory};
use dat_core::{Abilities, Address, Attributes, Error, Result};
use mio::Interest;
use rustix::io::Errno;
use soft::Liveness;
use soft::sockets::{Answer, HandshakeMessage, Medium, ReactorHandle, Verb};

use crate::arena::Arena;
use crate::fencing::Owner;
use crate::identity::{Identity, IdentityPage};
use crate::link::ShmLink;
use crate::peer::Peers;
use crate::process::own_pidfd;
use crate::segment::{self, Segment};
use crate::socket::Socket;

/// The place in a handshake of the segment's version.
const SEGMENT_VERSION_AT: usize = 7;

pub struct SharedMemory {
    owner: Arc<Owner>,
    peers: Peers,
    pidfd: Option<OwnedFd>,
    identity_page: Option<IdentityPage>,
    liveness: Liveness,
}

impl SharedMemory {
    pub fn new(dead_peer_time: Duration) -> Result<Self> {
        let use_copy_calls = match std::env::var_os("UDAPL_SHM_COPY") {
            Some(choice) if choice == "ring" => false,
            Some(choice) if choice != "auto" => {
                log::warn!("ignoring UDAPL_SHM_COPY={}: it is neither `auto` nor `ring`", choice.display());
                true
            }
            _ => true,
        };
        let (owner, peers) = (Owner::new(Arena::new()?), Peers::new(use_copy_calls));
        Ok(Self {
            owner,
            peers,
            pidfd: own_pidfd(),
            identity_page: IdentityPage::new(),
            liveness: Liveness::new(dead_peer_time),
        })
    }

    /// A request or an accept carries the arena, then in an accept the segment, then the pidfd if the kernel has those.
    /// The adapter's identity follows every handshake.
    fn send_handshake(
        &self,
        socket: &Socket,
        handshake: &HandshakeMessage,
        segment: Option<BorrowedFd<'_>>,
    ) -> Result<(), End> {
        let files = [Some(self.owner.arena.file()), segment, self.pidfd.as_ref().map(AsFd::as_fd)];
        let files: Vec<_> = files.into_iter().flatten().filter(|_| carries_memory(handshake)).collect();
        let mut bytes = handshake.encode();
        bytes[SEGMENT_VERSION_AT] = segment::VERSION;
        bytes.extend(self.identity_page.as_ref().map(IdentityPage::identity).unwrap_or_default().encode());
        socket.send(&bytes, &files).map_err(|error| socket_failed("sending a handshake", error))
    }
}

fn broken(error: Error) -> End {
    End::Broken(error.to_string())
}

fn socket_failed(call: &'static str, error: Errno) -> End {
    if matches!(error, Errno::PIPE | Errno::CONNRESET) { End::Refused } else { broken(Error::os(call, error)) }
}

fn carries_memory(handshake: &HandshakeMessage) -> bool {
    matches!(handshake.verb, Verb::Request | Verb::Accept)
}

/// Refuses a peer whose segment has another version. A requester gets its own handshake back with ours in it.
fn check_version(socket: &Socket, handshake: &HandshakeMessage, bytes: &mut [u8]) -> Result<(), End> {
    let (theirs, ours) = (bytes[SEGMENT_VERSION_AT], segment::VERSION);
    if theirs == ours || !carries_memory(handshake) {
        return Ok(());
    }
    if handshake.verb == Verb::Request {
        bytes[SEGMENT_VERSION_AT] = ours;
        // It fails only if the requester has gone.
        let _ = socket.send(bytes, &[]);
    }
    Err(End::Broken(format!("the peer speaks version {theirs} of the shm protocol, and this side {ours}")))
}

fn is_this_host(address: Address) -> Result<bool> {
    let Some(ip) = address.socket(0).map(|socket| socket.ip().to_canonical()) else {
        return Err(Error::InvalidAddress(format!("shm needs an IP address of this host, not {address}")));
    };
    Ok(ip.is_loopback() || net::unsorted_addresses()?.iter().any(|own| own.ip() == ip))
}

// SAFETY: the arena allocates at least the length asked for. A link withdraws its grants and payloads when it is told
// to, and reports a copy that its peer is still making.
unsafe impl Medium for SharedMemory {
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
        self.owner.arena.allocate(len)
    }

    fn tick_period(&self) -> Duration {
        self.liveness.tick_period()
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

    fn send(&self, socket: &mut Socket, handshake: &HandshakeMessage) -> Result<(), End> {
        self.send_handshake(socket, handshake, None)
    }

    fn receive(&self, socket: &mut Socket) -> Result<Option<HandshakeMessage>, End> {
        let process = socket.peer_process().map_err(End::Broken)?;
        let mut bytes = [0; HandshakeMessage::MAX_LEN + Identity::ENCODED_LEN];
        let (len, files) = match socket.receive(&mut bytes) {
            Ok((0, _)) => return Err(End::Refused),
            Err(Errno::AGAIN) => return Ok(None),
            received => received.map_err(|error| socket_failed("receiving a handshake", error))?,
        };
        let handshake = HandshakeMessage::decode(&bytes[..len]).map_err(End::Broken)?;
        let cut_short = || End::Broken("the peer's handshake is cut short".into());
        let (handshake, handshake_len) = handshake.ok_or_else(cut_short)?;
        check_version(socket, &handshake, &mut bytes[..len])?;
        if carries_memory(&handshake) {
            let identity = Identity::decode(&bytes[handshake_len..len]).ok_or_else(cut_short)?;
            let mut files = files.into_iter();
            let mut file =
                || files.next().ok_or_else(|| End::Broken("the peer's handshake lacks its shared memory".into()));
            let arena = file()?;
            if handshake.verb == Verb::Accept {
                socket.segment = Some(Segment::join(&file()?).map_err(broken)?);
            }
            socket.peer = Some(self.peers.meet(arena, identity, process, files.next()).map_err(broken)?);
        }
        Ok(Some(handshake))
    }

    fn link(&self, mut socket: Socket, handle: ReactorHandle, answer: Option<Answer<'_>>) -> Result<ShmLink, End> {
        if let Some(answer) = answer {
            let (segment, file) = Segment::create().map_err(broken)?;
            socket.segment = Some(segment);
            (answer.established)();
            self.send_handshake(&socket, answer.handshake, Some(file.as_fd()))
                .map_err(|end| if end == End::Refused { End::Disconnected } else { end })?;
        }
        let shared = socket.segment.take().zip(socket.peer.take());
        let (segment, peer) = shared.ok_or_else(|| End::Broken("the handshakes were not exchanged".into()))?;
        Ok(ShmLink::new(socket, handle, segment, peer, &self.owner, self.liveness))
    }
}
