//! `tflatch force-unlock`.

use serde_json::{Value, json};
use tflatch::{Error, ErrorKind, LockId, LockReport, Mode, Participant, Result, State};
use tflatch_backend::text::escape;

use crate::arguments::ForceUnlock;
use crate::ui::participants::{participant_json, table};
use crate::ui::{self, Output, stderr};

pub(super) async fn run(state: &State, arguments: &ForceUnlock, output: Output) -> Result<()> {
    let id = arguments.id.as_deref().map(|id| LockId::from(id.trim()));
    free(state, &state.locks().await?, id.as_ref(), arguments.force, output).await
}

/// Frees `id`, or everything in `report`, after showing what that is.
pub async fn free(
    state: &State,
    report: &LockReport,
    id: Option<&LockId>,
    force: bool,
    output: Output,
) -> Result<()> {
    let address = state.address();
    let target =
        id.map(|id| report.find(id).ok_or_else(|| report.not_found(id, &address))).transpose()?;
    let goes = |who: &Participant| {
        target.is_none_or(|target| who == target || shares(report, target, who))
    };
    let everyone = || report.holders.iter().chain(&report.queue);
    let freed: Vec<Value> = everyone().filter(|who| goes(who)).map(participant_json).collect();
    let ledger_error = report.ledger_error.as_ref().filter(|_| target.is_none());
    let damaged = ledger_error.filter(|error| error.kind() == ErrorKind::Corrupt);
    let json = json!({ "state": address, "freed": freed, "ledger_cleared": damaged.is_some(), "incomplete": null });
    let address = escape(&address);
    if report.is_free() {
        return ledger_error
            .cloned()
            .map_or_else(|| output.result(format!("{address} is not locked."), json), Err);
    }

    let mut lines = vec![format!("this frees, on {address}:")];
    lines.extend(table(report, goes).lines());
    lines
        .extend(damaged.map(|error| format!("a ledger that will be cleared: {}", error.message())));
    stderr::note(lines.join("\n  "));
    if !force {
        ui::confirm("If a holder is still running, it and the next one may damage the state.")
            .await?;
    }
    match id {
        Some(id) if force => state.force_unlock(id).await?,
        Some(id) => state.force_unlock_as_seen(id, report).await?,
        None => {
            if let Err(error) = state.force_unlock_all(report).await {
                return report_shortfall(state, report, error, json, output).await;
            }
        }
    }
    output.result(
        format!("Freed {} on {address}.", id.map_or("everything".into(), |id| escape(id.as_str()))),
        json,
    )
}

/// Says what `--all` has freed and what it has not. It succeeds if all that `seen` lists has gone.
async fn report_shortfall(
    state: &State,
    seen: &LockReport,
    error: Error,
    mut json: Value,
    output: Output,
) -> Result<()> {
    let Ok(now) = state.locks().await else { return Err(error) };
    let stays =
        |who: &&Participant| now.holders.iter().chain(&now.queue).any(|other| other.id == who.id);
    let (left, freed): (Vec<_>, Vec<_>) = seen.holders.iter().chain(&seen.queue).partition(stays);
    let ids = |participants: &[&Participant]| {
        let id = |who: &&Participant| {
            who.id.as_ref().map_or("an unknown holder".into(), LockId::to_string)
        };
        participants.iter().map(id).collect::<Vec<_>>().join(", ")
    };
    let address = state.address();
    if freed.is_empty() {
        return Err(error);
    }
    if !left.is_empty() {
        return Err(error.context(format!(
            "freed {} on {address}, but not {}",
            ids(&freed),
            ids(&left)
        )));
    }
    stderr::warning(format_args!(
        "did not clear the ledger, whose readers and waiters stay until their leases end: {error}"
    ));
    (json["ledger_cleared"], json["incomplete"]) = (false.into(), ui::error_json(&error));
    output.result(escape(&format!("Freed {} on {address}.", ids(&freed))), json)
}

/// Whether `who` is one of the readers that the lock `target` stands for.
fn shares(report: &LockReport, target: &Participant, who: &Participant) -> bool {
    target.native && target.mode == Mode::Shared && !who.native && report.holders.contains(who)
}
