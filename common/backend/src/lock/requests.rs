//! Turns the protocol's actions into an adapter's requests.

use tflatch_protocol::{
    Event, Exchange, Finding, FormatError, Holder, Ledger, NativeOp, NativeState, Progress,
    Snapshot, StoreTime,
};

use crate::adapter::{LedgerCell, NativeLock};
use crate::retry::repeatable;
use crate::{Error, ErrorKind, LockId, Result};

pub(crate) async fn read_ledger(cell: &dyn LedgerCell) -> Result<Snapshot> {
    let read = cell.read().await?;
    let decode = |(bytes, version): (bytes::Bytes, _)| {
        decode_ledger(&bytes, &cell.address()).map(|ledger| (Box::new(ledger), version))
    };
    let mut stored = read.stored.map(decode).transpose()?;
    if let Some((ledger, _)) = &mut stored {
        end_leases_of_the_dead(ledger, cell, read.now);
    }
    Ok(Snapshot { stored, now: read.now })
}

/// Among holders and among waiters it stops at the first who lives, as that one is in the way anyhow.
pub(super) fn end_leases_of_the_dead(ledger: &mut Ledger, cell: &dyn LedgerCell, now: StoreTime) {
    let has_died = |id: &&LockId| cell.has_died(id);
    let holders = ledger.holders().map(|entry| &entry.id).take_while(has_died);
    let waiters = ledger.queue.iter().map(|entry| &entry.id).take_while(has_died);
    let closers = ledger.closing.iter().map(|claim| &claim.closer).filter(has_died);
    for dead in holders.chain(waiters).chain(closers).cloned().collect::<Vec<_>>() {
        ledger.end_leases(&dead, now);
    }
}

pub(super) fn decode_ledger(bytes: &[u8], address: &str) -> Result<Ledger> {
    Ledger::decode(bytes).map_err(|problem| {
        let (kind, hint) = match problem {
            FormatError::Newer(_) => (ErrorKind::Unsupported, "Upgrade tflatch."),
            FormatError::Damaged(_) => (
                ErrorKind::Corrupt,
                "It holds no state: clear it with `tflatch force-unlock --all` in its workspace.",
            ),
        };
        Error::new(kind, format!("cannot use the ledger {address}"))
            .because(problem)
            .with_hint(hint)
    })
}

pub(super) async fn send(lock: &dyn NativeLock, op: &NativeOp) -> Result<Event> {
    Ok(match op {
        NativeOp::Read => Event::Native(lock.read().await?),
        NativeOp::ReadAs(id) => Event::Native(lock.read_as(id).await?),
        NativeOp::Put { record, over } => Event::Written(lock.put(record, over.as_ref()).await?),
        NativeOp::Lease(id, over) => Event::Written(lock.lease(id, over).await?),
        NativeOp::Release(holder) => Event::Written(lock.release(holder).await?),
        NativeOp::Tidy(over) => Event::Written(lock.tidy(over.as_ref()).await?),
    })
}

/// Who holds `lock` now.
pub(crate) async fn holder(
    lock: &dyn NativeLock,
    likely: Option<&LockId>,
) -> Result<Option<Holder>> {
    /// Each further round means that the lock changed hands between two requests.
    const MAX_REQUESTS: usize = 40;
    let address = lock.address();
    let mut exchange = Exchange::inspect(lock.spec().style, likely);
    for _ in 0..MAX_REQUESTS {
        let event = repeatable(&address, || send(lock, exchange.op())).await?;
        match exchange.advance(event) {
            Progress::Next(next) => exchange = next,
            Progress::Found(Finding::Seen(NativeState::Held(holder))) => return Ok(Some(*holder)),
            Progress::Found(_) => return Ok(None),
        }
    }
    Err(Error::transient(format!("{address} changes hands too fast to read"))
        .with_hint("Try again."))
}
