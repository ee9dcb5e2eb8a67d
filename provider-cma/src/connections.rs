//! The ids of the process's event channel, and what each is for.

use std::collections::HashMap;
use std::sync::{Arc, Weak};

use dat_core::provider::{Incoming, ListenerSink};
use dat_core::{Error, ObjectKind, Result};
use parking_lot::Mutex;
use rdma_cm_sys::*;
use verbs::{DataPath, ReadDepths};

use crate::channel::{Channel, Event};
use crate::handshake::Connection;
use crate::id::Id;
use crate::manager::CmaRequest;

pub(crate) enum Role {
    /// Bound to an adapter's device, to learn of its removal.
    Anchor(Weak<DataPath>),
    Listener {
        sink: ListenerSink,
        max_reads: ReadDepths,
        /// The index of its interface.
        scope: u32,
    },
    /// A request that the consumer has not answered.
    Request,
    Connection(Connection),
    /// Disconnected here. The id stays until the peer answers, so that the kernel repeats a lost message.
    Leaving,
}

pub(crate) struct Record {
    pub id: Id,
    pub role: Role,
    /// The key of its adapter's anchor.
    pub adapter: usize,
}

/// All ids are destroyed outside the lock: that takes a system call, and a sink can own requests that need the lock.
pub(crate) struct Connections {
    records: Mutex<HashMap<usize, Record>>,
    /// Weak, so that an object that outlives the last adapter keeps no descriptor open.
    channel: Weak<Channel>,
    process: u32,
}

impl Connections {
    pub fn new(channel: &Arc<Channel>) -> Arc<Self> {
        Arc::new(Self { records: Mutex::default(), channel: Arc::downgrade(channel), process: std::process::id() })
    }

    pub fn channel(&self) -> Result<Arc<Channel>> {
        self.channel.upgrade().filter(|_| !self.is_inherited()).ok_or(Error::Freed(ObjectKind::Adapter))
    }

    pub fn is_inherited(&self) -> bool {
        self.process != std::process::id()
    }

    /// Adds an id, with the role that `start` gives it. Its events wait until then.
    pub fn start<E>(&self, id: Id, adapter: usize, start: impl FnOnce(&Id) -> Result<Role, E>) -> Result<(), E> {
        let mut records = self.records.lock();
        let role = start(&id)?;
        records.insert(id.key, Record { id, role, adapter });
        Ok(())
    }

    /// A forked child gets nothing: the id is its parent's.
    pub fn remove(&self, key: usize) -> Option<Record> {
        if self.is_inherited() { None } else { self.records.lock().remove(&key) }
    }

    pub fn remove_adapter(&self, adapter: usize) -> Vec<Record> {
        self.records.lock().extract_if(|_, record| record.adapter == adapter).map(|(_, record)| record).collect()
    }

    pub fn confirm(&self, key: usize) {
        if let Some(Record { id, role: Role::Connection(connection), .. }) = self.records.lock().get_mut(&key) {
            connection.confirm(id);
        }
    }

    pub fn disconnect(&self, key: usize) {
        if self.is_inherited() {
            return;
        }
        let mut records = self.records.lock();
        let Some(Record { id, role: role @ Role::Connection(_), .. }) = records.get_mut(&key) else { return };
        let ended = std::mem::replace(role, Role::Leaving);
        let told =
            matches!(&ended, Role::Connection(connection) if connection.is_known_to_peer()) && id.disconnect().is_ok();
        let unneeded = if told { None } else { records.remove(&key) };
        drop(records);
        drop((ended, unneeded));
    }

    pub fn handle(self: &Arc<Self>, mut event: Event) {
        log::trace!("rdma_cm event {} with status {} for id {}", event.kind, event.status, event.key);
        let mut records = self.records.lock();
        let Some(Record { id, role, adapter }) = records.get_mut(&event.key) else { return };
        let keep = match role {
            Role::Connection(connection) => connection.handle(id, &event),
            Role::Leaving => !matches!(
                event.kind,
                RDMA_CM_EVENT_DISCONNECTED | RDMA_CM_EVENT_REJECTED | RDMA_CM_EVENT_DEVICE_REMOVAL
            ),
            Role::Listener { sink, max_reads, scope } => {
                if let Some(id) = event.request.take()
                    && let Some(peer) = id.peer(*scope)
                {
                    let reads = ReadDepths {
                        incoming: event.reads.incoming.min(max_reads.incoming),
                        outgoing: event.reads.outgoing.min(max_reads.outgoing),
                    };
                    let request = CmaRequest { key: id.key, reads, connections: self.clone() };
                    let mut incoming = Incoming::new(Box::new(request), peer.into(), &event.private_data);
                    incoming.port = peer.port().into();
                    sink.request(incoming);
                    let adapter = *adapter;
                    records.insert(id.key, Record { id, role: Role::Request, adapter });
                }
                true
            }
            Role::Anchor(path) => {
                if event.kind == RDMA_CM_EVENT_DEVICE_REMOVAL {
                    path.upgrade().inspect(|path| path.fail("the device was removed"));
                }
                true
            }
            Role::Request => true,
        };
        // Destroying the id of a connection that the peer ended sends the answer that it waits for.
        let ended = if keep { None } else { records.remove(&event.key) };
        drop(records);
        drop(ended);
    }
}
