//! What the conformance kit cannot know about openib and ucm: their addresses, and their messages on a real device.
//!
//! ```text
//! cm-checks [FILTER]                       the cases, on a guest of the lab
//! cm-checks listen ADAPTER COUNT FILE      creates the file once it listens, and accepts that many connections
//! cm-checks connect ADAPTER ADDRESS COUNT  makes them one after another, and prints how long they took
//! ```

mod addresses;
mod datagrams;
mod series;
mod side;
mod sockets;

use std::process::ExitCode;

use libtest_mimic::{Arguments, Trial};

type Outcome<T = ()> = Result<T, Box<dyn std::error::Error>>;

macro_rules! cases {
    ($($case:path),* $(,)?) => {
        vec![$(Trial::test(stringify!($case), || Ok($case()?))),*]
    };
}

fn main() -> Outcome<ExitCode> {
    let arguments: Vec<String> = std::env::args().skip(1).collect();
    match arguments.iter().map(String::as_str).collect::<Vec<_>>()[..] {
        ["listen", adapter, count, flag] => series::listen(adapter, count.parse()?, flag)?,
        ["connect", adapter, address, count] => series::connect(adapter, address.parse()?, count.parse()?)?,
        _ => {
            let cases = cases![
                sockets::a_peer_that_says_nothing_is_closed,
                addresses::every_kind_of_gid_carries_data,
                addresses::a_gid_that_does_not_exist_is_named,
                addresses::gids_of_two_families_fail_and_say_why,
                addresses::ucm_follows_a_qualifier_to_another_adapter,
                sockets::nonsense_disturbs_nothing,
                sockets::data_before_the_confirmation_establishes_once,
                sockets::a_dead_queue_pair_behind_a_live_socket_breaks,
                datagrams::nonsense_and_forgery_disturb_nothing,
                datagrams::a_peer_without_a_liveness_socket_is_found_dead,
            ];
            return Ok(libtest_mimic::run(&Arguments::from_args(), cases).exit_code());
        }
    }
    Ok(ExitCode::SUCCESS)
}
