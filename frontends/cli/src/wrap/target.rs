//! The state that a command will lock.

use tflatch::{BackendConfig, Error, ErrorKind, Result, State};
use tflatch_config::Workdir;

use super::invocation::Invocation;
use crate::commands;

pub struct Target<'a> {
    pub state: State,
    invocation: &'a Invocation,
    choice: Choice,
}

/// What the tool goes by.
struct Choice {
    config: BackendConfig,
    workspace: String,
}

impl<'a> Target<'a> {
    /// `None` if tflatch has no part in locking that state.
    pub async fn open(invocation: &'a Invocation) -> Result<Option<Self>> {
        let Some(choice) = Choice::read(invocation)? else { return Ok(None) };
        let state = commands::open(&choice.config).await?.state(&choice.workspace)?;
        Ok(state.is_lockable().then_some(Self { state, invocation, choice }))
    }

    /// Stock chooses its state before it waits. Here the tool starts after the wait and chooses anew,
    /// so an apply that was meant for one workspace could otherwise run on another.
    pub fn confirm(&self) -> Result<()> {
        if Choice::read(self.invocation)?.is_some_and(|now| now.is_same(&self.choice)) {
            return Ok(());
        }
        Err(Error::new(ErrorKind::Conflict, format!("did not run on {}", self.state.address()))
            .because("this directory was switched to another workspace or backend meanwhile")
            .with_hint(
                "Check which is selected, and run it again. TF_WORKSPACE pins a run to one.",
            ))
    }
}

impl Choice {
    fn read(invocation: &Invocation) -> Result<Option<Self>> {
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
        // Some commands name another workspace or state file than the selected one.
        let (config, workspace) = match (&invocation.workspace, invocation.state_file()) {
            (Some(workspace), _) => (config, workspace.clone()),
            (None, Some(path)) if config.kind() == "local" => {
                (config.set("path", path), tflatch::DEFAULT_WORKSPACE.to_owned())
            }
            (None, _) => (config, workdir.workspace()?),
        };
        Ok(Some(Self { config, workspace }))
    }

    fn is_same(&self, other: &Self) -> bool {
        let (ours, theirs) = (&self.config, &other.config);
        self.workspace == other.workspace
            && ours.kind() == theirs.kind()
            && ours.attributes() == theirs.attributes()
    }
}
