//! The program's handle to a peer. Behind it, [`PeerCore`] drives a [session](crate::session) over real endpoints.

mod actions;
mod connecting;
mod core;
mod links;
mod local;
mod pages;
mod polling;
mod posting;
mod staging;
mod transfer;
mod wire;

use std::fmt::{self, Display};
use std::hash::{Hash, Hasher};
use std::net::SocketAddr;
use std::sync::Arc;
use std::time::Instant;

pub(crate) use connecting::{Hello, UNKNOWN_PEER};
pub(crate) use links::Links;
pub use pages::PageLoan;
pub(crate) use polling::Leave;
pub use transfer::Transfer;

pub(crate) use self::core::PeerCore;
use self::core::State;
use crate::session::Session;
use crate::{Batch, Call, Counters, Error, Path, Result, Spin};

/// Another agent, and all the paths to it. Either side can run batches. Clones share it, and the last to go closes it.
///
/// It prints as its name and its address.
#[derive(Clone)]
pub struct Peer(Arc<Handle>);

struct Handle(Arc<PeerCore>);

impl Drop for Handle {
    fn drop(&mut self) {
        if !self.0.agent.is_inherited() {
            self.0.tell(Session::close);
        }
    }
}

impl PeerCore {
    /// If the program has dropped its last, the session is closing.
    pub fn handle(self: &Arc<Self>) -> Peer {
        let mut known = self.handle.lock();
        Peer(known.upgrade().unwrap_or_else(|| {
            let handle = Arc::new(Handle(self.clone()));
            *known = Arc::downgrade(&handle);
            handle
        }))
    }

    pub fn handle_if_open(self: &Arc<Self>) -> Option<Peer> {
        let is_open = self.state.lock().is_open();
        is_open.then(|| self.handle.lock().upgrade())?.map(Peer)
    }
}

/// The next notification or the end of them, if either has come.
fn next_notification(core: &PeerCore, state: &mut State) -> Option<Result<Option<Vec<u8>>>> {
    if let Some(notification) = state.session.take_notification() {
        return Some(Ok(Some(notification)));
    }
    let (error, is_clean) = state.session.ending().filter(|_| state.session.unread().0 == 0)?;
    Some(if *is_clean { Ok(None) } else { Err(core.name_in(error.clone())) })
}

impl Peer {
    #[inline]
    fn core(&self) -> &Arc<PeerCore> {
        &self.0.0
    }

    /// The [name](crate::Options::name) that its agent has given itself. Others may have the same.
    pub fn name(&self) -> &str {
        self.core().identity.get().map_or("", |identity| &identity.name)
    }

    /// The address that was called, or that it called from. That of the agent itself is `0.0.0.0:0`.
    pub fn address(&self) -> SocketAddr {
        self.core().address.get().copied().unwrap_or(([0; 4], 0).into())
    }

    /// A number that its clones have, and no other peer.
    pub fn id(&self) -> u64 {
        self.core().key
    }

    /// Whether batches can still be run: neither side has closed, and it has not been lost.
    pub fn is_open(&self) -> bool {
        !self.core().agent.is_inherited() && self.core().state.lock().is_open()
    }

    /// The number of notifications that the program has not taken, and their bytes.
    pub(crate) fn unread(&self) -> (usize, usize) {
        self.core().state.lock().session.unread()
    }

    /// Starts a batch, behind those that are running, unless it is far shorter. It fails at once if a slice has any of its
    /// memory. This thread posts a short one itself, which on shm may finish it.
    pub fn run(&self, batch: &Batch) -> Transfer {
        Transfer::start(self, batch)
    }

    /// Sends a notification with no data, and succeeds when the peer's library has it. These and those of
    /// [`send`](Self::send) arrive in the order of the calls.
    pub fn notify(&self, notification: &[u8]) -> Transfer {
        self.run(&Batch::EMPTY.notify(notification))
    }

    /// Sends a notification, and does not wait. It arrives unless the peer is lost first, or this process exits before
    /// [`close`](Self::close) has finished.
    ///
    /// It fails with [`Busy`](crate::ErrorKind::Busy) while 64 MiB of them wait for a peer that is not reading.
    pub fn send(&self, notification: &[u8]) -> Result<()> {
        self.core().agent.check_process()?;
        let sent = self.core().call(|state| {
            self.core().fence_doubts(state);
            state.session.send(notification)
        });
        sent.map_err(|error| self.core().name_in(error))
    }

    /// Waits for the peer's next notification, or for `None` once either side has closed.
    pub fn notification(&self) -> Call<Option<Vec<u8>>> {
        let (peer, spinning) = (self.clone(), self.clone());
        let wait = async move { peer.core().until(|state| next_notification(peer.core(), state)).await? };
        Call::new(wait).polled_by(move || spinning.spin())
    }

    /// What [`notification`](Self::notification) would give at once, if anything. It never blocks, and a loop that keeps
    /// calling it does the library's work itself.
    pub fn try_notification(&self) -> Option<Result<Option<Vec<u8>>>> {
        let core = self.core();
        if let Err(error) = core.agent.check_process() {
            return Some(Err(error));
        }
        let take = || core.take(|state| next_notification(core, state));
        take().or_else(|| {
            core.poll_once();
            take()
        })
    }

    /// Polls for a while, until [`notification`](Self::notification) would not wait.
    #[doc(hidden)]
    pub fn spin(&self) -> Spin {
        let has_news = |state: &mut State| state.session.has_notification() || state.session.is_closing();
        self.core().spin(&self.core().notification_spinner, has_news)
    }

    /// Its paths, with their states and counters.
    pub fn paths(&self) -> Vec<Path> {
        if self.core().agent.is_inherited() {
            return Vec::new();
        }
        let mut state = self.core().state.lock();
        state.session.set_time(Instant::now());
        state.paths().into_iter().map(|(_, path)| path).collect()
    }

    /// Its totals, and the depths of its queues.
    pub fn counters(&self) -> Counters {
        if self.core().agent.is_inherited() { Counters::default() } else { self.core().counters() }
    }

    /// Cancels the unfinished batches, sends the notifications that are waiting, tells the peer, and disconnects. It gives
    /// up on a peer that has acknowledged nothing for a second.
    ///
    /// It fails, with [`Busy`](crate::ErrorKind::Busy), only while a GPU does not finish a copy. Call it again.
    pub fn close(&self) -> Call<()> {
        let peer = self.clone();
        if !peer.core().agent.is_inherited() {
            peer.core().tell(Session::close);
        }
        let outcome = |state: &mut State| match state.has_finished {
            true => Some(Ok(())),
            false => state.session.has_stuck_copies().then(|| Err(Error::stuck_copies())),
        };
        Call::new(async move { peer.core().until(outcome).await? })
    }

    /// Breaks the connections of one of its [`paths`](Self::paths), as a fault of the network would.
    #[doc(hidden)]
    pub fn cut(&self, path: usize) {
        let index = self.core().state.lock().paths().get(path).and_then(|(index, _)| *index);
        self.core().tell(|session| index.into_iter().for_each(|index| session.cut_path(index, "this side cut it")));
    }
}

impl PartialEq for Peer {
    fn eq(&self, other: &Self) -> bool {
        Arc::ptr_eq(self.core(), other.core())
    }
}

impl Eq for Peer {}

impl Hash for Peer {
    fn hash<H: Hasher>(&self, state: &mut H) {
        self.id().hash(state);
    }
}

impl Display for Peer {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        Display::fmt(self.core(), f)
    }
}

impl fmt::Debug for Peer {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Peer").field(&format_args!("{self}")).finish()
    }
}
