//! What lies between two queue pairs: a pipe in each direction, under a lock that is this connection's alone.

use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Weak};

use locks::{Mutex, MutexGuard};
use soft::{CloseFrame, Down, QueuePair};

use crate::Message;
use crate::link::MockLink;
use crate::pipe::{Mark, Pipe};
use crate::port::Port;
use crate::retry::Retry;

const REAL_TIME_ROOM: usize = 128 << 10;
/// On a test's clock, each wire's room is 2 to one of these powers.
const SEEDED_ROOM_BITS: std::ops::RangeInclusive<u64> = 8..=16;

pub type Pair = QueuePair<MockLink>;

/// Everything here is indexed by side: a side's pipe is the one that it reads.
pub struct Wire {
    ports: [Arc<Port>; 2],
    /// Whether it carries datagrams, which a partition loses and which never break.
    lossy: bool,
    /// Lets a poll that would find nothing skip the lock.
    has_input: [AtomicBool; 2],
    state: Mutex<State>,
}

pub struct State {
    pub pipes: [Pipe; 2],
    pub readers: [Reader; 2],
    pub cut: bool,
    /// Tells one partition's timers from the next's.
    cuts: u64,
}

#[derive(Default)]
pub struct Reader {
    pair: Weak<Pair>,
    pub armed: bool,
    /// A call of `service` is on its way.
    called: bool,
    /// It found no room to write.
    pub starved: bool,
    closed: bool,
}

impl Wire {
    pub fn new(ports: [Arc<Port>; 2], lossy: bool) -> Arc<Self> {
        let network = ports[0].network.clone();
        let room = network.clock.draw(SEEDED_ROOM_BITS).map_or(REAL_TIME_ROOM, |bits| 1 << bits);
        let pipes = [(); 2].map(|()| Pipe::new(room));
        let state = Mutex::new(State { pipes, readers: Default::default(), cut: false, cuts: 0 });
        let wire = Arc::new(Self { ports, lossy, has_input: Default::default(), state });
        network.add_wire(&wire);
        wire.review();
        wire
    }

    /// Makes one side's link.
    pub fn link(self: &Arc<Self>, side: usize, pair: &Arc<Pair>) -> MockLink {
        self.lock().readers[side].pair = Arc::downgrade(pair);
        MockLink::new(self.clone(), side, self.ports[side].clock().draw(0..=1) != Some(0))
    }

    #[inline]
    pub fn lock(&self) -> MutexGuard<'_, State> {
        self.state.lock()
    }

    #[inline]
    pub fn is_real_time(&self) -> bool {
        self.ports[0].clock().is_real()
    }

    pub fn loses_frames(&self, state: &State) -> bool {
        self.lossy && state.cut
    }

    #[inline]
    pub fn has_input(&self, side: usize) -> bool {
        self.has_input[side].load(Ordering::Acquire)
    }

    /// Follows each read: wakes a writer that was waiting for the room.
    pub fn did_read(self: &Arc<Self>, state: &mut State, side: usize, made_room: bool) {
        let pipe = &state.pipes[side];
        if pipe.read == pipe.arrived && !pipe.is_ending() {
            self.has_input[side].store(false, Ordering::Release);
        }
        if made_room && std::mem::take(&mut state.readers[1 - side].starved) {
            self.alert(state, 1 - side, false);
        }
    }

    /// Sets what has been written to a side on its way.
    pub fn flush(self: &Arc<Self>, state: &mut State, side: usize, urgent: bool) {
        let (pipe, port) = (&mut state.pipes[side], &self.ports[side]);
        let (before, written) = (std::mem::replace(&mut pipe.flushed, pipe.written), pipe.written);
        if self.is_real_time() {
            return self.arrive(state, side, written, urgent);
        }
        if before == written {
            return;
        }
        let part = port.clock().draw(before.bytes..=written.bytes).map(|bytes| Mark { bytes, ..written });
        for mark in part.filter(|part| *part != written).into_iter().chain([written]) {
            let wire = self.clone();
            port.soon(move || wire.arrive(&mut wire.lock(), side, mark, false));
        }
    }

    fn arrive(self: &Arc<Self>, state: &mut State, side: usize, mark: Mark, urgent: bool) {
        let pipe = &mut state.pipes[side];
        pipe.due = pipe.due.max(mark);
        if state.cut || pipe.is_cut_off() {
            return;
        }
        if pipe.arrived != pipe.due {
            pipe.arrived = pipe.due;
            self.has_input[side].store(true, Ordering::Release);
        } else if !urgent {
            return;
        }
        let urgent = urgent || pipe.is_ending();
        self.alert(state, side, urgent);
    }

    /// Has a side serviced if it asked to be, or must be. What is urgent depends on how long polls take in real time,
    /// so on a test's clock everything is.
    pub fn alert(self: &Arc<Self>, state: &mut State, side: usize, urgent: bool) {
        let reader = &mut state.readers[side];
        if (reader.armed || urgent || !self.is_real_time()) && !std::mem::replace(&mut reader.called, true) {
            let wire = self.clone();
            self.ports[side].soon(move || {
                let pair = {
                    let reader = &mut wire.lock().readers[side];
                    reader.called = false;
                    reader.pair.upgrade()
                };
                pair.inspect(|pair| pair.service());
            });
        }
    }

    fn bring_down(self: &Arc<Self>, state: &mut State, side: usize, down: Down) {
        if !state.pipes[side].is_cut_off() {
            state.pipes[side].down = Some(down);
            self.has_input[side].store(true, Ordering::Release);
            self.alert(state, side, true);
        }
    }

    fn fall_silent(self: &Arc<Self>, state: &mut State, side: usize) {
        let time = self.ports[side].host.dead_peer_time();
        self.bring_down(state, side, Down::Silent(format!("the peer did not answer for {time:?}").into()));
    }

    /// Ends one side, and tells the other.
    pub fn close(self: &Arc<Self>, side: usize, close_frame: CloseFrame) {
        let mut state = self.lock();
        if !std::mem::replace(&mut state.readers[side].closed, true) {
            self.flush(&mut state, 1 - side, false);
            drop(state);
            self.tell_end(1 - side, Down::Closed(close_frame), Retry::default());
        }
    }

    /// Ends the sides that are on this port, with no close frame and nothing more of what they had written.
    pub fn kill(self: &Arc<Self>, port: &Port) {
        for side in (0..2).filter(|side| self.ports[*side].number == port.number) {
            if !std::mem::replace(&mut self.lock().readers[side].closed, true) {
                self.tell_end(1 - side, Down::Gone, Retry::default());
            }
        }
    }

    /// Tells a side of its peer's end until it has heard. Its own port does that, since the peer's may close.
    fn tell_end(self: &Arc<Self>, side: usize, down: Down, mut retry: Retry) {
        let (from, to, mut state) = (&self.ports[1 - side], &self.ports[side], self.lock());
        if state.readers[side].closed || state.pipes[side].is_ending() {
            return;
        }
        let Some(pause) = retry.next_pause(to.host.dead_peer_time()) else { return self.fall_silent(&mut state, side) };
        drop(state);
        let (wire, cause) = (self.clone(), down.clone());
        let arrive = move || wire.bring_down(&mut wire.lock(), side, cause.clone());
        if self.lossy {
            // A route is no connection of the consumer's, so its end must not use up a test's planned mishap.
            return to.soon(arrive);
        }
        to.network.send(from, to, Message::Disconnect, arrive);
        let wire = Arc::downgrade(self);
        to.after(pause, move || wire.upgrade().map_or((), |wire| wire.tell_end(side, down, retry)));
    }

    /// Follows a change in who can reach whom.
    pub fn review(self: &Arc<Self>) {
        let state = &mut *self.lock();
        let cut = !self.ports[0].network.reaches(&self.ports[0], &self.ports[1]);
        if std::mem::replace(&mut state.cut, cut) == cut {
            return;
        }
        state.cuts += 1;
        for (side, port) in self.ports.iter().enumerate() {
            if !cut {
                self.arrive(state, side, Mark::default(), false);
            } else if !self.lossy {
                let (wire, cuts) = (Arc::downgrade(self), state.cuts);
                port.after(port.host.dead_peer_time(), move || {
                    let Some(wire) = wire.upgrade() else { return };
                    let state = &mut *wire.lock();
                    if state.cuts == cuts {
                        wire.fall_silent(state, side);
                    }
                });
            }
        }
    }
}
