//! What a program and its environment allow.

use std::fmt;
use std::io::ErrorKind;
use std::time::Duration;

use dat_core::{Abilities, Adapter};

use crate::{Error, Result};

/// A way to reach a peer by name, best first.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
#[non_exhaustive]
pub enum Transport {
    /// Shared memory, between processes of one user in one network namespace.
    Shm,
    /// An RDMA card. It needs the cargo feature `rdma`.
    Rdma,
    /// TCP.
    Tcp,
}

impl Transport {
    /// Each of them, best first.
    pub const ALL: [Self; 3] = [Self::Shm, Self::Rdma, Self::Tcp];

    fn name(self) -> &'static str {
        ["shm", "rdma", "tcp"][self as usize]
    }

    /// What a provider's adapter counts as.
    pub(crate) fn of_provider(provider: &str) -> Self {
        Self::ALL.into_iter().find(|it| it.name() == provider).unwrap_or(Self::Rdma)
    }
}

impl fmt::Display for Transport {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(self.name())
    }
}

/// What a connection is for. A listener for streams or for messages takes both.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Service {
    /// Bytes. On shm and tcp the call's socket is all that they need.
    Stream,
    /// Messages and one-sided operations, on an endpoint.
    Messages,
    /// Bulk transfers, on an endpoint for each path.
    Bulk,
    /// Trying a path. Every listener answers it by itself.
    Probe,
}

/// The settings of a [`Connector`](crate::Connector). The environment narrows each list further.
#[derive(Clone)]
pub struct Options {
    /// What may carry data. Also `UDAPL_TRANSPORTS`.
    pub transports: Vec<Transport>,
    /// The RDMA cards to use, by device, `DEVICE:PORT` or interface; with none, all. A name may end in `*`, and those from
    /// a `^` on are left out. Also `UDAPL_CARDS`.
    pub cards: Vec<String>,
    /// Likewise the interfaces for further tcp paths. Also `UDAPL_INTERFACES`.
    pub interfaces: Vec<String>,
    /// What both sides must know; by default `UDAPL_SECRET`. With none, bulk transfers admit the same user on the same
    /// host, and the other services anyone.
    pub secret: Option<Vec<u8>>,
    /// Admits anyone, whatever `UDAPL_SECRET` says.
    pub insecure: bool,
    /// Bounds the whole of a connect, a survey or a dial.
    pub timeout: Option<Duration>,
    /// What a card must be able to do.
    pub needs: Abilities,
    /// Adapters that carry the data of a survey's paths, in place of all that would be opened.
    pub adapters: Vec<Adapter>,
}

impl Default for Options {
    fn default() -> Self {
        Self {
            transports: Transport::ALL.into(),
            cards: Vec::new(),
            interfaces: Vec::new(),
            secret: None,
            insecure: false,
            timeout: Some(Duration::from_secs(10)),
            needs: Abilities::WAITING_SENDS,
            adapters: Vec::new(),
        }
    }
}

impl fmt::Debug for Options {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let mut fields = f.debug_struct("Options");
        fields.field("transports", &self.transports).field("cards", &self.cards).field("interfaces", &self.interfaces);
        fields.field("has_secret", &self.secret.is_some()).field("insecure", &self.insecure);
        fields.field("timeout", &self.timeout).field("adapters", &self.adapters).finish_non_exhaustive()
    }
}

fn variable(name: &str) -> String {
    std::env::var_os(name).unwrap_or_default().to_string_lossy().into_owned()
}

fn words(list: &str) -> impl Iterator<Item = &str> {
    list.split([',', '\t', '\r', '\n']).map(str::trim).filter(|word| !word.is_empty())
}

/// The transports that both the options and the environment allow. There is at least one.
pub(crate) fn allowed_transports(wanted: &[Transport]) -> Result<Vec<Transport>> {
    let text = variable("UDAPL_TRANSPORTS");
    let listed = parse_transports(&text)?;
    let is_allowed = |it: &Transport| wanted.contains(it) && (listed.is_empty() || listed.contains(it));
    let allowed: Vec<_> = Transport::ALL.into_iter().filter(is_allowed).collect();
    if allowed.is_empty() {
        let why = format!("no transport is allowed: the options have {wanted:?}, and UDAPL_TRANSPORTS is {text:?}");
        return Err(Error::new(ErrorKind::InvalidInput, why));
    }
    Ok(allowed)
}

fn parse_transports(list: &str) -> Result<Vec<Transport>> {
    let find = |word: &str| {
        Transport::ALL.into_iter().find(|it| it.name().eq_ignore_ascii_case(word)).ok_or_else(|| {
            let why = format!("UDAPL_TRANSPORTS has `{word}`; it takes shm, rdma and tcp, with commas between");
            Error::new(ErrorKind::InvalidInput, why)
        })
    };
    words(list).flat_map(str::split_whitespace).map(find).collect()
}

/// The lists of cards or interfaces from an option and from a variable. Both must allow a name.
pub(crate) struct Selection([String; 2]);

impl Selection {
    pub fn new(option: &[String], variable_name: &str) -> Self {
        Self([option.join(","), variable(variable_name)])
    }

    /// `names` are all those of one card or interface.
    pub fn allows(&self, names: &[&str]) -> bool {
        let matches = |pattern: &str| {
            let pattern = pattern.trim_start_matches('^');
            names.iter().any(|name| pattern.strip_suffix('*').map_or(*name == pattern, |start| name.starts_with(start)))
        };
        self.0.iter().all(|list| {
            let (named, left_out) = list.split_once('^').unwrap_or((list, ""));
            (words(named).next().is_none() || words(named).any(matches)) && !words(left_out).any(matches)
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_list_of_transports_is_read_as_people_write_it() {
        use Transport::*;
        let lists: [(_, &[_]); 4] =
            [(" ", &[]), ("SHM, tcp\r", &[Shm, Tcp]), ("tcp shm", &[Tcp, Shm]), (",rdma", &[Rdma])];
        for (text, listed) in lists {
            assert_eq!(parse_transports(text).unwrap(), listed, "{text:?}");
        }
        assert!(parse_transports("shm,verbs").unwrap_err().to_string().contains("`verbs`"));
    }

    #[test]
    fn a_selection_names_some_and_leaves_out_those_from_a_caret_on() {
        let cards = [["mlx5_1", "eth1"], ["mlx5_10", "eth2"], ["irdma0", "eth0"]];
        for (option, variable, allowed) in [
            ("", "", [true, true, true]),
            ("mlx5_1", "", [true, false, false]),
            ("eth2, irdma0", "", [false, true, true]),
            ("", "^mlx5_1,eth0", [false, true, false]),
            ("^mlx5_1,^eth0", "", [false, true, false]),
            ("mlx5*,^eth2", "", [true, false, false]),
            ("mlx5*", "^eth1", [false, true, false]),
        ] {
            let selection = Selection([option.into(), variable.into()]);
            assert_eq!(cards.map(|names| selection.allows(&names)), allowed, "{option:?} and {variable:?}");
        }
    }
}
