//! Agents, listeners and peers.

use std::sync::Arc;
use std::time::Duration;

use parking_lot::Mutex;
use pyo3::prelude::*;
use udapl::bulk::{self, Options, PathState};
use udapl::task::Transport;

use crate::batch::Batch;
use crate::borrowed::Borrowed;
use crate::call::{Call, Value};
use crate::error::{Result, invalid};
use crate::memory::Memory;

/// Too long a time is as good as for ever.
fn duration(seconds: f64) -> Result<Duration> {
    if seconds.is_nan() || seconds < 0.0 {
        return Err(invalid(format_args!("a timeout is a number of seconds from 0 up, not {seconds}")));
    }
    Ok(Duration::try_from_secs_f64(seconds).unwrap_or(Duration::MAX))
}

fn transport(name: &str) -> Result<Transport> {
    let known = [Transport::Shm, Transport::Rdma, Transport::Tcp].into_iter().find(|it| it.to_string() == name);
    known.ok_or_else(|| invalid(format_args!("there is no transport '{name}'; there are 'shm', 'rdma' and 'tcp'")))
}

#[pyclass(frozen)]
pub struct Agent(bulk::Agent);

#[pymethods]
impl Agent {
    #[new]
    fn new(
        py: Python<'_>,
        secret: Option<&[u8]>,
        insecure: bool,
        transports: Vec<String>,
        connect_timeout: f64,
    ) -> Result<Self> {
        let transports: Vec<_> = transports.iter().map(|name| transport(name)).collect::<Result<_>>()?;
        let options =
            secret.into_iter().fold(Options::default(), Options::secret).insecure(insecure).transports(transports);
        let options = options.connect_timeout(duration(connect_timeout)?);
        Ok(Self(py.detach(|| bulk::Agent::new(options))?))
    }

    fn register_buffer(&self, exporter: &Bound<'_, PyAny>) -> Result<Memory> {
        Ok(Memory::register(exporter.py(), &self.0, Borrowed::from_buffer(exporter)?))
    }

    fn register_dlpack(&self, capsule: &Bound<'_, pyo3::types::PyCapsule>) -> Result<Memory> {
        Ok(Memory::register(capsule.py(), &self.0, crate::dlpack::borrow(capsule)?))
    }

    fn allocate(&self, py: Python<'_>, len: usize) -> Result<Memory> {
        Ok(Memory::allocated(py.detach(|| self.0.allocate(len))?))
    }

    fn listen(&self, name: &str) -> Call {
        Call::new(self.0.listen(name), |listener| {
            let address = listener.local_addr().to_string();
            Value::Listener(Listener { address, open: Arc::new(Mutex::new(Some(listener))) })
        })
    }

    fn connect(&self, name: &str) -> Call {
        Call::new(self.0.connect(name), |peer| Value::Peer(Peer(peer)))
    }
}

#[pyclass(frozen)]
#[derive(Clone)]
pub struct Listener {
    #[pyo3(get)]
    address: String,
    open: Arc<Mutex<Option<bulk::Listener>>>,
}

#[pymethods]
impl Listener {
    fn accept(&self) -> Result<Call> {
        let accept = self.open.lock().as_ref().ok_or_else(|| invalid("the listener is closed"))?.accept();
        Ok(Call::new(accept, |peer| Value::Peer(Peer(peer))))
    }

    fn close(&self, py: Python<'_>) {
        let listener = self.open.lock().take();
        py.detach(|| drop(listener));
    }
}

#[pyclass(frozen)]
#[derive(Clone)]
pub struct Peer(bulk::Peer);

type PathFields = (String, String, bool, u64, u64, f64, String);

#[pymethods]
impl Peer {
    fn run(&self, batch: &Batch, notification: Option<&[u8]>, timeout: Option<f64>) -> Result<Call> {
        let batch = notification.into_iter().fold(batch.0.clone(), bulk::Batch::notify);
        let batch = timeout.map(duration).transpose()?.into_iter().fold(batch, bulk::Batch::timeout);
        Ok(Call::transfer(self.0.run(&batch)))
    }

    fn notify(&self, notification: &[u8]) -> Call {
        Call::transfer(self.0.notify(notification))
    }

    fn notification(&self) -> Call {
        Call::new(self.0.notification(), Value::Bytes)
    }

    fn paths(&self) -> Vec<PathFields> {
        let fields = |path: bulk::Path| {
            let bulk::Path { name, transport, state, bytes, retries, speed, cause, .. } = path;
            (name, transport.to_string(), state == PathState::Up, bytes, retries, speed, cause)
        };
        self.0.paths().into_iter().map(fields).collect()
    }

    fn close(&self) -> Call {
        Call::new(self.0.close(), |()| Value::Bytes(None))
    }
}
