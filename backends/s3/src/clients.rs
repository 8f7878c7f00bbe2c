//! SDK clients that never retry: a conditional write that landed would come back as a conflict.

use aws_config::retry::RetryConfig;
use aws_config::stalled_stream_protection::StalledStreamProtectionConfig;
use aws_config::{BehaviorVersion, Region, SdkConfig};
use aws_sdk_s3::config::{RequestChecksumCalculation, ResponseChecksumValidation};
use tflatch_backend::Result;
use tflatch_http::Http;

use crate::settings::Connection;
use crate::transport::SharedTransport;

pub(crate) struct Clients<'a> {
    shared: SdkConfig,
    connection: &'a Connection,
}

pub(crate) async fn connect(connection: &Connection) -> Result<Clients<'_>> {
    let mut loader = aws_config::defaults(BehaviorVersion::latest())
        .region(Region::new(connection.region.clone()))
        .http_client(SharedTransport(Http::new(connection.transport.clone())?))
        .retry_config(RetryConfig::disabled())
        .stalled_stream_protection(StalledStreamProtectionConfig::disabled());
    if let Some(keys) = &connection.keys {
        loader = loader.credentials_provider(keys.clone());
    }
    Ok(Clients { shared: loader.load().await, connection })
}

impl Clients<'_> {
    pub(crate) fn s3(&self) -> aws_sdk_s3::Client {
        // Checksums are computed beforehand and sent as headers: many stores reject trailers.
        let mut config = aws_sdk_s3::config::Builder::from(&self.shared)
            .force_path_style(self.connection.path_style)
            .request_checksum_calculation(RequestChecksumCalculation::WhenRequired)
            .response_checksum_validation(ResponseChecksumValidation::WhenRequired);
        if let Some(endpoint) = &self.connection.s3_endpoint {
            config = config.endpoint_url(endpoint);
        }
        aws_sdk_s3::Client::from_conf(config.build())
    }

    pub(crate) fn dynamodb(&self) -> aws_sdk_dynamodb::Client {
        let mut config = aws_sdk_dynamodb::config::Builder::from(&self.shared);
        if let Some(endpoint) = &self.connection.dynamodb_endpoint {
            config = config.endpoint_url(endpoint);
        }
        aws_sdk_dynamodb::Client::from_conf(config.build())
    }
}
