//! From a name to an open adapter.

use locks::Mutex;

use crate::conf::{Api, DatConf, Entry, Warning};
use crate::{Adapter, AdapterOptions, OpenError, linked, suggest};

/// The name that [`open_default`] opens: `shm` on Linux, `tcp` elsewhere.
pub const DEFAULT_ADAPTER: &str = if cfg!(target_os = "linux") { "shm" } else { "tcp" };

const XEON_PHI_LIBRARY: &str = "libdaplomcm.so.2";

/// Opens the adapter of this [name](crate).
///
/// dat.conf is read at each call, so an entry that was written after the program started is found.
pub fn open(name: &str) -> Result<Adapter, OpenError> {
    open_with(name, &AdapterOptions::default())
}

/// Opens [`DEFAULT_ADAPTER`], which needs no device and no configuration.
pub fn open_default() -> Result<Adapter, OpenError> {
    open(DEFAULT_ADAPTER)
}

/// Like [`open`], with settings.
pub fn open_with(name: &str, options: &AdapterOptions) -> Result<Adapter, OpenError> {
    let conf = DatConf::load().or_else(|error| match (error.from_override, error.into()) {
        // The program did not ask for the system's file, so its faults leave the built-in names alone.
        (false, error @ OpenError::BadConfig { .. }) if split_name(name).is_some() => {
            log::warn!("{error}");
            Ok(DatConf::default())
        }
        (_, error) => Err(error),
    })?;
    log_once(conf.warnings());
    conf.open(name, options)
}

impl DatConf {
    /// Like [`open_with`], with this file in place of the host's.
    pub fn open(&self, name: &str, options: &AdapterOptions) -> Result<Adapter, OpenError> {
        let mut causes = Vec::new();
        for entry in self.entries().filter(|entry| entry.name == name) {
            match entry.open(options) {
                Ok(adapter) => return Ok(adapter),
                Err(cause) => {
                    log::debug!("the entry for {name} on line {} failed: {cause}", entry.line);
                    causes.push(cause);
                }
            }
        }
        if causes.len() > 1 {
            return Err(OpenError::AllFailed { name: name.into(), causes });
        }
        match (causes.pop(), split_name(name)) {
            (Some(cause), _) => Err(cause),
            (None, Some((provider, parameters))) => linked::open(provider, parameters, name, options),
            (None, None) => Err(self.explain_absence(name)),
        }
    }

    /// The ignored entry, or else the bad line, that has this name, unless an entry that counts has it too.
    #[doc(hidden)]
    pub fn passed_over(&self, name: &str) -> Option<Result<&Entry, &Warning>> {
        if self.entries().any(|entry| entry.name == name) {
            return None;
        }
        let ignored = self.ignored().find(|entry| entry.name == name).map(Ok);
        ignored.or_else(|| self.warnings().iter().find(|warning| warning.name == name).map(Err))
    }

    fn explain_absence(&self, name: &str) -> OpenError {
        let why = match self.passed_over(name) {
            Some(Ok(Entry { api: Api::USER_2_0, line, .. })) => {
                format!("its entry on line {line} is marked nondefault; mark it default")
            }
            Some(Ok(Entry { api: api @ Api { kernel, major, minor }, line, .. })) => {
                let family = if *kernel { "the kernel's DAT" } else { "DAT" };
                format!("its entry on line {line} is for {family} {major}.{minor} ({api}); use an entry for u2.0")
            }
            Some(Err(warning)) => format!("its entry was skipped: {warning}"),
            None => return OpenError::UnknownName { name: name.into(), near: suggest::near(name, self) },
        };
        OpenError::Unsupported { name: name.into(), why }
    }
}

impl Entry {
    /// Opens the adapter that this one entry describes.
    pub fn open(&self, options: &AdapterOptions) -> Result<Adapter, OpenError> {
        if let Some(provider) = self.provider() {
            return linked::open(provider, &self.parameters, &self.name, options);
        }
        if self.library == XEON_PHI_LIBRARY {
            let why = format!("Xeon Phi's provider, {XEON_PHI_LIBRARY}, is not supported; use a cma, scm or ucm entry");
            return Err(OpenError::Unsupported { name: self.name.clone(), why });
        }
        self.load(options)
    }

    #[cfg(target_os = "linux")]
    fn load(&self, options: &AdapterOptions) -> Result<Adapter, OpenError> {
        let Self { name, library, parameters, thread_safe, .. } = self;
        Adapter::from_provider(name, options, |host| {
            provider_loaded::open(library, name, parameters, *thread_safe, host)
        })
    }

    #[cfg(not(target_os = "linux"))]
    fn load(&self, _options: &AdapterOptions) -> Result<Adapter, OpenError> {
        let why = format!("provider libraries, such as {}, load only on Linux; use a builtin: entry", self.library);
        Err(OpenError::Unsupported { name: self.name.clone(), why })
    }
}

/// The provider and the parameters in a name that needs no configuration.
fn split_name(name: &str) -> Option<(&str, &str)> {
    Some(name.split_once(':').unwrap_or((name, ""))).filter(|(provider, _)| linked::is_known(provider))
}

/// A program may try every entry in turn, and needs to hear of a bad line only once.
fn log_once(warnings: &[Warning]) {
    static LOGGED: Mutex<Vec<Warning>> = Mutex::new(Vec::new());
    // A thread that holds the lock is logging the same lines. Not waiting also spares a forked child a deadlock.
    if let Some(mut logged) = LOGGED.try_lock().filter(|logged| **logged != warnings) {
        warnings.iter().for_each(|warning| log::warn!("{warning}"));
        *logged = warnings.to_vec();
    }
}
