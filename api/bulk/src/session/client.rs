//! The side of a session that connects rails, and connects them again.

use std::io;
use std::net::SocketAddr;
use std::sync::Arc;
use std::time::{Duration, Instant};

use dat_core::{Address, ConnChange, ConnEvent, EndpointConfig, Event};
use zerocopy::IntoBytes;

use super::routes::{self, Route, Source};
use super::{Rail, Role, Session, Slot, Stage, publish_end, spawn};
use crate::Transport;
use crate::admission::Applicant;
use crate::agent::AgentCore;
use crate::handshake::{Answer, BACKLOG_FULL, CHALLENGE, Hello, NO_SESSION, UNREAD_FULL, WRONG_SECRET};
use crate::message::{Message, Place};
use crate::names::random;
use crate::names::{qualifier, resolve};
use crate::names::{rdma_time, tcp_address_for};
use crate::peer::Shared;
use crate::{Error, ErrorKind, Result};

/// The pause after a failed attempt doubles from the first, up to a limit that is lower for a path that has worked.
const FIRST_PAUSE: Duration = Duration::from_millis(20);
const LONGEST_PAUSE: Duration = Duration::from_millis(500);
const LONGEST_PAUSE_UNPROVEN: Duration = Duration::from_secs(30);
/// A later attempt is given up sooner than the first, since its own resends grow far apart while a link is down.
const RETRY_TIME: Duration = Duration::from_secs(3);

pub(super) struct Client {
    name: String,
    server: SocketAddr,
    secret: Vec<u8>,
    /// By path.
    attempts: Vec<Attempts>,
    last_serial: u32,
    is_asking: bool,
    /// How long the paths get before a connect makes do with those that are up, and when that ends.
    brief: Duration,
    ready_at: Option<Instant>,
}

struct Attempts {
    route: Route,
    /// The request that is under way.
    hello: Hello,
    /// Absent while there is a rail.
    next_at: Option<Instant>,
    pause: Duration,
    has_been_tried: bool,
    has_worked: bool,
}

impl Attempts {
    fn new(route: Route, now: Instant) -> Self {
        let (hello, next_at) = (Hello::default(), Some(now));
        Self { route, hello, next_at, pause: FIRST_PAUSE, has_been_tried: false, has_worked: false }
    }
}

fn describe(name: &str, error: &Error) -> Error {
    Error::new(error.kind(), format_args!("cannot connect to {name}: {error}"))
}

impl Client {
    pub fn describe(&self, error: &Error) -> Error {
        describe(&self.name, error)
    }
}

pub(crate) fn start(shared: &Arc<Shared>, name: String) -> Result<()> {
    spawn(shared, move |shared| match call_any(&shared.agent, &name) {
        Ok((id, client)) => {
            shared.address.get_or_init(|| client.server);
            let ready_by = Instant::now() + shared.agent.options.connect_timeout;
            Session::new(shared, id, Role::Client(client), ready_by).run();
        }
        Err(error) => publish_end(&shared, describe(&name, &error)),
    })
}

/// Calls each of a name's addresses until one gives a challenge.
fn call_any(agent: &AgentCore, name: &str) -> Result<(u64, Client)> {
    let (addresses, mut kind, mut causes) = (resolve(name)?, ErrorKind::Invalid, Vec::new());
    for server in &addresses {
        let error = match call(agent, name, *server) {
            Ok(answered) => return Ok(answered),
            Err(error) => error,
        };
        kind = error.kind();
        causes.push(if addresses.len() == 1 { error.to_string() } else { format!("at {server}, {error}") });
    }
    Err(Error::new(kind, causes.join("; ")))
}

fn call(agent: &AgentCore, name: &str, mut server: SocketAddr) -> Result<(u64, Client)> {
    let device = agent.devices.open(Transport::Tcp, &Address::from(tcp_address_for(&mut server)).to_string())?;
    let (queue, start) = (device.adapter.create_queue(2)?, Instant::now());
    let endpoint = device.adapter.create_endpoint(&EndpointConfig::new(&device.zone, &queue))?;
    let place = Place { provider: "tcp".into(), address: server.into(), qualifier: qualifier(server.port()) };
    let hello = Hello::new(0, 0, 0, random()?);
    let applicant = Applicant::new(&agent.admission, &hello, server)?;
    // Whoever answers is not known yet, and gets nothing that depends on the secret.
    let request = hello.request(&[]);
    endpoint.connect_once((place.address, place.qualifier), request.as_bytes(), Some(agent.options.connect_timeout))?;
    let Event::Connection(event) = queue.wait(None)? else { return Err(Error::io(io::ErrorKind::Other, "no answer")) };
    let answer = Answer::decode(&event.private_data).filter(|answer| answer.verdict == CHALLENGE);
    let id = answer.ok_or_else(|| refusal(agent, &event))?.challenge.get();
    let secret = applicant.secret(id)?;
    let attempts = vec![Attempts::new(Route { place, source: Source::Device(device) }, start)];
    let (name, brief) = (name.into(), rdma_time(start.elapsed()));
    Ok((id, Client { name, server, secret, attempts, last_serial: 0, is_asking: true, brief, ready_at: None }))
}

fn refusal(agent: &AgentCore, event: &ConnEvent) -> Error {
    let refused = |why| Error::io(io::ErrorKind::ConnectionRefused, why);
    match (event.change, Answer::decode(&event.private_data).map(|answer| answer.verdict)) {
        (_, Some(WRONG_SECRET)) => agent.admission.refusal(),
        (_, Some(NO_SESSION)) => refused("the listener does not know this peer"),
        (_, Some(BACKLOG_FULL)) => refused("the listener's backlog is full"),
        (_, Some(UNREAD_FULL)) => {
            refused("the listener's backlog is full of notifications from peers that it never accepted")
        }
        (_, Some(_)) => refused("the listener could not set up a connection; its log says why"),
        (ConnChange::NonPeerRejected, _) => refused("no listener for bulk transfers is there"),
        (ConnChange::PeerRejected | ConnChange::Established, _) => refused("another kind of listener is there"),
        (ConnChange::TimedOut, _) => Error::new(ErrorKind::TimedOut, &event.cause),
        (ConnChange::Unreachable, _) => Error::io(io::ErrorKind::HostUnreachable, &event.cause),
        _ => Error::io(io::ErrorKind::ConnectionReset, &event.cause),
    }
}

impl Session {
    fn client(&mut self) -> Option<&mut Client> {
        if let Role::Client(client) = &mut self.role { Some(client) } else { None }
    }

    /// Starts the attempts that are due. Returns whether it did anything.
    pub(super) fn connect_rails(&mut self) -> bool {
        let mut has_acted = false;
        for path in 0..self.paths.len() {
            let next_at = self.client().and_then(|client| client.attempts[path].next_at);
            if next_at.is_some_and(|at| !self.is_closing() && self.is_due(at)) {
                self.connect(path).unwrap_or_else(|error| self.cannot_connect(path, error));
                has_acted = true;
            }
        }
        has_acted | self.check_ready()
    }

    fn connect(&mut self, path: usize) -> Result<()> {
        let (Role::Client(client), agent) = (&mut self.role, &self.shared.agent) else { return Ok(()) };
        client.last_serial += 1;
        let attempts = &mut client.attempts[path];
        (attempts.hello, attempts.next_at) = (Hello::new(self.id, path, client.last_serial, random()?), None);
        let rail = Rail::new(attempts.route.source.open(&agent.devices)?, client.last_serial)?;
        let (Place { address, qualifier, .. }, timeout) = (&attempts.route.place, agent.options.connect_timeout);
        let timeout = if attempts.has_been_tried { timeout.min(RETRY_TIME.max(2 * client.brief)) } else { timeout };
        let request = attempts.hello.request(&client.secret);
        rail.endpoint.connect_once((*address, *qualifier), request.as_bytes(), Some(timeout))?;
        self.paths[path].rail = Some(rail);
        Ok(())
    }

    /// Returns whether a rail that has been established leads to the peer. If not, it has been ended.
    pub(super) fn check_acceptance(&mut self, path: usize, event: &ConnEvent) -> bool {
        let Role::Client(client) = &mut self.role else { return true };
        let attempts = &mut client.attempts[path];
        let is_genuine = attempts.hello.is_accepted_by(&event.private_data, &client.secret);
        if is_genuine {
            (attempts.has_been_tried, attempts.has_worked, attempts.pause) = (true, true, FIRST_PAUSE);
        } else {
            self.cannot_connect(path, self.shared.agent.admission.refusal());
        }
        is_genuine
    }

    pub(super) fn attempt_failed(&mut self, path: usize, event: &ConnEvent) {
        self.cannot_connect(path, refusal(&self.shared.agent, event));
    }

    fn cannot_connect(&mut self, path: usize, error: Error) {
        if path == 0 && matches!(self.stage, Stage::Connecting(_)) {
            return self.end(error);
        }
        let is_refused =
            matches!(error.kind(), ErrorKind::Io(io::ErrorKind::ConnectionRefused) | ErrorKind::WrongSecret);
        if path == 0 {
            self.has_exited = is_refused;
        } else if self.client().is_some_and(|client| !std::mem::replace(&mut client.is_asking, true)) {
            // The listener may have moved, if its adapter had to be opened again.
            self.channel.push(Message::AskPlaces);
        }
        if self.paths[path].rail.is_some() {
            return self.end_rail(path, &error.to_string());
        }
        self.update_path(path, |path| path.cause = error.to_string());
        self.schedule_attempt(path, false);
    }

    pub(super) fn schedule_attempt(&mut self, path: usize, was_up: bool) {
        let Role::Client(client) = &mut self.role else { return };
        let attempts = &mut client.attempts[path];
        let (pause, longest) =
            (attempts.pause, if attempts.has_worked { LONGEST_PAUSE } else { LONGEST_PAUSE_UNPROVEN });
        (attempts.has_been_tried, attempts.next_at) = (true, Some(if was_up { self.now } else { self.now + pause }));
        attempts.pause = if was_up { pause } else { (2 * pause).min(longest) };
    }

    pub(super) fn take_places(&mut self, places: Vec<Place>) {
        let Role::Client(client) = &mut self.role else { return };
        client.is_asking = false;
        client.ready_at.get_or_insert(self.now + client.brief);
        let (first_new, called) = (client.attempts.len(), client.attempts[0].route.place.clone());
        for route in routes::choose(&self.shared.agent.devices, (client.server, &called), places) {
            let is_same = |known: &&mut Attempts| known.route.leads_like(&route);
            match client.attempts[1..].iter_mut().find(is_same) {
                Some(known) if known.route.place != route.place => {
                    (known.route, known.next_at) = (route, known.next_at.map(|_| self.now));
                }
                Some(_) => {}
                None => client.attempts.push(Attempts::new(route, self.now)),
            }
        }
        client.attempts.truncate(crate::message::MAX_PATHS);
        self.paths.resize_with(client.attempts.len(), Slot::default);
        let new: Vec<_> = client.attempts.iter().map(|it| it.route.place.clone()).enumerate().skip(first_new).collect();
        new.into_iter().for_each(|(path, place)| self.show_path(path, &place.provider, place.address));
    }

    /// Ends the connect once every path has been tried, or one is up and the rest are slow. Returns whether it has.
    fn check_ready(&mut self) -> bool {
        let (Role::Client(client), Stage::Connecting(_)) = (&self.role, &self.stage) else { return false };
        let Some(ready_at) = client.ready_at else { return false };
        let are_all_tried = client.attempts.iter().all(|attempts| attempts.has_been_tried);
        if self.rails().any(|(path, _)| path > 0) && (are_all_tried || self.is_due(ready_at)) {
            self.stage = Stage::Open;
            self.channel.push(Message::Ready);
            self.shared.publish(|view| view.is_ready = true);
        } else if are_all_tried {
            let causes = Some(self.causes().join("; ")).filter(|causes| !causes.is_empty());
            let why = causes.unwrap_or("the two sides have no transport in common".into());
            self.end(Error::io(io::ErrorKind::NetworkUnreachable, format_args!("no path can carry data: {why}")));
        } else {
            return false;
        }
        true
    }
}
