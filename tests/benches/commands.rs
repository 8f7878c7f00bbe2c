//! `state pull` of a large state beside stock's, and `locks --all` over many workspaces.
//!
//! Run it with `tests/bench commands`. It prints Markdown tables, and reads peak memory from `/proc`.

use std::process::Stdio;
use std::time::{Duration, Instant};

use futures::{StreamExt, stream};
use serde_json::json;
use tflatch_tests::project::{Launch, Project, Tool};
use tflatch_tests::server::{Request, Server, forward_with};
use tflatch_tests::sites::{self, s3};

const STATE_BYTES: usize = 100 << 20;
const WORKSPACES: usize = 1000;
const LATENCY: Duration = Duration::from_millis(30);
const ROUNDS: usize = 3;

#[tokio::main]
async fn main() {
    println!("| `state pull`, 100 MiB | tflatch | Terraform | OpenTofu |\n|---|---|---|---|");
    let state = large_state();
    for (name, make) in sites::chosen() {
        let project = Project::init(make().await, Tool::Terraform).await;
        project.tflatch("state push --force -").fed(&state).await.succeeds();
        let (seconds, mebibytes) = median(|| project.tflatch("state pull")).await;
        let mut row = format!("| {name} | {seconds:.2} s, {mebibytes} MiB |");
        let mut project = project;
        for tool in Tool::ALL {
            project.tool = tool;
            project.stock("init -reconfigure").output().await.succeeds();
            let (stock, mebibytes) = measure(project.stock("state pull")).await;
            row += &format!(" {:.1}× the time, {mebibytes} MiB |", stock / seconds);
        }
        println!("{row}");
    }

    println!("\n| `locks --all`, 1,000 workspaces, 30 ms a request | Time |\n|---|---|");
    for (name, locks) in [
        ("s3-dynamodb", s3::Locks::Table),
        ("s3-lockfile", s3::Locks::File),
        ("s3-both", s3::Locks::Both),
    ] {
        println!("| {name} | {:.2} s |", scan(locks).await);
    }
}

fn large_state() -> String {
    let resource = |index: usize| {
        let text = json!({ "value": format!("{index:0>500}"), "type": "string" });
        let attributes = json!({ "id": index.to_string(), "input": text, "output": text, "triggers_replace": null });
        json!({
            "mode": "managed",
            "type": "terraform_data",
            "name": format!("r{index:06}"),
            "provider": "provider[\"terraform.io/builtin/terraform\"]",
            "instances": [{ "schema_version": 0, "attributes": attributes }],
        })
        .to_string()
    };
    let resources: Vec<String> = (0..STATE_BYTES / resource(10_000).len()).map(resource).collect();
    format!(
        r#"{{"version":4,"serial":1,"lineage":"bench","outputs":{{}},"resources":[{}]}}"#,
        resources.join(",")
    )
}

async fn scan(locks: s3::Locks) -> f64 {
    // Connections are kept, or the gateway would be what is measured.
    let client = reqwest::Client::builder().no_proxy().build().unwrap();
    let gateway = Server::start(move |request: Request| {
        let client = client.clone();
        async move {
            tokio::time::sleep(LATENCY).await;
            forward_with(&client, &s3::Service::main().endpoint, &request).await
        }
    })
    .await;
    let site = s3::site(s3::Service::main(), locks).await;
    let names: Vec<String> = (1..WORKSPACES).map(|index| format!("w{index}")).collect();
    stream::iter(&names).for_each_concurrent(8, |name| site.raw.put_state(name, b"{}")).await;
    let site = site.with("endpoints", json!({ "s3": gateway.url(), "dynamodb": gateway.url() }));
    let project = Project::new(site, Tool::Tofu);
    let mut seconds = Vec::new();
    for _ in 0..ROUNDS {
        let started = Instant::now();
        let listed = project.tflatch("locks --all").output().await.succeeds().stdout;
        seconds.push(started.elapsed().as_secs_f64());
        assert_eq!(listed, "1000 of 1000 workspaces are not locked.\n");
    }
    tflatch_tests::median(seconds)
}

async fn median(launch: impl Fn() -> Launch) -> (f64, u64) {
    let mut runs = Vec::new();
    for _ in 0..ROUNDS {
        runs.push(measure(launch()).await);
    }
    runs.sort_by(|a, b| a.0.total_cmp(&b.0));
    (runs[ROUNDS / 2].0, runs.iter().map(|run| run.1).max().unwrap())
}

/// Seconds, and peak resident memory in MiB. The output goes to a file.
async fn measure(launch: Launch) -> (f64, u64) {
    let started = Instant::now();
    let mut command = launch.into_command();
    let mut child =
        command.stdout(tempfile::tempfile().unwrap()).stderr(Stdio::null()).spawn().unwrap();
    let (id, mut peak) = (child.id().unwrap(), 0);
    loop {
        peak = tflatch_tests::process::peak_mebibytes(id).unwrap_or(peak);
        if let Ok(status) = tokio::time::timeout(Duration::from_millis(5), child.wait()).await {
            assert!(status.unwrap().success());
            return (started.elapsed().as_secs_f64(), peak);
        }
    }
}
