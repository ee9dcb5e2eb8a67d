//! Locks with `parking_lot`'s interface that work in a forked child.
//!
//! `parking_lot` queues the waiters of all its locks in one table. A child inherits that table with its buckets locked as
//! they were, and with entries in the stacks of threads that it does not have, so even a lock of its own can hang. On
//! Linux each of these locks is a futex instead, whose waiters the kernel keeps.

#[cfg(target_os = "linux")]
mod biased;
#[cfg(target_os = "linux")]
mod futex;

#[cfg(target_os = "linux")]
pub use biased::{BiasedGuard, BiasedMutex, allow_bias};
#[cfg(target_os = "linux")]
pub use futex::*;
#[cfg(not(target_os = "linux"))]
pub use parking_lot::{Condvar, MappedMutexGuard, Mutex, MutexGuard, ReentrantMutex, ReentrantMutexGuard, RwLock};
#[cfg(not(target_os = "linux"))]
pub use parking_lot::{Mutex as BiasedMutex, MutexGuard as BiasedGuard};

/// Does nothing, since only Linux has biased locks.
#[cfg(not(target_os = "linux"))]
pub fn allow_bias() {}
