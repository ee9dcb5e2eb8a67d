//! Completion queues. The consumer polls them, and asks for a notification only before it sleeps.

use std::any::Any;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use dat_core::provider::{Cno, Completion, Completions, Evd, ProgressThread};

#[derive(Clone)]
pub struct CompletionQueue(Arc<Mutex<State>>);

struct State {
    /// The depths of the endpoints bound this, so it needs no limit of its own.
    finished: Vec<Completion>,
    armed: bool,
    cno: Arc<dyn Cno>,
    thread: ProgressThread,
}

impl CompletionQueue {
    pub fn new(cno: Arc<dyn Cno>, thread: ProgressThread) -> Self {
        Self(Arc::new(Mutex::new(State { finished: Vec::new(), armed: false, cno, thread })))
    }

    /// Every post gets one completion, in the order of its work queue, until the connection ends.
    pub fn complete(&self, completion: Completion) {
        let mut state = self.lock();
        state.finished.push(completion);
        if std::mem::take(&mut state.armed) {
            state.cno.notify();
            state.thread.wake();
        }
    }

    fn lock(&self) -> MutexGuard<'_, State> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

impl Evd for CompletionQueue {
    /// This comes back in the `EpConfig` of each endpoint that uses the queue.
    fn attachment(&self) -> Arc<dyn Any + Send + Sync> {
        Arc::new(self.clone())
    }

    fn poll(&mut self, out: &mut Completions) {
        self.lock().finished.drain(..).for_each(|completion| out.push(completion));
    }

    fn arm(&mut self) {
        self.lock().armed = true;
    }
}
