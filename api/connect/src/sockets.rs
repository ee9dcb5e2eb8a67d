//! The sockets of calls, and the messages on them.

use std::future::poll_fn;
use std::io::{self, ErrorKind, Read};
use std::mem::MaybeUninit;
use std::net::SocketAddr;

use dat_core::provider::fork::CloseOnFork;
use socket2::{Domain, Type};

use crate::error::Cause;
use crate::names::canonical;
use crate::wire::{HEADER_LEN, MAGIC, Message, Refusal, VERSION, Verdict, decode, encode};
use crate::{Direction, Error, Result, Watched};

/// A non-blocking TCP or Unix stream socket.
pub type Socket = Watched<socket2::Socket>;

/// A write to a broken connection must not raise SIGPIPE in the program's process.
#[cfg(target_os = "linux")]
const SEND_FLAGS: i32 = libc::MSG_NOSIGNAL;
#[cfg(not(target_os = "linux"))]
const SEND_FLAGS: i32 = 0;

pub(crate) const STRANGER: &str = "what listens there is not this version's listener by name";

pub(crate) fn open(domain: Domain) -> Result<Socket> {
    #[cfg(target_os = "linux")]
    let open = || socket2::Socket::new(domain, Type::STREAM.nonblocking(), None);
    #[cfg(not(target_os = "linux"))]
    let open = || socket2::Socket::new(domain, Type::STREAM, None).and_then(|it| it.set_nonblocking(true).map(|()| it));
    CloseOnFork::open(open).map(Socket::new).map_err(|error| Error::os("making a socket", error))
}

fn open_tcp(address: SocketAddr) -> Result<Socket> {
    let socket = open(Domain::for_address(address))?;
    socket.set_tcp_nodelay(true)?;
    // Loopback has no congestion, and a default such as BBR would model and pace it all the same. Any will work, though.
    #[cfg(target_os = "linux")]
    if address.ip().is_loopback() {
        let _ = socket.set_tcp_congestion(b"reno");
    }
    Ok(socket)
}

/// Starts connecting. The first [`send`] waits for that, and fails if it does.
pub(crate) fn dial(source: Option<SocketAddr>, to: SocketAddr) -> Result<Socket> {
    let socket = open_tcp(to)?;
    source.map_or(Ok(()), |source| socket.bind(&source.into()))?;
    match socket.connect(&to.into()) {
        #[cfg(unix)]
        Err(error) if error.raw_os_error() == Some(libc::EINPROGRESS) => Ok(socket),
        Err(error) if error.kind() != ErrorKind::WouldBlock => Err(failure(error)),
        _ => Ok(socket),
    }
}

pub(crate) fn listen(address: SocketAddr) -> Result<Socket> {
    let socket = open_tcp(address)?;
    // On Windows the option would let a second listener take the port.
    socket.set_reuse_address(cfg!(unix))?;
    // Systems differ in whether `::` takes IPv4 connections by default.
    if address.is_ipv6() && address.ip().is_unspecified() {
        socket.set_only_v6(false)?;
    }
    socket.bind(&address.into())?;
    socket.listen(i32::MAX)?;
    Ok(socket)
}

/// The next caller, with its address if it has one. It inherits the listener's TCP options.
pub(crate) fn accept(listener: &socket2::Socket) -> io::Result<(Socket, Option<SocketAddr>)> {
    #[cfg(target_os = "linux")]
    let accept = || listener.accept4(libc::SOCK_NONBLOCK | libc::SOCK_CLOEXEC);
    #[cfg(not(target_os = "linux"))]
    let accept = || listener.accept().and_then(|accepted| accepted.0.set_nonblocking(true).map(|()| accepted));
    let (socket, peer) = CloseOnFork::open_with(accept)?;
    Ok((Socket::new(socket), peer.as_socket().map(canonical)))
}

pub(crate) fn local_address(socket: &Socket) -> Result<SocketAddr> {
    Ok(canonical(socket.local_addr()?.as_socket().ok_or(io::Error::from(ErrorKind::AddrNotAvailable))?))
}

fn failure(error: io::Error) -> Error {
    use ErrorKind::*;
    match error.kind() {
        ConnectionRefused => Error::refused("no udapl listener is there"),
        UnexpectedEof | ConnectionReset | ConnectionAborted | BrokenPipe => {
            Error::refused(format_args!("the call was cut off: the listener has closed, or {STRANGER}"))
        }
        _ => error.into(),
    }
}

async fn when_ready<T>(
    socket: &Socket,
    direction: Direction,
    mut call: impl FnMut(&socket2::Socket) -> io::Result<T>,
) -> Result<T> {
    poll_fn(|context| socket.poll_io(direction, context, &mut call, |_| false)).await.map_err(failure)
}

pub(crate) async fn send(socket: &Socket, mut bytes: &[u8]) -> Result<()> {
    while !bytes.is_empty() {
        let send = |socket: &socket2::Socket| match socket.send_with_flags(bytes, SEND_FLAGS) {
            // Windows says that while a connect is under way, and keeps the cause of a failed one apart.
            Err(error) if cfg!(windows) && error.kind() == ErrorKind::NotConnected => {
                Err(socket.take_error()?.unwrap_or(ErrorKind::WouldBlock.into()))
            }
            Err(error) if cfg!(windows) => Err(socket.take_error()?.unwrap_or(error)),
            sent => sent,
        };
        bytes = &bytes[when_ready(socket, Direction::Write, send).await?..];
    }
    Ok(())
}

/// Waits until the peer sends more, and fails if it leaves.
pub(crate) async fn await_bytes(socket: &Socket) -> Result<()> {
    when_ready(socket, Direction::Read, |socket| socket.peek(&mut [MaybeUninit::uninit()]).and_then(unless_ended))
        .await
        .map(drop)
}

fn unless_ended(count: usize) -> io::Result<usize> {
    if count == 0 { Err(ErrorKind::UnexpectedEof.into()) } else { Ok(count) }
}

async fn fill(socket: &Socket, mut rest: &mut [u8]) -> Result<()> {
    while !rest.is_empty() {
        let count = when_ready(socket, Direction::Read, |mut socket| socket.read(rest).and_then(unless_ended)).await?;
        rest = &mut rest[count..];
    }
    Ok(())
}

/// Reads the message that is due, and no byte past it. A refusal is an error.
pub(crate) async fn receive<M: Message>(socket: &Socket) -> Result<M> {
    let mut header = [0; HEADER_LEN];
    fill(socket, &mut header).await?;
    let [magic @ .., version, kind, low, middle, high] = header;
    let len = u32::from_le_bytes([low, middle, high, 0]) as usize;
    if magic == MAGIC && version != VERSION {
        let why = format!("the peer speaks version {version} of connecting by name, and this side {VERSION}");
        return Err(Error::new(ErrorKind::Unsupported, why));
    }
    if magic != MAGIC || ![M::KIND, Refusal::KIND].contains(&kind) || len > M::MAX_LEN {
        return Err(Error::refused(STRANGER));
    }
    let mut body = vec![0; len];
    fill(socket, &mut body).await?;
    let decoded = if kind == M::KIND { decode(&body).map(Ok) } else { decode(&body).map(refused).map(Err) };
    decoded.unwrap_or_else(|| Err(Error::refused(STRANGER)))
}

fn refused(Refusal { verdict, why }: Refusal) -> Error {
    Error::refused(&why).because(match verdict {
        Verdict::Failed => Cause::Other,
        Verdict::WrongSecret => Cause::WrongSecret,
        Verdict::OtherListener => Cause::OtherListener,
        Verdict::ByProgram => Cause::Refused(why),
        Verdict::NotOffered => Cause::NotOffered,
        Verdict::Unpaired => Cause::Unpaired,
    })
}

/// Sends a refusal, which a socket that has sent so little has room for. It fails only if the caller has gone.
pub(crate) fn refuse(socket: &Socket, error: &Error) {
    let verdict = match error.cause {
        Cause::Other => Verdict::Failed,
        Cause::WrongSecret => Verdict::WrongSecret,
        Cause::OtherListener => Verdict::OtherListener,
        Cause::Refused(_) => Verdict::ByProgram,
        Cause::NotOffered => Verdict::NotOffered,
        Cause::Unpaired => Verdict::Unpaired,
    };
    // The listener's words on a wrong secret would say how it is set.
    let why = if error.is_wrong_secret() { String::new() } else { error.to_string() };
    let why = why.chars().take(Refusal::MAX_LEN / 8).collect();
    let _ = socket.send_with_flags(&encode(&Refusal { verdict, why }), SEND_FLAGS);
    // Closing with unread bytes would reset the connection, and on some systems discard the refusal.
    let _ = socket.recv(&mut [MaybeUninit::uninit(); Refusal::MAX_LEN]);
}
