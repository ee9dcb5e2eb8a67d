//! How the library's threads wake a task: they queue its key, and make a descriptor that its loop watches readable.

use std::collections::BTreeSet;
use std::io;
use std::os::fd::{AsRawFd, OwnedFd, RawFd};
use std::sync::Arc;
use std::task::{Wake, Waker};

use locks::Mutex;
use pyo3::prelude::*;
use rustix::event::{EventfdFlags, eventfd};
use udapl::provider::fork::{PerProcess, Process};

use crate::error::{Error, Result};

struct Queue {
    readable: OwnedFd,
    keys: Mutex<BTreeSet<u64>>,
    process: Process,
}

/// For all the loops that first wait while the process has no descriptor to spare.
static RESERVE: PerProcess<Mutex<Option<Arc<Queue>>>> = PerProcess::new();

impl Queue {
    fn new() -> io::Result<Arc<Self>> {
        let readable = eventfd(0, EventfdFlags::CLOEXEC | EventfdFlags::NONBLOCK)?;
        Ok(Arc::new(Self { readable, keys: Mutex::default(), process: Process::current() }))
    }

    fn reserve() -> Result<Arc<Self>> {
        let mut reserve = RESERVE.get().lock();
        let failed = |error| Error::System(format!("cannot make a descriptor for asyncio's waits: {error}"));
        let queue = reserve.clone().map_or_else(Self::new, Ok).map_err(failed)?;
        Ok(reserve.insert(queue).clone())
    }

    fn push(&self, key: u64) {
        let mut keys = self.keys.lock();
        let is_first = keys.insert(key) && keys.len() == 1;
        drop(keys);
        if is_first {
            // It fails only if the count is at its greatest, and so readable.
            let _ = rustix::io::write(&self.readable, &1u64.to_ne_bytes());
        }
    }
}

/// After this, no wait fails for want of a descriptor.
pub fn reserve_descriptor() -> Result<()> {
    Queue::reserve().map(drop)
}

/// The keys of the tasks that are worth resuming, for one event loop.
#[pyclass(frozen)]
pub struct Wakeups {
    queue: Arc<Queue>,
    /// Whether other loops may have the same.
    #[pyo3(get)]
    is_shared: bool,
}

#[pymethods]
impl Wakeups {
    #[new]
    fn new() -> Result<Self> {
        let own = Queue::new().ok();
        Ok(Self { is_shared: own.is_none(), queue: own.map_or_else(Queue::reserve, Ok)? })
    }

    fn fileno(&self) -> RawFd {
        self.queue.readable.as_raw_fd()
    }

    /// They stay until they are removed, so a loop that is interrupted in between is woken for them again.
    fn keys(&self) -> Vec<u64> {
        if self.queue.process.is_inherited() { Vec::new() } else { self.queue.keys.lock().iter().copied().collect() }
    }

    fn remove(&self, done: Vec<u64>) {
        if self.queue.process.is_inherited() {
            return;
        }
        let mut keys = self.queue.keys.lock();
        done.iter().for_each(|key| _ = keys.remove(key));
        if keys.is_empty() {
            // It fails only if the count is already zero.
            let _ = rustix::io::read(&self.queue.readable, &mut [0; 8]);
        }
    }
}

/// A task's side of its waker.
#[pyclass(frozen)]
#[derive(Clone, Default)]
pub struct Sleeper(Arc<TaskWaker>);

#[derive(Default)]
struct TaskWaker(Mutex<Sleep>);

#[derive(Default)]
enum Sleep {
    #[default]
    Awake,
    Asleep(Arc<Queue>, u64),
    /// The next sleep ends at once.
    Woken,
}

impl Wake for TaskWaker {
    fn wake(self: Arc<Self>) {
        let mut sleep = self.0.lock();
        match std::mem::take(&mut *sleep) {
            Sleep::Asleep(queue, key) => {
                drop(sleep);
                queue.push(key);
            }
            _ => *sleep = Sleep::Woken,
        }
    }
}

impl Sleeper {
    pub fn waker(&self) -> Waker {
        self.0.clone().into()
    }

    /// A timer or a cancellation has resumed the task, or its waker has. A later wake-up is for its next sleep.
    pub fn note_resumed(&self) {
        *self.0.0.lock() = Sleep::Awake;
    }
}

#[pymethods]
impl Sleeper {
    /// Has `wakeups` get `key` when the task is woken.
    fn wake_through(&self, wakeups: &Wakeups, key: u64) {
        let mut sleep = self.0.0.lock();
        match std::mem::take(&mut *sleep) {
            Sleep::Woken => wakeups.queue.push(key),
            _ => *sleep = Sleep::Asleep(wakeups.queue.clone(), key),
        }
    }
}
