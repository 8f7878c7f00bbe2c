//! Change freezes: lasting locks beside which plans go on.

use std::time::{Duration, SystemTime, UNIX_EPOCH};

use tflatch_protocol::Holder;
use tflatch_store::{Error, ErrorKind, Origin, Result};

use super::State;
use super::other_locks::rules_out_a_table;
use super::other_tables::{Digest, Found};
use crate::driver::{LockOptions, Participant, operation};
use crate::lock::LockReport;

/// A state that is frozen.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Frozen {
    /// The freeze's lock, as others see it.
    pub lock: Participant,
    /// False if it was frozen already. That freeze keeps its reason and its end.
    pub is_new: bool,
    /// The tables in which it is frozen although the settings do not name them.
    pub other_tables: Vec<String>,
}

impl State {
    /// Stops writers, Terraform included, for `duration` or until [`thaw`](Self::thaw).
    /// [Plans](Self::lock_for_plan) and [optimistic reads](Self::read_optimistically) go on. Give the
    /// [reason](LockOptions::reason) in `options`.
    ///
    /// It takes each lock that the settings name and that no freeze has yet. By
    /// [address](crate::Address) it also takes that of the table with the state's digest,
    /// and fails if it [may not look](Self::confirm_no_table_is_left_out) for that.
    ///
    /// It waits as a writer does, except that
    /// [`timeout_while_alive`](LockOptions::timeout_while_alive) also applies behind Terraform's own
    /// lock, unless that is stale. It fails with [`ErrorKind::Conflict`] if another freeze is there
    /// and ends sooner.
    pub async fn freeze(
        &self,
        duration: Option<Duration>,
        options: &LockOptions,
    ) -> Result<Frozen> {
        self.freeze_with(self.search_tables(), duration, options).await
    }

    /// `search` looks for this state in the other tables. It runs only if its own is not in use.
    pub(crate) async fn freeze_with(
        &self,
        search: impl Future<Output = Result<Found>>,
        duration: Option<Duration>,
        options: &LockOptions,
    ) -> Result<Frozen> {
        self.check_locks_last()?;
        let others = options.interrupt.unless_stopped(self.other_tables_to_freeze(search)).await?;
        let mut states: Vec<_> = others.iter().map(|(there, _)| there).collect();
        // The first has the lock file too, so it should be the one in whose ledger others queue.
        let is_elsewhere = others.iter().any(|(_, digest)| *digest == Digest::Current);
        states.insert(if is_elsewhere { states.len() } else { 0 }, self);
        let (mut frozen, mut failure) = (None::<Frozen>, None);
        for state in states {
            match state.freeze_own_locks(duration, options).await {
                Ok(part) => frozen = frozen.filter(|it| it.is_new || !part.is_new).or(Some(part)),
                // A table that is no longer used may be closed to writes.
                Err(error) if error.kind() == ErrorKind::Denied => failure = Some(error),
                Err(error) => {
                    failure = Some(error);
                    break;
                }
            }
        }
        match (frozen, failure) {
            (Some(frozen), None) => {
                let other_tables = others.iter().map(|(it, _)| it.table().to_owned()).collect();
                Ok(Frozen { other_tables, ..frozen })
            }
            (Some(_), Some(error)) => {
                let address = self.address();
                Err(error.context(format!("{address} is frozen under only some of its locks")))
            }
            (None, failure) => Err(failure.unwrap_or_else(|| self.not_frozen(ErrorKind::Other))),
        }
    }

    async fn freeze_own_locks(
        &self,
        duration: Option<Duration>,
        options: &LockOptions,
    ) -> Result<Frozen> {
        let before = options.interrupt.unless_stopped(self.locks()).await?;
        if let Some(frozen) = self.frozen_already(&before, duration, options)? {
            return Ok(frozen);
        }
        let rest = match &freezes_in(&before)[..] {
            [None, Some(_)] => self.with_locks(true, None),
            [Some(_), None] => self.with_locks(false, Some(self.table())),
            _ => None,
        };
        if let Some(rest) = rest {
            return Box::pin(rest.freeze_own_locks(duration, options)).await;
        }

        let mut options = options.clone();
        options.freeze = Some(duration.unwrap_or(Duration::MAX));
        if !before.holders.iter().any(|it| it.native && (it.stale || it.is_lasting())) {
            options.timeout = options.timeout.max(options.timeout_while_alive);
        }
        let lock = match self.lock_for(operation::FREEZE, &options).await {
            Ok(lock) => lock,
            Err(error) if error.kind() == ErrorKind::Locked => {
                let now = self.locks().await.map_err(|_| error.clone())?;
                return self.frozen_already(&now, duration, &options)?.ok_or(error);
            }
            Err(error) => return Err(error),
        };
        let report = self.locks().await.and_then(|report| {
            let is_its =
                |holder: &Option<Holder>| holder.as_ref().and_then(Holder::id) == Some(lock.id());
            let own = report.find(lock.id()).filter(|_| report.snapshot.native.iter().all(is_its));
            own.cloned().ok_or_else(|| {
                self.not_frozen(ErrorKind::LockLost).because("it was thawed at once")
            })
        });
        match report {
            Ok(own) => lock.leave_locked().await.map(|_| Frozen::by(own, true)),
            Err(error) => lock.release_unchecked().await.and(Err(error)),
        }
    }

    fn not_frozen(&self, kind: ErrorKind) -> Error {
        Error::new(kind, format!("did not freeze {}", self.address()))
    }

    fn check_locks_last(&self) -> Result<()> {
        if self.objects().has_durable_locks() {
            return Ok(());
        }
        Err(self
            .not_frozen(ErrorKind::Unsupported)
            .because("it has no lock that outlasts a process")
            .with_hint("Freeze a state in a cloud. On S3, set use_lockfile or dynamodb_table."))
    }

    /// Those that have the current digest. If none has, any that has one may be waiting for its repair.
    async fn other_tables_to_freeze(
        &self,
        search: impl Future<Output = Result<Found>>,
    ) -> Result<Found> {
        if !self.config.is_by_address() {
            let Some(doubt) = self.doubt_of_sole_table().await? else { return Ok(Found::new()) };
            // A digest in another table shows that the account is right, and that the block has moved.
            return search.await.ok().filter(|found| !found.is_empty()).ok_or(doubt);
        }
        let mut found = self.other_digests(search).await?;
        let is_current = |(_, digest): &(Self, Digest)| *digest == Digest::Current;
        if found.iter().any(is_current) || rules_out_a_table(&self.config) {
            found.retain(is_current);
            return Ok(found);
        }
        self.doubt_of_sole_table().await?.map_or(Ok(found), Err)
    }

    /// Set if only a table is named, and the state's runs may take the lock file or a table elsewhere.
    async fn doubt_of_sole_table(&self) -> Result<Option<Error>> {
        let (objects, table) = (self.objects(), self.table());
        if objects.digest.is_none() || objects.locks().len() > 1 {
            return Ok(None);
        }
        let (cause, check) = match self.digest().await? {
            Digest::Current => return Ok(None),
            _ if self.version().await?.is_none() => return Ok(None),
            Digest::Missing => (
                format!("the table {table} has no digest of it"),
                "Check the table, the account and the region. If they are right, add",
            ),
            Digest::Outdated => (format!("it has been replaced without the table {table}"), "Add"),
        };
        let doubt = (self.not_frozen(ErrorKind::NotFound))
            .because(format!("{cause}, so its runs may take another lock"))
            .with_hint(format!("{check} --backend-config use_lockfile=true to take both locks."));
        Ok(Some(doubt))
    }

    /// `None` unless each lock has a freeze. Fails if one that is there ends too soon.
    fn frozen_already(
        &self,
        report: &LockReport,
        duration: Option<Duration>,
        options: &LockOptions,
    ) -> Result<Option<Frozen>> {
        let ends_sooner = |lock: &&&Participant| {
            // An earlier run of the same job has a head start.
            let head_start = lock.age.filter(|_| lock.reason == options.reason).unwrap_or_default();
            let began = UNIX_EPOCH + report.snapshot.now.unix().saturating_sub(head_start);
            let lasts = |until: SystemTime| {
                duration
                    .is_some_and(|asked| until.duration_since(began).is_ok_and(|it| it >= asked))
            };
            lock.freeze.and_then(|it| it.until()).is_some_and(|until| !lasts(until))
        };
        let freezes = freezes_in(report);
        if let Some(lock) = freezes.iter().flatten().find(ends_sooner) {
            return Err(self
                .not_frozen(ErrorKind::Conflict)
                .because(format!("it is already frozen by {lock}, which ends sooner"))
                .with_hint("Thaw it first. That lets in any apply that is waiting, so look with `tflatch locks`."));
        }
        let all: Option<Vec<_>> = freezes.into_iter().collect();
        Ok(all.and_then(|all| Some(Frozen::by((*all.first()?).clone(), false))))
    }
}

impl Frozen {
    fn by(lock: Participant, is_new: bool) -> Self {
        Self { lock, is_new, other_tables: Vec::new() }
    }
}

/// For each native lock, the freeze that has it and has not ended.
fn freezes_in(report: &LockReport) -> Vec<Option<&Participant>> {
    let stands = |lock: &&Participant| lock.freeze.is_some_and(|freeze| !freeze.has_ended);
    let natives = report.snapshot.native.iter();
    natives.map(|holder| report.find(holder.as_ref()?.id()?).filter(stands)).collect()
}
