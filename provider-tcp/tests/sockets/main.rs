//! What only TCP has: addresses and ports, and the wire as a peer with a raw socket sees it.

mod addresses;
mod endings;
mod nonsense;
mod progress;
mod rig;
mod stalling;
