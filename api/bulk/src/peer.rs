//! The program's handles to a peer and to its batches. The peer's [session](super::session) does the work.

use std::collections::VecDeque;
use std::fmt::{self, Display};
use std::net::SocketAddr;
use std::pin::Pin;
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, OnceLock};
use std::task::{Context, Poll, ready};
use std::thread::Thread;

use dat_core::ConnRequest;
use futures_channel::oneshot;
use locks::Mutex;

use super::agent::AgentCore;
use super::device::Device;
use super::handshake::{Answer, Hello};
use super::message::Place;
use super::session::{self, CREDIT_STEP, Job};
use super::{Batch, Call, Error, ErrorKind, Result};
use crate::Transport;
use crate::waiters::{Waiters, poll_with_key};

/// Another agent, and all the paths to it. Either side can run batches. Clones share it, and the last to go closes it.
#[derive(Clone)]
pub struct Peer(Arc<Handle>);

struct Handle(Arc<Shared>);

/// One way to a peer, with its counters.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Path {
    /// Its provider, and the peer's address on it.
    pub name: String,
    /// Its kind. Batches use all the paths of the best kind that is up.
    pub transport: Transport,
    /// Whether it can be used.
    pub state: PathState,
    /// The bytes that this side's batches have moved on it.
    pub bytes: u64,
    /// The requests of this side's that were in flight when it went down, and had to be repeated.
    pub retries: u64,
    /// Its recent speed while it was busy, in bytes per second; 0 before its first use.
    pub speed: f64,
    /// Why it last went down, or could not connect. It is empty if that has never happened.
    pub cause: String,
}

/// Whether a [`Path`] can be used.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum PathState {
    /// It is connected.
    Up,
    /// It is not. The side that connected keeps trying.
    Down,
}

impl Display for Path {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { name, bytes, retries, cause, .. } = self;
        match self.state {
            PathState::Up => write!(f, "{name}: up, {bytes} bytes, {retries} retries"),
            PathState::Down => write!(f, "{name}: down ({cause}), {bytes} bytes, {retries} retries"),
        }
    }
}

/// What other threads ask of a session.
pub(super) enum Command {
    Run(u64, Box<Job>),
    Cancel(u64),
    Revoked(u64),
    Taken(u64),
    /// With the answer that accepts it.
    Accept(ConnRequest, Arc<Device>, Hello, Answer),
    Places(Vec<Place>),
    /// Names the path by its place in [`Peer::paths`].
    Cut(usize),
    Close,
}

/// What a session shares with other threads.
pub(super) struct Shared {
    pub agent: Arc<AgentCore>,
    pub thread: OnceLock<Thread>,
    pub address: OnceLock<SocketAddr>,
    /// Absent once the session has ended.
    pub commands: Mutex<Option<Vec<Command>>>,
    pub view: Mutex<View>,
    last_job: AtomicU64,
}

#[derive(Default)]
pub(super) struct View {
    /// By number. The first carries no data, and so is absent, as are those that have never been tried.
    pub paths: Vec<Option<Path>>,
    pub notifications: VecDeque<Arc<[u8]>>,
    taken: u64,
    pub is_ready: bool,
    /// Why no further batch can run, and whether that is because a side has closed.
    pub ending: Option<(Error, bool)>,
    pub is_over: bool,
    waiters: Waiters,
}

impl Shared {
    pub fn new(agent: &Arc<AgentCore>) -> Arc<Self> {
        let (thread, address, view, last_job) = Default::default();
        Arc::new(Self { agent: agent.clone(), thread, address, commands: Mutex::new(Some(Vec::new())), view, last_job })
    }

    /// A session that has ended drops the command.
    pub fn send(&self, command: Command) {
        let mut commands = self.commands.lock();
        let Some(list) = commands.as_mut() else { return drop(commands) };
        list.push(command);
        drop(commands);
        self.thread.get().inspect(|thread| thread.unpark());
    }

    /// Changes what the program sees, and wakes its tasks.
    pub fn publish(&self, change: impl FnOnce(&mut View)) {
        let (mut view, mut to_wake) = (self.view.lock(), Vec::new());
        change(&mut view);
        view.waiters.move_to(&mut to_wake);
        drop(view);
        to_wake.into_iter().for_each(crate::waiters::wake);
    }

    async fn until<T>(&self, mut find: impl FnMut(&mut View) -> Option<T>) -> Result<T> {
        self.agent.check_process()?;
        let poll = |key, context: &mut Context<'_>| {
            let mut view = self.view.lock();
            let found = find(&mut view);
            let _replaced = found.is_none().then(|| view.waiters.insert(key, context.waker()));
            drop(view);
            found.map_or(Poll::Pending, Poll::Ready)
        };
        let forget = |key| {
            let _waker = (!self.agent.is_inherited()).then(|| self.view.lock().waiters.remove(key));
        };
        Ok(poll_with_key(poll, forget).await)
    }

    pub fn why_ended(&self) -> Error {
        let ending = self.view.lock().ending.clone();
        ending.map_or_else(|| Error::new(ErrorKind::PeerLost, "the peer's thread has ended"), |(error, _)| error)
    }
}

impl Drop for Handle {
    fn drop(&mut self) {
        if !self.0.agent.is_inherited() {
            self.0.send(Command::Close);
        }
    }
}

impl Peer {
    pub(super) fn new(shared: Arc<Shared>) -> Self {
        Self(Arc::new(Handle(shared)))
    }

    fn shared(&self) -> &Arc<Shared> {
        &self.0.0
    }

    /// The number of notifications that the program has not taken, and their bytes.
    pub(super) fn unread(&self) -> (usize, usize) {
        let unread = &self.shared().view.lock().notifications;
        (unread.len(), unread.iter().map(|notification| notification.len()).sum())
    }

    pub(super) fn connect(agent: &Arc<AgentCore>, name: String) -> Call<Self> {
        let peer = Self::new(Shared::new(agent));
        let started = agent.check_process().and_then(|()| session::start_client(peer.shared(), name));
        Call::new(async move {
            started?;
            let outcome = |view: &mut View| view.is_ready.then_some(Ok(())).or(view.ending.clone().map(|it| Err(it.0)));
            peer.shared().until(outcome).await??;
            Ok(peer)
        })
    }

    /// Starts a batch, beside any others. It fails at once if a slice has any of its memory.
    pub fn run(&self, batch: &Batch) -> Transfer {
        let (shared, (sender, outcome)) = (self.shared(), oneshot::channel());
        let id = shared.last_job.fetch_add(1, Ordering::Relaxed);
        match shared.agent.check_process().and_then(|()| Job::claim(batch)) {
            Ok(claim) => shared.send(Command::Run(id, Box::new(Job::new(batch, claim, sender)))),
            Err(error) => drop(sender.send(Err(error))),
        }
        Transfer { peer: self.clone(), id, outcome: Some(outcome) }
    }

    /// Sends a notification with no data. These arrive in the order of the calls.
    pub fn notify(&self, notification: &[u8]) -> Transfer {
        self.run(&Batch::EMPTY.notify(notification))
    }

    /// Waits for the peer's next notification, or for `None` once either side has closed.
    pub fn notification(&self) -> Call<Option<Vec<u8>>> {
        let peer = self.clone();
        let next = |view: &mut View| match view.notifications.pop_front() {
            Some(notification) => {
                view.taken += 1;
                Some(Ok(Some((notification, view.taken))))
            }
            None => view.ending.clone().map(|(error, is_clean)| if is_clean { Ok(None) } else { Err(error) }),
        };
        Call::new(async move {
            let Some((notification, taken)) = peer.shared().until(next).await?? else { return Ok(None) };
            if taken.is_multiple_of(CREDIT_STEP) {
                peer.shared().send(Command::Taken(taken));
            }
            Ok(Some(notification.to_vec()))
        })
    }

    /// Its paths, with their states and counters.
    pub fn paths(&self) -> Vec<Path> {
        if self.shared().agent.is_inherited() {
            return Vec::new();
        }
        self.shared().view.lock().paths.iter().flatten().cloned().collect()
    }

    /// Cancels the unfinished batches, tells the peer, and disconnects. That takes about a second at most.
    pub fn close(&self) -> Call<()> {
        let peer = self.clone();
        peer.shared().agent.check_process().iter().for_each(|()| peer.shared().send(Command::Close));
        Call::new(async move { peer.shared().until(|view| view.is_over.then_some(())).await })
    }

    /// Breaks the connection of one of its [`paths`](Self::paths), as a fault of the network would.
    #[doc(hidden)]
    pub fn cut(&self, path: usize) {
        self.shared().send(Command::Cut(path));
    }
}

impl fmt::Debug for Peer {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let mut fields = f.debug_tuple("Peer");
        self.shared().address.get().inspect(|address| _ = fields.field(address));
        fields.finish()
    }
}

/// One run of a batch. It goes on whether or not it is polled.
///
/// Once it has given its outcome, nothing of it reads or changes this side's memory, nor the peer's unless the error is
/// [in doubt](Error::is_in_doubt). Dropping it cancels it, and its memory is then busy until it has stopped.
#[must_use = "dropping it cancels it"]
pub struct Transfer {
    peer: Peer,
    id: u64,
    /// Absent once it has been given.
    outcome: Option<oneshot::Receiver<Result<()>>>,
}

impl Transfer {
    /// Blocks this thread until it has finished.
    pub fn wait(self) -> Result<()> {
        pollster::block_on(self)
    }

    /// Has it stop. Its outcome follows as promptly as after a [deadline](Batch::timeout), and is a success if it finished
    /// first. Other batches go on.
    pub fn cancel(&self) {
        if self.outcome.is_some() && !self.peer.shared().agent.is_inherited() {
            self.peer.shared().send(Command::Cancel(self.id));
        }
    }
}

impl Future for Transfer {
    type Output = Result<()>;

    fn poll(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<Self::Output> {
        let Some(receiver) = &mut self.outcome else { return Poll::Pending };
        let polled = Pin::new(receiver).poll(&mut Context::from_waker(&crate::waiters::contained(context.waker())));
        if polled.is_pending() {
            self.peer.shared().agent.check_process()?;
        }
        let outcome = ready!(polled).unwrap_or_else(|_| Err(self.peer.shared().why_ended()));
        self.outcome = None;
        Poll::Ready(outcome)
    }
}

impl Drop for Transfer {
    fn drop(&mut self) {
        self.cancel();
    }
}

impl fmt::Debug for Transfer {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Transfer").finish_non_exhaustive()
    }
}
