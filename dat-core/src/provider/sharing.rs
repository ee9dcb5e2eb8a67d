//! Yielding, for a poller that must know whether it shares its processor.

/// Lets other threads run, and returns whether this thread shares its processor with one.
///
/// The system is asked, since a yield's time proves nothing: on some hosts, one that runs no other thread takes as long
/// as a switch does on others.
pub fn yield_processor() -> bool {
    system::yield_processor()
}

#[cfg(not(windows))]
mod system {
    use std::cell::Cell;
    use std::mem::MaybeUninit;

    /// Asking is a second system call, which would hold up the thread that shares the processor.
    pub(super) const YIELDS_WITHOUT_ASKING: u8 = 7;

    thread_local! {
        static PREEMPTIONS: Cell<libc::c_long> = const { Cell::new(0) };
        static YIELDS_LEFT: Cell<u8> = const { Cell::new(0) };
    }

    pub fn yield_processor() -> bool {
        std::thread::yield_now();
        if let Some(left) = YIELDS_LEFT.get().checked_sub(1) {
            YIELDS_LEFT.set(left);
            return true;
        }
        let count = preemptions();
        let is_shared = PREEMPTIONS.replace(count) != count;
        YIELDS_LEFT.set(if is_shared { YIELDS_WITHOUT_ASKING } else { 0 });
        is_shared
    }

    /// How often this thread has lost its processor while it could run.
    pub(super) fn preemptions() -> libc::c_long {
        let mut usage = MaybeUninit::<libc::rusage>::zeroed();
        // SAFETY: the pointer is to a whole `rusage`, which holds only integers, and so is valid even if the call fails.
        unsafe {
            libc::getrusage(libc::RUSAGE_THREAD, usage.as_mut_ptr());
            usage.assume_init().ru_nivcsw
        }
    }
}

#[cfg(windows)]
mod system {
    pub fn yield_processor() -> bool {
        // SAFETY: the call has no arguments.
        unsafe { windows_sys::Win32::System::Threading::SwitchToThread() != 0 }
    }
}

#[cfg(all(test, not(windows)))]
mod tests {
    use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

    use rustix::thread::{CpuSet, sched_getcpu, sched_setaffinity};

    use super::system::{YIELDS_WITHOUT_ASKING, preemptions};
    use super::yield_processor;

    #[test]
    fn a_processor_counts_as_shared_only_after_another_thread_has_run() {
        let shared = (0..1000).filter(|_| yield_processor()).count();
        assert!(shared <= preemptions() as usize * usize::from(YIELDS_WITHOUT_ASKING + 1), "{shared}");
    }

    #[test]
    fn a_thread_on_the_same_processor_is_noticed() {
        let mut only = CpuSet::new();
        only.set(sched_getcpu());
        sched_setaffinity(None, &only).unwrap();
        let is_done = AtomicBool::new(false);
        let shared = std::thread::scope(|scope| {
            scope.spawn(|| {
                while !is_done.load(Relaxed) {
                    std::thread::yield_now();
                }
            });
            let (before, mut shared) = (preemptions(), 0);
            while preemptions() < before + 100 {
                shared += u32::from(yield_processor());
            }
            is_done.store(true, Relaxed);
            shared
        });
        assert!(shared >= 50, "{shared}");
    }
}
