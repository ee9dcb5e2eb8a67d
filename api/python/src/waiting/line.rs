//! Many waiters for notifications or peers, each of which goes to one of them.
//!
//! The library wakes all who wait. So it gets one call for them all, and that call's waker wakes the first in line.

use std::collections::BTreeMap;
use std::pin::Pin;
use std::sync::Arc;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;
use std::task::{Context, Poll, Wake, Waker};

use locks::Mutex;
use pyo3::prelude::*;
use udapl::bulk::{self, Spin};
use udapl::provider::fork::Process;

use super::{Operation, Outcome, Waiter};
use crate::error::{Result, check_process};

pub trait Source: Send + Sync {
    type Item: Send;

    fn line(&self) -> &Line<Self::Item>;

    /// Calls the library for the next item.
    fn ask(&self) -> Result<bulk::Call<Self::Item>>;

    /// Takes the next item if it has come, where the library can do that with no call.
    fn try_take(&self) -> Option<Result<Self::Item>> {
        None
    }

    /// Polls for a while, until that may succeed.
    fn spin(&self) -> Spin {
        Spin::Idle
    }

    fn to_object(&self, py: Python<'_>, item: Self::Item) -> Outcome;
}

pub struct Line<T> {
    next: Mutex<Option<Next<T>>>,
    waiters: Arc<Waiters>,
    last_ticket: AtomicU64,
    process: Process,
}

enum Next<T> {
    Asked(bulk::Call<T>),
    /// It stays until someone takes it, whatever becomes of the waiter that was woken for it.
    Ready(Result<T>),
}

/// A waiter's group, and its ticket.
type Place = (usize, u64);

#[derive(Default)]
struct Waiters(Mutex<BTreeMap<Place, Waker>>);

impl Wake for Waiters {
    /// Wakes the first of each group, since a loop that is not running must not hold up the others.
    fn wake(self: Arc<Self>) {
        let (waiters, mut firsts, mut from) = (self.0.lock(), Vec::new(), (0, 0));
        while let Some((&(group, _), waker)) = waiters.range(from..).next() {
            firsts.push(waker.clone());
            from = (group + 1, 0);
        }
        drop(waiters);
        firsts.into_iter().for_each(Waker::wake);
    }
}

impl<T> Line<T> {
    pub fn new() -> Self {
        Self { next: Mutex::new(None), waiters: Arc::default(), last_ticket: 0.into(), process: Process::current() }
    }

    /// Drops an item that nobody has taken, and has the waiters ask again.
    pub fn clear(&self) {
        *self.next.lock() = None;
        self.waiters.clone().wake();
    }

    /// Takes an item that was found for a waiter that has since left.
    pub fn take_ready(&self) -> Option<Result<T>> {
        match self.next.lock().take_if(|next| matches!(next, Next::Ready(_)))? {
            Next::Ready(item) => {
                self.waiters.clone().wake();
                Some(item)
            }
            Next::Asked(_) => None,
        }
    }

    /// Whether nothing waits, and no item does.
    fn is_empty(&self) -> bool {
        !self.process.is_inherited() && self.next.lock().is_none()
    }

    fn poll(&self, ask: impl FnOnce() -> Result<bulk::Call<T>>) -> Option<Result<T>> {
        let mut next = self.next.lock();
        let mut call = match next.take().unwrap_or_else(|| ask().map_or_else(|it| Next::Ready(Err(it)), Next::Asked)) {
            Next::Asked(call) => call,
            Next::Ready(item) => return Some(item),
        };
        match Pin::new(&mut call).poll(&mut Context::from_waker(&self.waiters.clone().into())) {
            Poll::Ready(item) => Some(item.map_err(Into::into)),
            Poll::Pending => {
                *next = Some(Next::Asked(call));
                None
            }
        }
    }
}

/// One wait for a source's next item.
pub struct Turn<S: Source> {
    source: Arc<S>,
    place: Option<Place>,
}

impl<S: Source> Turn<S> {
    pub fn new(source: Arc<S>) -> Self {
        Self { source, place: None }
    }
}

impl<S: Source> Operation for Turn<S> {
    fn poll(&mut self, py: Python<'_>, waiter: &Waiter) -> Poll<Outcome> {
        let line = self.source.line();
        check_process(line.process)?;
        if self.place.is_none() {
            let place = *self.place.insert((waiter.group, line.last_ticket.fetch_add(1, Relaxed)));
            line.waiters.0.lock().insert(place, waiter.waker.clone());
        }
        line.poll(|| self.source.ask()).map_or(Poll::Pending, |item| Poll::Ready(self.source.to_object(py, item?)))
    }

    fn try_now(&mut self, py: Python<'_>) -> Option<Outcome> {
        let item = self.source.line().is_empty().then(|| self.source.try_take())??;
        Some(item.and_then(|item| self.source.to_object(py, item)))
    }

    fn spin(&mut self, py: Python<'_>) -> Spin {
        let source = &*self.source;
        if source.line().is_empty() { py.detach(|| source.spin()) } else { Spin::Idle }
    }
}

impl<S: Source> Drop for Turn<S> {
    /// This waiter may have had the wake-up, so it looks for the next item on behalf of the others.
    fn drop(&mut self) {
        let line = self.source.line();
        let Some(place) = self.place.filter(|_| !line.process.is_inherited()) else { return };
        let mut waiters = line.waiters.0.lock();
        waiters.remove(&place);
        let is_last = waiters.is_empty();
        drop(waiters);
        if is_last {
            line.next.lock().take_if(|next| matches!(next, Next::Asked(_)));
        } else if let Some(item) = line.poll(|| self.source.ask()) {
            *line.next.lock() = Some(Next::Ready(item));
            line.waiters.clone().wake();
        }
    }
}
