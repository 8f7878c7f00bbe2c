//! What a store must supply: state bytes, a [`LedgerCell`] for the ledger, and a [`Lock`] for each
//! native lock.
//!
//! An adapter encodes, signs, sends and classifies. It holds no lock logic, and these duties apply
//! to every method:
//!
//! - **Never resend a write.** If the first attempt landed, the second comes back as a conflict.
//! - **Say what became of a write.** A definite answer is a [`WriteOutcome`]. A race is `Busy` and
//!   throttling is `Throttled`, never `ConditionFailed`, which would pass for proof that the store enforces
//!   conditions. A write that may have landed is an [`Error::retryable`]: that includes a server's
//!   error and a success that cannot be read. Any other error means that it did not land, and that
//!   trying again is useless.
//! - **Absent means absent.** A missing bucket or a denied request is an error, never `None`.
//! - **Errors name the object and the next step**, and never hold a secret.

use std::sync::Arc;
use std::time::{Duration, SystemTime};

use async_trait::async_trait;

use crate::{
    Archive, Body, Error, LedgerCell, Lock, LockId, Payload, Result, Retention, Version,
    WholeBucket, Workspace, WriteOutcome,
};

/// One configured store.
#[async_trait]
pub trait Adapter: Send + Sync + 'static {
    /// Where the workspaces are, for messages.
    fn address(&self) -> String;

    /// What a person should know about the settings.
    fn warnings(&self) -> &[String];

    /// The objects of one workspace. Makes no request. Each call returns new handles, so that
    /// two locks in one process exclude each other.
    fn objects(self: Arc<Self>, workspace: &Workspace) -> Objects;

    /// One page of workspaces, in any order, starting at the `next` of the page before.
    async fn list(&self, page: Option<&str>) -> Result<Page>;

    /// The rest of the bucket or container, if the store is one.
    fn whole_bucket(&self) -> Option<&dyn WholeBucket> {
        None
    }

    /// Whose credentials are used and where they come from, in a few words and without a secret.
    async fn identity(&self) -> Result<String>;

    /// Whether this is the cloud's own service, which is known to enforce every condition, as
    /// opposed to whatever answers at a custom endpoint. False once it has shown otherwise. Any
    /// other store is probed before a ledger is created on it.
    fn is_first_party(&self) -> bool {
        false
    }

    /// How long Terraform goes on trying while this store fails.
    fn tool_retry_budget(&self) -> Duration {
        Duration::ZERO
    }

    /// When the token ends that Terraform would authenticate with if it started now, and what to say
    /// then. `None` if it fetches a fresh one itself, or if the token does not tell.
    fn token_expiry(&self) -> Option<(SystemTime, Error)> {
        None
    }

    /// Why Terraform would not find this workspace even though it exists, and so would lock it as if to
    /// create it in every command, whatever `-lock` says.
    async fn hides(&self, _workspace: &Workspace) -> Result<Option<Error>> {
        Ok(None)
    }

    /// What becomes of a state that is overwritten.
    async fn retention(&self, workspace: &Workspace) -> Result<Retention>;

    /// The versions of one workspace's objects. Makes no request.
    fn archive(&self, workspace: &Workspace) -> Archive;
}

/// Part of a listing.
#[derive(Debug, Default)]
pub struct Page {
    /// The names that Terraform would find on this page. There may be none, even before the last.
    pub names: Vec<String>,
    /// Where to go on from, unless this is the last page.
    pub next: Option<String>,
}

/// The objects of one workspace.
pub struct Objects {
    /// The workspace that they belong to.
    pub workspace: Workspace,
    /// The state.
    pub state: Box<dyn StateObject>,
    /// The state's digest, where Terraform keeps one.
    pub digest: Option<Box<dyn DigestCell>>,
    /// `None` if the settings ask for no locking.
    pub locking: Option<Locking>,
}

impl Objects {
    /// The native locks, in the order in which Terraform takes them.
    pub fn locks(&self) -> &[Lock] {
        self.locking.as_ref().map_or(&[], |locking| &locking.locks)
    }

    /// Whether there are locks, and they outlast the process that takes them.
    pub fn has_durable_locks(&self) -> bool {
        self.locking.as_ref().is_some_and(|locking| !locking.is_by_process())
    }
}

/// What the lock protocol works on.
pub struct Locking {
    /// The ledger.
    pub ledger: Box<dyn LedgerCell>,
    /// In the order in which Terraform takes them.
    pub locks: Vec<Lock>,
    /// The `Path` that Terraform puts in a lock record.
    pub path: String,
}

impl Locking {
    /// Whether the kernel holds the lock for a process.
    pub fn is_by_process(&self) -> bool {
        self.locks.iter().any(|lock| matches!(lock, Lock::Process(_)))
    }

    /// Whether the lock is a lease on the state, which must therefore exist.
    pub fn is_by_lease(&self) -> bool {
        self.locks.iter().any(|lock| matches!(lock, Lock::Lease(_)))
    }
}

/// The version and size of a stored state. An empty object is reported like any other.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Stat {
    /// Changes with the content, and not when the state is merely locked or unlocked.
    pub version: Version,
    /// In bytes.
    pub size: u64,
}

/// The state, as opaque bytes.
#[async_trait]
pub trait StateObject: Send + Sync {
    /// For messages.
    fn address(&self) -> String;

    /// Whether Terraform, on opening this workspace, would lock it and store an empty state.
    async fn is_new(&self) -> Result<bool>;

    /// The version and size, if the object exists.
    async fn stat(&self) -> Result<Option<Stat>>;

    /// Starts to read one version of the object.
    async fn read(&self) -> Result<Option<(Stat, Body)>>;

    /// Replaces version `over`, or creates the object if that is `None`. `lock` is the id in the
    /// native locks, if the caller holds them. Each request carries at most 16 MiB.
    async fn write(
        &self,
        payload: &Payload,
        over: Option<&Version>,
        lock: Option<&LockId>,
    ) -> Result<WriteOutcome>;

    /// Removes the state, so that the workspace is no longer listed. Absence is no error. So that a
    /// late request spares the next writer's state, it depends on `over` or on `lock` where it can.
    async fn delete(&self, over: Option<&Version>, lock: &LockId) -> Result<WriteOutcome>;
}

/// The MD5 of the state, kept apart from it.
#[async_trait]
pub trait DigestCell: Send + Sync {
    /// For messages.
    fn address(&self) -> String;

    /// The stored text, which need not be well formed.
    async fn read(&self) -> Result<Option<String>>;

    /// Stores or removes the digest, if [`read`](Self::read) would still give `over`.
    async fn write(&self, md5_hex: Option<&str>, over: Option<&str>) -> Result<WriteOutcome>;
}

/// Collapses `//`, `.` and `..` as Terraform does when it joins the parts of a key.
pub fn clean_key(key: &str) -> String {
    let mut segments = Vec::new();
    for segment in key.split('/') {
        match segment {
            "" | "." => {}
            ".." if segments.last().is_some_and(|last| *last != "..") => drop(segments.pop()),
            _ => segments.push(segment),
        }
    }
    segments.join("/")
}

#[cfg(test)]
mod tests {
    #[test]
    fn keys_are_cleaned_as_paths() {
        assert_eq!(super::clean_key("a//b/./c/../d"), "a/b/d");
        assert_eq!(super::clean_key("../../a"), "../../a");
    }
}
