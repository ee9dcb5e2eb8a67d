//! From a file's bytes to its lines, however an editor saved it.

use std::borrow::Cow;

/// Decodes UTF-8, or UTF-16 that has a byte-order mark. What is not valid becomes U+FFFD, which is harmless in a comment.
pub(super) fn decode(bytes: &[u8]) -> Cow<'_, str> {
    encoding_rs::UTF_8.decode(bytes).0
}

/// Splits at LF, CRLF or CR.
pub(super) fn lines(text: &str) -> impl Iterator<Item = &str> {
    // DOS tools end a file with Ctrl-Z.
    text.trim_end_matches('\x1a').split('\n').flat_map(|line| line.trim_end_matches('\r').split('\r'))
}
