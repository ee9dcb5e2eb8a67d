//! The datagram protocol between two adapters, with the test as the network.

use std::iter;
use std::time::{Duration, Instant};

use udapl_cm_protocol::Ending;
use udapl_cm_protocol::datagram::{Config, DatagramCm, Event, Id, TableFull};
use udapl_cm_protocol::order::LONGEST_HOLD;
use udapl_cm_protocol::wire::{Address, Message, Offer, Op, Service};

use crate::fixtures::{PORT, adapter, data, offer};

const MS: Duration = Duration::from_millis(1);

struct Pair {
    client: DatagramCm,
    server: DatagramCm,
    now: Instant,
}

fn sent(from: &mut DatagramCm, now: Instant) -> Vec<Message> {
    iter::from_fn(|| from.poll_transmit(now)).map(|transmit| transmit.message).collect()
}

fn deliver(messages: &[Message], to: &mut DatagramCm, now: Instant) -> Vec<(Id, Event)> {
    messages.iter().for_each(|message| to.handle_message(message, now));
    iter::from_fn(|| to.poll_event()).collect()
}

fn ops(messages: &[Message]) -> Vec<Op> {
    messages.iter().map(|message| message.op).collect()
}

/// Lets time pass until nothing is due, with every message lost. Returns when each was sent, and the last event.
fn run_alone(side: &mut DatagramCm, start: Instant) -> (Vec<Duration>, Option<(Duration, Event)>) {
    let (mut now, mut sends, mut last) = (start, Vec::new(), None);
    loop {
        side.handle_timeout(now);
        sends.extend(sent(side, now).iter().map(|_| now - start));
        last = side.poll_event().map(|(_, event)| (now - start, event)).or(last);
        let Some(next) = side.poll_timeout(now) else { return (sends, last) };
        now = next;
    }
}

impl Pair {
    fn new(config: Config) -> Pair {
        let now = Instant::now();
        let [client, mut server] = [1, 2].map(|host| DatagramCm::new(config, adapter(host), true, host.into(), now));
        server.listen(PORT);
        Pair { client, server, now }
    }

    fn connect(&mut self) -> Id {
        self.client.connect(adapter(2), PORT, &offer(1, b"hello")).unwrap()
    }

    fn client_sent(&mut self) -> Vec<Message> {
        sent(&mut self.client, self.now)
    }

    fn server_sent(&mut self) -> Vec<Message> {
        sent(&mut self.server, self.now)
    }

    fn server_hears(&mut self) -> Vec<(Id, Event)> {
        deliver(&self.client_sent(), &mut self.server, self.now)
    }

    fn client_hears(&mut self) -> Vec<(Id, Event)> {
        deliver(&self.server_sent(), &mut self.client, self.now)
    }

    fn client_times_out(&mut self) {
        self.now = self.client.poll_timeout(self.now).unwrap();
        self.client.handle_timeout(self.now);
    }

    fn deciding(&mut self) -> (Id, Id) {
        (self.connect(), self.server_hears()[0].0)
    }

    /// The confirmation waits in the client.
    fn almost_connected(&mut self) -> (Id, Id) {
        let (active, passive) = self.deciding();
        assert!(self.server.accept(passive, &offer(2, b"yes"), self.now));
        assert_eq!(self.client_hears(), [(active, Event::Replied(offer(2, b"yes")))]);
        self.client.confirm(active, self.now);
        (active, passive)
    }

    fn connected(&mut self) -> (Id, Id) {
        let (active, passive) = self.almost_connected();
        assert_eq!(self.server_hears(), [(passive, Event::Established)]);
        (active, passive)
    }
}

#[test]
fn a_request_gets_five_early_resends_and_then_the_original_schedule() {
    let mut pair = Pair::new(Config::default());
    pair.connected();
    pair.connect();
    let (sends, last) = run_alone(&mut pair.client, pair.now);
    let (early, late) = sends.split_at(6);
    assert!(early[1] <= 5 * MS && early[5] < 800 * MS, "{early:?}");
    assert_eq!(late.len(), 9);
    for (time, doublings) in late.iter().zip(0..) {
        let mark = 800 * MS * (1 << doublings);
        assert!((mark..mark.mul_f64(1.25)).contains(time), "{time:?} for {mark:?}");
    }
    assert_eq!(last, Some((800 * 512 * MS, Event::Ended(Ending::Unreachable))));
}

#[test]
fn the_timer_follows_the_measured_round_trip() {
    let mut pair = Pair::new(Config::default());
    for _ in 0..40 {
        pair.connect();
        let (passive, _) = pair.server_hears()[0];
        pair.now += 15 * MS;
        pair.server.reject(passive, data(b""), pair.now);
        pair.client_hears();
    }
    pair.connect();
    // Time spent waiting to be sent is not time spent waiting for an answer.
    pair.now += 500 * MS;
    pair.client_sent();
    let wait = pair.client.poll_timeout(pair.now).unwrap() - pair.now;
    assert!((15 * MS..20 * MS).contains(&wait), "{wait:?}");
}

#[test]
fn a_silent_requester_breaks_within_the_dead_peer_time() {
    let mut pair = Pair::new(Config { dead_peer_time: 3000 * MS, ..Config::default() });
    let (_, passive) = pair.deciding();
    pair.server.accept(passive, &offer(2, b""), pair.now);
    assert_eq!(run_alone(&mut pair.server, pair.now).1, Some((3000 * MS, Event::Ended(Ending::Broken))));
    assert_eq!(pair.server.load().entries, 0);
}

#[test]
fn the_window_halves_on_a_timeout_and_lets_the_rest_through() {
    let mut pair = Pair::new(Config::default());
    (0..100).for_each(|_| _ = pair.connect());
    assert_eq!(pair.client_sent().len(), 32);
    pair.now += 40 * MS;
    pair.client.handle_timeout(pair.now);
    let new = |messages: &[Message]| messages.iter().filter(|message| message.resends == 0).count();
    let second = pair.client_sent();
    assert_eq!((new(&second), second.len()), (16, 16 + 32));

    let (mut total, deadline) = (32 + 16, pair.now + 2000 * MS);
    while total < 100 {
        pair.client_times_out();
        total += new(&pair.client_sent());
        assert!(pair.now < deadline, "a listener that answers none saw only {total}");
    }
}

#[test]
fn requests_are_paced_and_answers_go_first() {
    let mut pair = Pair::new(Config::default());
    let (_, passive) = pair.deciding();
    for host in 10..1010 {
        pair.server.connect(adapter(host), PORT, &offer(2, b"")).unwrap();
    }
    pair.server.accept(passive, &offer(2, b""), pair.now);
    let burst = pair.server_sent();
    assert_eq!((burst[0].op, burst.len()), (Op::Reply, 1 + 64));

    let mut total = 64;
    for _ in 0..10 {
        pair.now += MS;
        let count = pair.server_sent().len();
        assert!(count <= 50, "{count} in a millisecond");
        total += count;
    }
    assert_eq!(total, 250, "the adapter's window");
}

#[test]
fn a_request_is_raised_once_in_whatever_order_its_copies_come() {
    let mut pair = Pair::new(Config::default());
    let active = pair.connect();
    let first = pair.client_sent();
    pair.client_times_out();
    let (passive, _) = pair.server_hears()[0];
    assert_eq!(deliver(&first, &mut pair.server, pair.now), []);

    pair.server.reject(passive, data(b"no"), pair.now);
    assert_eq!(ops(&pair.server_sent()), [Op::Reject], "this one is lost");
    assert_eq!(deliver(&first, &mut pair.server, pair.now), []);
    assert_eq!(pair.client_hears(), [(active, Event::Ended(Ending::Rejected(data(b"no"))))]);
}

#[test]
fn a_port_that_the_peer_uses_again_is_a_new_request() {
    let mut pair = Pair::new(Config::default());
    pair.connect();
    let request = pair.client_sent()[0];
    let (passive, _) = deliver(&[request], &mut pair.server, pair.now)[0];
    let endpoint = Offer { address: Address { qpn: 0x999, ..adapter(1) }, ..offer(1, b"") };
    let next = Message { source: Message::new(Op::Request, &endpoint, request.destination).source, ..request };
    assert_eq!(deliver(&[next], &mut pair.server, pair.now), [], "the first still lives");
    pair.server.reject(passive, data(b""), pair.now);
    assert_eq!(deliver(&[next], &mut pair.server, pair.now).len(), 1);
}

#[test]
fn no_listener_differs_from_a_refusal() {
    let mut pair = Pair::new(Config::default());
    let (active, passive) = pair.deciding();
    pair.server.close(passive, pair.now);
    assert_eq!(pair.client_hears(), [(active, Event::Ended(Ending::Refused))]);

    pair.server.unlisten(PORT);
    let active = pair.connect();
    assert_eq!(pair.server_hears(), []);
    assert_eq!(pair.client_hears(), [(active, Event::Ended(Ending::NoListener))]);
}

#[test]
fn accepting_a_requester_that_gave_up_is_refused() {
    let mut pair = Pair::new(Config::default());
    let (active, passive) = pair.deciding();
    pair.client.close(active, pair.now);
    pair.server.accept(passive, &offer(2, b""), pair.now);
    assert_eq!(pair.client_hears(), []);
    assert_eq!(pair.server_hears(), [(passive, Event::Ended(Ending::Refused))]);
}

#[test]
fn a_disconnect_stands_in_for_a_lost_confirmation() {
    let mut pair = Pair::new(Config::default());
    let (active, passive) = pair.almost_connected();
    assert_eq!(ops(&pair.client_sent()), [Op::Ready], "this one is lost");
    pair.client.close(active, pair.now);
    assert_eq!(pair.server_hears(), [(passive, Event::Established), (passive, Event::Ended(Ending::Disconnected))]);
}

/// The client has ended one connection after confirming another, and that confirmation was lost. Returns the server's ids.
fn disconnect_overtakes_confirmation(pair: &mut Pair) -> [Id; 2] {
    let ((active, ended), (_, unconfirmed)) = (pair.connected(), pair.almost_connected());
    assert_eq!(ops(&pair.client_sent()), [Op::Ready], "this one is lost");
    pair.client.close(active, pair.now);
    assert_eq!((pair.server_hears(), pair.client_hears()), (vec![], vec![]));
    assert_eq!(pair.client.load().unfinished, 0, "the disconnect is answered at once");
    [ended, unconfirmed]
}

#[test]
fn a_disconnect_waits_for_earlier_confirmations_only() {
    let mut pair = Pair::new(Config::default());
    let [ended, unconfirmed] = disconnect_overtakes_confirmation(&mut pair);
    pair.almost_connected();
    assert_eq!(ops(&pair.client_sent()), [Op::Ready], "a later connection's is lost too");
    assert!(pair.server.handle_data(unconfirmed, pair.now));
    assert_eq!(pair.server_hears(), [(ended, Event::Ended(Ending::Disconnected))]);
}

#[test]
fn a_disconnect_does_not_wait_for_another_peer() {
    let mut pair = Pair::new(Config::default());
    let (active, passive) = pair.connected();
    let mut other = DatagramCm::new(Config::default(), adapter(3), true, 3, pair.now);
    other.connect(adapter(2), PORT, &offer(3, b"")).unwrap();
    let (unconfirmed, _) = deliver(&sent(&mut other, pair.now), &mut pair.server, pair.now)[0];
    assert!(pair.server.accept(unconfirmed, &offer(2, b""), pair.now));
    pair.client.close(active, pair.now);
    assert_eq!(pair.server_hears(), [(passive, Event::Ended(Ending::Disconnected))]);
}

#[test]
fn a_confirmation_that_never_comes_holds_a_disconnect_for_a_limited_time() {
    for closes in [false, true] {
        let mut pair = Pair::new(Config::default());
        let [ended, _] = disconnect_overtakes_confirmation(&mut pair);
        if closes {
            pair.server.close(ended, pair.now);
        }
        pair.server.handle_timeout(pair.now + LONGEST_HOLD);
        assert_eq!(pair.server.poll_event(), (!closes).then_some((ended, Event::Ended(Ending::Disconnected))));
        assert!(matches!(
            run_alone(&mut pair.server, pair.now + LONGEST_HOLD).1,
            Some((_, Event::Ended(Ending::Broken)))
        ));
        assert_eq!(pair.server.load().entries, 0);
    }
}

#[test]
fn data_before_the_confirmation_establishes_once() {
    let mut pair = Pair::new(Config::default());
    let (_, passive) = pair.almost_connected();
    assert!(pair.server.handle_data(passive, pair.now));
    assert!(!pair.server.handle_data(passive, pair.now));
    assert_eq!(pair.server_hears(), []);
    assert_eq!(pair.server.poll_timeout(pair.now), None);
}

#[test]
fn a_disconnect_is_answered_after_its_record_has_gone() {
    let mut pair = Pair::new(Config::default());
    let (active, passive) = pair.connected();
    pair.server.close(passive, pair.now);
    run_alone(&mut pair.server, pair.now);
    assert_eq!(pair.server.load().entries, 0);
    pair.client.close(active, pair.now);
    assert_eq!((pair.server_hears(), pair.client_hears()), (vec![], vec![]));
    assert_eq!((pair.client.load().unfinished, pair.server.load().entries), (0, 0));
}

#[test]
fn a_disconnect_for_another_connection_ends_nothing() {
    let mut pair = Pair::new(Config::default());
    let (active, passive) = pair.connected();
    pair.client.close(active, pair.now);
    let real = pair.client_sent()[0];
    let changes: [fn(&mut Message); 7] = [
        |it| it.from.port += 1,
        |it| it.from.qpn += 1,
        |it| it.from.record += 1,
        |it| it.to.port += 1,
        |it| it.to.qpn += 1,
        |it| it.to.record += 1,
        |it| it.source = it.destination,
    ];
    for change in changes {
        let mut stale = real;
        change(&mut stale);
        assert_eq!(deliver(&[stale], &mut pair.server, pair.now), []);
    }
    assert_eq!(deliver(&[real], &mut pair.server, pair.now), [(passive, Event::Ended(Ending::Disconnected))]);
}

#[test]
fn datagram_endpoints_repeat_the_confirmation_and_never_disconnect() {
    let mut pair = Pair::new(Config::default());
    let datagram = |host| Offer { service: Service::Datagram, ..offer(host, b"") };
    let active = pair.client.connect(adapter(2), PORT, &datagram(1)).unwrap();
    let (passive, _) = pair.server_hears()[0];
    pair.server.accept(passive, &datagram(2), pair.now);
    let reply = pair.server_sent();
    deliver(&reply, &mut pair.client, pair.now);
    pair.client.confirm(active, pair.now);
    pair.client.close(active, pair.now);
    assert_eq!(ops(&pair.client_sent()), [Op::Ready], "this one is lost");
    assert_eq!(deliver(&reply, &mut pair.client, pair.now), []);
    assert_eq!(pair.server_hears(), [(passive, Event::Established)]);
    for side in [&mut pair.client, &mut pair.server] {
        assert_eq!(run_alone(side, pair.now), (vec![], None));
        assert_eq!(side.load().entries, 0);
    }
}

#[test]
fn unanswered_requests_are_capped_and_the_rest_come_later() {
    let mut pair = Pair::new(Config { backlog: 3, ..Config::default() });
    (0..4).for_each(|_| _ = pair.connect());
    let requests = pair.client_sent();
    let raised = deliver(&requests, &mut pair.server, pair.now);
    assert_eq!(raised.len(), 3);
    pair.server.accept(raised[0].0, &offer(2, b""), pair.now);
    assert_eq!(deliver(&requests, &mut pair.server, pair.now).len(), 1);
}

#[test]
fn a_full_table_gives_up_timewait_before_it_refuses() {
    let mut pair = Pair::new(Config { max_records: 2, ..Config::default() });
    for _ in 0..10 {
        let (active, _) = pair.connected();
        pair.client.close(active, pair.now);
        pair.server_hears();
        pair.client_hears();
        pair.client.handle_timeout(pair.now);
        assert!(pair.client.load().records <= 2 && pair.server.load().records <= 2);
    }
    pair.connected();
    pair.connected();
    assert_eq!(pair.client.connect(adapter(2), PORT, &offer(1, b"")), Err(TableFull(2)));
}

#[test]
fn a_lost_peer_ends_its_own_connections_only() {
    let mut pair = Pair::new(Config::default());
    let (connected, _) = pair.connected();
    let (waiting, _) = pair.deciding();
    pair.client.connect(adapter(3), PORT, &offer(1, b"")).unwrap();
    pair.client.handle_peer_lost(adapter(2), pair.now);
    let expected = [(waiting, Event::Ended(Ending::NoListener)), (connected, Event::Ended(Ending::Disconnected))];
    assert_eq!(deliver(&[], &mut pair.client, pair.now), expected);
}

#[test]
fn on_infiniband_an_address_without_its_gid_connects() {
    let now = Instant::now();
    let on_fabric = |host| Address { lid: host as u16, ..adapter(host) };
    let endpoint = |host| Offer { address: Address { qpn: 0x99, ..on_fabric(host) }, ..offer(host, b"") };
    let [client, mut server] = [1, 2].map(|host| DatagramCm::new(Config::default(), on_fabric(host), false, 1, now));
    server.listen(PORT);
    let mut pair = Pair { client, server, now };
    let active = pair.client.connect(Address { gid: 0.into(), ..on_fabric(2) }, PORT, &endpoint(1)).unwrap();
    let (passive, _) = pair.server_hears()[0];
    pair.server.accept(passive, &endpoint(2), now);
    assert_eq!(pair.client_hears(), [(active, Event::Replied(endpoint(2)))]);
}
