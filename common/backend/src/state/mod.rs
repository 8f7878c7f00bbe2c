//! One workspace's state.

mod delete;
mod file;
mod read;
mod write;

use std::fmt;
use std::sync::Arc;

pub use self::read::StateReader;
pub(crate) use self::read::read;
pub(crate) use self::write::{create_placeholder, write};
use crate::adapter::{Adapter, Parts};
use crate::retry::repeatable;
use crate::{ExclusiveLock, LockId, LockOptions, Result, SharedLock, Turn, Workspace, lock};

/// A handle on one workspace's state, whether or not it exists. Cloning is cheap.
///
/// Locks are granted in arrival order, neighbouring readers together. Waiting for one fails with
/// [`ErrorKind::Locked`](crate::ErrorKind::Locked) once the timeout has passed.
#[derive(Clone)]
pub struct State {
    adapter: Arc<dyn Adapter>,
    workspace: Workspace,
}

impl State {
    pub(crate) fn new(adapter: Arc<dyn Adapter>, workspace: Workspace) -> Self {
        Self { adapter, workspace }
    }

    fn parts(&self) -> Parts {
        self.adapter.clone().parts(&self.workspace)
    }

    /// Where the state is stored, for messages.
    pub fn address(&self) -> String {
        self.parts().state.address()
    }

    /// Whether the backend's settings ask for locking. If not, locks are granted at once and
    /// exclude nobody.
    pub fn is_lockable(&self) -> bool {
        self.parts().locking.is_some()
    }

    /// Whether stock, on opening this workspace, would lock it and store an empty state.
    pub async fn is_new(&self) -> Result<bool> {
        let object = self.parts().state;
        repeatable(&object.address(), || object.is_new()).await
    }

    /// Starts to read the state without a lock, so it may be that of a half-finished apply. `None`
    /// if there is none.
    pub async fn read(&self) -> Result<Option<StateReader>> {
        read(&self.parts()).await
    }

    /// Locks the state for reading, beside other readers.
    pub async fn lock_shared(&self, options: &LockOptions) -> Result<SharedLock> {
        SharedLock::acquire(self.parts(), options).await
    }

    /// Locks the state for writing, alone.
    pub async fn lock_exclusive(&self, options: &LockOptions) -> Result<ExclusiveLock> {
        ExclusiveLock::acquire(self.parts(), options).await
    }

    /// Waits for the writer's turn on behalf of a program that takes the native lock itself.
    pub async fn take_turn(&self, options: &LockOptions) -> Result<Turn> {
        Turn::acquire(self.parts(), options).await
    }

    /// Frees one reader, one waiter, a whole group of readers, or an exclusive lock, be it
    /// tflatch's or stock's. It never reads the state.
    ///
    /// An id that names none of these changes nothing, and fails with
    /// [`ErrorKind::NotFound`](crate::ErrorKind::NotFound).
    pub async fn force_unlock(&self, id: &LockId) -> Result<()> {
        lock::force_unlock(self.parts(), id).await
    }
}

impl fmt::Debug for State {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("State").field(&self.address()).finish()
    }
}
