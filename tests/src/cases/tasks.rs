//! What `udapl::task` needs of a provider in order to lose nothing silently.

use udapl::task::{Node, Options, block_on};

use super::prelude::*;

pub(super) const CASES: &[Case] = &[
    pair!(an_empty_write_with_immediate_data_needs_no_key, TASK_1, EXT_1).needs(Abilities::IMMEDIATE),
    pair!(no_message_follows_a_detached_one_that_was_refused, TASK_2),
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
        // On a card, the peer's disconnect can overtake the report of the fault, so this may be a clean end.
        check_matches!(block_on(connection.recv()), Ok(None) | Err(_));
    }
    rig.meet()
}
