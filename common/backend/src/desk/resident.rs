//! Serves guests on a store whose locks end with the process, by holding a lock for each of them.

use std::collections::HashMap;
use std::sync::atomic::Ordering;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::Duration;

use tokio::sync::{mpsc, oneshot};

use super::denial::stopping;
use super::stay::{Call, Reply, Standing, Stay};
use super::{Denial, Guest, Purpose, Rules, Upload};
use crate::{LockId, Mode, Result, State, Version};

const MAX_GUESTS: usize = 10_000;

pub(super) struct Resident {
    state: State,
    rules: Arc<Rules>,
    guests: Mutex<HashMap<LockId, Room>>,
    /// Arrivals go to the ledger one at a time, in order, instead of racing for it.
    door: Arc<tokio::sync::Mutex<()>>,
}

/// The way to one guest's [`Stay`].
#[derive(Clone)]
struct Room {
    user: String,
    mode: Mode,
    standing: Arc<Standing>,
    calls: mpsc::UnboundedSender<Call>,
}

impl Room {
    /// `None` if the stay is over and forgotten.
    async fn call<T>(&self, call: impl FnOnce(Reply<T>) -> Call) -> Option<Result<T, Denial>> {
        let (reply, answer) = oneshot::channel();
        self.calls.send(call(reply)).ok()?;
        answer.await.ok()
    }
}

impl Resident {
    pub(super) fn new(state: State, rules: Arc<Rules>) -> Self {
        Self { state, rules, guests: Mutex::default(), door: Arc::default() }
    }

    pub(super) fn is_idle(&self) -> bool {
        self.guests().is_empty()
    }

    pub(super) fn holders(&self) -> Vec<LockId> {
        let guests = self.guests();
        let holders = guests.iter().filter(|(_, room)| room.standing.holds.load(Ordering::Relaxed));
        holders.map(|(id, _)| id.clone()).collect()
    }

    pub(super) async fn lock(&self, guest: &Guest, purpose: &Purpose) -> Result<Duration, Denial> {
        // The first stay may be just lapsing.
        for _ in 0..2 {
            let (reply, answer) = oneshot::channel();
            self.check_in(guest, purpose, reply)?;
            if let Ok(outcome) = answer.await {
                return outcome;
            }
        }
        Err(stopping().into())
    }

    pub(super) async fn unlock(&self, guest: &Guest) -> Result<(), Denial> {
        let room = self.guests().get(&guest.id).cloned().ok_or(Denial::Unknown)?;
        if room.user != guest.user {
            return Err(Denial::Foreign);
        }
        let outcome = room.call(|reply| Call::Unlock { is_forced: false, reply }).await;
        outcome.unwrap_or(Err(Denial::Unknown))
    }

    /// `None` unless the id is a guest's, or that of the lock that is held for one.
    pub(super) async fn force_unlock(
        &self,
        id: &LockId,
        only_of: Option<&str>,
    ) -> Option<Result<(), Denial>> {
        let is_named =
            |(own, room): &(&LockId, &Room)| *own == id || room.standing.lock.get() == Some(id);
        let room = self.guests().iter().find(is_named)?.1.clone();
        if only_of.is_some_and(|user| user != room.user) {
            return Some(Err(Denial::Foreign));
        }
        room.call(|reply| Call::Unlock { is_forced: true, reply }).await
    }

    pub(super) async fn write(&self, guest: &Guest, upload: Upload) -> Result<Version, Denial> {
        let room = self.guests().get(&guest.id).filter(|room| room.user == guest.user).cloned();
        let outcome = room.ok_or(Denial::NotHolder)?.call(|reply| Call::Write(upload, reply)).await;
        outcome.unwrap_or(Err(Denial::NotHolder))
    }

    fn check_in(
        &self,
        guest: &Guest,
        purpose: &Purpose,
        reply: Reply<Duration>,
    ) -> Result<(), Denial> {
        let mut guests = self.guests();
        if let Some(room) = guests.get(&guest.id) {
            if room.user != guest.user || room.mode != purpose.mode() {
                return Err(Denial::Foreign);
            }
            drop(room.calls.send(Call::Lock(reply)));
            return Ok(());
        }
        if guests.len() >= MAX_GUESTS {
            return Err(Denial::Full);
        }
        let ((calls, inbox), standing) = (mpsc::unbounded_channel(), Arc::<Standing>::default());
        drop(calls.send(Call::Lock(reply)));
        let stay = Stay::new(self.rules.clone(), purpose.clone(), standing.clone(), inbox);
        self.rules.stays.spawn(stay.run(self.state.clone(), guest.id.clone(), self.door.clone()));
        let room = Room { user: guest.user.clone(), mode: purpose.mode(), standing, calls };
        guests.insert(guest.id.clone(), room);
        Ok(())
    }

    fn guests(&self) -> MutexGuard<'_, HashMap<LockId, Room>> {
        let mut guests = self.guests.lock().unwrap_or_else(PoisonError::into_inner);
        guests.retain(|_, room| !room.calls.is_closed());
        guests
    }
}
