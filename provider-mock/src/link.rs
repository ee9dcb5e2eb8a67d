//! One side of a wire, as its queue pair uses it.

use std::sync::Arc;
use std::time::Duration;

use soft::{CloseFrame, Down, Frame, Link, PendingAccess, Spans};

use crate::wire::{State, Wire};

pub struct MockLink {
    wire: Arc<Wire>,
    side: usize,
    /// Whether a message with no receive waits in the pipe. Otherwise it is refused and sent again, as by a card.
    holds: bool,
    unflushed: bool,
}

impl MockLink {
    pub fn new(wire: Arc<Wire>, side: usize, holds: bool) -> Self {
        Self { wire, side, holds, unflushed: false }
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
    const COUNTS_IN_FLIGHT: bool = true;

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

    fn close(&mut self, close_frame: CloseFrame) -> Option<Arc<dyn PendingAccess>> {
        self.wire.close(self.side, close_frame);
        None
    }
}
