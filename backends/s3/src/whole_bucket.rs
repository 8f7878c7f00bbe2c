//! Finding the states, locks and ledgers below a prefix.

use std::sync::Arc;

use async_trait::async_trait;
use aws_sdk_dynamodb::types::{AttributeValue, ReturnConsumedCapacity};
use tflatch_store::{Adapter, LockTable, Page, Result, Trace, Traces, WholeBucket};

use crate::S3;
use crate::classify::Failure;
use crate::items::{DIGEST, LEDGER};
use crate::layout::{DEFAULT_WORKSPACE_PREFIX, DIGEST_ITEM, LEDGER_ITEM, LEDGER_OBJECT, LOCK_FILE};
use crate::table::{KEY, Table};

#[async_trait]
impl WholeBucket for S3 {
    async fn list_below(&self, prefix: &str, page: Option<&str>) -> Result<Traces> {
        let Page { names, next } = self.bucket.list(prefix, page).await?;
        let trace = |key: String| match key {
            _ if let Some(state) = key.strip_suffix(LOCK_FILE) => (state.into(), Trace::Lock),
            _ if let Some(state) = key.strip_suffix(LEDGER_OBJECT) => {
                (state.into(), Trace::Ledger(None))
            }
            _ => (key, Trace::Object),
        };
        Ok(Traces { found: names.into_iter().map(trace).collect(), next, units: 0.0 })
    }

    fn workspace_prefix(&self) -> Option<String> {
        Some(self.options.layout.list_prefix())
    }

    fn with_key(&self, key: &str) -> Arc<dyn Adapter> {
        let mut other = self.clone();
        let layout = &mut other.options.layout;
        (layout.key, layout.workspace_prefix) =
            (key.to_owned(), DEFAULT_WORKSPACE_PREFIX.to_owned());
        Arc::new(other)
    }

    fn table(&self) -> Option<&dyn LockTable> {
        self.table.is_some().then_some(self)
    }

    fn with_locks(&self, lock_file: bool, table: Option<&str>) -> Option<Arc<dyn Adapter>> {
        let mut other = self.clone();
        other.options.use_lockfile = lock_file;
        other.table = match table {
            Some(name) => Some(self.table_named(name)?),
            None => None,
        };
        Some(Arc::new(other))
    }

    async fn with_other_tables(&self) -> Result<Vec<(String, Arc<dyn Adapter>)>> {
        let with = |table: Arc<Table>| {
            (table.name.clone(), Arc::new(Self { table: Some(table), ..self.clone() }) as _)
        };
        Ok(self.other_tables().await?.into_iter().map(with).collect())
    }
}

impl Table {
    fn address(&self) -> String {
        format!("DynamoDB table {}", self.name)
    }
}

#[async_trait]
impl LockTable for S3 {
    async fn capacity(&self) -> Result<Option<u32>> {
        let Some(table) = &self.table else { return Ok(None) };
        let sent = table.client.describe_table().table_name(&table.name).send().await;
        let output =
            sent.map_err(|error| Failure::new("dynamodb:DescribeTable", table.address(), &error))?;
        let fixed = output.table.and_then(|table| table.provisioned_throughput);
        let units = fixed.and_then(|it| it.read_capacity_units.min(it.write_capacity_units));
        // A table that is billed by the request reports 0.
        Ok(units.and_then(|units| units.try_into().ok()).filter(|units| *units > 0))
    }

    async fn scan(&self, page: Option<&str>, limit: Option<u16>) -> Result<Traces> {
        let Some(table) = &self.table else { return Ok(Traces::default()) };
        let root = format!("{}/", self.bucket.name);
        let text = |text: &str| AttributeValue::S(text.to_owned());
        let request = (table.client.scan().table_name(&table.name).consistent_read(true))
            .filter_expression(format!("begins_with({KEY}, :prefix)"))
            .expression_attribute_values(":prefix", text(&root))
            .set_exclusive_start_key(page.map(|id| [(KEY.to_owned(), text(id))].into()))
            .set_limit(limit.map(Into::into))
            .return_consumed_capacity(ReturnConsumedCapacity::Total);
        let sent = request.send().await;
        let output =
            sent.map_err(|error| Failure::new("dynamodb:Scan", table.address(), &error))?;

        let found = output.items().iter().filter_map(|item| {
            let get = |name: &str| item.get(name)?.as_s().ok();
            let key = get(KEY)?.strip_prefix(&root)?;
            let (state, trace) =
                match (key.strip_suffix(DIGEST_ITEM), key.strip_suffix(LEDGER_ITEM)) {
                    (Some(state), _) if item.contains_key(DIGEST) => (state, Trace::Digest),
                    (_, Some(state)) => {
                        (state, Trace::Ledger(get(LEDGER).cloned().map(Into::into)))
                    }
                    _ => (key, Trace::Lock),
                };
            Some((state.to_owned(), trace))
        });
        let last = output.last_evaluated_key().and_then(|key| key.get(KEY)?.as_s().ok());
        let units = output.consumed_capacity().and_then(|used| used.capacity_units);
        Ok(Traces { found: found.collect(), next: last.cloned(), units: units.unwrap_or_default() })
    }

    fn omitted(&self) -> Arc<dyn Adapter> {
        Arc::new(Self { table: None, ..self.clone() })
    }
}
