//! A prefix in a Cloud Storage bucket: on fake-gcs-server, or wherever the user points the tests.

use async_trait::async_trait;
use reqwest::{Method, RequestBuilder};
use serde_json::{Value, json};

use super::{Raw, Site, settings};
use crate::gcs_gateway::{self, encode};
use crate::server::{Server, client};
use crate::{required_variable, unique_name};

/// The emulator's own URL.
pub fn emulator() -> String {
    required_variable("TFLATCH_TEST_GCS_ENDPOINT").trim_end_matches('/').to_owned()
}

/// Reaches the emulator through a gateway of its own.
pub async fn site() -> Site {
    let or = |name: &str, default: &str| {
        std::env::var(format!("TFLATCH_TEST_GCS_{name}")).unwrap_or(default.to_owned())
    };
    let gateway = gcs_gateway::start(&emulator()).await;
    let store = Store {
        url: gateway.url().to_owned(),
        bucket: or("BUCKET", "tflatch-tests"),
        token: or("ACCESS_TOKEN", "dummy-token"),
        prefix: unique_name(),
    };
    store.create_bucket_if_missing().await;
    Site {
        kind: "gcs",
        settings: settings(json!({
            "bucket": store.bucket,
            "prefix": store.prefix,
            "access_token": store.token,
            "storage_custom_endpoint": format!("{}/storage/v1/", store.url),
        })),
        // Keeps every client away from the real metadata address.
        environment: vec![("GCE_METADATA_HOST".into(), store.url.replace("http://", ""))],
        directory: tempfile::tempdir().unwrap(),
        raw: Box::new(Served { store, _gateway: gateway }),
    }
}

/// One site's objects, by their names under its prefix.
#[derive(Clone)]
pub struct Store {
    /// The gateway's.
    pub url: String,
    pub bucket: String,
    pub token: String,
    pub prefix: String,
}

impl Store {
    /// The store behind a site that is still as [`site`] made it.
    pub fn of(site: &Site) -> Self {
        let text = |name: &str| site.settings[name].as_str().unwrap().to_owned();
        Self {
            url: text("storage_custom_endpoint").replace("/storage/v1/", ""),
            bucket: text("bucket"),
            token: text("access_token"),
            prefix: text("prefix"),
        }
    }

    fn request(&self, method: Method, path: &str) -> RequestBuilder {
        client().request(method, format!("{}{path}", self.url)).bearer_auth(&self.token)
    }

    async fn create_bucket_if_missing(&self) {
        let listing = format!("/storage/v1/b/{}/o?prefix={}", self.bucket, self.prefix);
        if self.request(Method::GET, &listing).send().await.unwrap().status() == 404 {
            let request = self.request(Method::POST, "/storage/v1/b?project=tflatch-tests");
            let status =
                request.json(&json!({ "name": self.bucket })).send().await.unwrap().status();
            assert!(status.is_success() || status == 409, "cannot create the bucket: {status}");
        }
    }

    /// A request about an object.
    pub fn object(&self, method: Method, name: &str) -> RequestBuilder {
        let name = encode(&format!("{}/{name}", self.prefix));
        self.request(method, &format!("/storage/v1/b/{}/o/{name}", self.bucket))
    }

    /// The first request of an upload of this `uploadType`.
    pub fn upload(&self, kind: &str, name: &str) -> RequestBuilder {
        self.request(Method::POST, &format!("/upload/storage/v1/b/{}/o", self.bucket))
            .query(&[("uploadType", kind), ("name", &format!("{}/{name}", self.prefix))])
    }

    pub async fn get(&self, name: &str) -> Option<Vec<u8>> {
        let request = self.object(Method::GET, name).query(&[("alt", "media")]);
        let response = Some(request.send().await.unwrap()).filter(|found| found.status() != 404)?;
        Some(response.error_for_status().unwrap().bytes().await.unwrap().into())
    }

    pub async fn put(&self, name: &str, bytes: &[u8]) {
        let response = self.upload("media", name).body(bytes.to_vec()).send().await;
        response.unwrap().error_for_status().unwrap();
    }

    pub async fn generation(&self, name: &str) -> String {
        let response = self.object(Method::GET, name).send().await.unwrap();
        response.json::<Value>().await.unwrap()["generation"].as_str().unwrap().to_owned()
    }
}

/// Keeps the gateway up for as long as its site.
struct Served {
    store: Store,
    _gateway: Server,
}

#[async_trait]
impl Raw for Served {
    async fn native_locks(&self, workspace: &str) -> Vec<String> {
        let record = self.store.get(&format!("{workspace}.tflock")).await;
        record.into_iter().map(|bytes| String::from_utf8(bytes).unwrap()).collect()
    }

    async fn put_nameless_lock(&self, workspace: &str) {
        self.store.put(&format!("{workspace}.tflock"), b"not json").await;
    }

    async fn remove_nameless_lock(&self, workspace: &str) {
        let request = self.store.object(Method::DELETE, &format!("{workspace}.tflock"));
        request.send().await.unwrap().error_for_status().unwrap();
    }

    async fn ledger(&self, workspace: &str) -> Option<Vec<u8>> {
        self.store.get(&format!("{workspace}.tflatch")).await
    }

    async fn put_ledger(&self, workspace: &str, bytes: &[u8]) {
        self.store.put(&format!("{workspace}.tflatch"), bytes).await;
    }

    async fn state(&self, workspace: &str) -> Option<Vec<u8>> {
        self.store.get(&format!("{workspace}.tfstate")).await
    }

    async fn put_state(&self, workspace: &str, bytes: &[u8]) {
        self.store.put(&format!("{workspace}.tfstate"), bytes).await;
    }
}
