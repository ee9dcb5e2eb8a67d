//! Random numbers that name loans, sessions and agents.

use std::io;

use locks::Mutex;
use zerocopy::IntoBytes;

use crate::{Error, Result};

/// They are drawn many at a time, since a server may lend pages for each request.
const DRAWN: usize = 32;

#[derive(Default)]
pub(crate) struct Ids(Mutex<Vec<u64>>);

impl Ids {
    /// It is at least 2.
    pub fn draw(&self) -> Result<u64> {
        let mut unused = self.0.lock();
        if unused.is_empty() {
            let mut drawn = [0u64; DRAWN];
            let failed = |error| Error::io(io::ErrorKind::Other, format_args!("no random numbers: {error}"));
            getrandom::fill(drawn.as_mut_bytes()).map_err(failed)?;
            unused.extend(drawn);
        }
        Ok(unused.pop().unwrap_or_default().max(2))
    }
}
