//! Who may connect to a bulk agent.

use std::process::ExitCode;

use libtest_mimic::{Arguments, Trial};
#[cfg(target_os = "linux")]
use libtest_mimic::{Completion, Failed};
use udapl::bulk::{Agent, Error, ErrorKind, Listener, Options};
use udapl::task::{Node, Transport};

fn listen(options: &Options, name: &str) -> Listener {
    Agent::new(options.clone()).unwrap().listen(name).wait().unwrap()
}

fn connect(options: &Options, listener: &Listener) -> Result<(), Error> {
    let client = Agent::new(options.clone())?.connect(listener.local_addr()).wait()?;
    client.notify(b"admitted").wait()?;
    assert_eq!(listener.accept().wait()?.notification().wait()?.unwrap(), b"admitted");
    Ok(())
}

#[track_caller]
fn is_refused(outcome: Result<(), Error>) {
    let error = outcome.unwrap_err();
    let says_what_to_set = ["UDAPL_SECRET", "insecure"].iter().all(|word| error.to_string().contains(word));
    assert!(error.kind() == ErrorKind::WrongSecret && says_what_to_set, "{error:?}");
}

fn the_same_user_needs_no_setting_whatever_carries_the_data() {
    let node = Node::new(&udapl::open("tcp:127.0.0.1").unwrap()).unwrap();
    let plain = Options::default;
    for options in [plain(), plain().transports([Transport::Tcp]), plain().nodes([node])] {
        for name in ["127.0.0.1:0", "0.0.0.0:0"] {
            connect(&options, &listen(&options, name)).unwrap();
            connect(&plain(), &listen(&options, name)).unwrap();
        }
    }
}

fn a_secret_on_one_side_keeps_out_even_the_same_user() {
    let (plain, insecure, secret) =
        (Options::default(), Options::default().insecure(true), Options::default().secret("s"));
    for other in [&plain, &insecure] {
        is_refused(connect(other, &listen(&secret, "127.0.0.1:0")));
        is_refused(connect(&secret, &listen(other, "127.0.0.1:0")));
        connect(other, &listen(&insecure, "127.0.0.1:0")).unwrap();
        connect(&insecure, &listen(other, "127.0.0.1:0")).unwrap();
    }
}

fn an_empty_secret_or_one_beside_insecure_is_an_error() {
    for (options, cause) in
        [(Options::default().secret(""), "empty"), (Options::default().secret("s").insecure(true), "both")]
    {
        let error = Agent::new(options).unwrap_err();
        assert!(error.kind() == ErrorKind::Invalid && error.to_string().contains(cause), "{error:?}");
    }
}

/// The options of a side, by a word that a command line can carry.
#[cfg(target_os = "linux")]
fn options_of(kind: &str) -> Options {
    let options = Options::default().transports([Transport::Tcp]).insecure(kind == "insecure");
    if kind == "secret" { options.secret("s") } else { options }
}

/// The main of a process of another user. It prints its listener's address and whether it was admitted, and waits for its input.
#[cfg(target_os = "linux")]
fn be_stranger(kind: &str, address: &str) -> ExitCode {
    // No other thread has started, and later ones inherit the user.
    rustix::thread::set_thread_uid(rustix::thread::Uid::from_raw(54321)).unwrap();
    let (listener, agent) = (listen(&options_of(kind), "127.0.0.1:0"), Agent::new(options_of(kind)).unwrap());
    let outcome = agent.connect(address).wait().map(drop);
    let is_admitted = outcome.is_ok();
    if !is_admitted {
        is_refused(outcome);
    }
    println!("{} {is_admitted}", listener.local_addr());
    std::io::stdin().lines().for_each(drop);
    ExitCode::SUCCESS
}

#[cfg(target_os = "linux")]
fn another_user_needs_the_secret_or_both_sides_insecure() -> Result<Completion, Failed> {
    use std::io::{BufRead, BufReader};
    use std::process::{Command, Stdio};

    let becomes_stranger = || rustix::thread::set_thread_uid(rustix::thread::Uid::from_raw(54321));
    if std::thread::spawn(becomes_stranger).join().unwrap().is_err() {
        return Ok(Completion::ignored_with("only root can be another user"));
    }
    let pairs = [
        ("plain", "plain"),
        ("plain", "insecure"),
        ("insecure", "plain"),
        ("insecure", "insecure"),
        ("secret", "secret"),
    ];
    for (ours, theirs) in pairs {
        let (listener, is_admitted) = (listen(&options_of(ours), "127.0.0.1:0"), ours == theirs && ours != "plain");
        let mut command = Command::new(std::env::current_exe()?);
        command.args(["stranger", theirs, &listener.local_addr().to_string()]);
        let mut stranger = command.stdin(Stdio::piped()).stdout(Stdio::piped()).spawn()?;
        let line = BufReader::new(stranger.stdout.take().unwrap()).lines().next().unwrap()?;
        let (address, was_admitted) = line.split_once(' ').unwrap();
        assert_eq!(was_admitted, is_admitted.to_string(), "{theirs} calling {ours}");
        let outcome = Agent::new(options_of(ours))?.connect(address).wait().map(drop);
        if is_admitted {
            outcome?
        } else {
            is_refused(outcome)
        }
        assert!(stranger.wait()?.success());
    }
    Ok(Completion::Completed)
}

macro_rules! trial {
    ($test:ident) => {
        Trial::test(stringify!($test), || {
            $test();
            Ok(())
        })
    };
}

fn main() -> ExitCode {
    // SAFETY: no other thread has started.
    unsafe { std::env::remove_var("UDAPL_SECRET") };
    #[cfg(target_os = "linux")]
    if let [_, role, kind, address] = &Vec::from_iter(std::env::args())[..]
        && role == "stranger"
    {
        return be_stranger(kind, address);
    }
    let trials = vec![
        trial!(the_same_user_needs_no_setting_whatever_carries_the_data),
        trial!(a_secret_on_one_side_keeps_out_even_the_same_user),
        trial!(an_empty_secret_or_one_beside_insecure_is_an_error),
        #[cfg(target_os = "linux")]
        Trial::ignorable_test(
            "another_user_needs_the_secret_or_both_sides_insecure",
            another_user_needs_the_secret_or_both_sides_insecure,
        ),
    ];
    libtest_mimic::run(&Arguments::from_args(), trials).exit_code()
}
