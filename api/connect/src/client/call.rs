//! A client's side of one call.

use std::io::ErrorKind;
use std::net::SocketAddr;
use std::time::{Duration, Instant};

use dat_core::Address;

use crate::admission::{Key, Role, Transcript, random};
use crate::endpoints::{Joining, Make, Place};
use crate::error::Cause;
use crate::host::Host;
use crate::names::{loopback_like, resolve};
use crate::waiting::{first_success, until};
use crate::wire::{Accepted, Hello, Message, Nonce, Offer, Pick, Proof, encode};
use crate::{Connector, Error, Link, Prepared, Result, Service, Socket, Transport, local, sockets};

/// A fabric that drops the probe says nothing. It gets so many times what its call took, within these bounds. The lower
/// leaves time for a card to send it again.
const PROBE_TIME_PER_CALL: u32 = 20;
const SHORTEST_PROBE_TIME: Duration = Duration::from_secs(1);
const LONGEST_PROBE_TIME: Duration = Duration::from_secs(3);

/// One way to reach a listener's socket.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Way {
    /// Its Unix socket.
    Local(SocketAddr),
    /// An address of the name, which may lead through anything.
    Named(SocketAddr),
    /// An address that it has offered, from this source or from the route's.
    Direct(SocketAddr, Option<SocketAddr>),
}

impl Way {
    pub fn address(self) -> SocketAddr {
        let (Self::Local(address) | Self::Named(address) | Self::Direct(address, _)) = self;
        address
    }

    pub fn transport(self) -> Transport {
        if matches!(self, Self::Local(_)) { Transport::Shm } else { Transport::Tcp }
    }
}

/// Who calls, and whom.
#[derive(Clone)]
pub(super) struct Caller {
    pub connector: Connector,
    pub service: Service,
    /// 0 until an offer has named it.
    pub listener: u64,
    pub user_key: Option<Key>,
}

/// A call whose two sides have admitted each other.
pub(super) struct Call {
    pub socket: Socket,
    pub way: Way,
    took: Duration,
}

/// A socket whose hello has left.
struct Greeted {
    socket: Socket,
    hello: Hello,
    key: Option<Key>,
    start: Instant,
}

/// One timeout over all the steps of a connect.
#[derive(Clone, Copy)]
pub(super) struct Deadline {
    timeout: Duration,
    pub time: Option<Instant>,
}

impl Deadline {
    pub fn start(connector: &Connector) -> Self {
        let timeout = connector.0.timeout.unwrap_or(Duration::MAX);
        Self { timeout, time: Instant::now().checked_add(timeout) }
    }

    pub async fn bound<T>(self, awaited: &str, step: impl Future<Output = Result<T>>) -> Result<T> {
        let late =
            || Error::new(ErrorKind::TimedOut, format_args!("{awaited} within the timeout of {:?}", self.timeout));
        until(self.time, step).await?.ok_or_else(late)?
    }

    /// The addresses to call for a name. A wildcard means this host.
    pub async fn resolve(self, name: &str) -> Result<Vec<SocketAddr>> {
        let mut addresses = self.bound("the look-up of its name got no answer", resolve(name)).await?;
        for address in addresses.iter_mut().filter(|address| address.ip().is_unspecified()) {
            address.set_ip(loopback_like(address.ip()));
        }
        Ok(addresses)
    }
}

/// The ways to a listener on this host. There is at least one.
pub(super) fn local_ways(addresses: &[SocketAddr]) -> Result<Vec<Way>> {
    let is_here = |address: &&SocketAddr| address.ip().is_loopback() || Host::now().holds(address.ip());
    let ways: Vec<_> = addresses.iter().filter(is_here).copied().map(Way::Local).collect();
    if ways.is_empty() {
        Err(Error::new(ErrorKind::HostUnreachable, "the server is on another host"))
    } else {
        Ok(ways)
    }
}

/// One error for several attempts. It is of the kind of the first that reached a listener, or else of the first.
pub(super) fn summarize(mut failures: Vec<(usize, Error)>, describe: impl Fn(usize) -> String) -> Error {
    failures.sort_by_key(|(index, _)| *index);
    let Some((_, telling)) = failures.iter().min_by_key(|(_, error)| error.cause == Cause::Other) else {
        return Error::new(ErrorKind::NetworkUnreachable, "no way leads there");
    };
    if failures.iter().all(|(_, error)| error.to_string() == telling.to_string()) {
        return telling.clone();
    }
    let each: Vec<_> = failures.iter().map(|(index, error)| format!("{}, {error}", describe(*index))).collect();
    telling.reworded(each.join("; "))
}

impl Caller {
    pub fn new(connector: &Connector) -> Self {
        Self { connector: connector.clone(), service: connector.0.service, listener: 0, user_key: None }
    }

    /// Calls for the listener's offer. Later calls must reach that very listener.
    pub async fn ask(&mut self, ways: &[Way]) -> Result<(Call, Offer)> {
        let (call, offer) = self.call::<Offer>(ways, None).await?;
        self.listener = offer.listener;
        self.user_key = offer.user_key.or(self.user_key);
        Ok((call, offer))
    }

    /// Calls with a pick.
    pub async fn request(&self, ways: &[Way], pick: &Pick) -> Result<(Call, Accepted)> {
        self.call(ways, Some(pick)).await
    }

    /// Only connecting overlaps. The first socket to connect sends its hello in the same poll, so no other ever does, and
    /// the listener sees one call.
    async fn call<M: Message>(&self, ways: &[Way], pick: Option<&Pick>) -> Result<(Call, M)> {
        let mut failures = Vec::new();
        loop {
            let left = (0..ways.len()).filter(|index| failures.iter().all(|(failed, _)| failed != index));
            let attempts: Vec<_> = left.map(|index| (index, self.greet(ways[index], pick))).collect();
            let Some((index, greeted)) = first_success(attempts, &mut failures).await? else {
                return Err(summarize(failures, |index| format!("at {}", ways[index].address())));
            };
            match self.hear(&greeted, pick).await {
                Ok(answer) => {
                    return Ok((
                        Call { socket: greeted.socket, way: ways[index], took: greeted.start.elapsed() },
                        answer,
                    ));
                }
                // Its other addresses lead to the same program.
                Err(error) if error.refusal().is_some() && self.listener != 0 => return Err(error),
                // Each side says what to set in its own terms.
                Err(error) if error.is_wrong_secret() => failures.push((index, self.connector.0.admission.refusal())),
                Err(error) => failures.push((index, error)),
            }
        }
    }

    async fn greet(&self, way: Way, pick: Option<&Pick>) -> Result<Greeted> {
        let start = Instant::now();
        let socket = match way {
            Way::Local(called) => local::dial(called)?,
            Way::Named(called) => sockets::dial(None, called)?,
            Way::Direct(called, source) => sockets::dial(source, called)?,
        };
        let (credential, key) = self.connector.0.admission.credential(matches!(way, Way::Local(_)), self.user_key)?;
        let hello = Hello {
            service: self.service,
            credential,
            nonce: if key.is_some() { random()? } else { [0; 16] },
            listener: self.listener,
            called: way.address(),
            is_direct: matches!(way, Way::Direct(..)),
            wants_offer: pick.is_none(),
        };
        let mut bytes = encode(&hello);
        bytes.extend(pick.filter(|_| key.is_none()).map(encode).unwrap_or_default());
        sockets::send(&socket, &bytes).await?;
        Ok(Greeted { socket, hello, key, start })
    }

    async fn hear<M: Message>(&self, greeted: &Greeted, pick: Option<&Pick>) -> Result<M> {
        let socket = &greeted.socket;
        if let Some(key) = greeted.key {
            let transcript = Transcript::new(key, &greeted.hello, &sockets::receive::<Nonce>(socket).await?);
            let mut bytes = encode(&transcript.prove(Role::Client));
            // A pick with no data can leave at once. Data waits until the listener is known to be no stranger.
            let (early, late) = if pick.is_some_and(|pick| pick.data.is_empty()) { (pick, None) } else { (None, pick) };
            bytes.extend(early.map(encode).unwrap_or_default());
            sockets::send(socket, &bytes).await?;
            if !transcript.is_proved(Role::Server, &sockets::receive::<Proof>(socket).await?) {
                return Err(self.connector.0.admission.refusal());
            }
            sockets::send(socket, &late.map(encode).unwrap_or_default()).await?;
        }
        sockets::receive(socket).await
    }
}

impl Call {
    /// Answers an offer.
    pub async fn pick(self, pick: &Pick) -> Result<(Self, Accepted)> {
        sockets::send(&self.socket, &encode(pick)).await?;
        let accepted = sockets::receive(&self.socket).await?;
        Ok((self, accepted))
    }

    /// Makes what the listener has agreed to. `card` is the address of its card, if it has picked one that has any.
    pub async fn link<T: Prepared>(
        self,
        connector: &Connector,
        accepted: &Accepted,
        (place, card): (Place, Option<Address>),
        make: Make<T>,
    ) -> Result<Link<T>> {
        if accepted.is_stream {
            return Ok(Link::Socket(self.socket));
        }
        let probe_time = (self.took * PROBE_TIME_PER_CALL).clamp(SHORTEST_PROBE_TIME, LONGEST_PROBE_TIME);
        let joining = Joining::prepare(connector, place, make).await?;
        let card = card.unwrap_or(Address::LOOPBACK);
        joining.connect(self.socket, accepted.rendezvous.clone(), card, probe_time).await.map(Link::Endpoint)
    }
}

impl Pick {
    /// Has the data go the way of the call.
    pub fn of_call(data: &[u8]) -> Self {
        Self { place: None, path_name: None, data: data.into() }
    }
}
