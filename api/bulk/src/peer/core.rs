//! A session under its lock, with its rails, its running batches and whoever waits for them.
//!
//! Any thread may drive it: a caller, or a worker. Locks nest in this order: a rail's, a listener's, the peer's, and then those of
//! the agent's lists and of memory. Under the peer's lock nothing calls an adapter or the program, and no memory is dropped.
//! What would do so is gathered in [`Effects`], and carried out afterwards.

use std::fmt::{self, Display};
use std::net::SocketAddr;
use std::sync::atomic::AtomicBool;
use std::sync::{Arc, OnceLock, Weak};
use std::task::{Context, Poll, Waker};
use std::time::{Duration, Instant};

use locks::{Mutex, MutexGuard};
use rustc_hash::FxHashMap;
use smallvec::SmallVec;

use super::Handle;
use super::connecting::Connecting;
use super::polling::{Activity, Leave, Rail};
use crate::agent::AgentCore;
use crate::batch::{Claims, Plan};
use crate::listener::Server;
use crate::session::{Action, JobId, RailId, RailName, Session};
use crate::spin::Spinner;
use crate::waiters::{Waiters, poll_with_key};
use crate::workers::Timer;
use crate::{Counters, Error, Path, Result};

pub(crate) struct PeerCore {
    pub agent: Arc<AgentCore>,
    /// The peer's key for the session differs from it in the lowest bit.
    pub key: u64,
    pub(super) server: Option<Arc<Server>>,
    pub(super) address: OnceLock<SocketAddr>,
    pub(super) identity: OnceLock<Identity>,
    pub(super) handle: Mutex<Weak<Handle>>,
    pub(super) state: Mutex<State>,
    /// Whether a worker has been asked for, and has not begun.
    pub(super) is_scheduled: AtomicBool,
    pub(super) transfer_spinner: Spinner,
    pub(super) notification_spinner: Spinner,
}

/// What the other agent says of itself.
pub(super) struct Identity {
    pub agent: u64,
    pub name: String,
}

pub(super) struct State {
    pub session: Session,
    /// Each stays until its endpoint has been freed.
    pub rails: Vec<Slot>,
    pub runs: FxHashMap<JobId, Run>,
    pub last_job: JobId,
    /// Those that wait for anything but a batch.
    pub waiters: Waiters,
    pub connecting: Connecting,
    pub activity: Activity,
    pub timer: Option<Timer>,
    /// Whether the agent's queue lists it.
    is_listed: bool,
    pub doubts_seen: u64,
    /// Whether it is over, whether its listener has been told so, and whether its rails have closed too.
    pub has_ended: bool,
    pub is_unlisted: bool,
    pub has_finished: bool,
}

pub(super) struct Slot {
    pub rail: Arc<Rail>,
    /// When a caller last polled it, unless that has since armed it.
    pub polled_at: Option<Instant>,
    /// The sessions that have asked for its end, with their tokens.
    pub fences: Vec<(Weak<PeerCore>, u64)>,
    /// If the device would not give it up: the memory that it may still fill.
    pub withheld: Option<Vec<Claims>>,
}

/// One run of a batch, until its [`Transfer`](super::Transfer) has taken the outcome.
#[derive(Default)]
pub(super) struct Run {
    /// Absent once it has an outcome, or if it moves no byte.
    pub claims: Option<Claims>,
    pub outcome: Option<Result<()>>,
    pub waker: Option<Waker>,
    /// Whether its transfer has been dropped.
    pub is_abandoned: bool,
}

/// What must be done once no lock is held.
#[derive(Default)]
#[must_use]
pub(super) struct Effects {
    released: SmallVec<[Claims; 1]>,
    pub to_wake: Vec<Waker>,
    actions: Vec<Action>,
}

impl State {
    pub fn is_open(&self) -> bool {
        !self.session.is_connecting() && !self.session.is_closing()
    }

    pub fn slot(&mut self, id: RailId) -> Option<&mut Slot> {
        self.rails.iter_mut().find(|slot| slot.rail.id == id)
    }

    #[inline]
    pub fn plan_of(&self, job: JobId) -> Option<&Arc<Plan>> {
        self.runs.get(&job)?.claims.as_ref().map(|claims| &claims.plan)
    }

    /// Best kind first, each with its number in the session unless it cannot be used at all.
    pub fn paths(&self) -> Vec<(Option<usize>, Path)> {
        let known = self.session.paths().map(|(index, path)| (Some(index), path));
        let mut all: Vec<_> = known.chain(self.connecting.unusable.iter().map(|path| (None, path.clone()))).collect();
        all.sort_by_key(|(_, path)| path.transport as u8);
        all
    }
}

impl PeerCore {
    pub(super) fn new(agent: &Arc<AgentCore>, key: u64, server: Option<Arc<Server>>, patience: Duration) -> Arc<Self> {
        let now = Instant::now();
        let state = State {
            session: Session::new(server.is_none(), now, now + patience, agent.dead_peer_time)
                .with_unread_allowance(agent.options.unread_notifications),
            rails: Vec::new(),
            runs: FxHashMap::default(),
            last_job: 0,
            waiters: Waiters::default(),
            connecting: Connecting::default(),
            activity: Activity::new(now),
            timer: None,
            is_listed: false,
            doubts_seen: 0,
            has_ended: false,
            is_unlisted: false,
            has_finished: false,
        };
        let core = Arc::new(Self {
            agent: agent.clone(),
            key,
            server,
            address: OnceLock::new(),
            identity: OnceLock::new(),
            handle: Mutex::default(),
            state: Mutex::new(state),
            is_scheduled: AtomicBool::new(false),
            transfer_spinner: Spinner::default(),
            notification_spinner: Spinner::default(),
        });
        agent.peers.lock().live.insert(key, core.clone());
        core.wake_by(&mut core.state.lock(), now + patience);
        core
    }

    #[inline]
    pub(super) fn lock(&self, now: Instant) -> MutexGuard<'_, State> {
        let mut state = self.state.lock();
        state.session.set_time(now);
        state
    }

    pub(super) fn name_in(&self, error: Error) -> Error {
        error.about(format_args!("peer {self}"))
    }

    /// How the peer's other sessions with this agent name one of this session's rails.
    pub(super) fn rail_name(&self, rail: RailId) -> RailName {
        RailName { session: self.key ^ 1, rail }
    }

    /// Ends every spell under the lock in which the session was told anything.
    #[inline]
    pub(super) fn settle(self: &Arc<Self>, state: &mut State, effects: &mut Effects) {
        state.session.settle();
        while let Some((job, outcome)) = state.session.outcomes.pop_front() {
            self.finish_run(state, job, outcome, effects);
        }
        if !state.session.actions.is_empty() {
            effects.actions.append(&mut state.session.actions);
        }
        if let Some(at) = state.session.timeout() {
            self.wake_by(state, at);
        }
    }

    #[inline]
    fn finish_run(&self, state: &mut State, job: JobId, outcome: Result<()>, effects: &mut Effects) {
        if outcome.as_ref().is_err_and(Error::is_in_doubt)
            && let Some(identity) = self.identity.get()
        {
            state.session.doubtful_rails().for_each(|rail| self.agent.doubts.add(identity.agent, self.rail_name(rail)));
        }
        let Some(run) = state.runs.get_mut(&job) else { return };
        // Whoever learns of the end finds the memory free.
        if let Some(mut claims) = run.claims.take() {
            claims.release();
            effects.released.push(claims);
        }
        effects.to_wake.extend(run.waker.take());
        if run.is_abandoned {
            state.runs.remove(&job);
        } else {
            run.outcome = Some(outcome.map_err(|error| self.name_in(error)));
        }
    }

    /// Has a worker come by that time.
    #[inline]
    pub(super) fn wake_by(self: &Arc<Self>, state: &mut State, at: Instant) {
        if state.timer.is_none_or(|(set_for, _)| at < set_for) {
            let core = Arc::downgrade(self);
            let job = move || core.upgrade().into_iter().for_each(|core| core.serve_timer(at));
            state.timer = Some(self.agent.pools.workers.run_at(at, state.timer, job));
        }
    }

    #[inline]
    pub(super) fn carry_out(self: &Arc<Self>, effects: Effects) {
        let Effects { released, to_wake, actions } = effects;
        drop(released);
        to_wake.into_iter().for_each(crate::waiters::wake);
        actions.into_iter().for_each(|action| self.act(action));
    }

    /// Makes a change, and leaves what follows from it to a worker.
    pub(super) fn change<T>(self: &Arc<Self>, change: impl FnOnce(&mut State, &mut Effects) -> T) -> T {
        let (mut state, mut effects) = (self.lock(Instant::now()), Effects::default());
        let given = change(&mut state, &mut effects);
        self.settle(&mut state, &mut effects);
        let needs_worker = state.has_work();
        drop(state);
        if needs_worker {
            self.schedule();
        }
        self.carry_out(effects);
        given
    }

    pub fn tell(self: &Arc<Self>, tell: impl FnOnce(&mut Session)) {
        self.change(|state, _| tell(&mut state.session));
    }

    /// Lets the program see the notifications up to a count.
    pub(super) fn show_notifications(self: &Arc<Self>, state: &mut State, count: u64, effects: &mut Effects) {
        state.session.show_notifications(count);
        state.waiters.move_to(&mut effects.to_wake);
        if !std::mem::replace(&mut state.is_listed, true) {
            self.agent.inbox.list(self, &mut effects.to_wake);
        }
    }

    /// Takes notifications, and sends the credit for them if that is due.
    #[inline]
    pub(super) fn take<T>(self: &Arc<Self>, take: impl FnOnce(&mut State) -> T) -> T {
        let mut state = self.state.lock();
        let (before, had_work) = (state.session.unread().0, state.has_work());
        let taken = take(&mut state);
        let is_drained = state.has_ended && before > 0 && state.session.unread().0 == 0;
        let owes_credit = !had_work && state.has_work();
        drop(state);
        if owes_credit {
            self.call(|_| ());
        }
        if let Some(server) = self.server.as_ref().filter(|_| is_drained) {
            server.note_read(self.key);
        }
        taken
    }

    /// Takes up to `most` notifications for the agent's queue. Returns whether it is still listed there.
    pub fn take_listed(self: &Arc<Self>, most: usize, take: impl FnMut(Vec<u8>)) -> bool {
        self.take(|state| {
            std::iter::from_fn(|| state.session.take_notification()).take(most).for_each(take);
            state.is_listed = state.session.has_notification();
            state.is_listed
        })
    }

    /// Waits, with no polling, until `find` gives something.
    pub(super) async fn until<T>(self: &Arc<Self>, mut find: impl FnMut(&mut State) -> Option<T>) -> Result<T> {
        self.agent.check_process()?;
        let poll = |key, context: &mut Context<'_>| {
            let (found, _replaced) = self.take(|state| match find(state) {
                Some(found) => (Some(found), None),
                None => (None, state.waiters.insert(key, context.waker())),
            });
            if found.is_none() {
                self.leave(Instant::now(), Leave::ToSleep);
            }
            found.map_or(Poll::Pending, Poll::Ready)
        };
        let forget = |key| {
            let _waker = (!self.agent.is_inherited()).then(|| self.state.lock().waiters.remove(key));
        };
        Ok(poll_with_key(poll, forget).await)
    }

    pub fn counters(&self) -> Counters {
        let state = self.state.lock();
        Counters { peers: state.is_open().into(), ..state.session.counters() }
    }
}

impl Display for PeerCore {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        if let Some(identity) = self.identity.get().filter(|identity| !identity.name.is_empty()) {
            write!(f, "'{}' ", identity.name)?;
        }
        match self.address.get() {
            Some(address) => write!(f, "at {address}"),
            None => f.write_str("in this agent"),
        }
    }
}
