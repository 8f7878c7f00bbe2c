//! `tflatch lock` and `tflatch exec`.

use std::process::ExitCode;

use serde_json::json;
use tflatch::{Error, ErrorKind, Result, State};
use tflatch_frontend::holds::{self, Guard};
use tflatch_frontend::require;
use tflatch_text::escape;

use super::{Access, Context};
use crate::arguments::{Exec, Lock};
use crate::child::{self, Job, Program};
use crate::ui::stderr;

async fn lockable_state(context: &Context) -> Result<State> {
    let state = context.state(Access::Takes).await?;
    require::lockable(&state, "lock").map(|()| state)
}

pub(super) async fn lock(context: &Context, arguments: &Lock) -> Result<()> {
    let state = lockable_state(context).await?;
    let (options, mut signals) = context.prepare_to_write(&state).await?;
    signals.unless_stopped(require::existing(&state)).await?;
    let options = options.operation(tflatch::operation::LASTING).reason(&arguments.reason);
    let lock = signals.during(state.lock_exclusive(&options)).await?;

    let (lasting, address) = (state.can_lock_lastingly(), escape(&state.address()));
    let json = json!({ "id": lock.id(), "state": state.address(), "lasting": lasting });
    // A lock whose id nobody has seen, or that is no longer wanted, is given back.
    let announced = if signals.interrupt().is_stopped() {
        Err(Error::new(ErrorKind::Interrupted, "interrupted, so the lock was given back"))
    } else {
        context.output.result(lock.id(), json)
    };
    if announced.is_ok() && lasting {
        let id = signals.during(lock.leave_locked()).await?;
        let command = state.command_line().force_unlock(Some(&id));
        stderr::note(format_args!("{address} is locked until someone runs: {command}"));
        return Ok(());
    }
    if announced.is_ok() {
        stderr::note(format_args!(
            "{address} is locked. A local lock ends with its process, so this stays running; interrupt it to unlock",
        ));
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
    signals.unless_stopped(require::existing(&state)).await?;
    let (options, interrupt) = (options.operation("exec"), signals.interrupt());

    let acquire = async {
        if arguments.shared {
            return Guard::for_reading(&state, &options, &interrupt).await;
        }
        holds::refuse_nested_writer(&state, &interrupt).await?;
        state.lock_exclusive(&options).await.map(Guard::Exclusive)
    };
    let guard = signals.during(acquire).await?;
    let cover = match guard {
        Guard::Optimistic(_) => "the freeze",
        Guard::Exclusive(_) => "the exclusive lock",
        _ => "a shared lock",
    };
    stderr::note(format_args!("running under {cover} on {}", escape(&state.address())));
    let status = Job::new(&program, rest).run_under(Some(&guard), &mut signals).await;
    signals.during(guard.release()).await.and(status).map(child::exit_like)
}
