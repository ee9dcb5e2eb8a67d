//! Keeps up with a port's LID and GID table, and picks the GID that the host's routes call for.

use std::net::{IpAddr, SocketAddr};
use std::sync::Arc;

use locks::Mutex;
use net::{Interface, LocalAddress};

use crate::path::{GidEntry, Port};

/// A port at one moment.
pub(super) struct Reading {
    pub port: Port,
    /// The GIDs, by index, that are made from an address of this host. The best address comes first.
    pub held: Vec<(u8, LocalAddress)>,
}

/// A device's port.
pub(super) trait PortReader: Send + Sync + 'static {
    /// How many changes of its addresses it has reported.
    fn changes(&self) -> u64;

    /// Whether the entry is still in its place.
    fn holds(&self, entry: GidEntry) -> bool;

    /// Takes a system call for each slot of the GID table, which is too slow for every connection.
    fn read(&self) -> Result<Reading, String>;
}

impl PortReader for Port {
    fn changes(&self) -> u64 {
        0
    }

    fn holds(&self, _: GidEntry) -> bool {
        true
    }

    fn read(&self) -> Result<Reading, String> {
        Ok(Reading { port: self.clone(), held: Vec::new() })
    }
}

struct Table {
    changes: u64,
    port: Arc<Port>,
    held: Vec<(u8, LocalAddress)>,
}

impl Table {
    fn read(reader: &dyn PortReader) -> Result<Arc<Table>, String> {
        // Taken first, so that a change during the reading leads to another.
        let changes = reader.changes();
        let Reading { port, held } = reader.read()?;
        let place = |entry: &GidEntry| held.iter().position(|(index, _)| *index == entry.index).unwrap_or(usize::MAX);
        let port = port.preferring(|entry| (!entry.roce_v2, place(entry)));
        // VLANs share their link-local address with the interface under them. The one that is meant is the adapter's.
        let link = |entry: &GidEntry| held.get(place(entry)).map(|(_, address)| address.index());
        let own_link = link(&port.best());
        let is_foreign = |entry: &GidEntry| entry.gid.is_unicast_link_local() && link(entry) != own_link;
        let port = Arc::new(port.preferring(|entry| (!entry.roce_v2, is_foreign(entry))));
        Ok(Arc::new(Table { changes, port, held }))
    }

    fn address_of(&self, entry: &GidEntry) -> Option<&LocalAddress> {
        self.held.iter().find(|(index, _)| *index == entry.index).map(|(_, address)| address)
    }

    fn between(&self, own: Option<SocketAddr>, peer: IpAddr) -> Port {
        let is_held = |own: &SocketAddr| self.held.iter().any(|(_, address)| address.matches(*own));
        let source = own.filter(is_held).or_else(|| self.source_towards(peer));
        let is_source = |entry: &GidEntry| self.address_of(entry).zip(source).is_some_and(|(it, own)| it.matches(own));
        Port::clone(&self.port).preferring(|entry| !is_source(entry))
    }

    /// The kernel looks for a peer only on the interface of the source GID, so that must be the route's.
    fn source_towards(&self, peer: IpAddr) -> Option<SocketAddr> {
        let interface = Interface::from(self.address_of(&self.port.best())?.clone());
        let destination = interface.destination(peer.into(), 0).ok()?;
        let usable = || self.held.iter().map(|(_, address)| address);
        // Most ports have one address of a family, and then there is no route to look up.
        let mut rivals = usable().filter(|address| address.ip().is_ipv6() == destination.is_ipv6());
        let first = rivals.next()?;
        if rivals.all(|address| address == first) {
            return Some(first.socket());
        }
        interface.source(destination, || usable().cloned().collect())
    }
}

/// A port whose addresses may change.
pub struct Paths {
    reader: Box<dyn PortReader>,
    table: Mutex<Arc<Table>>,
}

impl Paths {
    /// For a port that never changes, and has no interface.
    #[doc(hidden)]
    pub fn fixed(port: Port) -> Paths {
        let table = Table { changes: 0, port: Arc::new(port.clone()), held: Vec::new() };
        Paths { table: Mutex::new(Arc::new(table)), reader: Box::new(port) }
    }

    #[cfg_attr(not(unix), allow(dead_code))]
    pub(super) fn new(reader: impl PortReader) -> Result<Paths, String> {
        Ok(Paths { table: Mutex::new(Table::read(&reader)?), reader: Box::new(reader) })
    }

    /// The port as it is now, or as it last was if it cannot be read.
    pub fn current(&self) -> Arc<Port> {
        self.table().port.clone()
    }

    /// The IP address that the port's best GID is made from. InfiniBand has none.
    pub fn own_address(&self) -> Option<LocalAddress> {
        let table = self.table();
        table.address_of(&table.port.best()).cloned()
    }

    /// The port for a new connection. Its best GID is that of `own`, the address that the handshake uses, if the port
    /// has it; else that of the route to `peer`.
    pub fn between(&self, own: Option<SocketAddr>, peer: IpAddr) -> Result<Port, String> {
        let port = self.table().between(own, peer);
        // The report of a change may still be waiting for the adapter's thread.
        if self.reader.holds(port.best()) { Ok(port) } else { Ok(self.read_again()?.between(own, peer)) }
    }

    fn table(&self) -> Arc<Table> {
        let table = self.table.lock().clone();
        if table.changes == self.reader.changes() { table } else { self.read_again().unwrap_or(table) }
    }

    fn read_again(&self) -> Result<Arc<Table>, String> {
        Table::read(&*self.reader).inspect(|table| *self.table.lock() = table.clone())
    }
}

#[cfg(test)]
mod tests {
    use std::net::Ipv6Addr;

    use super::*;
    use crate::path::{Link, Mtu};

    const GID: Ipv6Addr = Ipv6Addr::new(0xfe80, 0, 0, 0, 0, 0, 0, 1);

    /// An InfiniBand port with one GID.
    #[derive(Default)]
    struct Card {
        lid: u16,
        slot: Option<u8>,
        changes: u64,
        readings: usize,
    }

    impl PortReader for Arc<Mutex<Card>> {
        fn changes(&self) -> u64 {
            self.lock().changes
        }

        fn holds(&self, entry: GidEntry) -> bool {
            self.lock().slot == Some(entry.index)
        }

        fn read(&self) -> Result<Reading, String> {
            let mut card = self.lock();
            card.readings += 1;
            let gids = card.slot.iter().map(|&index| GidEntry { index, gid: GID, roce_v2: false, on_interface: true });
            let link = Link::InfiniBand { lid: card.lid, global: false };
            let port = Port::new(link, gids.collect(), None, Mtu::from_code(5).unwrap(), None);
            Ok(Reading { port: port.map_err(|error| error.to_string())?, held: Vec::new() })
        }
    }

    fn open() -> (Arc<Mutex<Card>>, Paths) {
        let card = Arc::new(Mutex::new(Card { lid: 7, slot: Some(0), ..Card::default() }));
        (card.clone(), Paths::new(card).unwrap())
    }

    #[test]
    fn a_new_lid_is_read_once_it_is_reported() {
        let (card, paths) = open();
        let lid = || paths.between(None, GID.into()).map(|port| port.address(port.best(), 9).lid).unwrap();
        assert_eq!((lid(), lid(), card.lock().readings), (7, 7, 1));
        card.lock().lid = 8;
        card.lock().changes += 1;
        assert_eq!((lid(), lid(), card.lock().readings), (8, 8, 2));
    }

    #[test]
    fn a_gid_that_has_moved_or_gone_is_noticed_before_its_report() {
        let (card, paths) = open();
        card.lock().slot = Some(3);
        assert_eq!(paths.between(None, GID.into()).unwrap().best().index, 3);
        card.lock().slot = None;
        assert!(paths.between(None, GID.into()).unwrap_err().contains("no GID"));
    }
}
