//! The settings that go with `--address`.

use tflatch::{Address, BackendConfig, Result, State};
use tflatch_frontend::{invalid, require};

use crate::arguments::Common;
use crate::ui::stderr;

/// What a command does with a state's locks.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Access {
    /// It has no use for them.
    Reads,
    /// It reads or frees them, so it can look for whichever there are.
    Finds,
    /// It lifts freezes, for which it also looks in the tables that are not named.
    Thaws,
    /// It takes them, which excludes only those who take the same.
    Takes,
    /// It takes them to mend a digest, which cannot show that its table is in use.
    Repairs,
    /// It takes them for a freeze, which finds by itself any table that is left out.
    Freezes,
}

pub(super) fn parse(common: &Common) -> Result<Option<Address>> {
    match &common.address {
        Some(_) if common.workspace.is_some() => {
            Err(invalid("--workspace does not go with --address")
                .with_hint("Give the address of that workspace's state."))
        }
        None if !common.secrets_from.is_empty() => Err(invalid("--secrets-from needs --address")
            .with_hint("Without one, use --chdir or --backend-config.")),
        address => address.as_deref().map(str::parse).transpose(),
    }
}

/// Fails unless the state exists, for a command that also takes a prefix.
pub(super) async fn require_state(address: Option<&Address>, state: &State) -> Result<()> {
    const HINT: &str = "Check the address. For all below a prefix, end it with /.";
    match address {
        Some(_) => require::existing_or(state, HINT).await,
        None => require::existing(state).await,
    }
}

pub(super) fn is_given(config: &BackendConfig, name: &str) -> bool {
    config.attributes().get(name).is_some_and(|it| !it.is_null() && it != "")
}

/// An s3 address does not say how its state is locked.
pub(super) fn settings(
    address: &Address,
    common: &Common,
    access: Access,
) -> Result<BackendConfig> {
    let Common { backend_config, secrets_from, .. } = common;
    let variable = |name: &str| std::env::var_os(name);
    let config = tflatch_workdir::settings_at(address, backend_config, secrets_from, variable)?;
    if address.kind() != "s3" {
        return Ok(config);
    }
    let (has_file, has_table) =
        (is_given(&config, "use_lockfile"), is_given(&config, "dynamodb_table"));
    let is_said = |name| config.attributes().contains_key(name);
    if matches!(access, Access::Freezes | Access::Thaws)
        && address.is_prefix()
        && !address.name().is_empty()
        && !is_said("workspace_key_prefix")
    {
        stderr::note(
            "named workspaces are looked for below env:/. If a backend block has another \
             workspace_key_prefix, add that with --backend-config",
        );
    }
    match (has_file, has_table, access) {
        (false, false, Access::Takes | Access::Repairs | Access::Freezes) => {
            Err(invalid(format!("cannot tell how to lock {address}"))
                .because("a lock excludes only the runs that take the same one")
                .with_hint(
                    "Add what the state's backend block has: --backend-config use_lockfile=true, \
                 --backend-config dynamodb_table=NAME, or both.",
                ))
        }
        (false, _, Access::Finds | Access::Thaws) => {
            let risk = match access {
                Access::Thaws => "only those that this role may list are searched. To name one",
                _ => "a lock or a digest in DynamoDB may be missed. To include those",
            };
            if !is_said("dynamodb_table") {
                stderr::note(format_args!(
                    "no table was given, so {risk}, add --backend-config dynamodb_table=NAME"
                ));
            }
            Ok(config.set("use_lockfile", true))
        }
        (false, false, Access::Reads) => Ok(config.set("use_lockfile", true)),
        // A digest shows only how a state was last written.
        (true, false, Access::Freezes) if !is_said("dynamodb_table") => {
            stderr::note(
                "no table was given, so only one that has a state's digest is locked. If a backend block \
                 has moved to a table since its last write, add --backend-config dynamodb_table=NAME",
            );
            Ok(config)
        }
        (false, true, Access::Freezes) => {
            stderr::note(
                "this does not stop a run that locks only by the lock file or in another table. To stop \
                 those too, add --backend-config use_lockfile=true, or run it again with that table",
            );
            Ok(config)
        }
        _ => Ok(config),
    }
}
