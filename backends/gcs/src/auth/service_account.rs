//! A service account's key. Google accepts a JWT that the account signs itself, so signing in with
//! one takes no request.

use std::time::UNIX_EPOCH;

use rustls_pki_types::PrivatePkcs8KeyDer;
use rustls_pki_types::pem::PemObject;
use serde::Deserialize;
use serde_json::json;
use tflatch_backend::Result;
use tflatch_http::JwtKey;

use super::service::{Service, Token};
use super::{CLOUD_SCOPE, Context};

/// Google refuses a token from the future, and this machine's clock may be a little fast.
const BACKDATING_SECONDS: u64 = 10;
/// The most that Google accepts.
const LIFETIME_SECONDS: u64 = 3600;

#[derive(Deserialize)]
pub(super) struct ServiceAccount {
    pub(super) client_email: String,
    private_key: String,
    private_key_id: Option<String>,
}

impl ServiceAccount {
    pub(super) fn token(&self, context: &Context) -> Result<Token> {
        let service = Service::new(&context.http, "cannot sign in with the service account key");
        let unusable = || service.denied("its private_key must be an RSA key in PKCS #8");
        self.jwt().map(|jwt| Token::new(jwt, None)).ok_or_else(unusable)
    }

    fn jwt(&self) -> Option<String> {
        let der = PrivatePkcs8KeyDer::from_pem_slice(self.private_key.as_bytes()).ok()?;
        let header = self.private_key_id.as_ref().map_or(json!({}), |id| json!({ "kid": id }));
        let now = UNIX_EPOCH.elapsed().unwrap_or_default().as_secs();
        let issued = now.saturating_sub(BACKDATING_SECONDS);
        let claims = json!({
            "iss": self.client_email,
            "sub": self.client_email,
            "scope": CLOUD_SCOPE,
            "iat": issued,
            "exp": issued + LIFETIME_SECONDS,
        });
        JwtKey::from_pkcs8(der.secret_pkcs8_der())?.sign(&header, &claims)
    }
}
