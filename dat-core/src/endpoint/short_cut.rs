//! The short cut for the commonest posts. Whatever is unusual leaves everything unchanged, for the general code to do
//! or to find the error in.

use std::ptr::NonNull;
use std::sync::Arc;

use super::work_queue::{NOT_PLAIN, Slot, WorkQueue};
use super::{Endpoint, Side};
use crate::provider::{self, Fifo, Segment, ShortCuts};
use crate::{Buffer, Op, RemoteMemory};

/// A post that has a short cut.
#[doc(hidden)]
#[derive(Clone, Copy)]
pub enum PlainPost {
    Receive,
    Send,
    Write(RemoteMemory),
    Read(RemoteMemory),
}

/// A work queue's way to its provider's [`ShortCuts`].
#[derive(Default)]
pub(super) struct ShortCut {
    /// A post can take it while fewer slots than this are in use. That many fit both the depth and the allocation, and
    /// it is 0 with no `provider`.
    room: usize,
    /// The depth, or 0 with no `provider`.
    most_room: usize,
    provider: Option<(NonNull<dyn ShortCuts>, Arc<dyn provider::Ep>)>,
}

// SAFETY: the pointer stands for a reference to a `Sync` value, which the `Arc` beside it lent.
unsafe impl Send for ShortCut {}

impl ShortCut {
    pub fn new(provider: Option<&Arc<dyn provider::Ep>>, depth: u32, slots: &Fifo<Slot>) -> Self {
        let provider = provider.and_then(|provider| {
            let short_cuts = NonNull::from(provider.short_cuts()?);
            // SAFETY: this changes only the lifetime. The loan lasts as long as the clone beside it does.
            let short_cuts =
                unsafe { std::mem::transmute::<NonNull<dyn ShortCuts + '_>, NonNull<dyn ShortCuts>>(short_cuts) };
            Some((short_cuts, provider.clone()))
        });
        let mut short_cut = Self { room: 0, most_room: provider.as_ref().map_or(0, |_| depth as usize), provider };
        short_cut.make_room(slots);
        short_cut
    }

    /// Follows the growth of the queue's allocation, which never shrinks.
    #[inline]
    pub fn make_room(&mut self, slots: &Fifo<Slot>) {
        self.room = self.most_room.min(slots.capacity());
    }

    /// Turns posts away until the next [`make_room`](Self::make_room).
    pub fn suspend(&mut self) {
        self.room = 0;
    }

    #[inline(always)]
    fn provider(&self, slots: &Fifo<Slot>) -> Option<&dyn ShortCuts> {
        // SAFETY: there is room only with a provider, whose `Arc` keeps the short cuts alive.
        (slots.len() < self.room).then(|| unsafe { self.provider.as_ref().unwrap_unchecked().0.as_ref() })
    }
}

impl Endpoint {
    /// The common cases of the raw posts, which returns whether it made the post. The C library calls this so that it
    /// need not prepare for an error.
    ///
    /// # Safety
    ///
    /// As for [`post_raw`](Self::post_raw).
    #[doc(hidden)]
    #[inline(always)]
    pub unsafe fn post_plain(&self, post: PlainPost, segment: &Segment, cookie: u64) -> bool {
        let Some(mut queue) = self.0.work_queue(post.side()).lock_quickly(true) else { return false };
        // SAFETY: the caller vouches for the segment.
        unsafe { queue.post_plain(post, segment, None, cookie, false) }
    }
}

impl PlainPost {
    #[inline(always)]
    pub(super) fn side(self) -> Side {
        if matches!(self, Self::Receive) { Side::Receives } else { Side::Requests }
    }
}

impl WorkQueue {
    /// Returns whether it posted.
    ///
    /// # Safety
    ///
    /// As for [`provider::Ep::post`], and `segment`, which may lie in the buffer, can be read. If it posted, it has moved
    /// the buffer out, and the caller must forget that.
    #[inline(always)]
    pub(super) unsafe fn post_plain(
        &mut self,
        post: PlainPost,
        segment: *const Segment,
        buffer: Option<&Buffer>,
        cookie: u64,
        suppress: bool,
    ) -> bool {
        // SAFETY: the caller's promise. Its last use comes before the buffer is queued.
        let segment = unsafe { &*segment };
        let len = if post.side() == Side::Receives { 0 } else { segment.len };
        let allowed = len <= self.max_message && (self.may_read || !matches!(post, PlainPost::Read(_)));
        let Some(provider) = self.short_cut.provider(&self.slots).filter(|_| allowed) else { return false };
        let id = self.id(self.slots.len());
        // SAFETY: the caller vouches for the segment.
        let (op, posted) = unsafe {
            match post {
                PlainPost::Receive => (Op::Receive, provider.receive(id, segment)),
                PlainPost::Send => (Op::Send, provider.send(id, segment)),
                PlainPost::Write(to) => (Op::Write, provider.write(id, segment, to.address, to.key)),
                PlainPost::Read(from) => (Op::Read, provider.read(id, segment, from.address, from.key)),
            }
        };
        if !posted {
            return false;
        }
        let plain_id = if suppress { NOT_PLAIN } else { id };
        // SAFETY: the caller forgets the original.
        let buffers = buffer.map(|buffer| unsafe { std::ptr::read(buffer) }).into();
        let slot = Slot { plain_id, cookie, buffers, bind: None, len, op, suppress };
        // SAFETY: fewer slots are in use than there is room for, and that is within the capacity.
        unsafe { self.slots.push_into_room(slot) };
        self.counters.work[op as usize].posted += 1;
        true
    }
}
