//! Shared receive queues.

use dat_abi::*;
use dat_core::{SharedRecvQueue, Zone};

use super::retire_if_freed;
use super::transfers::segments;
use crate::arguments::{Output, count, input, to_count};
use crate::failure::{Blame, Result};
use crate::handle::{Ref, from_context};
use crate::objects::Ia;

pub unsafe fn srq_create_func(ia: DAT_HANDLE, pz: DAT_HANDLE, attr: *mut DAT_SRQ_ATTR, srq: *mut DAT_HANDLE) -> Result {
    // SAFETY: the contract.
    let (ia, sizes, out) = unsafe { (Ref::<Ia>::get(ia)?, input(attr, 3)?, Output::new(srq, 4)?) };
    // SAFETY: the contract.
    let zone = unsafe { ia.instance().object::<Zone>(pz, DAT_INVALID_HANDLE_PZ) }?;
    if sizes.low_watermark != 0 {
        // A new queue is empty, so the event would come at once and say nothing.
        log::debug!("a new SRQ's low watermark is not armed; dat_srq_set_lw does that");
    }
    let queue =
        zone.create_shared_recv_queue(count(sizes.max_recv_dtos, 3)?, count(sizes.max_recv_iov, 3)?).blame(3)?;
    let srq = Ref::publish(ia.instance(), queue);
    srq.set_context(srq.context());
    out.set(srq.handle());
    Ok(())
}

#[inline(always)]
pub unsafe fn srq_post_recv_func(
    srq: DAT_HANDLE,
    count: DAT_COUNT,
    local: *mut DAT_LMR_TRIPLET,
    cookie: DAT_CONTEXT,
) -> Result {
    // SAFETY: by the contract the segments are valid, and the standard has the consumer leave them alone.
    unsafe {
        let srq = Ref::<SharedRecvQueue>::get(srq)?;
        srq.post_recv_raw(&segments(&srq, count, local, 2)?, cookie).map_err(Into::into)
    }
}

pub unsafe fn srq_query_func(srq: DAT_HANDLE, _mask: DAT_SRQ_PARAM_MASK, param: *mut DAT_SRQ_PARAM) -> Result {
    // SAFETY: the contract.
    let (srq, out) = unsafe { (Ref::<SharedRecvQueue>::get(srq)?, Output::new(param, 3)?) };
    let status = srq.status()?;
    out.set(DAT_SRQ_PARAM {
        ia_handle: srq.instance().ia_handle(),
        srq_state: if status.broken { DAT_SRQ_STATE_ERROR } else { DAT_SRQ_STATE_OPERATIONAL },
        pz_handle: from_context(status.zone.context()),
        max_recv_dtos: to_count(status.depth),
        max_recv_iov: to_count(status.max_segments),
        low_watermark: to_count(status.low_watermark),
        available_dto_count: DAT_VALUE_UNKNOWN,
        outstanding_dto_count: to_count(status.outstanding),
    });
    Ok(())
}

pub unsafe fn srq_resize_func(srq: DAT_HANDLE, depth: DAT_COUNT) -> Result {
    // SAFETY: the contract.
    unsafe { Ref::<SharedRecvQueue>::get(srq) }?.resize(count(depth, 2)?).blame(2)
}

pub unsafe fn srq_set_lw_func(srq: DAT_HANDLE, low_watermark: DAT_COUNT) -> Result {
    // SAFETY: the contract.
    unsafe { Ref::<SharedRecvQueue>::get(srq) }?.set_low_watermark(count(low_watermark, 2)?).blame(2)
}

pub unsafe fn srq_free_func(srq: DAT_HANDLE) -> Result {
    // SAFETY: the contract.
    let Some(srq) = unsafe { Ref::<SharedRecvQueue>::get_to_free(srq) }? else { return Ok(()) };
    retire_if_freed(&srq, srq.free())
}
