//! Checked settings, and what they allow on this host.

use std::collections::HashSet;
use std::io::ErrorKind;
use std::sync::Arc;
use std::time::Duration;

use dat_core::Abilities;
use dat_core::provider::fork::PerProcess;
use locks::Mutex;

use crate::adapters::provider;
use crate::admission::Admission;
use crate::error::Cause;
use crate::host::{Card, Host};
use crate::options::{Selection, allowed_transports};
use crate::wire::Idle;
use crate::{Adapters, Device, Error, Options, Result, Service, Transport};

/// Connects and listens with one set of options. Clones share it.
#[derive(Clone)]
pub struct Connector(pub(crate) Arc<Settings>);

pub(crate) struct Settings {
    pub service: Service,
    pub admission: Admission,
    pub timeout: Option<Duration>,
    pub interfaces: Selection,
    pub adapters: Adapters,
    /// If there are any, no transport is allowed beside them.
    pub given: Vec<Device>,
    transports: Vec<Transport>,
    cards: Selection,
    needs: Abilities,
}

impl Connector {
    /// Checks the options and the environment. It opens nothing.
    pub fn new(service: Service, options: &Options, adapters: &Adapters) -> Result<Self> {
        if options.timeout == Some(Duration::ZERO) {
            return Err(Error::new(ErrorKind::InvalidInput, "the connect timeout must be above zero"));
        }
        let given: Vec<_> = options.adapters.iter().cloned().map(Device::given).collect();
        let connector = Self(Arc::new(Settings {
            service,
            admission: Admission::new(service, options)?,
            timeout: options.timeout,
            interfaces: Selection::new(&options.interfaces, "UDAPL_INTERFACES"),
            adapters: adapters.clone(),
            transports: if given.is_empty() { allowed_transports(&options.transports)? } else { Vec::new() },
            given,
            cards: Selection::new(&options.cards, "UDAPL_CARDS"),
            needs: options.needs,
        }));
        connector.0.given.iter().try_for_each(|device| connector.check_abilities(device))?;
        // A port that is down may yet come up.
        if connector.0.transports == [Transport::Rdma]
            && let Err(error) = connector.cards("this host")
            && error.kind() == ErrorKind::Unsupported
        {
            return Err(error.reworded(format_args!("only rdma is allowed, and {error}")));
        }
        Ok(connector)
    }

    /// Opens this side's adapters of a transport, if it is allowed. It may block.
    pub fn open(&self, transport: Transport) -> Vec<Result<Device>> {
        match transport {
            _ if !self.allows(transport) => {
                self.0.given.iter().filter(|it| it.transport() == transport).cloned().map(Ok).collect()
            }
            Transport::Rdma => self.cards("").unwrap_or_default().iter().map(|card| self.open_card(card)).collect(),
            _ => vec![self.0.adapters.software(transport)],
        }
    }

    /// Whether RDMA may carry data. It opens nothing.
    pub fn has_cards(&self) -> bool {
        let is_card = |device: &Device| device.transport() == Transport::Rdma;
        self.allows(Transport::Rdma) && self.cards("").is_ok() || self.0.given.iter().any(is_card)
    }

    /// Whether the options and the environment let a transport carry data.
    pub fn allows(&self, transport: Transport) -> bool {
        self.0.transports.contains(&transport)
    }

    /// The cards that can and may be used, of which there is at least one. An error calls this host `host`.
    pub(crate) fn cards(&self, host: &str) -> Result<Vec<Card>> {
        let unsupported = |why| Err(Error::new(ErrorKind::Unsupported, why));
        let listing = Host::now();
        let all = listing.cards();
        if all.is_empty() {
            return unsupported(format!("{host} has no RDMA device"));
        }
        if provider("openib").is_none() {
            return unsupported(format!("the program on {host} was built without the cargo feature `rdma`"));
        }
        let usable: Vec<_> = all.iter().filter(|card| self.why_idle(card).is_none()).cloned().collect();
        if !usable.is_empty() {
            return Ok(usable);
        }
        let each: Vec<_> = self.idle_cards().iter().map(|card| format!("{} {}", card.name, card.why)).collect();
        let may_come_up = all.iter().any(|card| self.0.cards.allows(&card.names()));
        let kind = if may_come_up { ErrorKind::NetworkDown } else { ErrorKind::Unsupported };
        Err(Error::new(kind, format_args!("{host} can use no RDMA device: {}", each.join(", "))))
    }

    fn why_idle(&self, card: &Card) -> Option<&'static str> {
        match card {
            _ if !self.0.cards.allows(&card.names()) => Some("is left out by UDAPL_CARDS or `cards`"),
            Card { is_active: false, .. } => Some("is down"),
            Card { has_node: false, .. } => Some("has no node in /dev/infiniband"),
            _ => None,
        }
    }

    /// The other cards.
    pub(crate) fn idle_cards(&self) -> Vec<Idle> {
        let idle = |card: &Card| Some(Idle { name: card.port.name.clone(), why: self.why_idle(card)?.into() });
        Host::now().cards().iter().filter_map(idle).collect()
    }

    /// It may block. A card that does not open pairs with none.
    pub(crate) fn open_card(&self, card: &Card) -> Result<Device> {
        let device = self.0.adapters.card(card).and_then(|device| self.check_abilities(&device).map(|()| device));
        device.map_err(|error| error.because(Cause::Unpaired))
    }

    fn check_abilities(&self, device: &Device) -> Result<()> {
        match self.0.needs.difference(device.attributes().abilities).iter_names().next() {
            Some((ability, _)) => {
                Err(Error::new(ErrorKind::InvalidInput, format_args!("{} lacks the ability {ability}", device.name())))
            }
            None => Ok(()),
        }
    }

    /// Warns that the active ports which `is_meant` picks carry nothing, once for each port in a process.
    pub(crate) fn warn_of_idle_cards(
        &self,
        peer: impl std::fmt::Display,
        why: &Error,
        is_meant: impl Fn(&Card) -> bool,
    ) {
        static WARNED: PerProcess<Mutex<HashSet<String>>> = PerProcess::new();
        for card in Host::now().cards() {
            let is_idle = card.is_active && self.0.cards.allows(&card.names()) && is_meant(card);
            if is_idle && WARNED.get().lock().insert(card.port.name.clone()) {
                log::warn!("{} is active, and carries nothing to {peer}: {why}", card.port.name);
            }
        }
    }
}
