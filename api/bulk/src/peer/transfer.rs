//! One run of a batch.

use std::fmt;
use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll};
use std::time::Instant;

use super::Peer;
use super::core::{PeerCore, Run, State};
use super::polling::Leave;
use crate::batch::Plan;
use crate::gpu_waits::GpuWait;
use crate::session::{JobId, Request};
use crate::{Batch, Error, Result, Spin};

/// The caller posts a batch of up to this length itself, which on shm takes as long as waking a worker would.
const LONGEST_OWN_POST: u64 = 256 << 10;

/// One run of a batch. It goes on whether or not it is polled.
///
/// Once it has given its outcome, nothing of it reads or changes this side's memory, nor the peer's unless the error is
/// [in doubt](crate::Error::is_in_doubt). Dropping it cancels it, and its memory is then busy until it has stopped.
#[must_use = "dropping it cancels it"]
pub struct Transfer(Progress);

enum Progress {
    Running(Peer, JobId),
    Done(Result<()>),
}

impl State {
    #[inline]
    fn take_outcome(&mut self, job: JobId) -> Option<Result<()>> {
        self.runs.get(&job)?.outcome.as_ref()?;
        self.runs.remove(&job)?.outcome
    }

    /// Tells the session at once of the paths that are known not to reach a job's GPU, so that it tries none of them.
    fn stage_where_needed(&mut self, job: JobId, plan: &Plan) {
        let mut paths: Vec<_> = self.rails.iter().map(|slot| (slot.rail.path, slot.rail.device.as_deref())).collect();
        paths.sort_unstable_by_key(|(path, _)| *path);
        paths.dedup_by_key(|(path, _)| *path);
        for (path, device) in paths {
            if device.is_none_or(|device| plan.memories.iter().any(|memory| memory.is_staged_on(device))) {
                self.session.stage_on(job, path);
            }
        }
    }

    fn has_outcome(&self, job: JobId) -> bool {
        self.runs.get(&job).is_none_or(|run| run.outcome.is_some())
    }
}

impl PeerCore {
    /// Has the rails fenced on which this agent's other sessions with the same owner have writes in doubt.
    #[inline]
    pub(super) fn fence_doubts(&self, state: &mut State) {
        let version = self.agent.doubts.version();
        if std::mem::replace(&mut state.doubts_seen, version) != version
            && let Some(identity) = self.identity.get()
        {
            let others = self.agent.doubts.about(identity.agent).into_iter();
            others.filter(|rail| rail.session != self.key ^ 1).for_each(|rail| state.session.fence_other(rail));
        }
    }

    /// Whether a batch has events that are still to be waited for.
    fn must_await_events(&self, batch: &Batch) -> Result<bool> {
        let have_happened = batch.events.iter().all(|event| matches!(event.has_happened(), Ok(true)));
        if have_happened { Ok(false) } else { self.agent.pools.gpu.start().map(|()| true) }
    }

    fn await_events(self: &Arc<Self>, job: JobId, batch: &Batch) {
        let (asking, core, pool) = (self.clone(), self.clone(), self.agent.pools.gpu.clone());
        let is_wanted = move || asking.state.lock().session.awaits_events(job);
        let done = move |outcome: Result<()>| {
            let outcome = outcome.map_err(|error: Error| error.about("the work that the batch waited for has failed"));
            core.tell(|session| session.handle_events(job, outcome));
        };
        let wait = GpuWait::new(batch.events.clone(), is_wanted, done);
        self.agent.pools.gpu.run(move || wait.poll(pool));
    }
}

impl Transfer {
    #[inline]
    pub(super) fn start(peer: &Peer, batch: &Batch) -> Self {
        let core = peer.core();
        let claims = core.agent.check_process().and_then(|()| batch.plan.as_ref().map(|plan| plan.claim()).transpose());
        let (mut claims, awaits_events) = match claims.and_then(|claims| Ok((claims, core.must_await_events(batch)?))) {
            Ok(prepared) => prepared,
            Err(error) => return Self(Progress::Done(Err(error))),
        };
        let now = Instant::now();
        let request = Request {
            layout: batch.plan.as_ref().map(|plan| plan.layout.clone()),
            notice: batch.notice.clone(),
            deadline: batch.timeout.and_then(|timeout| now.checked_add(timeout)),
            awaits_events,
        };
        let submit = |state: &mut State| {
            core.fence_doubts(state);
            state.last_job += 1;
            let job = state.last_job;
            let submitted = state.session.submit(job, request).map(|()| job);
            if submitted.is_ok() {
                state.runs.insert(job, Run { claims: claims.take(), ..Run::default() });
                batch.plan.iter().filter(|plan| plan.has_gpus).for_each(|plan| state.stage_where_needed(job, plan));
            }
            (submitted, batch.bytes() <= LONGEST_OWN_POST)
        };
        let progress = core.call_then(now, submit, |state, submitted| match submitted {
            Ok(job) => state.take_outcome(job).map_or_else(|| Progress::Running(peer.clone(), job), Progress::Done),
            Err(error) => Progress::Done(Err(core.name_in(error))),
        });
        if awaits_events && let Progress::Running(_, job) = progress {
            core.await_events(job, batch);
        }
        Self(progress)
    }

    /// Blocks this thread until it has finished. The thread does the work meanwhile, for as long as there is some.
    pub fn wait(mut self) -> Result<()> {
        while self.spin() == Spin::Busy {}
        match &self.0 {
            Progress::Done(outcome) => outcome.clone(),
            Progress::Running(..) => connect::block_on(self),
        }
    }

    /// Its outcome, if it has one, as often as this is called. It never blocks, and a loop that keeps calling it does the
    /// library's work itself.
    pub fn try_wait(&mut self) -> Option<Result<()>> {
        if self.outcome().is_none()
            && let Progress::Running(peer, _) = &self.0
        {
            peer.core().poll_once();
        }
        self.outcome()
    }

    /// Its outcome, if it has one. This does no work.
    #[inline]
    pub fn outcome(&mut self) -> Option<Result<()>> {
        if let Progress::Running(peer, job) = &self.0 {
            let core = peer.core();
            let outcome = match core.agent.check_process() {
                Ok(()) => core.state.lock().take_outcome(*job)?,
                inherited => inherited,
            };
            self.0 = Progress::Done(outcome);
        }
        if let Progress::Done(outcome) = &self.0 { Some(outcome.clone()) } else { None }
    }

    /// Polls for a while, until it has an outcome.
    #[doc(hidden)]
    pub fn spin(&mut self) -> Spin {
        let spin = self.spinner().map_or(Spin::Done, |spin| spin());
        if spin == Spin::Done {
            self.outcome();
        }
        spin
    }

    /// The same for a thread that cannot keep this borrowed meanwhile. There is none once it has given its outcome.
    #[doc(hidden)]
    pub fn spinner(&self) -> Option<impl Fn() -> Spin + Send + use<>> {
        let Progress::Running(peer, job) = &self.0 else { return None };
        let (core, job) = (peer.core().clone(), *job);
        Some(move || core.spin(&core.transfer_spinner, |state| state.has_outcome(job)))
    }

    /// Has it stop. Its outcome follows as promptly as after a [deadline](Batch::timeout), and is a success if it finished
    /// first. Other batches go on.
    pub fn cancel(&self) {
        if let Progress::Running(peer, job) = &self.0
            && !peer.core().agent.is_inherited()
        {
            peer.core().tell(|session| session.cancel(*job));
        }
    }
}

impl Future for Transfer {
    type Output = Result<()>;

    fn poll(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<Self::Output> {
        if let Progress::Running(peer, job) = &self.0
            && !peer.core().agent.is_inherited()
        {
            // Cloning a waker or dropping one runs the executor's code, which must not happen under the lock.
            let mut waker = Some(context.waker().clone());
            let mut state = peer.core().state.lock();
            let running = state.runs.get_mut(job).filter(|run| run.outcome.is_none());
            let is_running = running.map(|run| std::mem::swap(&mut run.waker, &mut waker)).is_some();
            drop(state);
            log::contain_panic(|| drop(waker));
            if is_running {
                peer.core().leave(Instant::now(), Leave::ToSleep);
                return Poll::Pending;
            }
        }
        self.outcome().map_or(Poll::Pending, Poll::Ready)
    }
}

impl Drop for Transfer {
    #[inline]
    fn drop(&mut self) {
        let Progress::Running(peer, job) = &self.0 else { return };
        if peer.core().agent.is_inherited() {
            return;
        }
        peer.core().change(|state, _| {
            if state.take_outcome(*job).is_some() {
                return None;
            }
            state.session.cancel(*job);
            let run = state.runs.get_mut(job)?;
            run.is_abandoned = true;
            run.waker.take()
        });
    }
}

impl fmt::Debug for Transfer {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Transfer").finish_non_exhaustive()
    }
}
