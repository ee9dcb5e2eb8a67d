//! The process's one thread for sockets, timers and tasks that no runtime serves. It starts when it is first needed.

use std::collections::HashMap;
use std::io;
use std::pin::Pin;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::task::{Context, Poll, Wake, Waker};
use std::time::Instant;

use dat_core::provider::fork::{PerProcess, Process};
use dat_core::provider::{Poller, ProgressThread};
use locks::Mutex;
use mio::event::Source;
use mio::{Interest, Token};

use super::Direction;
use super::clock::{Clock, Timer};
use crate::Error;

/// The times that a pass runs the tasks which have become ready, before it looks for events again.
const ROUNDS: usize = 4;

struct Reactor {
    thread: ProgressThread,
    process: Process,
    clock: Arc<Clock>,
    state: Mutex<State>,
}

/// A waker may own a task of the program's, so none is woken or dropped while this is locked.
#[derive(Default)]
struct State {
    ready: Vec<Arc<TaskCore>>,
    /// By direction.
    sources: HashMap<Token, [Option<Waker>; 2]>,
    last_token: usize,
    is_asleep: bool,
}

impl Reactor {
    fn get() -> io::Result<Arc<Self>> {
        static REACTOR: PerProcess<Mutex<Option<Arc<Reactor>>>> = PerProcess::new();
        let mut slot = REACTOR.get().lock();
        if let Some(reactor) = &*slot {
            return Ok(reactor.clone());
        }
        let poller = Poller::new().map_err(Error::from)?;
        let (thread, process) = (poller.thread(), Process::current());
        let reactor = Arc::new(Self { thread, process, clock: Clock::new(), state: Mutex::default() });
        let own = reactor.clone();
        poller.spawn("udapl-connect", move |ready| own.pass(ready)).map_err(Error::from)?;
        Ok(slot.insert(reactor).clone())
    }

    fn pass(&self, ready: &[Token]) -> Option<Instant> {
        let (mut wakers, mut state) = (Vec::new(), self.state.lock());
        state.is_asleep = false;
        for token in ready {
            wakers.extend(state.sources.get_mut(token).into_iter().flatten().filter_map(Option::take));
        }
        drop(state);
        for waker in wakers {
            log::contain_panic(|| waker.wake());
        }
        self.clock.ring(drop);
        for _ in 0..ROUNDS {
            let mut state = self.state.lock();
            if state.ready.is_empty() {
                state.is_asleep = true;
                return self.clock.alarm();
            }
            let tasks = std::mem::take(&mut state.ready);
            drop(state);
            tasks.into_iter().for_each(TaskCore::run);
        }
        Some(Instant::now())
    }

    fn rouse(&self, state: &mut State) {
        if std::mem::take(&mut state.is_asleep) {
            self.thread.wake();
        }
    }
}

/// A future that runs on the thread. Dropping this lets it go on.
pub struct Task(Arc<TaskCore>);

struct TaskCore {
    reactor: Arc<Reactor>,
    future: Mutex<Option<Pin<Box<dyn Future<Output = ()> + Send>>>>,
    is_queued: AtomicBool,
    is_aborted: AtomicBool,
}

/// Runs a future, which must not block, on the thread that serves listeners.
pub fn spawn(future: impl Future<Output = ()> + Send + 'static) -> io::Result<Task> {
    let (reactor, future) = (Reactor::get()?, Mutex::new(Some(Box::pin(future) as _)));
    let task = Arc::new(TaskCore { reactor, future, is_queued: false.into(), is_aborted: false.into() });
    task.wake_by_ref();
    Ok(Task(task))
}

impl Task {
    /// Has the thread drop the future soon. It does not wait for that.
    pub fn abort(&self) {
        self.0.is_aborted.store(true, Ordering::Release);
        self.0.wake_by_ref();
    }
}

impl TaskCore {
    fn run(self: Arc<Self>) {
        self.is_queued.swap(false, Ordering::AcqRel);
        let (waker, mut slot) = (Waker::from(self.clone()), self.future.lock());
        let Some(future) = &mut *slot else { return };
        let poll = || future.as_mut().poll(&mut Context::from_waker(&waker));
        if self.is_aborted.load(Ordering::Acquire) || log::contain_panic(poll) != Some(Poll::Pending) {
            log::contain_panic(|| *slot = None);
        }
    }
}

impl Wake for TaskCore {
    fn wake(self: Arc<Self>) {
        self.wake_by_ref();
    }

    fn wake_by_ref(self: &Arc<Self>) {
        if !self.reactor.process.is_inherited() && !self.is_queued.swap(true, Ordering::AcqRel) {
            let mut state = self.reactor.state.lock();
            state.ready.push(self.clone());
            self.reactor.rouse(&mut state);
        }
    }
}

/// A source that the thread watches. Drop it before the descriptor is closed.
pub(super) struct Registration<S: Source> {
    reactor: Arc<Reactor>,
    source: S,
    token: Option<Token>,
}

impl<S: Source> Registration<S> {
    pub fn new(source: S) -> io::Result<Self> {
        Ok(Self { reactor: Reactor::get()?, source, token: None })
    }

    /// Has the task woken when the source is ready. Registering it anew reports one that is ready already.
    pub fn wait(&mut self, direction: Direction, waker: &Waker) -> io::Result<()> {
        if self.reactor.process.is_inherited() {
            return Err(io::Error::other("a forked child cannot use its parent's sockets"));
        }
        let _replaced;
        let mut state = self.reactor.state.lock();
        let is_new = self.token.is_none();
        state.last_token += usize::from(is_new);
        let token = self.token.unwrap_or(Token(state.last_token));
        let wakers = state.sources.entry(token).or_default();
        _replaced = wakers[direction as usize].replace(waker.clone());
        let interest = match wakers {
            [Some(_), Some(_)] => Interest::READABLE | Interest::WRITABLE,
            [Some(_), None] => Interest::READABLE,
            [None, _] => Interest::WRITABLE,
        };
        drop(state);
        self.token = Some(token);
        let registry = self.reactor.thread.registry();
        if is_new {
            registry.register(&mut self.source, token, interest)
        } else {
            registry.reregister(&mut self.source, token, interest)
        }
    }
}

impl<S: Source> Drop for Registration<S> {
    fn drop(&mut self) {
        // A forked child shares its parent's poller.
        if let Some(token) = self.token.filter(|_| !self.reactor.process.is_inherited()) {
            let _ = self.reactor.thread.registry().deregister(&mut self.source);
            let _wakers = self.reactor.state.lock().sources.remove(&token);
        }
    }
}

/// Has the thread wake a task at a time.
pub(super) fn set_timer(time: Instant, waker: &Waker) -> io::Result<Timer> {
    let (reactor, mut is_sooner) = (Reactor::get()?, false);
    let timer = Timer::new(&reactor.clock, time, waker, |_| is_sooner = true);
    if is_sooner {
        reactor.rouse(&mut reactor.state.lock());
    }
    Ok(timer)
}
