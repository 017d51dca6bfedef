//! Adopts and rolls back variants of a policy, on the evidence of this host's own runs.

pub mod artifact;
pub mod remote;
pub mod store;

use crate::store::home::Home;
use crate::store::journal;
use crate::store::ledger::Ledger;
use anyhow::{Context, Result, anyhow, bail, ensure};
use artifact::Artifact;
use jiff::Timestamp;
use loopwarden_model::{AgentKind, Delivery, IncidentKind, RunReport, default_label};
use loopwarden_policies::evolution::{Change, Comparison, MIN_RUNS, PastRun, Variant};
use loopwarden_policies::{Loaded, Objective};
use std::path::Path;
use store::{Adoption, Rollback, Store};

const MAX_RUNS: usize = 500;
const MAX_JOURNAL_SIZE: u64 = 16 << 20;
/// The success rate that a variant must keep if the policy has no SLO.
const DEFAULT_OBJECTIVE: f64 = 0.8;

/// A preset's name, or a file's whole path.
pub fn identity(policy_name: &str, directory: &Path) -> String {
    let path = directory.join(policy_name);
    let path = policy_name.contains(['/', '.']).then(|| path.canonicalize().unwrap_or(path));
    path.map_or_else(|| policy_name.to_owned(), |path| path.display().to_string())
}

pub struct Evolution {
    pub loaded: Loaded,
    pub store: Store,
    identity: String,
    ledger: Ledger,
}

/// Field names here are public interface.
#[derive(serde::Serialize)]
pub struct Assessment {
    pub recommended: bool,
    /// The reasons for and against adopting.
    pub reasons: Vec<String>,
    pub replay: Option<Comparison>,
}

impl Evolution {
    pub fn new(loaded: Loaded) -> Result<Self> {
        let is_enabled = loaded.policy.evolution.enabled;
        ensure!(is_enabled, "evolution is off in this policy; set `enabled = true` under [evolution]");
        let home = Home::locate()?;
        let identity = identity(&loaded.name, &std::env::current_dir().unwrap_or_default());
        Ok(Self { store: Store::of(&home), ledger: Ledger::open_on_disk(&home)?, identity, loaded })
    }

    /// The policy's own ended runs, oldest first.
    fn runs(&self) -> Result<Vec<RunReport>> {
        let mut runs = self.ledger.runs_before(Timestamp::MAX, 4 * u32::try_from(MAX_RUNS)?)?;
        runs.retain(|run| {
            !run.is_live() && run.raises_incidents() && identity(&run.policy, &run.directory) == self.identity
        });
        Ok(runs.into_iter().take(MAX_RUNS).rev().collect())
    }

    pub fn past_runs(&self) -> Result<Vec<PastRun>> {
        let read = |run: RunReport| {
            let path = self.ledger.home.journal(&run.id);
            let mut records = Vec::new();
            path.metadata().ok().filter(|found| found.len() <= MAX_JOURNAL_SIZE)?;
            journal::read(&path, 0, |record| records.push(record)).ok()?;
            PastRun::read(records)
        };
        Ok(self.runs()?.into_iter().filter_map(read).collect())
    }

    pub fn history(&self) -> Result<Vec<Adoption>> {
        Ok(self.store.adoptions()?.into_iter().filter(|adoption| adoption.policy == self.identity).collect())
    }

    pub fn was_rolled_back(&self, change: &Change) -> Result<bool> {
        Ok(self.history()?.iter().any(|adoption| adoption.variant.change == *change && adoption.rollback.is_some()))
    }

    /// `None` for advice, which cannot be replayed.
    pub fn comparison(&self, change: &Change, past_runs: &[PastRun]) -> Result<Option<Comparison>> {
        let changed = change.apply_to(&self.loaded).map_err(|why| anyhow!(why))?;
        ensure!(changed.to_json() != self.loaded.to_json(), "it is in force already");
        Ok(matches!(change, Change::Threshold { .. }).then(|| Comparison::of(past_runs, &self.loaded, &changed)))
    }

    pub fn adopt(
        &self,
        variant: Variant,
        publisher: Option<String>,
        replay: Option<Comparison>,
        by: &str,
    ) -> Result<()> {
        if let Some(regression) = replay.and_then(|comparison| comparison.regression(false)) {
            bail!("{} does worse on this host's runs: {regression}", variant.id);
        }
        let variant = Variant { scope: self.loaded.scope.clone(), lineage: self.loaded.variants.clone(), ..variant };
        let policy = self.identity.clone();
        let at = Timestamp::now();
        let adoption = Adoption { variant, policy, publisher, replay, at, by: by.to_owned(), rollback: None };
        self.store.change(|adoptions| {
            let is_duplicate = |other: &Adoption| {
                other.rollback.is_none() && other.policy == adoption.policy && other.variant == adoption.variant
            };
            ensure!(!adoptions.iter().any(is_duplicate), "it is adopted already");
            adoptions.push(adoption);
            Ok(())
        })
    }

    /// With no id, rolls back the newest variant.
    pub fn roll_back(&self, id: Option<&str>, by: &str, why: &str) -> Result<Variant> {
        self.store.change(|adoptions| {
            let is_wanted = |adoption: &&mut Adoption| {
                adoption.policy == self.identity
                    && adoption.rollback.is_none()
                    && id.is_none_or(|id| adoption.variant.id.starts_with(id))
            };
            let none = "this policy has no such variant to roll back; `loopwarden policy history` lists them";
            let adoption = adoptions.iter_mut().rfind(is_wanted).context(none)?;
            adoption.rollback = Some(Rollback { at: Timestamp::now(), by: by.to_owned(), why: why.to_owned() });
            Ok(adoption.variant.clone())
        })
    }

    /// Rolls back the newest variant if its runs overspend their error budget and do worse than earlier runs.
    pub fn review(&self) -> Result<Option<String>> {
        let Some(id) = self.loaded.variants.last() else { return Ok(None) };
        let Some(adoption) = self.history()?.into_iter().rfind(|adoption| adoption.variant.id == *id) else {
            return Ok(None);
        };
        let runs = self.runs()?;
        let results = |is_wanted: &dyn Fn(&RunReport) -> bool| {
            runs.iter().filter(|run| is_wanted(run)).filter_map(RunReport::delivery).collect::<Vec<Delivery>>()
        };
        let before = results(&|run| run.started_at < adoption.at);
        let after = results(&|run| run.started_at >= adoption.at && run.variants.contains(id));
        let own = Some(self.loaded.policy.slo.0.clone()).filter(|objectives| !objectives.is_empty());
        let Some(why) = own.unwrap_or_else(|| vec![Objective::of_success(DEFAULT_OBJECTIVE)]).iter().find_map(|objective| {
            let ((earlier, earlier_bad), (all, bad)) = (objective.count(&before), objective.count(&after));
            let is_burning = all >= objective.min_runs && f64::from(all - bad) < objective.target * f64::from(all);
            (is_burning && bad * earlier.max(1) > earlier_bad * all).then(|| {
                format!("{bad} of its {all} runs were bad for the objective `{}`, against {earlier_bad} of {earlier} before", objective.name)
            })
        }) else {
            return Ok(None);
        };
        let change = self.roll_back(Some(id), "loopwarden", &why)?.change;
        let summary = format!("the variant {id} ({change}) was rolled back: {why}");
        let origin = runs.last().map(|run| &run.id);
        let group = (AgentKind::Custom, default_label());
        self.ledger.raise(&format!("variant {id}"), IncidentKind::Rollback, origin, group, &summary)?;
        Ok(Some(summary))
    }

    pub fn assess(&self, artifact: &Artifact, past_runs: &[PastRun]) -> Result<Assessment> {
        let variant = &artifact.body.variant;
        let mut reasons = Vec::new();
        let mut recommended = true;
        let mut weigh = |is_good: bool, good: &str, bad: &str| {
            recommended &= is_good;
            reasons.push(if is_good { good } else { bad }.to_owned());
        };
        let is_trusted = self.loaded.policy.evolution.allow.iter().any(|allowed| allowed.0 == artifact.body.publisher);
        weigh(is_trusted, "its publisher is trusted", "its publisher is not in evolution.allow");
        let is_same_scope = variant.scope == self.loaded.scope;
        weigh(is_same_scope, "it was learned under the same thresholds", "it was learned under other thresholds");
        weigh(!self.was_rolled_back(&variant.change)?, "it was never rolled back here", "it was rolled back here");
        let replay = self.comparison(&variant.change, past_runs);
        match &replay {
            Err(why) => weigh(false, "", &format!("{why:#}")),
            Ok(None) => weigh(true, "it is advice, which a person must read and approve", ""),
            Ok(Some(comparison)) if comparison.runs < MIN_RUNS => {
                weigh(false, "", &format!("there are only {} runs here to try it on", comparison.runs));
            }
            Ok(Some(comparison)) => {
                let before = comparison.current.false_stops;
                let after = comparison.candidate.false_stops;
                let regression = comparison.regression(false);
                let good = format!(
                    "on {} runs here it makes {after} false stops instead of {before}, and misses no loop",
                    comparison.runs
                );
                weigh(regression.is_none(), &good, &format!("on the runs here {}", regression.unwrap_or_default()));
            }
        }
        Ok(Assessment { recommended, reasons, replay: replay.ok().flatten() })
    }

    /// With `evolution.automatic`, adopts the first recommended threshold that improves the replay's score.
    pub fn adopt_automatically(&self, artifacts: &[Artifact], past_runs: &[PastRun]) -> Result<Option<String>> {
        for artifact in artifacts.iter().filter(|_| self.loaded.policy.evolution.automatic) {
            let Assessment { recommended: true, replay: Some(comparison), .. } = self.assess(artifact, past_runs)?
            else {
                continue;
            };
            if comparison.candidate != comparison.current {
                self.store.keep_import(artifact)?;
                let variant = artifact.variant();
                let done = format!("adopted {} automatically: {}", variant.id, variant.change);
                self.adopt(variant, Some(artifact.body.publisher.clone()), Some(comparison), "the automatic mode")?;
                return Ok(Some(done));
            }
        }
        Ok(None)
    }

    /// The remote's artifacts. Each refused artifact is passed to `refused` instead.
    pub fn published(&self, mut refused: impl FnMut(&str, &anyhow::Error)) -> Result<Vec<Artifact>> {
        let mut artifacts = Vec::new();
        for (name, bytes) in remote::Remote::of(self)?.files()? {
            match bytes.and_then(|bytes| Artifact::read(bytes, Some(&name), &self.loaded)) {
                Ok(artifact) => artifacts.push(artifact),
                Err(why) => refused(&name, &why),
            }
        }
        Ok(artifacts)
    }
}
