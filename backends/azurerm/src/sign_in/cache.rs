//! Credentials that are renewed before they run out.

use std::time::{Duration, SystemTime, UNIX_EPOCH};

use serde_json::Value;
use tflatch_backend::Result;
use tokio::sync::Mutex;

/// How long before its end a credential is renewed. Also the life of one that states no end.
const MARGIN: Duration = Duration::from_secs(5 * 60);
/// Leaves the request that waits for it time to go ahead with the old credential.
const EARLY_RENEWAL_TIMEOUT: Duration = Duration::from_secs(5);

pub(super) struct Expiring<T> {
    value: T,
    /// By the wall clock, which unlike a monotonic one runs on while a laptop sleeps.
    obtained: SystemTime,
    life: Duration,
}

impl<T> Expiring<T> {
    pub(super) fn never(value: T) -> Self {
        Self { value, obtained: SystemTime::now(), life: Duration::MAX }
    }

    /// Takes the life from a token service's answer. Some services put numbers in strings.
    pub(super) fn as_stated(value: T, answer: &Value) -> Self {
        let seconds = |name: &str| {
            let number = answer[name].as_u64().or_else(|| answer[name].as_str()?.parse().ok());
            number.map(Duration::from_secs)
        };
        let obtained = SystemTime::now();
        let now = obtained.duration_since(UNIX_EPOCH).unwrap_or_default();
        let until_end = || Some(seconds("expires_on")?.saturating_sub(now));
        Self { value, obtained, life: seconds("expires_in").or_else(until_end).unwrap_or(MARGIN) }
    }

    fn remaining(&self) -> Duration {
        self.life.saturating_sub(self.obtained.elapsed().unwrap_or_default())
    }

    fn is_fresh(&self) -> bool {
        self.remaining() > MARGIN.min(self.life / 2)
    }
}

pub(super) struct Cache<T>(Mutex<Option<Expiring<T>>>);

impl<T> Default for Cache<T> {
    fn default() -> Self {
        Self(Mutex::new(None))
    }
}

impl<T: Clone> Cache<T> {
    /// Awaits `renew` only if need be. While the old credential lasts, a failure to renew is none.
    pub(super) async fn get(&self, renew: impl Future<Output = Result<Expiring<T>>>) -> Result<T> {
        let mut slot = self.0.lock().await;
        let new = match slot.as_ref().filter(|old| !old.remaining().is_zero()) {
            None => renew.await?,
            Some(old) if old.is_fresh() => return Ok(old.value.clone()),
            Some(old) => match tokio::time::timeout(EARLY_RENEWAL_TIMEOUT, renew).await {
                Ok(Ok(new)) => new,
                failed => {
                    let error = failed.ok().and_then(Result::err);
                    tracing::debug!(?error, "keeping the old credential");
                    return Ok(old.value.clone());
                }
            },
        };
        Ok(slot.insert(new).value.clone())
    }

    pub(super) async fn clear(&self) {
        *self.0.lock().await = None;
    }
}

#[cfg(test)]
mod tests {
    use std::future::{pending, ready};

    use serde_json::json;
    use tflatch_backend::Error;

    use super::*;

    fn aged(minutes: u64) -> Cache<&'static str> {
        let mut token = Expiring::as_stated("old", &json!({ "expires_in": "3600" }));
        token.obtained -= Duration::from_secs(minutes * 60);
        Cache(Mutex::new(Some(token)))
    }

    #[tokio::test]
    async fn a_token_is_renewed_early_and_kept_while_that_fails() {
        let renewed = || ready(Ok(Expiring::never("new")));
        let failed = || ready(Err(Error::transient("no answer")));
        assert_eq!(aged(50).get(renewed()).await.unwrap(), "old");
        assert_eq!(aged(56).get(renewed()).await.unwrap(), "new");
        assert_eq!(aged(56).get(failed()).await.unwrap(), "old");
        assert_eq!(aged(56).get(pending()).await.unwrap(), "old");
        assert!(aged(61).get(failed()).await.is_err());
    }

    #[test]
    fn an_end_may_be_stated_as_a_time_or_not_at_all() {
        assert!(!Expiring::as_stated((), &json!({ "expires_on": 1 })).is_fresh());
        assert!(Expiring::as_stated((), &json!({ "expires_on": u64::MAX })).is_fresh());
        assert_eq!(Expiring::as_stated((), &json!({})).life, MARGIN);
    }
}
