//! The tcp provider's frame parser, on any byte stream, split in any way.

#![no_main]

libfuzzer_sys::fuzz_target!(|input: &[u8]| udapl_provider_tcp::hostile::check(input));
