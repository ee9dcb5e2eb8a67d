//! Cutting jobs into pieces, and posting each on a rail that has room. Jobs take turns, so none holds up another.

use std::io;

use dat_core::raw::Segment;
use dat_core::{RemoteMemory, Work};

use super::Session;
use super::jobs::Stretch;
use super::rail::{Keys, Piece, Rail};
use crate::Transport;
use crate::batch::Plan;
use crate::message::Message;
use crate::{Error, ErrorKind};

/// The most requests in a piece.
const PIECE_REQUESTS: usize = 256;
/// The thread looks at its commands and events again after this many turns, or once it has posted this much.
const PASS_TURNS: usize = 64;
const PASS_BYTES: u64 = 256 << 10;

pub(super) type Requests = Vec<(Work, [Segment; 1])>;

enum Choice {
    Rail(usize, RemoteMemory),
    /// The rails that it can use have no room.
    Full,
    /// It has been put aside until keys or a rail come, or has failed.
    Aside,
}

/// Lists requests for the start of `stretch`, within both limits, and takes them off it. Returns what it took.
fn cut(
    plan: &Plan,
    stretch: &mut Stretch,
    keys: (u32, RemoteMemory),
    limits: (usize, usize),
    list: &mut Requests,
) -> Stretch {
    let ((key, remote), (most_bytes, most_requests)) = (keys, limits);
    let (first, base) = (*stretch, plan.memory.start().addr());
    let mut room = stretch.bytes.min(most_bytes as u64) as usize;
    list.clear();
    while room > 0 && list.len() < most_requests {
        let (span, offset) = (plan.spans[stretch.span], stretch.offset);
        let (len, at) = (room.min(span.len - offset), remote.at((span.remote + offset) as u64));
        let segment = Segment { address: (base + span.local + offset) as u64, len: len as u32, key };
        list.push((if plan.is_write { Work::Write(at) } else { Work::Read(at) }, [segment]));
        (room, stretch.bytes) = (room - len, stretch.bytes - len as u64);
        (stretch.span, stretch.offset) =
            if offset + len == span.len { (stretch.span + 1, 0) } else { (stretch.span, offset + len) };
    }
    Stretch { bytes: first.bytes - stretch.bytes, ..first }
}

impl Session {
    /// Returns whether any job had a turn.
    pub(super) fn post_pieces(&mut self, list: &mut Requests) -> bool {
        let (mut turns, mut bytes) = (0, 0);
        // A write on a rail that has ended could still land on top of a later one.
        while turns < PASS_TURNS && bytes < PASS_BYTES && self.channel.acked >= self.fenced_by {
            let Some(id) = self.runnable.pop_front() else { break };
            match self.choose(id) {
                Choice::Rail(path, remote) => {
                    bytes += self.post(id, path, remote, list);
                    self.requeue(id);
                }
                Choice::Full => {
                    self.runnable.push_front(id);
                    break;
                }
                Choice::Aside => {}
            }
            turns += 1;
        }
        turns > 0
    }

    fn choose(&mut self, id: u64) -> Choice {
        let Some(job) = self.jobs.get(&id).filter(|job| job.can_post()) else { return Choice::Aside };
        let Some(descriptor) = job.plan.as_ref().map(|plan| plan.remote) else { return Choice::Aside };
        let is_usable = |(path, rail): &(usize, &Rail)| {
            let is_refused = matches!(rail.keys.get(&descriptor.id), Some(Keys::Refused(_)));
            *path > 0 && !is_refused && job.refusals.iter().all(|(refused, _)| refused != path)
        };
        let Some(best) = self.rails().filter(is_usable).map(|(_, rail)| rail.device.transport as u8).min() else {
            self.wait_for_path(id);
            return Choice::Aside;
        };
        let (mut unresolved, mut chosen) = (Vec::new(), None::<(f64, usize, RemoteMemory)>);
        for (path, rail) in self.rails().filter(is_usable).filter(|(_, rail)| rail.device.transport as u8 == best) {
            let load = rail.bytes as f64 / self.paths[path].pace.window() as f64;
            let has_room = load < 1.0 && (rail.pieces.is_empty() || rail.free_requests >= PIECE_REQUESTS / 4);
            match rail.keys.get(&descriptor.id) {
                Some(Keys::Known(remote)) if has_room && chosen.is_none_or(|(least, ..)| load < least) => {
                    chosen = Some((load, path, *remote));
                }
                Some(Keys::Known(_)) => {}
                _ => unresolved.push(path),
            }
        }
        for (index, path) in unresolved.iter().enumerate() {
            let Some(rail) = &mut self.paths[*path].rail else { continue };
            let keys = rail.keys.entry(descriptor.id).or_insert_with(|| {
                self.channel.push(Message::Resolve(rail.serial, descriptor));
                Keys::Asked(Vec::new())
            });
            if let (Keys::Asked(jobs), 0) = (keys, index) {
                jobs.push(id);
            }
        }
        match chosen {
            _ if !unresolved.is_empty() => Choice::Aside,
            Some((_, path, remote)) => Choice::Rail(path, remote),
            None => Choice::Full,
        }
    }

    /// Takes the answer to a `Resolve`, which is `None` for a stale descriptor.
    pub(super) fn take_keys(&mut self, serial: u32, loan: u64, answer: Option<Keys>) {
        let Some(rail) = self.path_of(serial).and_then(|path| self.paths[path].rail.as_mut()) else { return };
        let Some(Keys::Asked(jobs)) = rail.keys.remove(&loan) else { return };
        let Some(keys) = answer else {
            let why = "the descriptor is stale: the peer has taken that memory back, or never lent it";
            return jobs.into_iter().for_each(|id| self.abort(id, Error::new(ErrorKind::Stale, why)));
        };
        rail.keys.insert(loan, keys);
        jobs.into_iter().for_each(|id| self.requeue(id));
    }

    /// It fails at once if every path has refused its memory.
    fn wait_for_path(&mut self, id: u64) {
        let is_any_down = !self.causes().is_empty();
        let Some(job) = self.jobs.get_mut(&id) else { return };
        let patience = if is_any_down { self.shared.agent.dead_peer_time } else { std::time::Duration::ZERO };
        (job.is_queued, job.pathless_until) = (false, Some(self.now + patience));
        self.pathless.insert(id);
        self.advance(id);
    }

    pub(super) fn no_path(&self, id: u64) -> Error {
        let mut causes = self.causes();
        if let Some((job, plan)) = self.jobs.get(&id).and_then(|job| Some((job, job.plan.as_ref()?))) {
            causes.extend(job.refusals.iter().map(|(_, why)| why.clone()));
            causes.extend(self.rails().filter_map(|(_, rail)| match rail.keys.get(&plan.remote.id) {
                Some(Keys::Refused(why)) => Some(why.clone()),
                _ => None,
            }));
        }
        Error::io(io::ErrorKind::NetworkUnreachable, format_args!("no path can carry the batch: {}", causes.join("; ")))
    }

    /// Returns how many bytes it posted.
    fn post(&mut self, id: u64, path: usize, remote: RemoteMemory, list: &mut Requests) -> u64 {
        let slot = &mut self.paths[path];
        let Some((job, rail)) = self.jobs.get_mut(&id).zip(slot.rail.as_mut()) else { return 0 };
        let Some((plan, rest)) = job.plan.as_deref().zip(job.unposted.front_mut()) else { return 0 };
        let key = match plan.memory.key_on(&rail.device) {
            Ok(key) => key,
            Err(error) => {
                job.refusals.push((path, format!("this side cannot register its memory: {error}")));
                return 0;
            }
        };
        let most_bytes = slot.pace.piece_len().min(rail.device.adapter.attributes().limits.max_message as usize);
        let stretch = cut(plan, rest, (key, remote), (most_bytes, PIECE_REQUESTS.min(rail.free_requests)), list);
        if rest.bytes == 0 {
            job.unposted.pop_front();
        }
        job.pieces += 1;
        let needs_flush = job.needs_flush() && rail.device.transport == Transport::Rdma;
        if needs_flush && job.unflushed.iter().all(|(serial, _)| *serial != rail.serial) {
            job.unflushed.push((rail.serial, None));
        }
        rail.expect_answer(self.now);
        (rail.bytes, rail.free_requests) = (rail.bytes + stretch.bytes as usize, rail.free_requests - list.len());
        rail.pieces.push_back(Piece { job: id, stretch, requests: list.len(), posted_at: self.now });
        // SAFETY: the spans lie in the plan's memory, and the job has its claim on them until the piece has ended or the
        // endpoint has been freed.
        if let Err(error) = unsafe { rail.endpoint.post_unordered(list, 0) } {
            self.fail_rail(path, &error.to_string());
        }
        stretch.bytes
    }
}
