//! The registry's side of loading: `dat_provider_init` at a name's first open, `dat_provider_fini` after its last close.

use std::cell::RefCell;
use std::ffi::{CString, c_void};

use dat_abi::*;
use dat_core::OpenError;
use dat_core::provider::fork::PerProcess;
use libloading::os::unix::Library;
use locks::{Mutex, ReentrantMutex, ReentrantMutexGuard};

use crate::stub;
use crate::table::{Table, field_text};

/// Held across init and fini, which call back in. No borrow of the list lasts across either.
///
/// A fork cannot wait for another library's code. So a child takes its parent's list only if nothing had it locked.
fn lock_registrations() -> ReentrantMutexGuard<'static, RefCell<Vec<Registration>>> {
    static LIST: PerProcess<ReentrantMutex<RefCell<Vec<Registration>>>> = PerProcess::new();
    // A child's threads must not see each other's look at the parent's lock.
    static COPYING: PerProcess<Mutex<()>> = PerProcess::new();
    let list = LIST.get_or_init(|parents| {
        let _copying = COPYING.get().lock();
        let whole = parents.filter(|list| !list.is_locked());
        ReentrantMutex::new(whole.map(|list| list.lock().clone()).unwrap_or_default())
    });
    list.lock()
}

#[derive(Clone)]
struct Registration {
    key: Key,
    parameters: String,
    /// The original's providers may keep a pointer to it.
    info: Box<DAT_PROVIDER_INFO>,
    phase: Phase,
    /// With the version that it was added under.
    table: Option<(Table, (u32, u32))>,
}

#[derive(Clone, PartialEq, Eq)]
struct Key {
    /// The address of `dat_provider_init`, which is the same by whatever path the library was reached.
    library: usize,
    name: String,
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum Phase {
    Starting,
    Open { users: usize },
    Finishing,
}

/// One use of an initialised name in a loaded library.
pub struct Lease {
    pub table: Table,
    pub name: CString,
    key: Key,
    library: Library,
}

impl Lease {
    pub fn acquire(path: &str, name: &str, parameters: &str, thread_safe: bool) -> Result<Self, OpenError> {
        let unusable = |why: String| OpenError::BadLibrary { library: path.into(), why };
        let c_path = c_text(path, "a library's path", libc::PATH_MAX as usize)?;
        let c_name = c_text(name, "an adapter's name", DAT_NAME_MAX_LENGTH)?;
        let c_parameters = CString::new(parameters)
            .map_err(|_| OpenError::BadParameters { given: parameters.into(), expected: "text with no NUL".into() })?;

        let registrations = lock_registrations();
        // SAFETY: whoever names a library trusts its code, and the exports have the standard's types.
        let library = unsafe { stub::load(&c_path, &exports()) }?;
        // SAFETY: the standard gives the function this type.
        let init = *unsafe { library.get::<DAT_PROVIDER_INIT_FUNC>(b"dat_provider_init\0") }
            .map_err(|_| unusable("it lacks the entry point `dat_provider_init`".into()))?;
        let key = Key { library: init as usize, name: name.into() };

        if let Some(known) = registrations.borrow_mut().iter_mut().find(|known| known.key == key) {
            let (Phase::Open { users }, Some((table, _))) = (&mut known.phase, known.table) else {
                return Err(unusable("it opens its own adapter while it starts or finishes".into()));
            };
            if known.parameters != parameters {
                let why =
                    format!("it is open with the parameters `{}`; close it, or use another name", known.parameters);
                return Err(OpenError::Unsupported { name: name.into(), why });
            }
            *users += 1;
            return Ok(Self { table, name: c_name, key, library });
        }

        let info = Box::new(describe(name, thread_safe));
        let registration =
            Registration { key: key.clone(), parameters: parameters.into(), info, phase: Phase::Starting, table: None };
        registrations.borrow_mut().push(registration);
        let info = update(&key, |registration| &raw const *registration.info);
        // SAFETY: both arguments outlast the call.
        unsafe { init(info, c_parameters.as_ptr()) };
        let added = update(&key, |registration| {
            registration.phase = Phase::Open { users: 1 };
            registration.table
        });
        let Some((table, version)) = added else {
            registrations.borrow_mut().retain(|known| known.key != key);
            return Err(unusable(format!(
                "its `dat_provider_init` registered no adapter `{name}`; check the parameters (`{parameters}`), and \
                 that no other libdat2 is loaded in this process"
            )));
        };
        let lease = Self { table, name: c_name, key, library };
        check_version(version).map_err(unusable)?;
        Ok(lease)
    }
}

impl Drop for Lease {
    fn drop(&mut self) {
        let registrations = lock_registrations();
        let last = update(&self.key, |registration| {
            registration.phase = match registration.phase {
                Phase::Open { users: users @ 2.. } => Phase::Open { users: users - 1 },
                _ => Phase::Finishing,
            };
            (registration.phase == Phase::Finishing).then_some(&raw const *registration.info)
        });
        let Some(info) = last else { return };
        // SAFETY: the standard gives the function this type, and `info` stays in the list until it returns.
        unsafe {
            if let Ok(fini) = self.library.get::<DAT_PROVIDER_FINI_FUNC>(b"dat_provider_fini\0") {
                fini(info);
            }
        }
        registrations.borrow_mut().retain(|known| known.key != self.key);
    }
}

fn update<T>(key: &Key, change: impl FnOnce(&mut Registration) -> T) -> T {
    let registrations = lock_registrations();
    let mut registrations = registrations.borrow_mut();
    change(registrations.iter_mut().find(|known| known.key == *key).expect("listed from before init until after fini"))
}

pub fn check_version((major, minor): (u32, u32)) -> Result<(), String> {
    if major == DAT_VERSION_MAJOR {
        return Ok(());
    }
    Err(format!("it implements version {major}.{minor}; install its build for DAT 2.0"))
}

fn c_text(text: &str, what: &str, room: usize) -> Result<CString, OpenError> {
    CString::new(text).ok().filter(|_| (1..room).contains(&text.len())).ok_or_else(|| OpenError::Unsupported {
        name: text.into(),
        why: format!("{what} needs 1 to {} bytes, and no NUL", room - 1),
    })
}

fn describe(name: &str, thread_safe: bool) -> DAT_PROVIDER_INFO {
    DAT_PROVIDER_INFO {
        ia_name: name_field(name),
        dapl_version_major: DAT_VERSION_MAJOR,
        dapl_version_minor: DAT_VERSION_MINOR,
        is_thread_safe: thread_safe.into(),
    }
}

/// Answers `dat_registry_add_provider` if the call comes from a library that this crate loaded.
///
/// A library binds to the registry in the global scope if there is one, so `libdat2` calls this first.
///
/// # Safety
///
/// `info` is null or valid, and `table` is null or valid until its library is finished.
pub unsafe fn claim_add(table: *const DAT_PROVIDER, info: *const DAT_PROVIDER_INFO) -> Option<DAT_RETURN> {
    // SAFETY: the caller's promise.
    let info = unsafe { read_optional(info) }.filter(|_| !table.is_null())?;
    claim(Table(table), &info, |registration| match registration.table {
        Some(_) => dat_error(DAT_PROVIDER_ALREADY_REGISTERED, DAT_NO_SUBTYPE),
        None => {
            registration.table = Some((Table(table), (info.dapl_version_major, info.dapl_version_minor)));
            DAT_SUCCESS
        }
    })
}

/// Answers `dat_registry_remove_provider`, as [`claim_add`] does its call.
///
/// # Safety
///
/// `info` is null or valid.
pub unsafe fn claim_remove(table: *const DAT_PROVIDER, info: *const DAT_PROVIDER_INFO) -> Option<DAT_RETURN> {
    // SAFETY: the caller's promise.
    claim(Table(table), &unsafe { read_optional(info) }?, |registration| match registration.phase {
        Phase::Open { .. } => dat_error(DAT_PROVIDER_IN_USE, DAT_NO_SUBTYPE),
        _ => registration
            .table
            .take()
            .map_or(dat_error(DAT_PROVIDER_NOT_FOUND, DAT_NAME_NOT_REGISTERED), |_| DAT_SUCCESS),
    })
}

fn claim(
    table: Table,
    info: &DAT_PROVIDER_INFO,
    answer: impl FnOnce(&mut Registration) -> DAT_RETURN,
) -> Option<DAT_RETURN> {
    let name = field_text(&info.ia_name);
    let registrations = lock_registrations();
    let mut registrations = registrations.borrow_mut();
    // Whoever holds the lock sees a registration in transit only from inside that library's init or fini.
    match registrations.iter_mut().rfind(|known| !matches!(known.phase, Phase::Open { .. })) {
        Some(caller) if caller.key.name == name => Some(answer(caller)),
        // Another name would outlive the library, so nobody may list it.
        Some(_) => Some(dat_error(DAT_PROVIDER_NOT_FOUND, DAT_NAME_NOT_REGISTERED)),
        None => registrations
            .iter_mut()
            .find(|known| known.key.name == name && known.table.is_some_and(|(added, _)| added == table))
            .map(answer),
    }
}

fn exports() -> [stub::Export; 3] {
    const UNKNOWN: DAT_RETURN = dat_error(DAT_INVALID_PARAMETER, DAT_NO_SUBTYPE);

    unsafe extern "C" fn add(table: *const DAT_PROVIDER, info: *const DAT_PROVIDER_INFO) -> DAT_RETURN {
        // SAFETY: the standard asks the same of a caller.
        unsafe { claim_add(table, info) }.unwrap_or(UNKNOWN)
    }

    unsafe extern "C" fn remove(table: *const DAT_PROVIDER, info: *const DAT_PROVIDER_INFO) -> DAT_RETURN {
        // SAFETY: the standard asks the same of a caller.
        unsafe { claim_remove(table, info) }.unwrap_or(UNKNOWN)
    }

    /// The consumer of a library's adapter is this crate, which knows it by the library's own handle.
    unsafe extern "C" fn map_ia(handle: DAT_HANDLE, mapped: *mut DAT_HANDLE) -> DAT_RETURN {
        if mapped.is_null() || !crate::session::owns_ia(handle) {
            return dat_error(DAT_INVALID_HANDLE, DAT_INVALID_HANDLE_IA);
        }
        // SAFETY: the caller passes room for a handle.
        unsafe { mapped.write_unaligned(handle) };
        DAT_SUCCESS
    }

    [
        (c"dat_registry_add_provider", add as *const c_void),
        (c"dat_registry_remove_provider", remove as *const c_void),
        (c"dats_get_ia_handle", map_ia as *const c_void),
    ]
}
