//! The data sources, under the test host.

use libtest_mimic::Trial;
use serde_json::{Value, json};
use tflatch_tests::assert_mentions;
use tflatch_tests::plugin::protocol::{packed, unpacked};
use tflatch_tests::plugin::{self, Plugin, UNKNOWN, clean, diagnostic};
use tflatch_tests::relay::{Call, Cloud, Relay};
use tflatch_tests::sites::{Site, local, s3};

use super::{CLOUDS, WAITING, on_s3, state_of, state_with};
use crate::conformance::{at_once, store};

pub const REMOTE_STATE: &str = "tflatch_remote_state";

pub fn trials() -> Vec<Trial> {
    let trials = [
        crate::on_each_site(cases![a_missing_state_is_reported_and_nothing_is_created]),
        super::on_three_clouds(cases![
            a_missing_bucket_is_blamed_on_the_settings,
            a_read_waits_even_for_the_first_write,
            a_read_runs_beside_plans_and_gives_up_on_a_writer,
        ]),
        crate::stores::on(&CLOUDS, cases![a_read_that_loses_its_lock_gives_nothing]),
        crate::once(cases![
            a_state_that_cannot_be_read_is_explained_without_its_contents,
            a_state_of_format_3_is_read,
            validation_names_the_wrong_argument,
            a_value_that_is_unknown_is_never_read_as_unset,
            part_of_a_listing_is_an_error,
            settings_that_lock_nothing_give_a_warning,
        ]),
    ];
    trials.into_iter().flatten().collect()
}

fn value_in(response: Value) -> Value {
    unpacked(&clean(response)["state"])["outputs"][1]["value"].clone()
}

async fn a_missing_state_is_reported_and_nothing_is_created(site: Site) {
    let plugin = Plugin::start(plugin::launch(&site)).await;
    for workspace in ["default", "misspelt"] {
        let read = plugin.client.read_data(REMOTE_STATE, &site, json!({ "workspace": workspace }));
        let expected = ["ERROR at workspace:", &format!("\"{workspace}\" has no state")];
        assert_mentions(diagnostic(&read.await), &expected);
        assert_eq!(site.raw.state(workspace).await, None);
        assert_eq!(site.raw.ledger(workspace).await, None);
    }
    plugin.shut_down().await;
    assert_eq!(site.directory().read_dir().unwrap().count(), 0);
}

async fn a_missing_bucket_is_blamed_on_the_settings(site: Site) {
    let setting = if site.kind == "azurerm" { "container_name" } else { "bucket" };
    let site = site.with(setting, "misspelt");
    let plugin = Plugin::start(plugin::launch(&site)).await;
    for source in [REMOTE_STATE, "tflatch_workspaces"] {
        let response = plugin.client.read_data(source, &site, json!({})).await;
        assert_mentions(diagnostic(&response), &["ERROR at config:", "misspelt"]);
    }
    plugin.shut_down().await;
}

async fn a_read_waits_even_for_the_first_write(site: Site) {
    let plugin = Plugin::start(plugin::launch(&site)).await;
    let lock = site.state("new").await.lock_exclusive(&at_once()).await.unwrap();
    let read = plugin.client.read_data(REMOTE_STATE, &site, json!({ "workspace": "new" }));
    plugin.process.reports(WAITING).await;
    let half_done = lock.write(&state_with("half")[..], None).await.unwrap();
    lock.write(&state_with("whole")[..], Some(&half_done)).await.unwrap();
    lock.release().await.unwrap();
    assert_eq!(value_in(read.await), "whole");
    site.assert_unlocked("new").await;
    plugin.shut_down().await;
}

async fn a_read_runs_beside_plans_and_gives_up_on_a_writer(site: Site) {
    let (plugin, state) = (Plugin::start(plugin::launch(&site)).await, site.state("default").await);
    store(&state, &state_with("one")).await;
    let read = || plugin.client.read_data(REMOTE_STATE, &site, json!({ "lock_timeout": "0s" }));

    let plan = state.lock_shared(&at_once()).await.unwrap();
    assert_eq!(value_in(read().await), "one");
    plan.release().await.unwrap();

    let apply = state.lock_exclusive(&at_once().who("ann@ci")).await.unwrap();
    let expected = ["ERROR at lock_timeout:", "held by ann@ci", "Wait longer with lock_timeout"];
    assert_mentions(diagnostic(&read().await), &expected);
    apply.release().await.unwrap();
    site.assert_unlocked("default").await;
    plugin.shut_down().await;
}

pub fn is_download(call: &Call) -> bool {
    let target = call.target();
    let is_metadata = target.starts_with("/storage/v1/") && !target.contains("alt=media");
    call.request.method() == "GET"
        && target.contains(".tfstate")
        && !target.contains(".tfl")
        && !is_metadata
}

async fn a_read_that_loses_its_lock_gives_nothing(cloud: Cloud) {
    let (site, relay) = Relay::start(cloud).await;
    let (plugin, state) = (Plugin::start(plugin::launch(&site)).await, site.state("default").await);
    store(&state, &state_with("one")).await;
    let download = relay.catch(0, is_download);
    let read = plugin.client.read_data(REMOTE_STATE, &site, json!({}));
    let download = download.await;
    let locks = state.locks().await.unwrap();
    assert!(locks.holders.iter().any(|who| who.operation == REMOTE_STATE), "{locks:?}");
    state.force_unlock_all(&locks).await.unwrap();
    download.pass().await;

    let response = read.await;
    assert_mentions(diagnostic(&response), &["ERROR", "Lost the lock"]);
    assert_eq!(response["state"], Value::Null);
    plugin.shut_down().await;
}

async fn a_state_that_cannot_be_read_is_explained_without_its_contents((): ()) {
    let site = on_s3().await;
    let plugin = Plugin::start(plugin::launch(&site)).await;
    let encrypted =
        br#"{"serial":1,"lineage":"l","encrypted_data":"hunter2","encryption_version":"v0"}"#;
    let whole = state_with("one");
    let cases: [(&[u8], &str); 8] = [
        (encrypted, "it is encrypted"),
        (&whole[..whole.len() - 1], "it ends early"),
        (b"hunter2", "it is not valid JSON"),
        (br#"{"version":5,"serial":1,"lineage":"l"}"#, "it has format 5"),
        (br#"{"version":4,"resources":[{"module":"hunter2"}]}"#, "not like module.NAME"),
        (&state_of(json!({ "a": "hunter2" })), "of the wrong type"),
        (&state_of(json!({ "a": { "value": 1, "type": "hunter2" } })), "of the wrong type"),
        (&state_of(json!({ "a": { "value": "hunter2", "type": "bool" } })), "is not of its type"),
    ];
    for (bytes, cause) in cases {
        site.raw.put_state("default", bytes).await;
        let shown = diagnostic(&plugin.client.read_data(REMOTE_STATE, &site, json!({})).await);
        assert_mentions(&shown, &["ERROR at workspace:", cause]);
        assert!(!shown.contains("hunter2"), "{shown}");
        site.assert_unlocked("default").await;
    }
    assert_eq!(plugin.shut_down().await.stderr, "");
}

async fn a_state_of_format_3_is_read((): ()) {
    let site = on_s3().await;
    let plugin = Plugin::start(plugin::launch(&site)).await;
    let module = |path, value| json!({ "path": path, "outputs": { "value": { "type": "list", "value": value } } });
    let modules =
        [module(json!(["root"]), ["a", "b"]), module(json!(["root", "child"]), ["c", "d"])];
    site.raw
        .put_state("default", json!({ "version": 3, "modules": modules }).to_string().as_bytes())
        .await;
    assert_eq!(
        value_in(plugin.client.read_data(REMOTE_STATE, &site, json!({})).await),
        json!(["a", "b"])
    );
    plugin.shut_down().await;
}

async fn validation_names_the_wrong_argument((): ()) {
    let site = local::site().await;
    let plugin = Plugin::start(plugin::launch(&site)).await;
    let validate = |arguments: &Value| {
        let request = json!({ "type_name": REMOTE_STATE, "config": packed(arguments) });
        plugin.client.call("ValidateDataResourceConfig", request)
    };
    let s3 = |config: Value| json!({ "backend": "s3", "config": config });
    let wrong = [
        (json!({ "backend": "hunter2" }), "backend", "one of s3, gcs, azurerm, local"),
        (json!({}), "backend", "one of s3"),
        (s3(json!("hunter2")), "config", "must be an object"),
        (s3(json!({ "buckt": "hunter2", "key": UNKNOWN })), "config.buckt", "mean \"bucket\"?"),
        (s3(json!({ "encrypt": "hunter2" })), "config.encrypt", "must be true or false"),
        (s3(json!({ "endpoints": { "s3": ["hunter2"] } })), "config.endpoints.s3", "a string"),
        (json!({ "backend": "gcs", "workspace": "a/b" }), "workspace", "not a workspace name"),
        (json!({ "backend": UNKNOWN, "lock_timeout": "5" }), "lock_timeout", "not a duration"),
    ];
    for (arguments, path, cause) in wrong {
        let shown = diagnostic(&validate(&arguments).await);
        assert_mentions(&shown, &[&format!("ERROR at {path}:"), cause]);
        assert!(!shown.contains("hunter2") && !shown.contains("-backend-config"), "{shown}");
    }
    for config in [
        json!(UNKNOWN),
        json!({ "allowed_account_ids": ["1", UNKNOWN], "state_tags": { "a": UNKNOWN } }),
    ] {
        clean(validate(&s3(config)).await);
    }
    plugin.shut_down().await;
}

async fn a_value_that_is_unknown_is_never_read_as_unset((): ()) {
    let site = local::site().await;
    store(&site.state("default").await, &state_with("one")).await;
    let plugin = Plugin::start(plugin::launch(&site)).await;
    let config = packed(&json!({ "backend": "local", "config": { "path": UNKNOWN } }));
    let read = plugin
        .client
        .call("ReadDataSource", json!({ "type_name": REMOTE_STATE, "config": config }));
    assert_mentions(diagnostic(&read.await), &["ERROR", "\"config\" is not known yet"]);
    plugin.shut_down().await;
}

async fn part_of_a_listing_is_an_error((): ()) {
    let (site, relay) = Relay::start(Cloud::S3(s3::Locks::File)).await;
    relay.intercept(|call| Some(call.error(403, "AccessDenied")));
    let plugin = Plugin::start(plugin::launch(&site)).await;
    let response = plugin.client.read_data("tflatch_workspaces", &site, json!({})).await;
    assert_mentions(diagnostic(&response), &["ERROR", "Access denied"]);
    assert_eq!(response["state"], Value::Null);
    plugin.shut_down().await;
}

async fn settings_that_lock_nothing_give_a_warning((): ()) {
    let site = s3::site(s3::Service::main(), s3::Locks::Neither).await;
    site.raw.put_state("default", &state_with("one")).await;
    let plugin = Plugin::start(plugin::launch(&site)).await;
    let response = plugin.client.read_data(REMOTE_STATE, &site, json!({})).await;
    assert_mentions(diagnostic(&response), &["WARNING", "Nothing is locked"]);
    assert_eq!(unpacked(&response["state"])["outputs"][1], json!({ "value": "one" }));
    plugin.shut_down().await;
}
