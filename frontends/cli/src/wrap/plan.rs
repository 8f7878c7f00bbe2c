//! Running a plan that takes no lock of its own, and voiding it if a writer may have come between.

use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::process::ExitStatus;

use tflatch::{Error, ErrorKind, Result};
use tflatch_backend::Product;

use super::Wrapper;
use super::admission::Stored;
use super::invocation::Invocation;
use super::target::Target;
use crate::child::Signals;
use crate::permit::Permit;
use crate::private_file::PrivateFile;
use crate::ui::stderr;

/// Flags that name a file which is good only if the plan is.
const OUTPUT_FLAGS: [&str; 2] = ["out", "generate-config-out"];

/// `version` is the state's at the start, if it must stay so.
pub(super) async fn run(
    wrapper: &Wrapper,
    target: &Target<'_>,
    invocation: &Invocation,
    (permit, version): (Permit, Option<Stored>),
    signals: &mut Signals,
) -> Result<ExitStatus> {
    let outputs = OUTPUT_FLAGS.iter().filter_map(|flag| invocation.flags.value(flag));
    let outputs = outputs.map(|path| invocation.directory.join(path));
    let outputs: Vec<_> = outputs.map(|path| (stamp(&path), path)).collect();

    let status = run_tool(wrapper, target, invocation, &permit, signals).await;
    let verdict = async {
        let is_unchanged = match version.filter(|_| status.is_ok()) {
            Some(version) => confirm_version(target, version).await,
            None => Ok(()),
        };
        permit.release().await.and(is_unchanged)
    };
    if let Err(error) = signals.during(verdict).await {
        let written = outputs.into_iter().filter(|(before, path)| stamp(path) != *before);
        written.for_each(|(_, path)| remove(path));
        return Err(error);
    }
    status
}

async fn run_tool(
    wrapper: &Wrapper,
    target: &Target<'_>,
    invocation: &Invocation,
    permit: &Permit,
    signals: &mut Signals,
) -> Result<ExitStatus> {
    if !permit.is_for_reading() {
        return permit.run(invocation.job(&wrapper.program), signals).await;
    }
    // At an interrupt OpenTofu empties a local state and writes it again, under other readers' eyes.
    let diverts = invocation.product == Product::OpenTofu && target.is_local();
    let diverted = diverts.then(PrivateFile::create).transpose()?;
    let mut invocation = invocation.without_locking();
    if let Some(diverted) = &diverted {
        invocation = invocation.with_flag("state-out", diverted.path.as_os_str());
    }
    // An interrupt would make it store the state, just when its lock is known to be lost.
    permit.run(invocation.job(&wrapper.program).killed_if_doomed(), signals).await
}

/// The lock vouches for the plan only if it is the one that the tool's colleagues take. This holds
/// even if it is not.
async fn confirm_version(target: &Target<'_>, version: Stored) -> Result<()> {
    if target.state.version().await? == version {
        return Ok(());
    }
    Err(Error::new(ErrorKind::LockLost, "this plan is void")
        .because(format!("{} was written while it ran", target.state.address()))
        .with_hint(
            "Run it again. If this recurs, somebody writes that state under another lock, or none.",
        ))
}

fn stamp(path: &Path) -> Option<(u64, u64, i64, i64)> {
    let file = path.metadata().ok().filter(|file| file.is_file())?;
    Some((file.ino(), file.len(), file.ctime(), file.ctime_nsec()))
}

fn remove(path: PathBuf) {
    // Behind a link such as /dev/stdout lies a file that is not the plan's own.
    if path.starts_with("/dev") || path.starts_with("/proc") {
        return;
    }
    let shown = path.strip_prefix(".").unwrap_or(&path).display();
    match path.canonicalize().and_then(std::fs::remove_file) {
        Ok(()) => stderr::warning(format_args!("removed {shown}, which this plan had written")),
        Err(cause) => {
            stderr::warning(format_args!("do not use {shown}; cannot remove it: {cause}"))
        }
    }
}
