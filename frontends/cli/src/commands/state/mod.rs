//! `tflatch state`.

mod diff;
mod history;
mod rollback;

use serde_json::json;
use tflatch::{Error, LockId, Overwrite, Result};
use tflatch_frontend::require;
use tflatch_text::escape;

use super::context::{announce_backup, backup_file, state_in};
use super::{Access, Context, Place, read_state_file};
use crate::arguments::state::{Push, State};
use crate::ui::{self, stderr};

pub(super) async fn run(context: &Context, command: State) -> Result<()> {
    match command {
        State::History(arguments) => history::run(context, &arguments).await,
        State::Diff(arguments) => diff::run(context, &arguments).await,
        State::Rollback(arguments) => rollback::run(context, &arguments).await,
        State::Pull { version } => pull(context, version.as_deref()).await,
        State::Push(arguments) => push(context, &arguments).await,
        State::RepairDigest { force } => repair_digest(context, force).await,
    }
}

/// Takes no lock, as a lock would create a ledger.
async fn pull(context: &Context, version: Option<&str>) -> Result<()> {
    // The standard handle searches all that it is given for line ends.
    let stdout = tflatch_os::as_file(std::io::stdout());
    let stdout = stdout.map_err(|cause| Error::io("cannot write to stdout", cause))?;
    let (stdout, workspace) = (tokio::fs::File::from_std(stdout), context.workspace()?);
    if let Some(id) = version {
        return context.state(Access::Reads).await?.read_version(id).await?.copy_to(stdout).await;
    }
    let address = match context.place(&context.config(Access::Finds).await?).await? {
        Place::Server(served) => {
            if served.copy_to(stdout).await? {
                return Ok(());
            }
            served.address()
        }
        Place::Store(backend) => {
            let state = state_in(backend.as_ref(), &workspace)?;
            if let Some(mut reader) = state.read().await? {
                return reader.copy_to(stdout).await;
            }
            if workspace != tflatch::DEFAULT_WORKSPACE || context.address.is_some() {
                require::existing(&state).await?;
            }
            state.address()
        }
    };
    stderr::note(format_args!("there is no state at {}", escape(&address)));
    Ok(())
}

/// It may store the first state of `default`. A named workspace is created by `workspace new`.
async fn push(context: &Context, Push { file, force, take_over }: &Push) -> Result<()> {
    let state = context.state(Access::Takes).await?;
    let file = read_state_file(file).await?;
    if state.workspace() != tflatch::DEFAULT_WORKSPACE {
        require::existing(&state).await?;
    }
    context.check_encryption(&state, Some(&file), "state push").await?;
    let take_over = take_over.as_deref().map(LockId::from);
    if let Some(id) = &take_over {
        confirm_ended(&state, id, *force).await?;
    }
    let what = if *force { Overwrite::Force } else { Overwrite::IfOlder };
    let backup_path = backup_file(&state);
    let state = state.with_backup(backup_path.clone());
    let (options, mut signals) = context.prepare_to_write(&state).await?;
    let pushed = match take_over {
        Some(id) => signals.during(state.push_under(&id, &file, what, &options)).await,
        None => signals.during(state.push_returning_serial(&file, what, &options)).await,
    };

    let address = state.address();
    // This also takes the progress bar off the screen.
    drop((state, options));
    let backup = announce_backup(&backup_path);
    let stored = pushed?.map(|(_, serial)| serial);
    let text = match stored {
        Some(serial) => format!("Stored serial {serial} at {address}."),
        None => format!("{address} is already this state."),
    };
    let json = json!({
        "state": address,
        "stored": stored.is_some(),
        "serial": stored.unwrap_or(file.serial()),
        "lineage": file.lineage(),
        "backup": backup,
    });
    context.output.result(escape(&text), json)
}

/// Only a person can say so: a lease ends with the wrapper, whose apply may go on without it.
async fn confirm_ended(state: &tflatch::State, id: &LockId, force: bool) -> Result<()> {
    let report = state.locks().await?;
    let Some(holder) = report.find(id) else { return Ok(()) };
    if !force {
        ui::confirm(&format!("The lock is held by {holder}. Has that run ended?")).await?;
    }
    if !holder.stale && holder.renewed.is_some() {
        stderr::note("letting that run's lease run out, in case it is still renewed");
    }
    Ok(())
}

async fn repair_digest(context: &Context, force: bool) -> Result<()> {
    let state = context.state(Access::Repairs).await?;
    let digests = state.digests().await?;
    // A digest without a state is one of the things that it repairs.
    if digests.as_ref().is_none_or(|digests| digests.recorded.is_none()) {
        require::existing(&state).await?;
    }
    let address = escape(&state.address());
    let (recorded, actual) =
        digests.as_ref().map_or((None, None), |d| (d.recorded.as_deref(), d.actual.as_deref()));
    let json = |repaired: bool| json!({ "state": state.address(), "recorded": recorded, "actual": actual, "repaired": repaired });
    let Some(digests) = &digests else {
        return context.output.result(format!("No digest is kept for {address}."), json(false));
    };
    let both = format!(
        "  recorded  {}\n  actual    {}",
        recorded.unwrap_or("none"),
        actual.unwrap_or("none: there is no state")
    );
    if digests.agree() {
        return context
            .output
            .result(format!("The digest of {address} needs no repair.\n{both}"), json(false));
    }

    stderr::note(format_args!("{address} does not match its digest:\n{both}"));
    if !force {
        ui::confirm("Accept what is stored now as the right state?").await?;
    }
    let (options, mut signals) = context.prepare_to_write(&state).await?;
    signals.during(state.repair_digest(digests, &options)).await?;
    context.output.result(format!("Repaired the digest of {address}."), json(true))
}
