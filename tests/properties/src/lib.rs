//! What the property tests of tflatch's formats share: a seeded runner, inputs, and a measure of memory.
//!
//! `PROPTEST_CASES` sets the number of cases for each property, and `PROPTEST_RNG_SEED` the seed.
//! A test program that uses this crate gets an allocator that counts.

mod choices;
mod damage;
pub mod json;

use std::cell::Cell;

use proptest::collection::vec;
use proptest::prelude::*;
use proptest::sample::select;
use proptest::test_runner::{Config, RngSeed, TestRunner};

pub use choices::{Choices, choices};
pub use damage::damaged;

fn variable<T: std::str::FromStr>(name: &str) -> Option<T> {
    let text = std::env::var(name).ok()?;
    Some(text.parse().unwrap_or_else(|_| panic!("{name} must be a whole number")))
}

/// Runs `property` on `cases` inputs. If it panics, reports the seed and the smallest input found.
#[track_caller]
pub fn check<S: Strategy>(cases: u32, inputs: S, property: impl Fn(S::Value)) {
    let seed = variable("PROPTEST_RNG_SEED").unwrap_or(1);
    let mut runner = TestRunner::new(Config {
        cases: variable("PROPTEST_CASES").unwrap_or(cases),
        rng_seed: RngSeed::Fixed(seed),
        failure_persistence: None,
        ..Config::default()
    });
    let outcome = runner.run(&inputs, |input| {
        property(input);
        Ok(())
    });
    if let Err(failure) = outcome {
        panic!("with PROPTEST_RNG_SEED={seed}: {failure}");
    }
}

/// Like [`check`], for a property that tells whether its input was accepted. It also fails if all
/// inputs were, or none, since half of the property would then be untested.
#[track_caller]
pub fn check_both_ways<S: Strategy>(cases: u32, inputs: S, accepts: impl Fn(S::Value) -> bool) {
    let counts = [Cell::new(0_u64), Cell::new(0)];
    check(cases, inputs, |input| counts[usize::from(accepts(input))].update(|count| count + 1));
    let [refused, accepted] = counts.map(Cell::into_inner);
    assert!(refused > 0 && accepted > 0, "{accepted} inputs were accepted and {refused} refused");
}

/// Runs `work`, and fails if it ever has more than `limit` bytes allocated on this thread.
#[track_caller]
pub fn within_memory<T>(limit: usize, work: impl FnOnce() -> T) -> T {
    let mut result = None;
    let peak = allocation_counter::measure(|| result = Some(work())).bytes_max;
    assert!(peak <= limit as u64, "it took {peak} bytes, and may take {limit}");
    result.expect("the work has run")
}

/// Short text, rich in the characters that some format treats specially.
pub fn text() -> impl Strategy<Value = String> + Clone {
    const SPECIAL: &str = "\0\u{8}\t\n\u{c}\r\u{1b}\u{7f}\u{85} \"'`\\/<>&$%{}[]()#*=,;-\u{2028}\u{2029}\
        \u{feff}é😀";
    let special = select(SPECIAL.chars().collect::<Vec<_>>());
    let character =
        prop_oneof![3 => special, 2 => proptest::char::range('a', 'z'), 1 => any::<char>()];
    vec(character, 0..8).prop_map(String::from_iter)
}
