//! The one protocol of a `Connection`, on a node of the adapter under test.

use std::pin::pin;

use udapl::task::{Connection, block_on};

use super::endings::is_pending;
use super::prelude::*;
use super::streams;

pub(super) const CASES: &[Case] = &[
    solo!(messages_of_any_size_arrive_whole_and_in_order, TASK_4),
    solo!(a_reader_that_takes_nothing_holds_back_its_sender, TASK_4),
    solo!(a_sent_buffer_comes_back_as_it_was, TASK_4),
    solo!(a_write_with_immediate_data_keeps_its_place_among_messages, TASK_4).needs(Abilities::IMMEDIATE),
    solo!(a_malformed_frame_breaks_the_connection_with_that_cause, TASK_4),
];

fn connect(rig: &Rig) -> Outcome<[Connection; 2]> {
    streams::connect(rig, Default::default())
}

fn messages_of_any_size_arrive_whole_and_in_order(rig: &Rig) -> Outcome {
    send_every_size(connect(rig)?)
}

pub(super) fn send_every_size([near, far]: [Connection; 2]) -> Outcome {
    const LENS: [usize; 11] = [0, 1, 1024, 1025, 131_071, 131_072, 131_073, 0, 262_144, 3_000_001, 7];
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
    // Sixteen fill the window.
    let message = |number| vec![number; 128 << 10];
    (0..16).try_for_each(|number| block_on(near.send_bytes(&message(number))))?;
    let mut held = pin!(near.send_bytes(&message(16)));
    // The other direction goes on, and its round trip leaves time for the held message to get through if it could.
    block_on(far.send_bytes(b"back"))?;
    check_eq!(block_on(near.recv())?.as_deref(), Some(&b"back"[..]));
    check!(is_pending(held.as_mut()));
    for number in 0..=16 {
        same_bytes(block_on(far.recv())?.as_deref().unwrap_or_default(), &message(number))?;
    }
    Ok(block_on(held)?)
}

fn a_sent_buffer_comes_back_as_it_was(rig: &Rig) -> Outcome {
    let ([near, far], bytes) = (connect(rig)?, pattern(1, 200));
    // It has room for a frame's trailer.
    let mut buffer = near.zone().buffer_from(&bytes)?;
    buffer.set_len(50)?;
    let mut buffer = block_on(near.send(buffer))?;
    same_bytes(block_on(far.recv())?.as_deref().unwrap_or_default(), &buffer)?;
    check_eq!(buffer.len(), 50);
    buffer.set_len(200)?;
    same_bytes(&buffer, &bytes)
}

fn a_write_with_immediate_data_keeps_its_place_among_messages(rig: &Rig) -> Outcome {
    let [near, far] = connect(rig)?;
    for value in 0..40 {
        near.post(Work::WriteWithImmediate(RemoteMemory::default(), value), Buffers::none(), PostFlags::empty())
            .detach();
        near.send_bytes(&[value as u8]).detach();
    }
    for value in 0..40 {
        check_eq!(block_on(far.recv_completion())?.and_then(|done| done.immediate), Some(value));
        check_eq!(block_on(far.recv())?.as_deref(), Some(&[value as u8][..]));
    }
    Ok(())
}

/// Three bytes, and a trailer that gives no credit.
fn frame(kind: u8, rest: u32) -> Vec<u8> {
    [&b"abc"[..], &[0; 16], &rest.to_le_bytes(), &[0, 0, kind, 0, 1], b"uDC\x01"].concat()
}

fn a_malformed_frame_breaks_the_connection_with_that_cause(rig: &Rig) -> Outcome {
    let (message, bytes, end) = (1, 2, 3);
    let cases = [
        (vec![b"bare".to_vec()], "no `Connection`, or one of another version"),
        (vec![frame(9, 0)], "no `Connection`, or one of another version"),
        (vec![frame(message, u32::MAX)], "too long"),
        (vec![frame(bytes, 3)], "has more parts"),
        (vec![frame(message, 2), frame(message, 0)], "do not add up"),
        (vec![frame(message, 3), frame(end, 0)], "do not add up"),
    ];
    for (frames, cause) in cases {
        let [near, far] = connect(rig)?;
        block_on(near.send_bytes(b"before"))?;
        // These go past the connection. With no completion, it does not notice.
        for frame in frames {
            near.endpoint().post(Work::Send, near.zone().buffer_from(&frame)?, 0, PostFlags::SUPPRESS)?;
        }
        check_eq!(block_on(far.recv())?.as_deref(), Some(&b"before"[..]));
        let outcome = block_on(far.recv()).map(drop).map_err(|error| error.to_string());
        check!(outcome.as_ref().is_err_and(|why| why.contains(cause)), "expected {cause:?}, got {outcome:?}");
    }
    Ok(())
}
