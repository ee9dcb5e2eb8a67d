//! A node's listener. It takes requests from its queue as they come, so that those of peers who have left can make room.

use std::fmt;
use std::sync::{Arc, Weak};
use std::task::{Context, Poll, Wake, Waker};
use std::time::Instant;

use dat_core::{ConnRequest, Event, EventQueue, Listener, Streams};

use crate::backlog::Backlog;
use crate::signal::until;
use crate::{Connection, Error, Node};

/// The requests that may wait for the adapter's thread, which takes each at once.
const REQUESTS: u32 = 4096;

/// A listener whose requests are awaited.
pub struct Acceptor {
    listener: Listener,
    shared: Arc<Shared>,
}

struct Shared {
    node: Node,
    queue: EventQueue,
    waker: Waker,
    /// Each request with the time that it came, and last the queue's error.
    backlog: Backlog<dat_core::Result<(ConnRequest, Instant)>>,
}

impl Acceptor {
    pub(crate) fn new(node: Node, qualifier: Option<u64>) -> Result<Self, Error> {
        let adapter = node.zone().adapter();
        let queue =
            adapter.create_queue_for(Streams::REQUESTS, REQUESTS.min(adapter.attributes().limits.max_events))?;
        let listener = adapter.listen(qualifier, &queue)?;
        let shared = Arc::new_cyclic(|this| Shared {
            backlog: Backlog::new(node.options.backlog),
            node,
            queue,
            waker: Arc::new(QueueWaker(this.clone())).into(),
        });
        shared.take_requests();
        Ok(Self { listener, shared })
    }

    /// The qualifier that it listens on.
    pub fn qualifier(&self) -> u64 {
        self.listener.qualifier()
    }

    /// Waits for a request, to [accept](Node::accept) or [reject](ConnRequest::reject). It passes over those whose peers
    /// are known to have left.
    pub async fn request(&self) -> Result<ConnRequest, Error> {
        loop {
            let next = until(|wait, context| self.shared.backlog.poll_pop(wait, context)).await;
            // The next call needs an error too.
            let (request, _) = next.inspect_err(|_| self.shared.take_requests())?;
            if !request.is_withdrawn() {
                return Ok(request);
            }
        }
    }

    /// Waits for a request, and accepts it.
    pub async fn accept(&self) -> Result<Connection, Error> {
        self.shared.node.accept(&self.request().await?, &[])
    }
}

impl fmt::Debug for Acceptor {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Acceptor").field(&self.listener).finish()
    }
}

struct QueueWaker(Weak<Shared>);

impl Wake for QueueWaker {
    fn wake(self: Arc<Self>) {
        if let Some(shared) = self.0.upgrade() {
            shared.take_requests();
        }
    }
}

impl Shared {
    fn take_requests(&self) {
        while let Poll::Ready(event) = self.queue.poll_next(&mut Context::from_waker(&self.waker)) {
            match event {
                // A datagram endpoint cannot have a connection.
                Ok(Event::Request(request)) if !request.is_datagram() && self.has_room() => {
                    self.backlog.push(Ok((request, Instant::now())));
                }
                // Dropping a request refuses it.
                Ok(_) => {}
                Err(error) => return self.backlog.push(Err(error)),
            }
        }
    }

    fn has_room(&self) -> bool {
        // Not every transport hears that a peer has given up.
        let is_overdue =
            |since: &Instant| self.node.options.connect_timeout.is_some_and(|limit| since.elapsed() > limit);
        self.backlog.has_room(0, |waiting| {
            waiting.as_ref().is_ok_and(|(request, since)| request.is_withdrawn() || is_overdue(since))
        })
    }
}
