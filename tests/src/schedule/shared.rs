//! Memory that the processes of a run share. They order themselves through it, since any use of the library for that
//! could hide a lost wake-up.

use std::ops::Deref;
use std::os::fd::{AsFd, OwnedFd};
use std::ptr::NonNull;
use std::sync::atomic::Ordering::SeqCst;
use std::sync::atomic::{AtomicU8, AtomicU32, AtomicUsize};
use std::time::Duration;

use rustix::fs::{MemfdFlags, ftruncate, memfd_create};
use rustix::mm::{MapFlags, ProtFlags, mmap, munmap};
use rustix::thread::futex;

use crate::outcome::Outcome;

/// # Safety
///
/// The type holds only atomic integers, so any bytes are a value of it, and another process may change them.
pub(super) unsafe trait Atomics: Sync {}

/// A `T` that starts as zeros, in a file that workers get as their standard input.
pub(super) struct Shared<T: Atomics> {
    file: OwnedFd,
    value: NonNull<T>,
}

// SAFETY: it only lends out the `T`, which is `Sync`, and any thread may unmap it.
unsafe impl<T: Atomics> Send for Shared<T> {}
// SAFETY: as for `Send`.
unsafe impl<T: Atomics> Sync for Shared<T> {}

impl<T: Atomics> Shared<T> {
    pub fn new() -> Outcome<Self> {
        let file = memfd_create("udapl-kit", MemfdFlags::CLOEXEC)?;
        ftruncate(&file, size_of::<T>() as u64)?;
        Self::map(file)
    }

    pub fn inherited() -> Outcome<Self> {
        Self::map(std::io::stdin().as_fd().try_clone_to_owned()?)
    }

    fn map(file: OwnedFd) -> Outcome<Self> {
        check_eq!(rustix::fs::fstat(&file)?.st_size as usize, size_of::<T>());
        let rights = ProtFlags::READ | ProtFlags::WRITE;
        // SAFETY: the kernel chooses the address, so the mapping replaces nothing.
        let start = unsafe { mmap(std::ptr::null_mut(), size_of::<T>(), rights, MapFlags::SHARED, &file, 0) }?;
        let Some(value) = NonNull::new(start.cast()) else { fail!("a mapping was made at address 0") };
        Ok(Self { file, value })
    }

    pub fn file(&self) -> Outcome<OwnedFd> {
        Ok(self.file.try_clone()?)
    }
}

impl<T: Atomics> Deref for Shared<T> {
    type Target = T;

    fn deref(&self) -> &T {
        // SAFETY: the mapping is page-aligned, has the size of a `T`, and lasts as long as `self`. Any bytes are a `T`.
        unsafe { self.value.as_ref() }
    }
}

impl<T: Atomics> Drop for Shared<T> {
    fn drop(&mut self) {
        // SAFETY: this is the mapping that `map` made, and no borrow of it outlives `self`.
        let _ = unsafe { munmap(self.value.as_ptr().cast(), size_of::<T>()) };
    }
}

/// A condition variable for shared memory, which still works when a process that uses it is stopped or killed.
pub(super) struct Wakeup(AtomicU32);

impl Wakeup {
    pub fn notify(&self) {
        self.0.fetch_add(1, SeqCst);
        // It fails only for a bad address.
        let _ = futex::wake(&self.0, futex::Flags::empty(), i32::MAX as u32);
    }

    pub fn wait_until(&self, holds: impl Fn() -> bool) {
        while !self.wait(&holds, None) {}
    }

    /// Waits until something `holds`, and returns false if `progress` stays the same for the kit's time limit first.
    /// It counts its own timeouts, so time in which the whole machine stood still is not held against anybody.
    pub fn watch<P: PartialEq>(&self, holds: impl Fn() -> bool, progress: impl Fn() -> P) -> bool {
        const LOOK: Duration = Duration::from_millis(250);
        let (mut last, mut still) = (progress(), Duration::ZERO);
        while still < crate::harness::time_limit() {
            if self.wait(&holds, LOOK.try_into().ok()) {
                return true;
            }
            let now = progress();
            still = if now == last { still + LOOK } else { Duration::ZERO };
            last = now;
        }
        false
    }

    fn wait(&self, holds: impl Fn() -> bool, timeout: Option<futex::Timespec>) -> bool {
        loop {
            let seen = self.0.load(SeqCst);
            if holds() {
                return true;
            }
            if futex::wait(&self.0, futex::Flags::empty(), seen, timeout.as_ref()) == Err(rustix::io::Errno::TIMEDOUT) {
                return false;
            }
        }
    }
}

/// Why a worker gave up.
pub(super) struct Complaint {
    len: AtomicUsize,
    text: [AtomicU8; 2048],
}

impl Complaint {
    /// Records it with the library's last log lines, and then does nothing, so that the peers see no failure of their own.
    pub fn make(&self, what: impl std::fmt::Display, coordinator: &Wakeup) -> ! {
        let text = format!("{what}{}", crate::harness::journal::take());
        let len = self.text.iter().zip(text.bytes()).map(|(place, byte)| place.store(byte, SeqCst)).count();
        self.len.store(len, SeqCst);
        coordinator.notify();
        loop {
            std::thread::park();
        }
    }

    pub fn get(&self) -> Option<String> {
        let bytes: Vec<_> = self.text.iter().take(self.len.load(SeqCst)).map(|byte| byte.load(SeqCst)).collect();
        (!bytes.is_empty()).then(|| String::from_utf8_lossy(&bytes).into())
    }
}
