//! `tflatch terraform` and `tflatch tofu`.

mod invocation;
#[cfg(test)]
mod invocation_tests;

use std::ffi::OsString;
use std::process::{ExitCode, ExitStatus};
use std::time::{Duration, Instant};

use tflatch::{
    BackendConfig, Error, ErrorKind, LockId, LockOptions, Result, SharedLock, State, Turn,
};
use tflatch_config::Workdir;

use self::invocation::{Access, Invocation};
use crate::child::{self, Program, Signals};
use crate::ui::{Output, stderr};
use crate::{commands, variables};

pub fn run(tool: &str, arguments: &[OsString]) -> Result<ExitCode> {
    let program = Program::tool(tool)?;
    let Some(invocation) = Invocation::parse(arguments, |name| std::env::var_os(name)) else {
        return Err(program.exec(arguments));
    };
    let wrapper = Wrapper {
        timeout: invocation.timeout.map_or_else(variables::lock_timeout, Ok)?,
        options: variables::lock_options()?.operation(invocation.operation),
        strict: variables::is_strict()?,
        started: Instant::now(),
        program,
        invocation,
    };
    match crate::block_on(wrapper.run())? {
        Outcome::Ran(status) => Ok(child::exit_like(status)),
        Outcome::Unlocked => Ok(ExitCode::SUCCESS),
        Outcome::NotOurs => Err(wrapper.program.exec(arguments)),
        Outcome::FellBack => Err(wrapper.program.exec(&wrapper.with_stock_locking())),
    }
}

enum Outcome {
    Ran(ExitStatus),
    Unlocked,
    /// There is no lock here that tflatch could share.
    NotOurs,
    /// The lock could not be shared, so the tool is to take it alone.
    FellBack,
}

enum Permit {
    Shared(SharedLock),
    Turn(Turn),
}

struct Wrapper {
    program: Program,
    invocation: Invocation,
    options: LockOptions,
    timeout: Duration,
    strict: bool,
    started: Instant,
}

impl Wrapper {
    async fn run(&self) -> Result<Outcome> {
        let state = match self.open_state().await {
            Ok(Some(state)) => state,
            Ok(None) => return Ok(Outcome::NotOurs),
            Err(error) => return self.fall_back(error),
        };
        if let Access::Unlock { id, force } = &self.invocation.access {
            return self.force_unlock(&state, &id.as_str().into(), *force).await;
        }
        let mut signals = Signals::listen()?;
        let interrupt = signals.interrupt();
        let options = self
            .options
            .clone()
            .interrupt(interrupt.clone())
            .on_wait(stderr::waiting(state.address()));
        let permit = signals.during(self.acquire(&state, options)).await;
        match permit {
            Ok(Permit::Shared(lock)) => self.run_shared(lock, &mut signals).await.map(Outcome::Ran),
            Ok(Permit::Turn(turn)) => self.run_alone(turn, &mut signals).await.map(Outcome::Ran),
            Err(error) if interrupt.is_stopped() => Err(error),
            Err(error) => self.fall_back(error),
        }
    }

    /// The tool knows nothing of the ledger. An id that tflatch does not know is the tool's to judge.
    async fn force_unlock(&self, state: &State, id: &LockId, force: bool) -> Result<Outcome> {
        let report = match state.locks().await {
            Ok(report) if report.find(id).is_some() => report,
            Ok(_) => return Ok(Outcome::NotOurs),
            Err(error) => return self.fall_back(error),
        };
        commands::unlock::free(state, &report, Some(id), force, Output::Text).await?;
        Ok(Outcome::Unlocked)
    }

    async fn open_state(&self) -> Result<Option<State>> {
        let workdir = Workdir::new(&self.invocation.directory, |name| std::env::var_os(name));
        let Some(config) = workdir.initialized_backend()? else { return Ok(None) };
        if !tflatch::BACKEND_TYPES.contains(&config.kind()) || !self.invocation.directory.is_dir() {
            return Ok(None);
        }
        let (config, workspace) = self.locked_by_the_tool(config, &workdir)?;
        let backend = tflatch::open(&config).await?;
        backend.warnings().iter().for_each(stderr::warning);
        Ok(Some(backend.state(&workspace)?).filter(State::is_lockable))
    }

    /// Some commands name another workspace or state file than the selected one.
    fn locked_by_the_tool(
        &self,
        config: BackendConfig,
        workdir: &Workdir,
    ) -> Result<(BackendConfig, String)> {
        Ok(match (&self.invocation.workspace, &self.invocation.state_file) {
            (Some(workspace), _) => (config, workspace.clone()),
            (None, Some(path)) if config.kind() == "local" => {
                (config.set("path", path.as_str()), tflatch::DEFAULT_WORKSPACE.to_owned())
            }
            (None, _) => (config, workdir.workspace()?),
        })
    }

    /// Stock locks a new state in order to create it, even under `-lock=false`. A plan on one is
    /// therefore a writer.
    async fn acquire(&self, state: &State, options: LockOptions) -> Result<Permit> {
        if self.invocation.access == Access::Read && !state.is_new().await? {
            let lock = state.lock_shared(&options.clone().timeout(self.remaining())).await?;
            if !lock.state_is_new() {
                return Ok(Permit::Shared(lock));
            }
            // The workspace was deleted during the wait. Nothing was read, so no verdict is needed.
            let _ = lock.release().await;
        }
        state.take_turn(&options.timeout(self.remaining())).await.map(Permit::Turn)
    }

    async fn run_shared(&self, lock: SharedLock, signals: &mut Signals) -> Result<ExitStatus> {
        let doomed = async { drop(lock.lost().await) };
        let status = self.program.run(&self.invocation.without_locking(), signals, doomed).await;
        signals.during(lock.release()).await.and(status)
    }

    async fn run_alone(&self, turn: Turn, signals: &mut Signals) -> Result<ExitStatus> {
        let never = std::future::pending();
        let status = self.program.run(&self.with_stock_locking(), signals, never).await;
        // The tool's own lock protected its work, so this must not turn a success into a failure.
        if let Err(error) = signals.during(turn.release()).await {
            stderr::warning(format_args!("others may wait until this run's lease ends: {error}"));
        }
        status
    }

    fn with_stock_locking(&self) -> Vec<OsString> {
        self.invocation.with_timeout((!self.timeout.is_zero()).then(|| self.remaining()))
    }

    fn remaining(&self) -> Duration {
        self.timeout.saturating_sub(self.started.elapsed())
    }

    /// Being locked out is an answer, not a failure to share: running anyway would jump the queue.
    fn fall_back(&self, error: Error) -> Result<Outcome> {
        if self.strict || matches!(error.kind(), ErrorKind::Locked | ErrorKind::Interrupted) {
            return Err(error);
        }
        stderr::warning(format_args!("falling back to stock locking: {error}"));
        Ok(Outcome::FellBack)
    }
}
