//! `udapl._native`: [`udapl::bulk`] as Python objects, for the package in `api/python/udapl`.
//!
//! No thread of the library ever takes the GIL, since that is not safe while the interpreter exits. They reach Python
//! through file descriptors alone, and PyO3 leaves the references that they drop for a Python thread to release.

mod batch;
mod borrowed;
mod call;
mod dlpack;
mod error;
mod logging;
mod memory;
mod peers;

#[pyo3::pymodule(name = "_native")]
mod native {
    #[pymodule_export]
    use crate::{
        batch::{Batch, descriptor_size},
        call::{Call, Wakeups},
        logging::{log_to, take_lost_records},
        memory::{Loan, Memory},
        peers::{Agent, Listener, Peer},
    };

    #[pymodule_export]
    const VERSION: &str = env!("CARGO_PKG_VERSION");
    #[pymodule_export]
    const MAX_SPANS: usize = udapl::bulk::Batch::MAX_SPANS;
}
