//! Keeps web pages away from a server that has no users.
//!
//! A page can make a browser send requests to loopback, and by rebinding its own name it can read
//! the answers. The browser names the page in `Origin`, and the rebound name in `Host`.

use std::net::IpAddr;

use http::request::Parts;
use http::uri::Authority;
use http::{HeaderValue, StatusCode, header};

use crate::refusal::Refusal;

pub(crate) fn refuse_foreigners(request: &Parts) -> Result<(), Refusal> {
    let mut hosts = request.headers.get_all(header::HOST).iter();
    let host = hosts.next().filter(|_| hosts.next().is_none()).and_then(|host| host.to_str().ok());
    let is_own = |origin: &HeaderValue| {
        let origin = origin.to_str().ok().and_then(|origin| origin.split_once("://"));
        origin.is_some_and(|(_, authority)| Some(authority) == host)
    };
    let is_local = host.and_then(|host| host.parse().ok()).is_some_and(|host| is_loopback(&host))
        && request.uri.authority().is_none_or(is_loopback);
    if is_local && request.headers.get_all(header::ORIGIN).iter().all(is_own) {
        return Ok(());
    }
    Err(Refusal::new(
        StatusCode::FORBIDDEN,
        "a server without users refuses a foreign Host or Origin. Use its loopback address.",
    ))
}

fn is_loopback(authority: &Authority) -> bool {
    let host = authority.host();
    let address = host.trim_start_matches('[').trim_end_matches(']').parse::<IpAddr>();
    !authority.as_str().contains('@')
        && (host.eq_ignore_ascii_case("localhost")
            || address.is_ok_and(|address| address.to_canonical().is_loopback()))
}

#[cfg(test)]
mod tests {
    use super::*;

    fn passes(uri: &str, headers: &[(&str, &str)]) -> bool {
        let request = http::Request::builder().uri(uri);
        let request =
            headers.iter().fold(request, |request, (name, value)| request.header(*name, *value));
        refuse_foreigners(&request.body(()).unwrap().into_parts().0).is_ok()
    }

    #[test]
    fn only_requests_that_name_loopback_and_no_other_origin_pass() {
        for host in ["127.0.0.1:80", "localhost", "LOCALHOST:1", "[::1]:9"] {
            assert!(passes("/", &[("host", host)]), "{host}");
        }
        for host in ["", "a.example", "127.0.0.1.a.example", "localhost.a.example", "a@localhost"] {
            assert!(!passes("/", &[("host", host)]), "{host}");
        }
        let local = ("host", "localhost:1");
        assert!(passes("/", &[local, ("origin", "http://localhost:1")]));
        for origin in ["null", "https://a.example", "http://localhost:2"] {
            assert!(!passes("/", &[local, ("origin", origin)]), "{origin}");
        }
        assert!(!passes("/", &[]));
        assert!(!passes("/", &[local, ("host", "a.example")]));
        assert!(!passes("http://a.example/", &[local]));
    }
}
