//! What two peers say to each other. Any rail can carry it.

use std::fmt::{self, Display};
use std::sync::Arc;

use dat_core::{Address, RemoteMemory};
use zerocopy::little_endian::{U32, U64};
use zerocopy::{FromBytes, Immutable, IntoBytes, KnownLayout};

use super::{Batch, Descriptor};

pub(super) const LONGEST: usize = size_of::<Header>() + size_of::<Fields>() + Batch::MAX_NOTIFICATION;
/// The most paths to one peer, and so the most places that a listener names.
pub(super) const MAX_PATHS: usize = 40;

/// Begins every send. One with nothing behind it is a probe or an echo.
#[derive(Clone, Copy, Default, FromBytes, IntoBytes, Immutable, KnownLayout)]
#[repr(C)]
pub(super) struct Header {
    /// The message's number in its session, from 0.
    pub number: U64,
    /// How many of the other side's messages the sender has acted on.
    pub ack: U64,
    /// How many answers the sender has asked for on this rail, and how many the other side had.
    pub probe: U64,
    pub echo: U64,
}

/// What follows the header of a message. Its payload comes next.
#[derive(Default, FromBytes, IntoBytes, Immutable, KnownLayout)]
#[repr(C)]
struct Fields {
    kind: u8,
    rail: U32,
    value: U64,
}

/// Where a listener takes rails. With tcp, qualifier 0 means wherever the client called.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(super) struct Place {
    pub provider: String,
    pub address: Address,
    pub qualifier: u64,
}

/// Rails are named by their serial numbers, and loans by their descriptors' ids.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(super) enum Message {
    /// The sender has closed this rail. The acknowledgement says that the other side has too.
    Fence(u32),
    /// Asks for a loan's address and key on a rail. One of the next three answers it.
    Resolve(u32, Descriptor),
    Resolved(u32, u64, RemoteMemory),
    Stale(u32, u64),
    Refused(u32, u64, String),
    /// The loan's keys no longer work.
    Revoked(u64),
    Notification(Arc<[u8]>),
    /// How many notifications the sender's program has taken.
    Taken(u64),
    /// From a client, for a path that does not connect.
    AskPlaces,
    Places(Vec<Place>),
    /// From a client that has tried its paths.
    Ready,
    Close,
    /// Asks, for the job of this number, whether a lent file has all its pages. The flag says that a rail broke under it.
    CheckFile(u64, Descriptor, bool),
    FileChecked(u64, FileState),
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub(super) enum FileState {
    Intact,
    Damaged(String),
    TakenBack,
}

impl Display for Place {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} {} {}", self.address, self.qualifier, self.provider)
    }
}

impl Place {
    fn parse(line: &str) -> Option<Self> {
        let mut words = line.splitn(3, ' ');
        let (address, qualifier) = (words.next()?.parse().ok()?, words.next()?.parse().ok()?);
        Some(Self { address, qualifier, provider: words.next()?.into() })
    }
}

impl Message {
    /// Appends it. Only text can be longer than a payload may be, and is cut short.
    pub fn encode(&self, bytes: &mut Vec<u8>) {
        let mut put = |kind, rail: u32, value: u64, payload: &[u8]| {
            bytes.extend_from_slice(Fields { kind, rail: rail.into(), value: value.into() }.as_bytes());
            bytes.extend_from_slice(&payload[..payload.len().min(Batch::MAX_NOTIFICATION)]);
        };
        match self {
            Self::Fence(rail) => put(1, *rail, 0, &[]),
            Self::Resolve(rail, descriptor) => put(2, *rail, 0, &descriptor.to_bytes()),
            Self::Resolved(rail, loan, memory) => put(3, *rail, *loan, &memory.to_bytes()),
            Self::Stale(rail, loan) => put(4, *rail, *loan, &[]),
            Self::Refused(rail, loan, why) => put(5, *rail, *loan, why.as_bytes()),
            Self::Revoked(loan) => put(6, 0, *loan, &[]),
            Self::Notification(payload) => put(7, 0, 0, payload),
            Self::Taken(count) => put(8, 0, *count, &[]),
            Self::AskPlaces => put(9, 0, 0, &[]),
            Self::Places(places) => {
                put(10, 0, 0, places.iter().map(|it| format!("{it}\n")).collect::<String>().as_bytes())
            }
            Self::Ready => put(11, 0, 0, &[]),
            Self::Close => put(12, 0, 0, &[]),
            Self::CheckFile(job, descriptor, has_broken) => {
                put(13, u32::from(*has_broken), *job, &descriptor.to_bytes())
            }
            Self::FileChecked(job, FileState::Intact) => put(14, 0, *job, &[]),
            Self::FileChecked(job, FileState::Damaged(why)) => put(15, 0, *job, why.as_bytes()),
            Self::FileChecked(job, FileState::TakenBack) => put(16, 0, *job, &[]),
        }
    }

    pub fn decode(bytes: &[u8]) -> Option<Self> {
        let (Fields { kind, rail, value }, payload) = Fields::read_from_prefix(bytes).ok()?;
        let (rail, value, text) = (rail.get(), value.get(), || String::from_utf8_lossy(payload));
        Some(match kind {
            1 => Self::Fence(rail),
            2 => Self::Resolve(rail, Descriptor::from_bytes(payload).ok()?),
            3 => Self::Resolved(rail, value, RemoteMemory::from_bytes(payload).ok()?),
            4 => Self::Stale(rail, value),
            5 => Self::Refused(rail, value, text().into()),
            6 => Self::Revoked(value),
            7 => Self::Notification(payload.into()),
            8 => Self::Taken(value),
            9 => Self::AskPlaces,
            10 => Self::Places(text().lines().filter_map(Place::parse).collect()),
            11 => Self::Ready,
            12 => Self::Close,
            13 => Self::CheckFile(value, Descriptor::from_bytes(payload).ok()?, rail != 0),
            14 => Self::FileChecked(value, FileState::Intact),
            15 => Self::FileChecked(value, FileState::Damaged(text().into())),
            16 => Self::FileChecked(value, FileState::TakenBack),
            _ => return None,
        })
    }
}
