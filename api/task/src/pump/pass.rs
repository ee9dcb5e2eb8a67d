//! Running the pump: events in, receives and requests out, and then the wake-ups.

use std::sync::Arc;
use std::task::{Context, Poll, Waker};
use std::time::{Duration, Instant};

use dat_core::provider::fork;
use dat_core::{Buffers, Completion, EpState, Event, Op, RecvRequest, Work};
use locks::MutexGuard;

use super::Pump;
use crate::marks::{CHUNK, END_MESSAGE, Mark, Phase, WINDOW};
use crate::state::{Ending, NOWHERE, State, Waiting};
use crate::{Connection, Failure};

/// A run leaves the rest to a later one after this many passes, or once it has copied this much.
const RUN_PASSES: usize = 8;
const RUN_BYTES: usize = 256 << 10;
/// A longer request is posted by a thread of its own, since shm and tcp copy inside the post.
pub(super) const LONG_REQUEST: usize = 1 << 20;

pub(super) type Locked<'a> = MutexGuard<'a, State>;

/// What belongs to the thread that is running the pump.
#[derive(Default)]
pub(crate) struct Pass {
    /// Dequeued, and not yet taken in.
    events: Vec<Event>,
    /// The receives that wait for the connection to be accepted.
    deferred: Vec<Event>,
    receives: Vec<RecvRequest>,
    to_wake: Vec<Waker>,
    to_drop: Vec<Buffers>,
    /// Whether the queue has the pump's waker, or is about to call it.
    is_armed: bool,
    /// The bytes that this run has copied, or had the transport copy.
    copied: usize,
    /// Whether this thread was started for a long request.
    may_block: bool,
}

impl Pass {
    /// Sets aside a message that is longer than the window, and all after it. Its buffer is then not allocated, and its
    /// sender gets no more credit, so a stranger has a listener hold no more than a socket would.
    fn defer_long_message(&mut self) {
        let too_long = WINDOW as usize + 1..=Connection::MAX_MESSAGE / CHUNK;
        let mut is_deferring = !self.deferred.is_empty();
        self.deferred.extend(self.events.extract_if(.., |event| {
            let Event::Completion(done) = event else { return false };
            is_deferring |= matches!(Mark::of(done), Some(Mark::Long(chunks)) if too_long.contains(&(chunks as usize)));
            is_deferring && done.result.is_ok() && matches!(done.op, Op::Receive | Op::ReceiveImmediate)
        }));
    }

    /// A sender that has gone never had the credit to finish that message.
    #[cold]
    fn end_deferral(&mut self, has_ended: bool) {
        if has_ended {
            self.deferred.clear();
        }
        self.events.splice(..0, self.deferred.drain(..));
    }
}

impl Pump {
    pub fn run(&self) {
        self.run_locked(self.state.lock());
    }

    pub fn note_accepted(&self) {
        let mut state = self.state.lock();
        state.is_unaccepted = false;
        self.run_locked(state);
    }

    pub fn run_locked(&self, state: Locked<'_>) {
        drop(self.run_and_lock(state));
    }

    /// If another thread is running it, that one makes a further pass instead.
    pub(super) fn run_and_lock<'a>(&'a self, mut state: Locked<'a>) -> Locked<'a> {
        state.again = true;
        match state.pass.take() {
            Some(pass) => self.run_with(state, pass),
            None => state,
        }
    }

    fn run_with<'a>(&'a self, mut state: Locked<'a>, mut pass: Box<Pass>) -> Locked<'a> {
        let mut passes = 0;
        pass.copied = 0;
        while state.again && (pass.may_block || !self.is_real || (passes < RUN_PASSES && pass.copied < RUN_BYTES)) {
            state.again = false;
            state = self.make_pass(state, &mut pass);
            passes += 1;
        }
        let needs_thread = !std::mem::take(&mut pass.may_block) && self.has_long_request(&state);
        // While tasks poll, their next call goes on, or else the watchdog.
        let is_unfinished = state.again && !state.pace.is_polling();
        state.pass = Some(pass);
        if needs_thread {
            MutexGuard::unlocked(&mut state, || self.start_thread());
        } else if is_unfinished {
            MutexGuard::unlocked(&mut state, || self.after(Duration::ZERO, Self::run));
        }
        self.limit_wait_for_end(&mut state);
        if state.may_disconnect() && state.lingering.take().is_some() {
            // The consumer may have kept a clone of the endpoint, so dropping this one is not enough.
            MutexGuard::unlocked(&mut state, || self.disconnect());
        }
        state
    }

    fn has_long_request(&self, state: &State) -> bool {
        self.is_real && state.next_len() > LONG_REQUEST && state.may_post(self.shape.max_requests)
    }

    /// The thread has the pump from the start, so that no task waits for a lock that the copy is made under.
    fn start_thread(&self) {
        let mut state = self.state.lock();
        let (Some(pump), Some(mut pass)) = (self.this.upgrade(), state.pass.take()) else { return };
        (state.again, pass.may_block) = (true, true);
        state.pace.stop_polling();
        drop(state);
        let job = Arc::new(locks::Mutex::new(Some((pump, pass))));
        let run = move || job.lock().take().map_or((), |(pump, pass)| drop(pump.run_with(pump.state.lock(), pass)));
        if let Err(error) = fork::spawn("udapl-copy", run.clone()) {
            log::warn!("copying a long request in the caller's thread, as no other can be started: {error}");
            run();
        }
    }

    fn make_pass<'a>(&'a self, mut state: Locked<'a>, pass: &mut Pass) -> Locked<'a> {
        let (is_polling, awaits_ending) = (state.pace.is_polling(), state.awaits_ending());
        pass.is_armed &= !std::mem::take(&mut state.is_woken);
        // An armed queue calls when it has events. An answer leaves first, since its message was only just found.
        let is_answer = !state.pace.has_posted && state.may_post(self.shape.max_requests);
        let may_skip = if is_polling { !pass.is_armed && is_answer } else { pass.is_armed };
        let is_in_long = state.inbound.is_in_long();
        let (is_unaccepted, has_ended) = (state.is_unaccepted, state.ending.is_some());
        drop(state);
        if !pass.deferred.is_empty() && (has_ended || !is_unaccepted) {
            pass.end_deferral(has_ended);
        }
        // A disconnect posts its event before its state can be read, and a fault of the device posts none.
        let is_disconnected = awaits_ending && self.endpoint.state() == EpState::Disconnected;
        let found = match may_skip && !awaits_ending && pass.events.is_empty() {
            true => Ok(false),
            false => self.read_events(pass, is_polling),
        };
        if is_unaccepted {
            pass.defer_long_message();
        }
        let bytes =
            pass.events.iter().map(|event| if let Event::Completion(done) = event { done.len } else { 0 }).sum();
        let (count, fault) = self.prepare_events(pass, is_in_long);

        let mut state = self.state.lock();
        pass.events.drain(..count).for_each(|event| state.take_in(event));
        fault.into_iter().for_each(|cause| state.lose(cause));
        match found {
            Ok(false) if is_disconnected => state.end(Ending::broken("the device failed the endpoint".into())),
            Ok(false) => {}
            Ok(true) => {
                state.pace.note_events(Instant::now(), bytes);
                state.again |= !pass.events.is_empty();
            }
            Err(_) if !pass.events.is_empty() => state.again = true,
            Err(error) => state.lose_queue(Ending::broken(error.to_string())),
        }
        state.again |= state.awaits_ending() && (!awaits_ending || is_disconnected);
        state.make_room();
        // A buffer that the last step has finished with can be posted again at once.
        self.release(&mut state, pass);
        self.post_receives(&mut state, pass);
        self.post_requests(&mut state, pass);
        self.signal_loss(&mut state);
        self.release(&mut state, pass);
        state
    }

    /// Returns whether there are events. Unless tasks are polling, it leaves the queue armed.
    fn read_events(&self, pass: &mut Pass, is_polling: bool) -> dat_core::Result<bool> {
        if std::mem::take(&mut pass.is_armed) && is_polling {
            self.queue.forget_task(&self.waker);
        }
        if is_polling && pass.events.is_empty() {
            self.queue.try_next_many(&mut pass.events)?;
        }
        // This ends, since nothing is posted meanwhile.
        while !is_polling && !pass.is_armed {
            match self.queue.poll_next(&mut Context::from_waker(&self.waker)) {
                Poll::Ready(event) => pass.events.push(event?),
                Poll::Pending => pass.is_armed = true,
            }
        }
        Ok(!pass.events.is_empty())
    }

    /// Gives each long message's mark the buffer for that message. Returns how many events to take in now, and why the
    /// next cannot be, if it is discarded.
    fn prepare_events(&self, pass: &mut Pass, mut is_in_long: bool) -> (usize, Option<String>) {
        let mut has_allocated = false;
        for index in 0..pass.events.len() {
            let Event::Completion(done) = &mut pass.events[index] else { continue };
            if !self.has_immediate_data && done.op == Op::Receive && is_end_message(done) {
                (done.op, done.len, done.immediate) = (Op::ReceiveImmediate, 0, Some(Mark::End.immediate()));
            }
            if let Some(Mark::Long(chunks)) = Mark::of(done).filter(|_| self.is_named) {
                // The first must pass the state's checks before a peer can have more memory allocated.
                if std::mem::replace(&mut has_allocated, true) {
                    return (index, None);
                }
                if let Err(cause) = self.allocate_long(done, chunks as usize) {
                    pass.events.remove(index);
                    return (index, Some(cause));
                }
                is_in_long = true;
            }
            // Only a long message is copied on arrival.
            pass.copied += if is_in_long && done.op == Op::Receive { done.len } else { 0 };
            if pass.copied >= RUN_BYTES {
                return (index + 1, None);
            }
        }
        (pass.events.len(), None)
    }

    fn allocate_long(&self, mark: &mut Completion, chunks: usize) -> Result<(), String> {
        let len = chunks * CHUNK;
        if !(2 * CHUNK..=Connection::MAX_MESSAGE).contains(&len) {
            return Err(format!("the peer broke the protocol: it announced a message of {chunks} chunks"));
        }
        let buffer = self.zone.buffer(len).and_then(|mut buffer| buffer.set_len(0).map(|()| buffer));
        mark.buffers = buffer.map_err(|error| format!("cannot receive a message of {len} bytes: {error}"))?.into();
        Ok(())
    }

    /// Drops the buffers and wakes the tasks that the state has set aside.
    fn release(&self, state: &mut Locked<'_>, pass: &mut Pass) {
        if state.to_drop.is_empty() && state.to_wake.is_empty() {
            return;
        }
        std::mem::swap(&mut state.to_drop, &mut pass.to_drop);
        std::mem::swap(&mut state.to_wake, &mut pass.to_wake);
        MutexGuard::unlocked(state, || {
            pass.to_drop.clear();
            pass.to_wake.drain(..).for_each(crate::waiters::wake);
        });
    }

    fn post_receives(&self, state: &mut Locked<'_>, pass: &mut Pass) {
        if state.is_over || state.ending.is_some() {
            return;
        }
        let mut posted = Ok(());
        if state.inbound.pool.is_none() && state.inbound.phase == Phase::Stream && self.pool.is_some() {
            posted = MutexGuard::unlocked(state, || self.use_chunks());
        }
        state.inbound.plan_receives(&mut pass.receives);
        if !pass.receives.is_empty() {
            posted = MutexGuard::unlocked(state, || {
                self.endpoint.post_recv_list(&mut pass.receives).inspect_err(|_| pass.receives.clear())
            });
        } else if state.inbound.receives_posted == 0 && self.posts_messages(state) {
            // The consumer's next `recv` tries again, and gives the error.
            MutexGuard::unlocked(state, || drop(self.replenish()));
        } else if state.inbound.is_discarding {
            MutexGuard::unlocked(state, || self.receive_for_nobody());
        }
        if let Err(error) = posted {
            state.lose(format!("cannot post receives: {error}"));
        }
    }

    fn post_requests(&self, state: &mut Locked<'_>, pass: &mut Pass) {
        while let Some(mark) = state.next_mark(self.shape.max_requests) {
            self.post(state, mark);
        }
        while pass.may_block || !self.has_long_request(state) {
            if pass.copied >= RUN_BYTES && !pass.may_block && self.is_real {
                state.again |= state.may_post(self.shape.max_requests);
                return;
            }
            let Some(request) = state.next_to_post(self.shape.max_requests) else { return };
            pass.copied += request.len();
            state.pace.note_post();
            self.post(state, request);
        }
    }

    fn post(&self, state: &mut Locked<'_>, Waiting { ticket, work, buffers, flags, is_counted, .. }: Waiting) {
        let is_end_message = !self.has_immediate_data && work == Mark::End.work();
        if is_end_message {
            state.requests.replace_buffers(1, END_MESSAGE.len());
        }
        let posted = MutexGuard::unlocked(state, || {
            let (work, buffers) = if is_end_message { (Work::Send, self.end_message()?) } else { (work, buffers) };
            Ok(self.endpoint.post(work, buffers, ticket.slot as u64, flags)?)
        });
        if let Err(refused) = posted {
            state.refused(refused, is_counted);
        }
    }

    fn end_message(&self) -> Result<Buffers, Failure> {
        let made = self.zone.buffer_from(END_MESSAGE);
        made.map(Buffers::from).map_err(|why| Failure { why: why.into(), buffers: Buffers::none() })
    }

    /// Ends the connection after a loss, once the requests ahead of the lost one have finished.
    ///
    /// A write that the peer must refuse tells it more than a disconnect would, and gives it no message that the consumer
    /// did not send.
    fn signal_loss(&self, state: &mut Locked<'_>) {
        if state.loss.is_none() || state.ending.is_some() || !state.is_drained() {
            return;
        }
        let was_tried = std::mem::replace(&mut state.loss_is_signalled, true);
        match (!was_tried).then(|| MutexGuard::unlocked(state, || self.buffer(1))) {
            Some(Ok(byte)) => state.enqueue_at_front(Work::Write(NOWHERE), byte.into()),
            _ => MutexGuard::unlocked(state, || self.disconnect()),
        }
        state.again = true;
    }
}

fn is_end_message(done: &Completion) -> bool {
    done.result.is_ok() && matches!(&*done.buffers, [buffer] if **buffer == *END_MESSAGE)
}
