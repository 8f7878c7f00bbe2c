//! The one place that decides what an AWS error means.

use aws_sdk_s3::error::{ProvideErrorMetadata, SdkError};
use tflatch_backend::adapter::Written;
use tflatch_backend::{Error, ErrorKind, Result};
use tflatch_http::UNREACHABLE_HINT;

const MAX_DETAIL_CHARS: usize = 400;
const SIGN_IN_HINT: &str = "Check the AWS credentials: the same ones must work for Terraform.";

/// A failed request, with what a message needs to know about it.
pub(crate) struct Failure {
    /// The IAM action, such as `s3:GetObject`.
    action: &'static str,
    address: String,
    origin: Origin,
    code: String,
    detail: String,
}

#[derive(PartialEq)]
enum Origin {
    /// The service answered with this status.
    Service(u16),
    /// The request may have arrived, but no whole answer came back.
    Network,
    /// The request was never sent.
    Client,
}

impl Failure {
    pub(crate) fn new<E>(action: &'static str, address: String, error: &SdkError<E>) -> Self
    where
        E: ProvideErrorMetadata + std::error::Error + 'static,
    {
        let origin = match error {
            SdkError::ServiceError(error) => Origin::Service(error.raw().status().as_u16()),
            SdkError::ConstructionFailure(_) => Origin::Client,
            SdkError::DispatchFailure(error) if !error.is_io() && !error.is_timeout() => {
                Origin::Client
            }
            _ => Origin::Network,
        };
        let detail = match origin {
            Origin::Service(_) => error.message().unwrap_or_default().to_owned(),
            _ => root_cause(error),
        };
        let detail = detail.chars().take(MAX_DETAIL_CHARS).collect();
        Self { action, address, origin, code: error.code().unwrap_or_default().to_owned(), detail }
    }

    pub(crate) fn status(&self) -> Option<u16> {
        if let Origin::Service(status) = self.origin { Some(status) } else { None }
    }

    /// Whether a read found no such key in a bucket that exists.
    pub(crate) fn is_missing_key(&self) -> bool {
        // To a caller who may not list the bucket, S3 reports a missing key as that denial.
        self.code == "NoSuchKey"
            || self.status() == Some(403) && self.detail.contains("s3:ListBucket")
    }

    fn is_throttling(&self) -> bool {
        self.status() == Some(429)
            || matches!(
                self.code.as_str(),
                "ThrottlingException"
                    | "ProvisionedThroughputExceededException"
                    | "RequestLimitExceeded"
            )
    }

    /// For a conditional write. A 409 is a race in flight, and a 404 is `If-Match` on a missing key.
    pub(crate) fn into_rejection(self) -> Result<Written> {
        let lost_race = matches!(self.status(), Some(409 | 412))
            || matches!(
                self.code.as_str(),
                "NoSuchKey" | "ConditionalCheckFailedException" | "TransactionConflictException"
            );
        if lost_race || self.is_throttling() { Ok(Written::Rejected) } else { Err(self.into()) }
    }

    /// `None` if the failure may pass.
    fn lasting(&self) -> Option<(ErrorKind, String)> {
        let action = self.action;
        let (kind, hint) = match (self.code.as_str(), &self.origin) {
            _ if self.is_throttling() => return None,
            ("RequestTimeout", _) | (_, Origin::Network) => return None,
            (_, Origin::Client) => (ErrorKind::Denied, SIGN_IN_HINT),
            ("NoSuchBucket", _) => (ErrorKind::NotFound, "Check \"bucket\", or create the bucket."),
            ("ResourceNotFoundException", _) => (
                ErrorKind::NotFound,
                "Check \"dynamodb_table\" and \"region\", or create the table with the string key LockID.",
            ),
            ("ValidationException", _) => {
                (ErrorKind::Invalid, "Check that the table's only key is the string LockID.")
            }
            ("RequestTimeTooSkewed", _) => (ErrorKind::Denied, "Correct this machine's clock."),
            ("AuthorizationHeaderMalformed", _) | (_, Origin::Service(301 | 307)) => {
                (ErrorKind::Invalid, "Set \"region\" to the bucket's region.")
            }
            (
                "InvalidAccessKeyId"
                | "SignatureDoesNotMatch"
                | "ExpiredToken"
                | "InvalidToken"
                | "UnrecognizedClientException"
                | "InvalidSignatureException"
                | "ExpiredTokenException",
                _,
            ) => (ErrorKind::Denied, SIGN_IN_HINT),
            ("AccessDeniedException", _) | (_, Origin::Service(401 | 403)) => {
                let also =
                    if action == "s3:GetObject" { ", and s3:ListBucket on the bucket" } else { "" };
                return Some((ErrorKind::Denied, format!("Allow {action} on it{also}.")));
            }
            (_, Origin::Service(501)) => {
                (ErrorKind::Unsupported, "Check that the store supports conditional writes.")
            }
            (_, Origin::Service(200..=299 | 408 | 500..)) => return None,
            _ => {
                (ErrorKind::Other, "Check the backend's settings, and that the endpoint is right.")
            }
        };
        Some((kind, hint.to_owned()))
    }
}

impl From<Failure> for Error {
    fn from(failure: Failure) -> Self {
        let message = format!("{} failed on {}", failure.action, failure.address);
        let error = match failure.lasting() {
            Some((kind, hint)) => Self::new(kind, message).with_hint(hint),
            None => Self::transient(message).with_hint(UNREACHABLE_HINT),
        };
        let status = failure.status().map(|status| format!("HTTP {status}")).unwrap_or_default();
        let code = if failure.code.is_empty() { status } else { failure.code };
        [code, failure.detail].iter().filter(|part| !part.is_empty()).fold(error, Self::because)
    }
}

pub(crate) fn root_cause(error: &(dyn std::error::Error + 'static)) -> String {
    let chain = std::iter::successors(Some(error), |error| (*error).source());
    chain.last().map(ToString::to_string).unwrap_or_default()
}
