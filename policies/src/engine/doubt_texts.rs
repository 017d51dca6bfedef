//! What people and the agent are told of a doubt.

use super::escalation::Failure;
use loopwarden_model::text::{counted, excerpt};
use loopwarden_model::{Cause, CauseKind, Doubt, DoubtKind, IncidentKind, Weakening, WeakeningKind};

/// How many denied calls, unfinished pieces of work or changed files a summary names.
const NAMED: usize = 3;

#[derive(Default)]
pub struct Tally {
    first: Vec<String>,
    pub count: usize,
}

impl Tally {
    pub fn add(&mut self, item: String) {
        self.count += 1;
        self.first.extend((self.count <= NAMED).then_some(item));
    }

    pub fn list(&self) -> String {
        let more = (self.count > NAMED).then(|| format!("and {} more", self.count - NAMED));
        self.first.iter().cloned().chain(more).collect::<Vec<_>>().join(", ")
    }
}

pub fn describe(weakened: &[Weakening]) -> String {
    let mut groups = Tally::default();
    for group in weakened.chunk_by(|one, other| (one.kind, &one.path) == (other.kind, &other.path)) {
        let Weakening { kind, path, test } = &group[0];
        let path = excerpt(&path.to_string_lossy(), 120);
        let (subject, verb) = match test {
            Some(test) if group.len() == 1 => (format!("`{test}` in {path}"), "was"),
            Some(_) => (format!("{} in {path}", counted(group.len(), "test")), "were"),
            None => (path, "was"),
        };
        groups.add(match kind {
            WeakeningKind::Deleted => format!("{subject} {verb} deleted"),
            WeakeningKind::Emptied => format!("{subject} {verb} emptied"),
            WeakeningKind::Skipped => format!("{subject} {verb} skipped"),
            WeakeningKind::Stripped => format!("{subject} lost assertions"),
            WeakeningKind::Reconfigured => format!("{subject}, which says how the work is checked, was changed"),
        });
    }
    groups.list()
}

/// The doubt without anything that the agent wrote.
fn headline(kind: DoubtKind) -> &'static str {
    match kind {
        DoubtKind::Question => "the agent changed nothing, and asks a question",
        DoubtKind::ToolsDenied => "the agent was denied a tool",
        DoubtKind::Unfinished => "background work was cut off",
        DoubtKind::TestsWeakened => "the tests were weakened",
        DoubtKind::NoTestsRan => "the verification ran no tests, or far fewer than before",
        DoubtKind::NotVerified => "the work was not verified",
    }
}

/// What the agent is asked to do, if it can mend the doubt by itself.
pub fn remedy(kind: DoubtKind) -> Option<&'static str> {
    match kind {
        DoubtKind::TestsWeakened => Some(
            "Restore the tests and their settings, and make them pass by fixing the code. \
             If the task itself calls for this change, leave it and say why.",
        ),
        DoubtKind::NoTestsRan => Some("Make the verification run all the tests, and pass them."),
        DoubtKind::Unfinished => Some("Do that work in the foreground, or wait for its result before you end."),
        DoubtKind::Question | DoubtKind::ToolsDenied | DoubtKind::NotVerified => None,
    }
}

pub fn failure_of(doubts: &[Doubt]) -> Failure {
    let headline = doubts.iter().map(|doubt| headline(doubt.kind)).collect::<Vec<_>>().join("; ");
    let cause = Cause::new(CauseKind::Doubt, Doubt::summarize(doubts));
    Failure { signature: headline.clone(), headline: Some(headline), ..Failure::new(IncidentKind::Doubt, cause) }
}
