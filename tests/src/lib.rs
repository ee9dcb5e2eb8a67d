//! The conformance kit for DAT providers.
