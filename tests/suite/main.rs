//! One list of named cases, run on every backend and with both tools.
//!
//! Names read `suite::case::backend::tool`, so `tests/run -- s3-both` or `tests/run -- tofu` selects
//! a slice.

/// Defines a module's `trials`. Each entry names a function of this file, which says on what the
/// cases run, with its first argument if it has two.
macro_rules! trials {
    ($($runner:ident $(($on:expr))?: [$($case:ident),* $(,)?],)*) => {
        pub fn trials() -> Vec<libtest_mimic::Trial> {
            let groups = [$(crate::$runner($($on,)? vec![$(crate::Case {
                name: concat!(module_path!(), "::", stringify!($case)),
                run: |input| Box::pin($case(input)),
            }),*])),*];
            groups.into_iter().flatten().collect()
        }
    };
}

/// Defines a module's `trials` as those of its submodules.
macro_rules! trials_of {
    ($($module:ident),*) => {
        pub fn trials() -> Vec<libtest_mimic::Trial> {
            [$($module::trials()),*].into_iter().flatten().collect()
        }
    };
}

mod account;
mod azurerm;
mod bucket;
mod commands;
mod conformance;
mod gcs;
mod history;
mod interop;
mod parity;
mod portable;
mod provider;
mod s3;
mod serve;
mod stores;
mod windows;
mod wrapper;

use futures::future::LocalBoxFuture;
use libtest_mimic::{Arguments, Trial};
use tflatch_tests::fixtures::{self};
use tflatch_tests::{Cloud, Fixture, Project, Tool};

struct Case<Input> {
    name: &'static str,
    run: fn(Input) -> LocalBoxFuture<'static, ()>,
}

trials_of! {
    account, azurerm, bucket, commands, conformance, gcs, history, interop, parity, portable, provider, s3,
    serve, stores, windows, wrapper
}

fn main() -> std::process::ExitCode {
    tflatch_tests::reset_ignored_signals();
    let words: Vec<String> = std::env::args().skip(1).collect();
    if let Some(("--account", words)) = words.split_first().map(|(first, rest)| (&**first, rest)) {
        return account::main(words);
    }
    let mut arguments = Arguments::from_args();
    // Most of a case's time goes on waiting for a lease, a retry or an emulator.
    let cores = std::thread::available_parallelism().map_or(1, usize::from);
    arguments.test_threads.get_or_insert((4 * cores).min(16));
    let mut trials = trials();
    // Cases that wait for long are neighbours. Spread among the others, they leave no core idle.
    if !arguments.list {
        fastrand::Rng::with_seed(0).shuffle(&mut trials);
    }
    libtest_mimic::run(&arguments, trials).exit_code()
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
    with_each(tools, Tool::label, cases)
}

/// For cases that start a fault proxy.
fn on(clouds: &[Cloud], cases: Vec<Case<Cloud>>) -> Vec<Trial> {
    with_each(clouds, Cloud::name, cases)
}

/// For cases that start a fault proxy and run a tool.
fn on_with_each_tool(clouds: &[Cloud], cases: Vec<Case<(Cloud, Tool)>>) -> Vec<Trial> {
    let mut trials = Vec::new();
    for Case { name, run } in cases {
        for &cloud in clouds {
            let with =
                |tool: Tool| trial(&[name, cloud.name(), tool.name()], move || run((cloud, tool)));
            trials.extend(Tool::ALL.map(with));
        }
    }
    trials
}

fn with_each<T: Copy + Send + 'static>(
    inputs: &[T],
    label: fn(T) -> &'static str,
    cases: Vec<Case<T>>,
) -> Vec<Trial> {
    let with_inputs = |Case { name, run }| {
        inputs.iter().map(move |&input| trial(&[name, label(input)], move || run(input)))
    };
    cases.into_iter().flat_map(with_inputs).collect()
}

fn on_each_fixture(cases: Vec<Case<Fixture>>) -> Vec<Trial> {
    on_fixtures(|_| true, cases)
}

/// For what only a lock that outlasts its process can show.
fn on_each_cloud(cases: Vec<Case<Fixture>>) -> Vec<Trial> {
    on_fixtures(|name| name != "local", cases)
}

/// For cases to which the way to lock on S3 does not matter.
fn once_per_cloud(cases: Vec<Case<Fixture>>) -> Vec<Trial> {
    on_fixtures(stands_for_its_cloud, cases)
}

/// Like [`once_per_cloud`], for cases that need a build which `tests/run` does not make.
fn only_on_request(cases: Vec<Case<Fixture>>) -> Vec<Trial> {
    once_per_cloud(cases).into_iter().map(|trial| trial.with_ignored_flag(true)).collect()
}

fn stands_for_its_cloud(name: &str) -> bool {
    Cloud::ONE_EACH.iter().any(|cloud| cloud.name() == name)
}

fn on_fixtures(is_chosen: fn(&str) -> bool, cases: Vec<Case<Fixture>>) -> Vec<Trial> {
    let mut trials = Vec::new();
    for Case { name, run } in cases {
        for &(fixture, make) in account::fixtures().iter().filter(|(name, _)| is_chosen(name)) {
            trials.push(trial(&[name, fixture], async move || run(make().await).await));
        }
    }
    trials
}

/// Each case gets a directory in which `init` has run.
fn in_each_project(cases: Vec<Case<Project>>) -> Vec<Trial> {
    in_projects(|_| true, Project::init, cases)
}

fn in_each_cloud_project(cases: Vec<Case<Project>>) -> Vec<Trial> {
    in_projects(|name| name != "local", Project::init, cases)
}

fn in_three_clouds_before_init(cases: Vec<Case<Project>>) -> Vec<Trial> {
    in_projects(stands_for_its_cloud, async |fixture, tool| Project::new(fixture, tool), cases)
}

fn in_projects(
    is_chosen: fn(&str) -> bool,
    set_up: impl AsyncFn(Fixture, Tool) -> Project + Copy + Send + 'static,
    cases: Vec<Case<Project>>,
) -> Vec<Trial> {
    let mut trials = Vec::new();
    for Case { name, run } in cases {
        for &(fixture, make) in fixtures::ALL.iter().filter(|(name, _)| is_chosen(name)) {
            trials.extend(Tool::ALL.map(|tool| {
                let case = async move || run(set_up(make().await, tool).await).await;
                trial(&[name, fixture, tool.name()], case)
            }));
        }
    }
    trials
}
