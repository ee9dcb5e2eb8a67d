//! ucm's state machine, under a script of lost, repeated and damaged messages.

#![no_main]

libfuzzer_sys::fuzz_target!(|input: &[u8]| udapl_fuzz::hostile::datagrams(input));
