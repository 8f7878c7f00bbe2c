//! Tells a signal for the whole process group from one for tflatch alone.
//!
//! The child is in the same group, so it must be passed the second kind and not the first: a doubled
//! interrupt makes Terraform drop state. A signal does not say whom else it went to. So a small
//! process, which nobody addresses by id, sits in the group and reports what reaches it.

use std::io::{Read, Write};
use std::process::{ExitCode, Stdio};
use std::time::Duration;

use nix::sys::signal::{SigSet, SigmaskHow, Signal};
use tflatch::{Error, Result};
use tokio::io::AsyncReadExt;
use tokio::process::{Child, Command};

/// The first argument that makes tflatch a witness.
pub const ARGUMENT: &str = "--signal-witness";

/// How long a report may lag on a busy machine. A signal for tflatch alone is passed on this late.
const REPORT_DELAY: Duration = Duration::from_millis(500);

fn watched() -> SigSet {
    Signal::SIGINT | Signal::SIGTERM | Signal::SIGHUP
}

pub(super) struct Witness {
    process: Child,
    /// Reports that no signal of tflatch's has been matched with yet.
    unmatched: Vec<u8>,
}

impl Witness {
    pub(super) fn start() -> Result<Self> {
        let spawn = || {
            let mut command = Command::new(std::env::current_exe()?);
            command
                .arg(ARGUMENT)
                .stdin(Stdio::piped())
                .stdout(Stdio::piped())
                .stderr(Stdio::null());
            // The mask is inherited, so a signal that comes while it starts up waits for it.
            let mask = watched().thread_swap_mask(SigmaskHow::SIG_BLOCK)?;
            let process = command.kill_on_drop(true).spawn();
            mask.thread_set_mask()?;
            process
        };
        let process = spawn().map_err(|cause| Error::io("cannot watch for interrupts", &cause))?;
        Ok(Self { process, unmatched: Vec::new() })
    }

    /// Whether the signal that tflatch has just received went to the whole group.
    pub(super) async fn also_received(&mut self, signal: Signal) -> bool {
        let matched = async {
            loop {
                if let Some(index) = self.unmatched.iter().position(|seen| *seen == signal as u8) {
                    return Some(self.unmatched.remove(index));
                }
                self.unmatched.push(self.process.stdout.as_mut()?.read_u8().await.ok()?);
            }
        };
        matches!(tokio::time::timeout(REPORT_DELAY, matched).await, Ok(Some(_)))
    }
}

/// Writes the number of each signal to stdout, until stdin is closed.
pub fn main() -> ExitCode {
    std::thread::spawn(|| {
        let mut stdout = std::io::stdout();
        while let Ok(signal) = watched().wait()
            && stdout.write_all(&[signal as u8]).and_then(|()| stdout.flush()).is_ok()
        {}
    });
    let _ = std::io::stdin().read(&mut [0]);
    ExitCode::SUCCESS
}
