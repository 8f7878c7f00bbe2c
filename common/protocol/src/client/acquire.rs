//! Waiting for a turn in the ledger, then securing the native locks.

use std::time::Duration;

use super::{Blocker, Client, Failure, Goal, Request, Status, Task};
use crate::time::Lease;
use crate::{
    Action, Entry, Exchange, Holder, Ledger, LockId, LockInfo, Mode, NativeState, Style, Version,
};

/// Keeps one client's text from crowding others out of the ledger.
const MAX_TEXT_CHARS: usize = 200;

impl Client {
    pub(super) fn revise_to_queue(&mut self, ledger: &mut Ledger) -> Result<(), Failure> {
        let now = self.store_now;
        let lease = self.fresh_lease(ledger);
        let listed = ledger.entry(&self.id).map(|entry| entry.lease);
        match listed {
            Some(old) if now.since(old.renewed) < old.renewal_interval() && !old.expired(now) => {}
            Some(_) => ledger.renew(&self.id, lease),
            None if self.lease.is_some_and(|old| !old.expired(now)) => {
                return Err(Failure::Dismissed);
            }
            // A waiter that slept through its lease starts again at the back.
            None => {
                let Request { goal, who, operation, reason, .. } = &*self.request;
                ledger.queue.push(self.new_entry(goal.mode(), [who, operation, reason], lease));
            }
        }
        self.advance(ledger, |_, _| {});

        if listed.is_some() {
            return Ok(());
        }
        match self.queue_blocker(ledger) {
            // Joining only to leave at once would turn away those who arrive meanwhile.
            Some(blocker) if self.remaining(&blocker).is_zero() => Err(Failure::Locked(blocker)),
            _ if ledger.is_overfull() => Err(Failure::Full),
            _ => Ok(()),
        }
    }

    /// `description` is who, operation and reason.
    pub(super) fn new_entry(&self, mode: Mode, description: [&str; 3], lease: Lease) -> Entry {
        let [who, operation, reason] =
            description.map(|text| text.chars().take(MAX_TEXT_CHARS).collect());
        let shared_locks = self.request.locks.iter().filter(|_| mode == Mode::Shared);
        Entry {
            id: self.id.clone(),
            mode,
            who,
            operation,
            reason,
            since: self.store_now,
            lease,
            locks: shared_locks.map(|lock| lock.mechanism.to_owned()).collect(),
            started: false,
            guest: None,
        }
    }

    fn queue_blocker(&self, ledger: &Ledger) -> Option<Blocker> {
        let place = ledger.place(&self.id)?;
        Some(Blocker::Queue {
            holders: ledger.holders().cloned().collect(),
            ahead: ledger.queue[..place].to_vec(),
            paused: ledger.waits_only_for_pause(place),
            has_other_locks: ledger.has_other_locks(place),
            now: self.store_now,
        })
    }

    pub(super) fn after_queue(&mut self, ledger: &Ledger) -> Action {
        let blocker = self.queue_blocker(ledger);
        self.pacing.note_poll(blocker.as_ref().is_some_and(Blocker::is_pause), self.now);
        self.pacing.leads = ledger.holders().next().is_some_and(|first| first.id == self.id);
        if let Some(blocker) = blocker {
            return self.blocked_by(blocker);
        }
        if !ledger.closing.is_empty() {
            return self.on_race();
        }
        self.shortcuts.expects_free = self.planted.is_empty() && self.is_alone_in(ledger);
        self.start_securing()
    }

    pub(super) fn start_securing(&mut self) -> Action {
        let has_lease = self.request.locks.iter().any(|lock| lock.style == Style::Lease);
        let needs_state = match self.request.goal {
            Goal::Read => true,
            Goal::Write => has_lease,
            Goal::Turn => false,
        };
        if needs_state && self.state_is_new != Some(false) {
            return self.begin(Task::Probe);
        }
        self.secure_all()
    }

    pub(super) fn after_probe(&mut self, is_new: bool) -> Action {
        self.state_is_new = Some(is_new);
        if is_new && self.request.goal == Goal::Write {
            // Stock cannot open a leased empty object, not even to force-unlock it.
            return self.begin(Task::Seed);
        }
        self.secure_all()
    }

    fn secure_all(&mut self) -> Action {
        self.acquisitions.clear();
        self.secure_from(0)
    }

    fn secure_from(&mut self, lock: usize) -> Action {
        if lock < self.request.locks.len() {
            return self.begin(Task::Secure(lock));
        }
        self.ousted = self.tenancy.take();
        if self.visit.is_some() {
            return self.after_securing_for_guests();
        }
        self.status = Status::Holding;
        if self.request.goal == Goal::Turn {
            // The grant does not wait for the write that records it.
            self.pacing.made_progress();
            return self.sleep(Duration::ZERO, Task::Renew);
        }
        self.hold()
    }

    fn takes_native(&self) -> bool {
        self.request.goal != Goal::Turn && !self.is_bare()
    }

    fn tries_before_reading(&self, lock: usize) -> bool {
        match self.style(lock) {
            // A share is needed even if the group has others.
            Style::Process => true,
            Style::Record => self.shortcuts.expects_free,
            Style::Lease => false,
        }
    }

    pub(super) fn begin_secure(&mut self, lock: usize) -> Action {
        if self.takes_native() && self.tries_before_reading(lock) {
            return self.take(lock, None);
        }
        self.inspect(lock, None)
    }

    /// If the lock was tried before it was read, its holder is still to be found.
    pub(super) fn after_refusal(&mut self, lock: usize) -> Action {
        let is_unread = self.tries_before_reading(lock);
        self.shortcuts.expects_free = false;
        if is_unread { self.inspect(lock, None) } else { self.on_race() }
    }

    pub(super) fn secure(&mut self, lock: usize, state: NativeState) -> Action {
        match (state, self.style(lock)) {
            (NativeState::Held(holder), _) => self.meet(lock, holder),
            _ if !self.takes_native() => self.secured(lock, None),
            // Members that replaced each other's record could spoil each other's lease for ever. Any
            // writer replaces it, so it still stands for an acquisition that none has come between.
            (NativeState::Announced(record, version), _)
                if record.is_shared() && record.id == *self.native_id() =>
            {
                self.plant(&record.id);
                self.exchange(lock, Exchange::lease(record, version))
            }
            (NativeState::Announced(_, version), _) => self.take(lock, Some(version)),
            (NativeState::Free(_), Style::Process) => self.on_race(),
            (NativeState::Free(None), Style::Lease) => {
                self.state_is_new = None;
                self.on_race()
            }
            (NativeState::Free(version), _) => self.take(lock, version),
        }
    }

    fn meet(&mut self, lock: usize, holder: Box<Holder>) -> Action {
        let by_process = self.style(lock) == Style::Process;
        match &holder.record {
            Some(record) if record.id == *self.native_id() => {
                if by_process && self.takes_native() {
                    return self.on_race();
                }
                if self.has_released {
                    // It may be a record that was given back, and a copy of that release may yet land.
                    return self.release_below(self.request.locks.len());
                }
                self.secured(lock, holder.record)
            }
            // Only a ledger that is read after the lock can show that its group has ended.
            Some(record) if !by_process && self.may_be_left_over(record) => {
                self.suspect(&record.id);
                self.on_race()
            }
            _ => self.blocked_by(Blocker::Native { lock, holder, now: self.store_now }),
        }
    }

    fn take(&mut self, lock: usize, over: Option<Version>) -> Action {
        // Where a version follows from the content, a late release of the last record must not match.
        self.stamp = (self.stamp + 1) % 1_000_000;
        let request = &self.request;
        let record = LockInfo {
            id: self.native_id().clone(),
            operation: request.operation.clone(),
            info: String::new(),
            who: request.who.clone(),
            version: request.version.clone(),
            created: LockInfo::created_after(self.store_now, self.stamp),
            path: request.path.clone(),
        };
        let record = match request.goal {
            Goal::Read => {
                record.for_group(&self.ledger_id, &request.ledger_table, &self.entropy.id())
            }
            _ if self.visit.is_some() => {
                record.for_writer(&request.reason).for_guest(&self.ledger_id, &self.entropy.id())
            }
            _ => record.for_writer(&request.reason),
        };
        // A member never undoes what it took for its group: another member may rely on it. Nor does
        // a visit, as the write that grants the lock may have landed unseen.
        let by_process = self.style(lock) == Style::Process;
        self.owns_native |= request.goal == Goal::Write && self.visit.is_none() || by_process;
        if !by_process {
            self.plant(&record.id);
        }
        self.exchange(lock, Exchange::take(self.style(lock), record, over))
    }

    fn plant(&mut self, id: &LockId) {
        self.entered = true;
        if !self.planted.contains(id) {
            self.planted.push(id.clone());
        }
    }

    pub(super) fn secured(&mut self, lock: usize, record: Option<LockInfo>) -> Action {
        self.acquisitions.extend(record);
        self.secure_from(lock + 1)
    }

    /// Nobody waits while holding a native lock of their own, so waits form no cycle.
    fn blocked_by(&mut self, blocker: Blocker) -> Action {
        self.status = Status::Waiting(blocker);
        if self.owns_native { self.release_below(self.request.locks.len()) } else { self.wait() }
    }

    pub(super) fn wait(&mut self) -> Action {
        let Status::Waiting(blocker) = &self.status else { return self.retry() };
        let remaining = self.remaining(blocker);
        if remaining.is_zero() {
            return self.give_up(Failure::Locked(blocker.clone()));
        }
        let pause = self.pacing.poll(blocker).min(remaining).min(self.renewal_interval());
        self.sleep(pause, Task::Queue)
    }

    /// A pause ends by itself, and is no reason to fail.
    fn remaining(&self, blocker: &Blocker) -> Duration {
        if blocker.is_pause() { Duration::MAX } else { self.pacing.until_timeout(self.now) }
    }
}
