//! A provider's thread, and the one place where it waits on the operating system.

use std::io;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::thread::{self, JoinHandle};
use std::time::Instant;

use mio::{Events, Poll, Registry, Token, Waker};
use parking_lot::Mutex;

use crate::error::Demand;
use crate::{Error, Result};

/// Waits for descriptors, a deadline or a wake-up. Readiness is edge-triggered, and may be spurious.
pub struct Poller {
    poll: Poll,
    thread: ProgressThread,
}

/// Controls the thread of a [`Poller`]. The thread runs until [`stop`](Self::stop).
#[derive(Clone)]
pub struct ProgressThread(Arc<Shared>);

struct Shared {
    registry: Registry,
    waker: Waker,
    stopping: AtomicBool,
    thread: Mutex<Option<JoinHandle<()>>>,
}

impl Poller {
    /// The token of wake-ups, which no source may use.
    pub const WAKE: Token = Token(usize::MAX);

    /// Makes a poller with no source and no thread yet.
    pub fn new() -> Result<Self> {
        let failed = |error| Error::os("creating a poller", error);
        let poll = Poll::new().map_err(failed)?;
        let registry = poll.registry().try_clone().map_err(failed)?;
        let waker = Waker::new(&registry, Self::WAKE).map_err(failed)?;
        let shared = Shared { registry, waker, stopping: AtomicBool::new(false), thread: Mutex::new(None) };
        Ok(Self { poll, thread: ProgressThread(Arc::new(shared)) })
    }

    /// The control of the thread that [`spawn`](Self::spawn) starts.
    pub fn thread(&self) -> ProgressThread {
        self.thread.clone()
    }

    /// Starts a thread that calls `pass` at once, and again whenever a source is ready, it is woken, or the deadline
    /// that `pass` last returned comes. It takes none of the process's signals.
    pub fn spawn(self, name: &str, mut pass: impl FnMut(&Events) -> Option<Instant> + Send + 'static) -> Result<()> {
        let Self { mut poll, thread: ProgressThread(shared) } = self;
        let mut slot = shared.thread.lock();
        let control = shared.clone();
        let body = move || {
            let mut events = Events::with_capacity(256);
            while !control.stopping.load(Ordering::Acquire) {
                let timeout = pass(&events).map(|deadline| deadline.saturating_duration_since(Instant::now()));
                if let Err(error) = poll.poll(&mut events, timeout)
                    && error.kind() != io::ErrorKind::Interrupted
                {
                    log::error!("the progress thread cannot wait, and stops: {error}");
                    return;
                }
            }
        };
        let spawned = without_signals(|| thread::Builder::new().name(name.into()).spawn(body));
        *slot = Some(spawned.map_err(|error| Error::unmet("starting the progress thread", Demand::Thread, error))?);
        Ok(())
    }
}

impl ProgressThread {
    /// Where sources are added and removed, from any thread.
    pub fn registry(&self) -> &Registry {
        &self.0.registry
    }

    /// Causes another pass. It never blocks, and is remembered if the thread is not waiting yet.
    pub fn wake(&self) {
        if let Err(error) = self.0.waker.wake() {
            log::error!("cannot wake the progress thread: {error}");
        }
    }

    /// Ends the thread, and waits for that unless called on it.
    pub fn stop(&self) {
        self.0.stopping.store(true, Ordering::Release);
        self.wake();
        let handle = self.0.thread.lock().take();
        if let Some(handle) = handle.filter(|handle| handle.thread().id() != thread::current().id())
            && handle.join().is_err()
        {
            log::error!("the progress thread had panicked");
        }
    }
}

/// Runs `spawn` with signals blocked, so that the new thread inherits that mask.
#[cfg(unix)]
fn without_signals<T>(spawn: impl FnOnce() -> T) -> T {
    // SAFETY: a zeroed `sigset_t` is valid, and the calls write only to these two sets and this thread's mask.
    let previous = unsafe {
        let (mut all, mut previous) = (std::mem::zeroed(), std::mem::zeroed());
        libc::sigfillset(&mut all);
        libc::pthread_sigmask(libc::SIG_SETMASK, &all, &mut previous);
        previous
    };
    let result = spawn();
    // SAFETY: `previous` is the mask that the call above filled in.
    unsafe { libc::pthread_sigmask(libc::SIG_SETMASK, &previous, std::ptr::null_mut()) };
    result
}

#[cfg(not(unix))]
fn without_signals<T>(spawn: impl FnOnce() -> T) -> T {
    spawn()
}
