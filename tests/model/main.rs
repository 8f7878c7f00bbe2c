//! Steps the shipped [`tflatch_protocol::Client`] through every interleaving of a few clients and a
//! few faults. `docs/guarantees.md` gives the bounds. Ignored cases are the long form.

mod actor;
mod promises;
mod scenario;
mod search;
mod shape;
mod steps;
mod stock;
mod store;
mod world;

use libtest_mimic::{Arguments, Failed, Trial};

use self::scenario::Role::{ForeignGroup, Reader, Stock, TableReader, Wrapper, Writer};
use self::scenario::{Fault, Scenario};
use self::search::Broken;
use self::store::Kind::{self, BlindDelete, Lease, Record};
use self::world::World;

const STORES: [(&str, &[Kind]); 4] = [
    ("record", &[Record]),
    ("two-records", &[Record, Record]),
    ("lease", &[Lease]),
    ("blind-delete", &[BlindDelete]),
];

fn main() -> std::process::ExitCode {
    let mut trials = Vec::new();
    for (store, locks) in STORES {
        let mut add = |name: &str, scenario| {
            let name = format!("{name}::{store}");
            let is_long = name.starts_with("long");
            trials.push(holds(name, Scenario { locks, ..scenario }).with_ignored_flag(is_long));
        };
        add("audited::1r_1w_2_faults", Scenario::new(&[Reader, Writer], 1));
        add("1r_1w_stock_1", Scenario::new(&[Reader, Writer, Stock], 1));
        add("1r_1w_stock_2", Scenario::new(&[Reader, Writer, Stock], 2));
        add("2r_stock_2", Scenario::new(&[Reader, Reader, Stock], 2));
        add("2r_1w_stock_1", Scenario::new(&[Reader, Reader, Writer, Stock], 1));
        add("crowd_0", Scenario::new(&[Reader, Reader, Reader, Writer, Wrapper, Stock], 0));
        add("long::crowd_1", Scenario::new(&[Reader, Reader, Reader, Writer, Wrapper, Stock], 1));
    }
    libtest_mimic::run(&Arguments::from_args(), trials).exit_code()
}

fn holds(name: String, scenario: Scenario) -> Trial {
    Trial::test(name.clone(), move || {
        let started = std::time::Instant::now();
        let states = search(scenario, name.starts_with("audited"))?;
        println!("{name}: {states} states in {:.0?}", started.elapsed());
        Ok(())
    })
}

fn search(scenario: Scenario, audit: bool) -> Result<usize, search::Counterexample> {
    const STACK_BYTES: usize = 256 << 20;
    let run = move || search::check(&World::new(Box::leak(Box::new(scenario))), audit);
    let thread = std::thread::Builder::new().stack_size(STACK_BYTES).spawn(run);
    thread.expect("a thread").join().expect("no panic")
}
