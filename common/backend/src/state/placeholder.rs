//! The empty state that tflatch stores where there must be one.

use uuid::Uuid;
use uuid::fmt::Hyphenated;

/// Every tool that reads format 4 accepts a state from the release that introduced it.
const BEFORE_LINEAGE: &str = r#"{"version":4,"terraform_version":"0.12.0","serial":1,"lineage":""#;
const AFTER_LINEAGE: &str = "\",\"outputs\":{},\"resources\":[],\"check_results\":null}\n";

/// One with a lineage of its own.
pub(super) fn new() -> String {
    format!("{BEFORE_LINEAGE}{}{AFTER_LINEAGE}", Uuid::new_v4())
}

pub(super) fn size() -> u64 {
    (BEFORE_LINEAGE.len() + Hyphenated::LENGTH + AFTER_LINEAGE.len()) as u64
}

pub(super) fn matches(bytes: &[u8]) -> bool {
    let rest = bytes.strip_prefix(BEFORE_LINEAGE.as_bytes());
    let lineage = rest.and_then(|rest| rest.strip_suffix(AFTER_LINEAGE.as_bytes()));
    lineage.is_some_and(|lineage| Uuid::try_parse_ascii(lineage).is_ok())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_placeholder_is_taken_for_one() {
        let placeholder = new();
        assert_eq!(placeholder.len() as u64, size());
        assert!(matches(placeholder.as_bytes()));
        assert!(!matches(placeholder.replace("\"serial\":1", "\"serial\":2").as_bytes()));
    }
}
