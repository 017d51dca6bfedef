//! The keys for checking an agent's work, and for who is asked when it fails: the agent, a mediator, a person.

use super::notify::Address;
use super::units::{Globs, Limit, OrOff, Period, Secret};
use schemars::JsonSchema;
use serde::de::Error;
use serde::{Deserialize, Deserializer, Serialize};
use std::time::Duration;
use toml::{Table, Value};

/// A shell command that must exit 0 when the agent claims to be done.
#[derive(Clone, Debug, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct Verify {
    #[serde(deserialize_with = "not_blank")]
    pub command: String,
    /// The command fails if it takes longer than this. The default is 30 minutes.
    timeout: Option<Limit>,
    /// Also run it before the agent starts, so that a failure which was already there is not blamed on the agent.
    #[serde(default)]
    pub at_start: bool,
}

/// The shell exits 0 for a blank command, which would verify anything.
fn not_blank<'de, D: Deserializer<'de>>(deserializer: D) -> Result<String, D::Error> {
    let command = String::deserialize(deserializer)?;
    if command.trim().is_empty() { Err(D::Error::custom("`command` is empty")) } else { Ok(command) }
}

/// For the schema: a verification may be written as its command alone.
#[derive(JsonSchema)]
#[schemars(untagged)]
#[expect(dead_code, reason = "`Verify::as_blocks` reads this form")]
pub enum WrittenVerify {
    Command(String),
    Block(Verify),
}

impl Verify {
    pub fn block(command: &str) -> Table {
        Table::from_iter([("command".to_owned(), command.into())])
    }

    /// Turns each command that is written as a plain string into a block.
    pub(super) fn as_blocks(written: &Value) -> Value {
        let as_block = |item: &Value| item.as_str().map_or_else(|| item.clone(), |command| Self::block(command).into());
        match written {
            Value::String(_) => vec![as_block(written)].into(),
            Value::Array(items) => Value::Array(items.iter().map(as_block).collect()),
            other => other.clone(),
        }
    }

    pub fn timeout(&self) -> Option<Duration> {
        self.timeout.map_or(Some(Duration::from_mins(30)), |limit| limit.0)
    }
}

/// What the run may change. A violation hands the run over to a person at once.
#[derive(Clone, Debug, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct ScopeSettings {
    /// "auto", "draft" (a person approves or rejects the result) or "advise" (any change is out of scope).
    pub autonomy: Autonomy,
    /// Paths that may change, as globs from the top of the worktree. An empty list allows all.
    pub allow: AllowedPaths,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Deserialize, JsonSchema)]
#[serde(rename_all = "snake_case")]
pub enum Autonomy {
    Auto,
    Draft,
    Advise,
}

/// Changes and commands that hand the run over to a person, even within its scope.
#[derive(Clone, Debug, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct RiskSettings {
    /// Files and folders that must not change, as globs on the path or the name.
    pub paths: ForbiddenPaths,
    /// Whether deleting a test file hands the run over.
    pub deleted_tests: bool,
    /// What a test file is, as globs on the path or the name.
    pub tests: Globs,
    /// Commands that must not be run, as globs such as "git push*".
    pub commands: Globs,
    /// Whether to forbid forced pushes, hard resets, `git clean`, recursive removal outside the worktree, and publishing.
    pub destructive_commands: bool,
    /// Commands that wait for a person's approval each time, as globs.
    pub ask: Globs,
    /// A command in `ask` is refused if nobody has answered within this time.
    pub ask_timeout: Period,
}

impl RiskSettings {
    pub fn forbids_commands(&self) -> bool {
        !self.commands.is_empty() || self.destructive_commands
    }
}

/// The hooks through which a call is refused or held before it runs, and a hint is given in mid-turn.
#[derive(Clone, Debug, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct HookSettings {
    /// With false, no hook is attached, and `[scope]` and `[risk]` are checked only afterwards.
    pub enabled: bool,
}

/// Accepts the ways that people write a folder: `src`, `src/`, `./src`, or `.` for everything.
fn normalize(pattern: &str) -> &str {
    match pattern.trim_start_matches("./").trim_matches('/') {
        "" | "." if !pattern.is_empty() => "**",
        rest => rest,
    }
}

/// Globs that forbid paths. They match broadly: everything inside a matching folder matches too.
#[derive(Clone, Debug, Deserialize, JsonSchema)]
#[serde(try_from = "Vec<String>")]
#[schemars(with = "Vec<String>", inline)]
pub struct ForbiddenPaths {
    anywhere: Globs,
    /// The globs that start with `./` or `/`.
    anchored: Globs,
}

impl TryFrom<Vec<String>> for ForbiddenPaths {
    type Error = globset::Error;

    fn try_from(patterns: Vec<String>) -> Result<Self, Self::Error> {
        let (anchored, anywhere): (Vec<_>, Vec<_>) =
            patterns.iter().partition(|pattern| pattern.starts_with('/') || pattern.starts_with("./"));
        let globs = |patterns: Vec<&String>| Globs::new(patterns.into_iter().map(|pattern| normalize(pattern)));
        Ok(Self { anywhere: globs(anywhere)?, anchored: globs(anchored)? })
    }
}

impl ForbiddenPaths {
    pub fn is_empty(&self) -> bool {
        self.anywhere.is_empty() && self.anchored.is_empty()
    }

    pub fn matches(&self, path: &std::path::Path) -> bool {
        path.ancestors().any(|ancestor| {
            ancestor.file_name().is_some()
                && (self.anywhere.matches(ancestor) || self.anchored.matches_text(&ancestor.to_string_lossy()))
        })
    }
}

/// Globs that allow paths. They match narrowly: `*` stays within a folder, and case counts.
#[derive(Clone, Debug, Deserialize, JsonSchema)]
#[serde(try_from = "Vec<String>")]
#[schemars(with = "Vec<String>", inline)]
pub struct AllowedPaths {
    pub patterns: Vec<String>,
    set: globset::GlobSet,
}

impl TryFrom<Vec<String>> for AllowedPaths {
    type Error = globset::Error;

    fn try_from(patterns: Vec<String>) -> Result<Self, Self::Error> {
        let mut set = globset::GlobSetBuilder::new();
        for pattern in &patterns {
            let pattern = normalize(pattern);
            set.add(globset::GlobBuilder::new(pattern).literal_separator(true).build()?);
            if !pattern.contains('*') {
                set.add(globset::Glob::new(&format!("{pattern}/**"))?);
            }
        }
        Ok(Self { set: set.build()?, patterns })
    }
}

impl AllowedPaths {
    pub fn is_empty(&self) -> bool {
        self.patterns.is_empty()
    }

    pub fn allows(&self, path: &std::path::Path) -> bool {
        self.is_empty() || self.set.is_match(path)
    }
}

/// Reasons not to believe that a run which ended well did its task.
#[derive(Clone, Debug, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct DoubtSettings {
    /// "report" only lists them. "escalate" sends back once what the agent can mend, and hands the rest to a person.
    pub action: DoubtAction,
    /// Kinds of doubt that are never raised, such as "question".
    #[schemars(with = "Vec<String>")]
    pub ignore: Vec<loopwarden_model::DoubtKind>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Deserialize, JsonSchema)]
#[serde(rename_all = "snake_case")]
pub enum DoubtAction {
    Report,
    Escalate,
}

/// Tier 1: the failure goes back to the agent.
#[derive(Clone, Debug, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct RestartSettings {
    /// How many times a failure goes back to the agent.
    pub retries: u32,
    /// The wait before the first retry. It doubles each time, up to 32 times this value.
    pub backoff: Period,
    /// Also rerun a command whose conversation cannot be resumed. Setting `retries` above 0 yourself turns this on.
    pub any_command: bool,
}

#[derive(Clone, Debug, Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct Advice {
    pub text: String,
    /// Give the advice only for this kind of incident, such as "verification".
    #[schemars(with = "Option<String>")]
    pub about: Option<loopwarden_model::IncidentKind>,
    /// Give the advice only for the failure with this digest, which `policy suggest` computes.
    pub cause: Option<String>,
}

/// Tier 2: a command or a webhook that is given the incident, and answers retry, stop or escalate.
#[derive(Clone, Debug, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct MediatorSettings {
    /// A shell command, with the message on its standard input.
    pub command: OrOff<String>,
    /// A URL to post the message to, where there is no command.
    pub url: OrOff<Address>,
    /// The key that signs requests to the URL.
    pub secret: OrOff<Secret>,
    /// If the mediator has not answered within this time, a person is asked.
    pub timeout: Period,
    /// How many times the mediator may be asked about one incident.
    pub rounds: u32,
    /// Also send the agent's text to the URL. A command always gets it.
    pub content: bool,
}

impl MediatorSettings {
    pub fn is_set(&self) -> bool {
        self.command.0.is_some() || self.url.0.is_some()
    }
}

/// Tier 3: a person.
#[derive(Clone, Debug, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct EscalateSettings {
    /// How long a detached run that was handed over stays for its answer.
    pub wait: Limit,
    /// The fallback notifiers are used once another has failed for this long.
    pub fallback_after: Period,
    /// A URL that the daemon calls while it is healthy, so that an outside monitor notices when the calls stop.
    pub heartbeat: OrOff<Address>,
    /// The time between heartbeats.
    pub heartbeat_every: Period,
}
