//! A node's listener. It takes requests from its queue as they come, so that those of peers who have left can make room.

use std::collections::VecDeque;
use std::fmt;
use std::sync::{Arc, Weak};
use std::task::{Context, Poll, Wake, Waker};
use std::time::Instant;

use dat_core::{ConnRequest, Event, EventQueue, Listener};
use locks::Mutex;

use crate::named::server::listen_on;
use crate::waiters::{Key, Waiters, poll_with_key};
use crate::{Connection, Error, Node};

/// A listener whose requests are awaited.
pub struct Acceptor {
    listener: Listener,
    shared: Arc<Shared>,
}

struct Shared {
    node: Node,
    queue: EventQueue,
    waker: Waker,
    backlog: Mutex<Backlog>,
}

#[derive(Default)]
struct Backlog {
    /// With the time that each came.
    requests: VecDeque<(ConnRequest, Instant)>,
    tasks: Waiters,
    failure: Option<dat_core::Error>,
}

impl Acceptor {
    pub(crate) fn new(node: Node, qualifier: Option<u64>) -> Result<Self, Error> {
        let (listener, queue) = listen_on(&node.zone().adapter(), qualifier)?;
        let shared = Arc::new_cyclic(|this| Shared {
            node,
            queue,
            waker: Arc::new(QueueWaker(this.clone())).into(),
            backlog: Mutex::default(),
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
        let forget = |key| {
            let _waker = self.shared.backlog.lock().tasks.remove(key);
        };
        loop {
            let request = poll_with_key(|key, context| self.shared.poll_request(key, context), forget).await?;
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
        self.0.upgrade().inspect(|shared| shared.take_requests());
    }
}

impl Shared {
    fn poll_request(&self, key: Key, context: &Context<'_>) -> Poll<dat_core::Result<ConnRequest>> {
        let mut backlog = self.backlog.lock();
        if let Some(error) = backlog.failure.take() {
            drop(backlog);
            // The next call needs an error too.
            self.take_requests();
            return Poll::Ready(Err(error));
        }
        if let Some((request, _)) = backlog.requests.pop_front() {
            return Poll::Ready(Ok(request));
        }
        let _replaced = backlog.tasks.insert(key, context.waker());
        drop(backlog);
        Poll::Pending
    }

    /// Dropping a request refuses it, and calls the library. So none is dropped under the lock.
    fn take_requests(&self) {
        while let Poll::Ready(event) = self.queue.poll_next(&mut Context::from_waker(&self.waker)) {
            let (has_failed, mut refused, mut to_wake) = (event.is_err(), Vec::new(), Vec::new());
            let mut backlog = self.backlog.lock();
            match event {
                // A datagram endpoint cannot have a connection.
                Ok(Event::Request(request)) if request.is_datagram() => refused.push(request),
                Ok(Event::Request(request)) => self.admit(request, &mut backlog.requests, &mut refused),
                Ok(_) => {}
                Err(error) => backlog.failure = Some(error),
            }
            backlog.tasks.move_to(&mut to_wake);
            drop(backlog);
            to_wake.into_iter().for_each(crate::waiters::wake);
            if has_failed {
                return;
            }
        }
    }

    fn admit(&self, new: ConnRequest, requests: &mut VecDeque<(ConnRequest, Instant)>, refused: &mut Vec<ConnRequest>) {
        let options = &self.node.options;
        let most = options.backlog.max(1) as usize;
        if requests.len() >= most {
            // Not every transport hears that a peer has given up.
            let is_overdue = |since: &Instant| options.connect_timeout.is_some_and(|limit| since.elapsed() > limit);
            let (gone, waiting): (VecDeque<_>, _) =
                requests.drain(..).partition(|(request, since)| request.is_withdrawn() || is_overdue(since));
            *requests = waiting;
            refused.extend(gone.into_iter().map(|(request, _)| request));
        }
        if requests.len() < most { requests.push_back((new, Instant::now())) } else { refused.push(new) }
    }
}
