//! What a guest asks of a server, and what it is told.

use std::time::Duration;

use crate::{Entry, Holder, LockId, Mode, StoreTime};

/// One request of one guest. Each is safe to repeat.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Errand {
    /// Chosen by the guest, and good for one hold.
    pub id: LockId,
    /// Whom the server knows the guest as. Only that user can use the id again.
    pub user: String,
    /// What it wants.
    pub ask: Ask,
}

/// What a guest can want.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub enum Ask {
    /// The lock, or else a place in the queue.
    Lock {
        /// Shared or exclusive.
        mode: Mode,
        /// `user@host`.
        who: String,
        /// What it is doing, in stock's terms.
        operation: String,
    },
    /// To give back the lock, or its place.
    Unlock,
}

impl Ask {
    /// How long a waiter keeps its place after a refusal.
    ///
    /// Stock asks again after one second if it is going to wait at all, and then up to 16 seconds
    /// apart. The rest is for the store's clock and for slow requests.
    pub fn patience(has_asked_before: bool) -> Duration {
        Duration::from_secs(if has_asked_before { 20 } else { 4 })
    }
}

/// The outcome of an [`Errand`].
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub enum Answer {
    /// It has the lock.
    Granted {
        /// Since it first asked.
        waited: Duration,
    },
    /// An earlier request was granted the exclusive lock. That may have been forced since.
    Tenant,
    /// Others are in the way. It has a place in the queue.
    Refused(Box<Refusal>),
    /// Only a pause for stock is in the way. It has a place in the queue.
    Paused,
    /// Nothing is decided yet, because of a race or a closer. Run the errand again shortly.
    Again,
    /// The ledger has no room for another entry.
    Full,
    /// It has unlocked, and had held the lock throughout.
    Released,
    /// It has unlocked, but had not held the lock throughout.
    Lost,
    /// There is nothing to unlock under this id, and there lately was not.
    Unknown,
    /// The id has just had its hold. This may be a late copy of the request for that, and nobody
    /// would release what it was granted.
    Spent,
    /// The id is another user's, another kind of client's, or for the other mode.
    Foreign,
}

/// Who is in a guest's way.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Refusal {
    /// The first of them.
    pub rival: Rival,
    /// The guest's place in the queue, counted from 1.
    pub place: usize,
    /// The store's clock.
    pub now: StoreTime,
}

/// A holder, or failing that a waiter who is in front.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub enum Rival {
    /// One that the ledger lists.
    Listed(Entry),
    /// One that has a native lock, and is outside the ledger.
    Outsider(Holder),
}
