//! Receives that many endpoints draw on.

use std::sync::Arc;

use locks::Mutex;

use crate::error::{at_most, one_to};
use crate::memory::ZoneCore;
use crate::object::{Handle, Header, Hold, Object, identity};
use crate::provider::{self, FaultSink, FaultTarget, Reporter, Segment};
use crate::{Abilities, AsyncKind, Buffers, Error, ObjectKind, Refused, Result, Zone};

/// A pool of posted receives for the endpoints that name it in their [configuration](crate::EndpointConfig). Each
/// completes on the receive queue of the endpoint that used it. A disconnect does not flush them.
#[derive(Clone)]
#[doc(alias = "SRQ")]
pub struct SharedRecvQueue(pub(crate) Handle<SharedCore>);
identity!(SharedRecvQueue);

/// A shared receive queue's settings and contents at one moment.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct SharedRecvStatus {
    /// Its zone.
    pub zone: Zone,
    /// The receives that it can hold.
    pub depth: u32,
    /// The buffers that one receive can have.
    pub max_segments: u32,
    /// The receives that are posted and whose completions have not been harvested.
    pub outstanding: u32,
    /// The watermark last set.
    pub low_watermark: u32,
    /// Whether the device has failed it.
    pub broken: bool,
}

pub(crate) struct SharedCore {
    pub header: Header,
    max_segments: u32,
    /// Held across each call to the provider, which may enter endpoints' locks. Those come before `state`.
    provider: Mutex<Option<Arc<dyn provider::Srq>>>,
    state: Mutex<State>,
}

#[derive(Default)]
struct State {
    zone: Option<Hold<ZoneCore>>,
    /// Cookies and buffers. Endpoints use them in any order.
    slots: slab::Slab<(u64, Buffers)>,
    depth: u32,
    low_watermark: u32,
    watermark_armed: bool,
    broken: bool,
}

impl Zone {
    /// Makes a shared queue for `depth` receives of up to `max_segments` buffers each.
    pub fn create_shared_recv_queue(&self, depth: u32, max_segments: u32) -> Result<SharedRecvQueue> {
        let adapter = &self.0.header.adapter;
        adapter.attributes().require(Abilities::SHARED_RECEIVES, "shared receive queues")?;
        one_to("the shared queue's depth", depth, adapter.limits().max_shared_depth)?;
        one_to("the segment count", max_segments, adapter.limits().max_segments)?;
        let zone = self.0.hold()?;
        let header = Header::new(ObjectKind::SharedRecvQueue, adapter);
        let core = Arc::new(SharedCore { header, max_segments, provider: Mutex::default(), state: Mutex::default() });
        let sink = FaultSink(FaultTarget::Shared(Reporter::new(adapter, Arc::downgrade(&core))));
        let provider = zone.provider()?.create_srq(depth, max_segments, sink)?;
        *core.provider.lock() = Some(provider);
        *core.state.lock() = State { zone: Some(zone), depth, ..State::default() };
        Handle::adopt(core).map(SharedRecvQueue)
    }
}

impl SharedRecvQueue {
    /// Posts a receive.
    pub fn post_recv(&self, buffers: impl Into<Buffers>, cookie: u64) -> Result<(), Refused> {
        let mut buffers = buffers.into();
        let segments = smallvec::SmallVec::<[Segment; 8]>::from_slice(buffers.segments(true));
        // SAFETY: the segments are the buffers, which the queue owns until the completion.
        unsafe { self.post(&segments, &mut buffers, cookie) }.map_err(|why| Refused { why, buffers })
    }

    /// Posts a receive into the consumer's own memory.
    ///
    /// # Safety
    ///
    /// As for [`Endpoint::post_raw`](crate::Endpoint::post_raw).
    pub unsafe fn post_recv_raw(&self, segments: &[Segment], cookie: u64) -> Result<()> {
        // SAFETY: the caller vouches for the segments.
        unsafe { self.post(segments, &mut Buffers::none(), cookie) }
    }

    /// # Safety
    ///
    /// As for [`provider::Srq::post`].
    unsafe fn post(&self, segments: &[Segment], buffers: &mut Buffers, cookie: u64) -> Result<()> {
        at_most("the segment count", segments.len() as u64, self.0.max_segments)?;
        self.change(|provider| {
            let mut state = self.0.state.lock();
            if state.slots.len() >= state.depth as usize {
                return Err(Error::QueueFull { depth: state.depth });
            }
            let slot = state.slots.insert((cookie, std::mem::take(buffers)));
            drop(state);
            // SAFETY: the caller vouches for the segments.
            unsafe { provider.post(slot as u32, segments) }.inspect_err(|_| {
                *buffers = self.0.state.lock().slots.try_remove(slot).unwrap_or_default().1;
            })
        })
    }

    /// Asks for one [`AsyncKind::LowWatermark`] when fewer than `mark` receives remain, which may be at once.
    /// 0 cancels it.
    pub fn set_low_watermark(&self, mark: u32) -> Result<()> {
        self.change(|provider| {
            let state = &mut *self.0.state.lock();
            at_most("the low watermark", mark, state.depth)?;
            provider.set_low_watermark(mark)?;
            (state.low_watermark, state.watermark_armed) = (mark, mark > 0);
            self.0.check_watermark(state);
            Ok(())
        })
    }

    /// Changes the depth: to above the low watermark, and to no less than is outstanding.
    pub fn resize(&self, depth: u32) -> Result<()> {
        one_to("the shared queue's depth", depth, self.0.header.adapter.limits().max_shared_depth)?;
        self.change(|provider| {
            let state = &mut *self.0.state.lock();
            if depth <= state.low_watermark || (depth as usize) < state.slots.len() {
                return Err(Error::InUse(ObjectKind::SharedRecvQueue));
            }
            provider.resize(depth)?;
            state.depth = depth;
            Ok(())
        })
    }

    /// Its settings and contents.
    pub fn status(&self) -> Result<SharedRecvStatus> {
        let state = self.0.state.lock();
        let zone = state.zone.as_ref().ok_or_else(|| self.0.header.freed())?;
        Ok(SharedRecvStatus {
            zone: Zone(zone.handle()),
            depth: state.depth,
            max_segments: self.0.max_segments,
            outstanding: state.slots.len() as u32,
            low_watermark: state.low_watermark,
            broken: state.broken,
        })
    }

    /// Ends it now, unless an endpoint uses it. The buffers that are still posted are dropped. If the device will not
    /// give them up, it fails and changes nothing.
    pub fn free(&self) -> Result<()> {
        self.0.free()
    }

    fn change(&self, change: impl FnOnce(&dyn provider::Srq) -> Result<()>) -> Result<()> {
        let result = self.0.provider.lock().as_deref().ok_or_else(|| self.0.header.freed()).and_then(change);
        self.0.header.adapter.settled(result)
    }
}

impl SharedCore {
    /// The provider's queue, and its depth.
    pub fn provider(&self) -> Result<(Arc<dyn provider::Srq>, u32)> {
        let provider = self.provider.lock().clone().ok_or_else(|| self.header.freed())?;
        Ok((provider, self.state.lock().depth))
    }

    /// Frees the slot of a completed receive, and returns its cookie and buffers.
    pub fn take(&self, slot: u32) -> Option<(u64, Buffers)> {
        let mut state = self.state.lock();
        let taken = state.slots.try_remove(slot as usize);
        self.check_watermark(&mut state);
        taken
    }

    fn check_watermark(&self, state: &mut State) {
        if state.slots.len() < state.low_watermark as usize {
            self.report_watermark(state);
        }
    }

    fn report_watermark(&self, state: &mut State) {
        if std::mem::take(&mut state.watermark_armed) {
            let cause = format!("a shared receive queue has fewer than {} receives left", state.low_watermark);
            self.header.adapter.raise(AsyncKind::LowWatermark, self.header.origin(), cause, Vec::new());
        }
    }

    pub fn on_low_watermark(&self) {
        self.report_watermark(&mut self.state.lock());
    }

    pub fn on_fault(&self, cause: String) {
        self.state.lock().broken = true;
        self.header.adapter.raise_now(AsyncKind::SharedQueueBroken, self.header.origin(), cause, Vec::new());
    }
}

impl Object for SharedCore {
    fn header(&self) -> &Header {
        &self.header
    }

    fn device_fault(&self, cause: String) {
        self.on_fault(cause);
    }

    fn revoke(&self) -> Result<()> {
        // The device may write to the buffers until this succeeds.
        self.provider()?.0.close()?;
        let provider = self.provider.lock().take();
        let state = std::mem::take(&mut *self.state.lock());
        drop((provider, state));
        Ok(())
    }
}
