//! What the dat.conf reader makes of files, as people save and type them.

use std::fs;

use proptest::prelude::*;
use proptest::test_runner::RngSeed;
use udapl::conf::{DatConf, Entry, LineError};

const GOOD_LINE: &str = r#"local u2.0 nonthreadsafe default builtin:shm udapl.1.0 "" """#;

fn sample_path(name: &str) -> String {
    format!("{}/tests/dat-conf/{name}.conf", env!("CARGO_MANIFEST_DIR"))
}

fn sample(name: &str) -> DatConf {
    DatConf::read(sample_path(name)).unwrap()
}

fn summary(conf: &DatConf) -> Vec<String> {
    let words = |text: &str| text.split_whitespace().collect::<Vec<_>>().join(" ");
    conf.entries().map(|entry| format!("{} {} ({})", entry.name, entry.library, words(&entry.parameters))).collect()
}

#[track_caller]
fn assert_the_three(conf: &DatConf, warnings: &[(usize, LineError)]) {
    let three = ["local builtin:shm ()", "roce libdaplofa.so.2 (eth0 0)", "fabric libdaploscm.so.2 (mlx5_0 1)"];
    assert_eq!(summary(conf), three, "{:?}", conf.path());
    let found: Vec<_> = conf.warnings().iter().map(|warning| (warning.line, warning.cause.clone())).collect();
    assert_eq!(found, warnings, "{:?}", conf.path());
}

#[test]
fn the_form_of_a_file_does_not_change_its_entries() {
    for name in ["clean", "windows-editor", "spacing", "letter-case", "mixed-versions"] {
        assert_the_three(&sample(name), &[]);
    }
}

#[test]
fn other_encodings_and_line_ends_are_read() {
    let text = fs::read_to_string(sample_path("clean")).unwrap();
    let utf16 = |text: &str, unit: fn(u16) -> [u8; 2]| text.encode_utf16().flat_map(unit).collect::<Vec<u8>>();
    let marked = format!("\u{feff}{text}");
    let forms = [
        ("UTF-16LE", utf16(&marked, u16::to_le_bytes)),
        ("UTF-16BE", utf16(&marked, u16::to_be_bytes)),
        ("Latin-1 comment", [b"# r\xe9seau\n", text.as_bytes()].concat()),
        ("CR", text.replace('\n', "\r").into()),
        ("Ctrl-Z", format!("{text}\x1a").into()),
        ("no-break spaces", text.replace(' ', "\u{a0}").into()),
        ("joined files", text.replace("roce", "\u{feff}roce").into()),
    ];
    for (form, bytes) in forms {
        assert_the_three(&DatConf::parse(form, &bytes), &[]);
    }
    for unit in [u16::to_le_bytes, u16::to_be_bytes] {
        let conf = DatConf::parse("UTF-16 with no mark", &utf16(&text, unit));
        assert_eq!(conf.entries().count(), 0);
        assert!(conf.warnings()[0].to_string().contains("save the file as UTF-8"), "{}", conf.warnings()[0]);
    }
}

#[test]
fn a_bad_line_costs_that_line_only() {
    assert_the_three(&sample("open-quote"), &[(2, LineError::UnclosedQuote)]);
    assert_the_three(&sample("wrapped-line"), &[(3, LineError::TooFewFields(5)), (4, LineError::TooFewFields(3))]);
    let message = sample("open-quote").warnings()[0].to_string();
    assert!(message.contains("open-quote.conf, line 2: unclosed quote"), "{message}");
}

#[test]
fn each_fault_in_a_line_is_named() {
    let long_name = "n".repeat(256);
    let faults = [
        ("local", long_name.as_str(), "the name has 256 bytes"),
        ("local", "\"\"", "the name has 0 bytes"),
        ("local", "lo\0cal", "U+0000"),
        ("u2.0", "2.0", "field 2 is \"2.0\""),
        ("u2.0", "é2.0", "field 2"),
        ("nonthreadsafe", "safe", "field 3"),
        ("default", "yes", "field 4"),
        ("builtin:shm", "\"\"", "field 5"),
        ("udapl.1.0", "1.0", "field 6"),
        ("\"\" \"\"", "eth0 0 \"\"", "too many fields: 9"),
        ("\"\" \"\"", "“” “”", "starts with “"),
        ("\"\" \"\"", "'' ''", "starts with '"),
        ("\"\" \"\"", "\"\" \"\\", "unclosed quote"),
    ];
    for (good, bad, message) in faults {
        let conf = DatConf::parse("test", format!("{}\n{GOOD_LINE}", GOOD_LINE.replace(good, bad)).as_bytes());
        assert_eq!(conf.entries().map(|entry| entry.line).collect::<Vec<_>>(), [2], "{bad}");
        assert!(conf.warnings()[0].to_string().contains(message), "{}", conf.warnings()[0]);
    }
}

#[test]
fn fields_are_kept_as_written() {
    let parameters: Vec<_> = sample("addresses").entries().map(|entry| entry.parameters.clone()).collect();
    assert_eq!(parameters, ["192.0.2.1 0", "192.0.2.1", "2001:db8::1 0", "bond0.100 0"]);
    assert_eq!(sample("other-hosts").names(), ["phi", "phi-net", "windows", "local"]);
    assert_eq!(sample("other-hosts").entries().nth(2).unwrap().library, r"C:\Program Files\RDMA\dapl2.dll");
    assert_eq!(DatConf::parse("test", GOOD_LINE.replace("local", "Rack#1").as_bytes()).names(), ["Rack#1"]);
}

#[test]
fn entries_of_one_name_are_one_adapter() {
    assert_eq!(sample("fallbacks").names(), ["cluster"]);
    assert_eq!(sample("fallbacks").entries().count(), 3);
}

#[test]
fn a_file_of_comments_has_no_entries_and_no_warning() {
    let conf = sample("empty");
    assert!(conf.names().is_empty() && conf.warnings().is_empty());
}

#[test]
fn a_file_over_the_limit_is_refused() {
    let file = tempfile::NamedTempFile::new().unwrap();
    fs::write(&file, vec![b'#'; 1 << 20]).unwrap();
    DatConf::read(&file).unwrap();
    fs::write(&file, vec![b'#'; (1 << 20) + 1]).unwrap();
    assert!(DatConf::read(&file).unwrap_err().to_string().contains("1 MiB"));
}

#[test]
fn what_is_not_a_file_is_refused_by_its_path() {
    let folder = tempfile::tempdir().unwrap();
    for path in [folder.path(), &folder.path().join("absent")] {
        assert!(DatConf::read(path).unwrap_err().to_string().contains(path.to_str().unwrap()));
    }
}

proptest! {
    #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Default::default() })]

    #[test]
    fn no_line_disturbs_the_next(noise in proptest::collection::vec(prop_oneof![any::<u8>(), 32..40u8, Just(b'\\')], 0..200)) {
        let conf = DatConf::parse("test", &[b"\n\n", &noise[..], b"\n", GOOD_LINE.as_bytes()].concat());
        prop_assert_eq!(conf.names(), ["local"]);
    }

    #[test]
    fn a_printed_entry_reads_back(name in r##"[a-cé "#'\\]{1,20}"##, parameters in r##"[a-cé "#'\\]{0,20}"##) {
        let mut entry = Entry::new(name, "builtin:shm", parameters);
        entry.line = 1;
        let conf = DatConf::parse("test", entry.to_string().as_bytes());
        prop_assert_eq!(conf.entries().collect::<Vec<_>>(), [&entry]);
    }
}
