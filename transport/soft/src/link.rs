//! What carries frames between two queue pairs.

use std::ptr::NonNull;
use std::sync::Arc;
use std::time::{Duration, Instant};

use dat_core::DtoStatus;

use crate::fencing::UnknownAccess;
use crate::{Frame, Grant, PendingAccess, Spans};

/// A side's last word.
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

/// A peer with this many requests in flight is streaming.
pub const STREAM_DEPTH: u32 = 8;

/// A link's next frame, which is an [`Ack`](crate::Kind::Ack) or a [`Send`](crate::Kind::Send) that has arrived whole.
#[derive(Clone, Copy, Debug)]
pub struct Glance {
    /// Its acknowledgement.
    pub ack: u32,
    /// A send's payload and its length. It can be read until the link's next call.
    pub message: Option<(NonNull<u8>, u32)>,
    /// What its sender gave [`Link::put_message`] as `in_flight`, or less.
    pub in_flight: u32,
    /// The link's own note, for [`Link::pass_over`].
    pub mark: u32,
}

/// The next frame, or the link's state, takes [`Link::next`].
#[derive(Clone, Copy, Debug)]
pub struct NeedsMore;

/// What [`Link::put_message`] did.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Put {
    /// Nothing.
    Nothing,
    /// It wrote the frame and its payload.
    Copied,
    /// It wrote the frame, and left the payload for the peer to fetch.
    Lent,
}

/// An ordered, reliable stream of frames in each direction. Every call is made under the queue pair's lock, and
/// none blocks. A link that can no longer write just takes nothing, and says why when it is next read.
pub trait Link: Send + 'static {
    /// How long a polling requester waits for an acknowledgement before it makes an urgent [`flush`](Self::flush).
    const ACK_TIMEOUT: Duration = Duration::ZERO;

    /// Whether the provider [watchdog checks](crate::QueuePair::check_progress) it while it is unarmed, so that blocked work need not
    /// arm it.
    const HAS_WATCHDOG: bool = false;

    /// The shortest payload that [`begin`](Self::begin) may leave for the peer to fetch.
    const RENDEZVOUS_FROM: usize = usize::MAX;

    /// Writes a header and as much of its payload as fits. Returns how much that was, or `None` if it wrote nothing.
    ///
    /// If `lasting`, the payload stays as it is until the frame is acknowledged or the link is closed, so the link
    /// may claim all of it and let the peer fetch it.
    fn begin(&mut self, frame: &Frame, payload: Spans<'_>, lasting: bool) -> Option<usize>;

    /// Writes as much as fits of the rest of a payload, and returns how much that was.
    fn resume(&mut self, payload: Spans<'_>) -> usize;

    /// Makes what has been written visible, and wakes the peer if its link is armed. If `urgent`, the peer must act
    /// even if its link is not armed and its consumer makes no call.
    fn flush(&mut self, urgent: bool);

    /// A short cut for [`begin`](Self::begin): writes a whole [`Send`](crate::Kind::Send) with a lasting payload, or
    /// nothing. `in_flight` earlier requests have not been acknowledged.
    fn put_message(&mut self, _ack: u32, _payload: Spans<'_>, _in_flight: u32) -> Put {
        Put::Nothing
    }

    /// A short cut for [`next`](Self::next) and [`read`](Self::read): shows the next frame, and takes nothing. `None`
    /// says that no frame has arrived, and that the link is up.
    fn glance(&mut self) -> Result<Option<Glance>, NeedsMore> {
        Err(NeedsMore)
    }

    /// Takes the frame that [`glance`](Self::glance) has just shown with this mark. It returns false, and leaves the
    /// frame, if the peer has taken the payload back, so that what was read of it is worthless.
    fn pass_over(&mut self, _mark: u32) -> bool {
        false
    }

    /// Takes the next header. The last frame's payload has been read or skipped.
    fn next(&mut self) -> Result<Option<Frame>, Down>;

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

    /// Whether the peer has fenced off a [`place`](Self::place) that may have taken effect all the same. That request
    /// must fail, and not be sent.
    fn is_fenced(&self) -> bool {
        false
    }

    /// Offers the peer direct access to memory that it has just used rightly.
    fn grant(&mut self, _grant: &Grant) {}

    /// Takes back any grant of this key, and returns whether the peer has stopped using it.
    fn revoke(&mut self, _key: u32) -> bool {
        true
    }

    /// Ends the link, in the middle of a frame or not. Returns whether the peer has stopped using its grants, and
    /// fetching payloads.
    fn close(&mut self, close_frame: CloseFrame) -> bool;

    /// The peer's copy that has just made [`revoke`](Self::revoke) or [`close`](Self::close) return false.
    fn pending_access(&mut self) -> Option<Arc<dyn PendingAccess>> {
        Some(Arc::new(UnknownAccess))
    }
}
