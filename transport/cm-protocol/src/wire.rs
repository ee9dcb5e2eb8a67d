//! The connection message: a 148-byte header, then up to 68 bytes of private data.

use std::fmt;
use std::net::{Ipv6Addr, SocketAddr};

use zerocopy::byteorder::{big_endian as be, native_endian as host};
use zerocopy::{FromBytes, FromZeros, Immutable, IntoBytes, KnownLayout};

use crate::path::Mtu;

/// The version that we send.
pub const VERSION: u16 = 9;
/// Older versions have another layout. Later ones are read as version 9, as the original reads them.
const OLDEST_VERSION: u16 = 8;
/// The size of a message without private data.
pub const HEADER_LEN: usize = 148;
/// The most private data that a message holds.
pub const MAX_PRIVATE_DATA: usize = 68;
/// The size of the largest message.
pub const MAX_LEN: usize = HEADER_LEN + MAX_PRIVATE_DATA;

const MAX_QPN: u32 = 0xff_fffe;
// Linux's numbers, which the original puts on the wire.
const AF_INET: u16 = 2;
const AF_INET6: u16 = 10;

/// Why some bytes are not a message.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
#[allow(missing_docs)] // The messages say it.
pub enum WireError {
    #[error("a message of {0} bytes is shorter than its {HEADER_LEN}-byte header")]
    Short(usize),
    #[error("a message of {0} bytes is longer than the limit of {MAX_LEN}")]
    Long(usize),
    #[error("wire version {0} is older than the oldest supported, {OLDEST_VERSION}")]
    Version(u16),
    #[error("operation {0} is unknown")]
    Op(u16),
    #[error("{0} bytes of private data are more than the limit of {MAX_PRIVATE_DATA}")]
    PrivateData(usize),
    #[error("{0:#x} is not the number of an endpoint's queue pair")]
    Qpn(u32),
    #[error("queue pair type {0} is neither RC (2) nor UD (4)")]
    Service(u8),
    #[error("{0:?} is not expected here")]
    Unexpected(Op),
    #[error("MTU code {0} is unknown")]
    Mtu(u8),
}

/// What a message asks or answers.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Op {
    /// REQ.
    Request = 1,
    /// REP: the request is accepted.
    Reply = 2,
    /// The consumer rejects the request.
    Reject = 3,
    /// The provider rejects the request.
    Refuse = 4,
    /// RTU: the reply arrived.
    Ready = 5,
    /// DREQ.
    Disconnect = 6,
    /// DREP.
    Disconnected = 7,
}

impl Op {
    /// Every operation.
    pub const ALL: [Op; 7] =
        [Op::Request, Op::Reply, Op::Reject, Op::Refuse, Op::Ready, Op::Disconnect, Op::Disconnected];

    /// Reads the version and operation that open every message.
    pub(crate) fn from_prefix(prefix: [u8; 4]) -> Result<Op, WireError> {
        let version = u16::from_be_bytes([prefix[0], prefix[1]]);
        let code = u16::from_be_bytes([prefix[2], prefix[3]]);
        if version < OLDEST_VERSION {
            return Err(WireError::Version(version));
        }
        Op::ALL.into_iter().find(|op| *op as u16 == code).ok_or(WireError::Op(code))
    }
}

/// The kind of a queue pair.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Service {
    /// RC.
    Reliable = 2,
    /// UD.
    Datagram = 4,
}

/// Where a queue pair is.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Address {
    /// Its port's LID; 0 on Ethernet.
    pub lid: u16,
    /// One of its port's GIDs.
    pub gid: Ipv6Addr,
    /// Its number.
    pub qpn: u32,
}

/// Whether an ordinary queue pair can have this number. 0 and 1 belong to the subnet's management, and the highest
/// means multicast.
pub fn is_qpn(number: u32) -> bool {
    (2..=MAX_QPN).contains(&number)
}

/// The 28 bytes that carry an [`Address`].
#[derive(Clone, Copy, Debug, PartialEq, Eq, FromBytes, IntoBytes, Immutable, KnownLayout)]
#[repr(C)]
pub struct Block {
    family: host::U16,
    lid: be::U16,
    qpn: be::U32,
    gid: [u8; 16],
    unused: [u8; 3],
    service: u8,
}

impl Block {
    /// A sender's own queue pair.
    pub fn new(address: Address, service: Service) -> Block {
        Block {
            lid: address.lid.into(),
            qpn: address.qpn.into(),
            gid: address.gid.octets(),
            service: service as u8,
            ..Block::new_zeroed()
        }
    }

    /// The adapter that a ucm request is for. Its QPN travels in the header instead.
    pub(crate) fn target(adapter: Address) -> Block {
        Block { family: AF_INET6.into(), ..Block::new(Address { qpn: 0, ..adapter }, Service::Datagram) }
    }

    /// A raw `sockaddr_in` or `sockaddr_in6`, which the socket protocol sends in the place of the peer's block.
    pub fn socket(address: SocketAddr) -> Block {
        let port = Block { lid: address.port().into(), ..Block::new_zeroed() };
        match address {
            SocketAddr::V4(v4) => Block { family: AF_INET.into(), qpn: v4.ip().to_bits().into(), ..port },
            SocketAddr::V6(v6) => Block { family: AF_INET6.into(), gid: v6.ip().octets(), ..port },
        }
    }

    /// The address in the block.
    pub fn address(&self) -> Address {
        Address { lid: self.lid.get(), gid: self.gid.into(), qpn: self.qpn.get() }
    }

    /// The kind of the queue pair.
    pub fn service(&self) -> Result<Service, WireError> {
        match self.service {
            2 => Ok(Service::Reliable),
            4 => Ok(Service::Datagram),
            other => Err(WireError::Service(other)),
        }
    }
}

/// The consumer's bytes in a request, reply or reject.
#[derive(Clone, Copy, PartialEq, Eq)]
pub struct PrivateData {
    len: u8,
    bytes: [u8; MAX_PRIVATE_DATA],
}

impl PrivateData {
    /// No bytes.
    pub const EMPTY: PrivateData = PrivateData { len: 0, bytes: [0; MAX_PRIVATE_DATA] };

    /// Copies `data`, if it fits.
    pub fn new(data: &[u8]) -> Result<PrivateData, WireError> {
        let mut copy = PrivateData::EMPTY;
        copy.bytes.get_mut(..data.len()).ok_or(WireError::PrivateData(data.len()))?.copy_from_slice(data);
        copy.len = data.len() as u8;
        Ok(copy)
    }
}

impl std::ops::Deref for PrivateData {
    type Target = [u8];

    fn deref(&self) -> &[u8] {
        &self.bytes[..self.len.into()]
    }
}

impl fmt::Debug for PrivateData {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        (**self).fmt(formatter)
    }
}

/// What a request or reply says about its sender's endpoint.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Offer {
    /// The endpoint's queue pair.
    pub address: Address,
    /// Its kind.
    pub service: Service,
    /// How many RDMA reads it serves at once.
    pub reads_in: u8,
    /// In a request the sender's MTU, in a reply the path's. Version 8 has none.
    pub mtu: Option<Mtu>,
    /// A GID that the sender would rather use; in a reply, that it took the request's. It travels in the first
    /// alternate-path block, which the original leaves zero and ignores.
    pub preferred_gid: Option<Ipv6Addr>,
    /// The consumer's bytes.
    pub data: PrivateData,
}

/// One end of a ucm connection, as the header names it. The socket protocol leaves it zero.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Party {
    /// A listener's 16 bits, or an initiator's 24.
    pub port: u32,
    /// The queue pair that carries the adapter's connection messages.
    pub qpn: u32,
    /// The record's id, or 0 if that is unknown.
    pub record: u32,
}

/// A connection message.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Message {
    /// What it asks or answers.
    pub op: Op,
    /// The sender.
    pub from: Party,
    /// The receiver.
    pub to: Party,
    /// How many times it was sent before.
    pub resends: u8,
    /// See [`Offer::reads_in`].
    pub reads_in: u8,
    /// See [`Offer::mtu`].
    pub mtu: Option<Mtu>,
    /// The sender's endpoint.
    pub source: Block,
    /// ucm: the receiver's block. Socket protocol: the sender's socket address.
    pub destination: Block,
    /// See [`Offer::preferred_gid`].
    pub preferred_gid: Option<Ipv6Addr>,
    /// The consumer's bytes.
    pub data: PrivateData,
}

#[derive(FromBytes, IntoBytes, Immutable, KnownLayout)]
#[repr(C)]
struct Header {
    version: be::U16,
    op: be::U16,
    from_port: be::U16,
    to_port: be::U16,
    from_qpn: be::U32,
    to_qpn: be::U32,
    data_len: be::U16,
    padding: [u8; 2],
    from_record: be::U32,
    to_record: be::U32,
    reads_in: u8,
    from_port_high: u8,
    to_port_high: u8,
    resends: u8,
    mtu: u8,
    reserved: [u8; 3],
    source: Block,
    destination: Block,
    alternates: [Block; 2],
}

const _: () = assert!(size_of::<Header>() == HEADER_LEN);

impl Message {
    /// A message that describes the sender's endpoint.
    pub fn new(op: Op, offer: &Offer, destination: Block) -> Message {
        Message {
            op,
            from: Party::default(),
            to: Party::default(),
            resends: 0,
            reads_in: offer.reads_in,
            mtu: offer.mtu,
            source: Block::new(offer.address, offer.service),
            destination,
            preferred_gid: offer.preferred_gid,
            data: offer.data,
        }
    }

    /// The endpoint that a request or reply describes, if a queue pair could be connected to it.
    pub fn offer(&self) -> Result<Offer, WireError> {
        let address = self.source.address();
        if !is_qpn(address.qpn) {
            return Err(WireError::Qpn(address.qpn));
        }
        let Message { reads_in, mtu, preferred_gid, data, .. } = *self;
        Ok(Offer { address, service: self.source.service()?, reads_in, mtu, preferred_gid, data })
    }

    /// The adapter that sent a ucm message.
    pub fn sender(&self) -> Address {
        Address { qpn: self.from.qpn, ..self.source.address() }
    }

    /// Reads a datagram.
    pub fn decode(bytes: &[u8]) -> Result<Message, WireError> {
        if bytes.len() > MAX_LEN {
            return Err(WireError::Long(bytes.len()));
        }
        let (header, rest) = Header::ref_from_prefix(bytes).map_err(|_| WireError::Short(bytes.len()))?;
        let op = Op::from_prefix([bytes[0], bytes[1], bytes[2], bytes[3]])?;
        // The original leaves its request's length in later messages, which have no data.
        let data = &rest[..rest.len().min(header.data_len.get().into())];
        let mtu = match header.mtu {
            code if code == 0 || header.version.get() < VERSION => None,
            code => Some(Mtu::from_code(code).ok_or(WireError::Mtu(code))?),
        };
        let port = |high: u8, low: be::U16| u32::from(high) << 16 | u32::from(low.get());
        Ok(Message {
            op,
            from: Party {
                port: port(header.from_port_high, header.from_port),
                qpn: header.from_qpn.get(),
                record: header.from_record.get(),
            },
            to: Party {
                port: port(header.to_port_high, header.to_port),
                qpn: header.to_qpn.get(),
                record: header.to_record.get(),
            },
            resends: header.resends,
            reads_in: header.reads_in,
            mtu,
            source: header.source,
            destination: header.destination,
            preferred_gid: Some(header.alternates[0].address().gid).filter(|gid| !gid.is_unspecified()),
            data: PrivateData::new(data)?,
        })
    }

    /// Reads the message that opens a byte stream, with its length; `None` until all of it is there.
    pub(crate) fn decode_prefix(stream: &[u8]) -> Result<Option<(Message, usize)>, WireError> {
        if let Some(prefix) = stream.first_chunk() {
            Op::from_prefix(*prefix)?;
        }
        let Ok((header, _)) = Header::ref_from_prefix(stream) else { return Ok(None) };
        let data_len = usize::from(header.data_len.get());
        if data_len > MAX_PRIVATE_DATA {
            return Err(WireError::PrivateData(data_len));
        }
        let len = HEADER_LEN + data_len;
        stream.get(..len).map(|whole| Ok((Message::decode(whole)?, len))).transpose()
    }

    /// The bytes to send.
    pub fn encode(&self) -> Vec<u8> {
        let mut alternates = [Block::new_zeroed(); 2];
        if let Some(gid) = self.preferred_gid {
            alternates[0] = Block { gid: gid.octets(), ..self.source };
        }
        let header = Header {
            version: VERSION.into(),
            op: (self.op as u16).into(),
            from_port: (self.from.port as u16).into(),
            to_port: (self.to.port as u16).into(),
            from_qpn: self.from.qpn.into(),
            to_qpn: self.to.qpn.into(),
            data_len: u16::from(self.data.len).into(),
            padding: [0; 2],
            from_record: self.from.record.into(),
            to_record: self.to.record.into(),
            reads_in: self.reads_in,
            from_port_high: (self.from.port >> 16) as u8,
            to_port_high: (self.to.port >> 16) as u8,
            resends: self.resends,
            mtu: self.mtu.map_or(0, Mtu::code),
            reserved: [0; 3],
            source: self.source,
            destination: self.destination,
            alternates,
        };
        [header.as_bytes(), &self.data].concat()
    }
}

/// How a ucm adapter names itself on a socket: a bare confirmation from the queue pair that takes its messages.
pub fn handshake(adapter: Address) -> Vec<u8> {
    listeners_handshake(adapter, 0)
}

/// A [`handshake`] that also names the `port` of the listener that was called. A tunnel may have led there from another.
pub fn listeners_handshake(adapter: Address, port: u16) -> Vec<u8> {
    let (service, data) = (Service::Datagram, PrivateData::EMPTY);
    let offer = Offer { address: adapter, service, reads_in: 0, mtu: None, preferred_gid: None, data };
    let from = Party { port: port.into(), ..Party::default() };
    Message { from, ..Message::new(Op::Ready, &offer, Block::new_zeroed()) }.encode()
}

/// Reads the [`handshake`] that opens a byte stream; `None` until all of it is there.
pub fn read_handshake(stream: &[u8]) -> Result<Option<Address>, WireError> {
    Ok(read_listeners_handshake(stream)?.map(|(adapter, _)| adapter))
}

/// The same, with the listener's port if the handshake names one.
pub fn read_listeners_handshake(stream: &[u8]) -> Result<Option<(Address, Option<u16>)>, WireError> {
    match Message::decode_prefix(stream)? {
        Some((message, _)) if message.op == Op::Ready => {
            let port = u16::try_from(message.from.port).ok().filter(|port| *port != 0);
            Ok(Some((message.offer()?.address, port)))
        }
        Some((message, _)) => Err(WireError::Unexpected(message.op)),
        None => Ok(None),
    }
}
