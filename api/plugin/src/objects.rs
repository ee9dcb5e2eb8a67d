//! What a handle names: the core's object, and whatever C is given pointers to or asks to have back.

use std::cell::UnsafeCell;
use std::collections::HashMap;
use std::ffi::{c_int, c_void};
use std::sync::atomic::AtomicUsize;

use dat_abi::*;
use dat_core::raw::Region;
use dat_core::{ConnRequest, Endpoint, EpState, EventQueue, Listener, Notifier, SharedRecvQueue, Window, Zone};
use locks::Mutex;

use crate::address::StableAddress;
use crate::counters::{Baseline, CallCount};
use crate::handle::Kind;

/// The originals pad private data, so consumers read a structure of their own size whatever was sent.
const PADDED_DATA: usize = 256;

macro_rules! kinds {
    ($($type:ident: $handle_type:ident, $invalid:ident, $name:literal;)*) => {
        $(impl Kind for $type {
            const TYPE: DAT_HANDLE_TYPE = $handle_type;
            const INVALID: DAT_RETURN_SUBTYPE = $invalid;
            const NAME: &'static str = $name;
        })*
    };
}

kinds! {
    Ia: DAT_HANDLE_TYPE_IA, DAT_INVALID_HANDLE_IA, "IA";
    Zone: DAT_HANDLE_TYPE_PZ, DAT_INVALID_HANDLE_PZ, "PZ";
    Lmr: DAT_HANDLE_TYPE_LMR, DAT_INVALID_HANDLE_LMR, "LMR";
    Rmr: DAT_HANDLE_TYPE_RMR, DAT_INVALID_HANDLE_RMR, "RMR";
    Evd: DAT_HANDLE_TYPE_EVD, DAT_INVALID_HANDLE1, "EVD";
    Cno: DAT_HANDLE_TYPE_CNO, DAT_INVALID_HANDLE_CNO, "CNO";
    Ep: DAT_HANDLE_TYPE_EP, DAT_INVALID_HANDLE_EP, "EP";
    SharedRecvQueue: DAT_HANDLE_TYPE_SRQ, DAT_INVALID_HANDLE_SRQ, "SRQ";
    Psp: DAT_HANDLE_TYPE_PSP, DAT_INVALID_HANDLE_PSP, "PSP";
    Rsp: DAT_HANDLE_TYPE_RSP, DAT_INVALID_HANDLE_RSP, "RSP";
    Csp: DAT_HANDLE_TYPE_CSP, DAT_INVALID_HANDLE_CSP, "CSP";
    Cr: DAT_HANDLE_TYPE_CR, DAT_INVALID_HANDLE_CR, "CR";
}

/// A C structure that is kept only to be handed back.
#[derive(Clone, Copy, Default)]
pub struct Echo<T>(pub T);

// SAFETY: the pointers in it are copied and never followed.
unsafe impl<T: Copy> Send for Echo<T> {}
// SAFETY: as for `Send`.
unsafe impl<T: Copy> Sync for Echo<T> {}

/// Private data that the consumer is given a pointer to, and may edit. It is aligned for any C structure of words.
#[derive(Default)]
pub struct StableData(Box<[UnsafeCell<u64>]>);

// SAFETY: through a shared reference, Rust only hands out the pointer.
unsafe impl Sync for StableData {}

impl StableData {
    pub fn new(data: &[u8]) -> Self {
        let mut stable = Self::default();
        stable.fill(data);
        stable
    }

    /// Replaces the contents, in place if they fit, so that an earlier pointer stays valid.
    pub fn fill(&mut self, data: &[u8]) {
        let words = data.len().max(PADDED_DATA).div_ceil(8);
        if self.0.len() < words {
            self.0 = (0..words).map(|_| UnsafeCell::new(0)).collect();
        }
        let mut chunks = data.chunks(8);
        for word in &mut self.0 {
            let (mut bytes, chunk) = ([0; 8], chunks.next().unwrap_or_default());
            bytes[..chunk.len()].copy_from_slice(chunk);
            *word.get_mut() = u64::from_ne_bytes(bytes);
        }
    }

    pub fn as_ptr(&self) -> *mut c_void {
        UnsafeCell::raw_get(self.0.as_ptr()).cast()
    }
}

pub struct Ia {
    /// The context of its asynchronous EVD's handle.
    pub async_evd: u64,
    pub baseline: Baseline,
}

pub struct Lmr {
    pub region: Region,
    pub kind: DAT_MEM_TYPE,
    pub description: Echo<DAT_REGION_DESCRIPTION>,
    pub privileges: DAT_MEM_PRIV_FLAGS,
}

pub struct Rmr {
    pub window: Window,
    pub latest: Mutex<LatestBind>,
}

#[derive(Clone, Copy, Default)]
pub struct LatestBind {
    pub remote_key: Option<u32>,
    pub local_key: u32,
    pub privileges: DAT_MEM_PRIV_FLAGS,
}

pub struct Evd {
    pub queue: EventQueue,
    pub flags: DAT_EVD_FLAGS,
    /// The open adapters whose asynchronous EVD it is.
    pub adapters: AtomicUsize,
    pub waits: CallCount,
    pub baseline: Baseline,
}

impl Evd {
    pub fn new(queue: EventQueue, flags: DAT_EVD_FLAGS) -> Self {
        let (adapters, waits, baseline) = Default::default();
        Self { queue, flags, adapters, waits, baseline }
    }

    /// What a dequeue that finds nothing returns.
    #[inline(always)]
    pub fn empty_code(&self) -> DAT_RETURN {
        // The original leaves the error bit off for transfers alone, and programs compare the whole code.
        let bare = self.flags & (DAT_EVD_DTO_FLAG | DAT_EVD_RMR_BIND_FLAG) != 0;
        if bare { DAT_QUEUE_EMPTY } else { dat_error(DAT_QUEUE_EMPTY, DAT_NO_SUBTYPE) }
    }
}

pub struct Cno {
    pub notifier: Notifier,
    pub descriptor: Option<c_int>,
    pub agent: Mutex<Echo<DAT_OS_WAIT_PROXY_AGENT>>,
}

pub struct Ep {
    pub endpoint: Endpoint,
    pub details: Mutex<EpDetails>,
    pub baseline: Baseline,
}

#[derive(Default)]
pub struct EpDetails {
    pub attributes: Echo<DAT_EP_ATTR>,
    pub peer: StableAddress,
    /// The private data of its latest connection event.
    pub data: StableData,
    /// That of each peer that a datagram endpoint has resolved, by its address, until the consumer frees the record.
    pub links: HashMap<u64, StableData>,
}

pub struct Psp {
    pub listener: Listener,
    pub flags: DAT_PSP_FLAGS,
}

pub struct Rsp {
    pub listener: Listener,
    /// The context of its endpoint's handle.
    pub ep: u64,
}

pub struct Csp {
    pub listener: Listener,
    pub comm: Mutex<DAT_COMM>,
    pub address: StableAddress,
}

pub struct Cr {
    pub request: ConnRequest,
    pub address: StableAddress,
    pub data: StableData,
    /// The endpoint that came with it, and whether that was made for it and so ends with it unless it accepts.
    pub endpoint: Option<(Endpoint, bool)>,
}

pub fn ep_state(state: EpState) -> DAT_EP_STATE {
    match state {
        EpState::Unconnected => DAT_EP_STATE_UNCONNECTED,
        EpState::Reserved => DAT_EP_STATE_RESERVED,
        EpState::PassivePending => DAT_EP_STATE_PASSIVE_CONNECTION_PENDING,
        EpState::TentativePending => DAT_EP_STATE_TENTATIVE_CONNECTION_PENDING,
        EpState::ActivePending => DAT_EP_STATE_ACTIVE_CONNECTION_PENDING,
        EpState::CompletionPending => DAT_EP_STATE_COMPLETION_PENDING,
        EpState::Connected => DAT_EP_STATE_CONNECTED,
        EpState::DisconnectPending => DAT_EP_STATE_DISCONNECT_PENDING,
        _ => DAT_EP_STATE_DISCONNECTED,
    }
}
