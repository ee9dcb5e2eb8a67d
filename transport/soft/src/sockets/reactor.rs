//! The progress thread, and the table of what each of its sockets is for.

use std::collections::HashMap;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::{Arc, Weak};
use std::time::{Duration, Instant};

use dat_core::provider::{Host, ListenerSink, Poller, ProgressThread, TimerKey, Timers};
use dat_core::{Address, Error, Result};
use locks::Mutex;
use mio::event::Source;
use mio::{Interest, Token};
use net::{Admission, SocketQuota};

use super::connector::{Connecting, PendingRequest};
use super::handle::{DeferredOps, Requests};
use super::watchdog::Watchdog;
use super::{Linger, Medium, ReactorHandle};
use crate::{Nic, QueuePair};

/// A closing adapter waits this long for peers to take its links' last frames, looking after each pause.
const LINGER_TIMEOUT: Duration = Duration::from_millis(250);
const LINGER_PAUSE: Duration = Duration::from_micros(100);

pub(super) enum Entry<M: Medium> {
    Listener { socket: M::Listener, qualifier: u64, sink: ListenerSink },
    Handshaking(Handshaking<M>),
    PendingRequest(Weak<PendingRequest<M>>),
    Connecting(Connecting<M>),
    Linked(Weak<QueuePair<M::Link>>),
    Lingering { rest: Box<dyn Linger>, timeout: TimerKey },
}

pub(super) struct Handshaking<M: Medium> {
    pub socket: M::Socket,
    pub peer: (Address, u64),
    pub qualifier: u64,
    pub sink: ListenerSink,
}

pub(super) struct Table<M: Medium> {
    pub entries: HashMap<Token, Entry<M>>,
    admission: Admission,
    lingering: SocketQuota,
    next_tick: Option<Instant>,
    linger_timeouts: Timers<Token>,
}

/// What only the thread knows.
struct ThreadState {
    host: Host,
    alarms: Timers<Token>,
    watchdog: Watchdog,
    next_inspection: Option<Instant>,
}

pub(super) struct Reactor<M: Medium> {
    pub medium: M,
    pub nic: Arc<Nic<M::Link>>,
    pub thread: ProgressThread,
    pub table: Mutex<Table<M>>,
    requests: Arc<Mutex<Requests>>,
    /// Tokens are never reused, so a late event names nothing.
    next_token: AtomicUsize,
}

impl<M: Medium> Reactor<M> {
    pub fn start(medium: M, host: Host, thread_name: &str) -> Result<Arc<Self>> {
        let poller = Poller::new()?;
        let table = Table {
            entries: HashMap::new(),
            admission: Admission::default(),
            lingering: SocketQuota::closing(),
            next_tick: None,
            linger_timeouts: Timers::default(),
        };
        let reactor = Arc::new(Self {
            medium,
            nic: Nic::new(None),
            thread: poller.thread(),
            table: Mutex::new(table),
            requests: Arc::default(),
            next_token: AtomicUsize::new(0),
        });
        let served = reactor.clone();
        let now = Instant::now();
        let mut own =
            ThreadState { host, alarms: Timers::default(), watchdog: Watchdog::new(now), next_inspection: Some(now) };
        poller.spawn(thread_name, move |ready| served.pass(ready, &mut own))?;
        Ok(reactor)
    }

    pub fn register(&self, socket: &mut impl Source, interest: Interest) -> Result<Token> {
        self.watch(socket, interest).map_err(|error| Error::os("watching a socket", error))
    }

    fn watch(&self, socket: &mut impl Source, interest: Interest) -> std::io::Result<Token> {
        let token = Token(self.next_token.fetch_add(1, Ordering::Relaxed));
        self.thread.registry().register(socket, token, interest).map(|()| token)
    }

    pub fn handle(&self, token: Token) -> ReactorHandle {
        ReactorHandle { token, thread: self.thread.clone(), requests: self.requests.clone() }
    }

    /// Records a link that is about to start.
    pub fn add_link(&self, table: &mut Table<M>, token: Token, pair: &Arc<QueuePair<M::Link>>) {
        table.entries.insert(token, Entry::Linked(Arc::downgrade(pair)));
        if table.next_tick.is_none() {
            table.next_tick = Some(Instant::now() + self.medium.tick_period());
            self.thread.wake();
        }
    }

    fn pass(self: &Arc<Self>, ready: &[Token], own: &mut ThreadState) -> Option<Instant> {
        let DeferredOps { listeners, recalled, alarms, lingering } = self.take_deferred();
        listeners.into_iter().for_each(|token| self.renew_listener(token));
        self.add_lingering(lingering);
        for (time, token) in alarms {
            own.alarms.insert(time, token);
        }
        ready.iter().copied().chain(recalled).for_each(|token| self.ready(token));
        let now = Instant::now();
        std::iter::from_fn(|| own.alarms.pop_due(now)).for_each(|token| self.ready(token));
        let own_deadline = self.run_timers(now);
        let admission_deadline = self.admit(now);
        own.watchdog.run(now, |token| self.check_progress(*token));
        if own.next_inspection.take_if(|at| *at <= now).is_some() {
            match self.medium.inspect() {
                Ok(pause) => own.next_inspection = pause.map(|pause| now + pause),
                Err(cause) => own.host.failed(cause),
            }
        }
        let host_deadline = own.host.run(now);
        self.forget_closed();
        self.plan_watchdog(own);
        let deadlines = [own.alarms.next_deadline(), own.watchdog.next_deadline(), own.next_inspection];
        deadlines.into_iter().chain([admission_deadline, own_deadline, host_deadline]).flatten().min()
    }

    fn take_deferred(&self) -> DeferredOps {
        let mut requests = self.requests.lock();
        requests.attended = true;
        std::mem::take(&mut requests.deferred)
    }

    fn renew_listener(&self, token: Token) {
        let (registry, mut table) = (self.thread.registry(), self.table.lock());
        if let Some(Entry::Listener { socket, qualifier, .. }) = table.entries.get_mut(&token)
            && let Err(error) =
                registry.deregister(socket).and_then(|()| registry.register(socket, token, Interest::READABLE))
        {
            log::error!("cannot watch the listener on qualifier {qualifier}: {error}");
        }
    }

    fn forget_closed(&self) {
        let closed = std::mem::take(&mut self.requests.lock().closed);
        let entries = &mut self.table.lock().entries;
        closed.iter().for_each(|token| drop(entries.remove(token)));
        if entries.len() < entries.capacity() / 8 {
            entries.shrink_to(2 * entries.len());
        }
    }

    /// Returns whether the link is still unarmed.
    fn check_progress(&self, token: Token) -> bool {
        self.requests.lock().checked = Some(token);
        let unarmed = self.linked(token).is_some_and(|pair| pair.check_progress());
        self.requests.lock().checked = None;
        unarmed
    }

    /// Comes last in a pass, since anything before it may leave a link unarmed.
    fn plan_watchdog(&self, own: &mut ThreadState) {
        let mut requests = self.requests.lock();
        requests.attended = own.watchdog.plan(Instant::now(), requests.unarmed.drain(..));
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
            table.lingering.insert(token, Instant::now());
            self.advance_lingering(&mut table, token);
        }
    }

    fn advance_lingering(&self, table: &mut Table<M>, token: Token) {
        if let Some(Entry::Lingering { rest, .. }) = table.entries.get_mut(&token)
            && rest.advance(&self.handle(token))
        {
            table.drop_lingering(token);
        }
    }

    /// Stops the thread and closes every socket. The process may exit next, so the last frames get a moment to leave.
    pub fn close(&self) {
        self.thread.stop();
        self.nic.close();
        self.add_lingering(self.take_deferred().lingering);
        let mut table = self.table.lock();
        let mut entries = std::mem::take(&mut table.entries);
        (table.admission, table.lingering) = (Admission::default(), SocketQuota::closing());
        drop(table);
        let deadline = Instant::now() + LINGER_TIMEOUT;
        loop {
            entries.retain(|token, entry| match entry {
                Entry::Lingering { rest, .. } => !rest.advance(&self.handle(*token)),
                _ => false,
            });
            if entries.is_empty() || Instant::now() >= deadline {
                return;
            }
            std::thread::sleep(LINGER_PAUSE);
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
            Some(Entry::Listener { .. }) => table.admission.mark_ready(token),
            Some(Entry::PendingRequest(request)) => {
                request.upgrade().iter().for_each(|request| request.check(&self.medium))
            }
            Some(Entry::Handshaking(_)) => self.hear_request(&mut table, token),
            Some(Entry::Connecting(_)) => self.hear_answer(&mut table, token),
            None => {}
        }
    }

    /// Accepts some peers, and closes the sockets that must make room. Returns when to do that again.
    fn admit(self: &Arc<Self>, now: Instant) -> Option<Instant> {
        let mut accepted = 0;
        loop {
            // Consumers' connects and accepts need the table too, and get it between peers.
            let table = &mut *self.table.lock();
            self.make_room(table, now);
            if table.lingering.is_full(now) {
                return table.lingering.next_deadline(now);
            }
            if accepted == Admission::PER_PASS || !self.accept_one(table, now) {
                // A failed accept has asked for more room.
                self.make_room(table, now);
                let deadlines = [table.admission.next_deadline(now), table.lingering.next_deadline(now)];
                return deadlines.into_iter().flatten().min();
            }
            accepted += 1;
        }
    }

    fn make_room(self: &Arc<Self>, table: &mut Table<M>, now: Instant) {
        while let Some(token) = table.admission.overdue(now) {
            // Its handshake may have come, with an event that is still to be served.
            self.hear_request(table, token);
            if table.admission.handshaking.evict(token, now)
                && let Some(silent) = table.take_handshaking(token)
            {
                log::debug!("dropping {}, which connected and said nothing", silent.peer.0);
            }
        }
        while let Some(token) = table.lingering.surplus(now) {
            self.advance_lingering(table, token);
            if table.lingering.evict(token, now) {
                table.drop_lingering(token);
            }
        }
    }

    fn accept_one(self: &Arc<Self>, table: &mut Table<M>, now: Instant) -> bool {
        let accepted = table.admission.accept(now, |listener| {
            let Some(Entry::Listener { socket, qualifier, sink }) = table.entries.get(&listener) else { return None };
            Some(self.medium.accept(socket).and_then(|(mut socket, address, port)| {
                let token = self.watch(&mut socket, M::INTEREST)?;
                Ok((token, Handshaking { socket, peer: (address, port), qualifier: *qualifier, sink: sink.clone() }))
            }))
        });
        let Some((token, handshaking)) = accepted else { return false };
        self.begin_handshake(table, token, handshaking, now);
        true
    }

    /// Hears the request of a socket that no listener of this adapter accepted.
    pub fn await_request(
        self: &Arc<Self>,
        table: &mut Table<M>,
        accepted: std::io::Result<(M::Socket, Address, u64)>,
        qualifier: u64,
        sink: ListenerSink,
    ) -> std::io::Result<()> {
        let (mut socket, address, port) = accepted?;
        let token = self.watch(&mut socket, M::INTEREST)?;
        self.begin_handshake(
            table,
            token,
            Handshaking { socket, peer: (address, port), qualifier, sink },
            Instant::now(),
        );
        Ok(())
    }

    fn begin_handshake(self: &Arc<Self>, table: &mut Table<M>, token: Token, new: Handshaking<M>, now: Instant) {
        table.admission.handshaking.insert(token, now);
        table.entries.insert(token, Entry::Handshaking(new));
        self.hear_request(table, token);
    }

    fn run_timers(&self, now: Instant) -> Option<Instant> {
        let mut table = self.table.lock();
        while let Some(token) = table.linger_timeouts.pop_due(now) {
            table.drop_lingering(token);
        }
        let mut ticking = Vec::new();
        if table.next_tick.is_some_and(|tick| tick <= now) {
            ticking.extend(table.entries.values().filter_map(|entry| match entry {
                Entry::Linked(pair) => pair.upgrade(),
                _ => None,
            }));
            table.next_tick = (!ticking.is_empty()).then(|| now + self.medium.tick_period());
        }
        let deadline = [table.next_tick, table.linger_timeouts.next_deadline()];
        drop(table);
        ticking.iter().for_each(|pair| pair.tick(now));
        deadline.into_iter().flatten().min()
    }
}

impl<M: Medium> Table<M> {
    pub fn take_handshaking(&mut self, token: Token) -> Option<Handshaking<M>> {
        let Entry::Handshaking(handshaking) = self.entries.remove(&token)? else { return None };
        self.admission.handshaking.remove(token);
        Some(handshaking)
    }

    fn drop_lingering(&mut self, token: Token) {
        self.lingering.remove(token);
        if let Some(Entry::Lingering { timeout, .. }) = self.entries.remove(&token) {
            self.linger_timeouts.cancel(timeout);
        }
    }
}
