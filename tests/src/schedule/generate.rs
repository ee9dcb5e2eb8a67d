//! Makes a schedule from a seed.
//!
//! A schedule is a few rounds. In each, both sides take steps that never block, and then may await work that a correct
//! provider must finish. A `Meet` ends the round, so a side with nothing to await is quiet while the other awaits.

use fastrand::Rng;
use udapl::{Close, PostFlags};

use super::plan::{
    Area, Content, Kind, Link, Local, MAX_AREAS, MAX_LINKS, Manner, Place, Posted, Queues, Receive, Request, Schedule,
    Slot, Source, Step,
};

pub(super) const LONGEST: usize = 1300 << 10;
/// Every shared receive must fit the longest message, so that is kept short.
const LONGEST_SHARED: usize = 48 << 10;

/// How far an area's key has got.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Key {
    Unbound,
    /// By the owner's request with this cookie.
    Binding(usize),
    Usable,
    Revoked,
}

struct Generator {
    rng: Rng,
    plan: Schedule,
    last_meet: usize,
    /// By area: its key, and the last request that needs it.
    keys: Vec<(Key, Option<usize>)>,
    /// By link and side: the requests that are known to be over, and whether a graceful disconnect forbids more.
    settled: [[usize; 2]; MAX_LINKS],
    draining: [[bool; 2]; MAX_LINKS],
    /// By side: posted work whose own region has not been freed.
    regions: [Vec<Posted>; 2],
    /// Transfers of over a MiB that may still be made.
    huge: u32,
    /// Whether this round may end a link, and whether a side is stopped in it.
    risky: bool,
    stopping: bool,
}

pub(super) fn generate(seed: u64) -> Schedule {
    // Runs use consecutive seeds, whose first draws would otherwise be related.
    let mut rng = Rng::with_seed(Rng::with_seed(seed).u64(..));
    let queues = [(); 2].map(|()| [Queues::One, Queues::One, Queues::Split, Queues::Shared][rng.usize(..4)]);
    let plan = Schedule {
        on_ring: [0, 0, 0, 0, 0, 0, 1, 2][rng.usize(..8)],
        active: rng.usize(..2),
        queues,
        max_reads: [1, 4, 4, 16][rng.usize(..4)],
        links: (0..if rng.u8(..4) == 0 { MAX_LINKS } else { 1 }).map(|_| Link::default()).collect(),
        ..Schedule::default()
    };
    let huge = if rng.u8(..50) == 0 { 2 } else { 0 };
    let (keys, settled, draining, regions, last_meet, risky, stopping) = Default::default();
    Generator { rng, plan, last_meet, keys, settled, draining, regions, huge, risky, stopping }.run()
}

impl Generator {
    fn run(mut self) -> Schedule {
        self.meet();
        self.open_areas();
        let rounds = self.rng.usize(1..=3);
        let stop_in = self.percent(16).then(|| self.rng.usize(..rounds));
        let mut killer = None;
        for round in 0..rounds {
            self.risky = self.percent(if round + 1 == rounds { 45 } else { 5 });
            if stop_in == Some(round) {
                killer = self.stop();
                if killer.is_some() {
                    break;
                }
            }
            self.act(None, 14);
            if round + 1 == rounds && self.percent(1) {
                killer = Some(self.side());
                killer.inspect(|side| self.kill(*side));
            } else if self.percent(85) {
                self.settle();
            }
        }
        self.end(killer);
        self.fit_receives();
        self.plan
    }

    fn percent(&mut self, chance: u8) -> bool {
        self.rng.u8(..100) < chance
    }

    fn pick<T: Copy>(&mut self, choices: &[T]) -> T {
        choices[self.rng.usize(..choices.len())]
    }

    fn side(&mut self) -> usize {
        self.rng.usize(..2)
    }

    fn link(&mut self) -> usize {
        self.rng.usize(..self.plan.links.len())
    }

    fn manner(&mut self) -> Manner {
        self.pick(&[Manner::Polling, Manner::PollingMany, Manner::Waiting, Manner::Waiting])
    }

    fn step(&mut self, side: usize, step: Step) {
        self.plan.steps.push((side, step));
    }

    fn meet(&mut self) {
        self.last_meet = self.plan.steps.len();
        self.step(0, Step::Meet);
    }

    fn hazard(&mut self, link: usize) {
        self.plan.links[link].hazards.push(self.last_meet);
    }

    /// A length from each class that a provider treats differently, and often one at the edge of a class.
    fn len(&mut self) -> usize {
        if self.huge > 0 && self.percent(25) {
            self.huge -= 1;
            return self.rng.usize((1 << 20) + 1..=LONGEST);
        }
        match self.rng.u8(..100) {
            0..6 => 0,
            6..34 => self.rng.usize(1..=24),
            34..56 => self.rng.usize(25..=112),
            56..66 => self.rng.usize(113..1024),
            66..82 => self.rng.usize(1024..9000),
            82..91 => self.pick(&[24, 24, 112, 112, 4096, 4096, 16 << 10]) + self.rng.usize(..3) - 1,
            91..99 => self.rng.usize(16 << 10..40 << 10),
            _ => self.pick(&[64 << 10, 64 << 10, 128 << 10]) + self.rng.usize(..200) - 100,
        }
    }

    fn local(&mut self, len: usize) -> Local {
        use Source::{Heap, NewBuffer, NewRegion, Pool};
        let source = self.pick(&[Pool, Pool, Pool, Pool, NewBuffer, Heap, Heap, Heap, NewRegion, NewRegion]);
        Local { source, len, parts: if self.percent(20) { self.rng.usize(2..=4) } else { 1 } }
    }

    fn noise(&mut self) -> Content {
        Content::Noise(self.rng.u16(..))
    }

    fn word(&mut self) -> u64 {
        self.rng.u64(..) & 0x7f7f_7f7f_7f7f_7f7f
    }

    fn new_area(&mut self, owner: usize, link: usize, by_window: bool) -> Option<usize> {
        let (index, heap) = (self.plan.areas.len(), self.percent(45));
        (index < MAX_AREAS).then(|| {
            self.plan.areas.push(Area { owner, link, heap, by_window, len: 8, slots: Vec::new() });
            self.keys.push((if by_window { Key::Unbound } else { Key::Usable }, None));
            index
        })
    }

    fn open_areas(&mut self) {
        for _ in 0..self.rng.usize(..=5) {
            let (owner, link, by_window) = (self.side(), self.link(), self.percent(40));
            if by_window {
                self.bind(owner, link, None);
            } else {
                self.new_area(owner, link, false);
            }
        }
        if self.keys.iter().any(|(key, _)| *key != Key::Usable) {
            (0..2).for_each(|side| self.await_requests(side));
            self.meet();
        }
    }

    /// One of `owner`'s areas whose key is as `wanted`.
    fn area(&mut self, owner: usize, wanted: impl Fn(&Area, Key) -> bool) -> Option<usize> {
        let fits = |index: &usize| {
            let area = &self.plan.areas[*index];
            area.owner == owner && wanted(area, self.keys[*index].0)
        };
        let found: Vec<_> = (0..self.keys.len()).filter(fits).collect();
        self.rng.choice(found)
    }

    fn new_slot(&mut self, area: usize, len: usize, initial: Content) -> Place {
        let (gap, aligned) = (self.rng.usize(..16), matches!(initial, Content::Word(_)) || self.rng.bool());
        let Area { len: end, slots, .. } = &mut self.plan.areas[area];
        let offset = (*end + gap).next_multiple_of(if aligned { 8 } else { 1 });
        *end = offset + len + 1;
        slots.push(Slot { offset, len, initial, changes: Vec::new() });
        Place { area, slot: slots.len() - 1 }
    }

    /// A slot for an atomic or for a transfer. One that is used again shows the order of requests.
    fn slot(&mut self, area: usize, atomic: bool) -> Place {
        let slots = &self.plan.areas[area].slots;
        let fits =
            |slot: &usize| matches!(slots[*slot].initial, Content::Word(_)) == atomic && slots[*slot].len < 1 << 17;
        let old: Vec<_> = (0..slots.len()).filter(fits).collect();
        match self.rng.choice(old) {
            Some(slot) if self.rng.bool() => Place { area, slot },
            _ if atomic => {
                let initial = Content::Word(self.word().to_ne_bytes());
                self.new_slot(area, 8, initial)
            }
            _ => {
                let (len, initial) = (self.len().max(1), self.noise());
                self.new_slot(area, len, initial)
            }
        }
    }

    /// Adds a request that `leaves` its slot changed, and returns its cookie.
    fn request(&mut self, side: usize, link: usize, mut request: Request, leaves: Option<Content>) -> usize {
        let earlier = &self.plan.links[link].requests[side];
        let (cookie, kind) = (earlier.len(), request.kind);
        // Without a fence, a read may see what a later request does to its memory.
        let is_overtaken = |read: &Request| match (read.kind.place(), kind.place()) {
            (Some(read), Some(place)) => leaves.is_some() && (read.area, read.slot) == (place.area, place.slot),
            (Some(read), None) => kind.target() == Some(read.area),
            _ => false,
        };
        if earlier.iter().any(|read| matches!(read.kind, Kind::Read(_)) && is_overtaken(read)) {
            request.flags |= PostFlags::FENCE;
        }
        if let Some(area) = kind.target() {
            self.keys[area].1 = Some(cookie);
            if self.keys[area].0 == Key::Revoked {
                self.hazard(link);
            }
        }
        if let Some((place, content)) = kind.place().zip(leaves) {
            self.plan.areas[place.area].slots[place.slot].changes.push((cookie, content));
        }
        if request.local.source == Source::NewRegion {
            self.regions[side].push(Posted::Request(link, cookie));
        }
        self.plan.links[link].requests[side].push(request);
        self.step(side, Step::Post(Posted::Request(link, cookie)));
        cookie
    }

    fn draft(&mut self, kind: Kind, len: usize, content: Content) -> Request {
        let (mut local, mut flags) = (self.local(len), PostFlags::empty());
        if matches!(kind, Kind::FetchAdd(..) | Kind::CompareSwap(..)) {
            local.parts = 1;
        }
        // The library drops a suppressed request's buffers, and with them what it brought back.
        let can_suppress = !kind.is_answered() || matches!(local.source, Source::Heap | Source::NewRegion);
        flags.set(PostFlags::SUPPRESS, can_suppress && self.percent(15));
        flags.set(PostFlags::FENCE, self.percent(6));
        Request { kind, local, flags, content }
    }

    fn send(&mut self, side: usize, link: usize, kind: Kind, len: usize) {
        if !self.draining[link][side] {
            let len = if self.plan.queues[1 - side] == Queues::Shared { len.min(LONGEST_SHARED) } else { len };
            let content = self.noise();
            let request = self.draft(kind, len, content);
            self.request(side, link, request, None);
        }
    }

    /// Adds a write, a read or an atomic, as the slot allows.
    fn access(&mut self, place: Place) {
        let Area { owner, link, ref slots, .. } = self.plan.areas[place.area];
        let (len, held) = (slots[place.slot].len, *slots[place.slot].after(usize::MAX));
        if self.draining[link][1 - owner] {
            return;
        }
        let (noise, new) = (self.noise(), self.word());
        let changed = Some(Content::Word(new.to_ne_bytes()));
        let (kind, content, leaves) = match (held, self.rng.u8(..6)) {
            (Content::Word(old), 0..3) => {
                (Kind::FetchAdd(place, new.wrapping_sub(u64::from_ne_bytes(old))), held, changed)
            }
            (Content::Word(old), 3..5) => (Kind::CompareSwap(place, u64::from_ne_bytes(old), new), held, changed),
            (Content::Word(old), _) => (Kind::CompareSwap(place, !u64::from_ne_bytes(old), new), held, None),
            (_, 0..3) => (Kind::Write(place), noise, Some(noise)),
            (_, 3) => (Kind::WriteImmediate(place, self.rng.u32(..)), noise, Some(noise)),
            _ => (Kind::Read(place), held, None),
        };
        let request = self.draft(kind, len, content);
        self.request(1 - owner, link, request, leaves);
    }

    fn window_request(&mut self, side: usize, link: usize, kind: Kind) -> usize {
        let local = Local { source: Source::Heap, len: 0, parts: 1 };
        self.request(side, link, Request { kind, local, flags: PostFlags::empty(), content: Content::Noise(0) }, None)
    }

    /// Binds a window to a new area, and returns whether there was room for one.
    fn bind(&mut self, owner: usize, link: usize, from: Option<usize>) -> bool {
        let Some(area) = self.new_area(owner, link, true) else { return false };
        self.keys[area].0 = Key::Binding(self.window_request(owner, link, Kind::Bind(area, from)));
        true
    }

    fn revoke(&mut self, area: usize) {
        let Area { owner, link, heap, by_window, .. } = self.plan.areas[area];
        let in_use = self.keys[area].1.is_some_and(|cookie| cookie >= self.settled[link][1 - owner]);
        if in_use && !self.risky {
            return;
        }
        let can_post = by_window && !self.draining[link][owner];
        match self.rng.u8(..6) {
            0..3 if can_post => drop(self.window_request(owner, link, Kind::Unbind(area))),
            3 if can_post && !self.stopping && self.bind(owner, link, Some(area)) => {}
            // A drop cannot say that a stopped peer kept it from revoking, and the heap is not the library's to keep.
            2 | 4 if !(heap && self.stopping) => self.step(owner, Step::Drop(area)),
            _ => self.step(owner, Step::Free(area)),
        }
        self.keys[area].0 = Key::Revoked;
        if in_use {
            self.hazard(link);
        }
    }

    fn free_local(&mut self, side: usize) {
        if let Some(posted) = self.regions[side].pop() {
            self.step(side, Step::FreeLocal(posted));
            self.hazard(match posted {
                Posted::Request(link, _) => link,
                Posted::Receive(cookie) => self.plan.receives[side][cookie].link,
            });
        }
    }

    fn disconnect(&mut self, side: usize, link: usize, graceful: bool) {
        let graceful = graceful && !self.draining[link][side];
        if graceful {
            // A drain that lacks a receive gives up only after a second.
            self.supply_receives(1 - side);
            self.draining[link][side] = true;
        }
        self.step(side, Step::Disconnect(link, if graceful { Close::Graceful } else { Close::Abrupt }));
        self.hazard(link);
    }

    /// Its length is the room to spare, until `fit_receives` knows the message.
    fn receive(&mut self, side: usize, link: usize) {
        let spare = self.pick(&[0, 0, 1, 40, 300]);
        let (local, cookie) = (self.local(spare), self.plan.receives[side].len());
        if local.source == Source::NewRegion && self.plan.queues[side] != Queues::Shared {
            self.regions[side].push(Posted::Receive(cookie));
        }
        self.plan.receives[side].push(Receive { link, local });
        self.step(side, Step::Post(Posted::Receive(cookie)));
    }

    /// Posts a receive for each message to `side` that lacks one.
    fn supply_receives(&mut self, side: usize) {
        let (shared, mut messages) = (self.plan.queues[side] == Queues::Shared, 0);
        for link in 0..self.plan.links.len() {
            messages = self.plan.links[link].messages(1 - side).count() + if shared { messages } else { 0 };
            let posted = self.plan.receives[side].iter().filter(|receive| shared || receive.link == link).count();
            (posted..messages).for_each(|_| self.receive(side, link));
        }
    }

    fn fit_receives(&mut self) {
        let Schedule { links, receives, queues, .. } = &mut self.plan;
        let needs =
            |(_, message): (usize, &Request)| if message.kind.place().is_some() { 0 } else { message.local.len };
        for side in 0..2 {
            let longest = links.iter().flat_map(|link| link.messages(1 - side)).map(needs).max();
            let mut lens: Vec<_> = links.iter().map(|link| link.messages(1 - side).map(needs)).collect();
            for receive in &mut receives[side] {
                let len = if queues[side] == Queues::Shared { longest } else { lens[receive.link].next() };
                receive.local.len += len.unwrap_or(0);
            }
        }
    }

    fn poll(&mut self, side: usize) {
        // The longest are enough for a link to count as idle.
        let times = self.pick(&[1, 1, 1, 2, 2, 5, 5, 20, 80, 300]);
        self.step(side, Step::Poll(times));
    }

    /// Adds up to `most` actions that never block, for one side or for both.
    fn act(&mut self, only: Option<usize>, most: usize) {
        for _ in 0..self.rng.usize(most / 4..=most) {
            let (side, link, risky) = (only.unwrap_or_else(|| self.side()), self.link(), self.risky);
            let usable = |_: &Area, key| key == Key::Usable;
            let known = |_: &Area, key| key == Key::Usable || (risky && key == Key::Revoked);
            match self.rng.u8(..100) {
                0..24 => {
                    let len = self.len();
                    self.send(side, link, Kind::Send, len);
                }
                24 => {
                    // Enough to fill a ring, or to be acknowledged in batches.
                    let (count, len) = self.pick(&[(12, 8), (12, 100), (40, 16), (14, 15 << 10)]);
                    (0..count).for_each(|_| self.send(side, link, Kind::Send, len));
                }
                25..52 => {
                    if let Some(area) = self.area(1 - side, known) {
                        for _ in 0..self.pick(&[1, 1, 2, 4]) {
                            let atomic = self.percent(25);
                            let place = self.slot(area, atomic);
                            self.access(place);
                        }
                    }
                }
                52..64 => self.receive(side, link),
                64..67 => self.supply_receives(side),
                67..79 => self.poll(side),
                79..82 => {
                    let micros = self.pick(&[0, 5, 30, 150]);
                    self.step(side, Step::Wait(micros));
                }
                82..87 if only.is_none() => self.meet(),
                87..92 => self.area(side, usable).into_iter().for_each(|area| self.revoke(area)),
                92..95 => {
                    if let Some(area) = self.area(1 - side, |area, key| area.by_window && known(area, key)) {
                        let len = self.len();
                        self.send(side, self.plan.areas[area].link, Kind::Invalidate(area), len);
                        self.keys[area].0 = Key::Revoked;
                    }
                }
                95 if !self.draining[link][side] => drop(self.bind(side, link, None)),
                96..98 if risky => self.free_local(side),
                98..100 if risky => {
                    let graceful = only.is_none() && self.rng.bool();
                    self.disconnect(side, link, graceful);
                }
                _ => {}
            }
        }
    }

    /// A `Meet` must come before anything relies on what this records.
    fn await_requests(&mut self, side: usize) {
        let manner = self.manner();
        self.step(side, Step::AwaitRequests(manner));
        for (settled, link) in self.settled.iter_mut().zip(&self.plan.links) {
            let last = link.requests[side].iter().rposition(|request| !request.flags.contains(PostFlags::SUPPRESS));
            settled[side] = last.map_or(0, |cookie| cookie + 1);
        }
        for (area, (key, _)) in self.plan.areas.iter().zip(&mut self.keys) {
            if matches!(*key, Key::Binding(cookie) if cookie < self.settled[area.link][area.owner]) {
                *key = Key::Usable;
            }
        }
    }

    fn await_messages(&mut self, side: usize) {
        let count = |link| self.plan.links.get(link).map_or(0, |link: &Link| link.messages(1 - side).count());
        let step = Step::AwaitMessages(std::array::from_fn(count), self.manner());
        self.step(side, step);
    }

    /// Ends a round by finishing the work of one side or of both.
    fn settle(&mut self) {
        let senders = self.pick(&[&[0][..], &[1], &[0, 1], &[0, 1]]);
        if self.percent(40) {
            // Messages that lack a receive are then seen, and held or refused, before one is posted.
            self.meet();
            (0..2).for_each(|side| self.poll(side));
        }
        senders.iter().for_each(|sender| self.supply_receives(1 - sender));
        for &sender in senders {
            match self.rng.u8(..8) {
                0 => self.await_requests(sender),
                1 => self.await_messages(1 - sender),
                2 => {
                    self.poll(1 - sender);
                    self.await_requests(sender);
                }
                3 => {
                    self.poll(sender);
                    self.await_messages(1 - sender);
                }
                _ => {
                    self.await_messages(1 - sender);
                    self.await_requests(sender);
                }
            }
        }
        self.meet();
    }

    /// Stops a side, often in a long copy, while the other goes on. Returns the other if it kills the stopped one.
    fn stop(&mut self) -> Option<usize> {
        let (victim, link) = (self.side(), self.link());
        let (other, len) = (1 - victim, self.rng.usize(32 << 10..200 << 10));
        let area = match self.area(other, |_, key| key == Key::Usable) {
            _ if self.percent(30) => None,
            None => self.new_area(other, link, false),
            found => found,
        };
        if let Some(area) = area {
            // The first use of a key may take another path than later ones.
            let place = self.slot(area, true);
            self.access(place);
        }
        self.supply_receives(other);
        self.await_requests(victim);
        self.meet();
        let receives = area.is_none() && self.rng.bool();
        if receives {
            self.send(other, link, Kind::Send, len);
        }
        self.act(Some(other), 1);
        self.meet();

        (self.stopping, self.risky) = (true, self.percent(85));
        // A copy takes from a twentieth of a nanosecond a byte, if it is cached, to one, if its pages are new.
        let span = len as u32 / self.pick(&[1, 4, 4, 16]);
        let nanos = self.rng.u32(1..span);
        self.step(victim, Step::StopIn(nanos));
        match area {
            Some(area) => {
                let initial = self.noise();
                let place = self.new_slot(area, len, initial);
                self.access(place);
            }
            None if receives => self.supply_receives(victim),
            None => self.act(Some(victim), 4),
        }
        self.poll(victim);

        self.step(other, Step::AwaitPeerStopped);
        self.act(Some(other), 3);
        for _ in 0..self.rng.usize(1..=2) {
            match (self.rng.u8(..5), area.filter(|area| self.keys[*area].0 == Key::Usable)) {
                (0..3, Some(area)) => self.revoke(area),
                (0, None) if self.risky => self.free_local(other),
                (1.., _) if self.risky => {
                    let graceful = self.percent(15) && self.plan.links[link].messages(other).next().is_none();
                    self.disconnect(other, area.map_or(link, |area| self.plan.areas[area].link), graceful);
                }
                _ => {}
            }
            self.step(other, Step::Poll(1));
        }
        self.stopping = false;
        if self.percent(8) {
            self.kill(other);
            return Some(other);
        }
        self.step(other, Step::ResumePeer);
        self.meet();
        None
    }

    fn kill(&mut self, killer: usize) {
        self.step(killer, Step::KillPeer);
        (0..self.plan.links.len()).for_each(|link| self.hazard(link));
    }

    fn end(&mut self, killer: Option<usize>) {
        self.risky = true;
        if let Some(killer) = killer {
            // The other side must go no further than this, in the moment before it dies.
            self.meet();
            self.act(Some(killer), 4);
        } else {
            if self.percent(30) {
                self.act(None, 4);
            }
            for link in 0..self.plan.links.len() {
                let (side, graceful) = (self.side(), self.rng.bool());
                self.disconnect(side, link, graceful);
                if self.percent(15) {
                    let graceful = self.rng.bool();
                    self.disconnect(1 - side, link, graceful);
                }
            }
        }
        let first = self.side();
        for side in [first, 1 - first] {
            let manner = self.manner();
            self.step(side, Step::AwaitEnd(manner));
            if side != first || self.percent(25) {
                self.meet();
            }
        }
    }
}
