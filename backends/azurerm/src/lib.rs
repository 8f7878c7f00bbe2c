//! tflatch's `azurerm` backend: states in Azure Blob Storage, each locked by a lease on its blob.
//!
//! This crate is internal, and any release may change it. Only `tflatch` is a stable interface.

mod auth;
mod blob;
mod classify;
mod cloud;
mod container;
mod encryption;
mod lease;
mod ledger;
mod settings;
mod shared_key;
mod state;
mod transport;
mod upload;
mod variables;
mod versions;

use std::sync::Arc;
use std::time::{Duration, SystemTime};

use async_trait::async_trait;
use tflatch_store::{
    Adapter, Archive, BackendConfig, DEFAULT_WORKSPACE, Error, Lock, Locking, Objects, Page,
    Result, Retention, Trace, Traces, WholeBucket, Workspace,
};

use crate::blob::Blob;
use crate::container::Listed;
use crate::lease::Lease;
use crate::ledger::LedgerBlob;
use crate::settings::Azure;
use crate::state::StateBlob;

/// Between the key and the workspace, in the name of a ledger.
const LEDGERS: &str = ".tflatch/";

/// Opens the backend. Makes no request.
pub fn open(config: &BackendConfig) -> Result<Arc<dyn Adapter>> {
    Ok(Arc::new(Azure::read(config)?))
}

impl Azure {
    fn workspace_prefix(&self) -> String {
        format!("{}env:", self.key)
    }

    fn blob(&self, name: String) -> Blob {
        Blob { container: self.container.clone(), name }
    }
}

#[async_trait]
impl Adapter for Azure {
    fn address(&self) -> String {
        self.container.address(&self.workspace_prefix())
    }

    fn warnings(&self) -> &[String] {
        &self.warnings
    }

    fn objects(self: Arc<Self>, workspace: &Workspace) -> Objects {
        let state = self.blob(state_name(&self.key, workspace.as_str()));
        // Not named after the state: Terraform would list whatever follows `env:` as a workspace.
        let ledger = self.blob(format!("{}{LEDGERS}{workspace}", self.key));
        let locking = Locking {
            path: format!("{}/{}", self.container.name, state.name),
            ledger: Box::new(LedgerBlob(ledger)),
            locks: vec![Lock::Lease(Box::new(Lease::new(state.clone())))],
        };
        Objects {
            workspace: workspace.clone(),
            state: Box::new(StateBlob { blob: state, snapshot: self.snapshot }),
            digest: None,
            locking: Some(locking),
        }
    }

    fn whole_bucket(&self) -> Option<&dyn WholeBucket> {
        Some(self)
    }

    async fn identity(&self) -> Result<String> {
        Ok(self.container.auth.describe())
    }

    fn is_first_party(&self) -> bool {
        self.container.is_in_known_cloud()
    }

    /// Terraform tries 16 more times, up to a minute apart.
    fn tool_retry_budget(&self) -> Duration {
        Duration::from_secs(12 * 60)
    }

    fn token_expiry(&self) -> Option<(SystemTime, Error)> {
        self.container.auth.token_expiry()
    }

    /// The account's setting needs Resource Manager, but a blob shows whether it has versions.
    async fn retention(&self, workspace: &Workspace) -> Result<Retention> {
        let turn_on = format!(
            "A lock changes the state's time, as a write does, so go by its serial. \
             Turn on blob versioning, or set \"snapshot\", so that a bad write can be undone: az storage \
             account blob-service-properties update --account-name {} --enable-versioning true",
            self.container.account
        );
        const MOVE: &str = "An account with a hierarchical namespace has no versioning. Keep states in \
            one without, or save `tflatch state pull` before each apply.";
        let state = self.blob(state_name(&self.key, workspace.as_str()));
        Ok(match blob::found(state.head(None).await)? {
            _ if self.snapshot => Retention::Kept,
            Some(blob) if blob.version.is_some() => Retention::Kept,
            Some(blob) if blob.is_in_hierarchy => Retention::Lost(MOVE.into()),
            Some(_) => Retention::Lost(turn_on),
            None => Retention::Unknown("Check again once this workspace has a state.".into()),
        })
    }

    fn archive(&self, workspace: &Workspace) -> Archive {
        Archive {
            state: Box::new(self.blob(state_name(&self.key, workspace.as_str()))),
            lock: None,
        }
    }

    async fn list(&self, page: Option<&str>) -> Result<Page> {
        let prefix = self.workspace_prefix();
        let (blobs, next) = self.container.list(&prefix, page).await?;
        let names = blobs.iter().filter_map(|blob| blob.name.strip_prefix(&prefix));
        let names = names.filter(|name| !name.is_empty() && !name.contains('/'));
        Ok(Page { names: names.map(str::to_owned).collect(), next })
    }
}

#[async_trait]
impl WholeBucket for Azure {
    async fn list_below(&self, prefix: &str, page: Option<&str>) -> Result<Traces> {
        let (blobs, next) = self.container.list(prefix, page).await?;
        let mut found = Vec::new();
        for Listed { name, is_leased } in blobs {
            if let Some((key, workspace)) = name.rsplit_once(LEDGERS) {
                found.push((state_name(key, workspace), Trace::Ledger(None)));
                continue;
            }
            found.extend(is_leased.then(|| (name.clone(), Trace::Lock)));
            found.push((name, Trace::Object));
        }
        Ok(Traces { found, next, units: 0.0 })
    }

    fn with_key(&self, key: &str) -> Arc<dyn Adapter> {
        Arc::new(Self { key: key.to_owned(), ..self.clone() })
    }
}

fn state_name(key: &str, workspace: &str) -> String {
    if workspace == DEFAULT_WORKSPACE { key.to_owned() } else { format!("{key}env:{workspace}") }
}
