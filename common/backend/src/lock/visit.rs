//! One visit to a store, on behalf of a server's guests.

use std::sync::Arc;
use std::time::Duration;

use tflatch_protocol::{Answer, Client, Errand, Goal};

use super::driver::Driver;
use super::{LockOptions, hold};
use crate::adapter::Parts;
use crate::{Error, ErrorKind, Result};

/// How long a server that dies while it closes a group is in the way.
const CLOSER_LEASE: Duration = Duration::from_secs(10);

/// The outcome of each errand. The settings must ask for locks that outlast the process.
pub(crate) async fn visit(
    parts: Parts,
    errands: Arc<[Errand]>,
    options: &LockOptions,
    max_age: Duration,
) -> Vec<Result<Answer>> {
    let (count, options) = (errands.len(), options.clone().lease(CLOSER_LEASE).who("").reason(""));
    let unanswered = || Error::new(ErrorKind::Other, "the lock protocol gave no answer");
    let request = parts.locking.as_ref().ok_or_else(unanswered);
    let (client, action) = match request.and_then(|locking| options.request(Goal::Read, locking)) {
        Ok(request) => Client::visit(request, hold::seed(), errands, max_age),
        Err(error) => return vec![Err(error); count],
    };
    let mut driver = Driver::new(Arc::new(parts), client, &options, None);
    let failure = driver.run(action).await.err().unwrap_or_else(unanswered);
    let answers = driver.client().answers().into_iter();
    answers.map(|answer| answer.ok_or_else(|| failure.clone())).collect()
}
