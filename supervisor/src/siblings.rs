//! Checks across runs: duplicate work, many deaths in one group, and an orchestrator's sessions with no supervised agent.

use crate::store::ledger::{self, Ledger};
use crate::store::recorder::Recorder;
use anyhow::Result;
use jiff::Timestamp;
use loopwarden_model::{CauseKind, IncidentKind, Outcome, RunReport, default_label};
use loopwarden_policies::SiblingSettings;
use loopwarden_policies::duplicate_work::Assignment;
use loopwarden_probes::orchestrator::{self, SessionState};
use loopwarden_probes::overlap;
use std::collections::BTreeMap;
use std::time::{Duration, Instant};

const KINDS: [IncidentKind; 4] =
    [IncidentKind::Duplicate, IncidentKind::GroupLoss, IncidentKind::Ghost, IncidentKind::Bypassed];
/// Runs that ended this long ago still count as part of their group, and show that an orchestrator is in use.
const RECENT: Duration = Duration::from_hours(12);
/// The daemon reviews runs all the time, and its memory must not grow with the history.
const MAX_ENDED_RUNS: u32 = 500;
/// Deaths this close together are one loss.
const LOSS_WINDOW: Duration = Duration::from_mins(10);
const GIT_TIMEOUT: Duration = Duration::from_secs(10);

struct Concern<'a> {
    topic: String,
    kind: IncidentKind,
    /// The run whose notifiers are told.
    origin: &'a RunReport,
    summary: String,
}

/// Opens an incident for each concern, and resolves those that have passed.
pub fn review(ledger: &Ledger) -> Result<()> {
    review_runs(ledger, true)
}

/// Like [`review`], without the slow search for worktrees that change the same lines.
pub fn review_quickly(ledger: &Ledger) -> Result<()> {
    review_runs(ledger, false)
}

fn review_runs(ledger: &Ledger, compares_worktrees: bool) -> Result<()> {
    let mut runs = ledger.runs_since(Timestamp::now() - RECENT, MAX_ENDED_RUNS)?;
    runs.retain(|run| !run.is_inner());
    let settings = |run: &RunReport| Recorder::policy_of(&ledger.home, &run.id).ok().map(|policy| policy.siblings);
    let mut concerns = duplicates(&runs, compares_worktrees);
    concerns.retain(|concern| settings(concern.origin).is_some_and(|settings| settings.duplicates));
    concerns.extend(group_losses(&runs, &settings));
    let orchestrated = runs.iter().find(|run| run.session.is_some());
    let orchestrated = orchestrated.filter(|run| settings(run).is_some_and(|settings| settings.sessions));
    let of_sessions = orchestrated.map(session_concerns);
    // Incidents stay as they are if the orchestrator does not answer, or the worktrees were not compared.
    let is_unknown = |kind| match kind {
        IncidentKind::Ghost | IncidentKind::Bypassed => matches!(of_sessions, Some(None)),
        IncidentKind::Duplicate => !compares_worktrees,
        _ => false,
    };
    let judged: Vec<_> = KINDS.into_iter().filter(|kind| !is_unknown(*kind)).collect();
    concerns.extend(of_sessions.flatten().unwrap_or_default());
    for Concern { topic, kind, origin, summary } in &concerns {
        ledger.raise(topic, *kind, Some(&origin.id), (origin.agent, origin.label.clone()), summary)?;
    }
    for kind in judged {
        let mut passed = ledger.unresolved_topics(kind)?;
        passed.retain(|topic| concerns.iter().all(|concern| concern.topic != *topic));
        passed.iter().try_for_each(|topic| ledger.clear(topic))?;
    }
    Ok(())
}

fn duplicates(runs: &[RunReport], compares_worktrees: bool) -> Vec<Concern<'_>> {
    let mut projects = BTreeMap::<_, Vec<_>>::new();
    for run in runs.iter().filter(|run| run.is_live()) {
        projects.entry(ledger::project(run)).or_default().push(run);
    }
    let mut concerns = Vec::new();
    for mut runs in projects.into_values().filter(|runs| runs.len() > 1) {
        // Oldest first. Each run is paired with one earlier run, so ten similar runs give nine concerns and not 45.
        runs.reverse();
        let assignments: Vec<_> = runs.iter().map(|run| Assignment::of(run)).collect();
        let worktrees = runs.iter().map(|run| Some(&*run.repository.as_ref()?.worktree));
        let mut worktrees: Vec<_> = worktrees.enumerate().filter_map(|(place, path)| Some((path?, place))).collect();
        worktrees.sort();
        worktrees.dedup_by_key(|(path, _)| *path);
        let paths: Vec<_> = worktrees.iter().map(|(path, _)| *path).collect();
        let must_compare = compares_worktrees && paths.len() > 1;
        let overlaps = if must_compare { overlap::find(&paths, Instant::now() + GIT_TIMEOUT) } else { Vec::new() };
        let overlap_of = |pair: [usize; 2]| {
            let is_theirs = |(one, other, _): &&(usize, usize, String)| {
                pair.contains(&worktrees[*one].1) && pair.contains(&worktrees[*other].1)
            };
            overlaps.iter().find(is_theirs).map(|(.., place)| format!("both change {place}"))
        };
        for (later, origin) in runs.iter().enumerate() {
            let alike = |earlier: usize| Some((runs[earlier], assignments[earlier].shared_with(&assignments[later])?));
            let overlapping = |earlier: usize| Some((runs[earlier], overlap_of([earlier, later])?));
            // The same assignment goes first, so that a quick review and a full one choose the same pair.
            let paired = (0..later).find_map(alike).or_else(|| (0..later).find_map(overlapping));
            concerns.extend(paired.map(|(first, how)| Concern {
                topic: format!("duplicate {} {}", first.id, origin.id),
                kind: IncidentKind::Duplicate,
                origin,
                summary: format!("{} ({}) and {} ({}) {how}", first.task, first.id, origin.task, origin.id),
            }));
        }
    }
    concerns
}

fn group_losses<'a>(
    runs: &'a [RunReport],
    settings: &dyn Fn(&RunReport) -> Option<SiblingSettings>,
) -> Vec<Concern<'a>> {
    let has_died = |run: &&RunReport| {
        let is_killed =
            run.cause.as_ref().is_some_and(|cause| matches!(cause.kind, CauseKind::Crashed | CauseKind::Signalled));
        run.outcome == Some(Outcome::Lost) || is_killed && run.delivery().is_some()
    };
    let mut dead = BTreeMap::<_, Vec<_>>::new();
    for run in runs.iter().filter(has_died).filter(|run| run.label != default_label()) {
        dead.entry(&run.label).or_default().push(run);
    }
    let judge = |(label, dead): (&String, Vec<&'a RunReport>)| {
        let origin = *dead.iter().max_by_key(|run| run.ended_at)?;
        let (last, since) = (origin.ended_at?, origin.ended_at? - LOSS_WINDOW);
        let was_there = |run: &&RunReport| {
            run.label == *label && run.started_at <= last && run.ended_at.is_none_or(|end| end >= since)
        };
        let count =
            |runs: &mut dyn Iterator<Item = &RunReport>| runs.filter(was_there).fold(0, |count: u32, _| count + 1);
        let (lost, all) = (count(&mut dead.into_iter()), count(&mut runs.iter()));
        let is_enough = lost > 1 && f64::from(lost) >= settings(origin)?.lost.0?.0 * f64::from(all);
        let summary =
            format!("{lost} of the {all} runs labelled {label} were killed, crashed or lost within 10 minutes");
        is_enough.then(|| Concern { topic: format!("loss {label}"), kind: IncidentKind::GroupLoss, origin, summary })
    };
    dead.into_iter().filter_map(judge).collect()
}

fn session_concerns(origin: &RunReport) -> Option<Vec<Concern<'_>>> {
    let listed = orchestrator::list(&std::env::home_dir()?, crate::http::get_body).ok()?;
    let concern = |listed: orchestrator::Listed| {
        let (kind, what) = match listed.state {
            SessionState::Ghost => (IncidentKind::Ghost, "has no live agent"),
            SessionState::Bypassed => {
                (IncidentKind::Bypassed, "has an agent that bypassed the shim, and is not supervised")
            }
            SessionState::Supervised | SessionState::Starting => return None,
        };
        let summary = format!("Agent Orchestrator's session {} {what}", listed.session);
        Some(Concern { topic: format!("{kind} {}", listed.session), kind, origin, summary })
    };
    Some(listed.into_iter().filter_map(concern).collect())
}
