//! The connection state machine.

use std::sync::Arc;
use std::time::{Duration, Instant};

use super::{Close, Control, Endpoint, EndpointCore, EpState, Finding};
use crate::error::at_most;
use crate::provider::{self, Attention, ConnSink, End, Incoming, Side, Sides, TimerKey};
use crate::{
    Address, AsyncKind, ConnChange, ConnEvent, DatagramLink, DatagramPeer, DtoStatus, Error, Op, Result, Streams,
};

/// Programs announce an address just before they listen on it, so a connect that finds no listener is tried again,
/// after pauses that double from the first until they would pass the time limit or half the timeout.
const FIRST_RETRY: Duration = Duration::from_millis(2);
const RETRY_TIME: Duration = Duration::from_millis(600);
/// How long a graceful disconnect waits for requests that make no progress.
const DRAIN_TIME: Duration = Duration::from_secs(1);
const DRAIN_TIME_PER_BYTE: Duration = Duration::from_micros(1);
/// How long a provider that has begun to flush has to say why, before the connection counts as broken.
const FLUSH_TIMEOUT: Duration = Duration::from_millis(500);

pub(super) struct Attempt {
    address: Address,
    /// The request's private data, on either side.
    data: Vec<u8>,
    /// Absent on the side that accepts.
    active: Option<Active>,
    alarm: Option<TimerKey>,
}

struct Active {
    qualifier: u64,
    deadline: Option<Instant>,
    retry_until: Instant,
    pause: Duration,
}

#[derive(Clone, Copy)]
enum Alarm {
    Timeout,
    Retry,
    /// With the number of requests that were left when it was set.
    Drain(usize),
    Flushing,
}

/// The connection event that ends a connection or an attempt.
pub(super) struct Ending {
    change: ConnChange,
    cause: String,
    data: Vec<u8>,
}

impl Ending {
    pub fn new(change: ConnChange, cause: impl Into<String>) -> Self {
        Self { change, cause: cause.into(), data: Vec::new() }
    }

    fn by_failure((op, status): (Op, DtoStatus)) -> Self {
        Self::new(ConnChange::Broken, format!("{op:?} failed: {status}"))
    }

    fn by_consumer() -> Option<Self> {
        Some(Self::new(ConnChange::Disconnected, "this side disconnected"))
    }
}

impl From<End> for Ending {
    fn from(end: End) -> Self {
        match end {
            End::Rejected(data) => {
                Self { data, ..Self::new(ConnChange::PeerRejected, "the peer rejected the request") }
            }
            End::NoListener => Self::new(ConnChange::NonPeerRejected, "nothing listens on that qualifier"),
            End::Refused => Self::new(ConnChange::NonPeerRejected, "the request was dropped before it was accepted"),
            End::Unreachable(cause) => Self::new(ConnChange::Unreachable, cause),
            End::AcceptFailed(cause) => Self::new(ConnChange::AcceptFailed, cause),
            End::Disconnected => Self::new(ConnChange::Disconnected, "the peer disconnected or exited"),
            End::Broken(cause) => Self::new(ConnChange::Broken, cause),
        }
    }
}

impl Endpoint {
    /// Starts connecting to a listener; one connection event follows. With no `timeout`, it waits for as long as the
    /// listener takes to answer. On a datagram endpoint it only resolves the peer, and may be called many times.
    pub fn connect(
        &self,
        address: Address,
        qualifier: u64,
        private_data: &[u8],
        timeout: Option<Duration>,
    ) -> Result<()> {
        self.connect_retrying((address, qualifier), private_data, timeout, RETRY_TIME)
    }

    /// As [`connect`](Self::connect), but it does not try again if nothing listens.
    #[doc(hidden)]
    pub fn connect_once(&self, to: (Address, u64), private_data: &[u8], timeout: Option<Duration>) -> Result<()> {
        self.connect_retrying(to, private_data, timeout, Duration::ZERO)
    }

    fn connect_retrying(
        &self,
        (address, qualifier): (Address, u64),
        private_data: &[u8],
        timeout: Option<Duration>,
        retry_time: Duration,
    ) -> Result<()> {
        let adapter = &self.0.header.adapter;
        at_most("the private data", private_data.len() as u64, adapter.limits().max_request_data)?;
        if timeout == Some(Duration::ZERO) {
            return Err(Error::invalid("timeout", "no connection can be made in no time"));
        }
        let now = adapter.now();
        let active = Active {
            qualifier,
            deadline: timeout.and_then(|timeout| now.checked_add(timeout)),
            retry_until: now + timeout.map_or(retry_time, |timeout| retry_time.min(timeout / 2)),
            pause: FIRST_RETRY,
        };
        let attempt = Attempt { address, data: private_data.to_vec(), active: Some(active), alarm: None };
        self.0.control(|control| {
            control.check_can_begin("connect", false)?;
            self.0.dial(control, Box::new(attempt))?;
            self.0.begin(control, EpState::ActivePending, (address, qualifier));
            Ok(())
        })
    }

    /// Ends the connection or the attempt. Finished work is delivered, the rest is flushed in order, and then each side
    /// gets one [`Disconnected`](ConnChange::Disconnected). It does nothing on a disconnected or datagram endpoint.
    ///
    /// An abrupt disconnect has done all that here when it returns. A graceful one first lets posted requests finish,
    /// but never depends on the peer: it gives up when none has for a second, plus a second for each megabyte of the
    /// oldest, up to the dead-peer time.
    pub fn disconnect(&self, how: Close) -> Result<()> {
        self.0.control(|control| {
            match (control.state, how) {
                _ if control.parts.shape.datagram => {}
                (EpState::Disconnected, _) => {}
                (EpState::Connected, Close::Graceful) => self.0.drain(control),
                (EpState::DisconnectPending, Close::Graceful) => {
                    return Err(Error::invalid(
                        "how",
                        "a graceful disconnect is under way; only an abrupt one can follow",
                    ));
                }
                _ if control.is_live() => self.0.end(control, Ending::by_consumer()),
                (state, _) => return Err(Error::WrongState { call: "disconnect", state }),
            }
            Ok(())
        })
    }
}

impl Control {
    /// Whether a connection exists or is being made.
    pub(super) fn is_live(&self) -> bool {
        use EpState::{ActivePending, CompletionPending, Connected, DisconnectPending};
        matches!(self.state, ActivePending | CompletionPending | Connected | DisconnectPending)
    }

    fn check_can_begin(&self, call: &'static str, named_by_request: bool) -> Result<()> {
        match self.state {
            EpState::Unconnected if !named_by_request => {}
            EpState::Connected if self.parts.shape.datagram => {}
            EpState::PassivePending | EpState::TentativePending if named_by_request => {}
            state => return Err(Error::WrongState { call, state }),
        }
        self.parts.connection_queue.as_ref().ok_or(Error::NeedsQueue(Streams::CONNECTIONS))?;
        self.parts.zone.as_ref().map(drop).ok_or(Error::NeedsZone)
    }

    fn is_current(&self, epoch: u64) -> bool {
        self.transport.as_ref().is_some_and(|transport| transport.epoch == epoch)
    }

    /// The number of a reliable endpoint's one attempt.
    fn connection(&self) -> u64 {
        self.attempts.keys().next().copied().unwrap_or_default()
    }
}

impl EndpointCore {
    /// Accepts a request, taking it only if that is allowed.
    pub fn accept(self: &Arc<Self>, incoming: &mut Option<Incoming>, named: bool, private_data: &[u8]) -> Result<()> {
        self.control(|control| {
            control.check_can_begin("accept", named)?;
            let provider = self.ensure_transport(control)?;
            let Incoming { request, address, port, private_data: data, .. } = incoming
                .take_if(|incoming| incoming.datagram == control.parts.shape.datagram)
                .ok_or_else(|| Error::invalid("endpoint", "a datagram endpoint and a reliable one cannot connect"))?;
            let sink = self.next_sink(control);
            control.attempts.insert(sink.attempt, Box::new(Attempt { address, data, active: None, alarm: None }));
            self.begin(control, EpState::CompletionPending, (address, port));
            provider.accept(request, private_data, sink);
            Ok(())
        })
    }

    fn next_sink(&self, control: &mut Control) -> ConnSink {
        control.serial += 1;
        ConnSink { reporter: self.reporter(), attempt: control.serial }
    }

    fn begin(&self, control: &mut Control, state: EpState, peer: (Address, u64)) {
        control.peer = Some(peer);
        if control.parts.shape.datagram { self.make_ready(control) } else { control.state = state }
    }

    pub(super) fn make_ready(&self, control: &mut Control) {
        control.state = EpState::Connected;
        let mut path = self.path.lock();
        path.is_confirmed = true;
        Side::BOTH.into_iter().for_each(|side| path.open(side));
        // A provider may have left requests that came before the connection's event.
        let requests = &path.rings.requests;
        if requests.started() != requests.posted() && path.ring_doorbell(Side::Requests).is_err() {
            path.rings.report(Finding::Refused);
        }
    }

    fn dial(self: &Arc<Self>, control: &mut Control, attempt: Box<Attempt>) -> Result<()> {
        let Some(Active { qualifier, deadline, .. }) = attempt.active else { return Ok(()) };
        let provider: Arc<dyn provider::Ep> = self.ensure_transport(control)?;
        let sink = self.next_sink(control);
        let number = sink.attempt;
        if let Err(error) = provider.connect(attempt.address, qualifier, &attempt.data, sink) {
            if !control.parts.shape.datagram {
                // A provider's endpoint sees one connect only.
                self.discard_transport(control);
            }
            return Err(error);
        }
        control.attempts.insert(number, attempt);
        self.set_alarm(control, number, deadline.map(|at| (at, Alarm::Timeout)));
        Ok(())
    }

    /// Replaces an attempt's one alarm.
    fn set_alarm(&self, control: &mut Control, number: u64, alarm: Option<(Instant, Alarm)>) {
        let Some(attempt) = control.attempts.get_mut(&number) else { return };
        let adapter = &self.header.adapter;
        attempt.alarm.take().into_iter().for_each(|key| adapter.cancel_alarm(key));
        attempt.alarm = alarm.map(|(at, alarm)| {
            let this = self.this.clone();
            adapter.set_alarm(at, move || this.upgrade().map_or((), |this| this.on_alarm(number, alarm)))
        });
    }

    fn set_alarm_after(&self, control: &mut Control, number: u64, delay: Duration, alarm: Alarm) {
        self.set_alarm(control, number, Some((self.header.adapter.now() + delay, alarm)));
    }

    fn take_attempt(&self, control: &mut Control, number: u64) -> Option<Box<Attempt>> {
        self.set_alarm(control, number, None);
        control.attempts.remove(&number)
    }

    fn on_alarm(self: &Arc<Self>, number: u64, alarm: Alarm) {
        let control = &mut *self.control.lock();
        // An alarm that was cancelled after it fell due still gets here.
        if control.attempts.get(&number).is_none_or(|attempt| attempt.alarm.is_none()) {
            return;
        }
        match alarm {
            Alarm::Timeout => {
                self.fail(control, number, Ending::new(ConnChange::TimedOut, "no answer came within the timeout"));
            }
            Alarm::Retry => {
                if let Some(Err(error)) = self.take_attempt(control, number).map(|attempt| self.dial(control, attempt))
                {
                    self.fail(control, number, Ending::new(ConnChange::Broken, error.to_string()));
                }
            }
            Alarm::Drain(before) => self.await_drain(control, before),
            Alarm::Flushing => {
                self.end(control, Some(Ending::new(ConnChange::Broken, "the device put the endpoint in error")));
            }
        }
    }

    pub(crate) fn on_established(&self, number: u64, data: Vec<u8>, peer: Option<DatagramPeer>) {
        self.establish(&mut self.control.lock(), number, data, peer);
    }

    fn establish(&self, control: &mut Control, number: u64, mut data: Vec<u8>, peer: Option<DatagramPeer>) {
        let mut datagram = None;
        if let Some(peer) = peer {
            let Some(attempt) = self.take_attempt(control, number) else { return };
            let passive = attempt.active.is_none();
            datagram = Some(Box::new(DatagramLink { peer, address: attempt.address, passive }));
            data = if passive { attempt.data } else { data };
        } else if matches!(control.state, EpState::ActivePending | EpState::CompletionPending)
            && control.attempts.contains_key(&number)
        {
            self.set_alarm(control, number, None);
            self.make_ready(control);
        } else {
            return;
        }
        control.established += 1;
        self.announce(control, Ending { data, ..Ending::new(ConnChange::Established, "") }, datagram);
    }

    pub(crate) fn on_ended(self: &Arc<Self>, number: u64, end: End) {
        let control = &mut *self.control.lock();
        let Some(attempt) = control.attempts.get_mut(&number) else { return };
        let now = self.header.adapter.now();
        match &mut attempt.active {
            Some(active) if end == End::NoListener && now + active.pause <= active.retry_until => {
                let pause = active.pause;
                active.pause *= 2;
                // A new number keeps further reports of the failed try away from the next.
                let Some(attempt) = self.take_attempt(control, number) else { return };
                let number = self.next_sink(control).attempt;
                control.attempts.insert(number, attempt);
                self.set_alarm_after(control, number, pause, Alarm::Retry);
                if !control.parts.shape.datagram {
                    self.discard_transport(control);
                }
            }
            _ => self.fail(control, number, end.into()),
        }
    }

    /// Ends one attempt, which for a reliable endpoint is everything.
    fn fail(self: &Arc<Self>, control: &mut Control, number: u64, ending: Ending) {
        if control.parts.shape.datagram {
            self.take_attempt(control, number);
            control.ended += 1;
            self.announce(control, ending, None);
        } else {
            self.end(control, Some(ending));
        }
    }

    pub(crate) fn on_fault(self: &Arc<Self>, epoch: u64, cause: String) {
        let control = &mut *self.control.lock();
        if control.is_current(epoch) {
            if control.is_live() {
                self.end(control, None);
            }
            self.header.adapter.raise(AsyncKind::EndpointBroken, self.header.origin(), cause, Vec::new());
        }
    }

    #[cold]
    pub(crate) fn report(&self, epoch: u64, finding: Finding) {
        self.reporter().send(move |this| this.on_finding(epoch, finding));
    }

    fn on_finding(self: &Arc<Self>, epoch: u64, finding: Finding) {
        let control = &mut *self.control.lock();
        if !control.is_current(epoch) {
            return;
        }
        let broken = |cause: String| Some(Ending::new(ConnChange::Broken, cause));
        let number = control.connection();
        match (finding, control.state) {
            (Finding::Failed, _) => {
                let failure = self.path.lock().failure();
                self.end(control, failure.map(Ending::by_failure));
            }
            (Finding::Refused, _) => {
                self.end(control, broken("the provider refused a request that it had kept".into()))
            }
            (Finding::OutOfOrder, _) => {
                self.end(control, broken("the provider lost, repeated or reordered a completion".into()));
            }
            (Finding::Flushing, EpState::Connected) if control.parts.shape.datagram => {
                self.end(control, broken("the device put the endpoint in error".into()));
            }
            (Finding::Flushing, EpState::Connected) => {
                self.set_alarm_after(control, number, FLUSH_TIMEOUT, Alarm::Flushing);
            }
            (Finding::DataArrived, EpState::CompletionPending) => {
                control.transport.iter().for_each(|transport| transport.provider.confirm());
                self.establish(control, number, Vec::new(), None);
            }
            (Finding::Drained, EpState::DisconnectPending) => self.end(control, Ending::by_consumer()),
            _ => {}
        }
    }

    fn drain(self: &Arc<Self>, control: &mut Control) {
        let mut path = self.path.lock();
        path.rings.requests.open_depth = 0;
        path.rings.attention |= Attention::DRAINING;
        path.arm(Sides::empty());
        drop(path);
        control.state = EpState::DisconnectPending;
        control.parts.request_queue.iter().for_each(|queue| queue.set_draining(true));
        self.await_drain(control, usize::MAX);
    }

    fn await_drain(self: &Arc<Self>, control: &mut Control, before: usize) {
        let path = self.path.lock();
        let requests = &path.rings.requests;
        let left = requests.posted().wrapping_sub(requests.done()) as usize;
        let oldest_len = requests.entry(requests.done()).byte_len();
        drop(path);
        if left == 0 || left >= before {
            self.end(control, Ending::by_consumer());
        } else {
            let moving = (DRAIN_TIME_PER_BYTE * oldest_len).min(self.header.adapter.dead_peer_time);
            self.set_alarm_after(control, control.connection(), DRAIN_TIME + moving, Alarm::Drain(left));
        }
    }

    /// Disconnects and flushes, then posts the event, if any.
    pub(super) fn end(self: &Arc<Self>, control: &mut Control, ending: Option<Ending>) {
        let was_connected = matches!(control.state, EpState::Connected | EpState::DisconnectPending);
        let was_draining = control.state == EpState::DisconnectPending;
        if was_draining {
            control.parts.request_queue.iter().for_each(|queue| queue.set_draining(false));
        }
        control.ended += u64::from(control.is_live());
        control.state = EpState::Disconnected;
        while self.take_attempt(control, control.connection()).is_some() {}
        let failure = self.close_transport(control);
        let injects = std::mem::take(&mut self.path.lock().flushed_injects);
        if let Some(ending) = ending {
            // The peer leaves when it sees an operation fail, and its disconnect can come before the failure is harvested.
            let mut ending =
                failure.filter(|_| ending.change == ConnChange::Disconnected).map_or(ending, Ending::by_failure);
            // Injected messages have no completion that could say so.
            if injects > 0 {
                ending.cause += &format!("; the last {injects} injected messages may not have arrived");
                ending.change = if was_draining { ConnChange::Broken } else { ending.change };
            }
            self.announce(control, ending, None);
            let shape = control.parts.shape;
            if was_connected && shape.report_release && !shape.datagram && control.parts.shared.is_some() {
                let cause = "a disconnected endpoint has left its shared receive queue".into();
                self.header.adapter.raise(AsyncKind::EndpointReleased, self.header.origin(), cause, Vec::new());
            }
        }
    }

    fn announce(&self, control: &Control, Ending { change, cause, data }: Ending, datagram: Option<Box<DatagramLink>>) {
        let routine = matches!(change, ConnChange::Established | ConnChange::Disconnected);
        log::log!(
            if routine { log::Level::Debug } else { log::Level::Info },
            "{:?} {change:?} {cause}",
            self.header.id
        );
        let event =
            ConnEvent { endpoint: self.header.origin(), change, private_data: data, cause: cause.into(), datagram };
        if let Some(queue) = &control.parts.connection_queue {
            queue.post_connection(event);
            if !Arc::ptr_eq(&queue.header.adapter, &self.header.adapter) {
                let owner = queue.header.adapter.clone();
                self.header.adapter.deferred.callback(move || owner.dispatch());
            }
        }
    }
}
