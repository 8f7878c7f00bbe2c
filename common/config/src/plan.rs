//! The backend inside a saved plan, which is the one that applying it uses.
//!
//! A plan is a zip archive. Its `tfplan` is a protocol buffer that can run to hundreds of megabytes,
//! of which one field matters here, so it is skimmed as it is unpacked.

use std::fs::File;
use std::io::{self, BufReader, Read};
use std::path::Path;

use serde_json::{Map, Value};
use tflatch_backend::{Error, ErrorKind, Result};

use crate::block::Declaration;

const PLAN_BACKEND: u64 = 13;
const BACKEND_TYPE: u64 = 1;
const BACKEND_CONFIG: u64 = 2;
const VALUE_MSGPACK: u64 = 1;

const MAX_UNPACKED_BYTES: u64 = 2 << 30;
const MAX_FIELD_BYTES: u64 = 1 << 20;
const MAX_NESTING: usize = 32;

/// `None` if the file is not a plain plan: it may be encrypted, or be for the tool to complain about.
pub(crate) fn read(path: &Path) -> Result<Option<Declaration>> {
    let file = path.is_file().then(|| File::open(path).ok()).flatten();
    let Some(mut archive) = file.and_then(|file| zip::ZipArchive::new(BufReader::new(file)).ok())
    else {
        return Ok(None);
    };
    let Ok(plan) = archive.by_name("tfplan") else { return Ok(None) };
    let (kind, settings) =
        backend(BufReader::new(plan.take(MAX_UNPACKED_BYTES))).ok_or_else(|| {
            Error::new(
                ErrorKind::Unsupported,
                format!("cannot find the backend in {}", path.display()),
            )
            .with_hint("Make the plan again, or upgrade tflatch.")
        })?;
    let settings = settings.into_iter().map(|(name, value)| (name, Ok(value))).collect();
    Ok(Some(Declaration { kind, settings, file: path.to_owned(), line: 1 }))
}

fn backend(plan: impl Read) -> Option<(String, Map<String, Value>)> {
    let backend = field(plan, PLAN_BACKEND)?;
    let kind = String::from_utf8(field(&backend[..], BACKEND_TYPE)?).ok()?;
    let packed = field(&field(&backend[..], BACKEND_CONFIG)?[..], VALUE_MSGPACK)?;
    let mut unpacker = rmp_serde::Deserializer::from_read_ref(&packed);
    unpacker.set_max_depth(MAX_NESTING);
    let settings: Option<Map<String, Value>> =
        serde::Deserialize::deserialize(&mut unpacker).ok()?;
    Some((kind, settings.unwrap_or_default()))
}

/// The content of the first length-delimited field with this number.
fn field(mut message: impl Read, number: u64) -> Option<Vec<u8>> {
    loop {
        let tag = varint(&mut message)?;
        let length = match tag & 7 {
            0 => varint(&mut message).map(|_| 0)?,
            1 => 8,
            2 => varint(&mut message)?,
            5 => 4,
            _ => return None,
        };
        let mut content = message.by_ref().take(length);
        if tag == number << 3 | 2 {
            let mut bytes = Vec::new();
            content.take(MAX_FIELD_BYTES).read_to_end(&mut bytes).ok()?;
            return (bytes.len() as u64 == length).then_some(bytes);
        }
        io::copy(&mut content, &mut io::sink()).ok()?;
    }
}

fn varint(source: &mut impl Read) -> Option<u64> {
    let mut value = 0;
    for shift in (0..64).step_by(7) {
        let mut byte = [0];
        source.read_exact(&mut byte).ok()?;
        value |= u64::from(byte[0] & 0x7f) << shift;
        if byte[0] < 0x80 {
            return Some(value);
        }
    }
    None
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    fn delimited(number: u8, content: &[u8]) -> Vec<u8> {
        [&[number << 3 | 2, u8::try_from(content.len()).unwrap()], content].concat()
    }

    fn plan(settings: &Value) -> Vec<u8> {
        let config = delimited(1, &rmp_serde::to_vec(settings).unwrap());
        let backend =
            [delimited(1, b"s3"), delimited(2, &config), delimited(3, b"default")].concat();
        [vec![0x08, 0x83, 0x01], delimited(3, b"changes"), delimited(13, &backend)].concat()
    }

    #[test]
    fn the_backend_is_found_among_other_fields() {
        let settings =
            json!({ "key": "k", "acl": null, "max_retries": 3, "endpoints": { "s3": "x" } });
        let (kind, found) = backend(&plan(&settings)[..]).unwrap();
        assert_eq!((kind.as_str(), Value::Object(found)), ("s3", settings));
    }

    #[test]
    fn a_cut_or_mangled_plan_never_panics() {
        let whole = plan(&json!({ "key": "k", "list": ["a"] }));
        assert!((0..whole.len()).all(|length| backend(&whole[..length]).is_none()));
        let mut rng = fastrand::Rng::with_seed(1);
        let readable = (0..20_000).filter(|_| {
            let mut bytes = whole.clone();
            bytes[rng.usize(..whole.len())] = rng.u8(..);
            backend(&bytes[..]).is_some()
        });
        assert!((1..20_000).contains(&readable.count()));
    }
}
