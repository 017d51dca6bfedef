//! The `[[notify]]` blocks of a policy.

use super::telemetry::Url;
use super::units::{Label, Limit, Period, Secret};
use jiff::civil::Time;
use loopwarden_model::Severity;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use toml::Value;

/// A URL, or a secret that holds one.
#[derive(Clone, Debug, PartialEq, Deserialize, JsonSchema)]
#[serde(try_from = "Value")]
#[schemars(with = "serde_json::Value", inline)]
pub enum Address {
    Plain(String),
    Hidden(Secret),
}

impl TryFrom<Value> for Address {
    type Error = &'static str;

    fn try_from(value: Value) -> Result<Self, Self::Error> {
        match value {
            Value::String(text) => Ok(Self::Plain(Url::try_from(text)?.0)),
            other => Secret::try_from(other).map(Self::Hidden),
        }
    }
}

#[derive(Clone, Copy, Debug, strum::Display, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "lowercase")]
#[strum(serialize_all = "lowercase")]
pub enum Service {
    Webhook,
    Command,
    Telegram,
    Slack,
    Discord,
    Ntfy,
    Alertmanager,
    OpenClaw,
}

/// One way to reach a person.
#[derive(Clone, Debug, PartialEq, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct Notifier {
    pub kind: Service,
    /// The notifier's name in reports. The default is its kind.
    name: Option<Label>,
    /// Where to send. For ntfy, include the topic. For Alertmanager, OpenClaw and Telegram, the server's base URL.
    pub url: Option<Address>,
    /// Sent as a bearer token. For Telegram, the bot's token.
    pub token: Option<Secret>,
    /// For a webhook: the key with which messages are signed.
    pub secret: Option<Secret>,
    /// A shell command, with the message on its standard input.
    pub command: Option<String>,
    /// For Telegram, the chat's id; for OpenClaw, the recipient.
    pub to: Option<Recipient>,
    /// For OpenClaw: the channel that delivers.
    pub channel: Option<String>,
    /// For OpenClaw: the session key, if the server lets callers choose it.
    pub session_key: Option<String>,
    /// For Telegram: poll for answers, and take them from these user ids only.
    #[serde(default)]
    pub answers_from: Vec<i64>,
    /// The lowest severity to send: "warning" (the default) or "critical".
    #[schemars(with = "Option<String>")]
    pub severity: Option<Severity>,
    /// Notify only if the incident is still open after this long.
    pub after: Option<Period>,
    /// Send a reminder this often until someone acknowledges the incident.
    pub remind: Option<Limit>,
    /// Local hours, such as "22:00-07:00", in which all but critical messages wait.
    pub quiet_hours: Option<Hours>,
    /// Use this notifier only when another fails.
    #[serde(default)]
    pub fallback: bool,
    /// Also send text that the agent or its tools wrote. The default is true only for a command.
    content: Option<bool>,
}

#[derive(Clone, Debug, strum::Display, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(untagged)]
pub enum Recipient {
    #[strum(to_string = "{0}")]
    Id(i64),
    #[strum(to_string = "{0}")]
    Name(String),
}

impl Notifier {
    /// The `[[notify]]` block for a URL, whose kind is told from the URL, or given before it as in `ntfy+https://…`.
    pub fn block_for(text: &str) -> Result<toml::Table, &'static str> {
        let named = text.trim().split_once('+').filter(|(kind, _)| !kind.contains(':'));
        let url = Url::try_from(named.map_or(text, |(_, url)| url).to_owned())?.0;
        let authority = url.split(['/', '?']).nth(2).unwrap_or_default().to_lowercase();
        let address = authority.rsplit('@').next().unwrap_or_default();
        let (host, port) = address.split_once(':').unwrap_or((address, ""));
        let is_in = |domain: &str| format!(".{host}").ends_with(&format!(".{domain}"));
        let is_called = |word: &str| host.split(['.', '-']).any(|part| part == word);
        let kind = match named {
            Some((kind, _)) => kind,
            None if is_in("telegram.org") => return Err("Telegram needs a [[notify]] block, with its token and chat"),
            None if is_in("slack.com") => "slack",
            None if is_in("discord.com") || is_in("discordapp.com") => "discord",
            None if is_called("ntfy") => "ntfy",
            None if is_called("alertmanager") || port == "9093" => "alertmanager",
            None => "webhook",
        };
        Ok(toml::Table::from_iter([("kind".to_owned(), kind.into()), ("url".to_owned(), url.into())]))
    }

    pub fn name(&self) -> String {
        self.name.as_ref().map_or_else(|| self.kind.to_string(), |name| name.0.clone())
    }

    pub fn has_content(&self) -> bool {
        self.content.unwrap_or(self.kind == Service::Command)
    }

    fn check(&self) -> Result<(), String> {
        let (needed, allowed): (&[&str], &[&str]) = match self.kind {
            Service::Webhook => (&["url"], &["token", "secret"]),
            Service::Command => (&["command"], &[]),
            Service::Telegram => (&["token", "to"], &["url", "answers_from"]),
            Service::Slack | Service::Discord => (&["url"], &[]),
            Service::Ntfy | Service::Alertmanager => (&["url"], &["token"]),
            Service::OpenClaw => (&["token"], &["url", "to", "channel", "session_key"]),
        };
        for (key, is_given) in [
            ("url", self.url.is_some()),
            ("token", self.token.is_some()),
            ("secret", self.secret.is_some()),
            ("command", self.command.as_ref().is_some_and(|command| !command.trim().is_empty())),
            ("to", self.to.is_some()),
            ("channel", self.channel.is_some()),
            ("session_key", self.session_key.is_some()),
            ("answers_from", !self.answers_from.is_empty()),
        ] {
            if needed.contains(&key) != is_given && !allowed.contains(&key) {
                let verb = if is_given { "takes no" } else { "needs" };
                return Err(format!("a notifier of kind \"{}\" {verb} `{key}`", self.kind));
            }
        }
        Ok(())
    }
}

#[derive(Clone, Debug, Deserialize, JsonSchema)]
#[serde(try_from = "Vec<Notifier>")]
#[schemars(with = "Vec<Notifier>", inline)]
pub struct Notifiers(pub Vec<Notifier>);

impl TryFrom<Vec<Notifier>> for Notifiers {
    type Error = String;

    fn try_from(all: Vec<Notifier>) -> Result<Self, String> {
        if !all.is_empty() && all.iter().all(|notifier| notifier.fallback) {
            return Err("every notifier is a fallback, so none would ever be used".to_owned());
        }
        all.iter().try_for_each(Notifier::check).map(|()| Self(all))
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Deserialize, JsonSchema)]
#[serde(try_from = "String")]
#[schemars(with = "String", inline)]
pub struct Hours(Time, Time);

impl TryFrom<String> for Hours {
    type Error = &'static str;

    fn try_from(text: String) -> Result<Self, Self::Error> {
        let time = |text: &str| Time::strptime("%H:%M", text.trim()).ok();
        let hours = text.split_once(['-', '–']).and_then(|(from, to)| Some(Self(time(from)?, time(to)?)));
        hours.ok_or("expected hours on a 24-hour clock, such as \"22:00-07:00\"")
    }
}

impl Hours {
    pub fn hold(self, time: Time) -> bool {
        if self.0 <= self.1 { self.0 <= time && time < self.1 } else { self.0 <= time || time < self.1 }
    }
}
