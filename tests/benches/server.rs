//! A crowd of readers on one server, and a large state through it.
//!
//! Run it with `tests/bench server`. It prints Markdown tables, and reads peak memory from `/proc`.

use std::time::{Duration, Instant};

use bytes::Bytes;
use futures::future::join_all;
use nix::sys::resource::{Resource, getrlimit, setrlimit};
use tflatch_tests::project::{Project, Tool};
use tflatch_tests::relay::{Cloud, Relay};
use tflatch_tests::replica::{APPLY, PLAN, Replica};
use tflatch_tests::sites::{self, Site};
use tflatch_tests::{median, unique_name};

const READERS: usize = 1000;
const LATENCY: Duration = Duration::from_millis(30);
const STATE_BYTES: usize = 300 << 20;
const ROUNDS: usize = 3;

#[tokio::main]
async fn main() {
    let (_, most_files) = getrlimit(Resource::RLIMIT_NOFILE).unwrap();
    setrlimit(Resource::RLIMIT_NOFILE, most_files, most_files).unwrap();

    println!("| 1,000 readers, 30 ms a request | All in | Against one reader | All out |");
    println!("|---|---|---|---|");
    for cloud in Cloud::ALL {
        if sites::chosen().any(|(name, _)| *name == cloud.name()) {
            let (alone, _) = come_and_go(cloud, 1).await;
            let (coming, going) = come_and_go(cloud, READERS).await;
            println!(
                "| {} | {coming:.2} s | {:.1}× | {going:.2} s |",
                cloud.name(),
                coming / alone
            );
        }
    }

    println!("\n| A state of 300 MiB | In | Out | Peak memory |\n|---|---|---|---|");
    let large = state(STATE_BYTES);
    for (name, make) in sites::chosen() {
        let (coming, going, mebibytes) = transfer(make().await, &large).await;
        println!("| {name} | {coming:.1} s | {going:.1} s | {mebibytes} MiB |");
    }
}

fn state(padding: usize) -> Bytes {
    let text = "x".repeat(padding);
    format!(
        r#"{{"version":4,"serial":1,"lineage":"bench","outputs":{{}},"resources":[],"":"{text}"}}"#
    )
    .into()
}

/// The median seconds until all hold the lock, and until all have released it.
async fn come_and_go(cloud: Cloud, count: usize) -> (f64, f64) {
    let (mut coming, mut going) = (Vec::new(), Vec::new());
    for _ in 0..ROUNDS {
        let (site, relay) = Relay::start(cloud).await;
        let project = Project::new(site, Tool::Tofu);
        let replica = Replica::of(&project).await;
        replica.guest("").write_without_id(state(0)).await.is(200);
        relay.delay(LATENCY);
        let id = || uuid::Uuid::new_v4().to_string();
        let readers: Vec<_> = (0..count).map(|_| replica.guest(&id())).collect();
        let lock = readers.iter().map(async |reader| reader.lock(PLAN).await.is(200));
        coming.push(seconds(join_all(lock)).await);
        let unlock = readers.iter().map(async |reader| reader.unlock().await.is(200));
        going.push(seconds(join_all(unlock)).await);
    }
    (median(coming), median(going))
}

async fn transfer(site: Site, large: &Bytes) -> (f64, f64, u64) {
    let project = Project::new(site, Tool::Tofu);
    let replica = Replica::of(&project).await;
    let writer = replica.guest(&unique_name());
    writer.lock(APPLY).await.is(200);
    let coming = seconds(async { writer.write(large.clone()).await.is(200) }).await;
    let going = seconds(async { assert!(writer.read().await.is(200).body == large) }).await;
    // Emulators keep their objects in memory.
    writer.write(state(0)).await.is(200);
    writer.unlock().await.is(200);
    (coming, going, replica.peak_mebibytes())
}

async fn seconds(work: impl Future) -> f64 {
    let started = Instant::now();
    work.await;
    started.elapsed().as_secs_f64()
}
