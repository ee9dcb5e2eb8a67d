//! From a qualifier to a port.

use net::PRIVILEGED_PORTS;

/// Qualifiers that are no unprivileged port share this many ports from this one on, below the ephemeral ranges.
const FOLDED_PORTS: u16 = 16384;

/// The port that a qualifier listens on.
pub fn port(qualifier: u64) -> u16 {
    if let Some(port @ 1..1024) = qualifier.checked_sub(PRIVILEGED_PORTS) {
        return port as u16;
    }
    let folded = || FOLDED_PORTS + (qualifier % u64::from(FOLDED_PORTS)) as u16;
    u16::try_from(qualifier).ok().filter(|port| *port >= 1024).unwrap_or_else(folded)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_privileged_port_must_be_asked_for() {
        assert_eq!([0, 1, 443, 1023, 1024].map(|low| port(PRIVILEGED_PORTS + low)), [16384, 1, 443, 1023, 17408]);
    }

    #[test]
    fn every_other_qualifier_has_an_unprivileged_port() {
        let qualifiers = [0, 1023, 1024, 45248, 65535, 65536, 0xAFF_AB1E, u64::MAX];
        assert_eq!(qualifiers.map(port), [16384, 17407, 1024, 45248, 65535, 16384, 27422, 32767]);
    }
}
