//! Gives an agent CLI a hook that calls us, by flags, variables and files in a folder of ours. Its config is not edited.

mod event;
mod output;

pub use event::{EventKind, HookEvent, ToolCall};
pub use output::{HookOutput, without_hint};

use super::accounts::Variables;
use super::adapter::profile_of;
use anyhow::{Context, Result};
use serde_json::{Value, json};
use std::ffi::OsString;
use std::path::{Path, PathBuf};
use std::time::Duration;

/// Longer than our hook itself waits for a keeper that hangs.
const SHORT_TIMEOUT: Duration = Duration::from_secs(10);
/// A timer in JavaScript overflows at 24 days.
pub const LONGEST_TIMEOUT: Duration = Duration::from_hours(7 * 24);

/// How one CLI is hooked.
pub struct HookSupport {
    pub attach: fn(&mut Attachment<'_>) -> Result<()>,
    /// The way to attach has a cost for the agent, which only a rule is worth, and not a hint.
    pub is_only_for_rules: bool,
    /// A hook can wait beside an open dialog, and answer it.
    pub answers_dialogs: bool,
}

/// The launch of a CLI, on its way to being hooked.
pub struct Attachment<'a> {
    pub variables: Variables<'a>,
    /// An empty private folder.
    pub folder: &'a Path,
    /// The hook's program and arguments.
    pub hook: Vec<String>,
    /// How long a call may have to wait before it runs.
    pub longest_wait: Duration,
    pub arguments: Vec<OsString>,
    /// The variables to set.
    pub settings: Vec<(String, String)>,
}

/// `None` if the program is no agent CLI that we know.
pub fn support_of(program: &Path) -> Option<&'static HookSupport> {
    Some(&profile_of(program)?.hooks)
}

/// Removes a run's hook folder, after moving what the agent has stored there to where it belongs.
pub fn remove_folder(folder: &Path) -> Result<()> {
    if !folder.exists() {
        return Ok(());
    }
    super::gemini::home::return_files(folder)
        .with_context(|| format!("Gemini's files stay in {}", folder.display()))?;
    Ok(std::fs::remove_dir_all(folder)?)
}

impl Attachment<'_> {
    pub(super) fn variable(&self, name: &str) -> Option<String> {
        (self.variables)(name)?.into_string().ok().filter(|value| !value.trim().is_empty())
    }

    /// Some CLIs refuse the call if its hook crashes or is missing, so the line always succeeds.
    pub(super) fn shell_line(&self) -> Result<String> {
        Ok(shlex::try_join(self.hook.iter().map(String::as_str))? + " 2>/dev/null || true")
    }

    /// How long the CLI should wait for the hook of this event.
    pub(super) fn timeout(&self, event: &str) -> Duration {
        match EventKind::named(event) {
            Some(EventKind::BeforeCall) => (self.longest_wait + SHORT_TIMEOUT).min(LONGEST_TIMEOUT),
            Some(EventKind::DialogOpened) => LONGEST_TIMEOUT,
            _ => SHORT_TIMEOUT,
        }
    }

    /// One entry in an event's list of hooks, in the form that Claude Code and Gemini share.
    pub(super) fn entry(&self, timeout: u128) -> Result<Value> {
        Ok(json!({ "hooks": [{ "type": "command", "command": self.shell_line()?, "timeout": timeout }] }))
    }

    /// Writes a plugin in the form that Claude Code and Copilot share, and returns its folder and its file of hooks.
    pub(super) fn write_plugin(&self, events: &[&str]) -> Result<(PathBuf, PathBuf)> {
        let mut settings = json!({});
        for event in events {
            settings["hooks"][event] = json!([self.entry(self.timeout(event).as_secs().into())?]);
        }
        let plugin = self.folder.join("loopwarden");
        let file = plugin.join("hooks/hooks.json");
        std::fs::create_dir_all(plugin.join("hooks"))?;
        std::fs::write(&file, settings.to_string())?;
        Ok((plugin, file))
    }
}
