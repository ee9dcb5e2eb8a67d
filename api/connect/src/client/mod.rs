//! Connecting on the best transport.

mod call;
mod links;
mod pairing;
mod paths;
mod remote;

use std::io::{self, ErrorKind};
use std::net::SocketAddr;
use std::sync::Arc;
use std::time::{Duration, Instant};

use call::{Call, Caller, Deadline, Way, local_ways, summarize};
pub use paths::Path;
pub use remote::Remote;

use crate::endpoints::{Make, Place};
use crate::error::Cause;
use crate::host::Card;
use crate::waiting::until;
use crate::wire::{Accepted, Offer, Pick};
use crate::{Connector, Device, Error, Link, Prepared, Result, Route, Transport, sockets};

const NO_ANSWER: &str = "no answer came";
/// While tcp remains, cards get half the time that is left, and at most this. A listener gives a stranger 10 s to pick.
const LONGEST_PAIRING: Duration = Duration::from_secs(5);

impl Connector {
    /// Connects to the listener at a name such as `"host:7000"`: by shm on the same host, else by RDMA, else by tcp.
    ///
    /// `make` is called if the connection needs an endpoint, for a card on another thread. If it fails, the next
    /// transport is tried.
    pub async fn connect<T: Prepared>(
        &self,
        name: &str,
        make: impl Fn(&Device) -> io::Result<T> + Send + Sync + 'static,
    ) -> Result<(Link<T>, Route)> {
        let deadline = Deadline::start(self);
        let connect = async {
            let addresses = deadline.resolve(name).await?;
            let mut attempt = Attempt { connector: self, deadline, make: Arc::new(make), reasons: Vec::new() };
            deadline.bound(NO_ANSWER, attempt.on_best(&addresses)).await
        };
        connect.await.map_err(|error| cannot_connect(name, &error))
    }
}

fn cannot_connect(name: &str, error: &Error) -> Error {
    error.reworded(format_args!("cannot connect to {name}: {error}"))
}

fn allowed(connector: &Connector, transport: Transport) -> Result<()> {
    if connector.allows(transport) {
        Ok(())
    } else {
        Err(Error::refused("not allowed here").because(Cause::NotOffered))
    }
}

impl Offer {
    /// Fails with the listener's reason if it does not offer a transport.
    fn check(&self, transport: Transport) -> Result<()> {
        let Some(reason) = self.withheld.iter().find(|reason| reason.transport == transport) else { return Ok(()) };
        let is_deliberate = reason.why == crate::server::NOT_OFFERED;
        Err(Error::refused(&reason.why).because(if is_deliberate { Cause::NotOffered } else { Cause::Other }))
    }

    /// The ways for further calls: as before, and to where that arrived if a load balancer may be in between.
    fn ways(&self, called: SocketAddr) -> Vec<Way> {
        let is_other = (self.direct.ip(), self.direct.port()) != (called.ip(), called.port());
        // The listener's loopback address, at the end of a tunnel, is not this host's.
        let direct = (is_other && !self.direct.ip().is_loopback()).then_some(Way::Direct(self.direct, None));
        [Way::Named(called)].into_iter().chain(direct).collect()
    }
}

impl Accepted {
    fn route(&self, transport: Transport, why: String, local: SocketAddr, way: Way) -> Route {
        Route { transport, why, local, peer: way.address(), listener: self.listener, _port: None }
    }
}

/// One connect, and why it has passed transports over.
struct Attempt<'a, T> {
    connector: &'a Connector,
    deadline: Deadline,
    make: Make<T>,
    reasons: Vec<(Transport, Error)>,
}

type Connected<T> = (Link<T>, Route);

impl<T: Prepared> Attempt<'_, T> {
    async fn on_best(&mut self, addresses: &[SocketAddr]) -> Result<Connected<T>> {
        let connector = self.connector;
        let shm = async {
            let ways = allowed(connector, Transport::Shm).and_then(|()| local_ways(addresses))?;
            self.on_call(Caller::new(connector).request(&ways, &Pick::of_call(&[])).await?).await
        };
        match shm.await {
            Ok(connected) => return Ok(connected),
            Err(error) => self.pass_over(Transport::Shm, error)?,
        }

        let ways: Vec<_> = addresses.iter().copied().map(Way::Named).collect();
        // The call that asked for the offer, while it has picked nothing.
        let mut unused = None;
        let rdma = match allowed(connector, Transport::Rdma).and_then(|()| connector.cards("this host")) {
            Ok(cards) => {
                let mut caller = Caller::new(connector);
                let (call, offer) = caller.ask(&ways).await?;
                unused = Some(call);
                // It is large, and would be copied with every connect's future.
                Box::pin(self.on_cards(&caller, (&mut unused, &offer), &cards)).await
            }
            Err(error) => Err(error),
        };
        match rdma {
            Ok(connected) => return Ok(connected),
            Err(error) => self.pass_over(Transport::Rdma, error)?,
        }

        let tcp = async {
            allowed(connector, Transport::Tcp)?;
            let pick = Pick::of_call(&[]);
            let answered = match unused {
                Some(call) => call.pick(&pick).await?,
                None => Caller::new(connector).request(&ways, &pick).await?,
            };
            self.on_call(answered).await
        };
        match tcp.await {
            Ok((link, route)) => {
                let (_, why) = &self.reasons[Transport::Rdma as usize];
                if why.cause != Cause::NotOffered && !route.peer.ip().is_loopback() {
                    connector.warn_of_idle_cards(route.peer, why, |_| true);
                }
                Ok((link, route))
            }
            Err(error) if error.cause == Cause::NotOffered => {
                self.reasons.push((Transport::Tcp, error));
                Err(Error::refused(self.why()))
            }
            Err(error) => Err(error),
        }
    }

    fn pass_over(&mut self, transport: Transport, error: Error) -> Result<()> {
        if error.is_final() {
            return Err(error);
        }
        self.reasons.push((transport, error));
        Ok(())
    }

    fn why(&self) -> String {
        Vec::from_iter(self.reasons.iter().map(|(transport, why)| format!("no {transport}: {why}"))).join("; ")
    }

    async fn on_call(&self, (call, accepted): (Call, Accepted)) -> Result<Connected<T>> {
        let route = match call.way.transport() {
            Transport::Shm => {
                accepted.route(Transport::Shm, "the server is on this host".into(), accepted.client, call.way)
            }
            transport => accepted.route(transport, self.why(), sockets::local_address(&call.socket)?, call.way),
        };
        Ok((
            call.link(self.connector, &accepted, (Place::Call(route.transport), None), self.make.clone()).await?,
            route,
        ))
    }

    /// It takes the call only once it has a pair of cards to use it for.
    async fn on_cards(
        &self,
        caller: &Caller,
        (call, offer): (&mut Option<Call>, &Offer),
        cards: &[Card],
    ) -> Result<Connected<T>> {
        offer.check(Transport::Rdma)?;
        let mut pairs = pairing::candidates(cards, &offer.cards, &[])?;
        let has_fallback = self.connector.allows(Transport::Tcp) && offer.check(Transport::Tcp).is_ok();
        let failed: Vec<_> =
            pairs.iter().enumerate().filter_map(|(index, it)| Some((index, it.outcome()?.err()?))).collect();
        if has_fallback && failed.len() == pairs.len() {
            let error = summarize(failed, |index| pairs[index].describe());
            return Err(error.reworded(format_args!("within the last minute, {error}")));
        }
        pairs.retain(|pair| !has_fallback || pair.outcome().is_none_or(|outcome| outcome.is_ok()));
        let connect = async {
            let ways = call.as_ref().map(|call| offer.ways(call.way.address())).unwrap_or_default();
            let pair = pairing::choose(caller, &ways, pairs).await?;
            let call = call.take().expect("the caller has put it there");
            let (local, way) = (sockets::local_address(&call.socket)?, call.way);
            let linked = pair.link(self.connector, call.pick(&pair.pick(&[])), self.make.clone()).await;
            let (link, accepted) =
                linked.map_err(|error| error.reworded(format_args!("{}, {error}", pair.describe())))?;
            Ok((link, accepted.route(Transport::Rdma, format!("{}; {}", pair.describe(), self.why()), local, way)))
        };
        let now = Instant::now();
        let share =
            self.deadline.time.map_or(LONGEST_PAIRING, |end| (end.duration_since(now) / 2).min(LONGEST_PAIRING));
        let late = || Error::new(ErrorKind::TimedOut, format_args!("no pair of cards connected within {share:.1?}"));
        until(has_fallback.then(|| now + share), connect).await?.ok_or_else(late)?
    }
}
