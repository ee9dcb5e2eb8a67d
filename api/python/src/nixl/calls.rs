//! The calls that a program makes for each transfer. They run no Python code, which would take as long as a page's copy.

use std::borrow::Cow;
use std::sync::Arc;

use pyo3::intern;
use pyo3::prelude::*;
use pyo3::types::{PyDict, PyString, PyTuple};

use super::arguments::{indices, is_write, message};
use super::batch;
use super::error::{Result, Status};
use super::list::{NixlList, Side};
use super::request::NixlRequest;

type Optional<'a, 'py> = Option<&'a Bound<'py, PyAny>>;

fn notification<'a>(given: Optional<'a, '_>) -> PyResult<Cow<'a, [u8]>> {
    given.map_or(Ok(Cow::default()), message)
}

fn state(py: Python<'_>, is_done: bool) -> Bound<'_, PyString> {
    if is_done { intern!(py, "DONE") } else { intern!(py, "PROC") }.clone()
}

fn select(
    is_write: bool,
    (local, ours): (&NixlList, Vec<isize>),
    (remote, theirs): (&NixlList, Vec<isize>),
    notification: &[u8],
) -> Result<NixlRequest> {
    let agent = &local.agent;
    agent.check_process()?;
    if !Arc::ptr_eq(agent, &remote.agent) {
        return Err(Status::InvalidParam.because("the two lists were prepared by different agents"));
    }
    let (local, remote) = (local.side()?, remote.side()?);
    let (Side::Local(local), Side::Remote(owner, remote)) = (&*local, &*remote) else {
        let why = "the first list must be prepared for NIXL_INIT_AGENT, and the second for an agent's name";
        return Err(Status::InvalidParam.because(why));
    };
    if ours.is_empty() || ours.len() != theirs.len() {
        let why = format!("there are {} local indices and {} remote ones", ours.len(), theirs.len());
        return Err(Status::InvalidParam.because(why));
    }
    owner.check_loaded()?;
    // A negative index becomes too large for any list.
    let pairs = ours.into_iter().zip(theirs).map(|(ours, theirs)| (ours as usize, theirs as usize));
    Ok(NixlRequest::new(agent, owner.clone(), batch::build(is_write, (local, remote), pairs)?, notification))
}

/// The base of `nixl_agent`. It needs no state, since each handle knows its agent.
#[pyclass(frozen, subclass)]
pub struct NixlCalls;

#[pymethods]
impl NixlCalls {
    #[new]
    #[pyo3(signature = (*_arguments, **_keywords))]
    fn new(_arguments: &Bound<'_, PyTuple>, _keywords: Option<&Bound<'_, PyDict>>) -> Self {
        Self
    }

    /// Makes a "READ" or a "WRITE" between the descriptors at those places of two prepared lists.
    #[pyo3(signature = (
        operation, local_xfer_side, local_indices, remote_xfer_side, remote_indices,
        notif_msg = None, backends = None, skip_desc_merge = None
    ))]
    #[allow(clippy::too_many_arguments, reason = "they are NIXL's")]
    fn make_prepped_xfer(
        this: &Bound<'_, Self>,
        operation: &str,
        local_xfer_side: &NixlList,
        local_indices: &Bound<'_, PyAny>,
        remote_xfer_side: &NixlList,
        remote_indices: &Bound<'_, PyAny>,
        notif_msg: Optional<'_, '_>,
        backends: Optional<'_, '_>,
        skip_desc_merge: Optional<'_, '_>,
    ) -> PyResult<NixlRequest> {
        // Joining neighbours changes no result.
        let _ = skip_desc_merge;
        if let Some(backends) = backends {
            this.call_method1("_check_backends", (backends,))?;
        }
        let (local, remote) =
            ((local_xfer_side, indices(local_indices)?), (remote_xfer_side, indices(remote_indices)?));
        Ok(select(is_write(operation)?, local, remote, &notification(notif_msg)?)?)
    }

    /// Posts it, for the first time or again, and gives "DONE" or "PROC". A failure is raised.
    #[pyo3(signature = (handle, notif_msg = None))]
    fn transfer<'py>(
        &self,
        py: Python<'py>,
        handle: &NixlRequest,
        notif_msg: Optional<'_, '_>,
    ) -> PyResult<Bound<'py, PyString>> {
        Ok(state(py, handle.post(&notification(notif_msg)?)?))
    }

    /// Gives "DONE" or "PROC", and never blocks. A failure is raised.
    fn check_xfer_state<'py>(&self, py: Python<'py>, handle: &NixlRequest) -> Result<Bound<'py, PyString>> {
        Ok(state(py, handle.poll(py)?))
    }

    /// Does what the handle's `release` does.
    fn release_xfer_handle(&self, py: Python<'_>, handle: &NixlRequest) -> Result<()> {
        handle.release(py)
    }
}
