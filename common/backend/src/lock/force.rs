//! Freeing a lock on behalf of its holder.

use std::sync::Arc;
use std::time::Duration;

use tflatch_protocol::{Client, Goal, Style, Survey, Target};

use super::driver::Driver;
use super::{LockOptions, hold, requests};
use crate::adapter::{Locking, Parts};
use crate::retry::{Backoff, repeatable};
use crate::{Error, ErrorKind, LockId, Result};

/// A group that someone else is closing stays that closer's for one default lease.
const CLOSER_WINDOW: Duration = Duration::from_secs(65);

pub(crate) async fn force_unlock(parts: Parts, id: &LockId) -> Result<()> {
    let parts = Arc::new(parts);
    let state = parts.state.address();
    let cannot = |kind| Error::new(kind, format!("cannot free \"{id}\" on {state}"));
    let Some(locking) = &parts.locking else {
        return Err(cannot(ErrorKind::NotFound).because("the settings ask for no locking"));
    };
    let Some(mut target) = resolve(locking, id).await? else {
        return Err(cannot(ErrorKind::NotFound)
            .because("no holder or waiter has that id")
            .with_hint("Run `tflatch locks` to see the ids."));
    };
    if target.is_native() && locking.locks.iter().any(|lock| lock.spec().style == Style::Process) {
        return Err(cannot(ErrorKind::Unsupported)
            .because("a running process holds it")
            .with_hint("End that process: a local lock ends with it."));
    }

    let options = LockOptions::new();
    let mut backoff = Backoff::new(CLOSER_WINDOW);
    loop {
        let request = options.request(Goal::Write, locking)?;
        let (client, action) = Client::evict(request, hold::seed(), target.clone());
        Driver::new(parts.clone(), client, &options, None).run(action).await?;
        match resolve(locking, target.id()).await? {
            None => return Ok(()),
            Some(remaining) if backoff.pause().await => target = remaining,
            Some(_) => {
                return Err(cannot(ErrorKind::Locked)
                    .because("another run has begun to release it")
                    .with_hint("Try again when that run's lease has ended."));
            }
        }
    }
}

/// A ledger that cannot be read does not stand in the way of freeing a native lock.
async fn resolve(locking: &Locking, id: &LockId) -> Result<Option<Target>> {
    let mut native = Vec::new();
    for lock in &locking.locks {
        native.push(requests::holder(lock.as_ref(), None).await?);
    }
    let cell = locking.ledger.as_ref();
    let ledger = match repeatable(&cell.address(), || requests::read_ledger(cell)).await {
        Ok(snapshot) => snapshot.stored.map(|(ledger, _)| *ledger),
        Err(error) if error.is_transient() => return Err(error),
        Err(_) => None,
    };
    Ok(Survey { native, ledger }.resolve(id))
}
