//! What all the objects that can be closed have in common.

use std::sync::{Arc, Weak};
use std::task::{Poll, Waker, ready};

use locks::Mutex;
use pyo3::exceptions::PyTypeError;
use pyo3::prelude::*;
use pyo3::types::PyTuple;
use udapl::provider::fork::Process;

use crate::error::Result;
use crate::waiting::{Coroutine, Operation, Outcome, Wait, Waiter};

/// Something that has been told to stop. It says whether it has, and otherwise wakes the waker when it may have.
pub type Stopping = Box<dyn FnMut(&Waker) -> Poll<()> + Send>;

pub trait Close: Send + Sync {
    /// Begins to close, and adds what must stop before [`release`](Self::release).
    fn stop(self: Arc<Self>, _py: Python<'_>, _stopping: &mut Vec<Stopping>) {}

    /// Does the rest.
    fn release(&self, _py: Python<'_>) -> Result<()> {
        Ok(())
    }
}

/// A list that is full first loses what is no longer wanted, and gets room for as many again as are left.
pub fn push_pruning<T>(list: &mut Vec<T>, item: T, is_wanted: impl FnMut(&T) -> bool) {
    if list.len() == list.capacity() {
        list.retain(is_wanted);
        list.reserve(list.len());
    }
    list.push(item);
}

/// What must be closed with something else. Being here keeps nothing alive.
pub struct Members<T: ?Sized>(Mutex<Vec<Weak<T>>>);

impl<T: ?Sized> Default for Members<T> {
    fn default() -> Self {
        Self(Mutex::default())
    }
}

impl<T: ?Sized> Members<T> {
    pub fn add(&self, member: &Arc<T>) {
        push_pruning(&mut self.0.lock(), Arc::downgrade(member), |member| member.strong_count() > 0);
    }

    pub fn list(&self) -> Vec<Arc<T>> {
        self.0.lock().iter().filter_map(Weak::upgrade).collect()
    }
}

impl<T: Close + ?Sized> Members<T> {
    pub fn stop(&self, py: Python<'_>, stopping: &mut Vec<Stopping>) {
        self.list().into_iter().for_each(|member| member.stop(py, stopping));
    }

    /// Goes on past one that is busy, and then gives its error.
    pub fn release(&self, py: Python<'_>) -> Result<()> {
        let outcomes: Vec<_> = self.list().iter().map(|member| member.release(py)).collect();
        outcomes.into_iter().collect()
    }
}

struct Closing {
    /// Absent in a forked child, where closing does nothing.
    resource: Option<Arc<dyn Close>>,
    stopping: Vec<Stopping>,
}

impl Operation for Closing {
    fn poll(&mut self, py: Python<'_>, waiter: &Waiter) -> Poll<Outcome> {
        while let Some(last) = self.stopping.last_mut() {
            ready!(last(&waiter.waker));
            self.stopping.pop();
        }
        Poll::Ready(self.resource.as_ref().map_or(Ok(()), |resource| resource.release(py)).map(|()| py.None()))
    }

    /// It goes on to its end, so nothing is ever half closed.
    fn abort(&mut self) -> bool {
        true
    }
}

/// It closes at the end of a `with` or an `async with`.
#[pyclass(frozen, subclass, weakref, module = "udapl")]
#[derive(Clone)]
pub struct Resource {
    state: Arc<dyn Close>,
    process: Process,
}

impl Resource {
    pub fn of(state: Arc<dyn Close>) -> Self {
        Self { state, process: Process::current() }
    }

    pub fn state(&self) -> Arc<dyn Close> {
        self.state.clone()
    }

    fn closing(&self, py: Python<'_>) -> Wait {
        let (resource, mut stopping) = ((!self.process.is_inherited()).then(|| self.state.clone()), Vec::new());
        resource.iter().for_each(|resource| resource.clone().stop(py, &mut stopping));
        Wait::new(Closing { resource, stopping })
    }
}

/// The outcome of `__aenter__`.
struct Entered(Py<Resource>);

impl Operation for Entered {
    fn poll(&mut self, py: Python<'_>, _: &Waiter) -> Poll<Outcome> {
        Poll::Ready(Ok(self.0.clone_ref(py).into_any()))
    }
}

#[pymethods]
impl Resource {
    /// Closes it, as its class describes. Ctrl-C takes effect once it has closed. A second call does nothing.
    pub fn close(&self, py: Python<'_>) -> PyResult<()> {
        self.closing(py).block(py).map(drop)
    }

    /// The asyncio form of `close`.
    fn close_async(&self) -> Coroutine {
        let resource = self.clone();
        Coroutine::new(move |py| Ok(resource.closing(py)))
    }

    fn __enter__(this: Py<Self>) -> Py<Self> {
        this
    }

    #[pyo3(signature = (*_exception))]
    fn __exit__(&self, py: Python<'_>, _exception: &Bound<'_, PyTuple>) -> PyResult<()> {
        self.close(py)
    }

    fn __aenter__(this: Py<Self>) -> Coroutine {
        Coroutine::new(move |_| Ok(Wait::new(Entered(this))))
    }

    #[pyo3(signature = (*_exception))]
    fn __aexit__(&self, _exception: &Bound<'_, PyTuple>) -> Coroutine {
        self.close_async()
    }

    fn __reduce__(this: &Bound<'_, Self>) -> PyResult<()> {
        Err(PyTypeError::new_err(format!(
            "a udapl.{} belongs to one process; send a Descriptor or a listener's address instead",
            this.get_type().name()?
        )))
    }
}
