//! The provider table. There is one for each adapter name, because registries read the name from it.

use std::collections::BTreeMap;
use std::ffi::{CStr, CString, c_char, c_int, c_void};
use std::sync::OnceLock;

use dat_abi::*;
use dat_core::provider::fork::Inherited;
use dat_core::{Adapter, AdapterOptions, OpenError};

use crate::{calls, failure};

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
        static TABLES: Inherited<BTreeMap<CString, &'static Table>> = Inherited::new(BTreeMap::new());
        TABLES.lock().entry(name.into()).or_insert_with_key(|name| Box::leak(Box::new(Self(functions(name.as_ptr())))))
    }

    #[inline]
    pub fn as_raw(&self) -> &DAT_PROVIDER {
        &self.0
    }
}

macro_rules! entry_points {
    ($($field:ident $export:tt $kind:ident ($($argument:ident: $type:ty),*);)*) => {
        fn functions(device_name: *const c_char) -> DAT_PROVIDER {
            $(unsafe extern "C" fn $field($($argument: $type),*) -> DAT_RETURN {
                // SAFETY: a consumer passes what the standard asks for, which is what `calls` relies on.
                failure::answer(stringify!($field), #[inline(always)] || unsafe { calls::$field($($argument),*) })
            })*
            DAT_PROVIDER { device_name, extension: std::ptr::null_mut(), $($field: Some($field)),* }
        }
    };
}

provider_functions!(entry_points);
