//! The states below a prefix that lock in a table which the settings do not name.

use futures::future::try_join_all;
use tflatch_store::{Address, Error, ErrorKind, Result};
use tokio::sync::OnceCell;

use super::budget::Budget;
use super::inventory::Inventory;
use super::{Prefix, Scan};
use crate::lock::LockReport;
use crate::state::{State, rules_out_a_table, table_in};

/// The digests in the other tables, which are scanned when the first state needs that.
#[derive(Default)]
pub(super) struct OtherDigests(OnceCell<Result<Vec<Inventory>>>);

impl OtherDigests {
    /// `state` with another table that it uses, if there is one.
    pub(super) async fn search(&self, prefix: &Prefix, state: &State) -> Result<Option<State>> {
        let scan =
            async || try_join_all(prefix.others().await?.iter().map(Inventory::of_table)).await;
        let inventories = self.0.get_or_init(scan).await.as_ref().map_err(Error::clone)?;
        let address: Address = state.address().parse()?;
        for (other, inventory) in prefix.others().await?.iter().zip(inventories) {
            let may_have_one = inventory.is_unscanned
                || inventory.names.get(address.name()).is_some_and(|signs| signs.has_digest);
            if may_have_one
                && let Some(there) = other.state(address.name(), None)
                && other.budget.run(1.0, || there.uses_its_table()).await?
            {
                return Ok(Some(there));
            }
        }
        Ok(None)
    }
}

impl Prefix {
    /// The same prefix with each other table, and with a budget for that.
    async fn others(&self) -> Result<&[Self]> {
        let find = async || {
            let stores = self.store.with_other_tables(&self.address.to_string()).await?;
            Ok(stores.into_iter().map(|store| Self::new(self.address.clone(), store)).collect())
        };
        self.others.get_or_try_init(find).await.map(Vec::as_slice)
    }

    pub(super) fn budget_for(&self, state: &State) -> &Budget {
        let mut others = self.others.get().into_iter().flatten();
        &others.find(|other| table_in(&other.store.config) == state.table()).unwrap_or(self).budget
    }

    /// Adds what is held or queued in the other tables, as far as the role may look.
    pub(super) async fn add_other_tables(&self, scan: &mut Scan) {
        let others = self.others().await;
        let mut errors = Vec::from_iter(others.as_ref().err().cloned());
        for other in others.unwrap_or_default() {
            match other.own_locks().await {
                Ok(found) => scan.add_table(found),
                Err(error) => errors.push(error),
            }
        }
        let hides_locks = |error: &Error| {
            !matches!(error.kind(), ErrorKind::Denied | ErrorKind::NotFound)
                && !rules_out_a_table(&self.store.config)
        };
        scan.incomplete = scan.incomplete.take().or(errors.into_iter().find(hides_locks));
        scan.locks.sort_by_cached_key(|(state, _)| state.address());
    }
}

impl Scan {
    /// Both scans see the lock files.
    fn add_table(&mut self, other: Self) {
        for (there, report) in other.locks {
            let (address, locks) = (there.address(), &mut self.locks);
            let is_it = |state: &State| state.address() == address;
            match &report {
                Ok(report) if !there.is_busy_in_its_table(report) => continue,
                Ok(report) => locks.retain(|(state, own)| {
                    !(is_it(state) && own.as_ref().is_ok_and(|own| shows_all_of(report, own)))
                }),
                Err(_) if locks.iter().any(|(state, _)| is_it(state)) => continue,
                Err(_) => {}
            }
            locks.push((there, report));
        }
        self.incomplete = self.incomplete.take().or(other.incomplete);
    }
}

fn shows_all_of(report: &LockReport, other: &LockReport) -> bool {
    let mut ids = other.holders.iter().chain(&other.queue).map(|it| it.id.as_ref());
    other.ledger_error.is_none() && ids.all(|id| id.is_some_and(|id| report.find(id).is_some()))
}
