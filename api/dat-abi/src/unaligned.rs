//! Reading through pointers that C passes, which need not be aligned.

/// The value at `pointer`, unless that is null.
///
/// # Safety
/// `pointer` is null or can be read.
#[inline(always)]
pub unsafe fn read_optional<T: Copy>(pointer: *const T) -> Option<T> {
    // SAFETY: the caller's promise.
    (!pointer.is_null()).then(|| unsafe { pointer.read_unaligned() })
}

/// A copy of the `count` values from `first`.
///
/// # Safety
/// They can be read.
#[inline(never)]
pub unsafe fn read_list<T: Copy>(first: *const T, count: usize) -> Vec<T> {
    // SAFETY: the caller's promise.
    (0..count).map(|index| unsafe { first.add(index).read_unaligned() }).collect()
}
