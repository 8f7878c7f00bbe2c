//! `state history`, `state diff` and `state pull --version`.

use futures::FutureExt;
use serde_json::{Value, json};
use tflatch::{HistoryOptions, LockOptions};
use tflatch_tests::fixtures::s3::Service;
use tflatch_tests::fixtures::{azurerm, local, s3};
use tflatch_tests::{Cloud, FaultProxy, Locks, Log, Project, Request, Tool, assert_mentions};

use super::{id, initialised, serials, versions, with_versions};
use crate::commands::directory;
use crate::commands::state::state_with;
use crate::conformance::store;
use crate::interop::APPLY;

trials! {
    on_with_each_tool(&Cloud::ONE_EACH): [three_applies_and_a_removal_show_with_their_authors],
    on(&Cloud::ONE_EACH): [
        each_version_has_its_own_author_and_needs_no_write,
        a_store_without_versions_says_how_to_turn_them_on,
        a_missing_permission_is_named,
        a_large_version_is_downloaded_only_on_request,
        only_a_version_that_exists_is_read,
    ],
    with_each_tool: [snapshots_are_versions, a_sensitive_value_is_never_shown],
    once: [
        with_only_a_table_the_author_is_unknown,
        holders_within_one_second_are_not_told_apart,
        a_write_under_a_freeze_has_no_author,
        a_local_state_has_its_backup,
        an_s3_compatible_store_has_versions_too,
    ],
}

async fn four_changes(project: &Project) -> Vec<Value> {
    project.unwrapped(APPLY).output().await.succeeds();
    project.wrapped(APPLY).args("-var value=two").output().await.succeeds();
    project.wrapped("plan").output().await.succeeds();
    project.unwrapped(APPLY).args("-var value=three").output().await.succeeds();
    project.unwrapped("plan").output().await.succeeds();
    project.unwrapped("state rm terraform_data.value").output().await.succeeds();

    let versions = versions(project).await;
    // `init` stores an empty state on some backends.
    assert!(matches!(versions.len(), 4 | 5), "{versions:#?}");
    let operations = ["state-rm", "OperationTypeApply", "OperationTypeApply", "OperationTypeApply"];
    for (index, (version, operation)) in versions.iter().zip(operations).enumerate() {
        let authors = version["authors"].as_array().unwrap();
        assert!(authors.iter().any(|author| author["operation"] == operation), "{versions:#?}");
        assert!(authors.len() == 1 || project.fixture.kind == "s3", "{versions:#?}");
        assert_mentions(&version["who"], &["@"]);
        assert_eq!(version["resources"], json!(usize::from(index > 0)));
        assert_eq!(version["current"], index == 0);
    }
    assert!(serials(&versions).is_sorted_by(|newer, older| newer > older), "{versions:#?}");
    versions
}

async fn three_applies_and_a_removal_show_with_their_authors((cloud, tool): (Cloud, Tool)) {
    let (project, _proxy) = initialised(cloud, tool).await;
    let versions = four_changes(&project).await;
    let shown = project.tflatch("state history --limit 2").output().await.succeeds();
    assert_mentions(&shown, &[id(&versions[1]), "state-rm", "apply", "current", "raise --limit"]);
    assert_eq!((shown.stdout.contains(id(&versions[2])), &*shown.stderr), (false, ""));

    let diff = async |line: &str, from: usize| {
        project
            .tflatch(&format!("state diff {} {line}", id(&versions[from])))
            .output()
            .await
            .succeeds()
    };
    assert_mentions(diff("", 1).await, &["1 removed", "- terraform_data.value"]);
    let hidden = diff(id(&versions[1]), 2).await;
    assert_mentions(
        &hidden,
        &["~ terraform_data.value\n      input\n", "Outputs: 0 added, 1 changed"],
    );
    assert!(!hidden.stdout.contains("three"), "{hidden}");
    let shown = diff(&format!("{} --values --json", id(&versions[1])), 2).await.json();
    let input = json!({ "path": "input", "sensitive": false, "before": "two", "after": "three" });
    assert_eq!((&shown["resources"][0]["attributes"][0], &shown["format"]), (&input, &json!(1)));

    let pulled =
        project.tflatch("state pull -version").arg(id(&versions[3])).output().await.succeeds();
    assert_eq!(pulled.json()["outputs"]["value"]["value"], "one");
}

async fn snapshots_are_versions(tool: Tool) {
    let project = Project::init(azurerm::fixture().await.with("snapshot", true), tool).await;
    let versions = four_changes(&project).await;
    let pulled =
        project.tflatch("state pull --version").arg(id(&versions[2])).output().await.succeeds();
    assert_eq!(pulled.json()["outputs"]["value"]["value"], "two");

    let skipping = state_with(versions[0]["serial"].as_u64().unwrap() + 1, "a", "v");
    project.fixture.raw.put_state("default", skipping.as_bytes()).await;
    assert_eq!(super::versions(&project).await[0]["authors"], json!([]));
}

async fn store_as(project: &Project, who: &str, serial: u64) {
    let state = project.fixture.state("default").await;
    let lock = state.lock_exclusive(&LockOptions::new().who(who).reason("why")).await.unwrap();
    let replaces = lock.read().await.unwrap().map(|stored| stored.version().clone());
    lock.write(state_with(serial, "a", "v").as_bytes(), replaces.as_ref()).await.unwrap();
    lock.release().await.unwrap();
}

async fn each_version_has_its_own_author_and_needs_no_write(cloud: Cloud) {
    let (project, proxy) = with_versions(cloud, &[]).await;
    let names = ["ci@runner-1", "ci@runner-2", "\u{1b}[2J@runner-3"];
    for (serial, who) in (1..).zip(names) {
        store_as(&project, who, serial).await;
    }
    proxy.deny(|call| call.is_write());
    let versions = versions(&project).await;
    assert_eq!(serials(&versions), [3, 2, 1]);
    for (version, who) in versions.iter().rev().zip(names) {
        let author = json!({ "who": who, "operation": "OperationTypeApply", "reason": "why" });
        let authors = version["authors"].as_array().unwrap();
        assert!(authors.contains(&author), "{versions:#?}");
        assert_eq!(version["who"], json!((authors.len() == 1).then_some(who)));
    }
    let address = project.fixture.state("default").await.address();
    project.write("settings.json", Value::from(project.fixture.settings.clone()).to_string());
    let line = format!("state history --address {address} --backend-config settings.json");
    let shown = project.tflatch(&line).output().await.succeeds();
    assert!(shown.stdout.contains("@runner-3") && !shown.stdout.contains('\u{1b}'), "{shown}");
}

async fn with_only_a_table_the_author_is_unknown((): ()) {
    let (project, _proxy) = with_versions(Cloud::S3(Locks::Table), &["one", "two"]).await;
    let versions = versions(&project).await;
    assert_eq!((serials(&versions), &versions[0]["who"]), (vec![2, 1], &Value::Null));
    assert_mentions(project.tflatch("state history").output().await.succeeds(), &["unknown"]);
}

/// The real S3 gives whole seconds.
async fn holders_within_one_second_are_not_told_apart((): ()) {
    let (project, proxy) = with_versions(Cloud::S3(Locks::File), &[]).await;
    store_as(&project, "ci@runner-1", 1).await;
    store_as(&project, "ci@runner-2", 2).await;
    proxy.around(|call, next| {
        let times = regex_lite::Regex::new(r"<LastModified>[^<]*").unwrap();
        next(call).map(move |answer| {
            let mut answer = answer?;
            let body = String::from_utf8_lossy(answer.body()).into_owned();
            *answer.body_mut() = times
                .replace_all(&body, "<LastModified>2026-12-25T09:07:10.000Z")
                .into_owned()
                .into();
            Some(answer)
        })
    });
    let latest = &versions(&project).await[0];
    assert_eq!(
        (&latest["who"], &latest["operation"]),
        (&Value::Null, &json!("OperationTypeApply"))
    );
    assert_mentions(
        project.tflatch("state history").output().await,
        &["ci@runner-1 or ci@runner-2"],
    );
}

async fn a_write_under_a_freeze_has_no_author((): ()) {
    let (project, _proxy) = with_versions(Cloud::Gcs, &["one"]).await;
    project.tflatch("freeze --reason why").output().await.succeeds();
    project.fixture.raw.put_state("default", state_with(2, "a", "unlocked").as_bytes()).await;
    let versions = versions(&project).await;
    assert_eq!((serials(&versions), &versions[0]["authors"]), (vec![2, 1], &json!([])));
}

async fn an_s3_compatible_store_has_versions_too((): ()) {
    let project = directory(s3::versioned_fixture(Service::minio(), Locks::File).await);
    store_as(&project, "ci@runner-1", 1).await;
    store_as(&project, "ci@runner-2", 2).await;
    let versions = versions(&project).await;
    assert_mentions(&versions[1]["authors"], &["ci@runner-1"]);
    project.tflatch("state rollback --force").arg(id(&versions[1])).output().await.succeeds();
    assert_mentions(
        project.tflatch("state diff nonsense").output().await.exits(1),
        &["has no version"],
    );
}

async fn a_store_without_versions_says_how_to_turn_them_on(cloud: Cloud) {
    let project = directory(FaultProxy::start(cloud).await.0);
    assert_mentions(
        project.tflatch("state history").output().await.exits(1),
        &["there is no state"],
    );
    for serial in [1, 2] {
        store_as(&project, "ci@runner-1", serial).await;
    }
    let shown = project.tflatch("state history --json").output().await.succeeds();
    assert_eq!(serials(shown.json()["versions"].as_array().unwrap()), [2]);
    let command = match cloud {
        Cloud::Azure => "--enable-versioning true",
        Cloud::Gcs => "gcloud storage buckets update gs://",
        Cloud::S3(_) => "aws s3api put-bucket-versioning",
    };
    assert_mentions(&shown.stderr, &["keeps no earlier versions", command]);
    assert_mentions(&shown.json()["warnings"][0]["hint"], &[command]);
    assert_eq!(shown.stderr.contains("go by its serial"), matches!(cloud, Cloud::Azure));
}

fn is_for_a_version(call: &Request) -> bool {
    ["versionId", "versionid", "generation"].iter().any(|name| call.parameter(name).is_some())
}

async fn a_missing_permission_is_named(cloud: Cloud) {
    let (project, proxy) = with_versions(cloud, &["one", "two"]).await;
    let [to_read, to_list] = match cloud {
        Cloud::Azure => ["blobs/read on it (in a SAS, \"r\")", "(in a SAS, \"l\")"],
        Cloud::Gcs => ["storage.objects.get", "storage.objects.list"],
        Cloud::S3(_) => ["s3:GetObjectVersion", "s3:ListBucketVersions"],
    };
    let history = || project.tflatch("state history").output();
    if cloud != Cloud::Azure {
        proxy.deny(|call| is_for_a_version(call) && call.is_for_lock());
        assert_mentions(
            history().await.succeeds(),
            &["cannot tell who wrote them", to_read, "unknown"],
        );
    }
    proxy.deny(|call| is_for_a_version(call));
    assert_mentions(history().await.exits(1), &[to_read]);
    proxy.deny(|call| call.parameter("prefix").is_some());
    assert_mentions(history().await.exits(1), &[to_list]);
}

async fn a_large_version_is_downloaded_only_on_request(cloud: Cloud) {
    let sizes = [5 << 20, 100_000].map(|size| "x".repeat(size));
    let (project, proxy) = with_versions(cloud, &[&sizes[0], &sizes[1]]).await;
    let whole =
        proxy.record(|it| (is_for_a_version(&it) && it.header("range").is_none()).then_some(()));
    let versions = versions(&project).await;
    assert_eq!(serials(&versions), [2, 1]);
    assert!(
        versions[0]["resources"].is_u64() && versions[1]["resources"].is_null(),
        "{versions:#?}"
    );
    assert_eq!(whole.take().len(), 1);
    let counted = project.tflatch("state history --count --json").output().await.succeeds().json();
    assert_eq!(counted["versions"][1]["resources"], versions[0]["resources"]);

    let progress = Log::default();
    let log = progress.clone();
    let state = project
        .fixture
        .state("default")
        .await
        .on_transfer(move |done, total| log.push((done, total)));
    state.history(&HistoryOptions::new()).await.unwrap();
    state.read_version(id(&versions[1])).await.unwrap().bytes().await.unwrap();
    let ends = progress.take().into_iter().filter(|(done, total)| done == total);
    assert_eq!(
        json!(ends.map(|(done, _)| done).collect::<Vec<_>>()),
        json!([versions[0]["size"], versions[1]["size"]])
    );
}

/// A store that has no versions may ignore the id, and answer with the present state.
async fn only_a_version_that_exists_is_read(cloud: Cloud) {
    let (project, proxy) = with_versions(cloud, &["one", "two"]).await;
    let old = id(&versions(&project).await[1]).to_owned();
    let is_missing = async |id: &str| {
        let refusal =
            project.tflatch("state pull --json --version").arg(id).output().await.exits(1);
        assert_eq!(refusal.json()["error"]["kind"], "not-found", "{refusal}");
    };
    for id in ["1", "", "-x", "a&b=c /", "2020-01-01T00:00:00.0000000Z", "snapshot-x"] {
        is_missing(id).await;
    }
    proxy.around(|mut call, next| {
        let uri = call.uri().to_string();
        let uri = ["versionId=", "versionid=", "generation="]
            .iter()
            .fold(uri, |it, name| it.replace(name, "a="));
        *call.request.uri_mut() = uri.parse().unwrap();
        next(call)
    });
    is_missing(&old).await;
}

async fn a_local_state_has_its_backup((): ()) {
    let project = directory(local::fixture().await);
    for (serial, value) in [(1, "one"), (2, "two")] {
        store(&project.fixture.state("default").await, state_with(serial, "a", value).as_bytes())
            .await;
    }
    let listed = versions(&project).await;
    assert_eq!(listed.iter().map(id).collect::<Vec<_>>(), ["current", "backup"]);
    project.tflatch("state rollback --force backup").output().await.succeeds();
    assert_eq!(serials(&versions(&project).await), [3, 2]);
    let stored = project.fixture.raw.state("default").await.unwrap();
    assert_eq!(stored, state_with(3, "a", "one").as_bytes());

    std::fs::remove_file(project.path("terraform.tfstate")).unwrap();
    let restored =
        project.tflatch("state rollback --force --json backup").output().await.succeeds();
    assert_eq!(restored.json()["serial"], 1003);
}

async fn a_sensitive_value_is_never_shown(tool: Tool) {
    let project = Project::init(local::fixture().await, tool).await;
    project.write(
        "main.tf",
        r#"
        variable "secret" { sensitive = true }
        variable "plain" {}
        resource "terraform_data" "whole" { input = var.secret }
        resource "terraform_data" "part" { input = { a = [var.secret], b = var.plain } }
        output "secret" {
          value     = { (nonsensitive(var.secret)) = 1 }
          sensitive = true
        }
        "#,
    );
    for suffix in ["1", "2"] {
        let variables = format!("-var secret=hunter{suffix} -var plain=visible{suffix}");
        project.unwrapped(APPLY).args(&variables).output().await.succeeds();
    }
    for line in ["state diff backup --values", "state diff backup --values --json"] {
        let diff = project.tflatch(line).output().await.succeeds();
        assert_mentions(&diff, &["input.b", "visible1", "visible2", "input.a[0]", "sensitive"]);
        assert!(!diff.to_string().contains("hunter"), "{diff}");
    }
}
