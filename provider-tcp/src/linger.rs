//! What is left of a closed link until the peer has its close frame.
//!
//! Closing a socket that has unread input resets the connection, and discards what it has not sent. So the socket
//! stays open, and its input is thrown away, until the peer closes too.

use std::mem::MaybeUninit;

use mio::Interest;
use socket2::MaybeUninitSlice;
use soft::sockets::{Linger, ReactorHandle};

use crate::inbound::Source;
use crate::outbound::Outbound;
use crate::stream::Stream;

/// Small enough for a consumer's thread, whose stack may be 64 KiB.
const DISCARD_LEN: usize = 8 * 1024;
/// The reads after which other sockets get a turn.
const DISCARDS: usize = 128;

pub struct ClosingSocket {
    stream: Stream,
    /// Absent once the socket has taken it all.
    unsent: Option<Outbound>,
}

impl ClosingSocket {
    /// Sends what fits at once, in case the process is about to exit.
    pub fn new(stream: Stream, unsent: Outbound) -> Self {
        let mut this = Self { stream, unsent: Some(unsent) };
        this.write();
        this
    }

    fn write(&mut self) {
        self.stream.begin_turn();
        if self.unsent.take_if(|unsent| unsent.push(&mut self.stream)).is_some() {
            self.stream.finish_writing();
        }
    }
}

impl Linger for ClosingSocket {
    fn advance(&mut self, handle: &ReactorHandle) -> bool {
        self.write();
        let room = if self.unsent.is_some() { Interest::WRITABLE } else { Interest::READABLE };
        self.stream.watch(handle.registry(), handle.token(), Some(Interest::READABLE | room));
        let mut discarded = [MaybeUninit::uninit(); DISCARD_LEN];
        for _ in 0..DISCARDS {
            match self.stream.receive(&mut [MaybeUninitSlice::new(&mut discarded)]) {
                Ok(0) => return false,
                Ok(_) => {}
                Err(_) => return true,
            }
        }
        handle.recall();
        false
    }
}
