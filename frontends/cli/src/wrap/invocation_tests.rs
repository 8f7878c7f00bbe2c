use std::ffi::OsString;
use std::path::Path;
use std::time::Duration;

use super::invocation::{Access, Invocation};

fn parse_with(line: &str, variables: &[(&str, &str)]) -> Option<Invocation> {
    let arguments: Vec<OsString> = line.split_whitespace().map(Into::into).collect();
    Invocation::parse(&arguments, |name| {
        variables.iter().find(|(set, _)| *set == name).map(|(_, value)| value.into())
    })
}

fn parse(line: &str) -> Invocation {
    parse_with(line, &[]).unwrap()
}

fn line(arguments: &[OsString]) -> String {
    arguments.join(" ".as_ref()).into_string().unwrap()
}

#[test]
fn only_a_plan_reads() {
    assert_eq!(parse("plan -destroy").access, Access::Read);
    for command in ["apply", "destroy", "import a b", "state push -", "workspace delete old"] {
        let invocation = parse(command);
        assert_eq!(invocation.access, Access::Write, "{command}");
        assert_eq!(line(&invocation.without_locking()), command);
    }
}

#[test]
fn what_takes_no_lock_is_handed_over() {
    for command in [
        "",
        "-version",
        "init",
        "output",
        "state",
        "state pull",
        "workspace list",
        "workspace new",
        "future-command",
        "plan -help",
        "-help plan",
        "plan -lock=false",
        "apply --lock=0",
        "plan -lock=maybe",
        "plan -lock-timeout=soon",
        "plan -lock-timeout",
        "-chdir x plan",
    ] {
        assert!(parse_with(command, &[]).is_none(), "{command}");
    }
}

#[test]
fn typed_flags_beat_general_ones_which_beat_the_commands_own() {
    let own = ("TF_CLI_ARGS_state_replace_provider", "-lock-timeout='1m'");
    let general = ("TF_CLI_ARGS", "-lock-timeout 2m");
    let minutes = |line, variables: &[(&str, &str)]| {
        parse_with(line, variables).unwrap().timeout.unwrap().as_secs() / 60
    };
    assert_eq!(minutes("state replace-provider a b", &[own]), 1);
    let both = [own, general];
    assert_eq!(minutes("state replace-provider a b", &both), 2);
    assert_eq!(minutes("state replace-provider -lock-timeout=3m a b", &both), 3);

    let unlocked = [("TF_CLI_ARGS_apply", "-lock=false")];
    assert!(parse_with("apply", &unlocked).is_none());
    assert!(parse_with("apply -lock", &unlocked).is_some());
    assert!(parse_with("destroy", &unlocked).is_some());
}

#[test]
fn values_and_operands_are_not_flags() {
    assert_eq!(
        line(&parse("plan -var -lock=false").without_locking()),
        "plan -lock=false -var -lock=false"
    );
    assert_eq!(parse("import a -lock-timeout=1s").timeout, None);
    assert_eq!(parse("workspace new -state old.tfstate dev").workspace.unwrap(), "dev");
}

#[test]
fn a_flag_of_the_wrapper_replaces_its_like() {
    let plan = parse("-chdir=infra plan -lock=true -out p --lock");
    assert_eq!(plan.directory, Path::new("infra"));
    assert_eq!(line(&plan.without_locking()), "-chdir=infra plan -lock=false -out p");

    let remove = parse("state rm -lock-timeout 5m a.b");
    let shortened = remove.with_timeout(Some(Duration::from_millis(1500)));
    assert_eq!(line(&shortened), "state rm -lock-timeout=1500ms a.b");
    assert_eq!(line(&remove.with_timeout(None)), "state rm -lock-timeout 5m a.b");
}

#[test]
fn the_file_that_is_written_is_the_one_that_is_locked() {
    assert!(parse_with("state mv -state=a -state-out=b x y", &[]).is_none());
    assert_eq!(parse("state mv -state-out=b x y").state_file(), None);
    assert_eq!(parse("plan -state=a").state_file().unwrap(), "a");
    assert_eq!(parse("apply -state-out=b -state=a").state_file().unwrap(), "b");
}
