//! `terraform-provider-tflatch`, under the real tools and under a test host.

mod data_sources;
mod endings;
mod handshake;
mod host;
mod stores;
mod tools;

use std::time::Duration;

use libtest_mimic::Trial;
use serde_json::{Value, json};
use tflatch::{LockReport, State};
use tflatch_tests::eventually;
use tflatch_tests::relay::Cloud;
use tflatch_tests::sites::{Site, s3};

use crate::Case;

const CLOUDS: [Cloud; 3] = [Cloud::Azure, Cloud::Gcs, Cloud::S3(s3::Locks::Both)];
const WAITING: &str = "waiting for the lock";

pub fn trials() -> Vec<Trial> {
    let modules =
        [data_sources::trials, endings::trials, handshake::trials, stores::trials, tools::trials];
    modules.into_iter().flat_map(|trials| trials()).collect()
}

/// One site of each cloud: the library's own suites cover the ways to lock on S3.
fn on_three_clouds(cases: Vec<Case<Site>>) -> Vec<Trial> {
    of_three_clouds(crate::on_each_site(cases))
}

fn of_three_clouds(mut trials: Vec<Trial>) -> Vec<Trial> {
    let is_chosen = |part: &str| CLOUDS.iter().any(|cloud| cloud.name() == part);
    trials.retain(|trial| trial.name().split("::").any(is_chosen));
    trials
}

async fn on_s3() -> Site {
    s3::site(s3::Service::main(), s3::Locks::File).await
}

/// A state with the output `value`, and the sensitive output `password`.
fn state_with(value: &str) -> Vec<u8> {
    state_of(json!({
        "value": { "value": value, "type": "string" },
        "password": { "value": "hunter2", "type": "string", "sensitive": true },
    }))
}

fn state_of(outputs: Value) -> Vec<u8> {
    let state = json!({ "version": 4, "serial": 1, "lineage": "test", "outputs": outputs, "resources": [] });
    state.to_string().into()
}

/// The store has no event for this.
async fn until(state: &State, what: &str, holds: impl Fn(&LockReport) -> bool) {
    eventually(what, async {
        while !holds(&state.locks().await.unwrap()) {
            tokio::time::sleep(Duration::from_millis(20)).await;
        }
    })
    .await;
}
