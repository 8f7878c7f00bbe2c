//! The same store or state with other locks than its settings name, which only S3 has.

use serde_json::Value;
use tflatch_store::{BackendConfig, DEFAULT_WORKSPACE, Error, ErrorKind, Result, Workspace};

use super::State;
use crate::backend::Store;
use crate::retry::repeatable;

const TABLE: &str = "dynamodb_table";

/// The table that is named, or else nothing.
pub(crate) fn table_in(config: &BackendConfig) -> &str {
    config.attributes().get(TABLE).and_then(Value::as_str).unwrap_or_default()
}

/// Whether a failure to look in the other tables leaves a doubt that a person can do anything about.
pub(crate) fn may_hide_locks(config: &BackendConfig, error: &Error) -> bool {
    !matches!(error.kind(), ErrorKind::Denied | ErrorKind::NotFound) && !rules_out_a_table(config)
}

pub(super) fn rules_out_a_table(config: &BackendConfig) -> bool {
    config.attributes().contains_key(TABLE) && table_in(config).is_empty()
}

impl Store {
    /// The same store with each table of locks but its own.
    pub(crate) async fn with_other_tables(&self, address: &str) -> Result<Vec<Self>> {
        let Some(bucket) = self.adapter.whole_bucket() else { return Ok(Vec::new()) };
        let with = |(table, adapter): (String, _)| Self {
            adapter,
            config: (*self.config).clone().set(TABLE, table).into(),
        };
        let tables = repeatable(address, || bucket.with_other_tables()).await?;
        Ok(tables.into_iter().map(with).collect())
    }

    /// `None` unless it has a choice of locks.
    pub(crate) fn with_locks(&self, lock_file: bool, table: Option<&str>) -> Option<Self> {
        let adapter = self.adapter.whole_bucket()?.with_locks(lock_file, table)?;
        let config = (*self.config).clone().set("use_lockfile", lock_file).set(TABLE, table);
        Some(Self { adapter, config: config.into() })
    }

    /// The same store with only the lock file, if it has such a lock and the settings leave that out.
    pub(crate) fn with_unnamed_lock_file(&self) -> Option<Self> {
        let objects = self.adapter.clone().objects(&Workspace::new(DEFAULT_WORKSPACE).ok()?);
        let has_it = objects.locks().len() > usize::from(objects.digest.is_some());
        self.with_locks(true, None).filter(|_| !has_it)
    }
}

impl State {
    pub(crate) fn table(&self) -> &str {
        table_in(&self.config)
    }

    pub(super) fn store(&self) -> Store {
        Store { adapter: self.adapter.clone(), config: self.config.clone() }
    }

    /// The same state under other settings.
    pub(super) fn in_store(&self, Store { adapter, config }: Store) -> Self {
        Self::new(adapter, config, self.workspace.clone())
    }

    pub(super) fn with_locks(&self, lock_file: bool, table: Option<&str>) -> Option<Self> {
        self.store().with_locks(lock_file, table).map(|store| self.in_store(store))
    }

    pub(super) async fn in_other_tables(&self) -> Result<Vec<Self>> {
        let others = self.store().with_other_tables(&self.address()).await?;
        Ok(others.into_iter().map(|store| self.in_store(store)).collect())
    }
}
