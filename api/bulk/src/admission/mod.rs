//! Who may connect, and so with which secret a session's [handshakes](super::handshake) are signed.
//!
//! Agents that were given no secret get one for each session. Before its first call, the client opens a [`Mailbox`] that
//! only its own user on its own host can use. The listener leaves the session's secret there, and then answers the call.

#[cfg_attr(windows, path = "windows.rs")]
#[cfg_attr(not(windows), path = "linux.rs")]
mod mailbox;

use std::io;
use std::net::SocketAddr;

use hmac_sha256::HMAC;
use mailbox::Mailbox;
use zerocopy::IntoBytes;

use super::handshake::{Answer, Hello, Request};
use super::{Error, ErrorKind, Options, Result};
use crate::names::is_on_this_host;

const VARIABLE: &str = "UDAPL_SECRET";

pub(super) enum Admission {
    SameUser,
    Secret(Vec<u8>),
    /// Its secret is the empty one, unless the peer is the same user.
    Insecure,
}

fn secret_in_environment() -> Option<Vec<u8>> {
    dat_core::provider::trusted_variable(VARIABLE).map(std::ffi::OsString::into_encoded_bytes)
}

fn random_secret() -> Result<[u8; 32]> {
    let mut secret = [0; 32];
    let failed = |error| Error::io(io::ErrorKind::Other, format_args!("no random numbers: {error}"));
    getrandom::fill(&mut secret).map(|()| secret).map_err(failed)
}

fn hex(bytes: &[u8]) -> String {
    bytes.iter().map(|byte| format!("{byte:02x}")).collect()
}

fn mailbox_name(first_call: &Hello) -> String {
    format!("udapl-bulk-{}", hex(first_call.as_bytes()))
}

impl Admission {
    pub fn new(options: &Options) -> Result<Self> {
        let checked = |secret: Vec<u8>, source| match secret.is_empty() {
            true => Err(Error::invalid(format_args!("{source} is empty; give a long random one, or none at all"))),
            false => Ok(Self::Secret(secret)),
        };
        match (&options.secret, options.is_insecure) {
            (Some(_), true) => Err(Error::invalid("an agent cannot both have a secret and be insecure")),
            (Some(secret), false) => checked(secret.clone(), "the secret"),
            (None, true) => Ok(Self::Insecure),
            (None, false) => {
                secret_in_environment().map_or(Ok(Self::SameUser), |it| checked(it, "the secret in UDAPL_SECRET"))
            }
        }
    }

    /// The secret that serves with any user on any host.
    fn general_secret(&self) -> Option<&[u8]> {
        match self {
            Self::SameUser => None,
            Self::Secret(secret) => Some(secret),
            Self::Insecure => Some(&[]),
        }
    }

    fn uses_mailboxes(&self) -> bool {
        !matches!(self, Self::Secret(_))
    }

    /// Why a peer whose proof is wrong is refused, and what to set. Neither side learns the other's settings.
    pub fn refusal(&self) -> Error {
        let why = match self {
            Self::SameUser => "this side has no secret, and the other has one or is not the same user on the same host",
            Self::Secret(_) => "the two sides do not have the same secret",
            Self::Insecure => "this side is insecure, and the other is not",
        };
        let fix = format!("give both the same secret, in {VARIABLE} or the option `secret`, or make both `insecure`");
        Error::new(ErrorKind::WrongSecret, format_args!("{why}; {fix}"))
    }
}

/// A client's side, from before its first call until it has the challenge.
pub(super) struct Applicant<'a> {
    admission: &'a Admission,
    called: SocketAddr,
    mailbox: Option<Mailbox>,
}

impl<'a> Applicant<'a> {
    pub fn new(admission: &'a Admission, first_call: &Hello, called: SocketAddr) -> Result<Self> {
        let is_possible = admission.uses_mailboxes() && is_on_this_host(called);
        let mailbox = match is_possible.then(|| Mailbox::open(&mailbox_name(first_call))).transpose() {
            Err(error) if admission.general_secret().is_none() => {
                let why = format_args!("this side has no secret in {VARIABLE}, and cannot prove its user: {error}");
                return Err(Error::io(error.kind(), why));
            }
            opened => opened.unwrap_or_default(),
        };
        Ok(Self { admission, called, mailbox })
    }

    /// A side that has no secret for this listener goes on with a random one, so that the listener logs the refusal.
    pub fn secret(self, session: u64) -> Result<Vec<u8>> {
        let lines = self.mailbox.as_ref().map(Mailbox::lines).unwrap_or_default();
        let left = lines.iter().find_map(|line| self.secret_in(line, session));
        left.or(self.admission.general_secret()).map_or_else(|| random_secret().map(Vec::from), |it| Ok(it.to_vec()))
    }

    /// If the listener is not at the address that was called, some other program has passed the call on, and could take
    /// over the connection.
    fn secret_in<'l>(&self, line: &'l str, session: u64) -> Option<&'l [u8]> {
        let (address, secret) = line.strip_prefix(&format!("{session} "))?.split_once(' ')?;
        let listener: SocketAddr = address.parse().ok()?;
        let (own, called) = (listener.ip().to_canonical(), self.called.ip().to_canonical());
        let is_covered = own == called || own.is_unspecified() && (own.is_ipv6() || called.is_ipv4());
        (is_covered && listener.port() == self.called.port()).then_some(secret.as_bytes())
    }
}

/// A listener's side. Each session's secret is derived from its own, so it keeps nothing for a caller.
pub(super) struct Gate {
    own_secret: [u8; 32],
}

impl Gate {
    pub fn new() -> Result<Self> {
        random_secret().map(|own_secret| Self { own_secret })
    }

    fn secret_of(&self, session: u64) -> String {
        hex(&HMAC::mac(session.to_le_bytes(), self.own_secret))
    }

    /// Gives a caller its session's secret, if it is the same user on the same host. It does not block. Returns false if
    /// that could not be found out, and no caller has another way in.
    pub fn greet(&self, admission: &Admission, first_call: &Hello, session: u64, listener: SocketAddr) -> bool {
        if !admission.uses_mailboxes() {
            return true;
        }
        let line = format!("{session} {listener} {}\n", self.secret_of(session));
        match mailbox::deliver(&mailbox_name(first_call), &line) {
            Err(error) if error.kind() != io::ErrorKind::NotFound => {
                log::warn!("at {listener}: cannot find out which user is calling: {error}");
                admission.general_secret().is_some()
            }
            _ => true,
        }
    }

    /// The answer that accepts a request, if its proof is right.
    pub fn check(&self, admission: &Admission, request: &Request) -> Option<Answer> {
        let left = admission.uses_mailboxes().then(|| self.secret_of(request.hello.session.get()));
        let mut secrets = left.iter().map(String::as_bytes).chain(admission.general_secret());
        secrets.find(|secret| request.is_genuine(secret)).map(|secret| request.hello.acceptance(secret))
    }
}
