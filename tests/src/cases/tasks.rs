//! What `udapl::task` needs of a provider in order to lose nothing silently.

use std::pin::pin;
use std::task::{Context, Poll, Waker};

use udapl::task::{Node, Options, block_on};

use super::endings::is_pending;
use super::prelude::*;

pub(super) const CASES: &[Case] = &[
    pair!(an_empty_write_with_immediate_data_needs_no_key, TASK_1, EXT_1).needs(Abilities::IMMEDIATE),
    pair!(no_message_follows_a_detached_one_that_was_refused, TASK_2),
    solo!(requesters_that_gave_up_leave_an_acceptor_room, TASK_8),
];

fn an_empty_write_with_immediate_data_needs_no_key(rig: &Rig) -> Outcome {
    let link = rig.connect()?;
    if rig.is_active() {
        link.post(Work::WriteWithImmediate(RemoteMemory::default(), 7), Buffers::none(), 0, PostFlags::empty())?;
        link.sent(0)?;
    } else {
        link.post_recv(rig.buffer(8)?, 0)?;
        check_matches!(link.received(0)?, Completion { op: Op::ReceiveImmediate, immediate: Some(7), len: 0, .. });
    }
    rig.meet()
}

fn no_message_follows_a_detached_one_that_was_refused(rig: &Rig) -> Outcome {
    let mut options = Options::default();
    options.shape.max_request_segments = 1;
    let node = Node::with_options(rig.zone.clone(), options);
    if rig.is_active() {
        let (address, qualifier) = rig.hear_place()?;
        let connection = block_on(node.connect(address, qualifier))?;
        connection.send_bytes(b"before").detach();
        connection.post(Work::Send, [rig.buffer(1)?, rig.buffer(1)?], PostFlags::empty()).detach();
        connection.send_bytes(b"after").detach();
        check_matches!(block_on(connection.close()), Err(error) if error.to_string().contains("limit of 1"));
    } else {
        let acceptor = node.listen(None)?;
        rig.tell_place(acceptor.qualifier());
        let connection = block_on(acceptor.accept())?;
        check_eq!(block_on(connection.recv())?.as_deref(), Some(&b"before"[..]));
        check_matches!(block_on(connection.recv()), Err(_));
    }
    rig.meet()
}

fn requesters_that_gave_up_leave_an_acceptor_room(rig: &Rig) -> Outcome {
    // Where a transport cannot tell that a requester has left, only the acceptor's timeout frees its place. cma is not sure
    // to: the kernel sends its REJ once, and drops one that overtakes the REQ. DAT's C interface has no event for it, so
    // neither can a provider that is loaded by path tell, whatever it calls itself.
    let can_tell = ["shm", "tcp"].iter().any(|name| rig.subject.label.starts_with(name));
    let patience = (!can_tell).then_some(std::time::Duration::ZERO);
    let server = Node::with_options(rig.zone.clone(), Options::default().backlog(1).connect_timeout(patience));
    let (acceptor, client) = (server.listen(None)?, Node::with_options(rig.zone.clone(), Options::default()));
    let call = |data| client.connect_with(server.address(), acceptor.qualifier(), data);
    for _ in 0..3 {
        let mut leaving = pin!(call(b"gone"));
        is_pending(leaving.as_mut());
        pause();
    }
    // The acceptor hears of a departure a moment late, so a refused call is made again.
    let (request, staying) = poll_for("a place in the backlog", || {
        let mut staying = Box::pin(call(b"here"));
        while is_pending(staying.as_mut()) {
            // Taking requests would make room, so a refusal gets time to come first.
            pause();
            if !is_pending(staying.as_mut()) {
                break;
            }
            if let Poll::Ready(request) = pin!(acceptor.request()).poll(&mut Context::from_waker(Waker::noop())) {
                let request = request?;
                if request.private_data().starts_with(b"here") {
                    return Ok(Some((request, staying)));
                }
            }
        }
        Ok(None)
    })?;
    let _accepted = server.accept(&request, &[])?;
    block_on(staying)?;
    Ok(())
}
