//! Frames over the rings, with large payloads left where they are for the peer to fetch in one copy.

mod short_cuts;

use std::collections::VecDeque;
use std::sync::Arc;
use std::sync::atomic::Ordering::{Acquire, Relaxed, SeqCst};
use std::sync::atomic::fence;
use std::time::{Duration, Instant};

use soft::sockets::Ticket;
use soft::{Down, Farewell, Frame, Glance, Grant, Kind, Link, NeedsMore, Put, Spans};

use crate::arena::{Arena, Locator};
use crate::grants::{self, Granted, Placer};
use crate::hatch::{Hatch, Note};
use crate::loan::Loan;
use crate::peer::{Peer, Reach};
use crate::ring::{Corrupt, Reader, Record, Writer};
use crate::segment::{NOT_IN_ARENA, Segment};
use crate::socket::Socket;

/// The values of `attention`.
const POLLING: u32 = 0;
const ARMED: u32 = 1;
const RUNG: u32 = 2;

const CLOSED: u64 = 1 << 63;

/// Below this, two copies through the ring beat the system call that fetches from the heap, even with a wait for room.
const FETCH_HEAP_FROM: usize = 16 * 1024;

pub struct ShmLink {
    segment: Segment,
    writer: Writer,
    reader: Reader,
    hatch: Hatch,
    /// Whether anything was written since the last flush, and since the last urgent one.
    unflushed: bool,
    unurged: bool,
    /// What has not been read of a message that `next` took from the hatch.
    note: Vec<u8>,
    /// The bytes of the current frame's payload that are still to come.
    owed: usize,
    borrowed: VecDeque<Loan>,
    lending: Vec<u64>,
    locator: Locator,
    reach: Reach,
    granted: Granted,
    placer: Placer,
    socket: Socket,
    ticket: Ticket,
    peer_gone: bool,
}

impl From<Corrupt> for Down {
    fn from(_: Corrupt) -> Self {
        Self::Broken("the shared ring is corrupt".into())
    }
}

impl ShmLink {
    pub fn new(socket: Socket, ticket: Ticket, segment: Segment, peer: Arc<Peer>, arena: Arc<Arena>) -> Self {
        segment.ours().can_copy.0.store(peer.allows_copy_calls().into(), Relaxed);
        Self {
            segment,
            writer: Writer::default(),
            reader: Reader::default(),
            hatch: Hatch::default(),
            unflushed: false,
            unurged: false,
            note: Vec::new(),
            owed: 0,
            borrowed: VecDeque::new(),
            lending: Vec::new(),
            locator: Locator::new(arena),
            reach: Reach::new(peer),
            granted: Granted::default(),
            placer: Placer::default(),
            socket,
            ticket,
            peer_gone: false,
        }
    }

    fn peer_can_copy(&self) -> bool {
        self.segment.theirs().can_copy.0.load(Relaxed) == 1
    }

    /// Describes a payload in `lending`, if the peer had better fetch it.
    fn describe(&mut self, payload: Spans<'_>) -> bool {
        let heap_pays = self.peer_can_copy() && payload.len() >= FETCH_HEAP_FROM;
        self.lending.clear();
        payload.pieces().all(|(start, len)| {
            let (address, len) = (start.addr() as u64, len as u64);
            let offset = self.locator.locate(address, len);
            self.lending.extend(Loan { address, offset: offset.unwrap_or(NOT_IN_ARENA), len }.encode());
            offset.is_some() || heap_pays
        })
    }

    fn take_loans(&mut self) -> Result<(), Corrupt> {
        let mut total = 0u64;
        while self.reader.unread() > 0 {
            let mut word = || self.reader.read_word(&self.segment);
            let loan = Loan::decode([word()?, word()?, word()?, word()?])?;
            total = total.saturating_add(loan.len);
            self.borrowed.push_back(loan);
        }
        if total == self.owed as u64 { Ok(()) } else { Err(Corrupt) }
    }

    #[inline(always)]
    fn is_open(&self) -> bool {
        self.segment.theirs().farewell.0.load(Acquire) == 0 && !self.peer_gone && !self.writer.corrupt
    }

    /// Why nothing more will be written to the ring, if that is so.
    #[inline]
    fn check_open(&self) -> Result<(), Down> {
        match self.segment.theirs().farewell.0.load(Acquire) {
            _ if self.writer.corrupt => Err(Corrupt.into()),
            0 if self.peer_gone => Err(Down::Gone),
            0 => Ok(()),
            word if word >> 40 == CLOSED >> 40 => {
                Err(Down::Closed(Farewell::from_numbers(word as u32, (word >> 32) as u8)))
            }
            _ => Err(Corrupt.into()),
        }
    }

    #[inline(always)]
    fn wrote(&mut self) {
        (self.unflushed, self.unurged) = (true, true);
    }

    /// Takes the next record, or the message in the hatch if that comes first.
    #[inline]
    fn take_record(&mut self) -> Result<Option<Record>, Corrupt> {
        let look = self.reader.look(&self.segment);
        let Some(Note { ack, start, len }) = self.hatch.peek(&self.segment, self.reader.records())? else {
            return self.reader.next(&self.segment, &look);
        };
        self.note.resize(len as usize, 0);
        // SAFETY: the hatch has `len` bytes at `start`, and the vector has just been given as many.
        unsafe { start.as_ptr().copy_to(self.note.as_mut_ptr(), len as usize) };
        self.hatch.take();
        Ok(Some(Record { frame: Some(Frame { ack, ..Frame::new(Kind::Send, len) }), lent: false }))
    }

    #[inline]
    fn next_record(&mut self) -> Result<Option<Record>, Down> {
        if let Some(record) = self.take_record()? {
            return Ok(Some(record));
        }
        match self.check_open() {
            Ok(()) => Ok(None),
            // The peer's last records may have landed between the two looks.
            Err(down) => self.take_record()?.ok_or(down).map(Some),
        }
    }

    /// Uses up `len` bytes of the message from the hatch.
    fn take_note(&mut self, len: usize) -> usize {
        self.owed -= len;
        self.note.drain(..len).len()
    }

    /// Takes up to `len` bytes of payload from the ring, and returns how many. `take` is told how many came before.
    #[inline]
    fn take_inline(&mut self, len: usize, take: impl Fn(&mut Reader, &Segment, usize) -> usize) -> Result<usize, Down> {
        let mut done = take(&mut self.reader, &self.segment, 0);
        while done < len
            && let Some(record) = self.next_record()?
        {
            if record.frame.is_some() || !(1..=self.owed - done).contains(&self.reader.unread()) {
                return Err(Corrupt.into());
            }
            done += take(&mut self.reader, &self.segment, done);
        }
        self.owed -= done;
        Ok(done)
    }

    /// Uses up `len` bytes of the loans, giving `take` each piece and how many bytes came before it.
    fn take_borrowed(
        &mut self,
        len: usize,
        mut take: impl FnMut(&mut Reach, Loan, usize) -> std::io::Result<()>,
    ) -> std::io::Result<usize> {
        let mut done = 0;
        while let Some(loan) = self.borrowed.front_mut().filter(|_| done < len) {
            let part = loan.len.min((len - done) as u64);
            take(&mut self.reach, Loan { len: part, ..*loan }, done)?;
            *loan = loan.after(part);
            if loan.len == 0 {
                self.borrowed.pop_front();
            }
            done += part as usize;
        }
        self.owed -= done;
        Ok(done)
    }

    fn fetch(&mut self, into: Spans<'_>) -> Result<usize, Down> {
        self.check_open()?;
        let fetched = self.take_borrowed(into.len(), |reach, loan, done| {
            let into = into.after(done).first(loan.len as usize);
            let Some(source) = reach.map(loan.offset, loan.len) else { return reach.peer.read(loan.address, into) };
            // SAFETY: `map` has mapped that many bytes at `source`, and `into` was given to be filled.
            unsafe { into.copy_from(source) };
            Ok(())
        });
        // A peer that has closed has taken its buffers back, and may have changed them during the copy.
        fence(Acquire);
        self.check_open()?;
        fetched.map_err(|error| match error.raw_os_error() {
            Some(libc::ESRCH) => Down::Gone,
            _ => Down::Broken(format!("cannot fetch a message from the peer's memory: {error}").into()),
        })
    }
}

impl Link for ShmLink {
    /// Longer than a polling peer takes to answer, and near what waking its thread costs.
    const PATIENCE: Duration = Duration::from_micros(50);
    const LENDS_FROM: usize = 4096;

    #[inline]
    fn begin(&mut self, frame: &Frame, payload: Spans<'_>, lasting: bool) -> Option<usize> {
        if lasting && payload.len() >= Self::LENDS_FROM && self.describe(payload) {
            Spans::with_words(&self.lending, |words| self.writer.write(&self.segment, Some(frame), words, true))?;
            self.wrote();
            return Some(payload.len());
        }
        let written = self.writer.write(&self.segment, Some(frame), payload, false)?;
        self.wrote();
        Some(if written < payload.len() { written + self.resume(payload.after(written)) } else { written })
    }

    #[inline(always)]
    fn put_message(&mut self, ack: u32, payload: Spans<'_>, in_flight: u32) -> Put {
        self.put_whole(ack, payload, in_flight)
    }

    #[inline(always)]
    fn glance(&mut self) -> Result<Option<Glance>, NeedsMore> {
        self.show_whole()
    }

    #[inline(always)]
    fn pass_over(&mut self, mark: u32) -> bool {
        self.take_whole(mark)
    }

    fn resume(&mut self, payload: Spans<'_>) -> usize {
        let mut done = 0;
        while done < payload.len()
            && let Some(written) = self.writer.write(&self.segment, None, payload.after(done), false)
        {
            done += written;
            self.wrote();
        }
        done
    }

    #[inline(always)]
    fn flush(&mut self, urgent: bool) {
        // Asking again would show the peer nothing new.
        let urgent = urgent && std::mem::take(&mut self.unurged);
        if !(self.unflushed || self.reader.made_room || urgent) {
            return;
        }
        (self.unflushed, self.reader.made_room) = (false, false);
        // Pairs with the fence in `set_armed`: either the peer sees the records, or this sees that it is armed.
        fence(SeqCst);
        let attention = &self.segment.theirs().attention.0;
        if (urgent || attention.load(Relaxed) == ARMED) && attention.swap(RUNG, SeqCst) != RUNG {
            self.socket.ring();
        }
    }

    #[inline]
    fn next(&mut self) -> Result<Option<Frame>, Down> {
        let Some(record) = self.next_record()? else { return Ok(None) };
        let frame = record.frame.ok_or(Corrupt)?;
        self.owed = frame.payload_len() as usize;
        if record.lent {
            self.take_loans()?;
        } else if self.reader.unread() > self.owed {
            return Err(Corrupt.into());
        }
        Ok(Some(frame))
    }

    #[inline]
    fn read(&mut self, into: Spans<'_>) -> Result<usize, Down> {
        if !self.borrowed.is_empty() {
            return self.fetch(into);
        }
        if !self.note.is_empty() {
            let into = into.first(self.note.len());
            // SAFETY: the note has that many bytes, and `into` was given to be filled.
            unsafe { into.copy_from(self.note.as_ptr()) };
            return Ok(self.take_note(into.len()));
        }
        self.take_inline(into.len(), |reader, segment, done| reader.read(segment, into.after(done)))
    }

    fn skip(&mut self, len: usize) -> Result<usize, Down> {
        if !self.borrowed.is_empty() {
            return Ok(self.take_borrowed(len, |_, _, _| Ok(())).unwrap_or_default());
        }
        if !self.note.is_empty() {
            return Ok(self.take_note(len.min(self.note.len())));
        }
        self.take_inline(len, |reader, segment, done| reader.advance(segment, len - done))
    }

    fn can_hold(&mut self) -> bool {
        self.is_open()
    }

    fn set_armed(&mut self, armed: bool) {
        let attention = &self.segment.ours().attention.0;
        if armed {
            attention.store(ARMED, SeqCst);
            fence(SeqCst);
        } else {
            // If it has been rung meanwhile, the thread is coming and will reset it.
            let _ = attention.compare_exchange(ARMED, POLLING, SeqCst, SeqCst);
        }
    }

    fn recall(&mut self) {
        self.ticket.recall();
    }

    fn woken(&mut self) {
        match self.socket.drain() {
            Some(ended) => self.peer_gone |= ended,
            None => self.ticket.recall(),
        }
        self.segment.ours().attention.0.store(POLLING, SeqCst);
        fence(SeqCst);
    }

    fn tick(&mut self, now: Instant) -> bool {
        self.peer_gone |= self.reach.peer.has_exited(now);
        self.peer_gone
    }

    fn reaches(&mut self, request: &Frame) -> bool {
        grants::reaches(&self.segment, &mut self.reach, request)
    }

    #[inline(always)]
    fn place(&mut self, request: &Frame, local: Spans<'_>) -> bool {
        !self.peer_gone && self.placer.place(&self.segment, &mut self.reach, request, local)
    }

    fn grant(&mut self, grant: &Grant) {
        if !self.granted.has(grant.key)
            && let Some(offset) =
                self.locator.locate(grant.address, grant.len).or(self.peer_can_copy().then_some(NOT_IN_ARENA))
        {
            self.granted.publish(&self.segment, grant, offset);
        }
    }

    fn revoke(&mut self, key: u32) -> bool {
        self.granted.revoke(&self.segment, &self.reach.peer, key)
    }

    fn close(&mut self, farewell: Farewell) -> bool {
        let word = CLOSED | u64::from(farewell.fault_number()) << 32 | u64::from(farewell.ack);
        self.segment.ours().farewell.0.store(word, SeqCst);
        // The consumer's next writes to lent buffers must not be seen before the farewell.
        fence(SeqCst);
        self.ticket.close(&mut self.socket);
        self.socket.shut_down();
        self.granted.revoke_all(&self.segment, &self.reach.peer)
    }
}
