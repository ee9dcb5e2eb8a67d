//! One adapter's software card.

use std::any::Any;
use std::collections::{BTreeMap, HashMap};
use std::sync::atomic::{AtomicU32, Ordering};
use std::sync::{Arc, Weak};

use dat_core::provider::{self, Cno, EpConfig, downcast};
use dat_core::{Abilities, DatagramPeer, Error, Result};
use parking_lot::Mutex;

use crate::completion_queue::{CompletionQueue, Mailslot};
use crate::endpoint::Endpoint;
use crate::engine::Shared;
use crate::keys::{Randomness, Zone};
use crate::shared_queue::SharedQueue;
use crate::{Connector, Link, QueuePair};

/// What any provider on this crate can do, within the default [`Limits`](dat_core::Limits).
pub const ABILITIES: Abilities = Abilities::all().difference(Abilities::CROSS_PROCESS);

/// Makes an adapter's zones, queues and endpoints, and carries its datagrams.
///
/// Datagrams for one peer adapter share a route: a link that lasts until either adapter closes.
pub struct Nic<L> {
    id: u64,
    randomness: Arc<Randomness>,
    next_number: AtomicU32,
    datagram_pairs: Mutex<HashMap<u32, Weak<QueuePair<L>>>>,
    /// By the peer's id. Connects that overlap each make one, and all must stay, since the peer may use any.
    routes: Mutex<BTreeMap<u64, Vec<Arc<QueuePair<L>>>>>,
}

impl<L: Link> Nic<L> {
    /// Makes one. Its id and keys follow from `seed`, or with none are unguessable.
    pub fn new(seed: Option<u64>) -> Arc<Self> {
        let randomness = Arc::new(Randomness::new(seed));
        let (datagram_pairs, routes) = Default::default();
        Arc::new(Self { id: randomness.draw().max(1), randomness, next_number: 1.into(), datagram_pairs, routes })
    }

    /// What peers know it by: the [`DatagramPeer::route`] that leads here.
    pub fn id(&self) -> u64 {
        self.id
    }

    /// Serves [`Ia::create_zone`](provider::Ia::create_zone).
    pub fn create_zone(&self) -> Arc<dyn provider::Zone> {
        Arc::new(Zone::new(self.randomness.clone()))
    }

    /// Serves [`Ia::create_evd`](provider::Ia::create_evd).
    pub fn create_evd(&self, cno: Arc<dyn Cno>) -> Box<dyn provider::Evd> {
        Box::new(CompletionQueue::<L>::new(cno))
    }

    /// Serves [`Ia::create_ep`](provider::Ia::create_ep).
    pub fn create_ep(
        self: &Arc<Self>,
        config: EpConfig<'_>,
        connector: impl Connector<L>,
    ) -> Result<Arc<dyn provider::Ep>> {
        let zone = downcast::<Zone>(config.zone)?.0.clone();
        let shared = config.srq.map(|srq| downcast::<SharedQueue>(srq).cloned()).transpose()?;
        let slot = |attachment: Option<Arc<dyn Any + Send + Sync>>| {
            let slot = attachment.map(|attachment| attachment.downcast::<Mailslot<L>>()).transpose();
            slot.map_err(|_| Error::Provider("the queue comes from another provider".into()))
        };
        let queues = [slot(config.request_evd)?, slot(config.recv_evd)?];
        let pair = QueuePair::new(self.next_number(), zone, queues, config.shape.datagram, |engine, waiter| {
            engine.max_reads_out = config.shape.max_reads_out as usize;
            engine.max_reads_in = Some(config.shape.max_reads_in as usize);
            engine.shared = shared.map(|queue| Shared { queue, base: config.shared_id, waiter, waiting: false });
        });
        if pair.is_datagram() {
            self.datagram_pairs.lock().insert(pair.number(), Arc::downgrade(&pair));
        }
        Ok(Arc::new(Endpoint { nic: self.clone(), pair, connector }))
    }

    fn next_number(&self) -> u32 {
        self.next_number.fetch_add(1, Ordering::Relaxed)
    }

    /// Whether a route to this peer is up.
    pub fn has_route(&self, peer: u64) -> bool {
        self.route(peer).is_some_and(|route| route.is_some())
    }

    /// Makes a route to a peer. The caller [starts](QueuePair::start) it with a link and no sink.
    pub fn add_route(self: &Arc<Self>, peer: u64) -> Arc<QueuePair<L>> {
        let nic = Arc::downgrade(self);
        let deliver = move |number, bytes: &[u8]| {
            let target = nic.upgrade().and_then(|nic| nic.datagram_pairs.lock().get(&number)?.upgrade());
            target.inspect(|target| target.deliver_datagram(bytes));
        };
        let zone = Zone::new(self.randomness.clone()).0;
        let route = QueuePair::new(self.next_number(), zone, [None, None], false, |engine, _| {
            engine.delivery = Some(Box::new(deliver));
        });
        let mut routes = self.routes.lock();
        let routes = routes.entry(peer).or_default();
        routes.retain(|route| !route.is_stopped());
        routes.push(route.clone());
        route
    }

    /// `None` for a peer that was never reached, and `Some(None)` for one that has gone.
    fn route(&self, peer: u64) -> Option<Option<Arc<QueuePair<L>>>> {
        Some(self.routes.lock().get(&peer)?.iter().find(|route| !route.is_stopped()).cloned())
    }

    pub(crate) fn route_to(&self, peer: DatagramPeer) -> Result<Option<Arc<QueuePair<L>>>> {
        self.route(peer.route)
            .ok_or_else(|| Error::InvalidAddress("this adapter never resolved that datagram peer".into()))
    }

    pub(crate) fn remove_datagram_pair(&self, number: u32) {
        self.datagram_pairs.lock().remove(&number);
    }

    /// Closes the routes.
    pub fn close(&self) {
        let routes = std::mem::take(&mut *self.routes.lock());
        routes.values().flatten().for_each(|route| route.disconnect());
    }
}
