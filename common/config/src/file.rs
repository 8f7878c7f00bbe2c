//! Reading the text files of a working directory.

use std::fs::File;
use std::io::{self, Read};
use std::path::Path;

use tflatch_backend::{Error, ErrorKind, Result};

const MAX_FILE_BYTES: u64 = 64 << 20;

/// The file's text without a byte-order mark, or `None` if there is no such file.
pub(crate) fn read_text(path: &Path) -> Result<Option<String>> {
    let message = format!("cannot read {}", path.display());
    let invalid = |cause| Error::new(ErrorKind::Invalid, &message).because(cause);
    let mut bytes = Vec::new();
    match File::open(path).and_then(|file| file.take(MAX_FILE_BYTES + 1).read_to_end(&mut bytes)) {
        Ok(length) if length as u64 <= MAX_FILE_BYTES => {}
        Ok(_) => return Err(invalid("it is larger than 64 MiB").with_hint("Split or remove it.")),
        Err(cause) if cause.kind() == io::ErrorKind::NotFound => return Ok(None),
        Err(cause) => return Err(Error::io(&message, &cause).with_hint("Check its permissions.")),
    }
    let text = String::from_utf8(bytes)
        .map_err(|_| invalid("it is not UTF-8").with_hint("Save it as UTF-8."))?;
    Ok(Some(text.strip_prefix('\u{feff}').map(str::to_owned).unwrap_or(text)))
}
