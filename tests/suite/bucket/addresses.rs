//! `--address` for one state, and the commands that are printed with it.

use serde_json::json;
use tflatch_tests::fixtures::s3;
use tflatch_tests::replica::{PLAN, Replica};
use tflatch_tests::{Fixture, Locks, Project, assert_mentions};

use super::{OnCall, stored_unit};
use crate::commands::directory;
use crate::commands::state::state_with;
use crate::conformance::{EMPTY, at_once, existing, store};
use crate::interop::APPLY;

trials! {
    on_each_cloud: [every_command_takes_the_address_that_is_printed],
    once_per_cloud: [
        no_bad_address_reads_as_not_locked,
        any_name_is_shown_as_text_and_can_be_pasted,
        a_printed_command_needs_no_checkout,
    ],
    in_each_cloud_project: [a_lock_by_address_stops_the_tool_and_its_command_frees_it],
    once: [
        an_s3_address_is_read_unasked_but_locked_only_as_named,
        a_hint_names_its_state,
        secrets_come_only_from_the_same_bucket,
    ],
}

async fn every_command_takes_the_address_that_is_printed(fixture: Fixture) {
    let on_call = OnCall::new(&fixture).await;
    for workspace in ["default", "blue"] {
        let state = fixture.state(workspace).await;
        store(&state, state_with(1, "a", "one").as_bytes()).await;
        let (address, next) = (state.address(), state_with(2, "a", "two"));
        let run = async |line| on_call.at(&address, line).fed(&next).await.succeeds();

        // It shares only if it has found the same ledger.
        let reader = state.lock_shared(&at_once()).await.unwrap();
        run("exec --shared --lock-timeout 0s -- /bin/true").await;
        let listed = run("locks --json").await.json()["workspaces"][0].take();
        assert_eq!(
            (&listed["state"], &listed["holders"][1]["id"]),
            (&json!(address), &json!(reader.id()))
        );
        reader.release().await.unwrap();

        run("state push -").await;
        let stored = run("state pull").await.stdout;
        assert!(
            stored.contains("two")
                && fixture.raw.state(workspace).await.unwrap() == stored.as_bytes()
        );
        for line in
            ["state repair-digest", "doctor", "lock --reason why", "force-unlock --all --force"]
        {
            run(line).await;
        }
        let replica = Replica::start(on_call.at(&address, "serve")).await;
        let remote = replica.remote("one");
        remote.lock(PLAN).await.is(200);
        assert_eq!(remote.read().await.is(200).text(), stored);
        remote.unlock().await.is(200);
        fixture.assert_unlocked(workspace).await;
    }
    on_call.on_state("workspace new green").output().await.succeeds();
    assert_mentions(
        on_call.on_state("workspace list").output().await.succeeds().stdout,
        &["  green"],
    );
    on_call.on_state("workspace delete green").output().await.succeeds();
    assert_eq!(
        on_call.directory.path().read_dir().unwrap().count(),
        1,
        "it wrote in the directory"
    );
}

async fn no_bad_address_reads_as_not_locked(fixture: Fixture) {
    existing(&fixture).await;
    let on_call = OnCall::new(&fixture).await;
    let (state, prefix) = (&on_call.state, &on_call.prefix);
    let in_missing_bucket = |address: &str| address.replacen("/tflatch-tests/", "/misspelt/", 1);
    let missing = if fixture.kind == "azurerm" { "container" } else { "bucket" };
    for (address, kind, mentions) in [
        (state.replace("://", ":/"), "invalid", &["malformed address", "s3://BUCKET/KEY"]),
        (in_missing_bucket(state), "not-found", &["misspelt", missing]),
        (in_missing_bucket(prefix), "not-found", &["misspelt", missing]),
        (format!("{prefix}typo/"), "not-found", &["no state below", "Check the prefix"]),
        (format!("{prefix}typo.tfstate"), "not-found", &["no state at", "typo.tfstate"]),
    ] {
        for line in ["locks", "locks --stale", "freeze --reason why --force", "thaw --force"] {
            let error =
                on_call.at(&address, line).arg("--json").output().await.exits(1).json()["error"]
                    .take();
            assert_eq!(error["kind"], kind, "{line} at {address}: {error}");
            assert_mentions(error, mentions);
        }
    }
    for (launch, complaint) in [
        (on_call.on_prefix("state pull"), "is a prefix"),
        (on_call.on_prefix("force-unlock --all --force"), "is a prefix"),
        (on_call.on_state("locks --workspace blue"), "does not go with --address"),
        (on_call.on_state("workspace select default"), "does not apply"),
        (on_call.at(&format!("{prefix}typo.tfstate"), "state pull"), "no state at"),
    ] {
        assert_mentions(launch.output().await.exits(1).stderr, &[complaint]);
    }
}

async fn any_name_is_shown_as_text_and_can_be_pasted(fixture: Fixture) {
    let state = stored_unit(&fixture, "it's $(id) `tflatch locks` \u{202e}é").await;
    let on_call = OnCall::new(&fixture).await;
    let locked = on_call.at(&state.address(), "lock --reason why").output().await.succeeds();
    let listed = on_call.on_prefix("locks").output().await.succeeds();
    assert_mentions(&listed.stdout, &[r"it's $(id) `tflatch locks` \u{202e}é"]);
    assert!(!format!("{locked}{listed}").contains('\u{202e}'));
    on_call.paste(&locked.stderr, "someone runs: ", "yes\n").await.succeeds();
    assert!(state.locks().await.unwrap().is_free());
}

/// On the other machine the credentials are in the environment.
async fn a_printed_command_needs_no_checkout(mut fixture: Fixture) {
    let state = existing(&fixture).await;
    let secrets: &[_] = match fixture.kind {
        "s3" => &[("access_key", "AWS_ACCESS_KEY_ID"), ("secret_key", "AWS_SECRET_ACCESS_KEY")],
        "gcs" => &[("access_token", "GOOGLE_OAUTH_ACCESS_TOKEN")],
        _ => &[("access_key", "ARM_ACCESS_KEY")],
    };
    let values: Vec<_> = secrets.iter().map(|(name, _)| fixture.settings[*name].clone()).collect();
    let project = directory(fixture);
    let locked = project.tflatch("lock --reason why").output().await.succeeds().stderr;
    fixture = project.fixture;
    for ((_, variable), value) in secrets.iter().zip(&values) {
        assert!(!locked.contains(value.as_str().unwrap()), "{locked}");
        fixture = fixture.with_variable(variable, value.as_str().unwrap());
    }
    let elsewhere = locked.replace(fixture.directory().to_str().unwrap(), "/nonexistent");
    OnCall::new(&fixture).await.paste(&elsewhere, "someone runs: ", "yes\n").await.succeeds();
    assert!(state.locks().await.unwrap().is_free());
}

async fn a_lock_by_address_stops_the_tool_and_its_command_frees_it(project: Project) {
    existing(&project.fixture).await;
    let on_call = OnCall::new(&project.fixture).await;
    let locked = on_call.on_state("lock --reason Splitting").output().await.succeeds().stderr;
    assert_mentions(project.unwrapped(APPLY).output().await.exits(1).stderr, &["Splitting"]);
    let refusal = project.wrapped(APPLY).output().await.exits(1).stderr;
    assert_mentions(
        on_call.paste(&refusal, "still stands: ", "").await.succeeds().stdout,
        &["Splitting"],
    );
    on_call.paste(&locked, "someone runs: ", "yes\n").await.succeeds();
    project.fixture.assert_unlocked("default").await;
}

async fn an_s3_address_is_read_unasked_but_locked_only_as_named((): ()) {
    let fixture = s3::fixture(Locks::Both).await;
    let lock = existing(&fixture).await.lock_exclusive(&at_once()).await.unwrap();
    let on_call = OnCall::without(&fixture, &["use_lockfile", "dynamodb_table"]).await;
    for address in [&on_call.state, &on_call.prefix] {
        let listed = on_call.at(address, "locks").output().await.succeeds();
        assert_mentions(&listed, &[lock.id().as_str(), "no table was given"]);
        let refusal = on_call.at(address, "freeze --force --reason why").output().await.exits(1);
        assert_mentions(refusal.stderr, &["cannot tell how to lock", "use_lockfile=true"]);
    }
    for line in
        ["lock --reason why", "exec --shared -- /bin/true", "state push -", "doctor", "serve"]
    {
        assert_mentions(
            on_call.on_state(line).fed(EMPTY).await.exits(1).stderr,
            &["cannot tell how"],
        );
    }
    // Given only the table, it must not leave the lock file.
    let on_call = OnCall::without(&fixture, &["use_lockfile"]).await;
    let id = lock.leave_locked().await.unwrap();
    let freed = on_call.on_state("force-unlock --force").arg(id.as_str()).output().await.succeeds();
    assert!(!freed.stderr.contains("no table"), "{freed}");
    fixture.assert_unlocked("default").await;
}

async fn a_hint_names_its_state((): ()) {
    let project = directory(s3::fixture(Locks::Table).await);
    let state = project.fixture.state("blue").await;
    store(&state, EMPTY).await;
    project.fixture.raw.put_ledger("blue", b"oops").await;
    let on_call = OnCall::new(&project.fixture).await;
    let refusal =
        project.tflatch("lock --workspace blue --reason why").output().await.exits(1).stderr;
    let listed = on_call.on_prefix("locks").output().await.exits(1).stdout;
    for printed in [refusal, listed] {
        project.fixture.raw.put_ledger("blue", b"oops").await;
        on_call.paste(&printed, "clear it with `", "yes\n").await.succeeds();
        assert!(state.locks().await.unwrap().is_free());
    }
}

async fn secrets_come_only_from_the_same_bucket((): ()) {
    let project = directory(s3::fixture(Locks::File).await);
    existing(&project.fixture).await;
    let on_call = OnCall::without(&project.fixture, &["access_key", "secret_key"]).await;
    let locks = |address: &str| on_call.at(address, "locks --secrets-from").arg(project.path(""));
    locks(&on_call.state).output().await.succeeds();
    let other = on_call.state.replacen("/tflatch-tests/", "/another/", 1);
    assert_mentions(locks(&other).output().await.exits(1).stderr, &["credentials"]);
}
