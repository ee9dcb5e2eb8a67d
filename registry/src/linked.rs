//! The providers that are linked into this program.

// A crate that nothing names is not linked, and so registers nothing.
#[cfg(target_os = "linux")]
use provider_shm as _;
use provider_tcp as _;
#[cfg(all(target_os = "linux", feature = "rdma"))]
use {provider_cma as _, provider_openib as _, provider_ucm as _};

use crate::conf::Entry;
use crate::provider::{self, inventory};
use crate::{Adapter, AdapterOptions, DEFAULT_ADAPTER, OpenError};

/// The original's libraries, and the provider that stands in for each.
const STAND_INS: [(&str, &str); 3] =
    [("libdaplofa.so.2", "cma"), ("libdaploscm.so.2", "openib"), ("libdaploucm.so.2", "ucm")];
const BUILTIN: &str = "builtin:";

/// The adapters of this host that open with no configuration, the default one first.
///
/// Each comes as the dat.conf entry that would mean the same. None is opened, so one whose port is down is listed too.
pub fn discover() -> Vec<Entry> {
    let mut providers: Vec<_> = all().collect();
    providers.sort_by_key(|provider| (provider.name != DEFAULT_ADAPTER, provider.name));
    let entries = providers.into_iter().flat_map(|provider| {
        (provider.discover)().into_iter().map(|parameters| {
            let name =
                if parameters.is_empty() { provider.name.into() } else { format!("{}:{parameters}", provider.name) };
            Entry::new(name, format!("{BUILTIN}{}", provider.name), parameters)
        })
    });
    entries.collect()
}

impl Entry {
    /// The linked provider that the entry asks for, or `None` if it names a library to load.
    pub fn provider(&self) -> Option<&str> {
        match self.library.split_at_checked(BUILTIN.len()) {
            Some((prefix, provider)) if prefix.eq_ignore_ascii_case(BUILTIN) => Some(provider),
            _ => STAND_INS.iter().find(|(library, _)| *library == self.library).map(|(_, provider)| *provider),
        }
    }
}

pub(crate) fn all() -> impl Iterator<Item = &'static provider::Entry> {
    inventory::iter::<provider::Entry>.into_iter()
}

/// Whether `provider` is linked, or is one of ours that this build leaves out.
pub(crate) fn is_known(provider: &str) -> bool {
    provider == "shm" || needs_rdma(provider) || all().any(|linked| linked.name == provider)
}

fn needs_rdma(provider: &str) -> bool {
    STAND_INS.iter().any(|(_, stand_in)| *stand_in == provider)
}

pub(crate) fn open(
    provider: &str,
    parameters: &str,
    name: &str,
    options: &AdapterOptions,
) -> Result<Adapter, OpenError> {
    let Some(linked) = all().find(|linked| linked.name == provider) else {
        return Err(OpenError::NotBuiltIn { provider: provider.into(), remedy: remedy(provider) });
    };
    Adapter::from_provider(name, options, |host| (linked.open)(parameters.trim(), host))
}

fn remedy(provider: &str) -> String {
    if is_known(provider) && !cfg!(target_os = "linux") {
        "it runs only on Linux; use `tcp`".into()
    } else if needs_rdma(provider) {
        "build with the cargo feature `rdma`".into()
    } else {
        let mut names: Vec<_> = all().map(|linked| linked.name).collect();
        names.sort_unstable();
        format!("link its crate and name it (`use its_crate as _;`), or choose one of {}", names.join(", "))
    }
}
