//! The queue that endpoints share receives through.

use std::collections::VecDeque;
use std::sync::{Arc, Weak};

use dat_core::Result;
use dat_core::provider::{self, FaultSink, Segment};
use locks::Mutex;
use smallvec::SmallVec;

use crate::keys::Dependant;

pub(crate) struct Receive {
    pub slot: u32,
    pub segments: SmallVec<[Segment; 1]>,
}

#[derive(Clone)]
pub(crate) struct SharedQueue(Arc<Mutex<State>>);

struct State {
    receives: VecDeque<Receive>,
    /// Queue pairs with a message that found none, oldest first.
    waiting: VecDeque<Weak<dyn Dependant>>,
    low_watermark: usize,
    sink: FaultSink,
}

impl State {
    fn wait(&mut self, waiter: Option<&Weak<dyn Dependant>>) {
        let Some(waiter) = waiter else { return };
        // A queue that stays empty may outlive any number of connections.
        if self.waiting.len() == self.waiting.capacity() {
            self.waiting.retain(|waiter| waiter.strong_count() > 0);
            self.waiting.reserve(self.waiting.len());
        }
        self.waiting.push_back(waiter.clone());
    }
}

impl SharedQueue {
    pub fn new(sink: FaultSink) -> Self {
        Self(Arc::new(Mutex::new(State {
            receives: VecDeque::new(),
            waiting: VecDeque::new(),
            low_watermark: 0,
            sink,
        })))
    }

    /// Takes the oldest receive. If there is none, `waiter` is told of the next.
    pub fn take(&self, waiter: Option<&Weak<dyn Dependant>>) -> Option<Receive> {
        let mut state = self.0.lock();
        let receive = state.receives.pop_front();
        if receive.is_none() {
            state.wait(waiter);
        } else if state.receives.len() < state.low_watermark {
            state.low_watermark = 0;
            state.sink.low_watermark();
        }
        receive
    }

    /// Whether there is a receive. If not, `waiter` is told of the next.
    pub fn has_receive(&self, waiter: Option<&Weak<dyn Dependant>>) -> bool {
        let mut state = self.0.lock();
        let is_empty = state.receives.is_empty();
        state.wait(waiter.filter(|_| is_empty));
        !is_empty
    }

    /// Whether any queue pair is waiting for a receive.
    pub fn is_wanted(&self) -> bool {
        !self.0.lock().waiting.is_empty()
    }

    /// Takes back a receive that a queue pair took and did not complete. The caller holds no queue pair's lock.
    pub fn restore(&self, receive: Receive) {
        self.0.lock().receives.push_front(receive);
        self.serve_waiting();
    }

    fn serve_waiting(&self) {
        loop {
            let mut state = self.0.lock();
            let next = if state.receives.is_empty() { None } else { state.waiting.pop_front() };
            drop(state);
            let Some(waiter) = next else { return };
            waiter.upgrade().inspect(|waiter| waiter.receive_posted());
        }
    }
}

impl provider::Srq for SharedQueue {
    unsafe fn post(&self, slot: u32, segments: &[Segment]) -> Result<()> {
        let mut state = self.0.lock();
        state.receives.push_back(Receive { slot, segments: segments.into() });
        if !state.waiting.is_empty() {
            drop(state);
            self.serve_waiting();
        }
        Ok(())
    }

    fn resize(&self, _depth: u32) -> Result<()> {
        Ok(())
    }

    fn set_low_watermark(&self, mark: u32) -> Result<()> {
        let mut state = self.0.lock();
        state.low_watermark = mark as usize;
        if state.receives.len() < state.low_watermark {
            state.low_watermark = 0;
            state.sink.low_watermark();
        }
        Ok(())
    }

    fn close(&self) -> Result<()> {
        self.0.lock().receives.clear();
        Ok(())
    }
}
