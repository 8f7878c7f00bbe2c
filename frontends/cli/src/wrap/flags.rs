//! The arguments after a command's name, split as Go splits them.

use std::ffi::OsString;
use std::ops::Range;

use tflatch_backend::text::parse_bool;

/// Flags of the commands that lock whose value may be the next argument.
const FLAGS_WITH_VALUES: &str = "backup backup-out config deprecation exclude exclude-file \
    generate-config-out invoke json-into lock-timeout out parallelism provider replace state \
    state-out target target-file var var-file";

#[derive(Debug)]
pub struct Flags {
    arguments: Vec<OsString>,
    flags: Vec<Flag>,
    first_operand: usize,
}

#[derive(Debug)]
struct Flag {
    name: String,
    value: Option<String>,
    span: Range<usize>,
}

impl Flags {
    /// Flags end at the first operand, or at `--`.
    pub fn new(arguments: Vec<OsString>) -> Self {
        let text = |index: usize| arguments.get(index).map(|argument| argument.to_string_lossy());
        let mut flags = Vec::new();
        let mut next = 0;
        while let Some(argument) = text(next).filter(|text| text.starts_with('-') && text != "-") {
            let start = next;
            next += 1;
            if argument == "--" {
                break;
            }
            let flag = argument.strip_prefix("--").unwrap_or(&argument[1..]);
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
        Self { arguments, flags, first_operand: next }
    }

    pub fn operands(&self) -> &[OsString] {
        &self.arguments[self.first_operand..]
    }

    /// Whether a flag that came after these arguments would be read as one, and not as an operand or
    /// as the value of the last flag.
    pub fn admit_another(arguments: &[OsString]) -> bool {
        let flags = Self::new([arguments, &["-another".into()]].concat()).flags;
        flags.last().is_some_and(|last| last.span.start == arguments.len())
    }

    fn last(&self, name: &str) -> Option<&Flag> {
        self.flags.iter().rfind(|flag| flag.name == name)
    }

    pub fn has(&self, name: &str) -> bool {
        self.last(name).is_some()
    }

    /// The last one wins.
    pub fn value(&self, name: &str) -> Option<&str> {
        self.last(name)?.value.as_deref()
    }

    /// A boolean flag. `None` if its value is malformed.
    pub fn switch(&self, name: &str, default: bool) -> Option<bool> {
        self.value(name).map_or(Some(default || self.has(name)), parse_bool)
    }

    /// All the arguments but these flags. Each list holds names separated by spaces.
    pub fn except(&self, lists: &[&str]) -> Vec<OsString> {
        let is_listed = |flag: &&Flag| {
            lists.iter().any(|list| list.split_whitespace().any(|name| name == flag.name))
        };
        let mut arguments = self.arguments.clone();
        for flag in self.flags.iter().rev().filter(is_listed) {
            arguments.drain(flag.span.clone());
        }
        arguments
    }
}
