//! Words for the protocol's failures.

use std::time::Duration;

use tflatch_protocol::{Failure, Loss};

use super::hold::Hold;
use super::{LockOptions, LockReport, Participant, Wait, can_last};
use crate::adapter::{NativeLock, Parts};
use crate::text::format_duration;
use crate::{Error, ErrorKind};

pub(super) fn failure(
    failure: &Failure,
    parts: &Parts,
    options: &LockOptions,
    waited: Duration,
    store_error: Option<Error>,
) -> Error {
    let state = parts.state.address();
    let cannot_lock = |kind| Error::new(kind, format!("cannot lock {state}"));
    match failure {
        Failure::Locked(blocker) => locked(&Wait::new(blocker, waited), parts, options),
        Failure::Contended => Error::transient(format!("gave up on the lock of {state}"))
            .because("for minutes the store turned down every write, or left a release unanswered")
            .with_hint("Check whether it is throttling requests, and try again."),
        Failure::Full => cannot_lock(ErrorKind::Locked)
            .because("its ledger has no room for another client")
            .with_hint("Try again when fewer runs use this state at once."),
        Failure::Interrupted => {
            cannot_lock(ErrorKind::Interrupted).because("interrupted while waiting")
        }
        Failure::Dismissed => cannot_lock(ErrorKind::Interrupted)
            .because("someone removed this run from the queue")
            .with_hint("Run it again to rejoin."),
        Failure::Lost(how) => loss(*how, parts),
        Failure::Store => store_error.unwrap_or_else(|| cannot_lock(ErrorKind::Other)),
    }
}

/// For a wait that has ended without the lock.
pub(super) fn locked(wait: &Wait, parts: &Parts, options: &LockOptions) -> Error {
    Error::new(ErrorKind::Locked, format!("cannot lock {}", parts.state.address()))
        .because(wait)
        .with_hint(advice(wait.holders.first(), parts, options))
}

/// Whether the holder is alive, and at most one command.
fn advice(holder: Option<&Participant>, parts: &Parts, options: &LockOptions) -> String {
    const WAIT: &str = "longer with -lock-timeout";
    let is_alive = |holder: &Participant| !holder.stale && holder.renewed.is_some();
    let (commands, workspace) = (&options.command_line, parts.workspace.as_str());
    let Some(holder) = holder.filter(|holder| !is_alive(holder) || holder.is_lasting()) else {
        return format!("Wait {WAIT}, or see who is there now: {}", commands.locks(workspace));
    };
    let unlock = commands.force_unlock(workspace, holder.id.as_ref());
    if holder.is_lasting() {
        let when = holder.age.map(|age| format!(" {} ago", format_duration(age)));
        let (who, when) = (&holder.who, when.unwrap_or_default());
        let locks = commands.locks(workspace);
        format!(
            "{who} locked it on purpose{when}. Ask them, or wait {WAIT}. To see whether it still stands: {locks}"
        )
    } else if !can_last(parts) {
        format!("The process that holds it is alive. Wait {WAIT}, or end that process.")
    } else if holder.id.is_none() {
        format!("Wait {WAIT}. If nothing is running, free it with: {unlock}")
    } else if holder.stale {
        format!("That lock is stale. Make sure that its run has ended, then free it with: {unlock}")
    } else {
        format!(
            "tflatch cannot tell whether that run is alive. Wait {WAIT}, or if it has died, free \
             the lock with: {unlock}"
        )
    }
}

/// Adds to the failure of a release that the lock stays, unless `report` shows that it has gone.
pub(super) fn unreleased(error: Error, report: Option<&LockReport>, hold: &Hold) -> Error {
    let Some(own) = hold.grant.native_id.as_ref().filter(|_| can_last(&hold.parts)) else {
        return error;
    };
    let (id, stays) = match report.map(|report| report.find(own)) {
        None => (own, "may stay"),
        Some(Some(lock)) if lock.native && (lock.is_writer() || lock.stale) => {
            (lock.id.as_ref().unwrap_or(own), "stays")
        }
        // It has gone, or other readers still share it.
        Some(_) => return error,
    };
    let unlock = hold.options.command_line.force_unlock(hold.parts.workspace.as_str(), Some(id));
    let hint = format!("{} Then free it with: {unlock}", error.hint().unwrap_or("Correct that."));
    error
        .context(format!("the lock {id} on {} {stays}", hold.parts.state.address()))
        .with_hint(hint)
}

pub(super) fn loss(loss: Loss, parts: &Parts) -> Error {
    let cause = match loss {
        Loss::Expired => "its lease ran out while this run was paused or cut off".to_owned(),
        Loss::Removed => "it was force-unlocked".to_owned(),
        Loss::StateCreated => "the state was created meanwhile".to_owned(),
        Loss::Broken(lock) => {
            let address = native(parts, lock).map(NativeLock::address).unwrap_or_default();
            format!("{address} was force-unlocked or replaced")
        }
    };
    Error::new(ErrorKind::LockLost, format!("lost the lock on {}", parts.state.address()))
        .because(cause)
        .with_hint("The state may have changed meanwhile: discard the result and run again.")
}

fn native(parts: &Parts, lock: usize) -> Option<&dyn NativeLock> {
    Some(parts.locking.as_ref()?.locks.get(lock)?.as_ref())
}
