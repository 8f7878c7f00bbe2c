//! The states below a prefix that lock in a table which the settings do not name.

use futures::future::{join_all, try_join_all};
use tflatch_store::{Address, Error, Result};
use tokio::sync::OnceCell;

use super::budget::Budget;
use super::inventory::{Inventory, Signs};
use super::{CHANGE_UNITS, Prefix, Scan};
use crate::lock::LockReport;
use crate::state::{Digest, Found, State, may_hide_locks, table_in};

/// What the other tables have below a prefix. They are scanned when the first state needs that.
pub(super) struct OtherTables<'a> {
    prefix: &'a Prefix,
    inventories: OnceCell<Result<Vec<Inventory>>>,
}

impl<'a> OtherTables<'a> {
    pub(super) fn of(prefix: &'a Prefix) -> Self {
        Self { prefix, inventories: OnceCell::new() }
    }

    pub(super) async fn to_freeze(&self, state: &State) -> Result<Found> {
        let mut found = Found::new();
        for (there, budget) in self.candidates(state, |signs| signs.has_digest).await? {
            let digest = budget.run(1.0, || there.digest()).await?;
            if digest != Digest::Missing {
                budget.spend(CHANGE_UNITS).await;
                found.push((there, digest));
            }
        }
        Ok(found)
    }

    /// `state` with each table but its own that may have a lock on it.
    pub(super) async fn to_thaw(&self, state: &State) -> Result<Vec<State>> {
        let mut found = self.candidates(state, |signs| signs.is_locked).await?;
        let named = self.prefix.state(state.address().parse::<Address>()?.name(), None);
        found.extend(named.map(|named| (named, &self.prefix.budget)));
        found.retain(|(there, _)| !there.table().is_empty() && there.table() != state.table());
        join_all(found.iter().map(|(_, budget)| budget.spend(CHANGE_UNITS))).await;
        Ok(found.into_iter().map(|(there, _)| there).collect())
    }

    /// `state` with each other table that shows a `sign` of it or was not scanned, and that table's budget.
    async fn candidates(
        &self,
        state: &State,
        sign: fn(&Signs) -> bool,
    ) -> Result<Vec<(State, &'a Budget)>> {
        let scan = async || {
            try_join_all(self.prefix.others().await?.iter().map(Inventory::of_table)).await
        };
        let inventories =
            self.inventories.get_or_init(scan).await.as_ref().map_err(Error::clone)?;
        let address: Address = state.address().parse()?;
        let tables = self.prefix.others().await?.iter().zip(inventories);
        let tables = tables
            .filter(|(_, it)| it.is_unscanned || it.names.get(address.name()).is_some_and(sign));
        let with = |other: &'a Prefix| Some((other.state(address.name(), None)?, &other.budget));
        Ok(tables.filter_map(|(other, _)| with(other)).collect())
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
        for found in join_all(others.unwrap_or_default().iter().map(Self::locks_in_table)).await {
            match found {
                Ok(found) => scan.add_table(found),
                Err(error) => errors.push(error),
            }
        }
        let hides_locks = |error: &Error| may_hide_locks(&self.store.config, error);
        scan.incomplete = scan.incomplete.take().or(errors.into_iter().find(hides_locks));
        scan.locks.sort_by_cached_key(|(state, _)| state.address());
    }

    /// Only a table that cannot be scanned needs another listing of the bucket.
    async fn locks_in_table(&self) -> Result<Scan> {
        match Inventory::of_table(self).await? {
            inventory if inventory.is_unscanned => self.own_locks().await,
            inventory => self.locks_among(inventory).await,
        }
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
                Ok(report) => {
                    let known = |(state, own): &(State, Result<LockReport>)| {
                        own.as_ref().ok().filter(|_| is_it(state)).cloned()
                    };
                    locks.retain(|it| !known(it).is_some_and(|own| shows_all_of(report, &own)));
                    if locks.iter().filter_map(known).any(|own| shows_all_of(&own, report)) {
                        continue;
                    }
                }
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
