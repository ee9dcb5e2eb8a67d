//! The part of a slot that the data path reads with no pin.
//!
//! It leads to an endpoint's or a queue's lock, which is never freed either. The core checks under that lock that the handle is the
//! context of the endpoint or the queue that it finds, so a stale value here only sends the call the pinned way.

use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::sync::atomic::{AtomicU32, AtomicUsize};

use dat_abi::*;
use dat_core::raw::{Dequeuer, Doorbell};

use super::Slot;
use crate::counters::CallCount;

#[derive(Default)]
pub struct Unpinned {
    doorbell: AtomicUsize,
    dequeuer: AtomicUsize,
    /// What an EVD's dequeue returns if it finds nothing.
    empty_code: AtomicU32,
    pub empty_dequeues: CallCount,
    pub fruitful_dequeues: CallCount,
}

impl Unpinned {
    /// # Safety
    /// `handle` is null, a small number or was once a handle.
    #[inline(always)]
    pub unsafe fn of(handle: DAT_HANDLE) -> Option<&'static Self> {
        // SAFETY: the caller's promise.
        unsafe { Slot::at(handle) }.map(|slot| &slot.unpinned)
    }

    pub(super) fn reset(&self) {
        self.doorbell.store(0, Relaxed);
        self.dequeuer.store(0, Relaxed);
        self.empty_dequeues.reset();
        self.fruitful_dequeues.reset();
    }

    #[inline(always)]
    pub fn doorbell(&self) -> Doorbell {
        // SAFETY: only 0 and the words of doorbells are stored there.
        unsafe { Doorbell::from_word(self.doorbell.load(Relaxed)) }
    }

    pub fn set_doorbell(&self, doorbell: Doorbell) {
        self.doorbell.store(doorbell.to_word(), Relaxed);
    }

    #[inline(always)]
    pub fn dequeuer(&self) -> Dequeuer {
        // SAFETY: only 0 and the words of dequeuers are stored there.
        unsafe { Dequeuer::from_word(self.dequeuer.load(Acquire)) }
    }

    pub fn set_queue(&self, dequeuer: Dequeuer, empty_code: DAT_RETURN) {
        self.empty_code.store(empty_code, Relaxed);
        self.dequeuer.store(dequeuer.to_word(), Release);
    }

    /// Counts a dequeue, and gives its return code.
    #[inline(always)]
    pub fn count_dequeue(&self, has_event: bool) -> DAT_RETURN {
        if has_event {
            self.fruitful_dequeues.add();
            DAT_SUCCESS
        } else {
            self.empty_dequeues.add();
            self.empty_code.load(Relaxed)
        }
    }
}
