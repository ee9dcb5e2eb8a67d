//! Connections by name, held to the transport of the adapter under test.

use std::io::ErrorKind;
use std::pin::pin;

use udapl::task::{Connection, Options, Transport, block_on};

use super::endings::is_pending;
use super::prelude::*;
use super::streams::{self, NEEDS};
use crate::outcome::Stop;

pub(super) const CASES: &[Case] = &[
    solo!(a_stream_by_name_gives_what_a_socket_gives, TASK_3).needs(NEEDS),
    solo!(small_writes_by_name_fill_the_window_by_bytes, TASK_3).needs(NEEDS),
    solo!(messages_of_any_size_arrive_whole_and_in_order, TASK_4).needs(NEEDS),
    solo!(a_reader_that_takes_nothing_holds_back_its_sender, TASK_4).needs(NEEDS),
    solo!(a_malformed_long_message_breaks_the_connection_with_that_cause, TASK_4).needs(NEEDS),
    solo!(a_peer_reaches_no_memory_of_another_connection, TASK_7).needs(NEEDS),
    solo!(the_buffers_of_another_connection_work_in_every_request, TASK_7).needs(NEEDS),
    solo!(peers_that_left_with_nothing_sent_give_up_their_places, TASK_8).needs(NEEDS),
    solo!(a_message_longer_than_the_window_waits_for_the_accept, TASK_8).needs(NEEDS),
];

/// A listener, and the options that reach it.
fn listen(rig: &Rig, backlog: u32) -> Outcome<(udapl::task::Listener, Options)> {
    let transport = match &*rig.adapter.attributes().provider {
        "shm" => Transport::Shm,
        "tcp" => Transport::Tcp,
        "cma" => Transport::Rdma,
        other => return Err(Stop::skipped(format_args!("connections by name do not use {other}"))),
    };
    let Some(address) = rig.adapter.address().socket(0) else { fail!("the adapter has no IP address") };
    let options = Options::default().transports([transport]).backlog(backlog);
    Ok((block_on(options.listen(address))?, options))
}

pub(super) fn connect(rig: &Rig) -> Outcome<[Connection; 2]> {
    let (listener, options) = listen(rig, 1)?;
    let pair = [block_on(options.connect(listener.local_addr()))?, block_on(listener.accept())?];
    check_eq!(pair.each_ref().map(|end| end.route().map(|route| route.transport)), [Some(options.transports[0]); 2]);
    check_eq!(pair[0].peer_addr()?, pair[1].local_addr()?);
    Ok(pair)
}

fn a_stream_by_name_gives_what_a_socket_gives(rig: &Rig) -> Outcome {
    streams::compare_with_sockets(if rig.is_soft_roce() { 5 } else { 50 }, |_| connect(rig))
}

fn small_writes_by_name_fill_the_window_by_bytes(rig: &Rig) -> Outcome {
    streams::fill_with_small_writes(connect(rig)?, 1 << 20)
}

fn messages_of_any_size_arrive_whole_and_in_order(rig: &Rig) -> Outcome {
    const LENS: [usize; 9] = [0, 1, 131_071, 131_072, 131_073, 0, 262_144, 3_000_001, 7];
    let [near, far] = connect(rig)?;
    let (mut sends, zone) = (Vec::new(), near.zone());
    for (len, seed) in LENS.into_iter().zip(0..) {
        sends.push(near.send(zone.buffer_from(&pattern(seed, len))?));
    }
    // The reader keeps each message, and many more than the connection has buffers.
    let mut kept = Vec::new();
    for number in 0..LENS.len() + 60 {
        if number >= LENS.len() {
            near.send_bytes(&pattern(number as u64, 100)).detach();
        }
        kept.extend(block_on(far.recv())?);
    }
    for (seed, len) in LENS.into_iter().chain([100; 60]).enumerate() {
        same_bytes(&kept[seed], &pattern(seed as u64, len))?;
    }
    for (send, (len, seed)) in sends.into_iter().zip(LENS.into_iter().zip(0..)) {
        same_bytes(&block_on(send)?, &pattern(seed, len))?;
    }
    // One message is taken whole before anyone reads, and may be gathered from several buffers.
    let bytes = pattern(99, 2_000_000);
    let parts = [zone.buffer_from(&bytes[..70_001])?, zone.buffer(0)?, zone.buffer_from(&bytes[70_001..])?];
    check_eq!(block_on(near.post(Work::Send, parts, PostFlags::empty()))?.len, bytes.len());
    same_bytes(block_on(far.recv())?.as_deref().unwrap_or_default(), &bytes)
}

fn a_reader_that_takes_nothing_holds_back_its_sender(rig: &Rig) -> Outcome {
    let [near, far] = connect(rig)?;
    // Shorter messages are held by their bytes.
    let message = |number| [number; 5000];
    (0..16).try_for_each(|number| block_on(near.send_bytes(&message(number))))?;
    let mut held = pin!(near.send_bytes(&message(16)));
    // The other direction goes on, and its round trip leaves time for the held message to get through if it could.
    block_on(far.send_bytes(b"back"))?;
    check_eq!(block_on(near.recv())?.as_deref(), Some(&b"back"[..]));
    check!(is_pending(held.as_mut()));
    for number in 0..=16 {
        check_eq!(block_on(far.recv())?.as_deref(), Some(&message(number)[..]));
    }
    Ok(block_on(held)?)
}

fn a_peer_reaches_no_memory_of_another_connection(rig: &Rig) -> Outcome {
    // The memory is a client's and then a server's, and the stranger is the far end of a connection of the same kind.
    for owner in 0..2 {
        let own = connect(rig)?;
        let memory = own[owner].zone().expose(8, Access::REMOTE_READ | Access::REMOTE_WRITE)?;
        memory.write(0, b"personal")?;
        let peer = &own[1 - owner];
        check_eq!(&*block_on(peer.read(peer.buffer(8)?, memory.remote()))?, b"personal");
        for work in [Work::Read(memory.remote()), Work::Write(memory.remote())] {
            let other = connect(rig)?;
            let stranger = &other[1 - owner];
            let tried = block_on(stranger.post(work, stranger.zone().buffer_from(b"stranger")?, PostFlags::empty()));
            check_matches!(tried, Err(failure) if *failure.buffers[0] == *b"stranger");
        }
        let mut kept = [0; 8];
        memory.read(0, &mut kept)?;
        check_eq!(&kept, b"personal");
    }
    Ok(())
}

fn the_buffers_of_another_connection_work_in_every_request(rig: &Rig) -> Outcome {
    let ([near, far], [other, _]) = (connect(rig)?, connect(rig)?);
    for len in [0, 100, 200_000] {
        let bytes = pattern(len as u64, len);
        let buffer = block_on(near.send(other.zone().buffer_from(&bytes)?))?;
        same_bytes(&block_on(far.recv())?.map_or(vec![1], |message| message.to_vec()), &bytes)?;
        let memory = far.zone().expose(len + 1, Access::REMOTE_READ | Access::REMOTE_WRITE)?;
        let place = buffer.as_ptr();
        let buffer = block_on(near.write(buffer, memory.remote()))?;
        check_eq!(buffer.as_ptr(), place);
        let parts = [other.zone().buffer(len / 3)?, near.zone().buffer(len - len / 3)?];
        let read = block_on(near.post(Work::Read(memory.remote()), parts, PostFlags::empty()))?;
        same_bytes(&[&*read.buffers[0], &*read.buffers[1]].concat(), &bytes)?;
    }
    Ok(())
}

fn a_message_longer_than_the_window_waits_for_the_accept(rig: &Rig) -> Outcome {
    let ((listener, options), long) = (listen(rig, 1)?, pattern(1, 6 << 20));
    let send_to_backlog = || -> Outcome<_> {
        let client = poll_for("a place in the backlog", || match block_on(options.connect(listener.local_addr())) {
            Err(error) if error.kind() == ErrorKind::ConnectionRefused => Ok(None),
            made => Ok(Some(made?)),
        })?;
        let mut send = Box::pin(client.send_bytes(&long));
        // As much over another connection leaves time for it to get through if it could.
        let [near, far] = connect(rig)?;
        for _ in 0..3 {
            block_on(near.send_bytes(&long))?;
            block_on(far.recv())?;
        }
        check!(is_pending(send.as_mut()));
        Ok((client, send))
    };
    // One that gives up half-way holds no place.
    send_to_backlog()?.0.abort();
    let (client, send) = send_to_backlog()?;
    client.send_bytes(b"after").detach();
    let server = block_on(listener.accept())?;
    same_bytes(block_on(server.recv())?.as_deref().unwrap_or_default(), &long)?;
    check_eq!(block_on(server.recv())?.as_deref(), Some(&b"after"[..]));
    Ok(block_on(send)?)
}

fn a_malformed_long_message_breaks_the_connection_with_that_cause(rig: &Rig) -> Outcome {
    let mark = |chunks: u32| (Work::WriteWithImmediate(RemoteMemory::default(), 0x7544_8000 | chunks), 0);
    let cases = [
        (vec![mark(1)], "a message of 1 chunks"),
        (vec![mark(2049)], "a message of 2049 chunks"),
        (vec![mark(2), (Work::Send, 100)], "ends early"),
        (vec![mark(2), mark(2)], "ends early"),
        (vec![mark(2), (Work::Send, 128 << 10), (Work::Send, 0)], "ends early"),
    ];
    for (requests, cause) in cases {
        let [near, far] = connect(rig)?;
        block_on(near.send_bytes(b"before"))?;
        // The connection would refuse these, so they go past it. With no completion, it does not notice.
        for (work, len) in requests {
            let buffers = if work == Work::Send { near.zone().buffer(len)?.into() } else { Buffers::none() };
            near.endpoint().post(work, buffers, 0, PostFlags::SUPPRESS)?;
        }
        check_eq!(block_on(far.recv())?.as_deref(), Some(&b"before"[..]));
        let outcome = block_on(far.recv()).map(drop).map_err(|error| error.to_string());
        check!(outcome.as_ref().is_err_and(|why| why.contains(cause)), "expected {cause:?}, got {outcome:?}");
    }
    Ok(())
}

fn peers_that_left_with_nothing_sent_give_up_their_places(rig: &Rig) -> Outcome {
    let (listener, options) = listen(rig, 2)?;
    // The server hears of a departure a moment after its client has gone.
    let call = || {
        poll_for("a place in the backlog", || match block_on(options.connect(listener.local_addr())) {
            Err(error) if error.kind() == ErrorKind::ConnectionRefused => Ok(None),
            made => Ok(Some(made?)),
        })
    };
    let sender = call()?;
    sender.send_bytes(b"left behind").detach();
    block_on(sender.close())?;
    block_on(call()?.close())?;
    call()?.abort();
    drop(call()?);
    call()?;
    check_eq!(block_on(block_on(listener.accept())?.recv())?.as_deref(), Some(&b"left behind"[..]));
    Ok(())
}
