//! Every metric. Names and labels here are public interface, and `docs/metrics.md` lists them.

use loopwarden_model::{IncidentKind, Outcome, State};
use strum::VariantNames;

pub const PREFIX: &str = "loopwarden_";

#[derive(Clone, Copy, PartialEq)]
pub enum Kind {
    Counter,
    Gauge,
    /// With its buckets' upper bounds.
    Histogram(&'static [f64]),
}

#[derive(Clone, Copy)]
pub struct Metric {
    pub name: &'static str,
    pub help: &'static str,
    pub kind: Kind,
    /// Besides `agent` and `label`.
    pub labels: &'static [&'static str],
    /// The values of the metric's only label. Their series exist before anything is counted.
    pub values: &'static [&'static str],
}

const fn counter(name: &'static str, help: &'static str) -> Metric {
    Metric { name, help, kind: Kind::Counter, labels: &[], values: &[] }
}

const fn gauge(name: &'static str, help: &'static str) -> Metric {
    Metric { kind: Kind::Gauge, ..counter(name, help) }
}

const fn histogram(name: &'static str, help: &'static str, bounds: &'static [f64]) -> Metric {
    Metric { kind: Kind::Histogram(bounds), ..counter(name, help) }
}

impl Metric {
    const fn by(self, labels: &'static [&'static str], values: &'static [&'static str]) -> Self {
        Self { labels, values, ..self }
    }

    /// An empty series: one number, or for a histogram a count for each bucket, the overflow count and the sum.
    pub fn zero(&self) -> Vec<f64> {
        vec![0.0; if let Kind::Histogram(bounds) = self.kind { bounds.len() + 2 } else { 1 }]
    }
}

const SHORT: &[f64] = &[0.1, 0.3, 1.0, 3.0, 10.0, 30.0, 60.0, 180.0, 600.0, 1800.0];
const LONG: &[f64] = &[1.0, 10.0, 60.0, 300.0, 600.0, 1800.0, 3600.0, 7200.0, 14400.0, 43200.0];

pub const STEP_SECONDS: Metric = histogram("step_duration_seconds", "Time from a tool call to its result.", SHORT);
pub const CALL_SECONDS: Metric = histogram("model_call_duration_seconds", "Time that a model took to answer.", SHORT);
pub const ATTEMPT_SECONDS: Metric =
    histogram("attempt_duration_seconds", "Time from an agent's start to its end.", LONG);
pub const DELIVERY_SECONDS: Metric =
    histogram("delivery_duration_seconds", "Time from launch to the end of a run that succeeded.", LONG);

pub const RUNS_STARTED: Metric = counter("runs_started_total", "Runs launched.");
pub const RUNS_ENDED: Metric = counter("runs_ended_total", "Runs ended.").by(&["outcome"], Outcome::VARIANTS);
pub const STEPS: Metric = counter("steps_total", "Tool calls that got a result.");
pub const CALLS: Metric = counter("model_calls_total", "Model calls that were answered.");
pub const ERRORS: Metric = counter("errors_total", "Things that went wrong inside runs.")
    .by(&["kind"], &["tool", "model", "stall", "verification", "rejection"]);
pub const INCIDENTS: Metric = counter("incidents_total", "Incidents opened.").by(&["kind"], IncidentKind::VARIANTS);
pub const SWEPT: Metric = counter("sweep_signals_total", "Signals sent to end processes.");
pub const TOKENS: Metric = counter("tokens_total", "Tokens used.").by(&["type"], &["uncached", "cached", "output"]);
pub const UNMETERED: Metric = counter("unmetered_calls_total", "Model calls whose usage could not be read.");
pub const COMPACTIONS: Metric = counter("compactions_total", "Times that an agent's context was compacted.");
pub const UNPRICED: Metric = counter("unpriced_tokens_total", "Tokens of models that have no price.");
pub const COST: Metric =
    counter("cost_total", "Cost of the calls that have a price.").by(&["currency", "billing"], &[]);

pub const MODEL_COST: Metric = counter("model_cost_total", "The same cost, by model.").by(&["model", "currency"], &[]);

pub const RUNS_LIVE: Metric = gauge("runs_live", "Runs that have not ended.").by(&["state"], State::VARIANTS);
pub const MEMORY: Metric = gauge("memory_bytes", "Resident and swapped memory of live runs.");
pub const PROCESSES: Metric = gauge("processes", "Processes in live runs.");
pub const WAITING: Metric = gauge("incidents_waiting", "Open incidents that no person has acknowledged.");
pub const TOKENS_SINCE_EVIDENCE: Metric =
    gauge("tokens_since_evidence", "Uncached input plus output that live runs used since their last evidence.");
pub const COST_SINCE_EVIDENCE: Metric =
    gauge("cost_since_evidence", "What live runs spent since their last evidence.").by(&["currency"], &[]);
pub const QUEUE_WAIT: Metric = gauge("queue_wait_seconds", "How long the longest-waiting queued run has waited.");
pub const CONTEXT: Metric = gauge("context_used_ratio", "Used share of the fullest context window of a live agent.");
pub const QUOTA: Metric = gauge("quota_used_ratio", "Used share of a plan, as live runs read it.").by(&["window"], &[]);

/// The metrics that have the `agent` and `label` labels.
pub const BY_GROUP: [Metric; 26] = [
    STEP_SECONDS,
    CALL_SECONDS,
    ATTEMPT_SECONDS,
    DELIVERY_SECONDS,
    RUNS_STARTED,
    RUNS_ENDED,
    STEPS,
    CALLS,
    ERRORS,
    INCIDENTS,
    SWEPT,
    TOKENS,
    UNMETERED,
    UNPRICED,
    COST,
    RUNS_LIVE,
    MEMORY,
    PROCESSES,
    WAITING,
    TOKENS_SINCE_EVIDENCE,
    COST_SINCE_EVIDENCE,
    QUOTA,
    COMPACTIONS,
    CONTEXT,
    MODEL_COST,
    QUEUE_WAIT,
];

pub const RUN_INFO: Metric = gauge("run_info", "1 for each live run.")
    .by(&["host", "run", "task", "agent", "label", "state", "url", "trace_id"], &[]);
pub const INCIDENT_INFO: Metric = gauge("incident_info", "1 for each incident that waits for a person.")
    .by(&["host", "incident", "kind", "run", "task", "agent", "label", "url"], &[]);

pub const SLO_RUNS: Metric = counter("slo_runs_total", "Runs that count toward an objective.").by(&["slo"], &[]);
pub const SLO_BAD: Metric = counter("slo_bad_runs_total", "Runs that count against an objective.").by(&["slo"], &[]);
pub const SLO_OBJECTIVE: Metric = gauge("slo_objective_ratio", "Share of runs that should be good.").by(&["slo"], &[]);
pub const SLO_MIN_RUNS: Metric = gauge("slo_min_runs", "Runs needed before a burn is believed.").by(&["slo"], &[]);
pub const SLO_THRESHOLD: Metric =
    gauge("slo_burn_threshold", "Burn rate that is an alarm.").by(&["slo", "window"], &[]);
pub const SLO_LEFT: Metric =
    gauge("slo_budget_left_ratio", "Share of the error budget that is left.").by(&["slo"], &[]);
pub const SLO_SPENT: Metric = gauge("slo_budget_spent", "1 while the error budget is spent.").by(&["slo"], &[]);

pub const BREAKERS: Metric = gauge("breakers_open", "Circuit breakers that are open or half-open.").by(&["scope"], &[]);
pub const PLACES_USED: Metric =
    gauge("places_used", "Runs that hold one of the places of admission.runs on this host.");
pub const PLACES_LIMIT: Metric = gauge("places_limit", "The admission.runs in force.");
pub const BUDGET_USED: Metric = gauge("budget_used_ratio", "Used share of the fullest budget.").by(&["scope"], &[]);
pub const DISK_USED: Metric = gauge("state_disk_used_ratio", "Used share of the state disk's space or inodes.");
pub const CLUSTER_UP: Metric = gauge("cluster_up", "0 while Valkey cannot be used.");
pub const UNDELIVERED: Metric = gauge("messages_undelivered", "Messages in the outbox.").by(&["state"], &[]);

pub const DAEMON_STARTED: Metric = gauge("daemon_start_time_seconds", "When the daemon started.");
pub const POLICY_VALID: Metric =
    gauge("daemon_policy_valid", "0 while the daemon keeps an older policy after a bad edit.");
pub const EXPORT_FAILURES: Metric =
    counter("daemon_export_failures_total", "OTLP requests that failed.").by(&["result"], &[]);
