//! All the states below a prefix.

mod budget;
mod inventory;
mod other_tables;

use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::{Arc, Mutex};
use std::time::Duration;

use futures::future::join_all;
use futures::{FutureExt, StreamExt, stream};
use serde_json::Value;
use tflatch_store::{
    Adapter, Address, BackendConfig, Error, ErrorKind, Result, WholeBucket, Workspace,
};
use tokio::sync::{OnceCell, Semaphore};

use self::budget::Budget;
use self::inventory::{Inventory, Signs};
use self::other_tables::OtherTables;
use crate::backend::Store;
use crate::driver::{CommandLine, LockOptions, Participant};
use crate::format::Metadata;
use crate::lock::LockReport;
use crate::object::read::read_unchecked;
use crate::state::{Frozen, State};

/// How many states are worked on at once. Each takes several requests in a row.
const CONCURRENCY: usize = 64;
/// The table's units, of whichever kind it takes more, to read a state's locks, and to freeze or thaw it.
const READ_UNITS: f64 = 2.0;
const CHANGE_UNITS: f64 = 10.0;

/// All the states below a prefix, or in a whole bucket or container. [`open_prefix`](crate::open_prefix)
/// makes one. On S3 that includes their named workspaces, which lie below `workspace_key_prefix`.
///
/// It takes at most half of a table's fixed capacity, and slows down for good once it is throttled.
pub struct Prefix {
    address: Address,
    store: Store,
    budget: Budget,
    others: OnceCell<Vec<Self>>,
    observer: Option<Box<dyn Fn(u64, u64) + Send + Sync>>,
}

/// What is held or queued below a prefix.
#[derive(Debug)]
#[non_exhaustive]
pub struct Scan {
    /// In the order of their addresses: the states that are not free, and those whose locks could not
    /// be read. A state need not exist to be locked.
    pub locks: Vec<(State, Result<LockReport>)>,
    /// How many names were looked at.
    pub searched: usize,
    /// Why there may be more: a listing was cut short.
    pub incomplete: Option<Error>,
    /// What the role could not look at, and may never need to.
    pub warnings: Vec<Error>,
}

/// The states below a prefix.
#[derive(Debug)]
#[non_exhaustive]
pub struct States {
    /// In the order of their addresses.
    pub found: Vec<State>,
    /// Why there may be more: a listing was cut short, or an object could not be read.
    pub incomplete: Option<Error>,
    /// What the role could not look at, and may never need to.
    pub warnings: Vec<Error>,
}

impl Prefix {
    pub(crate) fn new(address: Address, store: Store) -> Self {
        Self { address, store, budget: Budget::default(), others: OnceCell::new(), observer: None }
    }

    /// What a person should know about the settings.
    pub fn warnings(&self) -> &[String] {
        self.store.adapter.warnings()
    }

    /// Spells commands that a person can run on the same prefix.
    pub fn command_line(&self) -> CommandLine {
        CommandLine::new(
            self.store.config.clone(),
            self.address.workspace(),
            &self.address.to_string(),
        )
    }

    /// Calls `observer` with how many are done, and how many there are as far as is known. It must not
    /// block.
    #[must_use]
    pub fn on_progress(self, observer: impl Fn(u64, u64) + Send + Sync + 'static) -> Self {
        Self { observer: Some(Box::new(observer)), ..self }
    }

    /// Who holds and who waits, Terraform's locks included. It only reads. If the settings name a table,
    /// it covers all tables that the role can find.
    ///
    /// Fails with [`ErrorKind::NotFound`] if there is nothing below the prefix.
    pub async fn locks(&self) -> Result<Scan> {
        let mut scan = self.own_locks().await?;
        if self.whole_bucket()?.table().is_some() {
            self.add_other_tables(&mut scan).await;
        }
        Ok(scan)
    }

    /// Like [`locks`](Self::locks), but only the states that have a freeze or could not be read, and under
    /// any lock even if the settings do not name it.
    pub async fn freezes(&self) -> Result<Scan> {
        let mut scan = self.own_locks().await?;
        if let Some(store) = self.store.with_unnamed_lock_file() {
            // A role that locks in a table need not be allowed to read these.
            let files = Self::new(self.address.clone(), store).own_locks().await;
            let files = files.into_iter().flat_map(|files| files.locks);
            let is_denied = |error: &Error| error.kind() == ErrorKind::Denied;
            scan.locks.extend(files.filter(|(_, report)| !report.as_ref().is_err_and(is_denied)));
        }
        self.add_other_tables(&mut scan).await;
        let has_none = |report: &LockReport| report.holders.iter().all(|it| it.freeze.is_none());
        scan.locks.retain(|(_, report)| !report.as_ref().is_ok_and(has_none));
        scan.locks.dedup_by_key(|(state, report)| (state.address(), report.is_ok()));
        Ok(scan)
    }

    async fn own_locks(&self) -> Result<Scan> {
        self.locks_among(Inventory::take(self, self.whole_bucket()?).await?).await
    }

    async fn locks_among(&self, inventory: Inventory) -> Result<Scan> {
        let Inventory { names, incomplete, warnings, is_unscanned, .. } = inventory;
        let table = self.whole_bucket()?.table();
        let without_table = table.filter(|_| !is_unscanned).map(|it| it.omitted());
        let candidates = names.iter().filter(|(_, signs)| signs.may_be_busy || is_unscanned);
        let read = async |(name, signs): (&String, &Signs)| {
            // Its runs have only the lock file, so their queue is in the bucket.
            let other =
                without_table.as_ref().filter(|_| signs.has_ledger_object && !signs.is_in_table);
            let state = self.state(name, other)?;
            let units = if other.is_some() { 0.0 } else { READ_UNITS };
            let report = self.budget.run(units, || state.locks()).await;
            let is_free = report.as_ref().is_ok_and(|it| it.is_free() && it.ledger_error.is_none());
            (!is_free).then_some((state, report))
        };
        let locks = self.each(candidates.collect(), read).await;
        Ok(Scan { locks, searched: names.len(), incomplete, warnings })
    }

    /// The objects that are states, going by their names or else by their first bytes, and the states
    /// that are locked in order to be created.
    ///
    /// Fails with [`ErrorKind::NotFound`] if there is nothing below the prefix.
    pub async fn states(&self) -> Result<States> {
        let Inventory { names, incomplete, warnings, .. } =
            Inventory::take(self, self.whole_bucket()?).await?;
        let candidates = names.iter().filter(|(_, signs)| signs.has_object || signs.is_locked);
        let check = async |(name, signs): (&String, &Signs)| {
            let state = self.state(name, None)?;
            let is_named_so = name.ends_with(".tfstate") || name.contains(".tfstateenv:");
            if signs.is_state || is_named_so || !signs.has_object {
                return Some(Ok(state));
            }
            is_a_state(&state).await.map(|is_one| is_one.then_some(state)).transpose()
        };
        let mut states = States { found: Vec::new(), incomplete, warnings };
        for checked in self.each(candidates.collect(), check).await {
            match checked {
                Ok(state) => states.found.push(state),
                Err(error) => states.incomplete = states.incomplete.or(Some(error)),
            }
        }
        Ok(states)
    }

    /// [Freezes](State::freeze) each of `states`, and gives the outcome of each. One that has to wait
    /// does not hold back the others.
    pub async fn freeze(
        &self,
        states: &[State],
        duration: Option<Duration>,
        options: impl Fn(&State) -> LockOptions,
    ) -> Vec<Result<Frozen>> {
        let (slots, done) = (Arc::new(Semaphore::new(CONCURRENCY)), AtomicUsize::new(0));
        let other_tables = OtherTables::of(self);
        let freeze = async |state: &State| {
            let slot = Mutex::new(slots.clone().acquire_owned().await.ok());
            let options = options(state);
            let paid = self.budget.spend(CHANGE_UNITS).map(Ok);
            options.interrupt.unless_stopped(paid).await?;
            let observer = options.observer.clone();
            let options = options.on_wait(move |wait| {
                drop(slot.lock().map(|mut slot| slot.take()));
                observer.iter().for_each(|observer| observer(wait));
            });
            Box::pin(state.freeze_with(other_tables.to_freeze(state), duration, &options)).await
        };
        join_all(states.iter().map(async |state| {
            let outcome = freeze(state).await;
            self.report(done.fetch_add(1, Ordering::Relaxed) + 1, states.len());
            outcome
        }))
        .await
    }

    /// [Thaws](State::thaw) each of `states`, and gives the outcome of each.
    pub async fn thaw(&self, states: &[State]) -> Vec<Result<Option<Participant>>> {
        let other_tables = OtherTables::of(self);
        let thaw = async |state: &State| {
            let others = other_tables.to_thaw(state).await;
            let thaw = || state.thaw_with(others.clone());
            Some(self.budget_for(state).run(CHANGE_UNITS, thaw).await)
        };
        self.each(states.iter().collect(), thaw).await
    }

    /// What `work` gives, in the order of `items`.
    async fn each<I, T>(&self, items: Vec<I>, work: impl AsyncFn(I) -> Option<T>) -> Vec<T> {
        let (total, work, mut done, mut results) = (items.len(), &work, 0, Vec::new());
        let tasks = items.into_iter().enumerate();
        let tasks = tasks.map(async |(index, item)| Some((index, work(item).await?)));
        let mut tasks = stream::iter(tasks).buffer_unordered(CONCURRENCY);
        while let Some(result) = tasks.next().await {
            results.extend(result);
            done += 1;
            self.report(done, total);
        }
        self.report(total, total);
        results.sort_by_key(|(index, _)| *index);
        results.into_iter().map(|(_, result)| result).collect()
    }

    fn report(&self, done: usize, total: usize) {
        self.observer.iter().for_each(|observer| observer(done as u64, total as u64));
    }

    fn whole_bucket(&self) -> Result<&dyn WholeBucket> {
        let cannot = || Error::new(ErrorKind::Unsupported, format!("cannot list {}", self.address));
        self.store.adapter.whole_bucket().ok_or_else(cannot)
    }

    /// The state whose object has this name. `None` if no settings lead to it, so that nobody locks it.
    fn state(&self, name: &str, without_table: Option<&Arc<dyn Adapter>>) -> Option<State> {
        let address = self.address.with_name(name);
        let mut config = address.locate(BackendConfig::clone(&self.store.config));
        if without_table.is_some() {
            config = config.set("dynamodb_table", Value::Null);
        }
        let adapter =
            without_table.unwrap_or(&self.store.adapter).whole_bucket()?.with_key(address.key());
        let state = State::new(
            adapter,
            config.into(),
            Workspace::already_stored(address.workspace()).ok()?,
        );
        (state.address() == address.to_string()).then_some(state)
    }
}

async fn is_a_state(state: &State) -> Result<bool> {
    let Some(reader) = read_unchecked(state.objects().state.as_ref()).await? else {
        return Ok(false);
    };
    Ok(Metadata::read(reader).await?.is_some())
}
