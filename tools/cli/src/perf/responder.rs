//! The side that answers.

use std::time::Duration;

use anyhow::{Result, anyhow, bail, ensure};
use udapl::{Adapter, ConnChange, ConnRequest, Error, Event, EventQueue, Listener, RemoteMemory};

use super::case::{Case, Mode, Operation, PHASES};
use super::link::{Link, Role};
use super::peer::Target;

const WAITING_REQUESTS: u32 = 16;

pub struct Responder {
    adapter: Adapter,
    requests: EventQueue,
    listener: Listener,
}

impl Responder {
    /// Listens on `qualifier`, or on a free one.
    pub fn listen(adapter: &Adapter, qualifier: Option<u64>) -> Result<Self> {
        let requests = adapter.create_queue(WAITING_REQUESTS)?;
        let listener = adapter.listen(qualifier, &requests).map_err(|error| match error {
            Error::QualifierInUse(_) => anyhow!("{error}; choose another with --qualifier"),
            other => other.into(),
        })?;
        Ok(Self { adapter: adapter.clone(), requests, listener })
    }

    pub fn target(&self) -> Target {
        Target { address: self.adapter.address(), qualifier: self.listener.qualifier() }
    }

    /// Answers cases until the last. It waits `first_wait` for the first, and `time_limit` for each other one.
    pub fn serve(&self, first_wait: Option<Duration>, time_limit: Duration) -> Result<()> {
        let mut wait = first_wait;
        loop {
            let request = self.next_request(wait)?;
            // Whatever else knocks here does not end the run.
            let Ok((case, memory)) = Case::decode(request.private_data()).map_err(|error| self.refuse(&request, error))
            else {
                continue;
            };
            self.answer(&request, &case, memory, time_limit).map_err(|error| anyhow!("answering {case}: {error}"))?;
            if case.last {
                return Ok(());
            }
            wait = Some(time_limit);
        }
    }

    pub(super) fn next_request(&self, wait: Option<Duration>) -> Result<ConnRequest> {
        match self.requests.wait(wait) {
            Ok(Event::Request(request)) => Ok(request),
            Ok(other) => bail!("unexpected event: {other:?}"),
            Err(Error::TimedOut) => bail!("the measuring side has been silent for {:?}", wait.unwrap_or_default()),
            Err(error) => Err(error.into()),
        }
    }

    pub(super) fn answer(
        &self,
        request: &ConnRequest,
        case: &Case,
        memory: RemoteMemory,
        time_limit: Duration,
    ) -> Result<()> {
        // A phase of reads or writes may last any time with no event here. A dead peer ends the connection.
        let link = case
            .check(&self.adapter.attributes().limits)
            .and_then(|()| Link::new(&self.adapter, case, Role::Responder, None));
        let mut link = link.map_err(|error| self.refuse(request, error))?;
        link.peer_memory = memory;
        request.accept(&link.endpoint, &link.memory().to_bytes())?;
        let event = link.connection_event(time_limit)?;
        ensure!(event.change == ConnChange::Established, "the connection failed: {}", event.cause);

        for phase in PHASES {
            link.prepare(phase)?;
            meet(&mut link)?;
            run_phase(&mut link)?;
        }
        meet(&mut link)?;
        link.connection_event(time_limit).map(drop)
    }

    /// Tells the requester as much of the reason as fits.
    fn refuse(&self, request: &ConnRequest, error: anyhow::Error) -> anyhow::Error {
        let reason = error.to_string().into_bytes();
        let fits = reason.len().min(self.adapter.attributes().limits.max_reject_data as usize);
        // A requester that has gone needs no answer.
        let _ = request.reject(&reason[..fits]);
        error
    }
}

fn meet(link: &mut Link) -> Result<()> {
    link.await_mark()?;
    link.mark()
}

fn run_phase(link: &mut Link) -> Result<()> {
    match (link.case.mode, link.case.operation) {
        _ if link.case.uses_slots() => link.serve_slots()?,
        (Mode::Latency, Operation::Send) => {
            while link.await_send()? {
                link.send()?;
                link.repost()?;
            }
        }
        (Mode::Latency, Operation::Write) => {
            while link.await_write()? {
                link.write()?;
            }
        }
        (Mode::Bandwidth, Operation::Send) => {
            while link.await_send()? {
                link.repost()?;
                if link.case.uses_credits && link.take_window() {
                    link.mark()?;
                }
            }
        }
        // The answer stops the initiator's clock, so it goes before the check.
        (Mode::Bandwidth, Operation::Write) => return meet(link).and_then(|()| link.check_fixed()),
        (_, Operation::Read) => {}
    }
    meet(link)
}
