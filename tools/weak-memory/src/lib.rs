//! Stands in for `std::sync::atomic` in unit tests, so that loom can run the real code of a lock-free protocol.
//!
//! loom's own atomics cannot lie in shared memory. These have the standard layout, and outside a [`model`] are the standard
//! ones. Inside, each address is given one of loom's, which holds the difference from the value in memory.

use std::cell::RefCell;
use std::collections::{HashMap, HashSet};
use std::rc::Rc;
pub use std::sync::atomic::Ordering;
use std::sync::atomic::Ordering::{Relaxed, SeqCst};

pub use loom::thread::JoinHandle;
use loom::thread::ThreadId;

/// The addresses that one model can use. They are made at its start, so that no thread's access races with that.
const WORDS: usize = 64;

#[derive(Default)]
struct Model {
    unused: Vec<Rc<loom::sync::atomic::AtomicU64>>,
    by_address: HashMap<usize, Rc<loom::sync::atomic::AtomicU64>>,
    /// The threads with a `SeqCst` store that no `SeqCst` load has followed.
    storing: HashSet<ThreadId>,
}

thread_local! {
    /// All of a model's threads run on the test's.
    static MODEL: RefCell<Option<Model>> = const { RefCell::new(None) };
}

/// Runs `body` under every order of its threads' accesses that the memory model allows. The atomics that it uses must not
/// move or be freed until it ends.
pub fn model(body: fn()) {
    let mut builder = loom::model::Builder::new();
    builder.max_branches = 10_000;
    builder.check(move || {
        let unused = (0..WORDS).map(|_| Rc::default()).collect();
        MODEL.set(Some(Model { unused, ..Model::default() }));
        spawn(body).join().unwrap();
        MODEL.take();
    });
}

/// Starts one of a model's threads.
pub fn spawn<T: Send + 'static>(body: impl FnOnce() -> T + Send + 'static) -> JoinHandle<T> {
    loom::thread::Builder::new().stack_size(1 << 16).spawn(body).unwrap()
}

/// Stands for bytes that are copied with no atomics. loom fails a model in which a write is not ordered with another access.
#[derive(Clone, Default)]
pub struct PlainBytes(std::sync::Arc<Tracked>);

#[derive(Default)]
struct Tracked(loom::cell::UnsafeCell<()>);

// SAFETY: it holds no data, and a model's threads are one thread.
unsafe impl Sync for Tracked {}

impl PlainBytes {
    /// Notes a read.
    pub fn read(&self) {
        self.0.0.with(|_| ());
    }

    /// Notes a write.
    pub fn write(&self) {
        self.0.0.with_mut(|_| ());
    }
}

/// The standard one's counterpart.
pub fn fence(order: Ordering) {
    if MODEL.with_borrow(Option::is_some) { loom::sync::atomic::fence(order) } else { std::sync::atomic::fence(order) }
}

/// The word of the running model for one access, with the orders of its load and its store.
///
/// loom takes `SeqCst` accesses for acquire and release. As on Arm, a fence makes such a load wait for such a store.
fn modelled<T>(at: &T, load: Ordering, store: Ordering) -> Option<Rc<loom::sync::atomic::AtomicU64>> {
    let (word, waits) = MODEL.with_borrow_mut(|model| {
        let (Model { unused, by_address, storing }, address) = (model.as_mut()?, std::ptr::from_ref(at).addr());
        let thread = loom::thread::current().id();
        let waits = load == SeqCst && storing.remove(&thread);
        storing.extend((store == SeqCst).then_some(thread));
        let word = by_address.entry(address).or_insert_with(|| unused.pop().expect("fewer than `WORDS` addresses"));
        Some((word.clone(), waits))
    })?;
    if waits {
        fence(SeqCst);
    }
    Some(word)
}

macro_rules! atomic {
    ($name:ident, $value:ty) => {
        /// The standard one's counterpart.
        #[derive(Default)]
        #[repr(transparent)]
        pub struct $name(std::sync::atomic::$name);

        #[allow(missing_docs, clippy::unnecessary_cast, reason = "they are the standard methods, for each width")]
        impl $name {
            pub const fn new(value: $value) -> Self {
                Self(std::sync::atomic::$name::new(value))
            }

            fn encode(&self, value: $value) -> u64 {
                (value as u64).wrapping_sub(self.0.load(Relaxed) as u64)
            }

            fn decode(&self, word: u64) -> $value {
                word.wrapping_add(self.0.load(Relaxed) as u64) as $value
            }

            pub fn load(&self, order: Ordering) -> $value {
                modelled(self, order, Relaxed).map_or_else(|| self.0.load(order), |word| self.decode(word.load(order)))
            }

            pub fn store(&self, value: $value, order: Ordering) {
                match modelled(self, Relaxed, order) {
                    Some(word) => word.store(self.encode(value), order),
                    None => self.0.store(value, order),
                }
            }

            pub fn swap(&self, value: $value, order: Ordering) -> $value {
                match modelled(self, order, order) {
                    Some(word) => self.decode(word.swap(self.encode(value), order)),
                    None => self.0.swap(value, order),
                }
            }

            pub fn fetch_add(&self, value: $value, order: Ordering) -> $value {
                match modelled(self, order, order) {
                    Some(word) => self.decode(word.fetch_add(value as u64, order)),
                    None => self.0.fetch_add(value, order),
                }
            }

            pub fn fetch_sub(&self, value: $value, order: Ordering) -> $value {
                match modelled(self, order, order) {
                    Some(word) => self.decode(word.fetch_sub(value as u64, order)),
                    None => self.0.fetch_sub(value, order),
                }
            }

            pub fn compare_exchange(
                &self,
                old: $value,
                new: $value,
                success: Ordering,
                failure: Ordering,
            ) -> Result<$value, $value> {
                let Some(word) = modelled(self, success, success) else {
                    return self.0.compare_exchange(old, new, success, failure);
                };
                let found = word.compare_exchange(self.encode(old), self.encode(new), success, failure);
                found.map(|word| self.decode(word)).map_err(|word| self.decode(word))
            }

            pub fn fetch_update(
                &self,
                success: Ordering,
                failure: Ordering,
                mut update: impl FnMut($value) -> Option<$value>,
            ) -> Result<$value, $value> {
                let mut old = self.load(failure);
                loop {
                    match self.compare_exchange(old, update(old).ok_or(old)?, success, failure) {
                        Ok(old) => return Ok(old),
                        Err(found) => old = found,
                    }
                }
            }
        }
    };
}

atomic!(AtomicU32, u32);
atomic!(AtomicU64, u64);
atomic!(AtomicUsize, usize);

#[cfg(test)]
mod tests {
    use std::sync::Arc;

    use super::Ordering::{Acquire, Release};
    use super::*;

    fn one_sees_the_other(store: Ordering, load: Ordering) {
        let flags = Arc::new([5, 5].map(AtomicU32::new));
        let sides = [0, 1].map(|own| {
            let flags = flags.clone();
            spawn(move || {
                flags[own].store(6, store);
                flags[1 - own].load(load)
            })
        });
        assert!(sides.map(|side| side.join().unwrap()).contains(&6), "neither saw the other");
    }

    #[test]
    fn a_load_waits_for_a_store_if_both_are_seq_cst() {
        model(|| one_sees_the_other(SeqCst, SeqCst));
    }

    #[test]
    #[should_panic(expected = "neither saw")]
    fn a_weaker_load_does_not() {
        model(|| one_sees_the_other(SeqCst, Acquire));
    }

    #[test]
    #[should_panic(expected = "neither saw")]
    fn a_weaker_store_is_not_waited_for() {
        model(|| one_sees_the_other(Release, SeqCst));
    }
}
