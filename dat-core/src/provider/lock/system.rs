//! What favouring a thread needs of the system. Where that is missing, a lock is just its mutex.

#[cfg(all(target_os = "linux", target_pointer_width = "64", any(target_arch = "x86_64", target_arch = "aarch64")))]
mod implementation {
    use std::sync::Once;
    use std::sync::atomic::AtomicBool;
    use std::sync::atomic::Ordering::{Acquire, Release};
    use std::time::Duration;

    use rustix::thread::{MembarrierCommand, membarrier};

    static CAN_FENCE: AtomicBool = AtomicBool::new(false);

    /// Asks the kernel for its barrier. That takes milliseconds in a process with threads, so a post must not do it.
    pub fn prepare() {
        static ONCE: Once = Once::new();
        ONCE.call_once(|| CAN_FENCE.store(membarrier(MembarrierCommand::RegisterPrivateExpedited).is_ok(), Release));
    }

    pub fn can_fence_all_threads() -> bool {
        CAN_FENCE.load(Acquire)
    }

    /// Returns when every thread of the process has passed a full fence.
    pub fn fence_all_threads() {
        if let Err(error) = membarrier(MembarrierCommand::PrivateExpedited) {
            // A filter was installed since. No processor keeps a store to itself for this long.
            log::warn!("membarrier has stopped working, so posts and polls will be slower: {error}");
            CAN_FENCE.store(false, Release);
            std::thread::sleep(Duration::from_millis(20));
        }
    }

    /// The address of the thread's control block, which is not 0, and which no other live thread has.
    #[inline(always)]
    pub fn this_thread() -> usize {
        let address;
        // SAFETY: each reads the thread pointer, from where the platform's ABI keeps it.
        unsafe {
            #[cfg(target_arch = "x86_64")]
            std::arch::asm!("mov {}, fs:0", out(reg) address, options(nostack, nomem, preserves_flags));
            #[cfg(target_arch = "aarch64")]
            std::arch::asm!("mrs {}, tpidr_el0", out(reg) address, options(nostack, nomem, preserves_flags));
        }
        address
    }
}

#[cfg(not(all(
    target_os = "linux",
    target_pointer_width = "64",
    any(target_arch = "x86_64", target_arch = "aarch64")
)))]
mod implementation {
    pub fn prepare() {}

    pub fn can_fence_all_threads() -> bool {
        false
    }

    /// With nobody favoured, nothing calls this.
    pub fn fence_all_threads() {}

    /// With nobody favoured, threads need not be told apart.
    pub fn this_thread() -> usize {
        1
    }
}

pub use implementation::*;
