//! Storing a guest's state.

use super::{Denial, Guest};
use crate::adapter::{Parts, Payload};
use crate::state::{self, Edition};
use crate::{Error, ErrorKind, ExclusiveLock, LockReport, Result, State, StateFile, Version};

/// A conflict under the lock comes from another copy of one of the guest's own requests.
const MAX_ATTEMPTS: usize = 3;

/// A whole state that has been received and checked.
pub struct Upload {
    payload: Payload,
    edition: Edition,
}

impl Upload {
    /// Fails with [`ErrorKind::Invalid`] unless it is a state with the digest `md5`. Without a digest,
    /// only parsing all of it shows that it is whole.
    pub async fn check(payload: Payload, md5: Option<[u8; 16]>) -> Result<Self> {
        if md5.is_some_and(|md5| md5 != payload.md5()) {
            return Err(Error::new(ErrorKind::Invalid, "the body does not match its Content-MD5")
                .with_hint("Nothing was stored. Send it again."));
        }
        if let Some(edition) = Edition::read(payload.body()).await?.filter(|_| md5.is_some()) {
            return Ok(Self { payload, edition });
        }
        let file = StateFile::check(payload.body(), "the body").await?;
        let edition = Edition { serial: file.serial(), lineage: file.lineage().to_owned() };
        Ok(Self { payload: file.payload, edition })
    }

    /// The length in bytes.
    pub fn size(&self) -> u64 {
        self.payload.size()
    }

    /// Rises with each change of the state.
    pub fn serial(&self) -> u64 {
        self.edition.serial
    }

    /// An apply only ever raises the serial, so a lower one is a late copy of an earlier write.
    /// Other operations, such as `state push -force`, may lower it on purpose.
    fn check_against(&self, stored: &Stored, operation: &str) -> Result<(), Denial> {
        let Edition { serial, lineage } = &self.edition;
        let is_later = |stored: &Edition| stored.lineage == *lineage && stored.serial > *serial;
        let is_late =
            operation.starts_with("OperationType") && stored.edition.as_ref().is_some_and(is_later);
        if is_late { Err(Denial::Outdated) } else { Ok(()) }
    }

    pub(super) async fn store_under(
        &self,
        lock: &ExclusiveLock,
        operation: &str,
    ) -> Result<Version, Denial> {
        let stored = Stored::read(lock.parts()).await?;
        self.check_against(&stored, operation)?;
        match lock.store(self.payload.clone(), stored.version.as_ref()).await {
            Err(error) if error.kind() == ErrorKind::LockLost => Err(Denial::NotHolder),
            outcome => Ok(outcome?),
        }
    }
}

#[derive(Default)]
struct Stored {
    version: Option<Version>,
    edition: Option<Edition>,
}

impl Stored {
    /// Ignores the digest, so that repeating a write that was cut off before it mends that.
    async fn read(parts: &Parts) -> Result<Self> {
        state::persistently(|| async {
            let Some(reader) = state::read_unchecked(parts.state.as_ref()).await? else {
                return Ok(Self::default());
            };
            let version = Some(reader.version().clone());
            Ok(Self { version, edition: Edition::read(reader).await? })
        })
        .await
    }
}

/// The version is read before the lock is confirmed, so it cannot be one that a successor wrote.
pub(super) async fn as_tenant(
    state: &State,
    guest: &Guest,
    upload: &Upload,
) -> Result<Version, Denial> {
    let parts = state.parts();
    let mut attempts = 0;
    loop {
        let stored = Stored::read(&parts).await?;
        let report = state::persistently(|| LockReport::read(parts.locking.as_ref())).await?;
        let Some((tenant, lock)) = report.tenancy_of(&guest.id, &guest.user) else {
            return Err(report.ledger_error.map_or(Denial::NotHolder, Denial::Failed));
        };
        upload.check_against(&stored, &tenant.operation)?;
        attempts += 1;
        match state::write(&parts, &upload.payload, stored.version.as_ref(), lock).await {
            Err(error) if error.kind() == ErrorKind::Conflict && attempts < MAX_ATTEMPTS => {}
            Err(error) if error.kind() == ErrorKind::LockLost => return Err(Denial::Lost),
            outcome => return Ok(outcome?),
        }
    }
}
