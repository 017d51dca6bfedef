//! Applies `[scope]` and `[risk]` to the files that a run changed and the commands that it ran.

use super::Engine;
use super::escalation::Failure;
use super::phase::{Attempt, Phase};
use crate::{Autonomy, Policy};
use loopwarden_model::{Action, Cause, CauseKind, ChangedFile, IncidentKind, Mode, StoredPath};
use std::collections::{BTreeMap, BTreeSet};
use std::path::PathBuf;

const BREACHES_NAMED: usize = 5;

/// A breach is one broken rule, kept as the sentence that describes it.
#[derive(Default)]
pub struct Scope {
    files: BTreeMap<PathBuf, String>,
    commands: BTreeSet<String>,
    /// Changes that cannot be read are not assumed to be in scope.
    pub unreadable: Option<String>,
    approved: BTreeSet<String>,
    /// Breaches that a person replied to. The agent has until the end of its attempt to undo them.
    pub tolerated: BTreeSet<String>,
}

impl Scope {
    fn breaches(&self) -> impl Iterator<Item = &String> {
        self.commands.iter().chain(&self.unreadable).chain(self.files.values())
    }

    pub fn allow_current_breaches(&mut self, is_for_good: bool) {
        let current: Vec<_> = self.breaches().cloned().collect();
        if is_for_good { &mut self.approved } else { &mut self.tolerated }.extend(current);
    }

    /// The breaches that nobody has allowed, as one failure.
    pub fn failure(&self) -> Option<Failure> {
        let is_open = |breach: &&String| !self.approved.contains(*breach) && !self.tolerated.contains(*breach);
        let open: Vec<&str> = self.breaches().filter(is_open).map(String::as_str).collect();
        let has_command = self.commands.contains(*open.first()?);
        let mut summary = open[..open.len().min(BREACHES_NAMED)].join("; ");
        if open.len() > BREACHES_NAMED {
            summary = format!("{summary}; and {} more", open.len() - BREACHES_NAMED);
        }
        let headline =
            if has_command { "it ran a command that is in risk.commands".to_owned() } else { summary.clone() };
        Some(Failure {
            headline: Some(headline),
            ..Failure::new(IncidentKind::Scope, Cause::new(CauseKind::Scope, summary))
        })
    }
}

fn broken_rule(ChangedFile { path, is_deleted }: &ChangedFile, policy: &Policy) -> Option<&'static str> {
    if policy.risk.paths.matches(path) {
        Some("is in risk.paths, and was changed")
    } else if *is_deleted && policy.risk.deleted_tests && policy.risk.tests.matches(path) {
        Some("is a test, and was deleted")
    } else if policy.scope.autonomy == Autonomy::Advise {
        Some("was changed by a task that may only advise")
    } else {
        (!policy.scope.allow.allows(path)).then_some("is outside scope.allow, and was changed")
    }
}

impl Engine {
    pub(super) fn on_files_changed(&mut self, changed: &[ChangedFile], restored: &[StoredPath]) {
        for path in restored.iter().chain(changed.iter().map(|file| &file.path)) {
            self.scope.files.remove(&path.0);
        }
        for file in changed {
            if let Some(rule) = broken_rule(file, &self.policy) {
                self.scope.files.insert(file.path.0.clone(), format!("the file {} {rule}", file.path.display()));
            }
        }
        self.judge_scope();
    }

    pub(super) fn on_changes_unreadable(&mut self, reason: &str) {
        self.scope.unreadable = Some(format!("the changes could not be checked: {reason}"));
        self.judge_scope();
    }

    pub(super) fn on_risky_command(&mut self, command: &str) {
        self.scope.commands.insert(format!("`{command}` is in risk.commands"));
        self.judge_scope();
    }

    /// For journals in which the keeper had applied the rules.
    pub(super) fn on_recorded_breaches(&mut self, breaches: &[String], are_files: bool) {
        if are_files {
            self.scope.files = breaches.iter().map(|breach| (breach.into(), breach.clone())).collect();
        } else {
            self.scope.commands.extend(breaches.iter().cloned());
        }
        self.judge_scope();
    }

    fn judge_scope(&mut self) {
        let Some(failure) = self.scope.failure().filter(|_| !self.has_failure(IncidentKind::Scope)) else { return };
        let cause = failure.cause.clone();
        match self.phase {
            Phase::Running | Phase::FollowUp(Attempt::Live, _)
                if self.verification.is_interactive && self.mode == Mode::Enforce =>
            {
                self.refer_to_person(failure);
                self.hand_over();
                self.freeze(cause.summary);
            }
            Phase::Starting | Phase::Running | Phase::FollowUp(Attempt::Live, _) => {
                self.refer_to_person(failure);
                self.enforce(Action::StopRun { cause });
            }
            Phase::FollowUp(Attempt::Ended(_), _) => {
                self.refer_to_person(failure);
                self.hand_over();
            }
            // Judging the settled attempt finds the breach.
            Phase::Queued(_) | Phase::Settling(_) | Phase::Closed(_) => {}
        }
    }
}
