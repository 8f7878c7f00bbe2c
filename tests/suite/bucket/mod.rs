//! Whole buckets, from a directory that has no configuration.

mod addresses;
mod freezes;
mod other_tables;
mod scans;

use serde_json::Value;
use tflatch::State;
use tflatch_tests::{Fixture, Launch, Output};

use crate::conformance::{EMPTY, store};

trials_of! { addresses, freezes, other_tables, scans }

/// The settings that an address stands for.
const LOCATION: [&str; 6] =
    ["bucket", "container_name", "key", "prefix", "storage_account_name", "workspace_key_prefix"];

/// Somebody who has the fixture's credentials in a file, and no checkout.
struct OnCall<'a> {
    fixture: &'a Fixture,
    directory: tempfile::TempDir,
    /// Of the default workspace.
    state: String,
    /// Above all of the fixture's states.
    prefix: String,
}

impl<'a> OnCall<'a> {
    async fn new(fixture: &'a Fixture) -> Self {
        Self::without(fixture, &[]).await
    }

    /// One who has not been told these settings.
    async fn without(fixture: &'a Fixture, unknown: &[&str]) -> Self {
        let (directory, mut settings) = (tempfile::tempdir().unwrap(), fixture.settings.clone());
        settings.retain(|name, _| !LOCATION.contains(&&**name) && !unknown.contains(&&**name));
        std::fs::write(directory.path().join("settings.json"), Value::from(settings).to_string())
            .unwrap();
        let state = fixture.state("default").await.address();
        let prefix = format!("{}/", state.rsplit_once('/').unwrap().0);
        Self { fixture, directory, state, prefix }
    }

    fn at(&self, address: &str, line: &str) -> Launch {
        let launch = Launch::tflatch(self.fixture, "--backend-config settings.json --address");
        launch.in_directory(self.directory.path()).arg(address).args(line)
    }

    fn on_state(&self, line: &str) -> Launch {
        self.at(&self.state, line)
    }

    fn on_prefix(&self, line: &str) -> Launch {
        self.at(&self.prefix, line)
    }

    /// Runs the command that follows `lead` in `printed` through a shell, in yet another directory.
    async fn paste(&self, printed: &str, lead: &str, input: &str) -> Output {
        let (_, rest) =
            printed.split_once(lead).unwrap_or_else(|| panic!("no {lead:?} in:\n{printed}"));
        Launch::pasted(self.fixture, rest.split('`').next().unwrap()).fed(input).await
    }
}

/// The state of another configuration, in the folder `name` below the fixture's prefix.
async fn unit(fixture: &Fixture, name: &str) -> State {
    let (setting, value) = unit_setting(fixture, name);
    tflatch::open(&fixture.config().set(setting, value)).await.unwrap().state("default").unwrap()
}

fn unit_setting(fixture: &Fixture, name: &str) -> (&'static str, String) {
    let text = |setting: &str| fixture.settings[setting].as_str().unwrap();
    match fixture.kind {
        "gcs" => ("prefix", format!("{}/{name}", text("prefix"))),
        _ => ("key", text("key").replace("/app.tfstate", &format!("/{name}/app.tfstate"))),
    }
}

async fn stored_unit(fixture: &Fixture, name: &str) -> State {
    let state = unit(fixture, name).await;
    store(&state, EMPTY).await;
    state
}

/// The addresses in a list of `--json`.
fn addresses_in(list: &Value) -> Vec<&str> {
    list.as_array().unwrap().iter().map(|entry| entry["state"].as_str().unwrap()).collect()
}
