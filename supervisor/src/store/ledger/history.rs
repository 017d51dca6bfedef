//! Searches all stored runs, newest first, a page at a time.
//!
//! It uses one index on parts of the stored reports. A table of its own would go stale whenever a run of an older
//! release wrote to the ledger.

use super::{Ledger, run_id};
use anyhow::Result;
use jiff::Timestamp;
use loopwarden_model::RunReport;
use rusqlite::named_params;
use serde::Deserialize;

const OUTCOME: &str = "ifnull(report ->> '$.outcome', 'live')";
const LABEL: &str = "report ->> '$.label'";
const SEARCHED: &str = "id || ' ' || task || ' ' || (report ->> '$.state_reason') || ' ' \
    || ifnull(report ->> '$.branch', '') || ' ' || ifnull(report ->> '$.prompt', '')";

/// Field names here are public interface.
#[derive(Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Filter {
    /// Part of a run's id, task, reason, branch or prompt.
    search: Option<String>,
    label: Option<String>,
    /// An outcome, `live`, or `error` for the runs that count as failed.
    outcome: Option<String>,
    /// The period in which the runs started.
    since: Option<Timestamp>,
    until: Option<Timestamp>,
    /// The `next` of the page before.
    after: Option<Place>,
    limit: Option<u16>,
}

/// A run's start and id, by which the pages are ordered. It stays valid when that run is removed.
#[derive(Deserialize)]
#[serde(try_from = "String")]
struct Place(i64, String);

impl TryFrom<String> for Place {
    type Error = &'static str;

    fn try_from(text: String) -> Result<Self, Self::Error> {
        let parts = text.split_once('.').and_then(|(started, id)| Some(Self(started.parse().ok()?, id.to_owned())));
        parts.ok_or("expected the `next` of the page before")
    }
}

impl Ledger {
    /// One page, and the place of the next if there is one.
    pub fn history(&self, filter: Filter) -> Result<(Vec<RunReport>, Option<String>)> {
        // The index holds all that is searched, so no report is read to be turned down. SQLite keeps it up to date under
        // any release, and only those who search pay for it.
        let index = format!(
            "CREATE INDEX IF NOT EXISTS runs_for_history ON runs (started, id, {OUTCOME}, {LABEL}, {SEARCHED})"
        );
        self.execute(&index, [])?;
        let query = format!(
            r"SELECT started, id FROM runs INDEXED BY runs_for_history
            WHERE (started, id) < (:started, :id) AND started >= :since
                AND (:label IS NULL OR {LABEL} = :label)
                AND (:pattern IS NULL OR {SEARCHED} LIKE :pattern ESCAPE '\')
                AND (:outcome IS NULL OR {OUTCOME} = :outcome
                    OR :outcome = 'error' AND id IN (SELECT run FROM results WHERE NOT succeeded))
            ORDER BY started DESC, id DESC LIMIT :limit"
        );
        let Filter { search, label, outcome, since, until, after, limit } = filter;
        let limit = limit.unwrap_or(50).clamp(1, 1000);
        let Place(started, id) =
            after.unwrap_or(Place(until.map_or(i64::MAX, Timestamp::as_microsecond), String::new()));
        let literal = |text: String| text.replace('\\', r"\\").replace('%', r"\%").replace('_', r"\_");
        let parameters = named_params! {
            ":started": started,
            ":id": id,
            ":since": since.map_or(i64::MIN, Timestamp::as_microsecond),
            ":label": label,
            ":pattern": search.map(|text| format!("%{}%", literal(text))),
            ":outcome": outcome,
            ":limit": limit + 1,
        };
        let mut found: Vec<(i64, _)> =
            self.rows(&query, parameters, |row| Ok((row.get("started")?, run_id(row, "id")?)))?;
        let has_more = found.len() > limit.into();
        found.truncate(limit.into());
        let next =
            found.last().filter(|_| has_more).and_then(|(started, id)| Some(format!("{started}.{}", id.as_ref()?)));
        let runs = found.iter().filter_map(|(_, id)| self.run(id.as_ref()?).transpose());
        Ok((runs.collect::<Result<_>>()?, next))
    }

    /// The labels that the metrics know.
    pub fn labels(&self) -> Result<Vec<String>> {
        self.rows("SELECT DISTINCT label FROM totals WHERE audience = '*' ORDER BY label", [], |row| Ok(row.get(0)?))
    }
}
