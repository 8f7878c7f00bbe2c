//! The provider without a host. The tests that need one are in the `tests` package, and use the
//! binary that Cargo builds for this.

use std::process::Command;

#[test]
fn it_explains_what_it_is_and_exits_1() {
    for cookie in [None, Some(("TF_PLUGIN_MAGIC_COOKIE", "another"))] {
        let mut command = Command::new(env!("CARGO_BIN_EXE_terraform-provider-tflatch"));
        let output = command.env_clear().envs(cookie).arg("--help").output().unwrap();
        let errors = String::from_utf8_lossy(&output.stderr);
        assert_eq!((output.status.code(), &output.stdout[..]), (Some(1), &b""[..]));
        assert!(
            errors.contains("is a plugin") && errors.contains("required_providers"),
            "{errors}"
        );
    }
}
