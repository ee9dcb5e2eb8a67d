//! Stopping, resuming and killing workers.

use std::io;
use std::mem::MaybeUninit;
use std::sync::atomic::Ordering::SeqCst;

use rustix::process::{Pid, Signal, kill_process};

use super::board::Side;
use crate::outcome::Outcome;

/// A timer that stops this process. Unlike a signal from another process, it can be aimed at a copy that lasts some
/// microseconds, however busy the processors are.
pub(super) struct StopTimer(libc::timer_t);

impl StopTimer {
    pub fn new() -> Outcome<Self> {
        // SAFETY: zeros are a valid `sigevent`.
        let mut event: libc::sigevent = unsafe { std::mem::zeroed() };
        (event.sigev_notify, event.sigev_signo) = (libc::SIGEV_SIGNAL, libc::SIGSTOP);
        let mut timer = MaybeUninit::uninit();
        // SAFETY: both pointers are to live values of the right types.
        let made = unsafe { libc::timer_create(libc::CLOCK_MONOTONIC, &mut event, timer.as_mut_ptr()) };
        check!(made == 0, "timer_create failed: {}", io::Error::last_os_error());
        // SAFETY: the call succeeded, so it stored the timer.
        Ok(Self(unsafe { timer.assume_init() }))
    }

    /// `nanos` is above 0, and under a second.
    pub fn start(&self, nanos: u32) -> Outcome {
        // SAFETY: zeros are a valid `itimerspec`.
        let mut time: libc::itimerspec = unsafe { std::mem::zeroed() };
        time.it_value.tv_nsec = nanos as _;
        // SAFETY: the timer is never deleted, and the old value is not asked for.
        let set = unsafe { libc::timer_settime(self.0, 0, &time, std::ptr::null_mut()) };
        check!(set == 0, "timer_settime failed: {}", io::Error::last_os_error());
        Ok(())
    }
}

/// The coordinator reaps no worker while a schedule runs, so the id cannot have passed to another process.
pub(super) fn signal(side: &Side, signal: Signal) -> Outcome {
    let Some(pid) = Pid::from_raw(side.pid.load(SeqCst)) else { fail!("the peer has no process id") };
    Ok(kill_process(pid, signal)?)
}
