//! Who runs when, and who gets which signal.
//!
//! Three workers and one series of commands go side by side. Each first does the jobs that every
//! run must include, then random ones until nothing is missing.
//!
//! Throttling begins after the last of the scripted signals. One throttled request extends every lease in the
//! ledger, to over a minute in a table, so that a reader which is stopped would no longer expire in time.

use std::cell::{Cell, RefCell};
use std::time::{Duration, Instant};

use fastrand::Rng;
use futures::future::join_all;
use nix::sys::signal::Signal::{self, SIGCONT, SIGKILL, SIGSTOP};
use tokio::sync::{Mutex, RwLock};
use tokio::time::{sleep, timeout};

use crate::commands;
use crate::history::{Client, Event, Outcome, RunId};
use crate::stage::{BEYOND_A_LEASE, LEASE, Stage};
use crate::worker::Worker;

/// In the report of a reader whose lease ran out. Nothing here may cost a reader its lock otherwise.
pub const EXPIRY: &str = "its lease ran out";

const WORKER_RUNS_PER_SIGNAL: u32 = 150;
const WORKER_RUNS_PER_SOLO: u32 = 20;
/// The shortest with which a reader that is alone takes every fast path.
const SOLO_LEASE: Duration = Duration::from_secs(30);
const COMMANDS_PER_SIGNAL: u32 = 8;
const ACQUISITIONS_PER_COMMAND: usize = 50;
/// The writers may all be stopped or finished, so a stopped reader waits only this long for one.
const WAIT_FOR_A_WRITER: Duration = Duration::from_secs(20);
/// How often a job that every run must include is tried again.
const RETRIES: usize = 10;
/// A worker's pause between runs until the scripts are done. It leaves the CPU to the tools.
const IDLING: Duration = Duration::from_millis(800);

#[derive(Clone, Copy, Debug)]
pub struct Job {
    pub client: Client,
    pub disruption: Option<Disruption>,
    pub lease: Duration,
}

/// A signal, sent a while after a phase has begun.
#[derive(Clone, Copy, Debug)]
pub struct Disruption {
    pub signal: Signal,
    pub phase: Phase,
    pub after: Duration,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Phase {
    Waiting,
    Holding,
    Leaving,
}

impl Job {
    fn plain(client: Client) -> Self {
        Self { client, disruption: None, lease: LEASE }
    }

    fn disrupted_holding(client: Client, signal: Signal) -> Self {
        Self::disrupted(client, Disruption { signal, phase: Phase::Holding, after: Duration::ZERO })
    }

    fn disrupted(client: Client, disruption: Disruption) -> Self {
        Self { disruption: Some(disruption), ..Self::plain(client) }
    }

    fn is_reader_stopped_holding(self) -> bool {
        let disruption = self.disruption.map(|disruption| (disruption.signal, disruption.phase));
        self.client.is_reader() && disruption == Some((SIGSTOP, Phase::Holding))
    }

    fn intended_outcome(self) -> Outcome {
        match self.disruption {
            Some(Disruption { signal: SIGKILL, .. }) => Outcome::Killed,
            Some(_) if self.client == Client::LibraryOptimist => Outcome::Void,
            _ if self.is_reader_stopped_holding() => Outcome::Expired,
            _ => Outcome::Succeeded,
        }
    }
}

/// Stops a run for longer than its lease. In a cloud, a reader stays stopped until a writer has
/// taken its place; a local one that has the lock keeps writers out even so.
pub async fn freeze(stage: &Stage, run: RunId, job: Job, send: impl Fn(Signal)) {
    let history = &stage.history;
    let writers = history.tally().writers_entered;
    history.record(Event::Stopped(run));
    send(SIGSTOP);
    sleep(BEYOND_A_LEASE).await;
    if job.is_reader_stopped_holding()
        && (!stage.fixture.is_local() || job.client == Client::LibraryOptimist)
    {
        let _ =
            timeout(WAIT_FOR_A_WRITER, history.until(|now| now.writers_entered > writers)).await;
    }
    history.record(Event::Continued(run));
    send(SIGCONT);
}

/// Returns what should have happened and did not.
pub async fn play(stage: &Stage, seed: u64, target: usize) -> Vec<String> {
    let mut random = Rng::with_seed(seed);
    let disrupted = Job::disrupted_holding;
    let scripts = [
        vec![disrupted(Client::LibraryReader, SIGSTOP), disrupted(Client::LibraryWriter, SIGKILL)],
        vec![disrupted(Client::LibraryWriter, SIGSTOP), disrupted(Client::LibraryReader, SIGKILL)],
        vec![disrupted(Client::LibraryOptimist, SIGSTOP)],
    ];
    let (signalled, plain) = command_scripts(&mut random);
    let play = Play {
        stage,
        target,
        deadline: Instant::now() + Duration::from_secs(420 + 3 * target as u64),
        signals_to_come: Cell::new(scripts.iter().flatten().count() + signalled.len()),
        unfinished_scripts: Cell::new(scripts.len() + 1),
        abandoned: RefCell::default(),
        right_of_way: Mutex::default(),
        solo: RwLock::default(),
    };
    let workers = join_all(scripts.map(|script| play.worker(script, random.fork())));
    tokio::join!(workers, play.commands([signalled, plain].concat(), random));
    [play.missing(), play.abandoned.take()].concat()
}

/// A plan that is stopped and an apply that is killed; and every command left alone.
fn command_scripts(random: &mut Rng) -> (Vec<Job>, Vec<Job>) {
    let mut tools = Client::TOOLS;
    random.shuffle(&mut tools);
    let first = |is_wanted: fn(Client) -> bool| tools.into_iter().find(|c| is_wanted(*c)).unwrap();
    let signalled = vec![
        Job::disrupted_holding(first(Client::is_reader), SIGSTOP),
        Job::disrupted_holding(first(Client::is_apply), SIGKILL),
    ];
    (signalled, Client::EXECS.into_iter().chain(tools).map(Job::plain).collect())
}

struct Play<'a> {
    stage: &'a Stage,
    target: usize,
    deadline: Instant,
    /// Of those in the scripts.
    signals_to_come: Cell<usize>,
    unfinished_scripts: Cell<usize>,
    /// The jobs that never ended as intended.
    abandoned: RefCell<Vec<String>>,
    /// Keeps the workers from starting new runs.
    right_of_way: Mutex<()>,
    /// Shared by the workers' plain runs, so that a solo can be without them.
    solo: RwLock<()>,
}

impl Play<'_> {
    async fn worker(&self, script: Vec<Job>, mut random: Rng) {
        let mut worker = Worker::spawn(self.stage);
        self.follow(script, async |job| worker.run(job).await).await;
        while !self.is_over() {
            self.run_random_job(&mut worker, &mut random).await;
            if self.unfinished_scripts.get() > 0 {
                sleep(IDLING).await;
                drop(self.right_of_way.lock().await);
            }
        }
    }

    async fn run_random_job(&self, worker: &mut Worker<'_>, random: &mut Rng) {
        let client = match random.u32(..100) {
            0..35 => Client::LibraryReader,
            35..60 => Client::LibraryPlan,
            60..75 => Client::LibraryOptimist,
            _ => Client::LibraryWriter,
        };
        if random.u32(..WORKER_RUNS_PER_SIGNAL) == 0 {
            let disruption = Disruption {
                signal: random.choice([SIGKILL, SIGSTOP]).unwrap(),
                phase: random.choice([Phase::Waiting, Phase::Holding, Phase::Leaving]).unwrap(),
                after: Duration::from_micros(random.u64(..40_000)),
            };
            worker.run(Job::disrupted(client, disruption)).await;
        } else if random.u32(..WORKER_RUNS_PER_SOLO) == 0 {
            let _alone = self.solo.write().await;
            worker.run(Job { lease: SOLO_LEASE, ..Job::plain(Client::LibraryReader) }).await;
        } else {
            let _together = self.solo.read().await;
            worker.run(Job::plain(client)).await;
        }
    }

    async fn commands(&self, script: Vec<Job>, mut random: Rng) {
        self.follow(script, async |job| self.run_or_retry(job).await).await;

        let acquisitions = || self.stage.history.tally().acquisitions;
        let mut due = acquisitions() + ACQUISITIONS_PER_COMMAND;
        while !self.is_over() {
            if acquisitions() < due {
                sleep(IDLING).await;
                continue;
            }
            let clients = if random.bool() { &Client::EXECS[..] } else { &Client::TOOLS[..] };
            let client = *random.choice(clients).unwrap();
            let job = match random.u32(..COMMANDS_PER_SIGNAL) {
                0 => Job::disrupted_holding(client, random.choice([SIGKILL, SIGSTOP]).unwrap()),
                _ => Job::plain(client),
            };
            commands::run(self.stage, job).await;
            due += ACQUISITIONS_PER_COMMAND;
        }
    }

    /// Terraform cannot queue, so an apply that did not get in tries again while the workers stand back.
    async fn run_or_retry(&self, job: Job) -> Outcome {
        match commands::run(self.stage, job).await {
            Outcome::GaveUp(_) if job.client.is_apply() => {
                let _right_of_way = self.right_of_way.lock().await;
                commands::run(self.stage, job).await
            }
            outcome => outcome,
        }
    }

    /// Repeats each job until it ends as intended.
    async fn follow(&self, script: Vec<Job>, mut run: impl AsyncFnMut(Job) -> Outcome) {
        for job in script {
            let mut retries = 0..RETRIES;
            while !self.is_cut_short() && !self.is_as_intended(job, &run(job).await) {
                if retries.next().is_none() {
                    let intended = job.intended_outcome();
                    self.abandoned.borrow_mut().push(format!("{intended:?} of {job:?}"));
                }
            }
            self.signals_to_come.update(|count| count - usize::from(job.disruption.is_some()));
            if self.signals_to_come.get() == 0 {
                self.stage.injector.begin_throttling();
            }
        }
        self.unfinished_scripts.update(|count| count - 1);
    }

    /// In a cloud, readers are stopped until a writer has got in beside one of them.
    fn is_as_intended(&self, job: Job, outcome: &Outcome) -> bool {
        let has_met_a_writer = self.stage.history.tally().expired_beside_a_writer > 0;
        *outcome == job.intended_outcome()
            && (*outcome != Outcome::Expired || has_met_a_writer || self.stage.fixture.is_local())
    }

    fn is_cut_short(&self) -> bool {
        let has_failed = self.stage.history.tally().failures > 0;
        has_failed || !self.abandoned.borrow().is_empty() || Instant::now() > self.deadline
    }

    fn missing(&self) -> Vec<String> {
        self.stage.history.tally().missing(self.stage.store_kind(), self.target)
    }

    fn is_over(&self) -> bool {
        self.is_cut_short() || self.unfinished_scripts.get() == 0 && self.missing().is_empty()
    }
}
