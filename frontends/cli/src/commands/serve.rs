//! `tflatch serve`.

use serde_json::json;
use tflatch::{Result, Workspace};
use tflatch_frontend::invalid;
use tflatch_server::{Server, Setup, Token};
use tflatch_text::escape;

use super::{Access, Context};
use crate::arguments::Serve;
use crate::child::Signals;
use crate::credential::Credential;
use crate::ui::{Output, stderr};

pub(super) async fn run(context: &Context, arguments: &Serve) -> Result<()> {
    if arguments.new_token {
        return new_token(context.output);
    }
    let backend = async || tflatch::open(&context.config(Access::Takes).await?).await;
    let mut setup = match (&arguments.config, &context.address) {
        (Some(_), Some(_)) => {
            return Err(
                invalid("--address does not go with --config").with_hint("Give one of the two.")
            );
        }
        (Some(path), None) => Setup::load(path).await?,
        (None, Some(address)) => {
            let backend = backend().await?;
            context.confirm_table(backend.as_ref()).await?;
            Setup::at_address(backend, address.workspace())
        }
        (None, None) => Setup::single(backend().await?, context.workdir()?),
    };
    setup.warnings().for_each(stderr::warning);
    setup.listen = arguments.listen.unwrap_or(setup.listen);
    setup.max_age = arguments.max_age.unwrap_or(setup.max_age);
    setup.allow_blind_unlock |= arguments.allow_blind_unlock;
    setup.lock = context.lock_options()?;

    // What is selected here says nothing about the backends in a file.
    let workspace = match (&arguments.config, &context.common.workspace) {
        (Some(_), None) => tflatch::DEFAULT_WORKSPACE.to_owned(),
        _ => context.workspace()?,
    };
    let workspace = Workspace::new(&workspace)?;
    setup.require_served(&workspace).await?;
    let credential = (!setup.has_users()).then(Credential::find).transpose()?;
    credential.iter().for_each(|only| setup.set_user(&only.user, &only.password));
    let mut signals = Signals::listen()?;
    let server = Server::bind(setup, signals.interrupt())?;
    let addresses = server.addresses(&workspace);
    let blocks: Vec<_> = addresses.iter().map(|(name, address)| block(name, address)).collect();
    let state = |(name, address): &(String, String)| {
        let backend = Some(name).filter(|name| !name.is_empty());
        json!({ "backend": backend, "address": address })
    };
    let states: Vec<_> = addresses.iter().map(state).collect();
    context.output.result(blocks.join("\n\n"), json!({ "url": server.url(), "states": states }))?;
    stderr::note(match credential {
        Some(Credential { user, file: Some(file), .. }) if cfg!(windows) => {
            let file = escape(&file.to_string_lossy());
            format!(
                "clients sign in with TF_HTTP_USERNAME={user}, and as TF_HTTP_PASSWORD the token in {file}"
            )
        }
        Some(Credential { user, file: Some(file), .. }) => {
            let file = escape(&shell_words::quote(&file.to_string_lossy()));
            format!(
                "clients sign in with: export TF_HTTP_USERNAME={user} TF_HTTP_PASSWORD=\"$(cat {file})\""
            )
        }
        Some(_) => {
            "clients sign in with the same TF_HTTP_USERNAME and TF_HTTP_PASSWORD as are set here"
                .into()
        }
        None => "clients sign in with TF_HTTP_USERNAME and TF_HTTP_PASSWORD".into(),
    });
    signals.during(server.run()).await;
    Ok(())
}

/// Without the last two addresses, Terraform silently does not lock:
/// <https://developer.hashicorp.com/terraform/language/backend/http>
fn block(backend: &str, address: &str) -> String {
    let heading = if backend.is_empty() { String::new() } else { format!("# {backend}\n") };
    format!(
        "{heading}terraform {{
  backend \"http\" {{
    address        = \"{address}\"
    lock_address   = \"{address}\"
    unlock_address = \"{address}\"
  }}
}}"
    )
}

fn new_token(output: Output) -> Result<()> {
    let token = Token::new();
    let (secret, hash) = (token.secret(), token.hash());
    let text = format!(
        "For the client:  TF_HTTP_PASSWORD={secret}\nFor the server:  tokens = [\"{hash}\"]"
    );
    output.result(text, json!({ "token": secret, "hash": hash }))
}
