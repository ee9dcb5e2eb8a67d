//! Completion queues. Completions stay in their queue pair until polled, so this holds only the list of those to run.

use std::any::Any;
use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::SeqCst;

use dat_core::provider::{self, Cno, Completions};
use parking_lot::Mutex;

use crate::{Link, QueuePair};

/// This many queue pairs stay listed however idle they are, since polling so few costs less than one wake-up.
const ALWAYS_LISTED: usize = 2;
/// Past that, one that this many polls have found idle is left to its link's wake-ups.
const IDLE_POLLS: u32 = 1024;

/// A queue pair in a completion queue's list.
pub(crate) struct Listed<L> {
    pub pair: Arc<QueuePair<L>>,
    /// Whether its requests and its receives complete in that queue.
    pub polling: [bool; 2],
}

/// The side of a completion queue that queue pairs see.
pub(crate) struct CqHandle<L> {
    armed: AtomicBool,
    has_added: AtomicBool,
    added: Mutex<Vec<Listed<L>>>,
    cno: Arc<dyn Cno>,
}

impl<L> CqHandle<L> {
    #[inline]
    pub fn is_armed(&self) -> bool {
        self.armed.load(SeqCst)
    }

    pub fn list(&self, pair: Listed<L>) {
        self.added.lock().push(pair);
        self.has_added.store(true, SeqCst);
    }

    #[inline]
    pub fn notify(&self) {
        if self.is_armed() && self.armed.swap(false, SeqCst) {
            self.cno.notify();
        }
    }
}

pub(crate) struct CompletionQueue<L> {
    slot: Arc<CqHandle<L>>,
    listed: Vec<Listed<L>>,
}

impl<L: Link> CompletionQueue<L> {
    pub fn new(cno: Arc<dyn Cno>) -> Self {
        let slot = CqHandle { armed: false.into(), has_added: false.into(), added: Mutex::default(), cno };
        Self { slot: Arc::new(slot), listed: Vec::new() }
    }

    #[cold]
    fn take_added(&mut self) {
        self.slot.has_added.store(false, SeqCst);
        self.listed.append(&mut self.slot.added.lock());
    }

    /// Visits each listed queue pair with the idleness past which it should leave, and keeps those that stay.
    #[inline(always)]
    fn visit(&mut self, idle_limit: u32, mut stays: impl FnMut(&Listed<L>, &CqHandle<L>, u32) -> bool) {
        if self.slot.has_added.load(SeqCst) {
            self.take_added();
        }
        let mut index = 0;
        while let Some(pair) = self.listed.get(index) {
            let limit = if self.listed.len() > ALWAYS_LISTED { idle_limit } else { u32::MAX };
            if stays(pair, &self.slot, limit) {
                index += 1;
            } else {
                self.listed.swap_remove(index);
            }
        }
    }
}

impl<L: Link> provider::Evd for CompletionQueue<L> {
    fn attachment(&self) -> Arc<dyn Any + Send + Sync> {
        self.slot.clone()
    }

    fn poll(&mut self, out: &mut Completions) {
        self.visit(
            IDLE_POLLS,
            #[inline(always)]
            |listed, slot, limit| listed.pair.poll(slot, listed.polling, out, limit),
        );
    }

    fn arm(&mut self) {
        self.slot.armed.store(true, SeqCst);
        self.visit(1, |listed, slot, limit| listed.pair.arm(slot, limit));
    }

    fn disarm(&mut self) {
        self.slot.armed.store(false, SeqCst);
    }
}

impl<L> Drop for CompletionQueue<L> {
    fn drop(&mut self) {
        // Each of these refers back to the slot.
        let _joiners = std::mem::take(&mut *self.slot.added.lock());
    }
}
