//! Feeds a queue pair seeded frames that are mostly plausible and now and then nonsense. It must break that connection
//! at worst: no panic, no lost cookie, and no byte read or written without the right.
//!
//! `UDAPL_MODEL_SEEDS=FIRST..END` runs other seeds than the quick set.

mod arena;
mod script;
#[path = "../model/seeds.rs"]
mod seeds;

use std::collections::{BTreeSet, VecDeque};
use std::sync::Arc;

use arena::{Arena, PLOT, SECRET};
use dat_core::raw::Segment;
use dat_core::{
    Access, Address, ConnChange, DtoStatus, Endpoint, EndpointConfig, Event, EventQueue, Op, PostFlags, RemoteMemory,
    Window, Work, Zone,
};
use fastrand::Rng;
use locks::Mutex;
use script::{SCRIPTED, Script};
use soft::{CloseFrame, Down, Frame, Kind};

const QUICK_SEEDS: std::ops::Range<u64> = 0..3000;
const STEPS: usize = 150;
/// The value of every payload byte from the peer.
const FOREIGN: u8 = 0xee;

/// Words from each cause for which the quick set must see a connection broken.
const CAUSES: [&str; 10] = [
    "acknowledged a request that was not sent",
    "longer than any message",
    "resumed what was not paused",
    "mixed up datagrams",
    "not on 8 aligned bytes",
    "too many reads",
    "matches no request",
    "refused the peer's",
    "tried to invalidate",
    "did not fit",
];

struct Run {
    chance: Rng,
    /// One choice in this many is wild.
    wildness: u32,
    script: Arc<Mutex<Script>>,
    zone: Zone,
    queue: EventQueue,
    victim: Endpoint,
    arena: Arena,
    /// Each with the rights that the peer has to it.
    targets: Vec<(RemoteMemory, Access)>,
    window: Window,
    /// The victim's requests and receives, oldest first. A cookie is its segment's address.
    posted: [VecDeque<Segment>; 2],
    /// What a sane peer would know: the requests that it has seen, and the lengths of the responses that it owes.
    seen: u32,
    owed: VecDeque<u32>,
    paused: bool,
    may_restart: bool,
    endings: Vec<Box<str>>,
}

impl Run {
    fn new(seed: u64) -> Self {
        let (mut chance, (adapter, script)) = (Rng::with_seed(seed), script::open(seed));
        let (zone, queue, mut arena) =
            (adapter.create_zone().unwrap(), adapter.create_queue(256).unwrap(), Arena::new());
        let victim = adapter.create_endpoint(&EndpointConfig::new(&zone, &queue)).unwrap();
        victim.connect(Address::LOOPBACK, SCRIPTED, &[], None).unwrap();
        script.lock().can_hold = chance.bool();

        let mut targets = Vec::new();
        for access in [Access::REMOTE_WRITE, Access::REMOTE_READ, Access::REMOTE_ATOMIC, Access::LOCAL_WRITE] {
            let remote = arena.register(&zone, access).unwrap().remote();
            if access != Access::LOCAL_WRITE {
                arena.open(remote.address, PLOT, access != Access::REMOTE_READ);
            }
            targets.push((remote, access));
        }
        let elsewhere = arena.register(&adapter.create_zone().unwrap(), Access::all()).unwrap();
        let freed = arena.register(&zone, Access::all()).unwrap();
        freed.free().unwrap();
        targets.extend([elsewhere, freed].map(|region| (region.remote(), Access::empty())));

        let (window, region) = (zone.create_window().unwrap(), arena.register(&zone, Access::LOCAL_WRITE).unwrap());
        let binding = region.binding(PLOT / 4, PLOT / 2, Access::all()).unwrap();
        let remote = victim.bind(&window, &binding, 0, PostFlags::SUPPRESS).unwrap();
        arena.open(remote.address, PLOT / 2, true);
        targets.push((remote, Access::REMOTE_WRITE | Access::REMOTE_READ));

        let (wildness, (posted, owed, endings)) = (8 << chance.u32(..7), Default::default());
        let (seen, paused, may_restart) = Default::default();
        Self {
            chance,
            wildness,
            script,
            zone,
            queue,
            victim,
            arena,
            targets,
            window,
            posted,
            seen,
            owed,
            paused,
            may_restart,
            endings,
        }
    }

    fn is_wild(&mut self) -> bool {
        self.chance.u32(..self.wildness) == 0
    }

    /// Mostly `sane`, and otherwise a near miss or an extreme.
    fn vary(&mut self, sane: u64) -> u64 {
        if !self.is_wild() {
            return sane;
        }
        let (near, any) = (self.chance.u64(1..=2 * PLOT as u64), self.chance.u64(..));
        let misses = [1, u64::MAX, 8, 8u64.wrapping_neg(), near, near.wrapping_neg(), 1 << 31, 1 << 32];
        let choices =
            misses.map(|miss| sane.wrapping_add(miss)).into_iter().chain([0, u64::MAX, near.wrapping_neg(), any]);
        self.chance.choice(choices.collect::<Vec<_>>()).unwrap()
    }

    fn post(&mut self) {
        let (kind, memory) = (self.chance.u8(..9), RemoteMemory::default());
        let len = if kind == 0 { 8 } else { self.chance.u32(100..PLOT as u32 - 16) };
        let Some(segment) = self.arena.segment(&self.zone, len) else { return };
        let works = [Work::FetchAdd(memory, 1), Work::Read(memory), Work::Write(memory), Work::Send];
        let work = works.get(usize::from(kind));
        let flags = if self.chance.u8(..4) == 0 { PostFlags::FENCE } else { PostFlags::empty() };
        self.arena.open(segment.address, len as usize, !matches!(work, Some(Work::Write(_) | Work::Send)));
        // SAFETY: the segment is this post's alone, and the arena outlives its registration.
        let posted = unsafe {
            match work {
                Some(work) => self.victim.post_raw(work, &[segment], segment.address, flags),
                None => self.victim.post_recv_raw(&[segment], segment.address),
            }
        };
        self.posted[usize::from(work.is_none())].extend(posted.ok().map(|()| segment));
    }

    fn sane_kind(&mut self) -> Kind {
        use Kind::*;
        match self.chance.u8(..4) {
            _ if std::mem::take(&mut self.may_restart) => Restart,
            0 | 1 if !self.owed.is_empty() => Response,
            2 if self.paused => Ready,
            _ => {
                let kinds = [Ack, NotReady, Send, Send, Write, WriteImmediate, Immediate, Read, FetchAdd, CompareSwap];
                self.chance.choice(kinds).unwrap()
            }
        }
    }

    fn feed_frame(&mut self) {
        let kind = if self.is_wild() { Kind::from_number(self.chance.u8(1..=14)).unwrap() } else { self.sane_kind() };
        let (wild, right) = (self.is_wild(), kind.right().unwrap_or(Access::REMOTE_WRITE));
        let targets: Vec<_> = self.targets.iter().filter(|(_, access)| wild || access.contains(right)).collect();
        let target = self.chance.choice(targets).unwrap().0;
        let len = match kind {
            Kind::Response => self.owed.pop_front().unwrap_or(8),
            Kind::FetchAdd | Kind::CompareSwap => 8,
            _ => self.chance.u32(..=100),
        };
        let offset = if self.chance.bool() { 0 } else { target.len.saturating_sub(len.into()) };
        let frame = Frame {
            kind,
            ack: self.vary(self.seen.into()) as u32,
            len: self.vary(len.into()) as u32,
            key: self.vary(target.key.into()) as u32,
            address: self.vary(target.address + offset),
            operand: self.chance.u64(..2) << 60,
            swap: 1 << 60,
        };
        self.paused = kind == Kind::NotReady || (self.paused && kind != Kind::Ready);
        let copies = if self.is_wild() { 100 } else { 1 };
        let stream = &mut self.script.lock().to_card;
        stream.frames.extend(std::iter::repeat_n(frame, copies));
        stream.bytes.extend(std::iter::repeat_n(FOREIGN, copies * frame.payload_len().min(4 * PLOT as u32) as usize));
    }

    fn hear(&mut self) {
        let mut script = self.script.lock();
        assert!(!script.from_card.bytes.contains(&SECRET), "the peer was sent a byte that it has no right to");
        script.from_card.bytes.clear();
        // The newest frame may not be whole yet, and acknowledging that would be nonsense.
        let whole = script.from_card.frames.len().saturating_sub((script.room == 0).into());
        for frame in script.from_card.frames.drain(..whole) {
            match frame.kind {
                Kind::Ready => self.may_restart = true,
                Kind::Ack | Kind::NotReady | Kind::Restart | Kind::Response => {}
                _ if self.paused => {}
                kind => {
                    self.seen += 1;
                    self.owed.extend(kind.is_answered().then_some(frame.len));
                }
            }
        }
    }

    fn poll(&mut self) {
        while let Some(event) = self.queue.try_next().unwrap() {
            match event {
                Event::Completion(done) => {
                    let receives = matches!(done.op, Op::Receive | Op::ReceiveImmediate);
                    let segment = self.posted[usize::from(receives)].pop_front().expect("a post completed twice");
                    assert_eq!(done.cookie, segment.address);
                    assert!(done.op == Op::ReceiveImmediate || done.len <= segment.len as usize);
                    self.arena.seal(segment.address, segment.len as usize);
                    if done.invalidated.is_some() {
                        assert_eq!(self.window.bound(), None);
                        self.arena.seal(self.targets.last().unwrap().0.address, PLOT / 2);
                    }
                }
                Event::Connection(event) if event.change == ConnChange::Established => {}
                Event::Connection(event) => self.endings.push(event.cause),
                other => panic!("{other:?}"),
            }
        }
        self.hear();
    }

    fn step(&mut self) {
        match self.chance.u8(..8) {
            0 | 1 => self.post(),
            2..5 => self.feed_frame(),
            _ => {
                let mut script = self.script.lock();
                script.room += 1 << self.chance.u32(..10);
                script.allowance += 1 << self.chance.u32(..12);
                drop(script);
                self.poll();
            }
        }
    }

    fn end(&mut self) {
        let close_frame = CloseFrame::from_numbers(self.vary(self.seen.into()) as u32, self.chance.u8(..3));
        let down = self.chance.choice([Down::Closed(close_frame), Down::Gone, Down::Silent("silence".into())]);
        let mut script = self.script.lock();
        (script.down, script.allowance) = (down, usize::MAX);
        drop(script);
        // Each poll takes only so many frames.
        for _ in 0..1000 {
            self.poll();
            if !self.endings.is_empty() {
                break;
            }
        }
        assert!(self.script.lock().closed, "the link was left open");
        assert_eq!((self.endings.len(), self.posted.each_ref().map(VecDeque::len)), (1, [0, 0]));
        self.arena.check();
    }
}

/// Shows that another connection with the same zone and queue still works.
fn check_bystander(run: &Run, bystander: &Endpoint) {
    bystander.post_recv(run.zone.buffer(8).unwrap(), 1).unwrap();
    bystander.post_send(run.zone.buffer_from(b"unharmed").unwrap(), 2).unwrap();
    let outcomes: Vec<(Vec<u8>, Result<(), DtoStatus>)> = (0..10)
        .filter_map(|_| match run.queue.try_next().unwrap()? {
            Event::Completion(done) => Some((done.buffers[0].to_vec(), done.result)),
            other => panic!("{other:?}"),
        })
        .collect();
    assert_eq!(outcomes, [(); 2].map(|()| (b"unharmed".to_vec(), Ok(()))));
}

#[test]
fn nonsense_breaks_only_its_own_connection() {
    let mut causes = BTreeSet::new();
    for seed in seeds::chosen(QUICK_SEEDS) {
        let outcome = std::panic::catch_unwind(|| {
            let mut run = Run::new(seed);
            let bystander = run.zone.adapter().create_endpoint(&run.victim.config().unwrap()).unwrap();
            bystander.connect(Address::LOOPBACK, SCRIPTED + 1, &[], None).unwrap();
            for _ in 0..STEPS {
                if run.endings.is_empty() {
                    run.step();
                }
            }
            run.end();
            check_bystander(&run, &bystander);
            run.endings.remove(0)
        });
        let ending = outcome.unwrap_or_else(|_| panic!("seed {seed} failed"));
        causes.extend(CAUSES.iter().filter(|cause| ending.contains(**cause)));
    }
    if seeds::chosen(QUICK_SEEDS) == QUICK_SEEDS {
        assert_eq!(causes, CAUSES.iter().collect());
    }
}
