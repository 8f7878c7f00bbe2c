//! Finding out whether a state that was opened by its address locks in a table that was not named.
//!
//! Terraform stores a state's digest with every write, in the table in which it locks.

use futures::future::try_join_all;
use serde_json::Value;
use tflatch_store::{Error, ErrorKind, Origin, Result};

use super::State;
use crate::backend::Store;
use crate::object::read::read_digest;
use crate::retry::repeatable;

const TABLE: &str = "dynamodb_table";

impl Store {
    /// The same store with each table of locks but its own. There are none for a backend block, or for
    /// settings that say that there is no table.
    pub(crate) async fn with_other_tables(&self, address: &str) -> Result<Vec<Self>> {
        let says_none =
            self.config.attributes().get(TABLE).is_some_and(|it| it.is_null() || it == "");
        let may_have_one = self.config.is_by_address() && !says_none;
        let Some(bucket) = self.adapter.whole_bucket().filter(|_| may_have_one) else {
            return Ok(Vec::new());
        };
        let with = |(table, adapter): (String, _)| Self {
            adapter,
            config: (*self.config).clone().set(TABLE, table).into(),
        };
        Ok(repeatable(address, || bucket.with_other_tables())
            .await?
            .into_iter()
            .map(with)
            .collect())
    }
}

impl State {
    /// For before a lock by [address](crate::Address), which does not show a state's table. Unless the
    /// settings' table has the digest, or they say that there is no table, this looks in all tables.
    ///
    /// Fails with [`ErrorKind::Conflict`] if another has it: the lock would miss Terraform's, and a write
    /// would spoil the digest. It also fails if it may not look.
    pub async fn confirm_no_table_is_left_out(&self) -> Result<()> {
        if !self.config.is_by_address() || self.has_digest().await? {
            return Ok(());
        }
        match self.in_another_table(self.search_tables()).await? {
            Some(there) => Err(there.table_left_out()),
            None => Ok(()),
        }
    }

    /// The table that the settings name.
    pub(crate) fn table(&self) -> &str {
        self.config.attributes().get(TABLE).and_then(Value::as_str).unwrap_or_default()
    }

    pub(crate) async fn has_digest(&self) -> Result<bool> {
        let Some(cell) = self.objects().digest else { return Ok(false) };
        Ok(read_digest(cell.as_ref()).await?.is_some())
    }

    /// This state with the other table that has its digest, if one has.
    pub(super) async fn search_tables(&self) -> Result<Option<Self>> {
        let own = Store { adapter: self.adapter.clone(), config: self.config.clone() };
        let look = async |Store { adapter, config }| {
            let there = Self::new(adapter, config, self.workspace.clone());
            Ok::<_, Error>(there.has_digest().await?.then_some(there))
        };
        let others = own.with_other_tables(&self.address()).await?;
        Ok(try_join_all(others.into_iter().map(look)).await?.into_iter().flatten().next())
    }

    /// What `search` finds, for a state without a digest in its own table.
    pub(super) async fn in_another_table(
        &self,
        search: impl Future<Output = Result<Option<Self>>>,
    ) -> Result<Option<Self>> {
        let cause = match search.await {
            Err(cause) => cause,
            found => return found,
        };
        // That a new state has no digest casts no doubt on the table that was named.
        if self.objects().digest.is_some() && self.version().await?.is_none() {
            return Ok(None);
        }
        Err(cause
            .context(format!(
                "cannot tell whether {} locks in a table that was not given",
                self.address()
            ))
            .with_hint(table_hint("NAME")))
    }

    /// For a state that [`search_tables`](Self::search_tables) has found.
    pub(super) fn table_left_out(&self) -> Error {
        let table = self.table();
        Error::new(ErrorKind::Conflict, format!("did nothing to {}", self.address()))
            .because(format!("the DynamoDB table {table} holds its digest, and was not given"))
            .with_hint(table_hint(table))
    }
}

fn table_hint(table: &str) -> String {
    format!(
        "If its backend block has a table, give --backend-config dynamodb_table={table}. If it has none, \
         give --backend-config dynamodb_table= with no name. Or run this in its root module, without --address."
    )
}
