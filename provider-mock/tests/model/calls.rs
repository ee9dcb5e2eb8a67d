//! The calls that a run is made of, posts aside.

use std::time::Duration;

use dat_core::{AsyncKind, Close, EpState, Error};
use fastrand::Rng;
use udapl_provider_mock::{Message, Mishap};

use crate::ledger::INJECTED;
use crate::world::{DEAD_PEER, HOSTS, QUALIFIER, QUEUES, Site, World};

type Call = fn(&mut World);

const MAX_SITES: usize = 10;

/// Each with its usual weight. Every seed makes these.
const WORK: [(u32, Call); 6] = [
    (400, World::pass_time),
    (500, World::read_some),
    (500, World::post_requests),
    (300, World::post_receives),
    (60, World::connect),
    (120, World::answer),
];

/// Each seed makes about half of these.
const TROUBLE: [(u32, Call); 15] = [
    (10, World::disconnect),
    (6, World::free_one),
    (10, World::resize),
    (4, World::toggle_listener),
    (6, World::pass_much_time),
    (20, World::disturb),
    (6, World::fail_operation),
    (3, World::partition),
    (8, World::heal),
    (1, World::lose_host),
    (3, World::break_endpoint),
    (4, World::overflow),
    (6, World::set_watermark),
    (8, World::revoke),
    (20, World::modify),
];

pub fn weights(chance: &mut Rng) -> Vec<u32> {
    let mut weights: Vec<_> = WORK.iter().map(|(weight, _)| weight * chance.u32(1..=3)).collect();
    weights.extend(TROUBLE.iter().map(|(weight, _)| weight * chance.u32(0..=4).saturating_sub(1)));
    weights
}

fn is_live(state: EpState) -> bool {
    !matches!(state, EpState::Unconnected | EpState::Disconnected)
}

impl World {
    pub fn make_a_call(&mut self) {
        let mut left = self.chance.u32(..self.weights.iter().sum::<u32>());
        let index = self.weights.iter().position(|weight| left.checked_sub(*weight).map(|it| left = it).is_none());
        WORK.iter().chain(&TROUBLE).nth(index.unwrap()).unwrap().1(self);
        self.read_reports();
    }

    fn any_host(&mut self) -> usize {
        self.chance.usize(..HOSTS)
    }

    pub fn any_site(&mut self, suits: impl Fn(EpState) -> bool) -> Option<Site> {
        let sites: Vec<_> = self.sites.iter().filter(|site| suits(site.endpoint.state())).collect();
        self.chance.choice(sites).cloned()
    }

    fn pass_time(&mut self) {
        let longest = [5_000, 30_000, 30_000, 500_000][self.chance.usize(..4)];
        self.fabric.advance(Duration::from_nanos(self.chance.u64(..longest)));
    }

    fn pass_much_time(&mut self) {
        self.fabric.advance(DEAD_PEER * self.chance.u32(1..=12).pow(2) / 100);
    }

    fn read_some(&mut self) {
        let (host, queue) = (self.any_host(), self.chance.usize(..QUEUES));
        let _ = (0..1 << self.chance.u32(..6)).all(|_| self.read(host, queue));
    }

    /// An endpoint that can connect or accept: one that was never used, one that is reset, or a new one.
    fn usable_site(&mut self, host: usize, datagram: bool) -> Option<Site> {
        let reusable = self.sites.iter().find(|site| {
            let state = site.endpoint.state();
            (site.host, self.ledger.sessions[site.session()].datagram) == (host, datagram)
                && (!is_live(state) || datagram)
        });
        let Some(site) = reusable.cloned() else {
            if self.sites.len() >= MAX_SITES {
                let idle = self.any_site(|state| !is_live(state))?;
                self.free(&idle);
            }
            return Some(self.add_site(host, datagram));
        };
        if site.endpoint.state() == EpState::Disconnected {
            site.endpoint.reset().unwrap();
            self.begin_session(&site);
        }
        Some(site)
    }

    fn connect(&mut self) {
        // Some room is left for the endpoints that accept.
        if self.sites.iter().filter(|site| is_live(site.endpoint.state())).count() + 3 > MAX_SITES {
            return;
        }
        let (host, target, datagram) = (self.any_host(), self.any_host(), self.chance.u8(..12) == 0);
        let Some(site) = self.usable_site(host, datagram) else { return };
        if self.chance.bool() {
            self.post_receive(&site);
        }
        let timeout = (self.chance.u8(..4) == 0).then(|| Duration::from_micros(1 << self.chance.u32(4..20)));
        let (address, data) = (self.hosts[target].adapter.address(), (site.session() as u64).to_le_bytes());
        self.note(format!("s{} connects to host {target} within {timeout:?}", site.session()));
        match site.endpoint.connect(address, QUALIFIER, &data, timeout) {
            Ok(()) => self.ledger.sessions[site.session()].attempts += 1,
            Err(error) => assert!(matches!(error, Error::AdapterFailed(_)), "{error}"),
        }
    }

    fn answer(&mut self) {
        let host = self.any_host();
        let Some(index) = self.chance.choice(0..self.hosts[host].requests.len()) else { return };
        let request = self.hosts[host].requests.swap_remove(index);
        let requester = u64::from_le_bytes(request.private_data().try_into().unwrap()) as usize;
        let site = match self.chance.u8(..12) {
            0 => return request.reject(b"no").unwrap(),
            1 => return,
            _ => self.usable_site(host, request.is_datagram()),
        };
        let Some(site) = site else { return };
        self.note(format!("s{} accepts s{requester}", site.session()));
        request.accept(&site.endpoint, &(site.session() as u64).to_le_bytes()).unwrap();
        self.ledger.sessions[site.session()].attempts += 1;
        if !request.is_datagram() {
            self.ledger.sessions[site.session()].peer = Some(requester);
            assert_eq!(self.ledger.sessions[requester].peer.replace(site.session()), None, "a request came twice");
        }
    }

    fn disconnect(&mut self) {
        let Some(site) = self.any_site(|_| true) else { return };
        let (how, before) = (if self.chance.bool() { Close::Abrupt } else { Close::Graceful }, site.endpoint.state());
        self.note(format!("s{} disconnects {how:?} while {before}", site.session()));
        let (result, session) = (site.endpoint.disconnect(how), &mut self.ledger.sessions[site.session()]);
        if !session.datagram {
            let refused =
                matches!((before, how), (EpState::Unconnected, _) | (EpState::DisconnectPending, Close::Graceful));
            assert_eq!(result.is_err(), refused);
            assert!(refused || how == Close::Graceful || site.endpoint.state() == EpState::Disconnected);
            session.left |= is_live(before);
        }
    }

    fn free_one(&mut self) {
        self.any_site(|_| true).inspect(|site| self.free(site));
    }

    pub fn free(&mut self, site: &Site) {
        self.note(format!("s{} is freed", site.session()));
        self.ledger.sessions[site.session()].left |= is_live(site.endpoint.state());
        self.sites.retain(|other| other.endpoint != site.endpoint);
        site.endpoint.free().unwrap();
    }

    fn resize(&mut self) {
        let (host, queue, size) = (self.any_host(), self.chance.usize(..=QUEUES), 1 << self.chance.u32(..7));
        self.note(format!("host {host} resizes queue {queue} to {size}"));
        let host = &self.hosts[host];
        let result = host.queues.get(queue).map_or_else(|| host.shared.resize(size), |it| it.events.resize(size));
        assert!(matches!(result, Ok(()) | Err(Error::InUse(_))));
    }

    /// Frees the memory that an endpoint's peer uses, whatever is in flight. Only a window can prevent that.
    fn revoke(&mut self) {
        let Some(site) = self.any_site(is_live) else { return };
        let session = &mut self.ledger.sessions[site.session()];
        if session.area.as_ref().unwrap().free().is_ok() {
            (session.revoked, self.ledger.breakable) = (Some(session.contents()), true);
            self.note(format!("s{} frees its memory", site.session()));
        }
    }

    /// Moves an endpoint's posted receives to another queue, before it connects.
    fn modify(&mut self) {
        let (host, queue) = (self.any_host(), self.chance.usize(..QUEUES));
        let Some(site) = self.usable_site(host, false) else { return };
        self.post_receive(&site);
        self.note(format!("s{} moves its receives to queue {queue}", site.session()));
        let mut config = site.endpoint.config().unwrap();
        config.recv_queue = Some(self.hosts[host].queues[queue].events.clone());
        site.endpoint.modify(&config).unwrap();
        let receives = &mut self.ledger.sessions[site.session()].receives;
        receives.beside_connection_events = config.recv_queue == config.connection_queue;
    }

    fn set_watermark(&mut self) {
        let host = self.any_host();
        let shared = &self.hosts[host].shared;
        shared.set_low_watermark(self.chance.u32(..=shared.status().unwrap().depth)).unwrap();
    }

    fn toggle_listener(&mut self) {
        let host = self.any_host();
        let host = &mut self.hosts[host];
        if host.listener.take().is_none() || self.chance.bool() {
            host.listener = host.adapter.listen(QUALIFIER, &host.queues[self.chance.usize(..QUEUES)].events).ok();
        }
    }

    fn overflow(&mut self) {
        let (host, queue) = (self.any_host(), self.chance.usize(..QUEUES));
        self.note(format!("host {host} overflows queue {queue}"));
        self.fabric.overflow(&self.hosts[host].queues[queue].events).unwrap();
    }

    fn allow_silence(&mut self) {
        (self.ledger.breakable, self.ledger.silenced) = (true, true);
    }

    fn disturb(&mut self) {
        use Message::{Accept, Confirm, Disconnect, Reject, Request, Wait};
        let message = self.chance.choice([Request, Wait, Accept, Confirm, Reject, Disconnect]).unwrap();
        let delay = Mishap::Delay(Duration::from_micros(1 << self.chance.u32(..22)));
        let mishap = self.chance.choice([Mishap::Drop, delay, Mishap::Duplicate, Mishap::Reorder]).unwrap();
        self.note(format!("the next {message:?} meets with {mishap:?}"));
        self.allow_silence();
        self.fabric.disturb(message, mishap);
    }

    fn fail_operation(&mut self) {
        let (host, nth) = (self.any_host(), self.chance.u64(1..10));
        self.note(format!("request {nth} of host {host} is to fail"));
        self.ledger.breakable = true;
        self.fabric.fail_operation(&self.hosts[host].adapter, nth, INJECTED).unwrap();
    }

    fn partition(&mut self) {
        let (one, other) = (self.any_host(), self.any_host());
        self.note(format!("hosts {one} and {other} are parted"));
        self.allow_silence();
        self.fabric.partition(&self.hosts[one].adapter, &self.hosts[other].adapter).unwrap();
    }

    fn heal(&mut self) {
        let (one, other) = (self.any_host(), self.any_host());
        self.note(format!("hosts {one} and {other} are healed"));
        self.fabric.heal(&self.hosts[one].adapter, &self.hosts[other].adapter).unwrap();
    }

    /// Only ever the last host, so that the run goes on.
    fn lose_host(&mut self) {
        let (adapter, killed) = (&self.hosts[HOSTS - 1].adapter, self.chance.bool());
        if if killed { self.fabric.kill(adapter) } else { self.fabric.fail_adapter(adapter) }.is_ok() {
            self.note(format!("the last host is lost; killed {killed}"));
            self.allow_silence();
        }
    }

    fn break_endpoint(&mut self) {
        let Some(site) = self.any_site(is_live) else { return };
        self.note(format!("the device fails s{}", site.session()));
        self.fabric.raise(&self.hosts[site.host].adapter, AsyncKind::EndpointBroken, site.endpoint.id()).unwrap();
        // Between two tries at connecting, the device has no endpoint to fail.
        let state = site.endpoint.state();
        assert!(matches!(state, EpState::Disconnected | EpState::ActivePending));
        self.ledger.sessions[site.session()].faulted = state == EpState::Disconnected;
    }
}
