//! Zones, and what they hold: regions, windows and shared receive queues.

use std::sync::Arc;

use dat_abi::*;
use dat_core::provider::{self, FaultSink, Segment};
use dat_core::{Abilities, Access, Error, ObjectKind, Result};

use crate::queue::SHARED_RECEIVE;
use crate::session::{Free, Object, Session};
use crate::table::{call, create, lend};

pub struct Zone(pub Arc<Object>);
pub struct Window(pub Object);
pub struct SharedQueue(pub Object);

pub struct Region {
    pub object: Object,
    local_key: u32,
    remote_key: u32,
}

pub fn create_zone(session: &Arc<Session>) -> Result<Arc<dyn provider::Zone>> {
    let state = session.lock()?;
    // SAFETY: the adapter is live, and the new handle has this one owner.
    unsafe {
        let zone = create(|zone| call!(state.ia.table, pz_create_func(state.ia.handle.0, zone)))?;
        let free: Free = |_, state, zone| call!(state.ia.table, pz_free_func(zone.0));
        Ok(Arc::new(Zone(Arc::new(Object::new(session, ObjectKind::Zone, zone, free)))))
    }
}

pub fn privileges(session: &Session, access: Access) -> DAT_MEM_PRIV_FLAGS {
    // The atomic right is an extension's, which other libraries refuse.
    let atomic =
        if session.attributes.abilities.contains(Abilities::ATOMICS) { DAT_IB_MEM_PRIV_REMOTE_ATOMIC } else { 0 };
    let rights = [
        (Access::LOCAL_WRITE, DAT_MEM_PRIV_LOCAL_WRITE_FLAG),
        (Access::REMOTE_WRITE, DAT_MEM_PRIV_REMOTE_WRITE_FLAG),
        (Access::REMOTE_READ, DAT_MEM_PRIV_REMOTE_READ_FLAG),
        (Access::REMOTE_ATOMIC, atomic),
    ];
    rights.iter().filter(|(right, _)| access.contains(*right)).fold(0, |all, (_, flag)| all | flag)
}

impl provider::Zone for Zone {
    unsafe fn register(&self, address: *mut u8, len: usize, access: Access) -> Result<Arc<dyn provider::Region>> {
        let (state, zone) = self.0.lock()?;
        let (mut local_key, mut remote_key) = (0, 0);
        let asked = (address.expose_provenance() as u64, len as u64);
        let mut granted = asked;
        // SAFETY: the zone is live, the caller vouches for the memory, and the new handle has this one owner.
        let object = unsafe {
            let region = create(|region| {
                call!(
                    state.ia.table,
                    lmr_create_func(
                        state.ia.handle.0,
                        DAT_MEM_TYPE_VIRTUAL,
                        DAT_REGION_DESCRIPTION { for_va: address.cast() },
                        asked.1,
                        zone.0,
                        DAT_MEM_PRIV_LOCAL_READ_FLAG | privileges(&self.0.session, access),
                        DAT_VA_TYPE_VA,
                        region,
                        &mut local_key,
                        &mut remote_key,
                        &mut granted.1,
                        &mut granted.0,
                    )
                )
            })?;
            let free: Free = |_, state, region| call!(state.ia.table, lmr_free_func(region.0));
            Object::new(&self.0.session, ObjectKind::Region, region, free).within(&self.0)
        };
        drop(state);
        // The standard lets a library round the range out, which would show a peer the memory on either side.
        if granted != asked && !(access - Access::LOCAL_WRITE).is_empty() {
            return Err(Error::Provider(format!(
                "the provider library would expose {} bytes at {:#x} in place of {len} at {address:p}; register whole pages",
                granted.1, granted.0
            )));
        }
        Ok(Arc::new(Region { object, local_key, remote_key }))
    }

    fn create_window(&self) -> Result<Arc<dyn provider::Window>> {
        let (state, zone) = self.0.lock()?;
        // SAFETY: the zone is live, and the new handle has this one owner.
        unsafe {
            let window = create(|window| call!(state.ia.table, rmr_create_func(zone.0, window)))?;
            let free: Free = |_, state, window| call!(state.ia.table, rmr_free_func(window.0));
            Ok(Arc::new(Window(Object::new(&self.0.session, ObjectKind::Window, window, free).within(&self.0))))
        }
    }

    fn create_srq(&self, depth: u32, max_segments: u32, sink: FaultSink) -> Result<Arc<dyn provider::Srq>> {
        let (mut state, zone) = self.0.lock()?;
        let mut shape = DAT_SRQ_ATTR {
            max_recv_dtos: depth as DAT_COUNT,
            max_recv_iov: max_segments as DAT_COUNT,
            low_watermark: 0,
        };
        // SAFETY: the zone is live, and the new handle has this one owner.
        unsafe {
            let queue =
                create(|queue| call!(state.ia.table, srq_create_func(state.ia.handle.0, zone.0, &mut shape, queue)))?;
            state.shared_queues.insert(queue, sink);
            let free: Free = |session, state, queue| {
                call!(state.ia.table, srq_free_func(queue.0))?;
                state.shared_queues.remove(&queue);
                crate::events::forget_freed(session, state);
                Ok(())
            };
            Ok(Arc::new(SharedQueue(
                Object::new(&self.0.session, ObjectKind::SharedRecvQueue, queue, free).within(&self.0),
            )))
        }
    }
}

impl provider::Region for Region {
    fn local_key(&self) -> u32 {
        self.local_key
    }

    fn remote_key(&self) -> u32 {
        self.remote_key
    }

    fn revoke(&self) -> Result<()> {
        self.object.free()
    }
}

impl provider::Window for Window {
    fn revoke(&self) -> Result<()> {
        self.0.free()
    }
}

impl provider::Srq for SharedQueue {
    unsafe fn post(&self, slot: u32, segments: &[Segment]) -> Result<()> {
        let ((state, queue), (count, local)) = (self.0.lock()?, lend(segments));
        // SAFETY: the queue is live, and the caller vouches for the segments, which are laid out as triplets.
        Ok(unsafe {
            call!(state.ia.table, srq_post_recv_func(queue.0, count, local, SHARED_RECEIVE | u64::from(slot)))
        }?)
    }

    fn resize(&self, depth: u32) -> Result<()> {
        let (state, queue) = self.0.lock()?;
        // SAFETY: the queue is live.
        Ok(unsafe { call!(state.ia.table, srq_resize_func(queue.0, depth as DAT_COUNT)) }?)
    }

    fn set_low_watermark(&self, mark: u32) -> Result<()> {
        let (state, queue) = self.0.lock()?;
        // SAFETY: the queue is live.
        match unsafe { call!(state.ia.table, srq_set_lw_func(queue.0, mark as DAT_COUNT)) } {
            // Watermarks are optional, and the core checks this one as it polls.
            Err(failure) if matches!(failure.kind(), DAT_NOT_IMPLEMENTED | DAT_MODEL_NOT_SUPPORTED) => Ok(()),
            status => Ok(status?),
        }
    }

    fn close(&self) -> Result<()> {
        self.0.free()
    }
}
