//! Explains failures, from a refused system call if one was traced, and otherwise from what the run left behind.

pub mod access;
mod exhaustion;
mod file_info;
mod good_start;
mod holders;
mod inference;
mod launch_snapshot;
pub mod refusal;
mod relevance;
mod stated_reason;

pub use access::Need;
pub(crate) use file_info::quoted;
pub use good_start::GoodStart;
pub use refusal::FailedSyscall;

use crate::agents::{self, PROFILES};
use crate::isolation::{Panics, Probe};
use crate::processes::Entry;
use crate::watch::LastOutput;
use launch_snapshot::LaunchSnapshot;
use loopwarden_model::{
    AgentKind, Basis, CauseKind, Confidence, Ending, Finding, FindingKind, Observation, Outcome, ProviderErrorKind,
    Signal, Verdict,
};
use relevance::LastWords;
use std::collections::BTreeSet;
use std::ffi::OsString;
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

/// Limits for one run: findings reported, and refused calls examined.
const MAX_FINDINGS: usize = 100;
const MAX_EXAMINED: usize = 2000;
/// A step is read a moment after it was taken, so only a step this long after a finding shows that the agent survived it.
const STEP_LAG: Duration = Duration::from_secs(2);
/// An agent that shows no steps has survived a finding if it lives this long after it.
const SURVIVED_AFTER: Duration = Duration::from_secs(30);
/// Claude Code's state file grows to some megabytes.
const LARGEST_SETTINGS: u64 = 16 << 20;

/// Findings for the files that an agent CLI needs and cannot read.
pub fn preflight(kind: AgentKind, variable: &dyn Fn(&str) -> Option<OsString>) -> Vec<Finding> {
    let examine = |file: PathBuf| {
        let denial = access::find_denial(&file, Need::Read)?;
        let what = format!("{kind} cannot read {}", file.display());
        Some(denial.finding(Basis::Inferred, &what, true).with(Confidence::High))
    };
    files_of(kind, variable).into_iter().filter_map(examine).collect()
}

fn files_of(kind: AgentKind, variable: &dyn Fn(&str) -> Option<OsString>) -> Vec<PathBuf> {
    PROFILES
        .into_iter()
        .filter(|profile| profile.kind == kind)
        .flat_map(|profile| (profile.known_files)(variable))
        .collect()
}

/// A finding if the file ends in the middle of its JSON, as after a write that a full disk or a kill cut short.
fn truncated(file: &Path) -> Option<Finding> {
    let size = file.metadata().ok().filter(|found| found.is_file() && file.extension() == Some("json".as_ref()))?.len();
    let content = std::fs::read(Some(file).filter(|_| (1..LARGEST_SETTINGS).contains(&size))?).ok()?;
    serde_json::from_slice::<serde::de::IgnoredAny>(content.trim_ascii()).err().filter(serde_json::Error::is_eof)?;
    let name = quoted(file);
    let summary = format!("{} is truncated: its JSON breaks off after {size} bytes", file.display());
    let fix = format!("restore it from a backup, or `mv {name} {name}.old` and set the agent up again");
    Some(Finding::new(FindingKind::TruncatedFile, Basis::Inferred, summary).at(file).fixed_by(fix))
}

/// Gathers the findings of one run.
pub struct FailureAnalyzer {
    directory: PathBuf,
    program: OsString,
    /// Holds the [`LaunchSnapshot`] of the task's last good run.
    last_good_file: Option<PathBuf>,
    good_start: Option<GoodStart>,
    version: Option<String>,
    oom_kills: Option<u64>,
    known_files: Vec<PathBuf>,
    /// The known files of the agent CLIs that this run has had.
    settings_files: BTreeSet<PathBuf>,
    /// Reported only if the run fails.
    held_back: Vec<Finding>,
    /// The findings that stand, each with when it was made.
    reported: Vec<(Finding, Instant)>,
    /// The findings that explained the last attempt's end, and so say nothing of this one's.
    of_last_attempt: Vec<Finding>,
    /// When a step last succeeded, or a model call was answered.
    worked_at: Option<Instant>,
    /// The provider's last error, until the agent gets on with its work.
    api_error: Option<String>,
    examined: usize,
    panics: Panics,
}

impl FailureAnalyzer {
    pub fn new(
        directory: PathBuf,
        program: OsString,
        last_good_file: Option<PathBuf>,
        good_start: Option<GoodStart>,
    ) -> Self {
        let known_files =
            PROFILES.into_iter().flat_map(|profile| (profile.known_files)(&|name| std::env::var_os(name))).collect();

        Self {
            directory,
            program,
            last_good_file,
            good_start,
            version: None,
            oom_kills: exhaustion::oom_kills(),
            known_files,
            settings_files: BTreeSet::new(),
            held_back: Vec::new(),
            reported: Vec::new(),
            of_last_attempt: Vec::new(),
            worked_at: None,
            api_error: None,
            examined: 0,
            panics: Panics::default(),
        }
    }

    /// The examiner shares a thread with the probes, and a panic here must not end that thread.
    fn isolated(&mut self, examine: impl FnOnce(&mut Self) -> Vec<Observation>) -> Vec<Observation> {
        let panics = self.panics.clone();
        panics.catch(Probe::FORENSICS, || examine(self)).unwrap_or_else(|| panics.report(false, &[]))
    }

    fn report_new(&mut self, findings: impl IntoIterator<Item = Finding>) -> Vec<Observation> {
        let mut news = Vec::new();
        for finding in findings {
            let is_same = |(known, _): &(Finding, Instant)| {
                (known.kind, &known.path, known.basis) == (finding.kind, &finding.path, finding.basis)
            };
            // A server often just tries the next port.
            if finding.confidence == Confidence::Low || finding.kind == FindingKind::PortHeld {
                finding.rank_among(&mut self.held_back);
            } else if self.reported.len() < MAX_FINDINGS && !self.reported.iter().any(is_same) {
                self.reported.push((finding.clone(), Instant::now()));
                news.push(Observation::FindingMade(redacted(finding)));
            }
        }
        news
    }

    /// Checks the command's files at once, since a short-lived agent may end before it is found in the tree.
    pub fn begin(&mut self) -> Vec<Observation> {
        let kind = agents::kind_of(self.program.as_ref());
        self.settings_files.extend(files_of(kind, &|name| std::env::var_os(name)));
        self.isolated(|this| this.report_new(preflight(kind, &|name| std::env::var_os(name))))
    }

    pub fn examine(&mut self, refusal: &FailedSyscall) -> Vec<Observation> {
        self.examined += 1;
        if self.examined > MAX_EXAMINED {
            return Vec::new();
        }
        self.isolated(|this| this.report_new(refusal.explain(&this.known_files)))
    }

    /// Derives findings from the other probes' observations.
    pub fn follow(&mut self, observations: &[Observation]) -> Vec<Observation> {
        self.isolated(|this| {
            let findings: Vec<_> = observations.iter().flat_map(|observation| this.findings_in(observation)).collect();
            this.report_new(findings)
        })
    }

    fn findings_in(&mut self, observation: &Observation) -> Vec<Finding> {
        if let Observation::AgentFound { kind, process: Some(process), .. } = observation
            && let Some(agent) = Entry::find(*process)
        {
            self.settings_files.extend(files_of(*kind, &|name| agent.variable(name)));
            return preflight(*kind, &|name| agent.variable(name));
        }
        if let Observation::ApiFailed { error, .. } = observation {
            self.api_error = Some(error.clone());
        } else if let Observation::TokensUsed { call, .. } = observation
            && call.tokens.output_tokens > 0
        {
            (self.worked_at, self.api_error) = (Some(Instant::now()), None);
        } else if matches!(observation, Observation::StepTaken { step, .. } if !step.failed) {
            self.worked_at = Some(Instant::now());
        }
        if let Observation::ConversationFound { version, .. } = observation {
            self.version = self.version.take().or_else(|| version.clone());
        }
        let Observation::ApiFailed { error, trouble: provider_error, .. } = observation else { return Vec::new() };
        let is_lost = provider_error.is_some_and(|provider_error| provider_error.kind == ProviderErrorKind::LoginLost);
        let line = inference::line_about_login(error).or(is_lost.then_some(error));
        line.map(|line| inference::lost_login(line, Basis::Observed).with(Confidence::High)).into_iter().collect()
    }

    /// Why a failed attempt says that it ended: the provider's last error, or else a line of its output or screen.
    pub fn stated_reason(&mut self, verdict: &Verdict, output: &LastOutput, screen: &[String]) -> Option<String> {
        let api_error = self.api_error.take().filter(|_| verdict.cause.kind == CauseKind::Exited);
        let read = || match api_error {
            Some(error) => Some(stated_reason::quoted(&error)),
            None => stated_reason::in_output(&output.all, &output.errors).or_else(|| stated_reason::on_screen(screen)),
        };
        if verdict.outcome == Outcome::Failed { self.panics.catch(Probe::FORENSICS, read).flatten() } else { None }
    }

    /// Explains a failed attempt, or records a good one. `output` is the end of what it printed.
    pub fn conclude(&mut self, verdict: &Verdict, output: &str, reason: Option<&str>) -> Vec<Observation> {
        self.isolated(|this| {
            this.remember_start(verdict.outcome);
            let mut observations = Vec::new();
            let last_words = LastWords::new(reason, output);
            let mut findings = this.final_findings(verdict, output, &last_words);
            let ruled_out = this.rule_out(verdict, &last_words, &findings);
            if !ruled_out.is_empty() {
                observations
                    .push(Observation::FindingsRuledOut { findings: ruled_out.into_iter().map(redacted).collect() });
            }
            let is_explained =
                findings.iter().chain(&this.of_last_attempt).any(|other| other.confidence > Confidence::Low);
            findings.extend(crash(verdict, is_explained || reason.is_some() || !this.reported.is_empty()));
            this.of_last_attempt.extend(findings.iter().filter(|own| own.confidence == Confidence::Medium).cloned());
            observations.extend(findings.into_iter().map(|finding| Observation::FindingMade(redacted(finding))));
            observations
        })
    }

    /// After a failure or any finding, the program's next start is traced again.
    fn remember_start(&self, outcome: Outcome) {
        let Some(good_start) = &self.good_start else { return };
        if outcome == Outcome::Failed || !self.reported.is_empty() {
            good_start.forget();
        } else if self.worked_at.is_some() {
            good_start.record();
        }
    }

    /// Returns the findings of medium confidence, from this attempt or the last, that do not explain this end.
    fn rule_out(&mut self, verdict: &Verdict, last_words: &LastWords, inferred: &[Finding]) -> Vec<Finding> {
        let is_denial =
            |finding: &Finding| finding.kind == FindingKind::PermissionDenied && finding.confidence > Confidence::Low;
        let named: Vec<_> = inferred.iter().filter(|finding| is_denial(finding)).map(|finding| &finding.path).collect();
        let explains = |(finding, at): &(Finding, Instant)| {
            let was_survived =
                at.elapsed() > SURVIVED_AFTER || self.worked_at.is_some_and(|worked| worked > *at + STEP_LAG);
            let is_about_another_path = is_denial(finding) && !named.is_empty() && !named.contains(&&finding.path);
            verdict.outcome == Outcome::Failed && last_words.fit(finding, was_survived) && !is_about_another_path
        };
        let of_attempt = self.reported.extract_if(.., |(finding, _)| finding.confidence == Confidence::Medium);
        let (standing, ruled_out): (Vec<_>, Vec<_>) = of_attempt.partition(explains);
        let standing: Vec<_> = standing.into_iter().map(|(finding, _)| finding).collect();
        let has_recurred = |old: &Finding| standing.iter().any(|new| (new.kind, &new.path) == (old.kind, &old.path));
        self.of_last_attempt.retain(|old| !has_recurred(old));
        let earlier = std::mem::replace(&mut self.of_last_attempt, standing);
        earlier.into_iter().chain(ruled_out.into_iter().map(|(finding, _)| finding)).collect()
    }

    fn final_findings(&mut self, verdict: &Verdict, output: &str, last_words: &LastWords) -> Vec<Finding> {
        let snapshot = || LaunchSnapshot::of(&self.program, self.version.clone());
        match verdict.outcome {
            Outcome::Done | Outcome::Verified => {
                if let Some(file) = &self.last_good_file {
                    let _ = snapshot().store(file);
                }
                return Vec::new();
            }
            Outcome::Stopped | Outcome::HandedOver | Outcome::Lost => return Vec::new(),
            Outcome::Failed => {}
        }
        let mut findings = self.last_good_file.as_ref().map(|file| snapshot().changes_since(file)).unwrap_or_default();
        findings.append(&mut self.held_back);
        findings.reverse();
        findings.extend(self.settings_files.iter().filter_map(|file| truncated(file)));
        findings.extend(inference::examine(&self.directory, output));
        let was_killed = matches!(verdict.exit, Ending::Code(137)) || verdict.exit == Ending::Signal(Signal::KILL);
        findings.extend(exhaustion::oom_since(self.oom_kills).filter(|_| was_killed));
        let ranked = |finding| if last_words.fit(&finding, false) { finding } else { finding.with(Confidence::Low) };
        findings.into_iter().map(ranked).collect()
    }
}

/// `is_explained`: an abort often only follows from another finding, or from an error that the agent has stated.
fn crash(verdict: &Verdict, is_explained: bool) -> Option<Finding> {
    let Ending::Signal(signal) = &verdict.exit else { return None };
    let crash = Finding::new(FindingKind::FatalSignal, Basis::Observed, format!("the agent crashed with {signal}"))
        .fixed_by("try another version of the agent; `ulimit -c unlimited` keeps a core dump for a bug report");
    signal.is_crash().then(|| crash.with(if is_explained { Confidence::Low } else { Confidence::Medium }))
}

pub fn redacted(finding: Finding) -> Finding {
    let clean = |text: String| crate::redact::text(&text);
    Finding { summary: clean(finding.summary), path: finding.path.map(clean), fix: finding.fix.map(clean), ..finding }
}
