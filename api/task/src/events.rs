//! An event queue as a stream.

use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll, Waker};

use dat_core::{Event, EventQueue, Result};

use crate::signal::{Signal, Wait, until};

/// The events of a queue, as a [`Stream`](futures_core::Stream) that ends after its first error.
#[derive(Debug)]
pub struct Events {
    queue: EventQueue,
    arrivals: Arc<Signal>,
    /// The only waker that the queue is given. It notifies `arrivals`.
    waker: Waker,
    /// The stream's.
    wait: Wait,
    failed: bool,
}

impl Events {
    /// Wraps a queue.
    pub fn new(queue: EventQueue) -> Self {
        let arrivals = Arc::<Signal>::default();
        Self { queue, waker: arrivals.clone().into(), arrivals, wait: Wait::default(), failed: false }
    }

    /// Waits for the next event.
    pub async fn next(&self) -> Result<Event> {
        until(|wait, context| self.poll(wait, context)).await
    }

    fn poll(&self, wait: &mut Wait, context: &Context<'_>) -> Poll<Result<Event>> {
        // The queue may call its waker as soon as it has it.
        self.arrivals.register(wait, context.waker());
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
        let mut wait = std::mem::take(&mut self.wait);
        let polled = self.poll(&mut wait, context);
        self.wait = wait;
        self.failed = matches!(polled, Poll::Ready(Err(_)));
        polled.map(Some)
    }
}
