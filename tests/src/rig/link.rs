//! Endpoints with queues of their own, and connecting them.

use std::ops::{Deref, Range};

use udapl::{
    Address, Completion, ConnChange, ConnEvent, ConnRequest, Endpoint, EndpointConfig, EndpointShape, Error,
    EventQueue, Listener, PostFlags, Work,
};

use super::{Piece, Rig, changes, pattern, request, same_bytes, succeeds};
use crate::harness::time_limit;
use crate::outcome::Outcome;

/// Below the ports that the kernel hands out, and far from those that other programs count up through.
const QUALIFIERS: Range<u64> = 16_000..30_000;

#[derive(Clone)]
pub(crate) struct Link {
    pub endpoint: Endpoint,
    pub requests: EventQueue,
    pub receives: EventQueue,
    pub events: EventQueue,
}

/// A listener and its queue.
pub(crate) struct Psp {
    pub listener: Listener,
    pub queue: EventQueue,
}

/// The default shape with another depth.
pub(crate) fn shape(depth: u32) -> EndpointShape {
    let mut shape = EndpointShape::default();
    (shape.max_requests, shape.max_receives) = (depth, depth);
    shape
}

/// Listens on a random qualifier, so that other runs on this host do not take it when it is given up.
#[track_caller]
pub(crate) fn listen_by(listen: impl Fn(u64) -> udapl::Result<Listener>) -> Outcome<Listener> {
    for _ in 0..100 {
        match listen(fastrand::u64(QUALIFIERS)) {
            Err(Error::QualifierInUse(_)) => {}
            other => return Ok(other?),
        }
    }
    fail!("a hundred random qualifiers were all in use")
}

impl Rig {
    /// An unconnected endpoint of the default shape.
    #[track_caller]
    pub fn link(&self) -> Outcome<Link> {
        self.link_with(|_| {})
    }

    /// An unconnected endpoint. Each queue that `adjust` leaves out is a new one, with room for all its work.
    #[track_caller]
    pub fn link_with(&self, adjust: impl FnOnce(&mut EndpointConfig)) -> Outcome<Link> {
        let mut config = EndpointConfig::default();
        config.zone = Some(self.zone.clone());
        adjust(&mut config);
        let fill = |queue: &mut Option<EventQueue>, depth: u32| -> Outcome<EventQueue> {
            let chosen = queue.take().map_or_else(|| self.queue(depth.max(16)), Ok)?;
            Ok(queue.insert(chosen).clone())
        };
        let requests = fill(&mut config.request_queue, config.shape.max_requests)?;
        let receives = fill(&mut config.recv_queue, config.shape.max_receives)?;
        let events = fill(&mut config.connection_queue, 0)?;
        Ok(Link { endpoint: self.keep(self.adapter.create_endpoint(&config)?), requests, receives, events })
    }

    /// An endpoint of the default shape, connected to the other side's.
    #[track_caller]
    pub fn connect(&self) -> Outcome<Link> {
        self.connect_with(|_| {})
    }

    #[track_caller]
    pub fn connect_with(&self, adjust: impl FnOnce(&mut EndpointConfig)) -> Outcome<Link> {
        let link = self.link_with(adjust)?;
        self.join(&link)?;
        Ok(link)
    }

    /// Connects `link` to the one that the other side passes.
    #[track_caller]
    pub fn join(&self, link: &Link) -> Outcome<ConnEvent> {
        if self.is_active() {
            link.dial(self.hear_place()?, &[])?;
        } else {
            self.open_psp()?.request()?.accept(link, &[])?;
        }
        link.changes(ConnChange::Established)
    }

    /// Two endpoints of this adapter, connected to each other.
    #[track_caller]
    pub fn loopback(&self) -> Outcome<[Link; 2]> {
        let ([near, far], psp) = ([self.link()?, self.link()?], self.psp(4)?);
        near.dial((self.adapter.address(), psp.listener.qualifier()), &[])?;
        psp.request()?.accept(&far, &[])?;
        near.changes(ConnChange::Established)?;
        far.changes(ConnChange::Established)?;
        Ok([near, far])
    }

    #[track_caller]
    pub fn psp(&self, capacity: u32) -> Outcome<Psp> {
        let queue = self.queue(capacity)?;
        Ok(Psp { listener: self.keep(listen_by(|qualifier| self.adapter.listen(qualifier, &queue))?), queue })
    }

    /// Listens, and tells the other side where.
    #[track_caller]
    pub fn open_psp(&self) -> Outcome<Psp> {
        let psp = self.psp(128)?;
        self.tell_place(psp.listener.qualifier());
        Ok(psp)
    }

    pub fn tell_place(&self, qualifier: u64) {
        self.tell(self.adapter.address());
        self.tell(qualifier);
    }

    #[track_caller]
    pub fn hear_place(&self) -> Outcome<(Address, u64)> {
        Ok((self.hear()?, self.hear()?))
    }

    /// Posts a 64-byte receive for each cookie.
    #[track_caller]
    pub fn post_receives(&self, link: &Link, cookies: Range<u64>) -> Outcome {
        for cookie in cookies {
            link.post_recv(self.buffer(64)?, cookie)?;
        }
        Ok(())
    }

    /// Sends each cookie's 64-byte pattern, and leaves the completions in the queue.
    #[track_caller]
    pub fn post_sends(&self, link: &Link, cookies: Range<u64>) -> Outcome {
        for cookie in cookies {
            link.post_send(self.message(cookie, 64)?, cookie)?;
        }
        Ok(())
    }

    /// Sends each cookie's 64-byte pattern, one after the other has completed.
    #[track_caller]
    pub fn send_all(&self, link: &Link, cookies: Range<u64>) -> Outcome {
        for cookie in cookies {
            self.post_sends(link, cookie..cookie + 1)?;
            link.sent(cookie)?;
        }
        Ok(())
    }

    /// Shows that a connection with nothing posted works both ways. Both sides call it.
    #[track_caller]
    pub fn exchange(&self, link: &Link) -> Outcome {
        self.post_receives(link, 77..78)?;
        self.await_receives()?;
        self.send_all(link, 77..78)?;
        link.received_all(77..78)
    }

    /// The same for both ends of a loopback connection.
    #[track_caller]
    pub fn exchange_between(&self, [near, far]: &[Link; 2]) -> Outcome {
        for (from, to) in [(near, far), (far, near)] {
            self.post_receives(to, 77..78)?;
            self.send_all(from, 77..78)?;
            to.received_all(77..78)?;
        }
        Ok(())
    }
}

impl Psp {
    #[track_caller]
    pub fn request(&self) -> Outcome<ConnRequest> {
        request(&self.queue)
    }
}

impl Link {
    #[track_caller]
    pub fn dial(&self, (address, qualifier): (Address, u64), private_data: &[u8]) -> Outcome {
        Ok(self.connect(address, qualifier, private_data, Some(time_limit()))?)
    }

    #[track_caller]
    pub fn changes(&self, change: ConnChange) -> Outcome<ConnEvent> {
        let event = changes(&self.events, change)?;
        check_eq!(event.endpoint.id, self.id());
        Ok(event)
    }

    /// The next request to complete, which must be this one and have succeeded.
    #[track_caller]
    pub fn sent(&self, cookie: u64) -> Outcome<Completion> {
        succeeds(&self.requests, cookie)
    }

    /// The same for receives.
    #[track_caller]
    pub fn received(&self, cookie: u64) -> Outcome<Completion> {
        succeeds(&self.receives, cookie)
    }

    /// The receives that match [`Rig::post_sends`].
    #[track_caller]
    pub fn received_all(&self, cookies: Range<u64>) -> Outcome {
        for cookie in cookies {
            same_bytes(&self.received(cookie)?.buffers[0], &pattern(cookie, 64))?;
        }
        Ok(())
    }

    /// Posts a request on heap memory, or with no `work` a receive.
    #[track_caller]
    pub fn post_heap(&self, work: Option<Work>, pieces: &[Piece], cookie: u64) -> Outcome {
        let segments: Vec<_> = pieces.iter().map(Piece::segment).collect();
        // SAFETY: a piece lies in memory that its rig keeps until the adapter has closed, and that is never borrowed.
        Ok(unsafe {
            match work {
                Some(work) => self.post_raw(&work, &segments, cookie, PostFlags::empty()),
                None => self.post_recv_raw(&segments, cookie),
            }
        }?)
    }
}

impl Deref for Link {
    type Target = Endpoint;

    fn deref(&self) -> &Endpoint {
        &self.endpoint
    }
}
