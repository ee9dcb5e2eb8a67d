//! The `udapl` command, run as a user runs it.

use std::fs;
use std::io::{BufRead, BufReader};
use std::process::{Child, Command, Output, Stdio};

use serde_json::Value;
use tempfile::NamedTempFile;
use udapl::DEFAULT_ADAPTER;

const LOCAL: &str = "local u2.0 nonthreadsafe default builtin:tcp udapl.1.0 \"\" \"\"\n";

/// The command, with no dat.conf.
fn udapl(arguments: &str) -> Command {
    let mut command = Command::new(env!("CARGO_BIN_EXE_udapl"));
    command.args(arguments.split_whitespace()).env("DAT_OVERRIDE", if cfg!(windows) { "NUL" } else { "/dev/null" });
    command
}

fn with_conf(arguments: &str, text: &str) -> Output {
    let file = NamedTempFile::new().unwrap();
    fs::write(&file, text).unwrap();
    udapl(arguments).env("DAT_OVERRIDE", file.path()).output().unwrap()
}

fn run(arguments: &str) -> Output {
    udapl(arguments).output().unwrap()
}

/// Checks the exit status and that each of `words` was printed, and returns the standard output.
#[track_caller]
fn expect(output: Output, status: i32, words: &[&str]) -> String {
    let [out, errors] = [output.stdout, output.stderr].map(|bytes| String::from_utf8(bytes).unwrap());
    assert_eq!(output.status.code(), Some(status), "{out}{errors}");
    for words in words {
        assert!(out.contains(words) || errors.contains(words), "no `{words}` in:\n{out}{errors}");
    }
    out
}

#[track_caller]
fn json(output: Output) -> Value {
    serde_json::from_str(&expect(output, 0, &[])).unwrap()
}

/// A process that does not outlive its test.
struct Running(Child);

impl Running {
    /// Starts it, and returns its first line.
    fn start(arguments: &str) -> (Self, String) {
        let mut running = Self(udapl(arguments).stdout(Stdio::piped()).stderr(Stdio::null()).spawn().unwrap());
        let line = BufReader::new(running.0.stdout.as_mut().unwrap()).lines().next().unwrap().unwrap();
        (running, line)
    }
}

impl Drop for Running {
    fn drop(&mut self) {
        let _ = self.0.kill();
        let _ = self.0.wait();
    }
}

#[test]
fn info_gives_limits_or_the_cause() {
    let conf =
        format!("{LOCAL}broken line\n{}", LOCAL.replace("local", "gone").replace("builtin:tcp", "/absent/lib.so"));
    let cause = if cfg!(windows) { "/absent/lib.so, load only on Linux" } else { "cannot load /absent/lib.so" };
    expect(with_conf("info", &conf), 0, &["local: opens", "line 2: too few fields", cause]);
    expect(with_conf("info gone", &conf), 1, &[cause]);
    expect(run("info tpc"), 1, &["did you mean `tcp`"]);

    let report = json(with_conf("info --json", &conf));
    let adapter = |name| report["adapters"].as_array().unwrap().iter().find(|adapter| adapter["name"] == name).unwrap();
    assert_eq!(report["warnings"][0]["line"], 2);
    assert_eq!(adapter("local")["provider"], "tcp");
    assert!(adapter(DEFAULT_ADAPTER)["limits"]["max_message"].as_u64().unwrap() >= 1 << 20);
    assert_eq!(adapter("gone")["opens"], false);
}

#[test]
fn the_printed_conf_reads_back() {
    let conf = expect(run("info --conf"), 0, &[&format!("builtin:{DEFAULT_ADAPTER}"), "builtin:tcp"]);
    assert!(!conf.contains("mock"));
    let report = json(with_conf(&format!("info --json {DEFAULT_ADAPTER} tcp"), &conf));
    assert_eq!(report["warnings"], serde_json::json!([]));
}

#[test]
#[cfg_attr(windows, ignore = "it reads Debian's file")]
fn debians_conf_is_read_whole_and_tried_in_silence() {
    // It comes with libdapl2, which `make test` installs.
    let output = udapl("info --json").env("DAT_OVERRIDE", "/etc/dat.conf").output().unwrap();
    assert_eq!(String::from_utf8_lossy(&output.stderr), "");
    let report = json(output);
    let names = report["adapters"].as_array().unwrap().iter().map(|adapter| adapter["name"].as_str().unwrap());
    assert_eq!(names.filter(|name| name.starts_with("ofa-v2-")).count(), 62);
    assert_eq!(report["warnings"], serde_json::json!([]));
}

#[test]
fn doctor_transfers_on_each_adapter() {
    let first = format!("{DEFAULT_ADAPTER}: send, write and read verified");
    let verified = [&*first, "tcp: send, write", "mock: send, write", "All is well"];
    expect(run(&format!("doctor {DEFAULT_ADAPTER} tcp mock")), 0, &verified);
}

#[test]
fn doctor_names_each_fault_of_the_conf() {
    let stock = "ofa-v2-qib9-1 u2.0 nonthreadsafe default libdaploscm.so.2 dapl.2.0 \"qib9 1\" \"\"\n";
    let conf = format!("{LOCAL}broken line\n{stock}{}", stock.replace("qib9", "qbi9"));
    let words = ["line 2: too few fields", "PROBLEM  ofa-v2-qbi9-1", "line 4)", "1 of the distribution's entries"];
    expect(with_conf("doctor", &conf), 1, &words);
    expect(with_conf("doctor local", &conf), 0, &["note     dat.conf", "All is well"]);
    expect(with_conf("doctor ofa-v2-qib9-1", &conf), 1, &["PROBLEM  ofa-v2-qib9-1"]);
    let absent = udapl("doctor").env("DAT_OVERRIDE", "/absent/dat.conf").output().unwrap();
    expect(absent, 1, &["PROBLEM  dat.conf: cannot read /absent/dat.conf"]);
}

#[test]
fn perf_runs_each_case_on_each_software_adapter() {
    for adapter in [DEFAULT_ADAPTER, "tcp", "mock", "--same-bytes", "--window 1", "--window 2 --wait"] {
        let report = json(run(&format!("perf {adapter} --json --sizes 1,13,70001 --iterations 5")));
        let results = report["results"].as_array().unwrap();
        assert_eq!(results.len(), 3 * 3 * 2);
        for result in results {
            assert_eq!(result["iterations"], 5);
            let figure = |name| result[name].as_f64().unwrap();
            if result["mode"] == "latency" {
                assert!(0.0 < figure("median_ns") && figure("median_ns") <= figure("p99_ns"), "{result}");
            } else {
                assert!(
                    (figure("bytes_per_second") * figure("seconds") / figure("size") - 5.0).abs() < 1e-6,
                    "{result}"
                );
            }
        }
    }
}

#[test]
fn perf_prints_a_row_for_each_size_with_both_sides_on_one_cpu() {
    #[cfg(unix)]
    let cpu = (0..).find(|&cpu| rustix::thread::sched_getaffinity(None).unwrap().is_set(cpu)).unwrap();
    #[cfg(windows)]
    let cpu = 0;
    for waiting in ["", "--wait"] {
        let output = run(&format!("perf -s 1K..4K -t 0.005 --cpu {cpu} --peer-cpu {cpu} {waiting}"));
        let table = expect(output, 0, &[&format!("provider {DEFAULT_ADAPTER}"), "2 KiB", "verified"]);
        assert_eq!(table.lines().filter(|line| line.contains("KiB")).count(), 9);
    }
}

#[test]
fn perf_measures_batches_and_shows_their_paths() {
    let report = json(run("perf --batch=1M -n 2 --json"));
    let bytes_by = |name: &str| {
        report["paths"].as_array().unwrap().iter().find(|path| path["name"] == name).unwrap()["bytes"].clone()
    };
    assert_eq!(report["results"].as_array().unwrap().len(), 6);
    // Each case has one run to warm up, and two that are timed.
    let paths = ["shm", "tcp 127.0.0.1"].into_iter().skip(cfg!(windows).into());
    paths.zip([(6 * 3) << 20, 0]).for_each(|(name, bytes)| assert_eq!(bytes_by(name), bytes));
    expect(run("perf tcp --batch=64K -o read -s 1000 -n 1"), 0, &["read      1000 B        65", "tcp 127.0.0.1: up"]);
    expect(run("perf --batch -o send"), 1, &["do not send"]);
    expect(run("perf --batch=1K"), 1, &["0 pages of 4096 bytes"]);
}

#[test]
fn perf_runs_its_two_sides_apart() {
    let (mut listener, target) = Running::start("perf tcp --listen --qualifier 0");
    expect(run(&format!("perf tcp --connect {target} -s 100 -n 5")), 0, &["verified"]);
    assert!(listener.0.wait().unwrap().success());
}

#[test]
fn a_batch_listener_gives_the_address_of_its_adapter() {
    let (mut listener, target) = Running::start("perf tcp:127.0.0.1 --batch --listen --qualifier 0");
    assert!(target.starts_with("127.0.0.1@"), "{target}");
    expect(run(&format!("perf --batch=64K --connect {target} -s 4K -n 1")), 0, &["verified"]);
    assert!(listener.0.wait().unwrap().success());
}

#[test]
fn a_batch_listener_admits_only_its_secret_and_reports_the_others() {
    let mut command = udapl("perf tcp:127.0.0.1 --batch --listen --qualifier 0");
    command.env("UDAPL_SECRET", "right").stdout(Stdio::piped()).stderr(Stdio::piped());
    let mut listener = Running(command.spawn().unwrap());
    let target = BufReader::new(listener.0.stdout.as_mut().unwrap()).lines().next().unwrap().unwrap();
    let connect = |options: &str, secret: Option<&str>| {
        let mut command = udapl(&format!("perf --batch=64K --connect {target} -s 4K -n 1 {options}"));
        command.env_remove("UDAPL_SECRET").envs(secret.map(|secret| ("UDAPL_SECRET", secret))).output().unwrap()
    };
    expect(connect("", None), 1, &["this side has no secret", "UDAPL_SECRET"]);
    expect(connect("", Some("wrong")), 1, &["do not have the same secret"]);
    expect(connect("", Some("")), 1, &["UDAPL_SECRET is empty"]);
    expect(connect("--insecure", Some("right")), 1, &["this side admits anyone"]);
    expect(connect("", Some("right")), 0, &["verified"]);
    let log = std::io::read_to_string(listener.0.stderr.take().unwrap()).unwrap();
    assert_eq!(log.matches("refusing ").count(), 3, "{log}");
}

#[test]
fn a_listener_fails_when_its_peer_is_killed() {
    let (mut listener, target) = Running::start("perf --listen --qualifier 0 --timeout 5");
    // Its first line comes with the first row, and many cases remain.
    drop(Running::start(&format!("perf --connect {target} -s 1..1M")));
    assert_eq!(listener.0.wait().unwrap().code(), Some(1));
}

#[test]
fn a_stream_whose_listener_is_killed_reports_more_than_the_flush() {
    let (listener, target) = Running::start("perf --listen --qualifier 0");
    let mut client = udapl(&format!("perf --connect {target} -o write -m bandwidth -s 64K -t 60 --timeout 5"));
    let client = client.stdout(Stdio::piped()).stderr(Stdio::piped()).spawn().unwrap();
    // The kill then falls in the stream, unless the machine is very slow.
    std::thread::sleep(std::time::Duration::from_secs(1));
    drop(listener);
    let output = client.wait_with_output().unwrap();
    let errors = String::from_utf8_lossy(&output.stderr).into_owned();
    assert!(!errors.contains(&udapl::DtoStatus::Flushed.to_string()), "{errors}");
    expect(output, 1, &[]);
}

#[test]
fn perf_refuses_what_it_cannot_do() {
    for (arguments, status, words) in [
        ("--sizes 0", 2, "at least 1"),
        ("--sizes 8..4", 2, "smaller size comes first"),
        ("--sizes 4X", 2, "`4X` is not a size"),
        ("--time nan", 2, "expected a number"),
        ("--listen --sizes 8", 2, "cannot be used with"),
        ("--sizes 3G", 1, "the size 3 GiB is outside"),
        ("--window 4294967295", 1, "the window 4294967295 is outside"),
        ("--window 4096 --sizes 1M", 1, "limit of 2 GiB"),
        ("--cpu 99999", 1, "CPU 99999"),
        ("--peer-cpu 99999", 1, "CPU 99999"),
        ("mock --peer-cpu 99999", 1, "CPU 99999"),
        ("--connect 127.0.0.1@x", 1, "not a number"),
        ("mock --connect 127.0.0.1 --timeout 0.3", 1, "cannot connect to 127.0.0.1@18600"),
    ] {
        expect(run(&format!("perf {arguments}")), status, &[words]);
    }
}

#[test]
fn the_kits_server_admits_only_its_secret_and_reports_the_others() {
    let address = std::net::TcpListener::bind("127.0.0.1:0").unwrap().local_addr().unwrap().to_string();
    let side = |variable, secret| {
        let mut command = udapl("conform tcp:127.0.0.1 atomic");
        command.env(variable, &address).env("UDAPL_SECRET", secret);
        command
    };
    let mut server = Running(side("UDAPL_KIT_SERVE", "right").stderr(Stdio::piped()).spawn().unwrap());
    expect(side("UDAPL_KIT_PEER", "wrong").output().unwrap(), 1, &["UDAPL_SECRET", "UDAPL_KIT_INSECURE"]);
    let output = expect(side("UDAPL_KIT_PEER", "right").output().unwrap(), 0, &["test result: ok"]);
    assert!(!output.contains(" 0 passed") && server.0.wait().unwrap().success(), "{output}");
    let logged = BufReader::new(server.0.stderr.take().unwrap()).lines().next().unwrap().unwrap();
    assert!(logged.contains("refusing ") && logged.contains("do not have the same secret"), "{logged}");
}

#[test]
fn conform_runs_the_kit_on_a_configured_adapter() {
    let output = expect(with_conf("conform local atomic", LOCAL), 0, &["test result: ok"]);
    assert!(!output.contains(" 0 passed"), "{output}");
    expect(run("conform tpc"), 1, &["did you mean `tcp`"]);
}
