//! `locks` below a prefix.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use nix::sys::signal::Signal;
use serde_json::{Value, json};
use tflatch::{Address, BackendConfig};
use tflatch_tests::fixtures::{azurerm, gcs, s3};
use tflatch_tests::{
    Cloud, FaultProxy, Fixture, Locks, Project, assert_mentions, response, unique_name,
};

use super::{OnCall, addresses_in, stored_unit, unit};
use crate::commands::locks::columns;
use crate::conformance::{EMPTY, at_once, existing, store};
use crate::interop::{APPLY, PATIENT_PLAN};

trials! {
    in_each_cloud_project: [all_that_is_held_or_queued_is_found],
    on_each_cloud: [a_lock_is_found_without_its_state_or_its_ledger],
    once_per_cloud: [only_what_is_dead_is_stale, a_watch_sees_a_new_state],
    on(&Cloud::ONE_EACH): [
        a_whole_bucket_is_frozen_listed_and_thawed,
        a_listing_that_is_cut_short_says_so_and_fails,
    ],
    once: [
        a_table_is_scanned_and_only_what_is_busy_is_read,
        without_scan_each_lock_is_read_and_throttling_is_outlasted,
        a_state_that_does_without_the_table_shows_its_queue,
        a_prefix_on_s3_takes_in_its_named_workspaces,
        the_library_scans_freezes_and_thaws,
    ],
}

async fn all_that_is_held_or_queued_is_found(project: Project) {
    let (fixture, on_call) = (&project.fixture, OnCall::new(&project.fixture).await);
    let (blue, deep) = (fixture.state("blue").await, stored_unit(fixture, "deep/er").await);
    store(&blue, EMPTY).await;
    stored_unit(fixture, "free").await;
    let reader = blue.lock_shared(&at_once()).await.unwrap();
    let writer = deep.lock_exclusive(&at_once()).await.unwrap();
    let apply = project.unwrapped(APPLY).running().await;
    let plan = project.wrapped(PATIENT_PLAN).waiting(1).await;

    let found = on_call.on_prefix("locks --json").output().await.succeeds().json();
    let mut expected = [on_call.state.clone(), blue.address(), deep.address()];
    expected.sort();
    assert_eq!(addresses_in(&found["workspaces"]), expected);
    let of =
        |address: &str| &found["workspaces"][expected.iter().position(|it| it == address).unwrap()];
    let fields = ["operation", "native"];
    assert_eq!(
        columns(&of(&on_call.state)["holders"], &fields),
        json!([["OperationTypeApply", true]])
    );
    assert_eq!(
        columns(&of(&on_call.state)["queue"], &fields),
        json!([["OperationTypePlan", false]])
    );
    assert_eq!(of(&blue.address())["holders"][1]["id"], json!(reader.id()));
    let below =
        on_call.at(&format!("{}deep/", on_call.prefix), "locks --json").output().await.succeeds();
    assert_eq!(addresses_in(&below.json()["workspaces"]), [deep.address()]);

    apply.finish().await.succeeds();
    plan.finish().await.succeeds();
    reader.release().await.and(writer.release().await).unwrap();
    let text = on_call.on_prefix("locks").output().await.succeeds().stdout;
    assert_eq!(text, format!("Nothing is locked among 4 objects below {}\n", on_call.prefix));
}

async fn a_lock_is_found_without_its_state_or_its_ledger(fixture: Fixture) {
    // A lease needs a blob.
    if fixture.kind == "azurerm" {
        fixture.raw.put_state("absent", b"").await;
    }
    fixture.raw.put_nameless_lock("absent").await;
    let found =
        OnCall::new(&fixture).await.on_prefix("locks --json").output().await.succeeds().json();
    assert_eq!(addresses_in(&found["workspaces"]), [fixture.state("absent").await.address()]);
    assert_eq!(columns(&found["workspaces"][0]["holders"], &["id"]), json!([[null]]));
}

async fn only_what_is_dead_is_stale(fixture: Fixture) {
    let on_call = OnCall::new(&fixture).await;
    let (dead, alive) = (existing(&fixture).await, stored_unit(&fixture, "alive").await);
    let lock = alive.lock_exclusive(&at_once()).await.unwrap();
    stored_unit(&fixture, "frozen").await.freeze(None, &at_once().reason("why")).await.unwrap();
    let stale = async || on_call.on_prefix("locks --stale").output().await;
    assert_mentions(stale().await.succeeds().stdout, &["Nothing is stale among 3"]);

    let exec = on_call.on_state("exec --exclusive -- /bin/cat").env("TFLATCH_LEASE", "2s").spawn();
    exec.reports("running under").await;
    exec.signal_group(Signal::SIGKILL);
    crate::provider::until(&dead, "its lease ends", |it| it.holders.iter().any(|it| it.stale))
        .await;
    let listed = stale().await.exits(1).stdout;
    assert!(listed.contains(&on_call.state) && !listed.contains("/alive/"), "{listed}");
    on_call.on_state("locks --stale").output().await.exits(1);
    on_call.paste(&listed, "free it with: ", "yes\n").await.succeeds();
    stale().await.succeeds();
    lock.release().await.unwrap();
}

async fn a_watch_sees_a_new_state(fixture: Fixture) {
    existing(&fixture).await;
    let on_call = OnCall::new(&fixture).await;
    let watch = on_call.on_prefix("locks --watch --json").spawn();
    watch.prints(r#""workspaces":[]"#).await;
    let lock =
        unit(&fixture, "new").await.lock_exclusive(&at_once().who("ci@example")).await.unwrap();
    watch.prints("ci@example").await;
    lock.release().await.unwrap();
}

async fn in_new_bucket(cloud: Cloud, bucket: String) -> Fixture {
    match cloud {
        Cloud::S3(locks) => {
            s3::fixture_on(s3::Service { bucket, ..s3::Service::main() }, locks).await
        }
        Cloud::Gcs => {
            let fixture = gcs::fixture().await.with("bucket", bucket);
            gcs::Store::of(&fixture).create_bucket_if_missing(false).await;
            fixture
        }
        Cloud::Azure => {
            let fixture = azurerm::fixture().await;
            azurerm::Store::of(&fixture).create_container_if_missing(&bucket).await;
            fixture.with("container_name", bucket)
        }
    }
}

async fn a_whole_bucket_is_frozen_listed_and_thawed(cloud: Cloud) {
    let name = unique_name();
    let fixture = in_new_bucket(cloud, name.clone()).await;
    existing(&fixture).await;
    let on_call = OnCall::new(&fixture).await;
    let bucket = format!("{}{name}", on_call.state.split_once(&name).unwrap().0);
    for address in [format!("{bucket}/"), bucket] {
        let run = async |line| on_call.at(&address, line).output().await.succeeds();
        run("freeze --force --reason why").await;
        assert_eq!(addresses_in(&run("locks --json").await.json()["workspaces"]), [&on_call.state]);
        run("thaw --force").await;
        assert_mentions(run("locks").await.stdout, &["Nothing is locked among 1 object"]);
    }
}

async fn a_listing_that_is_cut_short_says_so_and_fails(cloud: Cloud) {
    const MARKERS: [&str; 3] = ["continuation-token", "pageToken", "marker"];
    let (fixture, proxy) = FaultProxy::start(cloud).await;
    let lock = existing(&fixture).await.lock_exclusive(&at_once()).await.unwrap();
    proxy.handle(async |call| {
        if MARKERS.iter().any(|name| call.parameter(name).is_some()) {
            return Some(call.denial());
        }
        let mut answer = call.forward().await?;
        if call.parameter("prefix").is_some_and(|prefix| prefix.ends_with('/')) {
            let page = String::from_utf8_lossy(answer.body())
                .replace(
                    "</ListBucketResult>",
                    "<NextContinuationToken>2</NextContinuationToken></ListBucketResult>",
                )
                .replace("<NextMarker/>", "<NextMarker>2</NextMarker>")
                .replacen("\"items\"", "\"nextPageToken\":\"2\",\"items\"", 1);
            answer.headers_mut().remove("content-length");
            *answer.body_mut() = page.into();
        }
        Some(answer)
    });
    let on_call = OnCall::new(&fixture).await;
    let listed = on_call.on_prefix("locks").output().await.exits(1).stdout;
    assert_mentions(&listed, &[&on_call.state, "holds", "This list is incomplete"]);
    let stale = on_call.on_prefix("locks --stale").output().await.exits(1).stdout;
    assert!(!stale.contains("Nothing"), "{stale}");
    lock.release().await.unwrap();
    for line in ["freeze --force --reason why", "thaw --force"] {
        let outcome = on_call.on_prefix(line).arg("--json").output().await.exits(1).json();
        assert_eq!(
            (&outcome["incomplete"]["kind"], &outcome["states"][0]["changed"]),
            (&json!("denied"), &json!(true))
        );
    }
}

async fn a_table_is_scanned_and_only_what_is_busy_is_read((): ()) {
    let (fixture, proxy) = FaultProxy::start(Cloud::S3(Locks::Table)).await;
    for name in ["a", "b", "c"] {
        stored_unit(&fixture, name).await;
    }
    let lock = existing(&fixture).await.lock_exclusive(&at_once()).await.unwrap();
    let on_call = OnCall::new(&fixture).await;
    let fixed = json!({ "Table": { "ProvisionedThroughput": { "ReadCapacityUnits": 500, "WriteCapacityUnits": 500 } } });
    proxy.intercept(move |call| {
        call.is_table_action("DescribeTable").then(|| response(200, fixed.to_string()))
    });
    let bodies = proxy.record(|request| request.table_body());
    assert_mentions(
        on_call.on_prefix("locks").output().await.succeeds().stdout,
        &[lock.id().as_str()],
    );
    let bodies = bodies.take();
    let table = &fixture.settings["dynamodb_table"];
    let reads = bodies.iter().filter(|it| it["Key"].is_object() && it["TableName"] == *table);
    assert_eq!(reads.count(), 2);
    assert!(bodies.iter().any(|body| body["Limit"] == 200 && body["ConsistentRead"] == true));
    lock.release().await.unwrap();
}

async fn without_scan_each_lock_is_read_and_throttling_is_outlasted((): ()) {
    let (fixture, proxy) = FaultProxy::start(Cloud::S3(Locks::Table)).await;
    stored_unit(&fixture, "free").await;
    let lock = existing(&fixture).await.lock_exclusive(&at_once()).await.unwrap();
    let on_call = OnCall::new(&fixture).await;
    let has_throttled = Arc::new(AtomicBool::new(false));
    proxy.intercept(move |call| match call.is_for_ledger() {
        _ if call.is_table_action("Scan") => Some(call.denial()),
        true if !has_throttled.swap(true, Ordering::Relaxed) => Some(call.throttling()),
        _ => None,
    });
    let listed = on_call.on_prefix("locks").output().await.succeeds();
    assert_mentions(listed, &[lock.id().as_str(), "without a scan", "Allow dynamodb:Scan"]);
    lock.release().await.unwrap();
}

async fn a_state_that_does_without_the_table_shows_its_queue((): ()) {
    let fixture = s3::fixture(Locks::Both).await;
    let config = fixture.config().set("dynamodb_table", Value::Null);
    let state = tflatch::open(&config).await.unwrap().state("default").unwrap();
    store(&state, EMPTY).await;
    let reader = state.lock_shared(&at_once()).await.unwrap();
    let listed = OnCall::new(&fixture).await.on_prefix("locks").output().await.succeeds();
    assert_mentions(listed.stdout, &[reader.id().as_str()]);
    reader.release().await.unwrap();
}

async fn the_library_scans_freezes_and_thaws((): ()) {
    let fixture = s3::fixture(Locks::Both).await;
    let states = [stored_unit(&fixture, "a").await, stored_unit(&fixture, "b").await];
    let address: Address = OnCall::new(&fixture).await.prefix.parse().unwrap();
    let settings: BackendConfig = fixture.config();
    let prefix = tflatch::open_prefix(&address, &settings).await.unwrap();
    let found = prefix.states().await.unwrap().found;
    let frozen = prefix.freeze(&found, None, |_| at_once().reason("why")).await;
    assert!(frozen.len() == 2 && frozen.iter().all(|it| it.as_ref().unwrap().is_new));
    let scan = prefix.locks().await.unwrap();
    assert_eq!(
        scan.locks.iter().filter(|(_, it)| it.as_ref().unwrap().freeze().is_some()).count(),
        2
    );
    assert!(prefix.thaw(&found).await.into_iter().all(|thawed| thawed.unwrap().is_some()));
    for state in states {
        assert!(state.locks().await.unwrap().is_free());
    }
}

/// They lie outside it: below `env:/`, or wherever the settings say.
async fn a_prefix_on_s3_takes_in_its_named_workspaces((): ()) {
    for workspace_prefix in ["env:", "spaces"] {
        let fixture =
            s3::fixture(Locks::Table).await.with("workspace_key_prefix", workspace_prefix);
        let (free, busy) = (fixture.state("free").await, fixture.state("busy").await);
        store(&free, EMPTY).await;
        let lock = busy.lock_exclusive(&at_once()).await.unwrap();
        let on_call = OnCall::new(&fixture).await;
        let setting = format!("--backend-config workspace_key_prefix={workspace_prefix}");
        let run = async |line| {
            let launch = on_call.on_prefix(line);
            launch
                .args(if workspace_prefix == "env:" { "" } else { &setting })
                .output()
                .await
                .succeeds()
        };
        assert_eq!(addresses_in(&run("locks --json").await.json()["workspaces"]), [busy.address()]);
        lock.release().await.unwrap();
        let frozen = run("freeze --force --reason why").await;
        assert!(free.locks().await.unwrap().freeze().is_some(), "{frozen}");
        on_call.paste(&frozen.stderr, "to lift the freeze, run: ", "yes\n").await.succeeds();
        assert!(free.locks().await.unwrap().is_free());
    }
}
