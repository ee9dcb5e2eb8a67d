//! The routes that carry an adapter's datagrams, and what it remembers of peers that have gone.

use std::collections::BTreeMap;
use std::hash::{DefaultHasher, Hasher};

/// The filter has a bit for each value of a `u16`.
const FILTER_WORDS: usize = (1 << u16::BITS) / u64::BITS as usize;

pub(crate) struct Routes<R> {
    /// By the peer's id and the route's number. Connects that overlap each make one, and all must stay, since the peer
    /// may use any.
    up: BTreeMap<(u64, u32), R>,
    /// A Bloom filter of every peer that has had a route. It is empty until the first.
    reached: Vec<u64>,
}

impl<R> Default for Routes<R> {
    fn default() -> Self {
        Self { up: BTreeMap::new(), reached: Vec::new() }
    }
}

/// A peer's places in the filter, each as a word and a mask.
fn places(peer: u64) -> [(usize, u64); 4] {
    let mut hasher = DefaultHasher::new();
    hasher.write_u64(peer);
    [0, 16, 32, 48].map(|shift| (hasher.finish() >> shift) as u16).map(|bit| (usize::from(bit / 64), 1 << (bit % 64)))
}

impl<R> Routes<R> {
    pub fn insert(&mut self, peer: u64, number: u32, route: R) {
        self.reached.resize(FILTER_WORDS, 0);
        places(peer).into_iter().for_each(|(word, mask)| self.reached[word] |= mask);
        self.up.insert((peer, number), route);
    }

    pub fn remove(&mut self, peer: u64, number: u32) -> Option<R> {
        self.up.remove(&(peer, number))
    }

    /// The oldest route to a peer.
    pub fn get(&self, peer: u64) -> Option<&R> {
        self.up.range((peer, 0)..=(peer, u32::MAX)).next().map(|(_, route)| route)
    }

    /// True of every peer that has had a route. It is true of others by chance: of one in 80,000 after 1,000 peers,
    /// of one in 23 after 10,000, and of nearly all after 100,000.
    pub fn may_have_reached(&self, peer: u64) -> bool {
        places(peer).into_iter().all(|(word, mask)| self.reached.get(word).is_some_and(|word| word & mask != 0))
    }

    pub fn into_routes(self) -> impl Iterator<Item = R> {
        self.up.into_values()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn departed_peers_are_told_from_unknown_ones_in_constant_memory() {
        let mut routes = Routes::default();
        assert!(!routes.may_have_reached(0));
        for peer in 0..10_000 {
            (1..=2).for_each(|number| routes.insert(peer, number, number));
            for number in 1..=2 {
                assert_eq!(routes.get(peer), Some(&number));
                routes.remove(peer, number);
            }
        }
        assert_eq!((routes.up.len(), routes.reached.len()), (0, FILTER_WORDS));
        assert!((0..10_000).all(|peer| routes.may_have_reached(peer)));
        assert!((10_000..20_000).filter(|peer| routes.may_have_reached(*peer)).count() < 600);
    }
}
