//! The settings of connections.

use std::time::Duration;

use dat_core::{Abilities, EndpointShape};

use crate::Transport;

/// The settings of a [`Node`](crate::Node)'s connections, or of those that are made by name.
///
/// Each has a setter of its name: `Options::default().message_len(1 << 20).backlog(64)`.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Options {
    /// With `receives_ahead`, it can enlarge a connection's window: that holds so many unread messages of this length, or
    /// 2 MiB if that is more. It is 16 KiB by default, and limits no message.
    pub message_len: usize,
    /// See `message_len`; 8 by default.
    pub receives_ahead: u32,
    /// The endpoints' sizes. Requests past `max_requests` wait their turn, and `max_receives` limits the buffers that can
    /// be [offered](crate::Connection::offer).
    pub shape: EndpointShape,
    /// How long a connect waits for an answer; 10 s by default.
    pub connect_timeout: Option<Duration>,
    /// The peers that may wait to be accepted; 1,024 by default. Further ones are refused. A peer that has left counts
    /// only if it has left data.
    pub backlog: u32,
    /// What connections made by name may use; all by default. `UDAPL_TRANSPORTS` narrows it further.
    pub transports: Vec<Transport>,
    /// The other settings for connecting by name.
    by_name: connect::Options,
}

impl Default for Options {
    fn default() -> Self {
        Self {
            message_len: 16 * 1024,
            receives_ahead: 8,
            shape: EndpointShape::default(),
            connect_timeout: Some(Duration::from_secs(10)),
            backlog: 1024,
            transports: Transport::ALL.into(),
            by_name: connect::Options::default(),
        }
    }
}

impl Options {
    /// Sets [`message_len`](#structfield.message_len).
    pub fn message_len(self, message_len: usize) -> Self {
        Self { message_len, ..self }
    }

    /// Sets [`receives_ahead`](#structfield.receives_ahead).
    pub fn receives_ahead(self, receives_ahead: u32) -> Self {
        Self { receives_ahead, ..self }
    }

    /// Sets [`shape`](#structfield.shape).
    pub fn shape(self, shape: EndpointShape) -> Self {
        Self { shape, ..self }
    }

    /// Sets [`connect_timeout`](#structfield.connect_timeout).
    pub fn connect_timeout(self, timeout: impl Into<Option<Duration>>) -> Self {
        Self { connect_timeout: timeout.into(), ..self }
    }

    /// Sets [`backlog`](#structfield.backlog).
    pub fn backlog(self, backlog: u32) -> Self {
        Self { backlog, ..self }
    }

    /// Sets [`transports`](#structfield.transports). Their order does not count.
    pub fn transports(self, transports: impl IntoIterator<Item = Transport>) -> Self {
        Self { transports: transports.into_iter().collect(), ..self }
    }

    /// By name, admits only peers that have this secret. The default is `UDAPL_SECRET`, and with none anyone is admitted.
    pub fn secret(mut self, secret: impl AsRef<[u8]>) -> Self {
        self.by_name.secret = Some(secret.as_ref().into());
        self
    }

    /// By name, ignores `UDAPL_SECRET`, and so admits anyone who has no secret.
    pub fn insecure(mut self, insecure: bool) -> Self {
        self.by_name.insecure = insecure;
        self
    }

    /// By name, uses only these RDMA cards, such as `"mlx5_0"`, or not those after a `^`. `UDAPL_CARDS` narrows it further.
    pub fn cards(mut self, cards: impl IntoIterator<Item = impl Into<String>>) -> Self {
        self.by_name.cards = cards.into_iter().map(Into::into).collect();
        self
    }

    /// Likewise for network interfaces, and `UDAPL_INTERFACES`. It narrows only further tcp links, never the way to the name itself.
    pub fn interfaces(mut self, interfaces: impl IntoIterator<Item = impl Into<String>>) -> Self {
        self.by_name.interfaces = interfaces.into_iter().map(Into::into).collect();
        self
    }

    pub(crate) fn for_names(&self) -> connect::Options {
        let mut options = self.by_name.clone();
        options.transports.clone_from(&self.transports);
        options.timeout = self.connect_timeout;
        options.needs = Abilities::empty();
        options
    }
}
