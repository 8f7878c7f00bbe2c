//! The one error type.

use std::fmt;

use crate::text::{escape, shorten};

/// A result whose error is [`Error`].
pub type Result<T, E = Error> = std::result::Result<T, E>;

/// What a caller might want to tell apart.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum ErrorKind {
    /// Others held the lock until the timeout passed.
    Locked,
    /// The lock was not held throughout, so what was read under it cannot be trusted.
    LockLost,
    /// What is stored stands in the way: another version than a write was to replace, a state that
    /// may not be overwritten or deleted unforced, a workspace that exists, or a lock that has moved on.
    Conflict,
    /// A bucket, table, workspace or lock does not exist.
    NotFound,
    /// The credentials are missing, wrong or not allowed to do this.
    Denied,
    /// The store could not be reached, or kept failing.
    Unavailable,
    /// Stored data is malformed or fails its digest.
    Corrupt,
    /// A setting or an argument is wrong.
    Invalid,
    /// This version of tflatch, or this store, cannot do what was asked.
    Unsupported,
    /// The caller stopped it, or someone removed it from the queue.
    Interrupted,
    /// Anything else.
    Other,
}

/// What failed on which object, why, and what to do next.
///
/// It never holds a secret or any part of a state, and its text is safe to print on a terminal.
#[derive(Clone, Debug)]
pub struct Error(Box<Details>);

#[derive(Clone, Debug)]
struct Details {
    kind: ErrorKind,
    message: String,
    hint: Option<String>,
    setting: Option<String>,
    transient: bool,
    unanswered: bool,
    excludes_nobody: bool,
}

fn printable(text: impl fmt::Display) -> String {
    escape(&shorten(&text.to_string()))
}

impl Error {
    /// `message` names the operation and its object, as in "cannot read s3://bucket/key".
    #[doc(hidden)]
    pub fn new(kind: ErrorKind, message: impl fmt::Display) -> Self {
        Self(Box::new(Details {
            kind,
            message: printable(message),
            hint: None,
            setting: None,
            transient: false,
            unanswered: false,
            excludes_nobody: false,
        }))
    }

    /// A failure that may pass. If the request was a write, it may have been applied.
    #[doc(hidden)]
    pub fn transient(message: impl fmt::Display) -> Self {
        Self::new(ErrorKind::Unavailable, message).passing()
    }

    /// A [transient](Self::transient) failure in which the store itself said nothing, so that the
    /// request may still be on its way.
    #[doc(hidden)]
    pub fn unanswered(message: impl fmt::Display) -> Self {
        let mut error = Self::transient(message);
        error.0.unanswered = true;
        error
    }

    /// Puts `message` in front. All else stays as it is.
    #[must_use]
    #[doc(hidden)]
    pub fn context(mut self, message: impl fmt::Display) -> Self {
        self.0.message = format!("{}: {}", printable(message), self.0.message);
        self
    }

    /// Describes a failed file operation.
    #[doc(hidden)]
    pub fn io(message: impl fmt::Display, cause: &std::io::Error) -> Self {
        let kind = match cause.kind() {
            std::io::ErrorKind::NotFound => ErrorKind::NotFound,
            std::io::ErrorKind::PermissionDenied => ErrorKind::Denied,
            _ => ErrorKind::Other,
        };
        Self::new(kind, message).because(cause)
    }

    pub(crate) fn passing(mut self) -> Self {
        self.0.transient = true;
        self
    }

    pub(crate) fn excluding_nobody(mut self) -> Self {
        self.0.excludes_nobody = true;
        self
    }

    pub(crate) fn about_setting(mut self, name: &str) -> Self {
        self.0.setting = Some(printable(name));
        self
    }

    /// Appends the cause to the message.
    #[must_use]
    #[doc(hidden)]
    pub fn because(mut self, cause: impl fmt::Display) -> Self {
        self.0.message = format!("{}: {}", self.0.message, printable(cause));
        self
    }

    /// Sets the next step, as a full sentence.
    #[must_use]
    #[doc(hidden)]
    pub fn with_hint(mut self, hint: impl fmt::Display) -> Self {
        self.0.hint = Some(printable(hint));
        self
    }

    /// The kind of failure.
    pub fn kind(&self) -> ErrorKind {
        self.0.kind
    }

    /// The operation, the object and the cause, on one line.
    pub fn message(&self) -> &str {
        &self.0.message
    }

    /// What to do next.
    pub fn hint(&self) -> Option<&str> {
        self.0.hint.as_deref()
    }

    /// The backend setting that is wrong, if one is. A member of an object is named with a dot.
    #[doc(hidden)]
    pub fn setting(&self) -> Option<&str> {
        self.0.setting.as_deref()
    }

    /// Whether the request that failed is worth making again at once.
    #[doc(hidden)]
    pub fn is_transient(&self) -> bool {
        self.0.transient
    }

    /// Whether it came from [`unanswered`](Self::unanswered).
    #[doc(hidden)]
    pub fn is_unanswered(&self) -> bool {
        self.0.unanswered
    }

    /// Whether it shows that stock's own locks do not work in this store either.
    #[doc(hidden)]
    pub fn excludes_nobody(&self) -> bool {
        self.0.excludes_nobody
    }
}

impl fmt::Display for Error {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.hint() {
            Some(hint) => write!(f, "{}. {hint}", self.message().trim_end_matches('.')),
            None => f.write_str(self.message()),
        }
    }
}

impl std::error::Error for Error {}
