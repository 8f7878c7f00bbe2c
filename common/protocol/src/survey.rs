//! A look at everything that holds or waits for a state, and what an id refers to in it.

use crate::{Holder, Ledger, LockId};

/// A state's native locks and ledger, read in that order.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Survey {
    /// The holder of each native lock.
    pub native: Vec<Option<Holder>>,
    /// `None` if there is none, or if it cannot be read.
    pub ledger: Option<Ledger>,
}

/// What a force-unlock frees.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Target {
    pub(crate) id: LockId,
    /// It is a group of this ledger, so its native locks fall to a closer.
    pub(crate) is_group: bool,
    pub(crate) in_ledger: bool,
    pub(crate) is_native: bool,
}

impl Target {
    /// The id that its record or entry carries.
    pub fn id(&self) -> &LockId {
        &self.id
    }

    /// Whether it holds a native lock.
    pub fn is_native(&self) -> bool {
        self.is_native
    }
}

impl Survey {
    /// What `id` names: a reader, a waiter, a writer, a whole group, or a lock of stock's.
    pub fn resolve(&self, id: &LockId) -> Option<Target> {
        let named = |holder: &&Holder| holder.id() == Some(id) || holder.alias.as_ref() == Some(id);
        let record = self.native.iter().flatten().find(named).and_then(|h| h.record.as_ref());
        let id = record.map_or(id, |record| &record.id);

        let is_group = self.ledger.as_ref().is_some_and(|ledger| {
            let marked = record.and_then(|record| record.ledger()) == Some(ledger.id.as_str());
            marked || ledger.group_id() == Some(id)
        });
        let in_ledger = is_group || self.ledger.as_ref().is_some_and(|l| l.entry(id).is_some());
        let is_native = record.is_some();
        (in_ledger || is_native).then(|| Target { id: id.clone(), is_group, in_ledger, is_native })
    }
}
