//! Proposes policy changes, each based on at least five similar runs.

use super::case::{Case, Fate, Reply};
use super::variant::{Change, STEPS, THRESHOLDS, Variant, threshold};
use super::{ENOUGH, Trial};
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
    pub replay: Option<Trial>,
    pub held_out: Option<Trial>,
}

/// Best first: fewer false stops, then advice, then sooner stops.
pub fn suggest(cases: &[Case], loaded: &Loaded) -> Vec<Candidate> {
    let [looser, stricter] =
        [loosen, tighten].map(|propose| THRESHOLDS.into_iter().filter_map(|key| propose(cases, loaded, key)).collect());
    let rank = |mut candidates: Vec<Candidate>| {
        candidates.sort_by_key(|candidate| std::cmp::Reverse(candidate.evidence.len()));
        candidates
    };
    [looser, advise(cases, loaded), stricter].into_iter().flat_map(rank).collect()
}

/// The training runs or the held-out runs. Every third run is held out.
fn part(cases: &[Case], is_held_out: bool) -> impl Iterator<Item = &Case> {
    cases.iter().enumerate().filter(move |(place, _)| (place % 3 == 2) == is_held_out).map(|(_, case)| case)
}

fn false_stops<'a>(cases: impl Iterator<Item = &'a Case>, loaded: &Loaded) -> Vec<&'a Case> {
    cases
        .filter(|case| {
            case.attempts
                .last()
                .is_some_and(|last| last.fate == Fate::Healthy && last.replay(&loaded.policy).is_flagged)
        })
        .collect()
}

/// Makes a candidate if the change does no worse on replay. `helps` says whether a run counts as evidence.
fn verified(
    cases: &[Case],
    loaded: &Loaded,
    change: Change,
    why: &str,
    helps: fn(&Trial) -> bool,
) -> Option<Candidate> {
    let changed = change.over(loaded).ok()?;
    let (replay, held_out) = (Trial::of(cases, loaded, &changed), Trial::of(part(cases, true), loaded, &changed));
    let evidence: Vec<_> = cases
        .iter()
        .filter(|case| helps(&Trial::of([*case], loaded, &changed)))
        .map(|case| case.report.id.clone())
        .collect();
    let is_sound = !evidence.is_empty() && replay.objection(false).or(held_out.objection(true)).is_none();
    let why = format!("{} {why}", counted(evidence.len(), "run"));
    is_sound.then(|| Candidate {
        variant: Variant::of(change, loaded),
        why,
        evidence,
        replay: Some(replay),
        held_out: Some(held_out),
    })
}

/// The smallest increase that avoids all the false stops that this threshold can, or all but one in a hundred.
fn loosen(cases: &[Case], loaded: &Loaded, key: &str) -> Option<Candidate> {
    let own = threshold(loaded, key)?;
    let rises: Vec<_> = if key == STEPS {
        (own + 1..own + 50).collect()
    } else {
        [3, 4, 6, 8, 12, 16, 32].map(|halves| own * halves / 2).into()
    };
    let rises: Vec<_> = rises
        .into_iter()
        .filter_map(|amount| Some((Change::to(key, amount), Change::to(key, amount).over(loaded).ok()?)))
        .collect();
    let (alarms, widest) = (false_stops(cases.iter(), loaded), &rises.last()?.1);
    (alarms.len() >= false_stops(alarms.iter().copied(), widest).len() + ENOUGH).then_some(())?;
    let (drawn, healthy) =
        (false_stops(part(cases, false), loaded), part(cases, false).filter(|case| case.has_succeeded()).count());
    let left = |policy: &Loaded| false_stops(drawn.iter().copied(), policy).len();
    let tolerated = left(widest).max(healthy / HEALTHY_RUNS_FOR_A_FALSE_STOP).min(drawn.len().checked_sub(1)?);
    let enough = rises.iter().position(|(_, policy)| left(policy) <= tolerated)?;
    // If that increase would miss a loop, a smaller increase may still pass.
    rises[..=enough].iter().rev().find_map(|(change, _)| {
        verified(cases, loaded, change.clone(), "that went on to succeed would no longer be stopped", |trial| {
            trial.candidate.false_stops < trial.current.false_stops
        })
    })
}

/// Lowers the threshold by half or a quarter, if no healthy run came within a quarter of the new value.
fn tighten(cases: &[Case], loaded: &Loaded, key: &str) -> Option<Candidate> {
    let own = threshold(loaded, key)?;
    let healthy = cases.iter().filter(|case| case.has_succeeded()).count();
    let (alarms, falls) = (false_stops(part(cases, false), loaded).len(), [own / 2, own * 3 / 4]);
    let has_margin = |amount: &u64| {
        Change::to(key, amount * 3 / 4)
            .over(loaded)
            .is_ok_and(|eager| false_stops(part(cases, false), &eager).len() == alarms)
    };
    let is_sooner = |Trial { current, candidate, .. }: &Trial| {
        candidate.loops_caught > current.loops_caught
            || candidate.seconds_to_catch < current.seconds_to_catch
            || candidate.wasted_steps < current.wasted_steps
    };
    let amount = falls.into_iter().filter(|_| healthy >= ENOUGH).find(has_margin)?;
    verified(cases, loaded, Change::to(key, amount), "that stalled would be caught sooner", is_sooner)
        .filter(|candidate| candidate.evidence.len() >= ENOUGH)
}

fn words(text: &str) -> BTreeSet<String> {
    text.split(|letter: char| !letter.is_alphanumeric())
        .filter(|word| !word.is_empty())
        .map(str::to_lowercase)
        .collect()
}

fn are_alike(one: &Reply, other: &Reply) -> bool {
    let (one, other) = (words(&one.text), words(&other.text));
    one.intersection(&other).count() * 2 >= one.union(&other).count()
}

/// Proposes the most typical of the replies that fixed a cause. A broad cause needs five similar replies.
fn advise(cases: &[Case], loaded: &Loaded) -> Vec<Candidate> {
    let mut groups = BTreeMap::<_, Vec<_>>::new();
    for (case, reply) in cases.iter().filter_map(|case| Some((case, case.reply.as_ref()?))) {
        for (is_broad, cause) in [false, true].into_iter().zip(&reply.causes) {
            groups.entry((is_broad, cause)).or_default().push((case, reply, case.was_cured(cases)));
        }
    }
    let mut known: Vec<_> = loaded.policy.advice.iter().map(|advice| advice.text.clone()).collect();
    let mut propose = |(is_broad, cause): (bool, &String), replies: Vec<(&Case, &Reply, bool)>| {
        let like = |typical: &Reply, wanted: bool| {
            replies.iter().filter(|(_, reply, is_cured)| *is_cured == wanted && are_alike(typical, reply)).count()
        };
        let cures = replies.iter().filter(|(.., is_cured)| *is_cured);
        let (_, typical, _) = cures.clone().max_by_key(|(_, reply, _)| like(reply, true))?;
        let evidence: Vec<_> = cures
            .filter(|(_, reply, _)| !is_broad || are_alike(typical, reply))
            .map(|(case, ..)| case.report.id.clone())
            .collect();
        let text = excerpt(&typical.text, 1000);
        let is_new =
            !known.contains(&text) && loaded.policy.advice.iter().all(|advice| advice.cause.as_ref() != Some(cause));
        (is_new && evidence.len() >= ENOUGH && like(typical, true) > 2 * like(typical, false)).then_some(())?;
        known.push(text.clone());
        let (change, about) = (Change::Advice { cause: cause.clone(), about: typical.about, text }, typical.about);
        change.over(loaded).ok()?;
        let why = format!("{} with the same {about} succeeded after a person's reply", counted(evidence.len(), "run"));
        Some(Candidate { variant: Variant::of(change, loaded), why, evidence, replay: None, held_out: None })
    };
    groups.into_iter().filter_map(|(cause, replies)| propose(cause, replies)).collect()
}
