//! What keeps a forked child and its parent out of each other's way.
//!
//! A child has one thread, a copy of all memory as it was at some instant, and a share in every descriptor.
//!
//! | For | Use |
//! |---|---|
//! | An object that a child must neither use nor tear down | [`Process`] |
//! | A static that a child can do without | [`PerProcess`] |
//! | A static that a child needs | [`Inherited`] |
//! | A call into a library that has global locks of its own | [`hold_off`] |
//! | A thread | [`spawn`] |
//! | A descriptor whose closing tells peers that this process has died | [`CloseOnFork`] |
//!
//! A plain static mutex is always wrong, since another thread may hold it at the fork.

mod close_on_fork;
#[cfg(target_os = "linux")]
mod handlers;
#[cfg(not(target_os = "linux"))]
mod handlers {
    pub struct Hold;

    impl Hold {
        pub fn new() -> Self {
            Self
        }
    }

    impl Drop for Hold {
        fn drop(&mut self) {}
    }
}
#[cfg(target_os = "linux")]
mod process_id;

use std::cell::Cell;
use std::marker::PhantomData;
use std::ops::{Deref, DerefMut};
#[cfg(not(target_os = "linux"))]
use std::process::id as process_id;
use std::sync::atomic::{AtomicPtr, Ordering};
use std::thread::{Builder, JoinHandle};

pub use close_on_fork::{CloseOnFork, Descriptor};
use handlers::Hold;
use locks::{Mutex, MutexGuard};
#[cfg(target_os = "linux")]
use process_id::get as process_id;

/// The process that made something.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Process(u32);

impl Process {
    /// The caller's.
    pub fn current() -> Self {
        Self(process_id())
    }

    /// Whether the caller is a forked child of it.
    pub fn is_inherited(self) -> bool {
        self != Self::current()
    }
}

/// A static that each process makes anew. A child neither locks nor drops its parent's value.
pub struct PerProcess<T: 'static>(AtomicPtr<(Process, T)>, PhantomData<T>);

impl<T: Send + Sync> PerProcess<T> {
    /// One with no value yet.
    #[expect(clippy::new_without_default, reason = "it is only for statics")]
    pub const fn new() -> Self {
        Self(AtomicPtr::new(std::ptr::null_mut()), PhantomData)
    }

    /// This process's value, which begins as the default.
    pub fn get(&'static self) -> &'static T
    where
        T: Default,
    {
        self.get_or_init(|_| T::default())
    }

    /// This process's value. `make` gets that of an ancestor, as the fork left it, and may run on several threads.
    pub fn get_or_init(&'static self, make: impl FnOnce(Option<&T>) -> T) -> &'static T {
        let (process, old) = (Process::current(), self.0.load(Ordering::Acquire));
        // SAFETY: a pointer that has been stored is a box's, and is never freed.
        let new = match unsafe { old.as_ref() } {
            Some((owner, value)) if *owner == process => return value,
            ancestors => Box::into_raw(Box::new((process, make(ancestors.map(|(_, value)| value))))),
        };
        // SAFETY: the same. If another thread of this process has stored its own first, nothing else has seen `new`.
        unsafe {
            match self.0.compare_exchange(old, new, Ordering::AcqRel, Ordering::Acquire) {
                Ok(_) => &(*new).1,
                Err(first) => {
                    drop(Box::from_raw(new));
                    &(*first).1
                }
            }
        }
    }
}

/// Makes any fork wait until `work` is done. Calls may nest, and several threads may be in them at once.
///
/// `work` must not wait for the program's threads. Nor may it unload a library or add a fork handler, which before glibc
/// 2.36 need a lock that the waiting fork holds.
pub fn hold_off<T>(work: impl FnOnce() -> T) -> T {
    let _hold = Hold::new();
    work()
}

/// Starts a thread that [holds forks off](hold_off) while it starts and ends. The standard library then has a global lock,
/// without which a child could start no thread.
pub fn spawn(name: &str, work: impl FnOnce() + Send + 'static) -> std::io::Result<JoinHandle<()>> {
    thread_local!(static ENDING: Cell<Option<Hold>> = const { Cell::new(None) });
    let starting = Hold::new();
    Builder::new().name(name.into()).spawn(move || {
        drop(starting);
        work();
        ENDING.set(Some(Hold::new()));
    })
}

/// A static mutex that a child finds whole and unlocked, since it [holds forks off](hold_off) while it is locked.
pub struct Inherited<T>(Mutex<T>);

/// An [`Inherited`] that is locked.
pub struct InheritedGuard<'a, T> {
    guard: MutexGuard<'a, T>,
    _hold: Hold,
}

impl<T> Inherited<T> {
    /// One that is unlocked.
    pub const fn new(value: T) -> Self {
        Self(Mutex::new(value))
    }

    /// Waits for its turn.
    pub fn lock(&self) -> InheritedGuard<'_, T> {
        let hold = Hold::new();
        InheritedGuard { guard: self.0.lock(), _hold: hold }
    }
}

impl<T> Deref for InheritedGuard<'_, T> {
    type Target = T;

    fn deref(&self) -> &T {
        &self.guard
    }
}

impl<T> DerefMut for InheritedGuard<'_, T> {
    fn deref_mut(&mut self) -> &mut T {
        &mut self.guard
    }
}
