//! What the handles of one open adapter share.

use std::cell::RefCell;
use std::collections::HashMap;

use dat_abi::DAT_HANDLE;
use dat_core::{Adapter, ObjectId, Window};
use locks::{Mutex, ReentrantMutex};

use crate::address::StableAddress;
use crate::attributes::NamedAttributes;
use crate::counters::Tally;
use crate::table::Table;
use crate::{export, handle};

pub struct Instance {
    pub adapter: Adapter,
    pub table: &'static Table,
    pub address: StableAddress,
    pub named: NamedAttributes,
    pub tally: Tally,
    pub handles: handle::LiveHandles,
    /// The context of each listener's handle. A request can arrive before its listener has one, so the lock is held
    /// meanwhile, during which an agent may run on the same thread.
    pub listeners: ReentrantMutex<RefCell<HashMap<ObjectId, u64>>>,
    /// What each remote key of this adapter stands for, because a read may name its local side by one.
    pub remote_keys: Mutex<HashMap<u32, KeyedRange>>,
}

#[derive(Clone)]
pub struct KeyedRange {
    pub bytes: std::ops::Range<u64>,
    pub local_key: u32,
    /// The window that has the key, unless a peer has invalidated it since.
    pub window: Option<Window>,
}

impl Instance {
    pub fn new(adapter: Adapter, table: &'static Table) -> Self {
        Self {
            address: StableAddress::new(adapter.address(), 0),
            named: NamedAttributes::new(adapter.attributes()),
            adapter,
            table,
            tally: Tally::default(),
            handles: Default::default(),
            listeners: Default::default(),
            remote_keys: Default::default(),
        }
    }

    /// The adapter's handle, as queries report it.
    pub fn ia_handle(&self) -> DAT_HANDLE {
        export::consumers_handle(handle::from_context(self.adapter.context()))
    }
}
