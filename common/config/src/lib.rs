//! Finds the backend settings and the workspace of a Terraform or OpenTofu directory.
//!
//! This crate serves the other tflatch crates. Programs should depend on `tflatch` instead.

mod cache;
mod file;

use std::ffi::OsString;
use std::path::PathBuf;

use tflatch_backend::{BackendConfig, DEFAULT_WORKSPACE, Result};

/// A root module's directory, as stock sees it after `-chdir`.
#[derive(Clone, Debug)]
pub struct Workdir {
    directory: PathBuf,
    data_dir: PathBuf,
    workspace: Option<String>,
}

impl Workdir {
    /// `variable` looks up the environment.
    pub fn new(directory: impl Into<PathBuf>, variable: impl Fn(&str) -> Option<OsString>) -> Self {
        let directory = directory.into();
        let variable = |name| variable(name).filter(|value| !value.is_empty());
        Self {
            data_dir: directory.join(variable("TF_DATA_DIR").unwrap_or(".terraform".into())),
            workspace: variable("TF_WORKSPACE").map(|name| name.to_string_lossy().into_owned()),
            directory,
        }
    }

    /// The backend that `init` recorded, which is what stock's other commands use. `None` if it
    /// recorded none.
    pub fn cached_backend(&self) -> Result<Option<BackendConfig>> {
        let config = cache::read(&self.data_dir.join("terraform.tfstate"))?;
        Ok(config.map(|config| config.in_directory(&self.directory)))
    }

    /// What stock uses where there is no backend block.
    pub fn default_backend(&self) -> BackendConfig {
        BackendConfig::new("local").in_directory(&self.directory)
    }

    /// The name of the selected workspace. It has not been checked.
    pub fn workspace(&self) -> Result<String> {
        if let Some(name) = &self.workspace {
            return Ok(name.clone());
        }
        let selected = file::read_text(&self.data_dir.join("environment"))?.unwrap_or_default();
        Ok(Some(selected.trim())
            .filter(|name| !name.is_empty())
            .unwrap_or(DEFAULT_WORKSPACE)
            .into())
    }
}

#[cfg(test)]
mod tests {
    use std::fs;

    use super::*;

    fn workdir(folder: &tempfile::TempDir, variables: &[(&str, &str)]) -> Workdir {
        let find = |name: &str| variables.iter().find(|(n, _)| *n == name).map(|(_, v)| v.into());
        Workdir::new(folder.path(), find)
    }

    fn folder_with(path: &str, content: &str) -> tempfile::TempDir {
        let folder = tempfile::tempdir().unwrap();
        let path = folder.path().join(path);
        fs::create_dir_all(path.parent().unwrap()).unwrap();
        fs::write(path, content).unwrap();
        folder
    }

    fn cached_kind(content: &str) -> Result<Option<String>> {
        let folder = folder_with(".terraform/terraform.tfstate", content);
        Ok(workdir(&folder, &[]).cached_backend()?.map(|config| config.kind().to_owned()))
    }

    #[test]
    fn the_variable_beats_the_file_which_beats_the_default() {
        let folder = folder_with("data/environment", " staging\r\n");
        let workspace = |variables| workdir(&folder, variables).workspace().unwrap();
        assert_eq!(workspace(&[]), "default");
        assert_eq!(workspace(&[("TF_DATA_DIR", "data"), ("TF_WORKSPACE", "")]), "staging");
        assert_eq!(workspace(&[("TF_DATA_DIR", "data"), ("TF_WORKSPACE", "prod")]), "prod");
    }

    #[test]
    fn the_cache_gives_a_backend_only_if_init_recorded_one() {
        let s3 = r#"{"version":3,"backend":{"type":"s3","config":{"bucket":"b"},"hash":1}}"#;
        assert_eq!(cached_kind(s3).unwrap().unwrap(), "s3");
        assert_eq!(cached_kind(&format!("\u{feff}{s3}\r\n")).unwrap().unwrap(), "s3");
        assert_eq!(
            cached_kind(r#"{"version":3,"state_store":{}}"#).unwrap().unwrap(),
            "state_store"
        );
        for none in ["", r#"{"version":3}"#, r#"{"version":3,"backend":{"type":""}}"#] {
            assert_eq!(cached_kind(none).unwrap(), None, "{none}");
        }
    }

    #[test]
    fn a_damaged_or_newer_cache_is_named_but_not_quoted() {
        for content in
            [r#"{"version":3,"backend":"hunter2"}"#, r#"{"version":3,"#, r#"{"version":4}"#]
        {
            let error = cached_kind(content).unwrap_err().to_string();
            assert!(error.contains("terraform.tfstate") && !error.contains("hunter2"), "{error}");
        }
    }
}
