//! The little that tflatch needs to know about the inside of a state.

use std::io::{self, BufReader};

use bytes::Bytes;
use futures::{Stream, TryStreamExt};
use serde::Deserialize;
use serde::de::IgnoredAny;
use tokio_util::io::{StreamReader, SyncIoBridge};

use crate::{Error, ErrorKind, Result};

/// A state as stock stores it on first use.
pub(super) fn empty_state() -> String {
    // Every tool that reads format 4 accepts a state from the release that introduced it.
    let lineage = uuid::Uuid::new_v4();
    format!(
        "{{\"version\":4,\"terraform_version\":\"0.12.0\",\"serial\":1,\"lineage\":\"{lineage}\",\
         \"outputs\":{{}},\"resources\":[],\"check_results\":null}}\n"
    )
}

/// The outline of a state. Attribute values are skipped as they stream past.
#[derive(Debug, Deserialize)]
pub(super) struct Summary {
    version: Option<u64>,
    resources: Option<Vec<Resource>>,
}

#[derive(Debug, Deserialize)]
struct Resource {
    mode: Mode,
    instances: Option<Vec<IgnoredAny>>,
}

#[derive(Debug, Deserialize, PartialEq)]
#[serde(rename_all = "lowercase")]
enum Mode {
    Managed,
    #[serde(other)]
    Other,
}

impl Summary {
    /// The inner error says why the bytes are not a state, without quoting them.
    pub(super) async fn read(
        body: impl Stream<Item = Result<Bytes>> + Send + Unpin + 'static,
    ) -> Result<Result<Self, String>> {
        let source = SyncIoBridge::new(StreamReader::new(body.map_err(io::Error::other)));
        let parse = move || serde_json::from_reader(BufReader::with_capacity(1 << 16, source));
        let failed = |cause: io::Error| match cause.downcast::<Error>() {
            Ok(error) => error,
            Err(cause) => Error::new(ErrorKind::Other, "cannot read the state").because(cause),
        };
        match tokio::task::spawn_blocking(parse).await.map_err(|e| failed(e.into()))? {
            Ok(summary) => Ok(Ok(summary)),
            Err(error) if error.is_io() => Err(failed(error.into())),
            Err(error) => {
                let what = if error.is_eof() { "ends early" } else { "is malformed" };
                Ok(Err(format!("it {what} at line {}, column {}", error.line(), error.column())))
            }
        }
    }

    /// `None` unless the state is plain and in format 4.
    pub(super) fn managed_instances(&self) -> Option<usize> {
        let managed = self.resources.iter().flatten().filter(|r| r.mode == Mode::Managed);
        let count = managed.map(|resource| resource.instances.as_ref().map_or(0, Vec::len)).sum();
        (self.version == Some(4)).then_some(count)
    }
}
