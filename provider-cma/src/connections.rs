//! The ids of the process's event channel, and what each is for.

use std::collections::HashMap;
use std::sync::{Arc, Weak};

use dat_core::provider::fork::Process;
use dat_core::provider::{Incoming, ListenerSink};
use dat_core::{Error, ObjectKind, Result};
use locks::Mutex;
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
    /// Such a request, whose requester has given up.
    Withdrawn,
    Connection(Connection),
    /// Disconnected here. The id stays until the peer answers, so that the kernel repeats a lost message.
    Leaving,
}

pub(crate) struct Record {
    /// A connect that blocks shares it, and holds no lock.
    pub id: Arc<Id>,
    pub role: Role,
}

/// A record's own lock, under which its id's system calls are made, so that connections do not wait for each other. It
/// is empty once the record has been removed.
type Place = Arc<Mutex<Option<Record>>>;

/// All ids are destroyed outside the locks: that takes a system call, and a sink can own requests that need them. A
/// place is never locked under the table's lock.
pub(crate) struct Connections {
    /// By the key of the id, each with the key of its adapter's anchor.
    records: Mutex<HashMap<usize, (usize, Place)>>,
    /// Weak, so that an object that outlives the last adapter keeps no descriptor open.
    channel: Weak<Channel>,
    process: Process,
}

impl Connections {
    pub fn new(channel: &Arc<Channel>) -> Arc<Self> {
        Arc::new(Self { records: Mutex::default(), channel: Arc::downgrade(channel), process: Process::current() })
    }

    pub fn channel(&self) -> Result<Arc<Channel>> {
        self.channel.upgrade().filter(|_| !self.is_inherited()).ok_or(Error::Freed(ObjectKind::Adapter))
    }

    pub fn is_inherited(&self) -> bool {
        self.process.is_inherited()
    }

    /// Adds an id, with the role that `start` gives it. Its events wait until then.
    pub fn start<E>(&self, id: Arc<Id>, adapter: usize, start: impl FnOnce(&Id) -> Result<Role, E>) -> Result<(), E> {
        let place = Place::default();
        let mut record = place.lock();
        self.records.lock().insert(id.key, (adapter, place.clone()));
        let role = start(&id).inspect_err(|_| drop(self.records.lock().remove(&id.key)))?;
        *record = Some(Record { id, role });
        Ok(())
    }

    fn find(&self, key: usize) -> Option<(usize, Place)> {
        self.records.lock().get(&key).cloned()
    }

    /// A forked child gets nothing: the id is its parent's.
    pub fn remove(&self, key: usize) -> Option<Record> {
        if self.is_inherited() {
            return None;
        }
        let (_, place) = self.records.lock().remove(&key)?;
        place.lock().take()
    }

    pub fn remove_adapter(&self, adapter: usize) -> Vec<Record> {
        let places: Vec<_> = self.records.lock().extract_if(|_, (owner, _)| *owner == adapter).collect();
        places.into_iter().filter_map(|(_, (_, place))| place.lock().take()).collect()
    }

    pub fn is_withdrawn(&self, key: usize) -> bool {
        self.find(key).is_some_and(|(_, place)| matches!(*place.lock(), Some(Record { role: Role::Withdrawn, .. })))
    }

    pub fn confirm(&self, key: usize) {
        if let Some((_, place)) = self.find(key)
            && let Some(Record { id, role: Role::Connection(connection) }) = &mut *place.lock()
        {
            connection.confirm(id);
        }
    }

    pub fn disconnect(&self, key: usize) {
        if self.is_inherited() {
            return;
        }
        let Some((_, place)) = self.find(key) else { return };
        let mut record = place.lock();
        let Some(Record { id, role: role @ Role::Connection(_) }) = &mut *record else { return };
        let ended = std::mem::replace(role, Role::Leaving);
        let told =
            matches!(&ended, Role::Connection(connection) if connection.is_known_to_peer()) && id.disconnect().is_ok();
        drop(record);
        if !told {
            self.remove(key);
        }
    }

    pub fn handle(self: &Arc<Self>, mut event: Event) {
        log::trace!("rdma_cm event {} with status {} for id {}", event.kind, event.status, event.key);
        let Some((adapter, place)) = self.find(event.key) else { return };
        let mut record = place.lock();
        let Some(Record { id, role }) = &mut *record else { return };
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
                    let (key, request) = (id.key, Record { id: id.into(), role: Role::Request });
                    self.records.lock().insert(key, (adapter, Arc::new(Mutex::new(Some(request)))));
                    sink.request(incoming);
                }
                true
            }
            Role::Anchor(path) => {
                if event.kind == RDMA_CM_EVENT_DEVICE_REMOVAL {
                    path.upgrade().inspect(|path| path.fail("the device was removed"));
                }
                true
            }
            Role::Request if event.kind == RDMA_CM_EVENT_REJECTED => {
                *role = Role::Withdrawn;
                true
            }
            Role::Request | Role::Withdrawn => true,
        };
        drop(record);
        if !keep {
            // Destroying the id of a connection that the peer ended sends the answer that it waits for.
            self.remove(event.key);
        }
    }
}
