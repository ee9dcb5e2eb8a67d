//! The `DAPL_*` environment variables that concern the data path.

use dat_core::provider::env_number;

use crate::port::Mtu;

/// Settings of a device's queue pairs. Each field names its variable.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Tunables {
    /// `DAPL_ACK_TIMER`: wait 4.096 µs × 2ⁿ for an acknowledgement. If unset, it follows from the dead-peer time.
    pub ack_timer: Option<u8>,
    /// `DAPL_ACK_RETRY`: retransmissions after that wait.
    pub ack_retry: u8,
    /// `DAPL_RNR_TIMER`: the pause asked of a sender that finds no receive posted; 12 is 0.64 ms.
    pub rnr_timer: u8,
    /// `DAPL_RNR_RETRY`: retransmissions after that pause; 7 means no limit.
    pub rnr_retry: u8,
    /// `DAPL_GLOBAL_ROUTING`: add a global route header on InfiniBand too.
    pub global_routing: bool,
    /// `DAPL_HOP_LIMIT`, in that header.
    pub hop_limit: u8,
    /// `DAPL_TCLASS`, in that header.
    pub traffic_class: u8,
    /// `DAPL_IB_SL`: the service level.
    pub service_level: u8,
    /// `DAPL_IB_PKEY`: the partition; 0 means the port's first.
    pub partition_key: u16,
    /// `DAPL_IB_MTU`: a cap on the port's MTU.
    pub mtu: Option<Mtu>,
    /// `DAPL_MAX_INLINE`: sends and writes up to this size are copied into the work request.
    pub max_inline: u32,
    /// `DAPL_WR_MAX`: a cap on the depth of a queue.
    pub max_depth: u32,
}

impl Tunables {
    /// Reads the environment. `default_inline` stands for an unset `DAPL_MAX_INLINE`.
    pub fn from_environment(default_inline: u32) -> Self {
        let byte = |name, most| env_number(name, 0..=most).map(|value| value as u8);
        Self {
            ack_timer: byte("DAPL_ACK_TIMER", 31),
            ack_retry: byte("DAPL_ACK_RETRY", 7).unwrap_or(7),
            rnr_timer: byte("DAPL_RNR_TIMER", 31).unwrap_or(12),
            rnr_retry: byte("DAPL_RNR_RETRY", 7).unwrap_or(7),
            global_routing: byte("DAPL_GLOBAL_ROUTING", 1) == Some(1),
            hop_limit: byte("DAPL_HOP_LIMIT", 255).unwrap_or(255),
            traffic_class: byte("DAPL_TCLASS", 255).unwrap_or(0),
            service_level: byte("DAPL_IB_SL", 15).unwrap_or(0),
            partition_key: env_number("DAPL_IB_PKEY", 0..=0xffff).unwrap_or(0) as u16,
            mtu: env_number("DAPL_IB_MTU", 0..=u64::MAX).map(mtu_of),
            max_inline: env_number("DAPL_MAX_INLINE", 0..=4096).map_or(default_inline, |bytes| bytes as u32),
            max_depth: env_number("DAPL_WR_MAX", 1..=u32::MAX.into()).map_or(u32::MAX, |depth| depth as u32),
        }
    }
}

fn mtu_of(bytes: u64) -> Mtu {
    Mtu::ALL.into_iter().find(|mtu| u64::from(mtu.bytes()) == bytes).unwrap_or_else(|| {
        log::warn!("DAPL_IB_MTU={bytes} is not 256, 512, 1024, 2048 or 4096; using 1024");
        Mtu::Bytes1024
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_mtu_that_does_not_exist_means_1024() {
        assert_eq!([256, 1500, 4096, 9000].map(|bytes| mtu_of(bytes).bytes()), [256, 1024, 4096, 1024]);
    }
}
