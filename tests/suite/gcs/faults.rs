//! Stores that are missing, refuse, throttle, fall silent or lose replies.

use std::collections::HashSet;
use std::sync::Mutex;
use std::sync::atomic::{AtomicBool, Ordering};

use futures::future::join_all;
use tflatch::{Deletion, ErrorKind};
use tflatch_tests::gcs_gateway::{error, parameter};
use tflatch_tests::server::{Request, Response, forward, response};
use tflatch_tests::sites::gcs::site;
use tflatch_tests::{assert_mentions, unique_name};

use super::{SECRET, assert_explains, behind, failure, header, is_about, large_state, relayed};
use crate::Case;
use crate::conformance::{EMPTY, at_once, contents, existing, store};

pub fn cases() -> Vec<Case<()>> {
    cases![
        a_missing_bucket_is_not_an_absent_state,
        a_denial_names_the_permission_and_the_object,
        a_role_that_may_not_list_can_do_everything_else,
        a_refusal_is_explained_without_the_secrets_that_it_quotes,
        a_write_whose_reply_is_lost_is_recognised,
        throttled_requests_are_made_again,
        readers_get_in_at_one_write_a_second,
        an_upload_whose_session_ends_starts_again,
        a_damaged_download_is_an_error,
    ]
}

async fn a_missing_bucket_is_not_an_absent_state((): ()) {
    let bucket = unique_name();
    let site = site().await.with("bucket", &*bucket);
    let state = site.state("default").await;
    for error in [
        state.read().await.unwrap_err(),
        state.is_new().await.unwrap_err(),
        state.lock_shared(&at_once()).await.unwrap_err(),
        site.open().await.workspaces().await.unwrap_err(),
    ] {
        assert_explains(&error, ErrorKind::NotFound, &[&bucket, "create the bucket"]);
    }
}

fn deny(method: &'static str, about: &'static str) -> impl Fn(&Request) -> Option<Response> {
    move |request| {
        (request.method() == method && is_about(request, about)).then(|| error(403, "Denied"))
    }
}

async fn a_denial_names_the_permission_and_the_object((): ()) {
    for (method, object, permission) in [
        ("GET", "default.tflatch", "storage.objects.get"),
        ("POST", "default.tflatch", "storage.objects.create"),
        ("POST", "default.tflock", "storage.objects.create"),
        ("DELETE", "default.tflock", "storage.objects.delete"),
    ] {
        let site = site().await;
        existing(&site).await;
        let (site, _relay) = behind(site, deny(method, object)).await;
        let error = match site.state("default").await.lock_shared(&at_once()).await {
            Ok(lock) => lock.release().await.unwrap_err(),
            Err(error) => error,
        };
        assert_explains(&error, ErrorKind::Denied, &[object, permission]);
    }
}

async fn a_role_that_may_not_list_can_do_everything_else((): ()) {
    let (site, _relay) = behind(site().await, deny("GET", "/o?")).await;
    let lock = existing(&site).await.lock_shared(&at_once()).await.unwrap();
    assert_eq!(contents(lock.read().await).await.unwrap(), EMPTY);
    lock.release().await.unwrap();

    let listing = site.open().await.workspaces().await.unwrap();
    assert_eq!(listing.names, ["default"]);
    assert_mentions(listing.incomplete.unwrap(), &["Allow storage.objects.list"]);
}

async fn a_refusal_is_explained_without_the_secrets_that_it_quotes((): ()) {
    for (status, message, kind, advice) in [
        (401, "Invalid Credentials", ErrorKind::Denied, "Check the Google credentials"),
        (400, "The provided encryption key is incorrect", ErrorKind::Invalid, "\"encryption_key\""),
        (403, "Permission denied on Cloud KMS key", ErrorKind::Denied, "\"kms_encryption_key\""),
        (404, "The specified bucket does not exist", ErrorKind::NotFound, "create the bucket"),
    ] {
        let site = site().await.with("access_token", SECRET);
        let site = site.with("encryption_key", format!("{SECRET}{}=", "A".repeat(36)));
        let (site, relay) = behind(site, move |request| {
            let sent = ["authorization", "x-goog-encryption-key"].map(|name| header(request, name));
            Some(error(status, &format!("{message}: {sent:?}")))
        })
        .await;
        assert_explains(&failure(&site).await, kind, &["default.tfstate", message, advice]);
        assert_eq!(relay.log.take().len(), 1);
    }
}

async fn a_write_whose_reply_is_lost_is_recognised((): ()) {
    let site = site().await;
    // No store can prove that it enforces conditions without answering a write.
    site.state("default").await.take_turn(&at_once()).await.unwrap().release().await.unwrap();
    let (site, relay) = relayed(site, async |request, upstream| {
        forward(&upstream, &request).await.filter(|_| request.method().is_safe())
    })
    .await;
    let state = site.state("default").await;
    store(&state, b"first").await;
    let version = store(&state, b"second").await;
    let lock = state.lock_shared(&at_once()).await.unwrap();
    assert_eq!(lock.read().await.unwrap().unwrap().version(), &version);
    lock.release().await.unwrap();
    site.assert_unlocked("default").await;

    let is_state_write = |r: &&Request| r.method() == "POST" && is_about(r, ".tfstate");
    assert_eq!(relay.log.take().iter().filter(is_state_write).count(), 2, "none is sent twice");
}

async fn throttled_requests_are_made_again((): ()) {
    for status in [429, 503] {
        let refused = Mutex::new(HashSet::new());
        let (site, _relay) = behind(site().await, move |request| {
            let kind = (request.method().clone(), request.uri().to_string());
            refused.lock().unwrap().insert(kind).then(|| error(status, "Slow down"))
        })
        .await;
        let backend = site.open().await;
        store(&backend.state("busy").unwrap(), EMPTY).await;
        assert_eq!(site.raw.state("busy").await.unwrap(), EMPTY);
        backend.delete_workspace("busy", Deletion::IfEmpty, &at_once()).await.unwrap();
        assert_eq!(site.raw.state("busy").await, None);
        site.assert_unlocked("busy").await;
    }
}

async fn readers_get_in_at_one_write_a_second((): ()) {
    let site = site().await;
    // There is no ledger yet, so the proof is throttled too.
    site.raw.put_state("default", EMPTY).await;
    let last_write = Mutex::new(None::<std::time::Instant>);
    let (site, _relay) = behind(site, move |request| {
        parameter(request, "name").filter(|name| name.ends_with(".tflatch"))?;
        let mut last_write = last_write.lock().unwrap();
        if last_write.is_some_and(|at| at.elapsed().as_secs() == 0) {
            return Some(error(429, "The object exceeded the rate limit for mutations"));
        }
        *last_write = Some(std::time::Instant::now());
        None
    })
    .await;
    let read = async |_| site.state("default").await.lock_shared(&at_once()).await?.release().await;
    for outcome in join_all((0..3).map(read)).await {
        outcome.unwrap();
    }
    site.assert_unlocked("default").await;
}

async fn an_upload_whose_session_ends_starts_again((): ()) {
    let has_ended = AtomicBool::new(false);
    let (site, relay) = behind(site().await, move |request| {
        let ends = request.method() == "PUT" && !has_ended.swap(true, Ordering::SeqCst);
        ends.then(|| response(410, ""))
    })
    .await;
    let (state, bytes) = (site.state("default").await, large_state());
    store(&state, &bytes).await;
    assert!(site.raw.state("default").await.unwrap() == bytes);
    let sessions = relay.log.take().into_iter().filter_map(|r| parameter(&r, "upload_id"));
    assert_eq!(sessions.collect::<HashSet<_>>().len(), 2);
    store(&state, EMPTY).await;
}

async fn a_damaged_download_is_an_error((): ()) {
    let site = site().await;
    existing(&site).await;
    let (site, _relay) = relayed(site, async |request, upstream| {
        Some(forward(&upstream, &request).await?.map(|body| body.to_ascii_uppercase().into()))
    })
    .await;
    let reader = site.state("default").await.read().await.unwrap().unwrap();
    assert_mentions(reader.bytes().await.unwrap_err(), &["default.tfstate", "checksum"]);
}
