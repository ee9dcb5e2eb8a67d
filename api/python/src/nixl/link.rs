//! The connection to another agent.

use std::io;
use std::sync::Arc;
use std::sync::mpsc::{self, Receiver};
use std::time::{Duration, Instant};

use locks::Mutex;
use udapl::bulk::{self, Call, ErrorKind, Peer};

use super::error::{Result, Status};

/// Some programs remove an agent and add it again for each object that they fetch.
const LINGER_TIME: Duration = Duration::from_secs(30);
const RECONNECT_PAUSE: Duration = Duration::from_secs(1);

/// Random, and new for each agent. A notification that is its receiver's id only asks for a confirmation, and is not shown.
pub type AgentId = [u8; 16];

/// How an agent is reached.
#[derive(Clone, Default, pyo3::FromPyObject)]
pub struct Contact(pub String, pub Vec<u8>);

impl Contact {
    fn call(&self, agent: &bulk::Agent) -> Call<Peer> {
        let Self(addresses, secret) = self;
        agent.connect_with_secret(addresses, secret)
    }
}

pub struct Link {
    pub id: AgentId,
    pub contact: Contact,
    /// As in NIXL, an agent that cannot be reached fails its first transfer, and not the loading of its metadata.
    peer: Result<Peer>,
    /// Set while a task keeps it.
    kept_until: Mutex<Option<Instant>>,
}

impl Link {
    /// It blocks.
    pub fn connect(agent: &bulk::Agent, id: AgentId, contact: Contact) -> Arc<Self> {
        let peer = contact.call(agent).wait().map_err(|error| match error.kind() {
            ErrorKind::WrongSecret => Status::RemoteDisconnect.because("another agent now has that agent's port"),
            _ => Status::RemoteDisconnect.because(error),
        });
        Arc::new(Self { id, contact, peer, kept_until: Mutex::default() })
    }

    pub fn to_self(agent: &bulk::Agent, id: AgentId) -> Result<Arc<Self>> {
        let peer = Ok(agent.connect_to_self()?);
        Ok(Arc::new(Self { id, contact: Contact::default(), peer, kept_until: Mutex::default() }))
    }

    #[inline]
    pub fn peer(&self) -> Result<&Peer> {
        self.peer.as_ref().map_err(Clone::clone)
    }

    pub fn is_open(&self) -> bool {
        self.peer.as_ref().is_ok_and(Peer::is_open)
    }

    /// Keeps it for a while, though nothing else does.
    pub fn linger(self: &Arc<Self>) {
        if !self.is_open() || self.kept_until.lock().replace(Instant::now() + LINGER_TIME).is_some() {
            return;
        }
        let link = self.clone();
        let end = move || {
            let mut kept_until = link.kept_until.lock();
            kept_until.take_if(|until| *until <= Instant::now());
            *kept_until
        };
        // With no task it is closed at once, which costs only time.
        let _detached = connect::spawn(async move {
            while let Some(until) = end() {
                if connect::sleep_until(until).await.is_err() {
                    break;
                }
            }
        });
    }
}

/// Finds out when writes that the peer has not confirmed can land no more.
pub struct Doubt {
    task: connect::Task,
    ended: Receiver<()>,
}

impl Doubt {
    pub fn new(agent: &bulk::Agent, link: &Link) -> Result<Self> {
        let (agent, id, contact, mut peer) = (agent.clone(), link.id, link.contact.clone(), link.peer()?.clone());
        let (end, ended) = mpsc::channel();
        let task = connect::spawn(async move {
            // A confirmed notification ends the doubt, through any connection. So does the end of the agent.
            while peer.notify(&id).await.is_err() {
                match contact.call(&agent).await.map_err(|error| error.kind()) {
                    Ok(connected) => peer = connected,
                    Err(ErrorKind::WrongSecret | ErrorKind::Io(io::ErrorKind::ConnectionRefused)) => break,
                    Err(_) if connect::sleep_until(Instant::now() + RECONNECT_PAUSE).await.is_ok() => {}
                    Err(_) => return,
                }
            }
            let _unwanted = end.send(());
        })?;
        Ok(Self { task, ended })
    }

    /// It says so only once.
    pub fn ends_within(&self, patience: Duration) -> bool {
        self.ended.recv_timeout(patience).is_ok()
    }
}

impl Drop for Doubt {
    fn drop(&mut self) {
        self.task.abort();
    }
}
