//! Eight three-second plans at once: wrapped, with `-lock=false` and under stock locking.
//!
//! Run it with `tests/bench plans`. It prints a Markdown table.

use std::time::{Duration, Instant};

use futures::future::join_all;
use tflatch_tests::project::{Launch, Project, Tool};
use tflatch_tests::{median, sites};

const PLANS: usize = 8;
const PLAN_TIME: Duration = Duration::from_secs(3);
const ROUNDS: usize = 3;

#[tokio::main]
async fn main() {
    let with_stock = !std::env::args().any(|argument| argument == "--no-stock");
    println!("| Backend | Tool | `-lock=false` | tflatch | Stock locking |\n|---|---|---|---|---|");
    for (name, make) in sites::chosen() {
        for tool in Tool::ALL {
            let project = Project::init(make().await, tool).await;
            project.stock("apply -auto-approve").output().await.succeeds();
            println!("| {name} | {} | {} |", tool.name(), compare(&project, with_stock).await);
        }
    }
}

async fn compare(project: &Project, with_stock: bool) -> String {
    // The two alternate, so that a change in the machine's load falls on both.
    let (mut unlocked, mut wrapped) = (Vec::new(), Vec::new());
    for _ in 0..ROUNDS {
        unlocked.push(all_succeed(batch(|| project.stock("plan -lock=false")).await));
        wrapped.push(all_succeed(batch(|| project.wrapped("plan")).await));
    }
    let base = median(unlocked);
    let mut stock = "not run".to_owned();
    if with_stock {
        let (seconds, failed) = batch(|| project.stock("plan -lock-timeout=10m")).await;
        let failures =
            if failed > 0 { format!(", {failed} of {PLANS} failed") } else { String::new() };
        stock = format!("{:.1}×{failures}", seconds / base);
    }
    format!("{base:.2} s | {:.3}× | {stock}", median(wrapped) / base)
}

/// The seconds until the last plan has ended, and how many failed.
async fn batch(plan: impl Fn() -> Launch) -> (f64, usize) {
    let started = Instant::now();
    let outputs = join_all((0..PLANS).map(|_| plan().lasting(PLAN_TIME))).await;
    (started.elapsed().as_secs_f64(), outputs.iter().filter(|status| !status.success()).count())
}

fn all_succeed((seconds, failed): (f64, usize)) -> f64 {
    assert_eq!(failed, 0, "a plan failed");
    seconds
}
