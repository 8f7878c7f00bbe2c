//! A long-lived process that takes locks through the library, a step at a time as the harness says.
//!
//! | The harness says | The worker answers |
//! |---|---|
//! | `MODE RUN LEASE`: `shared`, `optimistic`, `plan` or `exclusive`, and seconds | `held`, or a verdict |
//! | `work` | `worked`, with the counter that it read if it could. A writer has added one |
//! | `release` | A verdict: `ok`, or an error's kind and message |

use std::process::Stdio;
use std::time::Duration;

use nix::sys::signal::{Signal, kill};
use nix::unistd::Pid;
use serde_json::{Value, json};
use tflatch::{
    BackendConfig, Error, ErrorKind, LockOptions, PlanGuard, Result, State, StateReader, Version,
};
use tflatch_tests::{Launch, TIMEOUT};
use tokio::io::{AsyncBufReadExt, AsyncWriteExt, BufReader, Lines, Stdin};
use tokio::process::{Child, ChildStdout};

use crate::history::{Client, Event, Outcome, RunId};
use crate::operator;
use crate::stage::{STUCK, Stage, WORKSPACE};
use crate::stamp::Stamp;
use crate::workload::{self, Disruption, Job, Phase};

/// Makes the test binary a worker. The backend follows it.
pub const FLAG: &str = "--worker";

/// The harness's end. The process is killed when this is dropped.
pub struct Worker<'a> {
    stage: &'a Stage,
    child: Child,
    answers: Lines<BufReader<ChildStdout>>,
}

impl<'a> Worker<'a> {
    pub fn spawn(stage: &'a Stage) -> Self {
        let backend = json!({ "kind": stage.fixture.kind, "settings": stage.fixture.settings });
        let launch = Launch::new(&std::env::current_exe().unwrap(), &stage.fixture);
        let mut command = launch.arg(FLAG).arg(backend.to_string()).into_command();
        command.stdin(Stdio::piped()).stdout(Stdio::piped()).kill_on_drop(true);
        let mut child = command.spawn().unwrap();
        let answers = BufReader::new(child.stdout.take().unwrap()).lines();
        Self { stage, child, answers }
    }

    /// A killed worker is cleared up after, and replaced.
    pub async fn run(&mut self, job: Job) -> Outcome {
        let stage = self.stage;
        let run = stage.start(job.client);
        if let Some(verdict) = self.drive(run, job).await {
            let outcome = outcome(&verdict);
            stage.history.record(Event::Ended(run, outcome.clone()));
            return outcome;
        }
        stage.history.record(Event::Ended(run, Outcome::Killed));
        self.child.kill().await.unwrap();
        *self = Self::spawn(stage);
        if !job.client.is_reader() {
            operator::clear_up(stage, run, |record| record["Who"] == who(run)).await;
        }
        Outcome::Killed
    }

    /// The worker's verdict, or `None` once it is time to kill it.
    async fn drive(&mut self, run: RunId, job: Job) -> Option<String> {
        let history = &self.stage.history;
        let mode = match job.client {
            Client::LibraryReader => "shared",
            Client::LibraryOptimist => "optimistic",
            Client::LibraryPlan => "plan",
            _ => "exclusive",
        };
        let order = format!("{mode} {run} {}", job.lease.as_secs());
        let answer = self.step(run, job, Phase::Waiting, &order).await?;
        if answer != "held" {
            return Some(answer);
        }
        history.record(Event::Entered(run));
        let answer = self.step(run, job, Phase::Holding, "work").await?;
        if let Some(count) = answer.strip_prefix("worked ") {
            history.record(Event::Saw(run, count.parse().unwrap()));
        }
        history.record(Event::Exited(run));
        self.step(run, job, Phase::Leaving, "release").await
    }

    async fn step(&mut self, run: RunId, job: Job, phase: Phase, line: &str) -> Option<String> {
        let orders = self.child.stdin.as_mut().unwrap();
        orders.write_all(format!("{line}\n").as_bytes()).await.unwrap();
        let Some(Disruption { signal, after, .. }) =
            job.disruption.filter(|disruption| disruption.phase == phase)
        else {
            return Some(self.answer().await);
        };
        let early = tokio::time::timeout(after, self.answer()).await.ok();
        // Having answered, only a holder is still in the same phase.
        if early.is_some() && phase != Phase::Holding {
            return early;
        }
        if signal == Signal::SIGKILL {
            return None;
        }
        let pid = Pid::from_raw(self.child.id().unwrap().cast_signed());
        workload::freeze(self.stage, run, job, |signal| kill(pid, signal).unwrap()).await;
        match early {
            Some(answer) => Some(answer),
            None => Some(self.answer().await),
        }
    }

    async fn answer(&mut self) -> String {
        let line = tokio::time::timeout(STUCK + TIMEOUT, self.answers.next_line()).await;
        line.expect("a worker answers").unwrap().expect("a worker ends only when it is killed")
    }
}

fn outcome(verdict: &str) -> Outcome {
    match verdict {
        "ok" => Outcome::Succeeded,
        _ if verdict.contains(workload::EXPIRY) => Outcome::Expired,
        _ if verdict.contains("a writer overlapped") => Outcome::Void,
        _ if verdict.starts_with("Unavailable:") => Outcome::GaveUp(verdict.to_owned()),
        _ => Outcome::Failed(verdict.to_owned()),
    }
}

fn who(run: RunId) -> String {
    format!("run-{run}@faults")
}

/// The worker's end.
pub async fn serve(backend: &str) {
    let backend: Value = serde_json::from_str(backend).unwrap();
    let config = BackendConfig::new(backend["kind"].as_str().unwrap());
    let config = config.in_directory(std::env::current_dir().unwrap());
    let mut config = config.with_environment(std::env::vars());
    for (name, value) in backend["settings"].as_object().unwrap() {
        config = config.set(name, value.clone());
    }
    let state = tflatch::open(&config).await.unwrap().state(WORKSPACE).unwrap();

    let mut orders = Orders(BufReader::new(tokio::io::stdin()).lines());
    while let Some(order) = orders.0.next_line().await.unwrap() {
        let [mode, run, lease] = order.split(' ').collect::<Vec<_>>().try_into().unwrap();
        let (run, lease) = (run.parse().unwrap(), Duration::from_secs(lease.parse().unwrap()));
        let options = LockOptions::new().timeout(STUCK).lease(lease).who(who(run));
        let verdict = match mode {
            "exclusive" => add_one(&state, &options, &mut orders, run).await,
            _ => read(&state, mode, &options, &mut orders).await,
        };
        match verdict {
            Ok(()) => println!("ok"),
            Err(error) => println!("{:?}: {}", error.kind(), error.message()),
        }
    }
}

struct Orders(Lines<BufReader<Stdin>>);

impl Orders {
    async fn answer_and_wait(&mut self, answer: &str) {
        println!("{answer}");
        self.0.next_line().await.unwrap().expect("the harness is there");
    }

    /// Does `work` between the harness's two orders to a holder.
    async fn hold(&mut self, work: impl Future<Output = Result<Stamp>>) -> Result<()> {
        self.answer_and_wait("held").await;
        let seen = work.await;
        let count = seen.as_ref().map(|stamp| format!(" {}", stamp.count)).unwrap_or_default();
        self.answer_and_wait(&format!("worked{count}")).await;
        seen.map(drop)
    }
}

async fn read(state: &State, mode: &str, options: &LockOptions, orders: &mut Orders) -> Result<()> {
    let guard = match mode {
        "shared" => PlanGuard::Locked(state.lock_shared(options).await?),
        "optimistic" => PlanGuard::Optimistic(state.read_optimistically(options).await?),
        _ => state.lock_for_plan(options).await?,
    };
    let worked = orders.hold(async { Ok(contents(state.read().await?).await?.0) }).await;
    match guard {
        PlanGuard::Locked(lock) => lock.release().await.and(worked),
        PlanGuard::Optimistic(read) => read.validate().await.and(worked),
    }
}

async fn add_one(
    state: &State,
    options: &LockOptions,
    orders: &mut Orders,
    run: RunId,
) -> Result<()> {
    let lock = state.lock_exclusive(options).await?;
    let work = async {
        let (stamp, text, version) = contents(lock.read().await?).await?;
        let text = text.replace(&stamp.to_string(), &stamp.next(run).to_string());
        lock.write(text.as_bytes(), Some(&version)).await.map(|_| stamp)
    };
    let worked = orders.hold(work).await;
    lock.release().await.and(worked)
}

async fn contents(reader: Option<StateReader>) -> Result<(Stamp, String, Version)> {
    let damaged = || Error::new(ErrorKind::Corrupt, "the state has no counter");
    let reader = reader.ok_or_else(damaged)?;
    let version = reader.version().clone();
    let text = String::from_utf8(reader.bytes().await?).map_err(|_| damaged())?;
    Ok((Stamp::find(text.as_bytes()).ok_or_else(damaged)?, text, version))
}
