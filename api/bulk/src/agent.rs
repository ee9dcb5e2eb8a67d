//! The first object of a program: it registers memory, and finds peers.

use std::fmt::{self, Display};
use std::fs::File;
use std::sync::{Arc, Weak};
use std::time::Duration;

use connect::{Adapters, Connector, Service};
use dat_core::provider::fork::Process;
use dat_core::{Access, AdapterOptions};
use locks::Mutex;
use rustc_hash::FxHashMap;

use crate::device::{Device, Devices};
use crate::doubts::Doubts;
use crate::ids::Ids;
use crate::inbox::Inbox;
use crate::memory::{Hold, Lent};
use crate::peer::{Links, PeerCore};
use crate::session::PageMap;
use crate::workers::Pools;
use crate::{Call, Counters, Descriptor, Error, Listener, Memory, Options, Peer, Result, Transport};

const LONGEST_NAME: usize = 1024;
const CONNECT_TIMEOUT: Duration = Duration::from_secs(10);

/// Registers memory, and connects to peers. Its peers can reach whatever it lends, and nothing else. Clones share it.
#[derive(Clone)]
pub struct Agent(pub(crate) Arc<AgentCore>);

pub(crate) struct AgentCore {
    pub options: Options,
    /// It tells peers which of their sessions lead to the same memory.
    pub id: u64,
    pub ids: Ids,
    pub connector: Connector,
    adapters: Adapters,
    pub devices: Devices,
    pub links: Links,
    pub pools: Pools,
    pub loans: Mutex<FxHashMap<u64, Weak<Lent>>>,
    /// By these, a batch on one of the agent's own loans of pages is checked for overlaps.
    pub page_loans: Mutex<FxHashMap<Descriptor, Arc<PageMap>>>,
    pub peers: Mutex<Peers>,
    pub inbox: Inbox,
    pub doubts: Doubts,
    pub dead_peer_time: Duration,
    process: Process,
}

#[derive(Default)]
pub(crate) struct Peers {
    /// By their keys, until they have ended and all their rails have been freed.
    pub live: FxHashMap<u64, Arc<PeerCore>>,
    /// The totals of the others.
    pub departed: Counters,
}

impl AgentCore {
    /// A forked child has none of its parent's threads, and shares its connections.
    #[inline]
    pub fn is_inherited(&self) -> bool {
        self.process.is_inherited()
    }

    #[inline]
    pub fn check_process(&self) -> Result<()> {
        if self.is_inherited() { Err(Error::invalid("a forked child must make an agent of its own")) } else { Ok(()) }
    }

    pub fn connect_timeout(&self) -> Duration {
        self.options.connect.timeout.unwrap_or(CONNECT_TIMEOUT)
    }

    pub fn find_loan(&self, descriptor: &Descriptor) -> Option<Arc<Lent>> {
        let lent = self.loans.lock().get(&descriptor.id)?.upgrade();
        lent.filter(|lent| lent.descriptor == *descriptor)
    }

    pub fn hold_loan(&self, descriptor: &Descriptor) -> Option<Hold> {
        self.find_loan(descriptor)?.hold()
    }

    pub fn live_peers(&self) -> Vec<Arc<PeerCore>> {
        if self.is_inherited() { Vec::new() } else { self.peers.lock().live.values().cloned().collect() }
    }

    /// Whether a peer on this host that has no shm path is worth a cause.
    pub fn expects_shm(&self) -> bool {
        self.options.connect.adapters.is_empty() && self.connector.allows(Transport::Shm)
    }

    pub fn shm(&self) -> Option<Arc<Device>> {
        let opened = self.connector.open(Transport::Shm).into_iter().next()?;
        let device = opened.map_err(Error::from).and_then(|opened| self.devices.get(&opened));
        device.inspect_err(|error| log::debug!("no shm for bulk transfers: {error}")).ok()
    }

    /// Opens the RDMA devices that it may use.
    pub fn cards(&self) -> Result<Vec<Arc<Device>>> {
        self.check_process()?;
        let opened = if self.connector.has_cards() { self.connector.open(Transport::Rdma) } else { Vec::new() };
        opened.into_iter().flatten().map(|opened| self.devices.get(&opened)).collect()
    }
}

impl Drop for AgentCore {
    fn drop(&mut self) {
        if !self.is_inherited() {
            self.pools.stop();
        }
    }
}

impl Agent {
    /// Checks the options. Adapters are opened, and threads started, when they are first needed.
    pub fn new(options: Options) -> Result<Self> {
        if options.connect.timeout.is_some_and(|timeout| timeout.is_zero() || timeout > Duration::from_secs(86_400)) {
            return Err(Error::invalid("the connect timeout must be above zero, and at most a day"));
        }
        if options.name.len() > LONGEST_NAME {
            return Err(Error::invalid(format_args!("an agent's name has at most {LONGEST_NAME} bytes")));
        }
        let (adapters, ids) = (Adapters::kept(), Ids::default());
        Ok(Self(Arc::new(AgentCore {
            connector: Connector::new(Service::Bulk, &options.connect, &adapters)?,
            adapters,
            options,
            id: ids.draw()?,
            ids,
            devices: Devices::default(),
            links: Links::default(),
            pools: Pools::new(),
            loans: Mutex::default(),
            page_loans: Mutex::default(),
            peers: Mutex::default(),
            inbox: Inbox::default(),
            doubts: Doubts::default(),
            dead_peer_time: AdapterOptions::default().dead_peer_time,
            process: Process::current(),
        })))
    }

    /// The [name](Options::name) that it gives its peers.
    pub fn name(&self) -> &str {
        &self.0.options.name
    }

    /// Takes over a `Vec<u8>`, a `Box<[u8]>` or the like, without a copy. [`Memory::unregister`] gives it back.
    ///
    /// Bytes that lie in a mapped file are guarded as by [`map`](Self::map), here and in the other ways to register.
    pub fn register<T: AsMut<[u8]> + Send + 'static>(&self, owner: T) -> Memory {
        Memory::of_writable(&self.0, owner)
    }

    /// The same for bytes that are only read, such as `Bytes` or an `Arc<[u8]>`.
    pub fn register_read_only<T: AsRef<[u8]> + Send + 'static>(&self, owner: T) -> Memory {
        Memory::of_read_only(&self.0, owner)
    }

    /// Registers bytes that other code may read or write at any time, such as those of another language's array. They
    /// are only a source unless `access` has [`LOCAL_WRITE`](Access::LOCAL_WRITE), and are never given as a slice.
    /// [`Memory::unregister`] gives `owner` back.
    ///
    /// # Safety
    ///
    /// The bytes stay valid, for writes too if `access` says so, until `owner` is dropped or given back. No Rust
    /// reference to them is used meanwhile.
    pub unsafe fn register_raw<T: Send + 'static>(&self, bytes: *mut [u8], access: Access, owner: T) -> Memory {
        // SAFETY: the caller's promise.
        unsafe { Memory::of_raw(&self.0, bytes, access.contains(Access::LOCAL_WRITE), owner) }
    }

    /// Registers a GPU's memory, such as [`cuda::find`](gpu::cuda::find) gives. It is only a source unless `access` has
    /// [`LOCAL_WRITE`](Access::LOCAL_WRITE), and is never given as a slice. [`Memory::unregister`] gives `owner` back.
    ///
    /// # Safety
    ///
    /// The bytes stay valid, for writes too if `access` says so, until `owner` is dropped or given back.
    pub unsafe fn register_gpu<T: Send + 'static>(
        &self,
        bytes: gpu::Bytes,
        access: Access,
        owner: T,
    ) -> Result<Memory> {
        // SAFETY: the caller's promise.
        unsafe { Memory::of_gpu(&self.0, bytes, access.contains(Access::LOCAL_WRITE), owner) }
    }

    /// Allocates zeros on the CUDA GPU of that ordinal. [`Memory::as_ptr`] is then their device pointer.
    pub fn allocate_cuda(&self, ordinal: usize, len: usize) -> Result<Memory> {
        self.0.check_process()?;
        let allocation = gpu::cuda::Allocation::new(ordinal, len)?;
        // SAFETY: the allocation owns those bytes.
        unsafe { self.register_gpu(allocation.bytes(), Access::LOCAL_WRITE, allocation) }
    }

    /// Maps all of a file, for writing too if `access` has [`LOCAL_WRITE`](Access::LOCAL_WRITE). Another process could
    /// change those bytes, so they are never given as a slice. If the file shrinks, or its disk fills or fails, batches
    /// and copies on the memory fail with that cause; map it again. For this the first call installs a handler of `SIGBUS`,
    /// which passes on the faults of other memory, as any later handler must.
    pub fn map(&self, file: &File, access: Access) -> Result<Memory> {
        Memory::of_file(&self.0, file, access.contains(Access::LOCAL_WRITE))
    }

    /// Allocates zeros that peers on shm can map, which about doubles their speed. An agent that has an RDMA device gives
    /// ordinary pages instead, which a forked child does not copy. More than the host, or the process's cgroup, has of memory and swap is refused.
    pub fn allocate(&self, len: usize) -> Result<Memory> {
        Memory::allocate(&self.0, len)
    }

    /// Listens at a name such as `"0.0.0.0:7000"`, on every path that can serve it. Port 0 takes a free one.
    pub fn listen(&self, name: impl Display) -> Call<Listener> {
        Listener::start(self.0.clone(), name.to_string())
    }

    /// Connects to the listener at a name such as `"host:7000"`, by every path that reaches it.
    pub fn connect(&self, name: impl Display) -> Call<Peer> {
        Peer::connect(&self.0, self.0.connector.clone(), name.to_string())
    }

    /// The same for a listener that has another secret than this agent. So each agent can have one of its own, and give it to
    /// those whom it admits. That listener's agent is then a peer as any other.
    pub fn connect_with_secret(&self, name: impl Display, secret: impl AsRef<[u8]>) -> Call<Peer> {
        let options = self.0.options.clone().secret(secret).insecure(false);
        match Connector::new(Service::Bulk, &options.connect, &self.0.adapters) {
            Ok(connector) => Peer::connect(&self.0, connector, name.to_string()),
            Err(error) => Call::new(std::future::ready(Err(error.into()))),
        }
    }

    /// Makes a peer that is this agent itself. Its batches are plain copies to and from the agent's own loans, and it gets the
    /// notifications that are sent to it.
    pub fn connect_to_self(&self) -> Result<Peer> {
        Peer::local(&self.0)
    }

    /// Its peers that are connected, whether or not a listener has given them yet.
    pub fn peers(&self) -> Vec<Peer> {
        self.0.live_peers().iter().filter_map(PeerCore::handle_if_open).collect()
    }
}

impl fmt::Debug for Agent {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Agent").field(&self.0.options).finish()
    }
}
