//! The promises, as checks of a history.

mod facts;
mod liveness;
mod safety;

pub use self::facts::{Facts, Life};
use crate::world::Run;

/// Names the promise that was broken, then says how.
pub type Verdict = Result<(), String>;

pub fn check(run: &Run) -> Result<Facts<'_>, String> {
    let facts = Facts::gather(run);
    safety::no_foreign_lock_is_removed(&facts)?;
    safety::no_entry_is_removed_early(&facts)?;
    safety::writers_are_alone(&facts)?;
    safety::confirmed_reads_saw_no_write(&facts)?;
    safety::no_update_is_lost(&facts)?;
    liveness::arrival_order_is_kept(&facts)?;
    liveness::healthy_clients_keep_their_locks(&facts)?;
    liveness::refusals_have_a_reason(&facts)?;
    liveness::the_dead_block_for_one_lease(&facts)?;
    liveness::nothing_is_left_behind(&facts)?;
    Ok(facts)
}

macro_rules! ensure {
    ($condition:expr, $($message:tt)*) => {
        let holds: bool = $condition;
        if !holds {
            return Err(format!($($message)*));
        }
    };
}
use ensure;
