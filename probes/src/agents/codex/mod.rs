//! The Codex adapter. Codex keeps each thread's rollout file open for writing, which shows who owns the file.

mod errors;
mod hooks;
pub mod launch;
pub mod rows;

use super::accounts::{Variables, billing, first_set, folder, json};
use super::adapter::{Adapter, Profile, Reading, is_named};
use super::arguments::has_option;
use super::dialogs::DialogLayout;
use super::hooks::HookSupport;
use super::past::{self, Archive, Stored};
use super::transcript::{Transcript, is_json_lines, name_starts_with};
use crate::processes::Entry;
use jiff::Timestamp;
use loopwarden_model::{Activity, AgentKind};
use rows::{Thread, ThreadKind};
use serde_json::Value;
use std::path::{Path, PathBuf};

pub(super) const PROFILE: Profile = Profile {
    kind: AgentKind::Codex,
    major_version: "0",
    is_program: |program| is_named(program, "codex"),
    is_one_shot: |process| has_option(&process.arguments(), &["exec", "e", "review"]),
    is_busy: |screen| screen.bottom_contains(8, "esc to interrupt"),
    dialog: |screen| {
        let bottom_lines = screen.bottom_lines(1).concat().to_lowercase();
        let is_open =
            ["enter to confirm", "enter to continue", "enter to submit"].iter().any(|mark| bottom_lines.contains(mark));
        is_open.then(|| screen.dialog_text(&["Would you like", "Do you "]))
    },
    dialog_layout: DialogLayout {
        top: |lines| {
            lines.iter().rposition(|line| {
                ["  Would you like", "  Do you ", "  Question "].iter().any(|start| line.starts_with(start))
            })
        },
        allow_once: "Yes, proceed (y)",
        own_words: "None of the above",
    },
    hooks: HookSupport { attach: hooks::attach, is_only_for_rules: false, answers_dialogs: false },
    prompt_signs: &["›", "»"],
    resume: launch::resume,
    read_ending: |_, _, _| {},
    archive: Archive {
        folders: |variables| ["sessions", "archived_sessions"].map(|name| home(variables).join(name)).into(),
        find: find_stored,
        read: past::read_lines::<Thread>,
    },
    route: launch::route,
    known_files: |variables| ["auth.json", "config.toml"].map(|name| home(variables).join(name)).into(),
    variable_prefix: "CODEX_",
    login_variables: &["CODEX_API_KEY"],
    billing: |variables| {
        let login = json(&home(variables).join("auth.json"));
        let is_subscription = is_subscription(&login);
        let subscription = is_subscription.then_some("your ChatGPT subscription");
        let account = if has_key(&login) { Some("the API key in auth.json, by use") } else { subscription };
        billing(first_set(variables, &["CODEX_API_KEY"]), account.map(str::to_owned), is_subscription)
    },
    open: |_, since| Box::new(Codex { since, rollouts: Vec::new() }),
};

pub(super) fn home(variables: Variables<'_>) -> PathBuf {
    folder(variables, "CODEX_HOME", ".codex")
}

fn has_key(login: &Value) -> bool {
    login["OPENAI_API_KEY"].is_string() && login["auth_mode"] != "chatgpt"
}

pub(super) fn is_subscription(login: &Value) -> bool {
    !has_key(login) && login["tokens"].is_object()
}

struct Codex {
    since: Timestamp,
    rollouts: Vec<Transcript<Thread>>,
}

fn is_rollout(file: &Path) -> bool {
    is_json_lines(file) && name_starts_with(file, "rollout-")
}

fn find_stored(file: &Path, head: &str) -> Vec<Stored> {
    let first: Value = serde_json::from_str(head.lines().next().unwrap_or_default()).unwrap_or_default();
    let meta = &first["payload"];
    let sub_agent = meta["source"].get("subagent");
    let parent = sub_agent
        .and_then(|source| meta["session_id"].as_str().or(source["thread_spawn"]["parent_thread_id"].as_str()));
    let id = parent.or(meta["id"].as_str()).filter(|_| first["type"] == "session_meta");
    let directory = meta["cwd"].as_str().map(PathBuf::from);
    id.map(|id| Stored::in_file(id.to_owned(), file, sub_agent.is_some(), directory)).into_iter().collect()
}

impl Codex {
    fn threads(&self, kind: ThreadKind) -> impl DoubleEndedIterator<Item = &Transcript<Thread>> {
        self.rollouts.iter().filter(move |rollout| rollout.rows.format.kind == kind)
    }
}

impl Adapter for Codex {
    fn read(&mut self, processes: &[&Entry], readings: &mut Vec<Reading>) {
        for process in processes {
            for (number, file) in process.descriptors().filter(|(_, file)| is_rollout(file)) {
                // Codex also opens other conversations, but only to read them.
                if !self.rollouts.iter().any(|known| known.path() == file) && process.writes_to(number) {
                    self.rollouts.push(Transcript::new(file, false, self.since));
                }
            }
        }
        self.rollouts.iter_mut().for_each(|rollout| rollout.read(readings));
    }

    /// After `/new` there are several conversations, and the newest is the one on the screen.
    fn activities(&self) -> Vec<Activity> {
        let threads = self.threads(ThreadKind::Main).rev().chain(self.threads(ThreadKind::SubAgent));
        threads.filter_map(Transcript::activity).collect()
    }

    /// `codex exec` aborts its sub-agents when the main turn ends. One aborted earlier was closed on purpose.
    fn unfinished_work(&self) -> Vec<String> {
        let last_call = self.threads(ThreadKind::Main).filter_map(|main| main.rows.format.last_call_at).max();
        let is_unfinished = |rollout: &&Transcript<Thread>| {
            rollout.activity().is_some_and(|activity| !activity.is_at_rest())
                || rollout.rows.format.aborted_at > last_call
        };
        let describe = |rollout: &Transcript<Thread>| match &rollout.rows.format.name {
            Some(name) => format!("the sub-agent `{name}`"),
            None => "a sub-agent".to_owned(),
        };
        self.threads(ThreadKind::SubAgent).filter(is_unfinished).map(describe).collect()
    }

    fn is_behind(&self) -> bool {
        self.rollouts.iter().any(Transcript::is_behind)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_rollout_that_is_only_read_is_not_its_own() {
        let create = || tempfile::Builder::new().prefix("rollout-").suffix(".jsonl").tempfile().unwrap();
        let (own, other) = (create(), create().into_temp_path());
        let _reading = std::fs::File::open(&other).unwrap();
        let process = Entry::read(crate::processes::own_pid()).unwrap();
        let mut codex = Codex { since: Timestamp::UNIX_EPOCH, rollouts: Vec::new() };
        codex.read(&[&process], &mut Vec::new());
        let followed: Vec<_> = codex.rollouts.iter().map(Transcript::path).collect();
        assert_eq!(followed, [own.path().canonicalize().unwrap()]);
    }
}
