//! A change freeze, in a form that callers can show.

use std::fmt;
use std::time::{SystemTime, UNIX_EPOCH};

use jiff::Timestamp;
use serde::{Deserialize, Serialize};
use tflatch_protocol::StoreTime;

/// What makes a lock a [freeze](crate::State::freeze). `Display` says how long it lasts.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Freeze {
    until: Option<Timestamp>,
    #[serde(rename = "ended")]
    pub(crate) has_ended: bool,
}

impl Freeze {
    pub(crate) fn new(freeze: tflatch_protocol::Freeze, now: StoreTime) -> Self {
        let until = freeze.until.and_then(|until| (UNIX_EPOCH + until.unix()).try_into().ok());
        Self { until, has_ended: freeze.has_ended(now) }
    }

    /// When it ends by itself, by the store's clock. `None` if it lasts until it is thawed.
    pub fn until(&self) -> Option<SystemTime> {
        self.until.and_then(|until| until.try_into().ok())
    }

    /// Whether it is over, so that the next tflatch client to ask for the lock lifts it. Until then
    /// it still stops Terraform.
    pub fn has_ended(&self) -> bool {
        self.has_ended
    }
}

impl fmt::Display for Freeze {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.until {
            _ if self.has_ended => {
                f.write_str("until a thaw or a wrapped run that takes this lock, as it has ended")
            }
            Some(until) => write!(f, "until {}", until.strftime("%Y-%m-%d %H:%M:%S UTC")),
            None => f.write_str("until it is thawed"),
        }
    }
}
