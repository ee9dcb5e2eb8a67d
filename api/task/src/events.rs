//! An event queue as a stream.

use std::future::poll_fn;
use std::pin::Pin;
use std::task::{Context, Poll};

use dat_core::{Event, EventQueue, Result};

/// The events of a queue, as a [`Stream`](futures_core::Stream) that ends after its first error.
#[derive(Debug)]
pub struct Events {
    queue: EventQueue,
    failed: bool,
}

impl Events {
    /// Wraps a queue.
    pub fn new(queue: EventQueue) -> Self {
        Self { queue, failed: false }
    }

    /// Waits for the next event.
    pub async fn next(&self) -> Result<Event> {
        poll_fn(|context| self.queue.poll_next(context)).await
    }
}

impl futures_core::Stream for Events {
    type Item = Result<Event>;

    fn poll_next(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<Option<Self::Item>> {
        if self.failed {
            return Poll::Ready(None);
        }
        self.queue.poll_next(context).map(|event| {
            self.failed = event.is_err();
            Some(event)
        })
    }
}
