//! Posting work. These take no lock of their own, and allocate only to copy a misaligned list.

use std::borrow::Cow;

use dat_abi::*;
use dat_core::raw::Segment;
use dat_core::{Error, PostFlags, RemoteMemory, Work};

use crate::arguments::{array, null, to_count};
use crate::failure::{Failure, Result};
use crate::handle::{Kind, Ref, Unpinned};
use crate::objects::Ep;

const _: () = {
    use std::mem::offset_of;
    assert!(size_of::<Segment>() == size_of::<DAT_LMR_TRIPLET>());
    assert!(offset_of!(Segment, len) == offset_of!(DAT_LMR_TRIPLET, segment_length));
    assert!(offset_of!(Segment, key) == offset_of!(DAT_LMR_TRIPLET, lmr_context));
    assert!(PostFlags::SUPPRESS.bits() == DAT_COMPLETION_SUPPRESS_FLAG);
    assert!(PostFlags::SOLICITED.bits() == DAT_COMPLETION_SOLICITED_WAIT_FLAG);
    assert!(PostFlags::FENCE.bits() == DAT_COMPLETION_BARRIER_FENCE_FLAG);
};

#[inline(always)]
pub(super) fn post_flags(flags: DAT_COMPLETION_FLAGS) -> PostFlags {
    PostFlags::from_bits_retain(flags) & (PostFlags::SUPPRESS | PostFlags::SOLICITED | PostFlags::FENCE)
}

/// The segment list whose length is the argument at `position`.
#[inline(always)]
pub(super) unsafe fn segments<'a, T: Kind>(
    queue: &Ref<T>,
    count: DAT_COUNT,
    local: *const DAT_LMR_TRIPLET,
    position: u32,
) -> Result<Cow<'a, [Segment]>> {
    if !local.is_aligned() {
        // The core refuses too long a list unread, and the copy must not read it either.
        let limit = queue.instance().adapter.attributes().limits.max_segments;
        if count > to_count(limit) {
            return Err(Error::TooLarge { what: "the segment count", size: count as u64, limit: limit.into() }.into());
        }
    }
    // SAFETY: the contract, and the two types have one layout.
    unsafe { array(count, local.cast(), position) }
}

#[inline(always)]
pub unsafe fn remote_memory(remote: *const DAT_RMR_TRIPLET) -> Option<RemoteMemory> {
    // SAFETY: the contract.
    let triplet = unsafe { read_optional(remote) }?;
    Some(RemoteMemory {
        address: triplet.virtual_address,
        len: triplet.segment_length.into(),
        key: triplet.rmr_context,
    })
}

#[inline(always)]
pub(super) unsafe fn remote_argument(remote: *const DAT_RMR_TRIPLET, position: u32) -> Result<RemoteMemory> {
    // SAFETY: the contract.
    unsafe { remote_memory(remote) }.ok_or_else(|| null(position))
}

#[inline(always)]
pub(super) unsafe fn post(
    ep: &Ref<Ep>,
    work: &Work,
    local: &[Segment],
    cookie: DAT_CONTEXT,
    flags: DAT_COMPLETION_FLAGS,
) -> Result {
    // SAFETY: by the contract the segments are valid, and the standard has the consumer leave them alone.
    unsafe { ep.endpoint.post_raw(work, local, cookie, post_flags(flags)) }
        .map_err(|error| refused(ep, work, local, error))
}

/// Makes the usual post, of one aligned segment on a connected endpoint with room, with no pin. Otherwise it gives `None`.
#[inline(always)]
unsafe fn post_unpinned(
    ep: DAT_HANDLE,
    work: Option<Work>,
    local: &[Segment; 1],
    cookie: DAT_CONTEXT,
    flags: DAT_COMPLETION_FLAGS,
) -> Option<Result<(), Box<Error>>> {
    // SAFETY: as in `post`.
    unsafe {
        let doorbell = Unpinned::of(ep)?.doorbell();
        match &work {
            Some(work) => doorbell.post_raw(ep.addr() as u64, work, local, cookie, post_flags(flags)),
            None => doorbell.post_recv_raw(ep.addr() as u64, local, cookie),
        }
    }
}

/// It takes the means to make the work, so that the usual post need not put that in memory.
#[cold]
#[inline(never)]
#[expect(clippy::boxed_local, reason = "unboxing it would be inlined in the caller")]
unsafe fn refused_unpinned(
    ep: DAT_HANDLE,
    work: impl Fn() -> Result<Option<Work>>,
    local: &[Segment; 1],
    error: Box<Error>,
) -> Failure {
    // SAFETY: the contract.
    match (unsafe { Ref::<Ep>::get(ep) }, work()) {
        (Ok(ep), Ok(Some(work))) => refused(&ep, &work, local, *error),
        _ => (*error).into(),
    }
}

/// Posts a request, or a receive if `work` gives none.
#[inline(always)]
unsafe fn post_any(
    ep: DAT_HANDLE,
    work: impl Fn() -> Result<Option<Work>> + Copy,
    list: (DAT_COUNT, *const DAT_LMR_TRIPLET),
    cookie: DAT_CONTEXT,
    flags: DAT_COMPLETION_FLAGS,
) -> Result {
    #[cold]
    #[inline(never)]
    unsafe fn pinned(
        ep: DAT_HANDLE,
        work: impl Fn() -> Result<Option<Work>>,
        (count, local): (DAT_COUNT, *const DAT_LMR_TRIPLET),
        cookie: DAT_CONTEXT,
        flags: DAT_COMPLETION_FLAGS,
    ) -> Result {
        // SAFETY: as in `post`.
        unsafe {
            let ep = Ref::<Ep>::get(ep)?;
            match (work()?, segments(&ep, count, local, 2)?) {
                (Some(work), local) => post(&ep, &work, &local, cookie, flags),
                (None, local) => Ok(ep.endpoint.post_recv_raw(&local, cookie)?),
            }
        }
    }
    // SAFETY: the contract, and the two types of segment have one layout.
    unsafe {
        if let (1, local) = list
            && local.is_aligned()
            && let Some(local) = local.cast::<[Segment; 1]>().as_ref()
            && let Ok(made) = work()
            && let Some(result) = post_unpinned(ep, made, local, cookie, flags)
        {
            return result.map_err(|error| refused_unpinned(ep, work, local, error));
        }
        pinned(ep, work, list, cookie, flags)
    }
}

/// The standard has a code of its own for a message that is too long.
#[cold]
#[inline(never)]
fn refused(ep: &Ref<Ep>, work: &Work, local: &[Segment], error: Error) -> Failure {
    let limits = &ep.instance().adapter.attributes().limits;
    let longest = if matches!(work, Work::SendTo(_)) { limits.mtu } else { limits.max_message };
    // A list that is past its own limit may not be read.
    let is_too_long = |size| local.len() <= limits.max_segments as usize && size == Segment::total(local);
    match error {
        Error::TooLarge { size, .. } if size > longest.into() && is_too_long(size) => {
            Failure::new(DAT_LENGTH_ERROR, DAT_NO_SUBTYPE, error)
        }
        _ => error.into(),
    }
}

#[inline(always)]
pub unsafe fn ep_post_send_func(
    ep: DAT_HANDLE,
    count: DAT_COUNT,
    local: *mut DAT_LMR_TRIPLET,
    cookie: DAT_CONTEXT,
    flags: DAT_COMPLETION_FLAGS,
) -> Result {
    // SAFETY: the contract.
    unsafe { post_any(ep, || Ok(Some(Work::Send)), (count, local), cookie, flags) }
}

pub unsafe fn ep_post_send_with_invalidate_func(
    ep: DAT_HANDLE,
    count: DAT_COUNT,
    local: *mut DAT_LMR_TRIPLET,
    cookie: DAT_CONTEXT,
    flags: DAT_COMPLETION_FLAGS,
    invalidate: DAT_BOOLEAN,
    remote_key: u32,
) -> Result {
    let work = if invalidate == DAT_FALSE { Work::Send } else { Work::SendWithInvalidate(remote_key) };
    // SAFETY: the contract.
    unsafe { post_any(ep, || Ok(Some(work)), (count, local), cookie, flags) }
}

#[inline(always)]
pub unsafe fn ep_post_recv_func(
    ep: DAT_HANDLE,
    count: DAT_COUNT,
    local: *mut DAT_LMR_TRIPLET,
    cookie: DAT_CONTEXT,
    _flags: DAT_COMPLETION_FLAGS,
) -> Result {
    // SAFETY: the contract.
    unsafe { post_any(ep, || Ok(None), (count, local), cookie, 0) }
}

#[inline(always)]
pub unsafe fn ep_post_rdma_write_func(
    ep: DAT_HANDLE,
    count: DAT_COUNT,
    local: *mut DAT_LMR_TRIPLET,
    cookie: DAT_CONTEXT,
    remote: *const DAT_RMR_TRIPLET,
    flags: DAT_COMPLETION_FLAGS,
) -> Result {
    // SAFETY: the contract.
    unsafe { post_any(ep, move || Ok(Some(Work::Write(remote_argument(remote, 5)?))), (count, local), cookie, flags) }
}

#[inline(always)]
pub unsafe fn ep_post_rdma_read_func(
    ep: DAT_HANDLE,
    count: DAT_COUNT,
    local: *mut DAT_LMR_TRIPLET,
    cookie: DAT_CONTEXT,
    remote: *const DAT_RMR_TRIPLET,
    flags: DAT_COMPLETION_FLAGS,
) -> Result {
    // SAFETY: the contract.
    unsafe { post_any(ep, move || Ok(Some(Work::Read(remote_argument(remote, 5)?))), (count, local), cookie, flags) }
}

/// A read whose local side is named by a remote key. Transports want a local one, so it is looked up.
pub unsafe fn ep_post_rdma_read_to_rmr_func(
    ep: DAT_HANDLE,
    local: *const DAT_RMR_TRIPLET,
    cookie: DAT_CONTEXT,
    remote: *const DAT_RMR_TRIPLET,
    flags: DAT_COMPLETION_FLAGS,
) -> Result {
    // SAFETY: the contract.
    let (ep, sink, source) = unsafe { (Ref::<Ep>::get(ep)?, remote_argument(local, 2)?, remote_argument(remote, 4)?) };
    // The window is asked with the list unlocked, since a free may keep it waiting for a peer.
    let range = ep.instance().remote_keys.lock().get(&sink.key).cloned();
    let local_key = range.and_then(|range| {
        let inside = range.bytes.start <= sink.address && sink.address.saturating_add(sink.len) <= range.bytes.end;
        (inside && range.window.as_ref().is_none_or(|window| window.bound().is_some())).then_some(range.local_key)
    });
    let key = local_key.ok_or_else(|| {
        let cause = format_args!("no region or bound window with key {:#x} covers the range", sink.key);
        Failure::new(DAT_PROTECTION_VIOLATION, DAT_PROTECTION_WRITE, cause)
    })?;
    let segment = Segment { address: sink.address, len: sink.len as u32, key };
    // SAFETY: the contract.
    unsafe { post(&ep, &Work::Read(source), &[segment], cookie, flags) }
}
