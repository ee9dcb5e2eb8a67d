//! Cases for cma that change the host they run on, so they run only in the lab: see `tools/lab/test-cma`.
//!
//! `cma-lab peer` runs on the second guest, and `cma-lab [FILTER]` on the first, where `cma-lab dismiss` ends the peer.

mod cm_queue_pair;
mod faults;
mod guest;
mod opening;
mod rig;
mod transfers;

use libtest_mimic::{Arguments, Trial};

macro_rules! trials {
    ($($module:ident::$case:ident),* $(,)?) => {
        vec![$(Trial::test(concat!(stringify!($module), "::", stringify!($case)), || Ok(run($module::$case)?))),*]
    };
}

/// A case that leaves the device open would block the deletions of later ones for ever, so that ends the program.
fn run(case: fn() -> rig::Outcome) -> rig::Outcome {
    let before = rig::count("fd")?;
    let outcome = case();
    if rig::count("fd")? > before {
        eprintln!("descriptors were left open; the case gave {outcome:?}");
        std::process::exit(1);
    }
    outcome
}

fn main() -> rig::Outcome {
    if std::env::var_os("LAB_OUT").is_none_or(|folder| folder != "/run/out") {
        return Err("this program takes links down and deletes devices; run it with tools/lab/test-cma".into());
    }
    match std::env::args().nth(1).as_deref() {
        Some("peer") => return faults::be_the_peer(),
        Some("dismiss") => return faults::dismiss_the_peer(),
        _ => {}
    }
    let trials = trials![
        opening::each_bad_name_has_its_own_error,
        opening::a_device_without_permission_is_named,
        opening::the_locked_memory_limit_is_named,
        opening::the_descriptor_limit_is_named,
        guest::the_last_close_leaves_no_thread_or_descriptor,
        guest::descriptors_close_on_exec,
        guest::a_forked_child_leaves_its_parent_alone,
        transfers::ipv6_addresses_connect,
        transfers::every_size_around_the_inline_limit_arrives,
        transfers::variables_out_of_range_are_clamped,
        transfers::a_window_can_be_bound_again_and_again,
        faults::an_address_that_nobody_has_is_unreachable,
        faults::a_slow_receiver_is_not_a_dead_one,
        faults::a_silent_peer_breaks_every_kind_of_connection,
        cm_queue_pair::a_message_too_long_is_dropped_alone,
        cm_queue_pair::a_failed_send_does_not_end_it,
        faults::a_link_that_goes_down_wakes_waiters,
        faults::a_deleted_device_wakes_waiters_and_is_released,
    ];
    libtest_mimic::run(&Arguments { test_threads: Some(1), ..Arguments::from_args() }, trials).exit()
}
