//! Whether this process gives back what it has taken.

use super::eventually;
use crate::os::{Holdings, holdings};
use crate::outcome::Outcome;

impl Holdings {
    /// An open adapter may keep memory that it has used, for next time.
    pub fn with_any_mappings(self) -> Self {
        Self { shared_mappings: usize::MAX, ..self }
    }

    /// Waits until the process holds no more than this.
    #[track_caller]
    pub fn are_regained(self) -> Outcome {
        self.are_regained_after(|| {})
    }

    /// The same, calling `tidy` before each look.
    #[track_caller]
    pub fn are_regained_after(self, tidy: impl Fn()) -> Outcome {
        let is_regained = |now: &Self| {
            now.descriptors <= self.descriptors
                && now.threads <= self.threads
                && now.shared_mappings <= self.shared_mappings
        };
        let look = || {
            tidy();
            Ok(is_regained(&holdings()?))
        };
        if eventually("", look).is_err() {
            fail!("the process began with {self:?}, and is left with {:?}", holdings()?);
        }
        Ok(())
    }
}
