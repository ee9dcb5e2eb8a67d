//! The rails on which an agent's aborted writes may still land.
//!
//! Their sessions may have ended. So any other session with the same owner has those rails fenced before it writes.

use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::{Acquire, Release};

use locks::Mutex;
use rustc_hash::FxHashMap;

use crate::session::RailName;

#[derive(Default)]
pub(crate) struct Doubts {
    /// By the owner's id.
    rails: Mutex<FxHashMap<u64, Vec<RailName>>>,
    /// It rises with each addition.
    version: AtomicU64,
}

impl Doubts {
    #[inline]
    pub fn version(&self) -> u64 {
        self.version.load(Acquire)
    }

    pub fn add(&self, owner: u64, rail: RailName) {
        let mut all = self.rails.lock();
        let rails = all.entry(owner).or_default();
        if !rails.contains(&rail) {
            rails.push(rail);
            self.version.fetch_add(1, Release);
        }
    }

    pub fn remove(&self, owner: u64, rail: RailName) {
        let mut all = self.rails.lock();
        let Some(rails) = all.get_mut(&owner) else { return };
        rails.retain(|known| *known != rail);
        if rails.is_empty() {
            all.remove(&owner);
        }
    }

    pub fn about(&self, owner: u64) -> Vec<RailName> {
        self.rails.lock().get(&owner).cloned().unwrap_or_default()
    }
}
