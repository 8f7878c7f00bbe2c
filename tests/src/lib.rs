//! What the tests and benchmarks stand on: emulated backends, real Terraform and OpenTofu, and
//! loopback servers that decide when a run goes on.

pub mod gate;
pub mod gcs_gateway;
pub mod plugin;
pub mod process;
pub mod project;
pub mod proxy;
pub mod relay;
pub mod replica;
pub mod server;
pub mod sites;
pub mod terminal;

use std::time::Duration;

/// How long anything may take before it counts as hung. No test relies on it passing.
pub const PATIENCE: Duration = Duration::from_secs(120);

/// Panics if `event` does not happen.
pub async fn eventually<T>(what: &str, event: impl Future<Output = T>) -> T {
    tokio::time::timeout(PATIENCE, event).await.unwrap_or_else(|_| panic!("never happened: {what}"))
}

/// A variable that `localstack/up` sets. A missing emulator fails the test.
pub fn required_variable(name: &str) -> String {
    std::env::var(name).unwrap_or_else(|_| {
        panic!("{name} is not set. Use tests/run, or first run: eval \"$(localstack/up)\"")
    })
}

/// A name that no other test uses.
pub fn unique_name() -> String {
    format!("t{}", &uuid::Uuid::new_v4().simple().to_string()[..16])
}

/// Panics unless `text` holds each of `parts`.
#[track_caller]
pub fn assert_mentions(text: impl std::fmt::Display, parts: &[&str]) {
    let text = text.to_string();
    for part in parts {
        assert!(text.contains(part), "expected {part:?} in:\n{text}");
    }
}

pub fn median(mut values: Vec<f64>) -> f64 {
    values.sort_by(f64::total_cmp);
    values[values.len() / 2]
}
