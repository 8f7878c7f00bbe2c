//! Whether the backend block still says what `init` cached.
//!
//! The cache's own hash is internal to each tool, so values are compared. They cannot show whether
//! a difference came from an edit or from `-backend-config`, and the warning says so.

use std::collections::{BTreeMap, BTreeSet};
use std::path::Path;

use serde_json::Value;

use crate::block::Declaration;

/// A block that has all of these that the cache has is no partial configuration.
const LOCATION_SETTINGS: [&str; 6] =
    ["bucket", "container_name", "key", "path", "prefix", "storage_account_name"];

pub(crate) fn warning(cached: &Declaration, declared: Option<&Declaration>) -> Option<String> {
    let difference = match declared {
        None => "the backend block is gone".to_owned(),
        Some(block) if block.kind != cached.kind => {
            format!("the block at {} is now of type \"{}\"", block.location(), block.kind)
        }
        Some(block) => {
            let names = differing_settings(cached, block);
            if names.is_empty() {
                return None;
            }
            let (location, names) = (block.location(), names.join(", "));
            format!("the block at {location} differs in {names}, unless -backend-config set that")
        }
    };
    Some(format!(
        "using the {} backend that `init` cached, but it has changed since: {difference}. Run `init` to adopt the change",
        cached.kind
    ))
}

fn differing_settings<'a>(cached: &'a Declaration, block: &'a Declaration) -> Vec<&'a str> {
    let cached_value = |name: &str| cached.settings.get(name).and_then(|value| value.as_ref().ok());
    let changed = block.settings.iter().filter(|(name, value)| {
        let cached = cached_value(name).unwrap_or(&Value::Null);
        value.as_ref().is_ok_and(|value| Canonical::new(value) != Canonical::new(cached))
    });
    let mut names: Vec<&str> = changed.map(|(name, _)| name.as_str()).collect();

    let set_in_cache =
        cached.settings.keys().filter(|name| cached_value(name).is_some_and(|v| !v.is_null()));
    let missing: Vec<&str> = set_in_cache
        .filter(|name| !block.settings.contains_key(*name))
        .map(String::as_str)
        .collect();
    let is_partial = missing.iter().any(|name| LOCATION_SETTINGS.contains(name));
    if !is_partial && is_newer(&block.file, &cached.file) {
        names.extend(missing);
    }
    names
}

/// A value after the conversions that `init` makes: of quoted booleans and numbers, of lists to sets,
/// and of missing members to null.
#[derive(PartialEq, Eq, PartialOrd, Ord)]
enum Canonical<'a> {
    Null,
    Scalar(String),
    Set(BTreeSet<Self>),
    Members(BTreeMap<&'a str, Self>),
}

impl<'a> Canonical<'a> {
    fn new(value: &'a Value) -> Self {
        match value {
            Value::Null => Self::Null,
            Value::String(text) => Self::Scalar(text.clone()),
            Value::Bool(_) | Value::Number(_) => Self::Scalar(value.to_string()),
            Value::Array(items) => Self::Set(items.iter().map(Self::new).collect()),
            Value::Object(members) => {
                let set = members.iter().filter(|(_, value)| !value.is_null());
                Self::Members(set.map(|(name, value)| (name.as_str(), Self::new(value))).collect())
            }
        }
    }
}

fn is_newer(this: &Path, that: &Path) -> bool {
    let modified = |path: &Path| path.metadata().and_then(|file| file.modified()).ok();
    modified(this) > modified(that)
}
