//! Removing the native locks of groups that have ended, whether by leaving or by dying.

use std::time::Duration;

use super::{Client, Goal, Status, Task};
use crate::time::Lease;
use crate::{Action, Exchange, Ledger, LockId, LockInfo, LockSpec, NativeState, Style};

/// Every client outwaits this, whatever lease it has itself.
const MAX_CLOSER_LEASE: Duration = Duration::from_secs(60);
/// Takes the shortest lease to that length.
const MAX_DOUBLINGS: u32 = 5;

impl Client {
    /// Notes that `group` may have left native locks behind.
    pub(super) fn suspect(&mut self, group: &LockId) {
        if !self.orphans.contains(group) {
            self.orphans.push(group.clone());
        }
    }

    pub(super) fn may_be_left_over(&self, record: &LockInfo) -> bool {
        let is_kept_here = record.keeper() == Some(self.ledger_id.as_str());
        is_kept_here && self.tenancy.as_ref() != Some(&record.id)
            || self.released.contains(&record.id)
    }

    /// Stock never removes a lock. One that lands after the turn was granted would keep it waiting, and
    /// the whole queue behind it.
    pub(super) fn begin_watch(&mut self, lock: usize) -> Action {
        let can_be_left_over = |spec: &LockSpec| spec.style != Style::Process;
        if self.request.goal == Goal::Turn
            && self.request.locks.get(lock).is_some_and(can_be_left_over)
        {
            return self.inspect(lock, None);
        }
        self.begin(Task::Renew)
    }

    pub(super) fn watch(&mut self, lock: usize, state: NativeState) -> Action {
        if let NativeState::Held(holder) = state
            && let Some(record) = holder.record.filter(|record| self.may_be_left_over(record))
        {
            self.suspect(&record.id);
        }
        self.begin(Task::Watch(lock + 1))
    }

    pub(super) fn claim_orphans(&self, ledger: &mut Ledger) {
        ledger.claim(&self.closer, &self.orphans, self.closer_lease());
    }

    /// Applies `change`, removes the dead and admits whoever is next. If that ends a group or a
    /// tenancy, this client becomes its closer in the same write.
    pub(super) fn advance(
        &mut self,
        ledger: &mut Ledger,
        change: impl FnOnce(&mut Self, &mut Ledger),
    ) {
        let live = [ledger.group_id().cloned(), ledger.tenancy().cloned()];
        let leaves_locks = |group| self.status == Status::Leaving && self.planted.contains(group);
        let may_be_locked = ledger.is_group_in_use() || ledger.group_id().is_some_and(leaves_locks);
        let guests = ledger.guests(self.store_now);
        change(self, ledger);
        ledger.expire(self.store_now);
        ledger.note_partings(guests, self.store_now);
        if may_be_locked {
            ledger.replace_idle_group(|| self.entropy.id());
        }
        for ended in live.iter().flatten().filter(|id| !ledger.is_live(id)) {
            self.suspect(ended);
        }
        ledger.pace(self.store_now, self.request.pause);
        ledger.admit(|| self.entropy.id());
        self.claim_orphans(ledger);
        ledger.note_use(self.store_now);
    }

    /// It starts short, since a dead closer blocks everyone, and doubles whenever the store has been
    /// too slow for it.
    fn closer_lease(&self) -> Lease {
        let length = self.request.lease.saturating_mul(1 << self.closer_misses);
        Lease::new(self.store_now, length.min(MAX_CLOSER_LEASE))
    }

    /// Keeps the orphans that `ledger` gives this client to close, and tells whether there are any.
    pub(super) fn adopt_claims(&mut self, ledger: &Ledger) -> bool {
        self.orphans.clear();
        for closing in ledger.closing.iter().filter(|closing| closing.closer == self.closer) {
            self.orphans.push(closing.group.clone());
            // The other half is for the release to arrive in.
            let half = closing.lease.assured() / 2;
            self.closer_until = self.asked_at.map_or(Duration::ZERO, |at| at + half);
        }
        !self.orphans.is_empty()
    }

    /// Frees the locks last to first, so that whoever gets the first finds the rest free.
    pub(super) fn sweep_below(&mut self, lock: usize) -> Action {
        match lock.checked_sub(1) {
            Some(lock) => self.begin(Task::Sweep(lock)),
            None => {
                self.planted.retain(|id| !self.orphans.contains(id));
                self.orphans.clear();
                match (self.ledger_task(), self.recall()) {
                    (Task::Leave, Some(memory)) => self.leave_from(memory),
                    (task, _) => self.begin(task),
                }
            }
        }
    }

    pub(super) fn begin_sweep(&mut self, lock: usize) -> Action {
        match self.style(lock) {
            Style::Process => self.exchange(lock, Exchange::tidy(Style::Process)),
            _ => self.inspect(lock, self.orphans.first().cloned()),
        }
    }

    pub(super) fn sweep(&mut self, lock: usize, state: NativeState) -> Action {
        self.check_as_closer(lock, &state);
        let NativeState::Held(holder) = state else { return self.sweep_below(lock) };
        if !holder.id().is_some_and(|id| self.orphans.contains(id)) {
            return self.sweep_below(lock);
        }
        if self.now >= self.closer_until {
            // Another closer may have taken over, and the store may ignore the release's condition.
            return self.claim_again();
        }
        self.exchange(lock, Exchange::release(self.style(lock), holder))
    }

    /// Goes back to the ledger for a longer lease as closer.
    pub(super) fn claim_again(&mut self) -> Action {
        self.closer_misses = (self.closer_misses + 1).min(MAX_DOUBLINGS);
        self.task = self.ledger_task();
        self.on_race()
    }

    fn ledger_task(&self) -> Task {
        match self.status {
            Status::Leaving => Task::Leave,
            Status::Holding => Task::Renew,
            _ => Task::Queue,
        }
    }
}
