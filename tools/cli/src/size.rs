//! Numbers of bytes, as people write them.

use std::fmt;
use std::str::FromStr;

const UNITS: [(&str, u32); 5] = [("TiB", 40), ("GiB", 30), ("MiB", 20), ("KiB", 10), ("B", 0)];

/// It parses from `4096`, `4K` or `4 KiB`, and prints in the largest unit that is exact.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Size(pub u64);

impl FromStr for Size {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let text = text.trim();
        let (number, unit) = text.split_at(text.find(|c: char| !c.is_ascii_digit()).unwrap_or(text.len()));
        let unit = if unit.is_empty() { "B" } else { unit.trim_start() };
        let known =
            UNITS.iter().find(|(name, _)| unit.eq_ignore_ascii_case(name) || unit.eq_ignore_ascii_case(&name[..1]));
        let bytes = known.and_then(|(_, shift)| number.parse::<u64>().ok()?.checked_mul(1 << shift));
        bytes.map(Self).ok_or_else(|| format!("`{text}` is not a size such as 8, 4K or 1MiB"))
    }
}

impl fmt::Display for Size {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let exact = UNITS.into_iter().find(|(_, shift)| self.0 != 0 && self.0.trailing_zeros() >= *shift);
        let (unit, shift) = exact.unwrap_or(("B", 0));
        f.pad(&format!("{} {unit}", self.0 >> shift))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn sizes_parse_and_print() {
        for (text, bytes, printed) in
            [("0", 0, "0 B"), ("1025", 1025, "1025 B"), ("4k", 4096, "4 KiB"), (" 2 MiB", 2 << 20, "2 MiB")]
        {
            assert_eq!(text.parse(), Ok(Size(bytes)));
            assert_eq!(Size(bytes).to_string(), printed);
        }
        for text in ["", "K", "-1", "1.5M", "4KB", "99999999999T"] {
            assert!(text.parse::<Size>().unwrap_err().contains(text));
        }
    }
}
