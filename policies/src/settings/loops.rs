//! `[[loop]]` blocks, and when each is due.

use super::units::{Label, Secret};
use croner::Cron;
use jiff::Timestamp;
use jiff::tz::TimeZone;
use schemars::JsonSchema;
use serde::Deserialize;
use std::path::PathBuf;
use std::time::Duration;

/// A firing that comes later than this was missed.
const MAX_LATENESS: Duration = Duration::from_mins(5);

/// A command that is started by hand, on a schedule or by a webhook.
#[derive(Clone, Debug, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct Loop {
    /// The loop's name, which is also the name of its task.
    pub name: Label,
    /// A shell command, or a list of a program and its arguments.
    command: Command,
    /// The working directory: an absolute path, or a path from `~`.
    pub directory: PathBuf,
    /// Five fields, as in crontab.
    pub cron: Option<Schedule>,
    /// The time zone for `cron`, such as "Europe/Berlin".
    time_zone: Option<Zone>,
    /// The secret that `POST /hooks/NAME` needs to start the loop.
    pub webhook: Option<Secret>,
    /// What to do with a firing while the loop's last run is live. The default is "skip".
    #[serde(default)]
    pub overlap: Overlap,
    /// What to do with firings that were due while no daemon ran. The default is "skip".
    #[serde(default)]
    missed: Missed,
    /// Policy keys to set for this loop's runs.
    #[serde(default)]
    #[schemars(with = "serde_json::Map<String, serde_json::Value>")]
    pub(super) set: toml::Table,
}

#[derive(Clone, Debug, Deserialize, JsonSchema)]
#[serde(untagged, expecting = "expected a shell command, or a list of a program and its arguments")]
enum Command {
    Script(String),
    Arguments(Vec<String>),
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Deserialize, JsonSchema)]
#[serde(rename_all = "snake_case")]
pub enum Overlap {
    #[default]
    Skip,
    Queue,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Deserialize, JsonSchema)]
#[serde(rename_all = "snake_case")]
enum Missed {
    #[default]
    Skip,
    Once,
}

#[derive(Clone, Debug, Deserialize, JsonSchema)]
#[serde(try_from = "String")]
#[schemars(with = "String", inline)]
pub struct Schedule(Cron, pub String);

impl TryFrom<String> for Schedule {
    type Error = String;

    fn try_from(text: String) -> Result<Self, String> {
        let explain = |error| format!("`{text}` is not a cron schedule, such as \"0 7 * * 1-5\": {error}");
        Ok(Self(text.parse().map_err(explain)?, text))
    }
}

#[derive(Clone, Debug, Deserialize, JsonSchema)]
#[serde(try_from = "String")]
#[schemars(with = "String", inline)]
struct Zone(TimeZone);

impl TryFrom<String> for Zone {
    type Error = String;

    fn try_from(name: String) -> Result<Self, String> {
        let zone = TimeZone::get(name.trim());
        zone.map(Self).map_err(|_| format!("`{name}` is not a time zone, such as \"Europe/Berlin\""))
    }
}

impl Loop {
    pub fn words(&self) -> Vec<String> {
        match &self.command {
            Command::Script(script) => vec!["sh".to_owned(), "-c".to_owned(), script.clone()],
            Command::Arguments(words) => words.clone(),
        }
    }

    pub(super) fn problem(&self) -> Option<&'static str> {
        let is_plain = |character: char| character.is_ascii_alphanumeric() || "-_.".contains(character);
        if !self.name.0.chars().all(is_plain) || self.name.0 == "last" {
            Some("needs a name of letters, digits, `-`, `_` and `.`, other than `last`")
        } else if self.words().is_empty() {
            Some("has an empty `command`")
        } else if !self.directory.is_absolute() && !self.directory.starts_with("~") {
            Some("needs a `directory` that starts with / or ~")
        } else if self.cron.is_some() != self.time_zone.is_some() {
            Some("needs `cron` and `time_zone` together")
        } else {
            None
        }
    }

    pub fn next_after(&self, moment: Timestamp) -> Option<Timestamp> {
        let local = moment.to_zoned_datetime(self.time_zone.clone()?.0);
        Some(self.cron.as_ref()?.0.find_next_occurrence(&local, false).ok()?.timestamp())
    }

    /// The newest firing after `since`, and whether it is still to be run.
    pub fn due(&self, since: Timestamp, now: Timestamp) -> Option<(Timestamp, bool)> {
        let whole_second = Timestamp::from_second(now.as_second()).ok()?.to_zoned_datetime(self.time_zone.clone()?.0);
        let newest = self.cron.as_ref()?.0.find_previous_occurrence(&whole_second, true).ok()?.timestamp();
        (newest > since).then(|| (newest, self.missed == Missed::Once || now <= newest + MAX_LATENESS))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_nightly_loop_fires_once_a_day_when_the_clocks_change_and_a_missed_one_by_its_rule() {
        let nightly = |more: &str| {
            let keys = "name = 'a'\ncommand = 'b'\ndirectory = '/'\ncron = '30 2 * * *'\ntime_zone = 'Europe/Berlin'";
            toml::from_str::<Loop>(&format!("{keys}\n{more}")).unwrap()
        };
        let at = |time: &str| format!("2026-{time}:00Z").parse::<Timestamp>().unwrap();
        for (more, since, now, due) in [
            ("", "01-10T01:29", "01-10T01:30", Some(("01-10T01:30", true))),
            ("", "01-10T01:30", "01-10T01:31", None),
            ("", "03-29T00:59", "03-29T01:00", Some(("03-29T01:00", true))),
            ("", "10-25T00:29", "10-25T00:30", Some(("10-25T00:30", true))),
            ("", "10-25T00:30", "10-25T01:31", None),
            ("", "01-07T12:00", "01-10T08:00", Some(("01-10T01:30", false))),
            ("missed = 'once'", "01-07T12:00", "01-10T08:00", Some(("01-10T01:30", true))),
        ] {
            assert_eq!(nightly(more).due(at(since), at(now)), due.map(|(time, is_run)| (at(time), is_run)), "{now}");
        }
    }
}
