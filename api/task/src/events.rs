//! An event queue as a stream.

use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll, Wake, Waker};

use dat_core::{Event, EventQueue, Result};
use locks::Mutex;

use crate::waiters::{Key, Waiters, poll_with_key};

/// The events of a queue, as a [`Stream`](futures_core::Stream) that ends after its first error.
#[derive(Debug)]
pub struct Events {
    queue: EventQueue,
    tasks: Arc<Tasks>,
    /// The only waker that the queue is given. It wakes `tasks`.
    waker: Waker,
    stream: Key,
    failed: bool,
}

#[derive(Debug, Default)]
struct Tasks(Mutex<Waiters>);

impl Wake for Tasks {
    fn wake(self: Arc<Self>) {
        let mut to_wake = Vec::new();
        self.0.lock().move_to(&mut to_wake);
        to_wake.into_iter().for_each(crate::waiters::wake);
    }
}

impl Events {
    /// Wraps a queue.
    pub fn new(queue: EventQueue) -> Self {
        let tasks = Arc::<Tasks>::default();
        Self { queue, waker: tasks.clone().into(), tasks, stream: Key::new(), failed: false }
    }

    /// Waits for the next event.
    pub async fn next(&self) -> Result<Event> {
        let forget = |key| {
            let _waker = self.tasks.0.lock().remove(key);
        };
        poll_with_key(|key, context| self.poll(key, context), forget).await
    }

    fn poll(&self, key: Key, context: &Context<'_>) -> Poll<Result<Event>> {
        // The queue may call its waker as soon as it has it.
        let _replaced = self.tasks.0.lock().insert(key, context.waker());
        self.queue.poll_next(&mut Context::from_waker(&self.waker))
    }
}

impl Drop for Events {
    fn drop(&mut self) {
        self.queue.forget_task(&self.waker);
    }
}

impl futures_core::Stream for Events {
    type Item = Result<Event>;

    fn poll_next(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<Option<Self::Item>> {
        if self.failed {
            return Poll::Ready(None);
        }
        self.poll(self.stream, context).map(|event| {
            self.failed = event.is_err();
            Some(event)
        })
    }
}
