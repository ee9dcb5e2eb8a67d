//! A worker: takes one side's steps, schedule after schedule, and reports what it sees to the ledger.

use std::sync::atomic::Ordering::SeqCst;
use std::time::Duration;

use rustix::process::Signal;
use udapl::raw::Region;
use udapl::{
    Access, Close, Endpoint, EndpointConfig, Error, EventQueue, Exposed, PostFlags, SharedRecvQueue, Window, Work,
};

use super::board::{Board, Side};
use super::check::{Ledger, RETRY};
use super::counts::Count;
use super::generate::generate;
use super::host::{Host, await_established, next_events};
use super::memory::{Memory, Postable, Store};
use super::plan::{Kind, MAX_AREAS, Manner, Place, Posted, Queues, Request, Schedule, Step};
use super::shared::Shared;
use super::signals::{StopTimer, signal};
use crate::Subject;
use crate::outcome::Outcome;

const REMOTE: Access = Access::REMOTE_WRITE.union(Access::REMOTE_READ).union(Access::REMOTE_ATOMIC);
const LONG_POST: usize = 16 << 10;

pub(super) fn work(subject: &Subject, me: usize) -> Outcome {
    let board = Shared::<Board>::inherited()?;
    let side = &board.sides[me];
    let complain = |stop| -> ! { side.complaint.make(stop, &board.coordinator) };
    let open = || -> Outcome<_> {
        let host = Host::open(subject)?;
        Ok((Store::new(&host.zone)?, StopTimer::new()?, host))
    };
    let (store, timer, host) = match open() {
        Ok(opened) => opened,
        Err(stop) => complain(stop),
    };
    let mut serial = board.serial.load(SeqCst);
    side.qualifier.store(host.listener.qualifier(), SeqCst);
    loop {
        board.coordinator.notify();
        side.wakeup.wait_until(|| board.serial.load(SeqCst) != serial);
        serial += 1;
        // A complaint should quote only this schedule's log lines.
        crate::harness::journal::take();
        let plan = generate(board.seed.load(SeqCst));
        match Run::new((&host, &store, &timer), &board, &plan, me) {
            // It complains before the run is dropped, which the peer would notice.
            Ok(mut run) => run.take_steps().unwrap_or_else(|stop| complain(stop)),
            Err(stop) => complain(stop),
        }
        store.reuse_heap();
        side.finished.set(true);
    }
}

enum Registered {
    Library(Exposed),
    Heap(Region),
}

impl Registered {
    fn free(&self) -> udapl::Result<()> {
        match self {
            Self::Library(exposed) => exposed.free(),
            Self::Heap(region) => region.free(),
        }
    }
}

#[derive(Default)]
struct OwnArea {
    registered: Option<Registered>,
    window: Option<Window>,
    /// Whether `registered` has been freed.
    freed: bool,
}

#[derive(Clone, Copy, Debug)]
enum Revocation {
    Free(usize),
    FreeLocal(Posted),
    Unbind(usize),
}

struct Run<'a> {
    host: &'a Host,
    store: &'a Store,
    timer: &'a StopTimer,
    board: &'a Board,
    plan: &'a Schedule,
    me: usize,
    ledger: Ledger<'a>,
    /// For requests and connection events, then for receives if they have their own.
    queues: Vec<EventQueue>,
    shared: Option<SharedRecvQueue>,
    endpoints: Vec<Endpoint>,
    areas: Vec<OwnArea>,
    regions: Vec<(Posted, Region)>,
    /// The delay of a stop whose timer starts with the next post or poll.
    stop_in: Option<u32>,
    /// Revocations that failed because the peer was stopped.
    postponed: Vec<Revocation>,
}

impl<'a> Run<'a> {
    fn new(
        (host, store, timer): (&'a Host, &'a Store, &'a StopTimer),
        board: &'a Board,
        plan: &'a Schedule,
        me: usize,
    ) -> Outcome<Self> {
        let receives = plan.receives[me].len() as u32 + 1;
        let requests = (plan.links.iter().map(|link| link.requests[me].len()).sum::<usize>() + MAX_AREAS) as u32;
        let count = if plan.queues[me] == Queues::Split { 2 } else { 1 };
        let queues = (0..count).map(|_| host.adapter.create_queue(requests + receives + 8));
        let queues = queues.collect::<udapl::Result<Vec<_>>>()?;
        let mut config = EndpointConfig::new(&host.zone, &queues[0]);
        config.recv_queue = queues.last().cloned();
        if plan.queues[me] == Queues::Shared {
            config.shared_recv = Some(host.zone.create_shared_recv_queue(receives, config.shape.max_recv_segments)?);
        }
        (config.shape.max_requests, config.shape.max_receives) = (requests, receives);
        (config.shape.max_reads_in, config.shape.max_reads_out) = (plan.max_reads, plan.max_reads);
        let mut endpoints = Vec::new();
        for link in 0..plan.links.len() {
            endpoints.push(host.adapter.create_endpoint(&config)?);
            endpoints[link].set_context(link as u64);
            if plan.active == me {
                host.connect(&endpoints[link], board.sides[1 - me].qualifier.load(SeqCst), link as u8)?;
            }
        }
        let (ledger, shared) = (Ledger::new(plan, board, me), config.shared_recv);
        let (areas, regions, stop_in, postponed) = Default::default();
        Ok(Self {
            host,
            store,
            timer,
            board,
            plan,
            me,
            ledger,
            queues,
            shared,
            endpoints,
            areas,
            regions,
            stop_in,
            postponed,
        })
    }

    fn own(&self) -> &'a Side {
        &self.board.sides[self.me]
    }

    fn peer(&self) -> &'a Side {
        &self.board.sides[1 - self.me]
    }

    fn take_steps(&mut self) -> Outcome {
        if self.plan.active != self.me {
            self.endpoints.iter().try_for_each(|_| self.host.accept(&self.endpoints))?;
        }
        for area in 0..self.plan.areas.len() {
            let opened = if self.plan.areas[area].owner == self.me { Some(self.open_area(area)?) } else { None };
            self.areas.push(OwnArea { registered: opened, ..OwnArea::default() });
        }
        await_established(&self.queues[0], self.endpoints.len())?;
        for (index, &(side, step)) in self.plan.steps.iter().enumerate() {
            if side == self.me || matches!(step, Step::Meet) {
                self.ledger.step = index;
                self.own().step.store(index + 1, SeqCst);
                self.take(step)?;
            }
        }
        self.ledger.check_memory()?;
        self.free_everything()
    }

    fn expose(&self, len: usize, access: Access) -> Outcome<(Memory, Exposed)> {
        let exposed = self.host.zone.expose(len, access)?;
        // SAFETY: that is where the memory lies. It is kept until the run ends, or the ledger has forgotten it.
        Ok((unsafe { Memory::at(exposed.remote().address, len) }, exposed))
    }

    fn open_area(&mut self, index: usize) -> Outcome<Registered> {
        let area = &self.plan.areas[index];
        let access = if area.by_window { Access::empty() } else { REMOTE };
        let (memory, remote, registered) = if area.heap {
            let (memory, region) = self.store.register(area.len, access)?;
            (memory, region.remote(), Registered::Heap(region))
        } else {
            let (memory, exposed) = self.expose(area.len, access)?;
            (memory, exposed.remote(), Registered::Library(exposed))
        };
        self.ledger.open_area(index, memory);
        if !area.by_window {
            self.board.keys[index].publish(remote);
        }
        Ok(registered)
    }

    fn take(&mut self, step: Step) -> Outcome {
        let (own, peer, counts) = (self.own(), self.peer(), &self.board.counts);
        match step {
            Step::Meet => self.meet(),
            Step::Post(posted) => self.post(posted)?,
            Step::Poll(times) => self.poll(times)?,
            Step::Wait(micros) => match self.queues[0].wait(Some(Duration::from_micros(micros))) {
                Err(Error::TimedOut) => {}
                event => self.ledger.take(event?)?,
            },
            Step::AwaitRequests(manner) => self.take_events(0, manner, Ledger::requests_are_over)?,
            Step::AwaitMessages(messages, manner) => {
                self.take_events(self.queues.len() - 1, manner, |ledger| ledger.has_received(&messages))?;
            }
            Step::AwaitEnd(manner) => {
                self.take_events(0, manner, Ledger::all_have_ended)?;
                self.poll(1)?;
                self.ledger.check_all_completed()?;
            }
            Step::Free(area) => self.revoke(Revocation::Free(area))?,
            Step::FreeLocal(posted) => self.revoke(Revocation::FreeLocal(posted))?,
            Step::Drop(area) => self.drop_area(area)?,
            Step::Disconnect(link, how) => {
                if how == Close::Graceful {
                    self.ledger.draining(link);
                }
                self.endpoints[link].disconnect(how)?;
                counts.add(if how == Close::Graceful { Count::Graceful } else { Count::Abrupt });
            }
            Step::StopIn(nanos) => self.stop_in = Some(nanos),
            Step::AwaitPeerStopped => {
                own.wakeup.wait_until(|| peer.stopped.get());
                counts.add(Count::Stop);
                counts.add_if(peer.in_long_post.get(), Count::StopInLongPost);
            }
            Step::ResumePeer => {
                signal(peer, Signal::CONT)?;
                counts.add(Count::Resume);
                self.peer_is_not_stopped()?;
            }
            Step::KillPeer => {
                peer.killed.set(true);
                signal(peer, Signal::KILL)?;
                own.wakeup.wait_until(|| peer.dead.get());
                counts.add(Count::Kill);
                self.peer_is_not_stopped()?;
            }
        }
        Ok(())
    }

    fn meet(&self) {
        let (index, peer) = (self.ledger.step, self.peer());
        let awaits = |&(side, step): &(usize, Step)| {
            side != self.me && matches!(step, Step::AwaitRequests(_) | Step::AwaitMessages(..))
        };
        let ahead = self.plan.steps.get(peer.step.load(SeqCst).saturating_sub(1)..index).unwrap_or_default();
        self.board.counts.add_if(ahead.iter().any(awaits), Count::Quiet);
        peer.wakeup.notify();
        self.own().wakeup.wait_until(|| peer.step.load(SeqCst) > index || peer.killed.get());
    }

    fn start_timer(&mut self) -> Outcome {
        let Some(nanos) = self.stop_in.take() else { return Ok(()) };
        self.own().stopping.set(true);
        self.timer.start(nanos)
    }

    fn poll(&mut self, times: u32) -> Outcome {
        self.start_timer()?;
        for queue in (0..times).flat_map(|_| &self.queues) {
            while let Some(event) = queue.try_next()? {
                self.ledger.take(event)?;
            }
        }
        Ok(())
    }

    fn take_events(&mut self, queue: usize, manner: Manner, done: impl Fn(&Ledger<'a>) -> bool) -> Outcome {
        while !done(&self.ledger) {
            next_events(&self.queues[queue], manner)?.into_iter().try_for_each(|event| self.ledger.take(event))?;
        }
        Ok(())
    }

    fn work(&self, kind: Kind) -> Option<Work> {
        let at =
            |Place { area, slot }| self.board.keys[area].remote().at(self.plan.areas[area].slots[slot].offset as u64);
        Some(match kind {
            Kind::Send => Work::Send,
            Kind::Invalidate(area) => Work::SendWithInvalidate(self.board.keys[area].remote().key),
            Kind::Write(place) => Work::Write(at(place)),
            Kind::WriteImmediate(place, value) => Work::WriteWithImmediate(at(place), value),
            Kind::Read(place) => Work::Read(at(place)),
            Kind::FetchAdd(place, add) => Work::FetchAdd(at(place), add),
            Kind::CompareSwap(place, expected, new) => Work::CompareSwap { at: at(place), expected, new },
            Kind::Bind(..) | Kind::Unbind(_) => return None,
        })
    }

    fn post(&mut self, posted: Posted) -> Outcome {
        let (link, cookie, local, request) = match posted {
            Posted::Request(link, cookie) => {
                let Request { kind, local, flags, .. } = self.plan.links[link].requests[self.me][cookie];
                let Some(work) = self.work(kind) else { return self.post_bind(link, cookie, kind) };
                (link, cookie as u64, local, Some((work, flags)))
            }
            Posted::Receive(cookie) => {
                let receive = self.plan.receives[self.me][cookie];
                (receive.link, cookie as u64, receive.local, None)
            }
        };
        let (memory, postable) = self.store.local(local, request.is_none())?;
        self.ledger.posting(posted, memory);
        self.start_timer()?;
        let endpoint = &self.endpoints[link];
        self.own().in_long_post.set(local.len >= LONG_POST);
        match postable {
            Postable::Buffers(buffers) => match (request, &self.shared) {
                (Some((work, flags)), _) => endpoint.post(work, buffers, cookie, flags),
                (None, Some(shared)) => shared.post_recv(buffers, cookie),
                (None, None) => endpoint.post_recv(buffers, cookie),
            }?,
            Postable::Segments(segments, region) => {
                self.regions.extend(region.map(|region| (posted, region)));
                // SAFETY: the heap is never freed, and the ledger leaves these segments alone until the work has
                // completed or their region has been freed.
                unsafe {
                    match (request, &self.shared) {
                        (Some((work, flags)), _) => endpoint.post_raw(&work, &segments, cookie, flags),
                        (None, Some(shared)) => shared.post_recv_raw(&segments, cookie),
                        (None, None) => endpoint.post_recv_raw(&segments, cookie),
                    }
                }?;
            }
        }
        self.own().in_long_post.set(false);
        Ok(())
    }

    fn post_bind(&mut self, link: usize, cookie: usize, kind: Kind) -> Outcome {
        self.ledger.posting(Posted::Request(link, cookie), Memory::default());
        let outcome = match kind {
            Kind::Bind(area, from) => self.bind(area, from, cookie as u64),
            Kind::Unbind(area) => self.unbind(area, cookie as u64),
            _ => fail!("{kind:?} is no bind"),
        };
        let Err(error) = outcome else { return Ok(()) };
        self.ledger.refused(link);
        match (kind, error) {
            (_, Error::WrongState { .. }) if self.ledger.may_end(link) => Ok(()),
            (Kind::Unbind(area), error) => self.postpone(Revocation::Unbind(area), &error),
            (_, error) => Err(error.into()),
        }
    }

    fn bind(&mut self, index: usize, from: Option<usize>, cookie: u64) -> udapl::Result<()> {
        let old = from.and_then(|from| self.areas[from].window.take());
        let (area, own) = (&self.plan.areas[index], &mut self.areas[index]);
        let window = own.window.insert(old.map_or_else(|| self.host.zone.create_window(), Ok)?);
        let binding = match own.registered.as_ref().expect("a schedule binds only its own side's live areas") {
            Registered::Library(exposed) => exposed.binding(0, area.len, REMOTE),
            Registered::Heap(region) => region.binding(0, area.len, REMOTE),
        }?;
        self.board.keys[index].publish(self.endpoints[area.link].bind(window, &binding, cookie, PostFlags::empty())?);
        Ok(())
    }

    fn unbind(&self, area: usize, cookie: u64) -> udapl::Result<()> {
        let window = self.areas[area].window.as_ref().expect("a schedule unbinds only what it has bound");
        self.endpoints[self.plan.areas[area].link].unbind(window, cookie, PostFlags::empty())
    }

    fn try_revoking(&mut self, revocation: Revocation) -> udapl::Result<()> {
        match revocation {
            Revocation::Free(index) => {
                let area = &mut self.areas[index];
                if let Some(window) = &area.window {
                    window.free()?;
                    area.window = None;
                } else {
                    area.registered.iter().try_for_each(Registered::free)?;
                    area.freed = true;
                }
                self.ledger.revoked(index, "a free");
                self.board.counts.add(Count::Free);
            }
            Revocation::FreeLocal(posted) => {
                let index = self.regions.iter().position(|(owner, _)| *owner == posted);
                let index = index.expect("a schedule frees a region once, after its post");
                self.regions[index].1.free()?;
                self.regions.swap_remove(index);
                self.ledger.freed_local(posted);
            }
            Revocation::Unbind(area) => match self.unbind(area, RETRY | area as u64) {
                Err(Error::WrongState { .. }) if self.ledger.may_end(self.plan.areas[area].link) => {}
                other => other?,
            },
        }
        Ok(())
    }

    fn revoke(&mut self, revocation: Revocation) -> Outcome {
        self.try_revoking(revocation).or_else(|error| self.postpone(revocation, &error))
    }

    fn postpone(&mut self, revocation: Revocation, error: &Error) -> Outcome {
        check!(self.peer().stopping.get(), "a revocation failed with no peer stopped: {revocation:?}, {error}");
        self.postponed.push(revocation);
        Ok(())
    }

    /// Revocations that the stopped peer held up must now succeed, as soon as it has had a processor.
    fn peer_is_not_stopped(&mut self) -> Outcome {
        self.peer().stopped.set(false);
        self.peer().stopping.set(false);
        for revocation in std::mem::take(&mut self.postponed) {
            while let Err(error) = self.try_revoking(revocation) {
                let for_good = matches!(error, Error::Freed(_));
                check!(!for_good, "a revocation that failed can never succeed: {revocation:?}, {error}");
                std::thread::sleep(Duration::from_millis(1));
            }
        }
        Ok(())
    }

    fn drop_area(&mut self, index: usize) -> Outcome {
        let area = &self.plan.areas[index];
        if area.by_window {
            self.areas[index].window = None;
        } else if area.heap {
            self.areas[index].registered = None;
        } else {
            self.ledger.forget_area(index);
            self.areas[index].registered = None;
            let (memory, successor) = self.expose(area.len, Access::empty())?;
            self.areas[index].registered = Some(Registered::Library(successor));
            self.ledger.replaced(index, memory);
        }
        self.ledger.revoked(index, "a drop");
        self.board.counts.add(Count::Drop);
        Ok(())
    }

    fn free_everything(&mut self) -> Outcome {
        self.endpoints.iter().try_for_each(Endpoint::free)?;
        self.shared.iter().try_for_each(SharedRecvQueue::free)?;
        self.areas.iter().flat_map(|area| &area.window).try_for_each(Window::free)?;
        self.areas
            .iter()
            .filter(|area| !area.freed)
            .flat_map(|area| &area.registered)
            .try_for_each(Registered::free)?;
        self.regions.iter().try_for_each(|(_, region)| region.free())?;
        for queue in self.queues.iter().chain([&self.host.adapter.async_queue()?]) {
            check_matches!(queue.try_next()?, None);
        }
        Ok(())
    }
}
