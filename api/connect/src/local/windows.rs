//! Calls within one host go by TCP. A listener leaves its user key in a file that is named for its address, in the user's
//! local application data, which other users cannot open and which does not roam. The file is deleted when it is closed.

use std::fs::File;
use std::io::{self, ErrorKind, Write};
use std::net::SocketAddr;
use std::os::windows::fs::OpenOptionsExt;
use std::path::{Path, PathBuf};

use crate::admission::Key;
use crate::names::listeners_at;
use crate::{Error, Result, Socket};

const FILE_FLAG_DELETE_ON_CLOSE: u32 = 0x0400_0000;

/// What lets a listener's own user be known. It ends with the listener.
pub(crate) struct Presence {
    _file: Option<File>,
}

fn path_of(listener: SocketAddr) -> io::Result<PathBuf> {
    let name = format!("udapl-{listener}").replace(':', "-");
    let folder = std::env::var_os("LOCALAPPDATA").filter(|folder| Path::new(folder).is_absolute());
    folder.map(|folder| Path::new(&folder).join(name)).ok_or_else(|| io::Error::other("LOCALAPPDATA names no folder"))
}

fn no_shm() -> Error {
    Error::new(ErrorKind::Unsupported, "shm works only on Linux")
}

impl Presence {
    pub fn announce(listener: SocketAddr, user_key: Option<Key>) -> Result<(Self, Option<Socket>)> {
        let leave = |key: Key| {
            let mut options = File::options();
            options.write(true).create(true).truncate(true).custom_flags(FILE_FLAG_DELETE_ON_CLOSE);
            let mut file = options.open(path_of(listener)?)?;
            file.write_all(&key).map(|()| file)
        };
        Ok((Self { _file: user_key.map(leave).transpose()? }, None))
    }

    pub fn check_caller(&self, _socket: &Socket) -> Result<()> {
        Err(no_shm())
    }
}

pub(crate) fn dial(_called: SocketAddr) -> Result<Socket> {
    Err(no_shm())
}

/// The key of this user's listener at an address of this host.
pub(crate) fn user_key(called: SocketAddr) -> Option<Key> {
    listeners_at(called).find_map(|listener| std::fs::read(path_of(listener).ok()?).ok()?.try_into().ok())
}
