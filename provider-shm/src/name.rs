//! Which user a process belongs to, in terms that its peers share.
//!
//! An abstract name belongs to a network namespace, which processes of several user namespaces may share. Each of those
//! numbers users in its own way, so a name holds the number that the owner of the network namespace uses.

use std::fs::{self, File};
use std::io;
use std::os::fd::{AsRawFd, FromRawFd, OwnedFd};
use std::sync::OnceLock;

use rustix::io::Errno;
use rustix::net::SocketAddrUnix;
use rustix::process::geteuid;

/// The request of that name in `linux/nsfs.h`.
const NS_GET_USERNS: rustix::ioctl::Opcode = rustix::ioctl::opcode::none(0xb7, 1);
const DEFAULT_OVERFLOW_UID: u32 = 65534;

/// The name of this user's listener on a qualifier.
pub fn name(qualifier: u64) -> Result<SocketAddrUnix, Errno> {
    let own = geteuid().as_raw();
    let user = match shared_uid(own).map_err(|error| Errno::from_io_error(&error)) {
        Ok(user) => user,
        // The next call may succeed, and the two must not give different names.
        Err(Some(error @ (Errno::MFILE | Errno::NFILE | Errno::NOMEM))) => return Err(error),
        // With no /proc, or a kernel that cannot say, there is only this namespace's number.
        Err(_) => own,
    };
    SocketAddrUnix::new_abstract_name(format!("udapl-shm/{user}/{qualifier}").as_bytes())
}

/// A process can see only as far as its user namespace's parent, which stands in for any owner further out.
fn shared_uid(own: u32) -> io::Result<u32> {
    Ok(match UidMap::read()?.outside(own) {
        Some(outside) if outside != own && network_is_owned_outside()? => outside,
        _ => own,
    })
}

/// Checks that a peer whose uid reads as `peer` belongs to this process's user.
pub fn check_user(peer: u32) -> Result<(), String> {
    if peer != geteuid().as_raw() {
        return Err(format!("the peer belongs to user {peer}, and shm connects only one user's processes"));
    }
    if peer != overflow_uid() {
        return Ok(());
    }
    // Every user that this namespace does not map reads as that uid. None of them can enter a network namespace of
    // the container's own without power over the container.
    match UidMap::read().and_then(|map| Ok(!map.is_complete() && network_is_owned_outside()?)) {
        Ok(false) => Ok(()),
        Ok(true) => Err(format!("the peer may be any user, since all that this container does not map read as {peer}")),
        Err(error) => Err(format!("cannot tell user {peer} from an unmapped one without /proc: {error}")),
    }
}

fn overflow_uid() -> u32 {
    static KNOWN: OnceLock<u32> = OnceLock::new();
    let read = || fs::read_to_string("/proc/sys/kernel/overflowuid").ok()?.trim().parse().ok();
    *KNOWN.get().or_else(|| read().map(|uid| KNOWN.get_or_init(|| uid))).unwrap_or(&DEFAULT_OVERFLOW_UID)
}

/// Whether this thread's network namespace belongs to neither its user namespace nor one inside that.
fn network_is_owned_outside() -> io::Result<bool> {
    let network = File::open("/proc/thread-self/ns/net")?;
    // SAFETY: this request takes no argument, and touches no memory of the process.
    let owner = unsafe { libc::ioctl(network.as_raw_fd(), NS_GET_USERNS as _) };
    if owner < 0 {
        let error = io::Error::last_os_error();
        return if error.raw_os_error() == Some(libc::EPERM) { Ok(true) } else { Err(error) };
    }
    // SAFETY: the request has returned a new descriptor, which nothing else owns.
    drop(unsafe { OwnedFd::from_raw_fd(owner) });
    Ok(false)
}

/// Ranges of uids, each as its first in this user namespace, its first in the parent, and its length.
struct UidMap(Vec<[u32; 3]>);

impl UidMap {
    fn read() -> io::Result<Self> {
        match fs::read_to_string("/proc/self/uid_map") {
            // A kernel without user namespaces has no such file.
            Err(error) if error.kind() == io::ErrorKind::NotFound && fs::exists("/proc/self")? => {
                Ok(Self(vec![[0, 0, u32::MAX]]))
            }
            text => Ok(Self::parse(&text?)),
        }
    }

    fn parse(text: &str) -> Self {
        let range = |line: &str| Vec::from_iter(line.split_whitespace().flat_map(str::parse)).try_into().ok();
        Self(text.lines().filter_map(range).collect())
    }

    fn outside(&self, uid: u32) -> Option<u32> {
        self.0.iter().find_map(|&[inside, outside, len]| {
            outside.checked_add(uid.checked_sub(inside).filter(|offset| *offset < len)?)
        })
    }

    fn is_complete(&self) -> bool {
        self.0.iter().map(|&[.., len]| u64::from(len)).sum::<u64>() == u32::MAX.into()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_map_gives_each_range_its_own_offset() {
        let map = UidMap::parse("         0       1000          1\n         1     100000      65536\n");
        assert_eq!([0, 1, 65536, 65537].map(|uid| map.outside(uid)), [Some(1000), Some(100_000), Some(165_535), None]);
        assert!(!map.is_complete() && !UidMap::parse("").is_complete());
        assert!(UidMap::parse("0 0 4294967295\n").is_complete());
    }
}
