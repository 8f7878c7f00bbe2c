//! Lifting a state's freezes, in whichever tables they are.

use tflatch_store::{Error, ErrorKind, Result};

use super::State;
use super::other_tables::may_hide_locks;
use crate::driver::Participant;

/// What became of the freezes that one set of locks shows.
#[derive(Default)]
struct Thawed {
    lock: Option<Participant>,
    /// Set if a freeze was left, because it has the lock file and this table's lock, and one is out of sight.
    left_for: Option<String>,
}

impl State {
    /// Lifts the freeze and returns it, if there is one. It touches no other lock. By
    /// [address](crate::Address) it covers all tables that the role can find.
    pub async fn thaw(&self) -> Result<Option<Participant>> {
        self.thaw_with(self.in_other_tables()).await
    }

    /// `search` gives this state with each other table that may have a freeze of it.
    pub(crate) async fn thaw_with(
        &self,
        search: impl Future<Output = Result<Vec<Self>>>,
    ) -> Result<Option<Participant>> {
        let Thawed { mut lock, mut left_for } = self.thaw_own_locks().await?;
        let others = search.await;
        for there in others.iter().flatten() {
            let thawed = there.thaw_own_locks().await?;
            lock = lock.or(thawed.lock);
            left_for = left_for.filter(|table| table != there.table()).or(thawed.left_for);
        }
        if let Some(table) = left_for {
            return Err(Error::new(ErrorKind::Invalid, format!("did not thaw {}", self.address()))
                .because(format!(
                    "its freeze has both the lock file and the lock in the table {table}"
                ))
                .with_hint(format!(
                    "Add --backend-config use_lockfile=true --backend-config dynamodb_table={table}"
                )));
        }
        match others.err().filter(|error| may_hide_locks(&self.config, error)) {
            Some(error) => Err(error.context(format!(
                "cannot tell whether {} is still frozen in a table that was not given",
                self.address()
            ))),
            None => Ok(lock),
        }
    }

    async fn thaw_own_locks(&self) -> Result<Thawed> {
        let (report, mut thawed) = (self.locks().await?, Thawed::default());
        let locking = self.objects().locking;
        let own_table = locking.as_ref().and_then(|it| it.ledger.table());
        let natives = || report.snapshot.native.iter().flatten();
        for lock in report.holders.iter().filter(|holder| holder.freeze.is_some()) {
            let Some(id) = &lock.id else { continue };
            let mut records = natives().filter_map(|it| it.record.as_ref());
            match records.find(|record| record.id == *id).and_then(|it| it.frozen_table()) {
                Some(table) if Some(table) != own_table => thawed.left_for = Some(table.to_owned()),
                _ => match self.force_unlock(id).await {
                    Err(error) if error.kind() != ErrorKind::NotFound => return Err(error),
                    _ => thawed.lock = Some(lock.clone()),
                },
            }
        }
        Ok(thawed)
    }
}
