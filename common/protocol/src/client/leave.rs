//! The check on leaving, and giving back whatever a client has.

use super::{Client, Failure, Goal, Loss, Request, Status, Task};
use crate::{Action, Departure, Exchange, Ledger, NativeState, Style, Target};

impl Client {
    /// Starts a force-unlock, which leaves on behalf of `target`.
    pub fn evict(request: Request, seed: u128, target: Target) -> (Self, Action) {
        let mut client = Self::new(Request { goal: Goal::Write, ..request }, seed);
        client.entered = target.in_ledger;
        client.owns_native = target.is_native && !target.is_group;
        client.group = target.is_group.then(|| target.id.clone());
        client.turn = target.turn;
        client.id = target.id;
        let action = client.depart();
        (client, action)
    }

    pub(super) fn on_leave(&mut self, how: Departure) -> Action {
        if self.status != Status::Holding {
            return self.give_up(Failure::Interrupted);
        }
        if how == Departure::Lasting {
            self.owns_native = false;
            self.planted.clear();
        }
        if let Departure::Abandoned(lock) = &how {
            self.abandoned = Some(lock.clone());
        }
        if how != Departure::Checked {
            return self.depart();
        }
        self.start_leaving();
        self.must_be_listed = self.request.goal == Goal::Read;
        if self.is_bare() {
            return self.begin(Task::CheckAbsent);
        }
        self.close_before_checking().unwrap_or_else(|| self.check_from(0))
    }

    fn check_from(&mut self, lock: usize) -> Action {
        if lock < self.acquisitions.len() { self.begin(Task::Check(lock)) } else { self.depart() }
    }

    pub(super) fn check(&mut self, lock: usize, state: &NativeState) -> Action {
        match self.is_same_acquisition(lock, state) {
            true => self.check_from(lock + 1),
            false => self.after_check(Some(Loss::Broken(lock))),
        }
    }

    /// The same acquisition at both ends of a hold proves that no writer came between.
    pub(super) fn is_same_acquisition(&self, lock: usize, state: &NativeState) -> bool {
        let NativeState::Held(holder) = state else { return false };
        holder.record.as_ref() == self.acquisitions.get(lock)
    }

    pub(super) fn after_check(&mut self, loss: Option<Loss>) -> Action {
        match loss {
            Some(loss) => self.give_up(Failure::Lost(loss)),
            None => self.depart(),
        }
    }

    /// Records the failure, unless an earlier one explains it, and gives everything back.
    pub(super) fn give_up(&mut self, failure: Failure) -> Action {
        self.failure.get_or_insert(failure);
        self.depart()
    }

    /// Gives up on the current task, and still gives back as much as possible.
    pub(super) fn abandon_task(&mut self, failure: Failure) -> Action {
        let was_leaving = self.status == Status::Leaving;
        self.failure.get_or_insert(failure);
        self.pacing.start_cleanup(self.now);
        match self.task {
            Task::Release(lock) if was_leaving => self.release_below(lock),
            Task::Sweep(lock) if was_leaving => self.sweep_below(lock),
            Task::Leave => self.finish(),
            _ => self.depart(),
        }
    }

    fn start_leaving(&mut self) {
        if self.status != Status::Leaving {
            self.status = Status::Leaving;
            self.pacing.start_leaving(self.now);
        }
    }

    pub(super) fn depart(&mut self) -> Action {
        self.start_leaving();
        if let Some(group) = self.group.clone() {
            self.suspect(&group);
        }
        self.release_below(if self.owns_native { self.request.locks.len() } else { 0 })
    }

    /// Frees this client's own native locks, before the ledger lets anybody else try for them.
    pub(super) fn release_below(&mut self, lock: usize) -> Action {
        if let Some(lock) = lock.checked_sub(1) {
            return self.begin(Task::Release(lock));
        }
        match self.status {
            Status::Leaving if self.entered => self.begin(Task::Leave),
            Status::Leaving => self.finish(),
            _ => self.wait(),
        }
    }

    pub(super) fn release(&mut self, lock: usize, state: NativeState) -> Action {
        let style = self.style(lock);
        match state {
            // Releasing a process lock drops this client's share, whoever is described.
            NativeState::Held(holder)
                if style == Style::Process || holder.id() == Some(&self.id) =>
            {
                self.has_released = true;
                self.exchange(lock, Exchange::release(style, holder))
            }
            _ => self.release_below(lock),
        }
    }

    pub(super) fn revise_to_leave(&mut self, ledger: &mut Ledger) -> Result<(), Failure> {
        // Only the first look counts: after that, this client's own write may have removed it. So may
        // a write from memory, which has then made it the closer.
        let is_listed = ledger.entry(&self.id).is_some()
            || ledger.closing.iter().any(|closing| closing.closer == self.closer);
        if std::mem::take(&mut self.must_be_listed) && !is_listed {
            // This is also the reason for a broken native lock, if there was one.
            self.failure = Some(Failure::Lost(self.eviction()));
        }
        for id in self.planted.clone() {
            match self.request.goal == Goal::Read || self.visit.is_some() {
                true => self.suspect(&id),
                false => ledger.note_released(&id, self.store_now),
            }
        }
        if let Some(lock) = &self.abandoned {
            ledger.abandon(&self.id, lock, self.store_now);
        }
        let ids = [Some(self.id.clone()), self.turn.clone()];
        self.advance(ledger, |client, ledger| {
            ids.iter().flatten().for_each(|id| ledger.remove(id));
            client.conclude_visit(ledger);
        });
        Ok(())
    }
}
