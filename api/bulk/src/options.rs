//! The settings of an agent.

use std::fmt;
use std::time::Duration;

use crate::{Node, Transport};

/// The settings of an [`Agent`](super::Agent).
#[derive(Clone)]
pub struct Options {
    pub(super) secret: Option<Vec<u8>>,
    pub(super) is_insecure: bool,
    pub(super) transports: Vec<Transport>,
    pub(super) nodes: Vec<Node>,
    pub(super) connect_timeout: Duration,
}

impl Default for Options {
    fn default() -> Self {
        Self {
            secret: None,
            is_insecure: false,
            transports: crate::names::ALL.into(),
            nodes: Vec::new(),
            connect_timeout: Duration::from_secs(10),
        }
    }
}

impl Options {
    /// Admits only peers that have the same secret, in either direction. It never crosses the wire, but one who records a
    /// connection can test guesses, so use a long random one. An empty one is an error. The data is not encrypted.
    ///
    /// The default is `UDAPL_SECRET`. If that is not set, the agent admits only the same user on the same host.
    #[must_use]
    pub fn secret(self, secret: impl AsRef<[u8]>) -> Self {
        Self { secret: Some(secret.as_ref().to_vec()), ..self }
    }

    /// Admits anyone who asks for that too, in either direction, and so trusts the whole network with every loan.
    /// `UDAPL_SECRET` is then ignored, and a [`secret`](Self::secret) is an error.
    #[must_use]
    pub fn insecure(self, is_insecure: bool) -> Self {
        Self { is_insecure, ..self }
    }

    /// What may carry data; all by default. `UDAPL_TRANSPORTS` narrows it further.
    #[must_use]
    pub fn transports(self, transports: impl IntoIterator<Item = Transport>) -> Self {
        Self { transports: transports.into_iter().collect(), ..self }
    }

    /// Has the adapters of these nodes carry the data, in place of those that the agent would open. They can be any
    /// provider's.
    #[must_use]
    pub fn nodes(self, nodes: impl IntoIterator<Item = Node>) -> Self {
        Self { nodes: nodes.into_iter().collect(), ..self }
    }

    /// How long a connect waits for an answer; 10 s by default.
    #[must_use]
    pub fn connect_timeout(self, connect_timeout: Duration) -> Self {
        Self { connect_timeout, ..self }
    }
}

impl fmt::Debug for Options {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let mut fields = f.debug_struct("Options");
        fields.field("has_secret", &self.secret.is_some()).field("insecure", &self.is_insecure);
        fields.field("transports", &self.transports);
        fields.field("nodes", &self.nodes).field("connect_timeout", &self.connect_timeout).finish()
    }
}
