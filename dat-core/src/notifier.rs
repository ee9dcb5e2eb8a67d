//! One wake-up for many event queues.

#[cfg(target_os = "linux")]
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::sync::{Arc, Weak};
use std::time::{Duration, Instant};

use crate::object::{Handle, Header, Object, identity};
use crate::queue::QueueCore;
use crate::sync::Monitor;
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
    state: Monitor<State>,
    /// An eventfd, made on first use and written only under the lock.
    #[cfg(target_os = "linux")]
    descriptor: std::sync::OnceLock<OwnedFd>,
}

#[derive(Default)]
struct State {
    triggered: Option<Weak<QueueCore>>,
    agent: Option<Agent>,
    attached: usize,
    /// Counts the times that all waiters were sent away, and says why they last were.
    dismissals: u64,
    failure: Option<String>,
}

impl Adapter {
    /// Makes a notifier. [`EventQueue::set_notifier`] attaches queues to it.
    pub fn create_notifier(&self) -> Result<Notifier> {
        let core = NotifierCore {
            header: Header::new(ObjectKind::Notifier, &self.0),
            state: Monitor::default(),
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
        let deadline = timeout.and_then(|timeout| Instant::now().checked_add(timeout));
        let mut state = self.0.state.lock();
        let dismissals = state.dismissals;
        loop {
            if let Some(queue) = self.0.reset(&mut state) {
                drop(state);
                return Ok(Handle::revive(&queue).map(EventQueue));
            }
            self.0.header.check_live()?;
            if state.dismissals != dismissals {
                return state.failure.clone().map_or(Ok(None), |cause| Err(Error::AdapterFailed(cause)));
            }
            if deadline.is_some_and(|deadline| Instant::now() >= deadline) {
                return Err(Error::TimedOut);
            }
            state = self.0.state.sleep(state, deadline);
        }
    }

    /// Resets the trigger and returns its queue, without waiting.
    pub fn take(&self) -> Result<Option<EventQueue>> {
        self.0.header.check_live()?;
        let queue = self.0.reset(&mut self.0.state.lock());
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
        let _previous = std::mem::replace(&mut self.0.state.lock().agent, agent);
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
        Ok(self.0.descriptor.get_or_init(|| made).as_fd())
    }

    /// Ends it now, unless a queue is attached or a thread waits on it.
    pub fn free(&self) -> Result<()> {
        self.0.free()
    }
}

impl NotifierCore {
    pub fn trigger(&self, queue: &Weak<QueueCore>) {
        let mut state = self.state.lock();
        if let Some(agent) = state.agent.take() {
            let queue = queue.clone();
            self.header.adapter.deferred.callback(move || Handle::revive(&queue).map(EventQueue).map_or((), agent));
        }
        if state.triggered.is_none() {
            state.triggered = Some(queue.clone());
            self.state.wake_one();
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
        self.state.wake_all();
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
