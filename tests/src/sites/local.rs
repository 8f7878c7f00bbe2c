//! A directory without a backend block.

use std::fs;
use std::path::PathBuf;

use async_trait::async_trait;

use super::{Raw, Site};

pub async fn site() -> Site {
    let directory = tempfile::tempdir().unwrap();
    let raw = Box::new(Files(directory.path().to_owned()));
    Site { kind: "local", settings: Default::default(), environment: Vec::new(), raw, directory }
}

struct Files(PathBuf);

impl Files {
    fn in_workspace(&self, workspace: &str, name: &str) -> PathBuf {
        match workspace {
            "default" => self.0.join(name),
            _ => self.0.join("terraform.tfstate.d").join(workspace).join(name),
        }
    }

    fn ledger_path(&self, workspace: &str) -> PathBuf {
        match workspace {
            "default" => self.0.join(".terraform.tfstate.tflatch"),
            _ => self.0.join(format!("terraform.tfstate.d/.{workspace}.tflatch")),
        }
    }
}

fn write(path: PathBuf, bytes: &[u8]) {
    fs::create_dir_all(path.parent().unwrap()).unwrap();
    fs::write(path, bytes).unwrap();
}

#[async_trait]
impl Raw for Files {
    async fn native_locks(&self, workspace: &str) -> Vec<String> {
        let description = self.in_workspace(workspace, ".terraform.tfstate.lock.info");
        fs::read_to_string(description).into_iter().collect()
    }

    async fn put_nameless_lock(&self, _workspace: &str) {
        panic!("a local lock cannot outlast its holder");
    }

    async fn remove_nameless_lock(&self, _workspace: &str) {
        panic!("a local lock cannot outlast its holder");
    }

    async fn ledger(&self, workspace: &str) -> Option<Vec<u8>> {
        fs::read(self.ledger_path(workspace)).ok()
    }

    async fn put_ledger(&self, workspace: &str, bytes: &[u8]) {
        write(self.ledger_path(workspace), bytes);
    }

    async fn state(&self, workspace: &str) -> Option<Vec<u8>> {
        fs::read(self.in_workspace(workspace, "terraform.tfstate")).ok()
    }

    async fn put_state(&self, workspace: &str, bytes: &[u8]) {
        write(self.in_workspace(workspace, "terraform.tfstate"), bytes);
    }
}
