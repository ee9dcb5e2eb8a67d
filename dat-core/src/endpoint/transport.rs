//! Making, replacing and closing the provider's endpoint.

use std::mem::ManuallyDrop;
use std::sync::Arc;

use super::config::Parts;
use super::connect::Ending;
use super::{Control, EndpointCore, Side};
use crate::memory::Connection;
use crate::provider::{self, EpConfig, FaultSink, FaultTarget, Reporter, WorkId};
use crate::queue::QueueCore;
use crate::{ConnChange, Error, Result};

pub(super) struct Transport {
    pub provider: Arc<dyn provider::Ep>,
    pub epoch: u64,
    pub connection: Connection,
    places: [Option<Place>; 2],
}

/// A work queue's place in an event queue, given up when dropped.
struct Place {
    queue: Arc<QueueCore>,
    base: WorkId,
}

impl Drop for Place {
    fn drop(&mut self) {
        self.queue.detach(self.base);
    }
}

impl EndpointCore {
    pub(super) fn reporter(&self) -> Reporter<Self> {
        Reporter::new(&self.header.adapter, self.this.clone())
    }

    /// Makes a provider's endpoint for `parts`, if they have a zone, and changes nothing else.
    pub(super) fn open_transport(self: &Arc<Self>, parts: &Parts, serial: &mut u64) -> Result<Option<Transport>> {
        let Some(zone) = &parts.zone else { return Ok(None) };
        let shared = parts.shared.as_ref().map(|shared| shared.provider()).transpose()?;
        let attach = |side, depth| -> Result<_> {
            let Some(queue) = parts.queue(side) else { return Ok((None, None)) };
            let (base, attachment) = queue.attach(self, side, depth)?;
            Ok((Some(Place { queue: queue.clone(), base }), Some(attachment)))
        };
        let (requests, request_evd) = attach(Side::Requests, parts.shape.max_requests)?;
        let (receives, recv_evd) =
            attach(Side::Receives, shared.as_ref().map_or(parts.shape.max_receives, |(_, depth)| *depth))?;
        *serial += 1;
        let provider = self.header.adapter.provider()?.create_ep(EpConfig {
            zone: &*zone.provider()?,
            shape: parts.shape,
            request_evd,
            recv_evd,
            srq: shared.as_ref().map(|(srq, _)| &**srq),
            shared_id: receives.as_ref().map(|place| place.base).unwrap_or_default(),
            faults: FaultSink(FaultTarget::Endpoint { reporter: self.reporter(), epoch: *serial }),
        })?;
        Ok(Some(Transport {
            provider,
            epoch: *serial,
            connection: Connection::default(),
            places: [requests, receives],
        }))
    }

    /// Makes `transport` the current one, and posts the early receives on it.
    pub(super) fn install(self: &Arc<Self>, control: &mut Control, transport: Option<Transport>) {
        for side in Side::BOTH {
            let place = transport.as_ref().and_then(|transport| transport.places[side as usize].as_ref());
            let epoch = transport.as_ref().map_or(0, |transport| transport.epoch);
            self.work_queue(side).lock().configure(side, &control.parts, place.map(|place| place.base), epoch);
        }
        control.transport = transport;
        let Some(transport) = &control.transport else { return };
        let receives = self.work_queue(Side::Receives).lock();
        let posted = control.early_receives.iter().enumerate().try_for_each(|(index, segments)| {
            // SAFETY: these receives have not completed, so the promise made when they were posted still holds.
            unsafe { transport.provider.post_recv(receives.id(index), segments) }
        });
        drop(receives);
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

    /// Lets posts on one side go straight to the provider.
    pub(super) fn open(&self, control: &Control, side: Side) {
        let usable = control.parts.queue(side).is_some() && (side == Side::Requests || control.parts.shared.is_none());
        let transport = control.transport.as_ref().filter(|_| usable);
        self.work_queue(side).lock().set_open(transport.map(|transport| transport.provider.clone()));
    }

    /// Stops the provider's endpoint, and returns whether it has let go of the posted memory.
    fn halt(&self, control: &mut Control) -> bool {
        Side::BOTH.iter().for_each(|side| self.work_queue(*side).lock().set_open(None));
        let Some(transport) = &control.transport else { return true };
        transport.provider.disconnect();
        transport.connection.end();
        transport.places.iter().flatten().for_each(|place| place.queue.collect());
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
        for side in Side::BOTH {
            let withheld = std::mem::take(&mut self.work_queue(side).lock().withheld);
            withheld.into_iter().for_each(|buffers| drop(ManuallyDrop::into_inner(buffers)));
        }
        Ok(())
    }

    /// Drops a transport that never connected. Its receives stay posted, for the next one.
    pub(super) fn discard_transport(self: &Arc<Self>, control: &mut Control) {
        let released = self.halt(control);
        if !released || !self.work_queue(Side::Receives).lock().failed_shared.is_empty() {
            self.flush(control, released);
        }
        self.install(control, None);
    }

    /// Drops the transport, and moves all posted work to the event queues.
    pub(super) fn close_transport(self: &Arc<Self>, control: &mut Control) {
        let released = self.halt(control);
        self.flush(control, released);
        control.transport = None;
    }

    fn flush(self: &Arc<Self>, control: &mut Control, released: bool) {
        control.early_receives = Vec::new();
        for side in Side::BOTH {
            if let Some(queue) = control.parts.queue(side) {
                queue.flush(self, side, released);
            }
        }
    }
}
