//! Settings from the environment.

use std::ops::RangeInclusive;

/// Reads a variable that decides what the program loads or whom it admits. A program that is set-uid or set-gid, or has
/// file capabilities, gets `None`, since its environment is its caller's.
pub fn trusted_variable(name: &str) -> Option<std::ffi::OsString> {
    #[cfg(target_os = "linux")]
    // SAFETY: the call takes any number, and reads only the process's auxiliary vector.
    if unsafe { libc::getauxval(libc::AT_SECURE) } != 0 {
        return None;
    }
    std::env::var_os(name)
}

/// Reads a number written as in C (`10`, `0xa`, `012`), if the variable is set. A value outside `range` is clamped,
/// and text that is no number is ignored; both log a warning.
pub fn env_number(name: &str, range: RangeInclusive<u64>) -> Option<u64> {
    let text = std::env::var_os(name)?;
    let text = text.to_string_lossy();
    let Some(value) = parse(text.trim()) else {
        log::warn!("ignoring {name}={text}: it is not a number");
        return None;
    };
    let (low, high) = range.into_inner();
    let clamped = value.clamp(low.into(), high.into());
    if clamped != value {
        log::warn!("{name}={text} is outside {low} to {high}; using {clamped}");
    }
    clamped.try_into().ok()
}

fn parse(text: &str) -> Option<i128> {
    if let Some(digits) = text.strip_prefix("0x").or_else(|| text.strip_prefix("0X")) {
        return i128::from_str_radix(digits, 16).ok();
    }
    i128::from_str_radix(text, if text.starts_with('0') { 8 } else { 10 }).ok()
}

#[cfg(test)]
mod tests {
    #[test]
    fn numbers_take_the_prefixes_of_c() {
        let parsed = ["10", "0xa", "0XA", "012", "0", "-3", "", "ten", "09", "1 2"].map(super::parse);
        assert_eq!(parsed, [Some(10), Some(10), Some(10), Some(10), Some(0), Some(-3), None, None, None, None]);
    }
}
