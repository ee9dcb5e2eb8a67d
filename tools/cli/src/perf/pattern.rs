//! The bytes of message number `n`.
//!
//! Words are counted from the end, so the last 8 bytes of a message are those of an 8-byte message of that number.

use anyhow::{Result, bail};

/// The last byte. It is never 0, and never that of the message before, so its arrival shows a write's.
#[inline]
pub fn last_byte(number: u64) -> u8 {
    number as u8 | 0x80
}

/// What each word of a message adds to the one before. With no more than an addition, the loops run at the memory's speed.
const STEP: u64 = 0x9e37_79b9_7f4a_7c15;

#[inline]
fn mixed(number: u64) -> u64 {
    let product = number.wrapping_mul(STEP);
    product ^ product >> 29
}

#[inline]
fn word(number: u64, from_end: usize) -> [u8; 8] {
    match from_end {
        0 => (mixed(number) << 8 | u64::from(last_byte(number))).to_be_bytes(),
        _ => mixed(number).wrapping_sub(STEP.wrapping_mul(from_end as u64)).to_le_bytes(),
    }
}

#[inline]
pub fn fill(bytes: &mut [u8], number: u64) {
    match <&mut [u8; 8]>::try_from(&mut *bytes) {
        Ok(stamp) => *stamp = word(number, 0),
        Err(_) => fill_words(bytes, number),
    }
}

#[inline]
pub fn check(bytes: &[u8], number: u64) -> Result<()> {
    if bytes == word(number, 0) { Ok(()) } else { check_words(bytes, number) }
}

fn fill_words(bytes: &mut [u8], number: u64) {
    let (head, words) = bytes.as_rchunks_mut::<8>();
    head.copy_from_slice(&word(number, words.len())[8 - head.len()..]);
    let Some((last, body)) = words.split_last_mut() else { return };
    let mut value = u64::from_le_bytes(word(number, body.len()));
    for place in body {
        (*place, value) = (value.to_le_bytes(), value.wrapping_add(STEP));
    }
    *last = word(number, 0);
}

fn check_words(bytes: &[u8], number: u64) -> Result<()> {
    let (head, words) = bytes.as_rchunks::<8>();
    let Some((last, body)) = words.split_last() else { return find_wrong_word(bytes, number) };
    let (mut value, mut wrong_bits) = (u64::from_le_bytes(word(number, body.len())), 0);
    for found in body {
        (wrong_bits, value) = (wrong_bits | (u64::from_le_bytes(*found) ^ value), value.wrapping_add(STEP));
    }
    let is_right = wrong_bits == 0 && *last == word(number, 0) && word(number, words.len()).ends_with(head);
    if is_right { Ok(()) } else { find_wrong_word(bytes, number) }
}

fn find_wrong_word(bytes: &[u8], number: u64) -> Result<()> {
    for (from_end, found) in bytes.rchunks(8).enumerate() {
        let expected = &word(number, from_end)[8 - found.len()..];
        if found != expected {
            bail!("wrong data {} bytes before a message's end: {found:02x?} in place of {expected:02x?}", 8 * from_end);
        }
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn any_wrong_byte_or_number_is_noticed() {
        for len in 1..40 {
            let mut bytes = vec![0; len];
            fill(&mut bytes, 7);
            check(&bytes, 7).unwrap();
            check(&bytes[len.saturating_sub(8)..], 7).unwrap();
            assert_eq!(bytes[len - 1], last_byte(7));
            assert!(check(&bytes, 8).is_err());
            for position in 0..len {
                let mut wrong = bytes.clone();
                wrong[position] ^= 1;
                assert!(check(&wrong, 7).is_err(), "byte {position} of {len}");
            }
        }
    }
}
