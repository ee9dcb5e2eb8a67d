//! The provider table. There is one for each adapter name, because registries read the name from it.

use std::collections::BTreeMap;
use std::ffi::{CStr, CString, c_char, c_int, c_void};
use std::sync::OnceLock;

use dat_abi::*;
use dat_core::{Adapter, AdapterOptions, OpenError};
use parking_lot::Mutex;

use crate::{calls, failure, short_cuts};

/// Opens the adapter of a name.
pub type Opener = fn(&str, &AdapterOptions) -> Result<Adapter, OpenError>;

static OPENER: OnceLock<Opener> = OnceLock::new();

/// Says how this library's tables open adapters. Only the first call counts.
pub fn serve(opener: Opener) {
    OPENER.get_or_init(|| opener);
}

pub(crate) fn open_adapter(name: &str, options: &AdapterOptions) -> Result<Adapter, OpenError> {
    match OPENER.get() {
        Some(open) => open(name, options),
        None => Err(OpenError::UnknownName { name: name.into(), near: Vec::new() }),
    }
}

/// The table that the handles of the adapter `name` point to. It lasts as long as the process, as stale handles do.
///
/// Every table's open function opens any name that the [`Opener`] knows.
pub fn provider_table(name: &CStr) -> &'static DAT_PROVIDER {
    Table::named(name).as_raw()
}

pub(crate) struct Table(DAT_PROVIDER);

// SAFETY: a table, and the name that it points to, never change and are never freed.
unsafe impl Sync for Table {}

impl Table {
    pub fn named(name: &CStr) -> &'static Self {
        static TABLES: Mutex<BTreeMap<CString, &'static Table>> = Mutex::new(BTreeMap::new());
        TABLES.lock().entry(name.into()).or_insert_with_key(|name| Box::leak(Box::new(Self(functions(name.as_ptr())))))
    }

    #[inline]
    pub fn as_raw(&self) -> &DAT_PROVIDER {
        &self.0
    }
}

/// The answer of a function's short cut, if it has one.
macro_rules! short_cut {
    (ep_post_send_func $arguments:tt) => { short_cuts::send $arguments };
    (ep_post_recv_func $arguments:tt) => { short_cuts::receive $arguments };
    (ep_post_rdma_write_func $arguments:tt) => { short_cuts::write $arguments };
    (ep_post_rdma_read_func $arguments:tt) => { short_cuts::read $arguments };
    (evd_dequeue_func $arguments:tt) => { short_cuts::dequeue $arguments };
    ($field:ident $arguments:tt) => { None };
}

macro_rules! entry_points {
    ($($field:ident $export:tt $kind:ident ($($argument:ident: $type:ty),*);)*) => {
        fn functions(device_name: *const c_char) -> DAT_PROVIDER {
            $(unsafe extern "C" fn $field($($argument: $type),*) -> DAT_RETURN {
                #[inline(never)]
                unsafe extern "C" fn in_general($($argument: $type),*) -> DAT_RETURN {
                    // SAFETY: a consumer passes what the standard asks for, which is what `calls` relies on.
                    failure::answer(stringify!($field), || unsafe { calls::$field($($argument),*) })
                }
                // SAFETY: as above.
                unsafe {
                    match failure::contain(#[inline(always)] || short_cut!($field($($argument),*))) {
                        Some(code) => code,
                        None => in_general($($argument),*),
                    }
                }
            })*
            DAT_PROVIDER { device_name, extension: std::ptr::null_mut(), $($field: Some($field)),* }
        }
    };
}

provider_functions!(entry_points);
