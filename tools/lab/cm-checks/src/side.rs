//! A consumer of one adapter.

use std::net::{Ipv4Addr, Ipv6Addr, SocketAddr};
use std::time::Duration;

use cm::path::Mtu;
use cm::wire::{self, Offer, PrivateData, Service};
use dat_core::{
    Adapter, AdapterOptions, ConnChange, ConnEvent, ConnRequest, Endpoint, EndpointConfig, Event, EventQueue, Listener,
    OpenError, Zone,
};

use crate::Outcome;

/// Far longer than anything takes, even on a loaded host.
pub const TIME_LIMIT: Option<Duration> = Some(Duration::from_secs(60));
/// The first guest's address.
pub const HOST: Ipv4Addr = Ipv4Addr::new(192, 0, 2, 1);
/// Short enough to wait for.
pub const DEAD_PEER_TIME: Duration = Duration::from_secs(4);

pub struct Side {
    pub adapter: Adapter,
    zone: Zone,
    /// Requests and connection events.
    events: EventQueue,
    completions: EventQueue,
}

pub fn open(name: &str, options: &AdapterOptions) -> Result<Adapter, OpenError> {
    let (provider, parameters) = name.split_once(':').unwrap_or((name, ""));
    Adapter::from_provider(name, options, |host| match provider {
        "openib" => provider_openib::open(parameters, host),
        "ucm" => provider_ucm::open(parameters, host),
        _ => Err(OpenError::UnknownName { name: name.into(), near: vec!["openib".into(), "ucm".into()] }),
    })
}

/// The socket that a listener of this guest takes calls on.
pub fn door(listener: &Listener) -> SocketAddr {
    (HOST, listener.qualifier() as u16 + 1000).into()
}

/// An endpoint on this guest that does not exist, as if its process had died.
pub fn ghost() -> Offer {
    let gid: Ipv6Addr = HOST.to_ipv6_mapped();
    Offer {
        address: wire::Address { lid: 0, gid, qpn: 0xf_0000 },
        service: Service::Reliable,
        reads_in: 1,
        mtu: Mtu::from_code(3),
        preferred_gid: None,
        data: PrivateData::EMPTY,
    }
}

impl Side {
    pub fn open(name: &str) -> Outcome<Side> {
        Side::with_dead_peer_time(name, AdapterOptions::default().dead_peer_time)
    }

    pub fn with_dead_peer_time(name: &str, dead_peer_time: Duration) -> Outcome<Side> {
        let mut options = AdapterOptions::default();
        options.dead_peer_time = dead_peer_time;
        let adapter = open(name, &options)?;
        let (events, completions) = (adapter.create_queue(256)?, adapter.create_queue(256)?);
        Ok(Side { zone: adapter.create_zone()?, events, completions, adapter })
    }

    pub fn listen(&self, qualifier: impl Into<Option<u64>>) -> Outcome<Listener> {
        Ok(self.adapter.listen(qualifier, &self.events)?)
    }

    pub fn endpoint(&self) -> Outcome<Endpoint> {
        let mut config = EndpointConfig::new(&self.zone, &self.completions);
        config.connection_queue = Some(self.events.clone());
        Ok(self.adapter.create_endpoint(&config)?)
    }

    pub fn next(&self) -> Outcome<Event> {
        Ok(self.events.wait(TIME_LIMIT)?)
    }

    pub fn request(&self) -> Outcome<ConnRequest> {
        match self.next()? {
            Event::Request(request) => Ok(request),
            other => Err(format!("expected a request, not {other:?}").into()),
        }
    }

    pub fn accept(&self) -> Outcome<Endpoint> {
        let endpoint = self.endpoint()?;
        self.request()?.accept(&endpoint, b"")?;
        Ok(endpoint)
    }

    pub fn expect(&self, change: ConnChange) -> Outcome<ConnEvent> {
        match self.next()? {
            Event::Connection(event) if event.change == change => Ok(event),
            other => Err(format!("expected {change:?}, not {other:?}").into()),
        }
    }

    pub fn expect_silence(&self) -> Outcome {
        match self.events.wait(Some(Duration::from_millis(300))) {
            Err(dat_core::Error::TimedOut) => Ok(()),
            other => Err(format!("expected no event, not {other:?}").into()),
        }
    }

    pub fn dial(&self, server: &Side, qualifier: u64) -> Outcome<Endpoint> {
        let endpoint = self.endpoint()?;
        endpoint.connect(server.adapter.address(), qualifier, b"", TIME_LIMIT)?;
        Ok(endpoint)
    }

    /// Connects, and proves the connection with a message.
    pub fn connect(&self, server: &Side, listener: &Listener) -> Outcome<[Endpoint; 2]> {
        let endpoints = [self.dial(server, listener.qualifier())?, server.accept()?];
        self.expect(ConnChange::Established)?;
        server.expect(ConnChange::Established)?;
        self.send(server, &endpoints)?;
        Ok(endpoints)
    }

    /// Moves a message of several packets from our endpoint to the server's, and checks it.
    pub fn send(&self, server: &Side, [ours, theirs]: &[Endpoint; 2]) -> Outcome {
        let message: Vec<u8> = (0..5000_u32).map(|index| (index % 251) as u8).collect();
        theirs.post_recv(server.zone.buffer(message.len())?, 0)?;
        ours.post_send(self.zone.buffer_from(&message)?, 0)?;
        for side in [server, self] {
            match side.completions.wait(TIME_LIMIT)? {
                Event::Completion(done) if done.result.is_ok() && *done.buffers[0] == message => {}
                other => return Err(format!("the message did not arrive whole: {other:?}").into()),
            }
        }
        Ok(())
    }
}
