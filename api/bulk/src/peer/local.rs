//! A peer that is the agent itself. Its session has one rail, whose frames come straight back and whose pieces are plain copies.

use std::convert::Infallible;
use std::sync::Arc;
use std::time::Instant;

use dat_core::RemoteMemory;

use super::Peer;
use super::core::{Effects, Identity, PeerCore};
use super::polling::{Did, Link, Rail};
use super::posting::LONG_PIECE;
use crate::agent::AgentCore;
use crate::batch::Plan;
use crate::batch::layout::{Layout, Stretch};
use crate::session::{Dial, Ending, FRAME_LEN, Keys, LONGEST_PIECE, Load, PathInfo, RailInfo};
use crate::{Result, Transport};

impl Peer {
    pub(crate) fn local(agent: &Arc<AgentCore>) -> Result<Self> {
        agent.check_process()?;
        agent.pools.workers.start()?;
        let core = PeerCore::new(agent, agent.ids.draw()?, None, agent.connect_timeout());
        core.identity.get_or_init(|| Identity { agent: agent.id, name: agent.options.name.clone() });
        let (peer, name, transport) = (core.handle(), "local".into(), Transport::Shm);
        let path = PathInfo { name, transport, rank: 0, carries_data: true, lanes: 1, spares_first_lane: false };
        core.tell(|session| session.add_path(0, path));
        pollster::block_on(peer.connected())?;
        Ok(peer)
    }
}

impl PeerCore {
    pub(super) fn dial_locally(self: &Arc<Self>, Dial { id, path, lane, .. }: Dial) {
        let (request_len, scratch) = (LONGEST_PIECE as usize, RemoteMemory::default());
        self.add_rail(RailInfo { id, path, lane, requests: 1024, request_len, scratch }, Link::Local);
    }

    pub(super) fn work_locally(self: &Arc<Self>, rail: &Rail, now: &mut Instant, effects: &mut Effects) -> Did {
        let (mut state, mut did) = (self.lock(*now), Did::Nothing);
        while state.session.has_frame(rail.id) {
            let mut frame = [0; FRAME_LEN];
            let len = state.session.fill_frame(rail.id, &mut frame).unwrap_or_default();
            state.session.handle_frames_sent(rail.id, 1);
            state.session.handle_frame(rail.id, &frame[..len]);
            did = Did::Something;
        }
        if let Some(count) = state.session.hidden_notifications() {
            self.show_notifications(&mut state, count, effects);
        }
        self.settle(&mut state, effects);
        let Some(piece) = state.session.take_piece(rail.id) else { return did };
        let Load::Job { id, layout, stretch, keys } = piece.load else {
            state.session.handle_piece_done(rail.id);
            self.settle(&mut state, effects);
            return Did::Something;
        };
        let plan = state.plan_of(id).cloned();
        drop(state);
        let is_copied = plan.as_ref().is_some_and(|plan| self.copy(plan, &layout, &stretch, &keys));
        let damage = plan.as_ref().filter(|plan| plan.has_files).and_then(|plan| plan.check_files(false).err());
        *now = Instant::now();
        let mut state = self.lock(*now);
        damage.into_iter().for_each(|error| state.session.handle_damage(id, error));
        match is_copied {
            true => state.session.handle_piece_done(rail.id),
            false => state.session.handle_ended(rail.id, Ending::Broken, "a loan was taken back while it was in use"),
        }
        self.settle(&mut state, effects);
        drop(state);
        if stretch.bytes >= LONG_PIECE { Did::Copy } else { Did::Something }
    }

    /// Returns whether the loans still stood.
    fn copy(&self, plan: &Plan, layout: &Layout, piece: &Stretch, keys: &[Keys]) -> bool {
        let _copying = self.agent.local_copies.read();
        let loans = self.agent.loans.lock();
        if !layout.loans.iter().all(|loan| loans.contains_key(&loan.id)) {
            return false;
        }
        drop(loans);
        let Ok(()) = layout.visit(piece, usize::MAX, |part| {
            let own = plan.memories[part.run.memory as usize].start().wrapping_add(part.local);
            let lent =
                std::ptr::with_exposed_provenance_mut(keys[part.run.loan as usize].address as usize + part.remote);
            let (from, to) = if layout.is_write { (own, lent) } else { (lent, own) };
            // SAFETY: the spans were checked against both sides, and the keys are this agent's own. The job has its claims on
            // the one side, and a loan on the other, whose revocation waits for `local_copies`.
            unsafe { std::ptr::copy(from, to, part.len) };
            Ok::<_, Infallible>(())
        });
        true
    }
}
