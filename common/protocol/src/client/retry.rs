//! Starting a task again after a lost race or a failed request, or giving up on it.

use std::time::Duration;

use super::{Awaiting, Client, Failure, Status, Task};
use crate::Action;

impl Client {
    /// Losing a race is not being locked out, so the timeout does not apply.
    pub(super) fn on_race(&mut self) -> Action {
        self.pacing.store_works();
        if self.status != Status::Holding && self.pacing.is_out_of_patience(self.now) {
            return self.abandon_task(Failure::Contended);
        }
        self.retry()
    }

    pub(super) fn on_failure(
        &mut self,
        awaiting: &Awaiting,
        transient: bool,
        sent_at: Duration,
    ) -> Action {
        self.ledger_in_doubt |= transient && matches!(awaiting, Awaiting::LedgerWrite(_));
        let is_brief = self.pacing.record_failure(sent_at, self.now);
        let is_within_budget = self.status != Status::Leaving
            && self.pacing.is_failing_within(self.request.retry_budget, self.now);
        let worth_retrying = (is_brief || is_within_budget) && transient;
        // A holder has nothing to gain by giving up: the check on leaving tells what came of it.
        if worth_retrying || self.status == Status::Holding {
            return self.retry();
        }
        self.abandon_task(Failure::Store)
    }

    /// The lock must stay out of everyone's reach until the release has landed. Nobody else removes a
    /// writer's, and a closer keeps others away by renewing its claim.
    pub(super) fn on_release_in_flight(&mut self) -> Action {
        if matches!(self.task, Task::Sweep(_)) { self.claim_again() } else { self.on_race() }
    }

    pub(super) fn retry(&mut self) -> Action {
        // Going back to the ledger keeps the lease alive, however long the trouble lasts.
        let task = match self.task {
            Task::Probe | Task::Seed | Task::Secure(_) => Task::Queue,
            Task::Watch(_) | Task::Sweep(_) if self.status == Status::Holding => Task::Renew,
            task => task,
        };
        let pause = self.pacing.backoff(self.now, self.entropy.percent(), self.longest_backoff());
        self.sleep(pause, task)
    }
}
