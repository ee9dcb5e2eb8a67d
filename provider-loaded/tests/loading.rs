//! Loading C providers into an ordinary Rust program. The conformance kit covers what they do once open.
#![cfg(target_os = "linux")]

use std::fs;
use std::path::Path;
use std::process::Command;
use std::time::Duration;

use dat_core::{
    Abilities, Access, Adapter, AdapterOptions, Address, ConnChange, EndpointConfig, Error, Event, OpenError,
};
use tempfile::TempDir;

/// A build of `provider.c`.
struct Provider(TempDir);

impl Provider {
    fn build(macros: &[&str]) -> Self {
        let folder = tempfile::tempdir_in(env!("CARGO_TARGET_TMPDIR")).unwrap();
        let status = Command::new("cc")
            .args(["-shared", "-fPIC", "-std=gnu11", "-Wl,-z,now", "-DDAT_EXTENSIONS", "-o"])
            .args([folder.path().join("provider.so"), Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/provider.c")])
            .arg(format!("-DJOURNAL={:?}", folder.path().join("journal")))
            .args(macros.iter().map(|name| format!("-D{name}")))
            .status();
        assert!(status.unwrap().success(), "compiling the provider needs cc and libdapl-dev");
        Self(folder)
    }

    fn path(&self) -> String {
        self.0.path().join("provider.so").to_str().unwrap().into()
    }

    fn open(&self, name: &str, parameters: &str) -> Result<Adapter, OpenError> {
        open(&self.path(), name, parameters)
    }

    /// What has happened to it since the last call.
    fn calls(&self) -> String {
        let journal = self.0.path().join("journal");
        let text = fs::read_to_string(&journal).unwrap();
        fs::write(journal, "").unwrap();
        text.lines().collect::<Vec<_>>().join(", ")
    }

    fn why_unusable(&self) -> String {
        match self.open("a", "p").unwrap_err() {
            OpenError::BadLibrary { library, why } if library == self.path() => why,
            other => panic!("{other:?}"),
        }
    }
}

fn open(library: &str, name: &str, parameters: &str) -> Result<Adapter, OpenError> {
    let options = AdapterOptions::default();
    Adapter::from_provider(name, &options, |host| udapl_provider_loaded::open(library, name, parameters, false, host))
}

#[test]
fn a_name_is_initialised_at_its_first_open_and_finished_after_its_last_close() {
    let provider = Provider::build(&[]);
    for _ in 0..2 {
        let [first, second] = ["a"; 2].map(|name| provider.open(name, "eth0 0").unwrap());
        assert_eq!(provider.calls(), "load, init eth0 0, open a, open a");
        drop(first);
        assert_eq!(provider.calls(), "close");
        drop(second);
        assert_eq!(provider.calls(), "close, fini a, unload");
    }
}

#[test]
fn a_library_stays_while_any_name_is_open_by_any_path() {
    let provider = Provider::build(&[]);
    let link = format!("{}.2", provider.path());
    std::os::unix::fs::symlink(provider.path(), &link).unwrap();
    let first = provider.open("a", "1").unwrap();
    let (again, other) = (open(&link, "a", "1").unwrap(), open(&link, "b", "2").unwrap());
    assert_eq!(provider.calls(), "load, init 1, open a, open a, init 2, open b");
    drop((first, again));
    assert_eq!(provider.calls(), "close, close, fini a");
    drop(other);
    assert_eq!(provider.calls(), "close, fini b, unload");
}

#[test]
fn two_libraries_can_serve_one_name() {
    let providers = [Provider::build(&[]), Provider::build(&[])];
    let _adapters = providers.each_ref().map(|provider| provider.open("a", "p").unwrap());
    assert_eq!(providers.each_ref().map(Provider::calls), ["load, init p, open a"; 2]);
}

#[test]
fn an_open_name_keeps_its_parameters() {
    let provider = Provider::build(&[]);
    let _open = provider.open("a", "eth0").unwrap();
    assert!(provider.open("a", "eth1").unwrap_err().to_string().contains("open with the parameters `eth0`"));
    assert_eq!(provider.calls(), "load, init eth0, open a");
}

#[test]
fn the_registry_answers_a_library_that_calls_back() {
    let provider = Provider::build(&["CALLS_BACK"]);
    let _open = provider.open("a", "p").unwrap();
    assert_eq!(
        provider.calls(),
        "load, init p, open a, own handle mapped, other handle refused, added already, in use"
    );
}

#[test]
fn loading_leaves_the_process_as_it_was() {
    let provider = Provider::build(&[]);
    let _open = provider.open("a", "p").unwrap();
    for name in [c"dat_registry_add_provider", c"dat_provider_init"] {
        // SAFETY: the name is a string, and the result is not used.
        assert!(unsafe { libc::dlsym(libc::RTLD_DEFAULT, name.as_ptr()) }.is_null(), "{name:?} is global");
    }
    let maps = fs::read_to_string("/proc/self/maps").unwrap();
    assert!(maps.lines().any(|line| line.ends_with("[stack]") && line.contains(" rw-p ")), "{maps}");
}

#[test]
fn abilities_and_limits_are_those_that_the_library_declares_and_has() {
    let provider = Provider::build(&[]);
    let adapter = provider.open("a", "p").unwrap();
    let attributes = adapter.attributes();
    assert_eq!(attributes.abilities, Abilities::IMMEDIATE | Abilities::CROSS_PROCESS);
    assert_eq!((attributes.address, &*attributes.vendor, attributes.limits.max_depth), (Address::LOOPBACK, "test", 77));
}

#[test]
fn a_missing_library_is_named() {
    let error = open("/no/such/libvendor.so", "a", "").unwrap_err();
    assert!(matches!(error, OpenError::LibraryMissing { .. }), "{error:?}");
    assert!(error.to_string().starts_with("cannot load /no/such/libvendor.so: cannot open shared object"), "{error}");
}

#[test]
fn a_file_that_is_no_library_is_named() {
    let source = concat!(env!("CARGO_MANIFEST_DIR"), "/tests/provider.c");
    let error = open(source, "a", "").unwrap_err().to_string();
    assert!(error.contains(source) && error.contains("invalid ELF header"), "{error}");
}

#[test]
fn text_that_c_cannot_take_is_refused() {
    let long = "n".repeat(256);
    for (library, name, parameters) in [("", "a", ""), ("a\0b", "a", ""), ("x", &*long, ""), ("x", "a", "\0")] {
        assert!(open(library, name, parameters).unwrap_err().to_string().contains("no NUL"));
    }
}

#[test]
fn a_missing_entry_point_is_named() {
    let provider = Provider::build(&["NO_ENTRY_POINT"]);
    assert_eq!(provider.why_unusable(), "it lacks the entry point `dat_provider_init`");
    assert_eq!(provider.calls(), "load, unload");
}

#[test]
fn a_wrong_version_is_named() {
    for (fault, calls) in [("OLD_TABLE", ""), ("OLD_ADAPTER", "open a, close, ")] {
        let provider = Provider::build(&[fault]);
        assert!(provider.why_unusable().starts_with("it implements version 1.2"));
        assert_eq!(provider.calls(), format!("load, init p, {calls}fini a, unload"));
    }
}

#[test]
fn a_library_that_registers_nothing_is_named() {
    assert!(Provider::build(&["ADDS_NOTHING"]).why_unusable().contains("registered no adapter `a`"));
}

#[test]
fn a_gap_in_the_table_is_named() {
    let provider = Provider::build(&["NO_DEQUEUE"]);
    assert_eq!(provider.why_unusable(), "its table lacks `evd_dequeue_func`");

    let provider = Provider::build(&["NO_LISTENING"]);
    let adapter = provider.open("a", "p").unwrap();
    let queue = adapter.create_queue(8).unwrap();
    assert!(adapter.listen(7, &queue).unwrap_err().to_string().contains("dat_psp_create returned DAT_NOT_IMPLEMENTED"));
}

#[test]
fn a_failed_open_gives_the_code_and_the_parameters() {
    let provider = Provider::build(&["NO_DEVICE"]);
    let error = provider.open("a", "eth9 0").unwrap_err().to_string();
    assert!(error.contains("`eth9 0`") && error.contains("dat_ia_open returned DAT_INVALID_ADDRESS"), "{error}");
    assert_eq!(provider.calls(), "load, init eth9 0, fini a, unload");
}

#[test]
fn a_request_is_passed_to_the_library_once_even_if_its_accept_fails() {
    let provider = Provider::build(&[]);
    let adapter = provider.open("a", "p").unwrap();
    let (zone, queue) = (adapter.create_zone().unwrap(), adapter.create_queue(8).unwrap());
    let endpoint = adapter.create_endpoint(&EndpointConfig::new(&zone, &queue)).unwrap();
    let next = || queue.wait(Some(Duration::from_secs(60))).unwrap();
    provider.calls();

    let _first = adapter.listen(7, &queue).unwrap();
    let Event::Request(request) = next() else { panic!("no request") };
    request.accept(&endpoint, &[]).unwrap();
    assert!(matches!(next(), Event::Connection(event) if event.change == ConnChange::NonPeerRejected));
    drop(request);
    assert_eq!(provider.calls(), "accept");

    let _second = adapter.listen(8, &queue).unwrap();
    let Event::Request(request) = next() else { panic!("no request") };
    request.reject(&[]).unwrap();
    drop(request);
    assert_eq!(provider.calls(), "reject");
}

#[repr(align(4096))]
struct Page([u8; 4096]);

#[test]
fn a_peer_is_never_shown_more_than_was_registered() {
    let (provider, mut page) = (Provider::build(&[]), Box::new(Page([0; 4096])));
    let zone = provider.open("a", "p").unwrap().create_zone().unwrap();
    // SAFETY: the page outlives each region.
    let mut register = |len, access| unsafe { zone.register(page.0.as_mut_ptr(), len, access) }.map(drop);
    register(4096, Access::REMOTE_READ).unwrap();
    register(100, Access::LOCAL_WRITE).unwrap();
    provider.calls();
    assert!(register(100, Access::REMOTE_READ).unwrap_err().to_string().contains("would expose 4096 bytes"));
    assert_eq!(provider.calls(), "free region");
}

#[test]
fn what_a_library_will_not_release_is_not_reported_released() {
    let provider = Provider::build(&["STUCK"]);
    let zone = provider.open("a", "p").unwrap().create_zone().unwrap();
    let page = Box::leak(Box::new(Page([0; 4096])));
    // SAFETY: the page is never freed.
    let region = unsafe { zone.register(page.0.as_mut_ptr(), 4096, Access::REMOTE_READ) }.unwrap();
    assert!(matches!(region.free(), Err(Error::Provider(why)) if why.contains("dat_lmr_free")));
    drop((region, zone));
    assert_eq!(provider.calls(), "load, init p, open a");
}
