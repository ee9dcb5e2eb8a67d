//! The checks that the fuzz targets share with the seeded property tests.

#[path = "../../cm/tests/protocols/fixtures.rs"]
mod fixtures;
#[path = "../../cm/tests/protocols/hostile.rs"]
pub mod hostile;
