//! Timers that share one alarm.

use std::sync::Arc;
use std::task::Waker;
use std::time::Instant;

use dat_core::provider::fork::Process;
use dat_core::provider::{TimerKey, Timers};
use locks::Mutex;

/// Its alarm is never put back. So a run of timeouts that are cancelled in time sets it once, and not once each.
pub(super) struct Clock {
    process: Process,
    state: Mutex<State>,
}

#[derive(Default)]
struct State {
    timers: Timers<Waker>,
    alarm: Option<Instant>,
}

impl Clock {
    pub fn new() -> Arc<Self> {
        Arc::new(Self { process: Process::current(), state: Mutex::default() })
    }

    pub fn alarm(&self) -> Option<Instant> {
        self.state.lock().alarm
    }

    /// Wakes the tasks whose time has come. Returns whether there is a next alarm, which `set_alarm` has then been given.
    pub fn ring(&self, set_alarm: impl FnOnce(Instant)) -> bool {
        let (now, mut state) = (Instant::now(), self.state.lock());
        let due: Vec<_> = std::iter::from_fn(|| state.timers.pop_due(now)).collect();
        state.alarm = state.alarm.filter(|alarm| *alarm > now).or(state.timers.next_deadline());
        let goes_on = state.alarm.map(set_alarm).is_some();
        drop(state);
        for waker in due {
            log::contain_panic(|| waker.wake());
        }
        goes_on
    }
}

/// One task's place on a clock, until this is dropped.
pub(crate) struct Timer(Arc<Clock>, TimerKey);

impl Timer {
    /// If the alarm must come sooner for it, `set_alarm` is called, and told whether there was none.
    pub(super) fn new(clock: &Arc<Clock>, time: Instant, waker: &Waker, set_alarm: impl FnOnce(bool)) -> Self {
        let (waker, mut state) = (waker.clone(), clock.state.lock());
        if state.alarm.is_none_or(|alarm| time < alarm) {
            set_alarm(state.alarm.replace(time).is_none());
        }
        Self(clock.clone(), state.timers.insert(time, waker))
    }
}

impl Drop for Timer {
    fn drop(&mut self) {
        // A forked child may find the clock locked.
        if !self.0.process.is_inherited() {
            let _waker = self.0.state.lock().timers.cancel(self.1);
        }
    }
}
