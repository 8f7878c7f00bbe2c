//! HCL's JSON syntax, in which a name may repeat and any object may be a list of objects.

use std::fmt;

use serde::de::{DeserializeSeed, Deserializer, IgnoredAny, MapAccess, SeqAccess, Visitor};
use serde_json::Value;

use crate::block::{Attribute, Block};
use crate::hcl::SyntaxError;

/// The `backend` and `cloud` blocks inside the file's `terraform` blocks.
pub(crate) fn backend_blocks(text: &str) -> Result<Vec<Block>, SyntaxError> {
    let mut blocks = Vec::new();
    for (kind, body) in members_at(text, &["terraform", "backend"])? {
        let start = offset_of("backend", text, 0);
        let bodies = if let Value::Array(bodies) = body { bodies } else { vec![body] };
        for body in bodies {
            let line = line_at(text, start);
            let Value::Object(body) = body else {
                return Err(SyntaxError {
                    line,
                    problem: "a backend's settings must be an object",
                });
            };
            blocks.push(Block {
                kind: kind.clone(),
                line,
                attributes: attributes(body, text, start),
            });
        }
    }
    for (name, _) in members_at(text, &["terraform"])? {
        if matches!(name.as_str(), "cloud" | "state_store") {
            let line = line_at(text, offset_of(&name, text, 0));
            blocks.push(Block { kind: name, line, attributes: Vec::new() });
        }
    }
    Ok(blocks)
}

/// A file of nothing but attributes.
pub(crate) fn bare_attributes(text: &str) -> Result<Vec<Attribute>, SyntaxError> {
    Ok(attributes(members_at(text, &[])?, text, 0))
}

fn attributes(
    body: impl IntoIterator<Item = (String, Value)>,
    text: &str,
    start: usize,
) -> Vec<Attribute> {
    /// Finding a line means searching the text, which is too slow for a hostile number of names.
    const MAX_LOCATED: usize = 200;
    let settings = body.into_iter().filter(|(name, _)| name != "//").enumerate();
    let attribute = |(index, (name, value)): (usize, (String, Value))| {
        let line =
            if index < MAX_LOCATED { line_at(text, offset_of(&name, text, start)) } else { 1 };
        Attribute { name, line, value: constant(value) }
    };
    settings.map(attribute).collect()
}

/// A JSON string is a template, which OpenTofu evaluates.
fn constant(value: Value) -> Option<Value> {
    Some(match value {
        Value::String(text) => {
            let bare = text.replace("$${", "").replace("%%{", "");
            if bare.contains("${") || bare.contains("%{") {
                return None;
            }
            text.replace("$${", "${").replace("%%{", "%{").into()
        }
        Value::Array(items) => items.into_iter().map(constant).collect::<Option<_>>()?,
        Value::Object(members) => Value::Object(
            members.into_iter().map(|(k, v)| Some((k, constant(v)?))).collect::<Option<_>>()?,
        ),
        other => other,
    })
}

fn offset_of(name: &str, text: &str, start: usize) -> usize {
    start + text[start..].find(&format!("\"{name}\"")).unwrap_or(0)
}

fn line_at(text: &str, offset: usize) -> usize {
    text[..offset].matches('\n').count() + 1
}

/// Every member of every object at `path`, in order. The rest of the file is only checked to be JSON.
fn members_at(text: &str, path: &[&str]) -> Result<Vec<(String, Value)>, SyntaxError> {
    let mut found = Vec::new();
    let mut parser = serde_json::Deserializer::from_str(text);
    Descent { path, found: &mut found }
        .deserialize(&mut parser)
        .and_then(|()| parser.end())
        .map_err(|error| {
            let problem =
                if error.is_data() { "expected an object" } else { "this is not valid JSON" };
            SyntaxError { line: error.line(), problem }
        })?;
    Ok(found)
}

struct Descent<'a> {
    path: &'a [&'a str],
    found: &'a mut Vec<(String, Value)>,
}

impl<'de> DeserializeSeed<'de> for Descent<'_> {
    type Value = ();

    fn deserialize<D: Deserializer<'de>>(self, deserializer: D) -> Result<(), D::Error> {
        deserializer.deserialize_any(self)
    }
}

impl<'de> Visitor<'de> for Descent<'_> {
    type Value = ();

    fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("an object")
    }

    fn visit_unit<E>(self) -> Result<(), E> {
        Ok(())
    }

    fn visit_seq<A: SeqAccess<'de>>(self, mut items: A) -> Result<(), A::Error> {
        while items.next_element_seed(Descent { path: self.path, found: self.found })?.is_some() {}
        Ok(())
    }

    fn visit_map<A: MapAccess<'de>>(self, mut members: A) -> Result<(), A::Error> {
        while let Some(name) = members.next_key::<String>()? {
            match self.path.split_first() {
                None => self.found.push((name, members.next_value()?)),
                Some((step, path)) if *step == name => {
                    members.next_value_seed(Descent { path, found: self.found })?;
                }
                Some(_) => drop(members.next_value::<IgnoredAny>()?),
            }
        }
        Ok(())
    }
}
