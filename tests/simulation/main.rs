//! Deterministic simulation: the shipped driver and lock service on virtual time, against a
//! simulated store, network and Terraform.
//!
//! A seed decides a whole run, and the promises are checked on its recorded history.
//!
//! ```sh
//! # The long form. It prints totals.
//! tests/long simulation
//! # One seed, with its plan and history.
//! TFLATCH_SIM_FIRST=42 TFLATCH_SIM_SEEDS=1 cargo test -p tflatch-simulation -- random --nocapture
//! ```

mod adapter;
mod check;
mod clients;
mod costs;
mod history;
mod limits;
mod machine;
mod network;
mod plan;
mod random;
mod remote;
mod scenarios;
mod store;
mod totals;
mod unwrapped;
mod world;

use std::panic::catch_unwind;

use crate::totals::Totals;
use crate::world::Run;

/// Enough to meet every kind of fault.
const QUICK_SEEDS: u64 = 600;
const MAX_FAILURES: usize = 40;

fn setting(name: &str, default: u64) -> u64 {
    let parse = |text: String| text.parse().unwrap_or_else(|_| panic!("{name} is not a number"));
    std::env::var(name).map_or(default, parse)
}

fn seeds() -> u64 {
    setting("TFLATCH_SIM_SEEDS", QUICK_SEEDS)
}

/// How many seeds a named scenario gets: `quick`, and as many again for each 5,000 random seeds.
fn rounds(quick: u64) -> u64 {
    quick * (1 + seeds() / 5000)
}

fn print_history(run: &Run) {
    println!("{:?}, latency {:?}", run.plan.store, run.plan.latency);
    run.plan.clients.iter().enumerate().for_each(|(index, plan)| println!("{index}: {plan:?}"));
    run.history.iter().for_each(|record| println!("{record}"));
}

#[test]
fn random_runs_keep_every_promise() {
    let (first, count) = (setting("TFLATCH_SIM_FIRST", 0), seeds());
    let (mut totals, mut failures) = (Totals::default(), Vec::new());
    for seed in (first..).take(count as usize) {
        let run = catch_unwind(|| world::run(random::plan(seed)));
        let run = run.unwrap_or_else(|_| panic!("seed {seed} panicked"));
        if count == 1 {
            print_history(&run);
        }
        match check::check(&run) {
            Ok(facts) => totals.add(&facts),
            Err(broken) => failures.push(format!("seed {seed}: {broken}")),
        }
        if failures.len() == MAX_FAILURES {
            break;
        }
    }
    println!("{totals}");
    let hint = "Replay one with TFLATCH_SIM_FIRST=SEED TFLATCH_SIM_SEEDS=1.";
    assert!(failures.is_empty(), "{}\n{hint}", failures.join("\n"));
    let missing = totals.missing();
    assert!(count < QUICK_SEEDS || missing.is_empty(), "never happened: {missing:?}");
}

/// In these a plan that did without the lock meets an outage as it leaves, or a stop meets a pause.
#[test]
fn rare_runs_keep_every_promise() {
    for seed in [19360, 23035, 34723, 35512, 36070, 43833, 71238] {
        let broken = check::check(&world::run(random::plan(seed))).err();
        assert_eq!(broken, None, "seed {seed}");
    }
}

#[test]
fn a_seed_decides_the_whole_history() {
    let history = |seed| world::run(random::plan(seed)).history;
    let mut previous = Vec::new();
    for seed in 0..rounds(40) {
        let first = history(seed);
        assert!(first == history(seed), "seed {seed} gave two histories");
        assert!(first != previous, "seed {seed} gave the history of the seed before");
        previous = first;
    }
}

/// In these a replica crashes under several requests, whose order then decides what follows.
#[test]
fn a_seed_decides_the_history_after_a_busy_replicas_crash() {
    for seed in [42359, 78033, 91455] {
        let history = || world::run(random::plan(seed)).history;
        assert!(history() == history(), "seed {seed} gave two histories");
    }
}
