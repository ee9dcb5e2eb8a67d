//! `udapl._native`: [`udapl::bulk`] as Python objects, for the package in `api/python/udapl`.
//!
//! A signal's handler can raise between any two bytecodes. So each call that starts, hands over or ends something is one
//! native call from the program's own frame, and so is each step of its asyncio form.
//!
//! No thread of the library ever takes the GIL, since that is not safe while the interpreter exits. They reach Python
//! through futexes and file descriptors alone, and PyO3 leaves the references that they drop for a Python thread to release.
//!
//! No lock is held while the GIL is given up or Python code runs, since a thread that has the GIL may want it.

mod agent;
mod arguments;
mod batch;
mod borrowed;
mod buffer;
mod cuda;
mod descriptor;
mod dlpack;
mod error;
mod exit;
mod group;
mod listener;
mod loan;
mod logging;
mod memories;
mod memory;
mod nixl;
mod package;
mod peer;
mod resource;
mod transfer;
mod waiting;

// Its waits and its closing rely on the GIL for their order.
#[pyo3::pymodule(name = "_native", gil_used = true)]
mod native {
    use pyo3::prelude::*;

    #[pymodule_export]
    use crate::{
        agent::{Agent, close_peers_for_exit},
        arguments::size,
        batch::Batch,
        descriptor::Descriptor,
        error::add_note,
        group::Group,
        listener::Listener,
        loan::Loan,
        logging::{log_to, take_lost_records},
        memories::Memories,
        memory::{Allocation, Memory},
        nixl::{NixlAgent, NixlCalls, NixlList, NixlRequest, close_nixl_agents, host_addresses},
        peer::Peer,
        resource::Resource,
        transfer::Transfer,
        waiting::{Sleeper, Wakeups},
    };

    #[pymodule_export]
    const VERSION: &str = env!("CARGO_PKG_VERSION");
    #[pymodule_export]
    const MAX_SPANS: usize = udapl::bulk::Batch::MAX_SPANS;
    #[pymodule_export]
    const DESCRIPTOR_SIZE: usize = udapl::bulk::Descriptor::ENCODED_LEN;

    #[pymodule_init]
    fn keep_package(this: &Bound<'_, PyModule>) -> PyResult<()> {
        crate::package::get(this.py()).map(drop)
    }
}
