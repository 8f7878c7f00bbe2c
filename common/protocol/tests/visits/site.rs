//! One state, a clock, and clients that are stepped by hand.

use std::time::Duration;

use tflatch_protocol::{
    Action, Answer, Ask, Client, Departure, Errand, Event, Failure, Goal, Ledger, LockId, LockSpec,
    Mode, NativeOp, NativeState, PausePolicy, Request, Rival, Status, StoreTime, Style, Survey,
};

use crate::store::{Lock, Store};

pub const MAX_AGE: u64 = 3600;
pub const LEASE: u64 = 10;
const MAX_STEPS: usize = 100;

/// Asks for the lock. Names that start with `r` read.
pub fn lock(id: &str) -> Errand {
    let mode = if id.starts_with('r') { Mode::Shared } else { Mode::Exclusive };
    let (who, operation) = (format!("{id:.8}@example"), "OperationTypePlan".into());
    Errand { ask: Ask::Lock { mode, who, operation }, ..unlock(id) }
}

pub fn unlock(id: &str) -> Errand {
    Errand { id: id.into(), user: "ci".into(), ask: Ask::Unlock }
}

pub fn is_granted(answer: &Answer) -> bool {
    matches!(answer, Answer::Granted { .. })
}

/// A client, and its next action.
pub type Run = (Client, Action);

pub struct Site {
    pub store: Store,
    pub layout: &'static [Style],
    /// How many have been made.
    pub requests: usize,
    now: Duration,
    seed: u128,
}

impl Site {
    pub fn new(layout: &'static [Style]) -> Self {
        let locks = layout.iter().map(|style| Lock::new(*style)).collect();
        let store = Store { locks, has_state: true, ledger: None };
        Self { store, layout, requests: 0, now: Duration::from_secs(1_800_000_000), seed: 0 }
    }

    /// One for each layout of native locks.
    pub fn all() -> [Self; 3] {
        [&[Style::Record][..], &[Style::Record; 2], &[Style::Lease]].map(Self::new)
    }

    pub fn wait(&mut self, seconds: u64) {
        self.now += Duration::from_secs(seconds);
    }

    pub fn ledger(&self) -> &Ledger {
        &self.store.ledger.as_ref().unwrap().0
    }

    pub fn is_free(&self) -> bool {
        self.store.locks.iter().all(|lock| lock.owner().is_none())
    }

    pub fn native_id(&self) -> LockId {
        self.store.locks[0].owner().unwrap().clone()
    }

    pub fn stock_locks(&mut self) {
        assert!(self.is_free());
        self.store.locks.iter_mut().for_each(|lock| lock.take_as_stock(&"stock".into()));
    }

    /// Stock's unlock, or its force-unlock.
    pub fn stock_frees(&mut self) {
        self.store.locks.iter_mut().for_each(Lock::free);
    }

    pub fn survey(&mut self) -> Survey {
        let locks = self.layout.len();
        let read = |lock| match self.answer(&Action::Native { lock, op: NativeOp::Read }) {
            Event::Native(NativeState::Held(holder)) => Some(*holder),
            _ => None,
        };
        let native = (0..locks).map(read).collect();
        Survey { native, ledger: Some(self.ledger().clone()), now: StoreTime::from_unix(self.now) }
    }

    /// The guest whose write a server would accept.
    pub fn tenant(&mut self) -> Option<String> {
        self.survey().tenancy().map(|(guest, _)| guest.id.to_string())
    }

    pub fn answer(&mut self, action: &Action) -> Event {
        self.requests += 1;
        self.store.answer(self.now, action)
    }

    /// Steps a client up to the first action for which `stops` holds.
    pub fn step_until(&mut self, (client, action): &mut Run, stops: impl Fn(&Action) -> bool) {
        for _ in 0..MAX_STEPS {
            let event = match &*action {
                action if stops(action) => return,
                Action::Sleep(_) => Event::Woke,
                request => self.answer(request),
            };
            *action = client.step(Duration::ZERO, event);
        }
        panic!("still {:?} after {MAX_STEPS} steps", client.status());
    }

    pub fn start(&mut self, errands: &[Errand]) -> Run {
        let (request, seed) = self.request(Goal::Read);
        Client::visit(request, seed, errands.into(), Duration::from_secs(MAX_AGE))
    }

    pub fn finish(&mut self, mut visit: Run) -> Vec<Answer> {
        self.step_until(&mut visit, |action| matches!(action, Action::Done(_)));
        visit.0.answers().into_iter().map(Option::unwrap).collect()
    }

    pub fn visit(&mut self, errands: &[Errand]) -> Vec<Answer> {
        let visit = self.start(errands);
        self.finish(visit)
    }

    pub fn ask(&mut self, errand: Errand) -> Answer {
        self.visit(&[errand]).remove(0)
    }

    #[track_caller]
    pub fn grant(&mut self, id: &str) {
        let answer = self.ask(lock(id));
        assert!(is_granted(&answer), "{id} on {:?}: {answer:?}", self.layout);
    }

    /// The rival's id, and the guest's place.
    #[track_caller]
    pub fn refuse(&mut self, id: &str) -> (String, usize) {
        let answer = self.ask(lock(id));
        let Answer::Refused(refusal) = answer else { panic!("{id}: {answer:?}") };
        let rival = match &refusal.rival {
            Rival::Listed(entry) => entry.id.to_string(),
            Rival::Outsider(_) => "an outsider".into(),
        };
        (rival, refusal.place)
    }

    /// A client of the library that does not wait.
    pub fn acquire(&mut self, goal: Goal) -> Result<Run, Failure> {
        let (request, seed) = self.request(goal);
        let mut run = Client::acquire(request, seed);
        for _ in 0..MAX_STEPS {
            self.step_until(&mut run, |a| matches!(a, Action::Sleep(_) | Action::Done(_)));
            match &run {
                (_, Action::Done(outcome)) => return Err(outcome.clone().unwrap_err()),
                (client, _) if *client.status() == Status::Holding => break,
                _ => run.1 = run.0.step(Duration::ZERO, Event::Woke),
            }
        }
        Ok(run)
    }

    pub fn release(&mut self, (mut client, _): Run) {
        let action = client.step(Duration::ZERO, Event::Leave(Departure::Checked));
        self.succeed((client, action));
    }

    pub fn force_unlock(&mut self, id: &LockId) {
        let (request, seed) = self.request(Goal::Write);
        let target = self.survey().resolve(id).unwrap();
        self.succeed(Client::evict(request, seed, target));
    }

    fn succeed(&mut self, mut run: Run) {
        self.step_until(&mut run, |action| matches!(action, Action::Done(_)));
        assert_eq!(run.1, Action::Done(Ok(())));
    }

    /// With a fresh seed.
    fn request(&mut self, goal: Goal) -> (Request, u128) {
        self.seed += 1;
        let specs = self.layout.iter().zip(["s3-lock-file", "dynamodb-item"]);
        let (who, operation, reason, path, version) = Default::default();
        let request = Request {
            goal,
            locks: specs.map(|(&style, mechanism)| LockSpec { mechanism, style }).collect(),
            timeout: Duration::ZERO,
            lease: Duration::from_secs(LEASE),
            pause: PausePolicy::default(),
            write_interval: Duration::ZERO,
            retry_budget: Duration::ZERO,
            ledger_table: String::new(),
            who,
            operation,
            reason,
            path,
            version,
        };
        (request, self.seed)
    }
}
