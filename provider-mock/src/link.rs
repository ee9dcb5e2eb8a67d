//! One side of a wire, as its queue pair uses it.

use std::ptr::NonNull;
use std::sync::Arc;
use std::time::Duration;

use soft::{CloseFrame, Down, Frame, Glance, Kind, Link, NeedsMore, Put, Spans};

use crate::wire::{State, Wire};

pub struct MockLink {
    wire: Arc<Wire>,
    side: usize,
    /// Whether a message with no receive waits in the pipe. Otherwise it is refused and sent again, as by a card.
    holds: bool,
    unflushed: bool,
    /// The payload that was last glanced at. The peer may move the pipe's own bytes.
    shown: Vec<u8>,
}

impl MockLink {
    pub fn new(wire: Arc<Wire>, side: usize, holds: bool) -> Self {
        Self { wire, side, holds, unflushed: false, shown: Vec::new() }
    }

    fn write(&self, state: &mut State, payload: Spans<'_>) -> usize {
        let written = state.pipes[1 - self.side].push_payload(payload);
        state.readers[self.side].starved |= written < payload.len();
        written
    }

    fn take(&self, most: usize, using: impl FnOnce(&[u8])) -> Result<usize, Down> {
        let state = &mut *self.wire.lock();
        let bytes = state.pipes[self.side].pop_payload(most)?;
        let len = bytes.len();
        using(bytes);
        self.wire.did_read(state, self.side, len > 0);
        Ok(len)
    }
}

impl Link for MockLink {
    const ACK_TIMEOUT: Duration = Duration::from_micros(100);

    fn begin(&mut self, frame: &Frame, payload: Spans<'_>, _lasting: bool) -> Option<usize> {
        let state = &mut *self.wire.lock();
        if self.wire.loses_frames(state) {
            return Some(payload.len());
        }
        if !state.pipes[1 - self.side].push_header(frame) {
            state.readers[self.side].starved = true;
            return None;
        }
        self.unflushed = true;
        Some(self.write(state, payload))
    }

    fn put_message(&mut self, ack: u32, payload: Spans<'_>, in_flight: u32) -> Put {
        // Only this side writes to the pipe, so its room can only grow.
        if !self.wire.lock().pipes[1 - self.side].takes_whole(payload.len()) {
            return Put::Nothing;
        }
        let frame = Frame { ack, operand: in_flight.into(), ..Frame::new(Kind::Send, payload.len() as u32) };
        self.begin(&frame, payload, false).map_or(Put::Nothing, |_| Put::Copied)
    }

    fn glance(&mut self) -> Result<Option<Glance>, NeedsMore> {
        if !self.wire.has_input(self.side) {
            return Ok(None);
        }
        let state = self.wire.lock();
        let common = |(frame, _): &(&Frame, _)| matches!(frame.kind, Kind::Ack | Kind::Send);
        let (frame, payload) = state.pipes[self.side].peek().filter(common).ok_or(NeedsMore)?;
        payload.clone_into(&mut self.shown);
        let message = (frame.kind == Kind::Send).then(|| (NonNull::from(&self.shown[..]).cast(), frame.len));
        Ok(Some(Glance { ack: frame.ack, message, in_flight: frame.operand as u32, mark: frame.payload_len() }))
    }

    fn pass_over(&mut self, len: u32) -> bool {
        matches!(self.next(), Ok(Some(_))) && (len == 0 || self.skip(len as usize).is_ok())
    }

    fn resume(&mut self, payload: Spans<'_>) -> usize {
        self.unflushed = true;
        self.write(&mut self.wire.lock(), payload)
    }

    fn flush(&mut self, urgent: bool) {
        if std::mem::take(&mut self.unflushed) || urgent {
            self.wire.flush(&mut self.wire.lock(), 1 - self.side, urgent);
        }
    }

    fn next(&mut self) -> Result<Option<Frame>, Down> {
        if !self.wire.has_input(self.side) {
            return Ok(None);
        }
        let state = &mut *self.wire.lock();
        let frame = state.pipes[self.side].pop_header()?;
        self.wire.did_read(state, self.side, frame.is_some());
        Ok(frame)
    }

    fn read(&mut self, into: Spans<'_>) -> Result<usize, Down> {
        // SAFETY: `into` was given to be filled, and only as much of it is as `bytes` holds.
        self.take(into.len(), |bytes| unsafe { into.first(bytes.len()).copy_from(bytes.as_ptr()) })
    }

    fn skip(&mut self, len: usize) -> Result<usize, Down> {
        self.take(len, |_| ())
    }

    fn can_hold(&mut self) -> bool {
        self.holds && !self.wire.lock().pipes[self.side].is_ending()
    }

    fn set_armed(&mut self, armed: bool) {
        self.wire.lock().readers[self.side].armed = armed;
    }

    fn recall(&mut self) {
        self.wire.alert(&mut self.wire.lock(), self.side, true);
    }

    fn woken(&mut self) {
        self.set_armed(false);
    }

    fn close(&mut self, close_frame: CloseFrame) -> bool {
        self.wire.close(self.side, close_frame);
        true
    }
}
