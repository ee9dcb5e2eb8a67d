//! Making connections on an adapter that the consumer has opened.

use dat_core::{Adapter, Address, ConnRequest, Zone};

use crate::pump::{Prepared, Role};
use crate::{Acceptor, Connection, Error, Options};

/// An adapter with one zone, which all its connections share.
#[derive(Clone, Debug)]
pub struct Node {
    zone: Zone,
    pub(crate) options: Options,
}

impl Node {
    /// Makes a zone on an adapter, with the default options.
    pub fn new(adapter: &Adapter) -> Result<Self, Error> {
        Ok(Self::with_options(adapter.create_zone()?, Options::default()))
    }

    /// Uses a zone that exists.
    pub fn with_options(zone: Zone, options: Options) -> Self {
        Self { zone, options }
    }

    /// Where buffers, pools and exposed memory for its connections come from.
    pub fn zone(&self) -> &Zone {
        &self.zone
    }

    /// What peers connect to.
    pub fn address(&self) -> Address {
        self.zone.adapter().address()
    }

    /// Listens on a qualifier, or with `None` on a free one.
    pub fn listen(&self, qualifier: impl Into<Option<u64>>) -> Result<Acceptor, Error> {
        Acceptor::new(self.clone(), qualifier.into())
    }

    /// Connects to a listener.
    pub async fn connect(&self, address: Address, qualifier: u64) -> Result<Connection, Error> {
        self.connect_with(address, qualifier, &[]).await
    }

    /// Connects to a listener, with private data for it.
    pub async fn connect_with(&self, address: Address, qualifier: u64, data: &[u8]) -> Result<Connection, Error> {
        let connection = Connection::new(Prepared::new(&self.zone, &self.options, Role::Node(None))?.start(), None);
        connection.endpoint().connect(address, qualifier, data, self.options.connect_timeout)?;
        connection.established().await?;
        Ok(connection)
    }

    /// Accepts a request, with private data for the requester. The connection can be used at once: its operations
    /// wait until it is [established](Connection::established), and fail if it never is.
    pub fn accept(&self, request: &ConnRequest, data: &[u8]) -> Result<Connection, Error> {
        let prepared = Prepared::new(&self.zone, &self.options, Role::Node(Some(request)))?;
        let connection = Connection::new(prepared.start(), None);
        request.accept(connection.endpoint(), data)?;
        Ok(connection)
    }
}

impl AsRef<Zone> for Node {
    fn as_ref(&self) -> &Zone {
        &self.zone
    }
}
