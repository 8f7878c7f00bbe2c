//! What every command starts from: the state that is meant, and how to wait for it.

use std::path::{Path, PathBuf};
use std::sync::OnceLock;

use tflatch::{
    Address, Backend, BackendConfig, Error, ErrorKind, LockOptions, Prefix, Result, State,
    StateFile,
};
use tflatch_frontend::{holds, invalid, variables};
use tflatch_workdir::{Found, Workdir};

use super::address::{self, Access};
use crate::arguments::Common;
use crate::child::Signals;
use crate::served::{self, ServedState};
use crate::tool;
use crate::ui::{self, Output, stderr};

pub(super) struct Context {
    pub(super) common: Common,
    pub(super) output: Output,
    /// If set, the directory plays no part.
    pub(super) address: Option<Address>,
    workdir: OnceLock<Result<Workdir>>,
}

/// Where the states are.
pub(super) enum Place {
    Store(Box<dyn Backend>),
    Server(Box<ServedState>),
}

impl Context {
    pub(super) fn enter(common: Common, output: Output) -> Result<Self> {
        if let Some(directory) = &common.chdir {
            std::env::set_current_dir(directory).map_err(|cause| {
                Error::io(format!("cannot enter {}", directory.display()), cause)
                    .with_hint("Check --chdir.")
            })?;
        }
        Ok(Self { address: address::parse(&common)?, common, output, workdir: OnceLock::new() })
    }

    pub(super) fn workdir(&self) -> Result<Workdir> {
        let find = || Workdir::new(".", |name| std::env::var_os(name)).through_terragrunt();
        self.workdir.get_or_init(find).clone()
    }

    async fn find(&self, access: Access) -> Result<Found> {
        match &self.address {
            Some(address) if address.is_prefix() => {
                Err(invalid(format!("{address} is a prefix, and this command works on one state"))
                    .with_hint(
                        "Give a state's address. Only locks, freeze and thaw take a prefix.",
                    ))
            }
            Some(address) => Ok(Found {
                config: address::settings(address, &self.common, access)?,
                outdated: None,
            }),
            None => {
                let workdir = tool::with_rendered_unit(self.workdir()?).await;
                let found = workdir.find_backend(&self.common.backend_config)?;
                Ok(Found { config: tool::with_installed_release(found.config).await, ..found })
            }
        }
    }

    /// Like the tool, this refuses a cache that is out of date.
    pub(super) async fn config(&self, access: Access) -> Result<BackendConfig> {
        let Found { config, outdated } = self.find(access).await?;
        outdated.map_or(Ok(config), Err)
    }

    /// For a command that only shows something, and names what that is.
    pub(super) async fn config_to_show(&self, access: Access) -> Result<BackendConfig> {
        let Found { config, outdated } = self.find(access).await?;
        outdated.iter().for_each(stderr::warning);
        Ok(config)
    }

    pub(super) async fn backend(&self, access: Access) -> Result<Box<dyn Backend>> {
        let backend = open(&self.config(access).await?).await?;
        if matches!(access, Access::Takes | Access::Repairs)
            && let Err(error) = self.confirm_table(backend.as_ref()).await
            && (access == Access::Takes || error.kind() == ErrorKind::Conflict)
        {
            return Err(error);
        }
        Ok(backend)
    }

    /// Fails if the state at `--address` may lock in a table that was not named.
    pub(super) async fn confirm_table(&self, backend: &dyn Backend) -> Result<()> {
        let Some(address) = &self.address else { return Ok(()) };
        state_in(backend, address.workspace())?.confirm_no_table_is_left_out().await
    }

    /// All that lies below `--address`, if that is a prefix.
    pub(super) async fn prefix(&self, access: Access) -> Result<Option<(&Address, Prefix)>> {
        let Some(address) = self.address.as_ref().filter(|it| it.is_prefix()) else {
            return Ok(None);
        };
        let settings = address::settings(address, &self.common, access)?;
        let prefix = tflatch::open_prefix(address, &settings).await?;
        prefix.warnings().iter().for_each(stderr::warning);
        Ok(Some((address, prefix.on_progress(ui::progress::scan()))))
    }

    /// For a command that also works through a server.
    pub(super) async fn place(&self, config: &BackendConfig) -> Result<Place> {
        if config.kind() != served::BACKEND_TYPE {
            return open(config).await.map(Place::Store);
        }
        if self.workspace()? != tflatch::DEFAULT_WORKSPACE {
            return Err(invalid("an http backend has only the default workspace")
                .with_hint("Name another state with --backend-config address=URL."));
        }
        let served = ServedState::new(config)?;
        ui::suggest_commands_for(served.command_line());
        Ok(Place::Server(served.into()))
    }

    pub(super) fn workspace(&self) -> Result<String> {
        let named =
            self.address.as_ref().map(Address::workspace).or(self.common.workspace.as_deref());
        named.map_or_else(|| self.workdir()?.workspace(), |name| Ok(name.to_owned()))
    }

    pub(super) async fn state(&self, access: Access) -> Result<State> {
        // Read first, as another may be selected while authentication waits for a person.
        let workspace = self.workspace()?;
        state_in(self.backend(access).await?.as_ref(), &workspace)
    }

    /// For a server, whose clients decide how long they wait.
    pub(super) fn lock_options(&self) -> Result<LockOptions> {
        let timeout = variables::lock_timeout(self.common.lock_timeout)?;
        let options = variables::lock_options()?.on_throttle(stderr::throttled);
        Ok(options.timeout(timeout.unwrap_or_default()))
    }

    pub(super) async fn prepare_to_write(&self, state: &State) -> Result<(LockOptions, Signals)> {
        let (options, mut signals) = self.prepare_to_lock(state)?;
        signals.during(holds::refuse_nested_writer(state, &signals.interrupt())).await?;
        Ok((options, signals))
    }

    /// From here on an interrupt no longer ends the process, but the wait.
    pub(super) fn prepare_to_lock(&self, state: &State) -> Result<(LockOptions, Signals)> {
        let (options, signals) = self.prepare_to_wait()?;
        Ok((options.on_wait(stderr::waiting(state.address())), signals))
    }

    /// The same for any number of states, whose waits the caller reports.
    pub(super) fn prepare_to_wait(&self) -> Result<(LockOptions, Signals)> {
        let timeout = variables::lock_timeout(self.common.lock_timeout)?;
        let options = variables::waiting(variables::lock_options()?, timeout);
        let signals = Signals::listen()?;
        Ok((options.interrupt(signals.interrupt()).on_throttle(stderr::throttled), signals))
    }

    /// Fails for a plain `file` where OpenTofu encrypts, and for an encrypted one unless it can read it.
    /// `None` stands for an empty state. `instead` is OpenTofu's own command.
    pub(super) async fn check_encryption(
        &self,
        state: &State,
        file: Option<&StateFile>,
        instead: &str,
    ) -> Result<()> {
        // For an address, only TF_ENCRYPTION can ask for encryption. This directory may still have the key.
        let empty = self.address.as_ref().map(|_| tempfile::tempdir()).transpose();
        let empty = empty.map_err(crate::private_file::unwritable)?;
        let workdir = match &empty {
            Some(empty) => Workdir::new(empty.path(), |name| std::env::var_os(name)),
            None => self.workdir()?,
        };
        let address = state.address();
        let refusal = |what| invalid(format!("did not store {what} at {address}"));
        let Some(file) = file.filter(|file| file.is_encrypted()) else {
            if !workdir.encryption().is_on() {
                return Ok(());
            }
            return Err(refusal("a state in plain text")
                .because("this configuration encrypts its state, and only OpenTofu has the key")
                .with_hint(format!("Use `tflatch tofu {instead}`.")));
        };
        let mut is_readable = tool::can_decrypt(file, workdir.directory()).await?;
        if empty.is_some() && is_readable != Some(true) {
            is_readable = tool::can_decrypt(file, ".".as_ref()).await?.or(is_readable);
        }
        match is_readable {
            Some(true) => Ok(()),
            Some(false) => Err(refusal("the encrypted file")
                .because("OpenTofu cannot read it: it has another key, or its serial or lineage was edited")
                .with_hint("Check the key, run this where the encryption block is, and use the file as it was pulled.")),
            None => Err(refusal("the encrypted file")
                .because("only OpenTofu can tell whether it is readable, and it gave no answer")
                .with_hint("Make `tofu show FILE` work here: install tofu, give it the key and run `tofu init`.")),
        }
    }
}

/// A new name in this directory, which `*.tfstate.*` ignores, for a state that is about to be lost.
pub(super) fn backup_file(state: &State) -> PathBuf {
    let now = jiff::Timestamp::now().strftime("%Y%m%dT%H%M%S%.3fZ").to_string();
    let name: String = state.workspace().chars().take(100).collect();
    std::env::current_dir().unwrap_or_default().join(format!("{name}.tfstate.{now}.backup"))
}

/// Says where it is, if it was written.
pub(super) fn announce_backup(path: &Path) -> Option<String> {
    let shown = path.exists().then(|| path.display().to_string())?;
    stderr::note(format_args!("saved the previous state as {}", tflatch_text::escape(&shown)));
    Some(shown)
}

/// The one state that a command works on.
pub(super) fn state_in(backend: &dyn Backend, workspace: &str) -> Result<State> {
    let state = backend.state(workspace)?.on_transfer(ui::progress::transfer());
    ui::suggest_commands_for(state.command_line());
    Ok(state)
}

/// Opens a backend, and passes on its warnings.
pub async fn open(config: &BackendConfig) -> Result<Box<dyn Backend>> {
    if config.kind() == served::BACKEND_TYPE {
        return Err(Error::new(ErrorKind::Unsupported, "this command does not work through an http backend")
            .with_hint("Only `locks`, `force-unlock` and `state pull` do. Use the tool's own, or run this on the server's backend."));
    }
    let backend = tflatch::open(config).await?;
    backend.warnings().iter().for_each(stderr::warning);
    Ok(backend)
}
