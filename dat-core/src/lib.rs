//! The DAT object model: provider traits, shared event logic and the safe API.
