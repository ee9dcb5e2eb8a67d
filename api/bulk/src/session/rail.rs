//! One connection on one path, and what is in flight on it.

use std::collections::{HashMap, VecDeque};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::task::{Context, Poll, Wake, Waker};
use std::thread::Thread;
use std::time::Instant;

use dat_core::{Buffer, Endpoint, EndpointConfig, Event, EventQueue, Pool, RemoteMemory};
use zerocopy::IntoBytes;

use super::jobs::Stretch;
use crate::Result;
use crate::device::Device;
use crate::message::{Header, LONGEST, Message};

/// The receives that a rail keeps posted, and the messages that it can have on their way.
const MESSAGES: u32 = 16;
const DEPTH: u32 = 1024;
const READS: u32 = 64;

/// Wakes a thread, and lets it see that it was this that woke it.
pub(crate) struct Signal {
    is_raised: AtomicBool,
    thread: Thread,
}

impl Signal {
    pub fn new() -> Arc<Self> {
        Arc::new(Self { is_raised: AtomicBool::new(false), thread: std::thread::current() })
    }
}

impl Wake for Signal {
    fn wake(self: Arc<Self>) {
        self.is_raised.store(true, Ordering::Release);
        self.thread.unpark();
    }
}

/// One list of a job's requests.
pub(super) struct Piece {
    pub job: u64,
    pub stretch: Stretch,
    pub requests: usize,
    pub posted_at: Instant,
}

/// What is known of one of the peer's loans on a rail.
pub(super) enum Keys {
    /// With the jobs that wait for the answer.
    Asked(Vec<u64>),
    Known(RemoteMemory),
    Refused(String),
}

#[derive(Default)]
pub(super) struct Probes {
    /// The answers that this side needs, that it has asked for, and that it has had.
    pub wanted: u64,
    sent: u64,
    pub echoed: u64,
    /// Those that the peer has asked for, and that it has been sent.
    seen: u64,
    answered: u64,
}

pub(super) struct Rail {
    pub serial: u32,
    pub device: Arc<Device>,
    pub endpoint: Endpoint,
    queue: EventQueue,
    pool: Pool,
    signal: Arc<Signal>,
    waker: Waker,
    is_armed: bool,
    pub is_up: bool,
    /// The messages that overtook the event which established it.
    pub early: Vec<Event>,

    /// They end in this order.
    pub pieces: VecDeque<Piece>,
    pub bytes: usize,
    pub free_requests: usize,
    /// When its last piece ended, if any has.
    pub moved_at: Option<Instant>,
    pub keys: HashMap<u64, Keys>,

    pub probes: Probes,
    /// When it last answered, or began to owe an answer.
    pub heard_at: Instant,
    /// Whether it has been silent for so long that the other rails were probed, and when one of them then answered.
    pub is_suspect: bool,
    pub other_heard_at: Option<Instant>,
}

impl Rail {
    /// Makes one that is ready to connect or accept.
    pub fn new(device: Arc<Device>, serial: u32) -> Result<Self> {
        let (adapter, limits) = (&device.adapter, device.adapter.attributes().limits);
        let depth = DEPTH.min(limits.max_depth).min(limits.max_events / 2).max(2 * MESSAGES);
        let queue = adapter.create_queue(depth + MESSAGES + 2)?;
        let mut config = EndpointConfig::new(&device.zone, &queue);
        let shape = &mut config.shape;
        (shape.max_requests, shape.max_receives, shape.max_request_segments, shape.max_recv_segments) =
            (depth, MESSAGES, 1, 1);
        (shape.max_reads_in, shape.max_reads_out) = (READS.min(limits.max_reads_in), READS.min(limits.max_reads_out));
        let (endpoint, pool) = (adapter.create_endpoint(&config)?, device.zone.pool(2 * MESSAGES as usize, LONGEST)?);
        for buffer in std::iter::from_fn(|| pool.take()).take(MESSAGES as usize) {
            endpoint.post_recv(buffer, 0).map_err(|refused| refused.why)?;
        }
        let signal = Signal::new();
        Ok(Self {
            serial,
            device,
            endpoint,
            queue,
            pool,
            waker: signal.clone().into(),
            signal,
            is_armed: false,
            is_up: false,
            early: Vec::new(),
            pieces: VecDeque::new(),
            bytes: 0,
            free_requests: (depth - MESSAGES) as usize,
            moved_at: None,
            keys: HashMap::new(),
            probes: Probes::default(),
            heard_at: Instant::now(),
            is_suspect: false,
            other_heard_at: None,
        })
    }

    pub fn owes_answer(&self) -> bool {
        !self.pieces.is_empty() || self.probes.echoed < self.probes.wanted
    }

    /// Is called before it is given work, so that its silence counts from then.
    pub fn expect_answer(&mut self, now: Instant) {
        if !self.owes_answer() {
            self.note_answer(now);
        }
    }

    pub fn note_answer(&mut self, now: Instant) {
        (self.heard_at, self.is_suspect, self.other_heard_at) = (now, false, None);
    }

    /// Asks the peer's thread for an answer on this rail, and returns the value of `echoed` that will show it.
    pub fn probe(&mut self, now: Instant) -> u64 {
        self.expect_answer(now);
        self.probes.wanted += 1;
        self.probes.wanted
    }

    pub fn take_header(&mut self, header: &Header) {
        self.probes.seen = self.probes.seen.max(header.probe.get());
        self.probes.echoed = self.probes.echoed.max(header.echo.get().min(self.probes.sent));
    }

    /// Whether it has a probe or an echo to send.
    pub fn owes_header(&self) -> bool {
        self.probes.sent < self.probes.wanted || self.probes.answered < self.probes.seen
    }

    /// A buffer for a message, unless all are on their way.
    pub fn buffer(&self) -> Option<Buffer> {
        self.pool.take()
    }

    pub fn send(&mut self, mut buffer: Buffer, ack: u64, message: Option<(u64, &Message)>) -> dat_core::Result<()> {
        let (number, Probes { wanted, seen, .. }) = (message.map_or(0, |(number, _)| number), &self.probes);
        let header = Header { number: number.into(), ack: ack.into(), probe: (*wanted).into(), echo: (*seen).into() };
        (self.probes.sent, self.probes.answered) = (*wanted, *seen);
        let mut bytes = header.as_bytes().to_vec();
        message.inspect(|(_, message)| message.encode(&mut bytes));
        buffer.assign(&bytes)?;
        self.endpoint.post_send(buffer, 0).map_err(|refused| refused.why)
    }

    /// Polls if `may_poll` and it owes an answer. Otherwise it leaves the queue armed, and the transport to its own thread.
    pub fn read_events(&mut self, may_poll: bool, events: &mut Vec<Event>) -> dat_core::Result<()> {
        if self.signal.is_raised.load(Ordering::Relaxed) {
            self.is_armed &= !self.signal.is_raised.swap(false, Ordering::Acquire);
        }
        if may_poll && self.owes_answer() {
            if std::mem::take(&mut self.is_armed) {
                self.queue.forget_task(&self.waker);
            }
            self.queue.try_next_many(events)?;
        } else {
            self.arm(events)?;
        }
        if events.iter().any(|event| matches!(event, Event::Completion(done) if done.result.is_err())) {
            // A disconnect has posted the event that gives its cause by the time that its state can be read.
            (_, self.is_armed) = (self.endpoint.state(), false);
            self.arm(events)?;
        }
        Ok(())
    }

    /// This ends, since nothing is posted meanwhile.
    fn arm(&mut self, events: &mut Vec<Event>) -> dat_core::Result<()> {
        while !self.is_armed {
            match self.queue.poll_next(&mut Context::from_waker(&self.waker)) {
                Poll::Ready(event) => events.push(event?),
                Poll::Pending => self.is_armed = true,
            }
        }
        Ok(())
    }
}
