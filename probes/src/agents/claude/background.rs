//! Follows the commands, sub-agents and workflows that Claude Code runs in the background.

use crate::json::text;
use crate::steps::Call;
use loopwarden_model::Activity;
use loopwarden_model::text::excerpt;
use regex::bytes::Regex;
use serde_json::Value;
use std::sync::LazyLock;

/// Past this many tasks, the oldest is forgotten.
const MAX_TASKS: usize = 256;
const TITLE_WIDTH: usize = 2000;

/// A tool's record is long, and only one with such a field can start or end a task.
pub static TASK_FIELD: LazyLock<Regex> =
    LazyLock::new(|| Regex::new(r#""(?:backgroundTaskId|async_launched|taskId|task_id)""#).expect("a valid pattern"));

#[derive(Default)]
pub struct Background(Vec<Task>);

struct Task {
    id: String,
    title: String,
    /// A sub-agent or a workflow, and not a command.
    is_agent: bool,
    /// Claude Code killed the task, and has not called the model since.
    is_cut_off: bool,
}

fn tag<'a>(text: &'a str, name: &str) -> Option<&'a str> {
    Some(text.split_once(&format!("<{name}>"))?.1.split_once('<')?.0)
}

/// Whether a command is a server or a watcher, which has no result to wait for.
fn runs_until_stopped(title: &str) -> bool {
    let title = title.to_lowercase();
    let has = |wanted: &[&str]| title.split([' ', '.', ':']).any(|word| wanted.contains(&word));
    let words = ["dev", "serve", "server", "runserver", "uvicorn", "gunicorn", "nodemon", "vite", "--watch"];
    let phrases = ["npm start", "npm run start", "yarn start", "compose up", "flask run", "tail -f"];
    (has(&words) || phrases.iter().any(|phrase| title.contains(phrase))) && !has(&["test", "tests", "build"])
}

impl Background {
    /// `record` is the row's `toolUseResult`.
    pub fn read_result(&mut self, call: &Call, record: &Value) {
        let is_agent = record["status"] == "async_launched";
        let monitor = record.get("taskId").filter(|_| is_agent || call.tool == "Monitor");
        let agent = record.get("agentId").filter(|_| is_agent);
        if let Some(id) = record.get("backgroundTaskId").or(monitor).or(agent) {
            let title = record.get("description").or(record.get("summary")).map_or_else(|| call.title(), text);
            self.0.drain(..self.0.len().saturating_sub(MAX_TASKS));
            self.0.push(Task { id: text(id), title: excerpt(&title, TITLE_WIDTH), is_agent, is_cut_off: false });
        }
        // The model stopped the task itself, or read its end before any notification.
        let read_end = &record["task"];
        let has_ended = |task: &Task| read_end["task_id"] == task.id && read_end["status"] != "running";
        self.0.retain(|task| record["task_id"] != task.id && !has_ended(task));
    }

    /// A notification with no status is an event of a task that goes on.
    pub fn read_notification(&mut self, notification: &str) {
        let Some((id, status)) = tag(notification, "task-id").zip(tag(notification, "status")) else { return };
        self.0.retain_mut(|task| {
            task.is_cut_off |= task.id == id && status == "killed";
            task.id != id || task.is_cut_off || status == "running"
        });
    }

    /// The model has been told of the tasks that were killed, and has had its chance to start them again.
    pub fn note_model_call(&mut self) {
        self.0.retain(|task| !task.is_cut_off);
    }

    pub fn running_agent(&self) -> Option<Activity> {
        let task = self.0.iter().rfind(|task| task.is_agent && !task.is_cut_off)?;
        Some(Activity::RunningTool { call: format!("a sub-agent: {}", task.title) })
    }

    /// What `claude -p` stays for after its turn.
    pub fn awaited(&self) -> Option<Activity> {
        let command = self.0.iter().rfind(|task| !task.is_cut_off);
        self.running_agent().or_else(|| Some(Activity::AwaitingBackground { command: command?.title.clone() }))
    }

    /// A person who leaves an interface means its commands to end, so those count only for a headless agent.
    pub fn unfinished(&self, has_busy_agent: bool, is_one_shot: bool) -> Vec<String> {
        let describe = |task: &Task| {
            if task.is_agent {
                // When `claude -p` gives up waiting, it interrupts the sub-agent and leaves no notification.
                (has_busy_agent || task.is_cut_off || is_one_shot).then(|| format!("the sub-agent `{}`", task.title))
            } else {
                (is_one_shot && task.is_cut_off && !runs_until_stopped(&task.title))
                    .then(|| format!("the background command `{}`", task.title))
            }
        };
        self.0.iter().filter_map(describe).collect()
    }
}

#[cfg(test)]
mod tests {
    #[test]
    fn a_server_that_is_left_running_is_no_unfinished_work() {
        let servers = ["npm run dev", "python -m http.server", "PORT=80 pnpm start", "docker compose up db"];
        assert_eq!(servers.map(super::runs_until_stopped), [true; 4]);
        let jobs = ["Run the server tests", "make >/dev/null", "npx vite build"];
        assert_eq!(jobs.map(super::runs_until_stopped), [false; 3]);
    }
}
