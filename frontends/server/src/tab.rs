//! The locks that the one client of a private server has asked for and not given back.

use std::collections::HashMap;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use futures::future::join_all;
use tflatch::{Error, LockId, Mode};
use tflatch_backend::desk::{Denial, Desk, Guest};

/// A lock that a private server's client did not release.
#[derive(Debug)]
pub enum Leftover {
    /// An exclusive lock. It stays, as the work that it protects may be half done.
    Kept {
        /// The state's address.
        state: String,
        /// The state's workspace.
        workspace: String,
        /// What force-unlock takes.
        id: LockId,
    },
    /// An exclusive lock on a store where locks end with their process.
    Ended {
        /// The state's address.
        state: String,
    },
    /// It is not known what became of it.
    Failed(Error),
}

type Items = HashMap<(String, Guest), (Arc<Desk>, Mode)>;

#[derive(Default)]
pub(crate) struct Tab(Mutex<Items>);

impl Tab {
    /// Call it before the lock is asked for, as the client may be gone by the time it is granted.
    pub(crate) fn open(&self, desk: &Arc<Desk>, guest: &Guest, mode: Mode) {
        self.items().entry((desk.state().address(), guest.clone())).or_insert((desk.clone(), mode));
    }

    pub(crate) fn close(&self, desk: &Desk, guest: &Guest) {
        self.items().remove(&(desk.state().address(), guest.clone()));
    }

    /// Releases the shared locks and the places in queues.
    pub(crate) async fn settle(&self) -> Vec<Leftover> {
        let items = std::mem::take(&mut *self.items());
        let settle =
            async |((state, guest), (desk, mode)): ((String, Guest), (Arc<Desk>, Mode))| {
                if mode == Mode::Exclusive {
                    let (id, workspace) = (guest.id().clone(), desk.workspace().to_owned());
                    match desk.is_held_by(&guest).await {
                        Ok(true) if desk.state().can_lock_lastingly() => {
                            return Some(Leftover::Kept { state, workspace, id });
                        }
                        Ok(true) => return Some(Leftover::Ended { state }),
                        Ok(false) => {}
                        Err(error) => return Some(Leftover::Failed(error)),
                    }
                }
                match desk.unlock(&guest).await {
                    Err(Denial::Failed(error)) => Some(Leftover::Failed(error)),
                    _ => None,
                }
            };
        join_all(items.into_iter().map(settle)).await.into_iter().flatten().collect()
    }

    fn items(&self) -> MutexGuard<'_, Items> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }
}
