//! The wakers of futures that wait for the same thing. Each has a key, so that a dropped future can take its own away.

use std::collections::BTreeMap;
use std::future::poll_fn;
use std::sync::atomic::{AtomicU64, Ordering};
use std::task::{Context, Poll, Waker};

/// Names one future.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct Key(u64);

impl Key {
    pub fn new() -> Self {
        static NEXT: AtomicU64 = AtomicU64::new(0);
        Self(NEXT.fetch_add(1, Ordering::Relaxed))
    }
}

/// Polls under a new key until that is ready. Then, or when the future is dropped, `forget` takes the key's waker away.
pub(crate) async fn poll_with_key<T>(
    mut poll: impl FnMut(Key, &mut Context<'_>) -> Poll<T>,
    forget: impl Fn(Key),
) -> T {
    struct Registration<F: Fn(Key)>(Key, F);

    impl<F: Fn(Key)> Drop for Registration<F> {
        fn drop(&mut self) {
            (self.1)(self.0);
        }
    }

    let registration = Registration(Key::new(), forget);
    let key = registration.0;
    poll_fn(move |context| poll(key, context)).await
}

/// Dropping a waker can drop its task. So those that leave are returned, to be dropped with no lock held.
#[derive(Debug, Default)]
pub(crate) struct Waiters(BTreeMap<Key, Waker>);

impl Waiters {
    #[must_use]
    pub fn insert(&mut self, key: Key, waker: &Waker) -> Option<Waker> {
        self.0.insert(key, waker.clone())
    }

    #[must_use]
    pub fn remove(&mut self, key: Key) -> Option<Waker> {
        self.0.remove(&key)
    }

    pub fn move_to(&mut self, to_wake: &mut Vec<Waker>) {
        while let Some((_, waker)) = self.0.pop_first() {
            to_wake.push(waker);
        }
    }
}

/// Wakes a task of the program's. If its waker panics, the other tasks must still be woken, and this thread must live.
#[inline]
pub(crate) fn wake(waker: Waker) {
    log::contain_panic(|| waker.wake());
}
