//! How a sleeping consumer waits in the place of the provider's thread.
//!
//! Both wait in `epoll_wait` on the one descriptor. For each event the kernel wakes one waiter: the last to have begun,
//! which is usually the consumer. Whoever is woken makes the pass, so it does no harm if that is the thread.

use std::io;
use std::os::fd::{AsRawFd, OwnedFd};
use std::time::{Duration, Instant};

use locks::{Condvar, Mutex};
use mio::unix::SourceFd;
use mio::{Interest, Registry, Token};
use rustix::event::Timespec;
use rustix::time::{Itimerspec, TimerfdClockId, TimerfdFlags, TimerfdTimerFlags, timerfd_create, timerfd_settime};
use smallvec::SmallVec;

use super::Poller;
use super::progress::{Shared, time_until};

const MAX_EVENTS: usize = 64;

#[derive(Clone, Copy, PartialEq, Eq)]
enum Consumer {
    Absent,
    Waiting,
    /// It must be woken, and the thread may have taken the event that was to do that.
    Wanted,
    Awake,
}

/// The one place beside the thread.
pub(super) struct StandIns {
    consumer: Mutex<Consumer>,
    has_woken: Condvar,
    /// Causes a pass at a deadline that a consumer's pass has set, and that the thread does not know.
    timer: OwnedFd,
}

impl StandIns {
    pub fn new(registry: &Registry) -> io::Result<Self> {
        let timer = timerfd_create(TimerfdClockId::Monotonic, TimerfdFlags::CLOEXEC | TimerfdFlags::NONBLOCK)?;
        registry.register(&mut SourceFd(&timer.as_raw_fd()), Poller::WAKE, Interest::READABLE)?;
        Ok(Self { consumer: Mutex::new(Consumer::Absent), has_woken: Condvar::new(), timer })
    }

    /// Gives `None` if another consumer has the place. epoll counts whole milliseconds, so the last is left to the caller.
    pub fn enter<'a>(shared: &'a Shared, deadline: Option<Instant>) -> Option<StandIn<'a>> {
        let milliseconds = time_until(deadline).map_or(-1, |time| time.as_millis().try_into().unwrap_or(i32::MAX));
        let mut consumer = shared.stand_ins.consumer.lock();
        (*consumer == Consumer::Absent && milliseconds != 0).then(|| {
            *consumer = Consumer::Waiting;
            StandIn { shared, milliseconds }
        })
    }

    pub fn wake_consumer(shared: &Shared) {
        let mut consumer = shared.stand_ins.consumer.lock();
        if *consumer == Consumer::Waiting {
            *consumer = Consumer::Wanted;
            drop(consumer);
            shared.wake();
        }
    }

    /// Keeps the thread out of its wait until a consumer that is wanted has left its own.
    pub fn make_way(shared: &Shared) {
        let mut consumer = shared.stand_ins.consumer.lock();
        while *consumer == Consumer::Wanted {
            shared.wake();
            shared.stand_ins.has_woken.wait(&mut consumer);
        }
    }

    fn set(&self, state: Consumer) {
        if std::mem::replace(&mut *self.consumer.lock(), state) == Consumer::Wanted {
            self.has_woken.notify_one();
        }
    }

    fn set_timer(&self, deadline: Instant) {
        // A time of 0 would stop it.
        let time = deadline.saturating_duration_since(Instant::now()).max(Duration::from_nanos(1));
        let Ok(it_value) = Timespec::try_from(time) else { return };
        let once = Itimerspec { it_interval: Timespec::default(), it_value };
        if let Err(error) = timerfd_settime(&self.timer, TimerfdTimerFlags::empty(), &once) {
            log::error!("cannot set the progress thread's timer: {error}");
        }
    }
}

/// A consumer's hold on that place.
pub(crate) struct StandIn<'a> {
    shared: &'a Shared,
    /// The timeout, or -1 for none.
    milliseconds: i32,
}

impl StandIn<'_> {
    /// Waits once, and makes a pass if anything is ready. The caller holds no lock.
    pub fn wait(self) -> Self {
        let (shared, mut events) = (self.shared, [libc::epoll_event { events: 0, u64: 0 }; MAX_EVENTS]);
        // rustix's call leaves an argument unset, which valgrind would report in users' programs.
        // SAFETY: `events` has room for that many.
        let count = unsafe {
            libc::epoll_wait(shared.registry.as_raw_fd(), events.as_mut_ptr(), MAX_EVENTS as i32, self.milliseconds)
        };
        // It fails if a signal comes, and the caller then waits again.
        let ready: SmallVec<[Token; MAX_EVENTS]> =
            events[..count.max(0) as usize].iter().map(|event| Token(event.u64 as usize)).collect();
        shared.stand_ins.set(Consumer::Awake);
        if !ready.is_empty() {
            shared.pass_for_thread(&ready, |deadline| shared.stand_ins.set_timer(deadline));
        }
        self
    }
}

impl Drop for StandIn<'_> {
    fn drop(&mut self) {
        self.shared.stand_ins.set(Consumer::Absent);
    }
}
