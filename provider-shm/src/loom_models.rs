//! The segment's protocols under every reordering that a weaker processor, such as an Arm, could show.

use dat_core::Access as Rights;
use soft::{Frame, Grant, Kind, Spans};
use weak_memory::{PlainBytes, model, spawn};

use crate::access::{Access, Accessor, FETCH};
use crate::grants::{Granted, Offer};
use crate::inline_slot::InlineWriter;
use crate::ring::{MAX_RECORD_PAYLOAD, Reader, Writer};
use crate::segment::{NOT_IN_ARENA, Segment};
use crate::wake_state;

fn sides() -> (Segment, Segment) {
    let (near, _) = Segment::create().unwrap();
    (near.clone(), near.mirrored())
}

fn send(writer: &mut Writer, segment: &Segment, ack: u32) {
    let frame = Frame { ack, ..Frame::new(Kind::Send, 8) };
    Spans::with_words(&[ack.into()], |payload| writer.write(segment, Some(&frame), payload, false)).unwrap();
}

/// The number that the next message carries, in both its header and its payload.
fn receive(reader: &mut Reader) -> Option<u32> {
    let ack = reader.next().unwrap()?.frame.unwrap().ack;
    assert_eq!(reader.read_word().unwrap(), ack.into());
    Some(ack)
}

#[test]
fn a_record_shows_only_with_its_whole_header_and_its_payload() {
    model(|| {
        let ((near, far), payload) = (sides(), PlainBytes::default());
        let frame = Frame { key: 1, address: 2, ..Frame::new(Kind::Write, 8) };
        let written = payload.clone();
        let writer = spawn(move || {
            written.write();
            Spans::with_words(&[3], |payload| Writer::default().write(&near, Some(&frame), payload, false)).unwrap();
        });
        let mut reader = Reader::new(&far);
        if let Some(record) = reader.next().unwrap() {
            payload.read();
            assert_eq!((record.frame, reader.read_word().unwrap()), (Some(frame), 3));
        }
        writer.join().unwrap();
    });
}

#[test]
fn inline_messages_keep_their_place_among_records() {
    model(|| {
        let ((near, far), payload) = (sides(), PlainBytes::default());
        let written = payload.clone();
        let writer = spawn(move || {
            let mut writer = Writer::default();
            send(&mut writer, &near, 1);
            written.write();
            Spans::with_words(&[2], |message| InlineWriter::default().write(&near, writer.records(), 2, message));
            send(&mut writer, &near, 3);
        });
        let mut reader = Reader::new(&far);
        for (got, expected) in std::iter::from_fn(|| receive(&mut reader)).take(3).zip(1..) {
            assert_eq!(got, expected);
            if got == 2 {
                payload.read();
            }
        }
        writer.join().unwrap();
    });
}

#[test]
fn room_is_used_again_only_after_it_has_been_read() {
    model(|| {
        let ((near, far), first_payload) = (sides(), PlainBytes::default());
        let (mut writer, words) = (Writer::default(), vec![0; MAX_RECORD_PAYLOAD / 8]);
        while Spans::with_words(&words, |payload| writer.write(&near, None, payload, false)).is_some() {}
        let read = first_payload.clone();
        let reader = spawn(move || {
            let mut reader = Reader::new(&far);
            while !reader.made_room {
                reader.next().unwrap().unwrap();
                if !reader.made_room {
                    read.read();
                }
                reader.skip(MAX_RECORD_PAYLOAD);
            }
        });
        if writer.has_room(&near, MAX_RECORD_PAYLOAD + 16) {
            first_payload.write();
        }
        reader.join().unwrap();
        assert!(writer.has_room(&near, MAX_RECORD_PAYLOAD + 16));
    });
}

#[test]
fn a_reader_that_sees_the_close_frame_then_sees_the_last_record() {
    model(|| {
        let (near, far) = sides();
        let writer = spawn(move || {
            send(&mut Writer::default(), &near, 1);
            near.close(1);
        });
        if far.their_close_frame() != 0 {
            assert_eq!(receive(&mut Reader::new(&far)), Some(1));
        }
        writer.join().unwrap();
    });
}

#[test]
fn a_reader_that_arms_sees_the_record_or_is_woken() {
    model(|| {
        let (near, far) = sides();
        let wakes = spawn(move || {
            send(&mut Writer::default(), &near, 1);
            wake_state::publish(&near) && wake_state::signal(&near)
        });
        wake_state::arm(&far);
        let has_seen = receive(&mut Reader::new(&far)).is_some();
        assert!(wakes.join().unwrap() || has_seen);
    });
}

#[test]
fn a_thread_that_has_been_woken_sees_an_urgent_record_or_is_woken_again() {
    model(|| {
        let (near, far) = sides();
        assert!(wake_state::signal(&near));
        let wakes = spawn(move || {
            send(&mut Writer::default(), &near, 1);
            wake_state::publish(&near);
            wake_state::signal(&near)
        });
        wake_state::reset(&far);
        let has_seen = receive(&mut Reader::new(&far)).is_some();
        assert!(wakes.join().unwrap() || has_seen);
    });
}

fn grant(address: u64) -> Grant {
    Grant { key: 7, access: Rights::REMOTE_WRITE, address, len: address }
}

/// The owner uses its memory once it has taken a right away and has seen no copy under way.
fn races_a_copy(key: u32, take_away: fn(&Segment, &mut Granted), has_right: fn(&Segment, &Offer) -> bool) {
    let ((near, far), memory, mut granted) = (sides(), PlainBytes::default(), Granted::default());
    granted.publish(&near, &grant(8), NOT_IN_ARENA);
    let (offer, copied) = (Offer::find(&far, 7).unwrap(), memory.clone());
    let copier = spawn(move || {
        let mut accessor = Accessor::default();
        accessor.begin(&far, key, 8, 8);
        if has_right(&far, &offer) {
            copied.write();
        }
        accessor.end(&far);
    });
    take_away(&near, &mut granted);
    if Access::observe(&near).is_none_or(|access| access.is_over(&near)) {
        memory.write();
    }
    copier.join().unwrap();
}

#[test]
fn a_withdrawal_sees_the_copy_or_stops_it() {
    model(|| races_a_copy(7, |near, granted| granted.withdraw(near, 7), |far, offer| offer.stands(far)));
}

#[test]
fn a_close_sees_the_fetch_or_stops_it() {
    model(|| races_a_copy(FETCH, |near, _| near.close(1), |far, _| far.their_close_frame() == 0));
}

#[test]
fn both_sides_agree_on_whether_a_copy_was_cancelled() {
    model(|| {
        let (near, far) = sides();
        let counts = spawn(move || {
            let mut accessor = Accessor::default();
            accessor.begin(&far, 7, 8, 8);
            accessor.end(&far)
        });
        let was_cancelled = Access::observe(&near).is_some_and(|access| {
            access.cancel(&near);
            access.is_cancelled(&near)
        });
        assert!(!(counts.join().unwrap() && was_cancelled));
    });
}

#[test]
fn a_grant_that_is_being_replaced_is_read_whole_or_not_at_all() {
    model(|| {
        let ((near, far), mut granted) = (sides(), Granted::default());
        granted.publish(&near, &grant(8), 8);
        let owner = spawn(move || {
            granted.withdraw(&near, 7);
            granted.publish(&near, &grant(16), 16);
        });
        if let Some(Offer { grant, offset, .. }) = Offer::find(&far, 7) {
            assert_eq!([grant.address, grant.len], [offset; 2]);
        }
        owner.join().unwrap();
    });
}
