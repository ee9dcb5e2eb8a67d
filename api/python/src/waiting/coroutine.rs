//! A task's wait. It is a native coroutine, so its outcome goes straight to the frame that awaits it.

use std::task::Poll;

use locks::Mutex;
use pyo3::exceptions::{PyGeneratorExit, PyRuntimeError, PyStopIteration};
use pyo3::prelude::*;
use pyo3::sync::PyOnceLock;
use pyo3::types::PyTuple;

use super::{Sleeper, Wait, Waiter};
use crate::error::Result;
use crate::exit;

type Start = Box<dyn FnOnce(Python<'_>) -> Result<Wait> + Send>;

enum State {
    Unstarted(Start),
    Waiting(Wait, Sleeper),
}

/// What a call whose name ends in `_async` returns.
#[pyclass(frozen, module = "udapl")]
pub struct Coroutine(Mutex<Option<State>>);

impl Coroutine {
    /// As with `async def`, nothing happens before its first step.
    pub fn new(start: impl FnOnce(Python<'_>) -> Result<Wait> + Send + 'static) -> Self {
        Self(Mutex::new(Some(State::Unstarted(Box::new(start)))))
    }

    /// For a batch that is already running, which a cancellation aborts even before the first step.
    pub fn started(wait: Wait) -> Self {
        Self(Mutex::new(Some(State::Waiting(wait, Sleeper::default()))))
    }

    /// Gives the future to sleep on, or raises the outcome.
    fn advance(&self, py: Python<'_>, thrown: Option<PyErr>) -> PyResult<Py<PyAny>> {
        if thrown.is_none() && exit::is_left_behind() {
            // The task stays pending, since an exception would be logged.
            return Ok(py.None());
        }
        let state = self.0.lock().take();
        let (mut wait, sleeper) = match (state, thrown) {
            (Some(State::Unstarted(start)), None) => (start(py)?, Sleeper::default()),
            (Some(State::Waiting(mut wait, sleeper)), thrown) => {
                sleeper.note_resumed();
                thrown.map_or(Ok(()), |exception| wait.interrupt(exception, false))?;
                (wait, sleeper)
            }
            (_, Some(exception)) => return Err(exception),
            (None, None) => return Err(PyRuntimeError::new_err("cannot reuse already awaited coroutine")),
        };
        let asleep = match running_loop(py) {
            Ok(group) => match wait.step(py, &Waiter { waker: sleeper.waker(), group }) {
                Poll::Ready(outcome) => return Err(PyStopIteration::new_err((outcome?,))),
                Poll::Pending => sleep(py, &sleeper, &wait),
            },
            Err(exception) => Err(exception),
        };
        match asleep {
            Ok(future) => {
                *self.0.lock() = Some(State::Waiting(wait, sleeper));
                Ok(future)
            }
            Err(exception) => Err(abandon(py, wait, exception)),
        }
    }
}

/// Ends a wait that cannot use the loop. What must stop first does so quickly, and this blocks for that long.
fn abandon(py: Python<'_>, mut wait: Wait, exception: PyErr) -> PyErr {
    let raised = wait.interrupt(exception, false).and_then(|()| wait.block(py));
    raised.expect_err("only a timeout gives way to a success")
}

/// The address of the loop.
fn running_loop(py: Python<'_>) -> PyResult<usize> {
    static GET: PyOnceLock<Py<PyAny>> = PyOnceLock::new();
    Ok(GET.import(py, "asyncio", "get_running_loop")?.call0()?.as_ptr().addr())
}

fn sleep(py: Python<'_>, sleeper: &Sleeper, wait: &Wait) -> PyResult<Py<PyAny>> {
    static SLEEP: PyOnceLock<Py<PyAny>> = PyOnceLock::new();
    let timeout = wait.time_left().map(|left| left.as_secs_f64());
    exit::call_python(|| Ok(SLEEP.import(py, "udapl._loops", "sleep")?.call1((sleeper.clone(), timeout))?.unbind()))
}

#[pymethods]
impl Coroutine {
    fn __await__(this: Py<Self>) -> Py<Self> {
        this
    }

    fn __iter__(this: Py<Self>) -> Py<Self> {
        this
    }

    fn __next__(&self, py: Python<'_>) -> PyResult<Py<PyAny>> {
        self.advance(py, None)
    }

    fn send(&self, py: Python<'_>, _value: &Bound<'_, PyAny>) -> PyResult<Py<PyAny>> {
        self.advance(py, None)
    }

    /// Takes an exception or its class, or a class, an instance and a traceback.
    #[pyo3(signature = (exception, *details))]
    fn throw(&self, py: Python<'_>, exception: Bound<'_, PyAny>, details: &Bound<'_, PyTuple>) -> PyResult<Py<PyAny>> {
        let instance = details.get_item(0).ok().filter(|instance| !instance.is_none());
        self.advance(py, Some(PyErr::from_value(instance.unwrap_or(exception))))
    }

    fn close(&self, py: Python<'_>) -> PyResult<()> {
        let state = self.0.lock().take();
        let Some(State::Waiting(wait, _)) = state else { return Ok(()) };
        // An error that has no object yet cannot be looked at while the interpreter is finalizing: PyO3 panics.
        let raised = abandon(py, wait, PyErr::from_value(py.get_type::<PyGeneratorExit>().call0()?));
        if exit::has_begun() || raised.is_instance_of::<PyGeneratorExit>(py) { Ok(()) } else { Err(raised) }
    }
}
