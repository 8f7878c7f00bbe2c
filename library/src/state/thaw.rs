//! Lifting a state's freezes, whichever locks they have.

use tflatch_store::{Error, ErrorKind, Result};

use super::State;
use super::other_locks::may_hide_locks;
use crate::driver::Participant;
use crate::lock::LockReport;

impl State {
    /// Lifts the freeze and returns it, if there is one. It touches no other lock. On S3 it covers the
    /// lock file and every table as far as the role may look, whichever the settings name.
    pub async fn thaw(&self) -> Result<Option<Participant>> {
        self.thaw_with(self.in_other_tables().await).await
    }

    /// `others` is this state with each other table that may have a freeze of it.
    pub(crate) async fn thaw_with(&self, others: Result<Vec<Self>>) -> Result<Option<Participant>> {
        let mut thawed = self.thaw_own_locks().await?;
        for there in others.iter().flatten() {
            thawed = thawed.or(there.thaw_own_locks().await?);
        }
        if let Some(there) = self.store().with_unnamed_lock_file().map(|it| self.in_store(it)) {
            match there.locks().await {
                Err(error) if error.kind() == ErrorKind::Denied => {}
                report => thawed = thawed.or(there.thaw_as_seen(report?).await?),
            }
        }
        match others.err().filter(|error| may_hide_locks(&self.config, error)) {
            Some(error) => Err(error.context(format!(
                "cannot tell whether {} is still frozen in a table that was not given",
                self.address()
            ))),
            None => Ok(thawed),
        }
    }

    async fn thaw_own_locks(&self) -> Result<Option<Participant>> {
        self.thaw_as_seen(self.locks().await?).await
    }

    async fn thaw_as_seen(&self, report: LockReport) -> Result<Option<Participant>> {
        let mut thawed = None;
        for lock in report.holders.iter().filter(|holder| holder.freeze.is_some()) {
            let Some(id) = &lock.id else { continue };
            let mut records = report.snapshot.native.iter().flatten().flat_map(|it| &it.record);
            let table = records.find(|record| record.id == *id).and_then(|it| it.frozen_table());
            let with_both = table.map(|table| self.with_both_locks(table)).transpose()?;
            match with_both.as_ref().unwrap_or(self).force_unlock(id).await {
                Err(error) if error.kind() != ErrorKind::NotFound => return Err(error),
                _ => thawed = Some(lock.clone()),
            }
        }
        Ok(thawed)
    }

    /// A freeze that has both locks is lifted from both at once, through the ledger in its table.
    fn with_both_locks(&self, table: &str) -> Result<Self> {
        self.with_locks(true, Some(table)).ok_or_else(|| {
            Error::new(ErrorKind::Invalid, format!("did not thaw {}", self.address()))
                .because(format!("its freeze also has the lock in the table {table}"))
                .with_hint("Set AWS_ENDPOINT_URL_DYNAMODB, or dynamodb in endpoints.")
        })
    }
}
