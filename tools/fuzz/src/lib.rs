//! The checks that the fuzz targets share with the seeded property tests.

#[path = "../../../transport/cm-protocol/tests/protocols/fixtures.rs"]
mod fixtures;
#[path = "../../../transport/cm-protocol/tests/protocols/hostile.rs"]
pub mod hostile;
