//! What tflatch adds to a command that it hands straight to the tool.
//!
//! Run it with `tests/bench handover`. It prints a Markdown table.

use std::time::Instant;

use tflatch_tests::median;
use tflatch_tests::project::{Launch, Project, Tool};
use tflatch_tests::sites::local;

const ROUNDS: usize = 200;

#[tokio::main]
async fn main() {
    println!("| `version` | Bare | Wrapped | Added |\n|---|---|---|---|");
    for tool in Tool::ALL {
        let project = Project::new(local::site().await, tool);
        let (mut bare, mut wrapped) = (Vec::new(), Vec::new());
        for _ in 0..ROUNDS {
            bare.push(milliseconds(project.stock("version")).await);
            wrapped.push(milliseconds(project.wrapped("version")).await);
        }
        let (bare, wrapped) = (median(bare), median(wrapped));
        println!("| {} | {bare:.1} ms | {wrapped:.1} ms | {:.1} ms |", tool.name(), wrapped - bare);
    }
}

async fn milliseconds(launch: Launch) -> f64 {
    let started = Instant::now();
    launch.output().await.succeeds();
    started.elapsed().as_secs_f64() * 1000.0
}
