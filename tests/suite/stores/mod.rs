//! What every cloud's adapter must make of a store that lies, fails or answers oddly.

mod answers;
mod large;
mod lies;
pub mod relay;

use libtest_mimic::Trial;

use self::relay::Cloud;
use crate::Case;

pub fn trials() -> Vec<Trial> {
    [answers::trials(), large::trials(), lies::trials()].into_iter().flatten().collect()
}

pub fn on(clouds: &[Cloud], cases: Vec<Case<Cloud>>) -> Vec<Trial> {
    let mut trials = Vec::new();
    for Case { name, run } in cases {
        let trial = |&cloud: &Cloud| crate::trial(&[name, cloud.name()], move || run(cloud));
        trials.extend(clouds.iter().map(trial));
    }
    trials
}
