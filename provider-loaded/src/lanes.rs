//! An event queue that grows by adding EVDs.
//!
//! `dat_evd_resize` is not used, because the original's replaces a completion queue that endpoints still use. New
//! endpoints join a larger EVD instead, and a smaller one goes when its last endpoint does. Each work queue stays on
//! one EVD, so its order holds.

use dat_abi::*;

use crate::session::OpenIa;
use crate::table::{Handle, Status, call, create, log_failure};

pub struct Lanes {
    streams: DAT_EVD_FLAGS,
    /// Whether events trigger the CNO.
    enabled: bool,
    /// Smallest first.
    lanes: Vec<Lane>,
}

struct Lane {
    evd: Handle,
    capacity: u32,
    users: usize,
}

pub fn create_evd(ia: &OpenIa, capacity: u32, streams: DAT_EVD_FLAGS) -> Status<Handle> {
    // SAFETY: the adapter and its CNO are live.
    create(|evd| unsafe {
        call!(ia.table, evd_create_func(ia.handle.0, capacity as DAT_COUNT, ia.cno.0, streams, evd))
    })
}

/// # Safety
///
/// `evd` is live.
#[inline]
pub unsafe fn dequeue(ia: &OpenIa, evd: Handle) -> Option<DAT_EVENT> {
    let mut event = DAT_EVENT::default();
    // SAFETY: the caller's promise.
    match unsafe { call!(ia.table, evd_dequeue_func(evd.0, &mut event)) } {
        Ok(()) => Some(event),
        Err(failure) => {
            if failure.kind() != DAT_QUEUE_EMPTY {
                log::warn!("{failure}");
            }
            None
        }
    }
}

impl Lanes {
    pub fn new(streams: DAT_EVD_FLAGS, enabled: bool) -> Self {
        Self { streams, enabled, lanes: Vec::new() }
    }

    /// An EVD with room for `capacity` events, which is live until the matching [`leave`](Self::leave).
    pub fn join(&mut self, ia: &OpenIa, capacity: u32) -> Status<Handle> {
        if let Some(lane) = self.lanes.last_mut().filter(|lane| lane.capacity >= capacity) {
            lane.users += 1;
            return Ok(lane.evd);
        }
        let lane = Lane { evd: create_evd(ia, capacity, self.streams)?, capacity, users: 1 };
        lane.enable(ia, self.enabled);
        let evd = lane.evd;
        self.lanes.push(lane);
        self.prune(ia, 1);
        Ok(evd)
    }

    /// Call it once the endpoint is freed and its events are dequeued.
    pub fn leave(&mut self, ia: &OpenIa, evd: Handle) {
        self.lanes.iter_mut().filter(|lane| lane.evd == evd).for_each(|lane| lane.users -= 1);
        self.prune(ia, 1);
    }

    /// Frees the EVDs that no endpoint uses, but for the `spared` largest.
    pub fn prune(&mut self, ia: &OpenIa, spared: usize) {
        let end = self.lanes.len().saturating_sub(spared);
        for lane in self.lanes.extract_if(..end, |lane| lane.users == 0) {
            // SAFETY: it was live while listed.
            unsafe { ia.free_evd(lane.evd) };
        }
    }

    pub fn is_enabled(&self) -> bool {
        self.enabled
    }

    pub fn enable(&mut self, ia: &OpenIa, enabled: bool) {
        self.enabled = enabled;
        self.lanes.iter().for_each(|lane| lane.enable(ia, enabled));
    }

    /// Dequeues up to `limit` events from each EVD, so that a busy one starves no other.
    #[inline]
    pub fn dequeue(&self, ia: &OpenIa, limit: usize, mut take: impl FnMut(&DAT_EVENT)) {
        for lane in &self.lanes {
            // SAFETY: it is live while listed.
            (0..limit).map_while(|_| unsafe { dequeue(ia, lane.evd) }).for_each(|event| take(&event));
        }
    }
}

impl Lane {
    fn enable(&self, ia: &OpenIa, enabled: bool) {
        // SAFETY: a lane's EVD is live.
        log_failure(unsafe {
            if enabled {
                call!(ia.table, evd_enable_func(self.evd.0))
            } else {
                call!(ia.table, evd_disable_func(self.evd.0))
            }
        });
    }
}
