//! Frames over the rings, with large payloads left where they are for the peer to fetch in one copy.

mod loans;
mod short_cuts;

use std::collections::VecDeque;
use std::sync::Arc;
use std::sync::atomic::Ordering::{Acquire, Relaxed, SeqCst};
use std::sync::atomic::fence;
use std::time::{Duration, Instant};

use soft::sockets::ReactorHandle;
use soft::{CloseFrame, Down, Frame, Glance, Grant, Kind, Link, Liveness, NeedsMore, PendingAccess, Put, Spans};

use crate::arena::Locator;
use crate::fencing::{Grantor, Owner, Pending};
use crate::hatch::{Hatch, Note};
use crate::loan::Loan;
use crate::peer::Peer;
use crate::reach::Reach;
use crate::ring::{Corrupt, Reader, Record, Writer};
use crate::segment::Segment;
use crate::socket::Socket;

/// The values of `attention`.
const POLLING: u32 = 0;
const ARMED: u32 = 1;
const RUNG: u32 = 2;

const CLOSED: u64 = 1 << 63;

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
    /// Whether the loans cannot be fetched, and whether a glance has shown one that is still marked as being fetched.
    out_of_reach: bool,
    shows_loan: bool,
    lending: Vec<u64>,
    locator: Locator,
    reach: Reach,
    grantor: Arc<Grantor>,
    pending: Option<Pending>,
    socket: Socket,
    handle: ReactorHandle,
    liveness: Liveness,
    /// The peer's heartbeat, and the records taken from it, at the last tick.
    last_heard: Option<(u32, u64)>,
    /// Why the peer is taken to have gone, though it has written no close frame.
    lost: Option<Box<Down>>,
}

impl From<Corrupt> for Down {
    fn from(_: Corrupt) -> Self {
        Self::Broken("the shared ring is corrupt".into())
    }
}

impl ShmLink {
    pub fn new(
        socket: Socket,
        handle: ReactorHandle,
        segment: Segment,
        peer: Arc<Peer>,
        owner: &Arc<Owner>,
        liveness: Liveness,
    ) -> Self {
        Self {
            reach: Reach::new(&segment, peer.clone()),
            grantor: owner.add_link(segment.clone(), peer),
            segment,
            writer: Writer::default(),
            reader: Reader::default(),
            hatch: Hatch::default(),
            unflushed: false,
            unurged: false,
            note: Vec::new(),
            owed: 0,
            borrowed: VecDeque::new(),
            out_of_reach: false,
            shows_loan: false,
            lending: Vec::new(),
            locator: owner.arena.locator(),
            pending: None,
            socket,
            handle,
            liveness,
            last_heard: None,
            lost: None,
        }
    }

    fn lose_peer(&mut self, down: Down) {
        self.lost.get_or_insert_with(|| Box::new(down));
    }

    fn beat(&self) {
        self.segment.ours().heartbeat.0.fetch_add(1, Relaxed);
    }

    /// Wakes the peer's thread, unless that has been done already.
    fn ring(&self) {
        if self.segment.theirs().attention.0.swap(RUNG, SeqCst) != RUNG {
            self.socket.ring();
        }
    }

    #[inline(always)]
    fn is_open(&self) -> bool {
        self.segment.theirs().close_frame.0.load(Acquire) == 0 && self.lost.is_none() && !self.writer.corrupt
    }

    /// Why nothing more will be written to the ring, if that is so.
    #[inline]
    fn check_open(&self) -> Result<(), Down> {
        match self.segment.theirs().close_frame.0.load(Acquire) {
            _ if self.writer.corrupt => Err(Corrupt.into()),
            0 => self.lost.as_deref().cloned().map_or(Ok(()), Err),
            word if word >> 40 == CLOSED >> 40 => {
                Err(Down::Closed(CloseFrame::from_numbers(word as u32, (word >> 32) as u8)))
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
}

impl Link for ShmLink {
    /// Longer than a polling peer takes to answer, and near what waking its thread costs.
    const ACK_TIMEOUT: Duration = Duration::from_micros(50);
    const RENDEZVOUS_FROM: usize = 4096;

    #[inline]
    fn begin(&mut self, frame: &Frame, payload: Spans<'_>, lasting: bool) -> Option<usize> {
        // A request that may have taken effect must not be repeated through the ring.
        if self.reach.is_fenced() && frame.kind.right().is_some() {
            return None;
        }
        if lasting && payload.len() >= Self::RENDEZVOUS_FROM && self.describe(payload) {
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
        if urgent || self.segment.theirs().attention.0.load(Relaxed) == ARMED {
            self.ring();
        }
    }

    #[inline]
    fn next(&mut self) -> Result<Option<Frame>, Down> {
        self.end_shown_loan();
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

    fn needs_resend(&mut self) -> bool {
        std::mem::take(&mut self.out_of_reach)
    }

    fn skip(&mut self, len: usize) -> Result<usize, Down> {
        if !self.borrowed.is_empty() {
            return Ok(self.skip_loans(len));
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
        self.handle.recall();
    }

    fn woken(&mut self) {
        match self.socket.drain() {
            Some(true) => self.lose_peer(Down::Gone),
            Some(false) => {}
            None => self.handle.recall(),
        }
        self.beat();
        self.segment.ours().attention.0.store(POLLING, SeqCst);
        fence(SeqCst);
    }

    /// A socket's end shows most deaths at once. The pidfd shows a peer whose forked child has kept the socket open.
    fn tick(&mut self, now: Instant) -> bool {
        self.beat();
        self.grantor.arena().release_holds();
        let signs = Some((self.segment.theirs().heartbeat.0.load(Relaxed), self.reader.records()));
        match self.liveness.tick(std::mem::replace(&mut self.last_heard, signs) != signs) {
            _ if self.reach.peer.process.has_exited(now) => self.lose_peer(Down::Gone),
            Ok(true) => self.ring(),
            Ok(false) => {}
            Err(silent) => self.lose_peer(silent),
        }
        self.lost.is_some()
    }

    fn reaches(&mut self, request: &Frame) -> bool {
        self.reach.find_grant(&self.segment, request).is_some()
    }

    #[inline(always)]
    fn place(&mut self, request: &Frame, local: Spans<'_>) -> bool {
        self.lost.is_none() && self.reach.place(&self.segment, request, local)
    }

    /// If the peer fenced it by closing, the request is flushed with the rest.
    fn is_fenced(&self) -> bool {
        self.reach.is_fenced() && self.is_open()
    }

    fn grant(&mut self, grant: &Grant) {
        let paths = self.peer_paths();
        self.grantor.grant(grant, || loans::locate(&mut self.locator, paths, grant.address, grant.len));
    }

    fn revoke(&mut self, key: u32) -> bool {
        self.pending = self.grantor.revoke(key);
        self.pending.is_none()
    }

    fn pending_access(&mut self) -> Option<Arc<dyn PendingAccess>> {
        Some(Arc::new(self.pending.take()?))
    }

    fn close(&mut self, close_frame: CloseFrame) -> bool {
        let word = CLOSED | u64::from(close_frame.fault_number()) << 32 | u64::from(close_frame.ack);
        self.segment.ours().close_frame.0.store(word, SeqCst);
        // Whatever this side's mark holds by now, no copy is behind it.
        self.reach.end_fetch(&self.segment);
        self.handle.close(&mut self.socket);
        self.socket.shut_down();
        self.grantor.arena().release_holds();
        self.pending = self.grantor.revoke_all();
        self.pending.is_none()
    }
}
