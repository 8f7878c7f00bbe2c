//! Interrupts: the tool gets each once, and the wrapper releases after it has gone.

use std::fs;
use std::os::unix::process::ExitStatusExt;
use std::sync::Arc;
use std::time::Duration;

use nix::sys::signal::{Signal, kill};
use nix::unistd::Pid;
use tflatch::{ErrorKind, Interrupt};
use tflatch_tests::fixtures::{local, s3};
use tflatch_tests::{
    Cloud, FaultProxy, Gate, Launch, Locks, Process, Project, Tool, assert_mentions, eventually,
};

use super::on_s3;
use crate::conformance::{EMPTY, at_once, contents, patiently};
use crate::interop::{APPLY, PATIENT_APPLY};

trials! {
    with_each_tool: [
        an_interrupted_run_stops_gracefully_and_releases,
        an_interrupted_waiter_leaves_the_queue,
        an_interrupted_apply_saves_what_it_has_made,
        a_second_interrupt_cancels,
        a_killed_wrapper_takes_a_plan_with_it_but_leaves_an_apply,
    ],
    once: [
        a_tool_that_dies_by_a_signal_takes_the_wrapper_with_it,
        each_signal_reaches_the_tool_exactly_once,
        signals_that_come_as_a_pair_are_one_interrupt,
        without_its_signal_monitor_the_wrapper_doubles_no_interrupt,
        a_stalled_signal_monitor_doubles_no_interrupt,
        a_wait_for_a_silent_store_ends_at_the_first_interrupt,
        the_lease_is_renewed_while_the_tool_shuts_down,
        under_nohup_a_hangup_is_no_interrupt,
        a_write_that_has_begun_outlasts_stop_and_cancel,
        a_write_that_has_begun_outlasts_its_future_and_its_guard,
        a_cancel_does_not_wait_for_a_silent_store,
    ],
}

async fn an_interrupted_run_stops_gracefully_and_releases(tool: Tool) {
    let project = Project::init(s3::fixture(Locks::Table).await, tool).await;
    let interrupts = [
        ("plan", Signal::SIGINT, true),
        ("plan", Signal::SIGTERM, false),
        (APPLY, Signal::SIGINT, false),
        (APPLY, Signal::SIGTERM, true),
        (APPLY, Signal::SIGHUP, true),
    ];
    for (line, signal, to_group) in interrupts {
        let run = project.wrapped(line).running().await;
        if to_group {
            run.signal_group(signal)
        } else {
            run.signal(signal)
        }
        run.prints("Interrupt received").await;
        // A run that was all but done may still succeed, so only a death by the signal is wrong.
        let output = run.finish().await;
        assert!(matches!(output.status.code(), Some(0 | 1)), "{output}");
        assert!(!output.to_string().contains("Two interrupts"), "{output}");
        project.fixture.assert_unlocked("default").await;
    }
}

async fn an_interrupted_waiter_leaves_the_queue(tool: Tool) {
    let project = Project::init(local::fixture().await, tool).await;
    let plan = project.wrapped("plan").running().await;
    let apply = project.wrapped(PATIENT_APPLY).env("TFLATCH_STRICT", "0").waiting(1).await;
    apply.signal(Signal::SIGINT);
    assert_mentions(apply.finish().await.exits(1).stderr, &["interrupted while waiting"]);
    project.wrapped("plan").output().await.succeeds();
    plan.finish().await.succeeds();
    project.fixture.assert_unlocked("default").await;
}

async fn a_tool_that_dies_by_a_signal_takes_the_wrapper_with_it((): ()) {
    let project = Project::new(local::fixture().await, Tool::Tofu);
    let output = with_fake_tool(&project, "plan", "kill -USR1 $$").output().await;
    assert_eq!(output.status.signal(), Some(Signal::SIGUSR1 as i32), "{output}");
    project.fixture.assert_unlocked("default").await;
}

/// Runs a shell script in the tool's place.
pub fn with_fake_tool(project: &Project, line: &str, script: &str) -> Launch {
    project.wrapped(line).env("TFLATCH_TOFU", project.fixture.script("fake-tool", script))
}

/// Names each signal that it gets, and ends with its input. Terraform cannot show a third.
///
/// A child does the reading: the shell sleeps through a signal that comes just before `read` blocks,
/// which cannot happen in `wait`.
pub const SIGNAL_PRINTER: &str = r#"
n=0
trap 'n=$((n + 1)); echo "$n INT"; caught=1' INT
trap 'n=$((n + 1)); echo "$n TERM"; caught=1' TERM
exec 3<&0
(trap '' INT TERM; echo ready; while read -r line && [ "$line" != end ]; do :; done) <&3 &
while caught=; wait; [ "$caught" ]; do :; done
echo "$n in all""#;

/// Wraps the printer, and waits until it and the signal monitor are both running.
async fn monitored_printer(project: &Project) -> Process {
    let process = with_fake_tool(project, "apply", SIGNAL_PRINTER).spawn();
    process.prints("ready").await;
    process.has_children_named("fake-tool", 2).await;
    process
}

async fn each_signal_reaches_the_tool_exactly_once((): ()) {
    use Signal::{SIGHUP, SIGINT, SIGTERM};
    const PID: bool = false;
    const GROUP: bool = true;
    let project = Project::new(local::fixture().await, Tool::Tofu);
    let sequences: [&[(Signal, bool, Option<&str>)]; 3] = [
        &[(SIGINT, PID, Some("1 INT")), (SIGINT, GROUP, Some("2 INT"))],
        &[(SIGTERM, GROUP, Some("1 TERM")), (SIGINT, PID, Some("2 INT")), (SIGHUP, GROUP, None)],
        &[(SIGHUP, GROUP, Some("1 INT")), (SIGHUP, PID, None), (SIGINT, GROUP, Some("2 INT"))],
    ];
    for sequence in sequences {
        let process = monitored_printer(&project).await;
        for &(signal, to_group, seen) in sequence {
            if to_group {
                process.signal_group(signal)
            } else {
                process.signal(signal)
            }
            if let Some(seen) = seen {
                process.prints(seen).await;
            }
        }
        // The wrapper handles signals in turn, so a doubled one would come before this.
        process.signal(SIGTERM);
        process.prints("3 TERM").await;
        assert_mentions(process.finish().await.succeeds().stdout, &["3 in all"]);
        project.fixture.assert_unlocked("default").await;
    }
}

fn interrupt_with(process: &Process, children: &[Pid]) {
    assert_eq!(children.len(), 2);
    process.signal(Signal::SIGINT);
    children.iter().for_each(|child| kill(*child, Signal::SIGINT).unwrap());
}

async fn signals_that_come_as_a_pair_are_one_interrupt((): ()) {
    let project = Project::new(local::fixture().await, Tool::Tofu);
    let senders: [fn(&Process); 4] = [
        // As `timeout` does.
        |process| {
            process.signal(Signal::SIGINT);
            process.signal_group(Signal::SIGINT);
        },
        |process| {
            process.signal_group(Signal::SIGHUP);
            process.signal_group(Signal::SIGINT);
        },
        // As `pkill` does, when the wrapper has the tool's name.
        |process| interrupt_with(process, &process.children_named("fake-tool")),
        // As `pkill -f 'fake-tool apply$'` does.
        |process| interrupt_with(process, &process.children_ending_in("/fake-tool apply")),
    ];
    for send in senders {
        let process = monitored_printer(&project).await;
        send(&process);
        process.prints("1 INT").await;
        process.signal(Signal::SIGTERM);
        process.prints("2 TERM").await;
        assert_mentions(process.finish().await.succeeds().stdout, &["2 in all"]);
    }
}

fn send_to_monitor(process: &Process, signal: Signal) {
    let [monitor] = process.children_given("TFLATCH_SIGNAL_WITNESS")[..] else {
        panic!("expected one signal monitor: {process}");
    };
    kill(monitor, signal).unwrap();
}

async fn without_its_signal_monitor_the_wrapper_doubles_no_interrupt((): ()) {
    let project = Project::new(local::fixture().await, Tool::Tofu);
    let process = monitored_printer(&project).await;
    send_to_monitor(&process, Signal::SIGKILL);
    process.signal_group(Signal::SIGINT);
    process.reports("did not pass SIGINT on").await;
    assert_mentions(process.finish().await.succeeds().stdout, &["1 in all"]);
}

async fn a_stalled_signal_monitor_doubles_no_interrupt((): ()) {
    let project = Project::new(local::fixture().await, Tool::Tofu);
    let process = monitored_printer(&project).await;
    send_to_monitor(&process, Signal::SIGSTOP);
    process.signal_group(Signal::SIGINT);
    process.reports("did not pass SIGINT on").await;

    send_to_monitor(&process, Signal::SIGCONT);
    process.signal(Signal::SIGTERM);
    process.prints("2 TERM").await;
    assert_mentions(process.finish().await.succeeds().stdout, &["2 in all"]);
}

async fn a_wait_for_a_silent_store_ends_at_the_first_interrupt((): ()) {
    let silent = Gate::closed().await;
    let project = on_s3(Tool::Tofu).await;
    let cache = project.path(".terraform/terraform.tfstate");
    let endpoint = project.fixture.settings["endpoints"]["s3"].as_str().unwrap();
    fs::write(&cache, fs::read_to_string(&cache).unwrap().replace(endpoint, silent.url())).unwrap();
    let plan = project.wrapped("plan").env("TF_WORKSPACE", "named").spawn();
    eventually("the first request", silent.reached()).await;
    plan.signal(Signal::SIGINT);
    assert_mentions(plan.finish().await.exits(1).stderr, &["error: ", "interrupted while waiting"]);
}

async fn the_lease_is_renewed_while_the_tool_shuts_down((): ()) {
    let project = on_s3(Tool::Tofu).await;
    let plan = with_fake_tool(&project, "plan", SIGNAL_PRINTER).env("TFLATCH_LEASE", "4s").spawn();
    plan.prints("ready").await;
    for seen in ["1 INT", "2 INT"] {
        plan.signal(Signal::SIGINT);
        plan.prints(seen).await;
    }
    let state = project.fixture.state("default").await;
    let refusal =
        state.lock_exclusive(&at_once().timeout(Duration::from_secs(5))).await.unwrap_err();
    assert_eq!(refusal.kind(), ErrorKind::Locked);
    plan.finish().await.succeeds();
    project.fixture.assert_unlocked("default").await;
}

async fn under_nohup_a_hangup_is_no_interrupt((): ()) {
    let project = Project::new(local::fixture().await, Tool::Tofu);
    let fake_tool = project.fixture.script("fake-tool", SIGNAL_PRINTER);
    let nohup =
        Launch::new("/usr/bin/nohup".as_ref(), &project.fixture).arg(tflatch_tests::tflatch_path());
    let process = nohup.args("tofu apply").env("TFLATCH_TOFU", fake_tool).spawn();
    process.prints("ready").await;
    process.signal_group(Signal::SIGHUP);
    process.signal(Signal::SIGTERM);
    process.prints("1 TERM").await;
    assert_mentions(process.finish().await.succeeds().stdout, &["1 in all"]);
}

/// Adds a resource, made after the module's own, whose creation lasts until the run ends.
pub fn add_slow_resource(project: &Project) {
    // `timeout` starts a process group of its own, so that only the tool gets the test's signals.
    let resource = r#"
        resource "terraform_data" "slow" {
          input = terraform_data.value.id
          provisioner "local-exec" { command = "echo half-way && exec timeout 100 sleep 100" }
        }"#;
    project.write("slow.tf", resource);
}

pub async fn assert_saved_the_first_resource(project: &Project) {
    let state = project.fixture.raw.state("default").await.unwrap();
    assert_mentions(String::from_utf8(state).unwrap(), &["\"value\"", "\"one\""]);
}

async fn an_interrupted_apply_saves_what_it_has_made(tool: Tool) {
    for (signal, to_group) in
        [(Signal::SIGTERM, false), (Signal::SIGINT, true), (Signal::SIGHUP, true)]
    {
        let project = on_s3(tool).await;
        add_slow_resource(&project);
        let apply = project.wrapped(APPLY).spawn();
        apply.prints(": half-way").await;
        if to_group {
            apply.signal_group(signal)
        } else {
            apply.signal(signal)
        }
        let output = apply.finish().await.exits(1);
        assert!(!output.to_string().contains("Two interrupts"), "{output}");
        assert_saved_the_first_resource(&project).await;
        project.fixture.assert_unlocked("default").await;
    }
}

async fn a_second_interrupt_cancels(tool: Tool) {
    let project = on_s3(tool).await;
    let plan = project.wrapped("plan").running().await;
    plan.signal_group(Signal::SIGINT);
    plan.prints("Interrupt received").await;
    plan.signal(Signal::SIGTERM);
    plan.reports("Two interrupts").await;
    plan.finish().await.exits(1);
    project.fixture.assert_unlocked("default").await;
}

async fn a_killed_wrapper_takes_a_plan_with_it_but_leaves_an_apply(tool: Tool) {
    let project = on_s3(tool).await;
    let gate = Gate::closed().await;
    let plan =
        project.wrapped("plan").env("TF_VAR_gate", gate.url()).env("TFLATCH_LEASE", "2s").spawn();
    eventually("the plan starts", gate.reached()).await;
    plan.signal(Signal::SIGKILL);
    // The output ends only when the tool has gone, and the gate is still closed.
    assert!(!plan.finish().await.stdout.contains("Plan:"));

    let apply = project.wrapped(PATIENT_APPLY).env("TFLATCH_LEASE", "2s").running().await;
    apply.signal(Signal::SIGKILL);
    assert_mentions(apply.finish().await.stdout, &["Apply complete"]);
    assert_eq!(project.fixture.raw.native_locks("default").await, Vec::<String>::new());
    project.wrapped("plan -detailed-exitcode -lock-timeout=1m").output().await.exits(0);
}

/// A fixture with a digest, on which a write of the state stops at a gate.
async fn with_gated_writes() -> (Project, Arc<Gate>) {
    let (fixture, proxy) = FaultProxy::start(Cloud::S3(Locks::Both)).await;
    let gate = proxy.hold(|request| request.is("PUT", ".tfstate")).await;
    (Project::new(fixture, Tool::Tofu), gate)
}

async fn assert_written_with_its_digest(project: &Project) {
    let state = project.fixture.state("default").await;
    assert_eq!(contents(state.read().await).await.unwrap(), EMPTY);
    assert!(state.digests().await.unwrap().unwrap().recorded.is_some());
    project.fixture.assert_unlocked("default").await;
}

async fn a_write_that_has_begun_outlasts_stop_and_cancel((): ()) {
    let (project, gate) = with_gated_writes().await;
    // The push raises it.
    project.write(
        "new.json",
        str::from_utf8(EMPTY).unwrap().replace(r#""serial":1"#, r#""serial":0"#),
    );
    let push = project.tflatch("state push new.json").spawn();
    eventually("the write begins", gate.reached()).await;
    push.signal(Signal::SIGINT);
    push.reports("stopping").await;
    push.signal(Signal::SIGTERM);
    push.reports("cancelling").await;
    gate.open();
    push.finish().await.succeeds();
    assert_written_with_its_digest(&project).await;
}

async fn a_write_that_has_begun_outlasts_its_future_and_its_guard((): ()) {
    let (project, gate) = with_gated_writes().await;
    let (state, interrupt) = (project.fixture.state("default").await, Interrupt::new());
    let lock = state.lock_exclusive(&at_once().interrupt(interrupt.clone())).await.unwrap();
    tokio::select! {
        _ = lock.write(EMPTY, None) => panic!("the gate is closed"),
        () = gate.reached() => interrupt.cancel(),
    }
    drop(lock);
    assert_eq!(state.lock_shared(&at_once()).await.unwrap_err().kind(), ErrorKind::Locked);
    gate.open();
    state.lock_shared(&patiently()).await.unwrap().release().await.unwrap();
    assert_written_with_its_digest(&project).await;

    // One that has not begun does not begin.
    let (interrupt, version) = (Interrupt::new(), state.version().await.unwrap());
    let lock = state.lock_exclusive(&at_once().interrupt(interrupt.clone())).await.unwrap();
    interrupt.cancel();
    assert_eq!(
        lock.write(&b"new"[..], version.as_ref()).await.unwrap_err().kind(),
        ErrorKind::Interrupted
    );
    lock.release().await.unwrap();
    assert_written_with_its_digest(&project).await;
}

async fn a_cancel_does_not_wait_for_a_silent_store((): ()) {
    let (fixture, proxy) = FaultProxy::start(Cloud::S3(Locks::File)).await;
    let project = Project::new(fixture, Tool::Tofu);
    project.fixture.raw.put_state("default", EMPTY).await;
    let unanswered = proxy.catch(0, |call| call.is_for_ledger() && call.is_write());
    let command = project.tflatch("exec --shared -- /bin/true").spawn();
    let _unanswered = unanswered.await;
    command.signal(Signal::SIGINT);
    command.reports("stopping").await;
    command.signal(Signal::SIGINT);
    assert_mentions(command.finish().await.exits(1).stderr, &["error: cancelled"]);
}
