//! A key in an S3 bucket: on ministack, on MinIO, or wherever the user points the tests.

use std::sync::Arc;

use async_trait::async_trait;
use aws_sdk_dynamodb::types::{AttributeDefinition, AttributeValue, BillingMode, KeySchemaElement};
use aws_sdk_s3::config::{BehaviorVersion, Credentials, Region, RequestChecksumCalculation};
use aws_smithy_http_client::tls::{Provider, rustls_provider::CryptoMode};
use serde_json::json;

use super::{Raw, Site, settings};
use crate::project::Tool;
use crate::server::{Request, Response, Server, forward, response};
use crate::{required_variable, unique_name};

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Locks {
    Table,
    File,
    Both,
    Neither,
}

/// Where S3 is, and how to sign in to it.
#[derive(Clone)]
pub struct Service {
    pub endpoint: String,
    pub dynamodb_endpoint: String,
    pub region: String,
    pub access_key: String,
    pub secret_key: String,
    pub bucket: String,
    pub table: String,
}

impl Service {
    pub fn main() -> Self {
        Self::from_variables("S3")
    }

    pub fn minio() -> Self {
        Self::from_variables("MINIO")
    }

    fn from_variables(service: &str) -> Self {
        let endpoint = required_variable(&format!("TFLATCH_TEST_{service}_ENDPOINT"));
        let or = |name: &str, default: &str| {
            std::env::var(format!("TFLATCH_TEST_{service}_{name}")).unwrap_or(default.to_owned())
        };
        Self {
            dynamodb_endpoint: or("DYNAMODB_ENDPOINT", &endpoint),
            region: or("REGION", "us-east-1"),
            access_key: or("ACCESS_KEY", "dummy-key"),
            secret_key: or("SECRET_KEY", "dummy-secret"),
            bucket: or("BUCKET", "tflatch-tests"),
            table: or("TABLE", "tflatch-tests"),
            endpoint,
        }
    }
}

/// The two SDKs' builders have the same setters but share no trait.
macro_rules! config {
    ($sdk:ident, $service:expr, $endpoint:expr) => {{
        let tls = Provider::Rustls(CryptoMode::AwsLc);
        let http = aws_smithy_http_client::Builder::new();
        let secure = $endpoint.starts_with("https:");
        let keys = Credentials::new(&$service.access_key, &$service.secret_key, None, None, "test");
        $sdk::Config::builder()
            .behavior_version(BehaviorVersion::latest())
            .http_client(if secure {
                http.tls_provider(tls).build_https()
            } else {
                http.build_http()
            })
            .region(Region::new($service.region.clone()))
            .credentials_provider(keys)
            .endpoint_url(&$endpoint)
    }};
}

pub async fn site(service: Service, locks: Locks) -> Site {
    let mut store = Store::connect(service.clone(), locks, &unique_name()).await;
    let dynamodb = store.start_gateway().await;
    let site = Site {
        kind: "s3",
        settings: settings(json!({
            "bucket": service.bucket,
            "key": store.key("default"),
            "workspace_key_prefix": format!("{}/env:", store.root),
            "region": service.region,
            "access_key": service.access_key,
            "secret_key": service.secret_key,
            "endpoints": { "s3": service.endpoint, "dynamodb": dynamodb },
            "use_path_style": true,
            "use_lockfile": matches!(locks, Locks::File | Locks::Both),
            "skip_credentials_validation": true,
            "skip_metadata_api_check": true,
            "skip_requesting_account_id": true,
        })),
        environment: Vec::new(),
        directory: tempfile::tempdir().unwrap(),
        raw: Box::new(store.clone()),
    };
    if store.has_table { site.with("dynamodb_table", service.table) } else { site }
}

/// The same settings, in the attributes that this release knows.
pub fn spelled_for(mut site: Site, tool: Tool) -> Site {
    if !tool.has_lock_file() {
        assert_ne!(site.settings.remove("use_lockfile"), Some(true.into()), "{tool:?}");
    }
    if tool != Tool::Terraform1_5 {
        return site;
    }
    let endpoints = site.settings.remove("endpoints").unwrap();
    site.settings
        .retain(|name, _| name != "use_path_style" && name != "skip_requesting_account_id");
    let renamed = settings(endpoints).into_iter().map(|(service, url)| match &*service {
        "s3" => ("endpoint".to_owned(), url),
        _ => (format!("{service}_endpoint"), url),
    });
    site.settings.extend(renamed);
    site.with("force_path_style", true)
}

/// Sends all of the site's requests to `url`.
pub fn at(site: Site, url: &str) -> Site {
    site.with("endpoints", json!({ "s3": url, "dynamodb": url }))
}

pub fn s3_error(status: u16, code: &str, message: &str) -> Response {
    response(status, format!("<Error><Code>{code}</Code><Message>{message}</Message></Error>"))
}

/// One site's objects and items.
#[derive(Clone)]
pub struct Store {
    pub s3: aws_sdk_s3::Client,
    pub dynamodb: aws_sdk_dynamodb::Client,
    pub service: Service,
    root: String,
    has_table: bool,
    gateway: Option<Arc<Server>>,
}

impl Store {
    /// The store behind a site that [`site`] made with the same arguments.
    pub async fn of(site: &Site, service: Service, locks: Locks) -> Self {
        let (root, _) = site.settings["key"].as_str().unwrap().split_once('/').unwrap();
        Self::connect(service, locks, root).await
    }

    async fn connect(service: Service, locks: Locks, root: &str) -> Self {
        let s3 = config!(aws_sdk_s3, service, service.endpoint)
            .force_path_style(true)
            .request_checksum_calculation(RequestChecksumCalculation::WhenRequired);
        let dynamodb = config!(aws_sdk_dynamodb, service, service.dynamodb_endpoint);
        let store = Self {
            s3: aws_sdk_s3::Client::from_conf(s3.build()),
            dynamodb: aws_sdk_dynamodb::Client::from_conf(dynamodb.build()),
            root: root.to_owned(),
            has_table: matches!(locks, Locks::Table | Locks::Both),
            gateway: None,
            service,
        };
        store.create_if_missing().await;
        store
    }

    /// The URL at which clients reach DynamoDB.
    ///
    /// An emulator sends a response's head and body separately. On loopback, stock's SDK now and then
    /// loses such a body, resends a write that had landed and trips over its own lock. The gateway
    /// sends each response whole.
    async fn start_gateway(&mut self) -> String {
        let upstream = self.service.dynamodb_endpoint.clone();
        if !self.has_table || upstream.starts_with("https:") {
            return upstream;
        }
        let gateway = Server::start(move |request: Request| {
            let upstream = upstream.clone();
            async move { forward(&upstream, &request).await }
        });
        self.gateway.insert(Arc::new(gateway.await)).url().to_owned()
    }

    async fn create_if_missing(&self) {
        static ONE_AT_A_TIME: tokio::sync::Mutex<()> = tokio::sync::Mutex::const_new(());
        let _guard = ONE_AT_A_TIME.lock().await;
        let Service { bucket, table, .. } = &self.service;
        if self.s3.head_bucket().bucket(bucket).send().await.is_err() {
            self.s3.create_bucket().bucket(bucket).send().await.unwrap();
        }
        if self.has_table && self.dynamodb.describe_table().table_name(table).send().await.is_err()
        {
            let name =
                AttributeDefinition::builder().attribute_name("LockID").attribute_type("S".into());
            let key = KeySchemaElement::builder().attribute_name("LockID").key_type("HASH".into());
            let request = self.dynamodb.create_table().table_name(table);
            let request = request
                .attribute_definitions(name.build().unwrap())
                .key_schema(key.build().unwrap());
            request.billing_mode(BillingMode::PayPerRequest).send().await.unwrap();
        }
    }

    pub fn key(&self, workspace: &str) -> String {
        let root = &self.root;
        match workspace {
            "default" => format!("{root}/app.tfstate"),
            _ => format!("{root}/env:/{workspace}/{root}/app.tfstate"),
        }
    }

    /// The object whose key is the state's plus `suffix`.
    pub async fn object(&self, workspace: &str, suffix: &str) -> Option<Vec<u8>> {
        let request = self.s3.get_object().bucket(&self.service.bucket);
        match request.key(self.key(workspace) + suffix).send().await {
            Ok(object) => Some(object.body.collect().await.unwrap().to_vec()),
            Err(error) if error.as_service_error().is_some_and(|e| e.is_no_such_key()) => None,
            Err(error) => panic!("{error:?}"),
        }
    }

    pub async fn put_object(&self, workspace: &str, suffix: &str, bytes: &[u8]) {
        let request = self.s3.put_object().bucket(&self.service.bucket).body(bytes.to_vec().into());
        request.key(self.key(workspace) + suffix).send().await.unwrap();
    }

    fn item_id(&self, workspace: &str, suffix: &str) -> AttributeValue {
        AttributeValue::S(format!("{}/{}{suffix}", self.service.bucket, self.key(workspace)))
    }

    /// One attribute of the item whose id is the lock's plus `suffix`.
    pub async fn item(&self, workspace: &str, suffix: &str, attribute: &str) -> Option<String> {
        let request =
            self.dynamodb.get_item().table_name(&self.service.table).consistent_read(true);
        let item =
            request.key("LockID", self.item_id(workspace, suffix)).send().await.unwrap().item?;
        Some(item[attribute].as_s().unwrap().clone())
    }

    pub async fn put_item(&self, workspace: &str, suffix: &str, attribute: &str, value: &str) {
        let request = self.dynamodb.put_item().table_name(&self.service.table);
        let request = request.item("LockID", self.item_id(workspace, suffix));
        request.item(attribute, AttributeValue::S(value.to_owned())).send().await.unwrap();
    }
}

#[async_trait]
impl Raw for Store {
    async fn native_locks(&self, workspace: &str) -> Vec<String> {
        let file = self.object(workspace, ".tflock").await.map(|b| String::from_utf8(b).unwrap());
        let item = if self.has_table { self.item(workspace, "", "Info").await } else { None };
        file.into_iter().chain(item).collect()
    }

    async fn put_nameless_lock(&self, workspace: &str) {
        match self.has_table {
            true => self.put_item(workspace, "", "Info", "not json").await,
            false => self.put_object(workspace, ".tflock", b"not json").await,
        }
    }

    async fn remove_nameless_lock(&self, workspace: &str) {
        if self.has_table {
            let request = self.dynamodb.delete_item().table_name(&self.service.table);
            request.key("LockID", self.item_id(workspace, "")).send().await.unwrap();
        } else {
            let request = self.s3.delete_object().bucket(&self.service.bucket);
            request.key(self.key(workspace) + ".tflock").send().await.unwrap();
        }
    }

    async fn ledger(&self, workspace: &str) -> Option<Vec<u8>> {
        match self.has_table {
            true => self.item(workspace, "-tflatch", "Ledger").await.map(String::into_bytes),
            false => self.object(workspace, ".tflatch").await,
        }
    }

    async fn put_ledger(&self, workspace: &str, bytes: &[u8]) {
        match self.has_table {
            true => {
                self.put_item(workspace, "-tflatch", "Ledger", str::from_utf8(bytes).unwrap()).await
            }
            false => self.put_object(workspace, ".tflatch", bytes).await,
        }
    }

    async fn state(&self, workspace: &str) -> Option<Vec<u8>> {
        self.object(workspace, "").await
    }

    async fn put_state(&self, workspace: &str, bytes: &[u8]) {
        self.put_object(workspace, "", bytes).await;
    }
}
