//! One direction of a wire: frames in order, in bounded room.

use std::collections::VecDeque;

use soft::{Down, Frame, Spans};

/// The room that a frame's header takes.
const HEADER_LEN: usize = 40;

/// How much has passed some point of a pipe.
#[derive(Clone, Copy, Default, PartialEq, Eq, PartialOrd, Ord)]
pub struct Mark {
    pub frames: u64,
    pub bytes: u64,
}

#[derive(Default)]
pub struct Pipe {
    room: usize,
    frames: VecDeque<Frame>,
    /// The unread payloads are the end of this.
    bytes: Vec<u8>,
    pub written: Mark,
    pub flushed: Mark,
    /// What has had the time to arrive, and what has, since no partition held it up.
    pub due: Mark,
    pub arrived: Mark,
    pub read: Mark,
    pub down: Option<Down>,
}

impl Pipe {
    pub fn new(room: usize) -> Self {
        Self { room, ..Self::default() }
    }

    fn unread_bytes(&self) -> usize {
        (self.written.bytes - self.read.bytes) as usize
    }

    fn free(&self) -> usize {
        self.room - self.unread_bytes() - HEADER_LEN * self.frames.len()
    }

    pub fn push_header(&mut self, frame: &Frame) -> bool {
        let fits = self.free() >= HEADER_LEN;
        if fits {
            self.frames.push_back(*frame);
            self.written.frames += 1;
        }
        fits
    }

    pub fn push_payload(&mut self, payload: Spans<'_>) -> usize {
        let spent = self.bytes.len() - self.unread_bytes();
        if spent >= self.unread_bytes() {
            self.bytes.drain(..spent);
        }
        let part = payload.first(self.free());
        part.append_to(&mut self.bytes);
        self.written.bytes += part.len() as u64;
        part.len()
    }

    pub fn pop_header(&mut self) -> Result<Option<Frame>, Down> {
        if self.read.frames == self.arrived.frames {
            return self.check_up().map(|()| None);
        }
        self.read.frames += 1;
        Ok(self.frames.pop_front())
    }

    pub fn pop_payload(&mut self, most: usize) -> Result<&[u8], Down> {
        let (start, len) = (self.bytes.len() - self.unread_bytes(), most.min(self.arrived_bytes()));
        if len == 0 {
            self.check_up()?;
        }
        self.read.bytes += len as u64;
        Ok(&self.bytes[start..start + len])
    }

    fn arrived_bytes(&self) -> usize {
        (self.arrived.bytes - self.read.bytes) as usize
    }

    /// A close frame waits for all that was written before it. Any other end cuts that off.
    fn check_up(&self) -> Result<(), Down> {
        match &self.down {
            Some(Down::Closed(_)) if self.arrived != self.written => Ok(()),
            down => down.clone().map_or(Ok(()), Err),
        }
    }

    pub fn is_ending(&self) -> bool {
        self.down.is_some()
    }

    pub fn is_cut_off(&self) -> bool {
        !matches!(self.down, None | Some(Down::Closed(_)))
    }
}
