//! Connections by name, held to the transport of the adapter under test.

use std::io::ErrorKind;
use std::pin::pin;
use std::task::{Context, Waker};

use udapl::task::{Connection, Options, Transport, block_on};

use super::prelude::*;
use super::streams::{self, NEEDS};
use crate::outcome::Stop;

pub(super) const CASES: &[Case] = &[
    solo!(a_stream_by_name_gives_what_a_socket_gives, TASK_3).needs(NEEDS),
    solo!(small_writes_by_name_fill_the_window_by_bytes, TASK_3).needs(NEEDS),
    solo!(messages_of_any_size_arrive_whole_and_in_order, TASK_4).needs(NEEDS),
    solo!(a_reader_that_takes_nothing_holds_back_its_sender, TASK_4).needs(NEEDS),
    solo!(a_peer_that_aborts_is_an_error_and_one_that_closes_is_not, TASK_4).needs(NEEDS),
    solo!(close_by_name_gives_up_on_a_peer_that_takes_nothing, TASK_5).needs(NEEDS),
];

fn connect(rig: &Rig) -> Outcome<[Connection; 2]> {
    let transport = match &*rig.adapter.attributes().provider {
        "shm" => Transport::Shm,
        "tcp" => Transport::Tcp,
        "cma" => Transport::Rdma,
        other => return Err(Stop::skipped(format_args!("connections by name do not use {other}"))),
    };
    let Some(address) = rig.adapter.address().socket(0) else { fail!("the adapter has no IP address") };
    let options = Options::default().transports([transport]);
    let listener = block_on(options.listen(address))?;
    let pair = [block_on(options.connect(listener.local_addr()))?, block_on(listener.accept())?];
    check_eq!(pair.each_ref().map(|end| end.route().map(|route| route.transport)), [Some(transport); 2]);
    check_eq!(pair[0].peer_addr()?, pair[1].local_addr()?);
    Ok(pair)
}

fn a_stream_by_name_gives_what_a_socket_gives(rig: &Rig) -> Outcome {
    streams::compare_with_sockets(if rig.is_soft_roce() { 5 } else { 50 }, |_| connect(rig))
}

fn small_writes_by_name_fill_the_window_by_bytes(rig: &Rig) -> Outcome {
    streams::fill_with_small_writes(connect(rig)?, 1 << 20)
}

fn close_by_name_gives_up_on_a_peer_that_takes_nothing(rig: &Rig) -> Outcome {
    streams::close_with_messages_untaken(connect(rig)?)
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
    (0..16).try_for_each(|number| block_on(near.send_bytes(&[number])))?;
    let mut held = pin!(near.send_bytes(&[16]));
    // The other direction goes on, and its round trip leaves time for the held message to get through if it could.
    block_on(far.send_bytes(b"back"))?;
    check_eq!(block_on(near.recv())?.as_deref(), Some(&b"back"[..]));
    check!(held.as_mut().poll(&mut Context::from_waker(Waker::noop())).is_pending());
    for number in 0..=16 {
        check_eq!(block_on(far.recv())?.as_deref(), Some(&[number][..]));
    }
    Ok(block_on(held)?)
}

fn a_peer_that_aborts_is_an_error_and_one_that_closes_is_not(rig: &Rig) -> Outcome {
    let [near, far] = connect(rig)?;
    near.abort();
    check_matches!(block_on(far.recv()), Err(error) if error.kind() == ErrorKind::ConnectionReset);
    let [near, far] = connect(rig)?;
    block_on(near.close())?;
    check_matches!(block_on(far.recv()), Ok(None));
    let [near, far] = connect(rig)?;
    drop(near);
    check_matches!(block_on(far.recv()), Ok(None));
    Ok(())
}
