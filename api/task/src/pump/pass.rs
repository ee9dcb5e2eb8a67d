//! Running the pump: events in, receives and requests out, and then the wake-ups.

use std::sync::Arc;
use std::task::{Context, Poll, Waker};
use std::time::Duration;

use dat_core::provider::fork;
use dat_core::{Buffers, Completion, EpState, Event, Op, RecvRequest};

use super::{Locked, Pump};
use crate::protocol::frame::resize;
use crate::protocol::{COOKIE, Ending, Pools, Post, State};

/// A run leaves the rest to a later one after this many passes, or once it has posted this much.
const RUN_PASSES: usize = 8;
const RUN_BYTES: usize = 512 << 10;
/// A longer read or write is posted by a thread of its own, since shm and tcp copy inside the post.
const LONG_TRANSFER: usize = 1 << 20;
const TRIM_PERIOD: Duration = Duration::from_millis(500);

/// What belongs to the thread that is running the pump.
#[derive(Default)]
pub(super) struct Pass {
    /// Dequeued, and not yet taken in.
    events: Vec<Event>,
    receives: Vec<RecvRequest>,
    to_wake: Vec<Waker>,
    to_drop: Vec<Buffers>,
    /// Whether the queue has the pump's waker, or is about to call it.
    is_armed: bool,
    posted_bytes: usize,
    /// Whether this thread was started for a long transfer, or cannot hold up a task for some other reason.
    may_block: bool,
}

impl Pass {
    pub fn new(events: Vec<Event>) -> Box<Self> {
        Box::new(Self { events, ..Self::default() })
    }

    fn may_post(&self) -> bool {
        self.may_block || self.posted_bytes < RUN_BYTES
    }
}

impl Pump {
    pub fn run(&self) {
        self.run_locked(self.lock());
    }

    pub fn run_locked(&self, state: Locked<'_>) {
        drop(self.run_and_lock(state));
    }

    /// If another thread is running it, that one makes a further pass instead.
    pub(super) fn run_and_lock<'a>(&'a self, mut state: Locked<'a>) -> Locked<'a> {
        state.again = true;
        match state.pass.take() {
            Some(pass) => self.run_with(state, pass, !self.is_real),
            None => state,
        }
    }

    fn run_with<'a>(&'a self, mut state: Locked<'a>, mut pass: Box<Pass>, may_block: bool) -> Locked<'a> {
        let mut passes = 0;
        pass.posted_bytes = 0;
        pass.may_block = may_block;
        while state.again && (may_block || (passes < RUN_PASSES && pass.may_post())) {
            state.again = false;
            self.make_pass(&mut state, &mut pass);
            passes += 1;
        }
        if !may_block && state.next_transfer_len() > LONG_TRANSFER {
            state.again = true;
            Locked::unlocked(&mut state, || self.run_in_thread(pass));
            return state;
        }
        state.pass = Some(pass);
        // While it is polled, the next look goes on.
        if state.again && !self.listing.is_polled() {
            Locked::unlocked(&mut state, || self.after(Duration::ZERO, Self::run));
        }
        let needs_trimming = state.inbound.pools.needs_trimming() || state.outbound.pools.needs_trimming();
        if needs_trimming && !std::mem::replace(&mut state.is_trimming, true) {
            Locked::unlocked(&mut state, || self.after(TRIM_PERIOD, Self::trim));
        }
        // The consumer may have kept a clone of the endpoint, so dropping this one would not be enough.
        let lingered = state.has_delivered(u64::MAX).then(|| state.lingering.take()).flatten();
        if lingered.is_some() || state.must_disconnect() {
            Locked::unlocked(&mut state, || self.disconnect());
        }
        state
    }

    /// The thread has the pump from the start, so that no task waits for a lock that the copy is made under.
    fn run_in_thread(&self, pass: Box<Pass>) {
        let job = Arc::new(locks::Mutex::new(self.this.upgrade().zip(Some(pass))));
        let run = move || job.lock().take().map_or((), |(pump, pass)| drop(pump.run_with(pump.lock(), pass, true)));
        if let Err(error) = fork::spawn("udapl-copy", run.clone()) {
            log::warn!("copying a long request in the caller's thread, as no other can be started: {error}");
            run();
        }
    }

    fn trim(&self) {
        let mut state = self.lock();
        let _unused = state.trim();
        state.is_trimming = false;
        self.run_locked(state);
    }

    fn make_pass(&self, state: &mut Locked<'_>, pass: &mut Pass) {
        // An answer leaves before the queue is read, which would only delay it.
        self.post_requests(state, pass);
        pass.is_armed &= !std::mem::take(&mut state.is_woken);
        let (is_polled, awaits_ending) = (self.listing.is_polled(), state.awaits_ending());
        // An armed queue calls when it has events.
        let (is_disconnected, read) = match pass.is_armed && !is_polled && !awaits_ending {
            true => (false, Ok(())),
            // A disconnect posts its event before its state can be read, and a fault of the device posts none.
            false => Locked::unlocked(state, || {
                (awaits_ending && self.endpoint.state() == EpState::Disconnected, self.read_events(pass, is_polled))
            }),
        };
        let had_events = !pass.events.is_empty();
        for event in pass.events.drain(..) {
            match event {
                Event::Completion(done) if matches!(done.op, Op::Receive | Op::ReceiveImmediate) => {
                    self.receive(state, done)
                }
                event => state.take_in(event),
            }
        }
        match read {
            Err(error) => state.lose_queue(Ending::broken(error.to_string())),
            Ok(()) if is_disconnected && !had_events => {
                state.end(Ending::broken("the device failed the endpoint".into()))
            }
            Ok(()) => {}
        }
        state.make_room_to_close();
        // The buffers of frames that have left can be used again at once.
        self.release(state, pass);
        self.post_receives(state, pass);
        self.post_requests(state, pass);
        self.release(state, pass);
        state.again |= state.awaits_ending() && (!awaits_ending || is_disconnected);
    }

    /// Unless the pump is polled, it leaves the queue armed.
    fn read_events(&self, pass: &mut Pass, is_polled: bool) -> dat_core::Result<()> {
        if std::mem::take(&mut pass.is_armed) && is_polled {
            self.queue.forget_task(&self.waker);
        }
        if is_polled {
            return self.queue.try_next_many(&mut pass.events);
        }
        // This ends, since nothing is posted meanwhile.
        while let Poll::Ready(event) = self.queue.poll_next(&mut Context::from_waker(&self.waker)) {
            pass.events.push(event?);
        }
        pass.is_armed = true;
        Ok(())
    }

    fn receive(&self, state: &mut Locked<'_>, mut done: Completion) {
        let Some(frame) = state.open_frame(&mut done) else { return state.to_drop.push(done.buffers) };
        self.supply(state, |state| &mut state.inbound.pools);
        let whole = state.inbound.needs_buffer(frame).map(|len| Locked::unlocked(state, || self.zone.buffer(len)));
        match whole.transpose() {
            Ok(mut whole) => {
                whole.iter_mut().for_each(|whole| resize(whole, 0));
                state.take_frame(frame, done, whole);
            }
            Err(error) => {
                state.to_drop.push(done.buffers);
                state.fault(format!("cannot receive a long message: {error}"));
            }
        }
    }

    /// Allocates one direction's large buffers, if they are wanted.
    fn supply(&self, state: &mut Locked<'_>, pools: fn(&mut State) -> &mut Pools) {
        if let Some((count, len)) = pools(state).missing() {
            let large = Locked::unlocked(state, || {
                self.zone
                    .pool(count, len)
                    .inspect_err(|error| log::info!("a connection goes on with small frames: {error}"))
            });
            pools(state).supply(large.ok());
        }
    }

    /// Drops the buffers and wakes the tasks that the state has set aside.
    fn release(&self, state: &mut Locked<'_>, pass: &mut Pass) {
        let to_notify = std::mem::take(&mut state.to_notify);
        if state.to_drop.is_empty() && state.to_wake.is_empty() && to_notify == [false; 2] {
            return;
        }
        std::mem::swap(&mut state.to_drop, &mut pass.to_drop);
        std::mem::swap(&mut state.to_wake, &mut pass.to_wake);
        Locked::unlocked(state, || {
            pass.to_drop.clear();
            pass.to_wake.drain(..).for_each(crate::signal::wake);
            self.signals.iter().zip(to_notify).filter(|(_, is_due)| *is_due).for_each(|(signal, _)| signal.notify());
        });
    }

    fn post_receives(&self, state: &mut Locked<'_>, pass: &mut Pass) {
        if state.inbound.to_post.is_empty() {
            return;
        }
        std::mem::swap(&mut state.inbound.to_post, &mut pass.receives);
        let is_over = state.is_over;
        let posted = Locked::unlocked(state, || {
            let posted = if is_over { Ok(()) } else { self.endpoint.post_recv_list(&mut pass.receives) };
            pass.receives.clear();
            posted
        });
        if let Err(error) = posted {
            state.fault(format!("cannot post receives: {error}"));
        }
    }

    fn post_requests(&self, state: &mut Locked<'_>, pass: &mut Pass) {
        self.supply(state, |state| &mut state.outbound.pools);
        let longest = if pass.may_block { usize::MAX } else { LONG_TRANSFER };
        while pass.may_post() {
            let Some(Post { work, buffers, flags }) = state.next_post(longest) else { return };
            pass.posted_bytes += buffers.iter().map(|buffer| buffer.len()).sum::<usize>();
            if let Err(refused) = Locked::unlocked(state, || self.endpoint.post(work, buffers, COOKIE, flags)) {
                state.refused(refused.why, refused.buffers);
            }
        }
        state.again = true;
    }
}
