//! A plug-in's dealings with the registry that loads it.

use std::collections::BTreeMap;
use std::ffi::{CStr, CString, c_char, c_void};
use std::panic::catch_unwind;
use std::sync::OnceLock;

use dat_abi::*;
use dat_core::provider::OpenFn;
use dat_core::provider::fork::Inherited;
use dat_core::{Adapter, AdapterOptions, OpenError};

use crate::{provider_table, serve, start_log};

/// Makes this crate, a `cdylib`, a provider library for any `libdat2`.
///
/// The argument is the provider's [`OpenFn`], which is given the parameters of the dat.conf entry.
///
/// ```
/// use dat_core::OpenError;
/// use dat_core::provider::{Host, Ia};
///
/// fn open(parameters: &str, host: Host) -> Result<Box<dyn Ia>, OpenError> {
///     // Open the device that `parameters` names.
/// #   let _ = host;
///     Err(OpenError::NoSuchDevice { device: parameters.into(), present: Vec::new() })
/// }
///
/// udapl_plugin::export_provider!(open);
/// ```
#[macro_export]
macro_rules! export_provider {
    ($open:expr) => {
        const _: () = {
            #[unsafe(no_mangle)]
            unsafe extern "C" fn dat_provider_init(
                info: *const $crate::__private::DAT_PROVIDER_INFO,
                parameters: *const ::std::ffi::c_char,
            ) {
                let open = $open;
                // SAFETY: a registry passes its entry's description and parameters.
                unsafe { $crate::__private::provider_init(info, parameters, open) }
            }

            #[unsafe(no_mangle)]
            unsafe extern "C" fn dat_provider_fini(info: *const $crate::__private::DAT_PROVIDER_INFO) {
                // SAFETY: a registry passes its entry's description.
                unsafe { $crate::__private::provider_fini(info) }
            }
        };
    };
}

type ChangeProvider = unsafe extern "C" fn(*const DAT_PROVIDER, *const DAT_PROVIDER_INFO) -> DAT_RETURN;
type MapHandle = unsafe extern "C" fn(DAT_HANDLE, *mut DAT_HANDLE) -> DAT_RETURN;

#[derive(Clone)]
struct Entry {
    open: OpenFn,
    parameters: String,
    thread_safe: bool,
}

static ENTRIES: Inherited<BTreeMap<String, Entry>> = Inherited::new(BTreeMap::new());
/// Unset in `libdat2` itself, whose consumers hold the adapter's own handle.
static MAP_HANDLE: OnceLock<MapHandle> = OnceLock::new();

/// # Safety
/// `info` describes an entry, and `parameters` is null or a string.
pub unsafe fn provider_init(info: *const DAT_PROVIDER_INFO, parameters: *const c_char, open: OpenFn) {
    // A registry learns of any failure by not being given a table.
    let _ = catch_unwind(|| {
        stay_loaded();
        start_log();
        // SAFETY: the caller's promise.
        let Some((given, name)) = (unsafe { described(info) }) else { return };
        if given.dapl_version_major != DAT_VERSION_MAJOR {
            return log::error!(
                "{name:?} is an entry for DAT {}, and this provider is for 2",
                given.dapl_version_major
            );
        }
        // SAFETY: the caller's promise.
        let parameters = if parameters.is_null() { c"" } else { unsafe { CStr::from_ptr(parameters) } };
        let parameters = parameters.to_string_lossy().trim().into();
        serve(open_entry);
        if let Some(function) = registry_function(c"dats_get_ia_handle") {
            // SAFETY: this is the function's type in every registry.
            MAP_HANDLE.get_or_init(|| unsafe { std::mem::transmute::<*mut c_void, MapHandle>(function) });
        }
        let entry = Entry { open, parameters, thread_safe: given.is_thread_safe != DAT_FALSE };
        ENTRIES.lock().insert(name.to_string_lossy().into(), entry);
        tell_registry(c"dat_registry_add_provider", &name, info);
    });
}

/// # Safety
/// `info` describes an entry.
pub unsafe fn provider_fini(info: *const DAT_PROVIDER_INFO) {
    let _ = catch_unwind(|| {
        // SAFETY: the caller's promise.
        if let Some((_, name)) = unsafe { described(info) } {
            tell_registry(c"dat_registry_remove_provider", &name, info);
        }
    });
}

/// # Safety
/// `info` is null or can be read.
unsafe fn described(info: *const DAT_PROVIDER_INFO) -> Option<(DAT_PROVIDER_INFO, CString)> {
    // SAFETY: the caller's promise.
    let info = unsafe { read_optional(info) }?;
    Some((info, info.name()?.into()))
}

fn open_entry(name: &str, options: &AdapterOptions) -> Result<Adapter, OpenError> {
    let entry = ENTRIES.lock().get(name).cloned();
    let entry = entry.ok_or_else(|| OpenError::UnknownName { name: name.into(), near: Vec::new() })?;
    Adapter::from_provider(name, options, |host| (entry.open)(&entry.parameters, host))
}

fn tell_registry(call: &CStr, name: &CStr, info: *const DAT_PROVIDER_INFO) {
    let Some(function) = registry_function(call) else {
        return log::error!("cannot register {name:?}: no loaded library has {call:?}");
    };
    // SAFETY: both of the registry's calls have this type, and the table is never freed.
    let code = unsafe { std::mem::transmute::<*mut c_void, ChangeProvider>(function)(provider_table(name), info) };
    if code != DAT_SUCCESS {
        log::error!("{call:?} for {name:?} returned {code:#x}");
    }
}

/// Finds a function of the registry, which its program may have loaded privately.
fn registry_function(name: &CStr) -> Option<*mut c_void> {
    // SAFETY: the names are strings, and `RTLD_NOLOAD` runs no library's code. The reference to the registry is
    // never given up, so the function stays valid.
    unsafe {
        let mut function = libc::dlsym(libc::RTLD_DEFAULT, name.as_ptr());
        if function.is_null() {
            let registry = libc::dlopen(c"libdat2.so.2".as_ptr(), libc::RTLD_LAZY | libc::RTLD_NOLOAD);
            if !registry.is_null() {
                function = libc::dlsym(registry, name.as_ptr());
            }
        }
        (!function.is_null()).then_some(function)
    }
}

/// A registry unloads a provider at the last close, but stale handles and threads that end still call this library.
fn stay_loaded() {
    // SAFETY: `dladdr` fills in the zeroed structure, and `RTLD_NOLOAD` only marks a library that is loaded.
    unsafe {
        let mut this: libc::Dl_info = std::mem::zeroed();
        if libc::dladdr(stay_loaded as *const c_void, &mut this) != 0 {
            libc::dlopen(this.dli_fname, libc::RTLD_LAZY | libc::RTLD_NOLOAD | libc::RTLD_NODELETE);
        }
    }
}

/// The handle by which the consumer knows an adapter. The original registry hands out small numbers instead of ours.
pub fn consumers_handle(ia: DAT_HANDLE) -> DAT_HANDLE {
    let mut mapped = ia;
    match MAP_HANDLE.get() {
        // SAFETY: the registry only compares `ia`, and writes one handle.
        Some(map) if unsafe { map(ia, &mut mapped) } == DAT_SUCCESS => mapped,
        _ => ia,
    }
}

/// Every adapter is thread-safe. But at close the original registry finds its entry by what the adapter reports, so a
/// plug-in has to repeat what the entry says.
pub fn reports_thread_safety(name: &str) -> bool {
    ENTRIES.lock().get(name).is_none_or(|entry| entry.thread_safe)
}
