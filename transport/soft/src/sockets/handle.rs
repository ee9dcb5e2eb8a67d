//! What a link can ask of its adapter's progress thread.

use std::collections::BTreeSet;
use std::sync::Arc;
use std::time::Instant;

use dat_core::provider::ProgressThread;
use locks::Mutex;
use mio::event::Source;
use mio::{Registry, Token};

/// A link's place in its adapter's progress thread.
#[derive(Clone)]
pub struct ReactorHandle {
    pub(super) token: Token,
    pub(super) thread: ProgressThread,
    pub(super) requests: Arc<Mutex<Requests>>,
}

/// Links ask under their queue pair's lock, so the lock on this is never held around another.
#[derive(Default)]
pub(super) struct Requests {
    /// The thread will look here again soon enough for the watchdog's first check, unwoken.
    pub attended: bool,
    pub deferred: DeferredOps,
    pub closed: Vec<Token>,
    pub unarmed: Vec<Token>,
    /// The link that the thread is auditing now.
    pub checked: Option<Token>,
}

#[derive(Default)]
pub(super) struct DeferredOps {
    pub listeners: Vec<Token>,
    pub recalled: BTreeSet<Token>,
    pub alarms: Vec<(Instant, Token)>,
    pub lingering: Vec<(Token, Instant, Box<dyn Linger>)>,
}

/// A closed link's socket that still has frames to deliver. Dropping it closes the socket.
pub trait Linger: Send {
    /// Does what it can without blocking, and returns whether it has finished. It is called once unasked, and then as
    /// a link would be serviced.
    fn advance(&mut self, handle: &ReactorHandle) -> bool;
}

impl ReactorHandle {
    /// The token that its socket is registered under.
    pub fn token(&self) -> Token {
        self.token
    }

    /// Where its socket is registered.
    pub fn registry(&self) -> &Registry {
        self.thread.registry()
    }

    /// Serves [`Link::recall`](crate::Link::recall).
    pub fn recall(&self) {
        let recalled = &mut self.requests.lock().deferred.recalled;
        // The first wake-up serves all that the thread has yet to take.
        if recalled.insert(self.token) && recalled.len() == 1 {
            self.thread.wake();
        }
    }

    /// Has the thread register the listening socket again, so that the poll request is its own.
    pub(super) fn renew_listener(&self) {
        self.requests.lock().deferred.listeners.push(self.token);
        self.thread.wake();
    }

    /// Has the link serviced at `time`, or a little later.
    pub fn recall_at(&self, time: Instant) {
        self.requests.lock().deferred.alarms.push((time, self.token));
        self.thread.wake();
    }

    /// Has the queue pair [checked](crate::QueuePair::check_progress) every 1 to 4 ms, until its link is armed.
    pub fn start_watchdog(&self) {
        let mut requests = self.requests.lock();
        requests.unarmed.push(self.token);
        if !std::mem::replace(&mut requests.attended, true) {
            self.thread.wake();
        }
    }

    /// Tells a link that is being armed whether the watchdog is the cause, and so whether its consumer had left it alone.
    pub fn is_watchdog_check(&self) -> bool {
        self.requests.lock().checked == Some(self.token)
    }

    /// Gives up the place, for [`Link::close`](crate::Link::close).
    pub fn close(&self, socket: &mut impl Source) {
        // A forked child may hold the socket open, so closing it is not enough to end its events.
        let _ = self.registry().deregister(socket);
        self.release();
    }

    /// Has the thread forget the token in its next pass.
    pub(super) fn release(&self) {
        self.requests.lock().closed.push(self.token);
    }

    /// In place of [`close`](Self::close), leaves the place to `rest` until that finishes, `deadline` comes, or
    /// the process needs its descriptor.
    pub fn linger(&self, rest: Box<dyn Linger>, deadline: Instant) {
        self.requests.lock().deferred.lingering.push((self.token, deadline, rest));
        self.thread.wake();
    }
}
