//! The messages of a call.
//!
//! | Client | Listener | When |
//! |---|---|---|
//! | [`Hello`] | | Always |
//! | | [`Nonce`] | If the hello's credential needs a key |
//! | [`Proof`] | [`Proof`] | The same |
//! | | [`Offer`] | If the hello wants one |
//! | [`Pick`] | [`Accepted`] | Always. With no key and no offer, the pick leaves with the hello |
//!
//! A [`Refusal`] can take the place of any message of the listener's. Each message has a header: `uDC`, the version, its
//! kind, and its length in three bytes. Its fields follow in order. Numbers are little-endian, and a list or a text begins
//! with its length in four bytes.

use std::net::{IpAddr, Ipv6Addr, SocketAddr};

use dat_core::Address;

use crate::admission::Key;
use crate::{Service, Transport};

pub(crate) const MAGIC: [u8; 3] = *b"uDC";
pub(crate) const VERSION: u8 = 1;
pub(crate) const HEADER_LEN: usize = 8;
/// The most that a program can send with a pick, or with its answer.
pub(crate) const MAX_DATA: usize = 2048;

pub(crate) trait Field: Sized {
    fn put(&self, out: &mut Vec<u8>);
    fn take(input: &mut &[u8]) -> Option<Self>;
}

pub(crate) trait Message: Field {
    const KIND: u8;
    /// An offer lists a host's interfaces, and may be long. The others may come from anyone.
    const MAX_LEN: usize = if Self::KIND == Offer::KIND { 1 << 20 } else { 2 * MAX_DATA };
}

/// A message with its header.
pub(crate) fn encode<M: Message>(message: &M) -> Vec<u8> {
    let mut out = Vec::with_capacity(128);
    out.extend(MAGIC.into_iter().chain([VERSION, M::KIND, 0, 0, 0]));
    message.put(&mut out);
    let len = (out.len() - HEADER_LEN).to_le_bytes();
    out[5..HEADER_LEN].copy_from_slice(&len[..3]);
    out
}

pub(crate) fn decode<M: Message>(mut body: &[u8]) -> Option<M> {
    M::take(&mut body).filter(|_| body.is_empty())
}

macro_rules! records {
    ($($(#[$about:meta])* struct $name:ident $(= $kind:literal)? { $($(#[$note:meta])* $field:ident: $type:ty,)* })*) => {$(
        $(#[$about])*
        #[derive(Clone, Debug, PartialEq)]
        pub(crate) struct $name { $($(#[$note])* pub $field: $type,)* }

        impl Field for $name {
            fn put(&self, out: &mut Vec<u8>) {
                $(self.$field.put(out);)*
            }

            fn take(input: &mut &[u8]) -> Option<Self> {
                Some(Self { $($field: Field::take(input)?,)* })
            }
        }

        $(impl Message for $name { const KIND: u8 = $kind; })?
    )*};
}

records! {
    struct Hello = 1 {
        service: Service,
        credential: Credential,
        nonce: [u8; 16],
        /// The listener that is meant, or 0 for whichever has the name.
        listener: u64,
        called: SocketAddr,
        /// Whether `called` comes from the listener's offer. A stranger may have that address too, and pass the call on.
        is_direct: bool,
        wants_offer: bool,
    }

    struct Nonce = 2 {
        bytes: [u8; 16],
    }

    struct Proof = 3 {
        mac: [u8; 32],
    }

    /// Where a listener takes data.
    struct Offer = 4 {
        listener: u64,
        /// Given only on a local socket.
        user_key: Option<Key>,
        /// Where the call arrived. Behind a load balancer it is not what was called.
        direct: SocketAddr,
        links: Vec<Port>,
        cards: Vec<Port>,
        /// The adapters that its program gave it. Each is named by its provider, and has its address for an id.
        adapters: Vec<Port>,
        withheld: Vec<Reason>,
        idle_cards: Vec<Idle>,
    }

    /// A card that is not used.
    struct Idle {
        name: String,
        /// It goes on from the name, as in `is down`.
        why: String,
    }

    /// A network interface, or one port of a card.
    struct Port {
        name: String,
        /// A card's first GID, which no other has.
        id: String,
        /// The best comes first.
        addresses: Vec<IpAddr>,
        is_infiniband: bool,
        /// Whether the default route leaves by it.
        is_management: bool,
    }

    /// Why a transport is not used.
    struct Reason {
        transport: Transport,
        why: String,
    }

    struct Pick = 5 {
        /// A card's name, or a given adapter's number. With none, the data goes the way of the call.
        place: Option<String>,
        /// What the listener should call the path, if not by the client's address.
        path_name: Option<String>,
        data: Vec<u8>,
    }

    struct Accepted = 6 {
        listener: u64,
        /// Where the client was seen.
        client: SocketAddr,
        data: Vec<u8>,
        /// Whether the socket carries a stream from here on. Otherwise endpoints connect.
        is_stream: bool,
        /// With none, they connect through the socket.
        rendezvous: Option<Rendezvous>,
    }

    /// A DAT listener for one request, on a provider that cannot take a socket over.
    struct Rendezvous {
        address: Address,
        qualifier: u64,
        /// The private data of the request and of the accept. Both are random.
        request: [u8; 16],
        accept: [u8; 16],
    }

    struct Refusal = 7 {
        verdict: Verdict,
        why: String,
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Credential {
    None,
    User,
    Secret,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Verdict {
    Failed,
    WrongSecret,
    OtherListener,
    ByProgram,
    NotOffered,
    Unpaired,
}

/// Each travels as a byte, which is its place in the list.
macro_rules! choices {
    ($($type:ty: $values:expr;)*) => {$(
        impl Field for $type {
            fn put(&self, out: &mut Vec<u8>) {
                out.push(*self as u8);
            }

            fn take(input: &mut &[u8]) -> Option<Self> {
                $values.get(usize::from(u8::take(input)?)).copied()
            }
        }
    )*};
}

choices! {
    bool: [false, true];
    Transport: Transport::ALL;
    Service: [Self::Stream, Self::Messages, Self::Bulk, Self::Probe];
    Credential: [Self::None, Self::User, Self::Secret];
    Verdict: [Self::Failed, Self::WrongSecret, Self::OtherListener, Self::ByProgram, Self::NotOffered, Self::Unpaired];
}

/// Each travels as another type.
macro_rules! conversions {
    ($($type:ty as $form:ty: $to:expr, $from:expr;)*) => {$(
        impl Field for $type {
            fn put(&self, out: &mut Vec<u8>) {
                let to: fn(&Self) -> $form = $to;
                to(self).put(out);
            }

            fn take(input: &mut &[u8]) -> Option<Self> {
                let from: fn($form) -> Option<Self> = $from;
                from(Field::take(input)?)
            }
        }
    )*};
}

conversions! {
    u8 as [u8; 1]: |it| [*it], |[byte]| Some(byte);
    u32 as [u8; 4]: |it| it.to_le_bytes(), |bytes| Some(Self::from_le_bytes(bytes));
    u64 as [u8; 8]: |it| it.to_le_bytes(), |bytes| Some(Self::from_le_bytes(bytes));
    // A peer's words end up in logs and on terminals.
    String as Vec<u8>: |it| it.clone().into(), |bytes| Some(Self::from_utf8(bytes).ok()?.replace(char::is_control, " "));
    Address as String: Self::to_string, |text| text.parse().ok();
    IpAddr as [u8; 16]: |it| as_ipv6(*it).octets(), |bytes| Some(Ipv6Addr::from(bytes).to_canonical());
}

fn as_ipv6(ip: IpAddr) -> Ipv6Addr {
    match ip {
        IpAddr::V4(ip) => ip.to_ipv6_mapped(),
        IpAddr::V6(ip) => ip,
    }
}

impl<const N: usize> Field for [u8; N] {
    fn put(&self, out: &mut Vec<u8>) {
        out.extend_from_slice(self);
    }

    fn take(input: &mut &[u8]) -> Option<Self> {
        input.split_off(..N)?.try_into().ok()
    }
}

impl Field for SocketAddr {
    fn put(&self, out: &mut Vec<u8>) {
        self.ip().put(out);
        self.port().to_le_bytes().put(out);
    }

    fn take(input: &mut &[u8]) -> Option<Self> {
        Some(Self::new(Field::take(input)?, u16::from_le_bytes(Field::take(input)?)))
    }
}

impl<T: Field> Field for Vec<T> {
    fn put(&self, out: &mut Vec<u8>) {
        (self.len() as u32).put(out);
        self.iter().for_each(|item| item.put(out));
    }

    fn take(input: &mut &[u8]) -> Option<Self> {
        (0..u32::take(input)?).map(|_| T::take(input)).collect()
    }
}

impl<T: Field> Field for Option<T> {
    fn put(&self, out: &mut Vec<u8>) {
        self.is_some().put(out);
        self.iter().for_each(|item| item.put(out));
    }

    fn take(input: &mut &[u8]) -> Option<Self> {
        if bool::take(input)? { T::take(input).map(Some) } else { Some(None) }
    }
}

#[test]
fn an_offer_survives_the_wire_and_no_part_of_it_passes_for_the_whole() {
    let addresses = ["192.0.2.1", "fe80::1"].map(|it| it.parse().unwrap()).into();
    let card = Port { name: "mlx5_0:1".into(), id: "é".into(), addresses, is_infiniband: false, is_management: true };
    let offer = Offer {
        listener: u64::MAX - 1,
        user_key: Some([7; 32]),
        direct: "[2001:db8::1]:7000".parse().unwrap(),
        links: Vec::new(),
        cards: vec![card; 2],
        adapters: Vec::new(),
        idle_cards: Vec::new(),
        withheld: vec![Reason { transport: Transport::Tcp, why: "no".into() }],
    };
    let bytes = encode(&offer);
    let (header, body) = bytes.split_at(HEADER_LEN);
    assert_eq!(header, [b'u', b'D', b'C', 1, 4, body.len() as u8, 0, 0]);
    assert_eq!(decode(body), Some(offer));
    assert!((0..body.len()).all(|len| decode::<Offer>(&body[..len]).is_none()));
    assert_eq!(decode::<Offer>(&[body, &[0]].concat()), None);
    assert_eq!(decode::<Refusal>(&[0, 255, 255, 255, 255, b'a']), None);
}
