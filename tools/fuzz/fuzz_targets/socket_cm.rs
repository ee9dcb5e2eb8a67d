//! Both sides of openib's handshake, on any byte stream.

#![no_main]

libfuzzer_sys::fuzz_target!(|input: &[u8]| udapl_fuzz::hostile::stream(input));
