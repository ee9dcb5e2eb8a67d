//! Delivers what connections have accepted when the process exits, as a kernel does for its sockets.

use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Weak};
use std::time::Duration;

use dat_core::provider::fork::Inherited;
use slab::Slab;

use super::Pump;
use crate::protocol::Ending;

/// An exit must end, so it gives up on a peer that takes nothing for this long, and for a microsecond more for each byte
/// of the oldest request.
const STALL_TIME: Duration = Duration::from_secs(10);
const STALL_TIME_PER_BYTE: Duration = Duration::from_micros(1);
const LONGEST_STALL_TIME: Duration = Duration::from_secs(30);

static CONNECTIONS: Inherited<Slab<Weak<Pump>>> = Inherited::new(Slab::new());

/// A connection's place among those that an exit waits for.
pub(super) struct Entry(usize);

impl Entry {
    pub fn new(pump: Weak<Pump>) -> Self {
        static IS_HOOKED: AtomicBool = AtomicBool::new(false);
        if !IS_HOOKED.swap(true, Ordering::Relaxed) {
            // SAFETY: `drain_all` takes no argument, and the C library runs it before it unloads this code.
            unsafe { libc::atexit(drain_all) };
        }
        Self(CONNECTIONS.lock().insert(pump))
    }
}

impl Drop for Entry {
    fn drop(&mut self) {
        CONNECTIONS.lock().remove(self.0);
    }
}

/// `std::process::exit` ends the other threads first, and only then may the C library run its handlers.
#[cfg(windows)]
fn threads_have_ended() -> bool {
    windows_link::link!("ntdll.dll" "system" fn RtlDllShutdownInProgress() -> u8);
    // SAFETY: the call has no arguments.
    unsafe { RtlDllShutdownInProgress() != 0 }
}

/// It needs the adapters' threads. All connections drain at once, so stalled ones cost one wait between them.
extern "C" fn drain_all() {
    #[cfg(windows)]
    if threads_have_ended() {
        return;
    }
    let mut pumps: Vec<Arc<Pump>> = CONNECTIONS.lock().iter().filter_map(|(_, pump)| pump.upgrade()).collect();
    let inherited: Vec<_> = pumps.extract_if(.., |pump| pump.is_inherited()).collect();
    std::mem::forget(inherited);
    // Other threads may go on making requests, and those are not waited for.
    let unfinished = |pump: Arc<Pump>| {
        let last = pump.lock().requests.last_number();
        (!pump.check_stall(last, None)).then_some((pump, last))
    };
    let pumps: Vec<_> = pumps.into_iter().filter_map(unfinished).collect();
    pumps.iter().for_each(|(pump, last)| crate::block_on(pump.delivered(*last)));
    for error in pumps.iter().filter_map(|(pump, _)| pump.lock().check_unseen().err()) {
        log::error!("exiting without having delivered all that was sent: {error}");
    }
}

impl Pump {
    /// Returns whether the requests up to `last` have ended. `before` is the count of completed posts at the last check.
    fn check_stall(&self, last: u64, before: Option<u64>) -> bool {
        let mut state = self.lock();
        if state.has_delivered(last) {
            return true;
        }
        let completed = state.requests.completed;
        // A thread that is copying a long request has the pump, and is getting on.
        if before == Some(completed) && state.pass.is_some() {
            let cause = "the exit gave up on its requests, as the peer has stopped taking them";
            state.unseen_failure.get_or_insert(Ending::broken(cause.into()));
            drop(state);
            self.disconnect();
            return true;
        }
        let moving = STALL_TIME_PER_BYTE * state.requests.oldest_len().try_into().unwrap_or(u32::MAX);
        drop(state);
        self.after(LONGEST_STALL_TIME.min(STALL_TIME + moving), move |pump| {
            _ = pump.check_stall(last, Some(completed))
        });
        false
    }
}
