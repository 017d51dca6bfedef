//! Explains failures, from a refused system call if one was traced, and otherwise from what the run left behind.

pub mod access;
mod exhaustion;
mod file_info;
mod holders;
mod inference;
mod launch_snapshot;
pub mod refusal;

pub use access::Need;
pub use refusal::FailedSyscall;

use crate::agents::{self, PROFILES};
use crate::isolation::{Panics, Probe};
use crate::processes::Entry;
use launch_snapshot::LaunchSnapshot;
use loopwarden_model::{
    AgentKind, Basis, Confidence, Ending, Finding, FindingKind, Observation, Outcome, ProviderErrorKind, Signal,
    Verdict,
};
use std::ffi::OsString;
use std::path::PathBuf;

/// Limits for one run: findings reported, and refused calls examined.
const MAX_FINDINGS: usize = 100;
const MAX_EXAMINED: usize = 2000;

/// Findings for the files that an agent CLI needs and cannot read.
pub fn preflight(kind: AgentKind, variable: &dyn Fn(&str) -> Option<OsString>) -> Vec<Finding> {
    let files =
        PROFILES.into_iter().filter(|profile| profile.kind == kind).flat_map(|profile| (profile.known_files)(variable));
    let examine = |file: PathBuf| {
        let denial = access::find_denial(&file, Need::Read)?;
        let what = format!("{kind} cannot read {}", file.display());
        Some(denial.finding(Basis::Inferred, &what, true).with(Confidence::High))
    };
    files.filter_map(examine).collect()
}

/// Gathers the findings of one run.
pub struct FailureAnalyzer {
    directory: PathBuf,
    program: OsString,
    /// Holds the [`LaunchSnapshot`] of the task's last good run.
    last_good_file: Option<PathBuf>,
    version: Option<String>,
    oom_kills: Option<u64>,
    known_files: Vec<PathBuf>,
    /// Reported only if the run fails.
    held_back: Vec<Finding>,
    reported: Vec<Finding>,
    examined: usize,
    panics: Panics,
}

impl FailureAnalyzer {
    pub fn new(directory: PathBuf, program: OsString, last_good_file: Option<PathBuf>) -> Self {
        let known_files =
            PROFILES.into_iter().flat_map(|profile| (profile.known_files)(&|name| std::env::var_os(name))).collect();

        Self {
            directory,
            program,
            last_good_file,
            version: None,
            oom_kills: exhaustion::oom_kills(),
            known_files,
            held_back: Vec::new(),
            reported: Vec::new(),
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
            let is_same = |known: &Finding| {
                (known.kind, &known.path, known.basis) == (finding.kind, &finding.path, finding.basis)
            };
            // A server often just tries the next port.
            if finding.confidence == Confidence::Low || finding.kind == FindingKind::PortHeld {
                finding.rank_among(&mut self.held_back);
            } else if self.reported.len() < MAX_FINDINGS && !self.reported.iter().any(is_same) {
                self.reported.push(finding.clone());
                news.push(Observation::FindingMade(redacted(finding)));
            }
        }
        news
    }

    /// Checks the command's files at once, since a short-lived agent may end before it is found in the tree.
    pub fn begin(&mut self) -> Vec<Observation> {
        let kind = agents::kind_of(self.program.as_ref());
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
            return preflight(*kind, &|name| agent.variable(name));
        }
        if let Observation::ConversationFound { version, .. } = observation {
            self.version = self.version.take().or_else(|| version.clone());
        }
        let Observation::ApiFailed { error, trouble: provider_error, .. } = observation else { return Vec::new() };
        let is_lost = provider_error.is_some_and(|provider_error| provider_error.kind == ProviderErrorKind::LoginLost);
        let line = inference::line_about_login(error).or(is_lost.then_some(error));
        line.map(|line| inference::lost_login(line, Basis::Observed).with(Confidence::High)).into_iter().collect()
    }

    /// Explains a failed run, or records a good one. `output` is the end of what the run printed.
    pub fn conclude(&mut self, verdict: &Verdict, output: &str) -> Vec<Observation> {
        self.isolated(|this| this.final_findings(verdict, output))
    }

    fn final_findings(&mut self, verdict: &Verdict, output: &str) -> Vec<Observation> {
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
        findings.extend(inference::examine(&self.directory, output));
        let was_killed = matches!(verdict.exit, Ending::Code(137)) || verdict.exit == Ending::Signal(Signal::KILL);
        findings.extend(exhaustion::oom_since(self.oom_kills).filter(|_| was_killed));
        if let Ending::Signal(signal) = &verdict.exit
            && signal.is_crash()
        {
            let crash =
                Finding::new(FindingKind::FatalSignal, Basis::Observed, format!("the agent crashed with {signal}"));
            // An abort often only follows from another finding.
            let is_explained = findings.iter().chain(&self.reported).any(|other| other.confidence > Confidence::Low);
            let fix = "try another version of the agent; `ulimit -c unlimited` keeps a core dump for a bug report";
            findings.push(crash.fixed_by(fix).with(if is_explained { Confidence::Low } else { Confidence::Medium }));
        }
        findings.into_iter().map(|finding| Observation::FindingMade(redacted(finding))).collect()
    }
}

pub fn redacted(finding: Finding) -> Finding {
    let clean = |text: String| crate::redact::text(&text);
    Finding { summary: clean(finding.summary), path: finding.path.map(clean), fix: finding.fix.map(clean), ..finding }
}
