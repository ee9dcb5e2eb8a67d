//! One side of a case's connection: its buffers, and the steps that both sides' loops are made of.

mod slots;

use std::time::Duration;

use anyhow::{Error, Result, anyhow, bail, ensure};
use udapl::{
    Access, Adapter, Buffer, Buffers, Completion, ConnChange, ConnEvent, DtoStatus, Endpoint, EndpointConfig, Event,
    EventQueue, Exposed, Op, RemoteMemory, Zone,
};

use self::slots::{NOTICE_LEN, Slots};
use super::case::{Case, Mode, Operation, Phase, SPARE_REQUESTS};
use super::cpu::Spinner;
use super::pattern;

const STAMP_LEN: usize = 8;
/// Looks at exposed memory between two polls of the queue, which some providers need in order to make progress.
const LOOKS_PER_POLL: u32 = 64;

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Role {
    Initiator,
    Responder,
}

pub struct Link {
    pub case: Case,
    pub endpoint: Endpoint,
    /// Where this side's writes go and its reads come from.
    pub peer_memory: RemoteMemory,
    queue: EventQueue,
    /// A ping-pong of sends completes them apart, so that reading those completions never delays an answer.
    request_queue: Option<EventQueue>,
    exposed: Option<Exposed>,
    slots: Slots,
    /// Buffers for requests that are not in flight.
    idle: Vec<Buffer>,
    in_flight: u32,
    /// Room for the events of one poll of a stream.
    batch: Vec<Event>,
    /// A receive that is to be posted again, once the message that it asks for has left.
    spent: Option<Buffer>,
    /// A place to copy exposed memory to and from.
    scratch: Vec<u8>,
    /// Where the part of each message that changes starts, in this phase.
    changing: usize,
    /// The numbers of the next message out and the next one in.
    next_out: u64,
    next_in: u64,
    /// What `next_in` was when the current window began.
    window_start: u64,
    /// With `same_bytes`, the number of the one message that all reads, or all streamed writes, carry in this phase.
    fixed: u64,
    /// The peer's empty messages that have not been acted on.
    marks: u32,
    time_limit: Option<Duration>,
    spinner: Spinner,
}

impl Link {
    /// Makes an unconnected endpoint with its receives posted. With no `time_limit`, only a lost connection ends a wait.
    pub fn new(adapter: &Adapter, case: &Case, role: Role, time_limit: Option<Duration>) -> Result<Self> {
        let (limits, size) = (&adapter.attributes().limits, case.size as usize);
        let bounces = case.mode == Mode::Latency && case.operation != Operation::Read;
        let (is_source, is_target) = (role == Role::Initiator || bounces, role == Role::Responder || bounces);
        let takes_sends = is_target && case.operation == Operation::Send;
        let (receives, receive_len) = if takes_sends { (case.receives(limits), size) } else { (2, NOTICE_LEN) };

        let zone = adapter.create_zone()?;
        let queue = adapter.create_queue((case.window + SPARE_REQUESTS + receives + 2).min(limits.max_events))?;
        let mut config = EndpointConfig::new(&zone, &queue);
        let request_queue =
            (bounces && takes_sends).then(|| adapter.create_queue(case.window + SPARE_REQUESTS)).transpose()?;
        config.request_queue = request_queue.clone().or(config.request_queue);
        let shape = &mut config.shape;
        (shape.max_requests, shape.max_receives) = (case.window + SPARE_REQUESTS, receives);
        (shape.max_request_segments, shape.max_recv_segments) = (1, 1);
        let reads = limits.max_reads_in.min(limits.max_reads_out).min(16);
        (shape.max_reads_in, shape.max_reads_out) = (reads, reads);
        let endpoint = adapter.create_endpoint(&config)?;
        for buffer in buffers(&zone, receives, receive_len)? {
            endpoint.post_recv(buffer, 0)?;
        }

        let access = Access::LOCAL_WRITE | Access::REMOTE_WRITE | Access::REMOTE_READ;
        let exposes = is_target && !takes_sends;
        let sends_notices = case.uses_slots() && role == Role::Initiator;
        let slots =
            Slots::new(case, if sends_notices { buffers(&zone, SPARE_REQUESTS, NOTICE_LEN)? } else { Vec::new() });
        Ok(Self {
            case: *case,
            endpoint,
            peer_memory: RemoteMemory::default(),
            queue,
            request_queue,
            exposed: exposes.then(|| zone.expose(slots.memory_len(), access)).transpose()?,
            slots,
            idle: if is_source { buffers(&zone, case.window, size)? } else { Vec::new() },
            in_flight: 0,
            batch: Vec::new(),
            spent: None,
            scratch: vec![0; if exposes { size } else { 0 }],
            changing: 0,
            next_out: case.seed,
            next_in: case.seed,
            window_start: case.seed,
            fixed: case.seed,
            marks: 0,
            time_limit,
            spinner: Spinner::new(time_limit),
        })
    }

    /// What the peer needs in order to write here or read from here.
    pub fn memory(&self) -> RemoteMemory {
        self.exposed.as_ref().map(Exposed::remote).unwrap_or_default()
    }

    /// Waits for the connection to begin or end.
    pub fn connection_event(&mut self, time_limit: Duration) -> Result<ConnEvent> {
        loop {
            match self.queue.wait(Some(time_limit)).map_err(|error| explain(error, time_limit))? {
                Event::Connection(event) => return Ok(event),
                // The peer's first message can overtake the event that the connection is ready.
                Event::Completion(mut done) if done.result.is_ok() => self.complete(&mut done)?,
                _ => {}
            }
        }
    }

    /// Readies the buffers and the exposed memory for a phase. No request is in flight afterwards.
    pub fn prepare(&mut self, phase: Phase) -> Result<()> {
        self.drain()?;
        let size = self.case.size as usize;
        let is_stamped = self.case.same_bytes && phase != Phase::Verifying;
        self.changing = if is_stamped { size.saturating_sub(STAMP_LEN) } else { 0 };
        (self.fixed, self.window_start) = (self.fixed.wrapping_add(1), self.next_in);
        self.idle.iter_mut().for_each(|buffer| pattern::fill(buffer, self.fixed));
        if self.case.uses_slots() {
            return self.prepare_slots();
        }
        if let (Operation::Read, Some(exposed)) = (self.case.operation, &self.exposed) {
            pattern::fill(&mut self.scratch, self.fixed);
            exposed.write(0, &self.scratch)?;
        }
        Ok(())
    }

    /// Sends the next message.
    #[inline(always)]
    pub fn send(&mut self) -> Result<()> {
        let buffer = self.next_message()?;
        self.endpoint.post_send(buffer, 0)?;
        while self.request_queue.is_some() && self.idle.is_empty() {
            self.step_requests()?;
        }
        Ok(())
    }

    /// Writes the next message.
    #[inline(always)]
    pub fn write(&mut self) -> Result<()> {
        let buffer = self.next_message()?;
        self.endpoint.post_write(buffer, self.peer_memory, 0)?;
        // Done now, this does not delay the next answer.
        while self.idle.is_empty() {
            self.step_requests()?;
        }
        Ok(())
    }

    /// Writes the phase's one message again.
    #[inline]
    pub fn write_fixed(&mut self) -> Result<()> {
        let buffer = self.take_buffer()?;
        Ok(self.endpoint.post_write(buffer, self.peer_memory, 0)?)
    }

    /// Reads the phase's one message, into a buffer that does not hold it.
    #[inline]
    pub fn read(&mut self) -> Result<()> {
        let mut buffer = self.take_buffer()?;
        pattern::fill(&mut buffer[self.changing..], !self.fixed);
        Ok(self.endpoint.post_read(buffer, self.peer_memory, 0)?)
    }

    /// Waits for the peer's next send. Returns false if the phase ends instead.
    #[inline(always)]
    pub fn await_send(&mut self) -> Result<bool> {
        while self.spent.is_none() && self.marks == 0 {
            self.step()?;
        }
        Ok(self.spent.is_some())
    }

    /// Posts the receive that the last send used.
    #[inline(always)]
    pub fn repost(&mut self) -> Result<()> {
        if let Some(buffer) = self.spent.take() {
            self.endpoint.post_recv(buffer, 0)?;
        }
        Ok(())
    }

    /// Whether a whole window of sends has arrived. If so, the next begins.
    pub fn take_window(&mut self) -> bool {
        let is_whole = self.next_in.wrapping_sub(self.window_start) == u64::from(self.case.window);
        if is_whole {
            self.window_start = self.next_in;
        }
        is_whole
    }

    /// Spins until the last byte of the peer's next write lands. Returns false if the phase ends instead.
    #[inline(always)]
    pub fn await_write(&mut self) -> Result<bool> {
        let (last, expected) = (self.case.size as usize - 1, pattern::last_byte(self.next_in));
        let word_of = |byte| u64::from_le(u64::from(byte) << (last % 8 * 8));
        let (mask, expected) = (word_of(u8::MAX), word_of(expected));
        while self.marks == 0 {
            let exposed = self.exposed()?;
            for _ in 0..LOOKS_PER_POLL {
                let word = exposed.load(last & !7)?;
                if word & mask == expected {
                    self.spinner.found_something();
                    let number = advance(&mut self.next_in);
                    if self.changing.is_multiple_of(8) && last - self.changing == 7 {
                        return pattern::check(&word.to_ne_bytes(), number).map(|()| true);
                    }
                    return self.check_exposed(self.changing, number).map(|()| true);
                }
            }
            self.poll(false)?;
        }
        Ok(false)
    }

    /// Checks every byte that streamed writes have left here.
    pub fn check_fixed(&mut self) -> Result<()> {
        self.check_exposed(0, self.fixed)
    }

    /// Waits until no request is in flight.
    #[inline]
    pub fn drain(&mut self) -> Result<()> {
        while self.in_flight > 0 {
            self.step_requests()?;
        }
        Ok(())
    }

    /// Sends an empty message, after all that is in flight.
    pub fn mark(&mut self) -> Result<()> {
        self.drain()?;
        self.in_flight += 1;
        Ok(self.endpoint.post_send(Buffers::none(), 0)?)
    }

    /// Waits for the peer's empty message.
    pub fn await_mark(&mut self) -> Result<()> {
        while self.marks == 0 {
            self.step()?;
        }
        self.marks -= 1;
        Ok(())
    }

    #[inline(always)]
    fn take_buffer(&mut self) -> Result<Buffer> {
        loop {
            if let Some(buffer) = self.idle.pop() {
                self.in_flight += 1;
                return Ok(buffer);
            }
            self.step_requests()?;
        }
    }

    #[inline(always)]
    fn next_message(&mut self) -> Result<Buffer> {
        let mut buffer = self.take_buffer()?;
        pattern::fill(&mut buffer[self.changing..], advance(&mut self.next_out));
        Ok(buffer)
    }

    #[inline]
    fn exposed(&self) -> Result<&Exposed> {
        self.exposed.as_ref().ok_or_else(|| anyhow!("this side takes no writes"))
    }

    #[inline]
    fn check_exposed(&mut self, from: usize, number: u64) -> Result<()> {
        if let Some(exposed) = &self.exposed {
            exposed.read(from, &mut self.scratch[from..])?;
        }
        pattern::check(&self.scratch[from..], number)
    }

    /// Acts on one event, if there is one or if this side waits.
    #[inline(always)]
    fn step(&mut self) -> Result<()> {
        self.step_on(false)
    }

    /// The same, on the queue where requests complete.
    #[inline(always)]
    fn step_requests(&mut self) -> Result<()> {
        self.step_on(true)
    }

    #[inline(always)]
    fn step_on(&mut self, of_requests: bool) -> Result<()> {
        match self.case {
            Case { waits: true, .. } => self.wait(of_requests),
            Case { mode: Mode::Bandwidth, .. } => self.poll_many(),
            _ => self.poll(of_requests),
        }
    }

    #[inline(always)]
    fn queue(&self, of_requests: bool) -> &EventQueue {
        self.request_queue.as_ref().filter(|_| of_requests).unwrap_or(&self.queue)
    }

    fn wait(&mut self, of_requests: bool) -> Result<()> {
        let event = self.queue(of_requests).wait(self.time_limit);
        self.handle(&mut event.map_err(|error| explain(error, self.time_limit.unwrap_or_default()))?)
    }

    #[inline(always)]
    fn poll(&mut self, of_requests: bool) -> Result<()> {
        // The event is used where it lies, since moving one costs as much as handling it.
        match &mut self.queue(of_requests).try_next() {
            Ok(Some(event)) => {
                self.spinner.found_something();
                self.handle(event)
            }
            Ok(None) => self.found_nothing(),
            Err(error) => Err(anyhow!("{error}")),
        }
    }

    /// A stream has only one queue.
    #[inline(never)]
    fn poll_many(&mut self) -> Result<()> {
        self.queue.try_next_many(&mut self.batch)?;
        if self.batch.is_empty() {
            return self.found_nothing();
        }
        self.spinner.found_something();
        let mut batch = std::mem::take(&mut self.batch);
        let mut events = batch.iter_mut();
        while let Some(event) = events.next() {
            if let Event::Completion(Completion { op, result: Err(status), .. }) = *event {
                return Err(self.failure(op, status, events.as_slice()));
            }
            self.handle(event)?;
        }
        batch.clear();
        self.batch = batch;
        Ok(())
    }

    #[inline(always)]
    fn found_nothing(&mut self) -> Result<()> {
        let patient = self.spinner.found_nothing();
        if patient { Ok(()) } else { Err(explain(udapl::Error::TimedOut, self.time_limit.unwrap_or_default())) }
    }

    #[inline(always)]
    fn handle(&mut self, event: &mut Event) -> Result<()> {
        match event {
            Event::Completion(done) => self.complete(done),
            other => Err(unexpected(other)),
        }
    }

    #[inline(always)]
    fn complete(&mut self, done: &mut Completion) -> Result<()> {
        if let Err(status) = done.result {
            return Err(self.failure(done.op, status, &[]));
        }
        let buffer = done.buffers.pop();
        match (done.op, buffer) {
            (Op::Receive, Some(buffer)) if done.len == 0 => {
                self.marks += 1;
                self.endpoint.post_recv(buffer, 0)?;
            }
            (Op::Receive, Some(buffer)) if self.case.uses_slots() => {
                self.slots.noticed.push_back(u32::from_be_bytes(buffer[..].try_into()?));
                self.endpoint.post_recv(buffer, 0)?;
            }
            (Op::Send, Some(buffer)) if self.case.uses_slots() && self.in_flight > 0 => {
                self.in_flight -= 1;
                self.slots.idle.push(buffer);
            }
            (Op::Receive, Some(buffer)) => {
                ensure!(done.len == self.case.size as usize, "a message of {} bytes arrived", done.len);
                pattern::check(&buffer[self.changing..], advance(&mut self.next_in))?;
                self.repost()?;
                self.spent = Some(buffer);
            }
            (op, buffer) if op != Op::Receive && self.in_flight > 0 => {
                self.in_flight -= 1;
                if let Some(buffer) = buffer {
                    if op == Op::Read {
                        let number = if self.case.same_bytes { self.fixed } else { advance(&mut self.next_in) };
                        pattern::check(&buffer[self.changing..], number)?;
                    }
                    self.idle.push(buffer);
                }
            }
            (op, _) => bail!("a completion ({op:?}) matches nothing that was posted"),
        }
        Ok(())
    }

    /// A flush is only the effect, so this looks for the cause in the events that follow it: `taken`, then the queue's.
    #[cold]
    fn failure(&self, mut op: Op, mut status: DtoStatus, taken: &[Event]) -> Error {
        let mut taken = taken.iter();
        while status == DtoStatus::Flushed {
            let waited = (taken.len() == 0).then(|| self.queue.wait(Some(Duration::from_secs(1))).ok()).flatten();
            match taken.next().or(waited.as_ref()) {
                Some(Event::Completion(done)) => (op, status) = (done.op, done.result.err().unwrap_or(status)),
                Some(other) => return unexpected(other),
                None => break,
            }
        }
        anyhow!("an operation ({op:?}) failed: {status}")
    }
}

#[cold]
fn explain(error: udapl::Error, time_limit: Duration) -> Error {
    match error {
        udapl::Error::TimedOut => anyhow!("the peer has been silent for {time_limit:?}"),
        other => other.into(),
    }
}

#[inline]
fn advance(number: &mut u64) -> u64 {
    std::mem::replace(number, number.wrapping_add(1))
}

#[cold]
fn unexpected(event: &Event) -> Error {
    match event {
        Event::Connection(ConnEvent { change: ConnChange::Disconnected, cause, .. }) => {
            anyhow!("the other side stopped early, and may have said why ({cause})")
        }
        Event::Connection(ConnEvent { cause, .. }) => anyhow!("the connection failed: {cause}"),
        other => anyhow!("unexpected event: {other:?}"),
    }
}

fn buffers(zone: &Zone, count: u32, len: usize) -> Result<Vec<Buffer>> {
    let pool = zone.pool(count as usize, len)?;
    Ok(std::iter::from_fn(|| pool.take()).collect())
}
