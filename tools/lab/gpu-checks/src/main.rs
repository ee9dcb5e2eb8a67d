//! Checks bulk transfers of a GPU's memory, on whichever `libcuda.so.1` is found. It takes the options of `cargo test`.
//!
//! Under a card profile it checks RDMA. Otherwise it checks shm, tcp and an agent's own loans, and RDMA if a real GPU's host has
//! a card. A case that needs the stand-in's controls is ignored on a real driver.

mod aborts;
mod direct;
mod moving;
mod program;
mod rig;
mod waits;

use libtest_mimic::{Arguments, Trial};
use rig::{Rig, Route};
use udapl::bulk::{Agent, Options, Transport};

/// One check, which runs on each route.
pub struct Case {
    name: &'static str,
    check: fn(&Rig),
    needs_stand_in: bool,
}

/// Lists cases, of which those after the semicolon need the stand-in.
#[macro_export]
macro_rules! cases {
    ($($any:ident),*; $($controlled:ident),* $(,)?) => {
        pub const CASES: &[$crate::Case] = &[
            $($crate::Case { name: stringify!($any), check: $any, needs_stand_in: false },)*
            $($crate::Case { name: stringify!($controlled), check: $controlled, needs_stand_in: true },)*
        ];
    };
}

fn main() {
    rig::keep_warnings();
    let has_profile = std::env::var_os("UDAPL_CARD").is_some();
    let has_card = Agent::new(Options::default().transports([Transport::Rdma])).is_ok();
    let rdma = Route::By(Transport::Rdma);
    let mut routes = vec![Route::By(Transport::Shm), Route::By(Transport::Tcp), Route::ToSelf];
    if has_profile {
        routes = vec![rdma];
    } else if has_card && !program::has_stand_in() {
        routes.push(rdma);
    }
    let mut groups = vec![("moving", moving::CASES), ("waits", waits::CASES), ("aborts", aborts::CASES)];
    groups.extend(has_profile.then_some(("gpudirect", direct::CASES)));
    let cases: Vec<_> = groups.iter().flat_map(|(group, cases)| cases.iter().map(move |case| (*group, case))).collect();
    let trial = |route: Route, (group, case): (&str, &'static Case)| {
        let check = move || {
            (case.check)(&Rig::new(route));
            Ok(())
        };
        Trial::test(format!("{route}::{group}::{}", case.name), check)
            .with_kind(if case.needs_stand_in { "needs the stand-in" } else { "" })
            .with_ignored_flag(case.needs_stand_in && !program::has_stand_in())
    };
    let trials = routes.iter().flat_map(|route| cases.iter().map(|case| trial(*route, *case)));
    // Some cases hold a whole GPU still.
    let arguments = Arguments { test_threads: Some(1), ..Arguments::from_args() };
    libtest_mimic::run(&arguments, trials.collect()).exit();
}
