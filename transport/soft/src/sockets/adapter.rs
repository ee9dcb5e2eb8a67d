//! The core's adapter trait, over a medium.

use std::sync::Arc;

use dat_core::provider::{self, EpConfig, Host, ListenerSink, Memory};
use dat_core::{Attributes, Error, Result};
use mio::{Interest, Token};

use super::Medium;
use super::connector::SocketConnector;
use super::reactor::{Entry, Reactor};

/// Opens an adapter on a medium, and starts its thread.
pub fn open<M: Medium>(medium: M, host: Host) -> Result<Box<dyn provider::Ia>> {
    let thread_name = format!("udapl-{}", medium.attributes().provider);
    Ok(Box::new(SocketAdapter(Reactor::start(medium, host, &thread_name)?)))
}

struct SocketAdapter<M: Medium>(Arc<Reactor<M>>);

struct Listening<M: Medium>(Arc<Reactor<M>>, Token);

impl<M: Medium> provider::Listener for Listening<M> {}

/// Listens to one socket, which ends as any other whose request does not come.
struct HandedOver;

impl provider::Listener for HandedOver {}

impl<M: Medium> Drop for Listening<M> {
    fn drop(&mut self) {
        if let Some(Entry::Listener { mut socket, .. }) = self.0.table.lock().entries.remove(&self.1) {
            let _ = self.0.thread.registry().deregister(&mut socket);
        }
    }
}

// SAFETY: a queue pair touches a segment only under its lock, after checking its key, and before it completes it.
// Disconnecting and revoking take that lock, and the peer is served only through keys with the right that it uses. The
// medium vouches for its links, and for the length of what it allocates.
unsafe impl<M: Medium> provider::Ia for SocketAdapter<M> {
    fn attributes(&self) -> Attributes {
        self.0.medium.attributes()
    }

    fn create_zone(&self) -> Result<Arc<dyn provider::Zone>> {
        Ok(self.0.nic.create_zone())
    }

    fn create_ep(&self, config: EpConfig<'_>) -> Result<(Arc<dyn provider::Ep>, Box<dyn provider::Qp>)> {
        self.0.nic.create_ep(config, SocketConnector { reactor: self.0.clone(), attempts: Default::default() })
    }

    fn listen(&self, qualifier: u64, sink: ListenerSink) -> Result<Box<dyn provider::Listener>> {
        if let Some(accepted) = self.0.medium.take_over(qualifier) {
            let awaited = self.0.await_request(&mut self.0.table.lock(), accepted, qualifier, sink);
            awaited.map_err(|error| Error::os("taking over a socket", error))?;
            return Ok(Box::new(HandedOver));
        }
        let mut socket = self.0.medium.listen(qualifier)?;
        let mut table = self.0.table.lock();
        let token = self.0.register(&mut socket, Interest::READABLE)?;
        table.entries.insert(token, Entry::Listener { socket, qualifier, sink });
        // The caller's thread may be about to exit, and Wine loses a socket whose poll request ends just then.
        if cfg!(windows) {
            self.0.handle(token).renew_listener();
        }
        Ok(Box::new(Listening(self.0.clone(), token)))
    }

    fn allocate(&self, len: usize) -> Result<Box<dyn Memory>> {
        self.0.medium.allocate(len).unwrap_or_else(|| provider::heap_memory(len))
    }

    fn wake(&self) {
        self.0.thread.wake();
    }

    fn progress_thread(&self) -> Option<provider::ProgressThread> {
        Some(self.0.thread.clone())
    }

    fn close(&self) {
        self.0.close();
    }
}
