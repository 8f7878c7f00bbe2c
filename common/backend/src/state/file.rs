//! A state from outside, checked before it can be stored.

use std::fmt;
use std::path::Path;

use bytes::Bytes;
use futures::{StreamExt, stream};
use tokio::io::AsyncRead;

use super::edition::HEAD_BYTES;
use super::outline::Outline;
use super::placeholder;
use crate::adapter::Payload;
use crate::{Error, ErrorKind, Result};

const BYTE_ORDER_MARK: &[u8] = b"\xef\xbb\xbf";

/// A whole state, in format 4 or in OpenTofu's encrypted envelope. Cloning is cheap.
#[derive(Clone)]
pub struct StateFile {
    pub(crate) payload: Payload,
    pub(super) outline: Outline,
}

impl StateFile {
    /// Like [`read`](Self::read), but a file that is too large is refused without being read.
    pub async fn open(path: &Path) -> Result<Self> {
        let name = path.display().to_string();
        let failed =
            |cause| Error::io(format!("cannot read {name}"), &cause).with_hint("Check the path.");
        let file = tokio::fs::File::open(path).await.map_err(failed)?;
        Payload::check_size(file.metadata().await.map_err(failed)?.len())?;
        Self::read(file, &name).await
    }

    /// Takes in `source`, and fails with [`ErrorKind::Invalid`] unless it is a whole state. `name`
    /// is for messages. A byte-order mark, which stock cannot read, is dropped.
    pub async fn read(source: impl AsyncRead + Send, name: &str) -> Result<Self> {
        Self::check(Payload::read(source, name).await?, name).await
    }

    pub(crate) async fn check(mut payload: Payload, name: &str) -> Result<Self> {
        let refuse = |cause: &str| {
            Error::new(ErrorKind::Invalid, format!("{name} is not a state")).because(cause)
        };
        match payload.slice(0, 3).await?.as_ref() {
            BYTE_ORDER_MARK => payload = splice(&payload, 3, Bytes::new()).await?,
            [0xff, 0xfe, ..] | [0xfe, 0xff, ..] | [0, ..] | [_, 0, ..] => {
                return Err(refuse("it is UTF-16, as Windows PowerShell's > writes")
                    .with_hint("Save it as UTF-8."));
            }
            _ => {}
        }
        let outline = Outline::read(payload.body()).await?.map_err(|problem| {
            refuse(&problem).with_hint("Use a whole file, such as one from `state pull`.")
        })?;
        Ok(Self { payload, outline })
    }

    /// A state as stock stores it on first use.
    pub(crate) async fn empty() -> Result<Self> {
        Self::read(placeholder::new().as_bytes(), "the empty state").await
    }

    /// A copy that starts a history of its own. An encrypted state keeps its lineage, which is sealed
    /// inside it too, and so does one that has it in an unusual place.
    pub(super) async fn with_new_lineage(&self) -> Result<Self> {
        let head = self.payload.slice(0, HEAD_BYTES as u64).await?;
        let head = head.utf8_chunks().next().map_or("", |chunk| chunk.valid());
        let old = format!("\"{}\"", self.outline.lineage);
        let Some((before, _)) = head.split_once(&old).filter(|_| self.outline.contents.is_some())
        else {
            return Ok(self.clone());
        };
        let lineage = uuid::Uuid::new_v4().to_string();
        let new_head = format!("{before}\"{lineage}\"").into();
        let payload = splice(&self.payload, before.len() + old.len(), new_head).await?;
        // The text that was replaced was the lineage only if the lineage has changed.
        Ok(match Outline::read(payload.body()).await? {
            Ok(outline) if outline.lineage == lineage => Self { payload, outline },
            _ => self.clone(),
        })
    }

    /// Rises with each change of the state.
    pub fn serial(&self) -> u64 {
        self.outline.serial
    }

    /// The same for all versions of one state.
    pub fn lineage(&self) -> &str {
        &self.outline.lineage
    }

    /// The length in bytes.
    pub fn size(&self) -> u64 {
        self.payload.size()
    }
}

/// Replaces the first `length` bytes, which lie in the body's first piece, with `head`.
async fn splice(payload: &Payload, length: usize, head: Bytes) -> Result<Payload> {
    let rest = payload.body().enumerate().map(move |(index, piece)| {
        piece.map(|piece| if index == 0 { piece.slice(length..) } else { piece })
    });
    Payload::collect(stream::iter([Ok(head)]).chain(rest)).await
}

impl fmt::Debug for StateFile {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("StateFile").field(&self.outline).finish()
    }
}
