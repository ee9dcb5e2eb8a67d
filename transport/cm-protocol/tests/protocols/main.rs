//! Both protocols, with no I/O and in simulated time.

mod datagram;
mod fixtures;
mod hostile;
mod paths;
mod properties;
mod simulation;
mod socket;
mod vectors;
