//! A DAT library's own instructions, from a profile that callgrind wrote with no compression.

/// The instructions outside the `program`, unless the library is linked into that, and outside the
/// device's driver. What the library asks of libc counts, and
/// what the driver asks of it does not.
pub fn library_instructions(profile: &str, program: Option<&str>, driver: Option<&str>) -> u64 {
    let (mut object, mut callee, mut is_call) = ("", None, false);
    let (mut counted, mut in_driver) = (0u64, 0u64);
    for line in profile.lines() {
        if let Some(name) = line.strip_prefix("ob=") {
            object = name;
        } else if let Some(name) = line.strip_prefix("cob=") {
            callee = Some(name);
        } else if line.starts_with("calls=") {
            is_call = true;
        } else if line.starts_with(|first: char| first.is_ascii_digit()) {
            let cost = line.split(' ').nth(1).and_then(|cost| cost.parse::<u64>().ok()).unwrap_or(0);
            if !std::mem::take(&mut is_call) {
                counted += if program.is_some_and(|name| object.ends_with(name)) { 0 } else { cost };
            } else if callee
                .take()
                .zip(driver)
                .is_some_and(|(callee, driver)| callee.contains(driver) && !object.contains(driver))
            {
                in_driver += cost;
            }
        }
    }
    counted.saturating_sub(in_driver)
}

#[test]
fn the_program_and_all_below_the_driver_are_left_out() {
    let profile = "ob=/app\nfn=main\n1 5\ncob=/libdat\ncalls=1 0\n1 137\n\
                   ob=/libdat\nfn=post\n2 30\ncob=/libc\ncalls=1 0\n2 7\ncob=/librxe\ncalls=1 0\n2 100\n\
                   ob=/librxe\nfn=send\n3 60\ncob=/libc\ncalls=1 0\n3 40\nob=/libc\nfn=lock\n4 47\n";
    assert_eq!([Some("app"), None].map(|program| library_instructions(profile, program, Some("librxe"))), [37, 42]);
}
