//! What a worker keeps for as long as it lives, and the ways in which it takes events.

use std::time::Duration;

use udapl::{Abilities, Adapter, AdapterOptions, ConnChange, Endpoint, Event, EventQueue, Listener, Zone};

use super::plan::Manner;
use crate::Subject;
use crate::outcome::Outcome;
use crate::rig::listen_by;

/// So long that no stop breaks a connection, and no heartbeat makes up for a lost wake-up.
const DEAD_PEER_TIME: Duration = Duration::from_secs(3600);

pub(super) struct Host {
    pub adapter: Adapter,
    pub zone: Zone,
    pub listener: Listener,
    requests: EventQueue,
}

impl Host {
    pub fn open(subject: &Subject) -> Outcome<Self> {
        let mut options = AdapterOptions::default();
        options.dead_peer_time = DEAD_PEER_TIME;
        let adapter = (subject.open)(&options)?;
        check!(adapter.attributes().abilities.contains(Abilities::CROSS_PROCESS), "it cannot reach other processes");
        let requests = adapter.create_queue(1024)?;
        let listener = listen_by(|qualifier| adapter.listen(qualifier, &requests))?;
        Ok(Self { zone: adapter.create_zone()?, adapter, listener, requests })
    }

    /// Asks a worker on this host for its endpoint with this `number`.
    pub fn connect(&self, endpoint: &Endpoint, qualifier: u64, number: u8) -> Outcome {
        Ok(endpoint.connect(self.adapter.address(), qualifier, &[number], None)?)
    }

    pub fn accept(&self, endpoints: &[Endpoint]) -> Outcome {
        let Event::Request(request) = self.requests.wait(None)? else {
            fail!("a listener had an event of another kind")
        };
        let Some(endpoint) = request.private_data().first().and_then(|number| endpoints.get(usize::from(*number)))
        else {
            fail!("a request came with the private data {:?}", request.private_data())
        };
        Ok(request.accept(endpoint, &[])?)
    }
}

pub(super) fn await_established(queue: &EventQueue, count: usize) -> Outcome {
    for _ in 0..count {
        check_matches!(queue.wait(None)?, Event::Connection(event) if event.change == ConnChange::Established);
    }
    Ok(())
}

/// Takes at least one event. It has no timeout, since looking again after one could make up for a lost wake-up.
pub(super) fn next_events(queue: &EventQueue, manner: Manner) -> Outcome<Vec<Event>> {
    let mut events = Vec::new();
    for empty in 0u64.. {
        match manner {
            Manner::Polling => events.extend(queue.try_next()?),
            Manner::PollingMany => queue.try_next_many(&mut events)?,
            Manner::Waiting => events.push(queue.wait(None)?),
        }
        // The peer may need this processor.
        match empty {
            _ if !events.is_empty() => break,
            0..8 => {}
            8..16 => std::thread::yield_now(),
            _ => std::thread::sleep(Duration::from_micros(empty.min(500))),
        }
    }
    Ok(events)
}
