//! Decisions for a test that writes its input step by step.

use std::cell::Cell;

use proptest::collection::vec;
use proptest::prelude::*;

/// A tape of decisions that starts again at its end. It shrinks towards the first option of each, so
/// that one should be the plainest.
#[derive(Clone, Debug)]
pub struct Choices {
    tape: Vec<u8>,
    used: Cell<usize>,
}

/// Any [`Choices`].
pub fn choices() -> impl Strategy<Value = Choices> {
    vec(any::<u8>(), 127).prop_map(|tape| Choices { tape, used: Cell::new(0) })
}

impl Choices {
    /// A number below `limit`, and below 256.
    pub fn below(&self, limit: usize) -> usize {
        let position = self.used.replace(self.used.get() + 1);
        usize::from(self.tape[position % self.tape.len()]) % limit
    }

    /// True about once in so many `times`.
    pub fn one_in(&self, times: usize) -> bool {
        self.below(times) == times - 1
    }

    /// One of `options`.
    pub fn pick<T: Clone>(&self, options: &[T]) -> T {
        options[self.below(options.len())].clone()
    }

    /// `items` in some order.
    pub fn shuffled<T>(&self, items: impl IntoIterator<Item = T>) -> Vec<T> {
        let mut shuffled = Vec::new();
        for item in items {
            shuffled.insert(shuffled.len() - self.below(shuffled.len() + 1), item);
        }
        shuffled
    }
}
