//! Lists whatever keeps runs from starting or going on, and lifts it for a person.

use super::api::{ApiError, ApiResult, CallerOfRequest, DaemonState, parse_body};
use super::{Daemon, commands, fleet_driver, run_blocking};
use crate::store::ledger::Ledger;
use crate::store::ledger::overrides::{Override, SloState};
use anyhow::Result;
use axum::Json;
use axum::body::Bytes;
use axum::extract::State;
use axum::http::StatusCode;
use axum::response::IntoResponse;
use jiff::Timestamp;
use loopwarden_model::RunId;
use loopwarden_policies::fleet::{BreakerState, Fleet, SpentBudget};
use loopwarden_policies::{Objective, WhenSpent};
use loopwarden_probes::redact;
use serde::{Deserialize, Serialize};
use serde_json::json;
use std::sync::Arc;
use std::time::Duration;

const OVERRIDE_FOR: Duration = Duration::from_hours(1);

/// Field names here are public interface.
#[derive(Serialize)]
struct Hold {
    id: String,
    kind: Kind,
    summary: String,
    /// Null if only a person ends it.
    until: Option<Timestamp>,
    /// What lifting it does, in words.
    lifting: &'static str,
    #[serde(skip)]
    source: Source,
}

#[derive(Serialize)]
#[serde(rename_all = "snake_case")]
enum Kind {
    Pause,
    Breaker,
    UsageLimit,
    Budget,
    Freeze,
}

enum Source {
    Pause,
    Breaker(String),
    QuotaReading(String),
    ParkedRuns(Vec<RunId>),
    /// Of a task, or of the fleet.
    Budget(Option<String>),
    Slo(String),
}

impl Hold {
    fn new(kind: Kind, source: Source, summary: String, until: Option<Timestamp>) -> Self {
        let (id, lifting) = match &source {
            Source::Pause => ("pause".to_owned(), "All paused runs go on, and new runs may start."),
            Source::Breaker(name) => {
                (format!("breaker:{name}"), "The breaker is closed, and opens again if the failures go on.")
            }
            Source::QuotaReading(account) => {
                (format!("quota:{account}"), "Runs may start until the plan's use is next read.")
            }
            Source::ParkedRuns(_) => {
                ("parked".to_owned(), "The runs go on now, and are parked again if the limit still holds.")
            }
            Source::Budget(task) => (
                format!("budget:{}", task.as_deref().unwrap_or_default()),
                "What has been spent no longer counts, so the whole budget may be spent again.",
            ),
            Source::Slo(name) => (format!("slo:{name}"), "Runs may start for an hour, and the override is recorded."),
        };
        Self { id, kind, summary, until, lifting, source }
    }
}

fn of_fleet_engine(fleet: &Fleet) -> Vec<Hold> {
    let open = fleet
        .memory
        .breakers
        .report(Timestamp::now())
        .into_iter()
        .filter(|breaker| breaker.state == BreakerState::Open);
    let breakers = open.map(|breaker| {
        let kind = if breaker.is_usage_limit() { Kind::UsageLimit } else { Kind::Breaker };
        let summary = format!("{} is held: {}", breaker.name, breaker.summary.unwrap_or_default());
        Hold::new(kind, Source::Breaker(breaker.name), summary, breaker.until)
    });
    let quotas = fleet.quota_holds().into_iter().map(|(account, why, until)| {
        let summary = format!("new runs on {account} wait: {why}");
        Hold::new(Kind::UsageLimit, Source::QuotaReading(account), summary, Some(until))
    });
    breakers.chain(quotas).collect()
}

fn of_ledger(ledger: &Ledger, budgets: &[SpentBudget], objectives: &[Objective]) -> Result<Vec<Hold>> {
    let mut holds = Vec::new();
    if ledger.home.pause_marker().exists() {
        holds.push(Hold::new(Kind::Pause, Source::Pause, "all runs were paused, and new runs wait".to_owned(), None));
    }
    let mut parked = ledger.runs(false)?;
    parked.retain(|run| run.status.state == loopwarden_model::State::Parked);
    if !parked.is_empty() {
        let tasks: Vec<_> = parked.iter().map(|run| run.task.as_str()).collect();
        let until = parked.iter().filter_map(|run| run.parked_until).max();
        let source = Source::ParkedRuns(parked.iter().map(|run| run.id.clone()).collect());
        holds.push(Hold::new(Kind::UsageLimit, source, format!("parked: {}", tasks.join(", ")), until));
    }
    for budget in budgets {
        if let until @ Some(_) = ledger.budget_frees_at(budget)? {
            holds.push(Hold::new(Kind::Budget, Source::Budget(budget.query.0.clone()), budget.summary.clone(), until));
        }
    }
    let binding: Vec<_> =
        objectives.iter().filter(|objective| objective.when_spent != WhenSpent::Warn).cloned().collect();
    if binding.is_empty() {
        return Ok(holds);
    }
    for (objective, report) in binding.iter().zip(ledger.standings(&binding)?) {
        if report.state == SloState::Spent {
            let until = objective.recovers_at(Timestamp::now(), &ledger.recent_results(&binding)?);
            let effect = if objective.when_spent == WhenSpent::Freeze { "refused" } else { "slowed" };
            let summary = format!("new runs are {effect}, since {}", report.standing.why_spent());
            holds.push(Hold::new(Kind::Freeze, Source::Slo(objective.name.clone()), summary, until));
        }
    }
    Ok(holds)
}

async fn read(daemon: &Arc<Daemon>) -> Result<Vec<Hold>> {
    let objectives = daemon.objectives();
    let (from_engine, budgets) = {
        let fleet = &daemon.state().driver.fleet;
        (of_fleet_engine(fleet), fleet.memory.spent_budgets.clone())
    };
    let mut holds = daemon.with_fresh_ledger(move |ledger| of_ledger(ledger, &budgets, &objectives)).await?;
    holds.extend(from_engine);
    Ok(holds)
}

pub async fn list(State(daemon): DaemonState) -> ApiResult {
    Ok(Json(read(&daemon).await?).into_response())
}

#[derive(Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
struct LiftBody {
    id: String,
    /// The reason and the person, for the record of an override.
    text: Option<String>,
    by: Option<String>,
}

pub async fn lift(State(daemon): DaemonState, caller: CallerOfRequest, body: Bytes) -> ApiResult {
    let LiftBody { id, text, by } = parse_body(&body)?;
    let by = caller.describe(by);
    let hold = read(&daemon).await?.into_iter().find(|hold| hold.id == id);
    let hold = hold.ok_or_else(|| ApiError(StatusCode::CONFLICT, "no such hold is in force".to_owned()))?;
    match hold.source {
        Source::Pause => drop(commands::run_own(&daemon, &by, &["resume", "--all"]).await?),
        Source::ParkedRuns(runs) => {
            let arguments: Vec<_> = ["resume"].into_iter().chain(runs.iter().map(RunId::as_str)).collect();
            commands::run_own(&daemon, &by, &arguments).await?;
        }
        Source::Breaker(name) => drop(daemon.state().driver.fleet.reset_breaker(&name)),
        Source::QuotaReading(account) => daemon.state().driver.fleet.forget_quotas(&account),
        Source::Budget(task) => {
            let owner = task.clone();
            daemon.with_ledger(|ledger| ledger.reset_budgets(owner)).await?;
            daemon.state().driver.fleet.clear_budget_incidents(task.as_ref());
        }
        Source::Slo(name) => {
            let reason = text.filter(|text| !text.trim().is_empty());
            let reason =
                reason.ok_or_else(|| ApiError(StatusCode::BAD_REQUEST, "an override needs a reason".to_owned()))?;
            let at = Timestamp::now();
            let record = Override { at, until: at + OVERRIDE_FOR, by: by.clone(), reason: redact::quote(&reason, 500) };
            daemon.with_ledger(move |ledger| ledger.record_override(&name, &record)).await?;
        }
    }
    let store = move || {
        crate::store::audit::record(&daemon.home, &by, "lift", &id, Some(&hold.summary));
        fleet_driver::store_memory(&daemon)
    };
    run_blocking(store).await?;
    Ok(Json(json!({ "result": hold.lifting })).into_response())
}
