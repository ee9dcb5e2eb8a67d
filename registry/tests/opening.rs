//! Which provider a name reaches, and what the error says when it reaches none.

use udapl::conf::DatConf;
use udapl::provider::{self, inventory};
use udapl::{Adapter, AdapterOptions, OpenError};

// It fails with the parameters that it was given, which shows what reached it.
inventory::submit!(provider::Entry::new(
    "echo",
    |parameters, _| Err(OpenError::BadParameters { given: parameters.into(), expected: String::new() }),
    || vec!["one:1".into()],
));

fn sample(name: &str) -> DatConf {
    DatConf::read(format!("{}/tests/dat-conf/{name}.conf", env!("CARGO_MANIFEST_DIR"))).unwrap()
}

fn conf(entries: &[(&str, &str, &str)]) -> DatConf {
    let line = |(name, library, parameters): &_| {
        format!("{name} u2.0 threadsafe default {library} x.2.0 \"{parameters}\" \"\"\n")
    };
    DatConf::parse("test.conf", entries.iter().map(line).collect::<String>().as_bytes())
}

fn open(conf: &DatConf, name: &str) -> Result<Adapter, OpenError> {
    conf.open(name, &AdapterOptions::default())
}

#[track_caller]
fn assert_fails_saying(conf: &DatConf, name: &str, words: &str) {
    let message = open(conf, name).unwrap_err().to_string();
    assert!(message.contains(words), "{name}: {message}");
}

#[test]
fn names_that_need_no_configuration_open() {
    for name in [udapl::DEFAULT_ADAPTER, "mock", "tcp"] {
        let adapter = open(&sample("empty"), name).unwrap();
        assert_eq!((adapter.name(), adapter.attributes().provider.as_str()), (name, name));
    }
}

#[test]
#[cfg_attr(windows, ignore = "it needs shm")]
fn local_is_shm_in_each_sample() {
    for file in ["clean", "windows-editor", "spacing", "letter-case", "mixed-versions", "open-quote", "other-hosts"] {
        let adapter = open(&sample(file), "local").unwrap();
        assert_eq!((adapter.name(), adapter.attributes().provider.as_str()), ("local", "shm"));
    }
}

#[test]
fn a_linked_provider_gets_its_parameters_from_a_name_or_an_entry() {
    let conf = conf(&[("named", "builtin:echo", " a b ")]);
    for (name, parameters) in [("echo", ""), ("echo:fe80::1", "fe80::1"), ("named", "a b")] {
        assert!(matches!(open(&conf, name), Err(OpenError::BadParameters { given, .. }) if given == parameters));
    }
}

#[test]
fn a_configured_name_comes_first() {
    assert_eq!(open(&conf(&[("echo", "builtin:tcp", "")]), "echo").unwrap().attributes().provider, "tcp");
}

#[test]
fn the_original_libraries_mean_our_providers_unless_they_have_a_folder() {
    let conf = conf(&[
        ("a", "libdaplofa.so.2", ""),
        ("b", "libdaploscm.so.2", ""),
        ("c", "libdaploucm.so.2", ""),
        ("d", "/usr/lib/libdaplofa.so.2", ""),
        ("e", "Builtin:shm", ""),
    ]);
    let providers: Vec<_> = conf.entries().map(|entry| entry.provider()).collect();
    assert_eq!(providers, [Some("cma"), Some("openib"), Some("ucm"), None, Some("shm")]);
    assert!(sample("addresses").entries().map(|entry| entry.provider()).eq([Some("cma"); 4]));
}

#[test]
#[cfg_attr(windows, ignore = "it needs shm")]
fn entries_of_one_name_are_tried_in_order() {
    assert_eq!(open(&sample("fallbacks"), "cluster").unwrap().attributes().provider, "shm");

    let failing = conf(&[("x", "builtin:echo", "first"), ("x", "/opt/absent/lib.so", ""), ("x", "builtin:absent", "")]);
    let Err(OpenError::AllFailed { causes, .. }) = open(&failing, "x") else { panic!("expected each cause") };
    assert!(
        matches!(
            causes[..],
            [OpenError::BadParameters { .. }, OpenError::LibraryMissing { .. }, OpenError::NotBuiltIn { .. }]
        ),
        "{causes:?}"
    );
}

#[test]
fn an_entry_that_cannot_be_used_says_why() {
    let mixed = sample("mixed-versions");
    assert_fails_saying(&mixed, "OpenIB-cma", "is for DAT 1.2");
    assert_fails_saying(&mixed, "legacy", "is for DAT 1.1");
    assert_fails_saying(&mixed, "kernel", "is for the kernel's DAT 2.0");
    assert_fails_saying(&sample("open-quote"), "broken", "line 2: unclosed quote");
    let nondefault = DatConf::parse("test.conf", br#"old u2.0 threadsafe nondefault builtin:shm x.1.0 "" """#);
    assert_fails_saying(&nondefault, "old", "marked nondefault");
}

#[test]
#[cfg_attr(windows, ignore = "it loads libraries")]
fn entries_for_other_hosts_say_what_is_missing() {
    let conf = sample("other-hosts");
    assert_fails_saying(&conf, "phi", "Xeon Phi's provider, libdaplomcm.so.2, is not supported");
    assert_fails_saying(&conf, "phi-net", if cfg!(feature = "rdma") { "no such interface" } else { "feature `rdma`" });
    assert!(
        matches!(open(&conf, "windows"), Err(OpenError::LibraryMissing { library, .. }) if library.ends_with("dapl2.dll"))
    );
}

#[test]
fn an_unknown_name_brings_the_near_ones() {
    let cases: [(&str, &[&str]); 6] = [
        ("fabrik", &["fabric"]),
        ("ROCE", &["roce"]),
        ("tpc", &["tcp"]),
        ("ehco:one:1", &["echo:one:1"]),
        ("unlike-any", &[]),
        ("", &[]),
    ];
    for (name, expected) in cases {
        let Err(OpenError::UnknownName { near, .. }) = open(&sample("clean"), name) else { panic!("{name} is known") };
        assert_eq!(near, expected, "{name}");
    }
}

#[test]
fn discovery_lists_the_default_first_and_a_vendors_adapters_too() {
    let found = udapl::discover();
    assert_eq!(found[0].name, udapl::DEFAULT_ADAPTER);
    let echo = found.iter().find(|entry| entry.name == "echo:one:1").unwrap();
    assert_eq!((echo.provider(), echo.parameters.as_str()), (Some("echo"), "one:1"));
}

#[cfg(windows)]
#[test]
fn what_only_linux_has_says_so() {
    assert_eq!(udapl::DEFAULT_ADAPTER, "tcp");
    for name in ["shm", "cma:eth0", "ucm:mlx5_0:1", "windows"] {
        assert_fails_saying(&sample("other-hosts"), name, "Linux");
    }
}
