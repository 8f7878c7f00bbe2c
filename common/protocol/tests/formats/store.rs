//! A faultless store that keeps its records as bytes, so that all of them pass through the formats.

use std::time::Duration;

use tflatch_protocol::{
    Action, Answer, Client, Departure, Errand, Event, Failure, Goal, Holder, Ledger, LockInfo,
    LockSpec, MAX_LEASE, NativeOp, PausePolicy, Request, Snapshot, Status, StoreTime, Style,
    Survey, Version, Written,
};

/// Waiters oversleep by this much, so that a few steps outlast the longest lease.
const OVERSLEEP: Duration = Duration::from_secs(5 * 60 * 60);
const MAX_STEPS: usize = 200;

pub fn request(goal: Goal) -> Request {
    Request {
        goal,
        locks: vec![LockSpec { mechanism: "dynamodb-item", style: Style::Record }],
        timeout: Duration::MAX,
        lease: Duration::from_secs(60),
        pause: PausePolicy::default(),
        write_interval: Duration::from_secs(1),
        retry_budget: Duration::ZERO,
        ledger_table: String::new(),
        who: "ci@example".into(),
        operation: "OperationTypeApply".into(),
        reason: "a reason".into(),
        path: "bucket/app.tfstate".into(),
        version: "0.1.0".into(),
    }
}

#[derive(Default)]
pub struct Store {
    /// Each version of the ledger, oldest first.
    pub ledgers: Vec<String>,
    pub lock: Option<String>,
    now: Duration,
}

impl Store {
    pub fn at(now: Duration) -> Self {
        Self { now, ..Self::default() }
    }

    pub fn survey(&self) -> Survey {
        let record = |text: &String| LockInfo::decode(text.as_bytes());
        Survey {
            native: vec![
                self.lock.as_ref().map(|text| Holder::new(record(text), Version::new(""))),
            ],
            ledger: self.ledgers.last().map(|text| Ledger::decode(text.as_bytes()).unwrap()),
            now: StoreTime::from_unix(self.now),
        }
    }

    /// Steps a client that then leaves properly.
    pub fn run(&mut self, (mut client, action): (Client, Action)) -> Result<(), Failure> {
        self.step(&mut client, action, Some(Departure::Checked))
    }

    /// Steps a client that dies as soon as it has the lock.
    pub fn run_until_held(
        &mut self,
        (mut client, action): (Client, Action),
    ) -> Result<(), Failure> {
        self.step(&mut client, action, None)
    }

    /// Repeats a guest's errand, oversleeping each time, until it has an answer for good.
    pub fn ask(&mut self, errand: &Errand, seed: u128) -> Answer {
        for visit in 0..MAX_STEPS as u128 {
            let (seed, errands) = (seed.wrapping_add(visit), [errand.clone()].into());
            let (mut client, action) = Client::visit(request(Goal::Read), seed, errands, MAX_LEASE);
            self.step(&mut client, action, None).unwrap();
            match client.answers().remove(0).unwrap() {
                Answer::Again | Answer::Paused | Answer::Refused(_) => self.now += OVERSLEEP,
                answer => return answer,
            }
        }
        panic!("no answer after {MAX_STEPS} visits");
    }

    fn step(
        &mut self,
        client: &mut Client,
        mut action: Action,
        how: Option<Departure>,
    ) -> Result<(), Failure> {
        let started = self.now;
        for _ in 0..MAX_STEPS {
            let event = match (action, how.clone()) {
                (Action::Done(outcome), _) => return outcome,
                (Action::Sleep(pause), _) if *client.status() != Status::Holding => {
                    self.now += pause + OVERSLEEP;
                    Event::Woke
                }
                (Action::Sleep(_), Some(how)) => Event::Leave(how),
                (Action::Sleep(_), None) => return Ok(()),
                (request, _) => self.answer(request),
            };
            action = client.step(self.now - started, event);
        }
        panic!("still {:?} after {MAX_STEPS} steps", client.status());
    }

    fn answer(&mut self, request: Action) -> Event {
        let version = Version::new(self.ledgers.len().to_string());
        match request {
            Action::ReadLedger => {
                let Survey { ledger, now, .. } = self.survey();
                let stored = ledger.map(|ledger| (Box::new(ledger), version));
                return Event::Ledger(Snapshot { stored, now });
            }
            Action::ProbeState => return Event::Probed { is_new: false },
            Action::Native { op: NativeOp::Read, .. } => {
                return Event::Native(self.survey().native.remove(0).into());
            }
            Action::WriteLedger { ledger, .. } => self.ledgers.push(ledger.encode()),
            Action::Native { op: NativeOp::Put { record, .. }, .. } => {
                assert_eq!(self.lock.replace(record.encode()), None);
            }
            Action::Native { op: NativeOp::Release(_), .. } => self.lock = None,
            other => panic!("a record lock needs no {other:?}"),
        }
        Event::Written(Written::Applied(Version::new(self.ledgers.len().to_string())))
    }
}
