//! The progress thread, and the table of what each of its sockets is for.

use std::collections::HashMap;
use std::io;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::{Arc, Weak};
use std::time::{Duration, Instant};

use dat_core::provider::{Host, ListenerSink, Poller, ProgressThread, TimerKey, Timers};
use dat_core::{Address, Error, Result};
use mio::event::Source;
use mio::{Events, Interest, Registry, Token};
use parking_lot::Mutex;

use super::Medium;
use super::connector::Dialling;
use crate::{Nic, QueuePair};

/// A peer that connects and says nothing is dropped after this long, or when this many newer ones are waiting.
const GREETING_TIMEOUT: Duration = Duration::from_secs(10);
const MAX_UNGREETED: usize = 4096;
/// A listener that could not accept, for lack of descriptors or memory, tries again after this long.
const ACCEPT_RETRY: Duration = Duration::from_millis(100);

/// A link's place in its adapter's progress thread.
#[derive(Clone)]
pub struct Ticket {
    token: Token,
    thread: ProgressThread,
    requests: Arc<Mutex<Requests>>,
}

/// What links ask of the thread. They ask under their queue pair's lock, so this lock is never held around another.
#[derive(Default)]
struct Requests {
    recalled: Vec<Token>,
    closed: Vec<Token>,
}

impl Ticket {
    /// The token that its socket is registered under.
    pub fn token(&self) -> Token {
        self.token
    }

    /// Where its socket is registered.
    pub fn registry(&self) -> &Registry {
        self.thread.registry()
    }

    /// Serves [`Link::recall`](crate::Link::recall).
    pub fn recall(&self) {
        let mut requests = self.requests.lock();
        if !requests.recalled.contains(&self.token) {
            requests.recalled.push(self.token);
            self.thread.wake();
        }
    }

    /// Gives up the place, for [`Link::close`](crate::Link::close).
    pub fn close(&self, socket: &mut impl Source) {
        // A forked child may hold the socket open, so closing it is not enough to end its events.
        let _ = self.registry().deregister(socket);
        self.requests.lock().closed.push(self.token);
    }
}

pub(super) enum Entry<M: Medium> {
    Listener { socket: M::Listener, qualifier: u64, sink: ListenerSink },
    Ungreeted(Ungreeted<M>),
    Dialling(Dialling<M>),
    Linked(Weak<QueuePair<M::Link>>),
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
        poller.spawn(thread_name, move |events| served.pass(events, &host))?;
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

    fn pass(self: &Arc<Self>, events: &Events, host: &Host) -> Option<Instant> {
        let Requests { recalled, closed } = std::mem::take(&mut *self.requests.lock());
        closed.iter().for_each(|token| drop(self.table.lock().entries.remove(token)));
        events.iter().map(|event| event.token()).chain(recalled).for_each(|token| self.ready(token));
        let now = Instant::now();
        let own_deadline = self.run_timers(now);
        own_deadline.into_iter().chain(host.run(now)).min()
    }

    fn ready(self: &Arc<Self>, token: Token) {
        let mut table = self.table.lock();
        match table.entries.get(&token) {
            Some(Entry::Linked(pair)) => {
                let pair = pair.upgrade();
                drop(table);
                pair.inspect(|pair| pair.service());
            }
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
        let mut ticking = Vec::new();
        if table.next_tick.is_some_and(|tick| tick <= now) {
            ticking.extend(table.entries.values().filter_map(|entry| match entry {
                Entry::Linked(pair) => pair.upgrade(),
                _ => None,
            }));
            table.next_tick = (!ticking.is_empty()).then(|| now + self.medium.tick_period());
        }
        let deadline = [table.ungreeted.next_deadline(), table.accept_retry, table.next_tick];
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
