//! An agent's one queue for the notifications of all its peers.
//!
//! Each stays with its peer until it is taken, there or here. This only lists the peers that may have some.

use std::collections::VecDeque;
use std::sync::{Arc, Weak};
use std::task::{Context, Poll, Waker};
use std::time::{Duration, Instant};

use locks::Mutex;
use smallvec::SmallVec;

use crate::peer::{Leave, PeerCore};
use crate::spin::{self, Found, Spinner};
use crate::waiters::{Waiters, poll_with_key};
use crate::{Agent, Call, Peer, Result, Spin};

/// A caller polls at most so many peers, and only those that have given it a notification this recently. The workers serve the
/// others, which so cost a poll nothing.
const MOST_POLLED: usize = 64;
const POLLED_TIME: Duration = Duration::from_millis(20);

/// A notification, and who sent it.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Notification {
    /// Its sender.
    pub peer: Peer,
    /// Its text.
    pub bytes: Vec<u8>,
}

#[derive(Default)]
pub(crate) struct Inbox {
    state: Mutex<State>,
    spinner: Spinner,
}

#[derive(Default)]
struct State {
    /// They take turns.
    listed: VecDeque<Weak<PeerCore>>,
    /// With the time at which each last gave one.
    polled: Vec<(Weak<PeerCore>, Instant)>,
    waiters: Waiters,
}

impl Inbox {
    /// A peer that is not listed has got a notification.
    pub fn list(&self, peer: &Arc<PeerCore>, to_wake: &mut Vec<Waker>) {
        let mut state = self.state.lock();
        if state.listed.len() == state.listed.capacity() {
            state.listed.retain(|peer| peer.strong_count() > 0);
            let live = state.listed.len();
            state.listed.reserve(live);
        }
        state.listed.push_back(Arc::downgrade(peer));
        state.waiters.move_to(to_wake);
    }

    fn has_listed(&self) -> bool {
        !self.state.lock().listed.is_empty()
    }

    /// Gives `take` up to `most` notifications of the next peer that has any. Returns whether one was listed.
    fn take_turn(&self, most: usize, mut take: impl FnMut(Notification)) -> bool {
        let Some(listed) = self.state.lock().listed.pop_front() else { return false };
        let Some(core) = listed.upgrade() else { return true };
        let mut taken = SmallVec::<[_; 4]>::new();
        let has_more = core.take_listed(most, |bytes| taken.push(bytes));
        let (mut state, now, mut to_wake) = (self.state.lock(), Instant::now(), Vec::new());
        match state.polled.iter().position(|(peer, _)| peer.ptr_eq(&listed)) {
            Some(place) => state.polled[place].1 = now,
            None if state.polled.len() < MOST_POLLED => state.polled.push((listed.clone(), now)),
            None => {}
        }
        if has_more {
            // Another taker may have found the list empty meanwhile.
            state.listed.push_back(listed);
            state.waiters.move_to(&mut to_wake);
        }
        drop(state);
        to_wake.into_iter().for_each(crate::waiters::wake);
        taken.into_iter().for_each(|bytes| take(Notification { peer: core.handle(), bytes }));
        true
    }

    fn take_one(&self) -> Option<Notification> {
        let mut found = None;
        while found.is_none() && self.take_turn(1, |notification| found = Some(notification)) {}
        found
    }

    fn polled(&self, now: Instant) -> SmallVec<[Arc<PeerCore>; 4]> {
        let mut state = self.state.lock();
        state.polled.retain(|(peer, at)| peer.strong_count() > 0 && now.saturating_duration_since(*at) < POLLED_TIME);
        state.polled.iter().filter_map(|(peer, _)| peer.upgrade()).collect()
    }

    fn poll_peers(&self) {
        if !self.has_listed() {
            self.polled(Instant::now()).iter().for_each(PeerCore::poll_once);
        }
    }

    fn spin(&self) -> Spin {
        if self.has_listed() {
            return Spin::Done;
        }
        let start = Instant::now();
        let peers = self.polled(start);
        spin::note_call(start);
        let spin = self.spinner.spin(|now| {
            let has_worked = peers.iter().fold(false, |has_worked, peer| peer.poll_for_caller(now) | has_worked);
            match self.has_listed() {
                true => Found::Outcome,
                false if has_worked => Found::Work,
                false => Found::Nothing,
            }
        });
        let now = Instant::now();
        peers
            .iter()
            .for_each(|peer| peer.leave(now, if spin == Spin::Idle { Leave::ToSleep } else { Leave::ToReturn }));
        spin
    }
}

impl Agent {
    /// Waits for the next notification of any peer, even one that a listener has not given yet. Those of one peer keep their
    /// order, and the peers take turns. Each goes to one taker, here or in [`Peer::notification`].
    pub fn notification(&self) -> Call<Notification> {
        let (agent, spinning) = (self.0.clone(), self.clone());
        let wait = async move {
            agent.check_process()?;
            let poll = |key, context: &mut Context<'_>| loop {
                if let Some(notification) = agent.inbox.take_one() {
                    return Poll::Ready(notification);
                }
                let mut state = agent.inbox.state.lock();
                if state.listed.is_empty() {
                    let _replaced = state.waiters.insert(key, context.waker());
                    drop(state);
                    let now = Instant::now();
                    agent.inbox.polled(now).iter().for_each(|peer| peer.leave(now, Leave::ToSleep));
                    return Poll::Pending;
                }
            };
            let forget = |key| {
                let _waker = (!agent.is_inherited()).then(|| agent.inbox.state.lock().waiters.remove(key));
            };
            Ok(poll_with_key(poll, forget).await)
        };
        Call::new(wait).polled_by(move || spinning.spin())
    }

    /// Takes the next notification of any peer, if there is one. It never blocks, and a loop that keeps calling it does the
    /// library's work itself.
    pub fn try_notification(&self) -> Result<Option<Notification>> {
        self.0.check_process()?;
        self.0.inbox.poll_peers();
        Ok(self.0.inbox.take_one())
    }

    /// The same for all that have arrived, which it adds to `notifications`.
    pub fn try_notifications(&self, notifications: &mut Vec<Notification>) -> Result<()> {
        self.0.check_process()?;
        self.0.inbox.poll_peers();
        let turns = self.0.inbox.state.lock().listed.len();
        for _ in 0..turns {
            self.0.inbox.take_turn(usize::MAX, |notification| notifications.push(notification));
        }
        Ok(())
    }

    /// Polls for a while, until a peer may have a notification.
    #[doc(hidden)]
    pub fn spin(&self) -> Spin {
        if self.0.is_inherited() { Spin::Idle } else { self.0.inbox.spin() }
    }
}
