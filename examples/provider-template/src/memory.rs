//! Registration. A key is good only for its own zone, range and rights, and only until it is revoked.

use std::collections::BTreeMap;
use std::ops::Range;
use std::ptr;
use std::sync::Arc;
use std::sync::atomic::{Ordering, fence};

use dat_core::provider::{Region, Segment, Zone};
use dat_core::{Access, Error, Result};

use crate::fabric::{self, Id};

pub struct ProtectionZone(pub Id);

impl ProtectionZone {
    pub fn new() -> Self {
        Self(fabric::lock().new_id())
    }
}

impl Zone for ProtectionZone {
    unsafe fn register(&self, address: *mut u8, len: usize, access: Access) -> Result<Arc<dyn Region>> {
        let start = address.expose_provenance() as u64;
        let regions = &mut fabric::lock().regions;
        // Counting keys is enough inside one process. Across a network, make them unguessable.
        let key = regions.last_key.checked_add(1).ok_or_else(|| Error::Exhausted {
            resource: "keys",
            detail: format!("a process can register memory {} times", u32::MAX),
        })?;
        regions.last_key = key;
        regions.grants.insert(key, Grant { zone: self.0, range: start..start + len as u64, access });
        Ok(Arc::new(Registration { key }))
    }
}

struct Registration {
    key: u32,
}

impl Region for Registration {
    fn local_key(&self) -> u32 {
        self.key
    }

    fn remote_key(&self) -> u32 {
        self.key
    }

    /// The memory may be freed as soon as this returns, even with work still posted on it.
    fn revoke(&self) -> Result<()> {
        fabric::lock().regions.grants.remove(&self.key);
        Ok(())
    }
}

/// The live registrations, by key.
pub struct Regions {
    last_key: u32,
    grants: BTreeMap<u32, Grant>,
}

struct Grant {
    zone: Id,
    range: Range<u64>,
    access: Access,
}

impl Regions {
    pub const fn new() -> Self {
        Self { last_key: 0, grants: BTreeMap::new() }
    }

    /// Whether an endpoint of `zone` may use all the segments with the right `needed`.
    fn check(&self, zone: Id, segments: &[Segment], needed: Access) -> bool {
        segments.iter().filter(|segment| segment.len > 0).all(|segment| {
            let Some(grant) = self.grants.get(&segment.key) else { return false };
            // A peer chooses these numbers, so their sum may overflow.
            let end = segment.address.checked_add(segment.len.into());
            let inside = grant.range.start <= segment.address && end.is_some_and(|end| end <= grant.range.end);
            inside && grant.zone == zone && grant.access.contains(needed)
        })
    }
}

/// Copies the segments out, if the check allows it.
pub fn gather(zone: Id, segments: &[Segment], needed: Access) -> Option<Vec<u8>> {
    let fabric = fabric::lock();
    fabric.regions.check(zone, segments, needed).then_some(())?;
    let mut data = vec![0; Segment::total(segments) as usize];
    let mut rest = &mut data[..];
    for segment in segments {
        let part = rest.split_off_mut(..segment.len as usize)?;
        // SAFETY: the segment is empty or lies in a live region, which cannot be revoked while the fabric is locked.
        unsafe { ptr::copy_nonoverlapping(start(segment), part.as_mut_ptr(), part.len()) };
    }
    Some(data)
}

/// Fills the segments as far as the data goes, if the check allows it.
pub fn scatter(zone: Id, segments: &[Segment], needed: Access, mut data: &[u8]) -> Option<()> {
    let fabric = fabric::lock();
    fabric.regions.check(zone, segments, needed).then_some(())?;
    for segment in segments {
        let part = data.split_off(..data.len().min(segment.len as usize))?;
        let Some((last, body)) = part.split_last() else { continue };
        // SAFETY: as in `gather`, and `part` is no longer than the segment.
        unsafe {
            ptr::copy_nonoverlapping(body.as_ptr(), start(segment), body.len());
            // Programs watch a write's last byte to learn that the rest has landed.
            fence(Ordering::Release);
            start(segment).add(body.len()).write_volatile(*last);
        }
    }
    Some(())
}

fn start(segment: &Segment) -> *mut u8 {
    ptr::with_exposed_provenance_mut(segment.address as usize)
}
