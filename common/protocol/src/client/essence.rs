//! What a client's future depends on, so that a model checker can tell when it has met a client
//! before. The checker verifies this: clients with the same essence must have the same successors.

use std::time::Duration;

use super::{Awaiting, Blocker, Client, Failure, Goal, Status, Task};
use crate::id::Entropy;
use crate::{LockId, StoreTime};

impl Client {
    /// A copy without what only spells new ids, sizes sleeps, describes others, or will be replaced
    /// before it is read. Compare it, and never step it.
    #[doc(hidden)]
    #[must_use]
    pub fn essence(&self) -> Self {
        let mut client = Self { entropy: Entropy::new(0), stamp: 0, ..self.clone() };
        client.pacing.forget_rhythm();

        let anonymous = |blocker: &Blocker| {
            let (holders, ahead, has_other_locks, now) = Default::default();
            Blocker::Queue { holders, ahead, paused: blocker.is_pause(), has_other_locks, now }
        };
        if let Status::Waiting(blocker) = &self.status {
            let is_undoing = self.has_released || matches!(self.task, Task::Release(_));
            client.status =
                if is_undoing { Status::Waiting(anonymous(blocker)) } else { Status::Arriving };
        }
        if let Some(Failure::Locked(blocker)) = &mut client.failure {
            *blocker = anonymous(blocker);
        }
        if let Some(visit) = &mut client.visit {
            visit.forget_descriptions();
            client.lease = None;
        }

        let is_writing = matches!(self.awaiting, Awaiting::LedgerWrite(_));
        if !is_writing && !self.ledger_in_doubt && !self.pacing.suspects_throttling() {
            client.ledger_version = None;
        }
        if !is_writing && self.awaiting != Awaiting::LedgerRead {
            client.asked_at = None;
        }
        let is_securing = matches!(self.task, Task::Probe | Task::Seed | Task::Secure(_));
        client.shortcuts.expects_free &= is_securing;
        let will_recall = self.status == Status::Holding || matches!(self.task, Task::Sweep(_));
        if !is_securing && !will_recall {
            client.shortcuts.memory = None;
        }
        if !is_securing {
            client.store_now = StoreTime::default();
        }
        if !is_securing && (self.request.goal, &self.status) != (Goal::Turn, &Status::Holding) {
            client.ledger_id = LockId::default();
            client.released.clear();
            client.tenancy = None;
        }
        let will_check = self.status == Status::Holding
            || matches!(self.task, Task::Check(_))
            || self.shortcuts.unchecked > 0;
        let will_grant = self.visit.as_ref().is_some_and(|visit| visit.has_secured);
        if !will_check && !will_grant && !matches!(self.task, Task::Secure(_)) {
            client.acquisitions.clear();
        }
        client.has_released &= self.status != Status::Leaving;
        if !matches!(self.task, Task::Sweep(_)) {
            client.closer_until = Duration::ZERO;
        }
        if self.awaiting == Awaiting::Timer {
            client.now = Duration::ZERO;
        }
        client
    }
}
