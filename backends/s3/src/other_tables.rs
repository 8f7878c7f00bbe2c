//! Finding the tables of locks that the settings do not name.

use std::sync::Arc;

use futures::{StreamExt, TryStreamExt, stream};
use tflatch_store::{DEFAULT_WORKSPACE, DigestCell, Error, ErrorKind, Result, Workspace};

use crate::S3;
use crate::classify::Failure;
use crate::items::DigestItem;
use crate::layout::DIGEST_ITEM;
use crate::table::Table;

/// DynamoDB's default quota for an account and a region.
const MAX_TABLES: usize = 2500;
const AT_ONCE: usize = 16;

impl S3 {
    /// Those in the region that the role can read.
    pub(crate) async fn other_tables(&self) -> Result<Vec<Arc<Table>>> {
        if !self.reaches_dynamodb() {
            return Ok(Vec::new());
        }
        let client = self.connection.dynamodb(&self.session);
        let (mut pages, mut names) = (client.list_tables().into_paginator().send(), Vec::new());
        while names.len() < MAX_TABLES
            && let Some(page) = pages.next().await
        {
            let failure = |error| Failure::new("dynamodb:ListTables", "DynamoDB".into(), &error);
            match page.map_err(failure).map_err(Error::from) {
                Ok(page) => names.extend(page.table_names.unwrap_or_default()),
                // One endpoint may be given for all services, of a store that has only S3.
                Err(error)
                    if !self.bucket.is_aws
                        && !error.is_retryable()
                        && error.kind() != ErrorKind::Denied =>
                {
                    return Ok(Vec::new());
                }
                Err(error) => return Err(error),
            }
        }
        names.retain(|name| self.table.as_ref().is_none_or(|own| own.name != *name));
        let id = &format!("{}{DIGEST_ITEM}", self.path(&Workspace::new(DEFAULT_WORKSPACE)?));
        let look = |name: String| async move {
            let Some(item) = self.item_in(&name, id) else { return Ok(None) };
            let table = item.table.clone();
            match DigestItem(item).read().await {
                Err(error) if error.is_retryable() => Err(error),
                // Most tables have other keys, or are not this role's to read.
                read => Ok(read.is_ok().then_some(table)),
            }
        };
        let found: Vec<_> = stream::iter(names).map(look).buffered(AT_ONCE).try_collect().await?;
        Ok(found.into_iter().flatten().collect())
    }
}
