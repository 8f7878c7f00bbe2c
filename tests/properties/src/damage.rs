//! Valid inputs with a few faults, which reach further into a parser than random bytes do.

use proptest::collection::vec;
use proptest::prelude::*;
use proptest::sample::{Index, select};

#[derive(Clone, Debug)]
enum Edit {
    Overwrite(u8),
    Insert(&'static [u8]),
    Delete(usize),
    Repeat(usize),
    Truncate,
}

/// One of `samples` after one to three edits, which may insert `fragments` of the format's syntax.
pub fn damaged(
    samples: Vec<Vec<u8>>,
    fragments: &'static [&'static [u8]],
) -> impl Strategy<Value = Vec<u8>> {
    let edit = prop_oneof![
        3 => any::<u8>().prop_map(Edit::Overwrite),
        4 => select(fragments).prop_map(Edit::Insert),
        2 => (1..16_usize).prop_map(Edit::Delete),
        2 => (1..64_usize).prop_map(Edit::Repeat),
        1 => Just(Edit::Truncate),
    ];
    (select(samples), vec((any::<Index>(), edit), 1..4)).prop_map(|(mut bytes, edits)| {
        for (place, edit) in edits {
            let (head, tail) = bytes.split_at(place.index(bytes.len() + 1));
            let split = |length: usize| tail.split_at(length.min(tail.len()));
            bytes = match edit {
                Edit::Overwrite(byte) => [head, &[byte], split(1).1].concat(),
                Edit::Insert(fragment) => [head, fragment, tail].concat(),
                Edit::Delete(length) => [head, split(length).1].concat(),
                Edit::Repeat(length) => [head, split(length).0, tail].concat(),
                Edit::Truncate => head.to_vec(),
            };
        }
        bytes
    })
}
