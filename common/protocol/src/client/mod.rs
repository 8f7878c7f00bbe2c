//! One client's way from arriving to leaving.
//!
//! The way is a series of [`Task`]s. A task that fails or loses a race starts again from a fresh
//! read, so a write whose outcome is unknown needs no other treatment: the read shows whether it
//! landed.

mod acquire;
mod close;
mod errand;
mod essence;
mod hold;
mod leave;
mod pacing;
mod request;
mod retry;
mod shortcut;
mod visit;

use std::sync::Arc;
use std::time::Duration;

pub use self::errand::{Answer, Ask, Errand, Refusal, Rival};
use self::pacing::Pacing;
pub use self::request::{Blocker, Failure, Goal, Loss, Request, Status};
use self::shortcut::Shortcuts;
use self::visit::Visit;
use crate::id::Entropy;
use crate::time::Lease;
use crate::{
    Action, Event, Exchange, Finding, Ledger, LockId, LockInfo, Progress, Snapshot, StoreTime,
    Style, Version, Written,
};

/// A unit of work that can be started again. An index is into [`Request::locks`].
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
enum Task {
    /// For guests that are leaving: read a native lock.
    Gather(usize),
    /// For guests that are leaving: find out whether there is still no state.
    GatherAbsent,
    /// Join the queue, or look whether the turn has come.
    Queue,
    /// Find out whether there is a state to lock.
    Probe,
    /// Create a state, so that there is an object to lease.
    Seed,
    /// Make sure that a native lock is held, or free, as the goal requires.
    Secure(usize),
    /// Before renewing a turn, look for a native lock that is left over.
    Watch(usize),
    /// Extend the lease while holding.
    Renew,
    /// Confirm that a native lock is still the same acquisition.
    Check(usize),
    /// Confirm that there is still no state.
    CheckAbsent,
    /// Free a native lock that belongs to this client alone.
    Release(usize),
    /// Take this client's entry and claims out of the ledger.
    Leave,
    /// As closer, free a native lock of a group that has ended.
    Sweep(usize),
}

/// The answer that the client expects next.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
enum Awaiting {
    Timer,
    LedgerRead,
    LedgerWrite(Box<Ledger>),
    State,
    Native(usize, Exchange),
    Nothing,
}

/// The protocol, from one client's side.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Client {
    request: Arc<Request>,
    entropy: Entropy,
    pacing: Pacing,
    shortcuts: Shortcuts,
    /// The id of the entry, and of a writer's native locks. A force-unlock borrows its target's.
    id: LockId,
    /// The id under which this client closes groups. Never borrowed.
    closer: LockId,
    /// For a force-unlock of Terraform's lock: the turn under which it was taken.
    turn: Option<LockId>,
    /// For a turn that is ending: the native lock that its program has left behind.
    abandoned: Option<LockId>,
    /// Set if this client acts for a server's guests.
    visit: Option<Box<Visit>>,

    task: Task,
    awaiting: Awaiting,
    status: Status,
    failure: Option<Failure>,

    /// The local time of the current event.
    now: Duration,
    /// The local time of asking for the latest ledger, unless the process has stood still since.
    asked_at: Option<Duration>,
    /// From the latest ledger: the store's clock, the ledger's id, and the writers that have finished.
    store_now: StoreTime,
    ledger_id: LockId,
    released: Vec<LockId>,
    /// From the latest ledger: the id in the tenant's native locks.
    tenancy: Option<LockId>,
    /// A tenancy whose native locks this client has found to be gone.
    ousted: Option<LockId>,
    /// The entry's lease, as last seen in the ledger.
    lease: Option<Lease>,
    /// The group that this reader was last seen in.
    group: Option<LockId>,
    /// Whether the ledger may hold something of this client's, or needs to hear that it leaves.
    entered: bool,
    /// Whether a ledger write may yet land, so that only another write makes its outcome certain.
    ledger_in_doubt: bool,
    /// The version of the latest ledger. A write over an earlier one can no longer land.
    ledger_version: Option<Version>,
    /// Whether the next ledger must still list this reader for its hold to count.
    must_be_listed: bool,

    state_is_new: Option<bool>,
    /// The record of each native lock when the hold began.
    acquisitions: Vec<LockInfo>,
    /// Whether this client may hold a native lock that only it can release. Releasing does not clear
    /// this, because a request to take the lock may land late or twice.
    owns_native: bool,
    /// Whether it has asked to release such a lock.
    has_released: bool,
    /// The ids under which this client has asked for a native lock that could outlast it: a writer's
    /// own, or a reader's groups.
    planted: Vec<LockId>,
    /// Makes each of this client's records differ from the last.
    stamp: u32,

    /// Groups and writers whose native locks may be left over.
    orphans: Vec<LockId>,
    /// The local time up to which this client may begin to release a lock of `orphans`.
    closer_until: Duration,
    /// How often that time has passed before the lock could be removed.
    closer_misses: u32,
}

impl Client {
    /// Starts to wait for a lock. `seed` must be random: every id derives from it.
    pub fn acquire(request: Request, seed: u128) -> (Self, Action) {
        let mut client = Self::new(request, seed);
        let action = client.begin(Task::Queue);
        (client, action)
    }

    fn new(request: Request, seed: u128) -> Self {
        let mut entropy = Entropy::new(seed);
        let (id, stamp) = (entropy.id(), entropy.below(1_000_000));
        Self {
            pacing: Pacing::new(&request),
            request: Arc::new(request),
            shortcuts: Shortcuts::default(),
            entropy,
            closer: id.clone(),
            turn: None,
            abandoned: None,
            visit: None,
            id,
            task: Task::Queue,
            awaiting: Awaiting::Nothing,
            status: Status::Arriving,
            failure: None,
            now: Duration::ZERO,
            asked_at: None,
            store_now: StoreTime::default(),
            ledger_id: LockId::default(),
            released: Vec::new(),
            tenancy: None,
            ousted: None,
            lease: None,
            group: None,
            entered: false,
            ledger_in_doubt: false,
            ledger_version: None,
            must_be_listed: false,
            state_is_new: None,
            acquisitions: Vec::new(),
            owns_native: false,
            has_released: false,
            planted: Vec::new(),
            stamp,
            orphans: Vec::new(),
            closer_until: Duration::ZERO,
            closer_misses: 0,
        }
    }

    /// The id of this client's entry, and of a writer's native locks.
    pub fn id(&self) -> &LockId {
        &self.id
    }

    /// Where the client stands.
    pub fn status(&self) -> &Status {
        &self.status
    }

    /// What [`Action::Done`] will report, as soon as that is known to be a failure.
    pub fn failure(&self) -> Option<&Failure> {
        self.failure.as_ref()
    }

    /// Whether this is a reader that found no state, and so holds no native lock: stock must be
    /// able to take that lock to create the state.
    pub fn is_bare(&self) -> bool {
        self.request.goal == Goal::Read && self.state_is_new == Some(true)
    }

    /// For a client that holds: the id in its native locks, unless it has taken none.
    pub fn held_id(&self) -> Option<&LockId> {
        (self.request.goal != Goal::Turn && !self.is_bare()).then(|| self.native_id())
    }

    /// Like [`step`](Self::step), for when the process has stood still since the last step.
    ///
    /// `now` may not have counted that time, so a closer's right cannot be trusted. Or it may have,
    /// and then the store is not to blame for it.
    pub fn resume(&mut self, now: Duration, event: Event) -> Action {
        (self.now, self.asked_at, self.closer_until) = (now, None, Duration::ZERO);
        self.shortcuts.memory = None;
        self.pacing.resume(now);
        self.step(now, event)
    }

    /// Takes the answer to the last action. `now` is the monotonic time since the client was made.
    pub fn step(&mut self, now: Duration, event: Event) -> Action {
        let foreseen = self.shortcuts.foreseen.take();
        let action = self.react(now, event);
        match foreseen.map(|foreseen| *foreseen) {
            Some((read, answer)) if read == action => self.react(now, answer),
            _ => action,
        }
    }

    fn react(&mut self, now: Duration, event: Event) -> Action {
        let sent_at = std::mem::replace(&mut self.now, now);
        let was_guessing = std::mem::take(&mut self.shortcuts.is_guessing);
        if was_guessing && !matches!(event, Event::Written(Written::Applied(_))) {
            self.abandon_guess();
        }
        // Leaving takes only a few writes, so each one that lands is progress.
        if self.status == Status::Leaving && matches!(event, Event::Written(Written::Applied(_))) {
            self.pacing.store_works();
        }
        match (std::mem::replace(&mut self.awaiting, Awaiting::Nothing), event) {
            (Awaiting::Nothing, _) => self.finish(),
            (Awaiting::Timer, Event::Leave(how)) if self.status != Status::Leaving => {
                self.on_leave(how)
            }
            (Awaiting::Timer, _) => self.begin(self.task),
            (awaiting, Event::Failed { transient }) => {
                self.on_failure(&awaiting, transient, sent_at)
            }
            (Awaiting::LedgerRead, Event::Ledger(snapshot)) => self.on_ledger(snapshot),
            (Awaiting::LedgerWrite(ledger), Event::Written(Written::Applied(version))) => {
                self.ledger_in_doubt = false;
                self.pacing.won_race();
                self.on_settled(&ledger, Some(version))
            }
            (Awaiting::LedgerWrite(_), Event::Written(Written::Rejected)) => {
                self.pacing.was_rejected(now);
                if was_guessing { self.begin(self.task) } else { self.on_race() }
            }
            (Awaiting::State, Event::Probed { is_new }) => match self.task {
                Task::CheckAbsent => self.after_check((!is_new).then_some(Loss::StateCreated)),
                Task::GatherAbsent => self.gather_absent(is_new),
                _ => self.after_probe(is_new),
            },
            (Awaiting::State, Event::Written(_)) => self.after_probe(false),
            (Awaiting::Native(..), Event::InFlight) => self.on_release_in_flight(),
            (Awaiting::Native(lock, exchange), event) => match exchange.advance(event) {
                Progress::Next(exchange) => self.exchange(lock, exchange),
                Progress::Found(finding) => self.on_finding(lock, finding),
            },
            (awaiting, _) => self.on_failure(&awaiting, false, sent_at),
        }
    }

    fn begin(&mut self, task: Task) -> Action {
        self.task = task;
        match task {
            Task::Queue | Task::Renew | Task::Leave => {
                self.asked_at = Some(self.now);
                self.expect(Awaiting::LedgerRead, Action::ReadLedger)
            }
            Task::Probe | Task::CheckAbsent | Task::GatherAbsent => {
                self.expect(Awaiting::State, Action::ProbeState)
            }
            Task::Seed => self.expect(Awaiting::State, Action::CreateState),
            Task::Gather(lock) => self.inspect(lock, None),
            Task::Secure(lock) => self.begin_secure(lock),
            Task::Watch(lock) => self.begin_watch(lock),
            Task::Check(lock) => self.inspect(lock, Some(self.native_id().clone())),
            Task::Release(lock) => self.inspect(lock, Some(self.id.clone())),
            Task::Sweep(lock) => self.begin_sweep(lock),
        }
    }

    /// Revises the ledger for the current task, and writes it if that changed anything.
    fn on_ledger(&mut self, snapshot: Snapshot) -> Action {
        let (stored, over) = snapshot.stored.unzip();
        let stored = stored.unwrap_or_else(|| Box::new(Ledger::new(self.entropy.id())));
        self.shortcuts.memory = None;
        self.store_now = snapshot.now;
        self.ledger_id = stored.id.clone();
        self.ledger_in_doubt &= self.ledger_version == over;
        self.pacing.read_ledger(self.ledger_version == over);
        self.ledger_version.clone_from(&over);
        if let Some(visit) = &self.visit {
            self.lease = visit.lease(&stored);
        }

        let mut ledger = stored.clone();
        ledger.stretch(self.crowded_lease(&stored));
        self.ousted.iter().for_each(|tenancy| ledger.oust(tenancy, snapshot.now));
        let verdict = match self.task {
            Task::Queue if self.visit.is_some() => {
                self.revise_to_serve(&mut ledger);
                Ok(())
            }
            Task::Queue => self.revise_to_queue(&mut ledger),
            Task::Renew => self.revise_to_renew(&mut ledger),
            _ => self.revise_to_leave(&mut ledger),
        };
        if let Err(failure) = verdict {
            return self.give_up(failure);
        }
        ledger.stretch(self.crowded_lease(&ledger));
        if ledger == stored && !self.ledger_in_doubt && !self.shortcuts.is_guessing {
            return self.on_settled(&ledger, over);
        }
        ledger.nonce = self.entropy.id();
        self.entered = true;
        self.expect(Awaiting::LedgerWrite(ledger.clone()), Action::WriteLedger { ledger, over })
    }

    /// Goes on from a ledger that is known to have been stored.
    fn on_settled(&mut self, ledger: &Ledger, version: Option<Version>) -> Action {
        self.remember(ledger, version);
        self.lease = ledger.entry(&self.id).map(|entry| entry.lease);
        if self.request.goal == Goal::Read && ledger.holders().any(|entry| entry.id == self.id) {
            self.group = ledger.group_id().cloned();
        }
        self.released = ledger.released().cloned().collect();
        self.tenancy = ledger.tenancy().cloned();
        self.note_answers(ledger);
        let is_closer = self.adopt_claims(ledger);
        match self.task {
            _ if is_closer => self.sweep_below(self.request.locks.len()),
            Task::Renew => self.hold(),
            Task::Queue if self.visit.is_some() => self.after_serve(ledger),
            Task::Queue => self.after_queue(ledger),
            // That closer may have looked before this client's lock landed.
            _ if ledger.closing.iter().any(|other| self.planted.contains(&other.group)) => {
                self.on_race()
            }
            _ => self.finish(),
        }
    }

    fn on_finding(&mut self, lock: usize, finding: Finding) -> Action {
        match (self.task, finding) {
            (_, Finding::Raced) if matches!(self.task, Task::Secure(_)) => self.after_refusal(lock),
            (_, Finding::Raced) => self.on_race(),
            (_, Finding::Taken(record)) => self.secured(lock, Some(*record)),
            (Task::Secure(_), Finding::Seen(state)) => self.secure(lock, state),
            (Task::Gather(_), Finding::Seen(state)) => self.gather(lock, state),
            (Task::Watch(_), Finding::Seen(state)) => self.watch(lock, state),
            (Task::Check(_), Finding::Seen(state)) => self.check(lock, &state),
            (Task::Release(_), Finding::Seen(state)) => self.release(lock, state),
            (_, Finding::Seen(state)) => self.sweep(lock, state),
            (Task::Release(_), Finding::Released) => self.release_below(lock),
            (_, Finding::Released) => self.sweep_below(lock),
        }
    }

    /// The id that this client's native locks carry.
    fn native_id(&self) -> &LockId {
        self.group.as_ref().unwrap_or(&self.id)
    }

    fn style(&self, lock: usize) -> Style {
        self.request.locks[lock].style
    }

    fn inspect(&mut self, lock: usize, likely: Option<LockId>) -> Action {
        self.exchange(lock, Exchange::inspect(self.style(lock), likely.as_ref()))
    }

    fn exchange(&mut self, lock: usize, exchange: Exchange) -> Action {
        let op = exchange.op().clone();
        self.expect(Awaiting::Native(lock, exchange), Action::Native { lock, op })
    }

    fn sleep(&mut self, duration: Duration, then: Task) -> Action {
        self.task = then;
        self.expect(Awaiting::Timer, Action::Sleep(duration))
    }

    fn expect(&mut self, awaiting: Awaiting, action: Action) -> Action {
        self.pacing.count(&action);
        self.awaiting = awaiting;
        action
    }

    fn finish(&mut self) -> Action {
        if self.shortcuts.unchecked > 0 {
            self.failure.get_or_insert(Failure::Lost(Loss::Expired));
        }
        Action::Done(self.failure.clone().map_or(Ok(()), Err))
    }
}
