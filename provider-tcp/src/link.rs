//! Frames over a socket: who is woken for them, and whether the peer is still there.

use std::ops::Range;
use std::sync::Arc;
use std::time::{Duration, Instant};

use mio::Interest;
use soft::sockets::ReactorHandle;
use soft::{CloseFrame, Down, Frame, Kind, Link, Liveness, PendingAccess, Spans};

use crate::batching::{Batching, Turn};
use crate::inbound::Inbound;
use crate::linger::ClosingSocket;
use crate::outbound::Outbound;
use crate::stream::Stream;
use crate::watching::{Watch, Watching};
use crate::wire::{PIECE_LEN, Record};

/// How long a message with no receive stays in the socket. The socket's end and the peer's pings are behind it.
const HOLD_TIME: Duration = Duration::from_millis(20);
/// The payload after which a turn writes no more, so that a fast peer cannot keep it from reading.
const TURN_PAYLOAD: usize = 4 << 20;

pub struct TcpLink {
    stream: Stream,
    inbound: Inbound,
    outbound: Outbound,
    handle: ReactorHandle,
    batching: Batching,
    turn: Turn,
    armed: bool,
    watching: Watching,
    /// The last frame to begin arriving may need an acknowledgement, a response or an RNR NAK.
    in_request: bool,
    /// The queue pair has more to write than was taken.
    refused: bool,
    /// When the message that has no receive must be given up, and when the thread will next come to see.
    hold_until: Option<Instant>,
    hold_alarm: Option<Instant>,
    liveness: Liveness,
    dead_peer_time: Duration,
    /// The peer has closed or failed, so it needs no close frame.
    is_down: bool,
}

impl TcpLink {
    pub fn new(
        stream: Stream,
        inbound: Inbound,
        outbound: Outbound,
        handle: ReactorHandle,
        dead_peer_time: Duration,
    ) -> Self {
        Self {
            stream,
            inbound,
            outbound,
            handle,
            batching: Batching::default(),
            turn: Turn::default(),
            armed: false,
            watching: Watching::default(),
            in_request: false,
            refused: false,
            hold_until: None,
            hold_alarm: None,
            liveness: Liveness::new(dead_peer_time),
            dead_peer_time,
            is_down: false,
        }
    }

    #[inline]
    fn look<T>(&mut self, read: impl FnOnce(&mut Inbound, &mut Stream) -> Result<T, Down>) -> Result<T, Down> {
        self.turn.looked = true;
        read(&mut self.inbound, &mut self.stream).inspect_err(|_| self.is_down = true)
    }

    /// Writes more of a payload, of which `done` bytes have been taken just now. Returns the new `done`.
    #[inline]
    fn write_rest(&mut self, payload: Spans<'_>, mut done: usize) -> usize {
        while done < payload.len() && self.turn.payload + done < TURN_PAYLOAD {
            // SAFETY: spans are valid during the call that they are passed to, and these are the rest of the payload.
            match unsafe { self.outbound.resume(&mut self.stream, payload.after(done).pieces()) } {
                0 => break,
                taken => done += taken,
            }
        }
        self.turn.payload += done;
        self.refused = done < payload.len();
        done
    }

    /// With no room for it, other bytes are on their way, and they show life as well.
    fn heartbeat(&mut self, record: &Record) {
        if self.outbound.has_room() {
            self.outbound.append(record);
        }
    }

    #[inline]
    fn note_input(&mut self) {
        self.turn.took_input = true;
        self.turn.took_request |= self.in_request;
        self.turn.unanswered |= self.in_request;
    }

    /// Makes sure of another turn: by the socket's events if the link is fully watched, and by watchdog checks if it is unarmed.
    #[inline]
    fn arrange_next_turn(&mut self, turn: Turn, sent: bool) {
        let cut_short = std::mem::take(&mut self.inbound.cut_short);
        let (registry, token) = (self.handle.registry(), self.handle.token());
        let watch = self.watching.end_turn(turn, sent, self.armed);
        if self.watching.needs_watchdog() {
            self.handle.start_watchdog();
        }
        match watch {
            Watch::Full => {}
            Watch::Fading => return,
            Watch::Off => return self.stream.watch(registry, token, None),
        }
        let wants_room = self.refused || self.stream.is_congested();
        let interest = if wants_room { Interest::READABLE | Interest::WRITABLE } else { Interest::READABLE };
        self.stream.watch(registry, token, Some(interest));
        // A poll puts off acknowledging and refusing. It has taken the input that would have woken the thread.
        let put_off = turn.unanswered && !turn.serviced;
        if put_off || cut_short || self.stream.has_failed() || (self.refused && turn.payload >= TURN_PAYLOAD) {
            self.handle.recall();
        }
        // Most connections are idle most of the time, and those are armed.
        if self.armed {
            self.inbound.shrink();
            self.outbound.shrink();
        }
    }
}

impl Link for TcpLink {
    const HAS_WATCHDOG: bool = true;
    /// So many reads of a page fill a link of 100 Gb/s whose round trip takes a millisecond.
    const MAX_READS: u32 = 4096;
    /// A shorter payload is copied faster than the kernel takes one more vector. A longer one would leave too much to be
    /// copied when the socket takes only its start.
    const LISTED_LENS: Range<u32> = 2048..2 * PIECE_LEN as u32 + 1;

    #[inline]
    fn begin(&mut self, frame: &Frame, payload: Spans<'_>, _lasting: bool) -> Option<usize> {
        self.turn.unanswered = false;
        if frame.kind == Kind::Ack {
            self.batching.keep_ack(frame.ack);
            return Some(0);
        }
        self.refused = true;
        if self.turn.payload >= TURN_PAYLOAD {
            return None;
        }
        // SAFETY: spans are valid during the call that they are passed to, and these are the frame's payload.
        let done = unsafe { self.outbound.begin(&mut self.stream, frame, payload.pieces()) }?;
        self.batching.forget_ack();
        self.turn.wrote = true;
        self.turn.answered |= frame.kind == Kind::Response;
        Some(self.write_rest(payload, done))
    }

    fn begin_list(&mut self, list: &[(Frame, Spans<'_>)]) -> usize {
        if list.is_empty() || self.turn.payload >= TURN_PAYLOAD {
            return 0;
        }
        let frames = list.iter().map_while(|(frame, payload)| Some((*frame, payload.pieces().next()?.0.cast_const())));
        // SAFETY: spans are valid during the call that they are passed to, and each of these is a contiguous payload.
        let taken = &list[..unsafe { self.outbound.begin_list(&mut self.stream, frames) }];
        if let Some((frame, _)) = taken.first() {
            self.batching.forget_ack();
            (self.turn.unanswered, self.turn.wrote, self.refused) = (false, true, false);
            self.turn.answered |= frame.kind == Kind::Response;
            self.turn.payload += taken.iter().map(|(_, payload)| payload.len()).sum::<usize>();
        }
        taken.len()
    }

    fn resume(&mut self, payload: Spans<'_>) -> usize {
        let taken = self.write_rest(payload, 0);
        // No ping can be sent in mid-frame. A dead peer would soon leave no room, so headway shows life.
        self.stream.heard |= taken > 0;
        taken
    }

    /// Nothing can hurry the peer: it is polling, or its thread is watching the socket, or its watchdog is near.
    #[inline]
    fn flush(&mut self, _urgent: bool) {
        let turn = std::mem::take(&mut self.turn);
        if let Some(ack) = self.batching.due_ack(turn, self.armed || self.watching.is_full())
            && (self.outbound.has_room() || self.outbound.push(&mut self.stream))
        {
            self.outbound.append(&Record::Frame(Frame { ack, ..Frame::new(Kind::Ack, 0) }));
            self.batching.forget_ack();
        }
        if std::mem::take(&mut self.inbound.pinged) {
            self.heartbeat(&Record::Pong);
        }
        let sent = turn.wrote || turn.payload > 0 || (turn.checked && !self.outbound.is_empty());
        if !self.batching.may_wait(turn) {
            self.outbound.push(&mut self.stream);
        }
        self.arrange_next_turn(turn, sent);
        self.stream.begin_turn();
    }

    #[inline]
    fn next(&mut self) -> Result<Option<Frame>, Down> {
        self.hold_until = None;
        let frame = self.look(Inbound::next)?;
        if let Some(frame) = &frame {
            self.in_request = !matches!(frame.kind, Kind::Ack | Kind::Response);
            self.note_input();
        }
        Ok(frame)
    }

    #[inline]
    fn read(&mut self, into: Spans<'_>) -> Result<usize, Down> {
        // SAFETY: these spans were given to be filled, are not empty, and are no longer than the rest of the payload.
        let count = self.look(|inbound, stream| unsafe { inbound.read(stream, into.pieces(), into.len()) })?;
        if count > 0 {
            self.note_input();
        }
        Ok(count)
    }

    fn skip(&mut self, len: usize) -> Result<usize, Down> {
        self.look(|inbound, stream| inbound.skip(stream, len))
    }

    /// A receiver that is only a little behind pushes back through TCP, and nothing is sent twice.
    fn can_hold(&mut self) -> bool {
        self.turn.looked = true;
        let now = Instant::now();
        let until = *self.hold_until.get_or_insert(now + HOLD_TIME.min(self.liveness.tick_period()));
        let holds = now < until && !self.stream.has_failed();
        if holds && self.hold_alarm.is_none_or(|alarm| alarm <= now) {
            self.hold_alarm = Some(until);
            self.handle.recall_at(until);
        }
        holds
    }

    fn set_armed(&mut self, armed: bool) {
        (self.armed, self.stream.stops_early) = (armed, !armed);
        self.turn.checked |= armed && self.handle.is_watchdog_check();
        self.stream.begin_turn();
    }

    fn recall(&mut self) {
        self.handle.recall();
    }

    fn woken(&mut self) {
        self.set_armed(false);
        (self.turn.serviced, self.refused) = (true, false);
    }

    fn tick(&mut self, _now: Instant) -> bool {
        let outcome = self.liveness.tick(std::mem::take(&mut self.stream.heard));
        if outcome == Ok(true) {
            self.heartbeat(&Record::Ping);
            self.flush(false);
        }
        self.stream.verdict = outcome.err();
        self.stream.verdict.is_some()
    }

    fn close(&mut self, close_frame: CloseFrame) -> Option<Arc<dyn PendingAccess>> {
        if self.is_down {
            self.stream.abandon().iter_mut().for_each(|socket| self.handle.close(&mut socket.0));
        } else {
            self.outbound.append(&Record::Close(close_frame));
            let rest = ClosingSocket::new(self.stream.detach(), std::mem::take(&mut self.outbound));
            self.handle.linger(Box::new(rest), Instant::now() + self.dead_peer_time);
        }
        None
    }
}
