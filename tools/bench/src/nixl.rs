//! One program on NIXL's Python interface, run on NIXL and under `udapl-nixl`.

use crate::comparison::Target::AtLeastAsFast;
use crate::comparison::{Planned, Role};
use crate::plan::size_name;
use crate::programs::Programs;

/// A request's layers, its pages in each and their size, and its target on one host.
type Request = (usize, usize, usize, f64);

const REQUESTS: [Request; 4] =
    [(1, 1, 4 << 10, 1.5), (60, 4, 4 << 10, 2.0), (60, 256, 4 << 10, 2.0), (4, 16, 1 << 20, 1.2)];
const TARGET_ON_TCP: f64 = 2.0;
const RUN_MILLISECONDS: usize = 400;

pub fn plan(programs: &Programs) -> Vec<Planned<'_>> {
    let mut plan = Vec::new();
    for (path, place) in [("any", "one host"), ("tcp", "tcp")] {
        for (layers, pages, page, on_one_host) in REQUESTS {
            for operation in ["READ", "WRITE"] {
                // The owner of the pages leaves the work to its library's thread, or polls.
                let run = |library: &'static str, owner: &'static str| {
                    move || {
                        let arguments: [&dyn ToString; 7] =
                            [&library, &path, &owner, &operation, &layers, &pages, &page];
                        programs.python("nixl_requests", &arguments, RUN_MILLISECONDS)
                    }
                };
                let work = format!("{} {layers} × {pages} × {}", operation.to_lowercase(), size_name(page));
                let target = AtLeastAsFast(if path == "tcp" { TARGET_ON_TCP } else { on_one_host });
                plan.push(
                    Planned::new(format!("NIXL's interface on {place}, {work}"), "µs")
                        .with("udapl-nixl", Role::ours(target), run("udapl", "sleeps"))
                        .with("NIXL", Role::PEER, run("nixl", "sleeps"))
                        .with("NIXL, its owner polling", Role::PEER, run("nixl", "polls")),
                );
            }
        }
    }
    plan
}
