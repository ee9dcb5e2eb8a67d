//! The consumer's calls, on the consumer's thread.

use std::sync::{Arc, Weak};
use std::time::Instant;

use cm::provider::{Attempt, CombiningLock, Pending, Protocol, Site, SocketFactory, dial_failure, listener, tcp_port};
use cm::socket::Handshake;
use cm::wire::{self, Block, Message, Offer, Op, PrivateData};
use dat_core::provider::{End, Listener, ListenerSink, Request};
use dat_core::{Address, Result};
use mio::Token;
use net::Interface;

use crate::links::{Links, PendingRequest};

pub struct SocketManager {
    site: Arc<Site>,
    interface: Interface,
    factory: SocketFactory,
    links: CombiningLock<Links>,
    this: Weak<SocketManager>,
}

impl SocketManager {
    pub fn new(site: Site, interface: Interface) -> Arc<SocketManager> {
        let site = Arc::new(site);
        Arc::new_cyclic(|this: &Weak<_>| {
            let links = Links::new(site.clone(), this.clone());
            let (factory, links) = (links.listeners.factory.clone(), CombiningLock::new(links, site.thread.clone()));
            SocketManager { site, interface, factory, links, this: this.clone() }
        })
    }

    pub fn reject(&self, token: Token, data: Option<PrivateData>) {
        self.links.change(|links| match data {
            Some(data) => links.update(token, |handshake| handshake.reject(data)),
            None => links.update(token, Handshake::close),
        });
    }

    /// Readies the queue pair, which can block, so no lock is held.
    fn reply(&self, attempt: &mut Attempt, pending: &PendingRequest, data: PrivateData) -> Result<Message, String> {
        let request = &pending.offer;
        let theirs = request.preferred_gid.unwrap_or(request.address.gid);
        // The data takes the handshake's way, unless the requester's GID is on another network than its socket.
        let own = pending.local.filter(|_| pending.peer.ip().to_canonical() == theirs.to_canonical());
        let port = &self.site.paths.between(own, theirs.to_canonical())?;
        let (local, taken) = port.to_answer(request).map_err(|error| error.to_string())?;
        let local = port.match_version(local, request).map_err(|error| error.to_string())?;
        let address = wire::Address { gid: taken.unwrap_or(request.address.gid), ..request.address };
        attempt.join(port, local, &Offer { address, ..*request })?;
        let offer =
            Offer { preferred_gid: taken.map(|_| local.gid), ..attempt.offer(port, local, Some(request), data) };
        Ok(Message::new(Op::Reply, &port.state_version(local, offer), Block::socket(self.interface.address())))
    }
}

impl Protocol for SocketManager {
    fn address(&self) -> Address {
        self.interface.address().into()
    }

    fn listen(&self, qualifier: u64, sink: ListenerSink) -> Result<Box<dyn Listener>> {
        let address = self.interface.listening_at(0).into();
        let token = self.links.change(|links| links.listen(address, qualifier, sink))?;
        let this = self.this.clone();
        Ok(listener(move || this.upgrade().map_or((), |this| this.links.change(|links| links.unlisten(token)))))
    }

    fn connect(&self, mut attempt: Attempt, address: Address, qualifier: u64, data: PrivateData) -> Result<()> {
        let paths = &self.site.paths;
        let (target, dialled) = match self.factory.take_over(qualifier)? {
            // That socket may be on any network, so `address` says where the peer's card is.
            Some((stream, peer)) => {
                let card = address.socket(0).unwrap_or(peer).ip();
                (peer, Ok((stream, self.interface.address(), paths.between(None, card))))
            }
            None => {
                let target = self.interface.tcp_destination(address, tcp_port(qualifier)?)?;
                let dialled = self.factory.dial(target);
                (target, dialled.map(|(stream, local)| (stream, local, paths.between(Some(local), target.ip()))))
            }
        };
        match dialled {
            Ok((stream, local, Ok(port))) => {
                let (first, preferred) = port.to_offer();
                let offer = attempt.offer(&port, first, None, data);
                let offer = Offer { preferred_gid: preferred.map(|entry| entry.gid), ..offer };
                let request = Message::new(Op::Request, &port.state_version(port.best(), offer), Block::socket(local));
                attempt.keep_port(port);
                self.links.defer(move |links| links.initiate(stream, target, &request, attempt));
            }
            Ok((_, _, Err(cause))) => attempt.end(End::Unreachable(cause)),
            Err(error) => attempt.end(dial_failure(target, error)?),
        }
        Ok(())
    }

    fn accept(&self, mut attempt: Attempt, request: Box<dyn Request>, data: PrivateData) {
        let answered = Pending::<PendingRequest>::from_request(request)
            .and_then(|pending| Ok((self.reply(&mut attempt, &pending.details, data)?, pending)));
        match answered {
            Ok((reply, mut pending)) => {
                pending.accepted();
                let token = pending.details.token;
                self.links.defer(move |links| links.accept(token, &reply, attempt));
            }
            Err(cause) => attempt.end(End::AcceptFailed(cause)),
        }
    }

    fn confirm(&self, endpoint: u32) {
        self.links.change(|links| {
            if let Some(token) = links.attempts.key_of(endpoint) {
                links.update(token, |handshake| _ = handshake.handle_data());
            }
        });
    }

    fn disconnect(&self, endpoint: u32) {
        self.links.change(|links| {
            for token in links.attempts.remove_endpoint(endpoint) {
                links.update(token, Handshake::close);
            }
        });
    }

    fn serve(&self, ready: &[Token], now: Instant) -> Option<Instant> {
        self.links.serve(now, |links| links.serve(ready, now))
    }

    fn close(&self) {
        self.links.change(|links| *links = Links::new(self.site.clone(), self.this.clone()));
    }
}
