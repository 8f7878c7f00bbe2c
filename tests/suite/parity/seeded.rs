//! AWS shared files and variables, made from a seed. Each source has a key of its own.

use std::fmt;

use fastrand::Rng;

use crate::s3::aws::{ENVIRONMENT_KEYS, ROLE};

const PROFILES: [&str; 3] = ["default", "lab", "prod"];

pub struct Setup {
    pub files: Vec<(&'static str, String)>,
    pub variables: Vec<(&'static str, &'static str)>,
}

impl Setup {
    pub fn new(seed: u64) -> Self {
        let mut dice = Dice(Rng::with_seed(seed));
        let names = [".aws/credentials", ".aws/config", "other-credentials", "other-config"];
        let mut files: Vec<_> = names.map(|name| (name, dice.file(name))).into();
        files.push(("jwt", "token-of-ci".into()));
        let choices: [(u8, &[_]); 8] = [
            (5, &ENVIRONMENT_KEYS),
            (2, &[("AWS_PROFILE", "lab")]),
            (6, &[("AWS_PROFILE", "prod")]),
            (8, &[("AWS_DEFAULT_PROFILE", "prod")]),
            (6, &[("AWS_SHARED_CREDENTIALS_FILE", "other-credentials")]),
            (6, &[("AWS_CONFIG_FILE", "other-config")]),
            (8, &[("AWS_WEB_IDENTITY_TOKEN_FILE", "jwt"), ("AWS_ROLE_ARN", ROLE)]),
            (12, &ENVIRONMENT_KEYS[..1]),
        ];
        let chosen = choices.into_iter().filter(|(odds, _)| dice.one_in(*odds));
        Self { files, variables: chosen.flat_map(|(_, set)| set).copied().collect() }
    }
}

impl fmt::Display for Setup {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        writeln!(f, "{:?}", self.variables)?;
        self.files.iter().try_for_each(|(name, text)| writeln!(f, "{name}: {text:?}"))
    }
}

struct Dice(Rng);

impl Dice {
    fn one_in(&mut self, odds: u8) -> bool {
        self.0.u8(..odds) == 0
    }

    /// The first is the usual one.
    fn mostly<'a>(&mut self, odds: u8, options: &[&'a str]) -> &'a str {
        if self.one_in(odds) { options[self.0.usize(1..options.len())] } else { options[0] }
    }

    fn file(&mut self, name: &str) -> String {
        let is_config = name.ends_with("config");
        let mut profiles: Vec<_> = PROFILES.into_iter().filter(|_| !self.one_in(5)).collect();
        profiles.extend(self.one_in(8).then_some("lab"));
        self.0.shuffle(&mut profiles);
        let mut lines = Vec::new();
        for (place, profile) in profiles.into_iter().enumerate() {
            let has_prefix = (is_config && profile != "default") != self.one_in(10);
            lines.push(self.heading(if has_prefix { "profile " } else { "" }, profile));
            let key = format!("{}-{profile}-{place}", name.trim_start_matches(".aws/"));
            let indent = self.mostly(8, &["", "  ", "\t"]);
            for (name, value) in self.properties(is_config, &key) {
                lines.push(format!("{indent}{}", self.property(name, &value)));
                let noise =
                    ["# note", "; note", "  # note", "", "  ", "old keys below", "s3 =\n  a = b"];
                lines.extend(self.one_in(6).then(|| noise[self.0.usize(..noise.len())].into()));
            }
        }
        let text = format!("{}{}", lines.join("\n"), self.mostly(6, &["\n", ""]));
        format!(
            "{}{}",
            self.mostly(20, &["", "\u{feff}"]),
            text.replace('\n', self.mostly(6, &["\n", "\r\n"]))
        )
    }

    fn heading(&mut self, prefix: &str, profile: &str) -> String {
        let (indent, inside) = (self.mostly(6, &["", " ", "\t"]), self.mostly(12, &["", " "]));
        let after = self.mostly(8, &["", " ", " # note", ";note"]);
        format!("{indent}[{inside}{prefix}{profile}{inside}]{after}")
    }

    fn properties(&mut self, is_config: bool, key: &str) -> Vec<(&'static str, String)> {
        let secret = format!("secret-of-{key}");
        let mut properties = Vec::new();
        if self.one_in(4) == is_config {
            properties.extend([
                ("aws_access_key_id", key.into()),
                ("aws_secret_access_key", secret.clone()),
            ]);
            properties.truncate(if self.one_in(25) { 1 } else { 2 });
        }
        if self.one_in(if is_config { 4 } else { 12 }) {
            let source = PROFILES[self.0.usize(..PROFILES.len())];
            properties
                .extend([("role_arn", format!("{ROLE}-{key}")), ("source_profile", source.into())]);
        } else if self.one_in(6) {
            let answer = format!(
                r#"{{"Version":1,"AccessKeyId":"by-{key}","SecretAccessKey":"secret-of-by-{key}"}}"#
            );
            properties.push(("credential_process", format!("echo '{answer}'")));
        }
        properties.extend(self.one_in(3).then(|| ("region", "eu-west-1".into())));
        self.0.shuffle(&mut properties);
        properties
    }

    fn property(&mut self, name: &str, value: &str) -> String {
        let name = if self.one_in(25) { name.to_uppercase() } else { name.to_owned() };
        let sign = self.mostly(4, &[" = ", "=", "\t=\t", ": "]);
        let quote = if value.contains('"') { "" } else { self.mostly(12, &["", "\"", "'"]) };
        let after = self.mostly(8, &["", " ", " # note", " ; note"]);
        format!("{name}{sign}{quote}{value}{quote}{after}")
    }
}
