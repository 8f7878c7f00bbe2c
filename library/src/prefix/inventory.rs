//! What listings and a table's scan show of the states below a prefix.

use std::collections::BTreeMap;

use tflatch_protocol::Ledger;
use tflatch_store::{Error, ErrorKind, LockTable, Result, Trace, Traces, WholeBucket};

use super::Prefix;
use crate::pages::Pages;
use crate::retry::repeatable;

/// About ten read units a page, where a table's capacity is fixed.
const SMALL_PAGE: u16 = 200;

/// What there is under one state's name.
#[derive(Clone, Copy, Default)]
pub(super) struct Signs {
    pub(super) has_object: bool,
    pub(super) is_locked: bool,
    /// Whether it has anything that only a state has.
    pub(super) is_state: bool,
    /// Whether its locks must be read to know that they are free.
    pub(super) may_be_busy: bool,
    pub(super) has_digest: bool,
    pub(super) has_ledger_object: bool,
    /// Whether the table has a lock or a ledger for it.
    pub(super) is_in_table: bool,
}

#[derive(Default)]
pub(super) struct Inventory {
    /// By the name of the state's object.
    pub(super) names: BTreeMap<String, Signs>,
    /// Why the listing or the scan was cut short.
    pub(super) incomplete: Option<Error>,
    /// What could not be looked at, for lack of a permission that may never have been needed.
    pub(super) warnings: Vec<Error>,
    /// Whether there is a table that was not scanned, so that any object may have a lock in it.
    pub(super) is_unscanned: bool,
    /// Which names count: those below the prefix, and those of their named workspaces.
    prefix: String,
    workspace_prefix: Option<String>,
}

impl Inventory {
    fn new(prefix: &Prefix, bucket: &dyn WholeBucket) -> Self {
        let name = prefix.address.name();
        let is_elsewhere = |other: &String| {
            !other.starts_with(name) && (other.is_empty() || !name.starts_with(other))
        };
        let workspace_prefix = bucket.workspace_prefix().filter(is_elsewhere);
        Self { prefix: name.to_owned(), workspace_prefix, ..Self::default() }
    }

    /// Fails if it finds nothing.
    pub(super) async fn take(prefix: &Prefix, bucket: &dyn WholeBucket) -> Result<Self> {
        let (mut inventory, name) = (Self::new(prefix, bucket), prefix.address.name());
        let mut listed = inventory.list(prefix, bucket, name).await;
        if inventory.names.is_empty() {
            listed.clone()?;
        }
        if let Some(other) = inventory.workspace_prefix.clone() {
            match inventory.list(prefix, bucket, &other).await {
                // Terraform, too, then sees none.
                Err(error) if error.kind() == ErrorKind::Denied => {
                    inventory.warnings.push(error.context("named workspaces may be missing"));
                }
                outcome => listed = listed.and(outcome),
            }
        }
        match inventory.scan_if_allowed(prefix, bucket).await {
            Err(error) if error.kind() == ErrorKind::NotFound => return Err(error),
            scanned => inventory.incomplete = scanned.err(),
        }
        inventory.incomplete = listed.err().or(inventory.incomplete);
        inventory
            .names
            .retain(|name, it| (it.has_object || it.may_be_busy) && !name.ends_with('/'));
        if inventory.names.is_empty() {
            let message = format!("there is no state below {}", prefix.address);
            let empty = Error::new(ErrorKind::NotFound, message)
                .with_hint("Check the prefix, or give a shorter one. Names are case-sensitive.");
            return Err(inventory.incomplete.unwrap_or(empty));
        }
        Ok(inventory)
    }

    /// Only what is in the table. Fails if the scan is cut short.
    pub(super) async fn of_table(prefix: &Prefix) -> Result<Self> {
        let bucket = prefix.whole_bucket()?;
        let mut inventory = Self::new(prefix, bucket);
        inventory.scan_if_allowed(prefix, bucket).await.map(|()| inventory)
    }

    async fn list(&mut self, prefix: &Prefix, bucket: &dyn WholeBucket, name: &str) -> Result<()> {
        let address = prefix.address.with_name(name).to_string();
        let mut pages = Pages::new(address.clone());
        while let Some(marker) = pages.marker() {
            let page = repeatable(&address, || bucket.list_below(name, marker.as_deref())).await?;
            pages.turn(self.add(page, false))?;
            prefix.report(0, self.names.len());
        }
        Ok(())
    }

    async fn scan_if_allowed(&mut self, prefix: &Prefix, bucket: &dyn WholeBucket) -> Result<()> {
        let Some(table) = bucket.table() else { return Ok(()) };
        match self.scan(prefix, table).await {
            Err(error) if matches!(error.kind(), ErrorKind::Denied | ErrorKind::Unsupported) => {
                let loss =
                    "without a scan of the table, no lock is found whose state does not exist";
                self.warnings.push(error.context(loss));
                self.is_unscanned = true;
                Ok(())
            }
            scanned => scanned,
        }
    }

    async fn scan(&mut self, prefix: &Prefix, table: &dyn LockTable) -> Result<()> {
        let address = prefix.address.to_string();
        // If the role may not ask, only throttling will tell.
        if let Ok(Some(capacity)) = repeatable(&address, || table.capacity()).await {
            prefix.budget.limit(capacity);
        }
        let (mut pages, mut owed) = (Pages::new(address.clone()), 0.0);
        while let Some(marker) = pages.marker() {
            let limit = || prefix.budget.is_limited().then_some(SMALL_PAGE);
            let scan = || repeatable(&address, || table.scan(marker.as_deref(), limit()));
            // What a page costs is known only afterwards.
            let page = prefix.budget.run(owed, scan).await?;
            owed = page.units;
            pages.turn(self.add(page, true))?;
            prefix.report(0, self.names.len());
        }
        prefix.budget.spend(owed).await;
        Ok(())
    }

    fn covers(&self, name: &str) -> bool {
        let in_workspace = self.workspace_prefix.as_ref().and_then(|it| name.strip_prefix(it));
        let key = in_workspace.and_then(|rest| rest.split_once('/')).map(|(_, key)| key);
        name.starts_with(&self.prefix) || key.is_some_and(|key| key.starts_with(&self.prefix))
    }

    /// Gives the marker of the next page.
    fn add(&mut self, page: Traces, is_table: bool) -> Option<String> {
        for (name, trace) in page.found {
            if !self.covers(&name) {
                continue;
            }
            let signs = self.names.entry(name).or_default();
            // Anything can be leased.
            signs.is_state |= matches!(trace, Trace::Ledger(_) | Trace::Digest);
            match trace {
                Trace::Object => signs.has_object = true,
                Trace::Digest => signs.has_digest = true,
                Trace::Lock => {
                    (signs.is_locked, signs.may_be_busy) = (true, true);
                    signs.is_in_table |= is_table;
                }
                Trace::Ledger(content) => {
                    let is_idle = |bytes| Ledger::decode(bytes).is_ok_and(|it| it.is_idle());
                    signs.may_be_busy |= !content.as_deref().is_some_and(is_idle);
                    signs.is_in_table |= is_table;
                    signs.has_ledger_object |= !is_table;
                }
            }
        }
        page.next
    }
}
