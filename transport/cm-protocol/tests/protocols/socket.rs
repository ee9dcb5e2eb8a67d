//! The socket protocol.

use std::iter;
use std::time::{Duration, Instant};

use udapl_cm_protocol::Ending;
use udapl_cm_protocol::socket::{Event, Handshake, Stop};
use udapl_cm_protocol::wire::{Block, Message, Offer, Op, Service};

use crate::fixtures::{data, offer};

fn message(op: Op, offer: &Offer) -> Message {
    Message::new(op, offer, Block::socket("192.0.2.1:0".parse().unwrap()))
}

fn events(side: &mut Handshake) -> Vec<Event> {
    iter::from_fn(|| side.poll_event()).collect()
}

/// Carries what `from` wrote to `to` in pieces of `size`, and returns what `to` made of it.
fn carry(from: &mut Handshake, to: &mut Handshake, size: usize) -> Vec<Event> {
    let bytes = from.poll_transmit().to_vec();
    from.transmitted(bytes.len());
    let mut seen = Vec::new();
    for piece in bytes.chunks(size) {
        to.handle_bytes(piece);
        seen.extend(events(to));
    }
    seen
}

/// Both sides, with the confirmation written but not yet carried.
fn almost_connected(service: Service, size: usize, deadline: Instant) -> (Handshake, Handshake) {
    let (request, reply) = (Offer { service, ..offer(1, &[1; 68]) }, Offer { service, ..offer(2, b"yes") });
    let mut active = Handshake::initiate(&message(Op::Request, &request));
    let mut passive = Handshake::respond();
    assert_eq!(carry(&mut active, &mut passive, size), [Event::Requested(request)]);
    assert!(passive.accept(&message(Op::Reply, &reply), deadline));
    assert_eq!(carry(&mut passive, &mut active, size), [Event::Replied(reply)]);
    active.confirm();
    (active, passive)
}

fn deciding() -> (Handshake, Handshake) {
    let mut active = Handshake::initiate(&message(Op::Request, &offer(1, b"")));
    let mut passive = Handshake::respond();
    assert_eq!(carry(&mut active, &mut passive, 999).len(), 1);
    (active, passive)
}

#[test]
fn any_split_of_the_stream_connects_and_disconnects() {
    for size in 1..=216 {
        let (mut active, mut passive) = almost_connected(Service::Reliable, size, Instant::now());
        active.close();
        assert_eq!(carry(&mut active, &mut passive, size), [Event::Established, Event::Ended(Ending::Disconnected)]);
        assert!(active.is_finished() && passive.is_finished());
    }
}

#[test]
fn datagram_endpoints_finish_once_established() {
    let (mut active, mut passive) = almost_connected(Service::Datagram, 999, Instant::now());
    passive.handle_stop(Stop::Closed);
    assert_eq!(carry(&mut active, &mut passive, 4), [Event::Established]);
    assert!(active.is_finished() && passive.is_finished());
}

#[test]
fn data_before_the_confirmation_establishes_once() {
    let deadline = Instant::now();
    let (mut active, mut passive) = almost_connected(Service::Reliable, 999, deadline);
    assert!(passive.handle_data());
    assert!(!passive.handle_data());
    passive.handle_timeout(deadline);
    assert_eq!(carry(&mut active, &mut passive, 1), []);
    active.close();
    assert_eq!(carry(&mut active, &mut passive, 4), [Event::Ended(Ending::Disconnected)]);
}

#[test]
fn a_reject_a_refusal_and_a_closed_listener_differ() {
    let (mut active, mut passive) = deciding();
    passive.reject(data(b"no"));
    assert_eq!(carry(&mut passive, &mut active, 7), [Event::Ended(Ending::Rejected(data(b"no")))]);

    let (mut active, mut passive) = deciding();
    passive.close();
    assert_eq!(carry(&mut passive, &mut active, 7), [Event::Ended(Ending::Refused)]);

    let (mut active, _) = deciding();
    active.handle_stop(Stop::Closed);
    assert_eq!(events(&mut active), [Event::Ended(Ending::NoListener)]);
}

#[test]
fn a_requester_that_left_cannot_be_accepted() {
    let (_, mut passive) = deciding();
    passive.handle_stop(Stop::Closed);
    assert_eq!(events(&mut passive), [Event::Ended(Ending::Refused)]);
    assert!(!passive.accept(&message(Op::Reply, &offer(2, b"")), Instant::now()));
}

#[test]
fn a_requester_that_never_confirms_is_timed_out() {
    let deadline = Instant::now() + Duration::from_secs(10);
    let (_, mut side) = almost_connected(Service::Reliable, 999, deadline);
    assert_eq!(side.poll_timeout(), Some(deadline));
    side.handle_timeout(deadline - Duration::from_millis(1));
    assert_eq!(events(&mut side), []);
    side.handle_timeout(deadline);
    assert_eq!(events(&mut side), [Event::Ended(Ending::Broken)]);
}

#[test]
fn a_closed_stream_disconnects_and_a_silent_one_breaks() {
    for (stop, ending) in [(Stop::Closed, Ending::Disconnected), (Stop::Silent, Ending::Broken)] {
        let (mut active, _) = almost_connected(Service::Reliable, 999, Instant::now());
        active.handle_stop(stop);
        assert_eq!(events(&mut active), [Event::Ended(ending)]);
    }
}

#[test]
fn a_bad_request_is_closed_without_an_answer() {
    let good = message(Op::Request, &offer(1, b"")).encode();
    let mut too_much_data = good.clone();
    too_much_data[17] = 69;
    let not_a_request = message(Op::Reply, &offer(1, b"")).encode();
    for bytes in [b"GET ".to_vec(), too_much_data, not_a_request, good.repeat(9)] {
        let mut passive = Handshake::respond();
        passive.handle_bytes(&bytes);
        assert_eq!(events(&mut passive), [Event::Ended(Ending::Broken)]);
        assert_eq!(passive.poll_transmit(), []);
    }
}
