//! Many guests in one visit.

use std::ops::Range;

use tflatch_protocol::{Answer, Errand, Style};

use crate::site::{Site, is_granted, lock, unlock};

/// The most that a DynamoDB item holds, less room for its key.
const ITEM_BYTES: usize = 390_000;

/// Readers with ids as long as stock's.
fn readers(numbers: Range<usize>, errand: fn(&str) -> Errand) -> Vec<Errand> {
    numbers.map(|number| errand(&format!("r{number:035}"))).collect()
}

#[test]
fn a_thousand_readers_take_as_many_requests_as_one() {
    let requests = |count| {
        Site::all().map(|mut site| {
            assert!(site.visit(&readers(0..count, lock)).iter().all(is_granted));
            let to_lock = std::mem::take(&mut site.requests);
            assert_eq!(site.visit(&readers(0..count, unlock)), vec![Answer::Released; count]);
            assert!(site.is_free() && site.ledger().is_idle());
            (to_lock, site.requests)
        })
    };
    assert_eq!([requests(1), requests(1000)], [[(7, 8), (9, 11), (8, 10)]; 2]);
}

#[test]
fn a_thousand_readers_fit_beside_all_who_are_remembered() {
    let mut site = Site::new(&[Style::Record; 2]);
    for first in (0..4000).step_by(1000) {
        assert!(site.visit(&readers(first..first + 1000, lock)).iter().all(is_granted));
        site.visit(&readers(first..first + 1000, unlock));
        site.wait(1);
    }
    assert_eq!(site.visit(&readers(1999..2001, unlock)), [Answer::Unknown, Answer::Released]);
}

#[test]
fn only_the_last_to_arrive_are_turned_away_and_the_ledger_fits_its_store() {
    let mut site = Site::new(&[Style::Record; 2]);
    site.grant("w-holder");
    // The second crowd finds the first lapsed, and so to be remembered.
    for first in [0, 2000] {
        let errands = [vec![lock("w-next")], readers(first..first + 2000, lock)].concat();
        let answers = site.visit(&errands).split_off(1);
        let waiters = answers.iter().take_while(|a| matches!(a, Answer::Refused(_))).count();
        assert!(waiters > 1000 && site.ledger().queue.len() == waiters, "{waiters}");
        assert_eq!(answers[waiters..], vec![Answer::Full; 2000 - waiters]);
        assert!((300_000..ITEM_BYTES).contains(&site.ledger().encode().len()));
        site.wait(4);
    }
}
