//! A transfer that can be posted any number of times, and whose release is final.

use std::sync::Arc;
use std::time::{Duration, Instant};

use locks::Mutex;
use pyo3::prelude::*;
use rustix::time::{ClockId, clock_gettime};
use udapl::bulk::{self, Batch, Transfer};

use super::agent::AgentState;
use super::batch::Built;
use super::error::{Error, Result, Status};
use super::link::Doubt;
use super::regions::Region;
use super::remote::Remote;

/// How long the first try at a release waits for the peer to end a doubt. Later ones come from a loop that has other work.
const DOUBT_PATIENCE: Duration = Duration::from_millis(100);
/// Polls that follow each other this closely come from a loop that does nothing else.
const SPIN_GAP: Duration = Duration::from_micros(10);

enum Stage {
    Unposted,
    Running(Transfer),
    Done,
    Failed(Error),
}

/// In microseconds of the monotonic clock.
#[derive(Default)]
struct Times {
    start: i64,
    posted: i64,
    done: i64,
}

struct State {
    /// Absent once it has been released.
    batch: Option<Batch>,
    stage: Stage,
    /// Set while some of a write may still land. It is an error if nothing can find out when that ends.
    doubt: Option<Result<Doubt>>,
    patience: Duration,
    /// Whether the agent knows of it, which it need not until a post outlasts its call.
    is_listed: bool,
    times: Times,
    polled_at: Option<Instant>,
}

pub struct Request {
    agent: Arc<AgentState>,
    remote: Arc<Remote>,
    regions: Vec<usize>,
    bytes: u64,
    descriptors: usize,
    state: Mutex<State>,
}

fn released() -> Error {
    Status::InvalidParam.because("the handle has been released")
}

impl State {
    /// Returns whether its caller is spinning. That may keep the peer, or a worker, from the processor that it needs.
    fn note_fruitless_poll(&mut self) -> bool {
        let now = Instant::now();
        self.polled_at.replace(now).is_some_and(|before| now < before + SPIN_GAP)
    }

    /// Whether the last post has succeeded. If not, it is running.
    fn is_done(&self) -> Result<bool> {
        match &self.stage {
            _ if self.batch.is_none() => Err(released()),
            Stage::Unposted => Err(Status::NotPosted.because("the transfer has not been posted")),
            Stage::Running(_) => Ok(false),
            Stage::Done => Ok(true),
            Stage::Failed(error) => Err(error.clone()),
        }
    }
}

impl Request {
    #[inline]
    fn now(&self) -> i64 {
        let time = self.agent.has_telemetry.then(|| clock_gettime(ClockId::Monotonic));
        time.map_or(0, |time| time.tv_sec * 1_000_000 + time.tv_nsec / 1000)
    }

    #[inline]
    fn conclude(&self, state: &mut State, outcome: std::result::Result<(), bulk::Error>) {
        state.times.done = self.now();
        let Err(error) = outcome else {
            state.stage = Stage::Done;
            return;
        };
        if error.is_in_doubt() {
            state.doubt = Some(Doubt::new(&self.agent.bulk, &self.remote.link));
            state.patience = DOUBT_PATIENCE;
        }
        state.stage = Stage::Failed(self.agent.note_failure(&self.remote, error.into()));
    }

    #[inline]
    fn poll(&self, state: &mut State) {
        if let Stage::Running(transfer) = &mut state.stage
            && let Some(outcome) = transfer.try_wait()
        {
            self.conclude(state, outcome);
        }
    }

    fn post(self: &Arc<Self>, notification: &[u8]) -> Result<bool> {
        self.agent.check_process()?;
        self.remote.check_loaded()?;
        let state = &mut *self.state.lock();
        if matches!(state.stage, Stage::Running(_)) {
            self.poll(state);
            if !state.is_done()? {
                return Err(Status::RepostActive.because("the transfer is still running"));
            }
        }
        let batch = state.batch.as_mut().ok_or_else(released)?;
        if !notification.is_empty() {
            *batch = batch.clone().send(notification);
        }
        state.times.start = self.now();
        match self.remote.link.peer().map(|peer| peer.run(batch)) {
            Ok(mut transfer) => {
                state.times.posted = self.now();
                match transfer.outcome() {
                    Some(outcome) => self.conclude(state, outcome),
                    None => state.stage = Stage::Running(transfer),
                }
            }
            Err(error) => state.stage = Stage::Failed(self.agent.note_failure(&self.remote, error)),
        }
        if matches!(state.stage, Stage::Running(_)) && !std::mem::replace(&mut state.is_listed, true) {
            self.agent.requests.add(self);
        }
        state.is_done()
    }

    fn stop(&self, state: &mut State) {
        match std::mem::replace(&mut state.stage, Stage::Unposted) {
            Stage::Running(transfer) => {
                transfer.cancel();
                self.conclude(state, transfer.wait());
            }
            other => state.stage = other,
        }
    }

    /// Aborts it if it is running on a region, and waits until it has stopped.
    pub fn leave(&self, region: &Arc<Region>) {
        if self.regions.contains(&Arc::as_ptr(region).addr()) {
            self.stop(&mut self.state.lock());
        }
    }

    fn release(&self) -> Result<()> {
        let state = &mut *self.state.lock();
        self.stop(state);
        if let Some(doubt) = &state.doubt
            && !doubt.as_ref().map_err(Clone::clone)?.ends_within(std::mem::take(&mut state.patience))
        {
            let name = &self.remote.name;
            let why =
                format!("agent '{name}' has not confirmed the end of a write, which may still land; release it again");
            return Err(Status::RepostActive.because(why));
        }
        state.doubt = None;
        state.batch = None;
        Ok(())
    }
}

/// A transfer. Dropping the last reference to it aborts it.
#[pyclass(frozen, name = "nixl_xfer_handle", module = "udapl.nixl._api")]
pub struct NixlRequest(Arc<Request>);

impl NixlRequest {
    pub fn new(agent: &Arc<AgentState>, remote: Arc<Remote>, built: Built, notification: &[u8]) -> Self {
        let Built { batch, regions, spans } = built;
        let bytes = batch.bytes();
        let state = State {
            batch: Some(if notification.is_empty() { batch } else { batch.send(notification) }),
            stage: Stage::Unposted,
            doubt: None,
            patience: Duration::ZERO,
            is_listed: false,
            times: Times::default(),
            polled_at: None,
        };
        let agent = agent.clone();
        Self(Arc::new(Request { agent, remote, regions, bytes, descriptors: spans, state: Mutex::new(state) }))
    }

    /// Starts it, and says whether it has finished already. A notification that is not empty replaces its own.
    pub fn post(&self, notification: &[u8]) -> Result<bool> {
        self.0.post(notification)
    }

    /// Says whether it has finished. A caller may spin on this, so other threads get the GIL.
    pub fn poll(&self, py: Python<'_>) -> Result<bool> {
        self.0.agent.check_process()?;
        py.detach(|| {
            let mut state = self.0.state.lock();
            self.0.poll(&mut state);
            let is_done = state.is_done()?;
            if !is_done && state.note_fruitless_poll() {
                drop(state);
                std::thread::yield_now();
            }
            Ok(is_done)
        })
    }
}

#[pymethods]
impl NixlRequest {
    /// The start, the time to post and the time to finish, in microseconds; the bytes and the descriptors. All are 0 while it runs.
    fn _telemetry(&self) -> Result<(i64, i64, i64, u64, usize)> {
        self.0.agent.check_process()?;
        if !self.0.agent.has_telemetry {
            return Err(Status::NoTelemetry.because("neither capture_telemetry nor NIXL_TELEMETRY_ENABLE is set"));
        }
        let state = self.0.state.lock();
        let Times { start, posted, done } = state.times;
        let telemetry = (start, posted - start, done - start, self.0.bytes, self.0.descriptors);
        Ok(if state.is_done()? { telemetry } else { Default::default() })
    }

    /// Aborts it if it is running. Once this has returned, it changes no byte on either side.
    ///
    /// It raises nixlRepostActiveError while a peer that does not answer may still get some of a write. Call it again.
    pub fn release(&self, py: Python<'_>) -> Result<()> {
        if self.0.agent.check_process().is_err() {
            return Ok(());
        }
        let state = self.0.state.lock();
        let must_wait = matches!(state.stage, Stage::Running(_)) || state.doubt.is_some();
        drop(state);
        if must_wait { py.detach(|| self.0.release()) } else { self.0.release() }
    }

    fn __repr__(&self) -> String {
        let is_released = if self.0.state.lock().batch.is_none() { "True" } else { "False" };
        format!("nixl_xfer_handle({self:p}, released={is_released})")
    }
}

impl Drop for NixlRequest {
    fn drop(&mut self) {
        match self.0.agent.check_process() {
            Ok(()) => self.0.stop(&mut self.0.state.lock()),
            // A forked child may have inherited its locks held.
            Err(_) => std::mem::forget(self.0.clone()),
        }
    }
}
