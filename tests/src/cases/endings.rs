//! How a connection of `udapl::task` ends. Each check runs on a node and by name.

use std::io::ErrorKind;
use std::pin::{Pin, pin};
use std::task::{Context, Waker};

use udapl::task::{Connection, Node, Options, block_on};

use super::prelude::*;
use super::{dead_peers, names, streams};

pub(super) const CASES: &[Case] = &[
    solo!(on_a_node_only_a_close_or_a_drop_is_a_clean_end, TASK_6),
    solo!(by_name_only_a_close_or_a_drop_is_a_clean_end, TASK_6),
    pair!(a_peer_that_is_killed_is_no_clean_end, TASK_6).needs(Abilities::CROSS_PROCESS),
    solo!(on_a_node_close_delivers_everything, TASK_5),
    solo!(by_name_close_delivers_everything, TASK_5),
];

/// Short messages that are together more than any peer holds unread.
const FLOOD: usize = 600;
const FLOOD_LEN: usize = 4000;

fn on_a_node(rig: &Rig) -> Outcome<[Connection; 2]> {
    streams::connect(rig, Default::default())
}

pub(super) fn is_pending(future: Pin<&mut impl Future>) -> bool {
    future.poll(&mut Context::from_waker(Waker::noop())).is_pending()
}

fn check_reset(connection: &Connection) -> Outcome {
    check_matches!(block_on(connection.recv()), Err(error) if error.kind() == ErrorKind::ConnectionReset);
    check_matches!(block_on(connection.closed()), Err(error) if error.kind() == ErrorKind::ConnectionReset);
    Ok(())
}

fn check_ends(connect: impl Fn() -> Outcome<[Connection; 2]>) -> Outcome {
    let [near, far] = connect()?;
    block_on(far.established())?;
    near.abort();
    check_reset(&far)?;
    for closes in [true, false] {
        let [near, far] = connect()?;
        block_on(near.send_bytes(b"last"))?;
        if closes {
            block_on(near.close())?;
        }
        drop(near);
        check_eq!(block_on(far.recv())?.as_deref(), Some(&b"last"[..]));
        check_matches!(block_on(far.recv()), Ok(None));
        block_on(far.closed())?;
    }
    Ok(())
}

fn on_a_node_only_a_close_or_a_drop_is_a_clean_end(rig: &Rig) -> Outcome {
    check_ends(|| on_a_node(rig))
}

fn by_name_only_a_close_or_a_drop_is_a_clean_end(rig: &Rig) -> Outcome {
    check_ends(|| names::connect(rig))
}

fn a_peer_that_is_killed_is_no_clean_end(rig: &Rig) -> Outcome {
    let other = dead_peers::for_a_kill(rig)?;
    let rig = other.as_ref().unwrap_or(rig);
    let node = Node::with_options(rig.zone.clone(), Options::default());
    if !rig.is_active() {
        let acceptor = node.listen(None)?;
        rig.tell_place(acceptor.qualifier());
        let connection = block_on(acceptor.accept())?;
        block_on(connection.recv())?;
        block_on(connection.send_bytes(b"part"))?;
        rig.meet()?;
        return rig.die();
    }
    let (address, qualifier) = rig.hear_place()?;
    let connection = block_on(node.connect(address, qualifier))?;
    block_on(connection.send_bytes(b"question"))?;
    check_eq!(block_on(connection.recv())?.as_deref(), Some(&b"part"[..]));
    rig.meet()?;
    rig.await_death()?;
    check_matches!(block_on(connection.recv()), Err(_));
    check_matches!(block_on(connection.closed()), Err(_));
    Ok(())
}

fn send_patterns(connection: &Connection, count: usize, len: usize) {
    (0..count as u64).for_each(|seed| connection.send_bytes(&pattern(seed, len)).detach());
}

fn read_patterns(connection: &Connection, count: usize, len: usize) -> Outcome {
    for seed in 0..count as u64 {
        same_bytes(block_on(connection.recv())?.as_deref().unwrap_or_default(), &pattern(seed, len))?;
    }
    check_matches!(block_on(connection.recv()), Ok(None));
    Ok(())
}

fn check_close(connect: impl Fn() -> Outcome<[Connection; 2]>) -> Outcome {
    // As with a socket, what fits the peer's window needs no reader.
    let [near, far] = connect()?;
    send_patterns(&near, 300, 10);
    block_on(near.close())?;
    read_patterns(&far, 300, 10)?;

    // The rest waits for the reader.
    let [near, far] = connect()?;
    send_patterns(&near, FLOOD, FLOOD_LEN);
    let mut closing = pin!(near.close());
    check!(is_pending(closing.as_mut()));
    std::thread::scope(|scope| {
        let reader = scope.spawn(|| read_patterns(&far, FLOOD, FLOOD_LEN));
        block_on(closing)?;
        joined(reader)
    })?;

    // Two sides that close without reading do not wait for each other, and neither has a clean end after a gap.
    let pair = connect()?;
    pair.iter().for_each(|end| send_patterns(end, FLOOD, FLOOD_LEN));
    std::thread::scope(|scope| pair.each_ref().map(|end| scope.spawn(|| drop(block_on(end.close())))).map(joined));
    let mut has_gap = false;
    for end in &pair {
        for seed in 0.. {
            match block_on(end.recv()) {
                Ok(Some(message)) => same_bytes(&message, &pattern(seed, FLOOD_LEN))?,
                Ok(None) => break,
                Err(error) => {
                    has_gap |= error.to_string().contains("discarded the later messages");
                    break;
                }
            }
        }
    }
    check!(has_gap);
    Ok(())
}

fn on_a_node_close_delivers_everything(rig: &Rig) -> Outcome {
    check_close(|| on_a_node(rig))
}

fn by_name_close_delivers_everything(rig: &Rig) -> Outcome {
    check_close(|| names::connect(rig))
}
