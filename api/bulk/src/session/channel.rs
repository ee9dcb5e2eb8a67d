//! Messages in order and exactly once, over rails that come and go.
//!
//! They form one stream of bytes, which is cut into frames. One rail, the carrier, takes those at a time. Bytes are kept until
//! they are acknowledged, and a new carrier begins with the first that is not. So the receiver never sees a gap, and drops
//! what it has had.

use std::time::{Duration, Instant};

use dat_core::RemoteMemory;
use zerocopy::little_endian::{U32, U64};
use zerocopy::{FromBytes, Immutable, IntoBytes, KnownLayout};

use super::message::Message;
use super::rails::RailState;
use super::{Action, PeerCopy, RailId, Session};

/// The most bytes in a frame.
pub(crate) const FRAME_LEN: usize = 4096;
/// Bytes that nobody waits for are acknowledged after so many, or when the sender asks, which it does after this time.
const UNACKNOWLEDGED: u64 = 256 << 10;
const ACK_DELAY: Duration = Duration::from_millis(20);
/// An emptied buffer that is larger than this is freed.
const KEPT_CAPACITY: usize = 64 << 10;

/// Begins every frame. A rail's first frame has its sender's scratch memory behind it, and the others bytes of the stream.
#[derive(FromBytes, IntoBytes, Immutable, KnownLayout)]
#[repr(C)]
struct Header {
    /// The place in the stream of the bytes that follow.
    offset: U64,
    /// How much of the other side's stream the sender has acted on.
    ack: U64,
    /// How many answers the sender has asked for on this rail, and how many the other side had.
    ping: U32,
    echo: U32,
}

#[derive(Default)]
pub(super) struct Channel {
    /// The stream, from the place `start`.
    outgoing: Vec<u8>,
    start: u64,
    pub acked: u64,
    sent: u64,
    /// The stream is to be sent up to here.
    due: u64,
    /// Something waits for the acknowledgement of the stream up to here.
    awaited: u64,
    /// When the acknowledgement of what has been sent is to be asked for.
    ask_at: Option<Instant>,
    pub carrier: Option<RailId>,

    received: u64,
    /// What the peer has been told of that.
    told: u64,
    /// The start of a message whose end has not come.
    partial: Vec<u8>,
    /// The rail that the peer's messages last came on.
    pub source: Option<RailId>,
}

impl Channel {
    /// Returns the value of `acked` that confirms it.
    #[inline]
    pub fn push(&mut self, message: &Message<'_>) -> u64 {
        self.push_lazily(message);
        self.flush();
        self.due
    }

    /// Has a message leave with the next that is pushed, which saves a frame.
    #[inline]
    pub fn push_lazily(&mut self, message: &Message<'_>) {
        message.encode(&mut self.outgoing);
    }

    #[inline]
    pub fn flush(&mut self) {
        self.due = self.start + self.outgoing.len() as u64;
    }

    /// The same for one whose acknowledgement is waited for.
    pub fn push_awaited(&mut self, message: &Message<'_>) -> u64 {
        self.awaited = self.push(message);
        self.awaited
    }

    pub fn unsent(&self) -> usize {
        (self.due - self.sent) as usize
    }

    pub fn set_carrier(&mut self, carrier: Option<RailId>) {
        if self.carrier != carrier {
            self.carrier = carrier;
            self.sent = self.acked;
        }
    }

    /// Returns whether there are that many bytes.
    fn take_ack(&mut self, ack: u64) -> bool {
        if ack > self.due {
            return false;
        }
        self.acked = self.acked.max(ack);
        self.sent = self.sent.max(self.acked);
        let needless = (self.acked - self.start) as usize;
        if 2 * needless >= self.outgoing.len() {
            self.outgoing.drain(..needless);
            self.start = self.acked;
            trim(&mut self.outgoing);
        }
        true
    }
}

fn trim(buffer: &mut Vec<u8>) {
    if buffer.is_empty() && buffer.capacity() > KEPT_CAPACITY {
        *buffer = Vec::new();
    }
}

impl Session {
    /// Whether the rail at this place has a frame to send, once it has room.
    pub(super) fn owes_frame(&self, place: usize) -> bool {
        let rail = &self.rails[place];
        rail.pings.owes_header() || self.channel.carrier == Some(rail.id) && self.channel.unsent() > 0
    }

    #[inline]
    pub fn has_frame(&self, id: RailId) -> bool {
        self.place_of(id).is_some_and(|place| self.owes_frame(place) && self.rails[place].free_frames > 0)
    }

    /// Writes a rail's next frame, if it has one and has room. Returns its length.
    pub fn fill_frame(&mut self, id: RailId, frame: &mut [u8; FRAME_LEN]) -> Option<usize> {
        let place = self.place_of(id).filter(|place| self.owes_frame(*place))?;
        let (rail, channel) = (&mut self.rails[place], &mut self.channel);
        rail.free_frames = rail.free_frames.checked_sub(1)?;
        let (offset, greeting) = (channel.sent, rail.greeting.take().map(RemoteMemory::to_bytes));
        let payload = match &greeting {
            Some(greeting) => &greeting[..],
            None if channel.carrier == Some(id) => {
                let len = channel.unsent().min(FRAME_LEN - size_of::<Header>());
                channel.sent += len as u64;
                &channel.outgoing[(offset - channel.start) as usize..][..len]
            }
            None => &[],
        };
        let len = size_of::<Header>() + payload.len();
        frame[size_of::<Header>()..len].copy_from_slice(payload);
        channel.told = channel.received;
        let has_bytes = channel.sent > offset;
        if has_bytes && offset < channel.awaited {
            self.ping(place);
        } else if has_bytes && channel.ask_at.is_none() {
            channel.ask_at = Some(self.now + ACK_DELAY);
            self.check_by(self.now + ACK_DELAY);
        }
        let (ping, echo) = self.rails[place].pings.send();
        let header =
            Header { offset: offset.into(), ack: self.channel.received.into(), ping: ping.into(), echo: echo.into() };
        frame[..size_of::<Header>()].copy_from_slice(header.as_bytes());
        self.admit_notifications();
        Some(len)
    }

    /// So many of a rail's frames have left it.
    pub fn handle_frames_sent(&mut self, id: RailId, count: u32) {
        if let Some(place) = self.place_of(id) {
            self.rails[place].free_frames += count;
        }
    }

    /// An acknowledgement shows that the carrier still works, and frees the bytes.
    pub(super) fn check_acknowledgement(&mut self) {
        if self.channel.ask_at.is_some_and(|at| self.is_due(at)) {
            self.channel.ask_at = None;
            let carrier = self.channel.carrier.and_then(|id| self.place_of(id));
            if let Some(place) = carrier.filter(|_| self.channel.sent > self.channel.acked) {
                self.ping(place);
            }
        }
    }

    pub fn handle_frame(&mut self, id: RailId, frame: &[u8]) {
        let Some(place) = self.place_of(id) else { return };
        let Ok((header, payload)) = Header::read_from_prefix(frame) else {
            return self.broke_protocol("a frame is short");
        };
        self.take_pings(place, header.ping.get(), header.echo.get());
        let acked = self.channel.acked;
        if !self.channel.take_ack(header.ack.get()) {
            return self.broke_protocol("it acknowledged bytes that were not sent");
        }
        if self.channel.acked > acked {
            self.extend_close();
        }
        self.confirm_notifications();
        if self.rails[place].state == RailState::Greeting {
            return match RemoteMemory::from_bytes(payload) {
                Ok(scratch) => self.take_greeting(place, scratch),
                Err(_) => self.broke_protocol("a connection began with no greeting"),
            };
        }
        if payload.is_empty() {
            return;
        }
        let Some(known) = self.channel.received.checked_sub(header.offset.get()) else {
            return self.broke_protocol("it left out bytes of its messages");
        };
        let new = payload.get(known as usize..).unwrap_or_default();
        self.channel.source = Some(id);
        self.channel.received += new.len() as u64;
        self.rails[place].pings.owes_ack |= self.channel.received - self.channel.told >= UNACKNOWLEDGED;
        if self.take_bytes(new).is_err() {
            self.broke_protocol("a message is unknown or malformed");
        }
    }

    fn take_bytes(&mut self, new: &[u8]) -> Result<(), ()> {
        let mut partial = std::mem::take(&mut self.channel.partial);
        if partial.is_empty() {
            let used = self.act_on_all(new)?;
            partial.extend_from_slice(&new[used..]);
        } else {
            partial.extend_from_slice(new);
            let used = self.act_on_all(&partial)?;
            partial.drain(..used);
            trim(&mut partial);
        }
        self.channel.partial = partial;
        Ok(())
    }

    /// Returns how many bytes the whole messages had.
    fn act_on_all(&mut self, bytes: &[u8]) -> Result<usize, ()> {
        let mut rest = bytes;
        while let Some(message) = Message::decode(&mut rest)? {
            self.act_on(message);
        }
        Ok(bytes.len() - rest.len())
    }

    fn act_on(&mut self, message: Message<'_>) {
        match message {
            Message::Notification(bytes) => self.take_arrival(bytes),
            Message::Taken(count, bytes) => self.take_credit(count, bytes),
            Message::Fence(token, rail) => self.take_fence(token, rail),
            Message::Fenced(token) => self.take_fenced(token),
            Message::Resolve(rail, descriptor) => self.actions.push(Action::Resolve(rail, descriptor)),
            Message::Resolved(rail, loan, answer) => self.take_keys(rail, loan, answer),
            Message::Revoked(loan) => self.forget_keys(loan),
            Message::Offer(descriptor, map) => self.take_offer(descriptor, map),
            Message::Open(loan) => self.take_open(loan),
            Message::Release(loan) => self.take_release(loan),
            Message::Recall(loan) => self.take_recall(loan),
            Message::Stage(rail, slot, is_write, map) => self.take_stage(PeerCopy { rail, slot, is_write, map }),
            Message::Staged(rail, slot, answer) => self.take_staged(rail, slot, answer),
            Message::CheckFiles(job, has_broken, loans) => {
                self.actions.push(Action::CheckFiles { job, loans, has_broken });
            }
            Message::FilesChecked(job, state) => self.take_file_state(job, state),
            Message::Silent(path) => self.actions.push(Action::CheckLink(path as usize)),
            Message::Failed(path) => self.note_failure(path as usize),
            Message::Widen(path) => self.widen(path as usize),
            Message::Moved(path, read, written) => self.take_report(path as usize, read, written),
            Message::Ready => self.take_ready(),
            Message::Close => self.take_close(),
        }
    }
}
