//! One adapter's place on a fabric, and all that is due to happen there.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::{Duration, Instant};

use crossbeam_channel::{Receiver, Sender};
use dat_core::provider::{Host, ProgressThread, Timers};
use dat_core::{Address, DtoStatus};
use locks::Mutex;

use crate::clock::Clock;
use crate::network::Network;

type Task = Box<dyn FnOnce() + Send>;

pub struct Port {
    /// No two ports in a process share one.
    pub number: u64,
    pub address: Address,
    pub network: Arc<Network>,
    pub host: Host,
    /// Absent on a test's clock.
    pub thread: Option<ProgressThread>,
    /// Absent once the adapter has closed.
    agenda: Mutex<Option<Timers<Task>>>,
    /// What is due at once in real time. Links use it, so it takes no lock.
    immediate: (Sender<Task>, Receiver<Task>),
    closed: AtomicBool,
    has_failures: AtomicBool,
    failures: Mutex<Failures>,
}

/// The requests that are to fail, by their number in a count that runs while there are any.
#[derive(Default)]
struct Failures {
    posted: u64,
    planned: BTreeMap<u64, DtoStatus>,
}

impl Port {
    pub fn new(
        number: u64,
        address: Address,
        network: Arc<Network>,
        host: Host,
        thread: Option<ProgressThread>,
    ) -> Self {
        let (agenda, immediate) = (Mutex::new(Some(Timers::default())), crossbeam_channel::unbounded());
        let (closed, has_failures, failures) = Default::default();
        Self { number, address, network, host, thread, agenda, immediate, closed, has_failures, failures }
    }

    /// The name by which its adapter's attributes lead back to it.
    pub fn device(&self) -> String {
        format!("mock{}", self.number)
    }

    #[inline]
    pub fn clock(&self) -> &Clock {
        &self.network.clock
    }

    /// Runs `task` after `delay`, with no lock held, unless the adapter closes first. Call it under any lock.
    pub fn after(&self, delay: Duration, task: impl FnOnce() + Send + 'static) {
        if delay.is_zero() && self.clock().is_real() {
            // The receiver lives beside the sender, so this cannot fail.
            let _ = self.immediate.0.send(Box::new(task));
            if self.closed.load(Ordering::SeqCst) {
                return self.immediate.1.try_iter().for_each(drop);
            }
        } else if let Some(agenda) = &mut *self.agenda.lock() {
            agenda.insert(self.clock().after(delay), Box::new(task));
        }
        self.wake();
    }

    /// Runs `task` after one step of the hardware.
    pub fn soon(&self, task: impl FnOnce() + Send + 'static) {
        self.after(self.clock().step(), task);
    }

    pub fn wake(&self) {
        self.thread.iter().for_each(ProgressThread::wake);
    }

    /// Runs what is due, and returns when more will be.
    pub fn pass(&self) -> Option<Instant> {
        // Tasks that arrive meanwhile wake the thread again, so a busy link cannot keep timers or the core waiting.
        self.immediate.1.try_iter().take(self.immediate.1.len()).for_each(|task| task());
        let now = self.clock().now();
        let due = || self.agenda.lock().as_mut()?.pop_due(now);
        while let Some(task) = due() {
            task();
        }
        self.host.run(now).into_iter().chain(self.next_task()).min()
    }

    pub fn next_task(&self) -> Option<Instant> {
        self.agenda.lock().as_ref()?.next_deadline()
    }

    /// Drops all tasks, now and later: they refer back to the port.
    pub fn close(&self) {
        self.thread.iter().for_each(ProgressThread::stop);
        self.closed.store(true, Ordering::SeqCst);
        self.immediate.1.try_iter().for_each(drop);
        let _agenda = self.agenda.lock().take();
    }

    /// Has the `nth` request from now fail, counting from 1.
    pub fn plan_failure(&self, nth: u64, status: DtoStatus) {
        let failures = &mut *self.failures.lock();
        failures.planned.insert(failures.posted.saturating_add(nth), status);
        self.has_failures.store(true, Ordering::Release);
    }

    /// Counts a request, and returns the status with which it is to fail.
    #[inline]
    pub fn take_failure(&self) -> Option<DtoStatus> {
        if !self.has_failures.load(Ordering::Acquire) {
            return None;
        }
        let failures = &mut *self.failures.lock();
        failures.posted += 1;
        let status = failures.planned.remove(&failures.posted);
        self.has_failures.store(!failures.planned.is_empty(), Ordering::Release);
        status
    }
}
