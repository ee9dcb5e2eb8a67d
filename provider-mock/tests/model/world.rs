//! The hosts and their endpoints, how their events reach the ledger, and the end of a run.

use std::time::Duration;

use dat_core::{
    Access, Adapter, AdapterOptions, Close, ConnRequest, Endpoint, EndpointConfig, EpState, Event, Listener, Op, Pool,
    SharedRecvQueue, Zone,
};
use fastrand::Rng;
use udapl_provider_mock::Fabric;

use crate::ledger::{Ledger, Session, pattern};
use crate::queue::Queue;

pub const HOSTS: usize = 3;
pub const QUEUES: usize = 3;
pub const QUALIFIER: u64 = 7;
pub const DEAD_PEER: Duration = Duration::from_secs(2);
pub const SMALL: usize = 64;
pub const LARGE: usize = 3000;
const POOLED: usize = 256;

pub struct Host {
    pub adapter: Adapter,
    pub zone: Zone,
    pub small: Pool,
    pub large: Pool,
    /// Buffers of another zone.
    pub foreign: Pool,
    pub queues: Vec<Queue>,
    pub shared: SharedRecvQueue,
    pub listener: Option<Listener>,
    pub requests: Vec<ConnRequest>,
}

#[derive(Clone)]
pub struct Site {
    pub host: usize,
    pub endpoint: Endpoint,
    pub shares_receives: bool,
}

impl Site {
    pub fn session(&self) -> usize {
        self.endpoint.context() as usize
    }
}

pub struct World {
    pub chance: Rng,
    pub fabric: Fabric,
    pub hosts: Vec<Host>,
    pub sites: Vec<Site>,
    pub ledger: Ledger,
    pub trace: Vec<String>,
    /// How often each kind of call is made. Each seed leaves some out, so that it goes deeper with the rest.
    pub weights: Vec<u32>,
    /// One post in this many is made to fail.
    pub blunders: u32,
    pub cookies: u64,
}

impl Host {
    fn new(fabric: &Fabric, chance: &mut Rng) -> Self {
        let mut options = AdapterOptions::default();
        (options.dead_peer_time, options.async_capacity) = (DEAD_PEER, 4096);
        let adapter = fabric.open_with(&options).unwrap();
        let zone = adapter.create_zone().unwrap();
        let capacity = |chance: &mut Rng| 1 << chance.u32(0..8);
        let queues: Vec<_> = (0..QUEUES).map(|_| Queue::new(&adapter, capacity(chance), chance.bool())).collect();
        Self {
            small: zone.pool(POOLED, SMALL).unwrap(),
            large: zone.pool(POOLED, LARGE).unwrap(),
            foreign: adapter.create_zone().unwrap().pool(POOLED, SMALL).unwrap(),
            shared: zone.create_shared_recv_queue(chance.u32(1..12), 3).unwrap(),
            listener: Some(adapter.listen(QUALIFIER, &queues[0].events).unwrap()),
            requests: Vec::new(),
            adapter,
            zone,
            queues,
        }
    }
}

impl World {
    pub fn new(seed: u64) -> Self {
        let (mut chance, fabric) = (Rng::with_seed(!seed), Fabric::new(seed));
        let hosts = (0..HOSTS).map(|_| Host::new(&fabric, &mut chance)).collect();
        let (weights, blunders) = (crate::calls::weights(&mut chance), [u32::MAX, 300, 40][chance.usize(..3)]);
        let (sites, ledger, trace) = Default::default();
        Self { chance, fabric, hosts, sites, ledger, trace, weights, blunders, cookies: 0 }
    }

    pub fn note(&mut self, line: String) {
        self.trace.push(format!("{:?} {line}", self.fabric.elapsed()));
    }

    pub fn add_site(&mut self, host: usize, datagram: bool) -> Site {
        let (own, chance) = (&self.hosts[host], &mut self.chance);
        let mut config = EndpointConfig::new(&own.zone, &own.queues[chance.usize(..QUEUES)].events);
        for queue in [&mut config.request_queue, &mut config.recv_queue] {
            if chance.bool() {
                *queue = Some(own.queues[chance.usize(..QUEUES)].events.clone());
            }
        }
        config.shared_recv = (chance.u8(..3) == 0).then(|| own.shared.clone());
        let shape = &mut config.shape;
        (shape.max_requests, shape.max_receives) = (1 << chance.u32(0..7), chance.u32(1..12));
        (shape.datagram, shape.max_reads_out, shape.report_release) = (datagram, chance.u32(1..5), chance.bool());
        let endpoint = own.adapter.create_endpoint(&config).unwrap();
        let site = Site { host, endpoint, shares_receives: config.shared_recv.is_some() };
        self.begin_session(&site);
        self.sites.push(site.clone());
        site
    }

    pub fn begin_session(&mut self, site: &Site) {
        let (number, config) = (self.ledger.sessions.len(), site.endpoint.config().unwrap());
        let (area, shadow) = (self.hosts[site.host].zone.expose(LARGE, Access::all()).unwrap(), pattern(7, LARGE));
        area.write(0, &shadow).unwrap();
        let mut session = Session { datagram: config.shape.datagram, area: Some(area), shadow, ..Session::default() };
        session.requests.beside_connection_events = config.request_queue == config.connection_queue;
        session.receives.beside_connection_events = config.recv_queue == config.connection_queue;
        self.ledger.sessions.push(session);
        site.endpoint.set_context(number as u64);
        self.note(format!("s{number} is on host {}, shared receives {}", site.host, site.shares_receives));
    }

    pub fn read_reports(&mut self) {
        for host in 0..HOSTS {
            while let Some(Event::Async(report)) = self.hosts[host].adapter.async_queue().unwrap().try_next().unwrap() {
                self.note(format!("host {host} reports {:?}", report.kind));
                let is_software = |event: &Event| matches!(event, Event::Software(_));
                assert!(report.lost.iter().all(is_software), "a queue turned away {:?}", report.lost);
            }
        }
    }

    /// Reads and checks one event, and returns whether there was one.
    pub fn read(&mut self, host: usize, queue: usize) -> bool {
        let event = self.hosts[host].queues[queue].next();
        self.read_reports();
        match event {
            None => return false,
            Some(Event::Completion(done)) => {
                self.note(format!("s{} ends {} {:?} {:?}", done.endpoint.context, done.cookie, done.op, done.result));
                self.ledger.check_completion(&done);
            }
            Some(Event::Bound(done)) => {
                self.note(format!("s{} ends {} Bind {:?}", done.endpoint.context, done.cookie, done.result));
                self.ledger.end_request(done.endpoint.context as usize, done.cookie, Op::Bind, done.result);
            }
            Some(Event::Connection(event)) => {
                self.note(format!("s{} is {:?}", event.endpoint.context, event.change));
                self.ledger.check_connection_event(&event);
            }
            Some(Event::Request(request)) => self.hosts[host].requests.push(request),
            Some(other) => assert!(matches!(other, Event::Software(_))),
        }
        true
    }

    fn read_all(&mut self) -> bool {
        let mut any = false;
        for (host, queue) in (0..HOSTS).flat_map(|host| (0..QUEUES).map(move |queue| (host, queue))) {
            while self.read(host, queue) {
                any = true;
            }
        }
        any
    }

    pub fn finish(&mut self) {
        if self.chance.u8(..4) > 0 {
            self.let_all_work_finish();
        }
        for site in std::mem::take(&mut self.sites) {
            self.free(&site);
            self.read_reports();
        }
        while self.read_all() {}
        self.ledger.close();
        let outstanding: u32 = self.hosts.iter().map(|host| host.shared.status().unwrap().outstanding).sum();
        assert_eq!(outstanding as usize, self.ledger.shared_receives.len());
        for host in &self.hosts {
            host.shared.free().unwrap();
            assert_eq!([&host.small, &host.large, &host.foreign].map(Pool::available), [POOLED; 3], "buffers leaked");
        }
        if self.chance.bool() {
            self.hosts[0].adapter.close(Close::Abrupt).unwrap();
            self.fabric.advance(DEAD_PEER);
        }
    }

    /// With the fabric whole, requests answered and receives supplied, nothing may be left waiting.
    fn let_all_work_finish(&mut self) {
        self.note("winding down".into());
        for (one, other) in (0..HOSTS).flat_map(|one| (0..=one).map(move |other| (one, other))) {
            self.fabric.heal(&self.hosts[one].adapter, &self.hosts[other].adapter).unwrap();
        }
        let mut busy = true;
        while busy {
            self.hosts.iter_mut().for_each(|host| host.requests.clear());
            for site in self.sites.clone().iter().filter(|site| site.endpoint.state() == EpState::Connected) {
                self.post_receive(site);
            }
            self.read_reports();
            self.fabric.advance(2 * DEAD_PEER);
            self.read_reports();
            busy = self.read_all();
        }
        for site in &self.sites {
            let (status, session) = (site.endpoint.status().unwrap(), &self.ledger.sessions[site.session()]);
            let peer = self.sites.iter().find(|peer| Some(peer.session()) == session.peer);
            let settled = match status.state {
                EpState::Connected if session.datagram => session.answers == session.attempts,
                EpState::Connected => peer.is_some_and(|peer| peer.endpoint.state() == EpState::Connected),
                state => matches!(state, EpState::Unconnected | EpState::Disconnected),
            };
            assert!(settled && status.requests == 0, "session {} is stuck: {status:?}", site.session());
        }
    }
}
