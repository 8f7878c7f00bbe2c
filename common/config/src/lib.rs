//! Finds the backend settings and the workspace of a Terraform or OpenTofu directory, and reads what
//! the environment tells every front end.
//!
//! This crate is internal, and any release may change it. Only `tflatch` is a stable interface.

mod block;
mod cache;
mod drift;
mod file;
mod hcl;
pub mod holds;
mod inputs;
mod json;
mod module;
mod plan;
#[cfg(test)]
mod tests;
mod tool;
mod tree;
pub mod variables;

use std::ffi::OsString;
use std::io::Write;
use std::path::{Path, PathBuf};

use tflatch_backend::{BackendConfig, DEFAULT_WORKSPACE, Error, Result};

use crate::block::{Block, Declaration};
pub use crate::file::read_text;
pub use crate::inputs::{Inputs, Selection};

/// A backend's settings, and what a person should know about where they came from.
#[derive(Debug)]
pub struct Found {
    /// The settings.
    pub config: BackendConfig,
    /// Set if the files no longer agree with them, or if this is probably the wrong directory.
    pub warning: Option<String>,
}

/// A root module's directory, as stock sees it after `-chdir`.
#[derive(Clone, Debug)]
pub struct Workdir {
    directory: PathBuf,
    data_dir: PathBuf,
    workspace: Option<String>,
    /// Whether `TF_ENCRYPTION` has a fallback method.
    has_fallback_in_variable: bool,
}

impl Workdir {
    /// `variable` looks up the environment.
    pub fn new(directory: impl Into<PathBuf>, variable: impl Fn(&str) -> Option<OsString>) -> Self {
        let directory = directory.into();
        let variable = |name| variable(name).filter(|value| !value.is_empty());
        Self {
            data_dir: directory.join(variable("TF_DATA_DIR").unwrap_or(".terraform".into())),
            workspace: variable("TF_WORKSPACE").map(|name| name.to_string_lossy().into_owned()),
            has_fallback_in_variable: variable("TF_ENCRYPTION")
                .is_some_and(|text| text.to_string_lossy().contains("fallback")),
            directory,
        }
    }

    /// The backend that stock's next command will use: the one that `init` cached, or the local one.
    /// `None` if the files declare one that `init` has not seen, as stock then only asks for `init`.
    pub fn initialized_backend(&self) -> Result<Option<BackendConfig>> {
        match self.cached()? {
            Some(cached) => Ok(Some(self.configure(cached)?.vetted_by_init())),
            // What is wrong with a file is for stock to say.
            None if matches!(module::declared_backend(&self.directory), Ok(Some(_))) => Ok(None),
            None => self.configure(self.local()?).map(Some),
        }
    }

    /// The backend that applying this saved plan will use. For one that cannot be opened, as when it
    /// is encrypted, the best guess is the [initialized](Self::initialized_backend) one.
    pub fn planned_backend(&self, plan_file: &Path) -> Result<Option<BackendConfig>> {
        match plan::read(&self.directory.join(plan_file))? {
            Some(planned) => Ok(Some(self.configure(planned)?.vetted_by_init())),
            None => self.initialized_backend(),
        }
    }

    /// The backend of this directory, whether or not `init` has run.
    ///
    /// `overrides` are `-backend-config` arguments. As for `init`, giving any starts again from the
    /// block instead of the cache.
    pub fn find_backend(&self, overrides: &[String]) -> Result<Found> {
        let declared = module::declared_backend(&self.directory);
        if overrides.is_empty()
            && let Some(cached) = self.cached()?
        {
            let warning = match &declared {
                Ok(declared) => drift::warning(&cached, declared.as_ref()),
                Err(error) => Some(format!("using the backend that `init` cached: {error}")),
            };
            return Ok(Found { config: self.configure(cached)?.vetted_by_init(), warning });
        }
        let declared = declared?.map_or_else(|| self.cached(), |declared| Ok(Some(declared)))?;
        let is_astray = declared.is_none() && overrides.is_empty() && !self.looks_used()?;
        let mut declaration = declared.map_or_else(|| self.local(), Ok)?;
        declaration.apply(overrides, &self.directory)?;
        let warning = is_astray.then(|| {
            "this directory has no configuration, so a local state in it is used. Check --chdir."
                .to_owned()
        });
        Ok(Found { config: self.configure(declaration)?, warning })
    }

    /// The backend whose states `init -migrate-state` will copy.
    pub fn migration_source(&self) -> Result<BackendConfig> {
        let cached = self.cached()?.map_or_else(|| self.local(), Ok)?;
        Ok(self.configure(cached)?.vetted_by_init())
    }

    /// The backend to which it will copy them, given its `-backend-config` arguments.
    pub fn migration_destination(&self, overrides: &[String]) -> Result<BackendConfig> {
        let declared = module::declared_backend(&self.directory)?;
        let mut declaration = declared.map_or_else(|| self.local(), Ok)?;
        declaration.apply(overrides, &self.directory)?;
        Ok(self.configure(declaration)?.vetted_by_init())
    }

    /// Whether OpenTofu may read the state with another encryption method than it writes it with.
    pub fn has_encryption_fallback(&self) -> bool {
        self.has_fallback_in_variable || module::has_encryption_fallback(&self.directory)
    }

    /// Whether it has a module or a local state. A lock anywhere else would exclude nobody.
    fn looks_used(&self) -> Result<bool> {
        let has = |name| self.directory.join(name).exists();
        Ok(has("terraform.tfstate")
            || has("terraform.tfstate.d")
            || module::is_in(&self.directory)?)
    }

    fn cached(&self) -> Result<Option<Declaration>> {
        cache::read(&self.data_dir.join("terraform.tfstate"))
    }

    fn local(&self) -> Result<Declaration> {
        Declaration::new(
            Block { kind: "local".into(), line: 0, attributes: Vec::new() },
            &self.directory,
        )
    }

    fn configure(&self, declaration: Declaration) -> Result<BackendConfig> {
        Ok(declaration.into_config()?.in_directory(&self.directory))
    }

    /// The workspace that `TF_WORKSPACE` imposes, whatever is selected.
    pub fn imposed_workspace(&self) -> Option<&str> {
        self.workspace.as_deref()
    }

    /// Selects a workspace, for stock too.
    pub fn select_workspace(&self, name: &str) -> Result<()> {
        let path = self.data_dir.join("environment");
        // Replaced whole: a run that found it empty would use the default workspace.
        let write = || {
            std::fs::create_dir_all(&self.data_dir)?;
            let mut draft = tempfile::Builder::new()
                .make_in(&self.data_dir, |path| std::fs::File::create_new(path))?;
            draft.write_all(name.as_bytes())?;
            draft.persist(&path).map(drop).map_err(std::io::Error::from)
        };
        write().map_err(|cause| {
            Error::io(format!("cannot write {}", path.display()), &cause)
                .with_hint("Check its folder's permissions.")
        })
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
