//! Keeping a token for as long as it is good.

use std::sync::Arc;
use std::time::Duration;

use tflatch_backend::Result;
use tokio::sync::Mutex;
use tokio::time::Instant;

use super::SignIn;
use super::service::Token;

/// For a token whose issuer gives none.
const ASSUMED_LIFETIME: Duration = Duration::from_secs(10 * 60);
/// Covers the slowest request. A short-lived token is renewed half way instead.
const RENEWAL_MARGIN: Duration = Duration::from_secs(3 * 60);
/// An early renewal must not use up the deadline of the request that waits for it.
const EARLY_RENEWAL_TIMEOUT: Duration = Duration::from_secs(5);
const PAUSE_AFTER_FAILURE: Duration = Duration::from_secs(20);

/// Signs in when a request needs it. A failure is never remembered.
pub(crate) struct Tokens {
    sign_in: SignIn,
    /// Locked while signing in, so that simultaneous requests share the result.
    kept: Mutex<Option<Kept>>,
}

struct Kept {
    token: Arc<Token>,
    renew_at: Instant,
    expires_at: Instant,
}

/// A token, for one request.
pub(crate) struct Grant {
    pub(crate) token: Arc<Token>,
    is_new: bool,
}

impl Tokens {
    pub(crate) fn new(sign_in: SignIn) -> Self {
        Self { sign_in, kept: Mutex::new(None) }
    }

    pub(crate) fn describe(&self) -> Result<String> {
        self.sign_in.describe()
    }

    pub(crate) async fn grant(&self) -> Result<Grant> {
        let mut slot = self.kept.lock().await;
        let Some(kept) = slot.as_mut().filter(|kept| Instant::now() < kept.expires_at) else {
            let token = slot.insert(self.fetch().await?).token.clone();
            return Ok(Grant { token, is_new: true });
        };
        if Instant::now() >= kept.renew_at {
            kept.renew_at = Instant::now() + PAUSE_AFTER_FAILURE;
            match tokio::time::timeout(EARLY_RENEWAL_TIMEOUT, self.fetch()).await {
                Ok(Ok(renewed)) => *kept = renewed,
                Ok(Err(error)) => tracing::debug!(%error, "keeping the old token"),
                Err(_) => tracing::debug!("keeping the old token: renewal is slow"),
            }
        }
        Ok(Grant { token: kept.token.clone(), is_new: false })
    }

    /// Forgets a token that the store has refused, and tells whether another might do better.
    pub(crate) async fn withdraw(&self, grant: &Grant) -> bool {
        self.kept.lock().await.take_if(|kept| Arc::ptr_eq(&kept.token, &grant.token));
        !grant.is_new && self.sign_in.can_renew()
    }

    async fn fetch(&self) -> Result<Kept> {
        let asked_at = Instant::now();
        let token = self.sign_in.token().await?;
        let lifetime = token.lifetime.unwrap_or(ASSUMED_LIFETIME);
        let expires_at = asked_at + lifetime;
        let renew_at = expires_at - RENEWAL_MARGIN.min(lifetime / 2);
        Ok(Kept { token: Arc::new(token), renew_at, expires_at })
    }
}
