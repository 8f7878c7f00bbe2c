//! Commands that are printed for a person to run.

use std::path::Path;
use std::sync::Arc;

use serde_json::Value;
use tflatch_protocol::LockId;
use tflatch_store::{Address, BackendConfig, Error, Origin, Settings, clean_key};
use tflatch_text::escape;

/// What hints suggest without saying on which state.
const BARE_COMMANDS: [&str; 7] = [
    "force-unlock --all",
    "locks",
    "locks --all",
    "state history",
    "state pull",
    "state repair-digest",
    "workspace list",
];

/// Spells `tflatch` commands for one state, so that they can be pasted into a shell in any directory.
///
/// They name the state by its [`Address`], and repeat the settings that are no secrets. A state that has
/// no address is named by its directory.
#[derive(Clone, Debug)]
pub struct CommandLine {
    config: Arc<BackendConfig>,
    workspace: String,
    state: String,
}

impl CommandLine {
    /// For the state that has this workspace and this address in that backend.
    pub fn new(config: Arc<BackendConfig>, workspace: &str, state: &str) -> Self {
        Self { config, workspace: workspace.to_owned(), state: state.to_owned() }
    }

    /// The `tflatch force-unlock` command that frees `id`, or everything if that is `None`.
    pub fn force_unlock(&self, id: Option<&LockId>) -> String {
        id.map_or_else(
            || self.spell("force-unlock --all"),
            |id| self.spell_with("force-unlock", &[], id.as_str()),
        )
    }

    /// The command that stores the file of a failed save under the lock `id`, and frees that.
    pub fn take_over(&self, id: &LockId, file: &str) -> String {
        self.spell_with("state push", &["--take-over", id.as_str()], file)
    }

    /// Like [`spell`](Self::spell), with further `options` and an `operand`, which may be any text.
    pub fn spell_with(&self, command: &str, options: &[&str], operand: &str) -> String {
        let end_of_options = operand.starts_with('-').then_some("--");
        let words = options.iter().copied().chain(end_of_options).chain([operand]).map(quote);
        [self.spell(command)].into_iter().chain(words).collect::<Vec<_>>().join(" ")
    }

    /// `tflatch` with `command`, such as `locks`, and the options that find the state.
    pub fn spell(&self, command: &str) -> String {
        let is_for_all = matches!(command, "locks --all" | "workspace list");
        let finds_the_rest =
            |address: &Address| !is_for_all || address.workspace() == self.workspace;
        let (config, address) = (&self.config, self.address().filter(finds_the_rest));
        let mut words = Vec::new();
        match &address {
            Some(address) => words.extend(["--address".to_owned(), address.to_string()]),
            None => words.extend(["--chdir".to_owned(), absolute(config.directory())]),
        }
        if address.is_none() && !is_for_all {
            words.extend(["--workspace".to_owned(), self.workspace.clone()]);
        }
        let is_given = |name: &str| address.as_ref().is_none_or(|address| !address.sets(name));
        let matters = |name: &str| {
            name != "workspace_key_prefix"
                || is_for_all
                || address.as_ref().is_none_or(Address::is_prefix)
        };
        let settings = self.settings().filter(|(name, _)| is_given(name) && matters(name));
        words.extend(
            settings.flat_map(|(name, text)| ["--backend-config".into(), format!("{name}={text}")]),
        );
        // Left unsaid, a table would be looked for, which takes more permissions.
        let has_no_table = config.attributes().get("dynamodb_table").is_none_or(Value::is_null);
        let is_on_s3 = address.as_ref().is_some_and(|address| address.kind() == "s3");
        let locks = matches!(command, "state push" | "state rollback");
        if locks && is_on_s3 && has_no_table && !config.is_by_address() {
            words.extend(["--backend-config", "dynamodb_table="].map(String::from));
        }

        let mut attributes = config.attributes().iter();
        let has_secrets = attributes.any(|(name, value)| !BackendConfig::is_portable(name, value));
        let sources = config.sources().iter().filter(|_| has_secrets);
        let mut reads_a_directory = address.is_none();
        for source in sources {
            match &address {
                Some(_) => words.extend(["--secrets-from".to_owned(), absolute(source)]),
                None if source.is_dir() => {}
                None => words.extend(["--backend-config".to_owned(), absolute(source)]),
            }
            reads_a_directory |= source.is_dir();
        }
        let data_dir =
            Settings::new(config).variable(&["TF_DATA_DIR"]).filter(|_| reads_a_directory);
        let variable = data_dir.map(|name| match cfg!(windows) {
            true => format!("$env:TF_DATA_DIR={}; ", in_quotes(&name)),
            false => format!("TF_DATA_DIR={} ", quote(&name)),
        });
        let options: Vec<_> = words.iter().map(|word| quote(word)).collect();
        format!("{}tflatch {command} {}", variable.unwrap_or_default(), options.join(" "))
    }

    /// `text` with the commands that it suggests, such as `tflatch locks`, spelled for this state.
    pub fn complete(&self, text: &str) -> String {
        BARE_COMMANDS.iter().fold(text.to_owned(), |text, command| {
            let bare = format!("`tflatch {command}`");
            if text.contains(&bare) {
                text.replace(&bare, &format!("`{}`", self.spell(command)))
            } else {
                text
            }
        })
    }

    /// `error` with its hint [completed](Self::complete).
    pub fn complete_hint(&self, error: Error) -> Error {
        match error.hint().map(|hint| self.complete(hint)) {
            Some(hint) => error.with_hint(hint),
            None => error,
        }
    }

    /// `None` unless it leads back to the same locks and the same ledger.
    fn address(&self) -> Option<Address> {
        let address: Address = self.state.parse().ok()?;
        let key = self.config.attributes().get("key").and_then(Value::as_str).unwrap_or_default();
        let leads_back = match address.kind() {
            "s3" => clean_key(key) == key || address.name() == key,
            _ => address.workspace() == self.workspace,
        };
        leads_back.then_some(address)
    }

    /// Each setting that can be repeated, as `--backend-config` takes it.
    fn settings(&self) -> impl Iterator<Item = (&str, String)> {
        let attributes = self.config.attributes();
        let settings = attributes.iter().filter_map(|(name, value)| {
            // An http backend's address, if it holds nothing but what is shown of it.
            let address = (*value == *self.state).then(|| value.clone());
            Some((
                name.as_str(),
                match address.or_else(|| BackendConfig::portable(name, value))? {
                    Value::String(text) => text,
                    other => other.to_string().replace("${", "$${").replace("%{", "%%{"),
                },
            ))
        });
        // Left unsaid, it would be looked for.
        let is_set = |name| attributes.get(name).is_some_and(|value| !value.is_null());
        let lacks_lock_file = is_set("dynamodb_table") && !is_set("use_lockfile");
        settings.chain(lacks_lock_file.then(|| ("use_lockfile", "false".to_owned())))
    }
}

fn absolute(path: &Path) -> String {
    // Windows would put `\\?\` in front of a canonical path.
    let absolute = if cfg!(windows) { std::path::absolute(path) } else { path.canonicalize() };
    absolute.unwrap_or_else(|_| path.into()).display().to_string()
}

/// Beside letters and digits, what needs no quotes. On Windows the shell is PowerShell.
const PLAIN: &str = if cfg!(windows) { "-_./:=" } else { "-_./:=@+," };

fn in_quotes(word: &str) -> String {
    if !cfg!(windows) {
        return format!("'{}'", word.replace('\'', r"'\''"));
    }
    // PowerShell takes each of these for a quote.
    let doubled = ['\'', '‘', '’', '‚', '‛']
        .into_iter()
        .fold(word.to_owned(), |word, mark| word.replace(mark, &format!("{mark}{mark}")));
    format!("'{doubled}'")
}

/// One word for a shell. What a terminal must not get, and the backticks that enclose commands in
/// messages, go in `$'…'` as numbers.
fn quote(word: &str) -> String {
    if escape(word) == word && !word.contains('`') {
        let is_plain = |c: char| c.is_ascii_alphanumeric() || PLAIN.contains(c);
        let is_plain = word.chars().all(is_plain) && !word.is_empty() && !word.starts_with('=');
        return if is_plain { word.to_owned() } else { in_quotes(word) };
    }
    let spell = |byte: u8| match byte {
        b' '..=b'~' if !br"#'\`".contains(&byte) => char::from(byte).to_string(),
        _ => format!("\\{byte:03o}"),
    };
    format!("$'{}'", word.bytes().map(spell).collect::<String>())
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    fn on_s3(config: BackendConfig, state: &str) -> CommandLine {
        CommandLine::new(config.set("bucket", "b").into(), "default", state)
    }

    #[test]
    fn a_state_is_named_by_its_address_and_by_settings_that_are_no_secrets() {
        let config = (BackendConfig::new("s3").set("key", "a b").set("dynamodb_table", "locks"))
            .set(
                "assume_role",
                json!({ "role_arn": "arn", "external_id": "hunter2", "tags": null }),
            )
            .set("secret_key", "hunter2")
            .with_environment([("TF_DATA_DIR", "my data")]);
        let line = on_s3(config.read_from("/in fra".into()), "s3://b/a b");
        assert_eq!(
            line.force_unlock(Some(&"-$(id)".into())),
            "tflatch force-unlock --address 's3://b/a b' \
             --backend-config 'assume_role={\"role_arn\":\"arn\"}' \
             --backend-config dynamodb_table=locks --backend-config use_lockfile=false \
             --secrets-from '/in fra' -- '-$(id)'"
        );
    }

    #[test]
    fn a_key_that_the_table_spells_otherwise_is_named_by_its_directory() {
        let config = BackendConfig::new("s3").set("key", "./a").in_directory("/in fra");
        let line = on_s3(config.with_environment([("TF_DATA_DIR", "my data")]), "s3://b/a");
        assert_eq!(
            line.complete("Run `tflatch locks`."),
            "Run `TF_DATA_DIR='my data' tflatch locks --chdir '/in fra' --workspace default \
             --backend-config bucket=b --backend-config key=./a`."
        );
    }

    #[test]
    fn a_shell_reads_back_any_word() {
        for word in ["", "a'b", "=x", "~", "a\nb\u{1b}[2J7", "`id`\\", "é\u{202e}", "##[error]'"] {
            let (quoted, mut shell) = (quote(word), std::process::Command::new("bash"));
            assert_eq!((escape(&quoted), quoted.contains('`')), (quoted.clone(), false));
            let output = shell.args(["-c", &format!("printf %s {quoted}")]).output().unwrap();
            assert_eq!(output.stdout, word.as_bytes());
        }
    }
}
