//! Waking the program's tasks. Their wakers may panic, and that must neither spare other tasks their wake-up nor end a
//! thread of the library's.

use std::future::poll_fn;
use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll, Wake, Waker};

use event_listener::{EventListener, Listener};

/// Something that any number of tasks can wait for.
#[derive(Debug, Default)]
pub(crate) struct Signal(event_listener::Event);

/// One future's wait for a [`Signal`]. Dropping it takes the waker back.
#[derive(Debug, Default)]
pub(crate) struct Wait(Option<EventListener>);

impl Signal {
    /// Has the next [`notify`](Self::notify) wake a task.
    pub fn register(&self, wait: &mut Wait, waker: &Waker) {
        wait.cancel();
        let contained = Arc::new(Contained(Some(waker.clone()))).into();
        if Pin::new(wait.0.insert(self.0.listen())).poll(&mut Context::from_waker(&contained)).is_ready() {
            wait.0 = None;
            waker.wake_by_ref();
        }
    }

    pub fn notify(&self) {
        self.0.notify(usize::MAX);
    }
}

impl Wake for Signal {
    fn wake(self: Arc<Self>) {
        self.notify();
    }
}

impl Wait {
    /// Every waiter gets every notification, so there is none to pass on, as a drop would.
    pub fn cancel(&mut self) {
        self.0.take().map(Listener::discard);
    }
}

/// Polls with a wait of its own until that is ready.
pub(crate) async fn until<T>(mut poll: impl FnMut(&mut Wait, &mut Context<'_>) -> Poll<T>) -> T {
    let mut wait = Wait::default();
    let found = poll_fn(|context| poll(&mut wait, context)).await;
    wait.cancel();
    found
}

pub(crate) fn wake(waker: Waker) {
    log::contain_panic(|| waker.wake());
}

struct Contained(Option<Waker>);

impl Wake for Contained {
    fn wake(self: Arc<Self>) {
        log::contain_panic(|| self.0.as_ref().map(Waker::wake_by_ref));
    }
}

impl Drop for Contained {
    fn drop(&mut self) {
        log::contain_panic(|| drop(self.0.take()));
    }
}
