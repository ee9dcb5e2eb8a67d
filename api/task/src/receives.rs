//! A connection's buffers, and the receives that it keeps posted.

use dat_core::{Buffer, Buffers, Pool};

use crate::marks::Mark;
use crate::pump::Pump;
use crate::state::{OFFERED_BUFFER, OWN_BUFFER};
use crate::{Error, Failure};

impl Pump {
    pub fn buffer(&self, len: usize) -> Result<Buffer, Error> {
        let spare = self.pool.as_ref().filter(|_| len <= self.message_len).and_then(Pool::take);
        let mut buffer = spare.map_or_else(|| self.zone.buffer(len), Ok)?;
        buffer.set_len(len)?;
        Ok(buffer)
    }

    /// Tops up the connection's own receives, for a consumer who wants a message.
    pub fn replenish(&self) -> Result<(), Error> {
        self.post_spare_buffers()?;
        let mut state = self.state.lock();
        if self.pool.is_none() || state.ending.is_some() || state.receives_posted > 0 || !state.messages.is_empty() {
            return Ok(());
        }
        // A consumer that keeps every buffer still gets its next message, in a new one.
        state.receives_posted += 1;
        drop(state);
        let buffer = self.buffer(self.message_len).inspect_err(|_| self.state.lock().receives_posted -= 1)?;
        Ok(self.post_counted(buffer.into(), OWN_BUFFER)?)
    }

    /// It counts unread messages too, so that a slow reader pushes back.
    fn post_spare_buffers(&self) -> Result<(), Failure> {
        let Some(pool) = &self.pool else { return Ok(()) };
        loop {
            let mut state = self.state.lock();
            // With one more for its end, a stream that fits the receives can be shut down before it is read.
            let wanted = self.receives_ahead as usize + usize::from(state.peer_mark == Mark::Open);
            let has_room = state.receives_posted as usize + state.messages.len() < wanted
                && state.receives_posted < self.shape.max_receives;
            let Some(buffer) = (has_room && state.ending.is_none()).then(|| pool.take()).flatten() else {
                return Ok(());
            };
            state.receives_posted += 1;
            drop(state);
            self.post_counted(buffer.into(), OWN_BUFFER)?;
        }
    }

    /// Posts the receives that no call of the consumer's would.
    pub fn tend_receives(&self) {
        let mut state = self.state.lock();
        if state.lingering.is_none() {
            let is_stream = state.peer_mark == Mark::Open;
            drop(state);
            if is_stream {
                // The consumer's next read tries again, and gets the error.
                let _ = self.post_spare_buffers();
            }
            return;
        }
        // Nobody will read again. A peer that sends before it reads would wait for this side for ever, and this side
        // for it. So its messages are received and discarded. With no buffer for them, they break the connection.
        let _unread = std::mem::take(&mut state.messages);
        let is_needed = state.receives_posted == 0 && !state.may_disconnect() && !state.is_over;
        state.receives_posted += u32::from(is_needed);
        drop(state);
        let buffers = || self.buffer(self.message_len).map_or_else(|_| Buffers::none(), Buffers::from);
        if is_needed && self.post_counted(buffers(), OWN_BUFFER).is_err() {
            self.disconnect();
        }
    }

    pub fn offer(&self, buffer: Buffer) -> Result<(), Failure> {
        self.run();
        let mut state = self.state.lock();
        // The endpoint would take more once it has completed some, but the queue has no room for their events too, and
        // an overflow would lose messages.
        if state.receives_posted >= self.shape.max_receives {
            let why = dat_core::Error::QueueFull { depth: self.shape.max_receives }.into();
            return Err(Failure { why, buffers: buffer.into() });
        }
        state.receives_posted += 1;
        drop(state);
        self.post_counted(buffer.into(), OFFERED_BUFFER)
    }

    fn post_counted(&self, buffers: Buffers, cookie: u64) -> Result<(), Failure> {
        let posted = self.endpoint.post_recv(buffers, cookie);
        posted.inspect_err(|_| self.state.lock().receives_posted -= 1).map_err(Failure::from)
    }
}
