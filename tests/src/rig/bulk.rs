//! Agents whose data goes over the adapter under test.

use udapl::Abilities;
use udapl::bulk::{Agent, Options, PathState, Peer};
use udapl::task::Node;

use super::{Rig, eventually};
use crate::outcome::Outcome;

pub(crate) const NEEDS: Abilities = Abilities::WAITING_SENDS;
/// Each agent has this many paths, all on the one adapter.
pub(crate) const PATHS: usize = 2;

impl Rig {
    pub fn agent(&self) -> Outcome<Agent> {
        let nodes: Result<Vec<_>, _> = (0..PATHS).map(|_| Node::new(&self.adapter)).collect();
        Ok(Agent::new(Options::default().nodes(nodes?).connect_timeout(crate::harness::time_limit()))?)
    }
}

#[track_caller]
pub(crate) fn await_paths(peer: &Peer) -> Outcome {
    eventually("every path", || Ok(peer.paths().iter().filter(|path| path.state == PathState::Up).count() == PATHS))
}
