//! An endpoint for a test's clock, whose requests reach the card only as time passes.
//!
//! The software card reads a request's memory, and finds a local fault, inside the call that posts it. Hardware does
//! both later, so a consumer must count on neither.

use std::collections::VecDeque;
use std::sync::{Arc, Weak};

use dat_core::provider::{Bind, ConnSink, Ep, Request, Segment, Window, WorkId};
use dat_core::{Address, DtoStatus, PostFlags, Result, Work};
use parking_lot::Mutex;

use crate::port::Port;

/// The fate of the request that the card is being given. It was decided when the consumer posted that request.
pub type Fate = Arc<Mutex<Option<DtoStatus>>>;

pub struct LateEndpoint {
    card: Arc<dyn Ep>,
    port: Arc<Port>,
    fate: Fate,
    waiting: Mutex<VecDeque<Posted>>,
    this: Weak<Self>,
}

struct Posted {
    id: WorkId,
    work: Work,
    segments: Vec<Segment>,
    flags: PostFlags,
    fate: Option<DtoStatus>,
}

impl LateEndpoint {
    /// Wraps a reliable endpoint whose connector takes its injected failures from `fate`.
    pub fn new(card: Arc<dyn Ep>, port: Arc<Port>, fate: Fate) -> Arc<Self> {
        Arc::new_cyclic(|this| Self { card, port, fate, waiting: Mutex::default(), this: this.clone() })
    }

    fn defer(&self, posted: Posted) {
        let mut waiting = self.waiting.lock();
        if waiting.is_empty() {
            let this = self.this.clone();
            self.port.soon(move || this.upgrade().map_or((), |this| this.hand_over(&mut this.waiting.lock())));
        }
        waiting.push_back(posted);
    }

    fn hand_over(&self, waiting: &mut VecDeque<Posted>) {
        for Posted { id, work, segments, flags, fate } in waiting.drain(..) {
            *self.fate.lock() = fate;
            // SAFETY: the work has not completed, and a disconnect would have removed it, so the promise made when it
            // was posted still holds.
            let posted = unsafe { self.card.post(id, &work, &segments, flags) };
            debug_assert!(posted.is_ok(), "the card takes every request that the core allows a reliable endpoint");
        }
    }
}

impl Ep for LateEndpoint {
    fn connect(&self, address: Address, qualifier: u64, private_data: &[u8], sink: ConnSink) -> Result<()> {
        self.card.connect(address, qualifier, private_data, sink)
    }

    fn accept(&self, request: Box<dyn Request>, private_data: &[u8], sink: ConnSink) {
        self.card.accept(request, private_data, sink);
    }

    unsafe fn post(&self, id: WorkId, work: &Work, segments: &[Segment], flags: PostFlags) -> Result<()> {
        self.defer(Posted { id, work: *work, segments: segments.into(), flags, fate: self.port.take_failure() });
        Ok(())
    }

    unsafe fn post_recv(&self, id: WorkId, segments: &[Segment]) -> Result<()> {
        // SAFETY: the caller's promise is the one that this call needs.
        unsafe { self.card.post_recv(id, segments) }
    }

    /// Only the card can give the key, so a bind cannot wait, and nor can the requests before it.
    fn bind(&self, id: WorkId, window: &dyn Window, bind: Option<Bind<'_>>, flags: PostFlags) -> Result<u32> {
        if let fate @ Some(_) = self.port.take_failure() {
            // A request that is to fail is never carried out, so any kind can stand in for it.
            self.defer(Posted { id, work: Work::Send, segments: Vec::new(), flags, fate });
            return Ok(0);
        }
        let waiting = &mut *self.waiting.lock();
        self.hand_over(waiting);
        self.card.bind(id, window, bind, flags)
    }

    fn disconnect(&self) {
        self.waiting.lock().clear();
        self.card.disconnect();
    }

    fn close(&self) -> Result<()> {
        self.card.close()
    }
}
