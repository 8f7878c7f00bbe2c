//! Deleting a workspace.

use super::write::store_digest;
use super::{State, file};
use crate::adapter::{LedgerCell, Parts};
use crate::lock::requests::read_ledger;
use crate::retry::repeatable;
use crate::{Deletion, Error, ErrorKind, ExclusiveLock, LockOptions, Result};

impl State {
    pub(crate) async fn delete(&self, what: Deletion, options: &LockOptions) -> Result<()> {
        let refuse =
            |kind| Error::new(kind, format!("cannot delete workspace \"{}\"", self.workspace));
        if self.workspace.is_default() {
            return Err(refuse(ErrorKind::Invalid).because("it always exists"));
        }
        let parts = self.parts();
        let object = parts.state.as_ref();
        if self.is_new().await? && repeatable(&object.address(), || object.stat()).await?.is_none()
        {
            return Err(refuse(ErrorKind::NotFound)
                .because(format!("there is no {}", object.address()))
                .with_hint("List the workspaces to check the name."));
        }

        let lock = self.lock_exclusive(&options.clone().operation("workspace-delete")).await?;
        let deleted = async {
            if what == Deletion::IfEmpty
                && let Some(reason) = reason_to_keep(lock.parts()).await?
            {
                return Err(refuse(ErrorKind::Invalid).because(reason).with_hint(
                    "Destroy its resources first, or force the deletion and lose track of them.",
                ));
            }
            delete_objects(&lock).await
        }
        .await;
        let released = lock.release_unchecked().await;
        deleted.and(released)?;
        match &parts.locking {
            Some(locking) => delete_if_idle(locking.ledger.as_ref()).await,
            None => Ok(()),
        }
    }
}

async fn reason_to_keep(parts: &Parts) -> Result<Option<String>> {
    let Some(reader) = super::read(parts).await? else { return Ok(None) };
    Ok(match file::Summary::read(reader).await? {
        Ok(summary) => match summary.managed_instances() {
            None => {
                Some("its state is encrypted or in an old format, so it may track resources".into())
            }
            Some(0) => None,
            Some(count) => Some(format!("its state tracks {count} resource instance(s)")),
        },
        Err(problem) => Some(format!("its state may track resources: {problem}")),
    })
}

/// The digest goes first: a state without one can be read, but one without a state blocks stock.
async fn delete_objects(lock: &ExclusiveLock) -> Result<()> {
    lock.confirm().await?;
    let parts = lock.parts();
    if let Some(cell) = &parts.digest {
        store_digest(cell.as_ref(), None).await?;
    }
    repeatable(&parts.state.address(), || parts.state.delete(lock.id())).await
}

/// If anybody has arrived meanwhile, the ledger is theirs.
async fn delete_if_idle(cell: &dyn LedgerCell) -> Result<()> {
    let address = cell.address();
    if let Some((ledger, version)) = repeatable(&address, || read_ledger(cell)).await?.stored
        && ledger.is_idle()
    {
        repeatable(&address, || cell.delete(&version)).await?;
    }
    Ok(())
}
