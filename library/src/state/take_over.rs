//! Pushing under the lock of a run that has ended, so that nobody who waits for it comes between.

use std::time::Duration;

use tflatch_store::{Error, ErrorKind, Holder, LockId, Result, Version};

use super::{Overwrite, State};
use crate::driver::{LockOptions, Wait};
use crate::format::StateFile;
use crate::lock::{ExclusiveLock, Hold, LockReport};

impl State {
    /// Like [`push_returning_serial`](Self::push_returning_serial), under the lock `id` of a run that has
    /// ended, which is then freed.
    ///
    /// For a wrapped run it first waits out the lease, and fails with [`ErrorKind::Locked`] if that is
    /// renewed. The caller must still know that the run has ended, as an apply can outlive its wrapper.
    pub async fn push_under(
        &self,
        id: &LockId,
        file: &StateFile,
        what: Overwrite,
        options: &LockOptions,
    ) -> Result<Option<(Version, u64)>> {
        let report = options.interrupt.unless_stopped(self.once_ended(id, options)).await?;
        let holders = &report.snapshot.native;
        // The id of a wrapped apply's turn stands for the lock that Terraform took in it.
        let listed = report.find(id).and_then(|holder| holder.id.as_ref());
        let named =
            holders.iter().flatten().find(|it| listed.is_some() && it.printed_id() == listed);
        let Some(id) = named.filter(|it| !it.only_reads()).and_then(Holder::id) else {
            return Err(Error::new(ErrorKind::NotFound, format!("did not overwrite {}", self.address()))
                .because(format!("no writer holds it with the id \"{id}\""))
                .with_hint("Check with `tflatch state history` that nobody has written since. Then push without naming a lock."));
        };
        let mark = report.find(id).and_then(|holder| holder.unsaved());
        if what != Overwrite::Force
            && let Some(mark) = &mark
            && !mark.may_replace(self.version().await?.as_ref())
        {
            return Err(self.written_since());
        }
        let mut objects = self.objects();
        // A run may have died between its two locks. The one that it has left keeps out its like.
        if let Some(locking) = &mut objects.locking {
            let locks = std::mem::take(&mut locking.locks).into_iter().zip(holders);
            locking.locks =
                locks.filter(|(_, holder)| holder.is_some()).map(|(lock, _)| lock).collect();
        }
        let lock = ExclusiveLock(Hold::adopt(objects, id.clone(), options));
        let pushed = self.push_with(&lock, file, what).await?;
        if pushed.is_none() && mark.is_none() {
            return Err(self
                .refusal("the file is the stored state already, so it may be an earlier run's")
                .with_hint(format!(
                    "Check what the run with that lock has changed. Then free it with: {}",
                    self.command_line().force_unlock(listed)
                )));
        }
        let freed = self.force_unlock(id).await;
        freed
            .map(|()| pushed)
            .map_err(|error| error.context("stored the state, but its lock stays"))
    }

    /// The locks, once no live run answers for `id`.
    async fn once_ended(&self, id: &LockId, options: &LockOptions) -> Result<LockReport> {
        const INTERVAL: Duration = Duration::from_secs(1);
        let (mut silence, mut waited) = (None, Duration::ZERO);
        loop {
            let report = self.locks().await?;
            let Some(holder) = report.find(id).filter(|holder| holder.is_alive()) else {
                return Ok(report);
            };
            if holder.renewed < silence || waited > *LockOptions::LEASES.end() {
                return Err(Error::new(
                    ErrorKind::Locked,
                    format!("did not overwrite {}", self.address()),
                )
                .because(format!("{holder} is still running"))
                .with_hint("Wait for it to end."));
            }
            let wait = Wait::held_by(vec![holder.clone()], 1, waited);
            options.observer.iter().for_each(|observer| observer(&wait));
            (silence, waited) = (holder.renewed, waited + INTERVAL);
            tokio::time::sleep(INTERVAL).await;
        }
    }

    /// The lock of a failed save, if `file` is what that waits for.
    pub(super) async fn unsaved_lock(&self, file: &StateFile, what: Overwrite) -> Option<LockId> {
        let is_awaited = |serial| what == Overwrite::Force || file.serial() >= serial;
        let mut holders = self.locks().await.ok()?.holders.into_iter();
        holders.find(|holder| holder.unsaved_serial().is_some_and(is_awaited))?.id
    }
}
