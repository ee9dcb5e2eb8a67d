//! What carries frames between two queue pairs.

use std::ops::Range;
use std::sync::Arc;
use std::time::{Duration, Instant};

use dat_core::DtoStatus;

use crate::{Frame, Grant, PendingAccess, Spans};

/// The last frame that a side sends.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct CloseFrame {
    /// How many of the other side's requests it carried out, modulo 2^32.
    pub ack: u32,
    /// Why it could not carry out the next, if that is why it is leaving. `BadResponse` says instead that the
    /// memory of the oldest unanswered read was revoked.
    pub fault: Option<DtoStatus>,
}

impl CloseFrame {
    /// The fault as wire formats number it.
    pub fn fault_number(&self) -> u8 {
        match self.fault {
            None => 0,
            Some(DtoStatus::RemoteAccess) => 1,
            Some(DtoStatus::BadResponse) => 3,
            Some(_) => 2,
        }
    }

    /// The reverse of [`fault_number`](Self::fault_number).
    pub fn from_numbers(ack: u32, fault: u8) -> Self {
        let fault = match fault {
            0 => None,
            1 => Some(DtoStatus::RemoteAccess),
            3 => Some(DtoStatus::BadResponse),
            _ => Some(DtoStatus::RemoteResponder),
        };
        Self { ack, fault }
    }
}

/// Why a link carries no more. Report it only after the frames that came before it, and only when reading.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Down {
    /// The peer closed it.
    Closed(CloseFrame),
    /// The peer's process ended.
    Gone,
    /// The peer stopped answering. The oldest request fails with [`DtoStatus::Transport`].
    Silent(Box<str>),
    /// The peer sent nonsense, or the transport failed.
    Broken(Box<str>),
}

/// One read or write of a [list](Link::place_list).
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub struct Placement<'a> {
    /// The peer's key.
    pub key: u32,
    /// The first byte's address in the peer.
    pub address: u64,
    /// This side's memory, which is contiguous and not empty.
    pub local: Spans<'a>,
}

/// What a [quick look](Link::next_send) at a link finds.
#[derive(Clone, Copy, Debug)]
pub enum Arrival {
    /// [`Link::next`] would give nothing.
    Nothing,
    /// The header of a [`Send`](crate::Kind::Send), which has been taken.
    Send {
        /// As in a [`Frame`].
        ack: u32,
        /// The payload's length.
        len: u32,
        /// The requests that were in flight before it.
        in_flight: u32,
    },
    /// [`Link::next`] must be asked.
    Unknown,
}

/// A peer with this many requests in flight is streaming.
pub const STREAM_DEPTH: u32 = 8;

/// An ordered, reliable stream of frames in each direction. Every call is made under the queue pair's lock, and
/// none blocks. A link that can no longer write just takes nothing, and says why when it is next read.
pub trait Link: Send + 'static {
    /// How long a polling requester waits for an acknowledgement before it makes an urgent [`flush`](Self::flush).
    const ACK_TIMEOUT: Duration = Duration::ZERO;

    /// Whether it [starts the watchdog](Self::start_watchdog) itself whenever it is left unarmed, so that blocked work need
    /// not arm it.
    const HAS_WATCHDOG: bool = false;

    /// The shortest payload that [`begin`](Self::begin) may leave for the peer to fetch.
    const RENDEZVOUS_FROM: usize = usize::MAX;

    /// Whether it carries the `operand` of a [`Send`](crate::Kind::Send), and needs no event to be read again after a
    /// poll. Then a poll need not look for a second message behind a lone one.
    const COUNTS_IN_FLIGHT: bool = false;

    /// Whether a reader that has emptied it wakes a writer that it had no room for. Then sends that wait for room need
    /// neither arm it nor wake the reader, so two sides that poll pass a long message with no system call.
    const READER_WAKES_WRITER: bool = false;

    /// The most reads and atomics that may be unanswered. A peer that asks for more is broken.
    const MAX_READS: u32 = 64;

    /// The most requests that [`place_list`](Self::place_list) takes.
    const MAX_PLACEMENTS: usize = 0;

    /// The lengths of payload that [`begin_list`](Self::begin_list) takes.
    const LISTED_LENS: Range<u32> = 0..0;

    /// Writes a header and as much of its payload as fits. Returns how much that was, or `None` if it wrote nothing.
    ///
    /// If `lasting`, the payload stays as it is until the frame is acknowledged or the link is closed, so the link
    /// may claim all of it and let the peer fetch it.
    fn begin(&mut self, frame: &Frame, payload: Spans<'_>, lasting: bool) -> Option<usize>;

    /// Writes whole frames, each with a contiguous payload, from the start of a list. Returns how many.
    fn begin_list(&mut self, _list: &[(Frame, Spans<'_>)]) -> usize {
        0
    }

    /// Writes as much as fits of the rest of a payload, and returns how much that was.
    fn resume(&mut self, payload: Spans<'_>) -> usize;

    /// Makes what has been written visible, and wakes the peer if its link is armed. If `urgent`, the peer must act
    /// even if its link is not armed and its consumer makes no call.
    fn flush(&mut self, urgent: bool);

    /// Takes the next header. The last frame's payload has been read or skipped.
    fn next(&mut self) -> Result<Option<Frame>, Down>;

    /// Comes before [`next`](Self::next), for a link that can tell the two usual outcomes with less work.
    #[inline(always)]
    fn next_send(&mut self) -> Arrival {
        Arrival::Unknown
    }

    /// Serves [`Qp::prefetch`](dat_core::provider::Qp::prefetch).
    fn prefetch(&self) {}

    /// Whether the frame that [`next`](Self::next) last took was the newest of a stream when it took it. A reader that
    /// goes on then takes from the sender the very cache line that it is writing.
    fn has_caught_up(&self) -> bool {
        false
    }

    /// Fills the start of `into` with payload that has arrived, and returns how much. `into` is not empty, and is no
    /// longer than the rest of the payload.
    fn read(&mut self, into: Spans<'_>) -> Result<usize, Down>;

    /// Whether the rest of the current payload cannot be fetched. It is then skipped, and the peer sends the request
    /// again.
    fn needs_resend(&mut self) -> bool {
        false
    }

    /// Discards up to `len` bytes of payload, and returns how many.
    fn skip(&mut self, len: usize) -> Result<usize, Down>;

    /// Whether a message with no receive may stay unread. If not, it is discarded and sent again later, so that the
    /// link's end can be reached.
    fn can_hold(&mut self) -> bool {
        false
    }

    /// While armed, the provider calls [`QueuePair::service`](crate::QueuePair::service) when frames arrive or room
    /// appears. The queue pair looks once more after arming. A link starts unarmed, and `service` leaves it so.
    fn set_armed(&mut self, armed: bool);

    /// Has `service` called soon in any case: the queue pair stopped early, to be fair to others.
    fn recall(&mut self);

    /// Has the provider [check](crate::QueuePair::check_progress) it until it is armed. Only a link that
    /// [expects polls](Self::expects_poll) is asked.
    fn start_watchdog(&mut self) {}

    /// Is called at the start of each `service`.
    fn woken(&mut self) {}

    /// Is called by [`QueuePair::tick`](crate::QueuePair::tick). Returns whether the link needs service.
    fn tick(&mut self, _now: Instant) -> bool {
        false
    }

    /// Whether [`place`](Self::place) would carry out this request.
    fn reaches(&mut self, _request: &Frame) -> bool {
        false
    }

    /// Carries out a write, read or atomic on the peer's memory without the peer, if a grant allows it. A write's last
    /// byte lands last. It returns `false` if the request must be sent instead.
    fn place(&mut self, _request: &Frame, _local: Spans<'_>) -> bool {
        false
    }

    /// As [`place`](Self::place), for reads or writes like `first` whose bytes may land in any order. Returns how many,
    /// from the start of the list, it has carried out. The others may have been begun, and can be repeated.
    fn place_list(&mut self, _first: &Frame, _list: &[Placement<'_>]) -> usize {
        0
    }

    /// Whether a [list](Self::place_list) that begins with this key gains from going on with others.
    fn lists_other_keys(&mut self, _key: u32) -> bool {
        false
    }

    /// How long a post should wait for the peer's consumer to take a request of `len` bytes in a poll, if at all. That
    /// spares an urgent [`flush`](Self::flush).
    fn expects_poll(&mut self, _len: u32) -> Option<Duration> {
        None
    }

    /// Says whether the poll that it [expected](Self::expects_poll) came.
    fn note_poll(&mut self, _came: bool) {}

    /// Whether the peer has fenced off a [`place`](Self::place) that may have taken effect all the same. That request
    /// must fail, and not be sent.
    fn is_fenced(&self) -> bool {
        false
    }

    /// Offers the peer direct access to memory that it has just used rightly.
    fn grant(&mut self, _grant: &Grant) {}

    /// Takes back any grant of this key, and returns the copy that the peer is still making under it, if any.
    fn revoke(&mut self, _key: u32) -> Option<Arc<dyn PendingAccess>> {
        None
    }

    /// Ends the link, in the middle of a frame or not. Returns the copy that the peer is still making under a grant,
    /// or to fetch a payload, if any.
    fn close(&mut self, close_frame: CloseFrame) -> Option<Arc<dyn PendingAccess>>;
}
