//! `report`: prints a summary of recent runs as text, Markdown, HTML or JSON.

use super::print;
use crate::store::ledger::Ledger;
use crate::views::document::{Document, Section};
use crate::views::period_report::{EndedRun, PeriodReport, SweptRun};
use crate::views::{money, plain};
use anyhow::{Context, Result};
use clap::{Args, ValueEnum};
use jiff::tz::TimeZone;
use jiff::{Timestamp, civil};
use loopwarden_model::text::{counted, excerpt, rounded, start_and_end};
use loopwarden_model::{Doubt, Outcome};
use loopwarden_policies::Period;
use std::time::Duration;

const MAX_LISTED: usize = 5;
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
    let mut report = PeriodReport::read(&ledger, options.since)?;
    // Nobody was left to count a lost run's changes.
    for lost in report.died.iter_mut().filter(|run| run.outcome == Outcome::Lost) {
        lost.changes = ledger.run(&lost.run)?.and_then(|run| crate::views::changes::count(&ledger.home, &run));
    }
    if options.json {
        return print::json(&report);
    }
    let document = document(&report);
    drop(report);
    match options.format {
        Format::Markdown => print::raw(document.markdown()),
        Format::Html => print::raw(document.html()),
        Format::Text => {
            print::table([[document.title], [document.summary]])?;
            document.sections.into_iter().try_for_each(|section| {
                print::table([[String::new()], [section.title.to_owned()]])?;
                let heading = section.columns.iter().map(|column| column.to_uppercase()).collect();
                let rows = section.rows.iter().map(|row| shortened(row));
                print::table([heading].into_iter().chain(rows).map(|row: Vec<_>| [vec![String::new()], row].concat()))
            })
        }
    }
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

fn document(report: &PeriodReport) -> Document {
    let or_dash = |text: &Option<String>| plain::or_dash(text.as_ref());
    let delivered = report.delivered.iter().map(|run| {
        let commits = short_list(run.commits.iter().map(|commit| format!("{:.7} {}", commit.id, commit.subject)));
        let changes = plain::or_dash(run.changes);
        vec![
            run.task.clone(),
            run.outcome.to_string(),
            or_dash(&run.branch),
            changes,
            or_dash(&run.checkpoint),
            commits,
        ]
    });
    let ending = |run: &EndedRun| {
        let doubts = (run.outcome.is_success() && !run.doubts.is_empty()).then(|| Doubt::summarize(&run.doubts));
        let why = doubts.or(run.finding.clone()).unwrap_or_else(|| run.cause.summary.clone());
        let (branch, changes) = (or_dash(&run.branch), plain::or_dash(run.changes));
        vec![
            run.task.clone(),
            run.run.to_string(),
            run.outcome.to_string(),
            branch,
            changes,
            or_dash(&run.checkpoint),
            why,
        ]
    };
    let decisions = report.decisions.iter().map(|incident| {
        vec![incident.id.clone(), or_dash(&incident.task), incident.kind.to_string(), incident.summary.clone()]
    });
    let backlog = report.backlog.iter().map(|group| {
        let tasks = short_list(group.tasks.iter().cloned());
        vec![group.runs.len().to_string(), group.cause.clone(), tasks, or_dash(&group.fix)]
    });
    let swept = report.swept.iter().map(|SweptRun { task, commands, .. }| {
        vec![task.clone(), commands.len().to_string(), short_list(commands.iter().cloned())]
    });
    let tasks = report.tasks.iter().map(|task| {
        let time = rounded(Duration::from_secs(task.seconds));
        vec![task.task.clone(), task.runs.to_string(), time, plain::or_dash(task.tokens), money(&task.costs)]
    });
    let ended = report.delivered.iter().chain(&report.died).chain(&report.other);
    let messages = ended.filter_map(|run| {
        Some(vec![run.task.clone(), run.run.to_string(), start_and_end(run.last_message.as_ref()?, LAST_CELL_WIDTH)])
    });
    let section = |title, columns, rows| Section { title, columns, rows };
    let endings = &["Task", "Run", "Outcome", "Branch", "Changes", "Saved in", "Why"];
    let mut sections = vec![
        section("Needs a decision", &["Incident", "Task", "Kind", "What"], decisions.collect()),
        section("Delivered", &["Task", "Outcome", "Branch", "Changes", "Uncommitted", "Commits"], delivered.collect()),
        section("Died", endings, report.died.iter().map(ending).collect()),
        section("Backlog, by cause", &["Runs", "Cause", "Tasks", "Fix"], backlog.collect()),
        section("Other endings", endings, report.other.iter().map(ending).collect()),
        section("Last messages", &["Task", "Run", "Message"], messages.collect()),
        section("Swept", &["Task", "Processes", "Commands"], swept.collect()),
        section("Time and money", &["Task", "Runs", "Time", "Tokens", "Cost"], tasks.collect()),
    ];
    sections.retain(|section| !section.rows.is_empty());
    let cost = if report.costs.is_empty() { String::new() } else { format!(" They cost {}.", money(&report.costs)) };
    let hints = if report.hints.given == 0 {
        String::new()
    } else {
        format!(" Where agents repeated themselves, {}.", report.hints)
    };
    let delivered = counted(report.delivered.len(), "run");
    let decisions = counted(report.decisions.len(), "decision");
    let died = report.died.len();
    Document {
        title: format!("loopwarden, {} to {}", plain::local_time(report.since), plain::local_time(report.until)),
        summary: format!(
            "{delivered} delivered, {died} died and {} live, with {decisions} to make.{cost}{hints}",
            report.live
        ),
        sections,
    }
}
