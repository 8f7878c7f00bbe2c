//! The command's own usage. The tests that need emulators are in the `tests` package, and use the
//! binary that Cargo builds for these.

use std::process::Command;

/// The exit code, stdout and stderr.
fn tflatch(arguments: &[&str]) -> std::io::Result<(Option<i32>, String, String)> {
    let output =
        Command::new(env!("CARGO_BIN_EXE_tflatch")).env_clear().args(arguments).output()?;
    let text = |bytes: &[u8]| String::from_utf8_lossy(bytes).into_owned();
    Ok((output.status.code(), text(&output.stdout), text(&output.stderr)))
}

#[test]
fn help_and_version_go_to_stdout() {
    let (code, help, errors) = tflatch(&["--help"]).unwrap();
    assert_eq!((code, errors.as_str()), (Some(0), ""));
    assert!(help.contains("tflatch terraform plan") && help.contains("TFLATCH_LEASE"), "{help}");
    let version = concat!("tflatch ", env!("CARGO_PKG_VERSION"), "\n");
    assert_eq!(tflatch(&["--version"]).unwrap().1, version);
}

#[test]
fn a_usage_error_exits_1_because_2_means_changes() {
    for arguments in [&[][..], &["terrafrom", "plan"], &["--nonsense"]] {
        let (code, output, errors) = tflatch(arguments).unwrap();
        assert_eq!((code, output.as_str()), (Some(1), ""));
        assert!(errors.contains("Usage: tflatch"), "{errors}");
    }
}
