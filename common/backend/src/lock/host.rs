//! What the driver takes from the machine that it runs on, apart from Tokio's clock.

use std::sync::Arc;
use std::time::SystemTime;

/// The driver's only sources of chance, so that a simulation can replace them.
pub trait Host: Send + Sync {
    /// A number that no other client will ever draw.
    fn seed(&self) -> u128;

    /// It may be wrong by any amount, and may jump.
    fn wall_clock(&self) -> SystemTime;
}

tokio::task_local! {
    static SIMULATED: Arc<dyn Host>;
}

/// Makes every lock that `work` asks for, or forces, run on `host`.
pub async fn on_host<T>(host: Arc<dyn Host>, work: impl Future<Output = T>) -> T {
    SIMULATED.scope(host, work).await
}

pub(super) fn current() -> Arc<dyn Host> {
    SIMULATED.try_with(Arc::clone).unwrap_or_else(|_| Arc::new(ThisMachine))
}

struct ThisMachine;

impl Host for ThisMachine {
    fn seed(&self) -> u128 {
        uuid::Uuid::new_v4().as_u128()
    }

    fn wall_clock(&self) -> SystemTime {
        SystemTime::now()
    }
}
