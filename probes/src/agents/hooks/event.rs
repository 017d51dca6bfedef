//! Reads what a CLI hands to its hook. The CLIs use one shape, with different names for events, tools and fields.

use crate::agents::dialogs::Announcement;
use crate::json::{self, Field, items, text};
use loopwarden_model::AgentRequest;
use serde_json::Value;
use std::path::{Path, PathBuf};

const SHELL_TOOLS: [&str; 5] = ["Bash", "Monitor", "bash", "run_shell_command", "write_stdin"];
const EDIT_TOOLS: [&str; 9] =
    ["Edit", "MultiEdit", "Write", "NotebookEdit", "edit", "multiedit", "write", "replace", "write_file"];
const PATCH_TOOLS: [&str; 2] = ["apply_patch", "patch"];
const FILE_FIELDS: [&str; 3] = ["file_path", "filePath", "notebook_path"];

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum EventKind {
    SessionStarted,
    BeforeCall,
    AfterCall,
    DialogOpened,
    DialogClosed,
}

impl EventKind {
    pub(super) fn named(name: &str) -> Option<Self> {
        Some(match name {
            "SessionStart" => Self::SessionStarted,
            "PreToolUse" | "BeforeTool" => Self::BeforeCall,
            "PostToolUse" | "PostToolUseFailure" | "AfterTool" => Self::AfterCall,
            "PermissionRequest" | "Notification" => Self::DialogOpened,
            // Only our plugin for OpenCode sends this.
            "DialogClosed" => Self::DialogClosed,
            _ => return None,
        })
    }
}

pub struct HookEvent {
    pub kind: EventKind,
    pub(super) fields: Value,
}

/// What a call would do, as far as policy has rules for it.
#[derive(Debug, Default, PartialEq)]
pub struct ToolCall {
    pub tool: String,
    /// Where the command starts.
    pub directory: PathBuf,
    pub command: Option<String>,
    /// Each file that an editing tool changes, and whether it deletes that file.
    pub files: Vec<(PathBuf, bool)>,
}

fn first_text<'a>(object: &'a Value, names: &[&str]) -> Option<&'a str> {
    names.iter().find_map(|name| object[name].as_str())
}

/// The files that a patch in Codex's format names.
fn patched_files(patch: &str) -> impl Iterator<Item = (&str, bool)> {
    patch.lines().filter_map(|line| {
        let (action, path) = line.strip_prefix("*** ")?.split_once(": ")?;
        let is_file = matches!(action, "Add File" | "Update File" | "Delete File" | "Move to");
        is_file.then(|| (path.trim(), action == "Delete File"))
    })
}

impl HookEvent {
    /// `None` for an event that we did not ask for.
    pub fn parse(payload: &[u8]) -> Option<Self> {
        let fields = json::chosen_fields(payload, |name| {
            if matches!(name, "tool_response" | "tool_result") { Field::Skip } else { Field::Read }
        })?;
        Some(Self { kind: EventKind::named(fields["hook_event_name"].as_str()?)?, fields })
    }

    /// The conversation's id and transcript.
    pub fn conversation(&self) -> Option<(String, PathBuf)> {
        let [id, transcript] = ["session_id", "transcript_path"].map(|name| text(&self.fields[name]));
        (!id.is_empty() && !transcript.is_empty()).then(|| (id, transcript.into()))
    }

    /// Gemini tells of a dialog in `details`, and does not name the tool's input.
    fn input(&self) -> &Value {
        self.fields.get("tool_input").unwrap_or(&self.fields["details"])
    }

    pub fn call(&self) -> ToolCall {
        let (tool, input) = (text(&self.fields["tool_name"]), self.input());
        let start = Path::new(self.fields["cwd"].as_str().unwrap_or_default());
        let directory = start.join(first_text(input, &["workdir", "dir_path"]).unwrap_or_default());
        let command =
            first_text(input, &["command", "chars"]).filter(|_| SHELL_TOOLS.contains(&&*tool)).map(str::to_owned);
        let is_editor = EDIT_TOOLS.contains(&&*tool);
        let edited = first_text(input, &FILE_FIELDS).or(input["path"].as_str()).filter(|_| is_editor);
        let patch = input.as_str().or_else(|| first_text(input, &["command", "patchText", "input", "patch"]));
        let patch = patch.filter(|_| is_editor || PATCH_TOOLS.contains(&&*tool));
        let files = edited.map(|file| (file, false)).into_iter().chain(patched_files(patch.unwrap_or_default()));
        let files = files.map(|(file, is_deleted)| (directory.join(file), is_deleted)).collect();
        ToolCall { tool, directory, command, files }
    }

    /// Equal for a dialog's event and for the event that ends it, which is its call's end unless the CLI numbers dialogs.
    pub fn dialog_key(&self) -> String {
        let input = self.input();
        let subject = first_text(input, &["command", "question"]).or_else(|| first_text(input, &FILE_FIELDS));
        let subject = self.fields["request_id"].as_str().or(subject).or(input["questions"][0]["question"].as_str());
        subject.map_or_else(|| input.to_string(), str::to_owned)
    }

    pub(super) fn questions(&self) -> impl Iterator<Item = &Value> {
        items(&self.input()["questions"]).iter()
    }

    /// `None` if the event says too little, as Gemini's does for a question.
    pub fn announcement(&self) -> Option<Announcement> {
        let input = self.input();
        let tool = first_text(&self.fields, &["tool_name"]).or(input["type"].as_str()).map(str::to_owned);
        let questions: Vec<_> = self.questions().collect();
        let file = first_text(input, &FILE_FIELDS).or(input["filepath"].as_str());
        let (detail, mark) = if let Some(first) = questions.first() {
            (String::new(), text(&first["question"]))
        } else if let Some(plan) = input["plan"].as_str() {
            (plan.to_owned(), plan.to_owned())
        } else if let Some(file) = file {
            (format!("{file}\n{}", change(input)), file.rsplit('/').next()?.to_owned())
        } else if let Some(command) = input["command"].as_str() {
            let patched = patched_files(command).next().and_then(|(file, _)| file.rsplit('/').next());
            (command.to_owned(), patched.unwrap_or(command).to_owned())
        } else {
            let values = self.fields["tool_input"].as_object()?.values().filter_map(Value::as_str);
            (serde_json::to_string_pretty(input).ok()?, values.max_by_key(|value| value.len())?.to_owned())
        };
        let (question, choices) = match questions[..] {
            [] => (None, Vec::new()),
            [only] => (Some(text(&only["question"])), choices_of(only)),
            _ => (Some(questions.iter().copied().map(with_choices).collect::<Vec<_>>().join("\n")), Vec::new()),
        };
        let request = AgentRequest {
            tool,
            detail: detail.trim_end().to_owned(),
            is_question: !questions.is_empty(),
            question,
            choices,
            ..AgentRequest::default()
        };
        let is_closed_by_event = self.fields["request_id"].is_string();
        Some(Announcement { key: self.dialog_key(), mark, request, is_closed_by_event, answer: None })
    }
}

pub(super) fn choices_of(question: &Value) -> Vec<String> {
    items(&question["options"]).iter().map(|option| text(&option["label"])).collect()
}

/// One of several questions, on one line.
fn with_choices(question: &Value) -> String {
    let choices = (1..).zip(choices_of(question)).map(|(number, label)| format!("{number}. {label}"));
    format!("{} ({})", text(&question["question"]), choices.collect::<Vec<_>>().join(", "))
}

/// An edit as lines that are taken out and put in.
fn change(input: &Value) -> String {
    let signed = |sign: char, names: &[&str]| -> String {
        let lines = first_text(input, names).unwrap_or_default().lines();
        lines.flat_map(|line| [format!("{sign}{line}"), "\n".to_owned()]).collect()
    };
    let written = || signed('-', &["old_string"]) + &signed('+', &["new_string", "content", "new_source"]);
    first_text(input, &["diff", "fileDiff"]).map_or_else(written, str::to_owned)
}

#[cfg(test)]
mod tests {
    use super::*;
    use serde_json::json;

    fn call(tool: &str, input: Value) -> ToolCall {
        let mut payload = json!({ "hook_event_name": "PreToolUse", "cwd": "/work", "tool_name": tool });
        payload["tool_input"] = input;
        HookEvent::parse(payload.to_string().as_bytes()).unwrap().call()
    }

    #[test]
    fn a_patch_names_every_file_and_is_no_command() {
        let patch = "*** Begin Patch\n*** Update File: a\n*** Move to: /b\n+*** Add File: no\n*** Delete File: c\n";
        let call = call("apply_patch", json!({ "command": patch }));
        assert_eq!(call.command, None);
        assert_eq!(call.files, [("/work/a".into(), false), ("/b".into(), false), ("/work/c".into(), true)]);
    }

    #[test]
    fn only_a_shell_runs_a_command_and_only_an_editor_changes_a_file() {
        let shell = call("bash", json!({ "command": "ls", "workdir": "src" }));
        assert_eq!((shell.command.as_deref(), &*shell.directory), (Some("ls"), Path::new("/work/src")));
        assert_eq!(call("Read", json!({ "file_path": "/work/.env" })).files, []);
        assert_eq!(call("mcp__notes__add", json!({ "command": "git push" })).command, None);
    }
}
