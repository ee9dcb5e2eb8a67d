//! The shm provider's ring reader, on any order of writes, reads and corrupted bytes.

#![no_main]

libfuzzer_sys::fuzz_target!(|input: &[u8]| udapl_provider_shm::fuzzing::ring(input));
