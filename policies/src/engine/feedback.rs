//! What an agent is told of a failure, and the digests by which advice is matched to one.

use super::Engine;
use super::ladder::Failure;
use loopwarden_model::{Cause, CauseKind, Finding, IncidentKind};

const MEND_IT: &str = "Find the cause, mend it, and finish the task.";

pub(super) fn outside_failure(log: &str) -> (Cause, String) {
    (Cause::new(CauseKind::Verification, "a check outside the run failed"), format!("Its log ended with:\n{log}"))
}

fn problem(cause: &Cause, evidence: &str) -> String {
    let gap = if evidence.is_empty() { "" } else { "\n\n" };
    format!("The work is not done: {}.{gap}{evidence}", cause.summary)
}

/// For a run that has ended, and has no engine to say it.
pub fn after_outside_failure(log: &str) -> String {
    let (cause, evidence) = outside_failure(log);
    format!("{}\n\n{MEND_IT}", problem(&cause, &evidence))
}

pub fn from_a_person(text: &str) -> String {
    format!("A person says: {text}")
}

impl Engine {
    pub(super) fn feedback(&self, advice: Option<&str>) -> String {
        let problem = self.ladder.failure.as_ref().map(|failure| problem(&failure.cause, &failure.evidence));
        let finding =
            Finding::likeliest(&self.findings).map(|finding| format!("A likely cause: {}", finding.with_fix()));
        let (kind, causes) = self.failure_causes().unzip();
        let applies = |known: &&crate::Advice| {
            known.about.is_none_or(|about| Some(about) == kind)
                && known.cause.as_ref().is_none_or(|cause| causes.iter().flatten().any(|own| own == cause))
        };
        let known =
            self.policy.advice.iter().filter(applies).map(|known| format!("This has helped before: {}", known.text));
        let last = advice.unwrap_or(MEND_IT).to_owned();
        problem.into_iter().chain(finding).chain(known).chain([last]).collect::<Vec<_>>().join("\n\n")
    }

    /// The last failure's kind and two digests of it: a narrow one that takes in its output, and a broad one that does not.
    pub fn failure_causes(&self) -> Option<(IncidentKind, [String; 2])> {
        let Failure { kind, cause, digest, .. } = self.ladder.failure.as_ref()?;
        // Without the times, which differ from run to run.
        let gist = match kind {
            IncidentKind::Stall => cause.summary.split_once('`').map_or("", |(_, steps)| steps),
            _ => cause.summary.split(" after ").next()?,
        };
        let hash = |output: Option<u64>| {
            format!("{:016x}", xxhash_rust::xxh3::xxh3_64(format!("{kind} {gist} {output:?}").as_bytes()))
        };
        Some((*kind, [hash(Some(digest.unwrap_or_default())), hash(None)]))
    }
}
