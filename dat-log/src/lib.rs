//! The `log` crate, with macros that survive a logger's panic.
//!
//! The library logs in the middle of posts and on its own threads, where unwinding would free posted memory or leave
//! state half-changed. Its crates depend on this one under the name `log`, so no call can miss the protection.

use std::panic::{AssertUnwindSafe, catch_unwind};

pub use facade::*;

/// Runs the program's code from inside the library: a logger, a waker, a callback or a destructor. A panic is reported by
/// the panic hook as usual, and goes no further.
#[inline]
pub fn contain_panic<T>(call: impl FnOnce() -> T) -> Option<T> {
    match catch_unwind(AssertUnwindSafe(call)) {
        Ok(value) => Some(value),
        Err(payload) => {
            // The payload's destructor is the program's code too.
            if let Err(second) = catch_unwind(AssertUnwindSafe(|| drop(payload))) {
                std::mem::forget(second);
            }
            None
        }
    }
}

#[doc(hidden)]
pub mod __private {
    pub use facade::{log, log_enabled};

    use super::{Log, Metadata, Record, contain_panic, logger};

    /// The program's logger.
    pub struct Contained;

    impl Log for Contained {
        fn enabled(&self, metadata: &Metadata<'_>) -> bool {
            contain_panic(|| logger().enabled(metadata)).unwrap_or(false)
        }

        fn log(&self, record: &Record<'_>) {
            contain_panic(|| logger().log(record));
        }

        fn flush(&self) {
            contain_panic(|| logger().flush());
        }
    }
}

/// Logs at the given level.
#[macro_export]
macro_rules! log {
    ($($rest:tt)+) => { $crate::__private::log!(logger: $crate::__private::Contained, $($rest)+) };
}

/// Whether the logger takes messages of the given level.
#[macro_export]
macro_rules! log_enabled {
    ($level:expr) => {
        $crate::__private::log_enabled!(logger: $crate::__private::Contained, $level)
    };
}

/// Logs at [`Level::Error`].
#[macro_export]
macro_rules! error {
    ($($message:tt)+) => { $crate::log!($crate::Level::Error, $($message)+) };
}

/// Logs at [`Level::Warn`].
#[macro_export]
macro_rules! warn {
    ($($message:tt)+) => { $crate::log!($crate::Level::Warn, $($message)+) };
}

/// Logs at [`Level::Info`].
#[macro_export]
macro_rules! info {
    ($($message:tt)+) => { $crate::log!($crate::Level::Info, $($message)+) };
}

/// Logs at [`Level::Debug`].
#[macro_export]
macro_rules! debug {
    ($($message:tt)+) => { $crate::log!($crate::Level::Debug, $($message)+) };
}

/// Logs at [`Level::Trace`].
#[macro_export]
macro_rules! trace {
    ($($message:tt)+) => { $crate::log!($crate::Level::Trace, $($message)+) };
}
