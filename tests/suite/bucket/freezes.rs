//! `freeze` and `thaw`.

use std::time::Duration;

use nix::sys::signal::Signal;
use serde_json::{Value, json};
use tflatch::ErrorKind;
use tflatch_tests::fixtures::{local, s3};
use tflatch_tests::plugin::{self, Plugin, clean};
use tflatch_tests::replica::{self, Replica};
use tflatch_tests::{
    Cloud, FaultProxy, Fixture, Launch, Locks, Project, Tool, assert_mentions, required_variable,
};

use super::{OnCall, addresses_in, stored_unit, unit, unit_setting};
use crate::commands::directory;
use crate::commands::locks::exec;
use crate::conformance::{EMPTY, at_once, existing, store};
use crate::interop::{APPLY, PATIENT_APPLY, PATIENT_PLAN};
use crate::provider::until;

const FREEZE: &str = "freeze --reason Year-end";
const FREEZE_ALL: &str = "freeze --reason Year-end --force";

trials! {
    in_each_cloud_project: [applies_stop_and_plans_go_on],
    on_each_cloud: [the_next_run_lifts_one_that_has_ended],
    once_per_cloud: [
        a_prefix_is_shown_frozen_and_thawed,
        the_server_honours_it,
        reads_go_on_and_a_thaw_spoils_none,
    ],
    on(&Cloud::ONE_EACH): [
        it_queues_behind_what_is_running,
        those_that_failed_are_named_and_a_second_run_finishes_the_job,
    ],
    with_each_tool: [a_terragrunt_tree_is_frozen_from_outside],
    once: [
        one_that_would_stop_nobody_is_refused,
        a_shorter_freeze_does_not_pass_for_this_one,
        a_prefix_without_its_slash_is_pointed_out,
        a_thaw_leaves_no_half_of_a_freeze,
        only_states_are_frozen_whatever_their_names,
        an_interrupt_says_which_states_are_frozen,
    ],
}

/// Says who, why and until when, and not how to break it.
fn assert_explains(refusal: &str) {
    assert_mentions(refusal, &["frozen by ", "@", "Year-end", "until "]);
    assert!(!refusal.contains("force-unlock") && !refusal.contains("tflatch thaw"), "{refusal}");
}

async fn applies_stop_and_plans_go_on(project: Project) {
    project.unwrapped(APPLY).output().await.succeeds();
    let on_call = OnCall::new(&project.fixture).await;
    let frozen = on_call.on_state(FREEZE).args("--for 1h").output().await.succeeds();
    assert_mentions(&frozen.stdout, &["Froze ", " UTC"]);

    let refusal = project.unwrapped(APPLY).output().await.exits(1).stderr;
    assert_mentions(refusal, &["Year-end", "tflatch-freeze", "until=20"]);
    assert_explains(&project.wrapped(APPLY).output().await.exits(1).stderr);
    let drift = project.wrapped("plan -refresh-only -detailed-exitcode").output().await.succeeds();
    assert_eq!(drift.stderr, "");

    let apply = project.wrapped(PATIENT_APPLY).args("-var value=two").gated().await;
    assert_explains(&apply.reports("place 1").await);
    for line in ["plan", PATIENT_PLAN] {
        project.wrapped(line).at_once().output().await.succeeds();
    }
    assert_eq!(project.wrapped("output -raw value").output().await.succeeds().stdout, "one");
    let listed = on_call.on_prefix("locks").output().await.succeeds().stdout;
    assert_mentions(listed, &["frozen ", " freeze ", "UTC: Year-end", "waits 1"]);
    assert!(!apply.has_started());
    on_call.paste(&frozen.stderr, "to lift it, run: ", "").await.succeeds();
    apply.finish().await.succeeds();
    project.fixture.assert_unlocked("default").await;
}

async fn the_next_run_lifts_one_that_has_ended(fixture: Fixture) {
    let (state, reason) = (existing(&fixture).await, at_once().reason("why"));
    for is_plan in [true, false] {
        state.freeze(Some(Duration::from_secs(1)), &reason).await.unwrap();
        until(&state, "it ends", |report| report.freeze().is_none()).await;
        let lock = &state.locks().await.unwrap().holders[0];
        assert!(lock.freeze.unwrap().has_ended() && !lock.stale && lock.is_lasting());
        match is_plan {
            true => state.lock_shared(&at_once()).await.unwrap().release().await.unwrap(),
            false => state.take_turn(&at_once()).await.unwrap().release().await.unwrap(),
        }
        fixture.assert_unlocked("default").await;
    }
}

async fn a_prefix_is_shown_frozen_and_thawed(fixture: Fixture) {
    let on_call = OnCall::new(&fixture).await;
    let blue = fixture.state("blue").await;
    store(&blue, EMPTY).await;
    let states = [existing(&fixture).await, blue, stored_unit(&fixture, "a/b").await];
    let asked = on_call.on_prefix(FREEZE).fed("no\n").await.exits(1).stderr;
    assert_mentions(&asked, &["freezes 3 states", "created later is not frozen", "not confirmed"]);
    for state in &states {
        assert!(asked.contains(&state.address()) && state.locks().await.unwrap().is_free());
    }
    let frozen = on_call.on_prefix(FREEZE).fed("yes\n").await.succeeds();
    assert_mentions(&frozen.stdout, &["3 of 3 states frozen", "until it is thawed"]);
    for state in &states {
        assert_explains(&state.lock_exclusive(&at_once()).await.unwrap_err().to_string());
    }

    let later = stored_unit(&fixture, "later").await;
    on_call.at(&later.address(), "lock --reason mine").output().await.succeeds();
    on_call.on_prefix("thaw").fed("").await.exits(1);
    let thawed =
        on_call.paste(&frozen.stderr, "to lift the freeze, run: ", "yes\n").await.succeeds();
    assert_mentions(thawed.stdout, &["3 of 3 states thawed"]);
    assert_mentions(
        on_call.on_prefix("thaw").output().await.succeeds().stdout,
        &["Nothing is frozen"],
    );
    assert_mentions(
        on_call.at(&later.address(), "thaw").output().await.succeeds().stdout,
        &["not frozen"],
    );
    let left =
        on_call.on_prefix("locks --json").output().await.succeeds().json()["workspaces"].take();
    assert_eq!(
        (addresses_in(&left), &left[0]["holders"][0]["reason"]),
        (vec![&*later.address()], &json!("mine"))
    );
}

async fn the_server_honours_it(fixture: Fixture) {
    let project = directory(fixture);
    let state = existing(&project.fixture).await;
    let server = Replica::start(project.tflatch("serve --allow-blind-unlock")).await;
    project.tflatch(FREEZE).output().await.succeeds();
    // The second is behind the first in the ledger.
    for id in ["first", "second"] {
        assert_explains(&server.remote(id).lock(replica::APPLY).await.is(423).text());
    }
    server.remote("blind").send("UNLOCK", "", "").await.is(403);
    server.remote("first").write_without_id(EMPTY).await.is(423);
    server.remote("first").read().await.is(200);
    assert!(state.locks().await.unwrap().freeze().is_some());
    project.tflatch("thaw").output().await.succeeds();
    server.remote("first").lock_when_free(replica::APPLY).await;
}

async fn reads_go_on_and_a_thaw_spoils_none(fixture: Fixture) {
    let project = directory(fixture);
    let state = existing(&project.fixture).await;
    project.tflatch(FREEZE).output().await.succeeds();
    let commands = [exec(&project, "--shared"), exec(&project, "--shared --lock-timeout 2m")];
    for command in &commands {
        command.prints("running").await;
    }
    let read = state.read_optimistically(&at_once()).await.unwrap();
    project.tflatch("thaw").output().await.succeeds();
    read.validate().await.unwrap();
    for command in commands {
        command.finish().await.exits(7);
    }

    // One that a writer was waiting behind is void once that writer may have run.
    project.tflatch(FREEZE).output().await.succeeds();
    let writer = exec(&project, "--exclusive --lock-timeout 2m");
    writer.reports("frozen by").await;
    let plugin = Plugin::start(plugin::launch(&project.fixture)).await;
    clean(plugin.client.read_data("tflatch_remote_state", &project.fixture, json!({})).await);
    plugin.shut_down().await;
    let read = state.read_optimistically(&at_once()).await.unwrap();
    project.tflatch("thaw").output().await.succeeds();
    writer.finish().await.exits(7);
    assert_eq!(read.validate().await.unwrap_err().kind(), ErrorKind::LockLost);
}

async fn it_queues_behind_what_is_running(cloud: Cloud) {
    let project = Project::init(FaultProxy::start(cloud).await.0, Tool::Terraform).await;
    let (on_call, other) =
        (OnCall::new(&project.fixture).await, stored_unit(&project.fixture, "z").await);
    let apply = project.unwrapped(APPLY).running().await;
    let freeze = on_call.on_prefix(FREEZE_ALL).spawn();
    assert_mentions(freeze.reports("place 1").await, &[&on_call.state, "(apply"]);
    until(&other, "the other is frozen meanwhile", |report| report.freeze().is_some()).await;
    let plan = project.wrapped(PATIENT_PLAN).waiting(1).await;
    apply.finish().await.succeeds();
    assert_mentions(freeze.finish().await.succeeds().stdout, &["2 of 2 states frozen"]);
    assert_mentions(plan.finish().await.succeeds().stdout, &["No changes"]);
}

async fn those_that_failed_are_named_and_a_second_run_finishes_the_job(cloud: Cloud) {
    let (fixture, proxy) = FaultProxy::start(cloud).await;
    let on_call = OnCall::new(&fixture).await;
    let mut states = Vec::new();
    for name in ["denied", "good", "locked"] {
        states.push(stored_unit(&fixture, name).await);
    }
    let lasting = on_call.at(&states[2].address(), "lock --reason mine").output().await.succeeds();
    proxy.deny_writes(|call| call.target().contains("denied") || call.body_has("/denied/"));
    let freeze = || on_call.on_prefix(FREEZE_ALL).args("--for 1h --json");
    let outcome = |json: Value| -> Value {
        let states = json["states"].as_array().unwrap().iter();
        states.map(|it| json!([it["changed"], it["error"]["kind"]])).collect()
    };
    let first = freeze().output().await.exits(1).json();
    assert_eq!(
        addresses_in(&first["states"]),
        states.iter().map(|it| it.address()).collect::<Vec<_>>()
    );
    assert_eq!(outcome(first), json!([[false, "denied"], [true, null], [false, "locked"]]));
    let text = on_call.on_prefix(FREEZE_ALL).args("--for 1h").output().await.exits(1).stdout;
    assert_mentions(
        text,
        &[&format!("Not frozen: {}", states[0].address()), "1 of 3 states frozen. Deal"],
    );

    proxy.pass_all();
    on_call.paste(&lasting.stderr, "someone runs: ", "yes\n").await.succeeds();
    let second = freeze().output().await.succeeds().json();
    assert_eq!(outcome(second), json!([[true, null], [false, null], [true, null]]));
}

/// The two tools take a cloud each, as a dozen units take long.
async fn a_terragrunt_tree_is_frozen_from_outside(tool: Tool) {
    let cloud = if tool == Tool::Tofu { Cloud::S3(Locks::Both) } else { Cloud::Gcs };
    let project = Project::new(FaultProxy::start(cloud).await.0, tool);
    let fixture = &project.fixture;
    for index in 0..12 {
        let name = format!("team{}/unit{index}", index % 3);
        let ((setting, value), mut settings) =
            (unit_setting(fixture, &name), fixture.settings.clone());
        settings[setting] = value.into();
        let backend = json!({ "terraform": { "backend": { fixture.kind: settings } } });
        let write = |file: &str, text: &str| project.write(&format!("live/{name}/{file}"), text);
        write("backend.tf.json", &backend.to_string());
        write("main.tf", "output \"value\" { value = 1 }");
        let dependency =
            "dependency \"base\" { config_path = \"../unit0\" }\ninputs = dependency.base.outputs";
        write("terragrunt.hcl", if index == 3 { dependency } else { "" });
    }
    std::fs::create_dir(project.path("bin")).unwrap();
    let link = project.path("bin").join(tool.name());
    std::os::unix::fs::symlink(tflatch_tests::tflatch_path(), &link).unwrap();
    let terragrunt = |command: &str| {
        let launch = Launch::new(required_variable("TFLATCH_TEST_TERRAGRUNT").as_ref(), fixture);
        let launch = launch.tool_on_path(tool).by_default().env("TG_TF_PATH", &link);
        let options = "run --all --non-interactive --queue-ignore-errors --parallelism 2 --working-dir live --";
        launch.env("TG_NO_TIPS", "true").args(options).args(command)
    };
    terragrunt("apply").output().await.succeeds();

    let on_call = OnCall::new(fixture).await;
    let frozen = on_call.on_prefix(FREEZE_ALL).output().await.succeeds().stdout;
    assert_mentions(frozen, &["12 of 12 states frozen"]);
    terragrunt("plan").output().await.succeeds();
    let team = format!("{}team1/", on_call.prefix);
    assert_mentions(
        on_call.at(&team, "thaw --force").output().await.succeeds().stdout,
        &["4 of 4"],
    );
    let refusals = terragrunt("apply").output().await.exits(1);
    assert_eq!(refusals.stdout.matches("Apply complete").count(), 4, "{refusals}");
    let locks = on_call.on_prefix("locks --json").output().await.succeeds().json();
    assert_eq!(addresses_in(&locks["workspaces"]).len(), 8);
}

async fn one_that_would_stop_nobody_is_refused((): ()) {
    for (fixture, why) in [
        // Its runs have never used this table.
        (s3::fixture(Locks::Table).await, "may take another lock"),
        (s3::fixture(Locks::Neither).await, "ask for no locking"),
        (local::fixture().await, "no lock that outlasts"),
    ] {
        fixture.raw.put_state("default", EMPTY).await;
        assert_mentions(directory(fixture).tflatch(FREEZE).output().await.exits(1).stderr, &[why]);
    }
}

async fn a_shorter_freeze_does_not_pass_for_this_one((): ()) {
    let project = directory(s3::fixture(Locks::File).await);
    existing(&project.fixture).await;
    let freeze = |line| project.tflatch("freeze --reason").args(line).output();
    freeze("first --for 1h").await.succeeds();
    for line in ["first --for 1h", "second --for 10m"] {
        assert_mentions(freeze(line).await.succeeds().stdout, &["already frozen", "first"]);
    }
    for line in ["second --for 2h", "first", "first --for 48h"] {
        assert_mentions(freeze(line).await.exits(1).stderr, &["did not freeze", "ends sooner"]);
    }
    assert_mentions(freeze("third --for 0s").await.exits(1).stderr, &["above zero"]);
}

async fn a_prefix_without_its_slash_is_pointed_out((): ()) {
    let fixture = s3::fixture(Locks::File).await;
    existing(&fixture).await;
    let on_call = OnCall::new(&fixture).await;
    for line in [FREEZE, "thaw"] {
        let mistaken = on_call.at(on_call.prefix.trim_end_matches('/'), line);
        assert_mentions(mistaken.output().await.exits(1), &["end it with /"]);
    }
}

async fn a_thaw_leaves_no_half_of_a_freeze((): ()) {
    let fixture = s3::fixture(Locks::Both).await;
    let state = existing(&fixture).await;
    for (name, value) in [("use_lockfile", json!(false)), ("dynamodb_table", Value::Null)] {
        state.freeze(None, &at_once().reason("why")).await.unwrap();
        let with_one_lock = tflatch::open(&fixture.config().set(name, value)).await.unwrap();
        with_one_lock.state("default").unwrap().thaw().await.unwrap().unwrap();
        fixture.assert_unlocked("default").await;
    }
}

async fn only_states_are_frozen_whatever_their_names((): ()) {
    let fixture = s3::fixture(Locks::File).await;
    let (on_call, objects) =
        (OnCall::new(&fixture).await, s3::Store::of(&fixture, Locks::File).await);
    objects.put_object("default", ".zip", b"PK").await;
    let refusal = on_call.on_prefix(FREEZE_ALL).output().await.exits(1).stderr;
    assert_mentions(refusal, &["no object below", "is a state"]);
    objects.put_object("default", "-unnamed", EMPTY).await;
    let frozen = on_call.on_prefix(FREEZE_ALL).arg("--json").output().await.succeeds().json();
    assert_eq!(addresses_in(&frozen["states"]), [format!("{}-unnamed", on_call.state)]);
}

async fn an_interrupt_says_which_states_are_frozen((): ()) {
    let fixture = s3::fixture(Locks::Both).await;
    let (on_call, free) = (OnCall::new(&fixture).await, stored_unit(&fixture, "free").await);
    let busy = unit(&fixture, "being-created").await;
    let lock = busy.lock_exclusive(&at_once()).await.unwrap();
    let freeze = on_call.on_prefix(FREEZE_ALL).spawn();
    freeze.reports("place 1").await;
    until(&free, "it is frozen", |it| it.freeze().is_some_and(|it| it.renewed.is_none())).await;
    freeze.signal(Signal::SIGINT);
    let text = freeze.finish().await.exits(1).stdout;
    assert_mentions(
        text,
        &[&format!("Froze {}", free.address()), &format!("Not frozen: {}", busy.address())],
    );
    lock.release().await.unwrap();
    assert!(busy.locks().await.unwrap().is_free());
}
