//! The calls that find a provider by name.
//!
//! Names lead to the `udapl` registry, whose adapters all have our table. A program can also add a table of its own.

use std::collections::HashSet;
use std::ffi::{CStr, c_char};
use std::ptr;

use dat_abi::*;
use udapl::conf::{Api, DatConf, Entry};
use udapl::provider::fork::Inherited;

use crate::dispatch::{Table, not_a_handle, not_implemented, table_of};
use crate::refuse;

/// A table that the program added.
struct Added {
    info: DAT_PROVIDER_INFO,
    table: usize,
    /// Its open adapters. Unlike ours, they cannot be looked at once they are closed.
    open: Vec<usize>,
}

static ADDED: Inherited<Vec<Added>> = Inherited::new(Vec::new());

/// The table that opens every adapter of the `udapl` registry.
fn our_table() -> &'static Table {
    udapl_plugin::start_log();
    udapl_plugin::serve(udapl::open_with);
    udapl_plugin::classify_entries(entry_fault);
    // SAFETY: a `Table` has the same layout, and needs no alignment.
    unsafe { &*ptr::from_ref(udapl_plugin::provider_table(c"")).cast() }
}

fn entry_fault(name: &str) -> Option<(DAT_RETURN_TYPE, DAT_RETURN_SUBTYPE)> {
    Some(match DatConf::load().ok()?.passed_over(name)?.map(|entry| entry.api) {
        // It is marked nondefault.
        Ok(Api::USER_2_0) => (DAT_PROVIDER_NOT_FOUND, DAT_NO_SUBTYPE),
        Ok(Api { kernel: false, major: DAT_VERSION_MAJOR, .. }) => (DAT_PROVIDER_NOT_FOUND, DAT_MINOR_NOT_FOUND),
        Ok(_) => (DAT_PROVIDER_NOT_FOUND, DAT_MAJOR_NOT_FOUND),
        Err(_) => (DAT_INVALID_PARAMETER, DAT_NO_SUBTYPE),
    })
}

/// # Safety
/// `name` is null or a string.
unsafe fn added_table(name: *const c_char) -> Option<&'static Table> {
    // SAFETY: the caller's promise.
    let name = (!name.is_null()).then(|| unsafe { CStr::from_ptr(name) })?;
    let table = ADDED.lock().iter().find(|added| added.info.name() == Some(name))?.table;
    // SAFETY: a program keeps a table valid until it has removed it.
    unsafe { ptr::with_exposed_provenance::<Table>(table).as_ref() }
}

/// # Safety
/// `name` is null or a string.
pub unsafe fn table_for(name: *const c_char) -> &'static Table {
    // SAFETY: the caller's promise.
    unsafe { added_table(name) }.unwrap_or_else(our_table)
}

/// Every adapter here is thread-safe, so it suits a program that asks for either kind.
#[unsafe(no_mangle)]
unsafe extern "C" fn dat_ia_openv(
    name: *mut c_char,
    async_length: DAT_COUNT,
    async_evd: *mut DAT_HANDLE,
    ia: *mut DAT_HANDLE,
    major: u32,
    minor: u32,
    _thread_safe: DAT_BOOLEAN,
) -> DAT_RETURN {
    const CALL: &str = "dat_ia_open";
    if (major, minor) != (DAT_VERSION_MAJOR, DAT_VERSION_MINOR) {
        let subtype = if major == DAT_VERSION_MAJOR { DAT_MINOR_NOT_FOUND } else { DAT_MAJOR_NOT_FOUND };
        return refuse(CALL, DAT_PROVIDER_NOT_FOUND, subtype, format_args!("this is DAT 2.0, not {major}.{minor}"));
    }
    // SAFETY: the consumer passes a name, and room for two handles, which a successful open fills.
    unsafe {
        let table = table_for(name);
        let Some(open) = table.0.ia_open_func else { return not_implemented(CALL) };
        let code = open(name, async_length, async_evd, ia);
        if code == DAT_SUCCESS
            && let Some(added) = ADDED.lock().iter_mut().find(|added| added.table == ptr::from_ref(table).addr())
        {
            added.open.push(ia.read_unaligned().addr());
        }
        code
    }
}

#[unsafe(no_mangle)]
unsafe extern "C" fn dat_ia_close(ia: DAT_HANDLE, flags: DAT_CLOSE_FLAGS) -> DAT_RETURN {
    const CALL: &str = "dat_ia_close";
    // SAFETY: the consumer passes what was once a handle.
    let table = unsafe { table_of(ia) }.filter(|table| {
        let added = ADDED.lock();
        let mut owners = added.iter().filter(|added| added.table == ptr::from_ref(*table).addr()).peekable();
        owners.peek().is_none() || owners.any(|added| added.open.contains(&ia.addr()))
    });
    let Some(table) = table else { return not_a_handle(CALL, ia, DAT_INVALID_HANDLE_IA) };
    let Some(close) = table.0.ia_close_func else { return not_implemented(CALL) };
    // SAFETY: the handle is this table's.
    let code = unsafe { close(ia, flags) };
    if code == DAT_SUCCESS {
        ADDED.lock().iter_mut().for_each(|added| added.open.retain(|open| *open != ia.addr()));
    }
    code
}

/// The original gives consumers small numbers for adapters, and this maps them to the provider's objects and back.
/// Here the two are the same.
#[unsafe(no_mangle)]
unsafe extern "C" fn dats_get_ia_handle(handle: DAT_HANDLE, other: *mut DAT_HANDLE) -> DAT_RETURN {
    // SAFETY: the caller passes what was once a handle, and room for another.
    unsafe {
        if table_of(handle).is_none() || other.is_null() {
            return dat_error(DAT_INVALID_HANDLE, DAT_INVALID_HANDLE_IA);
        }
        other.write_unaligned(handle);
    }
    DAT_SUCCESS
}

/// A library that dat.conf names calls this too, while it is being loaded. Its table then goes to its loader.
#[unsafe(no_mangle)]
unsafe extern "C" fn dat_registry_add_provider(
    table: *const DAT_PROVIDER,
    info: *const DAT_PROVIDER_INFO,
) -> DAT_RETURN {
    const CALL: &str = "dat_registry_add_provider";
    // SAFETY: the caller passes a table and a description.
    if let Some(code) = unsafe { provider_loaded::claim_add(table, info) } {
        return code;
    }
    // SAFETY: the caller passes null or a description.
    let Some(info) = unsafe { read_optional(info) }.filter(|info| info.name().is_some() && !table.is_null()) else {
        return refuse(CALL, DAT_INVALID_PARAMETER, DAT_NO_SUBTYPE, "it needs a table, and a description with a name");
    };
    let mut added = ADDED.lock();
    if added.iter().any(|added| added.info.name() == info.name()) {
        return refuse(CALL, DAT_PROVIDER_ALREADY_REGISTERED, DAT_NO_SUBTYPE, "that name has a table");
    }
    added.push(Added { info, table: table.expose_provenance(), open: Vec::new() });
    DAT_SUCCESS
}

#[unsafe(no_mangle)]
unsafe extern "C" fn dat_registry_remove_provider(
    table: *const DAT_PROVIDER,
    info: *const DAT_PROVIDER_INFO,
) -> DAT_RETURN {
    const CALL: &str = "dat_registry_remove_provider";
    // SAFETY: the caller passes a table and a description.
    if let Some(code) = unsafe { provider_loaded::claim_remove(table, info) } {
        return code;
    }
    // SAFETY: the caller passes null or a description.
    let info = unsafe { read_optional(info) };
    let name = info.as_ref().and_then(DAT_PROVIDER_INFO::name);
    let mut added = ADDED.lock();
    match added.iter().position(|added| added.table == table.addr() && added.info.name() == name) {
        Some(index) if added[index].open.is_empty() => {
            added.remove(index);
            DAT_SUCCESS
        }
        Some(_) => refuse(CALL, DAT_PROVIDER_IN_USE, DAT_NO_SUBTYPE, "one of its adapters is open"),
        None => {
            refuse(CALL, DAT_PROVIDER_NOT_FOUND, DAT_NAME_NOT_REGISTERED, "that table was not added under that name")
        }
    }
}

/// The distinct entries of dat.conf, the tables that the program added, and the adapters that need no entry.
fn listed() -> Vec<DAT_PROVIDER_INFO> {
    udapl_plugin::start_log();
    let conf = DatConf::load().inspect_err(|error| log::warn!("{error}")).unwrap_or_default();
    let describe = |entry: &Entry| DAT_PROVIDER_INFO {
        ia_name: name_field(&entry.name),
        dapl_version_major: DAT_VERSION_MAJOR,
        dapl_version_minor: DAT_VERSION_MINOR,
        is_thread_safe: entry.thread_safe.into(),
    };
    let mut all: Vec<_> = conf.entries().map(describe).collect();
    all.extend(ADDED.lock().iter().map(|added| added.info));
    all.extend(unconfigured().iter().map(describe));
    let mut seen = HashSet::new();
    all.retain(|info| seen.insert(info.ia_name));
    all
}

/// MPI libraries open only names that are listed, and by default the first that works. So those that reach other
/// hosts come first, RDMA before TCP. Whoever names a file in `DAT_OVERRIDE` gets that file's list alone.
fn unconfigured() -> Vec<Entry> {
    if DatConf::override_path().is_some() {
        return Vec::new();
    }
    let mut entries = udapl::discover();
    entries.retain(|entry| entry.provider() != Some("mock"));
    entries.sort_by_key(|entry| (entry.parameters.is_empty(), entry.provider() == Some("tcp")));
    entries
}

#[unsafe(no_mangle)]
unsafe extern "C" fn dat_registry_list_providers(
    room: DAT_COUNT,
    count: *mut DAT_COUNT,
    list: *mut *mut DAT_PROVIDER_INFO,
) -> DAT_RETURN {
    let bad = |subtype, cause| refuse("dat_registry_list_providers", DAT_INVALID_PARAMETER, subtype, cause);
    if count.is_null() {
        return bad(DAT_INVALID_ARG2, "the count is null");
    }
    // SAFETY: the consumer passes room for a count.
    let report = |number| unsafe { count.write_unaligned(number) };
    let providers = listed();
    let total = DAT_COUNT::try_from(providers.len()).unwrap_or(DAT_COUNT::MAX);
    report(total);
    if room <= 0 {
        // This is how programs ask for the count.
        return dat_error(DAT_INVALID_PARAMETER, DAT_INVALID_ARG1);
    }
    for (index, provider) in providers.into_iter().enumerate().take(room as usize) {
        // SAFETY: the consumer passes null or `room` pointers, each null or to room for a description.
        unsafe {
            if list.is_null() || list.add(index).read_unaligned().is_null() {
                return bad(DAT_INVALID_ARG3, "the list, or a pointer in it, is null");
            }
            list.add(index).read_unaligned().write_unaligned(provider);
        }
    }
    report(room.min(total));
    DAT_SUCCESS
}

/// No adapter is a path of another.
#[unsafe(no_mangle)]
unsafe extern "C" fn dat_registry_providers_related(
    first: *mut c_char,
    second: *mut c_char,
    related: *mut DAT_HA_RELATIONSHIP,
) -> DAT_RETURN {
    const CALL: &str = "dat_registry_providers_related";
    if let Some((subtype, _)) =
        (DAT_INVALID_ARG1..).zip([first, second, related.cast()]).find(|(_, given)| given.is_null())
    {
        return refuse(CALL, DAT_INVALID_PARAMETER, subtype, "an argument is null");
    }
    let (listed, built_in) = (listed(), udapl::discover());
    // SAFETY: the consumer passes two strings.
    for name in [first, second].map(|name| unsafe { CStr::from_ptr(name) }) {
        if !listed.iter().any(|info| info.name() == Some(name))
            && !built_in.iter().any(|entry| entry.name.as_bytes() == name.to_bytes())
        {
            return refuse(
                CALL,
                DAT_PROVIDER_NOT_FOUND,
                DAT_NAME_NOT_REGISTERED,
                format_args!("no adapter is named {name:?}"),
            );
        }
    }
    // SAFETY: the consumer passes room for the answer.
    unsafe { related.write_unaligned(DAT_HA_FALSE) };
    DAT_SUCCESS
}
