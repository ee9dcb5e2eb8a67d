//! What an endpoint is made from, and the checks on that.

use std::sync::Arc;

use crate::adapter::AdapterCore;
use crate::error::at_most;
use crate::memory::ZoneCore;
use crate::object::Hold;
use crate::provider::Side;
use crate::queue::QueueCore;
use crate::shared_recv::SharedCore;
use crate::{Abilities, Error, EventQueue, ObjectKind, Result, SharedRecvQueue, Streams, Zone};

/// An endpoint's kind and sizes.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct EndpointShape {
    /// Whether it sends unreliable datagrams to many peers, in place of having one reliable connection.
    pub datagram: bool,
    /// The requests that can be posted at a time; 16 by default.
    pub max_requests: u32,
    /// The receives that can be posted at a time; 16 by default.
    pub max_receives: u32,
    /// The buffers in one request; 4 by default.
    pub max_request_segments: u32,
    /// The buffers in one receive; 4 by default.
    pub max_recv_segments: u32,
    /// The peer's reads and atomics that it serves at a time; 4 by default.
    pub max_reads_in: u32,
    /// Its own reads and atomics in flight; 4 by default.
    pub max_reads_out: u32,
    /// With a shared receive queue: whether each disconnect also raises
    /// [`EndpointReleased`](crate::AsyncKind::EndpointReleased), as DAT programs expect. Off by default.
    pub report_release: bool,
    /// Whether a card resends a lost packet within about 0.15 s, or as soon as it can, in place of seconds. It then also gives up
    /// on the connection after a second or two, so this is for a program that connects again. Off by default.
    pub resends_early: bool,
}

impl Default for EndpointShape {
    fn default() -> Self {
        Self {
            datagram: false,
            max_requests: 16,
            max_receives: 16,
            max_request_segments: 4,
            max_recv_segments: 4,
            max_reads_in: 4,
            max_reads_out: 4,
            report_release: false,
            resends_early: false,
        }
    }
}

/// An endpoint's zone, queues and shape. A part that is missing refuses the calls that need it.
#[derive(Clone, Debug, Default)]
#[non_exhaustive]
pub struct EndpointConfig {
    /// The zone of the memory that it and its peer may use.
    pub zone: Option<Zone>,
    /// Where sends, writes, reads, atomics and binds complete.
    pub request_queue: Option<EventQueue>,
    /// Where receives complete.
    pub recv_queue: Option<EventQueue>,
    /// Where connection events go. Unlike the others, it may belong to another adapter.
    pub connection_queue: Option<EventQueue>,
    /// Where its receives come from, if they are not posted on it.
    pub shared_recv: Option<SharedRecvQueue>,
    /// Its kind and sizes.
    pub shape: EndpointShape,
}

impl EndpointConfig {
    /// The default shape, with every event going to one queue.
    pub fn new(zone: &Zone, queue: &EventQueue) -> Self {
        let queue = || Some(queue.clone());
        Self {
            zone: Some(zone.clone()),
            request_queue: queue(),
            recv_queue: queue(),
            connection_queue: queue(),
            ..Self::default()
        }
    }
}

/// A checked configuration, holding what it names.
#[derive(Default)]
pub(super) struct Parts {
    pub zone: Option<Hold<ZoneCore>>,
    pub request_queue: Option<Hold<QueueCore>>,
    pub recv_queue: Option<Hold<QueueCore>>,
    pub connection_queue: Option<Hold<QueueCore>>,
    pub shared: Option<Hold<SharedCore>>,
    pub shape: EndpointShape,
}

impl Parts {
    pub fn new(config: &EndpointConfig, adapter: &Arc<AdapterCore>) -> Result<Self> {
        let (mut shape, limits, usual) = (config.shape, adapter.limits(), EndpointShape::default());
        // Some cards take one segment only, and the default shape must work there too.
        for (segments, default) in [
            (&mut shape.max_request_segments, usual.max_request_segments),
            (&mut shape.max_recv_segments, usual.max_recv_segments),
        ] {
            if *segments == default {
                *segments = default.min(limits.max_segments);
            }
        }
        if shape.datagram {
            adapter.attributes().require(Abilities::DATAGRAMS, "datagram endpoints")?;
        }
        at_most("max_requests", shape.max_requests, limits.max_depth)?;
        at_most("max_receives", shape.max_receives, limits.max_depth)?;
        at_most("max_request_segments", shape.max_request_segments, limits.max_segments)?;
        at_most("max_recv_segments", shape.max_recv_segments, limits.max_segments)?;
        at_most("max_reads_in", shape.max_reads_in, limits.max_reads_in)?;
        at_most("max_reads_out", shape.max_reads_out, limits.max_reads_out)?;
        if config.shared_recv.is_some() && config.recv_queue.is_none() {
            return Err(Error::NeedsQueue(Streams::COMPLETIONS));
        }
        config.zone.iter().try_for_each(|zone| zone.0.header.check_adapter(adapter))?;
        config.shared_recv.iter().try_for_each(|shared| shared.0.header.check_adapter(adapter))?;
        if let (Some(shared), Some(zone)) = (&config.shared_recv, &config.zone)
            && shared.status()?.zone != *zone
        {
            return Err(Error::Foreign(ObjectKind::SharedRecvQueue));
        }
        let hold = |queue: &Option<EventQueue>, streams| {
            queue.as_ref().map(|queue| queue.hold_for(streams, adapter)).transpose()
        };
        Ok(Self {
            zone: config.zone.as_ref().map(|zone| zone.0.hold()).transpose()?,
            request_queue: hold(&config.request_queue, Streams::COMPLETIONS)?,
            recv_queue: hold(&config.recv_queue, Streams::COMPLETIONS)?,
            // No provider feeds this queue, so it may be any adapter's, as DAT programs expect.
            connection_queue: (config.connection_queue.as_ref())
                .map(|queue| queue.hold_for(Streams::CONNECTIONS, &queue.0.header.adapter))
                .transpose()?,
            shared: config.shared_recv.as_ref().map(|shared| shared.0.hold()).transpose()?,
            shape,
        })
    }

    pub fn config(&self) -> EndpointConfig {
        let queue = |queue: &Option<Hold<QueueCore>>| queue.as_ref().map(|queue| EventQueue(queue.handle()));
        EndpointConfig {
            zone: self.zone.as_ref().map(|zone| Zone(zone.handle())),
            request_queue: queue(&self.request_queue),
            recv_queue: queue(&self.recv_queue),
            connection_queue: queue(&self.connection_queue),
            shared_recv: self.shared.as_ref().map(|shared| SharedRecvQueue(shared.handle())),
            shape: self.shape,
        }
    }

    pub fn queue(&self, side: Side) -> Option<&Arc<QueueCore>> {
        match side {
            Side::Requests => self.request_queue.as_deref(),
            Side::Receives => self.recv_queue.as_deref(),
        }
    }

    /// Each queue of its two sides once, with the sides that complete there.
    pub fn distinct_queues(&self) -> impl Iterator<Item = (&Arc<QueueCore>, &'static [Side])> {
        let queues: [(_, &[Side]); 2] = match Side::BOTH.map(|side| self.queue(side)) {
            [Some(one), Some(other)] if Arc::ptr_eq(one, other) => [(Some(one), &Side::BOTH), (None, &[])],
            [requests, receives] => [(requests, &[Side::Requests]), (receives, &[Side::Receives])],
        };
        queues.into_iter().filter_map(|(queue, sides)| Some((queue?, sides)))
    }
}
