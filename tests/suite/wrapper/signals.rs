//! Interrupts: the tool gets each once, and the wrapper releases after it has gone.

use std::fs;
use std::os::unix::fs::PermissionsExt;
use std::os::unix::process::ExitStatusExt;

use libtest_mimic::Trial;
use nix::sys::signal::Signal;
use tflatch_tests::assert_mentions;
use tflatch_tests::project::{Launch, Project, Tool};
use tflatch_tests::sites::{local, s3};

use crate::interop::{APPLY, PATIENT_APPLY};

pub fn trials() -> Vec<Trial> {
    let mut trials = crate::with_each_tool(cases![
        an_interrupted_run_stops_gracefully_and_releases,
        an_interrupted_waiter_leaves_the_queue,
    ]);
    trials.extend(crate::once(cases![a_tool_that_dies_by_a_signal_takes_the_wrapper_with_it]));
    trials
}

async fn an_interrupted_run_stops_gracefully_and_releases(tool: Tool) {
    let project = Project::init(s3::site(s3::Service::main(), s3::Locks::Table).await, tool).await;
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
        project.site.assert_unlocked("default").await;
    }
}

async fn an_interrupted_waiter_leaves_the_queue(tool: Tool) {
    let project = Project::init(local::site().await, tool).await;
    let plan = project.wrapped("plan").running().await;
    let apply = project.wrapped(PATIENT_APPLY).env("TFLATCH_STRICT", "0").waiting(1).await;
    apply.signal(Signal::SIGINT);
    assert_mentions(apply.finish().await.exits(1).stderr, &["interrupted while waiting"]);
    project.wrapped("plan").output().await.succeeds();
    plan.finish().await.succeeds();
    project.site.assert_unlocked("default").await;
}

async fn a_tool_that_dies_by_a_signal_takes_the_wrapper_with_it((): ()) {
    let site = local::site().await;
    let tool = site.directory().join("tofu");
    fs::write(&tool, "#!/bin/sh\nkill -USR1 $$\n").unwrap();
    fs::set_permissions(&tool, fs::Permissions::from_mode(0o755)).unwrap();
    let output = Launch::tflatch(&site, "tofu plan").env("PATH", site.directory()).output().await;
    assert_eq!(output.status.signal(), Some(Signal::SIGUSR1 as i32), "{output}");
    site.assert_unlocked("default").await;
}
