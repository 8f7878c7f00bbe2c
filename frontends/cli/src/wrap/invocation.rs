//! What a Terraform command line will lock, read as Terraform reads it.

use std::ffi::{OsStr, OsString};
use std::ops::Range;
use std::os::unix::ffi::OsStrExt;
use std::path::PathBuf;
use std::time::Duration;

use tflatch_backend::text::{parse_bool, parse_duration};

#[derive(Debug, PartialEq, Eq)]
pub enum Access {
    Read,
    Write,
    Unlock { id: String, force: bool },
}

/// The commands that lock, and what others see them doing. Only `plan` never writes.
const LOCKING_COMMANDS: &[(&str, &str)] = &[
    ("plan", "OperationTypePlan"),
    ("apply", "OperationTypeApply"),
    ("destroy", "OperationTypeApply"),
    ("refresh", "OperationTypeRefresh"),
    ("force-unlock", "force-unlock"),
    ("import", "import"),
    ("taint", "taint"),
    ("untaint", "untaint"),
    ("state mv", "state-mv"),
    ("state move", "state-mv"),
    ("state rm", "state-rm"),
    ("state remove", "state-rm"),
    ("state push", "state-push"),
    ("state replace-provider", "state-replace-provider"),
    ("workspace new", "workspace-new"),
    ("workspace delete", "workspace-delete"),
    ("env new", "workspace-new"),
    ("env delete", "workspace-delete"),
];

/// Flags of those commands whose value may be the next argument.
const FLAGS_WITH_VALUES: &str = "backup backup-out config deprecation exclude exclude-file \
    generate-config-out invoke json-into lock-timeout out parallelism provider replace state \
    state-out target target-file var var-file";

/// A command that takes or frees the state's lock.
#[derive(Debug)]
pub struct Invocation {
    pub access: Access,
    pub operation: &'static str,
    pub directory: PathBuf,
    pub timeout: Option<Duration>,
    /// The workspace that the command names.
    pub workspace: Option<String>,
    /// The file that the command locks instead of a local backend's own.
    pub state_file: Option<String>,
    /// Up to and including the command's name.
    head: Vec<OsString>,
    /// As typed after that.
    tail: Vec<OsString>,
}

impl Invocation {
    /// `None` if the command takes no lock, or if the tool will reject it before it does.
    pub fn parse(
        arguments: &[OsString],
        variable: impl Fn(&str) -> Option<OsString>,
    ) -> Option<Self> {
        let start = arguments.iter().position(|argument| !argument.as_bytes().starts_with(b"-"))?;
        let directory = match &arguments[..start] {
            [] => PathBuf::from("."),
            [only] => OsStr::from_bytes(only.as_bytes().strip_prefix(b"-chdir=")?).into(),
            _ => return None,
        };
        let is_next = |command: &str| {
            let typed = arguments[start..].iter().take(command.split(' ').count());
            typed.map(OsString::as_os_str).eq(command.split(' ').map(OsStr::new))
        };
        let (command, operation) =
            *LOCKING_COMMANDS.iter().find(|(command, _)| is_next(command))?;
        let (head, tail) = arguments.split_at(start + command.split(' ').count());

        let mut effective = Vec::new();
        for name in
            [format!("TF_CLI_ARGS_{}", command.replace([' ', '-'], "_")), "TF_CLI_ARGS".into()]
        {
            let words = shell_words::split(&variable(&name).unwrap_or_default().to_string_lossy());
            effective.extend(words.ok()?.into_iter().map(OsString::from));
        }
        effective.extend_from_slice(tail);
        if effective.iter().any(|argument| asks_for_help_or_version(argument)) {
            return None;
        }

        let (flags, operands) = scan(&effective);
        let last = |name: &str| flags.iter().rfind(|flag| flag.name == name);
        let value = |name: &str| last(name).and_then(|flag| flag.value.clone());
        if !value("lock").map_or(Some(true), |text| parse_bool(&text))? {
            return None;
        }
        let timeout = match last("lock-timeout") {
            Some(flag) => Some(parse_duration(flag.value.as_deref()?)?),
            None => None,
        };
        let access = match (command, operands) {
            ("plan", _) => Access::Read,
            ("force-unlock", [id]) => {
                let force = value("force")
                    .map_or(Some(last("force").is_some()), |text| parse_bool(&text))?;
                Access::Unlock { id: id.to_str()?.to_owned(), force }
            }
            ("force-unlock", _) => return None,
            _ => Access::Write,
        };
        let workspace = match operation.starts_with("workspace-") {
            true => Some(operands.first()?.to_str()?.to_owned()),
            false => None,
        };
        Some(Self {
            access,
            operation,
            directory,
            timeout,
            workspace,
            state_file: [value("state-out"), value("state")]
                .into_iter()
                .flatten()
                .find(|p| !p.is_empty()),
            head: head.to_vec(),
            tail: tail.to_vec(),
        })
    }

    /// The arguments for a plan whose lock is held for it. A command that can write keeps its own.
    pub fn without_locking(&self) -> Vec<OsString> {
        self.with_flag("lock", (self.access == Access::Read).then(|| "false".to_owned()))
    }

    /// The arguments with this timeout, or unchanged.
    pub fn with_timeout(&self, timeout: Option<Duration>) -> Vec<OsString> {
        let timeout = timeout.filter(|_| !matches!(self.access, Access::Unlock { .. }));
        self.with_flag("lock-timeout", timeout.map(|timeout| format!("{}ms", timeout.as_millis())))
    }

    /// The tool puts arguments from the environment before the typed ones, and the last one wins. So
    /// the flag goes first among the typed ones, where nothing can swallow it, and replaces its like.
    fn with_flag(&self, name: &str, value: Option<String>) -> Vec<OsString> {
        let mut tail = self.tail.clone();
        if let Some(value) = value {
            for flag in scan(&self.tail).0.iter().rev().filter(|flag| flag.name == name) {
                tail.drain(flag.span.clone());
            }
            tail.insert(0, format!("-{name}={value}").into());
        }
        [self.head.clone(), tail].concat()
    }
}

fn asks_for_help_or_version(argument: &OsStr) -> bool {
    matches!(argument.to_str(), Some("-h" | "-help" | "--help" | "-v" | "-version" | "--version"))
}

struct Flag {
    name: String,
    value: Option<String>,
    span: Range<usize>,
}

/// Splits flags from operands as Go does: flags end at the first operand, or at `--`.
fn scan(arguments: &[OsString]) -> (Vec<Flag>, &[OsString]) {
    let text = |index: usize| arguments.get(index).map(|argument| argument.to_string_lossy());
    let mut flags = Vec::new();
    let mut next = 0;
    while let Some(argument) = text(next) {
        if argument == "--" {
            return (flags, &arguments[next + 1..]);
        }
        let Some(flag) = argument.strip_prefix('-').filter(|flag| !flag.is_empty()) else { break };
        let flag = flag.strip_prefix('-').unwrap_or(flag);
        let start = next;
        next += 1;
        let (name, value) = match flag.split_once('=') {
            Some((name, value)) => (name, Some(value.to_owned())),
            None if FLAGS_WITH_VALUES.split(' ').any(|name| name == flag) => {
                let value = text(next).map(Into::into);
                next += usize::from(value.is_some());
                (flag, value)
            }
            None => (flag, None),
        };
        flags.push(Flag { name: name.to_owned(), value, span: start..next });
    }
    (flags, &arguments[next..])
}
