//! The dat.conf reader, on any bytes: each line gives at most one entry or warning, and an entry reads back as printed.

#![no_main]

use udapl::conf::DatConf;

libfuzzer_sys::fuzz_target!(|input: &[u8]| {
    let conf = DatConf::parse("fuzz", input);
    let mut lines: Vec<usize> = conf.warnings().iter().map(|warning| warning.line).collect();
    for warning in conf.warnings() {
        assert!(warning.to_string().starts_with(&format!("fuzz, line {}: ", warning.line)));
    }
    for entry in conf.entries().chain(conf.ignored()) {
        lines.push(entry.line);
        let again = DatConf::parse("fuzz", format!("{}{entry}", "\n".repeat(entry.line - 1)).as_bytes());
        assert_eq!(again.entries().chain(again.ignored()).collect::<Vec<_>>(), [entry]);
    }
    lines.sort_unstable();
    assert!(lines.is_sorted_by(|one, next| one < next), "a line was used twice: {lines:?}");
});
