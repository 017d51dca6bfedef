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

/// What we know about one agent CLI: how to recognise, read, resume and route it.
pub struct Profile {
    pub kind: AgentKind,
    /// Another major version may give the same transcript rows another meaning.
    pub major_version: &'static str,
    pub is_program: fn(&Path) -> bool,
    /// Whether these arguments ask for one answer and then an exit.
    pub is_one_shot: fn(&[OsString]) -> bool,
    /// Looks only at the bottom of the screen, since text from the model or a tool appears above it.
    pub is_busy: fn(&Screen) -> bool,
    pub dialog: fn(&Screen) -> Option<String>,
    /// The text before the cursor when the input box is empty.
    pub prompt_signs: &'static [&'static str],
    /// Rewrites a command line to resume a conversation, given its id and a message. `None` if it cannot.
    pub resume: fn(&mut Vec<OsString>, &str, &str) -> Option<()>,
    pub route: fn(&mut Router<'_>),
    /// The login and settings files that the CLI must be able to read.
    pub known_files: fn(Variables<'_>) -> Vec<PathBuf>,
    pub billing: fn(Variables<'_>) -> Option<Billing>,
    /// Rows from before the timestamp are the history of a resumed conversation.
    pub open: fn(&Entry, Timestamp) -> Box<dyn Adapter>,
}

/// What an adapter read. An `id` comes from the agent, and lets a row that is read twice count once.
#[derive(Debug, PartialEq)]
pub enum Reading {
    Conversation {
        id: String,
        version: Option<String>,
    },
    /// `thread` tells sub-agents apart, since a result that one sub-agent has seen is still new to another.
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

    /// The main conversation's activity, then each sub-agent's. Empty until a turn has been read.
    fn activities(&self) -> Vec<Activity>;

    /// Whether the last `read` left data unread.
    fn is_behind(&self) -> bool;
}

pub fn profile_of(program: &Path) -> Option<&'static Profile> {
    PROFILES.into_iter().find(|profile| (profile.is_program)(program))
}

pub fn is_named(program: &Path, name: &str) -> bool {
    program.file_stem().and_then(|stem| stem.to_str()).is_some_and(|stem| stem.trim_start_matches('.') == name)
}
