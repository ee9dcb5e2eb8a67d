//! Calls within one host. Each listener also has a Unix socket, whose abstract name is made from its TCP address. Only its
//! own network namespace reaches that, and the kernel tells each end the other's user.

use std::io::ErrorKind;
use std::net::SocketAddr;
use std::os::fd::AsRawFd;
use std::sync::OnceLock;

use socket2::{Domain, SockAddr};

use crate::admission::Key;
use crate::names::listeners_at;
use crate::{Error, Result, Socket, sockets};

/// What lets a listener's own user be known. It ends with the listener.
pub(crate) struct Presence {
    user: libc::uid_t,
}

fn name(listener: SocketAddr) -> Result<SockAddr> {
    Ok(SockAddr::unix(format!("\0udapl/{listener}"))?)
}

impl Presence {
    /// The user key needs no place of its own here, since it is given on the socket.
    pub fn announce(listener: SocketAddr, _user_key: Option<Key>) -> Result<(Self, Option<Socket>)> {
        let socket = sockets::open(Domain::UNIX)?;
        let listening = socket.bind(&name(listener)?).and_then(|()| socket.listen(i32::MAX));
        listening.map_err(|error| Error::os("listening on a Unix socket", error))?;
        Ok((Self { user: rustix::process::geteuid().as_raw() }, Some(socket)))
    }

    /// Checks that a caller is the user that the socket was made as, which is what the caller has been told.
    pub fn check_caller(&self, socket: &Socket) -> Result<()> {
        check_user(socket, self.user)
    }
}

/// Connects to this user's listener at an address of this host.
pub(crate) fn dial(called: SocketAddr) -> Result<Socket> {
    let socket = sockets::open(Domain::UNIX)?;
    for listener in listeners_at(called) {
        match socket.connect(&name(listener)?) {
            // Anyone can bind an abstract name.
            Ok(()) => return check_user(&socket, rustix::process::geteuid().as_raw()).map(|()| socket),
            Err(error) if error.kind() == ErrorKind::ConnectionRefused => {}
            Err(error) => return Err(Error::os("connecting a Unix socket", error)),
        }
    }
    Err(Error::refused("no udapl listener of this network namespace has that address, as when a port is forwarded"))
}

/// The user key comes with the offer.
pub(crate) fn user_key(_called: SocketAddr) -> Option<Key> {
    None
}

fn check_user(socket: &Socket, own: libc::uid_t) -> Result<()> {
    let (mut peer, mut len) = (libc::ucred { pid: 0, uid: 0, gid: 0 }, size_of::<libc::ucred>() as libc::socklen_t);
    // SAFETY: `peer` has `len` bytes, and is what this option gives. rustix's own call cannot express a process id of 0.
    let status = unsafe {
        libc::getsockopt(socket.as_raw_fd(), libc::SOL_SOCKET, libc::SO_PEERCRED, (&raw mut peer).cast(), &mut len)
    };
    if status != 0 {
        return Err(Error::os("asking who the peer is", std::io::Error::last_os_error()));
    }
    if peer.uid != own {
        return Err(Error::refused(format_args!("the peer belongs to user {}, and this side to user {own}", peer.uid)));
    }
    if !names_one_user(own) && peer.pid as u32 != std::process::id() {
        let why = format!("the peer may be any user, since all that this container does not map read as {own}");
        return Err(Error::refused(why));
    }
    Ok(())
}

/// A user namespace shows all the users that it does not map as one, the overflow user.
fn names_one_user(uid: libc::uid_t) -> bool {
    static OVERFLOW: OnceLock<libc::uid_t> = OnceLock::new();
    let read = |path| std::fs::read_to_string(path).unwrap_or_default();
    // It is read outside the `OnceLock`, which a forked child could otherwise find half set for long.
    let overflow = OVERFLOW.get().copied().or_else(|| read("/proc/sys/kernel/overflowuid").trim().parse().ok());
    uid != overflow.map_or(65534, |overflow| *OVERFLOW.get_or_init(|| overflow))
        || read("/proc/self/uid_map").split_whitespace().eq(["0", "0", "4294967295"])
}
