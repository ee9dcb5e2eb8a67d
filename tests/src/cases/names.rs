//! Connections by name, held to the transport of the adapter under test.

use std::io::ErrorKind;

use udapl::task::{ByteStream, Connection, Options, StreamListener, Transport, block_on};

use super::endings::is_pending;
use super::prelude::*;
use super::{messages, streams};
use crate::outcome::Stop;

pub(super) const CASES: &[Case] = &[
    solo!(a_stream_by_name_gives_what_a_socket_gives, TASK_3),
    solo!(small_writes_by_name_fill_the_window_by_bytes, TASK_3),
    solo!(both_directions_by_name_flow_at_once, TASK_3),
    solo!(by_name_messages_of_any_size_arrive_whole_and_in_order, TASK_4),
    solo!(a_peer_reaches_no_memory_of_another_connection, TASK_7),
    solo!(the_buffers_of_another_connection_work_in_every_request, TASK_7),
    solo!(peers_that_left_with_nothing_sent_give_up_their_places, TASK_8),
    solo!(a_message_longer_than_the_window_waits_for_the_accept, TASK_8),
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

/// Two ends that use their link directly, where the transport has one.
fn connect_streams(rig: &Rig) -> Outcome<[Connection; 2]> {
    let (listener, options) = listen(rig, 1)?;
    let listener = StreamListener::from(listener);
    let pair = [block_on(ByteStream::connect_with(listener.local_addr()?, &options))?, block_on(listener.accept())?.0];
    check_eq!(pair[0].connection().route().map(|route| route.transport), Some(options.transports[0]));
    check_eq!(pair[0].peer_addr()?, pair[1].local_addr()?);
    Ok(pair.map(|stream| stream.connection().clone()))
}

fn a_stream_by_name_gives_what_a_socket_gives(rig: &Rig) -> Outcome {
    streams::compare_with_sockets(if rig.is_soft_roce() { 5 } else { 50 }, |_| connect_streams(rig))
}

fn small_writes_by_name_fill_the_window_by_bytes(rig: &Rig) -> Outcome {
    // A socket holds what its system gives it.
    streams::fill_with_small_writes(
        connect_streams(rig)?,
        if rig.subject.label.starts_with("tcp") { 50_000 } else { 1 << 20 },
    )
}

fn both_directions_by_name_flow_at_once(rig: &Rig) -> Outcome {
    streams::flow_both_ways(rig, connect_streams(rig)?)
}

fn by_name_messages_of_any_size_arrive_whole_and_in_order(rig: &Rig) -> Outcome {
    messages::send_every_size(connect(rig)?)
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
