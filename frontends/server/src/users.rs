//! Who may do what.

use std::collections::BTreeMap;
use std::fmt;
use std::sync::Arc;

use base64::prelude::{BASE64_STANDARD, Engine};
use http::HeaderValue;
use serde::Deserialize;
use sha2::{Digest, Sha256};
use subtle::ConstantTimeEq;
use uuid::Uuid;

use crate::target::Target;

const HASH_PREFIX: &str = "sha256:";

/// A password that is too random to be guessed, so that a fast hash protects it.
pub struct Token(String);

impl Token {
    /// A fresh one, with 244 random bits.
    #[expect(clippy::new_without_default, reason = "no token is a default")]
    pub fn new() -> Self {
        Self(format!("tflatch_{}{}", Uuid::new_v4().simple(), Uuid::new_v4().simple()))
    }

    /// What the client sends.
    pub fn secret(&self) -> &str {
        &self.0
    }

    /// What the server's configuration holds.
    pub fn hash(&self) -> String {
        format!("{HASH_PREFIX}{}", hex::encode(TokenHash::of(self.0.as_bytes()).0))
    }
}

pub(crate) struct TokenHash([u8; 32]);

impl TokenHash {
    fn of(token: &[u8]) -> Self {
        Self(Sha256::digest(token).into())
    }

    pub(crate) fn parse(text: &str) -> Option<Self> {
        Some(Self(hex::decode(text.strip_prefix(HASH_PREFIX)?).ok()?.try_into().ok()?))
    }
}

/// Each includes those before it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Deserialize)]
#[serde(rename_all = "lowercase")]
pub(crate) enum Role {
    Read,
    /// Takes and releases shared locks of its own.
    Plan,
    /// Takes exclusive locks, writes, and frees others' locks.
    Write,
}

impl fmt::Display for Role {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::Read => "read",
            Self::Plan => "plan",
            Self::Write => "write",
        })
    }
}

/// A role on the states whose backend and workspace match these patterns.
pub(crate) struct Grant {
    pub(crate) backend: String,
    pub(crate) workspace: String,
    pub(crate) role: Role,
}

pub(crate) struct User {
    pub(crate) name: String,
    pub(crate) tokens: Vec<TokenHash>,
    pub(crate) grants: Vec<Grant>,
}

impl User {
    pub(crate) fn may(&self, role: Role, target: &Target) -> bool {
        self.grants.iter().any(|grant| {
            grant.role >= role
                && matches(&grant.backend, &target.backend)
                && matches(&grant.workspace, target.workspace.as_str())
        })
    }
}

#[derive(Default)]
pub(crate) struct Users(BTreeMap<String, Arc<User>>);

impl FromIterator<User> for Users {
    fn from_iter<I: IntoIterator<Item = User>>(users: I) -> Self {
        Self(users.into_iter().map(|user| (user.name.clone(), Arc::new(user))).collect())
    }
}

impl Users {
    /// One who may do anything.
    pub(crate) fn only(name: &str, password: &str) -> Self {
        let grants = vec![Grant { backend: "*".into(), workspace: "*".into(), role: Role::Write }];
        let tokens = vec![TokenHash::of(password.trim().as_bytes())];
        Self::from_iter([User { name: name.to_owned(), tokens, grants }])
    }

    pub(crate) fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    /// Whom an `Authorization` header proves the client to be.
    pub(crate) fn identify(&self, authorization: Option<&HeaderValue>) -> Option<Arc<User>> {
        let (scheme, encoded) = authorization?.to_str().ok()?.split_once(' ')?;
        let pair = String::from_utf8(BASE64_STANDARD.decode(encoded.trim()).ok()?).ok()?;
        let (name, token) =
            pair.split_once(':').filter(|_| scheme.eq_ignore_ascii_case("basic"))?;
        // A token that comes from a file often ends in a line break.
        let hash = TokenHash::of(token.trim().as_bytes());
        let user = self.0.get(name)?;
        user.tokens.iter().any(|known| known.0.ct_eq(&hash.0).into()).then(|| user.clone())
    }
}

/// `*` stands for any run of characters.
pub(crate) fn matches(pattern: &str, name: &str) -> bool {
    let mut parts = pattern.split('*');
    let Some(rest) = name.strip_prefix(parts.next().unwrap_or_default()) else { return false };
    let Some(last) = parts.next_back() else { return rest.is_empty() };
    let rest = parts.try_fold(rest, |rest, part| Some(rest.split_once(part)?.1));
    rest.is_some_and(|rest| rest.ends_with(last))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_star_stands_for_any_run_and_nothing_else_is_special() {
        for (pattern, name) in
            [("*", ""), ("a", "a"), ("pr-*", "pr-"), ("*a*b", "xaabab"), ("a**", "a")]
        {
            assert!(matches(pattern, name), "{pattern} {name}");
        }
        for (pattern, name) in
            [("a", "ab"), ("a*a", "a"), ("*a*b", "ba"), ("a.c", "abc"), ("", "a")]
        {
            assert!(!matches(pattern, name), "{pattern} {name}");
        }
    }

    #[test]
    fn only_the_right_name_and_token_identify_a_user() {
        let token = Token::new();
        let users = Users::only("ci", token.secret());
        let identify = |scheme: &str, pair: String| {
            let header = format!("{scheme} {}", BASE64_STANDARD.encode(pair));
            users.identify(Some(&header.parse().unwrap())).is_some()
        };
        assert!(identify("Basic", format!("ci:{}", token.secret())));
        assert!(identify("basic", format!("ci:{}\n", token.secret())));
        assert!(!identify("Bearer", format!("ci:{}", token.secret())));
        assert!(!identify("Basic", format!("cd:{}", token.secret())));
        assert!(!identify("Basic", format!("ci:{}", token.hash())));
        assert!(!identify("Basic", "ci:".into()));
        assert!(users.identify(None).is_none());
        assert!(TokenHash::parse(&token.hash()).is_some());
    }
}
