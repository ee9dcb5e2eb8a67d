//! The queue that the data path keeps its work in.

use std::fmt;
use std::mem::MaybeUninit;
use std::ops::{Index, IndexMut};

/// A first-in, first-out queue that grows as needed.
///
/// An operation passes through four queues. `VecDeque` finds a place with branches and fills it from a copy;
/// this finds it with a mask and builds the value there.
pub struct Fifo<T> {
    /// A power of two of them, or none. Those that the numbers from `head` to `tail` name are initialised.
    places: Box<[MaybeUninit<T>]>,
    /// One less than the number of places.
    mask: usize,
    /// How many values have ever left and come, modulo the word's range.
    head: usize,
    tail: usize,
}

impl<T> Default for Fifo<T> {
    fn default() -> Self {
        Self { places: Box::default(), mask: 0, head: 0, tail: 0 }
    }
}

impl<T> Fifo<T> {
    /// The number of values.
    #[inline(always)]
    pub fn len(&self) -> usize {
        self.tail.wrapping_sub(self.head)
    }

    /// Whether there are none.
    #[inline(always)]
    pub fn is_empty(&self) -> bool {
        self.head == self.tail
    }

    #[inline(always)]
    fn capacity(&self) -> usize {
        self.places.len()
    }

    /// How many values came before the one at `index`.
    #[inline(always)]
    pub(crate) fn number(&self, index: usize) -> usize {
        self.head.wrapping_add(index)
    }

    /// In bounds whenever there is any place.
    #[inline(always)]
    fn place(&self, index: usize) -> usize {
        self.number(index) & self.mask
    }

    /// The oldest value.
    #[inline(always)]
    pub fn front(&self) -> Option<&T> {
        (!self.is_empty()).then(|| &self[0])
    }

    /// The newest value.
    #[inline(always)]
    pub fn back(&self) -> Option<&T> {
        Some(&self[self.len().checked_sub(1)?])
    }

    /// The values, oldest first.
    pub fn iter(&self) -> impl Iterator<Item = &T> {
        (0..self.len()).map(|index| &self[index])
    }

    /// Adds a value.
    #[inline(always)]
    pub fn push_back(&mut self, value: T) {
        if self.len() == self.capacity() {
            self.grow();
        }
        let tail = self.tail;
        // SAFETY: there is a free place, so the index is in bounds.
        unsafe { self.places.get_unchecked_mut(tail & self.mask) }.write(value);
        self.tail = tail.wrapping_add(1);
    }

    /// Adds a value before the oldest.
    pub fn push_front(&mut self, value: T) {
        if self.len() == self.capacity() {
            self.grow();
        }
        self.head = self.head.wrapping_sub(1);
        self.places[self.head & self.mask].write(value);
    }

    /// Removes the oldest value.
    #[inline(always)]
    pub fn pop_front(&mut self) -> Option<T> {
        if self.is_empty() {
            return None;
        }
        let place = self.place(0);
        self.head = self.head.wrapping_add(1);
        // SAFETY: the place held the oldest value, and no longer counts as initialised.
        Some(unsafe { self.places.get_unchecked(place).assume_init_read() })
    }

    pub(crate) fn pop_back(&mut self) -> Option<T> {
        let place = self.place(self.len().checked_sub(1)?);
        self.tail = self.tail.wrapping_sub(1);
        // SAFETY: the place held the newest value, and no longer counts as initialised.
        Some(unsafe { self.places[place].assume_init_read() })
    }

    /// It cannot unwind, so the value that is being added need not be built where it could be dropped, and then copied.
    #[cold]
    extern "C" fn grow(&mut self) {
        let (capacity, head) = ((2 * self.len()).max(4), self.head);
        let mut larger = Self { places: Box::new_uninit_slice(capacity), mask: capacity - 1, head, tail: head };
        while let Some(value) = self.pop_front() {
            larger.push_back(value);
        }
        *self = larger;
    }
}

impl<T> Index<usize> for Fifo<T> {
    type Output = T;

    #[inline(always)]
    fn index(&self, index: usize) -> &T {
        assert!(index < self.len());
        // SAFETY: the index names one of the initialised places.
        unsafe { self.places.get_unchecked(self.place(index)).assume_init_ref() }
    }
}

impl<T> IndexMut<usize> for Fifo<T> {
    #[inline(always)]
    fn index_mut(&mut self, index: usize) -> &mut T {
        assert!(index < self.len());
        let place = self.place(index);
        // SAFETY: the index names one of the initialised places.
        unsafe { self.places.get_unchecked_mut(place).assume_init_mut() }
    }
}

impl<T> Drop for Fifo<T> {
    fn drop(&mut self) {
        while self.pop_front().is_some() {}
    }
}

impl<T: fmt::Debug> fmt::Debug for Fifo<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_list().entries(self.iter()).finish()
    }
}

#[cfg(test)]
mod tests {
    use std::collections::VecDeque;
    use std::rc::Rc;

    use super::Fifo;

    #[test]
    fn it_agrees_with_the_standard_queue_as_it_wraps_and_grows_and_drops_each_value_once() {
        let (mut ours, mut theirs, counted) = (Fifo::default(), VecDeque::new(), Rc::new(()));
        for step in 0..2000u32 {
            let choice = step.wrapping_mul(2_654_435_761) >> 29;
            if choice == 0 {
                ours.push_front((step, counted.clone()));
                theirs.push_front(step);
            } else if choice < 5 {
                ours.push_back((step, counted.clone()));
                theirs.push_back(step);
            } else {
                assert_eq!(ours.pop_front().map(|(value, _)| value), theirs.pop_front());
            }
            assert!(ours.iter().map(|(value, _)| value).eq(&theirs));
        }
        assert!(ours.len() > 100 && Rc::strong_count(&counted) == ours.len() + 1);
        drop(ours);
        assert_eq!(Rc::strong_count(&counted), 1);
    }
}
