//! The Unix socket under a connection. Its name is abstract, and only the same user's processes are let in.

use std::io::{self, IoSlice, IoSliceMut};
use std::mem::MaybeUninit;
use std::os::fd::{AsRawFd, BorrowedFd, OwnedFd};
use std::sync::Arc;

use dat_core::provider::fork::CloseOnFork;
use mio::event::Source;
use mio::unix::SourceFd;
use mio::{Interest, Registry, Token};
use rustix::io::Errno;
use rustix::net::{
    self, AddressFamily, RecvAncillaryBuffer, RecvAncillaryMessage, RecvFlags, ReturnFlags, SendAncillaryBuffer,
    SendAncillaryMessage, SendFlags, Shutdown, SocketFlags, SocketType,
};

use crate::name::{check_user, name};
use crate::peer::Peer;
use crate::segment::Segment;

const FLAGS: SocketFlags = SocketFlags::CLOEXEC.union(SocketFlags::NONBLOCK);
const MAX_FILES: usize = 3;

pub struct Socket {
    descriptor: CloseOnFork<OwnedFd>,
    /// What came with the peer's handshake: its arena, and in an accept the connection's segment.
    pub peer: Option<Arc<Peer>>,
    pub segment: Option<Segment>,
}

impl From<CloseOnFork<OwnedFd>> for Socket {
    fn from(descriptor: CloseOnFork<OwnedFd>) -> Self {
        Self { descriptor, peer: None, segment: None }
    }
}

impl Socket {
    fn new() -> Result<Self, Errno> {
        CloseOnFork::open(|| net::socket_with(AddressFamily::UNIX, SocketType::SEQPACKET, FLAGS, None)).map(Self::from)
    }

    pub fn listen(qualifier: u64) -> Result<Self, Errno> {
        let (name, socket) = (name(qualifier)?, Self::new()?);
        net::bind(&*socket.descriptor, &name)?;
        net::listen(&*socket.descriptor, i32::MAX).map(|()| socket)
    }

    pub fn connect(qualifier: u64) -> Result<Self, Errno> {
        let (name, socket) = (name(qualifier)?, Self::new()?);
        net::connect(&*socket.descriptor, &name).map(|()| socket)
    }

    pub fn accept(&self) -> Result<Self, Errno> {
        CloseOnFork::open(|| net::accept_with(&*self.descriptor, FLAGS)).map(Self::from)
    }

    /// The peer's process id, or 0 if it is in another namespace. It fails if the peer is another user's.
    pub fn peer_process(&self) -> Result<libc::pid_t, String> {
        let mut peer = libc::ucred { pid: 0, uid: 0, gid: 0 };
        let mut len = size_of_val(&peer) as libc::socklen_t;
        // SAFETY: the call writes at most `len` bytes to `peer`. rustix's own call cannot express a process id of 0.
        let status = unsafe {
            libc::getsockopt(
                self.descriptor.as_raw_fd(),
                libc::SOL_SOCKET,
                libc::SO_PEERCRED,
                (&raw mut peer).cast(),
                &mut len,
            )
        };
        match status {
            0 => check_user(peer.uid).map(|()| peer.pid),
            _ => Err(format!("cannot identify the peer: {}", io::Error::last_os_error())),
        }
    }

    pub fn send(&self, bytes: &[u8], files: &[BorrowedFd<'_>]) -> Result<(), Errno> {
        let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(MAX_FILES))];
        let mut control = SendAncillaryBuffer::new(&mut space);
        if !files.is_empty() && !control.push(SendAncillaryMessage::ScmRights(files)) {
            return Err(Errno::TOOMANYREFS);
        }
        net::sendmsg(&*self.descriptor, &[IoSlice::new(bytes)], &mut control, SendFlags::NOSIGNAL).map(drop)
    }

    /// Reads one message, which is empty at the socket's end, and the files that came with it.
    pub fn receive(&self, bytes: &mut [u8]) -> Result<(usize, Vec<OwnedFd>), Errno> {
        let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(MAX_FILES))];
        let mut control = RecvAncillaryBuffer::new(&mut space);
        let message =
            net::recvmsg(&*self.descriptor, &mut [IoSliceMut::new(bytes)], &mut control, RecvFlags::CMSG_CLOEXEC)?;
        let files = control.drain().flat_map(|item| match item {
            RecvAncillaryMessage::ScmRights(files) => files.collect(),
            _ => Vec::new(),
        });
        let files = files.collect();
        // This is how the kernel says that it had no descriptor to give.
        if message.flags.contains(ReturnFlags::CTRUNC) { Err(Errno::MFILE) } else { Ok((message.bytes, files)) }
    }

    /// Wakes the peer's thread. A full socket has wake-ups enough, and a closed one is noticed by reading.
    pub fn wake_peer(&self) {
        let _ = net::send(&*self.descriptor, &[0], SendFlags::NOSIGNAL);
    }

    /// Discards some wake-ups. Returns `None` if there are more, and otherwise whether the socket has ended.
    pub fn drain(&self) -> Option<bool> {
        (0..64).find_map(|_| match net::recv(&*self.descriptor, &mut [0; 1], RecvFlags::empty()) {
            Ok((1.., _)) | Err(Errno::INTR) => None,
            Err(Errno::AGAIN) => Some(false),
            _ => Some(true),
        })
    }

    pub fn shut_down(&self) {
        let _ = net::shutdown(&*self.descriptor, Shutdown::Both);
    }
}

impl Drop for Socket {
    fn drop(&mut self) {
        // Closing alone would not reach the peer while a forked child holds a copy.
        self.shut_down();
    }
}

impl Source for Socket {
    fn register(&mut self, registry: &Registry, token: Token, interest: Interest) -> io::Result<()> {
        SourceFd(&self.descriptor.as_raw_fd()).register(registry, token, interest)
    }

    fn reregister(&mut self, registry: &Registry, token: Token, interest: Interest) -> io::Result<()> {
        SourceFd(&self.descriptor.as_raw_fd()).reregister(registry, token, interest)
    }

    fn deregister(&mut self, registry: &Registry) -> io::Result<()> {
        SourceFd(&self.descriptor.as_raw_fd()).deregister(registry)
    }
}
