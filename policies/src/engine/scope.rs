//! Applies `[scope]` and `[risk]` to the files that a run changed and the commands that it ran.

use super::Engine;
use super::escalation::Failure;
use super::phase::{Attempt, Phase};
use crate::{Autonomy, Policy};
use loopwarden_model::{
    Action, Cause, CauseKind, ChangedFile, Destruction, IncidentKind, Mode, ProposedCall, StoredPath,
};
use std::collections::{BTreeMap, BTreeSet};
use std::path::PathBuf;

const BREACHES_NAMED: usize = 5;

/// A breach is one broken rule, kept as the sentence that describes it.
#[derive(Default)]
pub struct Scope {
    files: BTreeMap<PathBuf, String>,
    commands: BTreeSet<String>,
    /// The breaches that a hook prevented, and that wait for a person.
    refused: Vec<Breach>,
    /// The transcript shows a refused command like any other, and it must not count as run.
    ever_refused: BTreeSet<String>,
    /// Changes that cannot be read are not assumed to be in scope.
    pub unreadable: Option<String>,
    approved: BTreeSet<String>,
    /// Breaches that a person replied to. The agent has until the end of its attempt to undo them.
    pub tolerated: BTreeSet<String>,
}

#[derive(PartialEq)]
pub struct Breach {
    /// What the rule says, which is true before the call as well.
    pub rule: String,
    /// The sentence for the breach once it has happened.
    done: String,
    /// The rule is in `[risk]`, and not in `[scope]`.
    pub is_risk: bool,
}

impl Breach {
    fn of_command(command: &str, destruction: Option<Destruction>) -> Self {
        let rule = match destruction {
            Some(destruction) => format!("`{command}` is {destruction}, which risk.destructive_commands forbids"),
            None => format!("`{command}` is in risk.commands"),
        };
        Self { done: rule.clone(), rule, is_risk: true }
    }

    fn of_file(ChangedFile { path, is_deleted }: &ChangedFile, policy: &Policy) -> Option<Self> {
        let (rule, done, is_risk) = if policy.risk.paths.matches(path) {
            ("is in risk.paths", "is in risk.paths, and was changed", true)
        } else if *is_deleted && policy.risk.deleted_tests && policy.risk.tests.matches(path) {
            ("is a test, and must not be deleted", "is a test, and was deleted", true)
        } else if policy.scope.autonomy == Autonomy::Advise {
            ("must not be changed by a task that may only advise", "was changed by a task that may only advise", false)
        } else if !policy.scope.allow.allows(path) {
            ("is outside scope.allow", "is outside scope.allow, and was changed", false)
        } else {
            return None;
        };
        let [rule, done] = [rule, done].map(|words| format!("the file {} {words}", path.display()));
        Some(Self { rule, done, is_risk })
    }
}

fn summarize(breaches: &[&str]) -> Option<String> {
    let named = breaches[..breaches.len().min(BREACHES_NAMED)].join("; ");
    let more = breaches.len().saturating_sub(BREACHES_NAMED);
    (!breaches.is_empty()).then(|| if more > 0 { format!("{named}; and {more} more") } else { named })
}

impl Scope {
    fn breaches(&self) -> impl Iterator<Item = &String> {
        self.commands.iter().chain(&self.unreadable).chain(self.files.values())
    }

    fn is_open(&self, breach: &String) -> bool {
        !self.approved.contains(breach) && !self.tolerated.contains(breach)
    }

    /// Only an approval allows what was refused, since a reply has nothing to undo there.
    pub fn allow_current_breaches(&mut self, is_for_good: bool) {
        let refused = std::mem::take(&mut self.refused).into_iter().filter(|_| is_for_good).map(|breach| breach.done);
        let current: Vec<_> = self.breaches().cloned().chain(refused).collect();
        if is_for_good { &mut self.approved } else { &mut self.tolerated }.extend(current);
    }

    pub fn note_refused(&mut self, breaches: Vec<Breach>) {
        for breach in breaches {
            self.ever_refused.insert(breach.done.clone());
            if !self.refused.contains(&breach) {
                self.refused.push(breach);
            }
        }
    }

    pub fn refused_summary(&self) -> Option<String> {
        summarize(&self.refused.iter().map(|breach| &*breach.rule).collect::<Vec<_>>())
    }

    /// The breaches that nobody has allowed, as one failure.
    pub fn failure(&self) -> Option<Failure> {
        let open: Vec<&str> = self.breaches().filter(|breach| self.is_open(breach)).map(String::as_str).collect();
        let refused = self.refused_summary().map(|rules| format!("a call was refused before it ran: {rules}"));
        let summary =
            [summarize(&open), refused].into_iter().flatten().reduce(|done, refused| done + "; " + &refused)?;
        let headline = match open.first() {
            Some(first) if self.commands.contains(*first) => "it ran a command that [risk] forbids".to_owned(),
            Some(_) => summarize(&open)?,
            None => "a call that policy forbids was refused before it ran".to_owned(),
        };
        Some(Failure {
            headline: Some(headline),
            ..Failure::new(IncidentKind::Scope, Cause::new(CauseKind::Scope, summary))
        })
    }
}

impl Engine {
    pub(super) fn on_files_changed(&mut self, changed: &[ChangedFile], restored: &[StoredPath]) {
        for path in restored.iter().chain(changed.iter().map(|file| &file.path)) {
            self.scope.files.remove(&path.0);
        }
        for file in changed {
            if let Some(breach) = Breach::of_file(file, &self.policy) {
                self.scope.files.insert(file.path.0.clone(), breach.done);
            }
        }
        self.judge_scope();
    }

    pub(super) fn on_changes_unreadable(&mut self, reason: &str) {
        self.scope.unreadable = Some(format!("the changes could not be checked: {reason}"));
        self.judge_scope();
    }

    pub(super) fn on_risky_command(&mut self, command: &str, destruction: Option<Destruction>) {
        let breach = Breach::of_command(command, destruction).done;
        if !self.scope.ever_refused.contains(&breach) {
            self.scope.commands.insert(breach);
            self.judge_scope();
        }
    }

    pub(super) fn on_unapproved_command(&mut self, command: &str) {
        self.scope.commands.insert(format!("`{command}` is in risk.ask, and no hook was there to hold it"));
        self.judge_scope();
    }

    /// The rules that a call would break, except where a person has allowed that.
    pub(super) fn breaches_of(&self, call: &ProposedCall) -> Vec<Breach> {
        let commands = call.forbidden.iter().map(|hit| Breach::of_command(&hit.command, hit.destruction));
        let files = call.files.iter().filter_map(|file| Breach::of_file(file, &self.policy));
        commands.chain(files).filter(|breach| self.scope.is_open(&breach.done)).collect()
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

    pub(super) fn judge_scope(&mut self) {
        let is_due = self.calls.hand_over_at.is_none() && !self.has_failure(IncidentKind::Scope);
        let Some(failure) = self.scope.failure().filter(|_| is_due) else { return };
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
