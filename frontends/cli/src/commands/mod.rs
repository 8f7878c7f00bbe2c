//! tflatch's own commands. They need neither Terraform nor `init`.

mod doctor;
mod external;
mod hold;
mod locks;
mod manual;
mod serve;
mod state;
pub mod unlock;
mod workspace;

use std::ffi::OsString;
use std::path::Path;
use std::process::ExitCode;

use clap::Parser;
use tflatch::{Backend, BackendConfig, Error, ErrorKind, LockOptions, Result, State};
use tflatch_backend::CommandLine;
use tflatch_config::Workdir;
use tokio::runtime::Builder;

use self::external::External;
use crate::arguments::{self, Cli, Command, Common, Options};
use crate::child::Signals;
use crate::ui::{self, Output, stderr};
use crate::{holds, tool, variables};

pub fn run(line: Vec<OsString>) -> ExitCode {
    let arguments = arguments::with_two_dashes(line.clone());
    // Looked for by hand, so that they also govern a complaint about the other arguments.
    let has =
        |flag: &str| arguments.iter().take_while(|argument| *argument != "--").any(|a| a == flag);
    let output = if has("--json") { Output::Json } else { Output::Text };
    if has("--no-color") {
        anstream::ColorChoice::Never.write_global();
    }
    let outcome = match External::find(&line) {
        Some(external) => run_external(&external, output),
        None => run_built_in(&arguments, output),
    };
    let result = outcome.unwrap_or_else(|complaint| usage(&complaint, output));
    result.unwrap_or_else(|error| output.fail(&error))
}

fn run_external(external: &External, output: Output) -> clap::error::Result<Result<ExitCode>> {
    let own_arguments = arguments::with_two_dashes(external.own_arguments.to_vec());
    let Options { common } = Options::try_parse_from(own_arguments)?;
    let work = async { external.run(&Context::enter(common, output)?).await };
    Ok(crate::block_on(Builder::new_current_thread(), work))
}

fn run_built_in(arguments: &[OsString], output: Output) -> clap::error::Result<Result<ExitCode>> {
    // Only help needs the search of `PATH`.
    let with_externals = |complaint| {
        let grammar = external::help().map(arguments::grammar_with_help);
        grammar
            .and_then(|grammar| grammar.try_get_matches_from(arguments).err())
            .unwrap_or(complaint)
    };
    let parsed = Cli::try_parse_from(arguments).map_err(with_externals);
    let Cli { command, common } = parsed.map_err(arguments::with_better_suggestion)?;
    let runtime = match command {
        Command::Serve(_) => Builder::new_multi_thread(),
        _ => Builder::new_current_thread(),
    };
    Ok(crate::block_on(runtime, async { dispatch(command, Context::enter(common, output)?).await }))
}

fn usage(outcome: &clap::Error, output: Output) -> Result<ExitCode> {
    if outcome.use_stderr() && output == Output::Json {
        let text = outcome.to_string();
        let complaint = text.split("\n\n").next().unwrap_or_default().trim_start_matches("error: ");
        let message = complaint.split_whitespace().collect::<Vec<_>>().join(" ");
        return Err(Error::new(ErrorKind::Invalid, message).with_hint("See `tflatch --help`."));
    }
    let printed = outcome.print().is_ok();
    Ok(if printed && !outcome.use_stderr() { ExitCode::SUCCESS } else { ExitCode::FAILURE })
}

async fn dispatch(command: Command, context: Context) -> Result<ExitCode> {
    let output = context.output;
    let succeeded = |()| ExitCode::SUCCESS;
    match command {
        Command::Locks(arguments) => locks::run(&context, &arguments).await,
        Command::ForceUnlock(arguments) => {
            unlock::run(&context.state().await?, &arguments, output).await.map(succeeded)
        }
        Command::Lock(arguments) => hold::lock(&context, &arguments).await.map(succeeded),
        Command::Exec(arguments) => hold::exec(&context, &arguments).await,
        Command::Workspace(command) => workspace::run(&context, command).await.map(succeeded),
        Command::State(command) => state::run(&context, command).await.map(succeeded),
        Command::Doctor => doctor::run(&context).await,
        Command::Serve(arguments) => serve::run(&context, &arguments).await.map(succeeded),
        Command::Completions { shell } => manual::completions(shell, output).map(succeeded),
        Command::Man { folder } => manual::man(folder.as_deref(), output).map(succeeded),
        Command::Terraform(_) | Command::Tofu(_) => Err(Error::new(
            ErrorKind::Invalid,
            "tflatch's own options do not apply to a wrapped tool",
        )
        .with_hint("Put the tool's name first, and its own options after that.")),
    }
}

/// What every command starts from.
struct Context {
    common: Common,
    workdir: Workdir,
    output: Output,
}

impl Context {
    fn enter(common: Common, output: Output) -> Result<Self> {
        if let Some(directory) = &common.chdir {
            std::env::set_current_dir(directory).map_err(|cause| {
                Error::io(format!("cannot enter {}", directory.display()), &cause)
                    .with_hint("Check --chdir.")
            })?;
        }
        Ok(Self { common, workdir: Workdir::new(".", |name| std::env::var_os(name)), output })
    }

    async fn config(&self) -> Result<BackendConfig> {
        let found = self.workdir.find_backend(&self.common.backend_config)?;
        found.warning.iter().for_each(stderr::warning);
        Ok(tool::with_installed_release(found.config).await)
    }

    /// How another command finds the same backend. A setting that may be a secret is not repeated.
    fn command_line(&self) -> CommandLine {
        let mut line = command_line(Path::new("."));
        for argument in &self.common.backend_config {
            let shown = match argument.split_once('=') {
                Some((name, value)) if !BackendConfig::can_show(name, value) => format!("{name}=…"),
                _ => argument.clone(),
            };
            line.options.extend(["--backend-config".into(), shown]);
        }
        line
    }

    async fn backend(&self) -> Result<Box<dyn Backend>> {
        open(&self.config().await?).await
    }

    fn workspace(&self) -> Result<String> {
        self.common.workspace.clone().map_or_else(|| self.workdir.workspace(), Ok)
    }

    async fn state(&self) -> Result<State> {
        // Read first, as another may be selected while a sign-in waits for a person.
        let workspace = self.workspace()?;
        Ok(self.backend().await?.state(&workspace)?.on_transfer(ui::progress::transfer()))
    }

    /// For a server, whose clients decide how long they wait.
    fn lock_options(&self) -> Result<LockOptions> {
        let timeout = variables::lock_timeout(self.common.lock_timeout)?;
        Ok(variables::lock_options()?.timeout(timeout.unwrap_or_default()))
    }

    async fn prepare_to_write(&self, state: &State) -> Result<(LockOptions, Signals)> {
        let (options, mut signals) = self.prepare_to_lock(state)?;
        signals.during(holds::refuse_nested_writer(state, &signals.interrupt())).await?;
        Ok((options, signals))
    }

    /// From here on an interrupt no longer ends the process, but the wait.
    fn prepare_to_lock(&self, state: &State) -> Result<(LockOptions, Signals)> {
        let timeout = variables::lock_timeout(self.common.lock_timeout)?;
        let options = variables::waiting(variables::lock_options()?, timeout);
        let signals = Signals::listen()?;
        let options = options.command_line(self.command_line()).interrupt(signals.interrupt());
        Ok((options.on_wait(stderr::waiting(state.address())), signals))
    }
}

/// How a command that is run anywhere finds the backend of `directory`.
pub fn command_line(directory: &Path) -> CommandLine {
    let absolute = directory.canonicalize().unwrap_or_else(|_| directory.into());
    let data_dir = std::env::var("TF_DATA_DIR").ok().filter(|name| !name.is_empty());
    CommandLine {
        variables: data_dir.map(|name| ("TF_DATA_DIR", name)).into_iter().collect(),
        options: vec!["--chdir".into(), absolute.display().to_string()],
    }
}

/// Opens a backend, and passes on its warnings.
pub async fn open(config: &BackendConfig) -> Result<Box<dyn Backend>> {
    let backend = tflatch::open(config).await?;
    backend.warnings().iter().for_each(stderr::warning);
    Ok(backend)
}

/// Reads and checks a state from a file, or from stdin for `-`.
async fn read_state_file(path: &Path) -> Result<tflatch::StateFile> {
    if path == Path::new("-") {
        return tflatch::StateFile::read(tokio::io::stdin(), "stdin").await;
    }
    tflatch::StateFile::open(path).await
}
