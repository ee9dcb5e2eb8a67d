//! From a stream of untrusted bytes to frames and their payloads. It makes no system call of its own.

use std::mem::MaybeUninit;
use std::{ptr, slice};

use smallvec::SmallVec;
use socket2::MaybeUninitSlice;
use soft::{Down, Frame, Kind};

use crate::wire::{MORE, PIECE_LEN, Record, SHORT_LEN};

/// A payload of 32 KiB fits with its header. Copying it costs less than a second call would.
const BUFFER_LEN: usize = 32 * 1024 + LOOK_AHEAD;
/// While short writes or responses are queued in the socket, a read takes this much. A copy costs less than a call for each.
const BACKLOG_LEN: usize = 256 * 1024;
/// A payload with this much still to come is read straight into its place.
const DIRECT_FROM: usize = 8 * 1024;
/// The most pieces that one direct read takes.
const DIRECT_PIECES: usize = 16;
/// What a direct read takes of what follows: enough for the next header, but little of another large payload.
const LOOK_AHEAD: usize = 256;
/// The reads that one call spends on a peer that sends heartbeats and nothing else.
const FRUITLESS_READS: usize = 4;

/// Where bytes come from.
///
/// # Safety
///
/// `receive` initialises as many bytes as it returns, in order, and no more than there is room for.
pub unsafe trait Source {
    /// Returns 0 if nothing has come.
    fn receive(&mut self, into: &mut [MaybeUninitSlice<'_>]) -> Result<usize, Down>;
}

#[derive(Default)]
pub struct Inbound {
    buffer: Vec<u8>,
    taken: usize,
    /// The bytes of the current payload that are still to come, and those of them that come before another header.
    owed: usize,
    piece_left: usize,
    /// Whether the current frame is a write or a response of one piece, and whether the last read found much queued.
    is_short_rdma: bool,
    was_filled: bool,
    /// Whether the last payload was too long for the buffer. The next is then likely to need a second call anyway, so the
    /// first takes little beyond its header.
    was_long: bool,
    /// The peer has asked for a sign of life.
    pub pinged: bool,
    /// A call returned nothing although the source may have more.
    pub cut_short: bool,
}

#[cold]
fn nonsense(what: &str) -> Down {
    Down::Broken(format!("the peer broke the protocol: {what}").into())
}

impl Inbound {
    /// Starts with the bytes that came behind the handshake.
    pub fn new(buffer: Vec<u8>) -> Self {
        Self { buffer, ..Self::default() }
    }

    #[inline]
    fn unread(&self) -> &[u8] {
        &self.buffer[self.taken..]
    }

    /// Frees the buffer, but for what is unread.
    pub fn shrink(&mut self) {
        if self.unread().len() <= LOOK_AHEAD {
            (self.buffer, self.taken) = (self.unread().to_vec(), 0);
        }
    }

    /// Makes room behind what is unread, which is less than a header.
    #[inline]
    fn make_room(&mut self) {
        self.buffer.drain(..std::mem::take(&mut self.taken));
        self.buffer.reserve_exact(self.read_len() - self.buffer.len());
    }

    #[inline]
    fn read_len(&self) -> usize {
        if self.is_short_rdma && self.was_filled { BACKLOG_LEN } else { BUFFER_LEN }
    }

    /// Returns whether anything came.
    #[inline]
    fn refill(&mut self, source: &mut impl Source) -> Result<bool, Down> {
        self.make_room();
        let mut room = self.read_len() - self.buffer.len();
        if self.was_long && self.read_len() == BUFFER_LEN {
            room = room.min(self.piece_left + LOOK_AHEAD);
        }
        let count = source.receive(&mut [MaybeUninitSlice::new(&mut self.buffer.spare_capacity_mut()[..room])])?;
        self.was_filled = count >= BUFFER_LEN - LOOK_AHEAD;
        // SAFETY: the source has initialised that much of the spare capacity.
        unsafe { self.buffer.set_len(self.buffer.len() + count) };
        Ok(count > 0)
    }

    /// Takes the next header from the buffer. A close frame stays there, and ends every later call too.
    #[inline]
    fn take_record(&mut self) -> Result<Option<Record>, Down> {
        let Some((record, len)) = Record::decode(self.unread()).map_err(nonsense)? else { return Ok(None) };
        if let Record::Close(close_frame) = record {
            return Err(Down::Closed(close_frame));
        }
        self.taken += len;
        Ok(Some(record))
    }

    /// Takes the next frame's header. All of the last one's payload has been taken.
    #[inline]
    pub fn next(&mut self, source: &mut impl Source) -> Result<Option<Frame>, Down> {
        let mut reads = 0;
        loop {
            match self.take_record()? {
                Some(Record::Frame(frame)) => {
                    self.owed = frame.payload_len() as usize;
                    self.piece_left = self.owed.min(PIECE_LEN);
                    self.was_long = self.owed >= BUFFER_LEN || self.was_long && frame.kind == Kind::Ack;
                    self.is_short_rdma = self.owed <= PIECE_LEN && matches!(frame.kind, Kind::Write | Kind::Response);
                    return Ok(Some(frame));
                }
                Some(Record::Ping) => self.pinged = true,
                Some(Record::Pong) => {}
                Some(_) => return Err(nonsense("a piece of payload belongs to no frame")),
                None if reads == FRUITLESS_READS => {
                    self.cut_short = true;
                    return Ok(None);
                }
                None if self.refill(source)? => reads += 1,
                None => return Ok(None),
            }
        }
    }

    /// Gets past the header before the next piece, if one is due. Returns whether payload comes next.
    #[inline]
    fn enter_piece(&mut self, source: &mut impl Source) -> Result<bool, Down> {
        while self.piece_left == 0 {
            match self.take_record()? {
                Some(Record::More) => self.piece_left = self.owed.min(PIECE_LEN),
                None if self.unread().len() < SHORT_LEN => {
                    if !self.refill(source)? {
                        return Ok(false);
                    }
                }
                _ => return Err(nonsense("a payload ends early")),
            }
        }
        Ok(true)
    }

    /// Takes up to `len` bytes of the current piece through the buffer.
    #[inline]
    fn take_buffered(&mut self, source: &mut impl Source, len: usize) -> Result<&[u8], Down> {
        if self.unread().is_empty() {
            self.refill(source)?;
        }
        let count = len.min(self.piece_left).min(self.unread().len());
        self.taken += count;
        self.count_payload(count);
        Ok(&self.buffer[self.taken - count..self.taken])
    }

    #[inline]
    fn count_payload(&mut self, count: usize) {
        self.owed -= count;
        self.piece_left -= count;
    }

    /// Discards up to `len` bytes of payload, and returns how many.
    pub fn skip(&mut self, source: &mut impl Source, len: usize) -> Result<usize, Down> {
        Ok(if self.enter_piece(source)? { self.take_buffered(source, len)?.len() } else { 0 })
    }

    /// Fills the start of `places` with payload, and returns how much. It is 0 only if the source has no more.
    ///
    /// # Safety
    ///
    /// Each place is valid for writes. Together they have `len` bytes: at least 1, and no more than the payload has left.
    #[inline]
    pub unsafe fn read(
        &mut self,
        source: &mut impl Source,
        places: impl Iterator<Item = (*mut u8, usize)>,
        len: usize,
    ) -> Result<usize, Down> {
        if !self.enter_piece(source)? {
            return Ok(0);
        }
        if self.unread().is_empty() && len >= DIRECT_FROM && self.read_len() == BUFFER_LEN {
            // SAFETY: the caller's promise.
            return unsafe { self.read_directly(source, places) };
        }
        let arrived = self.take_buffered(source, len)?;
        let mut rest = arrived;
        for (place, room) in places {
            let (part, later) = rest.split_at(room.min(rest.len()));
            // SAFETY: the place is valid for `room` writes, and is not in this buffer.
            unsafe { ptr::copy_nonoverlapping(part.as_ptr(), place, part.len()) };
            rest = later;
        }
        Ok(arrived.len())
    }

    /// Reads several pieces in one call, with the headers between them set aside. Nothing follows a close frame, so what
    /// lands in the places is payload, or comes from a peer that could have sent the same bytes as payload.
    ///
    /// # Safety
    ///
    /// As for [`read`](Self::read). The buffer has nothing unread, and a piece has been entered.
    unsafe fn read_directly(
        &mut self,
        source: &mut impl Source,
        places: impl Iterator<Item = (*mut u8, usize)>,
    ) -> Result<usize, Down> {
        self.make_room();
        let mut headers = [[MaybeUninit::new(0u8); SHORT_LEN]; DIRECT_PIECES - 1];
        let mut spare_headers = headers.iter_mut();
        let mut slices = SmallVec::<[MaybeUninitSlice<'_>; 2 * DIRECT_PIECES + 4]>::new();
        let (mut piece_left, mut planned) = (self.piece_left, 0);
        'places: for (mut place, mut room) in places {
            while room > 0 {
                if piece_left == 0 {
                    let Some(header) = spare_headers.next() else { break 'places };
                    slices.push(MaybeUninitSlice::new(header));
                    piece_left = PIECE_LEN;
                }
                let len = room.min(piece_left);
                // SAFETY: these bytes lie in the place, and the slice serves only to name them to the source.
                slices.push(MaybeUninitSlice::new(unsafe { slice::from_raw_parts_mut(place.cast(), len) }));
                (place, room) = (place.wrapping_add(len), room - len);
                (piece_left, planned) = (piece_left - len, planned + len);
            }
        }
        slices.push(MaybeUninitSlice::new(&mut self.buffer.spare_capacity_mut()[..LOOK_AHEAD]));
        let mut left = source.receive(&mut slices)?;
        drop(slices);
        self.was_filled = left >= planned + LOOK_AHEAD;

        let (mut done, mut index) = (0, 0);
        loop {
            let count = left.min(self.piece_left).min(planned - done);
            self.count_payload(count);
            (left, done) = (left - count, done + count);
            if left == 0 || done == planned {
                break;
            }
            // SAFETY: the headers were initialised when they were made.
            let header = headers[index].map(|byte| unsafe { byte.assume_init() });
            if left < SHORT_LEN || header != MORE {
                // The next call completes it, or finds out what it is.
                self.buffer.extend_from_slice(&header[..left.min(SHORT_LEN)]);
                return Ok(done);
            }
            (left, index) = (left - SHORT_LEN, index + 1);
            self.piece_left = self.owed.min(PIECE_LEN);
        }
        // SAFETY: what is left went past every place, into the start of the empty buffer.
        unsafe { self.buffer.set_len(left) };
        Ok(done)
    }
}
