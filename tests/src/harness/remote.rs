//! A passive side on another host.

use std::io::{self, Read};
use std::net::{SocketAddr, TcpListener, TcpStream};
use std::time::{Duration, Instant};

use super::{Worker, time_limit};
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

/// Waits for the other host, which may still be starting.
pub(super) fn connect(address: SocketAddr) -> io::Result<TcpStream> {
    let deadline = Instant::now() + 4 * time_limit();
    loop {
        match TcpStream::connect_timeout(&address, time_limit()) {
            Ok(stream) => return stream.set_nodelay(true).map(|()| stream),
            Err(_) if Instant::now() < deadline => std::thread::sleep(Duration::from_millis(100)),
            Err(error) => return Err(io::Error::other(format!("no passive side at {address}: {error}"))),
        }
    }
}

/// Starts a passive worker for each connection but the first. That is the supervisor's, and the run ends with it.
pub(super) fn serve(address: SocketAddr, subject: &Subject) -> io::Result<()> {
    let listener = TcpListener::bind(address)?;
    let (mut run, _) = listener.accept()?;
    let environment = subject.environment.clone();
    std::thread::spawn(move || -> io::Result<()> {
        let mut worker = None;
        loop {
            let (stream, _) = listener.accept()?;
            stream.set_nodelay(true)?;
            worker.replace(Worker::start("passive:0", &environment, stream)?);
        }
    });
    run.read(&mut [0]).map(drop)
}
