//! Connecting to the container, and listing it.

use std::sync::Arc;
use std::time::Duration;

use azure_core::http::policies::Policy;
use azure_core::http::{ClientOptions, RetryOptions, Transport, Url};
use azure_storage_blob::models::{
    BlobContainerClientListBlobsOptions, BlobItem, LeaseStatus, ListBlobsIncludeItem,
};
use azure_storage_blob::{BlobContainerClient, BlobContainerClientOptions};
use futures::TryStreamExt;
use tflatch_http::Http;
use tflatch_store::{Error, ErrorKind, Result, authenticating};
use tokio::sync::OnceCell;

use crate::auth::Authorizer;
use crate::classify::{Action, Failure};
use crate::cloud::CloudSource;
use crate::encryption::Encryption;
use crate::transport::Sender;

/// The SDK defaults to the newest version, which reaches the national clouds late.
const API_VERSION: &str = "2023-11-03";

pub(crate) struct Container {
    pub(crate) account: String,
    pub(crate) name: String,
    pub(crate) cloud: CloudSource,
    pub(crate) auth: Arc<Authorizer>,
    pub(crate) encryption: Encryption,
    pub(crate) http: Http,
    pub(crate) timeout: Option<Duration>,
    /// Made on first use, because finding the endpoint can take requests.
    pub(crate) client: OnceCell<BlobContainerClient>,
}

/// A blob in a listing.
pub(crate) struct Listed {
    pub(crate) name: String,
    pub(crate) is_leased: bool,
}

impl Container {
    /// A `metadata_host` can describe any store.
    pub(crate) fn is_in_known_cloud(&self) -> bool {
        matches!(self.cloud, CloudSource::Known(_))
    }

    pub(crate) fn address(&self, blob: &str) -> String {
        format!("azurerm://{}/{}/{blob}", self.account, self.name)
    }

    pub(crate) async fn client(&self) -> Result<&BlobContainerClient> {
        if let Some(client) = self.client.get() {
            return Ok(client);
        }
        authenticating(self.client.get_or_try_init(|| Box::pin(self.connect()))).await
    }

    async fn connect(&self) -> Result<BlobContainerClient> {
        let Self { account, name, cloud, auth, http, timeout, .. } = self;
        let cloud = Arc::new(cloud.resolve(http).await?);
        let reported = auth.reported_endpoint(&cloud).await?;
        let endpoint =
            reported.unwrap_or_else(|| format!("https://{account}.blob.{}", cloud.storage_suffix));
        let url = format!("{}/{name}", endpoint.trim_end_matches('/'));
        let sender = Sender { http: http.clone(), cloud, auth: auth.clone(), timeout: *timeout };
        client_at(&url, Arc::new(sender)).ok_or_else(|| {
            Error::new(ErrorKind::Invalid, format!("cannot use the blob endpoint {endpoint}"))
                .because("it is not an https URL")
                .with_hint("Check \"metadata_host\" and \"lookup_blob_endpoint\".")
        })
    }

    /// One page of blobs, and the marker of the next.
    pub(crate) async fn list(
        &self,
        prefix: &str,
        marker: Option<&str>,
    ) -> Result<(Vec<Listed>, Option<String>)> {
        let (blobs, next) = self.list_with(None, prefix, marker).await?;
        let blobs = blobs.into_iter().filter_map(|blob| {
            let status = blob.properties.and_then(|properties| properties.lease_status);
            Some(Listed { name: blob.name?, is_leased: status == Some(LeaseStatus::Locked) })
        });
        Ok((blobs.collect(), next))
    }

    /// Like [`list`](Self::list), with all that the store says of each.
    pub(crate) async fn list_with(
        &self,
        include: Option<Vec<ListBlobsIncludeItem>>,
        prefix: &str,
        marker: Option<&str>,
    ) -> Result<(Vec<BlobItem>, Option<String>)> {
        let options = BlobContainerClientListBlobsOptions {
            include,
            // The SDK would send an empty one without its `=`, and Azurite then rejects the signature.
            prefix: (!prefix.is_empty()).then(|| prefix.to_owned()),
            marker: marker.map(str::to_owned),
            ..Default::default()
        };
        let failed = |error| Failure::new(Action::List, self.address(prefix), &error);
        let mut pages =
            self.client().await?.list_blobs(Some(options)).map_err(failed)?.into_pages();
        let Some(page) = pages.try_next().await.map_err(failed)? else {
            return Ok(Default::default());
        };
        let page = page.into_model().map_err(failed)?;
        Ok((page.blob_items, page.next_marker.filter(|marker| !marker.is_empty())))
    }
}

fn client_at(url: &str, sender: Arc<dyn Policy>) -> Option<BlobContainerClient> {
    let url = Url::parse(url).ok().filter(|url| url.scheme() == "https")?;
    let client_options = ClientOptions {
        retry: RetryOptions::none(),
        transport: Some(Transport::with_policy(sender)),
        ..Default::default()
    };
    let options = BlobContainerClientOptions { client_options, version: API_VERSION.into() };
    BlobContainerClient::new(url, None, Some(options)).ok()
}
