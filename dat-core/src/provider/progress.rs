//! A provider's thread, and the one place where it waits on the operating system.

use std::io;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::thread::{self, JoinHandle};
use std::time::{Duration, Instant};

use mio::{Events, Poll, Registry, Token, Waker};
use parking_lot::Mutex;

#[cfg(target_os = "linux")]
use super::standby::Standby;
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
    /// Whoever has this waits and makes passes. It is there while the thread runs.
    server: Mutex<Option<Server>>,
    #[cfg(target_os = "linux")]
    standby: std::sync::OnceLock<Standby>,
}

type Pass = Box<dyn FnMut(&Events) -> Option<Instant> + Send>;

struct Server {
    poll: Poll,
    events: Events,
    pass: Pass,
}

impl Server {
    /// Waits until `deadline` at the latest, makes a pass unless the thread is to stop, and returns the next deadline.
    fn serve(&mut self, deadline: Option<Instant>, stopping: &AtomicBool) -> io::Result<Option<Instant>> {
        match self.poll.poll(&mut self.events, time_until(deadline)) {
            Err(error) if error.kind() != io::ErrorKind::Interrupted => Err(error),
            _ if stopping.load(Ordering::Acquire) => Ok(None),
            _ => Ok((self.pass)(&self.events)),
        }
    }
}

pub(super) fn time_until(deadline: Option<Instant>) -> Option<Duration> {
    deadline.map(|deadline| deadline.saturating_duration_since(Instant::now()))
}

impl Shared {
    fn run(&self) -> io::Result<()> {
        let mut deadline = Some(Instant::now());
        while !self.stopping.load(Ordering::Acquire) {
            #[cfg(target_os = "linux")]
            if let Some(standby) = self.standby.get().filter(|standby| standby.is_helped()) {
                standby.wait(&self.registry, deadline)?;
                deadline = Some(Instant::now());
            }
            let mut server = self.server.lock();
            deadline = server.as_mut().map_or(Ok(None), |server| server.serve(deadline, &self.stopping))?;
            #[cfg(target_os = "linux")]
            self.standby.get().inspect(|standby| standby.plan(deadline));
        }
        Ok(())
    }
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
        let shared = Shared {
            registry,
            waker,
            stopping: AtomicBool::new(false),
            thread: Mutex::new(None),
            server: Mutex::new(None),
            #[cfg(target_os = "linux")]
            standby: std::sync::OnceLock::new(),
        };
        Ok(Self { poll, thread: ProgressThread(Arc::new(shared)) })
    }

    /// The control of the thread that [`spawn`](Self::spawn) starts.
    pub fn thread(&self) -> ProgressThread {
        self.thread.clone()
    }

    /// Starts a thread that calls `pass` at once, and again whenever a source is ready, it is woken, or the deadline
    /// that `pass` last returned comes. It takes none of the process's signals.
    pub fn spawn(self, name: &str, pass: impl FnMut(&Events) -> Option<Instant> + Send + 'static) -> Result<()> {
        let Self { poll, thread: ProgressThread(shared) } = self;
        let mut slot = shared.thread.lock();
        let (control, server) =
            (shared.clone(), Server { poll, events: Events::with_capacity(256), pass: Box::new(pass) });
        let body = move || {
            *control.server.lock() = Some(server);
            if let Err(error) = control.run() {
                log::error!("the progress thread cannot wait, and stops: {error}");
            }
            let _server = control.server.lock().take();
        };
        let spawned = without_signals(|| super::fork::spawn(name, body));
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
        #[cfg(target_os = "linux")]
        if self.0.standby.get().is_some_and(Standby::dismiss) {
            return;
        }
        if let Some(handle) = handle.filter(|handle| handle.thread().id() != thread::current().id())
            && handle.join().is_err()
        {
            log::error!("the progress thread had panicked");
        }
    }
}

/// Lets a runtime that waits on the [registry](Self::registry)'s descriptor make the thread's passes, so that a task is
/// woken by the kernel, and not through another thread.
#[doc(hidden)]
#[cfg(target_os = "linux")]
impl ProgressThread {
    /// Prepares for the other two calls.
    pub fn allow_help(&self) -> Result<()> {
        let standby = Standby::new().map_err(|error| Error::os("eventfd", error))?;
        self.0.standby.get_or_init(|| standby);
        Ok(())
    }

    /// Says that [`help`](Self::help) will be called when the descriptor is next readable. If it is not, the thread
    /// does that work up to 4 ms late, and expects no more help.
    pub fn expect_help(&self) {
        self.0.standby.get().inspect(|standby| standby.expect_help());
    }

    /// Makes a pass, unless the thread is making one. Returns whether there may be more to do.
    pub fn help(&self) -> bool {
        let Some(standby) = self.0.standby.get() else { return false };
        let Some(mut server) = self.0.server.try_lock() else {
            // The thread may have looked just before the event came.
            standby.interrupt();
            return false;
        };
        let Some(server) = &mut *server else { return false };
        // The thread meets any error too, and reports it.
        standby.help(|| server.serve(Some(Instant::now()), &self.0.stopping).unwrap_or_default());
        server.events.iter().count() == server.events.capacity()
    }
}

/// Runs `spawn` with signals blocked, so that the new thread inherits that mask.
#[cfg(unix)]
fn without_signals<T>(spawn: impl FnOnce() -> T) -> T {
    // SAFETY: a zeroed `sigset_t` is valid, and the calls write only to these two sets and this thread's mask.
    let previous = unsafe {
        let (mut all, mut previous) = (std::mem::zeroed(), std::mem::zeroed());
        libc::sigfillset(&mut all);
        // A copy to or from a mapped file can raise this, and would kill the process if it were blocked.
        libc::sigdelset(&mut all, libc::SIGBUS);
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
