//! Taking peers at a name, and passing each later rail to its peer.

use std::collections::HashMap;
use std::net::SocketAddr;
use std::sync::{Arc, Weak};
use std::task::{Context, Poll};
use std::{fmt, io};

use connect::Request;
use locks::Mutex;

use crate::agent::AgentCore;
use crate::backlog::Backlog;
use crate::peer::{Hello, PeerCore, UNKNOWN_PEER};
use crate::waiters::{Waiters, poll_with_key};
use crate::{Call, Error, Peer, Result};

/// Takes peers at a name. They reconnect through its port, which stays in use until it and all of them have gone.
pub struct Listener {
    server: Arc<Server>,
    address: SocketAddr,
}

pub(crate) struct Server {
    agent: Arc<AgentCore>,
    state: Mutex<State>,
}

#[derive(Default)]
struct State {
    /// Absent once the port is free.
    port: Option<connect::Listener>,
    sessions: HashMap<u64, Weak<PeerCore>>,
    backlog: Backlog,
    tasks: Waiters,
    is_closed: bool,
}

impl Listener {
    pub(crate) fn start(agent: Arc<AgentCore>, name: String) -> Call<Self> {
        Call::new(async move {
            agent.check_process()?;
            agent.pools.workers.start()?;
            let server = Arc::new(Server { agent: agent.clone(), state: Mutex::default() });
            let handler = Arc::downgrade(&server);
            let port = agent.connector.listen(&name, move |request| Server::take(handler.clone(), request)).await?;
            let address = port.local_addr();
            server.state.lock().port = Some(port);
            Ok(Self { server, address })
        })
    }

    /// The address that it listens on.
    pub fn local_addr(&self) -> SocketAddr {
        self.address
    }

    /// Waits for a peer. As with a socket, peers connect whether or not this is waiting, up to 1,024 of them. Those
    /// that have left do not count, and still come out of this with their notifications.
    pub fn accept(&self) -> Call<Peer> {
        let server = self.server.clone();
        Call::new(async move {
            server.agent.check_process()?;
            let poll = |key, context: &mut Context<'_>| {
                let mut state = server.state.lock();
                let closed = || Err(Error::io(io::ErrorKind::NotConnected, "the listener has been closed"));
                let found = state.backlog.take().map(Ok).or_else(|| state.is_closed.then(closed));
                let _replaced = found.is_none().then(|| state.tasks.insert(key, context.waker()));
                drop(state);
                found.map_or(Poll::Pending, Poll::Ready)
            };
            let forget = |key| {
                let _waker = (!server.agent.is_inherited()).then(|| server.state.lock().tasks.remove(key));
            };
            poll_with_key(poll, forget).await
        })
    }

    /// Has it keep any number of peers, for a program that never calls [`accept`](Self::accept) and meets them in
    /// [`Agent::notification`](crate::Agent::notification). Each is kept until it has left and its notifications have been
    /// taken, or the listener is dropped.
    pub fn accept_all(&self) {
        if !self.server.agent.is_inherited() {
            self.server.state.lock().backlog.keeps_all = true;
        }
    }
}

impl Drop for Listener {
    fn drop(&mut self) {
        if self.server.agent.is_inherited() {
            return std::mem::forget(self.server.clone());
        }
        let backlog = self.server.change(|state| {
            state.is_closed = true;
            std::mem::take(&mut state.backlog)
        });
        if let count @ 1.. = backlog.unread_notifications() {
            log::warn!("closing {} with {count} unread notifications from the peers that it keeps", self.address);
        }
    }
}

impl fmt::Debug for Listener {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Listener").field(&self.address).finish()
    }
}

impl Server {
    /// Makes a change, wakes whoever waits, and frees the port if nothing needs it. What it gives can be dropped unlocked.
    fn change<T>(&self, change: impl FnOnce(&mut State) -> T) -> T {
        let (mut state, mut to_wake) = (self.state.lock(), Vec::new());
        let given = change(&mut state);
        state.tasks.move_to(&mut to_wake);
        let port = (state.is_closed && state.sessions.is_empty()).then(|| state.port.take());
        drop(state);
        drop(port);
        to_wake.into_iter().for_each(crate::waiters::wake);
        given
    }

    pub fn note_ready(&self, session: u64) {
        self.change(|state| state.backlog.note_ready(session));
    }

    pub fn note_end(&self, session: u64) {
        self.change(|state| (state.sessions.remove(&session), state.backlog.note_end(session)));
    }

    pub fn note_read(&self, session: u64) {
        let _forgotten = self.state.lock().backlog.note_read(session);
    }

    async fn take(server: Weak<Self>, request: Request) {
        let Some(hello) = Hello::decode(&request.data) else {
            return request.refuse("the listener has another version of bulk transfers");
        };
        match server.upgrade().ok_or(UNKNOWN_PEER).and_then(|server| server.find(&hello, request.route.peer)) {
            Ok(peer) => peer.accept(request, hello).await,
            Err(why) => request.refuse(why),
        }
    }

    /// Finds a rail's peer, or makes it if the rail is its first.
    fn find(self: &Arc<Self>, hello: &Hello, address: SocketAddr) -> Result<Arc<PeerCore>, &'static str> {
        let (key, mut state) = (hello.server_key(), self.state.lock());
        if !hello.is_first() {
            return state.sessions.get(&key).and_then(Weak::upgrade).ok_or(UNKNOWN_PEER);
        }
        if state.is_closed || state.sessions.contains_key(&key) {
            return Err("no listener for bulk transfers is there");
        }
        state.backlog.check_room()?;
        let peer = PeerCore::accepted(&self.agent, self.clone(), hello, address);
        state.sessions.insert(key, Arc::downgrade(&peer));
        state.backlog.add(key, peer.handle());
        Ok(peer)
    }
}
