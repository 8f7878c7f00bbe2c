//! What the variables and locals in one of OpenTofu's backend settings come to now.

use std::collections::BTreeMap;
use std::path::Path;

use serde_json::Value;

use crate::block::is_json;
use crate::inputs::{files_in, is_variable_file};
use crate::{file, hcl, json, module};

/// Bounds the work on locals that refer to each other.
const MAX_STEPS: usize = 1000;

pub(crate) enum Resolved {
    Text(String),
    /// A variable has no value, so the tool would ask. Or nothing that goes in could have changed.
    Unchanged,
    /// Only the tool can work it out.
    Unknown,
}

/// By reference, as in `var.name`.
pub(crate) struct Scope(BTreeMap<String, Result<Value, String>>);

impl Scope {
    /// From the lowest precedence to the highest.
    pub(crate) fn read(directory: &Path) -> Self {
        let mut values = BTreeMap::new();
        for variable in module::blocks(directory, "variable") {
            let default = variable.attributes.into_iter().find(|set| set.name == "default");
            let given =
                std::env::var(format!("TF_VAR_{}", variable.kind)).ok().map(|text| Ok(text.into()));
            let value = given.or(default.map(|default| default.value));
            values.extend(value.map(|value| (format!("var.{}", variable.kind), value)));
        }
        let mut files: Vec<_> = files_in(directory, is_variable_file).collect();
        files.sort_by_key(|path| (path.to_string_lossy().contains(".auto.tfvars"), path.clone()));
        for path in files {
            let text = file::read_text(&path).ok().flatten().unwrap_or_default();
            let parse = if is_json(&path) { json::bare_attributes } else { hcl::bare_attributes };
            let given = parse(&text).unwrap_or_default().into_iter();
            values.extend(given.map(|set| (format!("var.{}", set.name), set.value)));
        }
        let locals = module::blocks(directory, "locals").flat_map(|block| block.attributes);
        values.extend(locals.map(|set| (format!("local.{}", set.name), set.value)));
        Self(values)
    }

    pub(crate) fn resolve(&self, template: &str) -> Resolved {
        if let Some(text) = self.expand(template, &mut MAX_STEPS.clone()) {
            return Resolved::Text(text);
        }
        let variables = self.variables_in(template);
        match !variables.is_empty() && variables.iter().all(|name| self.0.contains_key(*name)) {
            true => Resolved::Unknown,
            false => Resolved::Unchanged,
        }
    }

    fn expand(&self, template: &str, steps: &mut usize) -> Option<String> {
        let mut pieces = template.split("${");
        let mut text = pieces.next().filter(|_| !template.contains("%{"))?.to_owned();
        for piece in pieces {
            *steps = steps.checked_sub(1)?;
            let (reference, after) = piece.split_once('}')?;
            text += &match self.0.get(reference.trim())? {
                Ok(Value::String(value)) => value.clone(),
                Ok(value @ (Value::Bool(_) | Value::Number(_))) => value.to_string(),
                Ok(_) => return None,
                Err(template) => self.expand(template, steps)?,
            };
            text += after;
        }
        Some(text)
    }

    /// Through locals too.
    fn variables_in<'a>(&'a self, template: &'a str) -> Vec<&'a str> {
        let (mut found, mut pending) = (Vec::new(), vec![template]);
        while let Some(template) = pending.pop() {
            let words = template.split(|c: char| !c.is_alphanumeric() && !"_-.".contains(c));
            for word in words.filter(|word| word.starts_with("var.") || word.starts_with("local."))
            {
                let reference = word.match_indices('.').nth(1).map_or(word, |(at, _)| &word[..at]);
                if !found.contains(&reference) && found.len() < MAX_STEPS {
                    found.push(reference);
                    pending.extend(
                        self.0
                            .get(reference)
                            .and_then(|value| value.as_ref().err())
                            .map(String::as_str),
                    );
                }
            }
        }
        found.retain(|reference| reference.starts_with("var."));
        found
    }
}
