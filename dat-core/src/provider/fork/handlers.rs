//! The fork handlers. They wait for work that holds forks off, and take the parent's sockets from the child.

use std::collections::BTreeSet;
use std::os::fd::RawFd;
use std::ptr;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::sync::atomic::{AtomicBool, AtomicPtr, AtomicUsize};

use locks::{Condvar, Mutex};

use super::PerProcess;

#[derive(Default)]
struct Gate {
    /// A thread that forks has it locked from its first handler to its last.
    state: Mutex<State>,
    released: Condvar,
    /// That thread, or 0.
    forker: AtomicUsize,
}

#[derive(Default)]
struct State {
    holds: usize,
    descriptors: BTreeSet<RawFd>,
}

static GATE: PerProcess<Gate> = PerProcess::new();
/// The gate of the latest fork, which the child would not find in `GATE`.
static FORKED: AtomicPtr<Gate> = AtomicPtr::new(ptr::null_mut());

fn this_thread() -> usize {
    // SAFETY: the call has no preconditions.
    unsafe { libc::pthread_self() as usize }
}

impl Gate {
    fn is_forking_here(&self) -> bool {
        self.forker.load(Relaxed) == this_thread()
    }

    fn with<T>(&self, change: impl FnOnce(&mut State) -> T) -> T {
        // The program's own fork handlers run between ours, and may call us.
        if self.is_forking_here() {
            // SAFETY: this thread locked it in `before_fork`, and no `change` comes here again.
            return change(unsafe { &mut *self.state.data_ptr() });
        }
        change(&mut self.state.lock())
    }
}

/// No fork happens while one lives. A fork that is waiting does not keep new ones out, so they can nest.
pub struct Hold(&'static Gate);

impl Hold {
    pub fn new() -> Self {
        // This allocates the first time, so the allocator has added its handlers before ours. Its `before_fork` then runs
        // after ours, and does not lock the heap while we wait for work that needs it.
        let gate = GATE.get();
        // A `Once` could be inherited half-way. Threads that race add the handlers twice, which those allow for.
        static HAS_HANDLERS: AtomicBool = AtomicBool::new(false);
        if !HAS_HANDLERS.load(Acquire) {
            // SAFETY: the handlers take no argument, and the C library forgets them if this code is unloaded.
            let status = unsafe { libc::pthread_atfork(Some(before_fork), Some(in_parent), Some(in_child)) };
            HAS_HANDLERS.fetch_or(status == 0, Release);
        }
        gate.with(|state| state.holds += 1);
        Self(gate)
    }

    /// It must be [removed](Self::remove) before it is closed.
    pub fn add(&self, descriptor: RawFd) {
        self.0.with(|state| state.descriptors.insert(descriptor));
    }

    pub fn remove(&self, descriptor: RawFd) {
        self.0.with(|state| state.descriptors.remove(&descriptor));
    }
}

impl Drop for Hold {
    fn drop(&mut self) {
        self.0.with(|state| {
            state.holds -= 1;
            if state.holds == 0 {
                self.0.released.notify_all();
            }
        });
    }
}

extern "C" fn before_fork() {
    let gate = GATE.get();
    if gate.is_forking_here() {
        return;
    }
    let mut state = gate.state.lock();
    while state.holds > 0 {
        gate.released.wait(&mut state);
    }
    std::mem::forget(state);
    gate.forker.store(this_thread(), Relaxed);
    FORKED.store(ptr::from_ref(gate).cast_mut(), Release);
}

/// The gate that this thread has locked for a fork, once.
fn end_fork() -> Option<&'static Gate> {
    // SAFETY: a gate is never freed.
    let gate = unsafe { FORKED.load(Acquire).as_ref() }.filter(|gate| gate.is_forking_here())?;
    gate.forker.store(0, Relaxed);
    Some(gate)
}

extern "C" fn in_parent() {
    if let Some(gate) = end_fork() {
        // SAFETY: this thread locked it in `before_fork`, and forgot the guard.
        unsafe { gate.state.force_unlock() };
    }
}

/// Each number stays taken, by an eventfd, since the object that owns it may yet use it or close it.
extern "C" fn in_child() {
    let Some(gate) = end_fork() else { return };
    // SAFETY: this thread is the copy of the one that locked the state. Each descriptor in it is open, and its owner has
    // asked for this. Closing the first makes room for the eventfd in a process that has no descriptor to spare.
    unsafe {
        let descriptors = &(*gate.state.data_ptr()).descriptors;
        let Some(&first) = descriptors.first() else { return };
        libc::close(first);
        let stand_in = libc::eventfd(0, libc::EFD_CLOEXEC | libc::EFD_NONBLOCK);
        for &descriptor in descriptors.iter().filter(|descriptor| **descriptor != stand_in) {
            // A number that is past a lowered limit cannot be replaced, but is not given out again either.
            if libc::dup3(stand_in, descriptor, libc::O_CLOEXEC) < 0 && stand_in >= 0 {
                libc::close(descriptor);
            }
        }
        if stand_in != first {
            libc::close(stand_in);
        }
    }
}
