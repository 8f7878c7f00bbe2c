//! `tflatch lock` and `tflatch exec`.

use std::process::ExitCode;

use serde_json::json;
use tflatch::{Error, ErrorKind, Participant, Result, State};

use super::Context;
use crate::arguments::{Exec, Lock};
use crate::child::{self, Job, Program};
use crate::holds::{self, ReadLock};
use crate::permit::Permit;
use crate::ui::stderr;

async fn lockable_state(context: &Context) -> Result<State> {
    let state = context.state().await?;
    state.require_lockable("lock").map(|()| state)
}

pub(super) async fn lock(context: &Context, arguments: &Lock) -> Result<()> {
    let state = lockable_state(context).await?;
    let (options, mut signals) = context.prepare_to_write(&state).await?;
    let options = options.operation(Participant::LASTING_OPERATION).reason(&arguments.reason);
    let lock = signals.during(state.lock_exclusive(&options)).await?;

    let lasting = state.can_lock_lastingly();
    let json = json!({ "id": lock.id(), "state": state.address(), "lasting": lasting });
    // A lock whose id nobody has seen, or that is no longer wanted, is given back.
    let announced = match signals.interrupt().is_stopped() {
        true => Err(Error::new(ErrorKind::Interrupted, "interrupted, so the lock was given back")),
        false => context.output.result(lock.id(), json),
    };
    if announced.is_ok() && lasting {
        let id = signals.during(lock.leave_locked()).await?;
        let command = context.command_line().force_unlock(state.workspace(), Some(&id));
        stderr::note(format_args!("locked until someone runs: {command}"));
        return Ok(());
    }
    if announced.is_ok() {
        stderr::note(
            "a local lock ends with its process, so this stays running; interrupt it to unlock",
        );
        let interrupt = signals.interrupt();
        signals.during(interrupt.stopped()).await;
    }
    announced.and(signals.during(lock.release()).await)
}

pub(super) async fn exec(context: &Context, arguments: &Exec) -> Result<ExitCode> {
    let Some((name, rest)) = arguments.command.split_first() else { return Ok(ExitCode::FAILURE) };
    let program = Program::named(name)?;
    let state = lockable_state(context).await?;
    let (options, mut signals) = context.prepare_to_lock(&state)?;
    let (options, interrupt) = (options.operation("exec"), signals.interrupt());

    let acquire = async {
        if arguments.shared {
            return ReadLock::acquire(&state, &options, &interrupt).await.map(Permit::Shared);
        }
        holds::refuse_nested_writer(&state, &interrupt).await?;
        state.lock_exclusive(&options).await.map(Permit::Exclusive)
    };
    let permit = signals.during(acquire).await?;
    let status = permit.run(Job::new(&program, rest), &mut signals).await;
    signals.during(permit.release()).await.and(status).map(child::exit_like)
}
