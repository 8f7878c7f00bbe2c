//! Tells a signal for the whole process group from one for tflatch alone.
//!
//! The child is in the same group, so it must be passed the second kind and not the first: a doubled
//! interrupt makes Terraform drop state. A signal does not say whom else it went to. So a small
//! process, which nobody addresses by id, sits in the group and reports what reaches it.

use std::collections::VecDeque;
use std::io::{Read, Write};
use std::process::{ExitCode, Stdio};
use std::time::Duration;

use nix::sys::signal::{SigSet, SigmaskHow, Signal};
use tflatch::{Error, Result};
use tokio::io::AsyncReadExt;
use tokio::process::{Child, Command};
use tokio::time::{Instant, sleep_until};

/// The first argument that makes tflatch a witness.
pub const ARGUMENT: &str = "--signal-witness";

/// How long a report may lag on a busy machine. A signal for tflatch alone is passed on this late.
const REPORT_DELAY: Duration = Duration::from_millis(500);
/// `timeout` and its like signal their child and at once its group, and mean one interrupt.
const ECHO: Duration = Duration::from_millis(100);

fn watched() -> SigSet {
    Signal::SIGINT | Signal::SIGTERM | Signal::SIGHUP
}

pub(super) struct Witness {
    process: Child,
    /// Signals that tflatch has received and has not yet judged, oldest first.
    received: VecDeque<(Signal, Instant)>,
    reports: Vec<Report>,
}

struct Report {
    signal: u8,
    at: Instant,
    /// Whether it has been matched with a signal that tflatch received.
    is_matched: bool,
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
        Ok(Self { process, received: VecDeque::new(), reports: Vec::new() })
    }

    pub(super) fn note(&mut self, signal: Signal) {
        self.received.push_back((signal, Instant::now()));
    }

    /// The next [noted](Self::note) signal that was for tflatch alone. Dropping the future loses none.
    pub(super) async fn next_unwitnessed(&mut self) -> Signal {
        loop {
            let due = self.received.front().map(|(_, at)| *at + REPORT_DELAY);
            let output = &mut self.process.stdout;
            tokio::select! {
                biased;
                Some(signal) = async { output.as_mut()?.read_u8().await.ok() } => {
                    self.reports.push(Report { signal, at: Instant::now(), is_matched: false });
                }
                () = until(due) => {
                    if let Some((signal, at)) = self.received.pop_front()
                        && !self.witnessed(signal, at)
                    {
                        return signal;
                    }
                }
            }
        }
    }

    /// In doubt this says yes: a lost interrupt can be sent again, and a doubled one loses state.
    fn witnessed(&mut self, signal: Signal, received: Instant) -> bool {
        self.reports.retain(|report| !report.is_matched || report.at + ECHO >= received);
        let alike = self.reports.iter_mut().filter(|report| report.signal == signal as u8);
        alike
            .min_by_key(|report| report.is_matched)
            .map(|report| report.is_matched = true)
            .is_some()
    }
}

async fn until(due: Option<Instant>) {
    match due {
        Some(due) => sleep_until(due).await,
        None => std::future::pending().await,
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
