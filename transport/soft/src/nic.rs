//! One adapter's software card.

use std::collections::{BTreeMap, HashMap};
use std::sync::atomic::{AtomicU32, Ordering};
use std::sync::{Arc, Weak};

use dat_core::provider::{self, EpConfig, QpLock, downcast};
use dat_core::{Abilities, Result};
use locks::Mutex;

use crate::endpoint::Endpoint;
use crate::engine::{Arrivals, Shared};
use crate::keys::{Randomness, Zone};
use crate::queue_pair::State;
use crate::shared_queue::SharedQueue;
use crate::{Connector, Link, QueuePair};

/// What any provider on this crate can do, within the default [`Limits`](dat_core::Limits).
pub const ABILITIES: Abilities =
    Abilities::all().difference(Abilities::CROSS_PROCESS).difference(Abilities::DEVICE_MEMORY);

/// Makes an adapter's zones and endpoints, and carries its datagrams.
///
/// Datagrams for one peer adapter share a route: a link that lasts until either adapter closes.
pub struct Nic<L> {
    id: u64,
    randomness: Arc<Randomness>,
    next_number: AtomicU32,
    datagram_pairs: Mutex<HashMap<u32, Weak<QueuePair<L>>>>,
    /// By the peer's id and the route's number. Connects that overlap each make one, and all must stay, since the peer
    /// may use any. A route takes this lock under its own when it stops, so no queue pair is locked or dropped under this.
    routes: Mutex<Routes<L>>,
}

type Routes<L> = BTreeMap<(u64, u32), Arc<QueuePair<L>>>;

/// What a route holds of its adapter until it stops.
pub(crate) struct RouteEnd<L> {
    nic: Weak<Nic<L>>,
    peer: u64,
    number: u32,
}

impl<L: Link> RouteEnd<L> {
    pub fn deliver(&self, number: u32, bytes: &[u8]) {
        let target = self.nic.upgrade().and_then(|nic| nic.datagram_pairs.lock().get(&number)?.upgrade());
        target.inspect(|target| target.deliver_datagram(bytes));
    }
}

impl<L> Drop for RouteEnd<L> {
    fn drop(&mut self) {
        let _route = self.nic.upgrade().and_then(|nic| nic.routes.lock().remove(&(self.peer, self.number)));
    }
}

impl<L: Link> Nic<L> {
    /// Makes one. Its id and keys follow from `seed`, or with none are unguessable.
    pub fn new(seed: Option<u64>) -> Arc<Self> {
        let randomness = Arc::new(Randomness::new(seed));
        let (datagram_pairs, routes) = Default::default();
        Arc::new(Self { id: randomness.draw().max(1), randomness, next_number: 1.into(), datagram_pairs, routes })
    }

    /// What peers know it by: the [`route`](dat_core::DatagramPeer::route) that leads here.
    pub fn id(&self) -> u64 {
        self.id
    }

    /// Serves [`Ia::create_zone`](provider::Ia::create_zone).
    pub fn create_zone(&self) -> Arc<dyn provider::Zone> {
        Arc::new(Zone::new(self.randomness.clone()))
    }

    /// Serves [`Ia::create_ep`](provider::Ia::create_ep).
    pub fn create_ep(
        self: &Arc<Self>,
        config: EpConfig<'_>,
        connector: impl Connector<L>,
    ) -> Result<(Arc<dyn provider::Ep>, Box<dyn provider::Qp>)> {
        let zone = downcast::<Zone>(config.zone)?.0.clone();
        let shared = config.srq.map(|srq| downcast::<SharedQueue>(srq).cloned()).transpose()?;
        let mut made = None;
        let pair = QueuePair::new(self.next_number(), zone, config.shape.datagram, |mut state, waiter| {
            state.engine.max_reads_out = config.shape.max_reads_out as usize;
            state.engine.max_reads_in = Some(config.shape.max_reads_in as usize);
            state.engine.shared = shared.map(|queue| Shared { queue, waiter, waiting: false });
            state.datagram_nic = config.shape.datagram.then(|| self.clone());
            state.simulation = connector.simulation();
            made = Some(Box::new(state));
            config.lock.of::<State<L>>()
        });
        if pair.is_datagram() {
            self.datagram_pairs.lock().insert(pair.number(), Arc::downgrade(&pair));
        }
        Ok((Arc::new(Endpoint { nic: self.clone(), pair, connector }), made.expect("the closure has run")))
    }

    fn next_number(&self) -> u32 {
        self.next_number.fetch_add(1, Ordering::Relaxed)
    }

    /// Whether a route to this peer is up.
    pub fn has_route(&self, peer: u64) -> bool {
        self.route_to(peer).is_some()
    }

    /// Makes a route to a peer. The caller [starts](QueuePair::start) it with a link and no sink.
    pub fn add_route(self: &Arc<Self>, peer: u64) -> Arc<QueuePair<L>> {
        let end = RouteEnd { nic: Arc::downgrade(self), peer, number: self.next_number() };
        let zone = Zone::new(self.randomness.clone()).0;
        let route = QueuePair::new(end.number, zone, false, |mut state, _| {
            state.engine.route = Some(Arrivals::default());
            state.route_end = Some(Arc::new(end));
            QpLock::standalone(state)
        });
        self.routes.lock().insert((peer, route.number()), route.clone());
        route
    }

    /// The oldest route to a peer.
    pub(crate) fn route_to(&self, peer: u64) -> Option<Arc<QueuePair<L>>> {
        self.routes.lock().range((peer, 0)..=(peer, u32::MAX)).next().map(|(_, route)| route.clone())
    }

    pub(crate) fn remove_datagram_pair(&self, number: u32) {
        self.datagram_pairs.lock().remove(&number);
    }

    /// Closes the routes.
    pub fn close(&self) {
        let routes = std::mem::take(&mut *self.routes.lock());
        routes.into_values().for_each(|route| route.disconnect());
    }
}
