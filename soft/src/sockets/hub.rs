//! The progress thread, and the table of what each of its sockets is for.

use std::collections::HashMap;
use std::io;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::{Arc, Weak};
use std::time::{Duration, Instant};

use dat_core::provider::{Host, ListenerSink, Poller, ProgressThread, TimerKey, Timers};
use dat_core::{Address, Error, Result};
use mio::event::Source;
use mio::{Events, Interest, Token};
use parking_lot::Mutex;

use super::audits::Audits;
use super::connector::Dialling;
use super::ticket::{Errands, Requests};
use super::{Linger, Medium, Ticket};
use crate::{Nic, QueuePair};

/// A peer that connects and says nothing is dropped after this long, or when this many newer ones are waiting.
const GREETING_TIMEOUT: Duration = Duration::from_secs(10);
const MAX_UNGREETED: usize = 4096;
/// A listener that could not accept, for lack of descriptors or memory, tries again after this long.
const ACCEPT_RETRY: Duration = Duration::from_millis(100);
/// A closing adapter waits this long for peers to take its links' last words, looking after each pause.
const LAST_WORDS_PATIENCE: Duration = Duration::from_millis(250);
const LAST_WORDS_PAUSE: Duration = Duration::from_micros(100);

pub(super) enum Entry<M: Medium> {
    Listener { socket: M::Listener, qualifier: u64, sink: ListenerSink },
    Ungreeted(Ungreeted<M>),
    Dialling(Dialling<M>),
    Linked(Weak<QueuePair<M::Link>>),
    Lingering { rest: Box<dyn Linger>, timeout: TimerKey },
}

pub(super) struct Ungreeted<M: Medium> {
    pub socket: M::Socket,
    pub peer: (Address, u64),
    pub qualifier: u64,
    pub sink: ListenerSink,
    timeout: TimerKey,
}

pub(super) struct Table<M: Medium> {
    pub entries: HashMap<Token, Entry<M>>,
    /// Oldest first, since all have the same timeout.
    ungreeted: Timers<Token>,
    ungreeted_count: usize,
    accept_retry: Option<Instant>,
    next_tick: Option<Instant>,
    linger_timeouts: Timers<Token>,
}

/// What only the thread knows.
struct Rounds {
    host: Host,
    alarms: Timers<Token>,
    audits: Audits,
    next_inspection: Option<Instant>,
}

pub(super) struct Hub<M: Medium> {
    pub medium: M,
    pub nic: Arc<Nic<M::Link>>,
    pub thread: ProgressThread,
    pub table: Mutex<Table<M>>,
    requests: Arc<Mutex<Requests>>,
    /// Tokens are never reused, so a late event names nothing.
    next_token: AtomicUsize,
}

impl<M: Medium> Hub<M> {
    pub fn start(medium: M, host: Host, thread_name: &str) -> Result<Arc<Self>> {
        let poller = Poller::new()?;
        let table = Table {
            entries: HashMap::new(),
            ungreeted: Timers::default(),
            ungreeted_count: 0,
            accept_retry: None,
            next_tick: None,
            linger_timeouts: Timers::default(),
        };
        let hub = Arc::new(Self {
            medium,
            nic: Nic::new(None),
            thread: poller.thread(),
            table: Mutex::new(table),
            requests: Arc::default(),
            next_token: AtomicUsize::new(0),
        });
        let served = hub.clone();
        let now = Instant::now();
        let mut rounds =
            Rounds { host, alarms: Timers::default(), audits: Audits::new(now), next_inspection: Some(now) };
        poller.spawn(thread_name, move |events| served.pass(events, &mut rounds))?;
        Ok(hub)
    }

    pub fn register(&self, socket: &mut impl Source, interest: Interest) -> Result<Token> {
        let token = Token(self.next_token.fetch_add(1, Ordering::Relaxed));
        self.thread
            .registry()
            .register(socket, token, interest)
            .map_err(|error| Error::os("watching a socket", error))?;
        Ok(token)
    }

    pub fn ticket(&self, token: Token) -> Ticket {
        Ticket { token, thread: self.thread.clone(), requests: self.requests.clone() }
    }

    /// Records a link that is about to start.
    pub fn add_link(&self, table: &mut Table<M>, token: Token, pair: &Arc<QueuePair<M::Link>>) {
        table.entries.insert(token, Entry::Linked(Arc::downgrade(pair)));
        if table.next_tick.is_none() {
            table.next_tick = Some(Instant::now() + self.medium.tick_period());
            self.thread.wake();
        }
    }

    fn pass(self: &Arc<Self>, events: &Events, rounds: &mut Rounds) -> Option<Instant> {
        let Errands { recalled, alarms, closed, lingering } = self.take_errands();
        closed.iter().for_each(|token| drop(self.table.lock().entries.remove(token)));
        self.add_lingering(lingering);
        for (time, token) in alarms {
            rounds.alarms.insert(time, token);
        }
        events.iter().map(|event| event.token()).chain(recalled).for_each(|token| self.ready(token));
        let now = Instant::now();
        std::iter::from_fn(|| rounds.alarms.pop_due(now)).for_each(|token| self.ready(token));
        let own_deadline = self.run_timers(now);
        rounds.audits.run(now, |token| self.linked(*token).is_some_and(|pair| pair.audit()));
        if rounds.next_inspection.take_if(|at| *at <= now).is_some() {
            match self.medium.inspect() {
                Ok(pause) => rounds.next_inspection = pause.map(|pause| now + pause),
                Err(cause) => rounds.host.failed(cause),
            }
        }
        let host_deadline = rounds.host.run(now);
        self.plan_audit(rounds);
        let deadlines = [rounds.alarms.next_deadline(), rounds.audits.next_deadline(), rounds.next_inspection];
        deadlines.into_iter().chain([own_deadline, host_deadline]).flatten().min()
    }

    fn take_errands(&self) -> Errands {
        let mut requests = self.requests.lock();
        requests.attended = true;
        std::mem::take(&mut requests.errands)
    }

    /// Comes last in a pass, since anything before it may leave a link unarmed.
    fn plan_audit(&self, rounds: &mut Rounds) {
        let mut requests = self.requests.lock();
        requests.attended = rounds.audits.plan(Instant::now(), requests.unarmed.drain(..));
    }

    fn linked(&self, token: Token) -> Option<Arc<QueuePair<M::Link>>> {
        match self.table.lock().entries.get(&token)? {
            Entry::Linked(pair) => pair.upgrade(),
            _ => None,
        }
    }

    fn add_lingering(&self, lingering: Vec<(Token, Instant, Box<dyn Linger>)>) {
        for (token, deadline, rest) in lingering {
            let mut table = self.table.lock();
            let timeout = table.linger_timeouts.insert(deadline, token);
            table.entries.insert(token, Entry::Lingering { rest, timeout });
            self.advance_lingering(&mut table, token);
        }
    }

    fn advance_lingering(&self, table: &mut Table<M>, token: Token) {
        if let Some(Entry::Lingering { rest, timeout }) = table.entries.get_mut(&token)
            && rest.advance(&self.ticket(token))
        {
            table.linger_timeouts.cancel(*timeout);
            table.entries.remove(&token);
        }
    }

    /// Stops the thread and closes every socket. The process may exit next, so last words get a moment to leave.
    pub fn close(&self) {
        self.thread.stop();
        self.nic.close();
        self.add_lingering(self.take_errands().lingering);
        let mut entries = std::mem::take(&mut self.table.lock().entries);
        let deadline = Instant::now() + LAST_WORDS_PATIENCE;
        loop {
            entries.retain(|token, entry| match entry {
                Entry::Lingering { rest, .. } => !rest.advance(&self.ticket(*token)),
                _ => false,
            });
            if entries.is_empty() || Instant::now() >= deadline {
                return;
            }
            std::thread::sleep(LAST_WORDS_PAUSE);
        }
    }

    fn ready(self: &Arc<Self>, token: Token) {
        let mut table = self.table.lock();
        match table.entries.get(&token) {
            Some(Entry::Linked(pair)) => {
                let pair = pair.upgrade();
                drop(table);
                pair.inspect(|pair| pair.service());
            }
            Some(Entry::Lingering { .. }) => self.advance_lingering(&mut table, token),
            Some(Entry::Listener { .. }) => self.accept_all(&mut table, token),
            Some(Entry::Ungreeted(_)) => self.hear_request(&mut table, token),
            Some(Entry::Dialling(_)) => self.hear_answer(&mut table, token),
            None => {}
        }
    }

    fn accept_all(self: &Arc<Self>, table: &mut Table<M>, listener: Token) {
        while let Some(Entry::Listener { socket, qualifier, sink }) = table.entries.get(&listener) {
            let (qualifier, sink) = (*qualifier, sink.clone());
            let accepted = match self.medium.accept(socket) {
                Err(error) if error.kind() == io::ErrorKind::WouldBlock => return,
                Err(error) if matches!(error.kind(), io::ErrorKind::ConnectionAborted | io::ErrorKind::Interrupted) => {
                    continue;
                }
                accepted => accepted.map_err(|error| Error::os("accept", error)),
            };
            let registered = accepted.and_then(|(mut socket, address, port)| {
                Ok((self.register(&mut socket, M::INTEREST)?, socket, (address, port)))
            });
            let (token, socket, peer) = match registered {
                Ok(registered) => registered,
                Err(error) => {
                    log::warn!("qualifier {qualifier} cannot take connections for now: {error}");
                    table.accept_retry.get_or_insert(Instant::now() + ACCEPT_RETRY);
                    return;
                }
            };
            if table.ungreeted_count >= MAX_UNGREETED {
                table.drop_oldest_ungreeted(Instant::now() + GREETING_TIMEOUT);
            }
            let timeout = table.ungreeted.insert(Instant::now() + GREETING_TIMEOUT, token);
            table.ungreeted_count += 1;
            table.entries.insert(token, Entry::Ungreeted(Ungreeted { socket, peer, qualifier, sink, timeout }));
            self.hear_request(table, token);
        }
    }

    fn run_timers(self: &Arc<Self>, now: Instant) -> Option<Instant> {
        let mut table = self.table.lock();
        while table.drop_oldest_ungreeted(now) {}
        if table.accept_retry.take_if(|at| *at <= now).is_some() {
            let listeners = table.entries.iter().filter(|(_, entry)| matches!(entry, Entry::Listener { .. }));
            let listeners: Vec<Token> = listeners.map(|(token, _)| *token).collect();
            listeners.into_iter().for_each(|listener| self.accept_all(&mut table, listener));
        }
        while let Some(token) = table.linger_timeouts.pop_due(now) {
            table.entries.remove(&token);
        }
        let mut ticking = Vec::new();
        if table.next_tick.is_some_and(|tick| tick <= now) {
            ticking.extend(table.entries.values().filter_map(|entry| match entry {
                Entry::Linked(pair) => pair.upgrade(),
                _ => None,
            }));
            table.next_tick = (!ticking.is_empty()).then(|| now + self.medium.tick_period());
        }
        let deadline = [
            table.ungreeted.next_deadline(),
            table.accept_retry,
            table.next_tick,
            table.linger_timeouts.next_deadline(),
        ];
        drop(table);
        ticking.iter().for_each(|pair| pair.tick(now));
        deadline.into_iter().flatten().min()
    }
}

impl<M: Medium> Table<M> {
    pub fn take_ungreeted(&mut self, token: Token) -> Option<Ungreeted<M>> {
        let Entry::Ungreeted(ungreeted) = self.entries.remove(&token)? else { return None };
        self.ungreeted.cancel(ungreeted.timeout);
        self.ungreeted_count -= 1;
        Some(ungreeted)
    }

    fn drop_oldest_ungreeted(&mut self, due_by: Instant) -> bool {
        let dropped = self.ungreeted.pop_due(due_by).and_then(|token| self.take_ungreeted(token));
        dropped.inspect(|silent| log::warn!("dropping {}, which connected and said nothing", silent.peer.0)).is_some()
    }
}
