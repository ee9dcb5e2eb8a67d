//! A passive side on another host.

use std::io::{self, Read, Write};
use std::net::{SocketAddr, TcpListener, TcpStream};
use std::time::{Duration, Instant};

use udapl::bulk::{Agent, Options};
use udapl::task::Transport;

use super::{Worker, journal, time_limit};
use crate::Subject;

fn address_in(variable: &str) -> io::Result<Option<SocketAddr>> {
    let parse = |text: String| text.parse().map_err(|_| io::Error::other(format!("{variable} is not ADDRESS:PORT")));
    std::env::var(variable).ok().map(parse).transpose()
}

/// Where the passive side runs, if not on this host.
pub(super) fn other_host() -> io::Result<Option<SocketAddr>> {
    address_in("UDAPL_KIT_PEER")
}

pub(super) fn serving_address() -> io::Result<Option<SocketAddr>> {
    address_in("UDAPL_KIT_SERVE")
}

/// Whether the two sides are on different hosts.
pub(crate) fn is_between_hosts() -> bool {
    [other_host(), serving_address()].iter().any(|address| matches!(address, Ok(Some(_))))
}

/// What an admitted supervisor is given, written `PORT TOKEN`. Lines are plain sockets, since a case may cut their link for
/// a while, and each begins with the ticket.
#[derive(Clone)]
pub(super) struct Ticket(String);

impl Ticket {
    /// How a supervisor passes it to its workers.
    const VARIABLE: &str = "UDAPL_KIT_TICKET";

    fn new(port: u16) -> io::Result<Self> {
        let random = || getrandom::u64().map_err(|error| io::Error::other(error.to_string()));
        Ok(Self(format!("{port} {:016x}{:016x}", random()?, random()?)))
    }

    pub fn inherited() -> Self {
        Self(std::env::var(Self::VARIABLE).unwrap_or_default())
    }

    pub fn setting(&self) -> (String, String) {
        (Self::VARIABLE.into(), self.0.clone())
    }

    /// Opens a line to the host that gave it.
    pub fn connect(&self, mut address: SocketAddr) -> io::Result<TcpStream> {
        let port = self.0.split_once(' ').and_then(|(port, _)| port.parse().ok());
        address.set_port(port.ok_or_else(|| io::Error::other("the passive side gave no ticket"))?);
        let mut stream = retry(address, |_| true, || TcpStream::connect_timeout(&address, time_limit()))?;
        stream.set_nodelay(true)?;
        stream.write_all(self.0.as_bytes()).map(|()| stream)
    }

    fn is_shown_on(&self, mut stream: &TcpStream) -> io::Result<bool> {
        let mut shown = vec![0; self.0.len()];
        stream.set_read_timeout(Some(time_limit()))?;
        stream.read_exact(&mut shown)?;
        stream.set_read_timeout(None)?;
        stream.set_nodelay(true).map(|()| shown == self.0.as_bytes())
    }
}

/// The two sides admit each other as bulk agents do.
fn agent() -> io::Result<Agent> {
    let is_insecure = udapl::provider::env_number("UDAPL_KIT_INSECURE", 0..=1) == Some(1);
    let options = Options::default().transports([Transport::Tcp]).connect_timeout(time_limit());
    Ok(Agent::new(options.insecure(is_insecure))?)
}

/// Waits for the other host, which may still be starting.
fn retry<T>(
    address: SocketAddr,
    may_pass: impl Fn(&io::Error) -> bool,
    connect: impl Fn() -> io::Result<T>,
) -> io::Result<T> {
    let deadline = Instant::now() + 4 * time_limit();
    loop {
        match connect() {
            Ok(connected) => return Ok(connected),
            Err(error) if !may_pass(&error) => {
                return Err(io::Error::other(format!("{error}, which for the kit is UDAPL_KIT_INSECURE=1")));
            }
            Err(_) if Instant::now() < deadline => std::thread::sleep(Duration::from_millis(100)),
            Err(error) => return Err(io::Error::other(format!("no passive side at {address}: {error}"))),
        }
    }
}

/// Begins a run, which lasts for as long as the stream does.
pub(super) fn join(address: SocketAddr) -> io::Result<(Ticket, TcpStream)> {
    let (agent, is_not_refusal) = (agent()?, |error: &io::Error| error.kind() != io::ErrorKind::PermissionDenied);
    let peer = retry(address, is_not_refusal, || Ok(agent.connect(address).wait()?))?;
    let ticket = Ticket(String::from_utf8_lossy(&peer.notification().wait()?.unwrap_or_default()).into());
    peer.close().wait()?;
    ticket.connect(address).map(|run| (ticket, run))
}

/// Starts a passive worker for each line but the first. That is the supervisor's, and the run ends with it.
pub(super) fn serve(address: SocketAddr, subject: &Subject) -> io::Result<()> {
    journal::print_warnings();
    let (admitting, mut any_port) = (agent()?.listen(address).wait()?, address);
    any_port.set_port(0);
    let listener = TcpListener::bind(any_port)?;
    let (ticket, peer) = (Ticket::new(listener.local_addr()?.port())?, admitting.accept().wait()?);
    drop(admitting);
    peer.notify(ticket.0.as_bytes()).wait()?;
    peer.close().wait()?;

    let (to_server, lines) = crossbeam_channel::unbounded();
    std::thread::spawn(move || -> io::Result<()> {
        loop {
            let ((stream, caller), ticket, to_server) = (listener.accept()?, ticket.clone(), to_server.clone());
            // A silent caller must not hold up the run.
            std::thread::Builder::new().spawn(move || match ticket.is_shown_on(&stream) {
                Ok(true) => drop(to_server.send(stream)),
                _ => log::warn!("refusing {caller}, which is not part of this run"),
            })?;
        }
    });
    let mut run =
        lines.recv_timeout(4 * time_limit()).map_err(|_| io::Error::other("the active side opened no line"))?;
    let environment = subject.environment.clone();
    std::thread::spawn(move || -> io::Result<()> {
        let mut worker = None;
        for stream in lines {
            worker.replace(Worker::start("passive:0", &environment, stream)?);
        }
        Ok(())
    });
    run.read(&mut [0]).map(drop)
}
