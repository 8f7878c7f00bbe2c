//! Running another program as if tflatch were not in between.

mod signals;
mod witness;

use std::ffi::{OsStr, OsString};
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::PermissionsExt;
use std::os::unix::process::{CommandExt, ExitStatusExt};
use std::path::{Path, PathBuf};
use std::pin::pin;
use std::process::{Command, ExitCode, ExitStatus};

use nix::sys::signal::{Signal, kill};
use nix::unistd::Pid;
use tflatch::{Error, ErrorKind, Result};

pub use self::signals::Signals;
use self::witness::Witness;
pub use self::witness::{ARGUMENT as WITNESS_ARGUMENT, main as witness_main};

/// An executable that has been found.
pub struct Program(PathBuf);

impl Program {
    /// Finds Terraform or OpenTofu on `PATH`, passing over tflatch itself.
    pub fn tool(name: &str) -> Result<Self> {
        let own = std::env::current_exe().and_then(std::fs::canonicalize).ok();
        Self::search(name.as_ref(), |path| path.canonicalize().ok() != own)
    }

    /// Finds a command as a shell would.
    pub fn named(name: &OsStr) -> Result<Self> {
        if name.as_bytes().contains(&b'/') {
            Ok(Self(name.into()))
        } else {
            Self::search(name, |_| true)
        }
    }

    fn search(name: &OsStr, accept: impl Fn(&Path) -> bool) -> Result<Self> {
        let folders = std::env::var_os("PATH").unwrap_or_default();
        let mut candidates =
            std::env::split_paths(&folders).map(|folder| Path::new(".").join(folder).join(name));
        candidates.find(|path| is_executable(path) && accept(path)).map(Self).ok_or_else(|| {
            Error::new(ErrorKind::NotFound, format!("cannot find {} on PATH", name.display()))
                .with_hint("Install it, or add its folder to PATH.")
        })
    }

    /// Becomes the program. Returns only if that fails.
    pub fn exec(&self, arguments: &[OsString]) -> Error {
        self.failure(&Command::new(&self.0).args(arguments).exec())
    }

    /// Runs the program to its end, on this process's terminal and in its process group, and sees
    /// that it gets each interrupt exactly once. It is also asked to stop if `doomed` completes.
    pub async fn run(
        &self,
        arguments: &[OsString],
        signals: &mut Signals,
        doomed: impl Future<Output = ()>,
    ) -> Result<ExitStatus> {
        if signals.interrupt().is_stopped() {
            let message = format!("did not start {}: interrupted", self.0.display());
            return Err(Error::new(ErrorKind::Interrupted, message));
        }
        let mut command = tokio::process::Command::new(&self.0);
        signals::ignore_hangups(command.args(arguments));
        let mut witness = Witness::start()?;
        let mut child = command.spawn().map_err(|cause| self.failure(&cause))?;

        let mut doomed = pin!(doomed);
        let mut stopping = false;
        loop {
            let forward = tokio::select! {
                status = child.wait() => return status.map_err(|cause| self.failure(&cause)),
                () = &mut doomed, if !stopping => Some(Signal::SIGINT),
                signal = signals.next() => match signal {
                    // A closed terminal is a reason to stop, never to give up on stopping.
                    Signal::SIGHUP => (!stopping).then_some(Signal::SIGINT),
                    signal => (!witness.also_received(signal).await).then_some(signal),
                },
            };
            stopping = true;
            // The child has not been waited for, so its id is still its own.
            if let Some((signal, id)) = forward.zip(child.id()) {
                let _ = kill(Pid::from_raw(id.cast_signed()), signal);
            }
        }
    }

    fn failure(&self, cause: &std::io::Error) -> Error {
        Error::io(format!("cannot run {}", self.0.display()), cause)
            .with_hint("Check that it runs without tflatch.")
    }
}

fn is_executable(path: &Path) -> bool {
    path.metadata().is_ok_and(|file| file.is_file() && file.permissions().mode() & 0o111 != 0)
}

/// Ends as the child did: with its code, or by its signal.
pub fn exit_like(status: ExitStatus) -> ExitCode {
    if let Some(signal) = status.signal() {
        let _ = signal_hook::low_level::emulate_default_handler(signal);
    }
    let code = status.code().or(status.signal().map(|signal| 128 + signal));
    code.and_then(|code| u8::try_from(code).ok()).map_or(ExitCode::FAILURE, ExitCode::from)
}
