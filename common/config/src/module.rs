//! Which of a root module's files declares its backend.

use std::collections::BTreeSet;
use std::ffi::OsString;
use std::fs;
use std::path::{Path, PathBuf};

use tflatch_backend::{Error, ErrorKind, Result};

use crate::block::{Block, Declaration, is_json, syntax_error};
use crate::{file, hcl, json};

/// Each of Terraform's endings, and the one of OpenTofu's that hides it.
const ENDINGS: [(&str, &str); 2] = [(".tf", ".tofu"), (".tf.json", ".tofu.json")];

/// The backend of the module in `directory`, if it declares one.
pub(crate) fn declared_backend(directory: &Path) -> Result<Option<Declaration>> {
    let (mut ordinary, mut overriding) = (None, None);
    for (path, is_override) in module_files(directory)? {
        let mut in_this_file = None;
        for declaration in declarations(&path)? {
            let slot = if is_override { &mut in_this_file } else { &mut ordinary };
            if let Some(first) = slot {
                return Err(declared_twice(first, &declaration));
            }
            *slot = Some(declaration);
        }
        // An override replaces the whole block, and the last one wins.
        overriding = in_this_file.or(overriding);
    }
    Ok(overriding.or(ordinary))
}

pub(crate) fn is_in(directory: &Path) -> Result<bool> {
    Ok(!module_files(directory)?.is_empty())
}

/// Each file with its text. What cannot be read is for the tool to complain about.
pub(crate) fn texts(directory: &Path) -> impl Iterator<Item = (PathBuf, String)> + use<> {
    let files = module_files(directory).unwrap_or_default().into_iter();
    files.filter_map(|(path, _)| file::read_text(&path).ok().flatten().map(|text| (path, text)))
}

/// The module's blocks of one type.
pub(crate) fn blocks(
    directory: &Path,
    keyword: &'static str,
) -> impl Iterator<Item = Block> + use<> {
    let files = texts(directory).filter(move |(_, text)| text.contains(keyword));
    files.flat_map(move |(path, text)| {
        if is_json(&path) { json::blocks(&text, keyword) } else { hcl::blocks(&text, keyword) }
    })
}

/// Whether a file that configures OpenTofu's encryption has this word in its `terraform` blocks.
pub(crate) fn encryption_has(directory: &Path, word: &str) -> bool {
    texts(directory).any(|(path, text)| {
        let has = if is_json(&path) { json::has_setting } else { hcl::has_setting };
        text.contains("encryption") && has(&text, "encryption") && has(&text, word)
    })
}

/// In name order, each with whether it is an override file.
fn module_files(directory: &Path) -> Result<Vec<(PathBuf, bool)>> {
    let list = || fs::read_dir(directory)?.map(|entry| Ok(entry?.file_name())).collect();
    let names: std::io::Result<BTreeSet<OsString>> = list();
    let names = names.map_err(|cause| {
        Error::io(format!("cannot list {}", directory.display()), &cause)
            .with_hint("Check --chdir.")
    })?;

    let stem = |name: &str| {
        ENDINGS.iter().find_map(|(terraform, tofu)| {
            let visible = |stem: &&str| !names.contains(&OsString::from(format!("{stem}{tofu}")));
            name.strip_suffix(tofu)
                .or(name.strip_suffix(terraform).filter(visible))
                .map(str::to_owned)
        })
    };
    let files = names.iter().filter_map(|name| {
        let stem = stem(&name.to_string_lossy())
            .filter(|stem| !stem.is_empty() && !stem.starts_with('.'))?;
        let path = if directory == Path::new(".") { name.into() } else { directory.join(name) };
        path.is_file().then(|| (path, stem == "override" || stem.ends_with("_override")))
    });
    Ok(files.collect())
}

fn declarations(path: &Path) -> Result<Vec<Declaration>> {
    let text = file::read_text(path)?.unwrap_or_default();
    // A file that cannot declare a backend is not parsed, so nothing in it can get in the way.
    let mentions = |word| text.contains(word);
    let names_one =
        mentions("terraform") && ["backend", "cloud", "state_store"].into_iter().any(mentions);
    let may_escape_a_name =
        is_json(path) && ["\\u005", "\\u006", "\\u007"].into_iter().any(mentions);
    if !names_one && !may_escape_a_name {
        return Ok(Vec::new());
    }
    let parse = if is_json(path) { json::backend_blocks } else { hcl::backend_blocks };
    let blocks = parse(&text).map_err(|error| syntax_error(path, &error))?;
    blocks.into_iter().map(|block| Declaration::new(block, path)).collect()
}

fn declared_twice(first: &Declaration, second: &Declaration) -> Error {
    Error::new(ErrorKind::Invalid, format!("{}: a second backend", second.location()))
        .because(format!("the first is at {}", first.location()))
        .with_hint("Remove one, or move it to an override file.")
}
