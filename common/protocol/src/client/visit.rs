//! A server's *visit* to a state, on behalf of all the guests that are asking about it.
//!
//! A visit has no entry of its own and never waits for a holder. It does every errand in one write
//! to the ledger. If that admits some of its guests, it secures the native locks as they would, and
//! records the grant in a second write. Until then those locks protect nobody, so a visit that dies
//! leaves nothing that the next client cannot remove.

use std::collections::HashSet;
use std::sync::Arc;
use std::time::Duration;

use super::errand::{Answer, Ask, Errand, Refusal, Rival};
use super::{Blocker, Client, Failure, Goal, Request, Task};
use crate::ledger::{Guest, Parting};
use crate::survey::IMPLAUSIBLE_AGE;
use crate::time::Lease;
use crate::{Action, Entry, Ledger, LockId, LockInfo, Mode, NativeState};

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub(super) struct Visit {
    errands: Arc<[Errand]>,
    max_age: Duration,
    /// For each errand; `None` for as long as it depends on the native locks.
    answers: Vec<Option<Answer>>,
    /// For each errand, by the first ledger that was read: later ones show this visit's own work.
    has_asked_before: Vec<bool>,
    evidence: Evidence,
    /// The tenant, as last seen.
    tenant: Option<Entry>,
    has_settled: bool,
    has_secured: bool,
}

/// For the check on leaving. It is gathered before the ledger is read.
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash)]
struct Evidence {
    /// For each native lock.
    records: Vec<Option<LockInfo>>,
    state_is_new: bool,
}

impl Evidence {
    /// Whether this guest, which was granted the lock, has held it throughout.
    fn vouches_for(&self, guest: &Entry, ledger: &Ledger, lease_is_over: bool) -> bool {
        let records = self.records.iter().map(Option::as_ref);
        match (guest.mode, &ledger.group) {
            (Mode::Exclusive, _) => records.map(|r| Some(&r?.id)).all(|id| id == guest.attempt()),
            _ if lease_is_over => false,
            (_, Some(group)) if !group.acquisition.is_empty() => {
                records.map(|r| r?.acquisition()).eq(group.acquisition.iter().cloned().map(Some))
            }
            _ => self.state_is_new,
        }
    }
}

impl Errand {
    fn owns(&self, entry: &Entry) -> bool {
        let is_alike = match self.ask {
            Ask::Lock { mode, .. } => mode == entry.mode,
            Ask::Unlock => true,
        };
        entry.id == self.id && entry.user() == Some(&self.user) && is_alike
    }
}

impl Visit {
    fn asks_for(&self, entry: &Entry) -> bool {
        self.errands.iter().any(|errand| errand.ask != Ask::Unlock && errand.owns(entry))
    }
}

impl Client {
    /// Starts a visit. A reader's hold ends `max_age` after it is granted. The native locks must be
    /// of a style that outlasts the process.
    pub fn visit(
        request: Request,
        seed: u128,
        errands: Arc<[Errand]>,
        max_age: Duration,
    ) -> (Self, Action) {
        let mut client = Self::new(Request { timeout: Duration::ZERO, ..request }, seed);
        let unlocks = errands.iter().any(|errand| errand.ask == Ask::Unlock);
        client.visit = Some(Box::new(Visit {
            answers: vec![None; errands.len()],
            errands,
            max_age,
            has_asked_before: Vec::new(),
            evidence: Evidence::default(),
            tenant: None,
            has_settled: false,
            has_secured: false,
        }));
        let action = client.begin(if unlocks { Task::Gather(0) } else { Task::Queue });
        (client, action)
    }

    /// After a visit, the answer to each errand. Where there is none, the visit has failed.
    pub fn answers(&self) -> Vec<Option<Answer>> {
        let Some(visit) = &self.visit else { return Vec::new() };
        let otherwise = match &self.failure {
            None => Some(Answer::Again),
            Some(Failure::Locked(Blocker::Native { holder, now, .. })) => {
                let tenant = visit.tenant.clone().filter(|tenant| tenant.attempt() == holder.id());
                let rival = tenant.map_or_else(|| Rival::Outsider(*holder.clone()), Rival::Listed);
                Some(Answer::Refused(Box::new(Refusal { rival, place: 1, now: *now })))
            }
            Some(_) => None,
        };
        visit.answers.iter().map(|answer| answer.clone().or_else(|| otherwise.clone())).collect()
    }

    pub(super) fn gather(&mut self, lock: usize, state: NativeState) -> Action {
        let record = if let NativeState::Held(holder) = state { holder.record } else { None };
        self.visit.iter_mut().for_each(|visit| visit.evidence.records.push(record.clone()));
        let is_last = lock + 1 == self.request.locks.len();
        self.begin(if is_last { Task::GatherAbsent } else { Task::Gather(lock + 1) })
    }

    pub(super) fn gather_absent(&mut self, is_new: bool) -> Action {
        self.visit.iter_mut().for_each(|visit| visit.evidence.state_is_new = is_new);
        self.begin(Task::Queue)
    }

    /// Does each errand, in the order of their arrival.
    pub(super) fn revise_to_serve(&mut self, ledger: &mut Ledger) {
        let Some(mut visit) = self.visit.take() else { return };
        if visit.has_asked_before.is_empty() {
            let is_known =
                |e: &Errand| ledger.find(&e.id).is_some() || ledger.parting(&e.id).is_some();
            visit.has_asked_before = visit.errands.iter().map(is_known).collect();
        }
        // An earlier copy of an unlock may have died between the ledger and the native locks.
        for record in visit.evidence.records.iter().flatten().filter(|_| !visit.has_settled) {
            if self.may_be_left_over(record) {
                self.suspect(&record.id);
            }
        }
        self.advance(ledger, |client, ledger| {
            let mut newcomers = Vec::new();
            for (errand, has_asked_before) in visit.errands.iter().zip(&visit.has_asked_before) {
                match errand.ask {
                    Ask::Unlock => client.serve_unlock(errand, &visit.evidence, ledger),
                    _ => newcomers.extend(client.serve_lock(errand, *has_asked_before, ledger)),
                }
            }
            turn_away_the_surplus(newcomers, ledger, client);
        });
        // An attempt that has been superseded never counts again: a closer may be removing its lock.
        if let Some(writer) = ledger.writer.as_mut().filter(|writer| visit.asks_for(writer))
            && let Some(guest) = writer.guest.as_mut().filter(|_| !self.planted.contains(&self.id))
        {
            guest.attempt = Some(self.id.clone());
            self.claim_orphans(ledger);
        }
        self.visit = Some(visit);
    }

    /// Returns the id of a guest that has joined the queue.
    fn serve_lock(&self, errand: &Errand, is_repeat: bool, ledger: &mut Ledger) -> Option<LockId> {
        let Ask::Lock { mode, who, operation } = &errand.ask else { return None };
        let (id, now) = (&errand.id, self.store_now);
        let lease = Lease::new(now, Ask::patience(is_repeat) + self.request.write_interval);
        match (ledger.find(id), ledger.parting(id)) {
            (Some(entry), _) if errand.owns(entry) && !entry.is_holding_guest() => {
                ledger.renew(id, lease);
            }
            (None, None | Some(Parting::Lapsed)) if !ledger.is_live(id) => {
                let guest = Some(Guest { user: errand.user.clone(), holds: false, attempt: None });
                let entry = self.new_entry(*mode, [who, operation, ""], lease);
                ledger.forget_parting(id);
                ledger.queue.push(Entry { id: id.clone(), guest, ..entry });
                return Some(id.clone());
            }
            _ => {}
        }
        None
    }

    fn serve_unlock(&mut self, errand: &Errand, evidence: &Evidence, ledger: &mut Ledger) {
        let Some(entry) = ledger.find(&errand.id).filter(|entry| errand.owns(entry)) else {
            return;
        };
        let is_clean = !entry.is_holding_guest()
            || evidence.vouches_for(entry, ledger, entry.expired(self.store_now));
        if let Some(attempt) = entry.attempt() {
            self.suspect(attempt);
        }
        let how = if is_clean { Parting::Released } else { Parting::Lost };
        ledger.part(&errand.id, how, self.store_now);
    }

    /// Takes the answers from a ledger that is known to have been stored.
    pub(super) fn note_answers(&mut self, ledger: &Ledger) {
        let (now, task) = (self.store_now, self.task);
        let Some(visit) = &mut self.visit else { return };
        visit.has_settled = true;
        visit.tenant.clone_from(&ledger.tenant);
        let is_being_closed =
            |record: &LockInfo| ledger.closing.iter().any(|c| c.group == record.id);
        let is_closing = visit.evidence.records.iter().flatten().any(is_being_closed);
        for (errand, answer) in visit.errands.iter().zip(&mut visit.answers) {
            let entry = ledger.find(&errand.id);
            if task == Task::Queue {
                *answer = match errand.ask {
                    // Stock could not take the lock yet, and would not be told so.
                    Ask::Unlock if is_closing => None,
                    Ask::Unlock => Some(answer_unlock(errand, entry, ledger)),
                    Ask::Lock { .. } => answer_lock(errand, entry, ledger, now),
                };
            } else if visit.has_secured && answer.is_none() && errand.ask != Ask::Unlock {
                let granted = entry.filter(|entry| errand.owns(entry) && entry.is_holding_guest());
                *answer = granted.map(|entry| Answer::Granted { waited: now.since(entry.since) });
            }
        }
    }

    /// Goes on to the native locks as the first of its guests that has been admitted, if any has.
    pub(super) fn after_serve(&mut self, ledger: &Ledger) -> Action {
        let is_ours = |entry: &&Entry| {
            let counts = entry.mode == Mode::Shared || entry.attempt() == Some(&self.id);
            counts && self.visit.as_ref().is_some_and(|visit| visit.asks_for(entry))
        };
        let Some(guest) = ledger.holders().find(is_ours).filter(|_| ledger.closing.is_empty())
        else {
            self.group = None;
            self.entered = !self.planted.is_empty();
            return self.depart();
        };
        let request = Arc::make_mut(&mut self.request);
        request.goal = if guest.mode == Mode::Shared { Goal::Read } else { Goal::Write };
        request.who.clone_from(&guest.who);
        request.operation.clone_from(&guest.operation);
        request.reason = format!("Taken through tflatch serve with the id {}", guest.id);
        self.group = ledger.group_id().cloned();
        self.start_securing()
    }

    /// The native locks are held, so the last write can record the grant.
    pub(super) fn after_securing_for_guests(&mut self) -> Action {
        self.visit.iter_mut().for_each(|visit| visit.has_secured = true);
        self.entered = true;
        self.depart()
    }

    /// Grants the lock, or gives up the attempt so that a closer removes what it took.
    pub(super) fn conclude_visit(&self, ledger: &mut Ledger) {
        let Some(visit) = &self.visit else { return };
        let lease = |length| Lease::new(self.store_now, length);
        match &self.group {
            Some(group) if visit.has_secured && ledger.group_id() == Some(group) => {
                let taken = self.acquisitions.iter().filter(|_| !self.is_bare());
                let acquisition: Vec<_> =
                    taken.map(|r| r.acquisition().unwrap_or_default()).collect();
                ledger.grant_readers(|e| visit.asks_for(e), &acquisition, lease(visit.max_age));
            }
            None if visit.has_secured => ledger.grant_writer(&self.id, lease(IMPLAUSIBLE_AGE)),
            _ => {}
        }
        let writer = ledger.writer.as_mut().and_then(|writer| writer.guest.as_mut());
        if let Some(guest) = writer.filter(|_| self.planted.contains(&self.id)) {
            guest.attempt.take_if(|attempt| *attempt == self.id);
        }
    }
}

/// Removes the last of the `newcomers` until the ledger fits its store.
fn turn_away_the_surplus(mut newcomers: Vec<LockId>, ledger: &mut Ledger, client: &Client) {
    ledger.expire(client.store_now);
    let step = newcomers.len().div_ceil(32);
    while !newcomers.is_empty() && ledger.is_overfull() {
        let surplus: HashSet<_> = newcomers.drain(newcomers.len().saturating_sub(step)..).collect();
        ledger.queue.retain(|entry| !surplus.contains(&entry.id));
    }
}

fn answer_unlock(errand: &Errand, entry: Option<&Entry>, ledger: &Ledger) -> Answer {
    match (entry, ledger.parting(&errand.id)) {
        // A request for the lock came after this one, in the same visit.
        (Some(entry), _) if errand.owns(entry) => Answer::Unknown,
        (Some(_), _) => Answer::Foreign,
        (None, Some(Parting::Released)) => Answer::Released,
        (None, Some(Parting::Lost)) => Answer::Lost,
        (None, Some(Parting::Lapsed) | None) => Answer::Unknown,
    }
}

/// `None` for a guest that has been admitted.
fn answer_lock(
    errand: &Errand,
    entry: Option<&Entry>,
    ledger: &Ledger,
    now: crate::StoreTime,
) -> Option<Answer> {
    let Some(entry) = entry else {
        return Some(match ledger.parting(&errand.id) {
            Some(Parting::Released | Parting::Lost) => Answer::Spent,
            _ if ledger.is_live(&errand.id) => Answer::Foreign,
            _ => Answer::Full,
        });
    };
    if !errand.owns(entry) {
        return Some(Answer::Foreign);
    }
    if entry.is_holding_guest() && entry.mode == Mode::Exclusive {
        return Some(Answer::Tenant);
    }
    let place = ledger.place(&errand.id)?;
    let rival = ledger.tenant.iter().chain(ledger.entries()).next().cloned();
    Some(match rival.filter(|_| !ledger.waits_only_for_pause(place)) {
        Some(rival) => Answer::Refused(Box::new(Refusal {
            rival: Rival::Listed(rival),
            place: place + 1,
            now,
        })),
        None => Answer::Paused,
    })
}
