//! Reviewing an apply without holding the lock: plan, ask, and apply exactly that plan.

use std::ffi::OsString;
use std::process::ExitStatus;

use tflatch::{Error, ErrorKind, Result, State};
use tflatch_frontend::{holds, invalid};

use super::Wrapper;
use super::flags::Flags;
use super::invocation::Invocation;
use super::pipes::Copies;
use super::plan::Stored;
use super::target::Target;
use crate::child::Signals;
use crate::private_file::PrivateFile;
use crate::{tool, ui};

/// These decide what is planned. Any flag that is not listed here or below goes to both steps.
const PLAN_FLAGS: &str =
    "destroy exclude exclude-file invoke refresh refresh-only replace target target-file";
const APPLY_FLAGS: &str = "backup state-out suppress-forget-errors";
/// A saved plan holds its variables, except for those that are ephemeral or are needed to decrypt it.
const VARIABLE_FLAGS: &str = "var var-file";
/// The first release of either tool that takes variables together with a saved plan.
const REPEATS_VARIABLES_FROM: (u64, u64) = (1, 10);
const EXIT_CHANGES: i32 = 2;

/// Whether the tool would ask for approval while it holds the lock.
pub(super) fn applies_to(invocation: &Invocation) -> bool {
    matches!(invocation.command, "apply" | "destroy")
        && invocation.flags.operands().is_empty()
        && invocation.flags.switch("auto-approve", false) == Some(false)
        && invocation.flags.switch("input", true) == Some(true)
        && !invocation.is_on("json")
}

/// `confirm_inputs` is asked before the configuration is read. The plan then stands for it.
pub(super) async fn run(
    wrapper: &Wrapper,
    target: &Target<'_>,
    invocation: &Invocation,
    confirm_inputs: &impl AsyncFn() -> Result<()>,
    signals: &mut Signals,
) -> Result<ExitStatus> {
    let (state, interrupt) = (&target.state, signals.interrupt());
    signals.during(holds::refuse_nested_writer(state, &interrupt)).await?;
    let copies = signals.unless_stopped(Copies::read(invocation)).await?;
    let invocation = &if copies.is_empty() {
        invocation.clone()
    } else {
        step(invocation, invocation.command, |flags| copies.substitute(flags), &[])?
    };
    let file = PrivateFile::create()?;

    let mut more = vec!["-detailed-exitcode".into(), "-out".into(), file.path.clone().into()];
    more.extend((invocation.command == "destroy").then(|| "-destroy".into()));
    let plan =
        step(invocation, "plan", |flags| flags.except(&["auto-approve", APPLY_FLAGS]), &more)?;
    let (status, planned_on) =
        wrapper.execute(target, &plan.in_automation(), confirm_inputs, signals).await?;
    let outcome = match status.code() {
        // A script around the tool may hide its status, so the command runs as it was typed: the tool
        // asks if it finds changes after all.
        Some(0) => wrapper.execute(target, invocation, confirm_inputs, signals).await,
        Some(EXIT_CHANGES) => {
            approve(invocation, state, signals).await?;
            let apply = signals.during(apply_step(wrapper, invocation, &file)).await?;
            let confirm =
                async || interrupt.unless_stopped(confirm_version(state, &planned_on)).await;
            wrapper.execute(target, &apply, &confirm, signals).await
        }
        _ => return Ok(status),
    };
    outcome.map(|(status, _)| status)
}

async fn approve(invocation: &Invocation, state: &State, signals: &mut Signals) -> Result<()> {
    let address = tflatch_text::escape(&state.address());
    let action =
        if invocation.command == "destroy" { "Destroy all this in" } else { "Apply this plan to" };
    let question = format!("\ntflatch: no lock is held while you decide.\n{action} {address}?");
    let interrupt = signals.interrupt();
    let answer = interrupt.unless_stopped(async { Ok(ui::ask(&question).await) });
    let declined = || Error::new(ErrorKind::Interrupted, "not approved, so nothing was applied");
    signals.during(answer).await.unwrap_or(false).then_some(()).ok_or_else(declined)
}

async fn apply_step(
    wrapper: &Wrapper,
    invocation: &Invocation,
    plan: &PrivateFile,
) -> Result<Invocation> {
    let has_variables = VARIABLE_FLAGS.split(' ').any(|name| invocation.flags.has(name));
    let repeats =
        has_variables && tool::release(&wrapper.program).await >= Some(REPEATS_VARIABLES_FROM);
    let dropped = ["auto-approve", PLAN_FLAGS, if repeats { "" } else { VARIABLE_FLAGS }];
    step(invocation, "apply", |flags| flags.except(&dropped), &[plan.path.clone().into()])
}

/// The tool checks the serial again under its own lock. That covers an unwrapped run that slips in, and
/// a version that tflatch does not know.
async fn confirm_version(state: &State, planned_on: &Option<Stored>) -> Result<()> {
    let Some(then) = planned_on else { return Ok(()) };
    if state.version().await.is_ok_and(|now| now != *then) {
        return Err(Error::new(ErrorKind::Conflict, "nothing was applied")
            .because(format!("{} changed while the plan was being reviewed", state.address()))
            .with_hint("Run the command again, to review a new plan."));
    }
    Ok(())
}

fn step(
    invocation: &Invocation,
    command: &str,
    edit: impl Fn(&Flags) -> Flags,
    more: &[OsString],
) -> Result<Invocation> {
    invocation.rewritten(command, edit, more).ok_or_else(|| {
        invalid(format!("cannot turn these arguments into a {command}"))
            .with_hint("Check them, or unset TFLATCH_REVIEW.")
    })
}
