//! `tflatch serve`.

use serde_json::json;
use tflatch::Result;
use tflatch_backend::Workspace;
use tflatch_server::{Server, Setup, Token};

use super::Context;
use crate::arguments::Serve;
use crate::child::Signals;
use crate::ui::{Output, stderr};

pub(super) async fn run(context: &Context, arguments: &Serve) -> Result<()> {
    if arguments.new_token {
        return new_token(context.output);
    }
    let mut setup = match &arguments.config {
        Some(path) => Setup::load(path).await?,
        None => Setup::single(tflatch::open(&context.config().await?).await?),
    };
    setup.warnings().for_each(stderr::warning);
    setup.listen = arguments.listen.unwrap_or(setup.listen);
    setup.max_age = arguments.max_age.unwrap_or(setup.max_age);
    setup.allow_blind_unlock |= arguments.allow_blind_unlock;
    setup.lock = context.lock_options()?;

    let (workspace, has_users) = (Workspace::new(&context.workspace()?)?, setup.has_users());
    let mut signals = Signals::listen()?;
    let server = Server::bind(setup, signals.interrupt())?;
    let addresses = server.addresses(&workspace);
    let blocks: Vec<_> = addresses.iter().map(|(name, address)| block(name, address)).collect();
    let states: Vec<_> = addresses
        .iter()
        .map(|(name, address)| {
            json!({ "backend": Some(name).filter(|name| !name.is_empty()), "address": address })
        })
        .collect();
    context.output.result(blocks.join("\n\n"), json!({ "url": server.url(), "states": states }))?;
    if has_users {
        stderr::note("clients sign in with TF_HTTP_USERNAME and TF_HTTP_PASSWORD");
    }
    signals.during(server.run()).await;
    Ok(())
}

/// Without the last two addresses, stock silently does not lock.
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
    output.result(
        format!(
            "For the client:  TF_HTTP_PASSWORD={secret}\nFor the server:  tokens = [\"{hash}\"]"
        ),
        json!({ "token": secret, "hash": hash }),
    )
}
