//! tflatch's `s3` backend: states in S3, locked by a lock file, a DynamoDB item or both.
//!
//! This crate is internal, and any release may change it. Only `tflatch` is a stable interface.

mod auth;
mod bucket;
mod classify;
mod clients;
mod clock;
mod endpoints;
mod generation;
mod items;
mod layout;
mod objects;
mod other_tables;
mod profile;
mod protection;
mod settings;
mod shared_files;
mod table;
mod transport;
mod upload;
mod versions;
mod whole_bucket;

use std::sync::Arc;
use std::time::{Duration, SystemTime};

use async_trait::async_trait;
use tflatch_store::{
    Adapter, Archive, BackendConfig, Error, ErrorKind, LedgerCell, Lock, Locking, Objects, Page,
    Result, Retention, WholeBucket, Workspace,
};

use crate::auth::Session;
use crate::bucket::{Bucket, Object};
use crate::clients::Connection;
use crate::items::{DigestItem, LedgerItem, LockItem};
use crate::layout::{DIGEST_ITEM, LEDGER_ITEM, LEDGER_OBJECT, LOCK_FILE};
use crate::objects::{LedgerObject, LockFile, Record, StateInBucket};
pub use crate::settings::depends_on_release;
use crate::settings::{Options, S3Settings};
use crate::table::{Item, Table};

/// Opens the backend. Signing in waits for the first request, unless it may prompt a person.
pub async fn open(config: &BackendConfig) -> Result<Arc<dyn Adapter>> {
    let (settings, mut warnings) = S3Settings::read(config)?;
    if !settings.options.use_lockfile && settings.table.is_none() {
        warnings.push(
            "nothing is locked: the s3 backend sets neither use_lockfile nor dynamodb_table".into(),
        );
    }
    let S3Settings { connection, options, source, accounts, bucket, protection, table } = settings;
    let session = Session::open(source, accounts, connection.clone()).await;
    let table = table.map(|name| Arc::new(Table { client: connection.dynamodb(&session), name }));
    let endpoint = connection.endpoints.s3.as_deref();
    // R2 allows one write a second to a key: https://developers.cloudflare.com/r2/reference/limits
    let is_r2 = endpoint.is_some_and(|url| url.contains(".r2.cloudflarestorage.com"));
    let bucket = Arc::new(Bucket {
        client: connection.s3(&session),
        name: bucket,
        protection,
        write_interval: Duration::from_secs(is_r2.into()),
        is_aws: endpoint.is_none_or(endpoints::is_aws),
        quirks: Default::default(),
    });
    let table_endpoint = connection.endpoints.dynamodb.as_deref().filter(|_| table.is_some());
    let is_aws = bucket.is_aws && table_endpoint.is_none_or(endpoints::is_aws);
    Ok(Arc::new(S3 { bucket, table, options, session, connection, is_aws, warnings }))
}

#[derive(Clone)]
struct S3 {
    bucket: Arc<Bucket>,
    table: Option<Arc<Table>>,
    options: Options,
    session: Session,
    connection: Connection,
    is_aws: bool,
    warnings: Vec<String>,
}

impl S3 {
    /// Another store's credentials are not to be sent to Amazon.
    fn reaches_dynamodb(&self) -> bool {
        self.bucket.is_aws || self.connection.endpoints.dynamodb.is_some()
    }

    /// What a lock's record calls the state, and what its items are named after.
    fn path(&self, workspace: &Workspace) -> String {
        format!("{}/{}", self.bucket.name, self.options.layout.state_key(workspace))
    }

    /// A table that these settings need not name. The name may come from a lock's record.
    fn table_named(&self, name: &str) -> Option<Arc<Table>> {
        let is_name = (3..=255).contains(&name.len())
            && name.chars().all(|c| c.is_ascii_alphanumeric() || "_-.".contains(c));
        let open = || Table { client: self.connection.dynamodb(&self.session), name: name.into() };
        let own = self.table.clone().filter(|own| own.name == name);
        own.or_else(|| (is_name && self.reaches_dynamodb()).then(|| Arc::new(open())))
    }

    fn item_in(&self, table: &str, id: &str) -> Option<Item> {
        Some(Item { table: self.table_named(table)?, id: id.to_owned() })
    }
}

#[async_trait]
impl Adapter for S3 {
    fn address(&self) -> String {
        format!("s3://{}/{}", self.bucket.name, self.options.layout.list_prefix())
    }

    fn warnings(&self) -> &[String] {
        &self.warnings
    }

    fn objects(self: Arc<Self>, workspace: &Workspace) -> Objects {
        let Options { layout, state_tags, lock_tags, use_lockfile, .. } = &self.options;
        let key = layout.object(workspace);
        let path = self.path(workspace);
        let object = |suffix: &str, tags: &Option<String>| Object {
            bucket: self.bucket.clone(),
            key: format!("{key}{suffix}"),
            tags: tags.clone(),
        };
        let record = |suffix| Record::new(object(suffix, lock_tags), object("", &None));
        let item = |suffix: &str| {
            self.table.clone().map(|table| Item { table, id: format!("{path}{suffix}") })
        };

        let needs_probe = self.table.is_some() && !self.bucket.is_aws;
        let file = use_lockfile.then(|| {
            let probe_prefix = needs_probe.then(|| format!("{key}.tflatch-"));
            let (adapter, id) = (self.clone(), format!("{path}{LEDGER_ITEM}"));
            let ledger_in = Box::new(move |table: &str| adapter.item_in(table, &id));
            Lock::Record(Box::new(LockFile { record: record(LOCK_FILE), probe_prefix, ledger_in }))
        });
        let lock_item = item("").map(|item| Lock::Record(Box::new(LockItem(item))));
        let locks: Vec<_> = file.into_iter().chain(lock_item).collect();
        let ledger: Box<dyn LedgerCell> = match item(LEDGER_ITEM) {
            Some(item) => Box::new(LedgerItem { item, is_named_in_lock: *use_lockfile }),
            None => Box::new(LedgerObject(record(LEDGER_OBJECT))),
        };
        Objects {
            workspace: workspace.clone(),
            state: Box::new(StateInBucket {
                object: object("", state_tags),
                is_default: workspace.is_default(),
            }),
            digest: item(DIGEST_ITEM).map(|item| Box::new(DigestItem(item)) as _),
            locking: (!locks.is_empty()).then_some(Locking { ledger, locks, path }),
        }
    }

    fn whole_bucket(&self) -> Option<&dyn WholeBucket> {
        Some(self)
    }

    async fn identity(&self) -> Result<String> {
        self.session.describe(self.is_aws).await
    }

    fn is_first_party(&self) -> bool {
        self.is_aws && self.bucket.conditions_deletes()
    }

    fn tool_retry_budget(&self) -> Duration {
        self.options.tool_retry_budget
    }

    fn token_expiry(&self) -> Option<(SystemTime, Error)> {
        self.session.source().token_expiry()
    }

    /// Terraform goes by its listing, which always has `default`, and ends quietly when denied.
    /// <https://github.com/opentofu/opentofu/blob/0b7e846083ab/internal/backend/remote-state/s3/backend_state.go>
    async fn hides(&self, workspace: &Workspace) -> Result<Option<Error>> {
        if workspace.is_default() {
            return Ok(None);
        }
        let message = format!("Terraform does not find workspace \"{workspace}\" by listing");
        let layout = &self.options.layout;
        if layout.workspace_of(&layout.object(workspace)) != Some(workspace.as_str()) {
            return Ok(Some(Error::new(ErrorKind::Invalid, message)
                .because("\"key\" or \"workspace_key_prefix\" has \".\", \"..\" or \"//\" in it")
                .with_hint("Write them without. Only the default workspace's object can change by that.")));
        }
        let denial = self.bucket.listing_denied(&layout.list_prefix()).await?;
        Ok(denial.map(|denial| denial.context(message)))
    }

    async fn retention(&self, _workspace: &Workspace) -> Result<Retention> {
        let otherwise = match self.bucket.is_aws {
            true => "",
            false => " If the store has none, save `tflatch state pull` before each apply.",
        };
        let fix = format!(
            "Turn on versioning, so that a bad write can be undone: `aws s3api put-bucket-versioning \
             --bucket {} --versioning-configuration Status=Enabled`.{otherwise}",
            self.bucket.name
        );
        Ok(match self.bucket.keeps_versions().await? {
            Some(true) => Retention::Kept,
            Some(false) => Retention::Lost(fix),
            None => Retention::Unknown(fix),
        })
    }

    /// Colleagues may use the lock file even if these settings do not.
    fn archive(&self, workspace: &Workspace) -> Archive {
        let key = self.options.layout.object(workspace);
        let object = |key| Box::new(Object { bucket: self.bucket.clone(), key, tags: None });
        Archive { lock: Some(object(format!("{key}{LOCK_FILE}"))), state: object(key) }
    }

    async fn list(&self, page: Option<&str>) -> Result<Page> {
        let layout = &self.options.layout;
        let Page { names, next } = self.bucket.list(&layout.list_prefix(), page).await?;
        let names = names.iter().filter_map(|key| layout.workspace_of(key));
        Ok(Page { names: names.map(str::to_owned).collect(), next })
    }
}
