//! One range with one set of rights, on each device that has needed it.

use std::io;
use std::ops::Range;
use std::sync::Arc;
use std::time::{Duration, Instant};

use dat_core::Access;
use dat_core::raw::Region;
use locks::Mutex;

use super::Source;
use crate::device::{Device, free_region};
use crate::session::{Keys, LONGEST_PIECE};
use crate::{Error, ErrorKind, Result, Transport};

/// A card pins pages until it meets the limit, so one that has refused is not asked again for each batch.
const REFUSAL_TIME: Duration = Duration::from_secs(5);

pub(super) struct Registration {
    addresses: Range<usize>,
    access: Access,
    source: Source,
    /// It is held while a device registers, which can take seconds. The state's lock is not.
    changing: Mutex<()>,
    state: Mutex<State>,
}

#[derive(Default)]
struct State {
    keys: Vec<(Arc<Device>, Keys)>,
    regions: Vec<(Arc<Device>, Region)>,
    refusals: Vec<(Arc<Device>, Error, Instant)>,
    is_revoked: bool,
}

/// The power of 2 by which the regions of a range follow each other, and the ranges of those.
fn split(len: usize, longest: u64) -> (u8, impl Iterator<Item = Range<usize>>) {
    let shift = match longest.checked_sub(LONGEST_PIECE).and_then(u64::checked_ilog2) {
        Some(shift) if len as u64 > longest => shift,
        _ => usize::BITS - 1,
    };
    let range = move |start: usize| start..len.min((start + (1 << shift)).saturating_add(LONGEST_PIECE as usize));
    (shift as u8, (0..len).step_by(1 << shift).map(range))
}

impl Registration {
    /// # Safety
    ///
    /// The memory stays valid until [`revoke`](Self::revoke) has succeeded, and may be used as `access` says.
    pub unsafe fn new(addresses: Range<usize>, access: Access, source: Source) -> Self {
        Self { addresses, access, source, changing: Mutex::default(), state: Mutex::default() }
    }

    /// Its keys are those for peers if it gives them a right, and otherwise this side's.
    #[inline]
    pub fn known_keys<T>(&self, device: &Device, read: impl FnOnce(&Keys) -> T) -> Option<T> {
        self.state.lock().keys.iter().find(|(own, _)| std::ptr::eq(&**own, device)).map(|(_, keys)| read(keys))
    }

    /// Whether it is a GPU's that the device is known not to reach.
    #[inline]
    pub fn is_staged_on(&self, device: &Device) -> bool {
        let has_refused = || self.state.lock().refusals.iter().any(|(own, ..)| std::ptr::eq(&**own, device));
        self.source.on_gpu().is_some_and(|on_gpu| !on_gpu.is_near(device) || has_refused())
    }

    /// Registers it on a device, unless that has been done.
    pub fn keys_on(&self, device: &Arc<Device>) -> Result<Keys> {
        if let Some(keys) = self.known_keys(device, Keys::clone) {
            return Ok(keys);
        }
        let on_gpu = self.source.on_gpu();
        if on_gpu.is_some_and(|on_gpu| !on_gpu.is_near(device)) {
            return Err(Error::io(io::ErrorKind::Unsupported, "only the cards nearest to a GPU reach its memory"));
        }
        // Other devices need no pinning, and must not wait for a card's.
        let _changing = (device.transport == Transport::Rdma).then(|| self.changing.lock());
        let mut state = self.state.lock();
        state.keys.retain(|(device, _)| !device.is_closed());
        state.regions.retain(|(device, region)| !(device.is_closed() && free_region(region).is_ok()));
        // Staging works, so a GPU's memory is not worth the pause of another try.
        state
            .refusals
            .retain(|(device, _, at)| !device.is_closed() && (on_gpu.is_some() || at.elapsed() < REFUSAL_TIME));
        if state.is_revoked {
            return Err(Error::new(ErrorKind::Stale, "the memory has been taken back"));
        }
        if let Some((_, keys)) = state.keys.iter().find(|(own, _)| Arc::ptr_eq(own, device)) {
            return Ok(keys.clone());
        }
        if let Some((_, refusal, _)) = state.refusals.iter().find(|(own, ..)| Arc::ptr_eq(own, device)) {
            return Err(refusal.clone());
        }
        let mut regions = Vec::new();
        let outcome = match device.transport {
            Transport::Rdma => locks::MutexGuard::unlocked(&mut state, || self.register(device, &mut regions)),
            _ => self.register(device, &mut regions),
        };
        regions.retain(|region| outcome.is_ok() || free_region(region).is_err());
        state.regions.extend(regions.into_iter().map(|region| (device.clone(), region)));
        match &outcome {
            Ok(keys) => state.keys.push((device.clone(), keys.clone())),
            Err(error) => state.refusals.push((device.clone(), error.clone(), Instant::now())),
        }
        drop(state);
        let len = self.addresses.len();
        outcome.inspect_err(|error| match on_gpu {
            Some(on_gpu) => device.note_refused_gpu(&*on_gpu.gpu, error),
            None => log::warn!("batches on these {len} bytes will not use {}: {error}", device.name()),
        })
    }

    fn register(&self, device: &Device, regions: &mut Vec<Region>) -> Result<Keys> {
        // To fence a stopped peer, shm replaces the pages that it is copying, and a device would keep the old ones.
        if matches!(self.source, Source::Shareable) && device.transport == Transport::Rdma {
            let why = "the memory was allocated for shm, before the agent had a device";
            return Err(Error::io(io::ErrorKind::Unsupported, why));
        }
        let (shift, ranges) = split(self.addresses.len(), device.adapter.attributes().limits.max_region);
        for range in ranges {
            let (start, len) = (self.addresses.start + range.start, range.len());
            // SAFETY: the promise made to `new`. Revoking frees the region, and only reads and writes are posted on it.
            regions.push(unsafe {
                match self.source.on_gpu() {
                    Some(on_gpu) => on_gpu.register(device, start..start + len, self.access)?,
                    None => device.zone.register(std::ptr::with_exposed_provenance_mut(start), len, self.access)?,
                }
            });
        }
        let is_lent = self.access.intersects(Access::REMOTE_READ | Access::REMOTE_WRITE);
        let mut keys = regions.iter().map(|region| if is_lent { region.remote().key } else { region.local_key() });
        let (address, first) = (self.addresses.start as u64, keys.next().unwrap_or_default());
        Ok(Keys { address, shift, first, others: keys.collect() })
    }

    /// On success no device and no peer reaches the memory through it. After a failure it can be called again.
    pub fn revoke(&self) -> Result<()> {
        let _changing = self.changing.lock();
        let mut state = self.state.lock();
        state.is_revoked = true;
        state.keys.clear();
        // Freeing can wait for a peer, and the library's threads look at the state.
        let mut regions = std::mem::take(&mut state.regions);
        drop(state);
        let (mut outcome, was_reached) = (Ok(()), !regions.is_empty());
        regions.retain(|(_, region)| {
            free_region(region).map_err(|error| outcome = Err(Error::new(ErrorKind::Busy, error))).is_err()
        });
        self.state.lock().regions = regions;
        if let Some(on_gpu) = self.source.on_gpu().filter(|on_gpu| was_reached && on_gpu.gpu.needs_flush()) {
            // A card's last writes must not appear later. A GPU that cannot flush runs no kernel either.
            let _ = on_gpu.gpu.flush();
        }
        outcome
    }
}

#[test]
fn every_request_lies_in_the_region_of_its_first_byte() {
    const MIB: usize = 1 << 20;
    for (len, longest) in [(5, 8 * MIB), (8 * MIB, 8 * MIB), (8 * MIB + 1, 8 * MIB), (100 * MIB + 7, 3 * MIB)] {
        let (shift, ranges) = split(len, longest as u64);
        let ranges: Vec<_> = ranges.collect();
        assert!(ranges.iter().all(|range| range.len() <= longest) && (ranges.len() == 1) == (len <= longest));
        let keys = Keys { address: 0, shift, first: 0, others: (1..ranges.len() as u32).collect() };
        for start in (0..len).step_by(MIB / 4).flat_map(|start| [start.saturating_sub(1), start]) {
            let region = &ranges[keys.at(start) as usize];
            assert!(region.start <= start && len.min(start + MIB) <= region.end, "{start} in {region:?}");
        }
    }
}
