//! `report`: prints a summary of recent runs as text, Markdown, HTML or JSON.

use super::print;
use crate::store::ledger::Ledger;
use crate::store::ledger::incidents::IncidentReport;
use crate::views::document::{Document, Rows, Section};
use crate::views::money;
use crate::views::period_report::{CauseGroup, EndedRun, PeriodReport, SweptRun, TaskTotals};
use crate::views::plain::{self, or_dash};
use anyhow::{Context, Result};
use clap::{Args, ValueEnum};
use jiff::tz::TimeZone;
use jiff::{Timestamp, civil};
use loopwarden_model::Doubt;
use loopwarden_model::text::{counted, excerpt, rounded, start_and_end};
use loopwarden_policies::Period;
use std::io::{BufWriter, Write, stdout};
use std::time::Duration;

const MAX_LISTED: usize = 5;
const MOST_ROWS_ALIGNED: usize = 2000;
const CELL_WIDTH: usize = 110;
const LAST_CELL_WIDTH: usize = 400;

const DETAILS: &str = "\
A run that was live after --since counts whole. Its commits are those in its worktree's reflog, whoever made them. \
The decisions leave out a warning about an ended run, and the loss of a run whose task is live again; `incidents` \
still lists those.

--json gives {since, until, decisions, delivered, died, other, live, backlog, swept, tasks, costs}.";

#[derive(Args)]
#[command(after_long_help = DETAILS)]
pub struct Options {
    /// The report's start: a length of time, a time of day, or a date with an optional time
    #[arg(long, value_name = "T", default_value = "24h", value_parser = parse_since)]
    since: Timestamp,
    #[arg(long, value_enum, default_value = "text")]
    format: Format,
    /// Print JSON
    #[arg(long, conflicts_with = "format")]
    json: bool,
}

#[derive(Clone, Copy, ValueEnum)]
enum Format {
    Text,
    Markdown,
    Html,
}

pub(super) fn parse_since(text: &str) -> Result<Timestamp> {
    let now = Timestamp::now();
    let zone = TimeZone::system();
    let local = |when: civil::DateTime| zone.to_timestamp(when).ok();
    let last_time = || {
        let time = civil::Time::strptime("%H:%M", text).ok()?;
        let today = zone.to_datetime(now).date();
        let earlier_today = local(today.to_datetime(time)).filter(|at| *at <= now);
        earlier_today.or_else(|| local(today.yesterday().ok()?.to_datetime(time)))
    };
    let found = text.parse().ok().map(|Period(length)| now - length).or_else(last_time).or_else(|| text.parse().ok());
    let found = found.or_else(|| local(text.parse().ok()?));
    found.context("expected a time such as 12h, 22:00, 2026-03-01 or 2026-03-01T22:00")
}

pub fn print(options: &Options) -> Result<()> {
    let ledger = Ledger::open()?;
    crate::siblings::review(&ledger)?;
    let report = PeriodReport::read(&ledger, options.since)?;
    if options.json {
        return print::json(&report);
    }
    let (document, mut output) = (document(&report)?, BufWriter::new(stdout().lock()));
    match options.format {
        Format::Markdown => document.write_markdown(&mut output)?,
        Format::Html => document.write_html(&mut output)?,
        Format::Text => write_text(document, &mut output)?,
    }
    Ok(output.flush()?)
}

fn write_text(document: Document<'_>, output: &mut impl Write) -> Result<()> {
    write!(output, "{}", plain::aligned([[document.title], [document.summary]])?)?;
    for Section { title, columns, rows } in document.sections {
        writeln!(output, "\n{title}")?;
        let heading = columns.iter().map(|column| column.to_uppercase()).collect();
        let rows = [Ok(heading)].into_iter().chain(rows.map(|row| row.map(|row| shortened(&row))));
        let mut rows = rows.map(|row| Ok([vec![String::new()], row?].concat())).peekable();
        while rows.peek().is_some() {
            let together = rows.by_ref().take(MOST_ROWS_ALIGNED).collect::<Result<Vec<_>>>()?;
            write!(output, "{}", plain::aligned(together)?)?;
        }
    }
    Ok(())
}

/// A long last cell pushes no other cell aside, so it may be longer.
fn shortened(row: &[String]) -> Vec<String> {
    (1..)
        .zip(row)
        .map(|(place, cell)| excerpt(cell, if place == row.len() { LAST_CELL_WIDTH } else { CELL_WIDTH }))
        .collect()
}

fn short_list(items: impl ExactSizeIterator<Item = String>) -> String {
    let more = items.len().checked_sub(MAX_LISTED).filter(|more| *more > 0).map(|more| format!("and {more} more"));
    let all = items.take(MAX_LISTED).chain(more).collect::<Vec<_>>().join("; ");
    if all.is_empty() { "-".to_owned() } else { all }
}

fn delivered_row(run: EndedRun) -> Vec<String> {
    let commits = short_list(run.commits.iter().map(|commit| format!("{:.7} {}", commit.id, commit.subject)));
    vec![run.task, run.outcome.to_string(), or_dash(run.branch), or_dash(run.changes), or_dash(run.checkpoint), commits]
}

fn ending_row(run: EndedRun) -> Vec<String> {
    let doubts = (run.outcome.is_success() && !run.doubts.is_empty()).then(|| Doubt::summarize(&run.doubts));
    let why = doubts.or(run.finding).unwrap_or(run.cause.summary);
    let (branch, changes) = (or_dash(run.branch), or_dash(run.changes));
    vec![run.task, run.run.to_string(), run.outcome.to_string(), branch, changes, or_dash(run.checkpoint), why]
}

fn message_row(run: EndedRun) -> Option<Vec<String>> {
    Some(vec![run.task, run.run.to_string(), start_and_end(&run.last_message?, LAST_CELL_WIDTH)])
}

fn decision_row(incident: &IncidentReport) -> Vec<String> {
    vec![incident.id.clone(), or_dash(incident.task.as_ref()), incident.kind.to_string(), incident.summary.clone()]
}

fn backlog_row(group: &CauseGroup) -> Vec<String> {
    let tasks = short_list(group.tasks.iter().cloned());
    vec![group.runs.len().to_string(), group.cause.clone(), tasks, or_dash(group.fix.as_ref())]
}

fn swept_row(SweptRun { task, commands, .. }: SweptRun) -> Vec<String> {
    vec![task, commands.len().to_string(), short_list(commands.into_iter())]
}

fn task_row(task: TaskTotals) -> Vec<String> {
    let time = rounded(Duration::from_secs(task.seconds));
    vec![task.task, task.runs.to_string(), time, or_dash(task.tokens), money(&task.costs)]
}

fn section<'a, T: 'a, Row: Into<Option<Vec<String>>> + 'a>(
    title: &'static str,
    columns: &'static [&'static str],
    items: impl Iterator<Item = Result<T>> + 'a,
    row: fn(T) -> Row,
) -> Option<Section<'a>> {
    let rows: Rows<'a> = Box::new(items.filter_map(move |item| item.map(|item| row(item).into()).transpose()));
    let mut rows = rows.peekable();
    rows.peek().is_some().then_some(Section { title, columns, rows })
}

fn document(report: &PeriodReport) -> Result<Document<'_>> {
    let ended = report.delivered.items()?.chain(report.died.items()?).chain(report.other.items()?);
    let deliveries = &["Task", "Outcome", "Branch", "Changes", "Uncommitted", "Commits"];
    let endings = &["Task", "Run", "Outcome", "Branch", "Changes", "Saved in", "Why"];
    let (decisions, backlog) = (report.decisions.iter().map(Ok), report.backlog.iter().map(Ok));
    let sections = [
        section("Needs a decision", &["Incident", "Task", "Kind", "What"], decisions, decision_row),
        section("Delivered", deliveries, report.delivered.items()?, delivered_row),
        section("Died", endings, report.died.items()?, ending_row),
        section("Backlog, by cause", &["Runs", "Cause", "Tasks", "Fix"], backlog, backlog_row),
        section("Other endings", endings, report.other.items()?, ending_row),
        section("Last messages", &["Task", "Run", "Message"], ended, message_row),
        section("Swept", &["Task", "Processes", "Commands"], report.swept.items()?, swept_row),
        section("Time and money", &["Task", "Runs", "Time", "Tokens", "Cost"], report.tasks.items()?, task_row),
    ];
    let cost = if report.costs.is_empty() { String::new() } else { format!(" They cost {}.", money(&report.costs)) };
    let hints = if report.hints.given == 0 {
        String::new()
    } else {
        format!(" Where agents repeated themselves, {}.", report.hints)
    };
    let delivered = counted(report.delivered.len(), "run");
    let decisions = counted(report.decisions.len(), "decision");
    let died = report.died.len();
    Ok(Document {
        title: format!("loopwarden, {} to {}", plain::local_time(report.since), plain::local_time(report.until)),
        summary: format!(
            "{delivered} delivered, {died} died and {} live, with {decisions} to make.{cost}{hints}",
            report.live
        ),
        sections: sections.into_iter().flatten().collect(),
    })
}
