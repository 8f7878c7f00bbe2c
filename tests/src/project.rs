//! A Terraform directory on a [`Fixture`], and the commands that run in it.

use std::ops::Deref;
use std::path::{Path, PathBuf};
use std::process::ExitStatus;
use std::time::{Duration, Instant};

use serde_json::json;
use tokio::process::Command;

use crate::fixtures::{Fixture, s3};
use crate::gate::Gate;
use crate::process::{Output, Process};
use crate::{assert_mentions, required_variable};

/// Needs no provider download. With `gate` set, planning waits for that URL.
const MODULE: &str = r#"
variable "gate" { default = null }
variable "value" { default = "one" }

data "terraform_remote_state" "gate" {
  count   = var.gate == null ? 0 : 1
  backend = "http"
  config  = { address = var.gate }
}

resource "terraform_data" "value" { input = var.value }

output "value" { value = terraform_data.value.output }
"#;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Tool {
    Terraform,
    Tofu,
    Terraform1_5,
    Terraform1_7,
    Terraform1_10,
    Tofu1_9,
}

impl Tool {
    /// The newest of each.
    pub const ALL: [Self; 2] = [Self::Terraform, Self::Tofu];
    /// With one of each generation of the backends. Only some cases run with these.
    pub const RELEASES: [Self; 6] = [
        Self::Terraform1_5,
        Self::Terraform1_7,
        Self::Terraform1_10,
        Self::Terraform,
        Self::Tofu1_9,
        Self::Tofu,
    ];
    pub const WITH_LOCK_FILE: [Self; 3] = [Self::Terraform1_10, Self::Terraform, Self::Tofu];

    pub fn name(self) -> &'static str {
        if matches!(self, Self::Tofu | Self::Tofu1_9) { "tofu" } else { "terraform" }
    }

    /// The name, and the release of an older one.
    pub fn label(self) -> &'static str {
        match self {
            Self::Terraform | Self::Tofu => self.name(),
            Self::Terraform1_5 => "terraform-1.5",
            Self::Terraform1_7 => "terraform-1.7",
            Self::Terraform1_10 => "terraform-1.10",
            Self::Tofu1_9 => "tofu-1.9",
        }
    }

    pub fn has_lock_file(self) -> bool {
        Self::WITH_LOCK_FILE.contains(&self)
    }

    pub fn path(self) -> PathBuf {
        let name = self.label().to_uppercase().replace(['-', '.'], "_");
        required_variable(&format!("TFLATCH_TEST_{name}")).into()
    }
}

/// The binary under test.
pub fn tflatch_path() -> PathBuf {
    let built = || std::env::current_exe().unwrap().ancestors().nth(2).unwrap().join("tflatch");
    let path = std::env::var_os("TFLATCH_TEST_BINARY").map_or_else(built, PathBuf::from);
    assert!(path.exists(), "{} is missing. Run the tests with --workspace.", path.display());
    path
}

pub struct Project {
    pub fixture: Fixture,
    pub tool: Tool,
}

impl Project {
    /// Writes the configuration. The local fixture gets no backend block.
    pub fn new(fixture: Fixture, tool: Tool) -> Self {
        let fixture = if fixture.kind == "s3" { s3::spelled_for(fixture, tool) } else { fixture };
        let project = Self { fixture, tool };
        project.write("main.tf", MODULE);
        if project.fixture.kind != "local" || !project.fixture.settings.is_empty() {
            project.write_backend();
        }
        project
    }

    /// Puts the fixture's settings, as they are now, in the backend block.
    pub fn write_backend(&self) {
        let block =
            json!({ "terraform": { "backend": { self.fixture.kind: self.fixture.settings } } });
        self.write("backend.tf.json", block.to_string());
    }

    /// Writes a file in the directory, which is also `HOME`.
    pub fn write(&self, name: &str, text: impl AsRef<[u8]>) {
        self.fixture.write(name, text);
    }

    /// Also runs `init`, unwrapped.
    pub async fn init(fixture: Fixture, tool: Tool) -> Self {
        let project = Self::new(fixture, tool);
        project.unwrapped("init").output().await.succeeds();
        project
    }

    pub fn path(&self, name: &str) -> PathBuf {
        self.fixture.directory().join(name)
    }

    /// The tool alone, with the arguments in `line`.
    pub fn unwrapped(&self, line: &str) -> Launch {
        Launch::new(&self.tool.path(), &self.fixture).tool_on_path(self.tool).args(line)
    }

    /// The names in the tool's `workspace list`, without the warnings that it prints among them.
    pub async fn listed_workspaces(&self) -> Vec<String> {
        let listing = self.unwrapped("workspace list").output().await.succeeds().stdout;
        let names = listing.lines().filter_map(|l| l.strip_prefix("* ").or(l.strip_prefix("  ")));
        names.map(str::to_owned).collect()
    }

    /// One of tflatch's own commands, with no Terraform installed.
    pub fn tflatch(&self, line: &str) -> Launch {
        Launch::tflatch(&self.fixture, line)
    }

    /// A command that tflatch has printed, as a shell in another directory runs it.
    pub fn pasted(&self, command: &str) -> Launch {
        Launch::pasted(&self.fixture, command)
    }

    /// The tool under tflatch.
    pub fn wrapped(&self, line: &str) -> Launch {
        Launch::tflatch(&self.fixture, self.tool.name()).tool_on_path(self.tool).args(line)
    }
}

/// A command with a cleared environment.
pub struct Launch(Command);

impl Launch {
    pub fn new(program: &Path, fixture: &Fixture) -> Self {
        let mut command = Command::new(program);
        command.current_dir(fixture.directory()).env_clear().env("HOME", fixture.directory()).envs(
            [
                ("AWS_EC2_METADATA_DISABLED", "true"),
                ("CHECKPOINT_DISABLE", "1"),
                ("TFLATCH_STRICT", "1"),
                ("PATH", "/nonexistent"),
            ],
        );
        // A third of a short run of Terraform is garbage collection. Benchmarks leave that in.
        if cfg!(debug_assertions) {
            command.env("GOGC", "off").env("GOMEMLIMIT", "1GiB");
        }
        command.envs(fixture.environment.iter().cloned());
        Self(command)
    }

    /// tflatch, with no Terraform installed.
    pub fn tflatch(fixture: &Fixture, line: &str) -> Self {
        Self::new(&tflatch_path(), fixture).args(line)
    }

    /// The first line of `command`, in a shell that has tflatch and is in the root directory.
    pub fn pasted(fixture: &Fixture, command: &str) -> Self {
        let shell = Self::new("/bin/bash".as_ref(), fixture).in_directory("/".as_ref());
        let shell = shell.env("PATH", tflatch_path().parent().unwrap());
        shell.arg("-c").arg(command.lines().next().unwrap())
    }

    /// Without `TFLATCH_STRICT`, which otherwise keeps a case from passing by a fallback.
    pub fn by_default(mut self) -> Self {
        self.0.env_remove("TFLATCH_STRICT");
        self
    }

    /// Makes it fail where it would wait.
    pub fn at_once(self) -> Self {
        self.env("TFLATCH_LOCK_TIMEOUT", "0s")
    }

    pub fn tool_on_path(self, tool: Tool) -> Self {
        self.env("PATH", format!("{}:/usr/bin:/bin", tool.path().parent().unwrap().display()))
    }

    pub fn in_directory(mut self, directory: &Path) -> Self {
        self.0.current_dir(directory);
        self
    }

    /// Splits `line` at spaces.
    pub fn args(mut self, line: &str) -> Self {
        self.0.args(line.split_whitespace());
        self
    }

    pub fn arg(mut self, argument: impl AsRef<std::ffi::OsStr>) -> Self {
        self.0.arg(argument);
        self
    }

    pub fn env(mut self, name: &str, value: impl AsRef<std::ffi::OsStr>) -> Self {
        self.0.env(name, value);
        self
    }

    pub fn spawn(mut self) -> Process {
        Process::spawn(&mut self.0)
    }

    /// Runs to the end with `input` on stdin.
    pub async fn fed(self, input: impl AsRef<[u8]>) -> Output {
        let mut process = self.spawn();
        process.type_in(input).await;
        process.finish().await
    }

    pub fn into_command(self) -> Command {
        self.0
    }

    pub async fn output(self) -> Output {
        self.spawn().finish().await
    }

    /// Starts a plan or an apply that stops, with its lock held, until it is told to finish.
    pub async fn gated(self) -> Run {
        let gate = Gate::closed().await;
        Run { process: self.env("TF_VAR_gate", gate.url()).spawn(), gate }
    }

    /// Runs a plan that idles for `duration` with its lock held, however long it first waits. Also
    /// tells when it got the lock.
    pub async fn holding_for(mut self, duration: Duration) -> (ExitStatus, Option<Instant>) {
        let gate = Gate::closed().await;
        let command = self.0.env("TF_VAR_gate", gate.url()).kill_on_drop(true);
        let mut started = None;
        let idle = async {
            gate.reached().await;
            started = Some(Instant::now());
            tokio::time::sleep(duration).await;
            gate.open();
            std::future::pending().await
        };
        let status = tokio::select! {
            output = command.output() => output.unwrap().status,
            never = idle => never,
        };
        (status, started)
    }

    /// Like [`gated`](Self::gated), and waits until it has its lock.
    pub async fn running(self) -> Run {
        let run = self.gated().await;
        run.starts().await;
        run
    }

    /// Like [`gated`](Self::gated), and waits until tflatch says that it has this place in the queue.
    pub async fn waiting(self, place: usize) -> Run {
        let run = self.gated().await;
        run.reports(&format!("place {place} in the queue")).await;
        assert!(!run.has_started(), "{}", *run);
        run
    }
}

/// A plan or an apply behind a [`Gate`].
pub struct Run {
    process: Process,
    pub gate: Gate,
}

impl Run {
    pub fn has_started(&self) -> bool {
        self.gate.is_reached()
    }

    pub async fn starts(&self) {
        let reached = async {
            self.gate.reached().await;
            Some(())
        };
        self.process.meanwhile("the run starts", reached).await;
    }

    /// Like [`starts`](Self::starts), for an unwrapped run that waits for the lock.
    ///
    /// Terraform gives up, whatever its timeout, if the lock is released after its attempt and before it
    /// has read who holds it. Such a run is replaced by `again`, as its user would do.
    pub async fn gets_in(&mut self, again: impl Fn() -> Launch) {
        if !self.process.outlasts(self.gate.reached()).await {
            let ended = std::mem::replace(self, again().gated().await);
            let refusal = ended.finish().await.exits(1).stderr;
            assert_mentions(&refusal, &["Error acquiring the state lock"]);
            assert!(!refusal.contains("tflatch locks"), "it did read the holder: {refusal}");
            self.starts().await;
        }
    }

    pub async fn type_in(&mut self, text: &str) {
        self.process.type_in(text).await;
    }

    /// Opens the gate and waits for the end.
    pub async fn finish(self) -> Output {
        self.gate.open();
        self.process.finish().await
    }
}

impl Deref for Run {
    type Target = Process;

    fn deref(&self) -> &Process {
        &self.process
    }
}
