//! The `DAPL_UCM_*` variables.

use std::ops::RangeInclusive;
use std::time::Duration;

use cm::datagram::Config;
use dat_core::provider::env_number;

pub struct Settings {
    pub protocol: Config,
    /// Slots for messages, each way.
    pub ring: u32,
}

impl Settings {
    pub fn from_environment(dead_peer_time: Duration) -> Settings {
        Settings::read(dead_peer_time, env_number)
    }

    fn read(dead_peer_time: Duration, variable: impl Fn(&str, RangeInclusive<u64>) -> Option<u64>) -> Settings {
        let count = |name| variable(name, 1..=u32::MAX.into());
        let processes = count("DAPL_NETWORK_PROCESS_NUM")
            .unwrap_or_else(|| count("DAPL_NETWORK_NODES").unwrap_or(32) * count("DAPL_NETWORK_PPN").unwrap_or(32));
        // The original's spelling.
        let large = processes > count("DAPL_NETWORK_TRESHOLD").unwrap_or(1024);

        let usual = Config::default();
        let time = |name, usual, in_large_jobs: Option<u64>| {
            variable(name, 1..=3_600_000).or(in_large_jobs.filter(|_| large)).map_or(usual, Duration::from_millis)
        };
        let number = |name, range, usual| variable(name, range).map_or(usual, |value| value as u32);
        let protocol = Config {
            reply_time: time("DAPL_UCM_REP_TIME", usual.reply_time, Some(16_000)),
            ready_time: time("DAPL_UCM_RTU_TIME", usual.ready_time, Some(16_000)),
            transmissions: number("DAPL_UCM_RETRY", 1..=20, usual.transmissions),
            disconnect_time: time("DAPL_UCM_DREP_TIME", usual.disconnect_time, Some(400)),
            disconnect_retries: number("DAPL_UCM_DREQ_RETRY", 0..=255, usual.disconnect_retries),
            timewait: time("DAPL_UCM_WAIT_TIME", usual.timewait, None),
            max_records: 1 << number("DAPL_UCM_ARRAY_BITS", 4..=23, usual.max_records.ilog2()),
            dead_peer_time,
            ..usual
        };
        Settings { protocol, ring: number("DAPL_UCM_QP_SIZE", 16..=1 << 20, if large { 5000 } else { 500 }) }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn with(variables: &[(&str, u64)]) -> Settings {
        let lookup = |name: &str, _| variables.iter().find(|(set, _)| *set == name).map(|(_, value)| *value);
        Settings::read(Config::default().dead_peer_time, lookup)
    }

    #[test]
    fn a_large_job_gets_longer_times_and_rings_unless_they_are_set() {
        assert_eq!((with(&[]).protocol, with(&[]).ring), (Config::default(), 500));
        let large = with(&[("DAPL_NETWORK_NODES", 33), ("DAPL_UCM_RTU_TIME", 50)]);
        let times = [large.protocol.reply_time, large.protocol.ready_time].map(|time| time.as_millis());
        assert_eq!((times, large.ring), ([16_000, 50], 5000));
        assert_eq!(with(&[("DAPL_NETWORK_PROCESS_NUM", 2000), ("DAPL_NETWORK_TRESHOLD", 2000)]).ring, 500);
    }
}
