//! What has been posted and promised, and the check of each event against it.

use std::collections::{BTreeMap, VecDeque};
use std::fmt;

use dat_core::{
    Completion, ConnChange, ConnEvent, DATAGRAM_HEADER_LEN, DatagramPeer, DtoStatus, Exposed, Op, RemoteMemory, Window,
};

/// The status that the test injects, which nothing else causes.
pub const INJECTED: DtoStatus = DtoStatus::LocalEndpoint;

/// Bytes that differ for each number and at each offset.
pub fn pattern(number: u64, len: usize) -> Vec<u8> {
    let mut bytes = vec![0; len];
    fastrand::Rng::with_seed(number).fill(&mut bytes);
    bytes
}

pub struct Post {
    pub cookie: u64,
    pub op: Op,
    /// The bytes that a request moves, or that a receive has room for.
    pub len: usize,
    pub buffers: usize,
    pub suppressed: bool,
    /// It was posted after the connection had ended.
    pub late: bool,
    /// It was made to fail, with this status.
    pub doomed: Option<DtoStatus>,
    /// What a read or an atomic must bring.
    pub fetches: Option<Vec<u8>>,
    /// Its place among its session's messages, if it uses up a receive.
    pub message: Option<usize>,
}

impl fmt::Debug for Post {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{:?} {}", self.op, self.cookie)
    }
}

impl Post {
    pub fn new(cookie: u64, op: Op, len: usize, buffers: usize) -> Self {
        Self { cookie, op, len, buffers, suppressed: false, late: false, doomed: None, fetches: None, message: None }
    }
}

pub struct Message {
    pub cookie: u64,
    pub len: usize,
    pub immediate: Option<u32>,
    pub invalidates: Option<u32>,
}

/// One direction's posts that have not completed.
#[derive(Default)]
pub struct Lane {
    pub posts: VecDeque<Post>,
    pub failure: Option<DtoStatus>,
    /// Whether it completes on the queue that takes the connection events.
    pub beside_connection_events: bool,
}

/// One endpoint, from its creation or reset to the next reset. Its number is the endpoint's context meanwhile.
#[derive(Default)]
pub struct Session {
    pub datagram: bool,
    pub peer: Option<usize>,
    /// The connects and accepts, and the events that have answered them.
    pub attempts: usize,
    pub answers: usize,
    pub established: bool,
    pub ending: Option<ConnChange>,
    /// Its consumer disconnected or freed it.
    pub left: bool,
    /// The device failed it, which gives no connection event.
    pub faulted: bool,

    pub requests: Lane,
    pub receives: Lane,
    pub messages: Vec<Message>,
    /// How many of its messages are known to have been sent, and how many of the peer's it has received.
    pub sent: usize,
    pub received: usize,
    pub datagram_peers: Vec<DatagramPeer>,

    /// The memory that its peer uses, and what that holds once all that the peer has posted is carried out.
    pub area: Option<Exposed>,
    pub shadow: Vec<u8>,
    /// What the memory held when it was freed.
    pub revoked: Option<Vec<u8>>,
    pub window: Option<Window>,
    /// What the peer may use of the window, until it posts the send that invalidates it.
    pub granted: Option<RemoteMemory>,
}

#[derive(Default)]
pub struct Ledger {
    pub sessions: Vec<Session>,
    pub shared_receives: BTreeMap<u64, Post>,
    /// The lengths of the datagrams that have not arrived, by cookie.
    pub datagrams: BTreeMap<u64, usize>,
    /// Whether anything has been done that may break a connection, and whether that includes silence.
    pub breakable: bool,
    pub silenced: bool,
    pub tally: BTreeMap<String, u64>,
}

fn contents(done: &Completion) -> Vec<u8> {
    done.buffers.iter().map(|buffer| &buffer[..]).collect::<Vec<_>>().concat()
}

impl Session {
    pub fn contents(&self) -> Vec<u8> {
        let mut bytes = vec![0; self.shadow.len()];
        self.area.as_ref().unwrap().read(0, &mut bytes).unwrap();
        bytes
    }
}

impl Lane {
    /// After one failure, everything is flushed.
    fn note(&mut self, result: Result<(), DtoStatus>) {
        assert!(self.failure.is_none() || result == Err(DtoStatus::Flushed), "{result:?} follows {:?}", self.failure);
        self.failure = self.failure.or(result.err());
    }

    fn failed_itself(&self) -> bool {
        self.failure.is_some_and(|status| status != DtoStatus::Flushed)
    }
}

impl Ledger {
    pub fn count(&mut self, what: impl Into<String>) {
        *self.tally.entry(what.into()).or_default() += 1;
    }

    fn count_outcome(&mut self, op: Op, result: Result<(), DtoStatus>) {
        self.count(result.map_or_else(|status| format!("{status:?}"), |()| format!("{op:?}:Ok")));
    }

    pub fn check_completion(&mut self, done: &Completion) {
        let session = done.endpoint.context as usize;
        let post = match done.op {
            Op::Receive | Op::ReceiveImmediate | Op::DatagramReceive => self.end_receive(session, done),
            op => {
                let post = self.end_request(session, done.cookie, op, done.result);
                assert_eq!(done.len, if done.result.is_ok() { post.len } else { 0 });
                if let (Ok(()), Some(expected)) = (done.result, &post.fetches) {
                    assert!(contents(done) == *expected, "{op:?} fetched the wrong bytes");
                }
                post
            }
        };
        assert_eq!(done.buffers.len(), post.buffers);
    }

    pub fn end_request(&mut self, session: usize, cookie: u64, op: Op, result: Result<(), DtoStatus>) -> Post {
        self.pass_suppressed(session, Some(cookie));
        let post = self.sessions[session].requests.posts.pop_front().expect("a request completed twice");
        assert_eq!((cookie, op), (post.cookie, post.op), "requests completed out of order");
        assert!(!(post.suppressed && result.is_ok()), "a suppressed request reported its success");
        self.settle_request(session, &post, result);
        self.count_outcome(op, result);
        post
    }

    /// Takes the suppressed requests that made no event before `cookie`'s as having succeeded.
    fn pass_suppressed(&mut self, session: usize, cookie: Option<u64>) {
        while self.sessions[session].requests.posts.front().is_some_and(|it| it.suppressed && Some(it.cookie) != cookie)
        {
            let post = self.sessions[session].requests.posts.pop_front().unwrap();
            self.settle_request(session, &post, Ok(()));
            self.count("suppressed");
        }
    }

    fn settle_request(&mut self, session: usize, post: &Post, result: Result<(), DtoStatus>) {
        let revoked = self.sessions[session].peer.is_some_and(|peer| self.sessions[peer].revoked.is_some());
        let session = &mut self.sessions[session];
        // Datagrams complete as they are posted, so more may follow one that failed before the core knows of it.
        if !session.datagram {
            session.requests.note(result);
        }
        match result {
            Ok(()) => {
                assert!(post.doomed.is_none() && !post.late, "{post:?} succeeded");
                session.sent = post.message.map_or(session.sent, |index| index + 1);
            }
            Err(DtoStatus::Flushed) => {}
            Err(INJECTED) => assert!(self.breakable),
            Err(DtoStatus::Transport) => assert!(self.silenced),
            Err(DtoStatus::RemoteResponder) if post.op == Op::Send => {}
            Err(DtoStatus::RemoteAccess) if revoked && post.op != Op::Send && post.len > 0 => {}
            Err(status) => assert_eq!(post.doomed, Some(status), "{post:?} took the blame"),
        }
    }

    fn end_receive(&mut self, session: usize, done: &Completion) -> Post {
        let shared = self.shared_receives.remove(&done.cookie).inspect(|_| self.count("shared-receive"));
        assert!(shared.is_none() || done.result != Err(DtoStatus::Flushed), "a shared receive was flushed");
        let this = &mut self.sessions[session];
        let post = shared.or_else(|| this.receives.posts.pop_front()).expect("a receive completed twice");
        assert_eq!(done.cookie, post.cookie, "receives completed out of order");
        if this.datagram {
            self.check_datagram(done);
        } else {
            this.receives.note(done.result);
            if done.result != Err(DtoStatus::Flushed) {
                self.check_message(session, &post, done);
            }
        }
        self.count_outcome(done.op, done.result);
        post
    }

    fn check_message(&mut self, session: usize, post: &Post, done: &Completion) {
        let this = &self.sessions[session];
        let message = &self.sessions[this.peer.expect("a message came from nobody")].messages[this.received];
        if message.immediate.is_none() && message.len > post.len {
            return assert_eq!(done.result, Err(DtoStatus::LocalLength));
        }
        assert_eq!((done.result, done.len), (Ok(()), message.len));
        assert_eq!((done.immediate, done.invalidated), (message.immediate, message.invalidates));
        assert!(done.immediate.is_some() || contents(done) == pattern(message.cookie, message.len), "wrong bytes");
        self.sessions[session].received += 1;
        if done.invalidated.is_some() {
            assert_eq!(self.sessions[session].window.take().unwrap().bound(), None);
            self.count("invalidated");
        }
    }

    fn check_datagram(&mut self, done: &Completion) {
        if done.result.is_ok() {
            let bytes = contents(done);
            let (cookie, rest) = bytes[DATAGRAM_HEADER_LEN..].split_first_chunk().unwrap();
            let cookie = u64::from_le_bytes(*cookie);
            assert_eq!(self.datagrams.remove(&cookie), Some(8 + rest.len()), "a datagram came twice, or cut short");
            assert!(rest == pattern(cookie, rest.len()), "wrong bytes");
        }
    }

    pub fn check_connection_event(&mut self, event: &ConnEvent) {
        self.count(format!("{:?}", event.change));
        let session = &mut self.sessions[event.endpoint.context as usize];
        assert!(self.breakable || event.change != ConnChange::Broken, "it broke unprovoked: {}", event.cause);
        assert!(self.silenced || event.change != ConnChange::Unreachable, "{}", event.cause);
        assert_eq!(session.ending, None, "an event followed the ending");
        if session.datagram {
            session.datagram_peers.extend(event.datagram.iter().map(|link| link.peer));
            match event.change {
                ConnChange::Broken if session.answers == session.attempts => session.ending = Some(event.change),
                _ => session.answers += 1,
            }
            return assert!(session.answers <= session.attempts);
        }
        assert_eq!(session.attempts, 1, "an endpoint that never connected had an event");
        if event.change == ConnChange::Established {
            assert!(!std::mem::replace(&mut session.established, true), "it was established twice");
            let peer = (session.peer.expect("nobody accepted") as u64).to_le_bytes();
            return assert!(event.private_data.is_empty() || event.private_data == peer);
        }
        assert!(!session.established || matches!(event.change, ConnChange::Disconnected | ConnChange::Broken));
        session.ending = Some(event.change);
        for lane in [&session.requests, &session.receives].into_iter().filter(|lane| lane.beside_connection_events) {
            assert!(lane.posts.iter().all(|post| post.late || post.suppressed), "the ending came before the flush");
        }
    }

    /// Checks that nothing is owed, once every endpoint has been freed and every queue read.
    pub fn close(&mut self) {
        (0..self.sessions.len()).for_each(|session| self.pass_suppressed(session, None));
        for (number, session) in self.sessions.iter().enumerate() {
            let left = session.requests.posts.front().or(session.receives.posts.front());
            assert!(left.is_none(), "session {number}: {left:?} never completed");
            if session.datagram {
                continue;
            }
            let ends = session.attempts == 1 && !session.faulted;
            assert_eq!(session.ending.is_some(), ends, "session {number} had the wrong number of endings");
            if (session.requests.failed_itself() || session.receives.failed_itself()) && ends && !session.left {
                assert_eq!(session.ending, Some(ConnChange::Broken), "session {number} had a failure");
            }
            let Some(peer) = session.peer.map(|peer| &self.sessions[peer]) else { continue };
            assert!(peer.received >= session.sent, "session {number} sent a message that was never received");
            if session.requests.failure == Some(DtoStatus::RemoteResponder) {
                assert_eq!(peer.receives.failure, Some(DtoStatus::LocalLength), "session {number}");
            }
            if let Some(frozen) = &session.revoked {
                assert!(session.contents() == *frozen, "session {number}'s memory changed after it was freed");
            } else if peer.requests.failure.is_none() {
                assert!(session.contents() == session.shadow, "session {number}'s memory is not as its peer left it");
            }
        }
    }
}
