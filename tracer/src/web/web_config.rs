//! The file of `--web.config.file`, in the format of the Prometheus exporter toolkit.

use anyhow::{Context, Result, anyhow, bail, ensure};
use axum::http::{HeaderMap, HeaderName, HeaderValue};
use serde::Deserialize;
use serde::de::IgnoredAny;

use super::passwords::{self, Users};
use crate::text::untrusted;

/// The headers that the toolkit lets a file set.
const HEADERS: [&str; 5] = [
    "Content-Security-Policy",
    "Strict-Transport-Security",
    "X-Content-Type-Options",
    "X-Frame-Options",
    "X-XSS-Protection",
];

#[derive(Default, Deserialize)]
#[serde(deny_unknown_fields, expecting = "keys such as tls_server_config and basic_auth_users")]
struct File {
    tls_server_config: Option<Tls>,
    http_server_config: Option<Http>,
    basic_auth_users: Option<Users>,
    rate_limit: Option<IgnoredAny>,
}

#[derive(Default, Deserialize)]
#[serde(deny_unknown_fields, expecting = "the keys http2 and headers")]
struct Http {
    /// A client that offers HTTP/2 falls back to 1.1.
    #[serde(rename = "http2")]
    _http2: Option<Switch>,
    headers: Option<std::collections::BTreeMap<String, String>>,
}

#[derive(Debug, Default, PartialEq, Deserialize)]
#[serde(deny_unknown_fields, expecting = "keys such as cert_file and key_file")]
pub struct Tls {
    pub cert: Option<String>,
    pub cert_file: Option<String>,
    pub key: Option<String>,
    pub key_file: Option<String>,
    pub client_ca: Option<String>,
    pub client_ca_file: Option<String>,
    pub client_auth_type: Option<String>,
    pub client_allowed_sans: Option<Vec<String>>,
    pub min_version: Option<String>,
    pub max_version: Option<String>,
    pub cipher_suites: Option<Vec<String>>,
    pub prefer_server_cipher_suites: Option<Switch>,
    pub curve_preferences: Option<Vec<String>>,
}

/// A boolean, in any of the spellings of the toolkit's YAML 1.1.
#[derive(Clone, Copy, Debug, PartialEq, Deserialize)]
#[serde(try_from = "String")]
pub struct Switch(pub bool);

impl TryFrom<String> for Switch {
    type Error = &'static str;

    fn try_from(word: String) -> Result<Self, Self::Error> {
        match word.to_lowercase().as_str() {
            "true" | "yes" | "y" | "on" => Ok(Self(true)),
            "false" | "no" | "n" | "off" => Ok(Self(false)),
            _ => Err("a switch is neither on nor off; write true or false"),
        }
    }
}

#[derive(Debug, Default, PartialEq)]
pub struct WebConfig {
    pub tls: Option<Tls>,
    pub users: Users,
    pub headers: HeaderMap,
}

impl WebConfig {
    pub fn parse(text: &str) -> Result<Self> {
        let explain = |error| explain(&error, text);
        // Only this pass notices a user or a header that is there twice.
        serde_norway::from_str::<serde_norway::Value>(text).map_err(explain)?;
        let file: File =
            serde_norway::from_str::<Option<_>>(text).map_err(explain)?.unwrap_or_default();
        ensure!(
            file.rate_limit.is_none(),
            "rate_limit is not supported; remove it, or limit the rate in a proxy"
        );
        let users = file.basic_auth_users.unwrap_or_default();
        for (name, hash) in &users {
            passwords::check_user(name, hash).context("basic_auth_users")?;
        }
        let headers = file.http_server_config.and_then(|http| http.headers).unwrap_or_default();
        Ok(Self {
            tls: file.tls_server_config.filter(|tls| *tls != Tls::default()),
            users,
            headers: headers.iter().map(header).collect::<Result<_>>()?,
        })
    }
}

fn header((name, value): (&String, &String)) -> Result<(HeaderName, HeaderValue)> {
    if !HEADERS.iter().any(|known| known.eq_ignore_ascii_case(name)) {
        bail!("the header `{name}` cannot be set; keep to {}", HEADERS.join(", "));
    }
    let value = value.trim().parse().ok();
    Ok((
        name.parse()?,
        value.with_context(|| format!("write the header {name} in ASCII, on one line"))?,
    ))
}

/// The parser's message with the likely fix, and without a value that may be a secret.
fn explain(error: &serde_norway::Error, text: &str) -> anyhow::Error {
    let mut message = error.to_string();
    if let Some((before, rest)) = message.split_once("invalid type: ")
        && let Some((_, expected)) = rest.rsplit_once(", expected ")
    {
        message = format!("{before}expected {expected}; check the indentation and the colons");
    }
    let number = error.location().map_or(0, |location| location.line());
    let line = text.lines().nth(number.wrapping_sub(1)).unwrap_or_default();
    let fix = match line {
        _ if line.trim_start_matches(' ').starts_with('\t') => "; indent with spaces, not tabs",
        _ if line.contains(['\u{2018}', '\u{201c}']) => "; write straight quotes, not curly ones",
        _ if line.starts_with("```") => "; remove the Markdown fence (```)",
        _ => "",
    };
    anyhow!("{}{fix}", untrusted::text(message.as_bytes()))
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    const EXAMPLE: &str = "\
tls_server_config:
  cert_file: a.crt
  key_file: a.key
  prefer_server_cipher_suites: no
http_server_config:
  http2: true
  headers:
    X-Frame-Options: deny
basic_auth_users:
  ann: $2y$10$X0h1gDsPszWURQaxFh.zoubFi6DXncSjhoQNJgRrnGs7EsimhC7zG
";

    #[test]
    fn an_empty_file_or_section_sets_nothing() {
        for text in ["", "# later\n", "---\n", "tls_server_config:\nbasic_auth_users:\n"] {
            assert_eq!(WebConfig::parse(text).unwrap(), WebConfig::default(), "{text}");
        }
    }

    #[test]
    fn a_fault_is_named_and_no_secret_is_repeated() {
        let twice = format!("{EXAMPLE}  ann: other\n");
        for (text, cause) in [
            ("basic_auth_user:\n  ann: x", "basic_auth_users"),
            ("basic_auth_users:\n  ann: hunter2", "not a bcrypt hash"),
            ("basic_auth_users:\n  ann:hunter2", "colons"),
            ("basic_auth_users:\n\tann: x", "not tabs"),
            ("```yaml\nbasic_auth_users:\n```", "Markdown fence"),
            ("http_server_config:\n  headers:\n    X-Frame-Options: \u{ff44}eny", "ASCII"),
            ("rate_limit:\n  burst: 3", "not supported"),
            ("http_server_config:\n  headers:\n    Server: x", "cannot be set"),
            (&twice, "duplicate"),
        ] {
            let error = format!("{:#}", WebConfig::parse(text).unwrap_err());
            assert!(error.contains(cause) && !error.contains("hunter2"), "{error}");
        }
    }

    proptest! {
        #![proptest_config(crate::seeded(1000))]

        #[test]
        fn no_typo_turns_passwords_or_tls_off_in_silence(
            at in 0..EXAMPLE.len(),
            typed in "[ -\"$-~\t\n\u{e9}]?",
        ) {
            let text = format!("{}{typed}{}", &EXAMPLE[..at], &EXAMPLE[at + 1..]);
            if let Ok(config) = WebConfig::parse(&text) {
                prop_assert!(config.tls.is_some() && config.users.len() == 1, "{}", text);
            }
        }
    }
}
