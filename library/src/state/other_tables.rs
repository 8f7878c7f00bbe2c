//! Finding out whether a state that was opened by its address locks in a table that was not named.
//!
//! Terraform stores a state's digest with every write, in the table in which it locks, and refuses to run
//! while the two differ. So a digest that matches shows where a state was last written. It cannot show
//! that the backend block has changed since.

use futures::future::try_join_all;
use tflatch_protocol::LockSnapshot;
use tflatch_store::{Error, ErrorKind, Origin, Result};

use super::State;
use super::other_locks::rules_out_a_table;
use crate::lock::LockReport;
use crate::object::read::read_digest;

/// What a table has for a state.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Digest {
    Missing,
    /// The state has been written without this table since, or restored by hand.
    Outdated,
    Current,
}

/// A state with each table but its own that has a digest of it.
pub(crate) type Found = Vec<(State, Digest)>;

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
        let found = self.other_digests(self.search_tables()).await?;
        let Some((there, _)) = found.iter().find(|(_, digest)| *digest == Digest::Current) else {
            return Ok(());
        };
        let table = there.table();
        Err(there.table_left_out("was last written with").with_hint(format!(
            "Add --backend-config dynamodb_table={table} if its backend block still names that table, or \
             dynamodb_table= if it names none. If it names another, run this in its root module, without \
             --address."
        )))
    }

    /// For a command by address that only shows or frees what is in `report`. Fails with
    /// [`ErrorKind::Conflict`] if that has nobody in the named table, and another table has somebody. No
    /// lack of permission stops it.
    pub async fn confirm_report_is_whole(&self, report: &LockReport) -> Result<()> {
        if !self.config.is_by_address()
            || rules_out_a_table(&self.config)
            || self.is_busy_in_its_table(report)
        {
            return Ok(());
        }
        for there in self.in_other_tables().await.unwrap_or_default() {
            if there.locks().await.is_ok_and(|report| there.is_busy_in_its_table(&report)) {
                let table = there.table();
                return Err(there.table_left_out("is held or waited for in").with_hint(format!(
                    "Add --backend-config dynamodb_table={table} in place of any other table."
                )));
            }
        }
        Ok(())
    }

    pub(crate) async fn digest(&self) -> Result<Digest> {
        self.checked(self.digest_by_etag().await?).await
    }

    /// Whether `report` has anybody in the table's lock or ledger.
    pub(crate) fn is_busy_in_its_table(&self, report: &LockReport) -> bool {
        let LockSnapshot { native, ledger, .. } = &report.snapshot;
        let is_locked = native.last().is_some_and(Option::is_some);
        !self.table().is_empty() && (is_locked || ledger.as_ref().is_some_and(|it| !it.is_idle()))
    }

    pub(super) async fn search_tables(&self) -> Result<Found> {
        let look = async |there: Self| there.digest().await.map(|digest| (there, digest));
        let mut found = try_join_all(self.in_other_tables().await?.into_iter().map(look)).await?;
        found.retain(|(_, digest)| *digest != Digest::Missing);
        Ok(found)
    }

    /// What `search` finds, unless a backend block or the current digest vouches for the settings.
    pub(super) async fn other_digests(
        &self,
        search: impl Future<Output = Result<Found>>,
    ) -> Result<Found> {
        if !self.config.is_by_address() {
            return Ok(Found::new());
        }
        let own = self.digest_by_etag().await?;
        let found = if own == Digest::Current { Ok(Found::new()) } else { search.await };
        if found.as_ref().is_ok_and(Vec::is_empty) || self.checked(own).await? == Digest::Current {
            return Ok(Found::new());
        }
        let Err(cause) = found else { return found };
        // A new state has no digest anywhere.
        if rules_out_a_table(&self.config)
            || !self.table().is_empty() && self.version().await?.is_none()
        {
            return Ok(Found::new());
        }
        Err(self.table_in_doubt(own, cause))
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

    async fn checked(&self, by_etag: Digest) -> Result<Digest> {
        let is_current = by_etag == Digest::Outdated
            && self.settled_digests().await?.is_some_and(|digests| digests.agree());
        Ok(if is_current { Digest::Current } else { by_etag })
    }

    fn table_in_doubt(&self, own: Digest, cause: Error) -> Error {
        let doubt =
            format!("cannot tell whether {} locks in a table that was not given", self.address());
        let repair = match own {
            Digest::Outdated => format!(
                " If it names {}, the digest there is wrong: mend that with `tflatch state repair-digest`.",
                self.table()
            ),
            _ => String::new(),
        };
        cause.context(doubt).with_hint(format!(
            "Add --backend-config dynamodb_table=NAME, or dynamodb_table= with no name if its backend \
             block has none.{repair} Or run this in its root module, without --address."
        ))
    }

    fn table_left_out(&self, sign: &str) -> Error {
        let (address, table) = (self.address(), self.table());
        let message = format!("{address} {sign} the DynamoDB table {table}, which was not given");
        Error::new(ErrorKind::Conflict, message)
    }
}
