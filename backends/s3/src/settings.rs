//! The attributes of a `backend "s3"` block. Each module reads those that are its own.

use tflatch_backend::adapter::Settings;
use tflatch_backend::{BackendConfig, Result};

use crate::clients::Connection;
use crate::layout::Layout;
use crate::profile::Profiles;
use crate::protection::{Protection, Tags};
use crate::sign_in::{Accounts, Source};

pub(crate) struct S3Settings {
    pub(crate) bucket: String,
    pub(crate) layout: Layout,
    pub(crate) table: Option<String>,
    pub(crate) use_lockfile: bool,
    pub(crate) protection: Protection,
    pub(crate) tags: Tags,
    pub(crate) connection: Connection,
    pub(crate) source: Source,
    pub(crate) accounts: Accounts,
}

impl S3Settings {
    /// Also returns warnings.
    pub(crate) fn read(config: &BackendConfig) -> Result<(Self, Vec<String>)> {
        let settings = Settings::new(config);
        let bucket = settings.required("bucket", &[])?;
        let layout = layout(&settings)?;
        let table = settings.string("dynamodb_table", &[])?;
        let use_lockfile = settings.flag("use_lockfile", &[])?.unwrap_or(false);
        let (protection, tags) = (Protection::read(&settings)?, Tags::read(&settings)?);
        let profiles = Profiles::read(&settings)?;
        let connection = Connection::read(&settings, &profiles)?;
        let accounts = Accounts::read(&settings)?;
        let sign_in = crate::sign_in::Attributes::read(&settings, &profiles)?;
        check_those_without_effect(&settings)?;
        // A misspelt name comes first: it may be why there are no credentials.
        let mut warnings = settings.finish()?;
        let source = sign_in.choose(&Settings::new(config), &profiles)?;
        warnings.extend(accounts.warning(&source));
        let read = Self {
            bucket,
            layout,
            table,
            use_lockfile,
            protection,
            tags,
            connection,
            source,
            accounts,
        };
        Ok((read, warnings))
    }
}

fn layout(settings: &Settings<'_>) -> Result<Layout> {
    let key = settings.required("key", &[])?;
    let workspace_prefix = settings.raw_string("workspace_key_prefix")?.unwrap_or("env:".into());
    for (name, value) in [("key", &key), ("workspace_key_prefix", &workspace_prefix)] {
        if value.starts_with('/') || value.ends_with('/') {
            return Err(settings.invalid(name, "must not start or end with \"/\""));
        }
    }
    Ok(Layout { key, workspace_prefix })
}

/// Only the driver retries, and there is no list of regions to check against.
fn check_those_without_effect(settings: &Settings<'_>) -> Result<()> {
    settings.number("max_retries", &[])?;
    settings.flag("skip_region_validation", &[])?;
    match settings.string("retry_mode", &[])?.as_deref() {
        None | Some("standard" | "adaptive") => Ok(()),
        Some(_) => Err(settings.invalid("retry_mode", "must be \"standard\" or \"adaptive\"")),
    }
}
