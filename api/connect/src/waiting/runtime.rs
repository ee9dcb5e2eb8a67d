//! Waiting in the reactor of the tokio runtime that polls a future.

use std::cell::Cell;
use std::future::poll_fn;
use std::io;
use std::mem::ManuallyDrop;
use std::os::fd::{AsRawFd, OwnedFd, RawFd};
use std::sync::{Arc, OnceLock, Weak};
use std::task::{Context, Poll, Waker};
use std::time::{Duration, Instant};

use dat_core::provider::fork::{CloseOnFork, PerProcess, Process};
use locks::Mutex;
use rustix::time::{Itimerspec, TimerfdClockId, TimerfdFlags, TimerfdTimerFlags, Timespec};
use tokio::io::Interest;
use tokio::io::unix::AsyncFd;
use tokio::runtime::{Handle, Id};

use super::clock::{Clock, Timer};
use super::watched::attempt;
use super::{Direction, IS_BLOCKED, Source, Watched};

thread_local! {
    /// A runtime that has no I/O driver. tokio says so only by a panic, which need not be printed again.
    static WITHOUT_DRIVER: Cell<Option<Id>> = const { Cell::new(None) };
}

/// The runtime whose reactor will turn while the polling task waits.
fn current() -> Option<Id> {
    let id = Handle::try_current().ok()?.id();
    (!IS_BLOCKED.get() && WITHOUT_DRIVER.get() != Some(id)).then_some(id)
}

/// A descriptor's place in the first runtime that waited for it.
#[derive(Default)]
pub(super) struct InRuntime(OnceLock<Option<Place>>);

struct Place {
    runtime: Id,
    process: Process,
    descriptor: ManuallyDrop<AsyncFd<RawFd>>,
}

impl Drop for Place {
    fn drop(&mut self) {
        // A forked child shares its parent's reactor, and may find it locked.
        if !self.process.is_inherited() {
            // SAFETY: this is its last use.
            unsafe { ManuallyDrop::drop(&mut self.descriptor) }
        }
    }
}

impl InRuntime {
    /// Returns whether this call has given it a place.
    ///
    /// # Safety
    ///
    /// The descriptor stays open while this lives.
    pub unsafe fn register(&self, io: &impl Source) -> bool {
        let Some(runtime) = self.0.get().is_none().then(current).flatten() else { return false };
        let place = self.0.get_or_init(|| {
            let interest = Interest::READABLE | Interest::WRITABLE;
            // SAFETY: the caller's promise.
            let register = || unsafe { AsyncFd::register_with_interest(io.as_fd().as_raw_fd(), interest) };
            let registered = log::contain_panic(register);
            WITHOUT_DRIVER.set(registered.is_none().then_some(runtime));
            Some(Place { runtime, process: Process::current(), descriptor: ManuallyDrop::new(registered?.ok()?) })
        });
        place.is_some()
    }

    /// Gives `None` if that runtime cannot be relied on to wake this task, or has shut down.
    pub fn poll_io<R>(
        &self,
        direction: Direction,
        context: &mut Context<'_>,
        mut call: impl FnMut() -> io::Result<R>,
        is_drained: impl Fn(&R) -> bool,
    ) -> Option<Poll<io::Result<R>>> {
        let place = self.0.get()?.as_ref()?;
        loop {
            let polled = match direction {
                Direction::Read => place.descriptor.poll_read_ready(context),
                Direction::Write => place.descriptor.poll_write_ready(context),
            };
            let Poll::Ready(ready) = polled else { return (current() == Some(place.runtime)).then_some(Poll::Pending) };
            let mut ready = ready.ok()?;
            let result = attempt(&mut call);
            if result.as_ref().is_none_or(|result| result.as_ref().is_ok_and(&is_drained)) {
                ready.clear_ready();
            }
            if let Some(result) = result {
                return Some(Poll::Ready(result));
            }
        }
    }
}

/// A runtime's clock, whose alarm a task of the runtime's awaits. tokio's own timers would panic in a runtime that has only
/// the I/O driver.
struct Alarm {
    runtime: Id,
    clock: Arc<Clock>,
    timer: Watched<OwnedFd>,
}

impl Alarm {
    /// It lasts while its task does, which ends when it rings with no timer left.
    fn of(runtime: Id) -> Option<Arc<Self>> {
        static ALARMS: PerProcess<Mutex<Vec<Weak<Alarm>>>> = PerProcess::new();
        let mut alarms = ALARMS.get().lock();
        alarms.retain(|alarm| alarm.strong_count() > 0);
        alarms.iter().filter_map(Weak::upgrade).find(|alarm| alarm.runtime == runtime).or_else(|| {
            let flags = TimerfdFlags::CLOEXEC | TimerfdFlags::NONBLOCK;
            let timer = CloseOnFork::open(|| rustix::time::timerfd_create(TimerfdClockId::Monotonic, flags)).ok()?;
            let alarm = Arc::new(Self { runtime, clock: Clock::new(), timer: Watched::new(timer) });
            alarms.push(Arc::downgrade(&alarm));
            Some(alarm)
        })
    }

    fn set(&self, time: Instant) {
        // A time of zero would disarm it.
        let left = time.saturating_duration_since(Instant::now()).max(Duration::from_nanos(1));
        let setting = Itimerspec { it_interval: Timespec::default(), it_value: left.try_into().unwrap_or_default() };
        // It fails only for a wrong descriptor or time.
        let _ = rustix::time::timerfd_settime(&*self.timer, TimerfdTimerFlags::empty(), &setting);
    }

    async fn serve(self: Arc<Self>) {
        let read = |timer: &OwnedFd| Ok(rustix::io::read(timer, &mut [0; 8])?);
        while poll_fn(|context| self.timer.poll_io(Direction::Read, context, read, |_| true)).await.is_ok()
            && self.clock.ring(|next| self.set(next))
        {}
    }
}

/// Has the runtime wake a task at a time, if there is one that can.
pub(super) fn set_timer(time: Instant, waker: &Waker) -> Option<Timer> {
    let (alarm, mut is_first) = (Alarm::of(current()?)?, false);
    let timer = Timer::new(&alarm.clock, time, waker, |had_none| {
        is_first = had_none;
        alarm.set(time);
    });
    if is_first {
        tokio::spawn(alarm.serve());
    }
    Some(timer)
}
