//! What an agent asks for before it acts: a tool call that its hook announces, or a request that a person must answer.

use crate::{ChangedFile, Destruction};
use serde::{Deserialize, Serialize};

/// Numbers a call or a request within its run.
pub type RequestId = u64;

/// What policy must know of a tool call that has not run yet.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct ProposedCall {
    pub id: RequestId,
    pub forbidden: Vec<ForbiddenCommand>,
    /// Set if a command in the call matches `risk.ask`.
    pub needs_approval: Option<AgentRequest>,
    /// The files of the worktree that an editing tool would change.
    pub files: Vec<ChangedFile>,
    /// The call can discard uncommitted work.
    pub discards_work: bool,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct ForbiddenCommand {
    pub command: String,
    /// `None` for a match of `risk.commands`.
    pub destruction: Option<Destruction>,
}

/// A dialog, or a call that `risk.ask` holds. All its text is redacted. Field names here are public interface.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct AgentRequest {
    pub id: RequestId,
    /// Null if only the screen shows the request.
    pub tool: Option<String>,
    /// The command or the diff.
    pub detail: String,
    pub question: Option<String>,
    pub choices: Vec<String>,
    /// The agent wants an answer, and not a permission.
    pub is_question: bool,
}

impl AgentRequest {
    /// The request on one line.
    pub fn summary(&self) -> String {
        let tool = self.tool.as_ref().filter(|_| !self.is_question).map(|tool| format!("{tool}:"));
        let detail = (!self.detail.is_empty()).then(|| format!("`{}`", crate::text::start_and_end(&self.detail, 200)));
        let question = self.question.as_ref().map(|question| crate::text::excerpt(question, 200));
        [tool, detail, question].into_iter().flatten().collect::<Vec<_>>().join(" ")
    }

    /// The whole request, for a person.
    pub fn lines(&self) -> Vec<String> {
        let tool = self.tool.iter().filter(|_| !self.is_question).map(|tool| format!("Tool: {tool}"));
        let detail = self.detail.lines().map(|line| format!("| {}", line.replace('\t', "  ")));
        let question = self.question.iter().flat_map(|question| question.lines()).map(str::to_owned);
        let choices = (1..).zip(&self.choices).map(|(number, choice)| format!("{number}. {choice}"));
        tool.chain(detail).chain(question).chain(choices).collect()
    }
}

/// Field names here are public interface.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct HookReport {
    /// A hook of the newest attempt has called us.
    pub is_attached: bool,
    /// Why no hook could be offered to the agent.
    pub problem: Option<String>,
    /// Why each call was refused, oldest first.
    pub refused: Vec<String>,
}

/// Field names here are public interface.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct HintCounts {
    pub given: u32,
    pub followed_by_evidence: u32,
}

impl std::fmt::Display for HintCounts {
    fn fmt(&self, formatter: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        let share = 100 * self.followed_by_evidence / self.given.max(1);
        let given = crate::text::counted(self.given, "hint");
        write!(formatter, "new evidence followed {} of {given} ({share}%)", self.followed_by_evidence)
    }
}
