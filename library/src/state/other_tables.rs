//! Finding out whether a state that was opened by its address locks in a table that was not named.
//!
//! Terraform stores a state's digest with every write, in the table in which it locks, and refuses to run
//! while the two differ. So a table is in use only if its digest matches.

use futures::future::try_join_all;
use serde_json::Value;
use tflatch_protocol::LockSnapshot;
use tflatch_store::{BackendConfig, Error, ErrorKind, Origin, Result};

use super::State;
use crate::backend::Store;
use crate::lock::LockReport;
use crate::object::read::read_digest;
use crate::retry::repeatable;

const TABLE: &str = "dynamodb_table";

/// What the settings' table has for a state.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Digest {
    Missing,
    /// The state has been written without this table since.
    Outdated,
    Current,
}

/// The table that is named, or else nothing.
pub(crate) fn table_in(config: &BackendConfig) -> &str {
    config.attributes().get(TABLE).and_then(Value::as_str).unwrap_or_default()
}

pub(crate) fn rules_out_a_table(config: &BackendConfig) -> bool {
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
}

impl State {
    /// For before a lock by [address](crate::Address), which does not show a state's table. Unless the
    /// settings' table has its current digest, or they say that there is no table, this looks in all tables.
    ///
    /// Fails with [`ErrorKind::Conflict`] if another has it: the lock would miss Terraform's, and a write
    /// would spoil the digest. It also fails if it may not look.
    pub async fn confirm_no_table_is_left_out(&self) -> Result<()> {
        if !self.config.is_by_address() || rules_out_a_table(&self.config) {
            return Ok(());
        }
        match self.in_another_table(self.digest_by_etag().await?, self.search_tables()).await? {
            Some(there) if !self.uses_its_table().await? => Err(there.table_left_out()),
            _ => Ok(()),
        }
    }

    /// The same for a command that only shows or frees what is in `report`. No lack of permission stops
    /// that, and what is held in the named table can be freed wherever the digest is.
    pub async fn confirm_report_is_whole(&self, report: &LockReport) -> Result<()> {
        if self.is_busy_in_its_table(report) {
            return Ok(());
        }
        match self.confirm_no_table_is_left_out().await {
            Err(error) if error.kind() != ErrorKind::Conflict => Ok(()),
            outcome => outcome,
        }
    }

    pub(crate) fn table(&self) -> &str {
        table_in(&self.config)
    }

    pub(crate) async fn uses_its_table(&self) -> Result<bool> {
        Ok(self.digest().await? == Digest::Current)
    }

    /// Whether `report` has anybody in the table's lock or ledger.
    pub(crate) fn is_busy_in_its_table(&self, report: &LockReport) -> bool {
        let LockSnapshot { native, ledger, .. } = &report.snapshot;
        let is_locked = native.last().is_some_and(Option::is_some);
        !self.table().is_empty() && (is_locked || ledger.as_ref().is_some_and(|it| !it.is_idle()))
    }

    pub(super) async fn digest(&self) -> Result<Digest> {
        let digest = self.digest_by_etag().await?;
        let is_current = digest == Digest::Outdated
            && self.settled_digests().await?.is_some_and(|digests| digests.agree());
        Ok(if is_current { Digest::Current } else { digest })
    }

    /// Spares a download, but errs towards `Outdated`: only most ETags are the MD5. A backend block's
    /// table is in use whatever its digest says.
    async fn digest_by_etag(&self) -> Result<Digest> {
        let Some(cell) = self.objects().digest else { return Ok(Digest::Missing) };
        let Some(digest) = read_digest(cell.as_ref()).await? else { return Ok(Digest::Missing) };
        let is_current = !self.config.is_by_address()
            || self.version().await?.is_some_and(|etag| etag.as_str().trim_matches('"') == digest);
        Ok(if is_current { Digest::Current } else { Digest::Outdated })
    }

    /// This state with another table that it uses, if there is one.
    pub(super) async fn search_tables(&self) -> Result<Option<Self>> {
        if !self.config.is_by_address() {
            return Ok(None);
        }
        let own = Store { adapter: self.adapter.clone(), config: self.config.clone() };
        let look = async |Store { adapter, config }| {
            let there = Self::new(adapter, config, self.workspace.clone());
            Ok::<_, Error>(there.uses_its_table().await?.then_some(there))
        };
        let others = own.with_other_tables(&self.address()).await?;
        Ok(try_join_all(others.into_iter().map(look)).await?.into_iter().flatten().next())
    }

    /// What `search` finds, unless the `own` table is in use.
    pub(super) async fn in_another_table(
        &self,
        own: Digest,
        search: impl Future<Output = Result<Option<Self>>>,
    ) -> Result<Option<Self>> {
        if own == Digest::Current {
            return Ok(None);
        }
        let cause = match search.await {
            Err(cause) => cause,
            found => return found,
        };
        // A new state has no digest anywhere, and a wrong one must be open to repair.
        let is_plausible = own == Digest::Outdated
            || rules_out_a_table(&self.config)
            || !self.table().is_empty() && self.version().await?.is_none();
        if is_plausible {
            return Ok(None);
        }
        let doubt =
            format!("cannot tell whether {} locks in a table that was not given", self.address());
        Err(cause.context(doubt).with_hint(
            "Add --backend-config dynamodb_table=NAME, or dynamodb_table= with no name if its backend \
             block has none. Or run this in its root module, without --address.",
        ))
    }

    /// For a state that [`search_tables`](Self::search_tables) has found.
    pub(super) fn table_left_out(&self) -> Error {
        let table = self.table();
        Error::new(ErrorKind::Conflict, format!("did nothing to {}", self.address()))
            .because(format!("it was last written with the DynamoDB table {table}, which was not given"))
            .with_hint(format!(
                "Add --backend-config dynamodb_table={table} in place of any other table. If its backend \
                 block has changed since, run this in its root module, without --address."
            ))
    }
}
