//! This host's interfaces and cards.

use std::fs;
use std::net::{IpAddr, SocketAddr};
use std::path::Path;
use std::sync::{Arc, OnceLock};
use std::time::{Duration, Instant};

use dat_core::provider::fork::PerProcess;
use locks::Mutex;
use net::LocalAddress;

use crate::wire::Port;

/// How long a listing is taken to hold. Making one costs more than a connect.
const FRESH_TIME: Duration = Duration::from_millis(300);
/// The entries of a GID table that are searched for a port's interface and its VLANs. Cards fill them from the first.
const GID_ENTRIES: usize = 32;

/// The host at one moment. Each part is read when it is first needed.
#[derive(Default)]
pub(crate) struct Host {
    addresses: OnceLock<Vec<LocalAddress>>,
    default_interface: OnceLock<Option<u32>>,
    cards: OnceLock<Vec<Card>>,
}

/// One port of an RDMA device.
#[derive(Clone)]
pub(crate) struct Card {
    pub port: Port,
    /// On RoCE and iWARP, its interface and then that one's VLANs.
    pub interfaces: Vec<String>,
    pub held: Vec<LocalAddress>,
    pub is_active: bool,
    /// Whether its device has a node in /dev/infiniband.
    pub has_node: bool,
}

impl Host {
    pub fn now() -> Arc<Self> {
        type Dated = (Instant, Arc<Host>);
        static LATEST: PerProcess<Mutex<Option<Dated>>> = PerProcess::new();
        let mut latest = LATEST.get().lock();
        // A list that could not be read, for lack of descriptors, is empty.
        latest.take_if(|(since, host)| since.elapsed() > FRESH_TIME || host.addresses.get().is_some_and(Vec::is_empty));
        latest.get_or_insert_with(|| (Instant::now(), Arc::default())).1.clone()
    }

    /// Routable ones come first, and among those IPv4.
    pub fn addresses(&self) -> &[LocalAddress] {
        self.addresses.get_or_init(|| {
            let mut all = net::unsorted_addresses().unwrap_or_default();
            all.sort_by_key(|address| (address.is_link_local(), address.ip().is_ipv6()));
            all
        })
    }

    /// Binding to the address would not tell, since `ip_nonlocal_bind` lets that succeed for any.
    pub fn holds(&self, ip: IpAddr) -> bool {
        ip.is_loopback() || self.addresses().iter().any(|own| own.ip() == ip)
    }

    pub fn has_default_route(&self, address: &LocalAddress) -> bool {
        *self.default_interface.get_or_init(net::default_interface) == Some(address.index())
    }

    /// The addresses that a further tcp path can have at either end.
    pub fn link_addresses(&self) -> impl Iterator<Item = &LocalAddress> {
        self.addresses().iter().filter(|it| it.is_up() && !it.ip().is_loopback() && !it.needs_scope())
    }

    pub fn interface_of(&self, address: SocketAddr) -> Option<String> {
        self.link_addresses().find(|own| own.matches(address)).map(|own| own.interface().into())
    }

    /// In the order of their names. They come from sysfs, so no library is loaded and no device is opened.
    pub fn cards(&self) -> &[Card] {
        self.cards.get_or_init(|| {
            let (mut cards, with_nodes) = (Vec::new(), devices_with_nodes());
            for device in entries(Path::new("/sys/class/infiniband")) {
                let ports = Path::new("/sys/class/infiniband").join(&device).join("ports");
                let has_node = with_nodes.contains(&device);
                let read = |port: String| self.read_card(format!("{device}:{port}"), &ports.join(port), has_node);
                cards.extend(entries(&ports).map(read));
            }
            cards.sort_by_cached_key(|card| (card.port.name.len(), card.port.name.clone()));
            cards
        })
    }

    fn read_card(&self, name: String, folder: &Path, has_node: bool) -> Card {
        let read = |file: &str| fs::read_to_string(folder.join(file)).unwrap_or_default().trim().to_owned();
        let is_infiniband = read("link_layer") == "InfiniBand";
        let mut interfaces = Vec::new();
        for entry in (0..GID_ENTRIES).filter(|_| !is_infiniband) {
            let interface = read(&format!("gid_attrs/ndevs/{entry}"));
            if !interface.is_empty() && !interfaces.contains(&interface) {
                interfaces.push(interface);
            }
        }
        let is_held = |address: &&LocalAddress| interfaces.iter().any(|name| name == address.interface());
        let held: Vec<_> = self.addresses().iter().filter(is_held).cloned().collect();
        let port = Port {
            name,
            id: read("gids/0"),
            addresses: held.iter().map(LocalAddress::ip).collect(),
            is_infiniband,
            is_management: held.iter().any(|address| self.has_default_route(address)),
        };
        Card { port, interfaces, held, is_active: read("state").contains("ACTIVE"), has_node }
    }
}

/// A container's sysfs shows all its host's devices, of which it may have been given only some.
fn devices_with_nodes() -> Vec<String> {
    let nodes = entries(Path::new("/dev/infiniband"));
    let names = nodes.filter_map(|node| fs::read_to_string(format!("/sys/class/infiniband_verbs/{node}/ibdev")).ok());
    names.map(|name| name.trim().to_owned()).collect()
}

fn entries(folder: &Path) -> impl Iterator<Item = String> + use<> {
    folder.read_dir().into_iter().flatten().flatten().filter_map(|entry| entry.file_name().into_string().ok())
}

impl Card {
    pub fn device(&self) -> &str {
        self.port.name.rsplit_once(':').map_or(&self.port.name, |(device, _)| device)
    }

    /// All that a user may call it.
    pub fn names(&self) -> Vec<&str> {
        [&self.port.name, self.device()].into_iter().chain(self.interfaces.iter().map(String::as_str)).collect()
    }
}

impl Port {
    pub fn named(name: &str, id: &str) -> Self {
        Self { name: name.into(), id: id.into(), addresses: Vec::new(), is_infiniband: false, is_management: false }
    }

    /// The name of an RDMA path to this card: by its address if it has a routable one.
    pub fn path_name(&self) -> String {
        match self.addresses.first() {
            Some(IpAddr::V6(ip)) if ip.is_unicast_link_local() => format!("rdma {}", self.name),
            Some(ip) => format!("rdma {ip}"),
            None => format!("rdma {}", self.name),
        }
    }
}
