//! Frames over the rings, or with their large payloads left where they are for the peer to fetch in one copy.

mod flow;
mod rendezvous;

use std::collections::VecDeque;
use std::sync::Arc;
use std::sync::atomic::Ordering::{Relaxed, SeqCst};
use std::time::{Duration, Instant};

use flow::Flow;
use soft::sockets::ReactorHandle;
use soft::{Arrival, CloseFrame, Down, Frame, Grant, Kind, Link, Liveness, PendingAccess, Placement, Spans};

use crate::access::MAX_VECTORS;
use crate::arena::Locator;
use crate::descriptor::Descriptor;
use crate::fencing::{Grantor, Owner};
use crate::grants::Offer;
use crate::inline_slot::{self, InlineWriter};
use crate::peer::Peer;
use crate::polling_peer;
use crate::reach::Reach;
use crate::ring::{Corrupt, MAX_RECORD_PAYLOAD, Reader, Record, Writer};
use crate::segment::{BLOCKED, Segment};
use crate::socket::Socket;
use crate::wake_state;

const CLOSED: u64 = 1 << 63;
/// An offer takes a lock, and a peer that goes on using the ring for a key has nearly always seen it.
const USES_PER_GRANT: u32 = 64;

pub struct ShmLink {
    segment: Segment,
    writer: Writer,
    reader: Reader,
    inline: InlineWriter,
    /// Whether anything was written since the last flush, and since the last urgent one.
    unflushed: bool,
    unsignalled: bool,
    /// Whether the last write found no room.
    is_full: bool,
    flow: Flow,
    /// The length of the last frame that did not fit its first record, and the bytes of the current one that are in
    /// later records or are yet to be fetched.
    last_len: u32,
    owed: usize,
    fetches: VecDeque<Descriptor>,
    /// Whether `fetches` cannot be made.
    out_of_reach: bool,
    descriptors: Vec<u64>,
    locator: Locator,
    reach: Reach,
    grantor: Arc<Grantor>,
    /// The key that the peer last used through the ring, and its uses since it was offered.
    last_granted: (u32, u32),
    socket: Socket,
    handle: ReactorHandle,
    liveness: Liveness,
    /// The peer's heartbeat, and the bytes taken from it, at the last tick.
    last_heard: Option<(u32, u64)>,
    /// Why the peer is taken to have gone, though it has written no close frame.
    lost: Option<Box<Down>>,
    /// Whether the reader has seen that nothing more will be written.
    has_ended: bool,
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
            last_granted: (0, 0),
            reader: Reader::new(&segment),
            segment,
            writer: Writer::default(),
            inline: InlineWriter::default(),
            unflushed: false,
            unsignalled: false,
            is_full: false,
            flow: Flow::default(),
            last_len: 0,
            owed: 0,
            fetches: VecDeque::new(),
            out_of_reach: false,
            descriptors: Vec::new(),
            locator: owner.arena.locator(),
            socket,
            handle,
            liveness,
            last_heard: None,
            lost: None,
            has_ended: false,
        }
    }

    fn lose_peer(&mut self, down: Down) {
        self.lost.get_or_insert_with(|| Box::new(down));
    }

    fn beat(&self) {
        self.segment.ours().heartbeat.0.fetch_add(1, Relaxed);
    }

    /// Wakes the peer's thread, unless that has been done already.
    #[inline(never)]
    fn wake_peer(&self) {
        if wake_state::signal(&self.segment) {
            self.socket.wake_peer();
        }
    }

    #[inline(always)]
    fn is_open(&self) -> bool {
        self.segment.their_close_frame() == 0 && self.lost.is_none() && !self.writer.corrupt
    }

    #[inline(always)]
    fn is_writer_blocked(&self) -> bool {
        self.segment.theirs().wake_state.0.load(SeqCst) == BLOCKED
    }

    /// Why nothing more will be written to the ring, if that is so.
    #[inline(never)]
    fn check_open(&self) -> Result<(), Down> {
        match self.segment.their_close_frame() {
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
        (self.unflushed, self.unsignalled, self.is_full) = (true, true, false);
    }

    #[inline(always)]
    fn found_full<T>(&mut self) -> Option<T> {
        self.is_full = true;
        None
    }

    /// Begins a frame that may need more than a header word and one record.
    #[inline(never)]
    fn begin_any(&mut self, frame: Frame, payload: Spans<'_>, lasting: bool) -> Option<usize> {
        // A request that may have taken effect must not be repeated through the ring.
        if self.reach.is_fenced() && frame.kind.right().is_some() {
            return None;
        }
        let len = payload.len();
        let written = match (lasting && len >= Self::RENDEZVOUS_FROM).then(|| self.write_rendezvous(frame, payload)) {
            Some(Some(had_room)) => had_room.then_some(len),
            _ => self.writer.write(&self.segment, Some(&frame), payload, false),
        };
        let written = written.or_else(|| self.found_full())?;
        self.wrote();
        Some(if written < len { written + self.resume(payload.after(written)) } else { written })
    }

    #[inline(always)]
    fn next_record(&mut self) -> Result<Option<Record>, Down> {
        loop {
            // The peer's last records are sure to be seen by a look that follows the sight of its close frame.
            let was_open = !self.has_ended;
            match self.reader.next()? {
                None if was_open && !self.is_open() => self.has_ended = true,
                None if !was_open => return self.check_open().map(|()| None),
                None => {
                    if self.is_writer_blocked() {
                        self.wake_blocked_writer();
                    }
                    return Ok(None);
                }
                record => return Ok(record),
            }
        }
    }

    /// Notes a payload of `len` bytes that its first record does not hold.
    #[inline(never)]
    fn expect_more(&mut self, len: u32, rendezvous: bool) -> Result<(), Corrupt> {
        (self.last_len, self.owed) = (len, len as usize);
        if rendezvous {
            return self.take_descriptors();
        }
        self.owed.checked_sub(self.reader.unread()).map(|owed| self.owed = owed).ok_or(Corrupt)
    }

    /// Takes the rest of `len` bytes of payload, `done` of which came from the current record, and returns how many there
    /// were. `take` is told how many came before.
    #[inline(never)]
    fn take_later_records(
        &mut self,
        mut done: usize,
        len: usize,
        take: impl Fn(&mut Reader, usize) -> usize,
    ) -> Result<usize, Down> {
        while done < len
            && let Some(record) = self.next_record()?
        {
            if record.frame.is_some() || !(1..=self.owed).contains(&self.reader.unread()) {
                return Err(Corrupt.into());
            }
            self.owed -= self.reader.unread();
            done += take(&mut self.reader, done);
        }
        Ok(done)
    }
}

impl Link for ShmLink {
    /// Longer than a polling peer takes to answer, and near what waking its thread costs.
    const ACK_TIMEOUT: Duration = Duration::from_micros(50);
    /// Below this, two copies through the ring are as fast as a fetch.
    const RENDEZVOUS_FROM: usize = MAX_RECORD_PAYLOAD;
    const READER_WAKES_WRITER: bool = true;
    const COUNTS_IN_FLIGHT: bool = true;
    const MAX_PLACEMENTS: usize = MAX_VECTORS;

    #[inline(always)]
    fn begin(&mut self, frame: &Frame, payload: Spans<'_>, lasting: bool) -> Option<usize> {
        let len = payload.len();
        if frame.kind != Kind::Send || len >= Self::RENDEZVOUS_FROM || len != frame.len as usize {
            // The copies that are made here keep the other branches from putting these in memory.
            return self.begin_any(Frame { kind: frame.kind, ..*frame }, payload.first(len), lasting);
        }
        if frame.operand == 0 && len <= inline_slot::MAX_PAYLOAD {
            self.inline.write(&self.segment, self.writer.records(), frame.ack, payload);
        } else if self.writer.write(&self.segment, Some(frame), payload, false).is_none() {
            return self.found_full();
        }
        self.wrote();
        Some(len)
    }

    #[inline(never)]
    fn resume(&mut self, payload: Spans<'_>) -> usize {
        let mut done = 0;
        while done < payload.len()
            && let Some(written) = self.writer.write(&self.segment, None, payload.after(done), false)
        {
            done += written;
            self.wrote();
        }
        self.is_full |= done < payload.len();
        done
    }

    #[inline(always)]
    fn flush(&mut self, urgent: bool) {
        if self.is_full || self.flow.says_blocked {
            self.note_fullness(urgent);
        }
        self.flow.is_serviced = false;
        // Asking again would show the peer nothing new.
        let urgent = urgent && std::mem::take(&mut self.unsignalled);
        if !(self.unflushed || self.reader.made_room || urgent) {
            return;
        }
        (self.unflushed, self.reader.made_room) = (false, false);
        if wake_state::publish(&self.segment) || urgent {
            self.wake_peer();
        }
    }

    #[inline(always)]
    fn next(&mut self) -> Result<Option<Frame>, Down> {
        let Some(record) = self.next_record()? else { return Ok(None) };
        let frame = record.frame.ok_or(Corrupt)?;
        if record.rendezvous || frame.payload_len() as usize != self.reader.unread() {
            self.expect_more(frame.payload_len(), record.rendezvous)?;
        }
        Ok(Some(frame))
    }

    #[inline(always)]
    fn next_send(&mut self) -> Arrival {
        self.reader.report();
        match self.reader.next_send() {
            Arrival::Nothing if !self.is_open() || self.is_writer_blocked() => Arrival::Unknown,
            found => found,
        }
    }

    #[inline(always)]
    fn read(&mut self, into: Spans<'_>) -> Result<usize, Down> {
        let done = self.reader.read(into);
        if done == into.len() {
            return Ok(done);
        }
        let into = into.first(into.len());
        if !self.fetches.is_empty() {
            return self.fetch(into);
        }
        self.take_later_records(done, into.len(), move |reader, done| reader.read(into.after(done)))
    }

    fn prefetch(&self) {
        self.reader.prefetch();
        self.writer.prefetch(&self.segment);
    }

    #[inline(always)]
    fn has_caught_up(&self) -> bool {
        self.reader.has_caught_up
    }

    fn needs_resend(&mut self) -> bool {
        std::mem::take(&mut self.out_of_reach)
    }

    fn skip(&mut self, len: usize) -> Result<usize, Down> {
        if !self.fetches.is_empty() {
            return Ok(self.skip_fetches(len));
        }
        let done = self.reader.skip(len);
        self.take_later_records(done, len, |reader, done| reader.skip(len - done))
    }

    fn can_hold(&mut self) -> bool {
        self.is_open()
    }

    fn set_armed(&mut self, armed: bool) {
        (self.flow.is_armed, self.flow.says_blocked) = (armed, false);
        if armed { wake_state::arm(&self.segment) } else { wake_state::disarm(&self.segment) }
    }

    fn recall(&mut self) {
        self.handle.recall();
    }

    fn start_watchdog(&mut self) {
        self.handle.start_watchdog();
    }

    fn woken(&mut self) {
        match self.socket.drain() {
            Some(true) => self.lose_peer(Down::Gone),
            Some(false) => {}
            None => self.handle.recall(),
        }
        self.beat();
        self.note_service();
        wake_state::reset(&self.segment);
    }

    /// A socket's end shows most deaths at once. The pidfd shows a peer whose child, made by a bare `clone`, has kept the socket open.
    fn tick(&mut self, now: Instant) -> bool {
        self.beat();
        self.grantor.arena().release_holds();
        let signs = Some((self.segment.theirs().heartbeat.0.load(Relaxed), self.reader.position()));
        match self.liveness.tick(std::mem::replace(&mut self.last_heard, signs) != signs) {
            _ if self.reach.peer.process.has_exited(now) => self.lose_peer(Down::Gone),
            Ok(true) => self.wake_peer(),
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

    fn place_list(&mut self, first: &Frame, list: &[Placement<'_>]) -> usize {
        if self.lost.is_none() { self.reach.place_list(&self.segment, first, list) } else { 0 }
    }

    fn lists_other_keys(&mut self, key: u32) -> bool {
        Offer::on_heap(&self.segment, key).is_some()
    }

    fn expects_poll(&mut self, len: u32) -> Option<Duration> {
        self.reach.expects_poll(&self.segment, len).then_some(polling_peer::WAIT)
    }

    fn note_poll(&mut self, came: bool) {
        self.reach.polling_peer.note_poll(came);
    }

    /// If the peer fenced it by closing, the request is flushed with the rest.
    fn is_fenced(&self) -> bool {
        self.reach.is_fenced() && self.is_open()
    }

    fn grant(&mut self, grant: &Grant) {
        let (key, uses) = &mut self.last_granted;
        *uses = if std::mem::replace(key, grant.key) == grant.key { (*uses + 1) % USES_PER_GRANT } else { 0 };
        if *uses > 0 {
            return;
        }
        let paths = self.peer_paths();
        self.grantor.grant(grant, || rendezvous::locate(&mut self.locator, paths, grant.address, grant.len));
    }

    fn revoke(&mut self, key: u32) -> Option<Arc<dyn PendingAccess>> {
        Some(Arc::new(self.grantor.revoke(key)?))
    }

    fn close(&mut self, close_frame: CloseFrame) -> Option<Arc<dyn PendingAccess>> {
        let word = CLOSED | u64::from(close_frame.fault_number()) << 32 | u64::from(close_frame.ack);
        self.segment.close(word);
        self.reach.close(&self.segment);
        self.handle.close(&mut self.socket);
        self.socket.shut_down();
        self.grantor.arena().release_holds();
        Some(Arc::new(self.grantor.revoke_all()?))
    }
}
