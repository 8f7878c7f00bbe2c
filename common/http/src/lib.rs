//! What the cloud backends share: the HTTP client, the reading of its answers, and the keeping
//! of tokens.
//!
//! This crate is internal, and any release may change it. Only `tflatch` is a stable interface.

mod answers;
mod cache;
mod client;
mod routes;

pub use crate::answers::{
    HIDDEN, UNREACHABLE_HINT, describe, excerpt, is_inconclusive, may_pass, no_answer, small_body,
    store_time, unconfirmed, without_secrets,
};
pub use crate::cache::{Cache, Expiring};
pub use crate::client::{Http, Transport};
