//! A listener's side of one call.

use std::future::poll_fn;
use std::io::{self, ErrorKind};
use std::net::SocketAddr;
use std::sync::Arc;
use std::time::{Duration, Instant};

use super::{Server, Unknown};
use crate::admission::{Role, Transcript, random};
use crate::endpoints::{Joining, Make, Place, Trial};
use crate::error::Cause;
use crate::host::Host;
use crate::names::loopback_like;
use crate::waiting::{in_background, until};
use crate::wire::{Accepted, Hello, MAX_DATA, Nonce, Pick, Proof, encode};
use crate::{Device, Error, Link, Prepared, Result, Route, Service, Socket, Transport, sockets, unblock};

/// How long a client that has been admitted gets for each later step. Its own timeout is what should end a connect.
const STEP_TIME: Duration = Duration::from_secs(60);

/// An admitted client's wish to connect. Dropping it cuts the call off.
#[non_exhaustive]
pub struct Request {
    /// What the client wants. Set it to [`Service::Stream`] to get a socket on shm and tcp, whatever that is.
    pub service: Service,
    /// What the client gave to [`Remote::dial`](crate::Remote::dial).
    pub data: Vec<u8>,
    /// The transport and the addresses.
    pub route: Route,
    /// `shm`, or the transport or provider and the client's end, such as `tcp 192.0.2.1`.
    pub path_name: String,
    /// This side's interface, if it has one. It is looked up only for bulk transfers.
    pub interface: Option<String>,
    socket: Socket,
    place: Place,
    server: Arc<Server>,
}

async fn in_time<T>(step: impl Future<Output = Result<T>>) -> Result<T> {
    let late = || Error::new(ErrorKind::TimedOut, "the client did not go on");
    until(Some(Instant::now() + STEP_TIME), step).await?.ok_or_else(late)?
}

impl Server {
    /// `peer` is absent on the Unix socket.
    pub(super) async fn answer(self: Arc<Self>, socket: Socket, peer: Option<SocketAddr>, unknown: Unknown) {
        let mut unknown = Some(unknown);
        let (service, pick, place, route) = match self.hear(&socket, peer, &mut unknown).await {
            Ok(heard) => heard,
            Err(error) => {
                let level = if error.is_wrong_secret() { log::Level::Warn } else { log::Level::Debug };
                let caller = peer.map_or("a process of this host".into(), |peer| peer.ip().to_string());
                log::log!(level, "refusing {caller} at {}: {error}", self.address);
                return sockets::refuse(&socket, &error);
            }
        };
        let path_name =
            pick.path_name.unwrap_or_else(|| peer.map_or("shm".into(), |peer| format!("tcp {}", peer.ip())));
        let interface = match &place {
            Place::Card(card) => card.interfaces.first().cloned(),
            Place::Call(Transport::Tcp) if service == Service::Bulk => Host::now().interface_of(route.local),
            _ => None,
        };
        let (data, server) = (pick.data, self.clone());
        let request = Request { service, data, route, path_name, interface, socket, place, server };
        if service == Service::Probe {
            return Box::pin(request.answer_probe()).await;
        }
        // From here on, the handler's backlog is the limit.
        drop(unknown);
        (self.handler)(request).await
    }

    async fn hear(
        &self,
        socket: &Socket,
        peer: Option<SocketAddr>,
        unknown: &mut Option<Unknown>,
    ) -> Result<(Service, Pick, Place, Route)> {
        if peer.is_none() {
            let open = self.open.lock();
            open.as_ref().ok_or_else(closed)?.presence.as_ref().map_err(Error::clone)?.check_caller(socket)?;
        }
        let hello: Hello = sockets::receive(socket).await?;
        let local = match peer {
            _ if !self.address.ip().is_unspecified() => self.address,
            Some(_) => sockets::local_address(socket)?,
            None => SocketAddr::new(hello.called.ip(), self.address.port()),
        };
        self.check_meant(&hello, local)?;
        let is_proved = self.admit(socket, &hello, peer.is_none()).await?;
        // One that anybody could be still counts against the sockets that strangers may hold.
        unknown.take_if(|_| is_proved || peer.is_none());
        if hello.wants_offer {
            sockets::send(socket, &encode(&self.offer(hello.service, local, peer.is_none()))).await?;
        }
        let pick: Pick = in_time(sockets::receive(socket)).await?;
        let place =
            self.place(&pick, hello.service, if peer.is_some() { Transport::Tcp } else { Transport::Shm }).await?;
        self.open.lock().as_ref().ok_or_else(closed)?;

        let port = peer.is_none().then(|| self.ports.lend()).flatten().map(Arc::new);
        let source = if local.ip().is_loopback() { loopback_like(local.ip()) } else { local.ip() };
        let peer = peer.unwrap_or(SocketAddr::new(source, port.as_ref().map_or(0, |port| port.number())));
        let why = "it is the best that the client found to work".into();
        let route = Route { transport: place.transport(), why, local, peer, listener: self.id, _port: port };
        Ok((hello.service, pick, place, route))
    }

    fn check_meant(&self, hello: &Hello, local: SocketAddr) -> Result<()> {
        let is_passed_on = hello.is_direct && (hello.called.ip(), hello.called.port()) != (local.ip(), local.port());
        if is_passed_on || ![0, self.id].contains(&hello.listener) {
            let why = "another listener answers there, as after a restart or behind a load balancer";
            return Err(Error::refused(why).because(Cause::OtherListener));
        }
        let why = match (hello.service, self.connector.0.service) {
            (Service::Stream | Service::Messages, Service::Bulk) => {
                "another kind of listener is there, for bulk transfers"
            }
            (Service::Bulk, Service::Stream | Service::Messages) => {
                "another kind of listener is there, for streams and messages"
            }
            _ => return Ok(()),
        };
        Err(Error::declined(why))
    }

    /// Returns whether the client had to prove a key.
    async fn admit(&self, socket: &Socket, hello: &Hello, is_local: bool) -> Result<bool> {
        let admission = &self.connector.0.admission;
        let Some(key) = admission.demand(hello.credential, is_local, self.user_key)? else { return Ok(false) };
        let challenge = Nonce { bytes: random()? };
        sockets::send(socket, &encode(&challenge)).await?;
        let transcript = Transcript::new(key, hello, &challenge);
        if !transcript.is_proved(Role::Client, &sockets::receive::<Proof>(socket).await?) {
            return Err(admission.refusal());
        }
        sockets::send(socket, &encode(&transcript.prove(Role::Server))).await.map(|()| true)
    }

    async fn place(&self, pick: &Pick, service: Service, of_call: Transport) -> Result<Place> {
        let given = &self.connector.0.given;
        match &pick.place {
            // Bulk transfers may send their control messages there, whatever carries the data.
            None if (service, of_call) == (Service::Bulk, Transport::Tcp) => Ok(Place::Call(of_call)),
            None => self.check_allowed(of_call).map(|()| Place::Call(of_call)),
            Some(number) if !given.is_empty() => {
                let device = number.parse().ok().and_then(|number: usize| given.get(number));
                device.cloned().map(Place::Given).ok_or_else(|| Error::refused("the server has no such adapter"))
            }
            Some(name) => {
                // A device cannot be removed, and so cannot come back, while it is open.
                let adapters = self.connector.0.adapters.clone();
                unblock(move || adapters.close_failed()).await?;
                let card = self.cards()?.into_iter().find(|card| card.port.name == *name);
                card.map(Place::Card).ok_or_else(|| Error::refused(format_args!("the server's {name} is down or gone")))
            }
        }
    }
}

fn closed() -> Error {
    Error::refused("the listener has closed")
}

impl Request {
    /// Gives the client an error of the kind `ConnectionRefused`, with these words.
    pub fn refuse(self, why: &str) {
        sockets::refuse(&self.socket, &Error::declined(why));
    }

    /// Connects, with up to 2 KiB of `data` for the client. `make` is called if that needs an endpoint, for a card on
    /// another thread. After an error, the client may try again on another transport.
    pub async fn accept<T: Prepared>(
        self,
        data: &[u8],
        make: impl Fn(&Device) -> io::Result<T> + Send + Sync + 'static,
    ) -> Result<Link<T>> {
        if data.len() > MAX_DATA {
            let why = format!("{} bytes are more than the {MAX_DATA} of an answer", data.len());
            return Err(Error::new(ErrorKind::InvalidInput, why));
        }
        let is_stream = matches!((&self.place, self.service), (Place::Call(_), Service::Stream | Service::Probe));
        let accepted = Accepted {
            listener: self.server.id,
            client: self.route.peer,
            data: data.into(),
            is_stream,
            rendezvous: None,
        };
        if !is_stream {
            return in_time(Box::pin(self.join(accepted, Arc::new(make)))).await.map(Link::Endpoint);
        }
        sockets::send(&self.socket, &encode(&accepted)).await?;
        // Its events would go on waking the listeners' thread.
        Ok(Link::Socket(Socket::new(self.socket.into_inner())))
    }

    async fn join<T: Prepared>(self, accepted: Accepted, make: Make<T>) -> Result<T> {
        let connector = &self.server.connector;
        let prepared = Joining::prepare(connector, self.place.clone(), make).await;
        let (awaited, joining) = match prepared.and_then(|joining| Ok((joining.listen()?, joining))) {
            Ok(ready) => ready,
            Err(error) => {
                match self.place {
                    Place::Card(own) if error.cause == Cause::Unpaired => {
                        connector.warn_of_idle_cards(self.route.peer, &error, |card| card.port.name == own.port.name)
                    }
                    _ => log::warn!("refusing {} on {}: {error}", self.route.peer, self.route.transport),
                }
                sockets::refuse(&self.socket, &error.reworded(format_args!("the server could not set it up: {error}")));
                return Err(error);
            }
        };
        sockets::send(&self.socket, &encode(&Accepted { rendezvous: awaited.rendezvous.clone(), ..accepted })).await?;
        joining.accept(self.socket, awaited).await
    }

    async fn answer_probe(self) {
        let Ok(Link::Endpoint(mut trial)) = self.accept(&[], Trial::make).await else { return };
        // The client disconnects once its own probe has been answered.
        let _ = in_time(async { Ok(poll_fn(|context| trial.poll_event(context)).await?) }).await;
        let _ = in_background(move || drop(trial));
    }
}
