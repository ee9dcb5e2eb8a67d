//! The library's futures, polled from Python. Their wakers make a file descriptor readable.

use std::os::fd::{AsRawFd, OwnedFd, RawFd};
use std::pin::Pin;
use std::sync::{Arc, Weak};
use std::task::{Context, Poll, Wake, Waker};

use parking_lot::Mutex;
use pyo3::prelude::*;
use rustix::event::{EventfdFlags, eventfd};
use udapl::bulk;

use crate::error::Result;
use crate::peers::{Listener, Peer};

/// The keys of the calls that are worth polling again, for one thread or one event loop.
#[pyclass(frozen)]
pub struct Wakeups(Arc<Queue>);

struct Queue {
    readable: OwnedFd,
    keys: Mutex<Vec<usize>>,
}

#[pymethods]
impl Wakeups {
    #[new]
    fn new() -> std::io::Result<Self> {
        let readable = eventfd(0, EventfdFlags::CLOEXEC | EventfdFlags::NONBLOCK)?;
        Ok(Self(Arc::new(Queue { readable, keys: Mutex::default() })))
    }

    fn fileno(&self) -> RawFd {
        self.0.readable.as_raw_fd()
    }

    fn take(&self) -> Vec<usize> {
        // It fails only if the count is already zero.
        let _ = rustix::io::read(&self.0.readable, &mut [0; 8]);
        std::mem::take(&mut self.0.keys.lock())
    }
}

/// A future has one waker, and several threads and loops may wait for it.
#[derive(Default)]
struct Waiters(Mutex<Vec<(Weak<Queue>, usize)>>);

impl Wake for Waiters {
    fn wake(self: Arc<Self>) {
        let waiters = std::mem::take(&mut *self.0.lock());
        for (queue, key) in waiters.into_iter().filter_map(|(queue, key)| Some((queue.upgrade()?, key))) {
            queue.keys.lock().push(key);
            // It fails only if the count is at its greatest, and so readable.
            let _ = rustix::io::write(&queue.readable, &1u64.to_ne_bytes());
        }
    }
}

#[derive(Clone, IntoPyObject)]
pub enum Value {
    Listener(Listener),
    Peer(Peer),
    Bytes(Option<Vec<u8>>),
}

enum State {
    Transfer(bulk::Transfer),
    Other(Pin<Box<dyn Future<Output = std::result::Result<Value, bulk::Error>> + Send>>),
    Done(std::result::Result<Value, bulk::Error>),
}

/// Anything that takes time. Its key in [`Wakeups`] is its `id()`.
#[pyclass(frozen, weakref)]
pub struct Call {
    state: Mutex<State>,
    waiters: Arc<Waiters>,
}

impl Call {
    fn of(state: State) -> Self {
        Self { state: Mutex::new(state), waiters: Arc::default() }
    }

    pub fn new<T: 'static>(call: bulk::Call<T>, value: fn(T) -> Value) -> Self {
        Self::of(State::Other(Box::pin(async move { call.await.map(value) })))
    }

    pub fn transfer(transfer: bulk::Transfer) -> Self {
        Self::of(State::Transfer(transfer))
    }
}

#[pymethods]
impl Call {
    /// Whether it has finished. If not, `wakeups` gets its key when it may have.
    #[pyo3(signature = (wakeups = None))]
    fn poll(this: &Bound<'_, Self>, wakeups: Option<&Wakeups>) -> bool {
        let Self { state, waiters } = this.get();
        if let Some(queue) = wakeups.map(|wakeups| Arc::downgrade(&wakeups.0)) {
            let mut list = waiters.0.lock();
            list.retain(|(other, _)| other.strong_count() > 0 && !other.ptr_eq(&queue));
            list.push((queue, this.as_ptr().addr()));
        }
        let (waker, mut state) = (Waker::from(waiters.clone()), state.lock());
        let context = &mut Context::from_waker(&waker);
        let polled = match &mut *state {
            State::Transfer(transfer) => Pin::new(transfer).poll(context).map_ok(|()| Value::Bytes(None)),
            State::Other(future) => future.as_mut().poll(context),
            State::Done(_) => return true,
        };
        let Poll::Ready(outcome) = polled else { return false };
        *state = State::Done(outcome);
        // Finishing takes the future's waker away, perhaps before it has been used.
        waker.wake();
        true
    }

    fn result(&self) -> Result<Value> {
        let State::Done(outcome) = &*self.state.lock() else {
            return Err(crate::error::invalid("it has not finished"));
        };
        Ok(outcome.clone()?)
    }

    /// Has a batch stop, and says whether this is one that must still be waited for.
    fn cancel(&self) -> bool {
        let State::Transfer(transfer) = &*self.state.lock() else { return false };
        transfer.cancel();
        true
    }
}
