//! Finding out whether a state that was opened by its address locks in a table that was not named.
//!
//! Terraform stores a state's digest with every write, in the table in which it locks, and refuses to run
//! while the two differ. So a digest that matches shows where a state was last written. It cannot show
//! that the backend block has changed since.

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
enum Digest {
    Missing,
    /// Either the state has been written without this table since, or its ETag is no MD5.
    UnlikeEtag,
    Current,
}

/// The table that is named, or else nothing.
pub(crate) fn table_in(config: &BackendConfig) -> &str {
    config.attributes().get(TABLE).and_then(Value::as_str).unwrap_or_default()
}

/// Whether a failure to look in the other tables leaves a doubt that a person can do anything about.
pub(crate) fn may_hide_locks(config: &BackendConfig, error: &Error) -> bool {
    !matches!(error.kind(), ErrorKind::Denied | ErrorKind::NotFound) && !rules_out_a_table(config)
}

fn rules_out_a_table(config: &BackendConfig) -> bool {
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
        if rules_out_a_table(&self.config) {
            return Ok(());
        }
        let others = self.other_tables_in_use(self.search_tables()).await?;
        others.first().map_or(Ok(()), |there| Err(there.table_left_out()))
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

    /// Whether it was last written with the settings' table.
    pub(crate) async fn uses_its_table(&self) -> Result<bool> {
        match self.digest().await? {
            Digest::UnlikeEtag => self.matches_its_digest().await,
            digest => Ok(digest == Digest::Current),
        }
    }

    /// Whether `report` has anybody in the table's lock or ledger.
    pub(crate) fn is_busy_in_its_table(&self, report: &LockReport) -> bool {
        let LockSnapshot { native, ledger, .. } = &report.snapshot;
        let is_locked = native.last().is_some_and(Option::is_some);
        !self.table().is_empty() && (is_locked || ledger.as_ref().is_some_and(|it| !it.is_idle()))
    }

    /// This state with each other table. A backend block leaves no room for one.
    pub(super) async fn in_other_tables(&self) -> Result<Vec<Self>> {
        if !self.config.is_by_address() {
            return Ok(Vec::new());
        }
        let own = Store { adapter: self.adapter.clone(), config: self.config.clone() };
        let others = own.with_other_tables(&self.address()).await?;
        let with = |Store { adapter, config }| Self::new(adapter, config, self.workspace.clone());
        Ok(others.into_iter().map(with).collect())
    }

    /// This state with each other table that has its current digest.
    pub(super) async fn search_tables(&self) -> Result<Vec<Self>> {
        let look = async |there: Self| there.uses_its_table().await.map(|it| it.then_some(there));
        let found = try_join_all(self.in_other_tables().await?.into_iter().map(look)).await?;
        Ok(found.into_iter().flatten().collect())
    }

    /// What `search` finds, unless the settings' own table is in use.
    pub(super) async fn other_tables_in_use(
        &self,
        search: impl Future<Output = Result<Vec<Self>>>,
    ) -> Result<Vec<Self>> {
        if !self.config.is_by_address() {
            return Ok(Vec::new());
        }
        let own = self.digest().await?;
        let found = if own == Digest::Current { Ok(Vec::new()) } else { search.await };
        if found.as_ref().is_ok_and(Vec::is_empty)
            || own == Digest::UnlikeEtag && self.matches_its_digest().await?
        {
            return Ok(Vec::new());
        }
        let Err(cause) = found else { return found };
        // A new state has no digest anywhere.
        if rules_out_a_table(&self.config)
            || !self.table().is_empty() && self.version().await?.is_none()
        {
            return Ok(Vec::new());
        }
        Err(self.table_in_doubt(own, cause))
    }

    /// This state with only its lock file, and with only its table. `None` unless it has both.
    pub(super) fn with_each_lock(&self) -> Option<[Self; 2]> {
        let table = self.adapter.whole_bucket()?.table()?;
        let with = |adapter, name, value| {
            let config = (*self.config).clone().set(name, value).into();
            Self { adapter, config, ..self.clone() }
        };
        (self.objects().locks().len() == 2).then(|| {
            [
                with(table.omitted(), TABLE, Value::Null),
                with(table.alone(), "use_lockfile", false.into()),
            ]
        })
    }

    /// Goes by the ETag, which spares a download. A backend block's table is in use whatever its digest says.
    async fn digest(&self) -> Result<Digest> {
        let Some(cell) = self.objects().digest else { return Ok(Digest::Missing) };
        let Some(digest) = read_digest(cell.as_ref()).await? else { return Ok(Digest::Missing) };
        let is_current = !self.config.is_by_address()
            || self.version().await?.is_some_and(|etag| etag.as_str().trim_matches('"') == digest);
        Ok(if is_current { Digest::Current } else { Digest::UnlikeEtag })
    }

    async fn matches_its_digest(&self) -> Result<bool> {
        Ok(self.settled_digests().await?.is_some_and(|digests| digests.agree()))
    }

    fn table_in_doubt(&self, own: Digest, cause: Error) -> Error {
        let doubt =
            format!("cannot tell whether {} locks in a table that was not given", self.address());
        let repair = match own {
            Digest::UnlikeEtag => format!(
                " If it has {}, the digest there is wrong: mend that with `tflatch state repair-digest`.",
                self.table()
            ),
            _ => String::new(),
        };
        cause.context(doubt).with_hint(format!(
            "Add --backend-config dynamodb_table=NAME, or dynamodb_table= with no name if its backend \
             block has none.{repair} Or run this in its root module, without --address."
        ))
    }

    /// For a state that [`search_tables`](Self::search_tables) has found.
    fn table_left_out(&self) -> Error {
        let (address, table) = (self.address(), self.table());
        let message = format!(
            "{address} was last written with the DynamoDB table {table}, which was not given"
        );
        Error::new(ErrorKind::Conflict, message).with_hint(format!(
            "If its backend block still names that table, add --backend-config dynamodb_table={table} in \
             place of any other. If it does not, run this in its root module, without --address."
        ))
    }
}
