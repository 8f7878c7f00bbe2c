//! A store in memory that answers one request at a time.

use std::time::Duration;

use tflatch_protocol::{
    Action, Event, Holder, Ledger, LockId, LockInfo, NativeOp, NativeState, Snapshot, StoreTime,
    Style, Version, Written,
};

#[derive(Default)]
pub struct Store {
    pub ledger: Option<(Box<Ledger>, Version)>,
    pub locks: Vec<Lock>,
    pub has_state: bool,
}

pub struct Lock {
    style: Style,
    record: Option<LockInfo>,
    lease: Option<LockId>,
    generation: u64,
}

impl Store {
    pub fn answer(&mut self, now: Duration, action: &Action) -> Event {
        match action {
            Action::ReadLedger => {
                // As in a `Date` header.
                let now = StoreTime::from_unix(Duration::from_secs(now.as_secs()));
                Event::Ledger(Snapshot { stored: self.ledger.clone(), now })
            }
            Action::WriteLedger { ledger, over } => {
                if self.ledger.as_ref().map(|(_, version)| version) != over.as_ref() {
                    return Event::Written(Written::Rejected);
                }
                let stored = Ledger::decode(ledger.encode().as_bytes()).expect("a valid ledger");
                let version = Version::new(stored.nonce());
                self.ledger = Some((Box::new(stored), version.clone()));
                Event::Written(Written::Applied(version))
            }
            Action::ProbeState => Event::Probed { is_new: !self.has_state },
            Action::CreateState => {
                self.has_state = true;
                Event::Written(Written::Applied(Version::new("state")))
            }
            Action::Native { lock, op } => self.locks[*lock].answer(op, self.has_state),
            Action::Sleep(_) | Action::Done(_) => unreachable!("not a request"),
        }
    }
}

impl Lock {
    pub fn new(style: Style) -> Self {
        Self { style, record: None, lease: None, generation: 0 }
    }

    pub fn owner(&self) -> Option<&LockId> {
        match self.style {
            Style::Lease => self.lease.as_ref(),
            _ => self.record.as_ref().map(|record| &record.id),
        }
    }

    pub fn is_shared(&self) -> bool {
        self.owner().is_some() && self.record.as_ref().is_some_and(LockInfo::is_shared)
    }

    /// Stock takes a lease and leaves the last holder's record in place for a while.
    pub fn take_as_stock(&mut self, id: &LockId) {
        match self.style {
            Style::Lease => self.lease = Some(id.clone()),
            _ => self.set_record(LockInfo::decode(format!(r#"{{"ID":"{id}"}}"#).as_bytes())),
        }
    }

    pub fn free(&mut self) {
        self.lease = None;
        self.set_record(None);
    }

    fn set_record(&mut self, record: Option<LockInfo>) {
        self.record = record;
        self.generation += 1;
    }

    fn version(&self) -> Version {
        Version::new(self.generation.to_string())
    }

    fn answer(&mut self, op: &NativeOp, has_state: bool) -> Event {
        let (version, free) = (self.version(), self.owner().is_none());
        let held = NativeState::from(Some(Holder::new(self.record.clone(), version.clone())));
        let unleased = |over: Option<&Version>| free && over == Some(&version);
        match op {
            NativeOp::Read if free => {
                return Event::Native(NativeState::Free(has_state.then_some(version)));
            }
            NativeOp::ReadAs(id) if self.owner() != Some(id) => {
                return Event::Native(NativeState::Free(None));
            }
            NativeOp::Read | NativeOp::ReadAs(_) => return Event::Native(held),
            NativeOp::Put { record, over }
                if unleased(over.as_ref()) || free && self.style == Style::Record =>
            {
                self.set_record(Some(*record.clone()));
            }
            NativeOp::Lease(id, over) if *over == version && (free || self.owner() == Some(id)) => {
                self.lease = Some(id.clone());
            }
            NativeOp::Release(holder)
                if self.style == Style::Lease && !free && holder.id() == self.owner() =>
            {
                self.lease = None;
            }
            NativeOp::Release(holder)
                if self.style == Style::Record && holder.version == version =>
            {
                self.free()
            }
            NativeOp::Tidy(over) if unleased(over.as_ref()) => self.set_record(None),
            _ => return Event::Written(Written::Rejected),
        }
        Event::Written(Written::Applied(self.version()))
    }
}
