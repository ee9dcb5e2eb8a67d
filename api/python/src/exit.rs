//! Daemon threads, once the interpreter has begun to exit.
//!
//! Before 3.14, CPython ends such a thread by unwinding it from whatever Python code it is in. With a native call further
//! down the stack, that aborts the process. So does a traceback that is being printed.

use std::cell::Cell;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;

use locks::{Condvar, Mutex};
use pyo3::exceptions::PySystemExit;
use pyo3::prelude::*;
use udapl::provider::fork::PerProcess;

static HAS_BEGUN: AtomicBool = AtomicBool::new(false);
/// How many native calls are in Python code.
static IN_PYTHON: PerProcess<(Mutex<usize>, Condvar)> = PerProcess::new();

thread_local!(static IS_EXITING: Cell<bool> = const { Cell::new(false) });

/// Leaves all other threads behind, and waits until none is in [`call_python`].
pub fn begin(py: Python<'_>) {
    IS_EXITING.set(true);
    HAS_BEGUN.store(true, Relaxed);
    let (calls, returned) = IN_PYTHON.get();
    py.detach(|| {
        let mut calls = calls.lock();
        while *calls > 0 {
            returned.wait(&mut calls);
        }
    });
}

pub fn has_begun() -> bool {
    HAS_BEGUN.load(Relaxed)
}

/// Such a thread gets no outcome.
pub fn is_left_behind() -> bool {
    has_begun() && !IS_EXITING.get()
}

/// `SystemExit` ends a thread quietly.
pub fn check_thread() -> PyResult<()> {
    if is_left_behind() { Err(PySystemExit::new_err(())) } else { Ok(()) }
}

/// For any call that runs Python code.
pub fn call_python<T>(call: impl FnOnce() -> PyResult<T>) -> PyResult<T> {
    check_thread()?;
    let (calls, returned) = IN_PYTHON.get();
    *calls.lock() += 1;
    let outcome = call();
    *calls.lock() -= 1;
    returned.notify_all();
    outcome
}
