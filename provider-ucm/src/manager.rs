//! The consumer's calls, on the consumer's thread.

use std::sync::{Arc, Weak};
use std::time::{Duration, Instant};

use cm::datagram::{Config, Id};
use cm::provider::{Attempt, CombiningLock, Pending, Protocol, Site, listener, tcp_port};
use cm::wire::{self, Offer, PrivateData};
use dat_core::provider::{End, Listener, ListenerSink, Request};
use dat_core::{Address, Error, FabricAddress, Result};
use mio::Token;
use net::Interface;

use crate::io::DatagramPort;
use crate::state::{CmState, ConnectParams, PendingRequest};

/// How long closing waits for the next answer to its last disconnects, which is time for four resends or more. A peer
/// that gets neither a connection's confirmation nor its disconnect takes it to have been refused.
const LINGER: Duration = Duration::from_secs(1);
const LINGER_STEP: Duration = Duration::from_micros(500);

pub struct DatagramManager {
    site: Arc<Site>,
    local: wire::Address,
    /// The interface of that GID, or loopback if it has none.
    interface: Interface,
    /// Whether adapters go by their IP addresses, which on RoCE their GIDs are.
    by_ip: bool,
    state: CombiningLock<CmState>,
    this: Weak<DatagramManager>,
}

fn port_of(qualifier: u64) -> Result<u16> {
    match qualifier as u16 {
        0 => Err(Error::Invalid { name: "qualifier", why: format!("the low 16 bits of {qualifier} are zero") }),
        port => Ok(port),
    }
}

impl DatagramManager {
    pub fn new(
        site: Site,
        datagrams: Box<dyn DatagramPort>,
        config: Config,
        interface: Interface,
        by_ip: bool,
    ) -> Arc<DatagramManager> {
        let (best, site) = (site.port.best(), Arc::new(site));
        Arc::new_cyclic(|this: &Weak<_>| DatagramManager {
            local: site.port.address(best, datagrams.number()),
            interface,
            by_ip,
            state: CombiningLock::new(CmState::new(site.clone(), datagrams, config, this.clone()), site.thread.clone()),
            site,
            this: this.clone(),
        })
    }

    /// The address by which consumers know an adapter.
    pub fn name(&self, adapter: wire::Address) -> Address {
        if self.by_ip && !adapter.gid.is_unicast_link_local() {
            return adapter.gid.to_canonical().into();
        }
        if self.by_ip && self.local.gid.is_unicast_link_local() {
            return Address::Ip { ip: adapter.gid.into(), scope: self.interface.index() };
        }
        Address::Fabric(FabricAddress { gid: adapter.gid.octets(), lid: adapter.lid, queue_pair: adapter.qpn })
    }

    pub fn reject(&self, id: Id, data: Option<PrivateData>) {
        self.state.change(|state| match data {
            Some(data) => state.protocol.reject(id, data, Instant::now()),
            None => state.protocol.close(id, Instant::now()),
        });
    }

    fn unlisten(&self, port: u16, listener: Option<Token>) {
        self.state.change(|state| {
            state.protocol.unlisten(port);
            state.listeners.remove(&port);
            if let Some(listener) = listener {
                state.liveness.unlisten(listener);
            }
        });
    }

    /// Readies the queue pair, which can block, so no lock is held.
    fn reply(&self, attempt: &mut Attempt, request: &PendingRequest, data: PrivateData) -> Result<Offer, String> {
        let own = (request.to.gid.to_canonical(), 0).into();
        let port = &self.site.paths.between(Some(own), request.offer.address.gid.to_canonical())?;
        let local = port.known_as(request.to.gid).map_err(|error| error.to_string())?;
        attempt.join(port, local, &request.offer)?;
        Ok(attempt.offer(port, local, Some(&request.offer), data))
    }
}

impl Protocol for DatagramManager {
    fn address(&self) -> Address {
        self.name(self.local)
    }

    fn listen(&self, qualifier: u64, sink: ListenerSink) -> Result<Box<dyn Listener>> {
        let port = port_of(qualifier)?;
        let socket = self.state.change(|state| {
            if state.listeners.contains_key(&port) {
                return Err(Error::QualifierInUse(qualifier));
            }
            let listener = self.by_ip.then(|| state.liveness.listen(self.address(), qualifier)).transpose()?;
            state.protocol.listen(port);
            state.listeners.insert(port, sink);
            Ok(listener)
        })?;
        let this = self.this.clone();
        Ok(listener(move || this.upgrade().map_or((), |this| this.unlisten(port, socket))))
    }

    fn connect(&self, attempt: Attempt, address: Address, qualifier: u64, data: PrivateData) -> Result<()> {
        let params = ConnectParams::new(port_of(qualifier)?, data);
        if let Address::Fabric(FabricAddress { gid, lid, queue_pair }) = address {
            let to = wire::Address { lid, gid: gid.into(), qpn: queue_pair };
            if !wire::is_qpn(to.qpn) {
                return Err(Error::InvalidAddress(format!("{address} names no ucm adapter")));
            }
            return self.state.change(|it| it.request(attempt, to, params, None)).map_err(|(_, error)| error);
        }
        let target = self.interface.tcp_destination(address, tcp_port(qualifier)?)?;
        self.state.change(|state| state.connect_by_ip(attempt, target, params)).map_err(|(_, error)| error)
    }

    fn accept(&self, mut attempt: Attempt, request: Box<dyn Request>, data: PrivateData) {
        let answered = Pending::<PendingRequest>::from_request(request)
            .and_then(|pending| Ok((self.reply(&mut attempt, &pending.details, data)?, pending)));
        let (offer, mut pending) = match answered {
            Ok(answered) => answered,
            Err(cause) => return attempt.end(End::AcceptFailed(cause)),
        };
        pending.accepted();
        let id = pending.details.id;
        self.state.defer(move |state| {
            if state.protocol.accept(id, &offer, Instant::now()) {
                state.attempts.insert(id, attempt);
            } else {
                attempt.end(End::Refused);
            }
        });
    }

    fn confirm(&self, endpoint: u32) {
        self.state.change(|state| {
            if let Some(id) = state.attempts.key_of(endpoint) {
                state.protocol.handle_data(id, Instant::now());
            }
        });
    }

    fn disconnect(&self, endpoint: u32) {
        self.state.change(|state| state.disconnect(endpoint));
    }

    fn serve(&self, ready: &[Token], now: Instant) -> Option<Instant> {
        self.state.serve(now, |state| state.serve(Some(ready), now))
    }

    fn close(&self) {
        self.state.change(|state| {
            state.flush(Instant::now());
            let (mut fewest, mut deadline) = (state.unfinished(), Instant::now() + LINGER);
            while state.unfinished() > 0 && Instant::now() < deadline {
                std::thread::sleep(LINGER_STEP);
                state.serve(None, Instant::now());
                state.flush(Instant::now());
                if state.unfinished() < fewest {
                    (fewest, deadline) = (state.unfinished(), Instant::now() + LINGER);
                }
            }
            state.liveness.close();
        });
    }
}
