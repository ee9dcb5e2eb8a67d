//! What the original uDAPL's cma puts on the wire, beyond rdma_cm's own messages.

use dat_core::provider::End;

pub(crate) const MAX_REQUEST_DATA: usize = 56;
pub(crate) const MAX_ACCEPT_DATA: usize = 160;
/// What is left of the 148 bytes of a rejection.
pub(crate) const MAX_REJECT_DATA: usize = 144;

/// The versions of DAT and of the provider. Only a consumer's rejection starts with them.
const REJECT_HEADER: [u8; 4] = [2, 0, 2, 0];

/// The data of a rejection that no consumer made. With none, some iWARP cards would report it as a closed port.
pub(crate) const UNANSWERED: [u8; 4] = [0, 0, 0, 1];

// InfiniBand's reasons for a rejection.
const INVALID_SERVICE_ID: i32 = 8;
const STALE_CONNECTION: i32 = 10;
const CONSUMER_DEFINED: i32 = 28;

/// The port of a qualifier.
pub(crate) fn port(qualifier: u64) -> u16 {
    u16::try_from(qualifier).unwrap_or_else(|_| (qualifier % 32_001 + 33_534) as u16)
}

pub(crate) fn rejection(private_data: &[u8]) -> Vec<u8> {
    [&REJECT_HEADER, private_data].concat()
}

/// What a rejection means to the requester.
pub(crate) fn read_rejection(reason: i32, data: &[u8]) -> End {
    // iWARP gives an `errno`. For a consumer's rejection, cxgb4 and irdma give the first, and siw and erdma the second.
    const IWARP_REFUSED: i32 = -libc::ECONNREFUSED;
    const IWARP_RESET: i32 = -libc::ECONNRESET;
    match (reason, data.strip_prefix(&REJECT_HEADER)) {
        (CONSUMER_DEFINED | IWARP_REFUSED | IWARP_RESET, Some(private_data)) => End::Rejected(private_data.to_vec()),
        (IWARP_REFUSED, None) if data.starts_with(&UNANSWERED) => End::Refused,
        // A stale connection is an earlier one with the same queue pair number. The core's retry uses a new one.
        (INVALID_SERVICE_ID | STALE_CONNECTION | IWARP_REFUSED, _) => End::NoListener,
        _ => End::Refused,
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn large_qualifiers_fold_as_in_the_original() {
        assert_eq!([1, 65_535, 65_536, 96_002, 96_003].map(port), [1, 65_535, 35_068, 65_534, 33_534]);
    }

    #[test]
    fn only_the_header_makes_a_rejection_the_consumers() {
        assert_eq!(rejection(b"no"), b"\x02\0\x02\0no");
        assert_eq!(read_rejection(28, &rejection(b"no")), End::Rejected(b"no".to_vec()));
        assert_eq!(read_rejection(28, &[0; 148]), End::Refused);
        assert_eq!(read_rejection(28, &[2, 0]), End::Refused);
        assert_eq!(read_rejection(-libc::ECONNRESET, &rejection(b"no")), End::Rejected(b"no".to_vec()));
        assert_eq!(read_rejection(-libc::ECONNRESET, &[]), End::Refused);
        assert_eq!(read_rejection(-libc::ECONNREFUSED, &UNANSWERED), End::Refused);
        assert_eq!(read_rejection(-libc::ECONNREFUSED, &[]), End::NoListener);
        assert_eq!(read_rejection(8, &[]), End::NoListener);
        assert_eq!(read_rejection(4, &rejection(b"no")), End::Refused);
    }
}
