//! Who may connect.
//!
//! A call that needs a key answers a fresh challenge: each side gives an HMAC-SHA-256 of the hello and the challenge, which
//! both have random bytes. So neither proof serves on any other call. The key is the secret's SHA-256, or else the
//! listener's *user key*, which is random, and which only its own user on its own host [can get](crate::local).

use std::io::ErrorKind;

use hmac_sha256::{HMAC, Hash};

use crate::error::Cause;
use crate::wire::{Credential, Hello, Nonce, Proof, encode};
use crate::{Error, Options, Result, Service};

const VARIABLE: &str = "UDAPL_SECRET";

pub(crate) type Key = [u8; 32];

pub(crate) enum Admission {
    Anyone,
    SameUser,
    Secret(Key),
}

pub(crate) fn random<const N: usize>() -> Result<[u8; N]> {
    let mut bytes = [0; N];
    let filled = getrandom::fill(&mut bytes);
    filled.map(|()| bytes).map_err(|error| Error::new(ErrorKind::Other, format_args!("no random numbers: {error}")))
}

impl Admission {
    pub fn new(service: Service, options: &Options) -> Result<Self> {
        let invalid = |why: &str| Err(Error::new(ErrorKind::InvalidInput, why));
        let checked = |secret: &[u8], source: &str| match secret {
            [] => invalid(&format!("{source} is empty; give a long random one, or none at all")),
            // HMAC pads its key with zeros, so it would take `a` and `a\0` for the same secret.
            _ => Ok(Self::Secret(Hash::hash(secret))),
        };
        match (&options.secret, options.insecure) {
            (Some(_), true) => invalid("the options cannot both have a secret and be insecure"),
            (Some(secret), false) => checked(secret, "the secret"),
            (None, true) => Ok(Self::Anyone),
            (None, false) => match dat_core::provider::trusted_variable(VARIABLE) {
                Some(secret) => checked(secret.as_encoded_bytes(), "the secret in UDAPL_SECRET"),
                None => Ok(if service == Service::Bulk { Self::SameUser } else { Self::Anyone }),
            },
        }
    }

    /// What a client offers, and the key that it must prove. On a local socket the kernel has named the user.
    pub fn credential(&self, is_local: bool, user_key: Option<Key>) -> Result<(Credential, Option<Key>)> {
        Ok(match (self, user_key) {
            (Self::Secret(key), _) => (Credential::Secret, Some(*key)),
            _ if is_local => (Credential::None, None),
            (_, Some(key)) => (Credential::User, Some(key)),
            (Self::Anyone, None) => (Credential::None, None),
            // This cannot succeed. It goes on so that the listener logs the refusal.
            (Self::SameUser, None) => (Credential::User, Some(random()?)),
        })
    }

    /// The key that a listener has a client prove, if any.
    pub fn demand(&self, offered: Credential, is_local: bool, user_key: Key) -> Result<Option<Key>> {
        match (self, offered) {
            (Self::Secret(key), Credential::Secret) => Ok(Some(*key)),
            (Self::Anyone | Self::SameUser, Credential::User) => Ok(Some(user_key)),
            (Self::Anyone, Credential::None) => Ok(None),
            (Self::SameUser, Credential::None) if is_local => Ok(None),
            _ => Err(self.refusal()),
        }
    }

    /// Why the two sides do not admit each other, and what to set.
    pub fn refusal(&self) -> Error {
        let why = match self {
            Self::SameUser => "this side has no secret, and the other has one or is not the same user on the same host",
            Self::Secret(_) => "the two sides do not have the same secret",
            Self::Anyone => "this side admits anyone, and the other does not",
        };
        let fix = format!("give both the same secret, in {VARIABLE} or the option `secret`, or make both `insecure`");
        Error::new(ErrorKind::PermissionDenied, format_args!("{why}; {fix}")).because(Cause::WrongSecret)
    }
}

/// What the two proofs of one call sign.
pub(crate) struct Transcript(Key, Vec<u8>);

/// Keeps one side's proof from serving as the other's.
#[derive(Clone, Copy)]
pub(crate) enum Role {
    Client,
    Server,
}

impl Transcript {
    pub fn new(key: Key, hello: &Hello, challenge: &Nonce) -> Self {
        Self(key, [encode(hello), encode(challenge)].concat())
    }

    fn signed_by(&self, role: Role) -> Vec<u8> {
        [&[role as u8], &self.1[..]].concat()
    }

    pub fn prove(&self, role: Role) -> Proof {
        Proof { mac: HMAC::mac(self.signed_by(role), self.0) }
    }

    pub fn is_proved(&self, role: Role, proof: &Proof) -> bool {
        HMAC::verify(self.signed_by(role), self.0, &proof.mac)
    }
}

#[test]
fn a_proof_serves_only_its_own_key_role_challenge_and_address() {
    let transcript = |key, challenge, called: &str| {
        let hello = Hello {
            service: Service::Bulk,
            credential: Credential::Secret,
            nonce: [1; 16],
            listener: 0,
            called: called.parse().unwrap(),
            is_direct: true,
            wants_offer: false,
        };
        Transcript::new([key; 32], &hello, &Nonce { bytes: [challenge; 16] })
    };
    let own = transcript(1, 1, "192.0.2.1:7");
    let proof = own.prove(Role::Client);
    assert!(own.is_proved(Role::Client, &proof) && !own.is_proved(Role::Server, &proof));
    for other in [transcript(2, 1, "192.0.2.1:7"), transcript(1, 2, "192.0.2.1:7"), transcript(1, 1, "192.0.2.2:7")] {
        assert!(!other.is_proved(Role::Client, &proof));
    }
}
