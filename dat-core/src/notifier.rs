//! One wake-up for many event queues.

#[cfg(target_os = "linux")]
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::sync::{Arc, Weak};
use std::time::{Duration, Instant};

use smallvec::SmallVec;

use crate::object::{Handle, Header, Object, identity};
use crate::queue::QueueCore;
use crate::sync::{BiasedGuard, BiasedMutex};
use crate::waiting::{self, Waits};
use crate::{Adapter, Error, EventQueue, ObjectKind, Result};

/// A latch that is triggered when an event reaches an attached, enabled [`EventQueue`] that has no waiter.
///
/// It keeps the first queue and ignores others until it is reset, so drain every attached queue after each wake-up.
#[derive(Clone)]
#[doc(alias = "CNO")]
pub struct Notifier(pub(crate) Handle<NotifierCore>);
identity!(Notifier);

type Agent = Box<dyn FnOnce(EventQueue) + Send>;

pub(crate) struct NotifierCore {
    pub header: Header,
    state: BiasedMutex<State>,
    /// An eventfd, made on first use and written only under the lock.
    #[cfg(target_os = "linux")]
    descriptor: std::sync::OnceLock<OwnedFd>,
}

#[derive(Default)]
struct State {
    triggered: Option<Weak<QueueCore>>,
    agent: Option<Agent>,
    attached: usize,
    /// The queues that have lately triggered it. They are not armed until a waiter sleeps: each call here polls them.
    polled: Vec<Weak<QueueCore>>,
    waits: Waits,
    /// Counts the times that all waiters were sent away, and says why they last were.
    dismissals: u64,
    failure: Option<String>,
}

impl AsMut<Waits> for State {
    fn as_mut(&mut self) -> &mut Waits {
        &mut self.waits
    }
}

impl Adapter {
    /// Makes a notifier. [`EventQueue::set_notifier`] attaches queues to it.
    pub fn create_notifier(&self) -> Result<Notifier> {
        let core = NotifierCore {
            header: Header::new(ObjectKind::Notifier, &self.0),
            state: BiasedMutex::default(),
            #[cfg(target_os = "linux")]
            descriptor: std::sync::OnceLock::new(),
        };
        Handle::adopt(Arc::new(core)).map(Notifier)
    }
}

impl Notifier {
    /// Waits for a trigger, resets it, and returns its queue, which may be empty by then. Returns `None` if that queue,
    /// or the last attached one, is freed. With no `timeout` it waits without limit.
    pub fn wait(&self, timeout: Option<Duration>) -> Result<Option<EventQueue>> {
        let _in_use = self.0.hold()?;
        let start = Instant::now();
        let deadline = timeout.and_then(|timeout| start.checked_add(timeout));
        let mut state = self.0.state.lock();
        let (dismissals, mut has_waited) = (state.dismissals, false);
        loop {
            if state.triggered.is_none() {
                state = self.0.poll(state);
            }
            let now = Instant::now();
            if let Some(queue) = self.0.reset(&mut state) {
                if has_waited {
                    state.waits.ended_after(now - start);
                }
                drop(state);
                return Ok(Handle::revive(&queue).map(EventQueue));
            }
            self.0.header.check_live()?;
            if state.dismissals != dismissals {
                return state.failure.clone().map_or(Ok(None), |cause| Err(Error::AdapterFailed(cause)));
            }
            if deadline.is_some_and(|deadline| now >= deadline) {
                state.waits.ended_after(now - start);
                return Err(Error::TimedOut);
            }
            has_waited = true;
            if state.polled.is_empty() {
                state = waiting::sleep(&self.0.header.adapter, &self.0.state, state, deadline);
            } else if let Some(pause) = state.waits.pause_after(now - start) {
                drop(state);
                let shares_core = pause.make();
                state = self.0.state.lock();
                state.waits.paused(shares_core);
            } else {
                self.0.arm(state);
                state = self.0.state.lock();
            }
        }
    }

    /// Resets the trigger and returns its queue, without waiting.
    pub fn take(&self) -> Result<Option<EventQueue>> {
        self.0.header.check_live()?;
        let queue = self.0.reset(&mut self.0.poll(self.0.state.lock()));
        Ok(queue.as_ref().and_then(Handle::revive).map(EventQueue))
    }

    /// Has `agent` called once, with the queue, at the next trigger. It runs with no lock held, on the provider's
    /// thread or one that is calling the library, and may call the library. It should not block. If it panics, the
    /// panic hook reports that, and the library goes on.
    pub fn set_agent(&self, agent: impl FnOnce(EventQueue) + Send + 'static) -> Result<()> {
        self.replace_agent(Some(Box::new(agent)))
    }

    /// Removes an agent that has not been called.
    pub fn clear_agent(&self) -> Result<()> {
        self.replace_agent(None)
    }

    /// Whether an agent awaits the next trigger.
    pub fn has_agent(&self) -> bool {
        self.0.state.lock().agent.is_some()
    }

    fn replace_agent(&self, agent: Option<Agent>) -> Result<()> {
        self.0.header.check_live()?;
        // What has finished by now came before the agent.
        let mut state = self.0.poll(self.0.state.lock());
        let _previous = std::mem::replace(&mut state.agent, agent);
        self.0.arm(state);
        Ok(())
    }

    /// A descriptor for `poll` or `epoll` that is readable while the notifier is triggered. Do not read from it:
    /// [`take`](Self::take) resets it.
    #[cfg(target_os = "linux")]
    pub fn descriptor(&self) -> Result<BorrowedFd<'_>> {
        use rustix::event::{EventfdFlags, eventfd};

        self.0.header.check_live()?;
        let state = self.0.state.lock();
        if let Some(descriptor) = self.0.descriptor.get() {
            return Ok(descriptor.as_fd());
        }
        let made = eventfd(state.triggered.is_some().into(), EventfdFlags::CLOEXEC | EventfdFlags::NONBLOCK);
        let made = made.map_err(|error| Error::os("eventfd", error))?;
        let descriptor = self.0.descriptor.get_or_init(|| made);
        self.0.arm(state);
        Ok(descriptor.as_fd())
    }

    /// Ends it now, unless a queue is attached or a thread waits on it.
    pub fn free(&self) -> Result<()> {
        self.0.free()
    }
}

impl NotifierCore {
    /// Agrees to poll a queue from now on, if no event of that queue can be noticed before the next call here.
    pub fn adopt(&self, queue: &Weak<QueueCore>) -> bool {
        let mut state = self.state.lock();
        #[cfg(target_os = "linux")]
        if self.descriptor.get().is_some() {
            return false;
        }
        // The trigger wakes one sleeper.
        let agrees = state.triggered.is_some() && state.agent.is_none() && state.waits.asleep <= 1;
        // A notifier that never has to sleep may outlive any number of queues.
        state.polled.retain(|other| other.strong_count() > 0 && !other.ptr_eq(queue));
        state.polled.extend(agrees.then(|| queue.clone()));
        agrees
    }

    /// A queue's lock comes before this one, which is released meanwhile.
    fn poll<'a>(&'a self, state: BiasedGuard<'a, State>) -> BiasedGuard<'a, State> {
        if state.polled.is_empty() {
            return state;
        }
        let queues: SmallVec<[_; 8]> = state.polled.iter().filter_map(Weak::upgrade).collect();
        drop(state);
        queues.into_iter().for_each(|queue| queue.reap());
        self.header.adapter.dispatch();
        self.state.lock()
    }

    /// Stops polling its queues.
    fn arm(&self, mut state: BiasedGuard<'_, State>) {
        let queues: SmallVec<[_; 8]> = state.polled.drain(..).collect();
        drop(state);
        queues.iter().filter_map(Weak::upgrade).for_each(|queue| queue.arm_for_notifier());
        self.header.adapter.dispatch();
    }

    pub fn trigger(&self, queue: &Weak<QueueCore>) {
        let mut state = self.state.lock();
        if let Some(agent) = state.agent.take() {
            let queue = queue.clone();
            self.header.adapter.deferred.callback(move || Handle::revive(&queue).map(EventQueue).map_or((), agent));
        }
        if state.triggered.is_none() {
            state.triggered = Some(queue.clone());
            state.waits.wake_one(&self.header.adapter.deferred);
            #[cfg(target_os = "linux")]
            if let Some(descriptor) = self.descriptor.get() {
                // The counter is 0 or 1, so this neither blocks nor fails.
                let _ = rustix::io::write(descriptor, &1u64.to_ne_bytes());
            }
        }
    }

    fn reset(&self, state: &mut State) -> Option<Weak<QueueCore>> {
        let queue = state.triggered.take()?;
        #[cfg(target_os = "linux")]
        if let Some(descriptor) = self.descriptor.get() {
            // It fails only if the consumer has emptied the counter, which is all that is wanted.
            let _ = rustix::io::read(descriptor, &mut [0; 8]);
        }
        Some(queue)
    }

    pub fn attach(&self) {
        self.state.lock().attached += 1;
    }

    pub fn detach(&self, queue_freed: bool) {
        let mut state = self.state.lock();
        state.attached -= 1;
        if state.attached == 0 && queue_freed {
            self.dismiss(&mut state, None);
        }
    }

    fn dismiss(&self, state: &mut State, failure: Option<String>) {
        state.dismissals += 1;
        state.failure = failure;
        state.waits.wake_all();
    }
}

impl Object for NotifierCore {
    fn header(&self) -> &Header {
        &self.header
    }

    fn destroy(&self) {
        let mut state = self.state.lock();
        let agent = state.agent.take();
        self.dismiss(&mut state, None);
        drop(state);
        drop(agent);
    }

    fn adapter_failed(&self, cause: &str) {
        self.dismiss(&mut self.state.lock(), Some(cause.into()));
    }
}
