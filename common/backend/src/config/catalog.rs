//! The settings that a backend has, for a front end that must declare them before any is set.

use super::{BackendConfig, Settings, redact};
use crate::Result;

/// The type of a setting's value.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Shape {
    /// A string that may be shown.
    Text,
    /// A string that is not known to be public.
    Secret,
    /// True or false.
    Flag,
    /// A whole number, 0 or more.
    Number,
    /// A list of strings.
    List,
    /// A map of strings.
    Map,
}

/// A backend's settings by type, each a list of names with spaces between. A member of an object is
/// named with a dot, as in `endpoints.s3`.
#[derive(Debug)]
pub struct Catalog {
    /// Strings, secret or not.
    pub texts: &'static str,
    /// Booleans.
    pub flags: &'static str,
    /// Whole numbers.
    pub numbers: &'static str,
    /// Lists of strings.
    pub lists: &'static str,
    /// Maps of strings.
    pub maps: &'static str,
}

impl Catalog {
    /// Each setting's name and shape.
    pub fn settings(&self) -> impl Iterator<Item = (&'static str, Shape)> {
        let all = |names: &'static str, shape| names.split_whitespace().map(move |n| (n, shape));
        let texts = self.texts.split_whitespace().map(|name| {
            let member = name.split_once('.').map_or(name, |(_, member)| member);
            (name, if redact::is_public(member) { Shape::Text } else { Shape::Secret })
        });
        texts
            .chain(all(self.flags, Shape::Flag))
            .chain(all(self.numbers, Shape::Number))
            .chain(all(self.lists, Shape::List))
            .chain(all(self.maps, Shape::Map))
    }

    /// Checks the name and the type of each setting that has a value. Unlike opening the backend,
    /// this needs no credentials, files or variables.
    pub fn check(&self, config: &BackendConfig) -> Result<()> {
        let settings = Settings::new(config);
        for (name, shape) in self.settings() {
            match shape {
                Shape::Text | Shape::Secret => settings.raw_string(name).map(drop),
                Shape::Flag => settings.flag(name, &[]).map(drop),
                Shape::Number => settings.number(name, &[]).map(drop),
                Shape::List => settings.list(name).map(drop),
                Shape::Map => settings.map(name).map(drop),
            }?;
        }
        settings.finish().map(drop)
    }

    /// Whether this is a setting, or an object of settings.
    pub(super) fn lists(&self, name: &str) -> bool {
        self.settings().any(|(listed, _)| listed == name || listed.split('.').next() == Some(name))
    }
}
