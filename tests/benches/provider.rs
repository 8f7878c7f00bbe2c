//! How soon the provider's handshake comes, and what reading outputs from a large state takes.
//!
//! Run it with `tests/bench provider`. It prints Markdown tables, and reads peak memory from `/proc`.

use std::time::Instant;

use serde_json::json;
use tflatch::LockOptions;
use tflatch_tests::plugin::protocol::unpacked;
use tflatch_tests::plugin::{self, HOST, Handshake, Plugin, clean};
use tflatch_tests::sites::{self, Site, local};

const LAUNCHES: usize = 200;
const STATE_BYTES: usize = 100 << 20;
const OUTPUTS: usize = 100;
const ROUNDS: usize = 3;

#[tokio::main]
async fn main() {
    launches().await;
    println!("\n| {OUTPUTS} outputs from a 100 MiB state | Time | Peak memory |\n|---|---|---|");
    let state = large_state();
    for (name, make) in sites::chosen() {
        let site = make().await;
        let lock = site.state("default").await.lock_exclusive(&LockOptions::new()).await.unwrap();
        lock.write(state.as_bytes(), None).await.unwrap();
        lock.release().await.unwrap();
        let (mut seconds, mut peak) = (Vec::new(), 0);
        for _ in 0..ROUNDS {
            let (took, mebibytes) = read(&site).await;
            seconds.push(took);
            peak = peak.max(mebibytes);
        }
        println!("| {name} | {:.2} s | {peak} MiB |", tflatch_tests::median(seconds));
    }
}

async fn launches() {
    let site = local::site().await;
    let (mut announced, mut answered) = (Vec::new(), Vec::new());
    for _ in 0..LAUNCHES {
        let launch = plugin::launch(&site);
        let started = Instant::now();
        let process = launch.spawn();
        let handshake = Handshake::of(&process).await;
        announced.push(started.elapsed().as_secs_f64() * 1e3);
        let client = handshake.connect(Some((&HOST.certificate, &HOST.key))).await.unwrap();
        client.raw("/tfplugin6.Provider/GetProviderSchema", &[]).await.unwrap();
        answered.push(started.elapsed().as_secs_f64() * 1e3);
        Plugin { process, handshake, client }.shut_down().await;
    }
    println!(
        "| From the start of the process, {LAUNCHES} launches | Median | Slowest |\n|---|---|---|"
    );
    for (event, times) in [("The handshake", announced), ("The schema, over TLS", answered)] {
        let slowest = times.iter().copied().fold(0.0, f64::max);
        println!("| {event} | {:.1} ms | {slowest:.1} ms |", tflatch_tests::median(times));
    }
}

/// The outputs come last, so that all of it must be read before them.
fn large_state() -> String {
    let instances = [json!({ "attributes": { "id": "0".repeat(36), "input": "x".repeat(1000) } })];
    let resource = json!({ "mode": "managed", "type": "terraform_data", "instances": instances });
    let resource = resource.to_string();
    let resources = vec![resource.as_str(); STATE_BYTES / resource.len()].join(",");
    let output =
        |index| (format!("o{index}"), json!({ "value": [index], "type": ["list", "number"] }));
    let outputs = serde_json::Value::from_iter((0..OUTPUTS).map(output));
    format!(
        r#"{{"version":4,"serial":1,"lineage":"b","resources":[{resources}],"outputs":{outputs}}}"#
    )
}

/// Seconds, and the process's peak resident memory in MiB.
async fn read(site: &Site) -> (f64, u64) {
    let plugin = Plugin::start(plugin::launch(site)).await;
    let read = plugin.client.read_data("tflatch_remote_state", site, json!({}));
    let started = Instant::now();
    let response = clean(read.await);
    let seconds = started.elapsed().as_secs_f64();
    assert_eq!(unpacked(&response["state"])["outputs"][1].as_object().unwrap().len(), OUTPUTS);

    let status = std::fs::read_to_string(format!("/proc/{}/status", plugin.process.pid())).unwrap();
    let peak = status.lines().find_map(|line| line.strip_prefix("VmHWM:")).unwrap();
    let kibibytes: u64 = peak.trim_end_matches("kB").trim().parse().unwrap();
    plugin.shut_down().await;
    (seconds, kibibytes / 1024)
}
