//! From a file's bytes to its lines, however an editor saved it.

/// Decodes UTF-8 or UTF-16. What is not valid becomes U+FFFD, which is harmless in a comment.
pub(super) fn decode(bytes: &[u8]) -> String {
    let utf16 = |unit: fn([u8; 2]) -> u16| {
        let units: Vec<u16> = bytes.chunks_exact(2).map(|pair| unit([pair[0], pair[1]])).collect();
        String::from_utf16_lossy(&units)
    };
    match bytes {
        [0xff, 0xfe, ..] | [1..=255, 0, _, 0, ..] => utf16(u16::from_le_bytes),
        [0xfe, 0xff, ..] | [0, 1..=255, 0, ..] => utf16(u16::from_be_bytes),
        _ => String::from_utf8_lossy(bytes).into_owned(),
    }
}

/// Splits at LF, CRLF or CR.
pub(super) fn lines(text: &str) -> impl Iterator<Item = &str> {
    // DOS tools end a file with Ctrl-Z.
    text.trim_end_matches('\x1a').split('\n').flat_map(|line| line.trim_end_matches('\r').split('\r'))
}
