//! The applies that have locked through this server, which it serves to their end after a stop.

use std::collections::HashMap;
use std::sync::{Mutex, MutexGuard, PoisonError};
use std::time::Duration;

use tflatch_backend::desk::Guest;
use tokio_util::sync::{CancellationToken, DropGuard};

use crate::call::Call;
use crate::limits;
use crate::target::Target;

/// A writer may unlock through another replica, or be forced out.
const POLL_INTERVAL: Duration = Duration::from_secs(1);

/// A state has one at a time.
#[derive(Default)]
pub(crate) struct Writers(Mutex<HashMap<Target, (Guest, DropGuard)>>);

impl Writers {
    /// Keeps the server from stopping for as long as `guest` has the exclusive lock.
    pub(crate) fn follow(&self, call: &Call, guest: &Guest) {
        let ended = CancellationToken::new();
        self.all().insert(call.target.clone(), (guest.clone(), ended.clone().drop_guard()));
        let (desk, guest, interrupt) =
            (call.desk.clone(), guest.clone(), call.service.interrupt.clone());
        call.service.rules.stays.spawn(async move {
            let is_done = async {
                interrupt.stopped().await;
                let has_gone = async {
                    while desk.is_held_by(&guest).await.unwrap_or(true) {
                        tokio::time::sleep(POLL_INTERVAL).await;
                    }
                };
                tokio::time::timeout(limits::STOP_TIME, has_gone).await
            };
            tokio::select! {
                _ = is_done => {}
                () = ended.cancelled() => {}
                () = interrupt.cancelled() => {}
            }
        });
    }

    pub(crate) fn forget(&self, target: &Target, guest: &Guest) {
        let mut all = self.all();
        if all.get(target).is_some_and(|(known, _)| known == guest) {
            all.remove(target);
        }
    }

    fn all(&self) -> MutexGuard<'_, HashMap<Target, (Guest, DropGuard)>> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }
}
