//! A mailbox is a file in the user's local application data, which other users cannot open and which does not roam. It is
//! deleted when it is closed.

use std::fs::File;
use std::io::{self, BufRead, BufReader, Write};
use std::os::windows::fs::OpenOptionsExt;
use std::path::{Path, PathBuf};

const FILE_FLAG_DELETE_ON_CLOSE: u32 = 0x0400_0000;

pub(super) struct Mailbox(File);

fn path_of(name: &str) -> io::Result<PathBuf> {
    let folder = std::env::var_os("LOCALAPPDATA").filter(|folder| Path::new(folder).is_absolute());
    folder.map(|folder| Path::new(&folder).join(name)).ok_or_else(|| io::Error::other("LOCALAPPDATA names no folder"))
}

impl Mailbox {
    pub fn open(name: &str) -> io::Result<Self> {
        let mut options = File::options();
        options.read(true).write(true).create_new(true).custom_flags(FILE_FLAG_DELETE_ON_CLOSE);
        options.open(path_of(name)?).map(Self)
    }

    /// What this user has left so far.
    pub fn lines(&self) -> Vec<String> {
        BufReader::new(&self.0).lines().map_while(Result::ok).collect()
    }
}

/// Fails with `NotFound` if this user has no such mailbox.
pub(super) fn deliver(name: &str, line: &str) -> io::Result<()> {
    File::options().append(true).open(path_of(name)?)?.write_all(line.as_bytes())
}
