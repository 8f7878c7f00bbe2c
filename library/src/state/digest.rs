//! Comparing a state with its digest, and mending the digest.

use tflatch_store::{Error, ErrorKind, Objects, Result};

use super::State;
use crate::driver::LockOptions;
use crate::object::read::{DIGEST_WINDOW, load_unchecked, read_digest};
use crate::object::write::store_digest;
use crate::retry::Backoff;

/// A state's MD5 as recorded beside it, and as it really is. Both are lower-case hex.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Digests {
    /// `None` if there is none, or none that Terraform would take notice of.
    pub recorded: Option<String>,
    /// `None` if there is no state.
    pub actual: Option<String>,
}

impl Digests {
    /// Whether the state can be read. Terraform skips the check if no digest is recorded.
    pub fn agree(&self) -> bool {
        self.recorded.is_none() || self.recorded == self.actual
    }

    async fn read(objects: &Objects) -> Result<Option<Self>> {
        let Some(cell) = &objects.digest else { return Ok(None) };
        let recorded = read_digest(cell.as_ref()).await?.map(|digest| digest.to_lowercase());
        let actual = load_unchecked(objects.state.as_ref()).await?.map(|(_, it)| it.md5_hex());
        Ok(Some(Self { recorded, actual }))
    }
}

impl State {
    /// Reads the state and its digest without a lock. `None` on a backend that keeps no digest.
    pub async fn digests(&self) -> Result<Option<Digests>> {
        Digests::read(&self.objects()).await
    }

    /// Like [`digests`](Self::digests), but gives a writer that is at work the time to store its
    /// digest.
    pub(crate) async fn settled_digests(&self) -> Result<Option<Digests>> {
        let mut backoff = Backoff::new(DIGEST_WINDOW);
        loop {
            let is_in_use =
                self.locks().await.is_ok_and(|it| !it.is_free() && it.freeze().is_none());
            let digests = self.digests().await?;
            if digests.as_ref().is_none_or(Digests::agree) || !is_in_use || !backoff.pause().await {
                return Ok(digests);
            }
        }
    }

    /// Records the digest that `seen` found the state to have, under the exclusive lock.
    ///
    /// Fails with [`ErrorKind::Conflict`] if the state has changed since.
    pub async fn repair_digest(&self, seen: &Digests, options: &LockOptions) -> Result<()> {
        self.exclusively("repair-digest", options, async |lock| {
            let objects = lock.objects();
            let now = lock.unless_cancelled(Digests::read(objects)).await?;
            let Some((cell, now)) = objects.digest.as_ref().zip(now) else { return Ok(()) };
            if now.actual != seen.actual {
                let message = format!("did not change {}", cell.address());
                return Err(Error::new(ErrorKind::Conflict, message)
                    .because("the state has changed since it was checked")
                    .with_hint("Check it again."));
            }
            lock.confirm().await?;
            store_digest(cell.as_ref(), now.actual.as_deref(), None).await
        })
        .await
    }
}
