//! Connecting two endpoints, once a call has agreed on their adapters.

use std::future::poll_fn;
use std::io::{self, ErrorKind};
use std::pin::pin;
use std::sync::Arc;
use std::task::{Context, Poll};
use std::time::{Duration, Instant};

use dat_core::{
    Address, Buffers, ConnChange, ConnEvent, ConnRequest, Endpoint, EndpointConfig, Event, EventQueue, PostFlags,
    RemoteMemory, Streams, Work,
};

use crate::admission::random;
use crate::error::Cause;
use crate::host::Card;
use crate::waiting::{in_background, until};
use crate::wire::Rendezvous;
use crate::{Connector, Device, Error, Result, Socket, Transport, sockets, unblock};

/// The cookie of the empty write that proves a pair of cards.
pub const PROBE: u64 = u64::MAX;
/// Room for strangers' requests beside the one that a rendezvous awaits.
const REQUESTS: u32 = 16;

/// What carries a connection's data.
#[derive(Debug)]
pub enum Link<T> {
    /// For a stream on tcp, the call's TCP socket. For one on shm, its Unix socket, whose peer is the same user.
    Socket(Socket),
    /// An endpoint that is established.
    Endpoint(T),
}

/// An endpoint that its owner has made, and that is yet to be connected. It may have receives posted, and no request.
pub trait Prepared: Send + 'static {
    /// The endpoint.
    fn endpoint(&self) -> &Endpoint;

    /// Where all its events go.
    fn queue(&self) -> &EventQueue;

    /// Takes an event that came while it was connecting, and is the owner's: a message, or the end that followed one.
    fn keep(&mut self, event: Event);

    /// Its next event. An owner whose queue serves other endpoints too passes this one's on here.
    fn poll_event(&mut self, context: &mut Context<'_>) -> Poll<dat_core::Result<Event>> {
        self.queue().poll_next(context)
    }
}

/// This side's end of a path.
#[derive(Clone)]
pub(crate) enum Place {
    /// The transport of the call's own socket.
    Call(Transport),
    Card(Card),
    Given(Device),
}

impl Place {
    pub fn transport(&self) -> Transport {
        match self {
            Self::Call(transport) => *transport,
            Self::Card(_) => Transport::Rdma,
            Self::Given(device) => device.transport(),
        }
    }
}

pub(crate) type Make<T> = Arc<dyn Fn(&Device) -> io::Result<T> + Send + Sync>;

/// An endpoint on its way to being connected.
pub(crate) struct Joining<T: Prepared> {
    device: Device,
    /// Absent only once it has been given away.
    prepared: Option<T>,
    /// A card's calls can block: to open it, to register memory, to look up a neighbour and to destroy a queue pair.
    is_card: bool,
    has_received: bool,
}

impl<T: Prepared> Drop for Joining<T> {
    fn drop(&mut self) {
        if let Some(prepared) = self.prepared.take().filter(|_| self.is_card) {
            // With no thread to be had, it is dropped here.
            let _ = in_background(move || drop(prepared));
        }
    }
}

fn unpaired(why: impl std::fmt::Display) -> Error {
    Error::new(ErrorKind::HostUnreachable, why).because(Cause::Unpaired)
}

impl<T: Prepared> Joining<T> {
    pub async fn prepare(connector: &Connector, place: Place, make: Make<T>) -> Result<Self> {
        let (connector, is_card) = (connector.clone(), place.transport() == Transport::Rdma);
        let prepare = move || {
            let device = match place {
                Place::Call(transport) => connector.0.adapters.software(transport)?,
                Place::Card(card) => connector.open_card(&card)?,
                Place::Given(device) => device,
            };
            Ok(Self { prepared: Some(make(&device)?), device, is_card, has_received: false })
        };
        if is_card { unblock(prepare).await? } else { prepare() }
    }

    fn prepared(&mut self) -> &mut T {
        self.prepared.as_mut().expect("it is taken only by the call that consumes this")
    }

    /// The client's side. `card` is where the peer's card is, which decides the GID to send from.
    pub async fn connect(
        mut self,
        socket: Socket,
        rendezvous: Option<Rendezvous>,
        card: Address,
        probe_time: Duration,
    ) -> Result<T> {
        let takes_sockets = self.device.takes_sockets();
        let endpoint = self.prepared().endpoint();
        match rendezvous {
            None if takes_sockets => {
                net::hand_over(socket.into_inner(), |qualifier| endpoint.connect_once((card, qualifier), &[], None))?;
                self.next().await?;
            }
            Some(place) if !takes_sockets => {
                endpoint.connect_once((place.address, place.qualifier), &place.request, None)?;
                // A transport may pad private data.
                if !self.next().await?.is_some_and(|event| event.private_data.starts_with(&place.accept)) {
                    return Err(Error::refused(format_args!("a stranger answers at {}", place.address)));
                }
            }
            _ => return Err(unpaired("only one of the two cards is iWARP")),
        }
        self.finish(Some(probe_time)).await
    }

    /// The listener's side, up to where the client can be told to connect.
    pub fn listen(&self) -> Result<Awaited> {
        let queue = self.device.create_queue_for(Streams::REQUESTS, REQUESTS)?;
        if self.device.takes_sockets() {
            return Ok(Awaited { queue, listener: None, rendezvous: None });
        }
        // On shm, programs pick small qualifiers for themselves.
        let qualifier = (self.device.transport() == Transport::Shm).then(random).transpose()?.map(u64::from_le_bytes);
        let listener = self.device.listen(qualifier, &queue)?;
        let (address, qualifier) = (self.device.address(), listener.qualifier());
        let rendezvous = Rendezvous { address, qualifier, request: random()?, accept: random()? };
        Ok(Awaited { queue, listener: Some(listener), rendezvous: Some(rendezvous) })
    }

    /// The rest of the listener's side. The client ends it, by leaving, if the cards do not reach each other.
    pub async fn accept(mut self, socket: Socket, mut awaited: Awaited) -> Result<T> {
        let request = awaited.request(socket, &self.device).await?;
        let data = awaited.rendezvous.take().map_or(Vec::new(), |place| place.accept.into());
        drop(awaited);
        let endpoint = self.prepared().endpoint().clone();
        let accept = move || request.accept(&endpoint, &data);
        if self.is_card {
            unblock(accept).await??
        } else {
            accept()?
        };
        self.next().await?;
        self.finish(None).await
    }

    /// The event that establishes it, or else `None` for the probe's completion. A connection whose peer has sent
    /// messages and gone was made all the same, and also gives `None`.
    async fn next(&mut self) -> Result<Option<ConnEvent>> {
        loop {
            match poll_fn(|context| self.prepared().poll_event(context)).await? {
                Event::Connection(event) if event.change == ConnChange::Established => return Ok(Some(event)),
                Event::Connection(event) if !self.has_received => return Err(self.failure(&event)),
                end @ Event::Connection(_) => {
                    self.prepared().keep(end);
                    return Ok(None);
                }
                // One that has failed is followed by the end.
                Event::Completion(done) if done.cookie == PROBE && done.result.is_err() => {}
                Event::Completion(done) if done.cookie == PROBE => return Ok(None),
                event => {
                    self.has_received |= matches!(&event, Event::Completion(done) if done.result.is_ok());
                    self.prepared().keep(event);
                }
            }
        }
    }

    fn failure(&self, event: &ConnEvent) -> Error {
        match event.change {
            // openib's listener drops a request whose GID it cannot find a neighbour for.
            ConnChange::NonPeerRejected if self.device.provider() == "openib" => {
                unpaired("the listener's card finds no way to this one")
            }
            ConnChange::Unreachable | ConnChange::Broken if self.is_card => unpaired(&event.cause),
            ConnChange::Unreachable => Error::new(ErrorKind::HostUnreachable, &event.cause),
            _ => Error::new(ErrorKind::ConnectionReset, &event.cause),
        }
    }

    /// Queue pairs that were connected through a socket have not exchanged a packet yet, and may be on fabrics that do
    /// not meet. An empty write needs no key, and the peer's card acknowledges it by itself.
    async fn finish(mut self, limit: Option<Duration>) -> Result<T> {
        if self.is_card && self.device.takes_sockets() && !self.has_received {
            let probe = Work::Write(RemoteMemory::default());
            let posted = self.prepared().endpoint().post(probe, Buffers::none(), PROBE, PostFlags::empty());
            posted.map_err(|refused| refused.why)?;
            let answered = until(limit.map(|limit| Instant::now() + limit), self.next()).await?;
            answered.ok_or_else(|| unpaired("the card does not answer"))??;
        }
        Ok(self.prepared.take().expect("only this call takes it"))
    }
}

/// A request that a client is about to make.
pub(crate) struct Awaited {
    queue: EventQueue,
    listener: Option<dat_core::Listener>,
    pub rendezvous: Option<Rendezvous>,
}

impl Awaited {
    async fn request(&mut self, socket: Socket, device: &Device) -> Result<ConnRequest> {
        let Some(place) = &self.rendezvous else {
            // A provider would not say that the client has left without a request.
            sockets::await_bytes(&socket).await?;
            self.listener =
                Some(net::hand_over(socket.into_inner(), |qualifier| device.listen(qualifier, &self.queue))?);
            return poll_fn(|context| self.poll_request(context, &[])).await;
        };
        let mut departure = pin!(sockets::await_bytes(&socket));
        poll_fn(|context| match self.poll_request(context, &place.request) {
            Poll::Pending => departure.as_mut().poll(context).map(|_| Err(Error::refused("the client has left"))),
            ready => ready,
        })
        .await
    }

    /// Dropping a stranger's request refuses it.
    fn poll_request(&self, context: &mut Context<'_>, data: &[u8]) -> Poll<Result<ConnRequest>> {
        loop {
            if let Event::Request(request) = std::task::ready!(self.queue.poll_next(context))?
                && request.private_data().starts_with(data)
            {
                return Poll::Ready(Ok(request));
            }
        }
    }
}

/// An endpoint that serves only to try a path.
pub(crate) struct Trial {
    endpoint: Endpoint,
    queue: EventQueue,
    _device: Device,
}

impl Trial {
    pub fn make(device: &Device) -> io::Result<Self> {
        let make = || -> Result<Self> {
            let queue = device.create_queue(8)?;
            let mut config = EndpointConfig::new(&device.create_zone()?, &queue);
            (config.shape.max_requests, config.shape.max_receives) = (1, 1);
            Ok(Self { endpoint: device.create_endpoint(&config)?, queue, _device: device.clone() })
        };
        Ok(make()?)
    }
}

impl Prepared for Trial {
    fn endpoint(&self) -> &Endpoint {
        &self.endpoint
    }

    fn queue(&self) -> &EventQueue {
        &self.queue
    }

    fn keep(&mut self, _: Event) {}
}
