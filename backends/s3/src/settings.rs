//! The attributes of a `backend "s3"` block. Each module reads those that are its own.

use std::time::Duration;

use tflatch_backend::adapter::{Catalog, Settings, clean_key};
use tflatch_backend::{BackendConfig, Release, Result, Tool};

use crate::clients::Connection;
use crate::generation::Generation;
use crate::layout::Layout;
use crate::profile::Profiles;
use crate::protection::{Protection, Tags};
use crate::sign_in::{Accounts, Source};

/// How often stock sends a request. Its pauses double from two seconds at most, up to the longest.
const DEFAULT_RETRIES: u64 = 5;
const LONGEST_BACKOFF: Duration = Duration::from_secs(300);

/// Every setting of the s3 backend.
pub const SETTINGS: Catalog = Catalog {
    texts: "access_key acl assume_role.duration assume_role.external_id assume_role.policy \
        assume_role.role_arn assume_role.session_name assume_role.source_identity \
        assume_role_policy assume_role_with_web_identity.duration \
        assume_role_with_web_identity.policy assume_role_with_web_identity.role_arn \
        assume_role_with_web_identity.session_name \
        assume_role_with_web_identity.web_identity_token \
        assume_role_with_web_identity.web_identity_token_file bucket custom_ca_bundle \
        dynamodb_endpoint dynamodb_table ec2_metadata_service_endpoint \
        ec2_metadata_service_endpoint_mode endpoint endpoints.dynamodb endpoints.iam endpoints.s3 \
        endpoints.sso endpoints.sts external_id http_proxy https_proxy iam_endpoint key \
        kms_key_id no_proxy profile region retry_mode role_arn secret_key session_name \
        shared_credentials_file sse_customer_key sts_endpoint sts_region token \
        workspace_key_prefix",
    flags: "encrypt force_path_style insecure skip_credentials_validation skip_metadata_api_check \
        skip_region_validation skip_requesting_account_id skip_s3_checksum use_dualstack_endpoint \
        use_fips_endpoint use_legacy_workflow use_lockfile use_path_style",
    numbers: "assume_role_duration_seconds max_retries",
    lists: "allowed_account_ids assume_role.policy_arns assume_role.transitive_tag_keys \
        assume_role_policy_arns assume_role_transitive_tag_keys \
        assume_role_with_web_identity.policy_arns forbidden_account_ids shared_config_files \
        shared_credentials_files",
    maps: "assume_role.tags assume_role_tags lock_tags state_tags",
};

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
    pub(crate) stock_retry_budget: Duration,
}

/// Whether the tool's exact release decides which objects are used, or by whom. The settings that an
/// early release has cached can be used by a later one, and 1.6 caches the same ones as 1.7.
pub fn depends_on_release(config: &BackendConfig) -> bool {
    const GENERATIONS: [Release; 3] = [(1, 5), (1, 6), (1, 7)];
    let reading = |release| {
        let tool = Tool { release: Some(release), ..config.tool() };
        let (read, _) = S3Settings::read(&config.clone().for_tool(tool)).ok()?;
        Some((read.layout.default_object(), read.connection.endpoints, read.source.fingerprint()))
    };
    let candidates = match config.tool() {
        tool if tool.is_before((1, 6)) => &GENERATIONS[..],
        tool if tool.is_before((1, 8)) => &GENERATIONS[1..],
        _ => return false,
    };
    let readings: Vec<_> = candidates.iter().copied().map(reading).collect();
    readings.iter().any(|other| *other != readings[0])
}

impl S3Settings {
    /// Also returns warnings.
    pub(crate) fn read(config: &BackendConfig) -> Result<(Self, Vec<String>)> {
        let settings = Settings::listed_in(&SETTINGS, config);
        let bucket = settings.required("bucket", &[])?;
        let layout = layout(&settings)?;
        let retries = settings.number("max_retries", &[])?.unwrap_or(DEFAULT_RETRIES);
        let retries = retries.try_into().unwrap_or(u32::MAX);
        let stock_retry_budget = Duration::from_secs(2_u64.saturating_pow(retries))
            .min(LONGEST_BACKOFF.saturating_mul(retries));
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
            stock_retry_budget,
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
    if matches!(key.rsplit('/').next(), Some("." | "..")) {
        return Err(settings.invalid("key", "must end in a name, not in \".\" or \"..\""));
    }
    let resolves_dots = Generation::read(settings)? == Generation::SdkV1;
    if resolves_dots && clean_key(&key).starts_with("../") {
        return Err(settings.invalid("key", "leads out of the bucket in Terraform 1.5"));
    }
    Ok(Layout { key, workspace_prefix, resolves_dots })
}

/// Only the driver retries, and there is no list of regions to check against.
fn check_those_without_effect(settings: &Settings<'_>) -> Result<()> {
    settings.flag("skip_region_validation", &[])?;
    match settings.string("retry_mode", &[])?.as_deref() {
        None | Some("standard" | "adaptive") => Ok(()),
        Some(_) => Err(settings.invalid("retry_mode", "must be \"standard\" or \"adaptive\"")),
    }
}
