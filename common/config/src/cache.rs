//! The record of the backend that `init` leaves in the data directory.

use std::path::Path;

use serde::Deserialize;
use serde::de::IgnoredAny;
use serde_json::{Map, Value};
use tflatch_backend::{Error, ErrorKind, Result};

use crate::block::Declaration;

const FORMAT: u64 = 3;

#[derive(Deserialize)]
struct Cache {
    version: u64,
    backend: Option<Backend>,
    state_store: Option<IgnoredAny>,
}

#[derive(Deserialize)]
struct Backend {
    #[serde(rename = "type")]
    kind: String,
    config: Option<Map<String, Value>>,
}

pub(crate) fn read(path: &Path) -> Result<Option<Declaration>> {
    let Some(text) = crate::file::read_text(path)?.filter(|text| !text.trim().is_empty()) else {
        return Ok(None);
    };
    let message = format!("cannot use the backend settings in {}", path.display());
    // The parser's own message may quote a value, and this file holds secrets.
    let cache: Cache = serde_json::from_str(&text).map_err(|cause| {
        Error::new(ErrorKind::Corrupt, &message)
            .because(format!("malformed at line {}, column {}", cause.line(), cause.column()))
            .with_hint("Delete the file and run `init` again.")
    })?;
    if cache.version != FORMAT {
        return Err(Error::new(ErrorKind::Unsupported, message)
            .because(format!("it has format {}, not {FORMAT}", cache.version))
            .with_hint("Run `init` again, or upgrade tflatch."));
    }
    let state_store =
        cache.state_store.map(|_| Backend { kind: "state_store".into(), config: None });
    Ok(state_store.or(cache.backend).filter(|backend| !backend.kind.is_empty()).map(|backend| {
        let settings = backend.config.into_iter().flatten().map(|(k, v)| (k, Ok(v))).collect();
        Declaration { kind: backend.kind, settings, file: path.to_owned(), line: 1 }
    }))
}
