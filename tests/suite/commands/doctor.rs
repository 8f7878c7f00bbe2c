//! `doctor`.

use std::sync::Arc;

use libtest_mimic::Trial;
use serde_json::Value;
use tflatch_tests::assert_mentions;
use tflatch_tests::project::Project;
use tflatch_tests::proxy::Proxy;
use tflatch_tests::server::{Request, Response, Server, forward};
use tflatch_tests::sites::s3::{Locks, Service, Store, at, s3_error, site};
use tflatch_tests::sites::{Site, local};

use super::{directory, on_s3};
use crate::conformance::{EMPTY, at_once, existing};
use crate::s3::faults::{behind, deny};

pub fn trials() -> Vec<Trial> {
    let trials = [
        crate::on_each_site(cases![a_sound_store_passes_and_is_left_as_it_was]),
        crate::once(cases![
            an_empty_directory_stays_empty,
            a_lock_that_could_not_be_deleted_is_found_beforehand,
            so_it_is_under_a_policy_that_names_each_key,
            no_probe_deletes_a_real_lock_if_conditions_are_refused,
            ignored_conditions_are_found,
            an_ignored_condition_on_deletes_is_a_warning,
            a_skewed_clock_is_found,
            a_missing_bucket_is_one_failure,
        ]),
    ];
    trials.into_iter().flatten().collect()
}

/// The checks, after making sure that the status agrees with them and that each finding has a fix.
async fn checks(project: &Project) -> Vec<Value> {
    let output = project.tflatch("doctor --json").output().await;
    let checks = output.json()["checks"].as_array().unwrap().clone();
    assert!(
        checks.iter().all(|check| check["fix"].is_null() == (check["verdict"] == "pass")),
        "{output}"
    );
    output.exits(checks.iter().any(|check| check["verdict"] == "fail").into());
    checks
}

fn named(checks: &[Value], verdict: &str) -> Vec<String> {
    let chosen = checks.iter().filter(|check| check["verdict"] == verdict);
    chosen.map(|check| check["name"].as_str().unwrap().to_owned()).collect()
}

fn check<'a>(checks: &'a [Value], name: &str) -> &'a Value {
    checks.iter().find(|check| check["name"] == name).unwrap()
}

pub async fn assert_no_objects(site: &Site) {
    let store = Store::of(site, Service::main(), Locks::File).await;
    let (root, _) = site.settings["key"].as_str().unwrap().split_once('/').unwrap();
    let listing =
        store.s3.list_objects_v2().bucket(&store.service.bucket).prefix(root).send().await;
    assert_eq!(listing.unwrap().contents(), []);
}

async fn a_sound_store_passes_and_is_left_as_it_was(site: Site) {
    let project = directory(site);
    let raw = &project.site.raw;
    raw.put_state("default", EMPTY).await;
    let checks = checks(&project).await;
    assert_eq!(named(&checks, "fail"), Vec::<String>::new(), "{checks:#?}");
    let tested = [
        "identity",
        "state-read",
        "list",
        "ledger-read",
        "clock",
        "lock-read",
        "lock-delete",
        "ledger-delete",
        "state-delete",
        "ledger-write",
        "ledger-conditions",
        "state-write",
        "state-conditions",
        "lock-write",
        "lock-conditions",
        "shared-lock",
    ];
    for name in tested {
        assert_eq!(check(&checks, name)["verdict"], "pass", "{checks:#?}");
    }

    let detail = check(&checks, "state-write")["detail"].as_str().unwrap();
    let scratch =
        &detail[detail.find("tflatch-doctor-").unwrap()..][.."tflatch-doctor-".len() + 12];
    for (workspace, state) in [("default", Some(EMPTY.to_vec())), (scratch, None)] {
        assert_eq!((raw.state(workspace).await, raw.ledger(workspace).await), (state, None));
        project.site.assert_unlocked(workspace).await;
    }
    assert!(project.site.state(scratch).await.read().await.unwrap().is_none(), "no digest is left");

    let held = existing(&project.site).await.lock_exclusive(&at_once()).await.unwrap();
    assert_mentions(check(&self::checks(&project).await, "shared-lock"), &["warn", "in use"]);
    held.release().await.unwrap();
}

async fn an_empty_directory_stays_empty((): ()) {
    let project = directory(local::site().await);
    assert_eq!(named(&checks(&project).await, "warn"), ["versioning"]);
    let files =
        std::fs::read_dir(project.path("")).unwrap().map(|entry| entry.unwrap().file_name());
    assert_eq!(files.collect::<Vec<_>>(), ["main.tf"]);
}

async fn a_lock_that_could_not_be_deleted_is_found_beforehand((): ()) {
    let (site, _gateway) = behind(on_s3(Locks::File).await, deny("DELETE", ".tflock")).await;
    let project = directory(site);
    let checks = checks(&project).await;
    assert_eq!(named(&checks, "fail"), ["lock-delete"]);
    assert_mentions(check(&checks, "lock-delete"), &[".tflock", "Allow s3:DeleteObject"]);
    assert_no_objects(&project.site).await;

    project.site.raw.put_state("default", crate::conformance::EMPTY).await;
    let release = project.tflatch("exec --shared -- /bin/true").output().await.exits(1);
    assert_mentions(release.stderr, &[".tflock", "Allow s3:DeleteObject"]);
}

/// A site with no endpoint setting, behind a proxy that plays AWS unless `intercept` answers.
async fn on_aws(intercept: fn(&Request) -> Option<Response>) -> (Project, Proxy) {
    let aws = Proxy::start(move |mut request: Request| async move {
        request.headers_mut().remove("host");
        match intercept(&request) {
            None => forward(&Service::main().endpoint, &request).await,
            answer => answer,
        }
    })
    .await;
    let mut site = on_s3(Locks::File).await.with("endpoints", Value::Null);
    site.environment = aws.environment();
    (directory(site), aws)
}

async fn no_probe_deletes_a_real_lock_if_conditions_are_refused((): ()) {
    fn refuse_conditions(request: &Request) -> Option<Response> {
        let conditional =
            request.method() == "DELETE" && request.headers().contains_key("if-match");
        conditional.then(|| s3_error(501, "NotImplemented", "If-Match"))
    }
    for intercept in [refuse_conditions, |request: &Request| {
        deny_scratch(request).or(refuse_conditions(request))
    }] {
        let (project, _aws) = on_aws(intercept).await;
        let reader = project.site.state("default").await.lock_shared(&at_once()).await.unwrap();
        checks(&project).await;
        reader.release().await.unwrap();
    }
}

fn deny_scratch(request: &Request) -> Option<Response> {
    let is_scratch = request.uri().path().contains("tflatch-doctor");
    is_scratch.then(|| s3_error(403, "AccessDenied", "Access Denied"))
}

async fn so_it_is_under_a_policy_that_names_each_key((): ()) {
    let (project, _aws) =
        on_aws(|request| deny_scratch(request).or(deny("DELETE", ".tflock")(request))).await;
    let checks = checks(&project).await;
    assert_eq!(named(&checks, "fail"), ["lock-delete"], "{checks:#?}");
    assert!(!check(&checks, "lock-delete").to_string().contains("tflatch-doctor"));
    assert_eq!(check(&checks, "ledger-write")["verdict"], "pass");
    assert_no_objects(&project.site).await;
}

/// Routes the site through a gateway that edits the headers of requests and of responses.
async fn editing(
    site: Site,
    edit: impl Fn(&mut http::HeaderMap) + Send + Sync + 'static,
) -> (Project, Server) {
    let edit = Arc::new(edit);
    let gateway = Server::start(move |mut request: Request| {
        let edit = edit.clone();
        async move {
            edit(request.headers_mut());
            let mut answer = forward(&Service::main().endpoint, &request).await?;
            edit(answer.headers_mut());
            Some(answer)
        }
    })
    .await;
    (directory(at(site, gateway.url())), gateway)
}

async fn ignored_conditions_are_found((): ()) {
    let cases = [
        (
            "if-none-match",
            "create-if-absent",
            &["ledger-conditions", "state-conditions", "lock-conditions", "shared-lock"][..],
        ),
        ("if-match", "replace-if-match", &["ledger-conditions", "state-conditions", "shared-lock"]),
    ];
    for (header, condition, failures) in cases {
        let (project, _gateway) =
            editing(on_s3(Locks::File).await, move |headers| drop(headers.remove(header))).await;
        let checks = checks(&project).await;
        assert_eq!(named(&checks, "fail"), failures);
        assert_mentions(check(&checks, "ledger-conditions"), &["ignores", condition]);
        assert_no_objects(&project.site).await;
    }
}

async fn an_ignored_condition_on_deletes_is_a_warning((): ()) {
    for (service, verdict) in [(Service::minio(), "warn"), (Service::main(), "pass")] {
        let checks = checks(&directory(site(service, Locks::File).await)).await;
        assert_eq!(check(&checks, "delete-conditions")["verdict"], verdict);
    }
}

async fn a_skewed_clock_is_found((): ()) {
    let (project, _gateway) = editing(on_s3(Locks::Table).await, |headers| {
        if let Some(date) = headers.get_mut("date") {
            *date = "Sat, 01 Jan 2000 00:00:00 GMT".parse().unwrap();
        }
    })
    .await;
    assert_eq!(named(&checks(&project).await, "fail"), ["clock"]);
}

async fn a_missing_bucket_is_one_failure((): ()) {
    let checks =
        checks(&directory(on_s3(Locks::File).await.with("bucket", "no-such-bucket"))).await;
    assert_eq!(named(&checks, "fail"), ["state-read"]);
    assert_mentions(check(&checks, "state-read"), &["no-such-bucket", "create the bucket"]);
}
