//! The `tflatch` command.

mod arguments;
mod child;
mod commands;
mod ui;
mod variables;
mod wrap;

use std::ffi::OsString;
use std::process::ExitCode;

use tflatch::{Error, Result};

fn main() -> ExitCode {
    let arguments: Vec<OsString> = std::env::args_os().collect();
    match arguments.get(1).and_then(|first| first.to_str()) {
        Some(tool @ ("terraform" | "tofu")) => {
            wrap::run(tool, &arguments[2..]).unwrap_or_else(|error| ui::Output::Text.fail(&error))
        }
        Some(child::WITNESS_ARGUMENT) => child::witness_main(),
        _ => commands::run(arguments),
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
