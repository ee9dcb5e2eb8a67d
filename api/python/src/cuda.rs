//! CUDA arrays, and the streams and events that a batch waits for. `udapl._cuda` finds their handles.

use std::sync::Arc;

use pyo3::prelude::*;
use udapl::bulk;
use udapl::gpu::{Event, Gpu, cuda};

use crate::borrowed::Borrowed;
use crate::buffer::check_dense;
use crate::error::{Result, invalid};
use crate::exit::call_python;
use crate::package;

/// What `__cuda_array_interface__` says: the address, the shape, the strides in bytes, the size of an element and whether it can be
/// written, and then the array itself.
type Array<'py> = (usize, Vec<i64>, Vec<i64>, i64, bool, Bound<'py, PyAny>);

pub fn borrow(described: &Bound<'_, PyAny>) -> Result<Borrowed> {
    let (address, shape, strides, element, is_writable, array): Array<'_> = described.extract()?;
    check_dense(&shape, &strides, element)?;
    let len =
        shape.iter().chain([&element]).try_fold(1usize, |len, axis| len.checked_mul(usize::try_from(*axis).ok()?));
    let len = len.ok_or_else(|| invalid(format_args!("the array's shape, {shape:?}, is impossible")))?;
    // SAFETY: the interface promises a dense array's bytes there for as long as the array lives.
    Ok(unsafe { Borrowed::new(std::ptr::without_provenance_mut(address), len, is_writable, &array) }.on_gpu(true))
}

/// A GPU on which a batch has some memory.
pub struct GpuUse {
    pub gpu: Arc<dyn Gpu>,
    /// Absent for the default stream.
    pub stream: Option<StreamSource>,
}

/// What `udapl._cuda.stream_source` gives.
pub type StreamSource = (String, usize);

/// The arguments `stream` and `event`.
#[derive(Clone, Copy)]
pub struct Earlier<'a, 'py>(pub Option<&'a Bound<'py, PyAny>>, pub Option<&'a Bound<'py, PyAny>>);

fn handle(py: Python<'_>, function: &str, given: impl for<'py> IntoPyObject<'py>) -> PyResult<usize> {
    call_python(|| package::module(py, "_cuda")?.call_method1(function, (given,))?.extract())
}

impl Earlier<'_, '_> {
    /// The events at the present ends of the streams to wait for: those given, or else each memory's own.
    #[inline]
    pub fn events(self, py: Python<'_>, gpus: &[GpuUse]) -> Result<Vec<Arc<dyn Event>>> {
        if gpus.is_empty() && self.0.is_none() && self.1.is_none() { Ok(Vec::new()) } else { self.record(py, gpus) }
    }

    fn record(self, py: Python<'_>, gpus: &[GpuUse]) -> Result<Vec<Arc<dyn Event>>> {
        let (Self(stream, event), mut events) = (self, Vec::new());
        // SAFETY: each handle is that of an object which is alive, or else the program vouches for it.
        unsafe {
            if let Some(stream) = stream {
                let stream = handle(py, "stream_handle", stream.clone().unbind())?;
                // A default stream is another one on each GPU.
                events.extend(gpus.iter().map(|it| it.gpu.record(stream)));
                events.extend(gpus.is_empty().then(|| cuda::record(stream)));
            }
            // PyTorch makes an event when it is first recorded, and until then its handle is 0.
            let event = event.map_or(Ok(0), |event| handle(py, "event_handle", event.clone().unbind()))?;
            events.extend((event != 0).then(|| cuda::event(event)));
            for GpuUse { gpu, stream } in gpus.iter().filter(|_| stream.is_none() && event == 0) {
                events.push(gpu.record(stream.clone().map_or(Ok(0), |source| handle(py, "stream_from", source))?));
            }
        }
        Ok(events.into_iter().collect::<std::result::Result<_, _>>().map_err(bulk::Error::from)?)
    }
}
