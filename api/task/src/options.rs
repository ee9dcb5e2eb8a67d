//! The settings of connections.

use std::time::Duration;

use dat_core::EndpointShape;

use crate::Transport;

/// The settings of a [`Node`](crate::Node)'s connections, or of those that are made by name.
///
/// Each has a setter of its name: `Options::default().message_len(1 << 20).backlog(64)`.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Options {
    /// The longest message that a node's connection can receive; 16 KiB by default. A longer one breaks the connection.
    /// With 0, it receives only into the buffers given to [`Connection::offer`](crate::Connection::offer). Connections
    /// made by name ignore it.
    pub message_len: usize,
    /// The receives of that size that a connection keeps posted; 8 by default.
    pub receives_ahead: u32,
    /// The endpoints' sizes. Requests past `max_requests` wait their turn.
    pub shape: EndpointShape,
    /// How long a connect waits for an answer; 10 s by default.
    pub connect_timeout: Option<Duration>,
    /// The peers that may wait to be accepted; 1,024 by default. Further ones are refused. A peer that has left counts
    /// only if it has left data.
    pub backlog: u32,
    /// What connections made by name may use; all by default. `UDAPL_TRANSPORTS` narrows it further.
    pub transports: Vec<Transport>,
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
}
