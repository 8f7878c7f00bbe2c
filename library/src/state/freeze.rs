//! Change freezes: lasting locks beside which plans go on.

use std::time::{Duration, SystemTime, UNIX_EPOCH};

use tflatch_protocol::Holder;
use tflatch_store::{Error, ErrorKind, Result};

use super::State;
use super::other_tables::Digest;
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
}

/// Which locks Terraform may take on a state, going by where its digest is.
enum Locks {
    /// Any that the settings name.
    All,
    /// Only the lock file, although the settings also name a table.
    File,
    /// Those of this state, which is the same but for its table.
    Elsewhere(State),
}

impl State {
    /// Stops writers, Terraform included, for `duration` or until [`thaw`](Self::thaw).
    /// [Plans](Self::lock_for_plan) and [optimistic reads](Self::read_optimistically) go on. Give the
    /// [reason](LockOptions::reason) in `options`.
    ///
    /// It waits as a writer does, except that
    /// [`timeout_while_alive`](LockOptions::timeout_while_alive) also applies behind Terraform's own
    /// lock, unless that is stale. It fails with [`ErrorKind::Conflict`] if another freeze is there
    /// and has fewer locks or ends sooner, or if [a table is left out](Self::confirm_no_table_is_left_out).
    pub async fn freeze(
        &self,
        duration: Option<Duration>,
        options: &LockOptions,
    ) -> Result<Frozen> {
        self.freeze_unless_found(self.search_tables(), duration, options).await
    }

    /// `search` looks for this state in the other tables. It runs only if its own is not in use.
    pub(crate) async fn freeze_unless_found(
        &self,
        search: impl Future<Output = Result<Option<Self>>>,
        duration: Option<Duration>,
        options: &LockOptions,
    ) -> Result<Frozen> {
        self.check_locks_last()?;
        let looks = async {
            let (before, digest) = tokio::try_join!(self.locks(), self.digest())?;
            Ok((before, self.locks_in_use(digest, search).await?))
        };
        let (before, locks) = options.interrupt.unless_stopped(looks).await?;
        let frozen_already =
            |report: &LockReport| self.frozen_already(report, &locks, duration, options);
        if let Locks::Elsewhere(there) = &locks {
            let report = options.interrupt.unless_stopped(there.locks()).await?;
            return frozen_already(&report).unwrap_or_else(|| Err(there.table_left_out()));
        }
        if let Some(frozen) = frozen_already(&before) {
            return frozen;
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
                return frozen_already(&now).unwrap_or(Err(error));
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
            Ok(own) => lock.leave_locked().await.map(|_| Frozen { lock: own, is_new: true }),
            Err(error) => lock.release_unchecked().await.and(Err(error)),
        }
    }

    /// Lifts the freeze and returns it, if there is one. It touches no other lock.
    pub async fn thaw(&self) -> Result<Option<Participant>> {
        let report = self.locks().await?;
        self.confirm_report_is_whole(&report).await?;
        self.thaw_as_seen(report).await
    }

    pub(crate) async fn thaw_as_seen(&self, report: LockReport) -> Result<Option<Participant>> {
        let mut thawed = None;
        let table = self.objects().locking.and_then(|it| it.ledger.table().map(str::to_owned));
        let records = report.snapshot.native.iter().flatten().filter_map(|it| it.record.as_ref());
        if let Some(other) =
            records.filter_map(|it| it.frozen_table()).find(|it| Some(*it) != table.as_deref())
        {
            return Err(Error::new(ErrorKind::Invalid, format!("did not thaw {}", self.address()))
                .because(format!(
                    "its freeze has both the lock file and the lock in the table {other}"
                ))
                .with_hint(format!(
                    "Add --backend-config use_lockfile=true --backend-config dynamodb_table={other}"
                )));
        }
        for lock in report.holders.into_iter().filter(|holder| holder.freeze.is_some()) {
            let Some(id) = &lock.id else { continue };
            match self.force_unlock(id).await {
                Err(error) if error.kind() != ErrorKind::NotFound => return Err(error),
                _ => thawed = Some(lock),
            }
        }
        Ok(thawed)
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

    /// Fails if a freeze would stop nobody.
    async fn locks_in_use(
        &self,
        digest: Digest,
        search: impl Future<Output = Result<Option<Self>>>,
    ) -> Result<Locks> {
        if let Some(there) = self.in_another_table(digest, search).await? {
            return Ok(Locks::Elsewhere(there));
        }
        let objects = self.objects();
        match &objects.digest {
            None => Ok(Locks::All),
            Some(_) if digest == Digest::Current || self.version().await?.is_none() => {
                Ok(Locks::All)
            }
            Some(_) if objects.locks().len() > 1 => Ok(Locks::File),
            Some(cell) => Err(self
                .not_frozen(ErrorKind::NotFound)
                .because(format!(
                    "{} is missing or out of date, so Terraform does not lock it there",
                    cell.address()
                ))
                .with_hint("Name the table that it uses, or also set use_lockfile.")),
        }
    }

    /// `None` unless there is a freeze.
    fn frozen_already(
        &self,
        report: &LockReport,
        locks: &Locks,
        duration: Option<Duration>,
        options: &LockOptions,
    ) -> Option<Result<Frozen>> {
        let lock = report.freeze()?.clone();
        let needed = if matches!(locks, Locks::File) { 1 } else { usize::MAX };
        let mut natives = report.snapshot.native.iter().take(needed);
        let has_all = natives.all(|holder| holder.as_ref().and_then(Holder::freeze).is_some());
        // An earlier run of the same job has a head start.
        let is_same_job = lock.reason == options.reason;
        let head_start = lock.age.filter(|_| is_same_job).unwrap_or_default();
        let began = UNIX_EPOCH + report.snapshot.now.unix().saturating_sub(head_start);
        let lasts = |until: SystemTime| {
            duration.is_some_and(|asked| until.duration_since(began).is_ok_and(|it| it >= asked))
        };
        let shortfall = match lock.freeze?.until() {
            _ if !has_all => "under only one of its two locks",
            Some(until) if !lasts(until) => "which ends sooner",
            _ => return Some(Ok(Frozen { lock, is_new: false })),
        };
        Some(Err(self
            .not_frozen(ErrorKind::Conflict)
            .because(format!("it is already frozen by {lock}, {shortfall}"))
            .with_hint("Thaw it first. That lets in any apply that is waiting, so look with `tflatch locks`.")))
    }
}
