//! The bytes of wire version 9, written out from the layout and not by the encoder.

use std::time::Instant;

use udapl_cm_protocol::Ending;
use udapl_cm_protocol::datagram::{Config, DatagramCm, Event, Id};
use udapl_cm_protocol::path::Mtu;
use udapl_cm_protocol::socket::Handshake;
use udapl_cm_protocol::wire::{Address, Block, Message, Offer, Op, Service, WireError};

use crate::fixtures::{PORT, data};

const ACTIVE: &str = "fe80000000000000 0002c90300a1a1a1";
const PASSIVE: &str = "fe80000000000000 0002c90300b2b2b2";
/// The family of the block that a request is addressed to: 10, in the host's byte order.
const INET6: &str = if cfg!(target_endian = "little") { "0a00" } else { "000a" };
const INET: &str = if cfg!(target_endian = "little") { "0200" } else { "0002" };

fn hex(text: &str) -> Vec<u8> {
    let digits: Vec<u8> = text.chars().filter_map(|digit| digit.to_digit(16)).map(|digit| digit as u8).collect();
    digits.chunks(2).map(|pair| pair[0] << 4 | pair[1]).collect()
}

/// Offsets 0 to 35, the blocks at 36 and 64, two empty blocks, and the data at 148.
fn message(header: &str, source: &str, destination: &str, data: &[u8]) -> Vec<u8> {
    let (header, source, destination) = (hex(header), hex(source), hex(destination));
    assert_eq!((header.len(), source.len(), destination.len()), (36, 28, 28));
    [&header[..], &source, &destination, &[0; 56], data].concat()
}

fn address(gid: &str, lid: u16, qpn: u32) -> Address {
    Address { lid, gid: <[u8; 16]>::try_from(hex(gid)).unwrap().into(), qpn }
}

fn endpoint(address: Address, reads_in: u8, mtu: u8, bytes: &[u8]) -> Offer {
    let (service, mtu) = (Service::Reliable, Mtu::from_code(mtu));
    Offer { address, service, reads_in, mtu, preferred_gid: None, data: data(bytes) }
}

fn requester() -> Offer {
    endpoint(address(ACTIVE, 0x0a, 0x01_a0a0), 4, 5, b"hello")
}

fn acceptor() -> Offer {
    endpoint(address(PASSIVE, 0x0b, 0x02_b0b0), 8, 4, b"yes")
}

fn active_block() -> String {
    format!("0000 000a 0001a0a0 {ACTIVE} 0000 00 02")
}

fn passive_block() -> String {
    format!("0000 000b 0002b0b0 {PASSIVE} 0000 00 02")
}

fn target_block() -> String {
    format!("{INET6} 000b 00000000 {PASSIVE} 0000 00 04")
}

/// One ucm adapter on InfiniBand, whose peer is played by the test.
struct Side {
    manager: DatagramCm,
    now: Instant,
}

impl Side {
    fn new(local: Address) -> Side {
        let now = Instant::now();
        Side { manager: DatagramCm::new(Config::default(), local, false, 1, now), now }
    }

    fn sent(&mut self) -> Vec<u8> {
        self.manager.poll_transmit(self.now).unwrap().message.encode()
    }

    fn hears(&mut self, bytes: &[u8]) -> Option<(Id, Event)> {
        self.manager.handle_message(&Message::decode(bytes).unwrap(), self.now);
        self.manager.poll_event()
    }
}

/// The record id that a side chose, as its high byte and its low 16 bits.
fn record_id(message: &[u8]) -> (String, String) {
    assert!(message[20] == 0 && message[21] != 0, "ids have 24 bits, and lie above the listeners' ports");
    (format!("{:02x}", message[21]), format!("{:02x}{:02x}", message[22], message[23]))
}

/// From port and record 0x030405, as the original sends it.
fn original_request() -> Vec<u8> {
    let header = "0009 0001 0405 b0c0 000000a1 000000b1 0005 0000 00030405 00000000 04 03 00 00 05 000000";
    message(header, &active_block(), &target_block(), b"hello")
}

#[test]
fn ucm_active_side() {
    let mut side = Side::new(address(ACTIVE, 0x0a, 0xa1));
    let id = side.manager.connect(address(PASSIVE, 0x0b, 0xb1), PORT, &requester()).unwrap();
    let first = side.sent();
    let (high, low) = record_id(&first);
    let ours = |op: &str, len: &str, their_id: &str, resends: &str| {
        format!(
            "0009 {op} {low} b0c0 000000a1 000000b1 {len} 0000 00{high}{low} {their_id} 04 {high} 00 {resends} 05 000000"
        )
    };
    let theirs = |op: &str| {
        format!("0009 {op} b0c0 {low} 000000b1 000000a1 0003 0000 00000007 00{high}{low} 08 00 {high} 00 04 000000")
    };
    assert_eq!(first, message(&ours("0001", "0005", "00000000", "00"), &active_block(), &target_block(), b"hello"));

    side.now = side.manager.poll_timeout(side.now).unwrap();
    side.manager.handle_timeout(side.now);
    let resent = message(&ours("0001", "0005", "00000000", "01"), &active_block(), &target_block(), b"hello");
    assert_eq!(side.sent(), resent);

    let reply = message(&theirs("0002"), &passive_block(), &active_block(), b"yes");
    assert_eq!(side.hears(&reply), Some((id, Event::Replied(acceptor()))));
    let bare = |op| message(&ours(op, "0000", "00000007", "00"), &active_block(), &passive_block(), b"");
    side.manager.confirm(id, side.now);
    assert_eq!(side.sent(), bare("0005"));
    side.manager.close(id, side.now);
    assert_eq!(side.sent(), bare("0006"));

    // Like the original's, this answer still shows the length of data that it does not carry.
    assert_eq!(side.hears(&message(&theirs("0007"), &passive_block(), &active_block(), b"")), None);
    assert_eq!(side.manager.load().unfinished, 0);
}

#[test]
fn ucm_passive_side() {
    let mut side = Side::new(address(PASSIVE, 0x0b, 0xb1));
    side.manager.listen(PORT);
    let (id, event) = side.hears(&original_request()).unwrap();
    let (from, to) = (address(ACTIVE, 0x0a, 0xa1), address(PASSIVE, 0x0b, 0xb1));
    assert_eq!(event, Event::Requested { port: PORT, from, to, offer: requester() });

    side.manager.accept(id, &acceptor(), side.now);
    let reply = side.sent();
    let (high, low) = record_id(&reply);
    let ours = |op: &str, data: &[u8]| {
        let len = data.len();
        let header = format!(
            "0009 {op} b0c0 0405 000000b1 000000a1 {len:04x} 0000 00{high}{low} 00030405 08 00 03 00 04 000000"
        );
        message(&header, &passive_block(), &active_block(), data)
    };
    let theirs = |op: &str| {
        let header =
            format!("0009 {op} 0405 b0c0 000000a1 000000b1 0005 0000 00030405 00{high}{low} 04 03 00 00 05 000000");
        message(&header, &active_block(), &passive_block(), b"")
    };
    assert_eq!(reply, ours("0002", b"yes"));
    assert_eq!(side.hears(&theirs("0005")), Some((id, Event::Established)));
    assert_eq!(side.hears(&theirs("0006")), Some((id, Event::Ended(Ending::Disconnected))));
    assert_eq!(side.sent(), ours("0007", b""));
}

#[test]
fn ucm_rejects() {
    let mut side = Side::new(address(PASSIVE, 0x0b, 0xb1));
    assert_eq!(side.hears(&original_request()), None);
    let header = "0009 0004 b0c0 0405 000000b1 000000a1 0000 0000 00000000 00000000 00 00 03 00 00 000000";
    assert_eq!(side.sent(), message(header, &target_block(), &active_block(), b""), "nobody listens");

    side.manager.listen(PORT);
    let (id, _) = side.hears(&original_request()).unwrap();
    side.manager.reject(id, data(b"no"), side.now);
    let reject = side.sent();
    let (high, low) = record_id(&reject);
    let header =
        format!("0009 0003 b0c0 0405 000000b1 000000a1 0002 0000 00{high}{low} 00030405 00 00 03 00 00 000000");
    assert_eq!(reject, message(&header, &format!("0000 000b 00000000 {PASSIVE} 0000 00 02"), &active_block(), b"no"));
}

#[test]
fn socket_messages() {
    let sockaddr = format!("{INET} 9c41 c0000201 {}", "00".repeat(20));
    let bytes = |op: &str, data: &[u8]| {
        let len = data.len();
        let header =
            format!("0009 {op} 0000 0000 00000000 00000000 {len:04x} 0000 00000000 00000000 04 000000 05 000000");
        message(&header, &active_block(), &sockaddr, data)
    };
    let request = Message::new(Op::Request, &requester(), Block::socket("192.0.2.1:40001".parse().unwrap()));
    let mut active = Handshake::initiate(&request);
    assert_eq!(active.poll_transmit(), bytes("0001", b"hello"));

    let mut passive = Handshake::respond();
    passive.handle_bytes(active.poll_transmit());
    passive.poll_event().unwrap();
    passive.reject(data(b"no"));
    assert_eq!(passive.poll_transmit(), bytes("0003", b"no"));

    active.transmitted(153);
    active.handle_bytes(&bytes("0002", b""));
    active.poll_event().unwrap();
    active.confirm();
    active.close();
    assert_eq!(active.poll_transmit(), hex("0009 0005  0000 dead"));
}

#[test]
fn each_fault_in_a_message_is_named() {
    let with = |offset: usize, bytes: &[u8]| {
        let mut changed = original_request();
        changed[offset..offset + bytes.len()].copy_from_slice(bytes);
        Message::decode(&changed).and_then(|message| message.offer())
    };
    assert_eq!(Message::decode(&original_request()[..147]), Err(WireError::Short(147)));
    assert_eq!(Message::decode(&[0; 217]), Err(WireError::Long(217)));
    assert_eq!(with(1, &[7]), Err(WireError::Version(7)));
    assert_eq!(with(3, &[8]), Err(WireError::Op(8)));
    assert_eq!(with(32, &[6]), Err(WireError::Mtu(6)));
    assert_eq!(with(40, &[0, 0, 0, 1]), Err(WireError::Qpn(1)));
    assert_eq!(with(63, &[3]), Err(WireError::Service(3)));

    assert_eq!(with(1, &[10]), Ok(requester()), "a later version is read as ours");
    assert_eq!(with(1, &[8]), Ok(Offer { mtu: None, ..requester() }), "version 8 has no MTU");
    assert_eq!(with(16, &[0xff, 0xff]), Ok(requester()), "the datagram's size bounds the data");
}
