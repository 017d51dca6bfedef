//! Every key of a policy. The doc comments become the JSON Schema; the defaults are `presets/default.toml`.

use super::budget::BudgetSettings;
use super::cost::{CostSettings, Price};
use super::escalation::{
    Advice, Autonomy, DoubtSettings, EscalateSettings, MediatorSettings, RestartSettings, RiskSettings, ScopeSettings,
    Verify,
};
use super::evolution::EvolutionSettings;
use super::fleet::{
    AdmissionSettings, BreakerSettings, ClusterSettings, GatewaySettings, ProviderSettings, QuotaSettings,
    SiblingSettings,
};
use super::health::HealthCheck;
use super::loops::Loop;
use super::matches::Match;
use super::notify::Notifiers;
use super::objective::Objectives;
use super::presets;
use super::telemetry::{OtlpSettings, RetentionSettings, ServeSettings};
use super::units::{Amount, Globs, Label, Limit, MaxCount, Period, Repeats, Size};
use schemars::JsonSchema;
use serde::Deserialize;
use serde_json::{Value, json};
use std::time::Duration;

pub const FORMAT: i64 = 1;

/// A loopwarden policy.
#[derive(Clone, Debug, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct Policy {
    /// Checks on the run, with thresholds as in Kubernetes.
    pub health: Vec<HealthCheck>,
    /// Objectives for ended runs, each with an error budget.
    pub slo: Objectives,
    /// Prices that add to the built-in ones, or replace them.
    pub price: Vec<Price>,
    /// Commands that must pass when the agent claims to be done.
    #[schemars(with = "Vec<super::escalation::WrittenVerify>")]
    pub verify: Vec<Verify>,
    /// Ways to reach a person.
    pub notify: Notifiers,
    /// Settings for some runs, chosen by directory, label or environment. Later blocks win.
    #[serde(rename = "match")]
    pub matches: Vec<Match>,
    /// Commands that are started by hand, on a schedule or by a webhook.
    #[serde(rename = "loop")]
    pub loops: Vec<Loop>,
    /// What the agent is told along with a failure.
    pub advice: Vec<Advice>,
    pub run: RunSettings,
    pub stall: StallSettings,
    pub checkpoint: CheckpointSettings,
    pub sweep: SweepSettings,
    pub trace: TraceSettings,
    pub limits: LimitSettings,
    pub host: HostSettings,
    pub job: JobSettings,
    pub codex: CodexSettings,
    pub cost: CostSettings,
    pub otlp: OtlpSettings,
    pub serve: ServeSettings,
    pub require: super::require::RequireSettings,
    pub retention: RetentionSettings,
    pub admission: AdmissionSettings,
    pub breaker: BreakerSettings,
    pub quota: QuotaSettings,
    pub budget: BudgetSettings,
    pub gateway: GatewaySettings,
    pub provider: ProviderSettings,
    pub cluster: ClusterSettings,
    pub scope: ScopeSettings,
    pub risk: RiskSettings,
    pub hooks: super::escalation::HookSettings,
    pub doubts: DoubtSettings,
    pub restart: RestartSettings,
    pub mediator: MediatorSettings,
    pub escalate: EscalateSettings,
    pub siblings: SiblingSettings,
    pub evolution: EvolutionSettings,
}

impl Policy {
    /// Whether the fleet may have to hold or refuse its launch.
    pub fn needs_admission(&self) -> bool {
        let admission = &self.admission;
        let quota = &self.quota;
        let run_limits = [admission.runs, admission.per_agent, admission.per_account, admission.per_label];
        let breaker_limits = [self.breaker.failures, self.breaker.provider_errors];
        run_limits.iter().chain(&breaker_limits).any(|count| count.0.is_some())
            || admission.launches.0.is_some()
            || self.cluster.url.0.is_some()
            || [quota.warn_at, quota.hold_at, quota.park_at].iter().any(|share| share.0.is_some())
            || self.budget.of_task().is_set()
            || self.budget.of_fleet().is_set()
            || self.slo.0.iter().any(|objective| matches!(objective.when_spent, crate::WhenSpent::Slow(_)))
    }

    pub fn limits_paths(&self) -> bool {
        self.scope.autonomy == Autonomy::Advise
            || !self.scope.allow.is_empty()
            || !self.risk.paths.is_empty()
            || self.risk.deleted_tests
    }

    /// Whether `[scope]` or `[risk]` has a rule that a tool call can break.
    pub fn has_call_rules(&self) -> bool {
        self.limits_paths() || self.risk.forbids_commands() || !self.risk.ask.is_empty()
    }

    /// Whether a run may go on after its first attempt.
    pub fn may_start_again(&self) -> bool {
        self.restart.retries > 0 || self.quota.park || self.mediator.is_set() || self.stall.action == StallAction::Nudge
    }
}

#[derive(Clone, Debug, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct TraceSettings {
    /// When to watch for refused system calls. "startup" skips an agent CLI that started well last time. "always" makes a program that makes many calls many times slower.
    pub mode: TraceMode,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Deserialize, JsonSchema)]
#[serde(rename_all = "snake_case")]
pub enum TraceMode {
    Off,
    Startup,
    Always,
}

/// Limits on the run's whole process tree. A tool that exceeds a limit is ended before any agent is.
#[derive(Clone, Debug, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct LimitSettings {
    /// Resident plus swapped memory. A share is of the host's or the container's memory.
    pub memory: Amount,
    /// Growth of memory within one minute.
    pub memory_growth: Amount,
    /// Bytes written to disk within one minute. A share is of the free space.
    pub disk_growth: Amount,
    /// Processes in the run.
    pub processes: MaxCount,
    /// Tools or servers with the same command line. The oldest are ended.
    pub copies: MaxCount,
    /// How long one tool call may run.
    pub tool_age: Limit,
    /// How long a process may outlive its tool call or its parent.
    pub leftover_age: Limit,
}

impl LimitSettings {
    /// How often the limits need a reading; `None` when all are off.
    pub fn reading_interval(&self) -> Option<Duration> {
        let ages = [self.tool_age, self.leftover_age].into_iter().filter_map(|age| Some(age.0? / 2));
        let has_size = [self.memory, self.memory_growth, self.disk_growth].iter().any(|size| *size != Amount::Off);
        let counts = self.processes.0.or(self.copies.0).is_some();
        let shortest = ages.chain((has_size || counts).then_some(Duration::MAX)).min()?;
        Some(shortest.min(Duration::from_secs(10)))
    }
}

/// A new run waits, as `queued`, while the host or the container is saturated.
#[derive(Clone, Debug, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct HostSettings {
    /// Wait while more memory than this is in use.
    pub memory: Amount,
    /// Wait while the load for each core is above this.
    pub load: MaxCount,
    /// Start anyway after this long.
    pub max_wait: Limit,
}

#[derive(Clone, Debug, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct JobSettings {
    /// How long `loopwarden job` waits before it returns the job's id.
    pub foreground: Period,
    /// A job is stopped after this long.
    pub limit: Period,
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
    /// Past this size, the journal counts steps instead of recording each.
    pub journal_size: Size,
    /// The group that the run is counted in, such as its project.
    pub label: Label,
    /// Send the run's telemetry before exiting, for a host that ends with the run. Always on as PID 1.
    pub deliver_before_exit: bool,
}

#[derive(Clone, Debug, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct StallSettings {
    /// Steps in a row with nothing new that make a stall.
    pub steps: Repeats,
    /// Steps in a row with nothing new, after which the agent is told so in mid-turn. This needs hooks.
    pub hint: MaxCount,
    /// A step that takes this long is waiting, not looping, and is not counted. "off" counts every step.
    pub slow_poll: Limit,
    /// Time with no evidence and no sign of work that makes a stall, if no adapter knows what the agent waits for.
    pub quiet: Limit,
    /// Runs of one task in a row, each soon after the last and with nothing new, that make a stall.
    pub runs: MaxCount,
    /// What to do about a stall.
    pub action: StallAction,
    /// Press Enter on a message that has sat unsent for `patience.person`.
    pub submit_unsent: bool,
    pub patience: Patience,
}

/// How long an agent may show no sign of work, by what it is waiting for. Each may be "off".
#[derive(Clone, Debug, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct Patience {
    /// A headless agent that has not called the model yet.
    pub start: Limit,
    /// A model call from which nothing arrives.
    pub model: Limit,
    /// A tool that shows no sign of work.
    pub tool: Limit,
    /// A pager, editor or password prompt inside a tool. Only that process is stopped.
    pub prompt: Limit,
    /// A headless agent that gave its result and has not exited.
    pub exit: Limit,
    /// A dialog, a question, an unsent message or an API error that waits for a person. It opens an incident and stops nothing.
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
    Nudge,
    Stop,
}

#[derive(Clone, Debug, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct CheckpointSettings {
    /// Save uncommitted work to a git ref.
    pub enabled: bool,
    /// How often to save while the run lives. With "off", only on TERM or HUP and at the end.
    pub every: Limit,
    /// The time for one checkpoint. Files that have not been read by then are left out.
    pub timeout: Period,
    /// Untracked files above this size are left out. The limits on the size of checkpoints grow with it.
    pub max_file_size: Size,
    /// New files to leave out besides those named like credentials, as globs on the path or the name.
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
    schema["properties"]["format"] =
        json!({ "const": FORMAT, "description": "The format that the file is written in." });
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
