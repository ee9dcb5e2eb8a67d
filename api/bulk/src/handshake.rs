//! The private data with which a rail connects, and by which each side proves that it has the secret.
//!
//! A client first calls with no session, and is rejected with a random number. That is its challenge, and then names its
//! session. Each rail's request and accept carry an HMAC-SHA-256 of the request under the secret's SHA-256. A request cannot be
//! replayed, since a challenge starts one session and each path's serial numbers must rise; nor can an accept, since it
//! covers the client's own random bytes. [`admission`](super::admission) says which secret a session has.

use hmac_sha256::{HMAC, Hash};
use zerocopy::little_endian::{U16, U32, U64};
use zerocopy::{FromBytes, Immutable, IntoBytes, KnownLayout};

/// The last byte is the version of this and of the messages.
const MAGIC: [u8; 4] = *b"uDB\x02";

#[derive(Clone, Copy, Default, FromBytes, IntoBytes, Immutable, KnownLayout)]
#[repr(C)]
pub(super) struct Hello {
    magic: [u8; 4],
    pub session: U64,
    pub path: U16,
    pub serial: U32,
    nonce: [u8; 6],
}

/// It fits the 56 bytes of a request on cma.
#[derive(FromBytes, IntoBytes, Immutable, KnownLayout)]
#[repr(C)]
pub(super) struct Request {
    pub hello: Hello,
    proof: [u8; 32],
}

/// An answer's `verdict`.
pub(super) const ACCEPTED: u8 = 1;
pub(super) const CHALLENGE: u8 = 2;
pub(super) const WRONG_SECRET: u8 = 3;
pub(super) const NO_SESSION: u8 = 4;
pub(super) const BACKLOG_FULL: u8 = 5;
pub(super) const NO_RESOURCES: u8 = 6;
pub(super) const UNREAD_FULL: u8 = 7;

#[derive(Default, FromBytes, IntoBytes, Immutable, KnownLayout)]
#[repr(C)]
pub(super) struct Answer {
    magic: [u8; 4],
    pub verdict: u8,
    pub challenge: U64,
    proof: [u8; 32],
}

/// HMAC pads its key with zeros, so it would take `a` and `a\0` for the same secret.
fn key(secret: &[u8]) -> [u8; 32] {
    Hash::hash(secret)
}

impl Hello {
    pub fn new(session: u64, path: usize, serial: u32, random: u64) -> Self {
        let nonce = std::array::from_fn(|index| random.to_le_bytes()[index]);
        Self { magic: MAGIC, session: session.into(), path: (path as u16).into(), serial: serial.into(), nonce }
    }

    /// The role keeps one side's proof from serving as the other's.
    fn signed_by(&self, role: &[u8]) -> Vec<u8> {
        [role, self.as_bytes()].concat()
    }

    pub fn request(self, secret: &[u8]) -> Request {
        Request { hello: self, proof: HMAC::mac(self.signed_by(b"client"), key(secret)) }
    }

    pub fn acceptance(&self, secret: &[u8]) -> Answer {
        Answer { proof: HMAC::mac(self.signed_by(b"server"), key(secret)), ..Answer::new(ACCEPTED) }
    }

    pub fn is_accepted_by(&self, data: &[u8], secret: &[u8]) -> bool {
        Answer::decode(data).is_some_and(|answer| HMAC::verify(self.signed_by(b"server"), key(secret), &answer.proof))
    }
}

impl Request {
    pub fn decode(data: &[u8]) -> Option<Self> {
        Self::read_from_prefix(data).ok().map(|(request, _)| request).filter(|request| request.hello.magic == MAGIC)
    }

    pub fn is_genuine(&self, secret: &[u8]) -> bool {
        HMAC::verify(self.hello.signed_by(b"client"), key(secret), &self.proof)
    }
}

impl Answer {
    pub fn new(verdict: u8) -> Self {
        Self { magic: MAGIC, verdict, ..Self::default() }
    }

    pub fn challenge(number: u64) -> Self {
        Self { challenge: number.into(), ..Self::new(CHALLENGE) }
    }

    pub fn decode(data: &[u8]) -> Option<Self> {
        Self::read_from_prefix(data).ok().map(|(answer, _)| answer).filter(|answer| answer.magic == MAGIC)
    }
}

#[test]
fn a_proof_serves_only_its_own_request_role_and_secret() {
    let (hello, other) = (Hello::new(1, 2, 3, 4), Hello::new(1, 2, 4, 4));
    let request = hello.request(b"secret");
    assert_eq!(request.as_bytes().len(), 56);
    assert!(request.is_genuine(b"secret") && !request.is_genuine(b"") && !request.is_genuine(b"secret\0"));
    assert!(!Request { hello: other, ..request }.is_genuine(b"secret"));
    let (accept, reflected) = (hello.acceptance(b"secret"), Answer { proof: request.proof, ..Answer::new(ACCEPTED) });
    assert!(hello.is_accepted_by(accept.as_bytes(), b"secret") && !other.is_accepted_by(accept.as_bytes(), b"secret"));
    assert!(!hello.is_accepted_by(reflected.as_bytes(), b"secret"));
}
