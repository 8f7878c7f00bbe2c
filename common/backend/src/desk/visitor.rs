//! Serves guests on a store whose locks outlast the process, and remembers nothing.
//!
//! All the errands that arrive during one visit to the store share the next, so a crowd costs no
//! more requests than one guest.

use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::Duration;

use tflatch_protocol::{Answer, Ask, Errand, PausePolicy, Refusal, Rival};
use tokio::sync::oneshot;
use tokio::time::Instant;

use super::denial::stopping;
use super::{Denial, Guest, Purpose, Rules};
use crate::lock::host::{self, Host, on_host};
use crate::{Error, Participant, Result, State, Wait, lock};

/// About what a ledger has room for.
const MAX_ERRANDS_PER_VISIT: usize = 2000;
/// A dead closer is in the way for a minute at most.
const UNDECIDED_WINDOW: Duration = Duration::from_secs(75);
const UNDECIDED_INTERVAL: Duration = Duration::from_millis(200);
const PAUSED_INTERVAL: Duration = Duration::from_secs(1);

pub(super) struct Visitor {
    state: State,
    rules: Arc<Rules>,
    host: Arc<dyn Host>,
    /// `None` unless a visit is under way.
    line: Mutex<Option<Vec<Ticket>>>,
}

struct Ticket {
    errand: Errand,
    reply: oneshot::Sender<Result<Answer>>,
}

impl Visitor {
    pub(super) fn new(state: State, rules: Arc<Rules>) -> Self {
        Self { state, rules, host: host::current(), line: Mutex::default() }
    }

    pub(super) fn is_idle(&self) -> bool {
        self.line().is_none()
    }

    pub(super) async fn lock(
        self: &Arc<Self>,
        guest: &Guest,
        purpose: &Purpose,
    ) -> Result<Duration, Denial> {
        let (who, operation) = (purpose.who.clone(), purpose.operation.clone());
        match self.decide(guest, Ask::Lock { mode: purpose.mode(), who, operation }).await? {
            Answer::Granted { waited } => Ok(waited),
            Answer::Tenant => match self.state.locks().await?.tenancy_of(&guest.id, &guest.user) {
                Some(_) => Ok(Duration::ZERO),
                None => Err(Denial::Spent),
            },
            other => Err(denial(other)),
        }
    }

    pub(super) async fn unlock(self: &Arc<Self>, guest: &Guest) -> Result<(), Denial> {
        match self.decide(guest, Ask::Unlock).await? {
            Answer::Released => Ok(()),
            other => Err(denial(other)),
        }
    }

    /// Goes by the ledger alone, where the entry names its user. The same id in a native lock could be
    /// anybody's.
    pub(super) async fn forfeit(self: &Arc<Self>, guest: &Guest) -> Result<(), Denial> {
        match self.decide(guest, Ask::Forfeit).await? {
            Answer::Lost | Answer::Released => Ok(()),
            _ => Err(Denial::Foreign),
        }
    }

    /// Repeats the errand until the answer is one that a guest can be given.
    async fn decide(self: &Arc<Self>, guest: &Guest, ask: Ask) -> Result<Answer> {
        let errand = Errand { id: guest.id.clone(), user: guest.user.clone(), ask };
        let (started, interrupt) = (Instant::now(), &self.rules.lock.interrupt);
        let mut undecided_since = started;
        loop {
            let interval = match self.submit(errand.clone()).await? {
                Answer::Again if undecided_since.elapsed() < UNDECIDED_WINDOW => UNDECIDED_INTERVAL,
                Answer::Paused if started.elapsed() < 2 * PausePolicy::MAX_WAIT => {
                    undecided_since = Instant::now();
                    PAUSED_INTERVAL
                }
                Answer::Again | Answer::Paused => {
                    let message = format!("gave up on the lock of {}", self.state.address());
                    return Err(Error::transient(message)
                        .because("others kept changing it")
                        .with_hint("Try again."));
                }
                answer => return Ok(answer),
            };
            tokio::select! {
                biased;
                () = interrupt.cancelled() => return Err(stopping()),
                () = interrupt.stopped(), if errand.ask.is_lock() => return Err(stopping()),
                () = tokio::time::sleep(interval) => {}
            }
        }
    }

    async fn submit(self: &Arc<Self>, errand: Errand) -> Result<Answer> {
        let (reply, answer) = oneshot::channel();
        let is_first = {
            let mut line = self.line();
            let is_first = line.is_none();
            line.get_or_insert_default().push(Ticket { errand, reply });
            is_first
        };
        if is_first {
            self.rules.work.spawn(on_host(self.host.clone(), self.clone().serve()));
        }
        answer.await.unwrap_or_else(|_| Err(stopping()))
    }

    async fn serve(self: Arc<Self>) {
        while let Some(tickets) = self.next_batch() {
            let errands = tickets.iter().map(|ticket| ticket.errand.clone()).collect();
            let Rules { lock: options, max_age, .. } = &*self.rules;
            let answers = lock::visit(self.state.parts(), errands, options, *max_age).await;
            for (ticket, answer) in tickets.into_iter().zip(answers) {
                let _ = ticket.reply.send(answer);
            }
        }
    }

    fn next_batch(&self) -> Option<Vec<Ticket>> {
        let mut line = self.line();
        let mut waiting = line.take()?;
        // A lock that is granted to a guest who has hung up would be stuck.
        waiting.retain(|ticket| !ticket.errand.ask.is_lock() || !ticket.reply.is_closed());
        if waiting.is_empty() {
            return None;
        }
        *line = Some(waiting.split_off(waiting.len().min(MAX_ERRANDS_PER_VISIT)));
        Some(waiting)
    }

    fn line(&self) -> MutexGuard<'_, Option<Vec<Ticket>>> {
        self.line.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

fn denial(answer: Answer) -> Denial {
    match answer {
        Answer::Refused(refusal) => {
            let Refusal { rival, place, now } = *refusal;
            let rival = match rival {
                Rival::Listed(entry) => Participant::from_entry(&entry, now),
                Rival::Outsider(holder) => Participant::from_holder(&holder, now),
            };
            Denial::Held(Wait::held_by(vec![rival], place, Duration::ZERO))
        }
        Answer::Full => Denial::Full,
        Answer::Spent => Denial::Spent,
        Answer::Foreign => Denial::Foreign,
        Answer::Lost => Denial::Lost,
        _ => Denial::Unknown,
    }
}
