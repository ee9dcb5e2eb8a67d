//! Carrying out what a session asks for. No lock is held here.

use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration, Instant};

use locks::Mutex;

use super::core::{PeerCore, Slot};
use super::polling::{Link, Rail, Signal};
use super::staging::Buffers;
use crate::gpu_waits::GpuWait;
use crate::memory::with_bus_errors_if_needed;
use crate::session::{Action, FileState, JobId, Keys, KeysAnswer, RailId, RailInfo, RailName, Reach};
use crate::{Counters, Descriptor, Error, ErrorKind, Result, Transport};

/// Nothing announces that a device, or a frozen peer, has let go of an endpoint.
const FREE_PAUSE: Duration = Duration::from_millis(100);

impl PeerCore {
    pub(super) fn act(self: &Arc<Self>, action: Action) {
        match action {
            Action::Dial(dial) => self.dial(dial),
            Action::Refresh => self.refresh(),
            Action::Close(id) => self.close_rail(id),
            Action::Fence { token, rail } => self.fence(token, rail),
            Action::Fenced(name) => {
                let name = if name.session == RailName::THIS_SESSION { self.rail_name(name.rail) } else { name };
                self.identity.get().inspect(|identity| self.agent.doubts.remove(identity.agent, name));
            }
            Action::Resolve(id, loan) => self.resolve(id, loan),
            Action::Copy(copy) => self.copy_own(copy),
            Action::CopyForPeer(copy) => self.copy_for_peer(copy),
            Action::CheckFiles { job, loans, has_broken } => self.check_files(job, &loans, has_broken),
            Action::CheckLink(path) => {
                let interface = self.state.lock().connecting.interfaces.get(&path).cloned();
                if interface.is_some_and(|interface| self.agent.links.is_down(&interface)) {
                    self.tell(|session| session.handle_link_down(path));
                }
            }
            Action::CheckProgress(id) => self.check_progress(id),
            Action::Ready => {
                self.server.iter().for_each(|server| server.note_ready(self.key));
                self.wake_waiters();
            }
            Action::Ending | Action::Released => self.wake_waiters(),
            Action::Over => self.end(),
        }
    }

    fn wake_waiters(self: &Arc<Self>) {
        self.change(|state, effects| state.waiters.move_to(&mut effects.to_wake));
    }

    pub(super) fn rail(&self, id: RailId) -> Option<Arc<Rail>> {
        self.state.lock().slot(id).map(|slot| slot.rail.clone())
    }

    pub(super) fn add_rail(self: &Arc<Self>, info: RailInfo, link: Link) {
        let device = if let Link::Wire(wire) = &link { Some(wire.device.clone()) } else { None };
        let signal = Arc::new(Signal { is_raised: AtomicBool::new(false), peer: Arc::downgrade(self) });
        // Only an endpoint has events to wait for.
        let (is_armed, link) = (AtomicBool::new(device.is_none()), Mutex::new(link));
        let (RailInfo { id, path, .. }, is_closing, buffers) = (info, false.into(), Buffers::default());
        let rail = Arc::new(Rail { id, path, device, signal, is_armed, is_closing, link, buffers });
        self.change(|state, _| {
            if !state.session.is_over() && state.slot(info.id).is_none() {
                state.rails.push(Slot { rail: rail.clone(), polled_at: None, fences: Vec::new(), withheld: None });
                state.session.handle_connected(info);
            }
        });
    }

    fn close_rail(self: &Arc<Self>, id: RailId) {
        let Some(rail) = self.rail(id) else { return };
        rail.is_closing.store(true, Relaxed);
        if rail.device.as_ref().is_some_and(|device| device.transport == Transport::Rdma) {
            let core = self.clone();
            self.agent.pools.closers.run(move || core.free(&rail));
        } else {
            self.free(&rail);
        }
    }

    fn free(self: &Arc<Self>, rail: &Arc<Rail>) {
        let mut link = rail.link.lock();
        let is_freed = with_bus_errors_if_needed(|| if let Link::Wire(wire) = &*link { wire.free() } else { true });
        let freed = std::mem::replace(&mut *link, Link::Closed);
        drop(link);
        if is_freed {
            drop(freed);
            return self.note_freed(rail.id);
        }
        self.change(|state, _| {
            let plans: Vec<_> = state.session.jobs_on(rail.id).filter_map(|job| state.plan_of(job)).collect();
            // The jobs still have the same claims, so these cannot be refused.
            let withheld = plans.into_iter().filter_map(|plan| plan.claim().ok()).collect();
            state.slot(rail.id).into_iter().zip([withheld]).for_each(|(slot, claims)| slot.withheld = Some(claims));
            state.session.handle_closed(rail.id);
        });
        self.free_later(rail.clone(), freed);
        self.finish_if_closed();
    }

    /// The rail's buffers stay with it meanwhile.
    fn free_later(self: &Arc<Self>, rail: Arc<Rail>, link: Link) {
        let core = self.clone();
        let retry = move || match &link {
            Link::Wire(wire) if !wire.free() => core.free_later(rail, link),
            _ => core.note_freed(rail.id),
        };
        let closers = self.agent.pools.closers.clone();
        self.agent.pools.workers.run_at(Instant::now() + FREE_PAUSE, None, move || closers.run(retry));
    }

    fn note_freed(self: &Arc<Self>, id: RailId) {
        let slot = self.change(|state, effects| {
            state.session.handle_closed(id);
            // Pages may be waited for.
            state.waiters.move_to(&mut effects.to_wake);
            let place = state.rails.iter().position(|slot| slot.rail.id == id)?;
            Some(state.rails.remove(place))
        });
        for (asker, token) in slot.into_iter().flat_map(|slot| slot.fences) {
            asker.upgrade().inspect(|asker| asker.tell(|session| session.handle_fenced(token)));
        }
        self.finish_if_closed();
    }

    fn fence(self: &Arc<Self>, token: u64, name: RailName) {
        let owner = match name.session {
            RailName::THIS_SESSION => Some(self.clone()),
            key => self.agent.peers.lock().live.get(&key).cloned(),
        };
        let is_awaited = owner.is_some_and(|owner| {
            owner.change(|state, _| {
                state.session.cut(name.rail, "the peer cut it");
                state.slot(name.rail).map(|slot| slot.fences.push((Arc::downgrade(self), token))).is_some()
            })
        });
        if !is_awaited {
            self.tell(|session| session.handle_fenced(token));
        }
    }

    fn resolve(self: &Arc<Self>, id: RailId, loan: Descriptor) {
        let Some(rail) = self.rail(id) else { return };
        let core = self.clone();
        let answer = move |answer| core.tell(|session| session.handle_resolved(id, loan, answer));
        let answer = move |found: Result<(Keys, Reach)>| {
            answer(match found {
                Ok((keys, reach)) => KeysAnswer::Known(keys, reach),
                Err(error) if error.kind() == ErrorKind::Stale => KeysAnswer::Stale,
                Err(error) => KeysAnswer::Refused(format!("the peer cannot register its memory: {error}")),
            });
        };
        if let Some(device) = rail.device.as_ref().filter(|_| loan == Descriptor::STAGING) {
            return answer(self.lend_buffer(&rail, device).map(|keys| (keys, Reach::Direct)));
        }
        let Some(lent) = self.agent.find_loan(&loan) else { return answer(Err(Error::new(ErrorKind::Stale, ""))) };
        let events = lent.pending_events();
        if !events.is_empty() {
            let (asking, core, pool) = (self.clone(), self.clone(), self.agent.pools.gpu.clone());
            let is_wanted = move || {
                let is_wanted = asking.rail(id).is_some() && asking.agent.find_loan(&loan).is_some();
                if !is_wanted {
                    asking.tell(|session| session.handle_resolved(id, loan, KeysAnswer::Stale));
                }
                is_wanted
            };
            let done = move |outcome: Result<()>| match outcome {
                Ok(()) => core.resolve(id, loan),
                Err(error) => answer(Err(error.about("the work that its loan waited for has failed"))),
            };
            let wait = GpuWait::new(events, is_wanted, done);
            return self.agent.pools.gpu.run(move || wait.poll(pool));
        }
        lent.add_user(self);
        let Some(device) = rail.device.clone() else { return answer(Ok((Keys::default(), Reach::Direct))) };
        let is_quick = lent.is_quick_on(&device);
        let register = move || answer(lent.reach_on(&device));
        if is_quick { register() } else { self.agent.pools.registrars.run(register) }
    }

    fn check_files(self: &Arc<Self>, job: JobId, loans: &[Descriptor], has_broken: bool) {
        let fault = |loan| match self.agent.find_loan(loan) {
            Some(lent) => lent.check_file(has_broken).err().map(|error| FileState::Damaged(error.to_string())),
            None => Some(FileState::TakenBack),
        };
        let state = loans.iter().find_map(fault).unwrap_or(FileState::Intact);
        self.tell(|session| session.handle_files_checked(job, state));
    }

    fn check_progress(self: &Arc<Self>, id: RailId) {
        let Some(rail) = self.rail(id) else { return };
        // One that another thread has is being served.
        let Some(mut link) = rail.link.try_lock() else { return };
        let Link::Wire(wire) = &mut *link else { return };
        // A poll counts the requests that have finished with no event.
        with_bus_errors_if_needed(|| wire.poll());
        rail.signal.is_raised.fetch_or(!wire.events.is_empty() || wire.failure.is_some(), Relaxed);
        let bytes = wire.progress();
        drop(link);
        self.tell(|session| session.handle_progress(id, bytes));
        self.schedule();
    }

    fn end(self: &Arc<Self>) {
        let (connecting, may_have_lost) = self.change(|state, effects| {
            let hidden = state.session.hidden_notifications();
            hidden.into_iter().for_each(|count| self.show_notifications(state, count, effects));
            state.has_ended = true;
            (state.connecting.stop(), state.session.may_have_lost_notifications())
        });
        drop(connecting);
        if may_have_lost {
            log::warn!("the peer {self} has gone or does not answer, and may lack notifications that were sent to it");
        }
        self.server.iter().for_each(|server| server.note_end(self.key));
        self.state.lock().is_unlisted = true;
        self.finish_if_closed();
    }

    /// Once the session has ended and its rails have closed, a close has finished. The agent keeps it until they are freed.
    fn finish_if_closed(self: &Arc<Self>) {
        let mut state = self.state.lock();
        if !state.is_unlisted || !state.session.has_no_rails() {
            return;
        }
        state.has_finished = true;
        let mut peers = self.agent.peers.lock();
        let _forgotten = state.rails.is_empty().then(|| peers.live.remove(&self.key)).flatten().inspect(|_| {
            let totals = Counters { unread_notifications: 0, unsent_notifications: 0, ..state.session.counters() };
            peers.departed += &totals;
        });
        drop((peers, state));
        self.wake_waiters();
    }
}
