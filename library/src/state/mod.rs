//! One workspace's state.

mod backup;
mod digest;
mod freeze;
mod lifecycle;
mod other_locks;
mod other_tables;
mod push;
mod rescue;
mod rollback;
mod take_over;
mod thaw;
mod versions;

use std::fmt;
use std::path::PathBuf;
use std::sync::Arc;
use std::time::{Duration, SystemTime};

use tflatch_protocol::{Goal, LockId, Locker, OptimisticReader, Planner, Version};
use tflatch_store::{
    Adapter, BackendConfig, Error, ErrorKind, Objects, Result, TransferObserver, Workspace,
};

pub use self::digest::Digests;
pub use self::freeze::Frozen;
pub use self::lifecycle::Deletion;
pub(crate) use self::other_locks::{may_hide_locks, table_in};
pub(crate) use self::other_tables::{Digest, Found};
pub use self::push::Overwrite;
pub use self::rescue::{Remaining, Rescue, RunWatch};
pub use self::rollback::Rollback;
use crate::driver::{CommandLine, Grantee, LockOptions};
use crate::interrupt::Interrupt;
use crate::lock::{
    ExclusiveLock, Hold, LockReport, OptimisticRead, PlanGuard, SharedLock, Turn, force,
};
use crate::object::delete::stored_version;
use crate::object::read::{read, read_digest, stat};
use crate::object::{StateReader, sentinel, transfer};
use crate::retry::repeatable;

/// A handle on one workspace's state, whether or not it exists. Cloning is cheap.
///
/// Locks are granted in arrival order, neighbouring readers together. Waiting for one fails with
/// [`ErrorKind::Locked`] once the timeout has passed, and with
/// [`ErrorKind::Unsupported`] if the store ignores conditional writes.
#[derive(Clone)]
pub struct State {
    pub(crate) adapter: Arc<dyn Adapter>,
    config: Arc<BackendConfig>,
    workspace: Workspace,
    observer: Option<TransferObserver>,
    /// Where a state that is replaced or deleted by force is saved first.
    backup_file: Option<PathBuf>,
    /// Whether a ledger may be created without probing whether the store enforces conditions.
    trusts_store: bool,
}

impl State {
    pub(crate) fn new(
        adapter: Arc<dyn Adapter>,
        config: Arc<BackendConfig>,
        workspace: Workspace,
    ) -> Self {
        let trusts_store = adapter.is_first_party();
        Self { adapter, config, workspace, observer: None, backup_file: None, trusts_store }
    }

    /// Another workspace in the same store, which nobody else uses. The caller probes the store itself.
    pub(crate) fn scratch(&self, workspace: Workspace) -> Self {
        Self {
            trusts_store: true,
            ..Self::new(self.adapter.clone(), self.config.clone(), workspace)
        }
    }

    pub(crate) fn objects(&self) -> Objects {
        let mut objects = self.adapter.clone().objects(&self.workspace);
        if !self.trusts_store {
            objects.locking = objects.locking.map(sentinel::require);
        }
        if let Some(observer) = self.observer.clone() {
            objects.state = Box::new(transfer::Observed(objects.state, observer));
        }
        objects
    }

    /// A handle that calls `observer` with the bytes so far and the total, as the state is read or
    /// written through it. The observer must not block.
    #[must_use]
    pub fn on_transfer(self, observer: impl Fn(u64, u64) + Send + Sync + 'static) -> Self {
        Self { observer: Some(Arc::new(observer)), ..self }
    }

    /// The name of its workspace.
    pub fn workspace(&self) -> &str {
        self.workspace.as_str()
    }

    /// Where the state is stored. In a cloud, this reads as an [`Address`](crate::Address).
    pub fn address(&self) -> String {
        self.objects().state.address()
    }

    /// Spells commands that a person can run on this state.
    pub fn command_line(&self) -> CommandLine {
        CommandLine::new(self.config.clone(), self.workspace(), &self.address())
    }

    /// Whether the backend's settings ask for locking. If not, locks are granted at once and
    /// exclude nobody.
    pub fn is_lockable(&self) -> bool {
        self.objects().locking.is_some()
    }

    /// Whether [`ExclusiveLock::leave_locked`] works. A local lock ends with its process.
    pub fn can_lock_lastingly(&self) -> bool {
        self.objects().has_durable_locks()
    }

    /// Whether the workspace would be listed. Needs no permission to list.
    pub async fn exists(&self) -> Result<bool> {
        Ok(self.workspace.is_default()
            || !self.is_new().await?
            || stored_version(&self.objects()).await?.is_some())
    }

    /// Whether Terraform, on opening this workspace, would lock it and store an empty state.
    pub async fn is_new(&self) -> Result<bool> {
        let object = self.objects().state;
        repeatable(&object.address(), || object.is_new()).await
    }

    /// Why `terraform plan` cannot safely run under [`lock_shared`](Self::lock_shared) here, and must
    /// take the native lock itself. `None` if it can.
    ///
    /// Either Terraform would lock despite `-lock=false`, or it may be using another lock than tflatch.
    pub async fn why_plans_cannot_share(&self) -> Result<Option<Error>> {
        let (address, cell) = (self.address(), self.objects().digest);
        let lacks_digest = async {
            let Some(cell) = &cell else { return Ok(None) };
            let lacks = read_digest(cell.as_ref()).await?.is_none();
            Ok((lacks && self.version().await?.is_some()).then(|| cell.address()))
        };
        let hidden = repeatable(&address, || self.adapter.hides(&self.workspace));
        let (hidden, lacks_digest) = tokio::try_join!(hidden, lacks_digest)?;
        // Terraform stores the digest with every state, so a table without it may be another account's.
        let untrusted = lacks_digest.map(|digest| {
            Error::new(ErrorKind::NotFound, format!("the state's digest, {digest}, is missing"))
                .because("the tool may be using another table")
                .with_hint("Check the account and the region. If they are right, the next change of the state adds it.")
        });
        Ok(hidden.or(untrusted))
    }

    /// How long Terraform retries while this store fails. Pass it to [`LockOptions::retry_budget`] to
    /// do the same.
    pub fn tool_retry_budget(&self) -> Duration {
        self.adapter.tool_retry_budget()
    }

    /// When the OIDC token ends that Terraform would authenticate with if it started now, and an error
    /// that says so. A run that waits for longer cannot start. `None` if there is no such limit.
    ///
    /// A token in a file may be replaced, so ask again before giving up.
    pub fn tool_token_expiry(&self) -> Option<(SystemTime, Error)> {
        self.adapter.token_expiry()
    }

    /// Where the ledger, which holds the queue, is stored. `None` if the settings lock nothing. Two
    /// handles with the same address wait for each other.
    pub fn ledger_address(&self) -> Option<String> {
        self.objects().locking.map(|locking| locking.ledger.address())
    }

    /// The version that is stored now; `None` if there is no state.
    pub async fn version(&self) -> Result<Option<Version>> {
        let stat = stat(self.objects().state.as_ref()).await?;
        Ok(stat.filter(|stat| stat.size > 0).map(|stat| stat.version))
    }

    /// Starts to read the state without a lock, so it may be that of a half-finished apply. `None`
    /// if there is none.
    pub async fn read(&self) -> Result<Option<StateReader>> {
        read(&self.objects()).await
    }

    /// Locks the state for reading, beside other readers. Like a writer, it waits for a freeze.
    pub async fn lock_shared(&self, options: &LockOptions) -> Result<SharedLock> {
        self.acquire::<Locker>(Goal::Read, options).await.map(SharedLock)
    }

    /// Waits until no writer holds the lock or is queued for it, and begins a read that needs no lock.
    /// It writes nothing, so any number can run at once, with permission only to read. It goes ahead
    /// under a freeze.
    pub async fn read_optimistically(&self, options: &LockOptions) -> Result<OptimisticRead> {
        let hold = self.acquire::<OptimisticReader>(Goal::Read, options);
        hold.await.map(OptimisticRead)
    }

    /// Like [`lock_shared`](Self::lock_shared), for work that can be repeated. It waits for writers
    /// alone, and reads optimistically if it may not write, if the ledger is contended or throttled,
    /// or if only plans, a pause or a freeze are in the way.
    pub async fn lock_for_plan(&self, options: &LockOptions) -> Result<PlanGuard> {
        let hold = self.acquire::<Planner>(Goal::Read, options).await?;
        Ok(match hold.is_optimistic() {
            true => PlanGuard::Optimistic(OptimisticRead(hold)),
            false => PlanGuard::Locked(SharedLock(hold)),
        })
    }

    /// Locks the state for writing, alone.
    pub async fn lock_exclusive(&self, options: &LockOptions) -> Result<ExclusiveLock> {
        self.acquire::<Locker>(Goal::Write, options).await.map(ExclusiveLock)
    }

    /// Waits in the queue as a writer, on behalf of a program that takes the native lock itself.
    pub async fn take_turn(&self, options: &LockOptions) -> Result<Turn> {
        self.acquire::<Locker>(Goal::Turn, options).await.map(Turn)
    }

    async fn acquire<C: Grantee>(&self, goal: Goal, options: &LockOptions) -> Result<Hold> {
        let mut options = options.clone();
        options.command_line = Some(self.command_line());
        Hold::acquire::<C>(self.objects(), goal, options).await
    }

    /// The exclusive lock for one of our own operations, which must not begin after a stop. A lock
    /// that is free is granted even then, as only a wait is cut short. One that has stored a
    /// placeholder has begun the operation.
    async fn lock_for(&self, operation: &str, options: &LockOptions) -> Result<ExclusiveLock> {
        if !options.interrupt.is_stopped() {
            let lock = self.lock_exclusive(&options.clone().operation(operation)).await?;
            if !options.interrupt.is_stopped() || lock.stored_placeholder() {
                return Ok(lock);
            }
            lock.release().await?;
        }
        Err(Interrupt::nothing_changed())
    }

    /// Runs `work` under the exclusive lock, and releases that whatever comes of it.
    async fn exclusively<T>(
        &self,
        operation: &str,
        options: &LockOptions,
        work: impl AsyncFnOnce(&ExclusiveLock) -> Result<T>,
    ) -> Result<T> {
        let lock = self.lock_for(operation, options).await?;
        let result = work(&lock).await;
        let released = lock.release().await;
        result.and_then(|value| released.map(|()| value))
    }

    /// Who holds the lock and who waits for it, Terraform's locks included. It only reads.
    pub async fn locks(&self) -> Result<LockReport> {
        LockReport::read(self.objects().locking.as_ref()).await
    }

    /// Frees one reader, one waiter, a whole group of readers, or an exclusive lock, be it
    /// tflatch's or Terraform's. It never reads the state.
    ///
    /// An id that names none of these changes nothing, and fails with
    /// [`ErrorKind::NotFound`].
    pub async fn force_unlock(&self, id: &LockId) -> Result<()> {
        force::force_unlock(self.objects(), id, None).await
    }

    /// Like [`force_unlock`](Self::force_unlock), for a person who has agreed to what `seen` shows.
    /// Fails with [`ErrorKind::Conflict`] if `id` has come further since, as by getting the lock.
    pub async fn force_unlock_as_seen(&self, id: &LockId, seen: &LockReport) -> Result<()> {
        force::force_unlock(self.objects(), id, Some(seen)).await
    }

    /// Frees all that `seen` lists, and nobody who has come since. That includes what has no id: a
    /// lock without a readable record, and a damaged ledger.
    pub async fn force_unlock_all(&self, seen: &LockReport) -> Result<()> {
        force::force_unlock_all(self.objects(), seen).await
    }
}

impl fmt::Debug for State {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("State").field(&self.address()).finish()
    }
}
