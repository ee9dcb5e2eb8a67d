//! What two peers say to each other. Each message is its length in 4 bytes, its kind in one, and its fields, little-endian.

use std::sync::Arc;

use super::{FileState, JobId, Keys, KeysAnswer, PageMap, PageRange, RailId, RailName, Reach, StageAnswer};
use crate::Descriptor;

/// It holds the longest notification, and the longest list of pages.
pub(super) const LONGEST: usize = 4 << 20;

/// Loans are named by their descriptors' ids.
#[derive(Clone, Debug, PartialEq)]
pub(super) enum Message<'a> {
    Notification(&'a [u8]),
    /// How many notifications the sender's program has taken, and their bytes.
    Taken(u64, u64),
    /// The sender is closing a rail, and asks the other side to. `Fenced` answers it, with the token.
    Fence(u64, RailName),
    Fenced(u64),
    /// Asks for a loan's keys on a rail.
    Resolve(RailId, Descriptor),
    Resolved(RailId, Descriptor, KeysAnswer),
    /// The loan's keys no longer work.
    Revoked(u64),
    /// Lends pages, until a `Release` answers it. It comes with the loan, and again for each later `Open`.
    Offer(Descriptor, Arc<PageMap>),
    Open(u64),
    Release(u64),
    /// The loan of pages has ended, or never was.
    Recall(u64),
    /// Asks for a copy between ranges of loans and a slot of the rail's buffer: from the slot if the flag is set.
    Stage(RailId, u8, bool, PageMap),
    Staged(RailId, u8, StageAnswer),
    /// Asks whether lent files have all their pages. The flag says that a rail broke under the job.
    CheckFiles(JobId, bool, Vec<Descriptor>),
    FilesChecked(JobId, FileState),
    /// The path is silent, so its link may be down at the other end.
    Silent(u32),
    /// The path must pass a probe before it gets work again.
    Failed(u32),
    /// From a server: the path should have all its lanes.
    Widen(u32),
    /// The bytes that the sender's batches have read and written on a path since it last said so.
    Moved(u32, u64, u64),
    /// From a client that has tried its paths.
    Ready,
    Close,
}

trait Field<'a>: Sized {
    fn put(&self, bytes: &mut Vec<u8>);

    fn take(bytes: &mut &'a [u8]) -> Option<Self>;
}

macro_rules! numbers {
    ($($number:ty),*) => {$(
        impl Field<'_> for $number {
            fn put(&self, bytes: &mut Vec<u8>) {
                bytes.extend_from_slice(&self.to_le_bytes());
            }

            fn take(bytes: &mut &[u8]) -> Option<Self> {
                bytes.split_off(..size_of::<Self>())?.try_into().ok().map(Self::from_le_bytes)
            }
        }
    )*};
}
numbers!(u8, u32, u64);

macro_rules! structs {
    ($($name:ident { $($field:ident),* })*) => {$(
        impl Field<'_> for $name {
            fn put(&self, bytes: &mut Vec<u8>) {
                $(self.$field.put(bytes);)*
            }

            fn take(bytes: &mut &[u8]) -> Option<Self> {
                Some(Self { $($field: Field::take(bytes)?),* })
            }
        }
    )*};
}
structs! {
    RailName { session, rail }
    Keys { address, shift, first, others }
    PageRange { loan, offset, len }
    PageMap { loans, ranges }
}

macro_rules! enums {
    ($($name:ty { $($kind:literal => $variant:ident $(($($field:ident),*))?,)* })*) => {$(
        impl<'a> Field<'a> for $name {
            #[inline]
            fn put(&self, bytes: &mut Vec<u8>) {
                match self {$(
                    Self::$variant $(($($field),*))? => {
                        bytes.push($kind);
                        $($($field.put(bytes);)*)?
                    }
                )*}
            }

            #[inline]
            fn take(bytes: &mut &'a [u8]) -> Option<Self> {
                match u8::take(bytes)? {
                    $($kind => {
                        $($(let $field = Field::take(bytes)?;)*)?
                        Some(Self::$variant $(($($field),*))?)
                    })*
                    _ => None,
                }
            }
        }
    )*};
}
enums! {
    Message<'a> {
        1 => Notification(payload),
        2 => Taken(count, len),
        3 => Fence(token, rail),
        4 => Fenced(token),
        5 => Resolve(rail, loan),
        6 => Resolved(rail, loan, answer),
        7 => Revoked(loan),
        8 => Offer(loan, map),
        9 => Open(loan),
        10 => Release(loan),
        11 => Recall(loan),
        12 => CheckFiles(job, has_broken, loans),
        13 => FilesChecked(job, state),
        14 => Silent(path),
        15 => Failed(path),
        16 => Widen(path),
        17 => Moved(path, read, written),
        18 => Ready,
        19 => Close,
        20 => Stage(rail, slot, is_write, map),
        21 => Staged(rail, slot, answer),
    }
    KeysAnswer {
        1 => Known(keys, reach),
        2 => Refused(why),
        3 => Stale,
    }
    Reach {
        1 => Direct,
        2 => Flushed,
        3 => Staged,
    }
    StageAnswer {
        1 => Done,
        2 => Failed(why),
        3 => Stale,
    }
    FileState {
        1 => Intact,
        2 => Damaged(why),
        3 => TakenBack,
    }
}

impl Field<'_> for bool {
    fn put(&self, bytes: &mut Vec<u8>) {
        bytes.push(u8::from(*self));
    }

    fn take(bytes: &mut &[u8]) -> Option<Self> {
        u8::take(bytes).map(|byte| byte != 0)
    }
}

/// It takes the rest of its message.
impl<'a> Field<'a> for &'a [u8] {
    fn put(&self, bytes: &mut Vec<u8>) {
        bytes.extend_from_slice(self);
    }

    fn take(bytes: &mut &'a [u8]) -> Option<Self> {
        Some(std::mem::take(bytes))
    }
}

/// So does this.
impl Field<'_> for String {
    fn put(&self, bytes: &mut Vec<u8>) {
        self.as_bytes().put(bytes);
    }

    fn take(bytes: &mut &[u8]) -> Option<Self> {
        Some(Self::from_utf8_lossy(std::mem::take(bytes)).into())
    }
}

impl Field<'_> for Descriptor {
    fn put(&self, bytes: &mut Vec<u8>) {
        bytes.extend_from_slice(&self.to_bytes());
    }

    fn take(bytes: &mut &[u8]) -> Option<Self> {
        Self::from_bytes(bytes.split_off(..Self::ENCODED_LEN)?).ok()
    }
}

impl<'a, T: Field<'a>> Field<'a> for Vec<T> {
    fn put(&self, bytes: &mut Vec<u8>) {
        (self.len() as u32).put(bytes);
        self.iter().for_each(|item| item.put(bytes));
    }

    fn take(bytes: &mut &'a [u8]) -> Option<Self> {
        (0..u32::take(bytes)?).map(|_| T::take(bytes)).collect()
    }
}

impl<'a, T: Field<'a>> Field<'a> for Arc<T> {
    fn put(&self, bytes: &mut Vec<u8>) {
        T::put(self, bytes);
    }

    fn take(bytes: &mut &'a [u8]) -> Option<Self> {
        T::take(bytes).map(Self::new)
    }
}

impl<'a> Message<'a> {
    /// Appends it.
    #[inline]
    pub fn encode(&self, bytes: &mut Vec<u8>) {
        let start = bytes.len();
        0u32.put(bytes);
        self.put(bytes);
        let len = (bytes.len() - start - 4) as u32;
        bytes[start..start + 4].copy_from_slice(&len.to_le_bytes());
    }

    /// Takes the first message off `bytes`, if all of it is there. It fails if they make no sense.
    #[inline]
    pub fn decode(bytes: &mut &'a [u8]) -> Result<Option<Self>, ()> {
        let mut rest = *bytes;
        let Some(len) = u32::take(&mut rest).map(|len| len as usize) else { return Ok(None) };
        if len > LONGEST {
            return Err(());
        }
        let Some(mut body) = rest.split_off(..len) else { return Ok(None) };
        *bytes = rest;
        Self::take(&mut body).filter(|_| body.is_empty()).map(Some).ok_or(())
    }
}

#[test]
fn any_bytes_are_a_message_that_encodes_alike_or_are_refused() {
    let (mut random, mut decoded) = (fastrand::Rng::with_seed(1), 0);
    for _ in 0..100_000 {
        let len = random.u32(1..30);
        let mut bytes = [&len.to_le_bytes()[..], &[random.u8(..23)]].concat();
        bytes.extend((1..len).map(|_| random.u8(..2)));
        assert_eq!(Message::decode(&mut &bytes[..bytes.len() - 1]), Ok(None));
        if let Ok(message) = Message::decode(&mut &bytes[..]) {
            let mut again = Vec::new();
            message.unwrap().encode(&mut again);
            assert_eq!(again, bytes);
            decoded += 1;
        }
    }
    assert!(decoded > 4500, "{decoded}");
}
