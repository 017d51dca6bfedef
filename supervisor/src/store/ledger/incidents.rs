//! Every incident and its state. All readers take the state from this table.

use super::{Audience, Ledger, LookupError, cursors, parsed, run_id, time};
use anyhow::Result;
use jiff::Timestamp;
use loopwarden_model::{AgentKind, AgentRequest, IncidentKind, RunId, RunReport, default_label};
use loopwarden_telemetry::metrics::Group;
use loopwarden_telemetry::notice::{Event, Notice};
use rusqlite::{Connection, OptionalExtension, Params, Transaction, TransactionBehavior, params};
use serde::Serialize;
use serde_json::json;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, strum::Display, strum::EnumString)]
#[serde(rename_all = "snake_case")]
#[strum(serialize_all = "snake_case")]
pub enum IncidentState {
    Open,
    Acknowledged,
    Resolved,
}

/// Field names here are public interface.
#[derive(Clone, Serialize)]
pub struct IncidentReport {
    pub id: String,
    pub run: Option<RunId>,
    pub task: Option<String>,
    pub kind: IncidentKind,
    pub tier: u8,
    pub state: IncidentState,
    pub acknowledged_by: Option<String>,
    pub opened_at: Timestamp,
    pub summary: String,
    /// How many runs share its cause.
    pub runs: u32,
    /// An earlier incident with the same cause. Lists show only that incident.
    pub same_as: Option<String>,
    /// The dialog or held call, while it waits for an answer.
    pub request: Option<Box<AgentRequest>>,
    /// When it got to its tier.
    #[serde(skip)]
    pub reached_at: Timestamp,
    /// The run whose notifiers are told.
    #[serde(skip)]
    pub origin: Option<RunId>,
    #[serde(skip)]
    pub may_be_shared: bool,
}

/// A cause that recurs within this time counts as one incident.
const SAME_CAUSE_WITHIN_MICROS: i64 = 600_000_000;

/// The first half lets SQLite use its partial index.
const IS_OPEN: &str = "state != 'resolved' AND state = 'open'";

/// SQL for open incidents, aliased `own`, that no other open incident with the same cause covers.
pub(super) fn is_open_cause() -> String {
    format!("{IS_OPEN} AND NOT EXISTS (SELECT 1 FROM incidents WHERE id = own.same_as AND state = 'open')")
}

/// Brings a run's incidents up to date.
pub(super) fn sync_from_report(
    database: &Connection,
    audience: &Audience,
    run: &RunReport,
    at: Timestamp,
) -> Result<()> {
    let store = "INSERT INTO incidents
        (id, run, origin, task, audience, agent, label, kind, tier, summary, opened, reached, state, cause)
        VALUES (?1, ?2, ?2, ?3, ?4, ?5, ?6, ?7, ?8, ?9, ?10, ?10, iif(?11, 'resolved', 'open'), ?12)
        ON CONFLICT (id) DO UPDATE SET
            reached = iif(tier = ?8, reached, ?10), kind = ?7, tier = ?8, summary = ?9, state = iif(?11, 'resolved', state)";
    let group = "UPDATE incidents AS own SET same_as = (
            SELECT id FROM incidents WHERE cause = own.cause AND run != own.run AND same_as IS NULL AND tier = 3
                AND state != 'resolved' AND abs(reached - own.reached) < ?3 ORDER BY reached LIMIT 1)
        WHERE id = ?1 AND tier = 3 AND reached = ?2 AND cause IS NOT NULL";
    for incident in run.incidents.iter().filter(|_| run.raises_incidents()) {
        database.prepare_cached(store)?.execute(params![
            incident.id,
            run.id.as_str(),
            run.task,
            audience.0,
            run.agent.to_string(),
            run.label,
            incident.kind.to_string(),
            incident.tier,
            incident.summary,
            at.as_microsecond(),
            incident.resolved,
            incident.common_cause,
        ])?;
        database.prepare_cached(group)?.execute((&incident.id, at.as_microsecond(), SAME_CAUSE_WITHIN_MICROS))?;
    }
    Ok(())
}

/// Announces the change, if it is one. A resolved incident stays resolved.
pub(super) fn set_state(database: &Connection, id: &str, state: IncidentState) -> Result<()> {
    let event = match state {
        IncidentState::Open => Event::IncidentOpened,
        IncidentState::Acknowledged => Event::IncidentAcknowledged,
        IncidentState::Resolved => Event::IncidentResolved,
    };
    let update = "UPDATE incidents SET state = ?1 WHERE id = ?2 AND state NOT IN (?1, 'resolved') RETURNING run, task";
    let changed =
        database.prepare_cached(update)?.query_row((state.to_string(), id), |row| row.try_into()).optional()?;
    let Some::<(Option<String>, Option<String>)>((run, task)) = changed else { return Ok(()) };
    let facts = json!({ "incident": id, "run": run, "task": task });
    cursors::announce(database, None, Notice { event, is_trouble: false, facts, summary: None }, Timestamp::now())
}

impl Ledger {
    /// A run's own journal does not know that a later run resolved its incidents, so every report passes through here.
    pub fn apply_incident_states(&self, run: &mut RunReport) -> Result<()> {
        for incident in run.incidents.iter_mut().filter(|incident| !incident.resolved) {
            let query = "SELECT 1 FROM incidents WHERE id = ? AND state = 'resolved'";
            incident.resolved = self.database.prepare_cached(query)?.exists([&incident.id])?;
        }
        Ok(())
    }

    pub(super) fn select_incidents(&self, condition: &str, parameters: impl Params) -> Result<Vec<IncidentReport>> {
        let runs = "1 + (SELECT count(*) FROM incidents WHERE same_as = own.id) AS runs";
        let by = "(SELECT by FROM acknowledgements WHERE incident = own.id) AS acknowledged_by";
        let query = format!("SELECT *, {runs}, {by} FROM incidents AS own WHERE {condition} ORDER BY opened DESC");
        let mut incidents = self.rows(&query, parameters, |row| {
            Ok(IncidentReport {
                id: row.get("id")?,
                run: run_id(row, "run")?,
                task: row.get("task")?,
                kind: parsed(row, "kind")?,
                tier: row.get("tier")?,
                state: parsed(row, "state")?,
                acknowledged_by: row.get("acknowledged_by")?,
                opened_at: time(row, "opened")?,
                summary: row.get("summary")?,
                runs: row.get("runs")?,
                same_as: row.get("same_as")?,
                request: None,
                reached_at: time(row, "reached")?,
                origin: run_id(row, "origin")?,
                may_be_shared: row.get_ref("cause")?.as_str_or_null()?.is_some(),
            })
        })?;
        let may_ask =
            |own: &&mut IncidentReport| own.kind == IncidentKind::NeedsHuman && own.state != IncidentState::Resolved;
        for incident in incidents.iter_mut().filter(may_ask) {
            let run = incident.run.as_ref().map(|id| self.run(id)).transpose()?.flatten();
            let mut own = run.into_iter().flat_map(|run| run.incidents);
            incident.request = own.find(|own| own.id == incident.id).and_then(|own| own.request);
        }
        Ok(incidents)
    }

    /// Newest first.
    pub fn incidents(&self, with_settled: bool) -> Result<Vec<IncidentReport>> {
        self.select_incidents(if with_settled { "1" } else { IS_OPEN }, [])
    }

    /// Those that are not resolved, newest first.
    pub fn acknowledged_incidents(&self) -> Result<Vec<IncidentReport>> {
        self.select_incidents("state != 'resolved' AND state = 'acknowledged'", [])
    }

    /// How many runs have an incident with the same cause as `first`, its own run included.
    pub fn runs_with_same_cause(&self, first: &str) -> Result<u32> {
        let query = "SELECT 1 + count(*) FROM incidents WHERE same_as = ?";
        Ok(self.database.query_row(query, [first], |row| row.get(0))?)
    }

    pub fn open_causes(&self) -> Result<Vec<IncidentReport>> {
        self.select_incidents(&is_open_cause(), [])
    }

    pub fn incidents_since(&self, moment: Timestamp) -> Result<Vec<IncidentReport>> {
        self.select_incidents("opened > ?", [moment.as_microsecond()])
    }

    /// The incident with this id and those that share its cause, or all of a run's incidents.
    pub fn find_incidents(&self, name: &str) -> Result<Vec<IncidentReport>> {
        let mut found = self.select_incidents("id = ?1 OR same_as = ?1", [name])?;
        if found.is_empty()
            && let Ok(run) = self.find(name)
        {
            found = self.select_incidents("run = ?", [run.id.as_str()])?;
            let doubted =
                format!("run {} has doubts and no incident; `approve`, `reject` or `reply` settles them", run.id);
            let why = if run.is_in_doubt() { doubted } else { format!("run {} has no incident", run.id) };
            anyhow::ensure!(!found.is_empty(), LookupError::new(why));
        }
        let none = format!("`{name}` is neither an incident nor a run; `loopwarden incidents` lists them");
        anyhow::ensure!(!found.is_empty(), LookupError::unknown(name, none));
        Ok(found)
    }

    /// Opens an incident of the whole fleet, unless the topic already has an unresolved incident.
    pub fn raise(
        &self,
        topic: &str,
        kind: IncidentKind,
        origin: Option<&RunId>,
        (agent, label): Group,
        summary: &str,
    ) -> Result<()> {
        let id = format!("fleet-{}", &RunId::from_random(fastrand::u64(..)).as_str()[..8]);
        let at = Timestamp::now();
        let store =
            "INSERT OR IGNORE INTO incidents (id, agent, label, kind, summary, opened, reached, topic, origin, tier)
            VALUES (?, ?, ?, ?, ?, ?6, ?6, ?, ?, 3)";
        let origin = origin.map(RunId::as_str);
        let row = (&id, agent.to_string(), &label, kind.to_string(), summary, at.as_microsecond(), topic, origin);
        let transaction = Transaction::new_unchecked(&self.database, TransactionBehavior::Immediate)?;
        if transaction.execute(store, row)? == 0 {
            return Ok(());
        }
        super::metrics::count_fleet_incident(&transaction, origin, &(agent, label), kind)?;
        let facts = json!({ "incident": id, "kind": kind, "tier": 3 });
        let notice =
            Notice { event: Event::IncidentOpened, is_trouble: true, facts, summary: Some(summary.to_owned()) };
        cursors::announce(&transaction, None, notice, at)?;
        Ok(transaction.commit()?)
    }

    /// Brings the topic's unresolved incident up to date. Nobody is told again, since its cause is the same.
    pub fn update_raised(&self, topic: &str, kind: IncidentKind, summary: &str) -> Result<()> {
        let update = "UPDATE incidents SET kind = ?, summary = ? WHERE topic = ? AND state != 'resolved'";
        self.execute(update, (kind.to_string(), summary, topic))
    }

    /// Records an incident of the whole fleet that was opened, reported and resolved while this ledger could not be written.
    pub fn store_settled(&self, incident: &IncidentReport) -> Result<()> {
        let store =
            "INSERT OR IGNORE INTO incidents (id, agent, label, kind, summary, opened, reached, tier, state, told)
            VALUES (?, ?, ?, ?, ?, ?6, ?6, 3, 'resolved', 1)";
        let IncidentReport { id, kind, summary, opened_at, .. } = incident;
        let agent = AgentKind::default().to_string();
        let transaction = Transaction::new_unchecked(&self.database, TransactionBehavior::Immediate)?;
        if transaction
            .execute(store, (id, agent, default_label(), kind.to_string(), summary, opened_at.as_microsecond()))?
            > 0
        {
            super::metrics::count_fleet_incident(&transaction, None, &(AgentKind::default(), default_label()), *kind)?;
        }
        Ok(transaction.commit()?)
    }

    /// Opens an incident about our own files, which the notifiers of `serve` hear of.
    pub fn raise_storage_incident(&self, topic: &str, summary: &str) -> Result<()> {
        self.raise(topic, IncidentKind::Supervisor, None, (AgentKind::default(), default_label()), summary)
    }

    pub fn unresolved_topics(&self, kind: IncidentKind) -> Result<Vec<String>> {
        let query = "SELECT topic FROM incidents WHERE state != 'resolved' AND kind = ? AND topic IS NOT NULL";
        self.rows(query, [kind.to_string()], |row| Ok(row.get("topic")?))
    }

    pub fn clear(&self, topic: &str) -> Result<()> {
        let open = self.select_incidents("state != 'resolved' AND topic = ?", [topic])?;
        open.iter().try_for_each(|incident| set_state(&self.database, &incident.id, IncidentState::Resolved))
    }

    /// Acknowledging twice changes nothing.
    pub fn acknowledge(&self, name: &str, by: &str) -> Result<Vec<IncidentReport>> {
        for incident in self.find_incidents(name)?.iter().filter(|incident| incident.state == IncidentState::Open) {
            self.execute("INSERT OR IGNORE INTO acknowledgements VALUES (?, ?)", (&incident.id, by))?;
            set_state(&self.database, &incident.id, IncidentState::Acknowledged)?;
            crate::store::audit::record(&self.home, by, "ack", &incident.id, incident.task.as_deref());
        }
        self.find_incidents(name)
    }
}
