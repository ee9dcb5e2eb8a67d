//! The thread that serves one peer.
//!
//! A path is one way to the peer, and a rail is one connection on it. The client makes every rail, and both sides use
//! them. Path 0 leads to the name's TCP port and carries no data, so it outlasts the rails that an abort has to cut.
//!
//! Batches are cut into pieces, which go to whichever of the best rails has room. When a rail ends, its pieces are posted
//! again, but not before the peer has confirmed that it has closed its end too.

mod channel;
mod client;
mod control;
mod failover;
mod files;
mod jobs;
mod pace;
mod posting;
mod rail;
mod routes;
mod server;

use std::collections::{BTreeSet, HashMap, VecDeque};
use std::sync::Arc;
use std::time::{Duration, Instant};

use channel::Channel;
use client::Client;
pub(super) use client::start as start_client;
pub(super) use control::CREDIT_STEP;
use dat_core::Endpoint;
use dat_core::provider::fork;
pub(super) use jobs::Job;
use pace::Pace;
use rail::Rail;
pub(super) use rail::Signal;
pub(super) use server::start as start_server;

use super::listener::Server;
use super::memory::Claim;
use super::message::Message;
use super::peer::{Command, Shared};
use super::{Error, ErrorKind, Path, Result};

/// How long the thread goes on polling after its last work.
const SPIN_TIME: Duration = Duration::from_micros(200);
/// How long a side that closes waits for the other.
const CLOSE_TIME: Duration = Duration::from_secs(1);

/// A path, as its session knows it.
#[derive(Default)]
struct Slot {
    rail: Option<Rail>,
    last_serial: u32,
    pace: Pace,
}

enum Role {
    Client(Client),
    Server(Arc<Server>),
}

#[derive(Clone, Copy)]
enum Stage {
    /// Until the client has tried its paths, or this time has passed.
    Connecting(Instant),
    Open,
    /// With the number that confirms this side's `Close`, once that has been sent.
    Closing {
        until: Instant,
        confirmed_by: Option<u64>,
    },
    Over,
}

struct Session {
    shared: Arc<Shared>,
    id: u64,
    role: Role,
    stage: Stage,
    paths: Vec<Slot>,
    channel: Channel,
    now: Instant,
    /// The time of the next check, which each pass finds anew.
    wake_at: Option<Instant>,

    jobs: HashMap<u64, Box<Job>>,
    /// Those that have pieces to post, in turn.
    runnable: VecDeque<u64>,
    /// Those that no rail can carry now, that wait for an echo, and that wait for room for their notification.
    pathless: BTreeSet<u64>,
    flushing: BTreeSet<u64>,
    uncredited: BTreeSet<u64>,
    /// Jobs by the message whose acknowledgement they need, and by the time of their next check.
    unconfirmed: BTreeSet<(u64, u64)>,
    alarms: BTreeSet<(Instant, u64)>,

    /// No piece is posted until this many messages have been acknowledged.
    fenced_by: u64,
    /// Rails that the device would not give up, with the memory that it may still fill.
    unfreed: Vec<(u32, Endpoint, Vec<Arc<Claim>>)>,
    /// Since when no rail has been up, and whether path 0 has shown that the peer's process is gone.
    down_since: Option<Instant>,
    has_exited: bool,
    last_cause: String,
}

fn spawn(shared: &Arc<Shared>, run: impl FnOnce(Arc<Shared>) + Send + 'static) -> Result<()> {
    let own = shared.clone();
    let thread = fork::spawn("udapl-peer", move || super::memory::with_bus_errors(|| run(own)));
    let thread = thread.map_err(|error| dat_core::Error::os("starting a thread", error))?;
    shared.thread.get_or_init(|| thread.thread().clone());
    Ok(())
}

/// Tells the program that a session has ended. A batch that comes later gets the same error.
fn publish_end(shared: &Shared, error: Error) {
    shared.view.lock().ending.get_or_insert((error, false));
    let unread = shared.commands.lock().take();
    drop(unread);
    shared.publish(|view| view.is_over = true);
}

impl Session {
    fn new(shared: Arc<Shared>, id: u64, role: Role, ready_by: Instant) -> Self {
        Self {
            shared,
            id,
            role,
            stage: Stage::Connecting(ready_by),
            paths: vec![Slot::default()],
            channel: Channel::default(),
            now: Instant::now(),
            wake_at: None,
            jobs: HashMap::new(),
            runnable: VecDeque::new(),
            pathless: BTreeSet::new(),
            flushing: BTreeSet::new(),
            uncredited: BTreeSet::new(),
            unconfirmed: BTreeSet::new(),
            alarms: BTreeSet::new(),
            fenced_by: 0,
            unfreed: Vec::new(),
            down_since: None,
            has_exited: false,
            last_cause: String::new(),
        }
    }

    fn run(mut self) {
        let (mut commands, mut events, mut requests, mut worked_at) = (Vec::new(), Vec::new(), Vec::new(), self.now);
        while !matches!(self.stage, Stage::Over) {
            (self.now, self.wake_at) = (Instant::now(), None);
            let is_spinning = self.now - worked_at < SPIN_TIME;
            self.shared.commands.lock().iter_mut().for_each(|list| std::mem::swap(list, &mut commands));
            let mut has_worked = !commands.is_empty();
            commands.drain(..).for_each(|command| self.obey(command));
            for path in 0..self.paths.len() {
                has_worked |= self.read_rail(path, is_spinning, &mut events);
            }
            has_worked |= self.check_rails() | self.check_jobs() | self.connect_rails();
            has_worked |= self.post_pieces(&mut requests) | self.send_messages();
            has_worked |= self.check_stage();
            if has_worked {
                worked_at = Instant::now();
            } else if is_spinning {
                std::thread::yield_now();
            } else if let Some(at) = self.wake_at {
                std::thread::park_timeout(at.saturating_duration_since(Instant::now()));
            } else {
                std::thread::park();
            }
        }
    }

    /// Returns whether the time has come, and otherwise has the thread wake for it.
    fn is_due(&mut self, at: Instant) -> bool {
        if at > self.now {
            self.wake_at = Some(self.wake_at.map_or(at, |earliest| earliest.min(at)));
        }
        at <= self.now
    }

    fn rails(&self) -> impl Iterator<Item = (usize, &Rail)> {
        self.paths.iter().enumerate().filter_map(|(path, slot)| Some((path, slot.rail.as_ref().filter(|it| it.is_up)?)))
    }

    fn path_of(&self, serial: u32) -> Option<usize> {
        self.paths.iter().position(|slot| slot.rail.as_ref().is_some_and(|rail| rail.serial == serial))
    }

    fn rail(&mut self, path: usize) -> Option<&mut Rail> {
        self.paths[path].rail.as_mut()
    }

    fn update_path(&self, path: usize, change: impl FnOnce(&mut Path)) {
        self.shared.view.lock().paths.get_mut(path).and_then(Option::as_mut).map(change);
    }

    /// Why each path that is down is so.
    fn causes(&self) -> Vec<String> {
        let view = self.shared.view.lock();
        let down = view.paths.iter().flatten().filter(|path| path.state == super::PathState::Down);
        down.map(|path| format!("{}: {}", path.name, path.cause)).collect()
    }

    fn obey(&mut self, command: Command) {
        match command {
            Command::Run(id, job) => self.add_job(id, job),
            Command::Cancel(id) => self.abort(id, Error::new(ErrorKind::Cancelled, "the batch was cancelled")),
            Command::Revoked(loan) => _ = self.channel.push(Message::Revoked(loan)),
            Command::Taken(count) => _ = self.channel.push(Message::Taken(count)),
            Command::Places(places) => _ = self.channel.push(Message::Places(places)),
            Command::Accept(request, device, hello, answer) => self.accept(&request, device, &hello, &answer),
            Command::Cut(place) => {
                let view = self.shared.view.lock();
                let path = view.paths.iter().enumerate().filter(|(_, path)| path.is_some()).nth(place).map(|it| it.0);
                drop(view);
                path.into_iter().for_each(|path| self.end_rail(path, "this side cut it"));
            }
            Command::Close => {
                self.begin_closing(Error::new(ErrorKind::Cancelled, "this side has closed the peer"), None)
            }
        }
    }

    fn is_closing(&self) -> bool {
        matches!(self.stage, Stage::Closing { .. } | Stage::Over)
    }

    /// A side that has been told to close has nothing to confirm, and waits for the other to disconnect.
    fn begin_closing(&mut self, why: Error, confirmed_by: Option<u64>) {
        if self.is_closing() {
            return;
        }
        self.stage = Stage::Closing { until: self.now + CLOSE_TIME, confirmed_by };
        self.publish_notifications();
        self.shared.publish(|view| view.ending = Some((why.clone(), true)));
        self.jobs.keys().copied().collect::<Vec<_>>().into_iter().for_each(|id| self.abort(id, why.clone()));
    }

    /// Returns whether the stage has changed.
    fn check_stage(&mut self) -> bool {
        let is_alone = self.rails().next().is_none();
        let stage = self.stage;
        match stage {
            Stage::Connecting(until) if self.is_due(until) => {
                self.end(Error::new(ErrorKind::TimedOut, "no answer came within the timeout"));
            }
            Stage::Connecting(_) if self.is_abandoned() => {
                self.end(Error::new(ErrorKind::PeerLost, "the peer gave up its connect"));
            }
            Stage::Closing { until, confirmed_by } => {
                if is_alone || self.is_due(until) || confirmed_by.is_some_and(|count| self.channel.acked >= count) {
                    self.end(Error::new(ErrorKind::PeerLost, "the connection has been closed"));
                } else if confirmed_by.is_none() && self.jobs.is_empty() {
                    self.stage = Stage::Closing { until, confirmed_by: Some(self.channel.push(Message::Close)) };
                } else {
                    return false;
                }
            }
            Stage::Over => {}
            _ if is_alone => return self.check_peer_lost(),
            _ => {
                self.down_since = None;
                return false;
            }
        }
        true
    }

    fn end(&mut self, mut error: Error) {
        if let (Role::Client(client), Stage::Connecting(_)) = (&self.role, &self.stage) {
            error = client.describe(&error);
        }
        if std::mem::replace(&mut self.stage, Stage::Over).is_over() {
            return;
        }
        (0..self.paths.len()).for_each(|path| self.end_rail(path, &error.to_string()));
        self.jobs.keys().copied().collect::<Vec<_>>().into_iter().for_each(|id| self.abort(id, error.clone()));
        self.retry_unfreed();
        std::mem::forget(std::mem::take(&mut self.unfreed));
        self.publish_notifications();
        if let Role::Server(server) = &self.role {
            server.note_end(self.id);
        }
        publish_end(&self.shared, error);
    }
}

impl Stage {
    fn is_over(&self) -> bool {
        matches!(self, Self::Over)
    }
}

impl Drop for Session {
    /// After a panic, the rails must still close before the jobs give up their memory.
    fn drop(&mut self) {
        self.end(Error::new(ErrorKind::PeerLost, "the peer's thread panicked"));
    }
}
