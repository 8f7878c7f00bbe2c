//! The attributes of a `backend "s3"` block.

use tflatch_backend::adapter::Settings;
use tflatch_backend::{BackendConfig, Error, ErrorKind, Result};
use tflatch_http::Transport;

use crate::layout::Layout;
use crate::upload::Protection;

/// These change whose credentials are used, or how objects are stored, so they cannot be ignored.
const UNSUPPORTED: &str = "acl allowed_account_ids assume_role assume_role_with_web_identity \
    custom_ca_bundle dynamodb_endpoint endpoint forbidden_account_ids force_path_style http_proxy \
    https_proxy insecure kms_key_id lock_tags no_proxy profile role_arn shared_config_files \
    shared_credentials_file shared_credentials_files sse_customer_key state_tags \
    use_dualstack_endpoint use_fips_endpoint";

/// These tune checks and retries of stock's that tflatch does not make.
const NO_EFFECT: &str = "max_retries retry_mode skip_credentials_validation \
    skip_metadata_api_check skip_region_validation skip_requesting_account_id";

pub(crate) struct S3Settings {
    pub(crate) bucket: String,
    pub(crate) layout: Layout,
    pub(crate) table: Option<String>,
    pub(crate) use_lockfile: bool,
    pub(crate) protection: Protection,
    pub(crate) connection: Connection,
}

/// Where the services are, and who calls them.
pub(crate) struct Connection {
    pub(crate) region: String,
    pub(crate) s3_endpoint: Option<String>,
    pub(crate) dynamodb_endpoint: Option<String>,
    pub(crate) path_style: bool,
    pub(crate) keys: Option<aws_sdk_s3::config::Credentials>,
    pub(crate) transport: Transport,
}

impl S3Settings {
    /// Also returns warnings.
    pub(crate) fn read(config: &BackendConfig) -> Result<(Self, Vec<String>)> {
        let settings = Settings::new(config);
        if let Some(name) = UNSUPPORTED.split(' ').find(|name| settings.is_set(name)) {
            let message = format!("the s3 setting \"{name}\" is not supported");
            return Err(Error::new(ErrorKind::Unsupported, message).with_hint("Remove it."));
        }
        for name in NO_EFFECT.split(' ') {
            settings.is_set(name);
        }
        let read = Self {
            bucket: settings.required("bucket", &[])?,
            layout: layout(&settings)?,
            table: settings.string("dynamodb_table", &[])?,
            use_lockfile: settings.flag("use_lockfile", &[])?.unwrap_or(false),
            protection: Protection {
                encrypt: settings.flag("encrypt", &[])?.unwrap_or(false),
                checksum: !settings.flag("skip_s3_checksum", &[])?.unwrap_or(false),
            },
            connection: connection(&settings)?,
        };
        Ok((read, settings.finish()?))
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

fn connection(settings: &Settings<'_>) -> Result<Connection> {
    let access_key = settings.string("access_key", &[])?;
    let secret_key = settings.string("secret_key", &[])?;
    let token = settings.string("token", &[])?;
    let keys =
        |(id, secret)| aws_sdk_s3::config::Credentials::new(id, secret, token, None, "block");
    Ok(Connection {
        region: settings.required("region", &["AWS_REGION", "AWS_DEFAULT_REGION"])?,
        s3_endpoint: settings
            .string("endpoints.s3", &["AWS_ENDPOINT_URL_S3", "AWS_S3_ENDPOINT"])?,
        dynamodb_endpoint: settings.string(
            "endpoints.dynamodb",
            &["AWS_ENDPOINT_URL_DYNAMODB", "AWS_DYNAMODB_ENDPOINT"],
        )?,
        path_style: settings.flag("use_path_style", &[])?.unwrap_or(false),
        keys: access_key.zip(secret_key).map(keys),
        transport: Transport::from_environment(settings),
    })
}
