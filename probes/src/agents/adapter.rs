//! What every adapter offers, and the one list of the agents that have one.

use super::accounts::{Billing, Variables};
use super::routing::Router;
use super::{claude, codex, gemini, opencode};
use crate::processes::Entry;
use crate::screen::Screen;
use crate::steps::Call;
use jiff::Timestamp;
use loopwarden_model::{Activity, AgentKind, ModelCall, ProviderError, Quota};
use std::ffi::OsString;
use std::path::{Path, PathBuf};

pub const PROFILES: [&Profile; 4] = [&claude::PROFILE, &codex::PROFILE, &opencode::PROFILE, &gemini::PROFILE];

/// What is known of an agent CLI before any of it runs.
pub struct Profile {
    pub kind: AgentKind,
    /// Another major version may mean something else by the same rows.
    pub major_version: &'static str,
    pub is_program: fn(&Path) -> bool,
    /// Whether these arguments ask for one answer and then an exit.
    pub is_one_shot: fn(&[OsString]) -> bool,
    /// Marks at the foot of the screen are the interface's own: what the model or a tool says is above them.
    pub is_busy: fn(&Screen) -> bool,
    pub dialog: fn(&Screen) -> Option<String>,
    /// What stands before the cursor in its empty input box.
    pub prompt_signs: &'static [&'static str],
    /// Makes a command line go on with a conversation, given its id and a message. `None` if it cannot.
    pub resume: fn(&mut Vec<OsString>, &str, &str) -> Option<()>,
    pub route: fn(&mut Router<'_>),
    /// Its login and settings, which it cannot work without being able to read.
    pub known_files: fn(Variables<'_>) -> Vec<PathBuf>,
    pub billing: fn(Variables<'_>) -> Option<Billing>,
    /// Rows from before the timestamp are the history of a resumed conversation.
    pub open: fn(&Entry, Timestamp) -> Box<dyn Adapter>,
}

/// An `id` is the agent's own, and lets a row that is read twice count once.
#[derive(Debug, PartialEq)]
pub enum Reading {
    Conversation {
        id: String,
        version: Option<String>,
    },
    /// `thread` tells sub-agents apart: what one has read is still new to another.
    Step {
        id: Option<String>,
        thread: String,
        call: Call,
    },
    Usage {
        id: Option<String>,
        call: ModelCall,
    },
    Quota(Quota),
    Prompt(String),
    ApiError(String, Option<ProviderError>),
    Missed(String),
}

pub trait Adapter: Send {
    /// `processes` are the agent's launcher and what it launched; none once they have ended.
    fn read(&mut self, processes: &[&Entry], readings: &mut Vec<Reading>);

    /// The conversation's own, then each sub-agent's. Empty until a turn has been read.
    fn activities(&self) -> Vec<Activity>;

    /// There is more to read than one `read` takes.
    fn is_behind(&self) -> bool;
}

pub fn profile_of(program: &Path) -> Option<&'static Profile> {
    PROFILES.into_iter().find(|profile| (profile.is_program)(program))
}

pub fn is_named(program: &Path, name: &str) -> bool {
    program.file_stem().and_then(|stem| stem.to_str()).is_some_and(|stem| stem.trim_start_matches('.') == name)
}
