//! A key in a container on Azurite, behind the gateway that stock needs to reach it.

use std::sync::Arc;

use async_trait::async_trait;
use aws_lc_rs::hmac;
use base64::prelude::{BASE64_STANDARD, Engine};
use serde_json::{Value, json};

use super::{Raw, Site, settings};
use crate::proxy::{Proxy, host};
use crate::server::{Request, Response, forward, response};
use crate::{required_variable, unique_name};

/// The azurerm backend has no setting for an endpoint. It takes a cloud's description from this
/// host, which like the rest of that cloud exists only inside the gateway.
pub const METADATA_HOST: &str = "management.cloud.test";
pub const CONTAINER: &str = "tflatch-tests";
pub const RECORD_HEADER: &str = "x-ms-meta-terraformlockid";

pub async fn site() -> Site {
    behind(|store, request| async move { store.serve(&request).await }).await.0
}

/// A site whose gateway hands every request to `handler`.
pub async fn behind<F>(
    handler: impl Fn(Store, Request) -> F + Send + Sync + 'static,
) -> (Site, Store, Arc<Proxy>)
where
    F: Future<Output = Option<Response>> + Send,
{
    let store = Store::connect().await;
    let served = store.clone();
    let gateway = Arc::new(Proxy::start(move |request| handler(served.clone(), request)).await);
    let site = Site {
        kind: "azurerm",
        settings: settings(json!({
            "storage_account_name": store.account,
            "container_name": CONTAINER,
            "key": store.blob("default"),
            "access_key": store.access_key,
            "metadata_host": METADATA_HOST,
            "use_cli": false,
        })),
        environment: gateway.environment(),
        directory: tempfile::tempdir().unwrap(),
        raw: Box::new(Fronted { store: store.clone(), _gateway: gateway.clone() }),
    };
    (site, store, gateway)
}

pub fn blob_error(status: u16, code: &str) -> Response {
    let body = format!(
        "\u{feff}<?xml version=\"1.0\" encoding=\"utf-8\"?><Error><Code>{code}</Code>\
         <Message>The gateway says no.\nRequestId:1</Message>\
         <AuthenticationErrorDetail>signed-secret</AuthenticationErrorDetail></Error>"
    );
    let mut answer = response(status, body);
    answer.headers_mut().insert("x-ms-error-code", code.parse().unwrap());
    answer
}

/// One site's blobs. Its own requests carry a SAS, so they share no code with tflatch's signing.
#[derive(Clone)]
pub struct Store {
    endpoint: String,
    pub account: String,
    pub access_key: String,
    key: String,
}

impl Store {
    async fn connect() -> Self {
        let or = |name: &str, default: &str| {
            std::env::var(format!("TFLATCH_TEST_AZURE_{name}")).unwrap_or(default.to_owned())
        };
        let store = Self {
            endpoint: required_variable("TFLATCH_TEST_AZURE_ENDPOINT"),
            account: or("ACCOUNT", "tflatchtests"),
            access_key: or("ACCESS_KEY", "ZHVtbXkta2V5"),
            key: format!("{}/app.tfstate", unique_name()),
        };
        let created = store.send("PUT", "?restype=container", &[], b"").await;
        assert!(matches!(created.status().as_u16(), 201 | 409), "{created:?}");
        store
    }

    /// Plays the cloud: describes it, and passes requests for blobs on as they are.
    pub async fn serve(&self, request: &Request) -> Option<Response> {
        if host(request).starts_with(&format!("{}.", self.account)) {
            return forward(&self.endpoint, request).await;
        }
        if (host(request), request.uri().path()) != (METADATA_HOST, "/metadata/endpoints") {
            return Some(response(404, "the gateway does not play this service"));
        }
        let description = json!({
            "name": "TestCloud",
            "resourceManager": format!("https://{METADATA_HOST}/"),
            "microsoftGraphResourceId": "https://graph.cloud.test/",
            "authentication": {
                "loginEndpoint": "https://login.cloud.test/",
                "audiences": ["https://audience.cloud.test/"],
                "tenant": "common",
                "identityProvider": "AAD",
            },
            "suffixes": { "storage": "cloud.test" },
        });
        let mut answer = response(200, description.to_string());
        answer.headers_mut().insert("content-type", "application/json".parse().unwrap());
        Some(answer)
    }

    /// Passes on a request for a blob with full rights, whatever credentials it came with.
    pub async fn admit(&self, mut request: Request) -> Option<Response> {
        let separator = if request.uri().query().is_some() { '&' } else { '?' };
        let target = format!("{}{separator}{}", request.uri(), self.sas("rwdlac"));
        *request.uri_mut() = target.parse().unwrap();
        request.headers_mut().remove("authorization");
        let host = format!("{}.blob.cloud.test", self.account);
        request.headers_mut().insert("host", host.parse().unwrap());
        forward(&self.endpoint, &request).await
    }

    /// The query of an account SAS.
    pub fn sas(&self, permissions: &str) -> String {
        let (account, expiry, version) = (&self.account, "2999-01-01T00:00:00Z", "2019-12-12");
        let signed = format!("{account}\n{permissions}\nb\nsco\n\n{expiry}\n\n\n{version}\n");
        let key = BASE64_STANDARD.decode(&self.access_key).unwrap();
        let tag = hmac::sign(&hmac::Key::new(hmac::HMAC_SHA256, &key), signed.as_bytes());
        form_urlencoded::Serializer::new(String::new())
            .extend_pairs([("sv", version), ("ss", "b"), ("srt", "sco"), ("sp", permissions)])
            .extend_pairs([("se", expiry), ("sig", &BASE64_STANDARD.encode(tag))])
            .finish()
    }

    pub fn blob(&self, workspace: &str) -> String {
        match workspace {
            "default" => self.key.clone(),
            _ => format!("{}env:{workspace}", self.key),
        }
    }

    pub fn ledger_blob(&self, workspace: &str) -> String {
        format!("{}.tflatch/{workspace}", self.key)
    }

    /// `target` is a blob's name, a query, or both.
    pub async fn send(
        &self,
        method: &str,
        target: &str,
        headers: &[(&str, &str)],
        body: &[u8],
    ) -> Response {
        let slash = if target.starts_with('?') { "" } else { "/" };
        let request = http::Request::builder().method(method);
        let request = request.uri(format!("/{CONTAINER}{slash}{target}"));
        let request = headers.iter().fold(request, |r, (name, value)| r.header(*name, *value));
        let request = request.header("x-ms-version", "2023-11-03");
        let request = request.header("content-length", body.len()).body(body.to_vec().into());
        self.admit(request.unwrap()).await.expect("Azurite answers")
    }

    /// A `PUT` that must succeed.
    pub async fn put(&self, target: &str, headers: &[(&str, &str)], body: &[u8]) {
        let answer = self.send("PUT", target, headers, body).await;
        assert!(answer.status().is_success(), "{answer:?}");
    }

    pub async fn put_blob(&self, blob: &str, headers: &[(&str, &str)], body: &[u8]) {
        self.put(blob, &[headers, &[("x-ms-blob-type", "BlockBlob")]].concat(), body).await;
    }

    async fn fetch(&self, method: &str, blob: &str) -> Option<Response> {
        let answer = self.send(method, blob, &[], b"").await;
        assert!(matches!(answer.status().as_u16(), 200 | 404), "{answer:?}");
        Some(answer).filter(|answer| answer.status() == 200)
    }

    /// One of the headers that describe a workspace's state.
    pub async fn property(&self, workspace: &str, header: &str) -> Option<String> {
        let answer = self.fetch("HEAD", &self.blob(workspace)).await?;
        Some(answer.headers().get(header)?.to_str().unwrap().to_owned())
    }

    /// The record of the lease, if there is a lease. It is empty if the lease has none.
    async fn lease_record(&self, workspace: &str) -> Option<String> {
        self.property(workspace, "x-ms-lease-status").await.filter(|status| status == "locked")?;
        let record = self.property(workspace, RECORD_HEADER).await.unwrap_or_default();
        Some(String::from_utf8(BASE64_STANDARD.decode(record).unwrap()).unwrap())
    }
}

/// Keeps the gateway running for as long as the site exists.
struct Fronted {
    store: Store,
    _gateway: Arc<Proxy>,
}

#[async_trait]
impl Raw for Fronted {
    async fn native_locks(&self, workspace: &str) -> Vec<String> {
        self.store.lease_record(workspace).await.into_iter().collect()
    }

    async fn put_nameless_lock(&self, workspace: &str) {
        let headers = [("x-ms-lease-action", "acquire"), ("x-ms-lease-duration", "-1")];
        self.store.put(&format!("{}?comp=lease", self.store.blob(workspace)), &headers, b"").await;
    }

    async fn remove_nameless_lock(&self, workspace: &str) {
        let headers = [("x-ms-lease-action", "break"), ("x-ms-lease-break-period", "0")];
        self.store.put(&format!("{}?comp=lease", self.store.blob(workspace)), &headers, b"").await;
    }

    async fn ledger(&self, workspace: &str) -> Option<Vec<u8>> {
        Some(self.store.fetch("GET", &self.store.ledger_blob(workspace)).await?.into_body().into())
    }

    async fn put_ledger(&self, workspace: &str, bytes: &[u8]) {
        self.store.put_blob(&self.store.ledger_blob(workspace), &[], bytes).await;
    }

    async fn state(&self, workspace: &str) -> Option<Vec<u8>> {
        Some(self.store.fetch("GET", &self.store.blob(workspace)).await?.into_body().into())
    }

    /// Only the holder can write to a leased blob, so this poses as the holder.
    async fn put_state(&self, workspace: &str, bytes: &[u8]) {
        let blob = self.store.blob(workspace);
        let Some(record) = self.store.lease_record(workspace).await else {
            return self.store.put_blob(&blob, &[], bytes).await;
        };
        let holder: Value = serde_json::from_str(&record).unwrap();
        let headers = [
            ("x-ms-lease-id", holder["ID"].as_str().unwrap()),
            (RECORD_HEADER, &BASE64_STANDARD.encode(&record)),
        ];
        self.store.put_blob(&blob, &headers, bytes).await;
    }
}
