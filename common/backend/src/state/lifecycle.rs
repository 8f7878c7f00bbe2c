//! Creating and deleting a workspace.

use super::outline::Outline;
use super::write::store_digest;
use super::{State, StateFile};
use crate::adapter::{LedgerCell, Parts, Payload};
use crate::lock::requests::read_ledger;
use crate::retry::{remove_while, repeatable};
use crate::{Deletion, Error, ErrorKind, LockId, LockOptions, Result, Version};

impl State {
    pub(crate) async fn create(
        &self,
        initial: Option<&StateFile>,
        options: &LockOptions,
    ) -> Result<()> {
        let exists = || {
            Error::new(
                ErrorKind::Conflict,
                format!("workspace \"{}\" already exists", self.workspace),
            )
            .with_hint("Select it, or choose another name.")
        };
        if options.interrupt.unless_stopped(self.exists()).await? {
            return Err(exists());
        }
        let file = match initial {
            Some(file) => file.with_new_lineage().await?,
            None => StateFile::empty().await?,
        };
        let store = async |lock: &crate::ExclusiveLock| lock.store(file.payload, None).await;
        match self.exclusively("workspace-new", options, store).await {
            Err(error) if error.kind() == ErrorKind::Conflict => Err(exists()),
            result => result.map(drop),
        }
    }

    /// As [`MultiState::delete_workspace`](crate::MultiState::delete_workspace).
    #[doc(hidden)]
    pub async fn delete(&self, what: Deletion, options: &LockOptions) -> Result<()> {
        let refuse =
            |kind| Error::new(kind, format!("cannot delete workspace \"{}\"", self.workspace));
        if self.workspace.is_default() {
            return Err(refuse(ErrorKind::Invalid).because("it always exists"));
        }
        let parts = self.parts();
        if !options.interrupt.unless_stopped(self.exists()).await? {
            return Err(refuse(ErrorKind::NotFound)
                .because(format!("there is no {}", self.address()))
                .with_hint("List the workspaces to check the name."));
        }

        let lock = self.lock_for("workspace-delete", options).await?;
        let check = async {
            let seen = stored_version(lock.parts()).await?;
            if what == Deletion::IfEmpty
                && let Some(reason) = reason_to_keep(lock.parts()).await?
            {
                return Err(refuse(ErrorKind::Conflict).because(reason).with_hint(
                    "Destroy its resources first, or force the deletion and lose track of them.",
                ));
            }
            if what == Deletion::Force
                && self.rescue_file.is_some()
                && let Some(stored) = super::read_unchecked(lock.parts().state.as_ref()).await?
            {
                self.rescue(&Payload::collect(stored).await?).await?;
            }
            Ok(seen)
        };
        let deleted = async {
            let seen = lock.unless_cancelled(check).await?;
            lock.change(|parts, id| async move { delete_objects(&parts, seen.as_ref(), &id).await })
                .await
        }
        .await;
        let released = lock.release_unchecked().await;
        deleted.and(released)?;
        let Some(locking) = &parts.locking else { return Ok(()) };
        // The workspace is gone, and a ledger that outlives it does no harm.
        options
            .interrupt
            .with_grace(delete_if_idle(locking.ledger.as_ref()))
            .await
            .unwrap_or(Ok(()))
    }
}

async fn reason_to_keep(parts: &Parts) -> Result<Option<String>> {
    let Some(reader) = super::read(parts).await? else { return Ok(None) };
    Ok(
        match Outline::read(reader)
            .await?
            .map(|outline| outline.contents.map(|c| c.managed_instances))
        {
            Ok(Some(0)) => None,
            Ok(Some(count)) => Some(format!("its state tracks {count} resource instance(s)")),
            Ok(None) => Some("its state is encrypted, so it may track resources".into()),
            Err(problem) => Some(format!("its state may track resources: {problem}")),
        },
    )
}

/// Unlike [`State::version`], this counts an object of no bytes.
pub(crate) async fn stored_version(parts: &Parts) -> Result<Option<Version>> {
    let stat = repeatable(&parts.state.address(), || parts.state.stat()).await?;
    Ok(stat.map(|stat| stat.version))
}

/// Removes the version of the state that was `seen`, if any, so a late request spares the next.
/// The digest goes first: a state without one can be read, but one without a state blocks stock.
pub(crate) async fn delete_objects(
    parts: &Parts,
    seen: Option<&Version>,
    lock: &LockId,
) -> Result<()> {
    if let Some(cell) = &parts.digest {
        store_digest(cell.as_ref(), None).await?;
    }
    let (object, address) = (&parts.state, parts.state.address());
    let Some(version) = seen else { return Ok(()) };
    remove_while(&address, || async {
        match object.stat().await? {
            None => Ok(None),
            Some(stat) if stat.version == *version => object.delete(seen, lock).await.map(Some),
            Some(_) => Err(Error::new(ErrorKind::Conflict, format!("did not delete {address}"))
                .because("somebody has written it without the lock")
                .with_hint("Check what it holds now, and try again.")),
        }
    })
    .await
}

/// If anybody has arrived meanwhile, the ledger is theirs.
pub(crate) async fn delete_if_idle(cell: &dyn LedgerCell) -> Result<()> {
    remove_while(&cell.address(), || async {
        match read_ledger(cell).await?.stored {
            Some((ledger, version)) if ledger.is_idle() => cell.delete(&version).await.map(Some),
            _ => Ok(None),
        }
    })
    .await
}
