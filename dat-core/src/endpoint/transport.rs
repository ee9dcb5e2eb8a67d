//! Making, replacing and closing the provider's endpoint.

use std::mem::ManuallyDrop;
use std::sync::Arc;

use super::config::Parts;
use super::connect::Ending;
use super::data_path::Installation;
use super::{Control, EndpointCore, QpLock};
use crate::memory::Connection;
use crate::provider::{self, EpConfig, FaultSink, FaultTarget, Reporter, Side, Sides, WorkId};
use crate::queue::QueueCore;
use crate::{ConnChange, DtoStatus, Error, Op, Result};

pub(super) struct Transport {
    pub provider: Arc<dyn provider::Ep>,
    pub epoch: u64,
    pub connection: Connection,
    /// One for each distinct queue of its two sides.
    memberships: Vec<Membership>,
}

/// An endpoint's part in an event queue, given up when dropped.
struct Membership {
    queue: Arc<QueueCore>,
    base: WorkId,
}

impl Drop for Membership {
    fn drop(&mut self) {
        self.queue.detach(self.base);
    }
}

impl EndpointCore {
    pub(super) fn reporter(&self) -> Reporter<Self> {
        Reporter::new(&self.header.adapter, self.this.clone())
    }

    /// Makes a provider's endpoint for `parts`, if they have a zone, and changes nothing else.
    pub(super) fn open_transport(&self, parts: &Parts, serial: &mut u64) -> Result<Option<(Transport, Installation)>> {
        let Some(zone) = &parts.zone else { return Ok(None) };
        let shared = parts.shared.as_ref().map(|shared| shared.provider()).transpose()?;
        let depths = [parts.shape.max_requests, shared.as_ref().map_or(parts.shape.max_receives, |(_, depth)| *depth)];
        let (mut memberships, mut bases, mut attachments) = (Vec::new(), [WorkId::default(); 2], [None, None]);
        for (queue, sides) in parts.distinct_queues() {
            let depth = sides.iter().map(|side| depths[*side as usize]).sum();
            let (base, attachment) =
                queue.attach(self.path, sides.iter().copied().map(Sides::from).collect(), depth)?;
            memberships.push(Membership { queue: queue.clone(), base });
            for &side in sides {
                bases[side as usize] = base.on(side);
                attachments[side as usize] = attachment.clone();
            }
        }
        *serial += 1;
        let has_evd = attachments.iter().any(Option::is_some);
        let (epoch, [request_evd, recv_evd]) = (*serial, attachments);
        let (provider, qp) = self.header.adapter.provider()?.create_ep(EpConfig {
            zone: &*zone.provider()?,
            shape: parts.shape,
            lock: QpLock::new(self.lease.clone(), epoch),
            request_evd,
            recv_evd,
            srq: shared.as_ref().map(|(srq, _)| &**srq),
            shared_id: bases[Side::Receives as usize],
            faults: FaultSink(FaultTarget::Endpoint { reporter: self.reporter(), epoch }),
        })?;
        let transport = Transport { provider, epoch, connection: Connection::default(), memberships };
        Ok(Some((transport, Installation { qp, epoch, bases, has_evd })))
    }

    /// Makes a transport, or none, the current one, and gives it the receives that are posted.
    pub(super) fn install(self: &Arc<Self>, control: &mut Control, new: Option<(Transport, Installation)>) {
        let (transport, installation) = new.unzip();
        let mut path = self.path.lock();
        let old_qp = path.install(self, &control.parts, installation);
        let posted = if path.rings.receives.has_work() { path.ring_doorbell(Side::Receives) } else { Ok(()) };
        drop(path);
        drop(old_qp);
        self.header.adapter.responders.remove(self.path);
        control.transport = transport;
        if let Err(error) = posted {
            self.end(control, Some(Ending::new(ConnChange::Broken, format!("posting its receives again: {error}"))));
        }
    }

    pub(super) fn ensure_transport(self: &Arc<Self>, control: &mut Control) -> Result<Arc<dyn provider::Ep>> {
        if control.transport.is_none() {
            let transport = self.open_transport(&control.parts, &mut control.serial)?;
            self.install(control, transport);
        }
        control.transport.as_ref().map(|transport| transport.provider.clone()).ok_or(Error::NeedsZone)
    }

    /// Stops the provider's endpoint, and returns whether it has let go of the posted memory.
    fn halt(&self, control: &mut Control) -> bool {
        let mut path = self.path.lock();
        Side::BOTH.into_iter().for_each(|side| path.rings.side_mut(side).open_depth = 0);
        drop(path);
        let Some(transport) = &control.transport else { return true };
        transport.provider.disconnect();
        self.path.lock().rings.epoch = 0;
        transport.connection.end();
        transport.memberships.iter().for_each(|membership| membership.queue.collect());
        let Err(error) = transport.provider.close() else { return true };
        log::error!("keeping an endpoint's posted buffers, which the device may still use: {error}");
        control.unclosed.push(transport.provider.clone());
        false
    }

    /// Tries again to close the provider's endpoints that would not, and then drops the buffers that were posted on them.
    pub(super) fn close_unclosed(&self, control: &mut Control) -> Result<()> {
        while let Some(provider) = control.unclosed.last() {
            provider.close()?;
            control.unclosed.pop();
        }
        let withheld = std::mem::take(&mut self.path.lock().withheld);
        withheld.into_iter().for_each(|buffers| drop(ManuallyDrop::into_inner(buffers)));
        Ok(())
    }

    /// Drops a transport that never connected. Its own receives stay posted, for the next one.
    pub(super) fn discard_transport(self: &Arc<Self>, control: &mut Control) {
        let released = self.halt(control);
        if !released || control.parts.shared.is_some() || self.path.lock().rings.has_events() {
            self.flush(control, released);
        }
        self.install(control, None);
    }

    /// Drops the transport, and moves all posted work to the event queues. Returns the first operation that failed by
    /// itself.
    pub(super) fn close_transport(self: &Arc<Self>, control: &mut Control) -> Option<(Op, DtoStatus)> {
        let released = self.halt(control);
        let failure = self.path.lock().failure();
        self.flush(control, released);
        self.install(control, None);
        failure
    }

    fn flush(&self, control: &Control, released: bool) {
        // A queue takes both its sides at once, so that no flushed request comes before a receive that has finished.
        control.parts.distinct_queues().for_each(|(queue, sides)| queue.flush(self.path, sides, released));
    }
}
