//! The paths that a listener's offer gives this side.

use std::net::SocketAddr;

use super::call::Way;
use super::pairing::{self, Pair};
use super::{allowed, links};
use crate::host::Host;
use crate::wire::{Offer, Port};
use crate::{Connector, Device, Error, Result, Transport};

/// One way for data to go between two programs.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Path {
    /// `shm`, or the transport or provider and the listener's end, such as `tcp 192.0.2.2`.
    pub name: String,
    /// Its kind.
    pub transport: Transport,
    /// False only for the first path, if tcp is not allowed for data.
    pub carries_data: bool,
    /// Whether it leads to a card that has its host's default route.
    pub is_management: bool,
    /// This side's interface, if it has one. That of an RDMA path may change until a dial has succeeded.
    pub interface: Option<String>,
    /// This side's card, likewise.
    pub card: Option<String>,
}

#[derive(Default)]
pub(super) struct Paths {
    pub all: Vec<(Path, End)>,
    pub unused: Vec<(Transport, Error)>,
    /// The listener's cards and interfaces that have no path, and why.
    pub pathless: Vec<(String, String)>,
}

/// How a path is connected.
#[derive(Clone)]
pub(super) enum End {
    /// By a call that goes one of these ways. With the listener's interface, if it is known.
    Call(Vec<Way>, Option<String>),
    /// To this card of the listener's. With whether [`Path::card`] has been seen to reach it.
    Card(Port, bool),
    /// From this adapter to the listener's of that number.
    Given(Device, usize),
}

impl Path {
    fn new(transport: Transport, name: String) -> Self {
        Self { name, transport, carries_data: true, is_management: false, interface: None, card: None }
    }

    pub(super) fn leave_by(&mut self, pair: &Pair) {
        self.card = Some(pair.own.port.name.clone());
        self.interface = pair.own.interfaces.first().cloned();
    }
}

pub(super) fn given_path_name(provider: &str, address: &str) -> String {
    if provider == "shm" { provider.into() } else { format!("{provider} {address}") }
}

impl Paths {
    /// A call for a card or a given adapter can go by any link that is up.
    pub fn all_ways(&self) -> Vec<Way> {
        let of_calls =
            self.all.iter().filter_map(|(_, end)| if let End::Call(ways, _) = end { Some(ways) } else { None });
        of_calls.flatten().copied().collect()
    }

    pub fn cards_but_that_of(&self, path: usize) -> Vec<String> {
        let others = self.all.iter().enumerate().filter(|(index, _)| *index != path);
        others.filter_map(|(_, (path, _))| path.card.clone()).collect()
    }

    /// Notes why a transport is unused, if it is.
    fn check(&mut self, transport: Transport, usable: Result<()>) -> bool {
        self.unused.retain(|(known, _)| *known != transport);
        usable.map_err(|why| self.unused.push((transport, why))).is_ok()
    }

    /// Adds those that never change. `source` is the TCP address that the name was called from.
    pub fn add_first_paths(
        &mut self,
        connector: &Connector,
        offer: &Offer,
        (called, source): (SocketAddr, Option<SocketAddr>),
        no_shm: Option<Error>,
    ) {
        let shm = allowed(connector, Transport::Shm).and(no_shm.map_or(Ok(()), Err)).and(offer.check(Transport::Shm));
        let has_shm = self.check(Transport::Shm, shm);
        let mut first = Path::new(Transport::Tcp, format!("tcp {}", called.ip()));
        // A listener that was given a tcp adapter allows tcp, also to a client that opens its own.
        let has_tcp_adapter = offer.adapters.iter().any(|adapter| adapter.name == "tcp");
        let offered = if has_tcp_adapter { Ok(()) } else { offer.check(Transport::Tcp) };
        first.carries_data = self.check(Transport::Tcp, allowed(connector, Transport::Tcp).and(offered));
        first.interface = source.and_then(|source| Host::now().interface_of(source));
        let theirs = offer.links.iter().find(|port| port.addresses.contains(&offer.direct.ip()));
        self.all.push((first, End::Call(offer.ways(called), theirs.map(|port| port.name.clone()))));
        if has_shm {
            self.all.push((Path::new(Transport::Shm, "shm".into()), End::Call(vec![Way::Local(called)], None)));
        }
        for (number, theirs) in offer.adapters.iter().enumerate() {
            // Where several adapters can reach the same ones, they take them in turn.
            let turn = offer.adapters[..number].iter().filter(|earlier| earlier.name == theirs.name).count();
            let alike = connector.0.given.iter().filter(|device| device.provider() == theirs.name);
            if let Some(device) = alike.cycle().nth(turn) {
                let path = Path::new(device.transport(), given_path_name(&theirs.name, &theirs.id));
                self.unused.retain(|(transport, _)| *transport != path.transport);
                self.all.push((path, End::Given(device.clone(), number)));
            }
        }
    }

    /// Adds the cards and links that it does not have yet.
    pub fn add_further_paths(&mut self, connector: &Connector, offer: &Offer) {
        let added = self.add_cards(connector, offer);
        let has_rdma = self.all.iter().any(|(path, _)| path.transport == Transport::Rdma);
        self.check(Transport::Rdma, if has_rdma { Ok(()) } else { added });
        self.unused.sort_by_key(|(transport, _)| *transport);
        if self.all[0].0.carries_data {
            self.add_links(connector, offer);
        }
        let has_path = |port: &&Port| {
            self.all.iter().any(|(_, end)| match end {
                End::Call(_, theirs) => theirs.as_ref() == Some(&port.name),
                End::Card(theirs, _) => theirs.name == port.name,
                End::Given(..) => false,
            })
        };
        let cards = offer.cards.iter().map(|card| (card, "this side may use no card of its kind"));
        let links = offer.links.iter().map(|link| (link, "no free interface that this side may use is on its network"));
        let pathless =
            cards.chain(links).filter(|(port, _)| !has_path(port)).map(|(port, why)| (&port.name, why.into()));
        let idle = offer.idle_cards.iter().map(|card| (&card.name, format!("it {}", card.why)));
        self.pathless = idle.chain(pathless).map(|(name, why)| (format!("the listener's {name}"), why)).collect();
    }

    fn add_links(&mut self, connector: &Connector, offer: &Offer) {
        let taken = self.all.iter().filter_map(|(path, end)| match end {
            End::Call(_, theirs) => {
                Some((path.interface.clone().unwrap_or_default(), theirs.clone().unwrap_or_default()))
            }
            _ => None,
        });
        for link in links::further(connector, offer, taken.collect()) {
            let mut path = Path::new(Transport::Tcp, format!("tcp {}", link.way.address().ip()));
            path.interface = Some(link.own);
            self.all.push((path, End::Call(vec![link.way], Some(link.theirs))));
        }
    }

    fn add_cards(&mut self, connector: &Connector, offer: &Offer) -> Result<()> {
        let cards = allowed(connector, Transport::Rdma).and_then(|()| connector.cards("this host"))?;
        offer.check(Transport::Rdma)?;
        // This gives the listener's cards in the order of their best pairs.
        for Pair { theirs, .. } in pairing::candidates(&cards, &offer.cards, &[])? {
            if self.all.iter().any(|(_, end)| matches!(end, End::Card(known, _) if known.name == theirs.name)) {
                continue;
            }
            let mut path = Path::new(Transport::Rdma, theirs.path_name());
            path.is_management = theirs.is_management;
            let taken = self.cards_but_that_of(self.all.len());
            path.leave_by(&pairing::candidates(&cards, std::slice::from_ref(&theirs), &taken)?[0]);
            self.all.push((path, End::Card(theirs, false)));
        }
        Ok(())
    }
}
