//! Windows does not let a file shrink while it is mapped, so any registered bytes are ordinary.

use std::ops::Range;

use crate::Result;

pub(super) struct ProgramMapping;

impl ProgramMapping {
    pub unsafe fn find(_bytes: Range<usize>) -> Option<Self> {
        None
    }

    pub fn for_transfers(&self, address: usize) -> usize {
        address
    }

    pub fn check(&self, _is_suspect: bool) -> Result<()> {
        Ok(())
    }

    pub fn discard_replacements(&self) {}
}
