//! What an agent is told of a failure, and the digests by which stored advice is matched to a failure.

use super::Engine;
use super::escalation::Failure;
use loopwarden_model::{Cause, CauseKind, Finding, IncidentKind, SensitiveText};

const FIX_IT: &str = "Find the cause, fix it, and finish the task.";

/// The cause and the evidence for a log that `loopwarden fail` brought.
pub(super) fn outside_failure(log: &SensitiveText) -> (Cause, SensitiveText) {
    let evidence = log.map(|log| format!("Its log ended with:\n{log}"));
    (Cause::new(CauseKind::Verification, "a check outside the run failed"), evidence)
}

fn problem(cause: &Cause, evidence: SensitiveText) -> SensitiveText {
    SensitiveText::paragraphs([format!("The work is not done: {}.", cause.summary).into(), evidence])
}

/// The message for a run that has ended, and so has no engine.
pub fn after_outside_failure(log: &SensitiveText) -> SensitiveText {
    let (cause, evidence) = outside_failure(log);
    SensitiveText::paragraphs([problem(&cause, evidence), FIX_IT.into()])
}

pub fn from_a_person(text: &str) -> String {
    format!("A person says: {text}")
}

impl Engine {
    pub(super) fn feedback(&self, advice: Option<SensitiveText>) -> SensitiveText {
        let failure = self.escalation.failure.as_ref();
        let problem = failure.map(|Failure { cause, signature, evidence, .. }| {
            // The summary of an exit quotes redacted output, and the agent is only ever shown the original.
            let is_exit = matches!(cause.kind, CauseKind::Exited | CauseKind::Crashed);
            problem(&Cause::new(cause.kind, if is_exit { signature } else { &cause.summary }), evidence.clone())
        });
        let finding = failure.and_then(|failure| Finding::behind_end(&self.findings, failure.cause.kind));
        let finding = finding.map(|finding| format!("A likely cause: {}", finding.with_fix()));
        let (kind, causes) = self.failure_causes().unzip();
        let applies = |known: &&crate::Advice| {
            known.about.is_none_or(|about| Some(about) == kind)
                && known.cause.as_ref().is_none_or(|cause| causes.iter().flatten().any(|own| own == cause))
        };
        let known =
            self.policy.advice.iter().filter(applies).map(|known| format!("This has helped before: {}", known.text));
        let hints = finding.into_iter().chain(known).map(SensitiveText::from);
        SensitiveText::paragraphs(problem.into_iter().chain(hints).chain([advice.unwrap_or(FIX_IT.into())]))
    }

    /// The last failure's kind and two digests: a narrow one that covers its output, and a broad one that does not.
    pub fn failure_causes(&self) -> Option<(IncidentKind, [String; 2])> {
        let Failure { kind, signature, digest, .. } = self.escalation.failure.as_ref()?;
        let hash = |output: Option<u64>| {
            format!("{:016x}", xxhash_rust::xxh3::xxh3_64(format!("{kind} {signature} {output:?}").as_bytes()))
        };
        Some((*kind, [hash(Some(digest.unwrap_or_default())), hash(None)]))
    }
}
