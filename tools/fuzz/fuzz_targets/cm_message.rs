//! The parser of openib's and ucm's messages.

#![no_main]

libfuzzer_sys::fuzz_target!(|input: &[u8]| udapl_fuzz::hostile::message(input));
