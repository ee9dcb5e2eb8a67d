//! The first object of a program: it registers memory, and finds peers.

use std::collections::HashMap;
use std::fmt::{self, Display};
use std::fs::File;
use std::sync::{Arc, Weak};
use std::time::Duration;

use dat_core::provider::fork::Process;
use dat_core::{Access, AdapterOptions};
use locks::Mutex;

use super::admission::Admission;
use super::device::Devices;
use super::memory::Lent;
use super::{Call, Error, Listener, Memory, Options, Peer, Result};

/// Registers memory, and connects to peers. Its peers can reach whatever it lends, and nothing else. Clones share it.
#[derive(Clone)]
pub struct Agent(pub(super) Arc<AgentCore>);

pub(super) struct AgentCore {
    pub options: Options,
    pub admission: Admission,
    pub devices: Devices,
    pub loans: Mutex<HashMap<u64, Weak<Lent>>>,
    pub dead_peer_time: Duration,
    process: Process,
}

impl AgentCore {
    /// A forked child has none of its parent's threads, and shares its connections.
    pub fn is_inherited(&self) -> bool {
        self.process.is_inherited()
    }

    pub fn check_process(&self) -> Result<()> {
        if self.is_inherited() { Err(Error::invalid("a forked child must make an agent of its own")) } else { Ok(()) }
    }
}

impl Agent {
    /// Opens shm and the host's RDMA devices, which can take milliseconds.
    pub fn new(options: Options) -> Result<Self> {
        if options.connect_timeout.is_zero() || options.connect_timeout > Duration::from_secs(86_400) {
            return Err(Error::invalid("the connect timeout must be above zero, and at most a day"));
        }
        let admission = Admission::new(&options)?;
        let (devices, dead_peer_time) = (Devices::new(&options)?, AdapterOptions::default().dead_peer_time);
        let (loans, process) = (Mutex::default(), Process::current());
        Ok(Self(Arc::new(AgentCore { options, admission, devices, loans, dead_peer_time, process })))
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

    /// Maps all of a file, for writing too if `access` has [`LOCAL_WRITE`](Access::LOCAL_WRITE). Another process could
    /// change those bytes, so they are never given as a slice. If the file shrinks, or its disk fills or fails, batches
    /// and copies on the memory fail with that cause; map it again. For this the first call installs a handler of `SIGBUS`,
    /// which passes on the faults of other memory, as any later handler must.
    pub fn map(&self, file: &File, access: Access) -> Result<Memory> {
        Memory::of_file(&self.0, file, access.contains(Access::LOCAL_WRITE))
    }

    /// Allocates zeros that peers on shm can map, which about doubles their speed. An agent that has an RDMA device gives
    /// ordinary pages instead. More than the host, or the process's cgroup, has of memory and swap is refused.
    pub fn allocate(&self, len: usize) -> Result<Memory> {
        Memory::allocate(&self.0, len)
    }

    /// Listens at a name such as `"0.0.0.0:7000"`, on every path that can serve it. Port 0 takes a free one.
    pub fn listen(&self, name: impl Display) -> Call<Listener> {
        Listener::start(self.0.clone(), name.to_string())
    }

    /// Connects to the listener at a name such as `"host:7000"`, by every path that reaches it.
    pub fn connect(&self, name: impl Display) -> Call<Peer> {
        Peer::connect(&self.0, name.to_string())
    }
}

impl fmt::Debug for Agent {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Agent").field(&self.0.options).finish()
    }
}
