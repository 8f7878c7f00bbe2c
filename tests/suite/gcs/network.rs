//! Endpoints, universes, proxies and certificates.

use tflatch::ErrorKind;
use tflatch_tests::proxy::host;
use tflatch_tests::server::response;
use tflatch_tests::sites::gcs::site;

use super::google::{Google, TARGET, issued, refreshes_user, user_file};
use super::{assert_explains, at, behind, failure, header, with_variable, without};
use crate::Case;
use crate::conformance::existing;

pub fn cases() -> Vec<Case<()>> {
    cases![
        the_store_and_sign_in_use_the_proxy_and_its_ca,
        only_listed_hosts_and_loopback_bypass_the_proxy,
        an_emulator_host_needs_no_credentials,
        a_universe_has_its_own_hosts,
    ]
}

async fn the_store_and_sign_in_use_the_proxy_and_its_ca((): ()) {
    let issue = |request: &_| refreshes_user(request).then(|| issued("user", 3600));
    let (site, google) = Google::start(issue).await;
    let site = site.with("credentials", user_file().to_string());
    assert_eq!(google.token_of(&site).await, "user");
    assert_eq!(google.proxy.tunnels()[..2], ["oauth2.googleapis.com", "storage.googleapis.com"]);
    google.services.take();

    let site = with_variable(site, "SSL_CERT_FILE", "");
    assert_explains(&failure(&site).await, ErrorKind::Unavailable, &["oauth2.", "certificate"]);
    let error = failure(&site.with("access_token", "dummy")).await;
    assert_explains(&error, ErrorKind::Unavailable, &["storage.googleapis.com", "certificate"]);
    assert!(google.services.take().is_empty() && google.storage.take().is_empty());
}

/// Loopback is never proxied, and a test reaches nothing else: so a host is listed that is not used.
async fn only_listed_hosts_and_loopback_bypass_the_proxy((): ()) {
    let (site, google) = Google::start(|_| None).await;
    let site = at(site, "https://storage.example.test").with("access_token", "dummy");
    google.token_of(&with_variable(site, "NO_PROXY", "*.other.test, example.org")).await;
    assert_eq!(google.proxy.tunnels()[0], "storage.example.test");

    let (_unused, proxy) = behind(self::site().await, |_| None).await;
    existing(&with_variable(self::site().await, "HTTP_PROXY", proxy.server.url())).await;
    assert!(proxy.log.take().is_empty());
}

async fn an_emulator_host_needs_no_credentials((): ()) {
    let (site, relay) = behind(site().await, |_| None).await;
    let site = without(without(site, "access_token"), "storage_custom_endpoint");
    let host = relay.server.url().replace("http://", "");
    existing(&with_variable(site, "STORAGE_EMULATOR_HOST", host)).await;
    let requests = relay.log.take();
    assert!(!requests.is_empty());
    assert!(requests.iter().all(|request| header(request, "authorization").is_none()));
}

async fn a_universe_has_its_own_hosts((): ()) {
    let (site, google) = Google::start(|request| {
        let token = r#"{"accessToken":"impersonated"}"#;
        (host(request) == "iamcredentials.cloud.test").then(|| response(200, token))
    })
    .await;
    let site = site.with("access_token", "dummy").with("impersonate_service_account", TARGET);
    assert_eq!(google.token_of(&site.with("universe_domain", "cloud.test")).await, "impersonated");
    assert_eq!(google.proxy.tunnels()[..2], ["iamcredentials.cloud.test", "storage.cloud.test"]);
}
