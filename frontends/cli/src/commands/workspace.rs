//! `tflatch workspace`. The first line of each result is what scripts know from Terraform.

use std::path::Path;

use serde_json::json;
use tflatch::{Backend, Deletion, Error, ErrorKind, Result};
use tflatch_frontend::invalid;
use tflatch_text::escape;

use super::context::{announce_backup, backup_file, state_in};
use super::{Access, Context, open, read_state_file};
use crate::arguments::Workspace;
use crate::ui::{error_json, stderr, suggest_commands_for};

pub(super) async fn run(context: &Context, command: Workspace) -> Result<()> {
    let names_its_own = !matches!(command, Workspace::List | Workspace::Show);
    if names_its_own && context.common.workspace.is_some() {
        return Err(invalid("--workspace does not apply to this command")
            .with_hint("Give only the workspace's name."));
    }
    match command {
        Workspace::List => list(context).await,
        Workspace::Show => {
            let name = context.workspace()?;
            tflatch::Workspace::new(&name)?;
            context.output.result(&name, json!({ "workspace": name }))
        }
        Workspace::New { name, state } => {
            let is_another = |imposed: &str| imposed != name;
            if context.address.is_none()
                && context.workdir()?.imposed_workspace().is_some_and(is_another)
            {
                return Err(imposed("create another workspace"));
            }
            create(context, context.backend(Access::Takes).await?.as_ref(), &name, state.as_deref())
                .await
        }
        Workspace::Select { name, or_create } => select(context, &name, or_create).await,
        Workspace::Delete { name, force } => delete(context, &name, force).await,
    }
}

fn imposed(action: &str) -> Error {
    invalid(format!("cannot {action} while TF_WORKSPACE is set"))
        .with_hint("Unset TF_WORKSPACE, or change it.")
}

async fn list(context: &Context) -> Result<()> {
    let selected = context.workspace()?;
    let listing = open(&context.config_to_show(Access::Finds).await?).await?.workspaces().await?;
    let line =
        |name: &String| format!("{} {}\n", if *name == selected { '*' } else { ' ' }, escape(name));
    let incomplete = listing.incomplete.as_ref();
    context.output.result(
        listing.names.iter().map(line).collect::<String>(),
        json!({ "workspaces": listing.names, "selected": selected, "incomplete": incomplete.map(error_json) }),
    )?;
    if let Some(error) = incomplete {
        stderr::warning(format_args!("this list is incomplete: {error}"));
    }
    Ok(())
}

async fn create(
    context: &Context,
    backend: &dyn Backend,
    name: &str,
    from: Option<&Path>,
) -> Result<()> {
    let state = state_in(backend, name)?;
    let initial = match from {
        Some(path) => Some(read_state_file(path).await?),
        None => None,
    };
    context.check_encryption(&state, initial.as_ref(), "workspace new").await?;
    let (options, mut signals) = context.prepare_to_write(&state).await?;
    signals.during(backend.create_workspace(name, initial.as_ref(), &options)).await?;
    let done = match context.address {
        Some(_) => "Created",
        None => context.workdir()?.select_workspace(name).map(|()| "Created and switched to")?,
    };
    let address = state.address();
    let text = format!("{done} workspace \"{name}\"!\nIts state is {}", escape(&address));
    context.output.result(text, json!({ "workspace": name, "created": true, "state": address }))
}

async fn select(context: &Context, name: &str, or_create: bool) -> Result<()> {
    if context.address.is_some() {
        return Err(invalid("--address does not apply to this command")
            .with_hint("A workspace is selected for a directory: run this in a root module."));
    }
    if context.workdir()?.imposed_workspace().is_some() {
        return Err(imposed("select a workspace"));
    }
    let backend = context.backend(Access::Takes).await?;
    let state = backend.state(name)?;
    if !state.exists().await? {
        if or_create {
            return create(context, backend.as_ref(), name, None).await;
        }
        state_in(backend.as_ref(), name)?;
        let message = format!("workspace \"{name}\" does not exist");
        return Err(Error::new(ErrorKind::NotFound, message)
            .with_hint("Add --or-create, or check the name with `tflatch workspace list`."));
    }
    context.workdir()?.select_workspace(name)?;
    let text = format!("Switched to workspace \"{name}\".");
    let json = json!({ "workspace": name, "created": false, "state": state.address() });
    context.output.result(text, json)
}

async fn delete(context: &Context, name: &str, force: bool) -> Result<()> {
    let backend = context.backend(Access::Takes).await?;
    let state = backend.state_to_delete(name)?;
    suggest_commands_for(state.command_line());
    // Terraform would create it again on its next run here.
    if name != tflatch::DEFAULT_WORKSPACE
        && context.address.is_none()
        && context.workdir()?.workspace()? == name
    {
        return Err(invalid(format!("cannot delete workspace \"{name}\""))
            .because("it is the selected one")
            .with_hint("Select another workspace first."));
    }
    state.confirm_no_table_is_left_out().await?;
    let what = if force { Deletion::Force } else { Deletion::IfEmpty };
    let (options, mut signals) = context.prepare_to_write(&state).await?;
    let (address, backup_path) = (state.address(), backup_file(&state));
    let deleted =
        signals.during(state.with_backup(backup_path.clone()).delete(what, &options)).await;
    let backup = announce_backup(&backup_path);
    deleted?;
    let text =
        format!("Deleted workspace \"{}\"!\nIts state was {}", escape(name), escape(&address));
    context.output.result(text, json!({ "workspace": name, "state": address, "backup": backup }))
}
