//! What a store must supply so that all states below a prefix can be found. The duties of every
//! [`Adapter`](crate::Adapter) apply.

use std::sync::Arc;

use async_trait::async_trait;
use bytes::Bytes;

use crate::{Adapter, Result};

/// A bucket or a container, beyond the one key that the settings name.
#[async_trait]
pub trait WholeBucket: Send + Sync {
    /// One page of all that lies below `prefix`, at any depth.
    async fn list_below(&self, prefix: &str, page: Option<&str>) -> Result<Traces>;

    /// Where the states of named workspaces are, as `<this><workspace>/<key>`, unless they lie beside
    /// the default one.
    fn workspace_prefix(&self) -> Option<String> {
        None
    }

    /// The same store, with the same connections, for the [key](crate::Address::key) of an address.
    fn with_key(&self, key: &str) -> Arc<dyn Adapter>;

    /// The table, where locks and ledgers are in one.
    fn table(&self) -> Option<&dyn LockTable> {
        None
    }

    /// The same store with just these locks. `None` if it has no such choice, or no way to that table.
    fn with_locks(&self, _lock_file: bool, _table: Option<&str>) -> Option<Arc<dyn Adapter>> {
        None
    }

    /// The same store with each other table of locks that the role can read, by that table's name.
    async fn with_other_tables(&self) -> Result<Vec<(String, Arc<dyn Adapter>)>> {
        Ok(Vec::new())
    }
}

/// A table of locks, which other states use too.
#[async_trait]
pub trait LockTable: Send + Sync {
    /// The lesser of its read and write units a second. `None` if it has no fixed capacity.
    async fn capacity(&self) -> Result<Option<u32>>;

    /// One page of the items for this bucket's states, from among at most `limit` items.
    async fn scan(&self, page: Option<&str>, limit: Option<u16>) -> Result<Traces>;

    /// The same store, as clients without the table use it.
    fn omitted(&self) -> Arc<dyn Adapter>;
}

/// Part of a listing or a scan.
#[derive(Debug, Default)]
pub struct Traces {
    /// Each with the name of the state's object, which need not exist.
    pub found: Vec<(String, Trace)>,
    /// Where to go on from, unless this is the last page.
    pub next: Option<String>,
    /// The table's read units that it has used.
    pub units: f64,
}

/// Something that is stored for a state, or that may be one.
#[derive(Debug, PartialEq, Eq)]
pub enum Trace {
    /// An object that is none of the others.
    Object,
    /// A native lock that is held.
    Lock,
    /// A ledger, with its content if that came along.
    Ledger(Option<Bytes>),
    /// A digest.
    Digest,
}
