//! How a reader that is alone saves round trips. Each shortcut is a guess that a condition on the
//! next write puts to the test, and a wrong one leads back to the long way.

use std::time::Duration;

use super::{Awaiting, Client, Failure, Goal, Loss, Task};
use crate::{Action, Event, Exchange, Ledger, NativeState, Snapshot, StoreTime, Style, Version};

/// The longest that the store's clock is reckoned forward by the local one.
const MAX_MEMORY_AGE: Duration = Duration::from_secs(60);
/// With a shorter one, another closer could remove the lock unchecked while a lost reply is awaited.
const MIN_LEASE_TO_CLOSE_FIRST: Duration = Duration::from_secs(30);

#[derive(Clone, Debug, Default, PartialEq, Eq, Hash)]
pub(super) struct Shortcuts {
    pub(super) memory: Option<Box<Memory>>,
    /// Whether the ledger that is being written was revised from memory.
    pub(super) is_guessing: bool,
    /// The native locks below this index have yet to be checked, which their closer does.
    pub(super) unchecked: usize,
    /// Whether a native lock is tried without being read first.
    pub(super) expects_free: bool,
    pub(super) foreseen: Option<Box<(Action, Event)>>,
}

/// The latest ledger, which concerns nobody but this reader.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub(super) struct Memory {
    ledger: Ledger,
    version: Version,
    /// The store's clock showed this at some moment between the two local times.
    store_now: StoreTime,
    asked_at: Duration,
    known_at: Duration,
}

impl Client {
    /// A read that may be sent beside the current action, as it is likely to be the next.
    pub fn preview(&self) -> Option<Action> {
        let Awaiting::LedgerWrite(ledger) = &self.awaiting else { return None };
        match self.task {
            _ if self.shortcuts.foreseen.is_some() => None,
            Task::Queue if self.state_is_new.is_none() && self.is_alone_in(ledger) => {
                Some(Action::ProbeState)
            }
            Task::Leave if self.shortcuts.is_guessing => {
                let lock = self.shortcuts.unchecked.checked_sub(1)?;
                let op = Exchange::inspect(self.style(lock), self.group.as_ref()).op().clone();
                Some(Action::Native { lock, op })
            }
            _ => None,
        }
    }

    /// Takes the answer to the [`preview`](Self::preview), before that to the current action.
    pub fn foresee(&mut self, event: Event) {
        // A closer may rely on having seen its lock, but not on having missed it: a member that was
        // forced out can still create one before the group is closed.
        let counts = |read: &Action| match (read, &event) {
            (Action::Native { lock, .. }, Event::Native(state)) => {
                self.is_same_acquisition(*lock, state)
            }
            _ => true,
        };
        if let Some(read) = self.preview().filter(counts) {
            self.shortcuts.foreseen = Some(Box::new((read, event)));
        }
    }

    /// Whether this is a reader that holds or closes, and has nobody else to consider.
    pub(super) fn is_alone_in(&self, ledger: &Ledger) -> bool {
        self.request.goal == Goal::Read
            && self.visit.is_none()
            && self.request.locks.iter().all(|lock| lock.style != Style::Process)
            && ledger.queue.is_empty()
            && ledger.holders().chain(&ledger.tenant).all(|entry| entry.id == self.id)
            && ledger.closing.iter().all(|closing| closing.closer == self.closer)
    }

    pub(super) fn remember(&mut self, ledger: &Ledger, version: Option<Version>) {
        let known = version.zip(self.asked_at).filter(|_| self.is_alone_in(ledger));
        self.shortcuts.memory = known.map(|(version, asked_at)| {
            let (ledger, store_now, known_at) = (ledger.clone(), self.store_now, self.now);
            Box::new(Memory { ledger, version, store_now, asked_at, known_at })
        });
    }

    /// Closes the group first, and checks the native locks as it comes to remove them. Nobody else
    /// may remove them by then, so that shows as much as a check beforehand.
    pub(super) fn close_before_checking(&mut self) -> Option<Action> {
        let memory = self.recall().filter(|_| self.request.lease >= MIN_LEASE_TO_CLOSE_FIRST)?;
        let group = self.group.clone()?;
        self.shortcuts.unchecked = self.acquisitions.len();
        self.suspect(&group);
        Some(self.leave_from(memory))
    }

    pub(super) fn recall(&mut self) -> Option<Memory> {
        let is_fresh = |memory: &Memory| self.now.saturating_sub(memory.known_at) <= MAX_MEMORY_AGE;
        self.shortcuts.memory.take().map(|memory| *memory).filter(is_fresh)
    }

    /// The reckoned time is never ahead of the store's, so a closer's lease ends no later than others think.
    pub(super) fn leave_from(&mut self, memory: Memory) -> Action {
        let age = self.now.saturating_sub(memory.known_at);
        (self.task, self.asked_at) = (Task::Leave, Some(memory.asked_at + age));
        self.shortcuts.is_guessing = true;
        self.on_ledger(Snapshot {
            stored: Some((Box::new(memory.ledger), memory.version)),
            now: StoreTime::from_unix(memory.store_now.unix() + age),
        })
    }

    /// For a write from memory that is not known to have landed: sets the task to the long way.
    pub(super) fn abandon_guess(&mut self) {
        if std::mem::take(&mut self.shortcuts.unchecked) > 0 {
            (self.task, self.must_be_listed) = (Task::Check(0), true);
        }
    }

    /// Only the first look at a lock counts: after that, this client may have removed it.
    pub(super) fn check_as_closer(&mut self, lock: usize, state: &NativeState) {
        if lock < self.shortcuts.unchecked {
            self.shortcuts.unchecked = lock;
            if !self.is_same_acquisition(lock, state) {
                self.failure.get_or_insert(Failure::Lost(Loss::Broken(lock)));
            }
        }
    }
}
