//! Creates a ledger only on a store that has been seen to enforce conditions.
//!
//! A condition can be tested only on an object that exists, and a role may be allowed no key but
//! the ledger's. So a *blank* goes there first: fixed bytes that every client reads as "no ledger".
//! Whoever has seen the store refuse to create it again, and to replace a version that it does not
//! have, replaces it with the first ledger. Therefore:
//!
//! - A ledger means that the proof passed. One that fails or is cut short leaves a blank at most.
//! - No probe overwrites a ledger: a sound store refuses it, and any other has no ledger.
//! - Clients need not take turns. They all write the same blank, and one of them replaces it.

use std::time::Duration;

use async_trait::async_trait;
use tflatch_protocol::{Ledger, Style, Written};
use tokio::sync::Mutex;

use crate::adapter::{LedgerCell, LedgerRead, Locking, Outcome};
use crate::conditions::{self, Condition};
use crate::retry::{Backoff, remove_while};
use crate::{Error, ErrorKind, Result, Version};

/// Stores keep it, so it must never change: a client that took it for a ledger would skip the proof.
const BLANK: &str = r#"{"format":1,"id":"unproven","nonce":"unproven","group":null,"writer":null,"queue":[],"closing":[]}"#;
/// Leaves time to remove a stand-in within the deadline of the driver's request.
const STAND_IN_WINDOW: Duration = Duration::from_secs(8);
/// One refusal to replace the blank is a lost race. Ledgers do not come and go often enough for this.
const MAX_REFUSALS: u32 = 3;

/// Makes the creation of the ledger depend on the proof.
pub(crate) fn require(locking: Locking) -> Locking {
    // Files have the kernel to enforce their conditions.
    if locking.locks.iter().any(|lock| lock.spec().style == Style::Process) {
        return locking;
    }
    let stand_ins = locking.locks.iter().filter_map(|lock| lock.stand_in()).collect();
    let has_lease = locking.locks.iter().any(|lock| lock.spec().style == Style::Lease);
    let progress = Progress {
        stand_ins,
        trial: Trial::default(),
        refusals: 0,
        has_sound_lock: has_lease,
        verdict: None,
    };
    let ledger = Box::new(ProvenCell { cell: locking.ledger, progress: Mutex::new(progress) });
    Locking { ledger, ..locking }
}

fn blank() -> Ledger {
    Ledger::decode(BLANK.as_bytes()).expect("the blank is well formed")
}

fn take_blank(read: &mut LedgerRead) -> Option<Version> {
    read.stored.take_if(|(bytes, _)| *bytes == BLANK).map(|(_, version)| version)
}

/// A step that proves nothing is reported as a lost race or as the error that it was. The driver
/// then reads and writes again, and the proof goes on from where it stood.
struct ProvenCell {
    cell: Box<dyn LedgerCell>,
    progress: Mutex<Progress>,
}

struct Progress {
    /// For each store of a native lock that is not the ledger's, until it has passed.
    stand_ins: Vec<Box<dyn LedgerCell>>,
    trial: Trial,
    /// How often the store has refused to replace the blank by its own version.
    refusals: u32,
    /// Whether one of stock's locks excludes even if the ledger's store ignores create-if-absent.
    has_sound_lock: bool,
    /// Why the store failed, so that a client that is leaving does not try it again.
    verdict: Option<Error>,
}

#[async_trait]
impl LedgerCell for ProvenCell {
    fn address(&self) -> String {
        self.cell.address()
    }

    fn write_interval(&self) -> Duration {
        self.cell.write_interval()
    }

    fn table(&self) -> Option<&str> {
        self.cell.table()
    }

    async fn read(&self) -> Result<LedgerRead> {
        let mut read = self.cell.read().await?;
        self.progress.lock().await.trial.blank = take_blank(&mut read);
        Ok(read)
    }

    async fn attempt(&self, ledger: &Ledger, over: Option<&Version>) -> Result<Outcome> {
        if over.is_some() {
            return self.cell.attempt(ledger, over).await;
        }
        let mut progress = self.progress.lock().await;
        if let Some(verdict) = &progress.verdict {
            return Err(verdict.clone());
        }
        let created = progress.create(self.cell.as_ref(), ledger).await;
        if let Err(error) = &created
            && error.kind() == ErrorKind::Unsupported
        {
            progress.verdict = Some(error.clone());
            // Unless this very store has failed, a rival may be at work on the blank.
            if progress.stand_ins.is_empty() {
                remove_blank(self.cell.as_ref()).await;
            }
        }
        created
    }

    async fn delete(&self, over: &Version) -> Result<Written> {
        self.cell.delete(over).await
    }
}

impl Progress {
    async fn create(&mut self, cell: &dyn LedgerCell, ledger: &Ledger) -> Result<Outcome> {
        while let Some(stand_in) = self.stand_ins.last() {
            let mut trial = Trial::default();
            match try_stand_in(stand_in.as_ref(), &mut trial).await {
                Ok(true) => self.has_sound_lock = true,
                Ok(false) => return Ok(Outcome::Busy),
                Err(error) if trial.ignores_creates() => {
                    return Err(self.judge(cell, error).await?);
                }
                Err(error) => return Err(error),
            }
            self.stand_ins.pop();
        }
        let version = match self.trial.advance(cell).await {
            Ok(Some(version)) => version,
            Ok(None) => return Ok(Outcome::Busy),
            Err(error) if self.trial.ignores_creates() && !self.has_sound_lock => {
                return Err(error.excluding_nobody());
            }
            Err(error) => return Err(error),
        };
        let outcome = cell.attempt(ledger, Some(&version)).await?;
        self.refusals += u32::from(outcome == Outcome::ConditionFailed);
        if self.refusals >= MAX_REFUSALS {
            return Err(conditions::unusable("conditional writes do not work").because(format!(
                "the store refuses to replace {} even by the version that it reports",
                cell.address()
            )));
        }
        Ok(outcome)
    }

    /// The lock in one store has failed with `error`. Stock is still safe if the other store is sound.
    async fn judge(&mut self, cell: &dyn LedgerCell, error: Error) -> Result<Error> {
        let tried = run_trial(cell, &mut self.trial).await;
        if self.trial.ignores_creates() {
            remove_blank(cell).await;
            return Ok(error.excluding_nobody());
        }
        match tried {
            Ok(false) => Err(Error::transient(format!("cannot test {}", cell.address()))
                .because("the store throttled every attempt")),
            Err(other) if other.is_transient() => Err(other),
            _ => Ok(error),
        }
    }
}

/// The test of one store.
#[derive(Default)]
struct Trial {
    /// The version of the blank, if that was there when the cell was last read or written.
    blank: Option<Version>,
    /// How many of [`Condition::ALL`] have been tested.
    tested: usize,
    /// Those of them that the store ignores.
    ignored: Vec<Condition>,
    /// Whether the next of them has been broken once. That happens on a sound store too, if the
    /// cell has just been deleted with its workspace.
    is_suspect: bool,
}

impl Trial {
    /// Stock's locks rest on this condition alone.
    fn ignores_creates(&self) -> bool {
        self.ignored.contains(&Condition::CreateIfAbsent)
    }

    /// Yields the blank's version once every condition is proved, and `None` if the cell must be
    /// read again first.
    async fn advance(&mut self, cell: &dyn LedgerCell) -> Result<Option<Version>> {
        if self.blank.is_none() {
            let Outcome::Applied(version) = cell.attempt(&blank(), None).await? else {
                return Ok(None);
            };
            self.blank = Some(version);
        }
        while let Some(&condition) = Condition::ALL.get(self.tested) {
            let answer = cell.attempt(&blank(), condition.broken_by().as_ref()).await?;
            match answer {
                Outcome::ConditionFailed => {
                    self.tested += 1;
                    self.is_suspect = false;
                }
                Outcome::Applied(_) if self.is_suspect => {
                    self.ignored.push(condition);
                    self.tested += 1;
                    self.is_suspect = false;
                }
                Outcome::Applied(version) => {
                    self.blank = Some(version);
                    self.is_suspect = true;
                }
                Outcome::Busy => return Ok(None),
            }
        }
        if !self.ignored.is_empty() {
            return Err(conditions::ignored(&self.ignored, &cell.address()));
        }
        Ok(self.blank.clone())
    }
}

/// Tells whether the trial got to its end.
async fn try_stand_in(cell: &dyn LedgerCell, trial: &mut Trial) -> Result<bool> {
    // Stores check the permission first, so nothing is created that could not be removed.
    cell.delete(&conditions::stale()).await?;
    let passed = run_trial(cell, trial).await;
    remove_blank(cell).await;
    passed
}

/// Like [`Trial::advance`], but it reads again by itself. Tells whether the trial got to its end.
async fn run_trial(cell: &dyn LedgerCell, trial: &mut Trial) -> Result<bool> {
    let mut backoff = Backoff::new(STAND_IN_WINDOW);
    loop {
        match trial.advance(cell).await {
            Ok(Some(_)) => return Ok(true),
            Err(error) if !error.is_transient() => return Err(error),
            unfinished if !backoff.pause().await => return unfinished.map(|_| false),
            _ => trial.blank = take_blank(&mut cell.read().await?),
        }
    }
}

/// A blank harms nobody, and a role need not be allowed to delete a ledger.
async fn remove_blank(cell: &dyn LedgerCell) {
    let remove = || async {
        match take_blank(&mut cell.read().await?) {
            Some(version) => cell.delete(&version).await.map(Some),
            None => Ok(None),
        }
    };
    if let Err(error) = remove_while(&cell.address(), remove).await {
        tracing::debug!(%error, "left a blank ledger behind");
    }
}

#[cfg(test)]
mod tests {
    #[test]
    fn the_blank_is_written_as_it_is_recognised() {
        assert_eq!(super::blank().encode(), super::BLANK);
    }
}
