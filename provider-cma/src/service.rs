//! The one event channel and the one thread that serve every cma adapter of the process.

use std::io;
use std::sync::{Arc, Weak};
use std::time::{Duration, Instant};

use dat_core::provider::fork::PerProcess;
use dat_core::provider::{Poller, ProgressThread};
use dat_core::{Error, OpenError, Result};
use locks::Mutex;
use mio::unix::SourceFd;
use mio::{Interest, Token};
use verbs::DataPath;

use crate::channel::Channel;
use crate::connections::{Connections, Role};
use crate::id::Id;

const CHANNEL: Token = Token(0);
/// The pause after the channel fails in a way that may pass, such as for want of memory.
const RETRY_PAUSE: Duration = Duration::from_millis(100);

/// Few enough that a storm of them delays no completion and no timer for long.
const EVENTS_PER_PASS: usize = 16;

static CURRENT: PerProcess<Mutex<Weak<Service>>> = PerProcess::new();

/// Replaced whole when it changes, so that a pass can use it with no lock held.
type Adapters = Mutex<Arc<[Weak<DataPath>]>>;

/// Runs while an adapter holds it.
struct Service {
    thread: ProgressThread,
    connections: Arc<Connections>,
    adapters: Arc<Adapters>,
}

impl Service {
    fn start(interface: &str) -> Result<Self, OpenError> {
        let channel = Channel::new(interface)?;
        let poller = Poller::new()?;
        let service =
            Self { thread: poller.thread(), connections: Connections::new(&channel), adapters: Arc::default() };
        let registry = service.thread.registry();
        registry
            .register(&mut SourceFd(&channel.descriptor()), CHANNEL, Interest::READABLE)
            .map_err(|cause| Error::os("watching the event channel", cause))?;
        let (connections, adapters) = (service.connections.clone(), service.adapters.clone());
        let mut worker = Worker { channel, connections, adapters, read_again: None };
        poller.spawn("udapl-cma", move |ready| worker.pass(ready))?;
        Ok(service)
    }
}

impl Drop for Service {
    fn drop(&mut self) {
        self.thread.stop();
    }
}

struct Worker {
    channel: Arc<Channel>,
    connections: Arc<Connections>,
    adapters: Arc<Adapters>,
    read_again: Option<Instant>,
}

impl Worker {
    /// Returns when to read the channel again, if its descriptor will not say.
    fn take_events(&self) -> Option<Instant> {
        for _ in 0..EVENTS_PER_PASS {
            match self.channel.next_event() {
                Ok(event) => self.connections.handle(event),
                Err(cause) if cause.kind() == io::ErrorKind::WouldBlock => return None,
                Err(cause) => {
                    log::debug!("cannot read the event channel: {cause}");
                    return Some(Instant::now() + RETRY_PAUSE);
                }
            }
        }
        Some(Instant::now())
    }

    fn pass(&mut self, ready: &[Token]) -> Option<Instant> {
        if self.read_again.is_some() || ready.contains(&CHANNEL) {
            self.read_again = self.take_events();
        }
        let (adapters, now) = (self.adapters.lock().clone(), Instant::now());
        adapters.iter().filter_map(|path| path.upgrade()?.serve(ready, now)).chain(self.read_again).min()
    }
}

/// One adapter's share of the service. Dropping it destroys the adapter's ids, and stops the service if it is the last.
pub(crate) struct Lease {
    service: Arc<Service>,
    path: Option<Arc<DataPath>>,
    adapter: usize,
}

impl Lease {
    /// `interface` is named in the error if this host has no RDMA device.
    pub fn take(interface: &str) -> Result<Self, OpenError> {
        let mut current = CURRENT.get().lock();
        let service = match current.upgrade() {
            Some(service) => service,
            None => Arc::new(Service::start(interface)?),
        };
        *current = Arc::downgrade(&service);
        Ok(Self { service, path: None, adapter: 0 })
    }

    pub fn connections(&self) -> &Arc<Connections> {
        &self.service.connections
    }

    /// The key that marks the adapter's ids.
    pub fn adapter(&self) -> usize {
        self.adapter
    }

    /// Has the thread serve the adapter. `anchor` is bound to its device.
    pub fn serve(&mut self, path: &Arc<DataPath>, anchor: Id) -> Result<()> {
        (self.adapter, self.path) = (anchor.key, Some(path.clone()));
        self.service
            .connections
            .start(anchor.into(), self.adapter, |_| Ok::<_, Error>(Role::Anchor(Arc::downgrade(path))))?;
        let mut adapters = self.service.adapters.lock();
        *adapters = adapters.iter().cloned().chain([Arc::downgrade(path)]).collect();
        drop(adapters);
        path.register(self.service.thread.registry(), Token(self.adapter * 2))?;
        self.wake();
        Ok(())
    }

    pub fn wake(&self) {
        self.service.thread.wake();
    }
}

impl Drop for Lease {
    fn drop(&mut self) {
        if self.service.connections.is_inherited() {
            std::mem::forget(self.service.clone());
        } else if let Some(path) = self.path.take() {
            path.deregister(self.service.thread.registry());
            let mut adapters = self.service.adapters.lock();
            *adapters = adapters.iter().filter(|other| other.as_ptr() != Arc::as_ptr(&path)).cloned().collect();
            drop(adapters);
            drop(self.service.connections.remove_adapter(self.adapter));
        }
    }
}
