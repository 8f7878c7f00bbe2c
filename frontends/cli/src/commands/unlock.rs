//! `tflatch force-unlock`.

use serde_json::{Value, json};
use tflatch::{Error, ErrorKind, LockId, LockReport, Mode, Participant, Result, State};
use tflatch_frontend::require;
use tflatch_text::escape;

use super::context::state_in;
use super::{Access, Context, Place};
use crate::arguments::ForceUnlock;
use crate::served::ServedState;
use crate::ui::participants::table;
use crate::ui::{self, Output, stderr};

/// A request to force-unlock.
pub struct Unlock {
    /// `None` stands for everything.
    pub id: Option<LockId>,
    /// Whether to go ahead without asking.
    pub force: bool,
    pub output: Output,
}

pub(super) async fn run(context: &Context, arguments: &ForceUnlock) -> Result<()> {
    let id = arguments.id.as_deref().map(|id| LockId::from(id.trim()));
    let (workspace, force, output) = (context.workspace()?, arguments.force, context.output);
    match context.place(&context.config(Access::Finds).await?).await? {
        Place::Server(served) => {
            let (report, listed) = served.locks(id.as_ref()).await?;
            free_served(&served, &report, &Unlock { id: listed.or(id), force, output }).await
        }
        Place::Store(backend) => {
            let state = state_in(backend.as_ref(), &workspace)?;
            let report = state.locks().await?;
            state.confirm_report_is_whole(&report).await?;
            // A first apply that was killed leaves a lock and no state.
            if report.is_free() && report.ledger_error.is_none() {
                require::existing(&state).await?;
            }
            free(&state, &report, &Unlock { id, force, output }).await
        }
    }
}

/// Shows what in `report` will be freed, and frees it.
pub async fn free(state: &State, report: &LockReport, unlock: &Unlock) -> Result<()> {
    let address = state.address();
    let Some(json) = confirm(&address, report, unlock).await? else { return Ok(()) };
    match &unlock.id {
        Some(id) if unlock.force => state.force_unlock(id).await?,
        Some(id) => state.force_unlock_as_seen(id, report).await?,
        None => {
            if let Err(error) = state.force_unlock_all(report).await {
                return report_partial(state, report, error, json, unlock.output).await;
            }
        }
    }
    if address.starts_with("s3://") && report.holders.iter().any(|it| it.freeze.is_some()) {
        let thaw = state.command_line().spell("thaw");
        stderr::note(format_args!("a freeze can have more locks. To lift them all, run: {thaw}"));
    }
    announce(&address, json, unlock)
}

/// Like [`free`], through a server and within the user's role.
pub async fn free_served(served: &ServedState, report: &LockReport, unlock: &Unlock) -> Result<()> {
    let address = served.address();
    let Some(json) = confirm(&address, report, unlock).await? else { return Ok(()) };
    if let Some(id) = &unlock.id {
        let holds =
            |report: &LockReport| report.find(id).is_some_and(|who| report.holders.contains(who));
        if !unlock.force && !holds(report) && holds(&served.locks(None).await?.0) {
            return Err(Error::new(ErrorKind::Conflict, format!("did not free {id}"))
                .because("it has got the lock since it was shown")
                .with_hint("Look again with `tflatch locks`."));
        }
        served.force_unlock(id).await?;
        return announce(&address, json, unlock);
    }
    // From the back, so that nobody is admitted only to be thrown out.
    for id in report.holders.iter().chain(&report.queue).rev().filter_map(|who| who.id.as_ref()) {
        match served.force_unlock(id).await {
            // A group goes with its last reader.
            Err(_) if served.locks(Some(id)).await?.1.is_none() => {}
            outcome => outcome?,
        }
    }
    announce(&address, json, unlock)
}

fn announce(address: &str, json: Value, unlock: &Unlock) -> Result<()> {
    let freed = unlock.id.as_ref().map_or("everything", LockId::as_str);
    unlock.output.result(escape(&format!("Freed {freed} on {address}.")), json)
}

/// Shows what will go, and asks. Gives the result to print afterwards, unless nothing is locked.
async fn confirm(address: &str, report: &LockReport, unlock: &Unlock) -> Result<Option<Value>> {
    let find = |id| report.find(id).ok_or_else(|| report.not_found(id, address));
    let target = unlock.id.as_ref().map(find).transpose()?;
    let goes = |who: &Participant| {
        target.is_none_or(|target| who == target || shares(report, target, who))
    };
    let everyone = || report.holders.iter().chain(&report.queue);
    let freed: Vec<Value> = everyone().filter(|who| goes(who)).map(|who| json!(who)).collect();
    let ledger_error = report.ledger_error.as_ref().filter(|_| target.is_none());
    let damaged = ledger_error.filter(|error| error.kind() == ErrorKind::Corrupt);
    let json = json!({ "state": address, "freed": freed, "ledger_cleared": damaged.is_some(), "incomplete": null });
    let address = escape(address);
    if report.is_free() {
        ledger_error.cloned().map_or(Ok(()), Err)?;
        return unlock.output.result(format!("{address} is not locked."), json).map(|()| None);
    }

    let mut lines = vec![format!("this frees, on {address}:")];
    lines.extend(table(report, goes).lines());
    lines
        .extend(damaged.map(|error| format!("a ledger that will be cleared: {}", error.message())));
    stderr::note(lines.join("\n  "));
    if everyone().any(|who| goes(who) && who.may_have_unsaved_changes()) {
        stderr::warning(
            "the state may lack what that run has changed. If it has left an errored.tfstate, store that \
             with `tflatch state push`, or the next apply will make the same changes again",
        );
    }
    if !unlock.force {
        ui::confirm("If a holder is still running, it and the next one may damage the state.")
            .await?;
    }
    Ok(Some(json))
}

/// Says what `--all` has freed and what it has not. It succeeds if all that `seen` lists has gone.
async fn report_partial(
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
        let message = format!("freed {} on {address}, but not {}", ids(&freed), ids(&left));
        return Err(error.context(message));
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
