//! The states below a prefix that lock in a table which the settings do not name.

use tflatch_store::{Address, Error, ErrorKind, Result};
use tokio::sync::OnceCell;

use super::inventory::Inventory;
use super::{Prefix, Scan};
use crate::driver::Participant;
use crate::lock::LockReport;
use crate::state::State;

/// The other tables, which are scanned once, when the first state needs that.
pub(super) struct OtherTables<'a> {
    prefix: &'a Prefix,
    scanned: OnceCell<Result<Vec<(Prefix, Inventory)>>>,
}

impl<'a> OtherTables<'a> {
    pub(super) fn of(prefix: &'a Prefix) -> Self {
        Self { prefix, scanned: OnceCell::new() }
    }

    /// `state` with the other table that has its digest, if one has.
    pub(super) async fn search(&self, state: &State) -> Result<Option<State>> {
        let scanned = self.scanned.get_or_init(|| self.scan()).await;
        let address: Address = state.address().parse()?;
        for (other, inventory) in scanned.as_ref().map_err(Error::clone)? {
            let may_have_it = inventory.is_unscanned
                || inventory.names.get(address.name()).is_some_and(|signs| signs.has_digest);
            if may_have_it
                && let Some(there) = other.state(address.name(), None)
                && other.budget.run(1.0, || there.has_digest()).await?
            {
                return Ok(Some(there));
            }
        }
        Ok(None)
    }

    async fn scan(&self) -> Result<Vec<(Prefix, Inventory)>> {
        let mut scanned = Vec::new();
        for other in self.prefix.with_other_tables().await? {
            let inventory = Inventory::of_table(&other).await?;
            scanned.push((other, inventory));
        }
        Ok(scanned)
    }
}

impl Prefix {
    /// Like [`locks`](Self::locks), but only the states that are frozen or could not be read. One that is
    /// frozen in a table that the settings do not name has an error that names it, if the role may look.
    pub async fn freezes(&self) -> Result<Scan> {
        let mut scan = self.locks().await?;
        scan.locks.retain(|(_, report)| report.as_ref().map_or(true, |it| freeze_in(it).is_some()));
        match self.add_other_freezes(&mut scan).await {
            Err(error) if error.kind() != ErrorKind::Denied => {
                scan.incomplete = scan.incomplete.or(Some(error));
            }
            _ => {}
        }
        scan.locks.sort_by_cached_key(|(state, _)| state.address());
        scan.locks.dedup_by(|(a, it), (b, other)| {
            it.is_err() && other.is_err() && a.address() == b.address()
        });
        Ok(scan)
    }

    async fn add_other_freezes(&self, scan: &mut Scan) -> Result<()> {
        let own = scan.locks.iter().filter_map(|(_, report)| freeze_in(report.as_ref().ok()?));
        let own: Vec<_> = own.map(|freeze| freeze.id.clone()).collect();
        for other in self.with_other_tables().await? {
            let Scan { locks, incomplete, .. } = other.locks().await?;
            for (there, report) in locks {
                let error = match report.as_ref().map(freeze_in) {
                    Ok(Some(freeze)) if !own.contains(&freeze.id) => frozen_elsewhere(&there),
                    Ok(_) => continue,
                    Err(error) => error.clone(),
                };
                scan.locks.push((there, Err(error)));
            }
            scan.incomplete = scan.incomplete.take().or(incomplete);
        }
        Ok(())
    }

    /// Each has a budget of its own, as each table has its own capacity.
    async fn with_other_tables(&self) -> Result<Vec<Self>> {
        let stores = self.store.with_other_tables(&self.address.to_string()).await?;
        Ok(stores.into_iter().map(|store| Self::new(self.address.clone(), store)).collect())
    }
}

/// One that has ended is still to be lifted.
fn freeze_in(report: &LockReport) -> Option<&Participant> {
    report.holders.iter().find(|holder| holder.freeze.is_some())
}

fn frozen_elsewhere(there: &State) -> Error {
    let table = there.table();
    Error::new(ErrorKind::Conflict, format!("did nothing to {}", there.address()))
        .because(format!("its freeze is in the DynamoDB table {table}, which was not given"))
        .with_hint(format!("Run this again with --backend-config dynamodb_table={table}"))
}
