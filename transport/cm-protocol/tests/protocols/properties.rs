//! The checks of [`hostile`] on seeded random input.

use proptest::collection::vec;
use proptest::prelude::*;
use proptest::test_runner::RngSeed;
use udapl_cm_protocol::wire::{Block, Message, Op};

use crate::fixtures::offer;
use crate::hostile;

/// A sound message with a few bytes changed, cut off or added, since random bytes rarely get past the version.
fn nearly_a_message() -> impl Strategy<Value = Vec<u8>> {
    let changes = vec((0..216_usize, any::<u8>()), 0..4);
    let len = proptest::option::weighted(0.3, 0..300_usize);
    (0..Op::ALL.len(), vec(any::<u8>(), 0..=68), changes, len).prop_map(|(op, data, changes, len)| {
        let mut bytes = Message::new(Op::ALL[op], &offer(1, &data), Block::socket(([0; 4], 0).into())).encode();
        for (offset, value) in changes {
            let len = bytes.len();
            bytes[offset % len] = value;
        }
        bytes.resize(len.unwrap_or(bytes.len()), 0);
        bytes
    })
}

fn part_of_a_stream() -> impl Strategy<Value = Vec<u8>> {
    prop_oneof![
        3 => nearly_a_message(),
        2 => Just(vec![0, 9, 0, 5]),
        1 => Just(vec![0, 0, 0xde, 0xad]),
        1 => vec(any::<u8>(), 0..600),
    ]
}

proptest! {
    #![proptest_config(ProptestConfig {
        cases: 2000,
        rng_seed: RngSeed::Fixed(9),
        failure_persistence: None,
        ..ProptestConfig::default()
    })]

    #[test]
    fn any_datagram_is_refused_or_survives_a_round_trip(bytes in part_of_a_stream()) {
        hostile::message(&bytes);
    }

    #[test]
    fn any_stream_ends_cleanly(piece in any::<u8>(), parts in vec(part_of_a_stream(), 0..4)) {
        hostile::stream(&[vec![piece], parts.concat()].concat());
    }

    #[test]
    fn any_havoc_leaves_other_connections_alone(script in vec(any::<u8>(), 0..600)) {
        hostile::datagrams(&script);
    }
}
