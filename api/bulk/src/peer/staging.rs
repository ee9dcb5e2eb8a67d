//! The buffers and the copies of [staged pieces](crate::session::Staging).

use std::convert::Infallible;
use std::mem::ManuallyDrop;
use std::sync::{Arc, OnceLock};

use dat_core::Access;
use dat_core::raw::Segment;
use gpu::{Copying, Gpu};

use super::core::PeerCore;
use super::polling::Rail;
use crate::batch::Plan;
use crate::batch::layout::{Layout, STAGING_LEN, Stretch};
use crate::copies::{Copies, Place};
use crate::device::{Device, Scratch};
use crate::memory::Hold;
use crate::session::{Keys, OwnCopy, PageMap, PeerCopy, STAGING_SLOTS, StageAnswer};
use crate::workers::Pool;
use crate::{Error, ErrorKind, Result};

/// The slots at one end of a rail, for one side's pieces.
pub(super) struct Buffer {
    /// It is made for the first copy of a GPU's.
    pin: OnceLock<Option<Box<dyn Send + Sync>>>,
    bytes: ManuallyDrop<Scratch>,
    closers: Arc<Pool>,
}

impl Buffer {
    fn address(&self, slot: u8) -> usize {
        self.bytes.at(usize::from(slot) * STAGING_LEN).expose_provenance()
    }

    pub fn segment(&self, slot: u8, offset: usize, len: usize) -> Segment {
        self.bytes.segment(usize::from(slot) * STAGING_LEN + offset, len)
    }

    fn pin(&self, gpu: &Arc<dyn Gpu>) {
        self.pin.get_or_init(|| {
            // SAFETY: the pin is dropped before the bytes.
            let pinned = unsafe { gpu.pin(self.address(0)..self.address(STAGING_SLOTS as u8)) };
            pinned
                .inspect_err(|error| log::warn!("copies on {} are slow, since it cannot pin: {error}", gpu.name()))
                .ok()
        });
    }
}

impl Drop for Buffer {
    fn drop(&mut self) {
        // SAFETY: this is their last use.
        let bytes = unsafe { ManuallyDrop::take(&mut self.bytes) };
        // Unpinning waits for the program's kernels.
        if let Some(pin) = self.pin.take().flatten() {
            self.closers.run(move || drop((pin, bytes)));
        }
    }
}

/// Each is made when it is first needed.
#[derive(Default)]
pub(super) struct Buffers {
    own: OnceLock<Arc<Buffer>>,
    peers: OnceLock<Arc<Buffer>>,
}

/// Adds a copy as it is, or else with its source and its target exchanged.
fn add_either_way(copies: &mut Copies, copy: Copying, (from, to): (Place<'_>, Place<'_>), is_forwards: bool) {
    if is_forwards {
        return copies.add(copy, from, to);
    }
    let Copying { from: source, to: target, from_stride, to_stride, .. } = copy;
    copies.add(Copying { from: target, to: source, from_stride: to_stride, to_stride: from_stride, ..copy }, to, from);
}

/// The copies between this side's memory and a slot, which is laid out as the piece's requests find the peer's bytes.
fn own_copies(plan: &Plan, layout: &Layout, piece: &Stretch, slot: usize) -> Copies {
    let mut copies = Copies::default();
    let mut add = |memory: u32, copy: Copying| {
        let memory = &plan.memories[memory as usize];
        let copy = Copying { from: memory.address() + copy.from, ..copy };
        add_either_way(&mut copies, copy, (memory.gpu(), None), layout.is_write);
    };
    if layout.is_staged(piece) {
        let run = layout.staged_spans(piece);
        let (count, from_stride, to_stride) = (run.count, run.local_stride, run.remote_stride);
        add(run.memory, Copying { from: run.local, to: slot, len: run.len, count, from_stride, to_stride });
    } else {
        let mut next = slot;
        let Ok(()) = layout.visit(piece, usize::MAX, |part| {
            add(part.run.memory, Copying::plain(part.local, next, part.len));
            next += part.len;
            Ok::<_, Infallible>(())
        });
    }
    copies
}

fn taken_back() -> Error {
    Error::new(ErrorKind::Stale, "the descriptor is stale: its memory was taken back while the batch was running")
}

impl PeerCore {
    fn buffer(&self, device: &Device, place: &OnceLock<Arc<Buffer>>, access: Access) -> Result<Arc<Buffer>> {
        if let Some(known) = place.get() {
            return Ok(known.clone());
        }
        let bytes = ManuallyDrop::new(Scratch::shareable(device, STAGING_SLOTS * STAGING_LEN, access)?);
        let made = Arc::new(Buffer { pin: OnceLock::new(), bytes, closers: self.agent.pools.closers.clone() });
        Ok(place.get_or_init(|| made).clone())
    }

    pub(super) fn own_buffer(&self, rail: &Rail, device: &Device) -> Result<Arc<Buffer>> {
        self.buffer(device, &rail.buffers.own, Access::empty())
    }

    /// Makes the buffer for the peer's pieces.
    pub(super) fn lend_buffer(&self, rail: &Rail, device: &Device) -> Result<Keys> {
        let remote =
            self.buffer(device, &rail.buffers.peers, Access::REMOTE_READ | Access::REMOTE_WRITE)?.bytes.remote();
        Ok(Keys { address: remote.address, first: remote.key, ..Keys::default() })
    }

    /// The copies of a piece on the agent's own loans, and what keeps those from being taken back meanwhile.
    pub(super) fn local_copies(&self, plan: &Plan, layout: &Layout, piece: &Stretch) -> Result<(Copies, Vec<Hold>)> {
        let (mut copies, mut holds, mut held) = (Copies::default(), Vec::<Hold>::new(), None);
        layout.visit(piece, usize::MAX, |part| {
            if held.replace(part.run.loan) != Some(part.run.loan) {
                holds.push(self.agent.hold_loan(&layout.loans[part.run.loan as usize]).ok_or_else(taken_back)?);
            }
            let (memory, lent) = (&plan.memories[part.run.memory as usize], &holds[holds.len() - 1]);
            let copy = Copying::plain(memory.address() + part.local, lent.address() + part.remote, part.len);
            add_either_way(&mut copies, copy, (memory.gpu(), lent.gpu()), layout.is_write);
            Ok::<_, Error>(())
        })?;
        Ok((copies, holds))
    }

    pub(super) fn copy_own(self: &Arc<Self>, OwnCopy { rail: id, slot, job, layout, stretch }: OwnCopy) {
        // A rail stays while it has a copy, and a job while it has a piece.
        let plan = self.state.lock().plan_of(job).cloned();
        let Some((rail, plan)) = self.rail(id).zip(plan) else { return };
        let planned = match &rail.device {
            Some(device) => self
                .own_buffer(&rail, device)
                .map(|buffer| (own_copies(&plan, &layout, &stretch, buffer.address(slot)), Some(buffer), Vec::new())),
            None => self.local_copies(&plan, &layout, &stretch).map(|(copies, holds)| (copies, None, holds)),
        };
        let (copies, buffer, holds) = match planned {
            Ok(planned) => planned,
            Err(why) if rail.device.is_some() => return self.tell(|session| session.handle_no_buffer(id, slot, why)),
            Err(why) => return self.tell(|session| session.handle_copied(id, slot, Err(why), 0)),
        };
        let (core, gpu_bytes) = (self.clone(), copies.gpu_bytes());
        let done = move |outcome: Result<()>| {
            drop((holds, rail));
            let outcome = plan.check_files(false).and(outcome);
            core.tell(|session| session.handle_copied(id, slot, outcome, gpu_bytes));
        };
        // SAFETY: the spans were checked against their memories and loans, and cut to fit a slot. Until it has heard of the end, the
        // session keeps the job's claims and leaves the slot to this piece. `done` keeps the loans, and the rail with its buffer.
        unsafe { copies.run(&self.agent.pools.gpu, move |gpu| buffer.iter().for_each(|it| it.pin(gpu)), done) };
    }

    /// The copies between a slot and the ranges that the peer names, if it has the right to them.
    fn peers_copies(&self, map: &PageMap, slot: usize, is_write: bool) -> Result<(Copies, Vec<Hold>)> {
        let holds: Option<Vec<_>> = map.loans.iter().map(|loan| self.agent.hold_loan(loan)).collect();
        let (holds, mut copies, mut filled) = (holds.ok_or_else(taken_back)?, Copies::default(), 0);
        let right = if is_write { Access::REMOTE_WRITE } else { Access::REMOTE_READ };
        for range in &map.ranges {
            let is_lent = |lent: &&Hold| {
                let is_inside =
                    range.offset.checked_add(range.len).is_some_and(|end| end <= lent.descriptor.size() as u64);
                is_inside && lent.descriptor.allows(right) && (1..=(STAGING_LEN - filled) as u64).contains(&range.len)
            };
            let lent = holds.get(range.loan as usize).filter(is_lent);
            let lent =
                lent.ok_or_else(|| Error::invalid("a range to stage is not lent for that, or does not fit its slot"))?;
            let copy = Copying::plain(lent.address() + range.offset as usize, slot + filled, range.len as usize);
            add_either_way(&mut copies, copy, (lent.gpu(), None), !is_write);
            filled += copy.len;
        }
        Ok((copies, holds))
    }

    pub(super) fn copy_for_peer(self: &Arc<Self>, PeerCopy { rail: id, slot, is_write, map }: PeerCopy) {
        let (core, Some(rail)) = (self.clone(), self.rail(id)) else { return };
        let answer = move |outcome: Result<()>, gpu_bytes| {
            let answer = match outcome {
                Ok(()) => StageAnswer::Done,
                Err(error) if error.kind() == ErrorKind::Stale => StageAnswer::Stale,
                Err(error) => StageAnswer::Failed(error.to_string()),
            };
            core.tell(|session| session.handle_copied_for_peer(id, slot, answer, gpu_bytes));
        };
        if map.ranges.is_empty() {
            return answer(rail.device.iter().try_for_each(|device| device.flush()), 0);
        }
        let Some(buffer) = rail.buffers.peers.get().cloned() else {
            return answer(Err(Error::invalid("no staging buffer has been asked for")), 0);
        };
        let (copies, holds) = match self.peers_copies(&map, buffer.address(slot), is_write) {
            Ok(planned) => planned,
            Err(why) => return answer(Err(why), 0),
        };
        let gpu_bytes = copies.gpu_bytes();
        let done = move |outcome| {
            drop((holds, rail));
            answer(outcome, gpu_bytes);
        };
        // SAFETY: the session has checked the slot's number, and each range lies in its loan and in the slot. `done` keeps the
        // loans, whose claims allow this use, and the rail with its buffer.
        unsafe { copies.run(&self.agent.pools.gpu, move |gpu| buffer.pin(gpu), done) };
    }
}
