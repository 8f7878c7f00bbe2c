//! The wrapper's own behaviour, which does not depend on the backend.

mod arguments;
mod failures;
mod signals;

use libtest_mimic::Trial;

pub fn trials() -> Vec<Trial> {
    [arguments::trials(), failures::trials(), signals::trials()].into_iter().flatten().collect()
}
