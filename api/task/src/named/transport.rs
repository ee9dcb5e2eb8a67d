//! The transports that a name can be reached by, and the choice among them.

use std::fmt;
use std::io::ErrorKind;

use super::failure;
use crate::Error;

const VARIABLE: &str = "UDAPL_TRANSPORTS";

/// A way to reach a peer by name, best first.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Transport {
    /// Shared memory, between processes of one user in one network namespace.
    Shm,
    /// An InfiniBand or RoCE device, through the `cma` provider. It needs the cargo feature `rdma`.
    Rdma,
    /// TCP.
    Tcp,
}

impl Transport {
    pub(crate) const ALL: [Self; 3] = [Self::Shm, Self::Rdma, Self::Tcp];
}

impl fmt::Display for Transport {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(["shm", "rdma", "tcp"][*self as usize])
    }
}

/// A set of transports, as it travels.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) struct Transports(pub u8);

impl Transports {
    pub fn has(self, transport: Transport) -> bool {
        self.0 >> transport as u8 & 1 == 1
    }

    pub fn without(self, transport: Transport) -> Self {
        Self(self.0 & !(1 << transport as u8))
    }

    /// Those that both the options and the environment allow. There is at least one.
    pub fn allowed(wanted: &[Transport]) -> Result<Self, Error> {
        let text = std::env::var_os(VARIABLE).unwrap_or_default();
        let listed = Self::parse(&text.to_string_lossy())?;
        let allowed: Self = wanted.iter().copied().filter(|transport| listed.has(*transport)).collect();
        let none = format!("no transport is allowed: the options have {wanted:?}, and {VARIABLE} is {text:?}");
        if allowed.0 == 0 { Err(failure(ErrorKind::InvalidInput, none)) } else { Ok(allowed) }
    }

    /// An empty list restricts nothing.
    fn parse(list: &str) -> Result<Self, Error> {
        let words = list.split([',', ' ', '\t', '\r', '\n']).filter(|word| !word.is_empty());
        let find = |word: &str| {
            let unknown = format!("{VARIABLE} has `{word}`; it takes shm, rdma and tcp, with commas between");
            let known = Transport::ALL.into_iter().find(|it| it.to_string().eq_ignore_ascii_case(word));
            known.ok_or_else(|| failure(ErrorKind::InvalidInput, unknown))
        };
        let listed: Self = words.map(find).collect::<Result<_, _>>()?;
        Ok(if listed.0 == 0 { Transport::ALL.into_iter().collect() } else { listed })
    }
}

impl FromIterator<Transport> for Transports {
    fn from_iter<I: IntoIterator<Item = Transport>>(transports: I) -> Self {
        Self(transports.into_iter().fold(0, |bits, transport| bits | 1 << transport as u8))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_list_is_read_as_people_write_it() {
        for (text, bits) in [("", 7), (" ", 7), ("tcp", 4), ("SHM, tcp\r", 5), ("rdma,,rdma", 2)] {
            assert_eq!(Transports::parse(text).unwrap(), Transports(bits), "{text:?}");
        }
        assert!(Transports::parse("shm,verbs").unwrap_err().to_string().contains("`verbs`"));
    }
}
