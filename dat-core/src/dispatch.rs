//! Work that must wait until no lock is held.
//!
//! Providers report from inside their own locks, and from inside calls that the core made under its locks. So a report
//! only joins this queue, and whichever thread next leaves the library, or the provider's thread, carries it out.
//! Steps run one at a time and in order, which also orders events across connections.

use std::sync::atomic::Ordering::SeqCst;

use crossbeam_channel::{Receiver, Sender};

use crate::sync::AtomicBool;

type Job = Box<dyn FnOnce() + Send>;

enum Call {
    Step(Job),
    /// The consumer's code. It may call back in and wait, so it must not stand in the way of steps.
    Callback(Job),
}

pub(crate) struct DeferredCalls {
    sender: Sender<Call>,
    receiver: Receiver<Call>,
    is_pending: AtomicBool,
    running: AtomicBool,
}

impl DeferredCalls {
    pub fn new() -> Self {
        let (sender, receiver) = crossbeam_channel::unbounded();
        Self { sender, receiver, is_pending: AtomicBool::default(), running: AtomicBool::default() }
    }

    pub fn step(&self, job: impl FnOnce() + Send + 'static) {
        self.send(Call::Step(Box::new(job)));
    }

    pub fn callback(&self, job: impl FnOnce() + Send + 'static) {
        self.send(Call::Callback(Box::new(job)));
    }

    fn send(&self, call: Call) {
        // The receiver lives beside the sender, so this cannot fail.
        let _ = self.sender.send(call);
        self.is_pending.store(true, SeqCst);
    }

    /// Whether there is mail that no thread is about to run.
    pub fn is_unattended(&self) -> bool {
        self.is_pending.load(SeqCst) && !self.running.load(SeqCst)
    }

    #[inline(always)]
    pub fn is_pending(&self) -> bool {
        self.is_pending.load(SeqCst)
    }

    #[inline]
    pub fn dispatch(&self) {
        if self.is_pending() {
            self.drain();
        }
    }

    #[cold]
    #[inline(never)]
    fn drain(&self) {
        let mut callbacks = Vec::new();
        // A thread that finds another at work leaves its mail to that one, which looks again after it steps down.
        while self.is_pending.load(SeqCst) && !self.running.swap(true, SeqCst) {
            self.is_pending.store(false, SeqCst);
            for call in self.receiver.try_iter() {
                match call {
                    Call::Step(job) => job(),
                    Call::Callback(job) => callbacks.push(job),
                }
            }
            self.running.store(false, SeqCst);
        }
        for callback in callbacks {
            log::contain_panic(callback);
        }
    }
}
