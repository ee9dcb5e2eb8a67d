//! A connection's buffers, and the receives that it posts before it uses chunks.

use dat_core::{Buffer, Buffers, ObjectKind, Pool};

use super::Pump;
use super::pass::LONG_REQUEST;
use crate::marks::{CHUNK, Phase, WINDOW};
use crate::state::{RESERVED_RECEIVES, Receive, State};
use crate::{Error, Failure};

/// The received chunks that the consumer can hold at no cost.
const LENT_CHUNKS: u32 = 4;

impl Pump {
    pub fn buffer(&self, len: usize) -> Result<Buffer, Error> {
        let spare = match &self.pool {
            Some(pool) => (len <= self.message_len).then(|| pool.take()),
            // The consumer may keep it, and must leave some for chunks.
            None => (self.state.lock().outbound.pool.as_ref())
                .filter(|pool| len <= CHUNK && pool.available() > WINDOW as usize / 2)
                .map(Pool::take),
        };
        let mut buffer = spare.flatten().map_or_else(|| self.zone.buffer(len), Ok)?;
        buffer.set_len(len)?;
        Ok(buffer)
    }

    pub fn check_zone(&self, buffers: &[Buffer]) -> Result<(), Error> {
        let is_own = buffers.iter().all(|buffer| buffer.is_in(&self.zone));
        if is_own { Ok(()) } else { Err(dat_core::Error::Foreign(ObjectKind::Region).into()) }
    }

    /// Allocates the buffers for chunks. Passes then post the receives, and give the peer credit for them.
    pub fn use_chunks(&self) -> dat_core::Result<()> {
        if self.state.lock().inbound.pool.is_some() {
            return Ok(());
        }
        // A peer that is no stream sends messages of this side's length.
        let count = WINDOW + RESERVED_RECEIVES + LENT_CHUNKS;
        let inbound = self.zone.pool(count as usize, CHUNK.max(self.message_len))?;
        let outbound = self.zone.pool(WINDOW as usize, CHUNK)?;
        let mut state = self.state.lock();
        if state.inbound.pool.is_none() {
            (state.inbound.pool, state.outbound.pool) = (Some(inbound), Some(outbound));
        }
        Ok(())
    }

    /// Whether it is for [`replenish`](Self::replenish) to post receives.
    pub fn posts_messages(&self, state: &State) -> bool {
        self.pool.is_some()
            && state.inbound.pool.is_none()
            && state.ending.is_none()
            && state.inbound.phase != Phase::Ended
    }

    /// Tops up the connection's receives of the message length.
    pub fn replenish(&self) -> Result<(), Error> {
        let Some(pool) = &self.pool else { return Ok(()) };
        loop {
            let mut state = self.state.lock();
            // It counts unread messages too, so that a slow reader pushes back.
            let taken = state.inbound.receives_posted + state.inbound.unread.held;
            if !self.posts_messages(&state) || taken >= self.receives_ahead {
                return Ok(());
            }
            // A consumer that keeps every buffer still gets its next message, in a new one.
            let spare = pool.take();
            if spare.is_none() && taken > 0 {
                return Ok(());
            }
            state.inbound.receives_posted += 1;
            state.pace.has_long_receives |= self.message_len > LONG_REQUEST;
            drop(state);
            let buffer = spare.map_or_else(|| self.zone.buffer(self.receive_len()), Ok);
            let buffer = buffer.inspect_err(|_| self.state.lock().inbound.receives_posted -= 1)?;
            self.post_counted(buffer.into(), Receive::Message)?;
        }
    }

    /// Takes what a peer sends to a connection that discards. With no buffer for that, it breaks the connection.
    pub(super) fn receive_for_nobody(&self) {
        let mut state = self.state.lock();
        let inbound = &state.inbound;
        let is_needed = inbound.receives_posted == 0 && inbound.pool.is_none() && state.has_data_to_deliver();
        state.inbound.receives_posted += u32::from(is_needed);
        drop(state);
        let buffers = || self.zone.buffer(self.receive_len()).map_or_else(|_| Buffers::none(), Buffers::from);
        if is_needed && self.post_counted(buffers(), Receive::Message).is_err() {
            self.disconnect();
        }
    }

    pub fn offer(&self, buffer: Buffer) -> Result<(), Failure> {
        let checked = self.check_zone(std::slice::from_ref(&buffer));
        let mut state = self.run_and_lock(self.state.lock());
        let checked = checked.and_then(|()| match &state.inbound {
            inbound if inbound.pool.is_some() => {
                let why = "a stream, or a connection made by name, posts all its receives itself".into();
                Err(dat_core::Error::Invalid { name: "offer", why }.into())
            }
            // The endpoint would take more once it has completed some, but the queue has no room for their events too,
            // and an overflow would lose messages.
            inbound if inbound.receives_posted >= self.shape.max_receives => {
                Err(dat_core::Error::QueueFull { depth: self.shape.max_receives }.into())
            }
            _ => Ok(()),
        });
        if let Err(why) = checked {
            return Err(Failure { why, buffers: buffer.into() });
        }
        state.inbound.receives_posted += 1;
        state.pace.has_long_receives |= buffer.capacity() > LONG_REQUEST;
        drop(state);
        self.post_counted(buffer.into(), Receive::Offered)
    }

    fn post_counted(&self, buffers: Buffers, kind: Receive) -> Result<(), Failure> {
        let posted = self.endpoint.post_recv(buffers, kind as u64);
        posted.inspect_err(|_| self.state.lock().inbound.receives_posted -= 1).map_err(Failure::from)
    }

    fn receive_len(&self) -> usize {
        self.message_len.max(crate::marks::SHORTEST_RECEIVE)
    }
}
