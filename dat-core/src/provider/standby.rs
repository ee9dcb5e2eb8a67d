//! How a provider's thread waits while a runtime makes its passes.
//!
//! The runtime may be blocked or gone, so the thread still wakes for the first event after a quiet time. It leaves that to
//! the runtime for a moment, and while the runtime goes on helping it only makes a pass now and then.

use std::io;
use std::os::fd::{AsFd, OwnedFd};
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::SeqCst;
use std::time::{Duration, Instant};

use rustix::event::{EventfdFlags, PollFd, PollFlags, Timespec, eventfd, poll};
use rustix::io::Errno;

use super::progress::time_until;

const GRACE: Duration = Duration::from_millis(1);
const PAUSE: Duration = Duration::from_millis(4);

pub(super) struct Standby {
    /// Ends the thread's wait. The poller's own waker would not, as the runtime may take its event.
    interrupt: OwnedFd,
    is_expected: AtomicBool,
    has_helped: AtomicBool,
    is_watching: AtomicBool,
    /// When the thread will make a pass unwoken.
    planned: locks::Mutex<Option<Instant>>,
}

impl Standby {
    pub fn new() -> io::Result<Self> {
        Ok(Self {
            interrupt: eventfd(0, EventfdFlags::CLOEXEC | EventfdFlags::NONBLOCK)?,
            is_expected: false.into(),
            has_helped: false.into(),
            is_watching: false.into(),
            planned: None.into(),
        })
    }

    pub fn is_helped(&self) -> bool {
        self.is_expected.load(SeqCst)
    }

    pub fn expect_help(&self) {
        self.is_expected.store(true, SeqCst);
    }

    /// Records the deadline of the thread's last pass, before any helper can make another.
    pub fn plan(&self, deadline: Option<Instant>) {
        *self.planned.lock() = deadline;
    }

    /// Returns when the thread should make a pass.
    pub fn wait(&self, events: &impl AsFd, deadline: Option<Instant>) -> io::Result<()> {
        let interrupt = || PollFd::new(&self.interrupt, PollFlags::IN);
        let sleep = |time| {
            let end = Instant::now() + time;
            let is_whole = deadline.is_none_or(|deadline| end < deadline);
            wait_for(&mut [interrupt()], if is_whole { Some(end) } else { deadline }).map(|woken| is_whole && !woken)
        };
        if self.has_helped.swap(false, SeqCst) {
            sleep(PAUSE)?;
        } else {
            let mut both = [interrupt(), PollFd::new(events, PollFlags::IN)];
            self.is_watching.store(true, SeqCst);
            wait_for(&mut both, deadline)?;
            self.is_watching.store(false, SeqCst);
            if !both[1].revents().is_empty() && sleep(GRACE)? && !self.has_helped.load(SeqCst) {
                self.is_expected.store(false, SeqCst);
            }
        }
        // It fails only if the counter is 0.
        let _ = rustix::io::read(&self.interrupt, &mut [0; 8]);
        Ok(())
    }

    /// Makes a pass on the runtime's thread, and tells the provider's if that has brought its deadline forward.
    pub fn help(&self, pass: impl FnOnce() -> Option<Instant>) {
        // The thread may have missed the event, and would go on waking in the kernel for each.
        let is_first = !self.has_helped.swap(true, SeqCst) && self.is_watching.load(SeqCst);
        let deadline = pass();
        let mut planned = self.planned.lock();
        if is_first || deadline.is_some_and(|deadline| planned.is_none_or(|planned| deadline < planned)) {
            *planned = deadline;
            self.interrupt();
        }
    }

    /// Has the thread make a pass at once.
    pub fn interrupt(&self) {
        // It fails only if the counter is full, and so readable.
        let _ = rustix::io::write(&self.interrupt, &1u64.to_ne_bytes());
    }
}

/// Returns whether one is readable.
fn wait_for(descriptors: &mut [PollFd<'_>], deadline: Option<Instant>) -> io::Result<bool> {
    match poll(descriptors, time_until(deadline).and_then(|time| Timespec::try_from(time).ok()).as_ref()) {
        Err(Errno::INTR) => Ok(false),
        ready => Ok(ready? > 0),
    }
}
