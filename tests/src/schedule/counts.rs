//! What a run really did.

use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;

macro_rules! counts {
    ($($name:ident: $label:literal,)+) => {
        #[derive(Clone, Copy)]
        pub(super) enum Count { $($name),+ }

        const LABELS: &[&str] = &[$($label),+];
    };
}

// Work is counted when it has succeeded and been checked.
counts! {
    SendEmpty: "sends of 0 B",
    Send24: "sends up to 24 B",
    Send112: "sends up to 112 B",
    SendShort: "sends under 16 KiB",
    SendLong: "sends up to 1 MiB",
    SendHuge: "sends over 1 MiB",
    Invalidate: "sends with invalidate",
    Write: "writes",
    WriteImmediate: "writes with immediate",
    Read: "reads",
    FetchAdd: "fetch-and-adds",
    CompareSwap: "compare-and-swaps",
    Bind: "binds",
    Gathered: "requests with a gather list",
    Fenced: "fenced requests",
    Suppressed: "suppressed requests",
    FromHeap: "requests on the heap",
    FromLibrary: "requests on library memory",
    Receive: "receives",
    SharedReceive: "shared receives",
    LateReceive: "receives posted after their message",
    MissingReceive: "messages that never had a receive",
    Flushed: "flushed operations",
    Failed: "failed operations",
    AfterRevocation: "requests refused under a revoked key",
    Quiet: "times quiet while the peer awaited work",
    Free: "frees",
    Drop: "drops",
    Unbind: "unbinds and rebinds",
    FreeLocal: "frees under posted work",
    Graceful: "graceful disconnects",
    Abrupt: "abrupt disconnects",
    RevokedWhileStopped: "revocations with a stopped peer",
    Stop: "stops",
    StopInLongPost: "stops inside a post of 16 KiB or more",
    Resume: "resumes",
    Kill: "kills",
    OnRing: "schedules with UDAPL_SHM_COPY=ring",
}

pub(super) struct Counts([AtomicU64; LABELS.len()]);

impl Counts {
    pub fn new() -> Self {
        Self(std::array::from_fn(|_| AtomicU64::new(0)))
    }

    pub fn add(&self, count: Count) {
        self.add_if(true, count);
    }

    pub fn add_if(&self, happened: bool, count: Count) {
        self.0[count as usize].fetch_add(happened.into(), Relaxed);
    }

    pub fn move_to(&self, total: &Self) {
        for (part, total) in self.0.iter().zip(&total.0) {
            total.fetch_add(part.swap(0, Relaxed), Relaxed);
        }
    }

    pub fn labelled(&self) -> impl Iterator<Item = (&'static str, u64)> {
        LABELS.iter().zip(&self.0).map(|(label, count)| (*label, count.load(Relaxed)))
    }
}
