//! `tflatch terraform` and `tflatch tofu`.

mod flags;
mod invocation;
#[cfg(test)]
mod invocation_tests;
mod review;

use std::ffi::OsString;
use std::process::{ExitCode, ExitStatus};
use std::time::{Duration, Instant};

use serde_json::json;
use tflatch::{BackendConfig, Error, ErrorKind, LockId, LockOptions, Result, State};
use tflatch_config::Workdir;

use self::invocation::{Access, Invocation};
use crate::child::{self, Job, Program, Signals};
use crate::permit::{self, Permit};
use crate::ui::{self, Output, stderr};
use crate::{commands, variables};

pub fn run(tool: &str, arguments: &[OsString]) -> ExitCode {
    let invocation = Invocation::parse(arguments, |name| std::env::var_os(name));
    let streams_json = invocation.as_ref().is_some_and(|invocation| invocation.is_on("json"));
    wrap(tool, arguments, invocation).unwrap_or_else(|error| {
        if streams_json && ui::print(diagnostic(tool, &error)).is_ok() {
            return ExitCode::FAILURE;
        }
        Output::Text.fail(&error)
    })
}

fn wrap(tool: &str, arguments: &[OsString], invocation: Option<Invocation>) -> Result<ExitCode> {
    let program = Program::tool(tool, arguments)?;
    let Some(invocation) = invocation.filter(|_| !program.is_relayed()) else {
        return Err(Job::new(&program, arguments).exec());
    };
    let wrapper = Wrapper {
        timeout: invocation.timeout.map_or_else(variables::lock_timeout, Ok)?,
        options: variables::lock_options()?,
        strict: variables::is_strict()?,
        reviews: variables::reviews()?,
        program,
    };
    match crate::block_on(wrapper.run(&invocation))? {
        Outcome::Ran(status) => Ok(child::exit_like(status)),
        Outcome::Unlocked => Ok(ExitCode::SUCCESS),
        Outcome::NotOurs => Err(Job::new(&wrapper.program, arguments).exec()),
    }
}

/// An error as a line of the tool's `-json` stream.
fn diagnostic(tool: &str, error: &Error) -> String {
    let summary = format!("tflatch: {}", error.message());
    ui::terminal_safe(&json!({
        "@level": "error",
        "@message": format!("Error: {summary}"),
        "@module": format!("{tool}.ui"),
        "@timestamp": format!("{:.6}", jiff::Timestamp::now()),
        "diagnostic": { "severity": "error", "summary": summary, "detail": error.hint().unwrap_or_default() },
        "type": "diagnostic",
    }))
}

enum Outcome {
    Ran(ExitStatus),
    Unlocked,
    /// There is no lock here that tflatch could share.
    NotOurs,
}

struct Wrapper {
    program: Program,
    options: LockOptions,
    timeout: Duration,
    strict: bool,
    reviews: bool,
}

/// A command that may now run.
struct Admitted {
    permit: Permit,
    arguments: Vec<OsString>,
}

impl Wrapper {
    async fn run(&self, invocation: &Invocation) -> Result<Outcome> {
        let state = match open_state(invocation).await {
            Ok(Some(state)) => Some(state),
            Ok(None) => return Ok(Outcome::NotOurs),
            Err(error) => self.fall_back(error).map(|()| None)?,
        };
        if let Access::Unlock { id, force } = &invocation.access {
            let Some(state) = &state else { return Ok(Outcome::NotOurs) };
            return self.force_unlock(state, &id.as_str().into(), *force).await;
        }

        let mut signals = Signals::listen()?;
        let Admitted { permit, arguments } = match &state {
            Some(state) if self.reviews && review::applies_to(invocation) => {
                return review::run(self, state, invocation, &mut signals).await.map(Outcome::Ran);
            }
            Some(state) => self.admit(state, invocation, &mut signals).await?,
            None => self.admitted(Permit::None, invocation, Duration::ZERO),
        };
        let status = permit.run(Job::new(&self.program, &arguments), &mut signals).await;
        signals.during(permit.release()).await.and(status).map(Outcome::Ran)
    }

    /// The tool knows nothing of the ledger. An id that tflatch does not know is the tool's to judge.
    async fn force_unlock(&self, state: &State, id: &LockId, force: bool) -> Result<Outcome> {
        let report = match state.locks().await {
            Ok(report) if report.find(id).is_some() => report,
            Ok(_) => return Ok(Outcome::NotOurs),
            Err(error) => return self.fall_back(error).map(|()| Outcome::NotOurs),
        };
        commands::unlock::free(state, &report, Some(id), force, Output::Text).await?;
        Ok(Outcome::Unlocked)
    }

    /// Waits for the command's turn.
    async fn admit(
        &self,
        state: &State,
        invocation: &Invocation,
        signals: &mut Signals,
    ) -> Result<Admitted> {
        let (started, interrupt) = (Instant::now(), signals.interrupt());
        let options = self.options.clone().operation(invocation.operation).timeout(self.timeout);
        let options =
            options.interrupt(interrupt.clone()).on_wait(stderr::waiting(state.address()));
        let permit = match signals.during(acquire(state, &invocation.access, &options)).await {
            Ok(permit) => permit,
            Err(error) if interrupt.is_stopped() => return Err(error),
            Err(error) => self.fall_back(error).map(|()| Permit::None)?,
        };
        Ok(self.admitted(permit, invocation, started.elapsed()))
    }

    fn admitted(&self, permit: Permit, invocation: &Invocation, waited: Duration) -> Admitted {
        let remaining = (!self.timeout.is_zero()).then(|| self.timeout.saturating_sub(waited));
        let arguments = match permit.is_for_reading() {
            true => invocation.without_locking(),
            false => invocation.with_timeout(remaining),
        };
        Admitted { permit, arguments }
    }

    /// Being locked out is an answer, not a failure to share: running anyway would jump the queue.
    fn fall_back(&self, error: Error) -> Result<()> {
        if self.strict || matches!(error.kind(), ErrorKind::Locked | ErrorKind::Interrupted) {
            return Err(error);
        }
        stderr::warning(format_args!("falling back to stock locking: {error}"));
        Ok(())
    }
}

/// Stock locks a new state in order to create it, even under `-lock=false`. A plan on one is
/// therefore a writer.
async fn acquire(state: &State, access: &Access, options: &LockOptions) -> Result<Permit> {
    if *access == Access::Read && !state.is_new().await? {
        match Permit::to_read(state, options).await? {
            // The workspace was deleted during the wait. Nothing was read, so no verdict is needed.
            Permit::Shared(lock) if lock.state_is_new() => drop(lock.release().await),
            permit => return Ok(permit),
        }
    }
    permit::refuse_nested_writer(state).await?;
    state.take_turn(options).await.map(Permit::Turn)
}

/// The state that the tool will lock, unless tflatch has no part in that.
async fn open_state(invocation: &Invocation) -> Result<Option<State>> {
    if !invocation.directory.is_dir() {
        return Ok(None);
    }
    let workdir = Workdir::new(&invocation.directory, |name| std::env::var_os(name));
    let config = match invocation.plan_file() {
        Some(path) => workdir.planned_backend(path)?,
        None => workdir.initialized_backend()?,
    };
    let Some(config) = config.filter(|config| tflatch::BACKEND_TYPES.contains(&config.kind()))
    else {
        return Ok(None);
    };
    let (config, workspace) = locked_by_the_tool(invocation, config, &workdir)?;
    let backend = tflatch::open(&config).await?;
    backend.warnings().iter().for_each(stderr::warning);
    Ok(Some(backend.state(&workspace)?).filter(State::is_lockable))
}

/// Some commands name another workspace or state file than the selected one.
fn locked_by_the_tool(
    invocation: &Invocation,
    config: BackendConfig,
    workdir: &Workdir,
) -> Result<(BackendConfig, String)> {
    Ok(match (&invocation.workspace, invocation.state_file()) {
        (Some(workspace), _) => (config, workspace.clone()),
        (None, Some(path)) if config.kind() == "local" => {
            (config.set("path", path), tflatch::DEFAULT_WORKSPACE.to_owned())
        }
        (None, _) => (config, workdir.workspace()?),
    })
}
