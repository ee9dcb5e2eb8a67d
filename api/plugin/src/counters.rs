//! The counters extension. Those that nothing here measures read 0.

use std::ffi::CStr;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;

use dat_abi::*;
use dat_core::Op;
use locks::Mutex;

use crate::failure::{Failure, Result};
use crate::handle::Ref;
use crate::objects::{Ep, Evd, Ia};

/// Counts calls on the data path without a locked instruction, so threads that share an object may lose a few.
#[derive(Default)]
pub struct CallCount(AtomicU64);

impl CallCount {
    #[inline(always)]
    pub fn add(&self) {
        self.0.store(self.get().wrapping_add(1), Relaxed);
    }

    pub fn reset(&self) {
        self.0.store(0, Relaxed);
    }

    #[inline(always)]
    fn get(&self) -> u64 {
        self.0.load(Relaxed)
    }
}

/// An adapter's counters, up to the last that is kept.
#[derive(Default)]
pub struct Tally([AtomicU64; DCNT_IA_ASYNC_ERROR as usize + 1]);

impl Tally {
    pub fn add(&self, counter: DAT_IA_COUNTERS) {
        self.0[counter as usize].fetch_add(1, Relaxed);
    }

    pub fn created(&self, kind: DAT_HANDLE_TYPE) {
        Self::counters_of(kind).into_iter().for_each(|(created, _)| self.add(created));
    }

    pub fn freed(&self, kind: DAT_HANDLE_TYPE) {
        Self::counters_of(kind).into_iter().for_each(|(_, freed)| self.add(freed));
    }

    fn counters_of(kind: DAT_HANDLE_TYPE) -> Option<(DAT_IA_COUNTERS, DAT_IA_COUNTERS)> {
        Some(match kind {
            DAT_HANDLE_TYPE_PZ => (DCNT_IA_PZ_CREATE, DCNT_IA_PZ_FREE),
            DAT_HANDLE_TYPE_LMR => (DCNT_IA_LMR_CREATE, DCNT_IA_LMR_FREE),
            DAT_HANDLE_TYPE_RMR => (DCNT_IA_RMR_CREATE, DCNT_IA_RMR_FREE),
            DAT_HANDLE_TYPE_PSP => (DCNT_IA_PSP_CREATE, DCNT_IA_PSP_FREE),
            DAT_HANDLE_TYPE_RSP => (DCNT_IA_RSP_CREATE, DCNT_IA_RSP_FREE),
            DAT_HANDLE_TYPE_EVD => (DCNT_IA_EVD_CREATE, DCNT_IA_EVD_FREE),
            DAT_HANDLE_TYPE_EP => (DCNT_IA_EP_CREATE, DCNT_IA_EP_FREE),
            DAT_HANDLE_TYPE_SRQ => (DCNT_IA_SRQ_CREATE, DCNT_IA_SRQ_FREE),
            _ => return None,
        })
    }
}

/// The totals at each counter's last reset. The core's own only grow.
#[derive(Default)]
pub struct Baseline(Mutex<Vec<u64>>);

/// Counters of one object, since their last reset.
pub struct Reading {
    pub names: &'static [(u32, &'static CStr)],
    /// The number of the first.
    pub first: u32,
    pub values: Vec<u64>,
}

/// Reads one counter, or all of them if `which` is the last value of their enumeration.
///
/// # Safety
/// `object` is null, a small number or was once a handle.
pub unsafe fn read(object: DAT_HANDLE, which: u32, reset: bool) -> Result<Reading> {
    // SAFETY: the caller's promise.
    let (ia, ep, evd) = unsafe { (Ref::<Ia>::get(object), Ref::<Ep>::get(object), Ref::<Evd>::get(object)) };
    let (names, all, baseline, totals) = match (&ia, &ep, &evd) {
        (Ok(ia), ..) => (names::DAT_IA_COUNTERS, DCNT_IA_ALL_COUNTERS, &ia.baseline, of_ia(ia)),
        (_, Ok(ep), _) => (names::DAT_EP_COUNTERS, DCNT_EP_ALL_COUNTERS, &ep.baseline, of_ep(ep)),
        (.., Ok(evd)) => (names::DAT_EVD_COUNTERS, DCNT_EVD_ALL_COUNTERS, &evd.baseline, of_evd(evd)),
        _ => return Err(Failure::new(DAT_INVALID_HANDLE, DAT_INVALID_HANDLE1, "only an IA, EP or EVD has counters")),
    };
    if which > all {
        return Err(Failure::argument(3, format_args!("counters are numbered up to {all}, not {which}")));
    }
    let wanted = if which == all { 0..all } else { which..which + 1 };
    let mut baseline = baseline.0.lock();
    baseline.resize(all as usize, 0);
    let values = wanted.clone().map(|counter| {
        let total = totals.iter().find(|(known, _)| *known == counter).map_or(0, |(_, total)| *total);
        let base = &mut baseline[counter as usize];
        total.saturating_sub(if reset { std::mem::replace(base, total) } else { *base })
    });
    Ok(Reading { names, first: wanted.start, values: values.collect() })
}

fn of_ia(ia: &Ref<Ia>) -> Vec<(u32, u64)> {
    (0..).zip(ia.instance().tally.0.iter().map(|total| total.load(Relaxed))).collect()
}

fn of_ep(ep: &Ep) -> Vec<(u32, u64)> {
    let totals = ep.endpoint.counters();
    let receives = [Op::Receive, Op::DatagramReceive];
    let mut all = vec![
        (DCNT_EP_CONNECT, totals.established),
        (DCNT_EP_DISCONNECT, totals.ended),
        (DCNT_EP_POST_RECV, receives.map(|op| totals.posted(op)).iter().sum()),
        (DCNT_EP_POST_CMP_SWAP, totals.posted(Op::CompareSwap)),
        (DCNT_EP_POST_FETCH_ADD, totals.posted(Op::FetchAdd)),
    ];
    let requests = [
        (Op::Send, DCNT_EP_POST_SEND, DCNT_EP_POST_SEND_DATA),
        (Op::DatagramSend, DCNT_EP_POST_SEND_UD, DCNT_EP_POST_SEND_UD_DATA),
        (Op::Write, DCNT_EP_POST_WRITE, DCNT_EP_POST_WRITE_DATA),
        (Op::WriteWithImmediate, DCNT_EP_POST_WRITE_IMM, DCNT_EP_POST_WRITE_IMM_DATA),
        (Op::Read, DCNT_EP_POST_READ, DCNT_EP_POST_READ_DATA),
    ];
    all.extend(requests.iter().flat_map(|&(op, count, bytes)| [(count, totals.posted(op)), (bytes, totals.bytes(op))]));
    let arrivals = [
        (Op::Receive, DCNT_EP_RECV, DCNT_EP_RECV_DATA),
        (Op::DatagramReceive, DCNT_EP_RECV_UD, DCNT_EP_RECV_UD_DATA),
        (Op::ReceiveImmediate, DCNT_EP_RECV_RDMA_IMM, DCNT_EP_RECV_RDMA_IMM_DATA),
    ];
    all.extend(
        arrivals.iter().flat_map(|&(op, count, bytes)| [(count, totals.completed(op)), (bytes, totals.bytes(op))]),
    );
    all
}

fn of_evd(evd: &Ref<Evd>) -> Vec<(u32, u64)> {
    let (found, empty) = (evd.unpinned().fruitful_dequeues.get(), evd.unpinned().empty_dequeues.get());
    vec![
        (DCNT_EVD_WAIT, evd.waits.get()),
        (DCNT_EVD_WAIT_BLOCKED, evd.queue.counters().sleeps),
        (DCNT_EVD_DEQUEUE, found + empty),
        (DCNT_EVD_DEQUEUE_FOUND, found),
        (DCNT_EVD_DEQUEUE_NOT_FOUND, empty),
    ]
}
