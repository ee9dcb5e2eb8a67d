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

/// Linux keeps a user for each thread, and the threads that an agent starts inherit it.
#[cfg(target_os = "linux")]
fn try_as_stranger<T: Send>(work: impl FnOnce() -> T + Send) -> rustix::io::Result<T> {
    let run = || rustix::thread::set_thread_uid(rustix::thread::Uid::from_raw(54321)).map(|()| work());
    std::thread::scope(|scope| scope.spawn(run).join().unwrap())
}

#[cfg(target_os = "linux")]
fn another_user_needs_the_secret_or_both_sides_insecure() -> Result<Completion, Failed> {
    fn as_stranger<T: Send>(work: impl FnOnce() -> T + Send) -> T {
        try_as_stranger(work).unwrap()
    }
    if try_as_stranger(|| ()).is_err() {
        return Ok(Completion::ignored_with("only root can be another user"));
    }
    let plain = Options::default().transports([Transport::Tcp]);
    let (insecure, secret) = (plain.clone().insecure(true), plain.clone().secret("s"));
    let outcomes = |ours: &Options, theirs: &Options| {
        let (our_listener, their_listener) =
            (listen(ours, "127.0.0.1:0"), as_stranger(|| listen(theirs, "127.0.0.1:0")));
        [as_stranger(|| connect(theirs, &our_listener)), connect(ours, &their_listener)]
    };
    for (ours, theirs) in [(&plain, &plain), (&plain, &insecure), (&insecure, &plain)] {
        outcomes(ours, theirs).into_iter().for_each(is_refused);
    }
    for both in [&insecure, &secret] {
        outcomes(both, both).into_iter().for_each(Result::unwrap);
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
