//! The counter in the state, with the run that wrote it.

use std::fmt;

use crate::history::RunId;

const PREFIX: &str = "count ";

/// The value of the state's one output. Its text has a fixed width, so that a writer can replace it
/// without parsing the state, and a local state is rewritten by one system call.
#[derive(Clone, Copy)]
pub struct Stamp {
    pub count: u32,
    pub author: RunId,
}

impl Stamp {
    /// The first in a state, a request or a tool's output.
    pub fn find(bytes: &[u8]) -> Option<Self> {
        let text = String::from_utf8_lossy(bytes);
        let (_, rest) = text.split_once(PREFIX)?;
        let (count, author) = rest.split('"').next()?.split_once(" by ")?;
        Some(Self { count: count.parse().ok()?, author: author.parse().ok()? })
    }

    pub fn next(self, author: RunId) -> Self {
        Self { count: self.count + 1, author }
    }
}

impl fmt::Display for Stamp {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{PREFIX}{:010} by {:010}", self.count, self.author)
    }
}
