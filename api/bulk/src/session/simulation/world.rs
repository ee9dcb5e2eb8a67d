//! Two sessions with simulated drivers, in simulated time.

use std::cmp::Reverse;
use std::collections::{BinaryHeap, VecDeque};
use std::time::{Duration, Instant};

use dat_core::RemoteMemory;

use super::ledger::{Cells, Ledger, POOL, cells_in, cells_of};
use super::network::{Condition, Connection, Event, Link, Packet};
use crate::session::{
    Action, Dial, Ending, FRAME_LEN, Keys, KeysAnswer, Load, Need, PROBE_LEN, PathInfo, Piece, RailId, RailInfo, Reach,
    Session, StageAnswer,
};
use crate::{Descriptor, Error, ErrorKind, Transport};

/// Path 0 is tcp, and the others are cards.
pub const PATHS: usize = 9;
pub const MS: Duration = Duration::from_millis(1);

#[derive(PartialEq, Eq, PartialOrd, Ord)]
enum Due {
    /// The first packet that a side has sent on a connection.
    Packet(usize, usize),
    Dial(RailId, usize, u8),
    Close(usize, RailId),
    Copy(usize, GpuCopy),
}

/// A copy for a rail's slot.
#[derive(PartialEq, Eq, PartialOrd, Ord)]
enum GpuCopy {
    Own(RailId, u8, Cells),
    /// With whether it writes to this side's memory.
    ForPeer(RailId, u8, bool),
}

pub struct Side {
    pub session: Session,
    /// Its process. Its cards go on.
    pub is_stopped: bool,
    events: VecDeque<(RailId, Event)>,
    /// The rails that it has and has not freed, with the tokens of the fences that wait for that.
    rails: Vec<(RailId, Vec<u64>)>,
    closes: Vec<RailId>,
    copied: Vec<GpuCopy>,
}

pub struct World {
    pub now: Instant,
    pub random: fastrand::Rng,
    /// The client is first.
    pub sides: [Side; 2],
    pub links: Vec<Link>,
    pub ledger: Ledger,
    connections: Vec<Connection>,
    /// While the GPUs are hung, the copies that each side has begun.
    hung_copies: Option<Vec<(usize, GpuCopy)>>,
    due: BinaryHeap<Reverse<(Instant, Due)>>,
}

fn info(path: usize) -> PathInfo {
    let (transport, name) = (if path == 0 { Transport::Tcp } else { Transport::Rdma }, format!("path {path}"));
    PathInfo { name, transport, rank: transport as u8, carries_data: true, lanes: 2, spares_first_lane: path == 0 }
}

fn piece_len(piece: &Piece) -> (u64, u64) {
    match &piece.load {
        Load::Probe => (PROBE_LEN as u64, PROBE_LEN as u64),
        Load::Job { layout, stretch, .. } if layout.is_write => (stretch.bytes, 0),
        Load::Job { stretch, .. } => (0, stretch.bytes),
    }
}

impl World {
    /// Connects two sides over so many paths, once `shape` has changed their links.
    pub fn new(seed: u64, paths: usize, shape: impl FnOnce(&mut [Link])) -> Self {
        let now = Instant::now();
        let side = |is_client| Side {
            session: Session::new(is_client, now, now + 10_000 * MS, 60_000 * MS),
            is_stopped: false,
            events: VecDeque::new(),
            rails: Vec::new(),
            closes: Vec::new(),
            copied: Vec::new(),
        };
        let link = |path| Link {
            condition: Condition::Sound,
            speed: if path == 0 { 1e8 } else { 1e9 },
            latency: Duration::from_micros(10),
            loss: (0.0, Duration::ZERO),
            reach: [Reach::Direct; 2],
            free_at: [now; 2],
        };
        let mut world = Self {
            now,
            random: fastrand::Rng::with_seed(seed),
            sides: [side(true), side(false)],
            links: (0..paths).map(link).collect(),
            ledger: Ledger::default(),
            connections: Vec::new(),
            hung_copies: None,
            due: BinaryHeap::new(),
        };
        shape(&mut world.links);
        (0..paths).for_each(|path| world.sides[0].session.add_path(path, info(path)));
        assert!(world.run_until(10_000 * MS, |world| world.sides.iter().all(|side| side.session.has_been_open())));
        world
    }

    pub fn session(&mut self, side: usize) -> &mut Session {
        self.sides[side].session.set_time(self.now);
        &mut self.sides[side].session
    }

    pub fn run_for(&mut self, time: Duration) {
        self.run_until(time, |_| false);
    }

    /// Returns whether `is_done` held within the time.
    pub fn run_until(&mut self, time: Duration, is_done: impl Fn(&Self) -> bool) -> bool {
        let end = self.now + time;
        (0..2).for_each(|side| self.drive(side));
        while !is_done(self) {
            let running = self.sides.iter().filter(|side| !side.is_stopped);
            let timers = running.filter_map(|side| side.session.timeout());
            let Some(at) = timers.chain(self.due.peek().map(|due| due.0.0)).min().filter(|at| *at <= end) else {
                self.now = end;
                return false;
            };
            self.now = self.now.max(at);
            while self.due.peek().is_some_and(|due| due.0.0 <= self.now) {
                match self.due.pop().unwrap().0.1 {
                    Due::Packet(connection, sender) => self.deliver(connection, sender),
                    Due::Dial(id, path, lane) => self.finish_dial(Dial { id, path, lane, is_retry: false }),
                    Due::Close(side, id) => self.sides[side].closes.push(id),
                    Due::Copy(side, copy) => self.finish_copy(side, copy),
                }
            }
            for side in 0..2 {
                let Side { session, events, closes, copied, .. } = &self.sides[side];
                let has_news = !events.is_empty() || !closes.is_empty() || !copied.is_empty();
                if has_news || session.timeout().is_some_and(|at| at <= self.now) {
                    self.drive(side);
                }
            }
        }
        true
    }

    pub fn set_condition(&mut self, path: usize, condition: Condition) {
        self.links[path].condition = condition;
        self.deliver_held();
    }

    pub fn set_stopped(&mut self, side: usize, is_stopped: bool) {
        self.sides[side].is_stopped = is_stopped;
        self.ledger.note_pause(side, self.now);
        self.deliver_held();
    }

    pub fn set_gpus_hung(&mut self, are_hung: bool) {
        let begun = std::mem::replace(&mut self.hung_copies, are_hung.then(Vec::new));
        begun.into_iter().flatten().for_each(|(side, copy)| self.start_copy(side, copy));
    }

    /// Has one side's card give up on a connection that is up, if there is one on the path.
    pub fn break_connection(&mut self, side: usize, path: usize) {
        if let Some(connection) = self.connections.iter().find(|it| it.path == path && it.is_open[side]) {
            self.sides[side].events.push_back((connection.id, Event::Ended(Ending::Unreachable)));
        }
    }

    fn deliver_held(&mut self) {
        (0..2 * self.connections.len()).for_each(|index| self.deliver(index / 2, index % 2));
    }

    fn connection(&self, id: RailId) -> usize {
        self.connections.iter().rposition(|connection| connection.id == id).unwrap()
    }

    fn send(&mut self, index: usize, side: usize, packet: Packet, bytes: u64) {
        let connection = &mut self.connections[index];
        let at = self.links[connection.path].send(side, bytes + 64, self.now, &mut self.random);
        connection.packets[side].push_back((packet, bytes, at));
        self.due.push(Reverse((at, Due::Packet(index, side))));
    }

    fn deliver(&mut self, index: usize, sender: usize) {
        let receiver = 1 - sender;
        loop {
            let Connection { id, path, is_open, ref mut packets, .. } = self.connections[index];
            // A stopped process leaves its sockets unread.
            let is_held = path == 0 && self.sides[receiver].is_stopped;
            let Some((_, bytes, at)) = packets[sender].front() else { return };
            if *at > self.now || is_held || !self.links[path].passes(*bytes) {
                return;
            }
            let event = match packets[sender].pop_front().unwrap().0 {
                _ if !is_open[receiver] => continue,
                Packet::Frame(frame) => {
                    self.send(index, receiver, Packet::Response(None), 0);
                    Event::Frame(frame)
                }
                Packet::Request(piece) => {
                    let (len, slot) = (piece_len(&piece).1, piece.staging.filter(|it| it.there == Reach::Staged));
                    match slot {
                        Some(staging) => {
                            self.connections[index].slots[receiver][usize::from(staging.slot)] = cells_in(&piece)
                        }
                        None => cells_in(&piece).into_iter().for_each(|cells| self.ledger.serve(receiver, cells)),
                    }
                    self.send(index, receiver, Packet::Response(Some(piece)), len);
                    continue;
                }
                Packet::Response(None) => Event::FrameSent,
                Packet::Response(Some(piece)) => {
                    let direct = cells_in(&piece).filter(|_| piece.staging.is_none_or(|staging| !staging.here));
                    direct.into_iter().for_each(|cells| self.ledger.touch(cells));
                    Event::PieceDone
                }
                Packet::End(how) => Event::Ended(how),
            };
            self.sides[receiver].events.push_back((id, event));
        }
    }

    /// A GPU goes on while its process is stopped.
    fn finish_copy(&mut self, side: usize, copy: GpuCopy) {
        match &copy {
            GpuCopy::Own(.., cells) => self.ledger.touch(cells.clone()),
            GpuCopy::ForPeer(id, slot, true) => {
                let index = self.connection(*id);
                let cells = self.connections[index].slots[side][usize::from(*slot)].take();
                self.ledger.serve(side, cells.expect("the slot was written before its copy"));
            }
            GpuCopy::ForPeer(..) => {}
        }
        self.sides[side].copied.push(copy);
    }

    fn start_copy(&mut self, side: usize, copy: GpuCopy) {
        if let Some(hung) = &mut self.hung_copies {
            return hung.push((side, copy));
        }
        let time = Duration::from_micros(1 << self.random.u8(..14));
        self.due.push(Reverse((self.now + time, Due::Copy(side, copy))));
    }

    fn finish_dial(&mut self, dial: Dial) {
        let Dial { id, path, lane, .. } = dial;
        if self.sides[0].is_stopped {
            return self.due.push(Reverse((self.now + 50 * MS, Due::Dial(id, path, lane))));
        }
        if !self.links[path].passes(0) || self.sides[1].is_stopped || self.sides[1].session.is_over() {
            self.session(0).handle_dial_failure(dial, Error::new(ErrorKind::TimedOut, "no answer came"), false);
            return self.drive(0);
        }
        self.connections.push(Connection {
            id,
            path,
            is_open: [true; 2],
            slots: Default::default(),
            packets: Default::default(),
        });
        self.session(1).add_path(path, info(path));
        for side in 0..2 {
            let scratch = RemoteMemory::default();
            self.sides[side].rails.push((id, Vec::new()));
            self.session(side).handle_connected(RailInfo {
                id,
                path,
                lane,
                requests: 1000,
                request_len: 1 << 20,
                scratch,
            });
            self.drive(side);
        }
    }

    /// Does all that a side's driver has to do now.
    pub fn drive(&mut self, side: usize) {
        if self.sides[side].is_stopped {
            return;
        }
        self.session(side);
        while let Some((id, event)) = self.sides[side].events.pop_front() {
            let session = &mut self.sides[side].session;
            match event {
                Event::Frame(frame) => session.handle_frame(id, &frame),
                Event::FrameSent => session.handle_frames_sent(id, 1),
                Event::PieceDone => session.handle_piece_done(id),
                Event::Ended(how) => session.handle_ended(id, how, "it broke"),
            }
        }
        for copy in std::mem::take(&mut self.sides[side].copied) {
            match copy {
                GpuCopy::Own(id, slot, _) => self.session(side).handle_copied(id, slot, Ok(()), 0),
                GpuCopy::ForPeer(id, slot, _) => {
                    self.session(side).handle_copied_for_peer(id, slot, StageAnswer::Done, 0)
                }
            }
        }
        std::mem::take(&mut self.sides[side].closes).into_iter().for_each(|id| self.free(side, id));
        self.session(side).handle_timeout();
        loop {
            self.session(side).settle();
            let actions = std::mem::take(&mut self.session(side).actions);
            let has_posted = self.post(side);
            if actions.is_empty() && !has_posted {
                break;
            }
            actions.into_iter().for_each(|action| self.act(side, action));
        }
        let session = &mut self.sides[side].session;
        session.hidden_notifications().into_iter().for_each(|count| session.show_notifications(count));
        self.ledger.observe(side, session, self.now);
    }

    fn post(&mut self, side: usize) -> bool {
        let mut has_posted = false;
        for place in 0..self.sides[side].rails.len() {
            let id = self.sides[side].rails[place].0;
            if self.sides[side].session.need(id) != Need::Post {
                continue;
            }
            has_posted = true;
            let (index, mut frame) = (self.connection(id), [0; FRAME_LEN]);
            while let Some(len) = self.sides[side].session.fill_frame(id, &mut frame) {
                self.send(index, side, Packet::Frame(frame[..len].into()), len as u64);
            }
            if let Some(piece) = self.sides[side].session.take_piece(id) {
                let len = piece_len(&piece).0;
                self.send(index, side, Packet::Request(piece), len);
            }
        }
        has_posted
    }

    fn act(&mut self, side: usize, action: Action) {
        match action {
            Action::Dial(Dial { id, path, lane, .. }) => {
                let time = if self.links[path].passes(0) { MS / 4 } else { 100 * MS };
                self.due.push(Reverse((self.now + time, Due::Dial(id, path, lane))));
            }
            Action::Close(id) => self.due.push(Reverse((self.now + MS * self.random.u32(..4), Due::Close(side, id)))),
            Action::Fence { token, rail } => match self.sides[side].rails.iter_mut().find(|(id, _)| *id == rail.rail) {
                Some((_, tokens)) => tokens.push(token),
                None => self.session(side).handle_fenced(token),
            },
            Action::Resolve(id, loan) => {
                assert!(loan.id == POOL || loan == Descriptor::STAGING);
                let reach = self.links[self.connections[self.connection(id)].path].reach[side];
                self.session(side).handle_resolved(id, loan, KeysAnswer::Known(Keys::default(), reach));
            }
            Action::Copy(it) => {
                self.start_copy(side, GpuCopy::Own(it.rail, it.slot, cells_of(it.job, &it.layout, &it.stretch)))
            }
            Action::CopyForPeer(it) => {
                self.start_copy(side, GpuCopy::ForPeer(it.rail, it.slot, it.is_write && !it.map.ranges.is_empty()));
            }
            Action::CheckLink(path) if self.links[path].condition == Condition::Down(side) => {
                self.session(side).handle_link_down(path);
            }
            _ => {}
        }
    }

    fn free(&mut self, side: usize, id: RailId) {
        let index = self.connection(id);
        self.connections[index].is_open[side] = false;
        // A card's peer hears nothing of it.
        if self.connections[index].path == 0 {
            self.send(index, side, Packet::End(Ending::Disconnected), 0);
        }
        let rails = &mut self.sides[side].rails;
        let (_, tokens) = rails.remove(rails.iter().position(|(known, _)| *known == id).unwrap());
        self.session(side).handle_closed(id);
        tokens.into_iter().for_each(|token| self.session(side).handle_fenced(token));
    }
}
