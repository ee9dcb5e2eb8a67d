//! Moves a program's own memory in batches, over every path to a peer, with a safe abort.
//!
//! An [`Agent`] registers [`Memory`] and connects to [`Peer`]s. One side [lends](Memory::lend) a range and passes on its
//! [`Descriptor`]. The other [runs](Peer::run) [`Batch`]es against that. Every call that waits is a future with a
//! blocking form, `wait`.
//!
//! ```text
//! let loan = cache.lend(.., Access::REMOTE_READ)?;                // the owner
//! peer.notify(&loan.descriptor().to_bytes()).await?;
//!
//! let batch = Batch::read(&pages, &descriptor, spans)?;           // its peer
//! peer.run(&batch.timeout(Duration::from_secs(1))).await?;
//! ```
//!
//! A [`BatchBuilder`] gathers spans of many memories in one batch, and [`Peer::lend`] lends a few pages for one request.
//!
//! [`Agent::register_gpu`] takes a GPU's memory, and [`Batch::after`] waits for its kernels.
//!
//! An agent admits only the same user on the same host, unless it has a [secret](Options::secret). The data is not
//! encrypted.

mod agent;
mod backlog;
mod batch;
mod call;
mod copies;
mod counters;
mod device;
mod doubts;
mod error;
mod gpu_waits;
mod ids;
mod inbox;
mod listener;
mod memory;
mod options;
mod peer;
mod session;
mod spin;
mod waiters;
mod workers;

pub use agent::Agent;
pub use batch::{Batch, BatchBuilder, Span, Strided};
pub use call::Call;
pub use connect::Transport;
pub use counters::{Counters, Path, PathState};
pub use error::{Error, ErrorKind};
pub use inbox::Notification;
pub use listener::Listener;
pub use memory::{CardAccess, Descriptor, Loan, Memory, Slice, SliceMut};
pub use options::Options;
pub use peer::{PageLoan, Peer, Transfer};
#[doc(hidden)]
pub use spin::Spin;

type Result<T, E = Error> = std::result::Result<T, E>;
