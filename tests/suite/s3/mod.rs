//! What is particular to S3 and DynamoDB.

pub mod faults;
mod mechanisms;

use libtest_mimic::Trial;

pub fn trials() -> Vec<Trial> {
    [faults::cases(), mechanisms::cases()].into_iter().flat_map(crate::once).collect()
}
