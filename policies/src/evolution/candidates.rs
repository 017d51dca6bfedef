//! Proposes policy changes, each based on at least five similar runs.

use super::past_run::{Attempt, AttemptResult, PastRun, Reply};
use super::variant::{Change, STEPS, THRESHOLDS, Variant, threshold};
use super::{Comparison, MIN_RUNS};
use crate::Loaded;
use loopwarden_model::RunId;
use loopwarden_model::text::{counted, excerpt};
use serde::Serialize;
use std::collections::{BTreeMap, BTreeSet};

/// One false stop is tolerated per this many healthy runs. Avoiding that one too would miss most loops.
const HEALTHY_RUNS_FOR_A_FALSE_STOP: usize = 100;

/// Field names here are public interface.
#[derive(Serialize)]
pub struct Candidate {
    #[serde(flatten)]
    pub variant: Variant,
    pub why: String,
    pub evidence: Vec<RunId>,
    /// The replay of all runs, and of the runs not used to choose the value. Advice has neither.
    pub replay: Option<Comparison>,
    pub held_out: Option<Comparison>,
}

/// Best first: fewer false stops, then advice, then sooner stops.
pub fn suggest(runs: &[PastRun], loaded: &Loaded) -> Vec<Candidate> {
    let [looser, stricter] =
        [loosen, tighten].map(|propose| THRESHOLDS.into_iter().filter_map(|key| propose(runs, loaded, key)).collect());
    let rank = |mut candidates: Vec<Candidate>| {
        candidates.sort_by_key(|candidate| std::cmp::Reverse(candidate.evidence.len()));
        candidates
    };
    [looser, advise(runs, loaded), stricter].into_iter().flat_map(rank).collect()
}

/// The training runs or the held-out runs. Every third run is held out.
fn split(runs: &[PastRun], is_held_out: bool) -> impl Iterator<Item = &PastRun> {
    runs.iter().enumerate().filter(move |(index, _)| (index % 3 == 2) == is_held_out).map(|(_, run)| run)
}

fn false_stops<'a>(runs: impl Iterator<Item = &'a PastRun>, loaded: &Loaded) -> Vec<&'a PastRun> {
    let is_false_stop = |last: &Attempt| last.end == AttemptResult::Healthy && last.replay(&loaded.policy).is_flagged;
    runs.filter(|run| run.attempts.last().is_some_and(is_false_stop)).collect()
}

/// Makes a candidate if the change does no worse on replay. `helps` says whether a run counts as evidence.
fn checked_candidate(
    runs: &[PastRun],
    loaded: &Loaded,
    change: Change,
    why: &str,
    helps: fn(&Comparison) -> bool,
) -> Option<Candidate> {
    let changed = change.apply_to(loaded).ok()?;
    let replay = Comparison::of(runs, loaded, &changed);
    let held_out = Comparison::of(split(runs, true), loaded, &changed);
    let helped = runs.iter().filter(|run| helps(&Comparison::of([*run], loaded, &changed)));
    let evidence: Vec<_> = helped.map(|run| run.report.id.clone()).collect();
    let is_sound = !evidence.is_empty() && replay.regression(false).or(held_out.regression(true)).is_none();
    let why = format!("{} {why}", counted(evidence.len(), "run"));
    let variant = Variant::of(change, loaded);
    is_sound.then_some(Candidate { variant, why, evidence, replay: Some(replay), held_out: Some(held_out) })
}

/// The smallest increase that avoids all the false stops that this threshold can, or all but one in a hundred.
fn loosen(runs: &[PastRun], loaded: &Loaded, key: &str) -> Option<Candidate> {
    let current = threshold(loaded, key)?;
    let rises: Vec<_> = if key == STEPS {
        (current + 1..current + 50).collect()
    } else {
        [3, 4, 6, 8, 12, 16, 32].map(|halves| current * halves / 2).into()
    };
    let changes = rises.into_iter().map(|amount| Change::threshold(key, amount));
    let rises: Vec<_> =
        changes.filter_map(|change| change.apply_to(loaded).ok().map(|policy| (change, policy))).collect();
    let false_alarms = false_stops(runs.iter(), loaded);
    let widest = &rises.last()?.1;
    if false_alarms.len() < false_stops(false_alarms.iter().copied(), widest).len() + MIN_RUNS {
        return None;
    }
    let training = false_stops(split(runs, false), loaded);
    let healthy = split(runs, false).filter(|run| run.has_succeeded()).count();
    let left = |policy: &Loaded| false_stops(training.iter().copied(), policy).len();
    let tolerated = left(widest).max(healthy / HEALTHY_RUNS_FOR_A_FALSE_STOP).min(training.len().checked_sub(1)?);
    let enough = rises.iter().position(|(_, policy)| left(policy) <= tolerated)?;
    let why = "that went on to succeed would no longer be stopped";
    let helps = |comparison: &Comparison| comparison.candidate.false_stops < comparison.current.false_stops;
    // If that increase would miss a loop, a smaller increase may still pass.
    rises[..=enough].iter().rev().find_map(|(change, _)| checked_candidate(runs, loaded, change.clone(), why, helps))
}

/// Lowers the threshold by half or a quarter, if no healthy run came within a quarter of the new value.
fn tighten(runs: &[PastRun], loaded: &Loaded, key: &str) -> Option<Candidate> {
    let current = threshold(loaded, key)?;
    let healthy = runs.iter().filter(|run| run.has_succeeded()).count();
    let false_alarms = false_stops(split(runs, false), loaded).len();
    let falls = [current / 2, current * 3 / 4];
    let has_margin = |amount: &u64| {
        let eager = Change::threshold(key, amount * 3 / 4).apply_to(loaded);
        eager.is_ok_and(|eager| false_stops(split(runs, false), &eager).len() == false_alarms)
    };
    let is_sooner = |Comparison { current, candidate, .. }: &Comparison| {
        candidate.loops_caught > current.loops_caught
            || candidate.seconds_to_catch < current.seconds_to_catch
            || candidate.wasted_steps < current.wasted_steps
    };
    let amount = falls.into_iter().filter(|_| healthy >= MIN_RUNS).find(has_margin)?;
    checked_candidate(runs, loaded, Change::threshold(key, amount), "that stalled would be caught sooner", is_sooner)
        .filter(|candidate| candidate.evidence.len() >= MIN_RUNS)
}

fn words(text: &str) -> BTreeSet<String> {
    let pieces = text.split(|letter: char| !letter.is_alphanumeric());
    pieces.filter(|word| !word.is_empty()).map(str::to_lowercase).collect()
}

fn are_alike(one: &Reply, other: &Reply) -> bool {
    let (one, other) = (words(&one.text), words(&other.text));
    one.intersection(&other).count() * 2 >= one.union(&other).count()
}

/// Proposes the most typical of the replies that fixed a cause. A broad cause needs five similar replies.
fn advise(runs: &[PastRun], loaded: &Loaded) -> Vec<Candidate> {
    let mut groups = BTreeMap::<_, Vec<_>>::new();
    for (run, reply) in runs.iter().filter_map(|run| Some((run, run.reply.as_ref()?))) {
        for (is_broad, cause) in [false, true].into_iter().zip(&reply.causes) {
            groups.entry((is_broad, cause)).or_default().push((run, reply, run.was_fixed_by_reply(runs)));
        }
    }
    let mut known: Vec<_> = loaded.policy.advice.iter().map(|advice| advice.text.clone()).collect();
    let mut propose = |(is_broad, cause): (bool, &String), replies: Vec<(&PastRun, &Reply, bool)>| {
        let like = |typical: &Reply, wanted: bool| {
            replies.iter().filter(|(_, reply, is_fixed)| *is_fixed == wanted && are_alike(typical, reply)).count()
        };
        let fixes = replies.iter().filter(|(.., is_fixed)| *is_fixed);
        let (_, typical, _) = fixes.clone().max_by_key(|(_, reply, _)| like(reply, true))?;
        let similar = fixes.filter(|(_, reply, _)| !is_broad || are_alike(typical, reply));
        let evidence: Vec<_> = similar.map(|(run, ..)| run.report.id.clone()).collect();
        let text = excerpt(&typical.text, 1000);
        let is_new =
            !known.contains(&text) && loaded.policy.advice.iter().all(|advice| advice.cause.as_ref() != Some(cause));
        if !is_new || evidence.len() < MIN_RUNS || like(typical, true) <= 2 * like(typical, false) {
            return None;
        }
        known.push(text.clone());
        let change = Change::Advice { cause: cause.clone(), about: typical.about, text };
        let about = typical.about;
        change.apply_to(loaded).ok()?;
        let why = format!("{} with the same {about} succeeded after a person's reply", counted(evidence.len(), "run"));
        Some(Candidate { variant: Variant::of(change, loaded), why, evidence, replay: None, held_out: None })
    };
    groups.into_iter().filter_map(|(cause, replies)| propose(cause, replies)).collect()
}
