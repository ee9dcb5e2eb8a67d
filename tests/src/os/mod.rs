//! What the kit needs of the operating system. Where a system lacks a fault or a measure, the call skips the case.

#[cfg_attr(windows, path = "windows.rs")]
#[cfg_attr(not(windows), path = "linux.rs")]
mod system;

pub(crate) use system::*;

/// What a process holds.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Holdings {
    /// On Windows, handles.
    pub descriptors: usize,
    pub threads: usize,
    /// Shared memory and device pages.
    pub shared_mappings: usize,
}

/// A limit that a process can lower.
#[derive(Clone, Copy)]
pub(crate) enum Limit {
    Descriptors,
    AddressSpace,
    LockedMemory,
}
