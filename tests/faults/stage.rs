//! One state behind the fault proxy, and the directory in which every client runs.

use std::sync::Arc;
use std::sync::atomic::{AtomicU32, Ordering};
use std::time::Duration;

use serde_json::json;
use tflatch::LockOptions;
use tflatch_tests::fixtures::Maker;
use tflatch_tests::{FaultProxy, Fixture, Launch, Project, TIMEOUT, Tool};

use crate::check::StoreKind;
use crate::history::{Client, Event, History, RunId};
use crate::injector::Injector;
use crate::stamp::Stamp;

pub const LEASE: Duration = Duration::from_secs(2);
/// By then a silent client has expired, and whoever wrongly takes its place has had time to.
pub const BEYOND_A_LEASE: Duration = LEASE.saturating_add(Duration::from_secs(1));
/// A lock that stays shut this long is stuck. Once a table has throttled, a dead client's lease may be
/// extended to five minutes.
pub const STUCK: Duration = Duration::from_secs(6 * 60);
pub const WORKSPACE: &str = "default";

/// Planning waits for the gate, which then says what to write.
const MODULE: &str = r#"
variable "gate" {}

data "terraform_remote_state" "gate" {
  backend = "http"
  config  = { address = var.gate }
}

output "counter" { value = data.terraform_remote_state.gate.outputs.counter }
"#;

pub struct Stage {
    pub fixture: Fixture,
    pub history: Arc<History>,
    pub injector: Arc<Injector>,
    runs: AtomicU32,
}

impl Stage {
    /// Faults begin once the tools are initialised and the counter is at zero.
    pub async fn set(name: &str, make: Maker, history: Arc<History>, seed: u64) -> Self {
        let injector = Injector::new(history.clone(), seed, name.starts_with("minio"));
        let (fixture, proxy) = FaultProxy::before(make().await).await;
        let handler = injector.clone();
        proxy.handle(move |call| handler.clone().handle(call));
        let Project { fixture, .. } = Project::new(fixture, Tool::Terraform);
        fixture.write("main.tf", MODULE);
        let stage = Self { fixture, history, injector, runs: AtomicU32::new(0) };

        stage.store_first_state().await;
        for tool in Tool::ALL {
            stage.unwrapped(tool, "init").output().await.succeeds();
        }
        stage.injector.set_faulty(true);
        stage
    }

    async fn store_first_state(&self) {
        let state = self.fixture.state(WORKSPACE).await;
        let lock = state.lock_exclusive(&LockOptions::new().timeout(TIMEOUT)).await.unwrap();
        let first = state_with(Stamp { count: 0, author: 0 });
        lock.write(first.as_bytes(), None).await.unwrap();
        lock.release().await.unwrap();
    }

    pub fn store_kind(&self) -> StoreKind {
        if self.fixture.is_local() { StoreKind::Local } else { StoreKind::Cloud }
    }

    pub fn start(&self, client: Client) -> RunId {
        let run = self.runs.fetch_add(1, Ordering::SeqCst) + 1;
        self.history.record(Event::Started(run, client));
        run
    }

    /// Read past tflatch and its locks.
    pub async fn stamp(&self) -> Stamp {
        let state = self.fixture.raw.state(WORKSPACE).await.expect("there is a state");
        Stamp::find(&state).unwrap_or_else(|| panic!("no counter in {}", state.escape_ascii()))
    }

    pub fn unwrapped(&self, tool: Tool, line: &str) -> Launch {
        with_tool(Launch::new(&tool.path(), &self.fixture).args(line), tool)
    }

    pub fn wrapped(&self, tool: Tool, line: &str) -> Launch {
        with_tool(Launch::tflatch(&self.fixture, tool.name()).args(line), tool)
    }

    /// One of tflatch's own commands.
    pub fn tflatch(&self, line: &str) -> Launch {
        with_tool(Launch::tflatch(&self.fixture, line), Tool::Terraform)
    }
}

/// The tools share a directory, as they must to share a local state, but not what `init` leaves.
fn with_tool(launch: Launch, tool: Tool) -> Launch {
    launch.tool_on_path(tool).env("TF_DATA_DIR", format!(".{}-data", tool.name()))
}

pub fn state_with(stamp: Stamp) -> String {
    let state = json!({
        "version": 4,
        "terraform_version": "1.5.0",
        "serial": 1,
        "lineage": "faults",
        "outputs": { "counter": { "value": stamp.to_string(), "type": "string" } },
        "resources": [],
    });
    state.to_string()
}
