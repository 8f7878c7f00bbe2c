//! External subcommands: `tflatch NAME` runs `tflatch-NAME`, and serves it the current backend.

use std::collections::BTreeSet;
use std::ffi::OsString;
use std::process::ExitCode;
use std::sync::Arc;

use clap::CommandFactory;
use tflatch::{BackendConfig, CommandLine, Interrupt, Result, Workspace};
use tflatch_server::{Leftover, Server, Setup, Token};
use tflatch_text::escape;

use super::context::state_in;
use super::{Access, Context, open};
use crate::arguments::{self, Cli};
use crate::child::{self, Job, Program, Signals};
use crate::ui::stderr;

const PREFIX: &str = "tflatch-";
const USER: &str = "plugin";

/// A command line that names an external subcommand.
pub(super) struct External<'a> {
    /// This program's name, and its options.
    pub(super) own_arguments: &'a [OsString],
    program: Program,
    arguments: &'a [OsString],
}

impl<'a> External<'a> {
    /// `None` for any other line, so that a typing error gets the usual complaint.
    pub(super) fn find(line: &'a [OsString]) -> Option<Self> {
        let (own_arguments, rest) = line.split_at(arguments::subcommand_position(line)?);
        let (name, arguments) = rest.split_first()?;
        let program = find(name.to_str()?)?;
        Some(Self { own_arguments, program, arguments })
    }

    pub(super) async fn run(&self, context: &Context) -> Result<ExitCode> {
        let (token, workspace) = (Token::new(), Workspace::new(&context.workspace()?)?);
        let config = Arc::new(context.config(Access::Takes).await?);
        let backend = open(&config).await?;
        state_in(backend.as_ref(), workspace.as_str())?;
        context.confirm_table(backend.as_ref()).await?;
        let mut setup = Setup::private(backend, USER, &token);
        setup.lock = context.lock_options()?;
        // Interrupts are for the plugin, which needs the service in order to finish up.
        let (mut signals, shutdown) = (Signals::listen()?, Interrupt::new());
        let server = Server::bind(setup, shutdown.clone())?;

        let mut job = Job::new(&self.program, self.arguments)
            .env("TF_HTTP_USERNAME", USER)
            .env("TF_HTTP_PASSWORD", token.secret())
            .env("TF_HTTP_UPDATE_METHOD", "POST")
            .env("TF_HTTP_LOCK_METHOD", "LOCK")
            .env("TF_HTTP_UNLOCK_METHOD", "UNLOCK");
        for (_, address) in server.addresses(&workspace) {
            let names = ["TF_HTTP_ADDRESS", "TF_HTTP_LOCK_ADDRESS", "TF_HTTP_UNLOCK_ADDRESS"];
            job = names.iter().fold(job, |job, name| job.env(name, &address));
        }

        let mut service = tokio::spawn(server.run());
        let status = job.run(&mut signals).await;
        shutdown.stop();
        let interrupt = signals.interrupt();
        let closed = async {
            tokio::select! {
                leftovers = &mut service => return leftovers,
                () = interrupt.cancelled() => shutdown.cancel(),
            }
            service.await
        };
        for leftover in signals.during(closed).await.unwrap_or_default() {
            report(&leftover, &config);
        }
        status.map(child::exit_like)
    }
}

/// A built-in command always wins, and a name is never a path.
fn find(name: &str) -> Option<Program> {
    let is_built_in = name == "help" || Cli::command().find_subcommand(name).is_some();
    let is_plain = !name.is_empty() && !name.contains(std::path::is_separator) && !is_built_in;
    let program = is_plain.then(|| Program::named(format!("{PREFIX}{name}").as_ref()))?;
    program.ok()?.anchored()
}

/// The part of the help that lists those on `PATH`, if there are any.
pub(super) fn help() -> Option<String> {
    let folders = std::env::var_os("PATH").unwrap_or_default();
    let files = std::env::split_paths(&folders).flat_map(std::fs::read_dir).flatten().flatten();
    let names: BTreeSet<_> = files
        .filter_map(|file| {
            Some(tflatch_os::command_name(&file.path())?.strip_prefix(PREFIX)?.to_owned())
        })
        .filter(|name| find(name).is_some())
        .collect();
    let lines: String = names.iter().map(|name| format!("  {}\n", escape(name))).collect();
    (!names.is_empty()).then(|| format!("External commands:\n{lines}"))
}

fn report(leftover: &Leftover, config: &Arc<BackendConfig>) {
    const LEFT: &str = "the plugin ended without releasing its exclusive lock on";
    stderr::warning(match leftover {
        Leftover::Kept { state, workspace, id } => {
            let command = CommandLine::new(config.clone(), workspace, state).force_unlock(Some(id));
            format!("{LEFT} {state}. Check the state, then run: {command}")
        }
        Leftover::Ended { state } => {
            format!("{LEFT} {state}. A local lock cannot stay, so check the state now.")
        }
        Leftover::Failed(error) => {
            format!("the plugin may have left a lock behind; run `tflatch locks` to see: {error}")
        }
    });
}
