//! Everyone who holds or waits for one state's lock.

use std::time::UNIX_EPOCH;

use tflatch_protocol::{Entry, Holder, Ledger, StoreTime, Style, Survey};

use super::{Participant, requests};
use crate::adapter::Locking;
use crate::retry::repeatable;
use crate::{Error, ErrorKind, LockId, Result, Version};

/// One state's lock at one moment.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct LockReport {
    /// Native locks, stock's included, then the readers that share them.
    pub holders: Vec<Participant>,
    /// Waiters, first to last. Stock leaves no trace while it waits.
    pub queue: Vec<Participant>,
    /// Why readers and waiters may be missing: the ledger could not be read.
    pub ledger_error: Option<Error>,
    pub(super) survey: Survey,
    /// The version of a ledger that is damaged.
    pub(super) damaged: Option<Version>,
}

impl LockReport {
    /// Whether there is nothing that could be freed.
    pub fn is_free(&self) -> bool {
        self.holders.is_empty() && self.queue.is_empty() && self.damaged.is_none()
    }

    /// Whoever this id names. Some locks have two ids: the one that stock prints, and their record's.
    pub fn find(&self, id: &LockId) -> Option<&Participant> {
        let holder = self.survey.native.iter().flatten().find(|holder| {
            let turn = holder.record.as_ref().and_then(|record| self.survey.turn_of(record));
            holder.id() == Some(id) || turn.is_some_and(|turn| turn.id == *id)
        });
        let named =
            |id| self.holders.iter().chain(&self.queue).find(|who| who.id.as_ref() == Some(id));
        named(id).or_else(|| named(holder?.printed_id()?))
    }

    /// If this guest holds every native lock: its entry, and the id in those locks.
    pub(crate) fn tenancy_of(&self, id: &LockId, user: &str) -> Option<(&Entry, &LockId)> {
        self.survey.tenancy().filter(|(tenant, _)| tenant.id == *id && tenant.user() == Some(user))
    }

    pub(crate) async fn read(locking: Option<&Locking>) -> Result<Self> {
        let now = StoreTime::from_unix(UNIX_EPOCH.elapsed().unwrap_or_default());
        let survey = Survey { native: Vec::new(), ledger: None, now };
        let (holders, queue, ledger_error, damaged) = Default::default();
        let mut report = Self { holders, queue, ledger_error, survey, damaged };
        if let Some(locking) = locking {
            for lock in &locking.locks {
                report.survey.native.push(requests::holder(lock.as_ref(), None).await?);
            }
            report.read_ledger(locking).await?;
            report.list(locking.locks.iter().any(|lock| lock.spec().style == Style::Process));
        }
        Ok(report)
    }

    /// A ledger that cannot be used does not hide the native locks.
    async fn read_ledger(&mut self, locking: &Locking) -> Result<()> {
        let address = locking.ledger.address();
        let read = match repeatable(&address, || locking.ledger.read()).await {
            Ok(read) => read,
            Err(error) if error.kind() == ErrorKind::Denied => {
                self.ledger_error = Some(error);
                return Ok(());
            }
            Err(error) => return Err(error),
        };
        self.survey.now = read.now;
        let Some((bytes, version)) = read.stored else { return Ok(()) };
        match requests::decode_ledger(&bytes, &address) {
            Ok(ledger) => self.survey.ledger = Some(ledger),
            Err(error) => {
                self.damaged = (error.kind() == ErrorKind::Corrupt).then_some(version);
                self.ledger_error = Some(error);
            }
        }
        Ok(())
    }

    fn list(&mut self, held_by_processes: bool) {
        let survey = &self.survey;
        let natives = || survey.native.iter().flatten();
        for holder in natives() {
            let record = holder.record.as_ref();
            let turn = record.and_then(|record| survey.turn_of(record));
            let mut native = Participant::from_holder(holder, survey.now);
            native.renewed = turn.map(|turn| survey.now.since(turn.renewed()));
            if let Some(turn) = turn.filter(|_| native.reason.is_empty()) {
                native.reason.clone_from(&turn.reason);
            }
            native.stale =
                !held_by_processes && record.is_some_and(|record| survey.is_stale(record));
            // With two mechanisms, one holder has two locks.
            if native.id.is_none() || self.holders.iter().all(|known| known.id != native.id) {
                self.holders.push(native);
            }
        }

        let Some(ledger) = &survey.ledger else { return };
        let has_native = |entry: &&Entry| {
            natives()
                .any(|holder| holder.record.as_ref().and_then(|r| survey.turn_of(r)) == Some(entry))
        };
        let listed = |entry| Participant::from_entry(entry, survey.now);
        let admitted = ledger.holders().filter(|entry| !has_native(entry)).map(listed);
        // Those whose turn has come still wait if somebody outside the ledger has a native lock.
        match natives().any(|holder| is_outsider(holder, ledger, survey)) {
            true => self.queue.extend(admitted),
            false => self.holders.extend(admitted),
        }
        self.queue.extend(ledger.queue.iter().map(listed));
    }
}

fn is_outsider(holder: &Holder, ledger: &Ledger, survey: &Survey) -> bool {
    holder.record.as_ref().is_none_or(|record| {
        let is_group = ledger.group.as_ref().is_some_and(|group| group.id == record.id);
        let is_writer =
            survey.turn_of(record).is_some_and(|turn| ledger.writer.as_ref() == Some(turn));
        !is_group && !is_writer
    })
}
