//! Scatter and gather lists, in a form that every driver takes.

use std::borrow::Cow;
use std::ffi::c_int;
use std::ptr;

use dat_core::provider::Segment;
use ibverbs_sys::{ibv_recv_wr, ibv_sge};

const _: () = {
    use std::mem::offset_of;
    assert!(size_of::<Segment>() == size_of::<ibv_sge>());
    assert!(offset_of!(Segment, address) == offset_of!(ibv_sge, addr));
    assert!(offset_of!(Segment, len) == offset_of!(ibv_sge, length));
    assert!(offset_of!(Segment, key) == offset_of!(ibv_sge, lkey));
};

/// What the pointer of an empty list leads to, since erdma reads a read's first segment without counting them.
pub(crate) static NOTHING: [Segment; 1] = [Segment { address: 0, len: 0, key: 0 }];

/// InfiniBand devices read a segment's length of 0 as 2 GiB.
#[inline(always)]
pub(crate) fn has_empty(segments: &[Segment]) -> bool {
    match segments {
        [only] => only.len == 0,
        _ => segments.iter().any(|segment| segment.len == 0),
    }
}

pub(crate) fn without_empty(segments: &[Segment]) -> Cow<'_, [Segment]> {
    if !has_empty(segments) {
        return Cow::Borrowed(segments);
    }
    segments.iter().filter(|segment| segment.len > 0).copied().collect()
}

#[inline]
pub(crate) fn receive_request(id: u64, segments: &[Segment]) -> ibv_recv_wr {
    ibv_recv_wr {
        wr_id: id,
        next: ptr::null_mut(),
        sg_list: segments.as_ptr().cast_mut().cast(),
        num_sge: segments.len() as c_int,
    }
}

/// Has `post` post a receive, and returns its code.
#[inline]
pub(super) fn post_receive(segments: &[Segment], mut post: impl FnMut(&[Segment]) -> c_int) -> c_int {
    let segments = without_empty(segments);
    match post(&segments) {
        // siw refuses a receive with no segment, and takes an empty segment for what it is.
        code if code.abs() == libc::EINVAL && segments.is_empty() => post(&NOTHING),
        code => code,
    }
}
