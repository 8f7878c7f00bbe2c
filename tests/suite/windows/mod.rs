//! The Windows build under Wine, beside Linux clients on the same state. These cases are listed as ignored,
//! and `tests/portability` runs them.

mod commands;
mod wrapper;

use std::path::{Path, PathBuf};

use libtest_mimic::Trial;
use tflatch_tests::{Fixture, Launch, required_variable};

pub fn trials() -> Vec<Trial> {
    let trials = [commands::trials(), wrapper::trials()].into_iter().flatten();
    trials.map(|trial| trial.with_ignored_flag(true)).collect()
}

/// One of the programs that have been built for Windows.
fn built(name: &str) -> PathBuf {
    Path::new(&required_variable("TFLATCH_TEST_WINDOWS")).join(format!("{name}.exe"))
}

/// Wine shows the whole file system as a drive.
fn in_wine(path: &Path) -> String {
    format!("Z:{}", path.display()).replace('/', "\\")
}

/// In the fixture's directory, with `first` and `second` below that on its `PATH`.
fn wine(fixture: &Fixture, program: &Path) -> Launch {
    let path = ["first", "second"].map(|folder| in_wine(&fixture.directory().join(folder)));
    let launch = Launch::new(required_variable("TFLATCH_TEST_WINE").as_ref(), fixture);
    let launch = fixture
        .environment
        .iter()
        .filter(|(name, _)| name == "SSL_CERT_FILE")
        .fold(launch, |launch, (name, path)| launch.env(name, in_wine(path.as_ref())));
    (launch.env("WINEPREFIX", required_variable("WINEPREFIX")).env("WINEPATH", path.join(";")))
        .env("WINEDEBUG", "-all,err+virtual")
        .env("LANG", "C.UTF-8")
        .env("PATH", "/usr/bin:/bin")
        .arg(program)
}

fn tflatch(fixture: &Fixture, line: &str) -> Launch {
    wine(fixture, &built("tflatch")).args(line)
}

fn install(fixture: &Fixture, program: &str, name: &str) -> PathBuf {
    let path = fixture.directory().join(name);
    std::fs::create_dir_all(path.parent().unwrap()).unwrap();
    std::fs::copy(built(program), &path).unwrap();
    path
}
