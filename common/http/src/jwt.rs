//! JSON Web Tokens, signed with RS256.

use aws_lc_rs::rand::SystemRandom;
use aws_lc_rs::signature::{RSA_PKCS1_SHA256, RsaKeyPair};
use base64::prelude::{BASE64_URL_SAFE_NO_PAD, Engine};
use serde_json::Value;

/// The private key with which a client proves who it is to a token service.
pub struct JwtKey(RsaKeyPair);

impl JwtKey {
    /// `None` unless `der` is an RSA key of at least 2048 bits.
    pub fn from_pkcs8(der: &[u8]) -> Option<Self> {
        RsaKeyPair::from_pkcs8(der).ok().map(Self)
    }

    /// A token in compact form. `header` is an object that names the key; the algorithm is added.
    pub fn sign(&self, header: &Value, claims: &Value) -> Option<String> {
        let mut header = header.as_object()?.clone();
        header.extend([("alg".into(), "RS256".into()), ("typ".into(), "JWT".into())]);
        let parts = [&header.into(), claims].map(|part: &Value| encode(part.to_string()));
        let signed = parts.join(".");
        let mut signature = vec![0; self.0.public_modulus_len()];
        let random = SystemRandom::new();
        self.0.sign(&RSA_PKCS1_SHA256, &random, signed.as_bytes(), &mut signature).ok()?;
        Some(format!("{signed}.{}", encode(signature)))
    }
}

fn encode(bytes: impl AsRef<[u8]>) -> String {
    BASE64_URL_SAFE_NO_PAD.encode(bytes)
}
