//! The word that says what a slot holds, and how many calls are using that.

#[cfg(not(test))]
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::{AcqRel, Acquire, Relaxed, Release};

#[cfg(test)]
use weak_memory::AtomicU64;

const PIN: u64 = 1 << u8::BITS;
/// It is 0 so that the end of a pin needs only the flags of its subtraction.
const RETIRED: u8 = 0;
const VACANT: u8 = 1;
/// The tags from this one up are those of live objects.
pub const FIRST_KIND: u8 = 2;

/// A tag in its low byte, and the number of pins above that.
#[repr(transparent)]
pub struct State(AtomicU64);

impl State {
    pub fn vacant() -> Self {
        Self(AtomicU64::new(VACANT.into()))
    }

    /// Gives a vacant slot, whose content has been written, its tag and a pin.
    pub fn publish(&self, tag: u8) {
        self.0.fetch_add(PIN + u64::from(tag - VACANT), Release);
    }

    /// Returns the tag.
    #[inline(always)]
    pub fn pin(&self) -> u8 {
        self.0.fetch_add(PIN, Acquire) as u8
    }

    /// Returns whether that was the last pin of a retired slot, which the caller then tries to vacate.
    #[inline(always)]
    pub fn unpin(&self) -> bool {
        self.0.fetch_sub(PIN, Release) == PIN + u64::from(RETIRED)
    }

    /// Returns whether it was live.
    pub fn retire(&self) -> bool {
        let retired = |state: u64| (state as u8 >= FIRST_KIND).then_some(state - state % PIN + u64::from(RETIRED));
        self.0.fetch_update(AcqRel, Acquire, retired).is_ok()
    }

    /// Returns whether the content is now the caller's. It is not if a stale handle has pinned the slot meanwhile, and the
    /// end of that pin then comes here too.
    pub fn vacate(&self) -> bool {
        self.0.compare_exchange(RETIRED.into(), VACANT.into(), Acquire, Relaxed).is_ok()
    }
}

#[cfg(test)]
mod loom_models {
    use std::sync::Arc;

    use weak_memory::{PlainBytes, model, spawn};

    use super::*;

    /// Returns whether it dropped the content.
    fn end_call(state: &State, content: &PlainBytes) -> bool {
        (state.unpin() && state.vacate()).then(|| content.write()).is_some()
    }

    #[test]
    fn a_call_that_races_a_creation_and_a_free_sees_the_whole_object_and_one_of_them_drops_it() {
        model(|| {
            let (state, content) = (Arc::new(State::vacant()), PlainBytes::default());
            let (stale, its_content) = (state.clone(), content.clone());
            let call = spawn(move || {
                if stale.pin() == FIRST_KIND {
                    its_content.read();
                }
                end_call(&stale, &its_content)
            });
            content.write();
            state.publish(FIRST_KIND);
            assert!(state.retire());
            content.read();
            assert_ne!(end_call(&state, &content), call.join().unwrap());
        });
    }
}
