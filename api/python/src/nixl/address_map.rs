//! Ranges of addresses, which may overlap, and the search for one that holds a given range.

use std::collections::BTreeMap;
use std::fmt;

/// Is set in the device of a range that is a GPU's, since NIXL counts those apart from the host's.
pub const ON_GPU: u64 = 1 << 63;

/// What NIXL calls a descriptor. The device is only a label, but a transfer must give the one that was registered.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub struct Extent {
    pub device: u64,
    pub address: usize,
    pub len: usize,
}

impl Extent {
    pub fn covers(&self, other: &Self) -> bool {
        let room = other.address.checked_sub(self.address).and_then(|offset| self.len.checked_sub(offset));
        self.device == other.device && room.is_some_and(|room| other.len <= room)
    }

    /// Its length is below 2 to this power.
    fn order(&self) -> u32 {
        usize::BITS - self.len.leading_zeros()
    }
}

impl fmt::Display for Extent {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let kind = if self.device & ON_GPU == 0 { "device" } else { "GPU" };
        write!(f, "{} bytes at {:#x} on {kind} {}", self.len, self.address, self.device & !ON_GPU)
    }
}

/// It is sorted first by the order of magnitude of the length, so a search looks only at entries that start near enough.
pub struct AddressMap<T>(BTreeMap<(u32, Extent), T>);

impl<T> Default for AddressMap<T> {
    fn default() -> Self {
        Self(BTreeMap::new())
    }
}

impl<T> AddressMap<T> {
    pub fn insert(&mut self, extent: Extent, value: T) {
        self.0.insert((extent.order(), extent), value);
    }

    pub fn remove(&mut self, extent: Extent) -> Option<T> {
        self.0.remove(&(extent.order(), extent))
    }

    pub fn get(&self, extent: Extent) -> Option<&T> {
        self.0.get(&(extent.order(), extent))
    }

    pub fn retain(&mut self, mut is_kept: impl FnMut(&T) -> bool) {
        self.0.retain(|_, value| is_kept(value));
    }

    pub fn values(&self) -> impl Iterator<Item = &T> {
        self.0.values()
    }

    /// The shortest entry that holds all of `wanted`. Of several, that is the likeliest to have been registered for it.
    pub fn find(&self, wanted: &Extent) -> Option<(Extent, &T)> {
        const LOWEST: Extent = Extent { device: 0, address: 0, len: 0 };
        let mut next = wanted.order();
        while let Some((&(order, _), _)) = self.0.range((next, LOWEST)..).next() {
            let reach = 1usize.checked_shl(order).unwrap_or(usize::MAX);
            let first = Extent { address: wanted.address.saturating_sub(reach), len: 0, ..*wanted };
            let last = Extent { len: usize::MAX, ..*wanted };
            let near = self.0.range((order, first)..=(order, last)).map(|((_, extent), value)| (*extent, value));
            let shortest = near.filter(|(extent, _)| extent.covers(wanted)).min_by_key(|(extent, _)| extent.len);
            if shortest.is_some() {
                return shortest;
            }
            next = order + 1;
        }
        None
    }
}
