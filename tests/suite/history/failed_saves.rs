//! An apply that cannot store its state, and leaves `errored.tfstate`.

use std::future::ready;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use futures::FutureExt;
use nix::sys::signal::Signal;
use serde_json::json;
use tflatch_tests::fixtures::local;
use tflatch_tests::fixtures::s3::s3_error;
use tflatch_tests::{
    Call, Cloud, FaultProxy, Gate, Locks, Output, Project, Tool, assert_mentions, eventually,
};

use super::command_after;
use crate::commands::pushing::ENCRYPTION;
use crate::commands::state::state_with;
use crate::interop::APPLY;

const JOB: &str = "https://ci.example/jobs/7";
const S3: Cloud = Cloud::S3(Locks::Both);

trials! {
    on_with_each_tool(&Cloud::ONE_EACH): [
        a_tool_that_is_shut_out_costs_no_state_and_the_queue_keeps_its_order,
        what_nobody_can_store_keeps_the_state_locked_until_it_is_pushed,
        a_first_apply_that_cannot_save_costs_no_state,
    ],
    on(&Cloud::ONE_EACH): [
        a_tool_that_could_still_unlock_costs_no_state,
        what_another_has_written_meanwhile_is_not_replaced,
    ],
    with_tools(&Tool::RELEASES): [every_release_is_rescued_on_a_new_state_and_an_old_one],
    with_each_tool: [
        keys_that_expire_in_a_first_apply_cost_no_state,
        without_any_keys_the_tools_lock_stays_until_the_push,
        a_save_in_mid_apply_is_told_from_anothers,
    ],
    once: [
        a_file_of_an_earlier_run_or_another_state_is_never_pushed,
        a_write_that_landed_unseen_gets_its_digest,
        an_encrypted_file_is_stored_as_it_is,
        the_tools_own_advice_frees_the_lock,
        a_write_without_the_lock_is_not_taken_for_the_tools,
        the_lock_of_a_run_that_is_alive_is_not_taken_over,
        an_apply_that_outlives_its_wrapper_is_not_taken_over_unasked,
        a_killed_runs_lock_is_not_freed_by_an_earlier_file,
        the_tools_lock_gets_a_reason_only_if_another_can_be_taken,
        the_lock_of_the_next_unwrapped_apply_is_not_taken_for_the_tools,
        a_local_state_is_left_to_the_tool,
    ],
}

/// Denies the requests that match, from now until the result is set to false.
fn deny(proxy: &FaultProxy, matches: fn(&Call) -> bool) -> Arc<AtomicBool> {
    let is_on = Arc::new(AtomicBool::new(true));
    let shared = is_on.clone();
    proxy.deny(move |call| shared.load(Ordering::SeqCst) && matches(call));
    is_on
}

fn writes_the_state(call: &Call) -> bool {
    let is_it = call.is("PUT", ".tfstate") && call.parameter("comp").is_none();
    is_it || call.is_about("/upload/") && call.body_has("terraform_version")
}

async fn applied_once(cloud: Cloud, tool: Tool) -> (Project, FaultProxy) {
    let (fixture, proxy) = FaultProxy::start(cloud).await;
    let project = Project::init(fixture.with_variable("CI_JOB_URL", JOB), tool).await;
    project.unwrapped(APPLY).output().await.succeeds();
    (project, proxy)
}

/// An apply to the value `two`, with the requests that match denied from the middle of it to its end.
async fn failing_apply(
    project: &Project,
    proxy: &FaultProxy,
    matches: fn(&Call) -> bool,
) -> Output {
    let apply = project.wrapped(APPLY).args("-var value=two").running().await;
    let denial = deny(proxy, matches);
    let output = apply.finish().await.exits(1);
    denial.store(false, Ordering::SeqCst);
    assert_mentions(&output, &["Failed to persist state to backend"]);
    output
}

async fn value(project: &Project) -> String {
    project.unwrapped("output -raw value").output().await.succeeds().stdout
}

async fn assert_rescued(project: &Project, apply: &Output) {
    assert_mentions(&apply.stderr, &["stored errored.tfstate as serial", "no need to push it"]);
    assert!(!apply.stderr.contains("tflatch: warning"), "{apply}");
    assert_eq!(value(project).await, "two");
    project.fixture.assert_unlocked("default").await;
}

async fn a_tool_that_is_shut_out_costs_no_state_and_the_queue_keeps_its_order(
    (cloud, tool): (Cloud, Tool),
) {
    let (project, proxy) = applied_once(cloud, tool).await;
    let apply = project.wrapped(APPLY).args("-var value=two").running().await;
    let next = project.wrapped("plan -no-color -var value=two").waiting(1).await;
    let denial = deny(&proxy, |call| !call.is_from_tflatch());
    // The next run's tool has keys of its own.
    proxy.first(move |request| {
        if request.is_from_tflatch() && request.is_write() && request.is_for_lock() {
            denial.store(false, Ordering::SeqCst);
        }
        ready(())
    });
    let apply = apply.finish().await.exits(1);
    let next = next.finish().await.succeeds();
    assert!(!next.stdout.contains("terraform_data.value will be"), "{next}");
    assert_rescued(&project, &apply).await;
}

async fn a_tool_that_could_still_unlock_costs_no_state(cloud: Cloud) {
    let (project, proxy) = applied_once(cloud, Tool::Terraform).await;
    let apply =
        failing_apply(&project, &proxy, |it| writes_the_state(it) && !it.is_from_tflatch()).await;
    assert_rescued(&project, &apply).await;
    project.unwrapped("state push errored.tfstate").output().await.succeeds();
}

async fn a_first_apply_that_cannot_save_costs_no_state((cloud, tool): (Cloud, Tool)) {
    let (fixture, proxy) = FaultProxy::start(cloud).await;
    let project = Project::init(fixture, tool).await;
    let apply = failing_apply(&project, &proxy, |it| writes_the_state(it) && !it.is_from_tflatch());
    assert_rescued(&project, &apply.await).await;
}

/// Each is shut out altogether, so its lock has to be recognised by its log.
async fn every_release_is_rescued_on_a_new_state_and_an_old_one(tool: Tool) {
    let (fixture, proxy) = FaultProxy::start(Cloud::S3(Locks::Table)).await;
    let project = Project::init(fixture, tool).await;
    let denials: [fn(&Call) -> bool; 2] =
        [|it| it.is_write() && !it.is_from_tflatch(), |it| !it.is_from_tflatch()];
    for is_denied in denials {
        assert_rescued(&project, &failing_apply(&project, &proxy, is_denied).await).await;
        project.unwrapped(APPLY).output().await.succeeds();
    }
}

async fn a_killed_runs_lock_is_not_freed_by_an_earlier_file((): ()) {
    let (project, proxy) = applied_once(S3, Tool::Tofu).await;
    failing_apply(&project, &proxy, |it| writes_the_state(it) && !it.is_from_tflatch()).await;
    let killed = project.wrapped(APPLY).env("TFLATCH_LEASE", "4s").running().await;
    killed.signal_group(Signal::SIGKILL);
    let blocked = project.wrapped("plan").output().await.exits(1).stderr;
    let (push, _) = command_after(&blocked, "store it: `").split_once('`').unwrap();
    let push = project.pasted(push).in_directory(project.fixture.directory());
    assert_mentions(push.fed("yes\n").await.exits(1), &["may be an earlier run's", "force-unlock"]);
    assert_eq!(project.fixture.raw.native_locks("default").await.len(), 2);
}

/// The tool then never stores the digest.
async fn a_write_that_landed_unseen_gets_its_digest((): ()) {
    let (project, proxy) = applied_once(S3, Tool::Terraform).await;
    proxy.around(|call, next| {
        let denial = (writes_the_state(&call) && !call.is_from_tflatch()).then(|| call.denial());
        next(call).map(|answer| denial.or(answer))
    });
    assert_rescued(&project, &failing_apply(&project, &proxy, |_| false).await).await;
}

async fn an_encrypted_file_is_stored_as_it_is((): ()) {
    let (fixture, proxy) = FaultProxy::start(S3).await;
    let project =
        Project::init(fixture.with_variable("TF_ENCRYPTION", ENCRYPTION), Tool::Tofu).await;
    project.unwrapped(APPLY).output().await.succeeds();
    assert_rescued(&project, &failing_apply(&project, &proxy, |it| !it.is_from_tflatch()).await)
        .await;
}

/// With keys in a shared file, which the tool reads once.
async fn with_keys_that_expire(tool: Tool) -> (Project, impl Fn()) {
    let (mut fixture, proxy) = FaultProxy::start(S3).await;
    fixture.settings.retain(|name, _| name != "access_key" && name != "secret_key");
    let project = Project::new(fixture.with("max_retries", 1), tool);
    issue_keys(&project, "first");
    project.unwrapped("init").output().await.succeeds();
    let expire = move || {
        proxy.around(|call, next| match call.header("x-amz-security-token") {
            Some("first") if call.is_for_table() => {
                ready(Some(call.error(400, "ExpiredTokenException"))).boxed()
            }
            Some("first") => ready(Some(s3_error(400, "ExpiredToken", "It has expired."))).boxed(),
            _ => next(call),
        });
    };
    (project, expire)
}

fn issue_keys(project: &Project, token: &str) {
    let keys = format!(
        "aws_access_key_id={token}\naws_secret_access_key=dummy\naws_session_token={token}"
    );
    project.write(".aws/credentials", format!("[default]\n{keys}\n"));
}

async fn keys_that_expire_in_a_first_apply_cost_no_state(tool: Tool) {
    let (project, expire) = with_keys_that_expire(tool).await;
    let apply = project.wrapped(APPLY).args("-var value=two").running().await;
    issue_keys(&project, "second");
    expire();
    assert_rescued(&project, &apply.finish().await.exits(1)).await;
    assert_mentions(&project.tflatch("state pull").output().await.json()["lineage"], &["-"]);
}

async fn without_any_keys_the_tools_lock_stays_until_the_push(tool: Tool) {
    let (project, expire) = with_keys_that_expire(tool).await;
    project.unwrapped(APPLY).output().await.succeeds();
    let apply =
        project.wrapped(APPLY).args("-var value=two").env("TFLATCH_LEASE", "8s").running().await;
    expire();
    let apply = apply.finish().await.exits(1);
    assert_mentions(&apply.stderr, &["cannot store errored.tfstate", "Its own lock stays"]);
    assert!(!apply.stderr.contains("tflatch force-unlock"), "{apply}");

    issue_keys(&project, "second");
    assert_eq!(project.fixture.raw.native_locks("default").await.len(), 2);
    assert_mentions(command_after(&apply.stderr, "and run: "), &["--take-over"]);
    // Others wait out its lease, and are then told the same way out.
    let blocked = project.wrapped("plan").output().await.exits(1).stderr;
    let listed = project.tflatch("locks --stale").output().await.exits(1).stdout;
    let push = command_after(&listed, "store that with: ");
    assert_mentions(&blocked, &["may have failed to save", "--take-over"]);
    assert_mentions(project.tflatch("force-unlock --all").output().await.exits(1), &["may lack"]);
    project.pasted(push).in_directory(project.fixture.directory()).fed("yes\n").await.succeeds();
    assert_eq!(value(&project).await, "two");
    assert_eq!(project.fixture.raw.native_locks("default").await.len(), 0);
}

async fn what_nobody_can_store_keeps_the_state_locked_until_it_is_pushed(
    (cloud, tool): (Cloud, Tool),
) {
    let (project, proxy) = applied_once(cloud, tool).await;
    let apply = failing_apply(&project, &proxy, writes_the_state).await;
    assert_mentions(&apply.stderr, &["cannot store errored.tfstate", "It stays locked"]);

    let blocked = project.unwrapped("plan -no-color").output().await.exits(1);
    assert_mentions(blocked, &["could not save its changes", JOB, "Who:"]);
    let blocked = project.wrapped("plan").output().await.exits(1);
    assert_mentions(&blocked, &[JOB, "get that file, and store it: tflatch state push"]);
    let behind = project.tflatch("state pull").output().await.succeeds().stdout;
    assert_mentions(project.tflatch("state push -").fed(behind).await.exits(1), &["cannot lock"]);

    project.pasted(command_after(&apply.stderr, "and run: ")).output().await.succeeds();
    assert_eq!(value(&project).await, "two");
    project.fixture.assert_unlocked("default").await;
}

async fn the_tools_lock_gets_a_reason_only_if_another_can_be_taken((): ()) {
    type Matcher = fn(&Call) -> bool;
    let cases: [(Matcher, _); 2] = [
        (|it| !it.is_from_tflatch() || writes_the_state(it), "could not save"),
        (|it| !it.is_from_tflatch() || it.method() == "PUT", "OperationTypeApply"),
    ];
    for (is_denied, record) in cases {
        let (project, proxy) = applied_once(S3, Tool::Tofu).await;
        let apply = failing_apply(&project, &proxy, is_denied).await;
        let locks = project.fixture.raw.native_locks("default").await;
        assert!(locks.len() == 2 && locks.iter().all(|it| it.contains(record)), "{locks:?}");
        project.pasted(command_after(&apply.stderr, "and run: ")).fed("yes\n").await.succeeds();
        assert_eq!(value(&project).await, "two");
        project.fixture.assert_unlocked("default").await;
    }
}

/// The tool saves after the first resource that ends 20 seconds or more into the apply. Another run with
/// `-lock=false` that began from the same state would store the same serial.
async fn a_save_in_mid_apply_is_told_from_anothers(tool: Tool) {
    let with_rival = async |has_rival: bool| {
        let (project, proxy) = applied_once(Cloud::Gcs, tool).await;
        let (gate, raw) = (Gate::closed().await, &project.fixture.raw);
        let step = |after: &str, command: &str| json!({ "depends_on": [after], "provisioner": { "local-exec": { "command": command } } });
        let steps = json!({
            "slow": step("terraform_data.value", "sleep 21"),
            "last": step("terraform_data.slow", &format!("curl --disable --silent {}", gate.url())),
        });
        project
            .write("steps.tf.json", json!({ "resource": { "terraform_data": steps } }).to_string());
        let state = project.fixture.state("default").await;
        let before = state.version().await.unwrap();
        let apply = project.wrapped(APPLY).args("-var value=two");
        let apply = apply.env("TFLATCH_LOG", "tflatch::state=debug").spawn();
        eventually("the last resource", gate.reached()).await;
        let saved = state.version().await.unwrap();
        assert_ne!(saved, before);
        apply.reports(saved.unwrap().as_str()).await;
        let theirs = String::from_utf8(raw.state("default").await.unwrap())
            .unwrap()
            .replace("two", "theirs");
        if has_rival {
            raw.put_state("default", theirs.as_bytes()).await;
        }
        deny(&proxy, |call| writes_the_state(call) && !call.is_from_tflatch());
        gate.open();
        let apply = apply.finish().await.exits(1);
        if !has_rival {
            return assert_rescued(&project, &apply).await;
        }
        assert_mentions(apply, &["another run may have written", "It stays locked"]);
        assert_eq!(raw.state("default").await.unwrap(), theirs.as_bytes());
    };
    tokio::join!(with_rival(false), with_rival(true));
}

/// The wrapper has never seen the tool's lock, and the same user's next run holds when it first looks.
async fn the_lock_of_the_next_unwrapped_apply_is_not_taken_for_the_tools((): ()) {
    let (project, proxy) = applied_once(Cloud::S3(Locks::File), Tool::Tofu).await;
    let is_blind = deny(&proxy, |call| call.is_from_tflatch() && call.is_for_lock());
    is_blind.store(false, Ordering::SeqCst);
    let blinds = is_blind.clone();
    proxy.first(move |request| {
        blinds.fetch_or(request.is_for_lock() && !request.is_from_tflatch(), Ordering::SeqCst);
        ready(())
    });
    let apply = project.wrapped(APPLY).args("-var value=two").running().await;
    deny(&proxy, writes_the_state);
    apply.signal(Signal::SIGSTOP);
    apply.gate.open();
    let unwrapped = || project.unwrapped(APPLY).args("-lock-timeout=2m");
    let mut next = unwrapped().gated().await;
    next.gets_in(unwrapped).await;
    proxy.pass_all();
    apply.signal(Signal::SIGCONT);
    apply.reports("place 1 in the queue").await;
    next.finish().await.succeeds();
    assert_mentions(apply.finish().await.exits(1), &["another run may have written"]);
    assert_eq!(value(&project).await, "one");
}

/// Terraform makes the backup before it takes in any change, so its file then holds the old state.
async fn a_local_state_is_left_to_the_tool((): ()) {
    let project = Project::init(local::fixture().await, Tool::Terraform).await;
    project.unwrapped(APPLY).output().await.succeeds();
    let apply = project.wrapped(APPLY).args("-var value=two -backup=absent/backup");
    let apply = apply.output().await.exits(1);
    assert!(
        project.path("errored.tfstate").exists() && !apply.stderr.contains("tflatch"),
        "{apply}"
    );
}

async fn the_tools_own_advice_frees_the_lock((): ()) {
    let (project, proxy) = applied_once(S3, Tool::Terraform).await;
    failing_apply(&project, &proxy, writes_the_state).await;
    project.wrapped("state push errored.tfstate").output().await.succeeds();
    assert_eq!(value(&project).await, "two");
    project.fixture.assert_unlocked("default").await;
}

/// The file's serial may be far ahead, as each save that fails raises it. So the other's is not raised.
async fn what_another_has_written_meanwhile_is_not_replaced(cloud: Cloud) {
    let (project, proxy) = applied_once(cloud, Tool::Tofu).await;
    let apply = project.wrapped(APPLY).args("-var value=two").running().await;
    project.tflatch("force-unlock --all --force").output().await.succeeds();
    let theirs =
        project.tflatch("state pull").output().await.stdout.replace("\"one\"", "\"theirs\"");
    crate::conformance::store(&project.fixture.state("default").await, theirs.as_bytes()).await;
    deny(&proxy, |call| writes_the_state(call) && !call.is_from_tflatch());

    let apply = apply.finish().await.exits(1);
    assert_mentions(&apply.stderr, &["another run may have written", "It stays locked"]);
    assert_eq!(project.fixture.raw.state("default").await.unwrap(), theirs.as_bytes());
    assert_mentions(
        project.fixture.raw.native_locks("default").await.concat(),
        &["could not save"],
    );

    project.tflatch("locks --stale").output().await.exits(1);
    let diff =
        project.tflatch("state diff current errored.tfstate --values").output().await.succeeds();
    assert_mentions(diff, &[r#""theirs" -> "two""#]);
    let push = command_after(&apply.stderr, "and run: ");
    assert_mentions(project.pasted(push).output().await.exits(1), &["tflatch state push --force"]);
    let forced = project.tflatch("state push --force errored.tfstate").output().await.succeeds();
    assert_mentions(forced, &["saved the previous state"]);
    project.fixture.assert_unlocked("default").await;
}

async fn the_lock_of_a_run_that_is_alive_is_not_taken_over((): ()) {
    let (project, _proxy) = applied_once(S3, Tool::Tofu).await;
    let wrapped = project.wrapped(APPLY).env("TFLATCH_LEASE", "8s");
    let runs = [
        (wrapped, "yes\n", ["lease run out", "is still running"]),
        (project.unwrapped(APPLY), "", ["Has that run ended?", "not confirmed"]),
    ];
    project.write("pulled.tfstate", project.tflatch("state pull").output().await.stdout);
    for (apply, answer, refusal) in runs {
        let apply = apply.running().await;
        let locks = project.tflatch("locks --json").output().await.succeeds().json();
        let id = locks["workspaces"][0]["holders"][0]["id"].as_str().unwrap();
        let push = project.tflatch("state push pulled.tfstate --take-over").arg(id);
        assert_mentions(push.fed(answer).await.exits(1), &refusal);
        apply.finish().await.succeeds();
    }
}

async fn an_apply_that_outlives_its_wrapper_is_not_taken_over_unasked((): ()) {
    let (project, _proxy) = applied_once(S3, Tool::Tofu).await;
    project.write("pulled.tfstate", project.tflatch("state pull").output().await.stdout);
    let apply = project.wrapped(APPLY).env("TFLATCH_LEASE", "4s").running().await;
    apply.signal(Signal::SIGKILL);
    let blocked = project.wrapped("plan").output().await.exits(1).stderr;
    let (push, _) = command_after(&blocked, "store it: `").split_once('`').unwrap();
    let push = project.pasted(&push.replace("errored.tfstate", "pulled.tfstate"));
    let refused = push.in_directory(project.fixture.directory()).output().await.exits(1);
    assert_mentions(refused, &["stale", "Has that run ended?", "not confirmed"]);
    assert_eq!(project.fixture.raw.native_locks("default").await.len(), 2);
    assert_mentions(apply.finish().await.stdout, &["Apply complete"]);
}

async fn a_write_without_the_lock_is_not_taken_for_the_tools((): ()) {
    let (project, proxy) = applied_once(Cloud::Gcs, Tool::Tofu).await;
    let (apply, raw) =
        (project.wrapped(APPLY).args("-var value=two").running().await, &project.fixture.raw);
    let theirs =
        String::from_utf8(raw.state("default").await.unwrap()).unwrap().replace("one", "theirs");
    raw.put_state("default", theirs.as_bytes()).await;
    deny(&proxy, |call| !call.is_from_tflatch());
    assert_mentions(
        apply.finish().await.exits(1),
        &["another run may have written", "It stays locked"],
    );
    assert_eq!(raw.state("default").await.unwrap(), theirs.as_bytes());
}

async fn a_file_of_an_earlier_run_or_another_state_is_never_pushed((): ()) {
    let (project, _proxy) = applied_once(S3, Tool::Tofu).await;
    let before = project.tflatch("state pull").output().await.succeeds();
    let earlier = state_with(9, before.json()["lineage"].as_str().unwrap(), "earlier");
    project.write("failing.tf", "resource \"terraform_data\" \"x\" {\n count = length(data.terraform_remote_state.gate[0].outputs.none)\n}");
    for (meanwhile, says) in [
        (&earlier, false),
        (&state_with(9, "other", "v"), true),
        (&state_with(0, "", "first"), true),
    ] {
        project.write("errored.tfstate", &earlier);
        let apply = project.wrapped(APPLY).running().await;
        project.write("errored.tfstate", meanwhile);
        let apply = apply.finish().await.exits(1);
        assert_eq!(apply.stderr.contains("is another state's"), says, "{apply}");
        assert_eq!(project.tflatch("state pull").output().await.stdout, before.stdout);
        project.fixture.assert_unlocked("default").await;
    }
}
