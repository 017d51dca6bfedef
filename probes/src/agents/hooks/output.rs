//! What a hook prints, to refuse a call, add to its result or answer its dialog. Printing nothing changes nothing.

use super::HookEvent;
use super::event::choices_of;
use crate::agents::dialogs::chosen;
use crate::json::text;
use loopwarden_model::Answer;
use serde_json::{Map, Value, json};

pub enum HookOutput<'a> {
    Refusal(&'a str),
    Hint(&'a str),
    Answer(&'a Answer),
}

const DENIED: &str = "A person has denied this request.";

/// A call's result without the hint that Gemini or one of our plugins has added, which would pass for something new.
pub fn without_hint(result: &str) -> String {
    let Some((before, rest)) = result.rsplit_once("\n\n<hook_context>") else { return result.to_owned() };
    rest.split_once("</hook_context>").map_or_else(|| result.to_owned(), |(_, after)| [before, after].concat())
}

impl HookEvent {
    pub fn output(&self, output: &HookOutput<'_>) -> String {
        let name = &self.fields["hook_event_name"];
        let mut specific = match output {
            HookOutput::Refusal(reason) if name == "BeforeTool" => {
                return json!({ "decision": "deny", "reason": reason }).to_string();
            }
            HookOutput::Refusal(reason) => json!({ "permissionDecision": "deny", "permissionDecisionReason": reason }),
            HookOutput::Hint(hint) => json!({ "additionalContext": hint }),
            HookOutput::Answer(answer) => json!({ "decision": self.decision(answer) }),
        };
        specific["hookEventName"] = name.clone();
        let mut reply = json!({ "hookSpecificOutput": specific });
        // Copilot takes a hint only at the top. The CLIs that name their transcript may refuse an unknown field there.
        if let (HookOutput::Hint(hint), None) = (output, self.fields.get("transcript_path")) {
            reply["additionalContext"] = (*hint).into();
        }
        reply.to_string()
    }

    fn decision(&self, answer: &Answer) -> Value {
        match answer {
            // Claude Code takes the approval of a plan only together with the plan.
            Answer::Approve if self.fields["tool_name"] == "ExitPlanMode" => {
                json!({ "behavior": "allow", "updatedInput": self.fields["tool_input"] })
            }
            Answer::Approve => json!({ "behavior": "allow" }),
            Answer::Reject => json!({ "behavior": "deny", "message": DENIED }),
            Answer::Reply(words) if self.questions().next().is_none() => {
                json!({ "behavior": "deny", "message": format!("{DENIED} They say: {words}") })
            }
            Answer::Reply(words) => {
                let mut input = self.fields["tool_input"].clone();
                input["answers"] = self.answers(words).into();
                json!({ "behavior": "allow", "updatedInput": input })
            }
        }
    }

    /// With a line for each question, each gets its own line. Otherwise every question gets all the words.
    fn answers(&self, words: &str) -> Map<String, Value> {
        let count = self.questions().count();
        let parts = if words.lines().count() == count { words.lines().collect() } else { vec![words; count] };
        self.questions()
            .zip(parts)
            .map(|(question, part)| (text(&question["question"]), answer(question, part).into()))
            .collect()
    }
}

/// The labels of the choices that `words` name, or else the words.
fn answer(question: &Value, words: &str) -> String {
    let choices = choices_of(question);
    let takes_several = question["multiSelect"] == true || question["multiple"] == true;
    let parts = if takes_several { words.split(',').collect() } else { vec![words] };
    let labels: Option<Vec<_>> = parts.into_iter().map(|part| Some(&*choices[chosen(&choices, part)?])).collect();
    labels.map_or_else(|| words.to_owned(), |labels| labels.join(", "))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_line_of_a_reply_answers_one_question() {
        let question = |text, labels: [&str; 2]| json!({ "question": text, "options": labels.map(|label| json!({ "label": label })) });
        let mut questions = [question("Colour?", ["red", "blue"]), question("Size?", ["S", "L"])];
        questions[0]["multiSelect"] = true.into();
        let payload = json!({ "hook_event_name": "PermissionRequest", "tool_input": { "questions": questions } });
        let event = HookEvent::parse(payload.to_string().as_bytes()).unwrap();
        let answers = |words| Value::from(event.answers(words));
        assert_eq!(answers("green\n2"), json!({ "Colour?": "green", "Size?": "L" }));
        assert_eq!(answers("1, 2\ns"), json!({ "Colour?": "red, blue", "Size?": "S" }));
        assert_eq!(answers("you pick"), json!({ "Colour?": "you pick", "Size?": "you pick" }));
    }
}
