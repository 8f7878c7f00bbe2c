//! `tflatch locks`.

mod view;

use std::io::{IsTerminal, Write};
use std::process::ExitCode;
use std::time::{Duration, Instant};

use futures::{StreamExt, stream};
use tflatch::{Address, Backend, Error, ErrorKind, Prefix, Result, State};

use self::view::{Extent, View, Workspace};
use super::address::{is_given, require_state};
use super::context::state_in;
use super::{Access, Context, Place};
use crate::arguments::Locks;
use crate::served::ServedState;
use crate::ui::{self, Output, stderr};

/// Each workspace takes two or three requests in a row.
const CONCURRENT_WORKSPACES: usize = 64;
const WATCH_INTERVAL: Duration = Duration::from_secs(1);
/// The least for many states. A watch also rests for as long as the last look took.
const WATCH_MANY_INTERVAL: Duration = Duration::from_secs(5);

/// What is looked at.
enum Scope<'a> {
    State { state: State, has_table: bool },
    Served(Box<ServedState>),
    Workspaces(Box<dyn Backend>),
    Prefix(&'a Address, Prefix),
}

pub(super) async fn run(context: &Context, arguments: &Locks) -> Result<ExitCode> {
    let (scope, mut started) = (Scope::open(context, arguments.all).await?, Instant::now());
    let mut view = scope.read().await?;
    if let (Scope::State { state, has_table }, [Workspace { report: Ok(report), .. }]) =
        (&scope, &view.workspaces[..])
        && view.is_free()
    {
        // Otherwise a misspelt name would simply show as "not locked".
        match require_state(context.address.as_ref(), state).await {
            Err(error) if error.kind() != ErrorKind::NotFound => {}
            Err(error) if context.address.is_none() => stderr::warning(error),
            outcome => outcome?,
        }
        // So would a state in another table. If none is named, a note has said so.
        if *has_table {
            state.confirm_report_is_whole(report).await?;
        }
    }
    view.warnings.iter().for_each(stderr::warning);

    let redraws = context.output == Output::Text && std::io::stdout().is_terminal();
    let mut shown = None;
    loop {
        if arguments.stale {
            view.keep_stale();
        }
        if !arguments.watch {
            context.output.result(view.text(), view.json())?;
            let is_good = view.is_whole() && (!arguments.stale || view.is_free());
            return Ok(if is_good { ExitCode::SUCCESS } else { ExitCode::FAILURE });
        }
        if redraws {
            let _ = std::io::stdout().write_all(b"\x1b[H\x1b[2J");
        }
        let situation = Some(view.situation());
        if redraws || situation != shown {
            context.output.result(format!("{}\n", view.text()), view.json())?;
            shown = situation;
        }
        tokio::time::sleep(match scope {
            Scope::State { .. } | Scope::Served(_) => WATCH_INTERVAL,
            _ => WATCH_MANY_INTERVAL.max(started.elapsed()),
        })
        .await;
        started = Instant::now();
        // A watch outlasts an outage.
        view = scope.read().await.unwrap_or_else(View::failed);
    }
}

impl<'a> Scope<'a> {
    async fn open(context: &'a Context, is_all: bool) -> Result<Self> {
        if let Some((address, prefix)) = context.prefix(Access::Finds).await? {
            return Ok(Self::Prefix(address, prefix));
        }
        let config = context.config_to_show(Access::Finds).await?;
        match (context.place(&config).await?, is_all) {
            (Place::Store(backend), true) => Ok(Self::Workspaces(backend)),
            (Place::Store(backend), false) => {
                let state = state_in(backend.as_ref(), &context.workspace()?)?;
                Ok(Self::State { state, has_table: is_given(&config, "dynamodb_table") })
            }
            (Place::Server(served), false) => Ok(Self::Served(served)),
            (Place::Server(_), true) => {
                let message = "--all does not work through an http backend";
                Err(Error::new(ErrorKind::Unsupported, message)
                    .with_hint("Leave it out, or run this on the server's backend."))
            }
        }
    }

    async fn read(&self) -> Result<View> {
        match self {
            Self::State { state, .. } => {
                Ok(View::new(vec![Workspace::of(state, Ok(state.locks().await?))], Extent::One))
            }
            Self::Served(served) => {
                let workspace = Workspace {
                    name: tflatch::DEFAULT_WORKSPACE.to_owned(),
                    address: served.address(),
                    commands: Some(served.command_line()),
                    report: Ok(served.locks(None).await?.0),
                };
                Ok(View::new(vec![workspace], Extent::One))
            }
            Self::Workspaces(backend) => read_workspaces(backend.as_ref()).await,
            Self::Prefix(address, prefix) => {
                let scan = prefix.locks().await?;
                let locks =
                    scan.locks.into_iter().map(|(state, report)| Workspace::of(&state, report));
                let extent =
                    Extent::Prefix { address: address.to_string(), searched: scan.searched };
                let (incomplete, warnings) = (scan.incomplete, scan.warnings);
                Ok(View { incomplete, warnings, ..View::new(locks.collect(), extent) })
            }
        }
    }
}

async fn read_workspaces(backend: &dyn Backend) -> Result<View> {
    let listing = backend.workspaces().await?;
    let (total, progress) = (listing.names.len() as u64, ui::progress::scan());
    let read = async |name: String| match backend.state(&name) {
        Ok(state) => Workspace::of(&state, state.locks().await),
        Err(error) => {
            Workspace { name, address: String::new(), commands: None, report: Err(error) }
        }
    };
    let mut done = 0;
    let reads =
        stream::iter(listing.names).map(read).buffered(CONCURRENT_WORKSPACES).inspect(|_| {
            done += 1;
            progress(done, total);
        });
    Ok(View {
        incomplete: listing.incomplete,
        ..View::new(reads.collect().await, Extent::Workspaces)
    })
}
