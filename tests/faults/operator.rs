//! The harness as the person who clears up after a killed writer, and who looks last.

use std::time::Instant;

use md5::{Digest, Md5};
use serde_json::Value;
use tflatch_tests::Locks;
use tflatch_tests::fixtures::s3::Store;

use crate::history::{Event, RunId};
use crate::stage::{BEYOND_A_LEASE, STUCK, Stage, WORKSPACE};
use crate::stamp::Stamp;

/// A force-unlock meets faults too, and may give up.
const ATTEMPTS: usize = 5;

/// The records of the native locks that are held.
pub async fn native_locks(stage: &Stage) -> Vec<Value> {
    let records = stage.fixture.raw.native_locks(WORKSPACE).await;
    records.iter().filter_map(|record| serde_json::from_str(record).ok()).collect()
}

/// Forces the lock that the killed writer `run` has left, if any, and no other.
pub async fn clear_up(stage: &Stage, run: RunId, is_its: impl Fn(&Value) -> bool) {
    if stage.fixture.is_local() {
        return;
    }
    tokio::time::sleep(BEYOND_A_LEASE).await;
    // Whoever forces a lock vouches that its holder can write no more.
    stage.injector.drain().await;
    let find = async || native_locks(stage).await.into_iter().find(&is_its);
    let Some(record) = find().await else { return };

    repair_digest(stage, run).await;
    stage.history.record(Event::Forced(run));
    let mut transcripts = String::new();
    for _ in 0..ATTEMPTS {
        let force = stage.tflatch("force-unlock --force").arg(record["ID"].as_str().unwrap());
        transcripts += &force.output().await.to_string();
        if find().await.is_none() {
            return;
        }
    }
    panic!("cannot force the lock of run {run}:\n{transcripts}");
}

/// A writer, Terraform's or tflatch's, may die between the state and its digest. The digest is mended
/// while its lock still stands, so that no other run has an excuse to fail.
async fn repair_digest(stage: &Stage, run: RunId) {
    if !stage.fixture.settings.contains_key("dynamodb_table") {
        return;
    }
    let state = stage.fixture.raw.state(WORKSPACE).await.unwrap();
    let actual = hex::encode(Md5::digest(&state));
    let store = Store::of(&stage.fixture, Locks::Table).await;
    let is_stale = store.item(WORKSPACE, "-md5", "Digest").await.as_ref() != Some(&actual);
    if is_stale && Stamp::find(&state).is_some_and(|stamp| stamp.author == run) {
        store.put_item(WORKSPACE, "-md5", "Digest", &actual).await;
        stage.history.record(Event::DigestRepaired(run));
    }
}

/// Ends the faults, runs tflatch once more, and records what that leaves.
pub async fn close_down(stage: &Stage) {
    stage.injector.set_faulty(false);
    stage.injector.drain().await;
    let (run, deadline) = ("exec --exclusive --lock-timeout 1m -- true", Instant::now() + STUCK);
    let last = loop {
        let last = stage.tflatch(run).output().await;
        if last.status.success()
            || !last.stderr.contains("place 1 in the queue")
            || Instant::now() > deadline
        {
            break last;
        }
    };

    let mut leftovers = stage.fixture.raw.native_locks(WORKSPACE).await;
    let ledger =
        stage.fixture.raw.ledger(WORKSPACE).await.expect("the ledger stays when it is idle");
    let ledger: Value = serde_json::from_slice(&ledger).unwrap();
    let parts = ["group", "writer", "queue", "closing"].map(|part| ledger[part].to_string());
    if parts != ["null", "null", "[]", "[]"] {
        leftovers.push(ledger.to_string());
    }
    if !last.status.success() {
        leftovers.push(format!("whatever kept out the last run: {last}"));
    }
    stage.history.record(Event::Closed { count: stage.stamp().await.count, leftovers });
}
