//! How near the host's cards are to another PCI device, by sysfs.

use std::fs;
use std::path::{Path, PathBuf};

use crate::Connector;
use crate::host::Card;

/// A device's place in the tree of PCI bridges.
struct Position {
    /// Such as `/sys/devices/pci0000:16/0000:16:02.0/0000:17:00.0`.
    path: PathBuf,
    numa_node: Option<u32>,
}

impl Position {
    fn at(link: &Path) -> Option<Self> {
        let path = link.canonicalize().ok()?;
        let numa_node = path.ancestors().find_map(|folder| fs::read_to_string(folder.join("numa_node")).ok());
        Some(Self { numa_node: numa_node.and_then(|text| text.trim().parse().ok()), path })
    }

    /// A software device lies where its interface does.
    fn of(card: &Card) -> Option<Self> {
        let own = Path::new("/sys/class/infiniband").join(card.device());
        let interface = card.interfaces.first().map(|name| Path::new("/sys/class/net").join(name));
        [own].into_iter().chain(interface).find_map(|folder| Self::at(&folder.join("device")))
    }

    /// The greater, the nearer: the bridges that the two share, and then whether they share a NUMA node.
    fn nearness(&self, other: &Self) -> (usize, bool) {
        let shared = self.path.components().zip(other.path.components()).take_while(|(one, other)| one == other);
        (shared.count(), self.numa_node == other.numa_node)
    }
}

/// Those that another is better than. A management card is worse than any other.
fn far_cards(device: &Position, cards: &[(&str, bool, Option<Position>)]) -> Vec<String> {
    let merit = |(_, is_management, position): &(&str, bool, Option<Position>)| {
        (!is_management, position.as_ref().map(|position| position.nearness(device)))
    };
    let best = cards.iter().map(merit).max();
    let is_near = |name: &str| cards.iter().any(|card| card.0 == name && Some(merit(card)) == best);
    cards.iter().filter(|(name, ..)| !is_near(name)).map(|(name, ..)| (*name).into()).collect()
}

impl Connector {
    /// The RDMA devices that it may use and that are not the nearest to a PCI device. If sysfs does not show that, none is.
    pub fn cards_far_from(&self, pci_address: &str) -> Vec<String> {
        let cards = self.cards("").unwrap_or_default();
        let cards: Vec<_> = cards.iter().map(|it| (it.device(), it.port.is_management, Position::of(it))).collect();
        let device = Position::at(&Path::new("/sys/bus/pci/devices").join(pci_address));
        device.map(|device| far_cards(&device, &cards)).unwrap_or_default()
    }
}

#[test]
fn a_shared_switch_comes_before_a_shared_root_and_that_before_a_numa_node() {
    let at = |path: &str, node| Position { path: path.into(), numa_node: Some(node) };
    let gpu = at("/root1/port1/switch/down1/gpu", 0);
    let mut cards = vec![
        ("management", true, Some(at("/root1/port1/switch/down1/card", 0))),
        ("other socket", false, Some(at("/root3/port1/card", 1))),
        ("same socket", false, Some(at("/root2/port1/card", 0))),
        ("same root", false, Some(at("/root1/port2/card", 0))),
        ("same switch", false, Some(at("/root1/port1/switch/down2/card", 0))),
    ];
    while !cards.is_empty() {
        let all_but_last: Vec<_> = cards[..cards.len() - 1].iter().map(|card| card.0).collect();
        assert_eq!(far_cards(&gpu, &cards), all_but_last);
        cards.pop();
    }
    let twins = ["one", "other"].map(|name| (name, false, Some(at(&format!("/root2/{name}"), 0))));
    assert!(far_cards(&gpu, &twins).is_empty());
}
