//! Keeping a lease alive.

use std::time::Duration;

use super::{Client, Failure, Goal, Loss, Task};
use crate::time::Lease;
use crate::{Action, Ledger};

/// Up to this many entries, leases are exactly as configured on every store.
const CROWD: u32 = 4;

impl Client {
    pub(super) fn hold(&mut self) -> Action {
        self.pacing.made_progress();
        // Jitter keeps readers that arrived together from renewing together.
        let pause = self.renewal_interval() * (300 + self.entropy.percent()) / 400;
        self.sleep(pause, Task::Watch(0))
    }

    /// A renewal removes nobody. After an outage, everyone who is not in another's way carries on.
    pub(super) fn revise_to_renew(&mut self, ledger: &mut Ledger) -> Result<(), Failure> {
        // A writer that has lost its turn is still alone, because it has the native lock.
        if self.request.goal == Goal::Read && ledger.entry(&self.id).is_none() {
            return Err(Failure::Lost(self.eviction()));
        }
        ledger.renew(&self.id, self.fresh_lease(ledger));
        if self.request.goal == Goal::Turn {
            ledger.start(&self.id);
            self.claim_orphans(ledger);
        }
        Ok(())
    }

    /// Why this client is no longer in the ledger.
    pub(super) fn eviction(&self) -> Loss {
        let expired = self.lease.is_some_and(|lease| lease.expired(self.store_now));
        if expired { Loss::Expired } else { Loss::Removed }
    }

    /// Stretched in a crowd, so that renewals use at most half of the writes that the store allows.
    pub(super) fn fresh_lease(&self, ledger: &Ledger) -> Lease {
        const RENEWALS_PER_LEASE: u32 = 4;
        let entries = u32::try_from(ledger.entries().count()).unwrap_or(u32::MAX);
        let writes =
            if entries > CROWD { entries.saturating_mul(2 * RENEWALS_PER_LEASE) } else { 0 };
        let stretched = self.request.write_interval.saturating_mul(writes);
        Lease::new(self.store_now, self.request.lease.max(stretched))
    }

    pub(super) fn renewal_interval(&self) -> Duration {
        self.lease.unwrap_or(Lease::new(self.store_now, self.request.lease)).renewal_interval()
    }
}
