//! Addresses as text, as C's socket addresses, and of remote memory: whatever is accepted survives a round trip.

#![no_main]

use udapl::{Address, RemoteMemory};
use udapl_plugin::{SocketBytes, encode_address, read_address};

fn read_socket_address(mut bytes: SocketBytes) -> Option<(Address, Option<u16>)> {
    // SAFETY: these are as many bytes as any family that it knows has, and it needs no alignment.
    unsafe { read_address(bytes.as_mut_ptr().cast(), Address::LOOPBACK) }
}

libfuzzer_sys::fuzz_target!(|input: &[u8]| {
    if let Ok(address) = String::from_utf8_lossy(input).parse::<Address>() {
        assert_eq!(address.to_string().parse::<Address>().ok(), Some(address));
    }
    if let Some((address, port)) = input.first_chunk().copied().and_then(read_socket_address) {
        assert_eq!(read_socket_address(encode_address(address, port.unwrap_or(0))), Some((address, port)));
    }
    if let Ok(memory) = RemoteMemory::from_bytes(input) {
        assert!(input.starts_with(&memory.to_bytes()));
    }
});
