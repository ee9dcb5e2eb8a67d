//! Delivers what streams have accepted when the process exits, as a kernel does for its sockets.

use std::sync::{Arc, Once, Weak};
use std::time::Duration;

use parking_lot::Mutex;
use slab::Slab;

use super::Pump;

/// Longer than `close` waits, since nobody is left to hear of a failure.
const EXIT_STALL_TIME: Duration = Duration::from_secs(10);

static CONNECTIONS: Mutex<Slab<Weak<Pump>>> = Mutex::new(Slab::new());

/// A connection's place among those that an exit waits for.
pub(super) struct Entry(usize);

impl Entry {
    pub fn new(pump: Weak<Pump>) -> Self {
        static HOOK: Once = Once::new();
        // SAFETY: `drain_all` takes no argument, and the C library runs it before it unloads this code.
        HOOK.call_once(|| _ = unsafe { libc::atexit(drain_all) });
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
    pumps.retain(|pump| !pump.state.lock().may_disconnect());
    let closing: Vec<_> = pumps.iter().map(|pump| pump.start_closing(EXIT_STALL_TIME)).collect();
    closing.iter().for_each(|closing| pollster::block_on(closing.drained()));
    for error in pumps.iter().filter_map(|pump| pump.state.lock().check_unseen().err()) {
        log::error!("exiting without having delivered all that was sent: {error}");
    }
}
