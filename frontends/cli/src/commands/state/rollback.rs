//! `tflatch state rollback`.

use serde_json::json;
use tflatch::{HistoryOptions, Result, State};
use tflatch_text::escape;

use super::diff;
use crate::arguments::state::Rollback;
use crate::commands::context::{announce_backup, backup_file};
use crate::commands::{Access, Context};
use crate::ui::{self, Output, stderr};

pub(super) async fn run(
    context: &Context,
    Rollback { id, values, force }: &Rollback,
) -> Result<()> {
    let state = context.state(Access::Takes).await?;
    let rollback = state.prepare_rollback(id, diff::shown_if(*values)).await?;
    let (address, shown_id) = (escape(&state.address()), escape(id));
    let (mut text, mut undo, mut backup) =
        (format!("Version {shown_id} is already the state at {address}."), None, None);

    if let Some(serial) = rollback.serial {
        context.check_encryption(&state, Some(&rollback.file), "state push -force").await?;
        let changes = match &rollback.diff {
            Ok(changes) => diff::describe(changes).collect::<Vec<_>>().join("\n"),
            Err(error) => format!("The changes cannot be shown: {}.", error.message()),
        };
        stderr::note(format_args!(
            "rolling {address} back to version {shown_id}, which had serial {}:\n{changes}\n\
             This changes only the state, and no infrastructure. Run a plan afterwards to see how the two differ.",
            rollback.file.serial()
        ));
        if !force {
            ui::confirm("Store that version as the latest?").await?;
        }
        let backup_path = backup_file(&state);
        let state = state.clone().with_backup(backup_path.clone());
        let (options, mut signals) = context.prepare_to_write(&state).await?;
        let stored = signals.during(state.roll_back(&rollback, &options)).await;
        backup = announce_backup(&backup_path);
        stored?;
        text = format!("Stored version {shown_id} as serial {serial} at {address}.");
        let interrupt = signals.interrupt();
        let replaced = interrupt.unless_stopped(version_before(&state, serial));
        undo = signals
            .during(replaced)
            .await
            .ok()
            .flatten()
            .filter(|_| backup.is_none() && rollback.replaces.is_some());
    }
    let line = state.command_line();
    let by_version = undo.as_ref().map(|id| line.spell_with("state rollback", &[], id));
    let by_file = backup.as_ref().map(|path| line.spell_with("state push", &["--force"], path));
    if let Some(command) = by_version.or(by_file) {
        text = format!("{text}\nTo undo this: {command}");
    }
    let json = json!({
        "state": state.address(),
        "version": id,
        "stored": rollback.serial.is_some(),
        "serial": rollback.serial.unwrap_or(rollback.file.serial()),
        "previous": undo,
        "backup": backup,
    });
    match (context.output, &rollback.diff) {
        (Output::Json, Ok(changes)) => ui::print_with(json, changes),
        (output, _) => output.result(text, json),
    }
}

/// The id of the readable version that the one with `serial` has followed, if it is still the latest.
async fn version_before(state: &State, serial: u64) -> Result<Option<String>> {
    let history = state.history(&HistoryOptions::new().limit(2).count_up_to(0)).await?;
    let [latest, before] = &history.versions[..] else { return Ok(None) };
    Ok((latest.serial == Some(serial) && before.error.is_none()).then(|| before.id.clone()))
}
