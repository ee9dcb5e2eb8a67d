//! Zones, regions and windows: which key reaches which memory.
//!
//! A queue pair checks keys against a small cache of its own, under its own lock. Revoking a key visits each queue
//! pair that has looked it up and takes that lock, so that no copy of its own is still running. Then it fences the
//! copies that peers are making for themselves.

use std::collections::HashMap;
use std::io;
use std::ops::Range;
use std::sync::{Arc, Weak};

use dat_core::provider::{self, FaultSink, Segment};
use dat_core::{Access, Error, Result};
use locks::Mutex;

use crate::fencing::Unfenced;
use crate::shared_queue::SharedQueue;

/// What a key allows.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Grant {
    /// The key, which is never 0.
    pub key: u32,
    /// Its rights.
    pub access: Access,
    /// The first byte that it reaches.
    pub address: u64,
    /// The number of bytes that it reaches.
    pub len: u64,
}

impl Grant {
    /// Whether it gives `right` to `len` bytes at `address`.
    #[inline(always)]
    pub fn allows(&self, address: u64, len: u32, right: Access) -> bool {
        let end = address.checked_sub(self.address).and_then(|offset| offset.checked_add(len.into()));
        self.access.contains(right) && end.is_some_and(|end| end <= self.len)
    }
}

/// The system's random numbers, or with a seed, ones that repeat.
pub(crate) struct Randomness(Option<Mutex<fastrand::Rng>>);

impl Randomness {
    pub fn new(seed: Option<u64>) -> Self {
        Self(seed.map(|seed| Mutex::new(fastrand::Rng::with_seed(seed))))
    }

    pub fn draw(&self) -> u64 {
        match &self.0 {
            Some(seeded) => seeded.lock().u64(..),
            None => getrandom::u64().expect("every supported system has random numbers"),
        }
    }
}

/// A queue pair, as the objects that it depends on see it.
pub(crate) trait Dependant: Send + Sync {
    /// Stops using a key. A copy that the peer is still making under it is left in [`Keys::unfenced`].
    fn forget(&self, key: u32);

    /// A receive has been posted on the shared queue that it was waiting for.
    fn receive_posted(&self);
}

pub(crate) struct Zone(pub Arc<Keys>);

pub(crate) struct Keys {
    regions: Mutex<HashMap<u32, Registration>>,
    randomness: Arc<Randomness>,
    pub unfenced: Unfenced,
}

struct Registration {
    grant: Grant,
    /// By queue pair number.
    users: HashMap<u32, Weak<dyn Dependant>>,
}

impl Zone {
    pub fn new(randomness: Arc<Randomness>) -> Self {
        Self(Arc::new(Keys { regions: Mutex::default(), randomness, unfenced: Unfenced::default() }))
    }
}

impl Keys {
    fn draw(&self, taken: impl Fn(u32) -> bool) -> u32 {
        loop {
            let key = self.randomness.draw() as u32;
            if key != 0 && !taken(key) {
                return key;
            }
        }
    }
}

impl provider::Zone for Zone {
    unsafe fn register(&self, address: *mut u8, len: usize, access: Access) -> Result<Arc<dyn provider::Region>> {
        let mut regions = self.0.regions.lock();
        regions.try_reserve(1).map_err(|_| Error::os("registering memory", io::ErrorKind::OutOfMemory))?;
        // Two busy keys with one place in a queue pair's cache would keep evicting each other.
        let places = CACHE_SIZES.start;
        let collides = |key| {
            regions.len() < places / 2 && regions.keys().any(|other| ((other ^ key) as usize).is_multiple_of(places))
        };
        let key = self.0.draw(|key| regions.contains_key(&key) || collides(key));
        let grant = Grant { key, access, address: address.expose_provenance() as u64, len: len as u64 };
        regions.insert(key, Registration { grant, users: HashMap::new() });
        Ok(Arc::new(Region { keys: self.0.clone(), key, memory: grant.address..grant.address + grant.len }))
    }

    fn create_window(&self) -> Result<Arc<dyn provider::Window>> {
        Ok(Arc::new(Window { keys: self.0.clone(), bound: Mutex::new(None) }))
    }

    fn create_srq(&self, _depth: u32, _max_segments: u32, sink: FaultSink) -> Result<Arc<dyn provider::Srq>> {
        Ok(Arc::new(SharedQueue::new(sink)))
    }
}

struct Region {
    keys: Arc<Keys>,
    key: u32,
    memory: Range<u64>,
}

impl provider::Region for Region {
    fn local_key(&self) -> u32 {
        self.key
    }

    fn remote_key(&self) -> u32 {
        self.key
    }

    fn revoke(&self) -> Result<()> {
        let registration = self.keys.regions.lock().remove(&self.key);
        let users = registration.iter().flat_map(|registration| registration.users.values());
        users.filter_map(Weak::upgrade).for_each(|user| user.forget(self.key));
        self.keys.unfenced.fence_all(&self.memory)
    }
}

pub(crate) struct Window {
    keys: Arc<Keys>,
    pub bound: Mutex<Option<Binding>>,
}

/// A window's key lives in the one queue pair that bound it.
#[derive(Clone)]
pub(crate) struct Binding {
    pub user: Weak<dyn Dependant>,
    pub key: u32,
    pub memory: Range<u64>,
}

impl provider::Window for Window {
    fn revoke(&self) -> Result<()> {
        let Some(Binding { user, key, memory }) = self.bound.lock().clone() else { return Ok(()) };
        user.upgrade().inspect(|user| user.forget(key));
        self.keys.unfenced.fence_all(&memory)?;
        *self.bound.lock() = None;
        Ok(())
    }

    /// No earlier request of this side can depend on a window, so a bind takes effect at once and only completes in turn.
    fn prepare_bind(&self) -> Result<()> {
        self.revoke()
    }
}

/// A cache starts with the first size, and doubles towards the second while keys keep taking each other's places.
const CACHE_SIZES: Range<usize> = 32..4096;

/// The keys that one queue pair can use.
pub(crate) struct KeyCache {
    pub zone: Arc<Keys>,
    owner: (u32, Weak<dyn Dependant>),
    /// A power of two of them.
    cache: Box<[Grant]>,
    evictions: usize,
    windows: HashMap<u32, Grant>,
}

impl KeyCache {
    pub fn new(zone: Arc<Keys>, number: u32, owner: Weak<dyn Dependant>) -> Self {
        Self {
            zone,
            owner: (number, owner),
            cache: [Grant::default(); CACHE_SIZES.start].into(),
            evictions: 0,
            windows: HashMap::new(),
        }
    }

    #[inline(always)]
    fn place(&mut self, key: u32) -> &mut Grant {
        let index = key as usize & (self.cache.len() - 1);
        // SAFETY: the cache is never empty, and the mask is below its length.
        unsafe { self.cache.get_unchecked_mut(index) }
    }

    /// A region's grant, or one that allows nothing.
    #[inline(always)]
    fn region(&mut self, key: u32) -> &Grant {
        if self.place(key).key == key { self.place(key) } else { self.load(key) }
    }

    #[cold]
    #[inline(never)]
    fn load(&mut self, key: u32) -> &Grant {
        let grant = self.look_up(key).unwrap_or_default();
        self.evictions += usize::from(grant.key != 0 && self.place(key).key != 0);
        if self.evictions > self.cache.len() && self.cache.len() < CACHE_SIZES.end {
            (self.cache, self.evictions) = (vec![Grant::default(); 2 * self.cache.len()].into(), 0);
        }
        *self.place(key) = grant;
        self.place(key)
    }

    fn look_up(&self, key: u32) -> Option<Grant> {
        let mut regions = self.zone.regions.lock();
        let Registration { grant, users } = regions.get_mut(&key)?;
        if !users.contains_key(&self.owner.0) {
            // A region may outlive any number of connections.
            if users.len() == users.capacity() {
                users.retain(|_, user| user.strong_count() > 0);
                users.reserve(users.len());
            }
            users.insert(self.owner.0, self.owner.1.clone());
        }
        Some(*grant)
    }

    /// Whether every segment that has bytes lies in a region with this right.
    #[inline(always)]
    pub fn allows_local(&mut self, segments: &[Segment], right: Access) -> bool {
        match segments {
            [segment] => self.allows_segment(segment, right),
            all => self.allows_all(all, right),
        }
    }

    #[inline(never)]
    fn allows_all(&mut self, segments: &[Segment], right: Access) -> bool {
        segments.iter().all(|segment| self.allows_segment(segment, right))
    }

    #[inline(always)]
    pub fn allows_segment(&mut self, segment: &Segment, right: Access) -> bool {
        segment.len == 0 || self.region(segment.key).allows(segment.address, segment.len, right)
    }

    /// The grant that lets the peer do this, if there is one.
    pub fn remote(&mut self, key: u32, address: u64, len: u32, right: Access) -> Option<Grant> {
        let grant = self.windows.get(&key).copied().unwrap_or_else(|| *self.region(key));
        grant.allows(address, len, right).then_some(grant)
    }

    /// What was wrong with a request that [`remote`](Self::remote) has refused.
    #[cold]
    pub fn why_refused(&mut self, key: u32, right: Access) -> String {
        match self.windows.get(&key).copied().unwrap_or_else(|| *self.region(key)) {
            Grant { key: 0, .. } => "the endpoint's zone has no such key".into(),
            grant if !grant.access.contains(right) => format!("the key lacks {right:?}"),
            Grant { address, len, .. } => format!("the key covers {len} bytes at {address:#x}"),
        }
    }

    pub fn add_window(&mut self, address: u64, len: u64, access: Access) -> u32 {
        let regions = self.zone.regions.lock();
        let key = self.zone.draw(|key| regions.contains_key(&key) || self.windows.contains_key(&key));
        self.windows.insert(key, Grant { key, access, address, len });
        key
    }

    pub fn owner(&self) -> Weak<dyn Dependant> {
        self.owner.1.clone()
    }

    pub fn has_window(&self, key: u32) -> bool {
        self.windows.contains_key(&key)
    }

    pub fn forget(&mut self, key: u32) {
        self.windows.remove(&key);
        *self.place(key) = Grant::default();
    }
}
