//! A server's guest, as a series of visits with one errand each.

use tflatch_protocol::{Answer, Ask, Errand, LockId, Mode, Survey};

use crate::actor::{Actor, Program};
use crate::promises::{self, SILENT_OVERLAP, require};
use crate::scenario::Role;
use crate::search::Broken;
use crate::shape::Shaped;
use crate::world::World;

#[derive(Clone, Hash)]
pub struct Guest {
    pub id: LockId,
    /// It has been granted the lock, so its next errand is to unlock.
    pub was_granted: bool,
    /// It was granted the lock of a state that did not exist.
    pub is_bare: bool,
}

impl Guest {
    pub fn errand(&self, role: Role) -> Errand {
        let mode = if role == Role::GuestReader { Mode::Shared } else { Mode::Exclusive };
        let (who, operation, user) = Default::default();
        let ask = if self.was_granted { Ask::Unlock } else { Ask::Lock { mode, who, operation } };
        Errand { id: self.id.clone(), user, ask }
    }
}

impl World {
    pub fn survey(&self) -> Survey {
        let native = self.locks.iter().map(|lock| lock.holder()).collect();
        Survey { native, ledger: self.ledger().cloned(), now: self.store_time() }
    }

    /// The guest whose write a server would accept, and the id in its native locks.
    ///
    /// A server reads these one at a time, after the state's version. Neither an acquisition nor a
    /// tenant comes back, so whatever it then finds was also true when it read that version.
    pub fn tenancy(&self) -> Option<(LockId, LockId)> {
        self.ledger()?.tenant.as_ref()?;
        self.survey().tenancy().map(|(guest, native)| (guest.id.clone(), native.clone()))
    }

    /// The id in the native locks of a tenant that has gone. A person frees those in the end.
    pub fn abandoned_tenancy(&self) -> Option<LockId> {
        let tenant = self.ledger()?.tenant.as_ref().filter(|tenant| !self.lives(&tenant.id))?;
        let survey = self.survey();
        let mut records = survey.native.iter().flatten().flat_map(|holder| &holder.record);
        records.find(|record| survey.turn_of(record) == Some(tenant)).map(|r| r.id.clone())
    }

    /// Notes that a person has set out to force the guest with this id, or with it in a native lock.
    pub fn force_guest(&mut self, id: &LockId) {
        let records = self.locks.iter().filter_map(|lock| lock.holder()?.record);
        let reasons: String = records.filter(|r| r.id == *id).map(|r| r.info).collect();
        let is_named = |guest: &Guest| guest.id == *id || reasons.contains(guest.id.as_str());
        self.mark(|actor| actor.guest.as_ref().is_some_and(is_named), |actor| actor.forced = true);
    }

    /// Has the guest send its request, for the first time or again.
    pub fn send_anew(&mut self, mut actor: Actor) {
        actor.visit(self.fresh(), self.scenario);
        self.actors.push(Shaped::new(actor));
    }

    /// The guest writes if the server lets it, and sends its unlock.
    pub fn finish_work(&mut self, slot: usize) {
        let actor = Actor::clone(&self.actors.remove(slot));
        if self.tenancy().is_some_and(|(guest, _)| guest == *actor.id()) {
            self.write_state();
            self.facts.unlocked.push(actor.id().clone());
        }
        self.send_anew(actor);
    }

    /// The guest repeats its request through another replica, while the first goes on with it.
    pub fn repeat_elsewhere(&mut self, slot: usize) {
        let actor = Actor::clone(&self.actors.remove(slot));
        let unheard = actor.unheard(self.fresh(), u8::MAX - self.facts.faults_left);
        self.actors.push(Shaped::new(unheard));
        self.facts.has_repeats = true;
        self.send_anew(actor);
    }

    /// The guest asks no more, and tells nobody.
    pub fn stop_asking(&mut self) {
        (self.facts.lease_is_owed, self.facts.has_quitters) = (true, true);
    }

    /// Gives a guest, which has been taken out of the world, the answer of a visit that is done.
    pub fn hear(&mut self, mut actor: Actor) -> Result<(), Broken> {
        let client = actor.client().expect("a visit");
        let (answer, is_bare) = (client.answers().remove(0), client.is_bare());
        let may_fail = self.facts.disrupted;
        let may_lose = may_fail || !self.scenario.has_state;
        let is_tenant = self.tenancy().is_some_and(|(guest, _)| guest == *actor.id());
        let Some(guest) = &mut actor.guest else {
            // It may have left an entry for a guest that has gone.
            self.facts.lease_is_owed = true;
            return Ok(());
        };
        match (answer, guest.was_granted) {
            (None, _) if may_fail => self.send_anew(actor),
            (Some(Answer::Again), _) => self.send_anew(actor),
            (Some(Answer::Refused(_)), false) if self.scenario.waits => self.send_anew(actor),
            (Some(Answer::Refused(_)), false) => {
                promises::may_be_refused(self)?;
                self.stop_asking();
            }
            (Some(Answer::Spent), false) if may_lose => {}
            (Some(Answer::Tenant), false) if !is_tenant && may_fail => self.stop_asking(),
            (Some(Answer::Granted { .. } | Answer::Tenant), false) => {
                (guest.was_granted, guest.is_bare) = (true, is_bare);
                actor.program = Program::AtWork;
                if actor.role == Role::GuestReader {
                    promises::is_next(self, &actor)?;
                }
                self.actors.push(Shaped::new(actor));
            }
            (Some(Answer::Released), true) => require(!actor.overlapped, SILENT_OVERLAP)?,
            (Some(Answer::Lost), true) if may_lose => {}
            _ => return Err("a guest was given an answer for which there is no reason"),
        }
        Ok(())
    }
}
