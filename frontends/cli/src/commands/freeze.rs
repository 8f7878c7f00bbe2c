//! `tflatch freeze` and `tflatch thaw`.

use std::process::ExitCode;

use serde_json::{Value, json};
use tflatch::{Address, Error, ErrorKind, Frozen, Participant, Result, State};
use tflatch_frontend::require;
use tflatch_text::escape;

use super::address::require_state;
use super::{Access, Context};
use crate::arguments::Freeze;
use crate::ui::{self, BAD, error_json, stderr};

const LATER_STATES: &str =
    "a state that is created later is not frozen; to include it, run this again";

/// What became of one state.
struct Outcome {
    address: String,
    /// The freeze that it has, or had until now, and whether this run has changed that.
    result: Result<(Option<Participant>, bool)>,
    /// The tables that were not named, and in which it is frozen too.
    other_tables: Vec<String>,
}

impl Outcome {
    fn new(state: &State, result: Result<(Option<Participant>, bool)>) -> Self {
        let result = result.map_err(|error| state.command_line().complete_hint(error));
        Self { address: state.address(), result, other_tables: Vec::new() }
    }

    fn of_freeze(state: &State, result: Result<Frozen>) -> Self {
        let other_tables = result.iter().flat_map(|it| it.other_tables.clone()).collect();
        Self { other_tables, ..Self::new(state, result.map(|it| (Some(it.lock), it.is_new))) }
    }

    fn of_thaw(state: &State, result: Result<Option<Participant>>) -> Self {
        Self::new(state, result.map(|lock| (lock.clone(), lock.is_some())))
    }
}

#[derive(Clone, Copy)]
enum Change {
    Freeze,
    Thaw,
}

pub(super) async fn freeze(context: &Context, arguments: &Freeze) -> Result<ExitCode> {
    let Freeze { reason, duration, force } = arguments;
    let Some((address, prefix)) = context.prefix(Access::Freezes).await? else {
        let state = context.state(Access::Freezes).await?;
        require::lockable(&state, "freeze")?;
        let (options, mut signals) = context.prepare_to_write(&state).await?;
        signals.unless_stopped(require_state(context.address.as_ref(), &state)).await?;
        let frozen = signals.during(state.freeze(*duration, &options.reason(reason))).await?;
        stderr::note(format_args!("to lift it, run: {}", state.command_line().spell("thaw")));
        return report(context, Change::Freeze, &[Outcome::of_freeze(&state, Ok(frozen))], None);
    };

    let listing = prefix.states().await?;
    listing.warnings.iter().for_each(stderr::warning);
    let (states, incomplete) = (listing.found, listing.incomplete);
    let Some(first) = states.first() else {
        return Err(incomplete.unwrap_or_else(|| no_state(address)));
    };
    require::lockable(first, "freeze")?;
    stderr::note(LATER_STATES);
    if !force {
        confirm("freezes", &states, incomplete.as_ref(), "Stop applies on these?").await?;
    }
    let (options, mut signals) = context.prepare_to_wait()?;
    let options =
        |state: &State| options.clone().reason(reason).on_wait(stderr::waiting(state.address()));
    let results = signals.during(prefix.freeze(&states, *duration, options)).await;
    let outcomes: Vec<_> =
        states.iter().zip(results).map(|(state, it)| Outcome::of_freeze(state, it)).collect();
    let status = report(context, Change::Freeze, &outcomes, incomplete.as_ref());
    if outcomes.iter().any(|outcome| outcome.result.is_ok()) {
        stderr::note(format_args!(
            "to lift the freeze, run: {}",
            prefix.command_line().spell("thaw")
        ));
    }
    status
}

pub(super) async fn thaw(context: &Context, force: bool) -> Result<ExitCode> {
    let Some((_, prefix)) = context.prefix(Access::Thaws).await? else {
        let state = context.state(Access::Thaws).await?;
        let thawed = state.thaw().await?;
        if thawed.is_none() {
            require_state(context.address.as_ref(), &state).await?;
        }
        return report(context, Change::Thaw, &[Outcome::of_thaw(&state, Ok(thawed))], None);
    };

    let scan = prefix.freezes().await?;
    scan.warnings.iter().for_each(stderr::warning);
    let (mut states, mut outcomes) = (Vec::new(), Vec::new());
    for (state, report) in scan.locks {
        match report {
            Ok(_) => states.push(state),
            Err(error) => outcomes.push(Outcome::of_thaw(&state, Err(error))),
        }
    }
    if !force && !states.is_empty() {
        confirm("thaws", &states, scan.incomplete.as_ref(), "Let applies run on these again?")
            .await?;
    }
    // A thaw that is cut short is finished by the next run that locks.
    let results = prefix.thaw(&states).await;
    outcomes.extend(states.iter().zip(results).map(|(state, it)| Outcome::of_thaw(state, it)));
    report(context, Change::Thaw, &outcomes, scan.incomplete.as_ref())
}

fn no_state(address: &Address) -> Error {
    Error::new(ErrorKind::NotFound, format!("no object below {address} is a state"))
        .with_hint("Check the prefix.")
}

async fn confirm(
    verb: &str,
    states: &[State],
    incomplete: Option<&Error>,
    question: &str,
) -> Result<()> {
    let lines: String =
        states.iter().map(|state| format!("\n  {}", escape(&state.address()))).collect();
    stderr::note(format_args!("this {verb} {}:{lines}", count(states.len())));
    incomplete.inspect(|error| stderr::warning(format_args!("there may be more: {error}")));
    ui::confirm(question).await
}

fn count(states: usize) -> String {
    format!("{states} {}", if states == 1 { "state" } else { "states" })
}

/// A line for each state, and those that failed last.
fn report(
    context: &Context,
    change: Change,
    outcomes: &[Outcome],
    incomplete: Option<&Error>,
) -> Result<ExitCode> {
    let done = match change {
        Change::Freeze => "frozen",
        Change::Thaw => "thawed",
    };
    let (mut lines, mut failures) = (Vec::new(), Vec::new());
    for Outcome { address, result, other_tables } in outcomes {
        let address = escape(address);
        let too = |table| format!(" That includes the table {table}, which has a digest of it.");
        let too: String = other_tables.iter().map(|table| too(escape(table))).collect();
        match (result, change) {
            (Err(error), _) => {
                let how = if error.kind() == ErrorKind::Conflict { " as asked" } else { "" };
                failures.push(format!("{BAD}Not {done}{how}:{BAD:#} {address}\n  {error}"))
            }
            (Ok((None, _)), _) => lines.push(format!("{address} is not frozen.")),
            (Ok((Some(lock), _)), Change::Thaw) => {
                let (who, reason) = (escape(&lock.who), escape(&lock.reason));
                lines.push(format!("Thawed {address}, which {who} had frozen (\"{reason}\")."));
            }
            (Ok((Some(lock), true)), _) => {
                lines.extend(lock.freeze.map(|freeze| format!("Froze {address} {freeze}.{too}")));
            }
            (Ok((Some(lock), false)), _) => {
                lines.push(format!("{address} was already frozen by {lock}.{too}"))
            }
        }
    }
    let (succeeded, is_whole) = (lines.len(), failures.is_empty() && incomplete.is_none());
    lines.extend(failures);
    lines.extend(incomplete.map(|error| format!("{BAD}There may be more states:{BAD:#} {error}")));
    match context.address.as_ref().filter(|address| address.is_prefix()) {
        Some(address) if is_whole && outcomes.is_empty() => {
            lines.push(format!("Nothing is frozen below {}", escape(&address.to_string())));
        }
        Some(_) => {
            let again =
                if is_whole { "" } else { " Deal with the errors above, then run this again." };
            lines.push(format!("{succeeded} of {} {done}.{again}", count(outcomes.len())));
        }
        None => {}
    }

    let state = |Outcome { address, result, .. }: &Outcome| {
        let (lock, has_changed) = result.clone().unwrap_or_default();
        let error = result.as_ref().err().map(error_json);
        json!({ "state": address, "changed": has_changed, "lock": lock, "error": error })
    };
    let states: Value = outcomes.iter().map(state).collect();
    let json = json!({ "states": states, "incomplete": incomplete.map(error_json) });
    context.output.result(lines.join("\n"), json)?;
    Ok(if is_whole { ExitCode::SUCCESS } else { ExitCode::FAILURE })
}
