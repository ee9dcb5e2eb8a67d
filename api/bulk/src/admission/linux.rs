//! A mailbox is a Unix socket with an abstract name. Only its own network namespace reaches it, and the kernel tells each
//! end the other's user.

use std::io::{self, Read};
use std::os::fd::AsRawFd;

use dat_core::provider::fork::CloseOnFork;
use socket2::{Domain, SockAddr, Socket, Type};

const BACKLOG: i32 = 128;
const LONGEST_LINE: usize = 256;

pub(super) struct Mailbox(CloseOnFork<Socket>);

fn socket_and_address(name: &str) -> io::Result<(Socket, SockAddr)> {
    Ok((Socket::new(Domain::UNIX, Type::STREAM.nonblocking(), None)?, SockAddr::unix(format!("\0{name}"))?))
}

/// A user namespace shows all the users that it does not map as one, the overflow user.
fn names_one_user(uid: libc::uid_t) -> bool {
    let read = |path| std::fs::read_to_string(path).unwrap_or_default();
    uid != read("/proc/sys/kernel/overflowuid").trim().parse().unwrap_or(65534)
        || read("/proc/self/uid_map").split_whitespace().eq(["0", "0", "4294967295"])
}

fn is_same_user(socket: &Socket) -> bool {
    let (mut peer, mut len) = (libc::ucred { pid: 0, uid: 0, gid: 0 }, size_of::<libc::ucred>() as libc::socklen_t);
    // SAFETY: `peer` has `len` bytes, and is what this option gives.
    let status = unsafe {
        libc::getsockopt(socket.as_raw_fd(), libc::SOL_SOCKET, libc::SO_PEERCRED, (&raw mut peer).cast(), &mut len)
    };
    // SAFETY: it has no argument, and cannot fail.
    let own = unsafe { libc::geteuid() };
    status == 0 && peer.uid == own && (peer.pid as u32 == std::process::id() || names_one_user(own))
}

impl Mailbox {
    pub fn open(name: &str) -> io::Result<Self> {
        let (socket, address) = CloseOnFork::open_with(|| socket_and_address(name))?;
        socket.bind(&address)?;
        socket.listen(BACKLOG)?;
        Ok(Self(socket))
    }

    /// What this user has left so far.
    pub fn lines(&self) -> Vec<String> {
        let read = |mut socket: Socket| {
            let mut bytes = [0; LONGEST_LINE];
            let len = socket.set_nonblocking(true).and_then(|()| socket.read(&mut bytes)).ok()?;
            Some(String::from_utf8_lossy(&bytes[..len]).trim_end().to_owned())
        };
        let callers = (0..=BACKLOG).map_while(|_| self.0.accept().ok()).map(|(socket, _)| socket);
        callers.filter(is_same_user).filter_map(read).collect()
    }
}

/// Fails with `NotFound` if this user has no such mailbox.
pub(super) fn deliver(name: &str, line: &str) -> io::Result<()> {
    let (socket, address) = socket_and_address(name)?;
    match socket.connect(&address) {
        Ok(()) if is_same_user(&socket) => match socket.send_with_flags(line.as_bytes(), libc::MSG_NOSIGNAL) {
            Err(error) if error.kind() == io::ErrorKind::BrokenPipe => Err(io::ErrorKind::NotFound.into()),
            sent => sent.map(drop),
        },
        Err(error) if error.kind() != io::ErrorKind::ConnectionRefused => Err(error),
        _ => Err(io::ErrorKind::NotFound.into()),
    }
}
