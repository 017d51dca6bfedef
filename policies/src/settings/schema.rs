//! Every key of a policy. The doc comments become the JSON Schema; the defaults are `presets/default.toml`.

use super::presets;
use super::units::{Globs, Limit, Period, Repeats, Size};
use schemars::JsonSchema;
use serde::Deserialize;
use serde_json::{Value, json};
use std::time::Duration;

/// A loopwarden policy.
#[derive(Clone, Debug, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct Policy {
    pub run: RunSettings,
    pub stall: StallSettings,
    pub checkpoint: CheckpointSettings,
    pub sweep: SweepSettings,
    pub codex: CodexSettings,
}

#[derive(Clone, Debug, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct RunSettings {
    /// Stop the run after this long, or "off". Time paused or asleep does not count.
    pub deadline: Limit,
    /// The time between TERM and KILL.
    pub grace: Period,
    /// Give the run a tmux server of its own, which ends with it. The agent no longer sees your sessions.
    pub private_tmux: bool,
    /// How much of the newest output to keep for `logs`. 0 keeps none.
    pub log_size: Size,
}

#[derive(Clone, Debug, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct StallSettings {
    /// Steps in a row with nothing new that make a stall.
    pub steps: Repeats,
    /// A step that takes this long is waiting, not looping, and is not counted. "off" counts every step.
    pub slow_poll: Limit,
    /// Time with no evidence and no sign of work that makes a stall, where no adapter knows what the agent waits for.
    pub quiet: Limit,
    /// Runs of one task in a row, each soon after the last and with nothing new, that make a stall.
    pub runs: Repeats,
    /// What to do about a stall.
    pub action: StallAction,
    pub patience: Patience,
}

/// How long each state that an adapter knows may last with no sign of work. Each may be "off".
#[derive(Clone, Debug, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct Patience {
    /// A headless agent that has not called the model yet.
    pub start: Limit,
    /// A model call from which nothing arrives.
    pub model: Limit,
    /// A tool that does nothing that can be seen.
    pub tool: Limit,
    /// A pager, editor or password prompt inside a tool. Only that process is stopped.
    pub prompt: Limit,
    /// A headless agent that gave its result and has not exited.
    pub exit: Limit,
    /// A dialog, an unsent message or an API error that waits for a person. It opens an incident and stops nothing.
    pub person: Limit,
}

impl StallSettings {
    /// The least time in which silence can become a stall.
    pub fn shortest_patience(&self) -> Option<Duration> {
        let Patience { start, model, tool, prompt, exit, person: _ } = self.patience;
        [self.quiet, start, model, tool, prompt, exit].into_iter().filter_map(|limit| limit.0).min()
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Deserialize, JsonSchema)]
#[serde(rename_all = "snake_case")]
pub enum StallAction {
    Warn,
    Stop,
}

#[derive(Clone, Debug, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct CheckpointSettings {
    /// Save uncommitted work to a git ref.
    pub enabled: bool,
    /// How often to save while the run lives. With "off", only on TERM or HUP and at the end.
    pub every: Limit,
    /// Give up on one checkpoint after this long.
    pub timeout: Period,
    /// Untracked files above this size are left out.
    pub max_file_size: Size,
    /// Untracked files to leave out besides those named like credentials, as globs on the path or the name.
    pub leave_out: Globs,
}

#[derive(Clone, Debug, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct SweepSettings {
    /// Programs that may outlive the run, with their descendants, as globs on the program's name.
    pub spare: Globs,
}

#[derive(Clone, Debug, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct CodexSettings {
    /// Let the Codex TUI use its shared daemon. Its tools may then run outside the run, unseen and unswept.
    pub shared_daemon: bool,
}

/// The schema of a policy file, in which every key is optional.
pub fn json_schema() -> Value {
    let generator = schemars::generate::SchemaSettings::draft07().with(|settings| settings.inline_subschemas = true);
    let mut schema = generator.into_generator().into_root_schema_for::<Policy>().to_value();
    add_defaults(&mut schema, &json!(presets::defaults()));
    schema["properties"]["extends"] = json!({
        "type": "string",
        "description": "A preset, or the path of another policy file, relative to this one.",
        "examples": presets::PRESETS.map(|(name, _)| name),
    });
    schema
}

fn add_defaults(schema: &mut Value, defaults: &Value) {
    let (Some(keys), Some(table)) = (defaults.as_object(), schema.as_object_mut()) else {
        schema["default"] = defaults.clone();
        return;
    };
    table.remove("required");
    for (key, default) in keys {
        add_defaults(&mut schema["properties"][key], default);
    }
}
