//! Who polls a peer's rails.
//!
//! The thread that wants a result does the work. A caller posts its own short batch, and polls while it waits. A rail that nobody
//! polls is armed, and its next event brings a worker. So a caller arms the rails as it leaves, unless its calls have been
//! following each other closely. Then a worker looks a moment later, and arms those that are no longer polled.

use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::{AcqRel, Acquire, Relaxed, Release};
use std::sync::{Arc, Weak};
use std::task::Wake;
use std::time::{Duration, Instant};

use locks::{Mutex, MutexGuard};
use smallvec::SmallVec;

use super::core::{Effects, PeerCore, State};
use super::staging::Buffers;
use super::wire::Wire;
use crate::device::Device;
use crate::memory::with_bus_errors_if_needed;
use crate::session::{Need, RailId};
use crate::spin::{self, FLOW_CALLS, Found, SPIN_TIME, Spinner};
use crate::{Spin, Transport};

/// A worker looks at rails that are not armed after a sixteenth of the time for which callers have kept them so, within these
/// limits. It takes the shortest while a batch runs.
const SHORTEST_WATCH: Duration = Duration::from_millis(1);
const LONGEST_WATCH: Duration = Duration::from_millis(8);
/// A worker leaves the polling to a caller that has polled this lately.
const POLLED_TIME: Duration = Duration::from_micros(500);
/// A caller that does not wait goes over the rails at most this often.
const CALL_PASSES: usize = 8;

/// A rail's endpoint, as threads share it.
pub(super) struct Rail {
    pub id: RailId,
    pub path: usize,
    /// Absent if it leads to the agent itself.
    pub device: Option<Arc<Device>>,
    pub signal: Arc<Signal>,
    pub is_armed: AtomicBool,
    /// Freeing its endpoint can take long, and nobody needs its events meanwhile.
    pub is_closing: AtomicBool,
    /// Whoever has this lock polls it and posts on it.
    pub link: Mutex<Link>,
    /// They follow the endpoint, so that they are dropped after it.
    pub buffers: Buffers,
}

pub(super) enum Link {
    Wire(Box<Wire>),
    Local,
    Closed,
}

/// The waker of an armed rail.
pub(super) struct Signal {
    pub is_raised: AtomicBool,
    pub peer: Weak<PeerCore>,
}

impl Wake for Signal {
    fn wake(self: Arc<Self>) {
        self.is_raised.store(true, Release);
        self.peer.upgrade().iter().for_each(PeerCore::schedule);
    }
}

pub(super) struct Activity {
    /// Since when callers have been leaving its rails unarmed.
    flowing_since: Option<Instant>,
    /// When a worker last found work, and how many times in a row that came soon after the one before.
    worked_at: Instant,
    close_works: u32,
    workers: u32,
}

impl Activity {
    pub fn new(now: Instant) -> Self {
        Self { flowing_since: None, worked_at: now, close_works: 0, workers: 0 }
    }
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Leave {
    ToReturn,
    ToSleep,
}

/// Which rails a pass visits, beside those that have something to post or have raised their signals.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Reach {
    Posts,
    /// Also those whose events something waits for.
    Answers,
    /// Also the one that the next message is likely to come on.
    Messages,
    /// Also the sockets beside that one. The adapter's thread would have to be woken for each request on them.
    Requests,
}

/// What one turn on a rail is for.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Turn {
    /// It has something to post, and need not be polled first.
    Post,
    Poll,
    Arm,
}

/// What a turn did, in rising order.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum Did {
    Nothing,
    Something,
    /// It posted a long piece that takes this processor's time.
    Copy,
}

type Turns = SmallVec<[(Arc<Rail>, Turn); 4]>;

impl Rail {
    fn is_signalled(&self) -> bool {
        self.signal.is_raised.load(Acquire) && !self.is_closing.load(Relaxed)
    }

    /// Whether its next event would wake nobody.
    fn needs_arming(&self) -> bool {
        !self.is_armed.load(Relaxed) && !self.is_closing.load(Relaxed) || self.is_signalled()
    }
}

impl State {
    /// Whether a rail needs a turn that no event will ask for.
    #[inline]
    pub fn has_work(&self) -> bool {
        self.rails.iter().any(|slot| self.session.need(slot.rail.id) == Need::Post)
    }

    /// `polled_at` is the time if a caller is to take them.
    #[inline]
    fn turns(&mut self, reach: Reach, polled_at: Option<Instant>) -> Turns {
        let message_rail = if reach >= Reach::Messages { self.session.message_rail() } else { None };
        let is_on_tcp = |rail: &Rail| rail.device.as_ref().is_some_and(|device| device.transport == Transport::Tcp);
        let mut rails = self.rails.iter().map(|slot| &slot.rail).filter(|_| reach == Reach::Requests);
        let request_path = rails.find(|rail| Some(rail.id) == message_rail && is_on_tcp(rail)).map(|rail| rail.path);
        let mut turns = Turns::new();
        for slot in &mut self.rails {
            let rail = &slot.rail;
            let turn = match self.session.need(rail.id) {
                _ if reach > Reach::Posts && rail.is_signalled() => Turn::Poll,
                Need::Post => Turn::Post,
                Need::Poll if reach > Reach::Posts => Turn::Poll,
                _ if message_rail == Some(rail.id) || request_path == Some(rail.path) => Turn::Poll,
                _ => continue,
            };
            slot.polled_at = polled_at.or(slot.polled_at);
            turns.push((rail.clone(), turn));
        }
        turns
    }

    fn has_caller(&self, now: Instant) -> bool {
        self.rails.iter().any(|slot| slot.polled_at.is_some_and(|at| now < at + POLLED_TIME))
    }

    fn watch_time(&self, now: Instant) -> Duration {
        let flowed = self
            .activity
            .flowing_since
            .filter(|_| self.runs.is_empty())
            .map(|since| now.saturating_duration_since(since));
        (flowed.unwrap_or_default() / 16).clamp(SHORTEST_WATCH, LONGEST_WATCH)
    }

    /// The rails that nobody polls and that are not armed.
    fn unattended(&self, now: Instant) -> Turns {
        let polled_time = self.watch_time(now) / 2;
        let is_polled = |at: Option<Instant>| at.is_some_and(|at| now < at + polled_time);
        let slots = self.rails.iter().filter(|slot| !is_polled(slot.polled_at) && slot.rail.needs_arming());
        slots.map(|slot| (slot.rail.clone(), Turn::Arm)).collect()
    }
}

impl PeerCore {
    #[inline]
    fn take_turns(self: &Arc<Self>, turns: Turns, now: &mut Instant) -> Did {
        if turns.is_empty() {
            return Did::Nothing;
        }
        with_bus_errors_if_needed(|| {
            turns.iter().fold(Did::Nothing, |did, (rail, turn)| did.max(self.take_turn(rail, *turn, now)))
        })
    }

    /// Makes a change for a caller that does not wait, and posts what follows from it.
    #[inline]
    pub(super) fn call<T>(self: &Arc<Self>, change: impl FnOnce(&mut State) -> T) -> T {
        self.call_then(Instant::now(), |state| (change(state), true), |_, given| given)
    }

    /// The same, where `change` says whether this thread is to post. `conclude` comes last, under the lock.
    #[inline]
    pub(super) fn call_then<T, R>(
        self: &Arc<Self>,
        mut now: Instant,
        change: impl FnOnce(&mut State) -> (T, bool),
        conclude: impl FnOnce(&mut State, T) -> R,
    ) -> R {
        let (mut state, mut effects) = (self.lock(now), Effects::default());
        spin::note_call(now);
        let (given, may_post) = change(&mut state);
        self.settle(&mut state, &mut effects);
        if may_post {
            self.post_for_caller(&mut state, &mut now);
        }
        let concluded = conclude(&mut state, given);
        self.leave_locked(state, now, Leave::ToReturn);
        self.carry_out(effects);
        concluded
    }

    /// Posts what the caller has made due, such as the notification of a batch that its poll has ended. A worker would
    /// have to be woken for it.
    #[inline]
    fn post_for_caller(self: &Arc<Self>, state: &mut MutexGuard<'_, State>, now: &mut Instant) {
        for _ in 0..CALL_PASSES {
            let turns = state.turns(Reach::Posts, Some(*now));
            if turns.is_empty() || MutexGuard::unlocked(state, || self.take_turns(turns, now)) != Did::Something {
                break;
            }
        }
    }

    /// One pass for a caller that waits, which must then [leave](Self::leave). Returns whether it found work.
    pub fn poll_for_caller(self: &Arc<Self>, mut now: Instant) -> bool {
        let turns = self.lock(now).turns(Reach::Messages, Some(now));
        self.take_turns(turns, &mut now) != Did::Nothing
    }

    /// One pass for a caller that looks for something and does not wait. One that looks seldom leaves the rails armed.
    pub fn poll_once(self: &Arc<Self>) {
        let mut now = Instant::now();
        let mut state = self.lock(now);
        spin::note_call(now);
        let turns = match spin::is_flowing() {
            true => state.turns(Reach::Messages, Some(now)),
            false => Turns::new(),
        };
        if !turns.is_empty() && MutexGuard::unlocked(&mut state, || self.take_turns(turns, &mut now)) == Did::Something
        {
            self.post_for_caller(&mut state, &mut now);
        }
        self.leave_locked(state, now, Leave::ToReturn);
    }

    /// Polls for a while, until `is_done` says so.
    pub(super) fn spin(self: &Arc<Self>, spinner: &Spinner, mut is_done: impl FnMut(&mut State) -> bool) -> Spin {
        if self.agent.is_inherited() {
            return Spin::Idle;
        }
        let mut last = None;
        let spin = spinner.spin(|mut now| {
            let mut state = self.lock(now);
            if last.is_none() {
                spin::note_call(now);
            }
            let mut did = Did::Nothing;
            if !is_done(&mut state) {
                let turns = state.turns(Reach::Messages, Some(now));
                did = MutexGuard::unlocked(&mut state, || self.take_turns(turns, &mut now));
            }
            if did == Did::Something {
                self.post_for_caller(&mut state, &mut now);
            }
            last = Some(now);
            match did {
                _ if is_done(&mut state) => Found::Outcome,
                Did::Nothing => Found::Nothing,
                Did::Something | Did::Copy => Found::Work,
            }
        });
        self.leave(
            last.unwrap_or_else(Instant::now),
            if spin == Spin::Idle { Leave::ToSleep } else { Leave::ToReturn },
        );
        spin
    }

    /// Makes sure that the rails are attended once this caller has gone.
    pub fn leave(self: &Arc<Self>, now: Instant, how: Leave) {
        self.leave_locked(self.lock(now), now, how);
    }

    #[inline]
    fn leave_locked(self: &Arc<Self>, mut state: MutexGuard<'_, State>, mut now: Instant, how: Leave) {
        spin::note_return(now);
        if how == Leave::ToSleep || !spin::is_flowing() {
            state.rails.iter_mut().for_each(|slot| slot.polled_at = None);
            state.activity.flowing_since = None;
            // A worker arms them as it leaves.
            if state.activity.workers == 0 && !state.has_work() {
                let turns = state.unattended(now);
                if !turns.is_empty() {
                    MutexGuard::unlocked(&mut state, || self.take_turns(turns, &mut now));
                }
            }
        } else {
            state.activity.flowing_since.get_or_insert(now);
        }
        let needs_worker = state.has_work();
        if !needs_worker && state.activity.workers == 0 {
            self.watch(&mut state, now);
        }
        drop(state);
        if needs_worker {
            self.schedule();
        }
    }

    /// Has a worker look soon at the rails that are not armed.
    #[inline]
    fn watch(self: &Arc<Self>, state: &mut State, now: Instant) {
        if state.rails.iter().any(|slot| slot.rail.needs_arming()) {
            self.wake_by(state, now + state.watch_time(now));
        } else {
            state.activity.flowing_since = None;
        }
    }

    /// Asks for a worker.
    pub(super) fn schedule(self: &Arc<Self>) {
        if !self.is_scheduled.swap(true, AcqRel) {
            let core = self.clone();
            self.agent.pools.workers.run(move || {
                core.is_scheduled.swap(false, AcqRel);
                core.serve();
            });
        }
    }

    pub(super) fn serve_timer(self: &Arc<Self>, at: Instant) {
        self.state.lock().timer.take_if(|(set_for, _)| *set_for == at);
        self.serve();
    }

    /// A worker's visit. It lasts while there is work, or may soon be, and no other peer needs the thread.
    fn serve(self: &Arc<Self>) {
        let mut now = Instant::now();
        let (mut state, mut has_copied) = (self.lock(now), false);
        state.activity.workers += 1;
        let is_done = loop {
            let has_caller = state.has_caller(now);
            let turns = state.turns(if has_caller { Reach::Posts } else { Reach::Answers }, None);
            let did = MutexGuard::unlocked(&mut state, || self.take_turns(turns, &mut now));
            now = Instant::now();
            state.session.set_time(now);
            // Events that have arrived come first, so that a late worker finds no rail silent.
            let mut effects = Effects::default();
            state.session.handle_timeout();
            self.settle(&mut state, &mut effects);
            has_copied |= did == Did::Copy;
            let activity = &mut state.activity;
            let is_recent = now < activity.worked_at + SPIN_TIME;
            if did != Did::Nothing {
                activity.close_works = if is_recent { activity.close_works.saturating_add(1) } else { 0 };
                activity.worked_at = now;
            }
            let is_streaming = activity.close_works >= FLOW_CALLS;
            let awaits = || state.rails.iter().any(|slot| state.session.need(slot.rail.id) == Need::Poll);
            let expects_more = has_copied || !has_caller && (is_streaming || awaits());
            let goes_on = did != Did::Nothing || is_recent && expects_more || state.has_work();
            let turns = match goes_on {
                true if is_streaming && !has_caller => state.turns(Reach::Requests, None),
                true => Turns::new(),
                false => state.unattended(now),
            };
            let (did_more, must_yield) = MutexGuard::unlocked(&mut state, || {
                self.carry_out(effects);
                let did_more = self.take_turns(turns, &mut now) != Did::Nothing;
                if goes_on && did == Did::Nothing && !did_more {
                    std::thread::yield_now();
                }
                (did_more, goes_on && self.agent.pools.workers.has_waiting(now))
            });
            if did_more {
                state.activity.worked_at = now;
            }
            if must_yield {
                break false;
            }
            // A caller that has left meanwhile counts on this thread to arm its rails.
            if !goes_on && !state.has_work() && state.unattended(now).is_empty() {
                break true;
            }
            if !goes_on && MutexGuard::unlocked(&mut state, || self.makes_way(now)) {
                break false;
            }
        };
        state.activity.workers -= 1;
        if is_done {
            self.watch(&mut state, now);
        } else {
            drop(state);
            self.schedule();
        }
    }

    /// For a worker that has found a rail in another thread's hands.
    fn makes_way(&self, now: Instant) -> bool {
        std::thread::yield_now();
        self.agent.pools.workers.has_waiting(now)
    }
}
