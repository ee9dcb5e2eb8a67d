//! The settings of an agent.

use std::time::Duration;

use dat_core::Zone;

use crate::Transport;

/// The settings of an [`Agent`](super::Agent).
#[derive(Clone, Debug, Default)]
pub struct Options {
    pub(super) connect: connect::Options,
    pub(super) name: String,
    pub(super) unread_notifications: usize,
}

impl Options {
    /// Admits only peers that have the same secret, in either direction. It never crosses the wire, but one who records a
    /// connection can test guesses, so use a long random one. An empty one is an error. The data is not encrypted.
    ///
    /// The default is `UDAPL_SECRET`. If that is not set, the agent admits only the same user on the same host.
    #[must_use]
    pub fn secret(mut self, secret: impl AsRef<[u8]>) -> Self {
        self.connect.secret = Some(secret.as_ref().to_vec());
        self
    }

    /// Admits anyone who asks for that too, in either direction, and so trusts the whole network with every loan.
    /// `UDAPL_SECRET` is then ignored, and a [`secret`](Self::secret) is an error.
    #[must_use]
    pub fn insecure(mut self, is_insecure: bool) -> Self {
        self.connect.insecure = is_insecure;
        self
    }

    /// What its peers call it, in their errors and in [`Peer::name`](super::Peer::name). It has up to 1,024 bytes, and is
    /// empty by default.
    #[must_use]
    pub fn name(mut self, name: impl Into<String>) -> Self {
        self.name = name.into();
        self
    }

    /// What may carry data; all by default. `UDAPL_TRANSPORTS` narrows it further.
    #[must_use]
    pub fn transports(mut self, transports: impl IntoIterator<Item = Transport>) -> Self {
        self.connect.transports = transports.into_iter().collect();
        self
    }

    /// The RDMA cards to use, such as `mlx5_0`, or to leave out, such as `^mlx5_4`. `UDAPL_CARDS` does the same.
    #[must_use]
    pub fn cards(mut self, cards: impl IntoIterator<Item = impl Into<String>>) -> Self {
        self.connect.cards = cards.into_iter().map(Into::into).collect();
        self
    }

    /// The same for network interfaces, such as `^docker*`, beside `UDAPL_INTERFACES`.
    #[must_use]
    pub fn interfaces(mut self, interfaces: impl IntoIterator<Item = impl Into<String>>) -> Self {
        self.connect.interfaces = interfaces.into_iter().map(Into::into).collect();
        self
    }

    /// Has the adapters of these nodes carry the data, in place of those that the agent would open. They can be any
    /// provider's.
    #[must_use]
    pub fn nodes(mut self, nodes: impl IntoIterator<Item = impl AsRef<Zone>>) -> Self {
        self.connect.adapters = nodes.into_iter().map(|node| node.as_ref().adapter()).collect();
        self
    }

    /// The memory that each peer's notifications may take while this program leaves them unread, before they begin to count
    /// against that peer's 4,096. It is 0 by default.
    #[must_use]
    pub fn unread_notifications(mut self, bytes: usize) -> Self {
        self.unread_notifications = bytes;
        self
    }

    /// How long a connect waits for an answer; 10 s by default.
    #[must_use]
    pub fn connect_timeout(mut self, connect_timeout: Duration) -> Self {
        self.connect.timeout = Some(connect_timeout);
        self
    }
}
