//! The `tflatch` command.

mod child;
mod report;
mod variables;
mod wrap;

use std::ffi::OsString;
use std::process::ExitCode;

use clap::{Parser, Subcommand};
use tflatch::{Error, Result};

/// Runs Terraform and OpenTofu so that plans share the state lock, and applies take it alone, in
/// arrival order.
#[derive(Parser)]
#[command(name = "tflatch", version, after_help = variables::HELP)]
struct Cli {
    #[command(subcommand)]
    command: Command,
}

/// Listed for the help text. Their arguments belong to the tool, so clap never sees them.
#[derive(Subcommand)]
enum Command {
    /// Run Terraform with the arguments that follow
    Terraform,
    /// Run OpenTofu with the arguments that follow
    Tofu,
}

fn main() -> ExitCode {
    let arguments: Vec<OsString> = std::env::args_os().collect();
    let result = match arguments.get(1).and_then(|first| first.to_str()) {
        Some(tool @ ("terraform" | "tofu")) => wrap::run(tool, &arguments[2..]),
        Some(child::WITNESS_ARGUMENT) => child::witness_main(),
        _ => Ok(usage(&arguments)),
    };
    result.unwrap_or_else(|error| {
        report::error(&error);
        ExitCode::FAILURE
    })
}

/// A usage error exits 1: to `-detailed-exitcode`, clap's usual 2 means "there are changes".
fn usage(arguments: &[OsString]) -> ExitCode {
    match Cli::try_parse_from(arguments) {
        Err(outcome) if outcome.print().is_ok() && !outcome.use_stderr() => ExitCode::SUCCESS,
        _ => ExitCode::FAILURE,
    }
}

/// Runs `work` to its end, with logging as `TFLATCH_LOG` asks.
fn block_on<T>(work: impl Future<Output = Result<T>>) -> Result<T> {
    variables::start_logging()?;
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build();
    let runtime = runtime.map_err(|cause| Error::io("cannot start", &cause))?;
    let result = runtime.block_on(work);
    // A name lookup that has timed out may still occupy a thread.
    runtime.shutdown_background();
    result
}
