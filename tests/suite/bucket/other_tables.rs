//! States that lock in another table than the one that goes with their address, if any does.

use serde_json::{Value, json};
use tflatch::{ErrorKind, PlanGuard, State};
use tflatch_tests::fixtures::s3::{self, Service};
use tflatch_tests::{
    Cloud, FaultProxy, Fixture, Launch, Locks, Project, Tool, assert_mentions, response,
};

use super::{OnCall, addresses_in, unit, unit_setting};
use crate::commands::state::state_with;
use crate::conformance::{EMPTY, at_once, store};
use crate::interop::APPLY;

trials! {
    with_each_tool: [a_block_that_has_moved_since_the_last_write_is_frozen],
    once: [
        no_command_locks_without_the_table_that_has_the_digest,
        a_role_that_may_not_look_must_say_that_there_is_none,
        an_outdated_digest_does_not_excuse_a_failed_search,
        one_run_freezes_a_prefix_in_all_tables_and_one_thaws_it,
        a_table_that_a_state_has_left_does_not_count,
        a_table_whose_digest_awaits_repair_is_frozen_too,
        a_digest_counts_although_the_etag_is_no_md5,
        a_table_that_is_closed_to_writes_does_not_keep_the_others_open,
        a_thaw_finds_a_second_freeze_in_another_table,
        a_thaw_covers_the_lock_file_if_it_may,
        a_thaw_that_cannot_search_says_so,
        a_freeze_of_one_lock_is_given_the_other,
        a_lock_in_the_named_table_is_freed_wherever_the_digest_is,
    ],
}

const FREEZE_ALL: &str = "freeze --reason why --force";

/// The names of the usual table, and of a second one.
async fn tables() -> [String; 2] {
    let usual = Service::main();
    let second = Service { table: format!("{}-second", usual.table), ..usual.clone() };
    s3::fixture_on(second.clone(), Locks::Table).await;
    [usual.table, second.table]
}

/// A state that locks only in `table`, or without one only by the lock file.
async fn unit_of(fixture: &Fixture, name: &str, table: Option<&str>) -> State {
    let (setting, value) = unit_setting(fixture, name);
    let config = fixture.config().set(setting, value).set("use_lockfile", table.is_none());
    let config = config.set("dynamodb_table", json!(table));
    tflatch::open(&config).await.unwrap().state("default").unwrap()
}

/// The same, stored.
async fn unit_in(fixture: &Fixture, name: &str, table: Option<&str>) -> State {
    let state = unit_of(fixture, name, table).await;
    store(&state, EMPTY).await;
    state
}

fn naming(launch: Launch, table: &str) -> Launch {
    launch.arg("--backend-config").arg(format!("dynamodb_table={table}"))
}

/// The address and the error of each state that failed.
async fn failures(launch: Launch) -> Vec<(String, String)> {
    let report = launch.arg("--json").output().await.exits(1).json();
    let failed = report["states"].as_array().unwrap().iter().filter(|it| !it["error"].is_null());
    failed.map(|it| (it["state"].as_str().unwrap().to_owned(), it["error"].to_string())).collect()
}

async fn assert_only_fails_for(launch: Launch, state: &State, explanation: &str) {
    let [(address, error)] = &failures(launch).await[..] else { panic!("one should fail") };
    assert_eq!(*address, state.address());
    assert_mentions(error, &[explanation]);
}

async fn is_frozen(state: &State) -> bool {
    state.locks().await.unwrap().freeze().is_some()
}

async fn is_free(state: &State) -> bool {
    state.locks().await.unwrap().is_free()
}

/// Its digest is still in the usual table, and only the person knows of the second.
async fn a_block_that_has_moved_since_the_last_write_is_frozen(tool: Tool) {
    let [usual, second] = tables().await;
    let mut project = Project::init(s3::fixture(Locks::Table).await, tool).await;
    project.unwrapped(APPLY).output().await.succeeds();
    let colleague = project.fixture.state("default").await;
    for (table, has_file) in [(Some(&second), false), (Some(&second), true), (None, true)] {
        project.fixture.settings.insert("dynamodb_table".into(), json!(table));
        project.fixture.settings.insert("use_lockfile".into(), has_file.into());
        project.write_backend();
        project.unwrapped("init -reconfigure").output().await.succeeds();
        let on_call = OnCall::new(&project.fixture).await;
        for freeze in [on_call.on_state(FREEZE_ALL), on_call.on_prefix(FREEZE_ALL)] {
            let frozen = freeze.output().await.succeeds();
            assert_mentions(&frozen.stdout, &[&format!("That includes the table {usual},")]);
            assert_mentions(project.unwrapped(APPLY).output().await.exits(1), &["tflatch-freeze"]);
            assert!(is_frozen(&colleague).await);
            on_call.paste(&frozen.stderr, ", run: ", "yes\n").await.succeeds();
            assert!(is_free(&colleague).await);
            project.fixture.assert_unlocked("default").await;
        }
        for freeze in [on_call.on_state(FREEZE_ALL), project.tflatch(FREEZE_ALL)] {
            freeze.output().await.succeeds();
            assert!(is_frozen(&project.fixture.state("default").await).await);
            project.tflatch("thaw").output().await.succeeds();
            assert!(is_free(&colleague).await);
        }
    }
}

/// Terraform would not see the lock, and refuses a state that does not match its digest.
async fn no_command_locks_without_the_table_that_has_the_digest((): ()) {
    let (fixture, _proxy) = FaultProxy::with_versions(Cloud::S3(Locks::Both)).await;
    let ([usual, second], state) = (tables().await, fixture.state("default").await);
    store(&state, state_with(1, "a", "one").as_bytes()).await;
    store(&state, state_with(2, "a", "two").as_bytes()).await;
    let (on_call, next) =
        (OnCall::without(&fixture, &["dynamodb_table"]).await, state_with(3, "a", "three"));
    let history = on_call.on_state("state history --json").output().await.succeeds().json();
    let rollback =
        format!("state rollback --force {}", history["versions"][1]["id"].as_str().unwrap());
    fixture.script("bin/tflatch-probe", "exit 0");
    for line in [
        "state push -",
        &rollback,
        "workspace new blue",
        "workspace delete --force default",
        "serve",
        "lock --reason why",
        "probe",
    ] {
        for line in [line, &format!("--backend-config dynamodb_table={second} {line}")] {
            let launch = on_call.on_state(line).env("PATH", fixture.directory().join("bin"));
            let refusal = launch.fed(&next).await.exits(1).stderr;
            assert_mentions(refusal, &["last written with", &format!("dynamodb_table={usual} ")]);
        }
    }
    assert!(state.digests().await.unwrap().unwrap().agree());

    let misnamed = |line| naming(on_call.on_state(line), &second);
    assert_mentions(misnamed("locks").output().await.succeeds().stdout, &["not locked"]);
    let lock = state.lock_exclusive(&at_once()).await.unwrap();
    let unlock = "force-unlock --all --force";
    let without_file = misnamed("locks --backend-config use_lockfile=false");
    for launch in [without_file, misnamed(unlock), on_call.on_state(unlock)] {
        let refusal = launch.output().await.exits(1).stderr;
        assert_mentions(refusal, &["is held or waited for", &format!("dynamodb_table={usual} ")]);
    }
    lock.release().await.unwrap();

    let address: tflatch::Address = state.address().parse().unwrap();
    let config = address.locate(fixture.config().set("dynamodb_table", second));
    let misnamed = tflatch::open(&config).await.unwrap().state("default").unwrap();
    let refusal = misnamed.confirm_no_table_is_left_out().await.unwrap_err();
    assert_eq!(refusal.kind(), ErrorKind::Conflict);
}

async fn a_role_that_may_not_look_must_say_that_there_is_none((): ()) {
    let (fixture, proxy) = FaultProxy::start(Cloud::S3(Locks::Both)).await;
    let [usual, _] = tables().await;
    let in_table = unit_in(&fixture, "a", Some(&usual)).await;
    let in_bucket = unit_in(&fixture, "b", None).await;
    let on_call = OnCall::without(&fixture, &["dynamodb_table"]).await;
    proxy.deny(|call| call.is_table_action("ListTables"));
    let push = |address: &str| on_call.at(address, "state push --force -");
    for line in ["state push -", "lock --reason why", "freeze --reason why"] {
        let refusal = on_call.at(&in_bucket.address(), line).fed(EMPTY).await.exits(1).stderr;
        assert_mentions(
            refusal,
            &["cannot tell whether", "dynamodb:ListTables", "dynamodb_table="],
        );
    }
    naming(push(&in_bucket.address()), "").fed(EMPTY).await.succeeds();
    naming(push(&on_call.state), &usual).fed(EMPTY).await.succeeds();
    let printed = in_bucket.command_line().spell("state push");
    assert!(printed.ends_with(" --backend-config dynamodb_table="), "{printed}");

    assert_eq!(failures(on_call.on_prefix(FREEZE_ALL)).await.len(), 3);
    let freeze = |table| naming(on_call.on_prefix(FREEZE_ALL), table);
    assert_only_fails_for(freeze(&usual), &in_bucket, "cannot tell whether").await;
    freeze("").output().await.succeeds();
    assert!(is_frozen(&in_table).await && is_frozen(&in_bucket).await);
    let thawed = naming(on_call.on_prefix("thaw --force"), &usual).output().await.succeeds();
    assert_mentions(thawed.stdout, &["3 of 3 states thawed"]);
}

/// The state has been written with the second table since.
async fn an_outdated_digest_does_not_excuse_a_failed_search((): ()) {
    let (fixture, proxy) = FaultProxy::start(Cloud::S3(Locks::Both)).await;
    let ([usual, second], on_call) = (tables().await, OnCall::new(&fixture).await);
    unit_in(&fixture, "a", Some(&usual)).await;
    let moved = unit_of(&fixture, "a", Some(&second)).await;
    store(&moved, state_with(2, "a", "moved").as_bytes()).await;
    proxy.deny(|call| call.is_table_action("ListTables"));
    assert_only_fails_for(on_call.on_prefix(FREEZE_ALL), &moved, "cannot tell whether").await;
    for line in [FREEZE_ALL, "lock --reason why", "state push --force -"] {
        let refusal = on_call.at(&moved.address(), line).fed(EMPTY).await.exits(1).stderr;
        assert_mentions(refusal, &["cannot tell whether", "state repair-digest"]);
    }
    on_call.at(&moved.address(), "state repair-digest --force").output().await.succeeds();
}

async fn one_run_freezes_a_prefix_in_all_tables_and_one_thaws_it((): ()) {
    let (fixture, proxy) = FaultProxy::start(Cloud::S3(Locks::Both)).await;
    let ([usual, second], on_call) = (tables().await, OnCall::new(&fixture).await);
    let states = [
        unit_in(&fixture, "a", None).await,
        unit_in(&fixture, "b", Some(&usual)).await,
        unit_in(&fixture, "c", Some(&second)).await,
    ];
    let without = OnCall::without(&fixture, &["dynamodb_table"]).await;
    for (may_scan, thawing) in [(true, &without), (true, &on_call), (false, &without)] {
        if !may_scan {
            proxy.deny(|call| call.is_table_action("Scan"));
        }
        let frozen = on_call.on_prefix(FREEZE_ALL).output().await.succeeds();
        assert_mentions(frozen.stdout, &[&format!("table {second},"), "3 of 3 states frozen"]);
        for state in &states {
            assert_mentions(state.lock_exclusive(&at_once()).await.unwrap_err(), &["frozen"]);
        }
        let again = on_call.on_prefix(FREEZE_ALL).output().await.succeeds();
        assert_eq!(again.stdout.matches("already frozen").count(), 3);
        let listed = on_call.on_prefix("locks --json").output().await.succeeds().json();
        assert_eq!(addresses_in(&listed["workspaces"]), states.each_ref().map(State::address));
        let thawed = thawing.on_prefix("thaw --force").output().await.succeeds();
        assert_mentions(thawed.stdout, &["3 of 3 states thawed"]);
        let listed = on_call.on_prefix("locks").output().await.succeeds();
        assert_mentions(listed.stdout, &["Nothing is locked"]);
    }
}

async fn a_table_that_a_state_has_left_does_not_count((): ()) {
    let (fixture, [usual, second]) = (s3::fixture(Locks::Table).await, tables().await);
    let mut moved = Vec::new();
    for (name, table) in [("a", None), ("b", Some(second.as_str()))] {
        unit_in(&fixture, name, Some(&usual)).await;
        let state = unit_of(&fixture, name, table).await;
        store(&state, state_with(2, "a", "moved").as_bytes()).await;
        moved.push(state);
    }
    let on_call = OnCall::without(&fixture, &["use_lockfile"]).await;
    let doubt = "may take another lock";
    assert_only_fails_for(on_call.on_prefix(FREEZE_ALL), &moved[0], doubt).await;
    assert!(is_frozen(&moved[1]).await);
    let with_both = on_call.on_prefix(FREEZE_ALL).args("--backend-config use_lockfile=true");
    with_both.output().await.succeeds();
    assert!(is_frozen(&moved[0]).await);
}

/// The state has been restored with the store's own tools.
async fn a_table_whose_digest_awaits_repair_is_frozen_too((): ()) {
    let (fixture, [usual, _]) = (s3::fixture(Locks::Both).await, tables().await);
    let (state, on_call) = (
        unit_in(&fixture, "a", Some(&usual)).await,
        OnCall::without(&fixture, &["dynamodb_table"]).await,
    );
    store(&unit_of(&fixture, "a", None).await, state_with(2, "a", "restored").as_bytes()).await;
    naming(on_call.on_prefix(FREEZE_ALL), "").output().await.succeeds();
    assert!(!is_frozen(&state).await);
    on_call.on_prefix("thaw --force").output().await.succeeds();

    let lock = state.lock_exclusive(&at_once()).await.unwrap();
    let impatient = on_call.on_prefix(FREEZE_ALL).args("--lock-timeout 0s");
    assert_only_fails_for(impatient, &state, "only some of its locks").await;
    lock.release().await.unwrap();
    on_call.on_prefix(FREEZE_ALL).output().await.succeeds();
    assert!(is_frozen(&state).await);
}

/// As under a KMS key, or after an upload in parts.
async fn a_digest_counts_although_the_etag_is_no_md5((): ()) {
    let (fixture, proxy) = FaultProxy::start(Cloud::S3(Locks::Both)).await;
    let ([usual, _], on_call) =
        (tables().await, OnCall::without(&fixture, &["dynamodb_table"]).await);
    let state = unit_in(&fixture, "a", Some(&usual)).await;
    proxy.intercept(|call| {
        let head = || {
            let mut head = response(200, EMPTY);
            head.headers_mut().insert("etag", "\"opaque-2\"".parse().unwrap());
            head
        };
        (call.method() == "HEAD" && call.is_about("app.tfstate")).then(head)
    });
    let only_table = naming(on_call.on_prefix(FREEZE_ALL), &usual);
    for freeze in
        [on_call.on_prefix(FREEZE_ALL), only_table.args("--backend-config use_lockfile=false")]
    {
        freeze.output().await.succeeds();
        assert!(is_frozen(&state).await);
        on_call.on_prefix("thaw --force").output().await.succeeds();
    }
}

async fn a_table_that_is_closed_to_writes_does_not_keep_the_others_open((): ()) {
    let (fixture, proxy) = FaultProxy::start(Cloud::S3(Locks::Both)).await;
    let ([usual, second], on_call) = (tables().await, OnCall::new(&fixture).await);
    let state = unit_in(&fixture, "a", Some(&second)).await;
    proxy.deny(move |call| call.is_write() && call.is_for_table() && call.body_has(&second));
    assert_only_fails_for(on_call.on_prefix(FREEZE_ALL), &state, "only some of its locks").await;
    for table in [None, Some(usual.as_str())] {
        assert!(is_frozen(&unit_of(&fixture, "a", table).await).await);
    }
}

async fn a_thaw_finds_a_second_freeze_in_another_table((): ()) {
    let (fixture, [_, second]) = (s3::fixture(Locks::Both).await, tables().await);
    let views = [unit_in(&fixture, "a", Some(&second)).await, unit_of(&fixture, "a", None).await];
    let on_call = OnCall::new(&fixture).await;
    for thaw in [on_call.at(&views[0].address(), "thaw"), on_call.on_prefix("thaw --force")] {
        for state in &views {
            state.freeze(None, &at_once().reason("why")).await.unwrap();
        }
        thaw.output().await.succeeds();
        assert!(is_free(&views[0]).await && is_free(&views[1]).await);
    }
}

/// The command that is printed for a table says `use_lockfile=false`.
async fn a_thaw_covers_the_lock_file_if_it_may((): ()) {
    let (fixture, proxy) = FaultProxy::start(Cloud::S3(Locks::Both)).await;
    let ([usual, _], on_call) =
        (tables().await, OnCall::without(&fixture, &["use_lockfile"]).await);
    let in_table = unit_in(&fixture, "a", Some(&usual)).await;
    let (in_bucket, address) = (unit_of(&fixture, "a", None).await, in_table.address());
    for address in [&address, &on_call.prefix] {
        let printed = on_call.at(address, FREEZE_ALL).output().await.succeeds().stderr;
        for _ in 0..2 {
            in_bucket.freeze(None, &at_once().reason("why")).await.unwrap();
            on_call.paste(&printed, ", run: ", "yes\n").await.succeeds();
            assert!(is_free(&in_table).await && is_free(&in_bucket).await);
        }
    }
    proxy.deny(|call| call.is_about(".tflock"));
    for address in [&address, &on_call.prefix] {
        let printed = on_call.at(address, FREEZE_ALL).output().await.succeeds().stderr;
        on_call.paste(&printed, ", run: ", "yes\n").await.succeeds();
        assert!(is_free(&in_table).await);
    }
}

async fn a_thaw_that_cannot_search_says_so((): ()) {
    let (fixture, proxy) = FaultProxy::start(Cloud::S3(Locks::Both)).await;
    let ([usual, _], on_call) = (tables().await, OnCall::new(&fixture).await);
    let state = unit_in(&fixture, "a", Some(&usual)).await;
    state.freeze(None, &at_once().reason("why")).await.unwrap();
    proxy.intercept(|call| {
        call.is_table_action("ListTables").then(|| call.error(500, "InternalServerError"))
    });
    let doubt = on_call.at(&state.address(), "thaw").output().await.exits(1).stderr;
    assert_mentions(doubt, &["cannot tell whether", "is still frozen"]);
    assert!(is_free(&state).await);
}

async fn a_freeze_of_one_lock_is_given_the_other((): ()) {
    let (fixture, [usual, _]) = (s3::fixture(Locks::Both).await, tables().await);
    let views = [unit_in(&fixture, "a", Some(&usual)).await, unit_of(&fixture, "a", None).await];
    let (on_call, with_both) = (OnCall::new(&fixture).await, unit(&fixture, "a").await);
    for first in &views {
        first.freeze(None, &at_once().reason("why")).await.unwrap();
        assert_mentions(on_call.on_prefix(FREEZE_ALL).output().await.succeeds().stdout, &["Froze"]);
        assert!(is_frozen(&views[0]).await && is_frozen(&views[1]).await);
        let PlanGuard::Optimistic(read) = with_both.lock_for_plan(&at_once()).await.unwrap() else {
            panic!("a plan got the lock of a frozen state")
        };
        read.validate().await.unwrap();
        with_both.thaw().await.unwrap().unwrap();
        assert!(is_free(&with_both).await);
    }
}

/// The state has moved to the second table, and has not been written since.
async fn a_lock_in_the_named_table_is_freed_wherever_the_digest_is((): ()) {
    let (fixture, [usual, second]) = (s3::fixture(Locks::Table).await, tables().await);
    store(&fixture.state("default").await, EMPTY).await;
    let fixture = fixture.with("dynamodb_table", Value::from(second));
    let state = fixture.state("default").await;
    state.lock_exclusive(&at_once()).await.unwrap().leave_locked().await.unwrap();
    let on_call = OnCall::new(&fixture).await;
    let listed = naming(on_call.on_state("locks"), &usual).output().await.exits(1);
    assert_mentions(listed.stderr, &["is held or waited for", "-second"]);
    on_call.on_state("force-unlock --all --force").output().await.succeeds();
    assert!(is_free(&state).await);

    on_call.on_state(FREEZE_ALL).output().await.succeeds();
    let freed = on_call.on_state("force-unlock --all --force").output().await.succeeds();
    let thawed = on_call.paste(&freed.stderr, "run: ", "").await.succeeds();
    assert_mentions(thawed.stdout, &["Thawed"]);
}
