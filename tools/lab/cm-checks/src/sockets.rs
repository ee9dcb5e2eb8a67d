//! The check itself as the peer of a listener's socket.

use std::io::{ErrorKind, Read, Write};
use std::net::{Shutdown, TcpListener, TcpStream};

use cm::wire::{self, Block, HEADER_LEN, Message, Op};
use dat_core::{Close, ConnChange, Listener};

use crate::Outcome;
use crate::side::{DEAD_PEER_TIME, HOST, Side, TIME_LIMIT, door, ghost};

const READY: [u8; 4] = [0, 9, 0, 5];

fn call(listener: &Listener) -> Outcome<TcpStream> {
    let stream = TcpStream::connect(door(listener))?;
    stream.set_read_timeout(TIME_LIMIT)?;
    stream.set_nodelay(true)?;
    Ok(stream)
}

fn read<const LEN: usize>(mut stream: &TcpStream) -> Outcome<[u8; LEN]> {
    let mut bytes = [0; LEN];
    stream.read_exact(&mut bytes)?;
    Ok(bytes)
}

fn await_close(mut stream: TcpStream) -> Outcome {
    match stream.read_to_end(&mut Vec::new()) {
        Err(error) if error.kind() != ErrorKind::ConnectionReset => Err(format!("not closed: {error}").into()),
        _ => Ok(()),
    }
}

fn request() -> Vec<u8> {
    Message::new(Op::Request, &ghost(), Block::socket((HOST, 0).into())).encode()
}

pub fn a_peer_that_says_nothing_is_closed() -> Outcome {
    let servers = [Side::open("openib")?, Side::open("ucm")?];
    let listeners = [servers[0].listen(None)?, servers[1].listen(None)?];
    let mut half_a_request = call(&listeners[0])?;
    half_a_request.write_all(&request()[..100])?;
    [half_a_request, call(&listeners[0])?, call(&listeners[1])?].into_iter().try_for_each(await_close)
}

pub fn nonsense_disturbs_nothing() -> Outcome {
    let changed = |offset: usize, value| {
        let mut bytes = request();
        bytes[offset] = value;
        bytes
    };
    let old_version = changed(1, 5);
    let (unknown_op, too_much_data, unknown_type) = (changed(3, 99), changed(16, 1), changed(63, 9));
    let (short, long) = (request()[..50].to_vec(), request().repeat(20));
    for name in ["openib", "ucm"] {
        let (client, server) = (Side::open(name)?, Side::open(name)?);
        let (listener, clients_own) = (server.listen(None)?, client.listen(None)?);
        let endpoints = client.connect(&server, &listener)?;
        // On ucm, this takes the client's name, and then hangs up as a dying client would.
        let impostor = match name {
            "ucm" => read::<HEADER_LEN>(&call(&clients_own)?)?.to_vec(),
            _ => wire::handshake(ghost().address),
        };
        for bytes in [&old_version, &unknown_op, &too_much_data, &unknown_type, &short, &long, &impostor] {
            let mut stream = call(&listener)?;
            stream.write_all(bytes)?;
            // The listener may have reset it by now.
            let _ = stream.shutdown(Shutdown::Write);
            await_close(stream)?;
        }
        server.expect_silence()?;
        client.send(&server, &endpoints)?;
        client.connect(&server, &listener)?;
    }
    Ok(())
}

/// The check stands between two adapters, and holds the confirmation back.
pub fn data_before_the_confirmation_establishes_once() -> Outcome {
    let (client, server) = (Side::open("openib")?, Side::open("openib")?);
    let (listener, relay) = (server.listen(None)?, TcpListener::bind((HOST, 0))?);
    let active = client.dial(&server, u64::from(relay.local_addr()?.port()) - 1000)?;
    let ((mut to_client, _), mut to_server) = (relay.accept()?, call(&listener)?);
    for byte in read::<HEADER_LEN>(&to_client)? {
        to_server.write_all(&[byte])?;
    }
    let endpoints = [active, server.accept()?];
    to_client.write_all(&read::<HEADER_LEN>(&to_server)?)?;
    client.expect(ConnChange::Established)?;
    assert_eq!(read(&to_client)?, READY);

    server.expect_silence()?;
    client.send(&server, &endpoints)?;
    server.expect(ConnChange::Established)?;
    to_server.write_all(&READY)?;
    server.expect_silence()?;
    client.send(&server, &endpoints)?;

    endpoints[0].disconnect(Close::Abrupt)?;
    to_server.write_all(&read::<4>(&to_client)?)?;
    server.expect(ConnChange::Disconnected).map(drop)
}

pub fn a_dead_queue_pair_behind_a_live_socket_breaks() -> Outcome {
    let server = Side::with_dead_peer_time("openib", DEAD_PEER_TIME)?;
    let listener = server.listen(None)?;
    let mut stream = call(&listener)?;
    stream.write_all(&request())?;
    let _endpoint = server.accept()?;
    assert_eq!(Message::decode(&read::<HEADER_LEN>(&stream)?)?.op, Op::Reply);
    stream.write_all(&READY)?;
    server.expect(ConnChange::Established)?;
    server.expect(ConnChange::Broken)?;
    await_close(stream)
}
