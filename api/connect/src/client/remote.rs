//! One listener, each of whose paths can be connected any number of times.

use std::io::{self, ErrorKind};
use std::net::SocketAddr;
use std::sync::Arc;

use locks::Mutex;

use super::call::{Call, Caller, Deadline, Way, local_ways};
use super::pairing::{self, Pair};
use super::paths::{End, Path, Paths, given_path_name};
use super::{NO_ANSWER, cannot_connect};
use crate::admission::Admission;
use crate::endpoints::{Make, Place, Trial};
use crate::error::Cause;
use crate::host::Card;
use crate::wire::{Accepted, MAX_DATA, Pick, Port};
use crate::{Connector, Device, Error, Link, Prepared, Result, Transport, local, sockets, unblock};

/// A listener that has admitted this side. Clones share it.
#[derive(Clone)]
pub struct Remote(Arc<Shared>);

struct Shared {
    caller: Caller,
    called: SocketAddr,
    is_on_this_host: bool,
    state: Mutex<Paths>,
    /// The survey's own call, for the first dial that goes its way. Only that is sure to reach this listener.
    first: Mutex<Option<Call>>,
}

impl Connector {
    /// Calls the listener at a name, and finds every path to it. It opens no adapter.
    pub async fn survey(&self, name: &str) -> Result<Remote> {
        let deadline = Deadline::start(self);
        let survey = async { deadline.bound(NO_ANSWER, Remote::survey(self, &deadline.resolve(name).await?)).await };
        survey.await.map_err(|error| cannot_connect(name, &error))
    }
}

impl Remote {
    async fn survey(connector: &Connector, addresses: &[SocketAddr]) -> Result<Self> {
        let (mut caller, local) = (Caller::new(connector), local_ways(addresses));
        let is_on_this_host = local.is_ok();
        caller.user_key = local.iter().flatten().find_map(|way| local::user_key(way.address()));
        // Even if shm is not allowed, it is on this socket that the same user is known.
        let (no_shm, (call, offer)) = match async { caller.ask(&local?).await }.await {
            Ok(answered) => (None, answered),
            Err(error) if error.is_final() => return Err(error),
            // Going on would blame the secret for what is a lack of descriptors, or the like.
            Err(error) if matches!(connector.0.admission, Admission::SameUser) && is_own_fault(&error) => {
                return Err(error);
            }
            Err(error) => (Some(error), caller.ask(&Vec::from_iter(addresses.iter().copied().map(Way::Named))).await?),
        };
        let called = call.way.address();
        let mut state = Paths::default();
        let source = if no_shm.is_some() { Some(sockets::local_address(&call.socket)?) } else { None };
        state.add_first_paths(connector, &offer, (called, source), no_shm);
        state.add_further_paths(connector, &offer);
        let has_shm = state.all.iter().any(|(path, _)| path.name == "shm");
        let no_rdma = state
            .unused
            .iter()
            .find(|(transport, why)| *transport == Transport::Rdma && why.cause != Cause::NotOffered);
        if let Some((_, why)) = no_rdma.filter(|_| !has_shm && !called.ip().is_loopback()) {
            connector.warn_of_idle_cards(called, why, |_| true);
        }
        let first = Mutex::new((has_shm || call.way.transport() == Transport::Tcp).then_some(call));
        Ok(Self(Arc::new(Shared { caller, called, is_on_this_host, state: Mutex::new(state), first })))
    }

    /// The address of the name that answered.
    pub fn peer_addr(&self) -> SocketAddr {
        self.0.called
    }

    /// Whether that is an address of this host.
    pub fn is_on_this_host(&self) -> bool {
        self.0.is_on_this_host
    }

    /// The paths, whose places never change. The first is tcp to the name itself.
    pub fn paths(&self) -> Vec<Path> {
        self.0.state.lock().all.iter().map(|(path, _)| path.clone()).collect()
    }

    /// Why each transport that has no path for data has none.
    pub fn unused(&self) -> Vec<(Transport, String)> {
        self.0.state.lock().unused.iter().map(|(transport, why)| (*transport, why.to_string())).collect()
    }

    /// The cards of either side, and the listener's interfaces, that no path has, each with the reason.
    pub fn pathless(&self) -> Vec<(String, String)> {
        let (connector, state) = (&self.0.caller.connector, self.0.state.lock());
        let idle = connector.idle_cards().into_iter().map(|card| (card.name, format!("it {}", card.why)));
        let (usable, in_use) = (connector.cards("").unwrap_or_default(), state.cards_but_that_of(usize::MAX));
        let spare = usable.into_iter().map(|card| card.port.name).filter(|name| !in_use.contains(name));
        let spare = spare.map(|name| (name, "the listener has no card left that it reaches".into()));
        idle.chain(spare).chain(state.pathless.iter().cloned()).collect()
    }

    /// Asks the listener again, and adds the paths that have come since.
    pub async fn refresh(&self) -> Result<()> {
        let (mut caller, ways) = (self.0.caller.clone(), self.0.state.lock().all_ways());
        let (_, offer) = Deadline::start(&caller.connector).bound(NO_ANSWER, caller.ask(&ways)).await?;
        self.0.state.lock().add_further_paths(&caller.connector, &offer);
        Ok(())
    }

    /// Connects an endpoint on a path, and gives it with the data of the listener's answer. `data` goes to the listener's
    /// handler, and may have 2 KiB. `make` is as for [`Connector::connect`].
    pub async fn dial<T: Prepared>(
        &self,
        path: usize,
        data: &[u8],
        make: impl Fn(&Device) -> io::Result<T> + Send + Sync + 'static,
    ) -> Result<(T, Vec<u8>)> {
        match self.link(path, data, Arc::new(make)).await? {
            (Link::Endpoint(endpoint), answer) => Ok((endpoint, answer)),
            (Link::Socket(_), _) => Err(Error::refused("the listener there takes only streams")),
        }
    }

    /// Tries a path, for a connector of [`Service::Probe`](crate::Service::Probe).
    pub async fn probe(&self, path: usize) -> Result<()> {
        self.link(path, &[], Arc::new(Trial::make)).await.map(drop)
    }

    async fn link<T: Prepared>(&self, path: usize, data: &[u8], make: Make<T>) -> Result<(Link<T>, Vec<u8>)> {
        let end = self.0.state.lock().all.get(path).map(|(_, end)| end.clone());
        let Some(end) = end.filter(|_| data.len() <= MAX_DATA) else {
            let why = format!("there is no path {path}, or {} bytes are more than {MAX_DATA}", data.len());
            return Err(Error::new(ErrorKind::InvalidInput, why));
        };
        let connector = &self.0.caller.connector;
        let link = async {
            let (ways, pick, place) = match end {
                End::Call(ways, _) => {
                    let place = Place::Call(ways[0].transport());
                    (ways, Pick::of_call(data), place)
                }
                End::Given(device, number) => {
                    let path_name = Some(given_path_name(device.provider(), &device.address().to_string()));
                    let pick = Pick { place: Some(number.to_string()), path_name, data: data.into() };
                    (self.0.state.lock().all_ways(), pick, Place::Given(device))
                }
                End::Card(theirs, is_proven) => return self.link_cards((path, theirs, is_proven), data, make).await,
            };
            let (call, accepted) = self.request(&ways, &pick).await?;
            Ok((call.link(connector, &accepted, (place, None), make).await?, accepted.data))
        };
        Deadline::start(connector).bound(NO_ANSWER, link).await
    }

    async fn request(&self, ways: &[Way], pick: &Pick) -> Result<(Call, Accepted)> {
        let first = self.0.first.lock().take_if(|call| pick.place.is_none() && call.way == ways[0]);
        if let Some(call) = first {
            match call.pick(pick).await {
                // The listener may have tired of waiting for the pick.
                Err(error) if error.cause == Cause::Other => {}
                answered => return answered,
            }
        }
        self.0.caller.request(ways, pick).await
    }

    async fn link_cards<T: Prepared>(
        &self,
        (path, theirs, is_proven): (usize, Port, bool),
        data: &[u8],
        make: Make<T>,
    ) -> Result<(Link<T>, Vec<u8>)> {
        let (caller, connector) = (&self.0.caller, &self.0.caller.connector);
        // A device cannot be removed, and so cannot come back, while it is open.
        let adapters = connector.0.adapters.clone();
        unblock(move || adapters.close_failed()).await?;
        let cards = connector.cards("this host")?;
        let (ways, own, taken) = {
            let state = self.0.state.lock();
            (state.all_ways(), state.all[path].0.card.clone(), state.cards_but_that_of(path))
        };
        let is_own = |pair: &Pair| own.as_ref() == Some(&pair.own.port.name);
        let mut pairs = pairing::candidates(&cards, &[theirs], &taken)?;
        // A path keeps its card through an outage. With another's it would stay at half the speed afterwards.
        if is_proven && pairs.iter().any(is_own) {
            pairs.retain(is_own);
        }
        let link = async {
            let pair = pairing::choose(caller, &ways, pairs).await?;
            let (link, accepted) = pair.link(connector, self.request(&ways, &pair.pick(data)), make).await?;
            if let (path, End::Card(_, is_proven @ false)) = &mut self.0.state.lock().all[path] {
                *is_proven = true;
                path.leave_by(&pair);
            }
            Ok((link, accepted.data))
        };
        let linked: Result<_> = link.await;
        if let Some(why) = linked.as_ref().err().filter(|why| !is_proven && !why.is_final()) {
            let is_meant = |card: &Card| own.as_ref() == Some(&card.port.name) && !taken.contains(&card.port.name);
            connector.warn_of_idle_cards(self.0.called, why, is_meant);
        }
        linked
    }
}

fn is_own_fault(error: &Error) -> bool {
    !matches!(error.kind(), ErrorKind::ConnectionRefused | ErrorKind::HostUnreachable | ErrorKind::Unsupported)
}
