//! `policy analyze`, `suggest`, `adopt`, `rollback` and `history`, and `advice`.

use super::policy::PolicyArgs;
use super::{print, run};
use crate::evolution::Evolution;
use crate::evolution::artifact::Artifact;
use crate::os::stderr::print_message;
use crate::store::home::Home;
use crate::store::recorder::Recorder;
use crate::store::secrets;
use crate::views::plain;
use anyhow::{Context, Result, bail};
use clap::Subcommand;
use loopwarden_model::text::{counted, rounded};
use loopwarden_policies::evolution::{self, Change, Comparison, MIN_RUNS, PastRun, RunClass, Score};
use serde_json::json;
use std::collections::BTreeMap;
use std::time::Duration;

const REPLAY_CAVEAT: &str =
    "A replay cannot know what would have followed a different decision, and cannot test advice.";

const SUGGEST_DETAILS: &str = "\
The history is the newest 500 ended runs of the same preset or file, without journals over 16 MiB. Five like runs \
are enough for a suggestion. If a run was stopped in error, `approve` its incident, and it counts as healthy.

stall.steps may go from 3 to 50, and a patience from a quarter of its value to 4 h, never to or from \"off\". A rise \
is the smallest that leaves at most one false stop in 100 healthy runs. A fall, by a half or a quarter, needs no \
healthy run to have come near it. Either must do no worse on replay, on all runs and on a third that was held out.

Advice is the most typical of the replies that cured one cause, in up to 1,000 characters. Replay cannot judge it, \
so see `policy history`.";

#[derive(Subcommand)]
pub enum Command {
    /// Classify the policy's past runs, and group them by cause
    Analyze(PolicyArgs),
    /// Propose small changes, each with its evidence and its replay
    #[command(after_long_help = SUGGEST_DETAILS)]
    Suggest(PolicyArgs),
    /// Apply a suggested or imported change on top of the policy, without editing its file
    Adopt {
        id: String,
        /// Confirm that you have read this imported advice, and want your agents to get it
        #[arg(long)]
        approve: bool,
        #[command(flatten)]
        args: PolicyArgs,
    },
    /// Undo an adopted change
    Rollback {
        /// The change's id [default: the newest]
        id: Option<String>,
        #[command(flatten)]
        args: PolicyArgs,
    },
    /// List the adopted and rolled-back changes, with the results of their runs
    History(PolicyArgs),
}

impl PolicyArgs {
    pub fn evolution(&self) -> Result<Evolution> {
        Evolution::new(self.policy.load_reviewed(&loopwarden_policies::Request::default())?)
    }
}

pub fn execute(command: &Command) -> Result<()> {
    match command {
        Command::Analyze(args) => analyze(&args.evolution()?.past_runs()?, args.json),
        Command::Suggest(args) => suggest(&args.evolution()?, args.json),
        Command::Adopt { id, approve, args } => adopt(&args.evolution()?, id, *approve, args.json),
        Command::Rollback { id, args } => {
            let variant = args.evolution()?.roll_back(id.as_deref(), &super::user(), "by hand")?;
            print::json_or_line(args.json, &variant, format!("rolled back {}: {}", variant.id, variant.change))
        }
        Command::History(args) => history(&args.evolution()?, args.json),
    }
}

fn analyze(past_runs: &[PastRun], as_json: bool) -> Result<()> {
    let mut groups = BTreeMap::<_, Vec<_>>::new();
    for (past_run, class) in past_runs.iter().filter_map(|past_run| Some((past_run, past_run.class(past_runs)?))) {
        let cause = match past_run.report.incidents.first() {
            Some(incident) if past_run.has_succeeded() && class != RunClass::HardFailure => incident.kind.to_string(),
            _ => crate::views::period_report::root_cause(&past_run.report),
        };
        groups.entry((class, cause)).or_default().push(&past_run.report.id);
    }
    let troubled = groups.values().flatten().count();
    let groups = groups.into_iter();
    if as_json {
        let groups = groups.map(|((class, cause), runs)| json!({ "class": class, "cause": cause, "runs": runs }));
        return print::json(&json!({ "runs": past_runs.len(), "groups": groups.collect::<Vec<_>>() }));
    }
    print::line(format!("{} of this policy, {troubled} with trouble", counted(past_runs.len(), "run")))?;
    print::table(
        groups.map(|((class, cause), runs)| [format!("  {}", runs.len()), class.to_string().replace('_', " "), cause]),
    )
}

/// Prints the scores of the current policy and of the candidate, for each set of runs.
pub fn print_comparisons(comparisons: &[(&str, Comparison)]) -> Result<()> {
    let column = |score: Score, comparison: &Comparison| {
        let unknown =
            if score.loops_unknown > 0 { format!(", {} unknown", score.loops_unknown) } else { String::new() };
        [
            format!("{} of {}", score.false_stops, comparison.healthy),
            format!("{} of {}{unknown}", score.loops_caught, comparison.loops),
            plain::or_dash(score.seconds_to_catch.map(|seconds| rounded(Duration::from_secs_f64(seconds)))),
            format!("{}, {}", counted(score.wasted_steps, "step"), counted(score.wasted_tokens, "token")),
        ]
    };
    let rows = comparisons.iter().flat_map(|(name, comparison)| {
        [
            (format!("  {} {name}", comparison.runs), "in force", comparison.current),
            (String::new(), "candidate", comparison.candidate),
        ]
        .map(|(runs, policy, score)| [vec![runs, policy.to_owned()], column(score, comparison).into()].concat())
    });
    let heading = ["", "", "FALSE STOPS", "LOOPS CAUGHT", "TIME TO CATCH", "WASTED"].map(str::to_owned).into();
    print::table([heading].into_iter().chain(rows).filter(|_| !comparisons.is_empty()))
}

fn suggest(evolution: &Evolution, as_json: bool) -> Result<()> {
    let past_runs = evolution.past_runs()?;
    let mut candidates = evolution::suggest(&past_runs, &evolution.loaded);
    candidates.retain(|candidate| !evolution.was_rolled_back(&candidate.variant.change).unwrap_or_default());
    let name = &evolution.loaded.name;
    let runs = counted(past_runs.len(), "run");
    let verdict = if past_runs.len() < MIN_RUNS {
        format!("too little history: {name} has {runs} that ended, and needs {MIN_RUNS}")
    } else if candidates.is_empty() {
        format!(
            "nothing to suggest from {runs}: a suggestion needs {MIN_RUNS} with the same problem, and a change that does no worse"
        )
    } else {
        format!("`loopwarden policy adopt ID` adopts one. {REPLAY_CAVEAT}")
    };
    if as_json {
        if candidates.is_empty() {
            print_message(verdict);
        }
        return print::json(&candidates);
    }
    for candidate in &candidates {
        print::line(format!("{}  {}", candidate.variant.id, candidate.variant.change))?;
        print::line(format!("  {}", candidate.why))?;
        let comparisons = [("runs", candidate.replay), ("held out", candidate.held_out)];
        let comparisons = comparisons.into_iter().filter_map(|(name, comparison)| Some((name, comparison?)));
        print_comparisons(&comparisons.collect::<Vec<_>>())?;
        print::line("")?;
    }
    print::line(verdict)
}

fn adopt(evolution: &Evolution, id: &str, is_approved: bool, as_json: bool) -> Result<()> {
    let past_runs = evolution.past_runs()?;
    let learned = evolution::suggest(&past_runs, &evolution.loaded).into_iter().map(|candidate| candidate.variant);
    let earlier = evolution.history()?.into_iter().filter(|adoption| adoption.publisher.is_none());
    let earlier = earlier.map(|adoption| adoption.variant);
    let (variant, publisher) = if let Some(variant) = learned.chain(earlier).find(|variant| variant.id == id) {
        (variant, None)
    } else {
        let imported = super::policy_publishing::find_by_prefix(evolution.store.imports(), id)?;
        let (name, bytes) = imported.with_context(|| {
            format!("{id} is neither suggested nor imported; see `loopwarden policy suggest` and `policy import`")
        })?;
        let artifact =
            Artifact::read(bytes, Some(&name), &evolution.loaded).with_context(|| format!("{id} is refused"))?;
        (artifact.variant(), Some(artifact.body.publisher))
    };
    if publisher.is_some() && matches!(variant.change, Change::Advice { .. }) && !is_approved {
        bail!("your agents would be given this {}. Read it, and add --approve to adopt it", variant.change);
    }
    let comparison = evolution.comparison(&variant.change, &past_runs)?;
    if !as_json {
        print_comparisons(comparison.map(|comparison| ("runs", comparison)).as_slice())?;
    }
    evolution.adopt(variant.clone(), publisher, comparison, &super::user())?;
    let line = format!("adopted {}: {}; `loopwarden policy rollback` undoes it", variant.id, variant.change);
    print::json_or_line(as_json, &json!({ "variant": variant, "replay": comparison }), line)
}

fn history(evolution: &Evolution, as_json: bool) -> Result<()> {
    let past_runs = evolution.past_runs()?;
    let mut rows = Vec::new();
    let mut entries = Vec::new();
    for adoption in evolution.history()? {
        let variant = &adoption.variant;
        let mut entry = json!(adoption);
        let used_variant = |past_run: &&PastRun| {
            let was_told =
                if let Change::Advice { text, .. } = &variant.change { past_run.was_told(text) } else { true };
            past_run.report.variants.contains(&variant.id) && past_run.report.started_at > adoption.at && was_told
        };
        let runs = past_runs.iter().filter(used_variant).count();
        let succeeded = past_runs.iter().filter(used_variant).filter(|past_run| past_run.has_succeeded()).count();
        let (state, why) = match &adoption.rollback {
            Some(rollback) => ("rolled_back", format!(": {}", rollback.why)),
            None if evolution.loaded.variants.contains(&variant.id) => ("in_force", String::new()),
            None => ("suspended", ": the policy's own thresholds have changed, or its publisher is denied".to_owned()),
        };
        entry["state"] = state.into();
        entry["runs"] = runs.into();
        entry["succeeded"] = succeeded.into();
        entries.push(entry);
        let results = format!("{succeeded} of {} succeeded", counted(runs, "run"));
        let state = state.replace('_', " ") + &why;
        rows.push([variant.id.clone(), plain::local_time(adoption.at), variant.change.to_string(), results, state]);
    }
    if as_json {
        return print::json(&entries);
    }
    print::table_or("nothing has been adopted", rows)
}

/// Inside a run, prints that run's advice unless a policy is named.
pub fn advice(args: &PolicyArgs) -> Result<()> {
    let home = Home::locate().ok().filter(|_| !args.policy.is_explicit());
    let parent = home.and_then(|home| Some((run::live_parent(&home, &secrets::variable)?, home)));
    let policy =
        parent.map_or_else(|| Ok(args.policy.load_here()?.policy), |(run, home)| Recorder::policy_of(&home, &run))?;
    if args.json {
        return print::json(&policy.advice);
    }
    print::line(if policy.advice.is_empty() { "There is no advice." } else { "# What has fixed failures before" })?;
    policy.advice.iter().try_for_each(|advice| {
        let about = advice.about.map_or("failure".to_owned(), |kind| kind.to_string());
        print::line(format!("- On any {about}: {}", advice.text))
    })
}
