//! The commonest cases of the posts and of dequeuing. Each returns what the body in `calls` would, or `None` having
//! changed nothing, so no error is prepared for here.
//!
//! # Safety
//!
//! They rest on the same contract as `calls`.

use dat_abi::*;
use dat_core::raw::{NextPlain, PlainPost, Segment};

use crate::arguments::Output;
use crate::calls::remote_memory;
use crate::events;
use crate::handle::Ref;
use crate::objects::{Ep, Evd};

#[inline(always)]
unsafe fn post(
    ep: DAT_HANDLE,
    post: PlainPost,
    count: DAT_COUNT,
    local: *mut DAT_LMR_TRIPLET,
    cookie: DAT_CONTEXT,
    flags: DAT_COMPLETION_FLAGS,
) -> Option<DAT_RETURN> {
    if count != 1 || flags != 0 || !local.is_aligned() {
        return None;
    }
    // SAFETY: the contract, and a triplet is laid out as a segment is.
    unsafe {
        let segment = local.cast::<Segment>().as_ref()?;
        Ref::<Ep>::find(ep)?.endpoint.post_plain(post, segment, cookie).then_some(DAT_SUCCESS)
    }
}

#[inline(always)]
pub unsafe fn send(
    ep: DAT_HANDLE,
    count: DAT_COUNT,
    local: *mut DAT_LMR_TRIPLET,
    cookie: DAT_CONTEXT,
    flags: DAT_COMPLETION_FLAGS,
) -> Option<DAT_RETURN> {
    // SAFETY: the contract.
    unsafe { post(ep, PlainPost::Send, count, local, cookie, flags) }
}

#[inline(always)]
pub unsafe fn receive(
    ep: DAT_HANDLE,
    count: DAT_COUNT,
    local: *mut DAT_LMR_TRIPLET,
    cookie: DAT_CONTEXT,
    flags: DAT_COMPLETION_FLAGS,
) -> Option<DAT_RETURN> {
    // SAFETY: the contract.
    unsafe { post(ep, PlainPost::Receive, count, local, cookie, flags) }
}

#[inline(always)]
pub unsafe fn write(
    ep: DAT_HANDLE,
    count: DAT_COUNT,
    local: *mut DAT_LMR_TRIPLET,
    cookie: DAT_CONTEXT,
    remote: *const DAT_RMR_TRIPLET,
    flags: DAT_COMPLETION_FLAGS,
) -> Option<DAT_RETURN> {
    // SAFETY: the contract.
    unsafe { post(ep, PlainPost::Write(remote_memory(remote)?), count, local, cookie, flags) }
}

#[inline(always)]
pub unsafe fn read(
    ep: DAT_HANDLE,
    count: DAT_COUNT,
    local: *mut DAT_LMR_TRIPLET,
    cookie: DAT_CONTEXT,
    remote: *const DAT_RMR_TRIPLET,
    flags: DAT_COMPLETION_FLAGS,
) -> Option<DAT_RETURN> {
    // SAFETY: the contract.
    unsafe { post(ep, PlainPost::Read(remote_memory(remote)?), count, local, cookie, flags) }
}

#[inline(always)]
pub unsafe fn dequeue(evd: DAT_HANDLE, event: *mut DAT_EVENT) -> Option<DAT_RETURN> {
    // SAFETY: the contract.
    let (evd, out) = unsafe { (Ref::<Evd>::find(evd)?, Output::unless_null(event)?) };
    match evd.queue.next_plain(true) {
        NextPlain::Completion(done) => {
            evd.fruitful_dequeues.add();
            events::deliver_plain(&evd, &done, &out);
            Some(DAT_SUCCESS)
        }
        NextPlain::Nothing => Some(evd.found_empty()),
        NextPlain::Other => None,
    }
}
