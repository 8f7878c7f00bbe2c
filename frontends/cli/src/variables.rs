//! tflatch's own environment variables.

use std::time::Duration;

use tflatch::{Error, ErrorKind, LockOptions, Result};
use tflatch_backend::text::{parse_bool, parse_duration};
use tracing_subscriber::EnvFilter;
use tracing_subscriber::filter::filter_fn;
use tracing_subscriber::prelude::*;

fn read<T>(name: &str, expected: &str, parse: impl Fn(&str) -> Option<T>) -> Result<Option<T>> {
    let Some(value) = std::env::var_os(name).filter(|value| !value.is_empty()) else {
        return Ok(None);
    };
    value.to_str().and_then(|text| parse(text.trim())).map(Some).ok_or_else(|| {
        Error::new(ErrorKind::Invalid, format!("{name} is \"{}\"", value.display()))
            .with_hint(format!("Set it to {expected}, or unset it."))
    })
}

pub fn lock_timeout() -> Result<Duration> {
    Ok(read("TFLATCH_LOCK_TIMEOUT", "a duration such as 10m", parse_duration)?.unwrap_or_default())
}

pub fn is_strict() -> Result<bool> {
    Ok(read("TFLATCH_STRICT", "1 or 0", parse_bool)?.unwrap_or(false))
}

/// Options with the lease that the environment asks for.
pub fn lock_options() -> Result<LockOptions> {
    let in_range = |text: &str| parse_duration(text).filter(|l| LockOptions::LEASES.contains(l));
    let lease = read("TFLATCH_LEASE", "a duration from 2s to 24h", in_range)?;
    Ok(lease.into_iter().fold(LockOptions::new(), LockOptions::lease))
}

pub fn start_logging() -> Result<()> {
    let parse = |text: &str| EnvFilter::try_new(text).ok();
    if let Some(filter) = read("TFLATCH_LOG", "a filter such as debug", parse)? {
        // At their finer levels the cloud SDKs log signed requests, tokens and bodies.
        let own = filter_fn(|metadata| metadata.target().starts_with("tflatch"));
        let output = tracing_subscriber::fmt::layer().with_writer(std::io::stderr);
        tracing_subscriber::registry().with(filter).with(own).with(output).init();
    }
    Ok(())
}
