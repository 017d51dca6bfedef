//! Detects when two runs have been given the same work.

use loopwarden_model::{AgentKind, RunReport};
use std::collections::BTreeSet;

/// Shorter prompts, such as "go on", say nothing of the task.
const MIN_WORDS: usize = 4;

/// What a run was asked to do.
#[derive(Default)]
pub struct Assignment {
    issues: BTreeSet<String>,
    words: BTreeSet<String>,
}

impl Assignment {
    pub fn of(run: &RunReport) -> Self {
        let arguments = run.command.iter().skip(1).filter(|word| run.agent != AgentKind::Custom && word.contains(' '));
        // Ignore a prompt that was cut short: two long prompts that start alike may share only a template.
        let seen = run.prompt.as_ref();
        let is_seen = |word: &&String| seen.is_none_or(|seen| seen.split(' ').next() == word.split_whitespace().next());
        let whole = arguments.rev().find(is_seen).or(seen.filter(|prompt| !prompt.ends_with('…')));
        let mut assignment = Self::from_prompt(whole.map_or("", String::as_str));
        if let Some(issue) = run.session.as_ref().and_then(|session| session.issue.as_ref()) {
            assignment.issues = [issue.rsplit(['#', '/']).next().unwrap_or(issue).to_lowercase()].into();
        }
        assignment
    }

    fn from_prompt(prompt: &str) -> Self {
        let prompt = prompt.to_lowercase().replace('#', " issue ");
        let words: Vec<_> =
            prompt.split(|letter: char| !letter.is_alphanumeric()).filter(|word| !word.is_empty()).collect();
        let names_issue = |pair: &&[&str]| matches!(pair[0], "issue" | "issues") && pair[1].parse::<u64>().is_ok();
        // Only the first issue counts, since later ones are mostly mentioned in passing.
        let issues = words.windows(2).find(names_issue).map(|pair| pair[1].to_owned()).into_iter().collect();
        Self { issues, words: words.into_iter().map(str::to_owned).collect() }
    }

    /// What the two assignments have in common, in words, if they are duplicates.
    pub fn shared_with(&self, other: &Self) -> Option<String> {
        if !self.issues.is_empty() && !other.issues.is_empty() {
            return self.issues.intersection(&other.issues).next().map(|issue| format!("work on issue {issue}"));
        }
        let common = self.words.intersection(&other.words).count();
        let different: Vec<_> = self.words.symmetric_difference(&other.words).collect();
        let is_numbered = different.iter().any(|word| word.contains(|letter: char| letter.is_ascii_digit()));
        (common >= MIN_WORDS && different.len() * 3 <= common && !is_numbered)
            .then(|| "have nearly the same prompt".to_owned())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn prompts_are_alike_by_their_issue_or_their_words() {
        for (one, other, is_alike) in [
            ("Fix #12", "look into https://example.com/shop/issues/12 today", true),
            ("Fix the failing login test for issue 12", "Fix the failing login test for issue 13", false),
            ("Fix the failing login test in auth", "please fix the failing login test in auth.", true),
            ("Fix the failing login test", "Fix the failing search test", false),
            (
                "Translate part 1 of the user manual into French",
                "Translate part 2 of the user manual into French",
                false,
            ),
            ("go on", "go on", false),
        ] {
            let shared = Assignment::from_prompt(one).shared_with(&Assignment::from_prompt(other));
            assert_eq!(shared.is_some(), is_alike, "{one} / {other}");
        }
    }
}
