//! Asking the real tool what it is.

use tflatch::BackendConfig;
use tflatch_backend::{Product, Release, Tool};

use crate::child::{Job, Program};

pub const NAMES: [&str; 2] = ["terraform", "tofu"];

pub fn product(name: &str) -> Product {
    if name == "tofu" { Product::OpenTofu } else { Product::Terraform }
}

/// A quick call that neither the user's standing arguments nor an update check can disturb.
pub fn version_call(program: &Program) -> Job<'_> {
    let job = Job::new(program, &["version".into(), "-json".into()]);
    job.env("TF_CLI_ARGS", "").env("TF_CLI_ARGS_version", "").env("CHECKPOINT_DISABLE", "1")
}

/// This takes as long as starting the tool, so it is only for where the answer matters.
pub async fn release(program: &Program) -> Option<Release> {
    let report: serde_json::Value =
        serde_json::from_slice(&version_call(program).output().await?).ok()?;
    Tool::parse_release(report["terraform_version"].as_str()?)
}

/// For tflatch's own commands. Init's cache does not tell 1.6 from 1.7, so if that matters and one of
/// the two is installed, it decides.
pub async fn with_installed_release(config: BackendConfig) -> BackendConfig {
    let cached = config.tool();
    if cached.release != Some((1, 7)) || !tflatch::depends_on_release(&config) {
        return config;
    }
    for program in NAMES.iter().flat_map(|name| Program::tool(name, &[])) {
        if let release @ Some((1, 6 | 7)) = release(&program).await {
            return config.for_tool(Tool { release, ..cached });
        }
    }
    config
}
