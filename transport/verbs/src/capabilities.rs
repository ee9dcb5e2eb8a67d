//! What a device can really do, found by trying.
//!
//! `ibv_query_device` gives upper bounds that need not be reachable, and a kernel driver can announce a verb that its
//! library lacks.

use std::sync::Arc;

use dat_core::{Error, Result};
use ibverbs_sys::ibv_qp_state::{IBV_QPS_RTR, IBV_QPS_RTS};
use ibverbs_sys::*;

use crate::device::Device;
use crate::queue_pair::{SPARE_REQUESTS, step_mask};
use crate::raw::{Channel, Cq, Mw, Pd, Qp, QpParents, SharedQueue};

/// A device may count `max_qp_wr` in units of 64 bytes, as mlx5 does. No request takes more than this many.
const MOST_UNITS_IN_A_REQUEST: u32 = 16;

#[derive(Clone, Copy, Debug)]
pub(crate) struct Capabilities {
    /// These two can be had together.
    pub max_depth: u32,
    pub max_segments: u32,
    /// `DAPL_MAX_INLINE`, lowered to what the smallest queue pair takes.
    pub max_inline: u32,
    pub has_windows: bool,
    pub has_shared_receives: bool,
    pub orders_writes: bool,
}

impl Capabilities {
    /// What the device says.
    pub fn announced(limits: &ibv_device_attr, max_depth: u32, max_inline: u32) -> Self {
        let type_2 = IBV_DEVICE_MEM_WINDOW_TYPE_2A | IBV_DEVICE_MEM_WINDOW_TYPE_2B;
        // A queue whose completions would not fit the largest completion queue could overrun it.
        let depth = (limits.max_qp_wr.min(limits.max_cqe).max(0) as u32).saturating_sub(SPARE_REQUESTS);
        Self {
            max_depth: depth.min(max_depth),
            max_segments: limits.max_sge.max(0) as u32,
            max_inline,
            has_windows: limits.device_cap_flags & type_2 != 0 && limits.max_mw > 0,
            has_shared_receives: limits.max_srq > 0,
            orders_writes: false,
        }
    }

    /// Lowers what was announced to what works. A trial that runs into a limit of the process says nothing about the
    /// device, and ends them. The consumer's own call will then name that limit.
    pub fn confirm(&mut self, device: &Arc<Device>) -> Result<()> {
        let pd = Pd::new(device)?;
        let cq = Arc::new(Cq::new(&Channel::new(device)?, 1, 0)?);
        let parents = QpParents { pd: pd.clone(), send_cq: cq.clone(), recv_cq: cq, shared: None };
        self.has_windows = self.has_windows && works(Mw::vacant(&pd).allocated())?;
        self.has_shared_receives = self.has_shared_receives && works(SharedQueue::new(&pd, 1, 1, 0))?;

        let sizes = |depth, segments, max_inline_data| ibv_qp_cap {
            max_send_wr: depth,
            max_recv_wr: depth,
            max_send_sge: segments,
            max_recv_sge: segments,
            max_inline_data,
        };
        let smallest = Qp::with_most_inline(&parents, false, sizes(1, 1, self.max_inline))?;
        if smallest.max_inline < self.max_inline {
            let (name, wanted, inline) = (device.name(), self.max_inline, smallest.max_inline);
            log::info!("{name} cannot inline {wanted} bytes (DAPL_MAX_INLINE); using {inline}");
            self.max_inline = inline;
        }
        self.orders_writes = orders_writes(device, &smallest);

        let fits = |depth, segments| works(Qp::new(&parents, false, sizes(depth, segments, 0)));
        while self.max_segments > 1 && !fits(1, self.max_segments)? {
            self.max_segments -= 1;
        }
        // A deep queue takes time to make, so one that is sure to fit is not tried.
        let sure = device.limits.max_qp_wr as u32 / MOST_UNITS_IN_A_REQUEST;
        let mut depth = self.max_depth + SPARE_REQUESTS;
        while depth > sure.max(2 * SPARE_REQUESTS) && !fits(depth, self.max_segments)? {
            depth /= 2;
            self.max_depth = depth - SPARE_REQUESTS;
        }
        Ok(())
    }
}

fn works<T>(trial: Result<T>) -> Result<bool> {
    match trial {
        Err(error @ Error::LockedMemory { .. }) => Err(error),
        other => Ok(other.is_ok()),
    }
}

/// Only a queue pair that is ready to send can be asked, so this one is connected to itself. On iWARP that would take
/// a connection manager.
fn orders_writes(device: &Device, qp: &Qp) -> bool {
    let connect = || {
        let own = (0..=u8::MAX).find_map(|index| device.gid(index))?;
        let grh = ibv_global_route {
            dgid: ibv_gid { raw: own.gid },
            sgid_index: own.index,
            hop_limit: 1,
            ..Default::default()
        };
        let port = device.port();
        let attributes = ibv_qp_attr {
            ah_attr: ibv_ah_attr { grh, dlid: port.lid, is_global: 1, port_num: port.number, ..Default::default() },
            dest_qp_num: qp.number,
            path_mtu: port.mtu.code().into(),
            ..Default::default()
        };
        let enter = |qp_state| qp.modify(ibv_qp_attr { qp_state, ..attributes }, step_mask(qp_state)).ok();
        enter(IBV_QPS_RTR).and_then(|()| enter(IBV_QPS_RTS))
    };
    !device.is_iwarp() && !device.quirks.hides_ordered_writes && connect().is_some() && qp.places_writes_in_order()
}
