//! A peer that is the agent itself. Its session has one rail, whose frames come straight back and whose pieces are plain copies.
//! The copy of a staged piece needs no buffer here, and is all that the piece has to do.

use std::sync::Arc;
use std::time::Instant;

use dat_core::RemoteMemory;

use super::Peer;
use super::core::{Effects, Identity, PeerCore};
use super::polling::{Did, Link, Rail};
use super::posting::LONG_PIECE;
use crate::agent::AgentCore;
use crate::session::{Dial, Ending, FRAME_LEN, LONGEST_PIECE, Load, PathInfo, RailInfo};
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
        connect::block_on(peer.connected())?;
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
        let (Load::Job { id, layout, stretch, .. }, None) = (piece.load, piece.staging) else {
            state.session.handle_piece_done(rail.id);
            self.settle(&mut state, effects);
            return Did::Something;
        };
        let plan = state.plan_of(id).cloned();
        drop(state);
        let planned = plan.as_ref().and_then(|plan| self.local_copies(plan, &layout, &stretch).ok());
        let needs_gpu = planned.as_ref().map(|(copies, _)| copies.gpu().is_some());
        if let Some((copies, _holds)) = planned.filter(|_| needs_gpu == Some(false)) {
            // SAFETY: the spans were checked against both sides. The job has its claims on the one, and the loans are held.
            unsafe { copies.run_on_host() };
        }
        let damage = plan.as_ref().filter(|plan| plan.has_files).and_then(|plan| plan.check_files(false).err());
        *now = Instant::now();
        let mut state = self.lock(*now);
        damage.into_iter().for_each(|error| state.session.handle_damage(id, error));
        match needs_gpu {
            Some(false) => state.session.handle_piece_done(rail.id),
            Some(true) => {
                state.session.handle_unposted(rail.id);
                state.session.stage_on(id, rail.path);
            }
            None => state.session.handle_ended(rail.id, Ending::Broken, "a loan was taken back while it was in use"),
        }
        self.settle(&mut state, effects);
        drop(state);
        if stretch.bytes >= LONG_PIECE { Did::Copy } else { Did::Something }
    }
}
