//! What `udapl.nixl` needs beside [`udapl::bulk`]: memory that is named by its address, and peers that are named by theirs.
//!
//! NIXL's clients spin on their calls with the GIL held, so nothing here waits for a Python thread. A lock may be held while
//! the GIL is given up, but is always released before that is taken again.

mod address_map;
mod agent;
mod arguments;
mod batch;
mod calls;
mod error;
mod link;
mod list;
mod regions;
mod remote;
mod request;

pub use agent::{NixlAgent, close_nixl_agents, host_addresses};
pub use calls::NixlCalls;
pub use list::NixlList;
pub use request::NixlRequest;
