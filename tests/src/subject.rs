//! What the kit is run on.

use std::fmt;
use std::net::IpAddr;
use std::sync::Arc;

use udapl::{Adapter, AdapterOptions, OpenError};

type Open = dyn Fn(&AdapterOptions) -> Result<Adapter, OpenError> + Send + Sync;
type OpenAt = dyn Fn(IpAddr, &AdapterOptions) -> Result<Adapter, OpenError> + Send + Sync;

/// A way to open adapters that can connect to each other. An adapter's name converts into one.
#[derive(Clone)]
pub struct Subject {
    pub(crate) label: String,
    pub(crate) open: Arc<Open>,
    pub(crate) open_at: Option<Arc<OpenAt>>,
    pub(crate) environment: Vec<(String, String)>,
}

impl Subject {
    /// Adapters that `open` makes. `label` begins the name of each case.
    pub fn new(
        label: impl Into<String>,
        open: impl Fn(&AdapterOptions) -> Result<Adapter, OpenError> + Send + Sync + 'static,
    ) -> Self {
        Self { label: label.into(), open: Arc::new(open), open_at: None, environment: Vec::new() }
    }

    /// Changes the label.
    #[must_use]
    pub fn label(self, label: impl Into<String>) -> Self {
        Self { label: label.into(), ..self }
    }

    /// Sets an environment variable in the processes that open the adapters.
    #[must_use]
    pub fn env(mut self, name: impl Into<String>, value: impl Into<String>) -> Self {
        self.environment.push((name.into(), value.into()));
        self
    }

    /// Says how to open an adapter on any local IP address. The kit then tests link faults in network namespaces that
    /// it makes. The name `tcp` implies this.
    #[must_use]
    pub fn over_ip(
        self,
        open: impl Fn(IpAddr, &AdapterOptions) -> Result<Adapter, OpenError> + Send + Sync + 'static,
    ) -> Self {
        Self { open_at: Some(Arc::new(open)), ..self }
    }
}

impl From<String> for Subject {
    fn from(name: String) -> Self {
        let is_tcp = name.split(':').next() == Some("tcp");
        let subject = Self::new(name.clone(), move |options| udapl::open_with(&name, options));
        if is_tcp { subject.over_ip(|ip, options| udapl::open_with(&format!("tcp:{ip}"), options)) } else { subject }
    }
}

impl From<&str> for Subject {
    fn from(name: &str) -> Self {
        name.to_owned().into()
    }
}

impl fmt::Debug for Subject {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Subject").field(&self.label).finish()
    }
}
