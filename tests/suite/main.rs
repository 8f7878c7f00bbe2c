//! One list of named cases, run on every backend and with both tools.
//!
//! Names read `suite::case::backend::tool`, so `tests/run -- s3-both` or `tests/run -- tofu` selects
//! a slice.

/// Pairs each function with its name.
macro_rules! cases {
    ($($case:ident),* $(,)?) => {
        vec![$(crate::Case {
            name: concat!(module_path!(), "::", stringify!($case)),
            run: |input| Box::pin($case(input)),
        }),*]
    };
}

mod azurerm;
mod commands;
mod conformance;
mod gcs;
mod interop;
mod parity;
mod provider;
mod s3;
mod serve;
mod stores;
mod wrapper;

use futures::future::LocalBoxFuture;
use libtest_mimic::{Arguments, Trial};
use tflatch_tests::project::{Project, Tool};
use tflatch_tests::sites::{self, Site};

struct Case<Input> {
    name: &'static str,
    run: fn(Input) -> LocalBoxFuture<'static, ()>,
}

fn main() -> std::process::ExitCode {
    tflatch_tests::process::stop_bequeathing_ignored_signals();
    let trials = [
        azurerm::trials(),
        commands::trials(),
        conformance::trials(),
        gcs::trials(),
        interop::trials(),
        parity::trials(),
        provider::trials(),
        s3::trials(),
        serve::trials(),
        stores::trials(),
        wrapper::trials(),
    ];
    let mut arguments = Arguments::from_args();
    // Most of a case's time goes on waiting for a lease, a retry or an emulator.
    let cores = std::thread::available_parallelism().map_or(1, usize::from);
    arguments.test_threads.get_or_insert((2 * cores).min(16));
    libtest_mimic::run(&arguments, trials.into_iter().flatten().collect()).exit_code()
}

fn trial<F: Future<Output = ()>>(name: &[&str], run: impl FnOnce() -> F + Send + 'static) -> Trial {
    Trial::test(name.join("::").trim_start_matches("suite::"), move || {
        let runtime =
            tokio::runtime::Builder::new_multi_thread().worker_threads(2).enable_all().build();
        runtime?.block_on(run());
        Ok(())
    })
}

/// For cases that set up what they need.
fn once(cases: Vec<Case<()>>) -> Vec<Trial> {
    cases.into_iter().map(|Case { name, run }| trial(&[name], move || run(()))).collect()
}

/// For cases that set up what they need, given a tool.
fn with_each_tool(cases: Vec<Case<Tool>>) -> Vec<Trial> {
    with_tools(&Tool::ALL, cases)
}

fn with_tools(tools: &[Tool], cases: Vec<Case<Tool>>) -> Vec<Trial> {
    let with_tools = |Case { name, run }| {
        tools.iter().map(move |&tool| trial(&[name, tool.label()], move || run(tool)))
    };
    cases.into_iter().flat_map(with_tools).collect()
}

fn on_each_site(cases: Vec<Case<Site>>) -> Vec<Trial> {
    let mut trials = Vec::new();
    for Case { name, run } in cases {
        for &(site, make) in sites::ALL {
            trials.push(trial(&[name, site], async move || run(make().await).await));
        }
    }
    trials
}

/// For what only a lock that outlasts its process can show.
fn on_each_cloud(cases: Vec<Case<Site>>) -> Vec<Trial> {
    without_local(on_each_site(cases))
}

fn in_each_cloud_project(cases: Vec<Case<Project>>) -> Vec<Trial> {
    without_local(in_each_project(cases))
}

fn without_local(mut trials: Vec<Trial>) -> Vec<Trial> {
    trials.retain(|trial| !trial.name().split("::").any(|part| part == "local"));
    trials
}

/// Each case gets a directory in which `init` has run.
fn in_each_project(cases: Vec<Case<Project>>) -> Vec<Trial> {
    let mut trials = Vec::new();
    for Case { name, run } in cases {
        for &(site, make) in sites::ALL {
            trials.extend(Tool::ALL.map(|tool| {
                let project = async move || Project::init(make().await, tool).await;
                trial(&[name, site, tool.name()], async move || run(project().await).await)
            }));
        }
    }
    trials
}
