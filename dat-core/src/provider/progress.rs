//! A provider's thread, and the one place where it waits on the operating system.

use std::cell::Cell;
use std::io;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::thread::{self, JoinHandle};
use std::time::{Duration, Instant};

use locks::Mutex;
use mio::{Events, Poll, Registry, Token, Waker};

#[cfg(target_os = "linux")]
use super::stand_in::{StandIn, StandIns};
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

pub(super) struct Shared {
    pub registry: Registry,
    waker: Waker,
    stopping: AtomicBool,
    thread: Mutex<Option<JoinHandle<()>>>,
    /// Whoever has this waits in the thread's own way. It is there while the thread runs, as are the passes.
    server: Mutex<Option<Server>>,
    passes: Mutex<Option<Passes>>,
    #[cfg(target_os = "linux")]
    pub stand_ins: StandIns,
    #[cfg(target_os = "linux")]
    standby: std::sync::OnceLock<Standby>,
}

type Pass = Box<dyn FnMut(&[Token]) -> Option<Instant> + Send>;

struct Passes {
    pass: Pass,
    /// When the thread will make one unwoken, and when the timer will cause one.
    planned: [Option<Instant>; 2],
}

struct Server {
    poll: Poll,
    events: Events,
    ready: Vec<Token>,
}

thread_local! {
    /// The address of the [`Shared`] whose pass this thread is making, or 0.
    static PASSING: Cell<usize> = const { Cell::new(0) };
}

impl Passes {
    fn make(&mut self, shared: &Shared, ready: &[Token]) -> Option<Instant> {
        let outer = PASSING.replace(std::ptr::from_ref(shared).addr());
        let deadline = (self.pass)(ready);
        PASSING.set(outer);
        deadline
    }
}

impl Server {
    /// Waits until `deadline` at the latest, makes a pass unless the thread is to stop, and returns the next deadline.
    fn serve(&mut self, deadline: Option<Instant>, shared: &Shared) -> io::Result<Option<Instant>> {
        match self.poll.poll(&mut self.events, time_until(deadline)) {
            Err(error) if error.kind() != io::ErrorKind::Interrupted => return Err(error),
            _ if shared.stopping.load(Ordering::Acquire) => return Ok(None),
            _ => {}
        }
        self.ready.clear();
        self.ready.extend(self.events.iter().map(|event| event.token()));
        Ok(shared.passes.lock().as_mut().and_then(|passes| {
            passes.planned[0] = passes.make(shared, &self.ready);
            passes.planned[0]
        }))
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
            deadline = server.as_mut().map_or(Ok(None), |server| server.serve(deadline, self))?;
            #[cfg(target_os = "linux")]
            self.standby.get().inspect(|standby| standby.plan(deadline));
            drop(server);
            #[cfg(target_os = "linux")]
            StandIns::make_way(self);
        }
        Ok(())
    }

    fn is_passing_here(&self) -> bool {
        PASSING.get() == std::ptr::from_ref(self).addr()
    }

    pub fn wake(&self) {
        if let Err(error) = self.waker.wake() {
            log::error!("cannot wake the progress thread: {error}");
        }
    }

    /// Makes a pass on a consumer's thread. If nothing would cause the next in time, `set_timer` must.
    #[cfg(target_os = "linux")]
    pub fn pass_for_thread(&self, ready: &[Token], set_timer: impl FnOnce(Instant)) {
        if self.stopping.load(Ordering::Acquire) {
            // The event may have been the one that was to stop the thread.
            return self.wake();
        }
        let Some(passes) = &mut *self.passes.lock() else { return };
        let Some(deadline) = passes.make(self, ready) else { return };
        let now = Instant::now();
        passes.planned[1].take_if(|timer| *timer <= now);
        if passes.planned.iter().flatten().all(|planned| deadline < *planned) {
            passes.planned[1] = Some(deadline);
            set_timer(deadline);
        }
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
            #[cfg(target_os = "linux")]
            stand_ins: StandIns::new(&registry).map_err(failed)?,
            registry,
            waker,
            stopping: AtomicBool::new(false),
            thread: Mutex::new(None),
            server: Mutex::new(None),
            passes: Mutex::new(None),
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
    /// that `pass` last returned comes. `pass` gets the tokens that are ready. It takes none of the process's signals.
    pub fn spawn(self, name: &str, pass: impl FnMut(&[Token]) -> Option<Instant> + Send + 'static) -> Result<()> {
        let Self { poll, thread: ProgressThread(shared) } = self;
        let mut slot = shared.thread.lock();
        let (control, server) =
            (shared.clone(), Server { poll, events: Events::with_capacity(256), ready: Vec::new() });
        *shared.passes.lock() = Some(Passes { pass: Box::new(pass), planned: [None; 2] });
        let body = move || {
            *control.server.lock() = Some(server);
            if let Err(error) = control.run() {
                log::error!("the progress thread cannot wait, and stops: {error}");
            }
            let _server = control.server.lock().take();
            let _passes = control.passes.lock().take();
        };
        let spawned = without_signals(|| super::fork::spawn(name, body));
        if spawned.is_err() {
            let _passes = shared.passes.lock().take();
        }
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
        self.0.wake();
    }

    /// Ends the thread, and waits for that unless called from one of its passes.
    pub fn stop(&self) {
        self.0.stopping.store(true, Ordering::Release);
        self.wake();
        let handle = self.0.thread.lock().take();
        #[cfg(target_os = "linux")]
        self.0.standby.get().inspect(|standby| standby.interrupt());
        if let Some(handle) =
            handle.filter(|handle| handle.thread().id() != thread::current().id() && !self.0.is_passing_here())
            && handle.join().is_err()
        {
            log::error!("the progress thread had panicked");
        }
    }
}

#[cfg(target_os = "linux")]
impl ProgressThread {
    /// Lets a consumer wait in the thread's place, unless a runtime does, or the consumer's code is running in a pass.
    pub(crate) fn stand_in(&self, deadline: Option<Instant>) -> Option<StandIn<'_>> {
        let is_free = self.0.standby.get().is_none() && !self.0.stopping.load(Ordering::Acquire);
        (is_free && PASSING.get() == 0).then(|| StandIns::enter(&self.0, deadline)).flatten()
    }

    /// Ends that wait.
    pub(crate) fn wake_stand_in(&self) {
        StandIns::wake_consumer(&self.0);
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
        standby.help(|| server.serve(Some(Instant::now()), &self.0).unwrap_or_default());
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
