//! Limits on the descriptors that peers can make a process hold without its consumer's consent.

use std::collections::{HashMap, HashSet, VecDeque};
use std::io::{self, ErrorKind};
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration, Instant};

use dat_core::Error;
use dat_core::provider::{TimerKey, Timers};
use mio::Token;

/// Each kind of socket may take the process's descriptor limit divided by this, and never more than the maximum.
const SHARE_DIVISOR: u64 = 8;
const MAX_SHARE: usize = 4096;
/// How long a socket is kept although its place is needed. An honest peer's next word comes sooner.
const GRACE: Duration = Duration::from_secs(1);
/// A run of evictions ends after this long without one. It outlasts the grace of the sockets that took their places.
const RUN_GAP: Duration = Duration::from_secs(2);
/// How long a peer may take to send its handshake while nobody needs its place.
const HANDSHAKE_TIMEOUT: Duration = Duration::from_secs(10);
/// The pause after `accept` fails. No event says when a descriptor is free again.
const ACCEPT_PAUSE: Duration = Duration::from_millis(100);

/// What the adapters of a process share for one kind of socket.
struct Pool {
    held: AtomicUsize,
    share: fn() -> usize,
    /// Counts the times that any of them could not accept.
    shortages: &'static AtomicUsize,
}

static SHORTAGES: AtomicUsize = AtomicUsize::new(0);
static HANDSHAKING: Pool = Pool { held: AtomicUsize::new(0), share, shortages: &SHORTAGES };
static CLOSING: Pool = Pool { held: AtomicUsize::new(0), share, shortages: &SHORTAGES };

/// The limit is read each time, since a program may change it.
fn share() -> usize {
    #[cfg(unix)]
    let limit = rustix::process::getrlimit(rustix::process::Resource::Nofile).current;
    #[cfg(not(unix))]
    let limit: Option<u64> = None;
    limit.map_or(MAX_SHARE, |limit| (limit / SHARE_DIVISOR).min(MAX_SHARE as u64) as usize)
}

/// One adapter's sockets of one kind that no consumer owns, and which of them must go to keep the process to its share.
pub struct SocketQuota {
    pool: &'static Pool,
    /// What these sockets' peers have failed to do.
    awaited: &'static str,
    arrivals: Timers<Token>,
    keys: HashMap<Token, TimerKey>,
    shortages_seen: usize,
    /// For the current run of evictions: when the last was, and how many more make it a flood.
    evictions: Option<(Instant, usize)>,
}

impl SocketQuota {
    /// For sockets that the consumer has closed, and whose peers have yet to.
    pub fn closing() -> Self {
        Self::new(&CLOSING, "close")
    }

    fn new(pool: &'static Pool, awaited: &'static str) -> Self {
        Self { pool, awaited, arrivals: Timers::default(), keys: HashMap::new(), shortages_seen: 0, evictions: None }
    }

    /// Counts a socket.
    pub fn insert(&mut self, token: Token, now: Instant) {
        self.remove(token);
        if self.keys.is_empty() {
            self.shortages_seen = self.pool.shortages.load(Relaxed);
        }
        self.keys.insert(token, self.arrivals.insert(now, token));
        self.pool.held.fetch_add(1, Relaxed);
    }

    /// Stops counting a socket, if it is counted.
    pub fn remove(&mut self, token: Token) {
        if let Some(key) = self.keys.remove(&token) {
            self.arrivals.cancel(key);
            self.pool.held.fetch_sub(1, Relaxed);
        }
    }

    /// Whether the adapter must take no more peers for now, since it cannot make room for them.
    pub fn is_full(&self, now: Instant) -> bool {
        self.is_exceeded() && self.evictable(now).is_none()
    }

    /// An adapter may always keep one socket, whatever others hold.
    fn is_exceeded(&self) -> bool {
        self.keys.len() > 1 && self.pool.held.load(Relaxed) > (self.pool.share)()
    }

    /// The oldest socket, if it may be closed to make room.
    fn evictable(&self, now: Instant) -> Option<Token> {
        let (since, &token) = self.arrivals.first()?;
        // When as many have gone as were held, this is a flood. A grace for each of its sockets would keep an honest
        // peer waiting behind them in the kernel's backlog.
        (now >= since + GRACE || self.evictions_before_flood(now) == Some(0)).then_some(token)
    }

    /// The socket that must go next. Read it once more, and then [`evict`](Self::evict) it.
    pub fn surplus(&mut self, now: Instant) -> Option<Token> {
        let shortages = self.pool.shortages.load(Relaxed);
        let surplus = self.evictable(now).filter(|_| shortages != self.shortages_seen || self.is_exceeded());
        if surplus.is_none() {
            self.shortages_seen = shortages;
        }
        surplus
    }

    /// Stops counting a socket whose peer is too slow. Returns whether it was still counted, and so must be closed.
    pub fn evict(&mut self, token: Token, now: Instant) -> bool {
        if !self.keys.contains_key(&token) {
            return false;
        }
        let left = self.evictions_before_flood(now).unwrap_or_else(|| {
            log::warn!("dropping sockets whose peers do not {}", self.awaited);
            self.keys.len()
        });
        self.evictions = Some((now, left.saturating_sub(1)));
        self.remove(token);
        true
    }

    fn evictions_before_flood(&self, now: Instant) -> Option<usize> {
        self.evictions.filter(|(last, _)| now <= *last + RUN_GAP).map(|(_, left)| left)
    }

    /// When to ask for the [`surplus`](Self::surplus) again. Other adapters' needs cause no event.
    pub fn next_deadline(&self, now: Instant) -> Option<Instant> {
        let graced_until = self.arrivals.next_deadline()? + GRACE;
        Some(if graced_until > now { graced_until } else { now + GRACE })
    }
}

impl Drop for SocketQuota {
    fn drop(&mut self) {
        self.pool.held.fetch_sub(self.keys.len(), Relaxed);
    }
}

/// Decides when an adapter's listening sockets accept, and how long a peer may stay without a handshake.
///
/// While the quota is full, peers wait in the kernel's backlog, where they take no descriptor.
pub struct Admission {
    /// The accepted sockets whose peers have not yet said what they want.
    pub handshaking: SocketQuota,
    /// Listeners that may have a peer to accept, in the order of their turns, and the same as a set.
    turns: VecDeque<Token>,
    ready: HashSet<Token>,
    paused_until: Option<Instant>,
    /// Whether the last `accept` failed, which has then been logged.
    failing: bool,
}

impl Default for Admission {
    fn default() -> Self {
        Self::new(&HANDSHAKING)
    }
}

impl Admission {
    /// The most peers to accept in one pass of a thread, so that a flood cannot keep it from its other work.
    pub const PER_PASS: usize = 64;

    fn new(pool: &'static Pool) -> Self {
        let handshaking = SocketQuota::new(pool, "send its handshake");
        Self { handshaking, turns: VecDeque::new(), ready: HashSet::new(), paused_until: None, failing: false }
    }

    /// Notes a listener's event.
    pub fn mark_ready(&mut self, listener: Token) {
        if self.ready.insert(listener) {
            self.turns.push_back(listener);
        }
    }

    /// Takes the next peer, if one may come in. `accept` gives `None` for a listener that has closed.
    pub fn accept<T>(&mut self, now: Instant, mut accept: impl FnMut(Token) -> Option<io::Result<T>>) -> Option<T> {
        self.paused_until.take_if(|until| *until <= now);
        if self.turns.is_empty() || self.paused_until.is_some() || self.handshaking.is_full(now) {
            return None;
        }
        let result = loop {
            let listener = self.turns.pop_front()?;
            match accept(listener) {
                Some(Err(error)) if error.kind() == ErrorKind::WouldBlock => self.ready.remove(&listener),
                None => self.ready.remove(&listener),
                Some(result) => {
                    self.turns.push_back(listener);
                    break result;
                }
            };
        };
        self.failing &= result.is_err();
        result.map_err(|error| self.fail(error, now)).ok()
    }

    fn fail(&mut self, error: io::Error, now: Instant) {
        if matches!(error.kind(), ErrorKind::ConnectionAborted | ErrorKind::Interrupted) {
            return;
        }
        if !std::mem::replace(&mut self.failing, true) {
            log::warn!("requests must wait: {}", Error::os("accepting a socket", error));
        }
        self.handshaking.pool.shortages.fetch_add(1, Relaxed);
        self.paused_until = Some(now + ACCEPT_PAUSE);
    }

    /// The handshaking socket that must go next, as for [`SocketQuota::surplus`].
    pub fn overdue(&mut self, now: Instant) -> Option<Token> {
        let (since, &oldest) = self.handshaking.arrivals.first()?;
        let surplus = self.handshaking.surplus(now);
        // Its descriptor is what a failed accept was waiting for.
        self.paused_until.take_if(|_| surplus.is_some());
        surplus.or((now >= since + HANDSHAKE_TIMEOUT).then_some(oldest))
    }

    /// When to call [`overdue`](Self::overdue) and [`accept`](Self::accept) again. Take all that is overdue first.
    pub fn next_deadline(&self, now: Instant) -> Option<Instant> {
        let may_accept = !self.turns.is_empty() && !self.handshaking.is_full(now);
        let timeout = self.handshaking.arrivals.next_deadline().map(|since| since + HANDSHAKE_TIMEOUT);
        let accept = may_accept.then(|| self.paused_until.unwrap_or(now));
        [self.handshaking.next_deadline(now), timeout, accept].into_iter().flatten().min()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const SHARE: usize = 8;
    const LISTENER: Token = Token(usize::MAX - 1);

    fn pool() -> &'static Pool {
        Box::leak(Box::new(Pool { held: 0.into(), share: || SHARE, shortages: Box::leak(Box::default()) }))
    }

    /// Does what is due for a backlog of silent peers, and returns those that it evicted.
    fn serve(admission: &mut Admission, backlog: &mut std::ops::Range<usize>, now: Instant) -> Vec<usize> {
        let mut evicted = Vec::new();
        admission.mark_ready(LISTENER);
        loop {
            while let Some(token) = admission.overdue(now) {
                admission.handshaking.evict(token, now);
                evicted.push(token.0);
            }
            match admission.accept(now, |_| Some(backlog.next().ok_or(ErrorKind::WouldBlock.into()))) {
                Some(peer) => admission.handshaking.insert(Token(peer), now),
                None => return evicted,
            }
        }
    }

    #[test]
    fn a_flood_of_any_size_holds_its_share_and_delays_others_by_one_grace() {
        let (mut admission, mut backlog, now) = (Admission::new(pool()), 0..10_000, Instant::now());
        assert_eq!((serve(&mut admission, &mut backlog, now), backlog.start), (vec![], SHARE + 1));
        assert_eq!(admission.next_deadline(now), Some(now + GRACE));
        assert_eq!(serve(&mut admission, &mut backlog, now + GRACE), Vec::from_iter(0..10_000 - SHARE));
        assert_eq!(serve(&mut admission, &mut backlog, now + HANDSHAKE_TIMEOUT), []);
        assert_eq!(serve(&mut admission, &mut backlog, now + GRACE + HANDSHAKE_TIMEOUT).len(), SHARE);
        assert_eq!(admission.next_deadline(now), None);
    }

    #[test]
    fn a_burst_of_slow_handshakes_loses_only_the_silent_peer_among_them() {
        let (mut admission, mut backlog, mut now) = (Admission::new(pool()), 0..5000, Instant::now());
        let mut evicted = Vec::new();
        while !backlog.is_empty() {
            let first = backlog.start.max(1);
            evicted.extend(serve(&mut admission, &mut backlog, now));
            now += GRACE / 2;
            (first..backlog.start).for_each(|peer| admission.handshaking.remove(Token(peer)));
        }
        assert_eq!(evicted, [0]);
    }

    #[test]
    fn adapters_have_one_share_between_them_and_none_is_shut_out() {
        let (pool, now) = (pool(), Instant::now());
        let mut adapters = [(); 3].map(|()| Admission::new(pool));
        adapters.iter_mut().for_each(|admission| drop(serve(admission, &mut (0..100), now)));
        assert_eq!(adapters.each_ref().map(|admission| admission.handshaking.keys.len()), [SHARE + 1, 2, 2]);
        drop(adapters);
        assert_eq!(pool.held.load(Relaxed), 0);
    }

    #[test]
    fn a_failed_accept_takes_descriptors_from_any_adapters_silent_peers() {
        let (pool, now) = (pool(), Instant::now());
        let [mut holder, mut starved] = [(); 2].map(|()| Admission::new(pool));
        serve(&mut holder, &mut (0..2), now);
        let now = now + GRACE;
        assert_eq!(serve(&mut holder, &mut (2..3), now), []);
        starved.mark_ready(LISTENER);
        assert_eq!(starved.accept::<()>(now, |_| Some(Err(ErrorKind::OutOfMemory.into()))), None);
        assert_eq!(starved.next_deadline(now), Some(now + ACCEPT_PAUSE));
        assert_eq!(serve(&mut holder, &mut (0..0), now), [0, 1]);
        assert_eq!(starved.accept(now + ACCEPT_PAUSE, |listener| Some(Ok(listener))), Some(LISTENER));
    }

    #[test]
    fn grace_returns_after_a_flood() {
        let (mut admission, mut backlog, now) = (Admission::new(pool()), 0..100, Instant::now());
        [now, now + GRACE].into_iter().for_each(|now| drop(serve(&mut admission, &mut backlog, now)));
        backlog.start -= SHARE;
        backlog.for_each(|peer| admission.handshaking.remove(Token(peer)));
        assert_eq!(serve(&mut admission, &mut (100..200), now + GRACE + 2 * RUN_GAP), []);
    }

    #[test]
    fn listeners_take_turns() {
        let (mut admission, now) = (Admission::new(pool()), Instant::now());
        [1, 1, 2, 3].into_iter().for_each(|listener| admission.mark_ready(Token(listener)));
        let turns = [(); 4].map(|()| admission.accept(now, |Token(listener)| (listener != 2).then_some(Ok(listener))));
        assert_eq!(turns, [1, 3, 1, 3].map(Some));
    }
}
