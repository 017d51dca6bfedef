//! What every adapter offers.

use super::accounts::{Billing, Variables};
use super::dialogs::DialogLayout;
use super::hooks::HookSupport;
use super::past::Archive;
use super::routing::Router;
use crate::processes::Entry;
use crate::screen::Screen;
use crate::steps::Call;
use jiff::Timestamp;
use loopwarden_model::{Activity, AgentKind, Ending, ModelCall, ProviderError, Quota};
use std::ffi::OsString;
use std::path::{Path, PathBuf};

macro_rules! define_profiles {
    ($($kind:ident: $module:ident,)*) => {
        pub const PROFILES: [&Profile; [$(AgentKind::$kind),*].len()] = [$(&super::$module::PROFILE),*];
    };
}

loopwarden_model::agent_clis!(define_profiles);

/// What we know about one agent CLI: how to recognise, read, resume and route it.
pub struct Profile {
    pub kind: AgentKind,
    /// Another major version may give the same transcript rows another meaning.
    pub major_version: &'static str,
    pub is_program: fn(&Path) -> bool,
    /// Whether this process was started to give one answer and then exit.
    pub is_one_shot: fn(&Entry) -> bool,
    /// Looks only at the bottom of the screen, since text from the model or a tool appears above it.
    pub is_busy: fn(&Screen) -> bool,
    pub dialog: fn(&Screen) -> Option<String>,
    pub dialog_layout: DialogLayout,
    pub hooks: HookSupport,
    /// The text before the cursor when the input box is empty.
    pub prompt_signs: &'static [&'static str],
    pub resume: Resume,
    /// Reads the errors that the CLI reports only by its exit status and its output.
    pub read_ending: fn(&Ending, &str, &mut Vec<Reading>),
    pub archive: Archive,
    pub route: fn(&mut Router<'_>),
    /// The login and settings files that the CLI must be able to read.
    pub known_files: fn(Variables<'_>) -> Vec<PathBuf>,
    /// How the names of the CLI's own variables begin.
    pub variable_prefix: &'static str,
    /// The secret variables that the CLI prefers to its stored login.
    pub login_variables: &'static [&'static str],
    pub billing: fn(Variables<'_>) -> Option<Billing>,
    /// Rows from before the timestamp are the history of a resumed conversation.
    pub open: fn(&Entry, Timestamp) -> Box<dyn Adapter>,
}

/// Rewrites a command line to give a message to a conversation, or with no id to a new one. `None` if it cannot.
pub type Resume = fn(&mut Vec<OsString>, Option<&str>, &str) -> Option<()>;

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
    /// A later reading with the same id may have larger counts.
    Usage {
        id: Option<String>,
        call: ModelCall,
    },
    Quota(Quota),
    /// A person's prompt.
    Prompt(String),
    /// A model call that answers neither a tool nor a person. `text` is what would have to be new for it to be of use.
    Continued {
        thread: String,
        by: String,
        text: String,
    },
    /// Words of the model in the main conversation.
    Said(String),
    /// A call that the CLI refused, by its title.
    Denied {
        id: Option<String>,
        call: String,
    },
    Context {
        model: Option<String>,
        used: u64,
        limit: Option<u64>,
    },
    Compacted {
        is_counted: bool,
    },
    OwnLimit(String),
    ApiError(String, Option<ProviderError>),
    /// The error just before was about the request itself.
    Rejected,
    /// The kind of a row that the adapter does not know.
    UnknownRow(String),
    Missed(String),
}

pub trait Adapter: Send {
    /// `processes` are the agent's launcher and what it launched; none once they have ended.
    fn read(&mut self, processes: &[&Entry], readings: &mut Vec<Reading>);

    /// The main conversation's activity, then each sub-agent's. Empty until a turn has been read.
    fn activities(&self) -> Vec<Activity>;

    /// The background work that would be cut off if the agent ended now, in words.
    fn unfinished_work(&self) -> Vec<String> {
        Vec::new()
    }

    /// A hook has named the conversation and its transcript. Only a CLI that has no surer sign needs this.
    fn take_conversation(&mut self, _id: String, _transcript: PathBuf) {}

    /// Whether the last `read` left data unread.
    fn is_behind(&self) -> bool;
}

pub fn profile_of(program: &Path) -> Option<&'static Profile> {
    PROFILES.into_iter().find(|profile| (profile.is_program)(program))
}

pub fn is_named(program: &Path, name: &str) -> bool {
    program.file_stem().and_then(|stem| stem.to_str()).is_some_and(|stem| stem.trim_start_matches('.') == name)
}

impl Reading {
    pub fn step(id: Option<String>, thread: &str, call: Call, is_denied: bool) -> impl Iterator<Item = Self> + use<> {
        let denied =
            is_denied.then(|| Self::Denied { id: id.as_ref().map(|id| format!("denied {id}")), call: call.title() });
        [Self::Step { id, thread: thread.to_owned(), call }].into_iter().chain(denied)
    }

    /// The readings for a failed call. `is_invalid`: the CLI or the status says that the request itself is at fault.
    pub fn failure(
        error: String,
        provider_error: Option<ProviderError>,
        is_invalid: bool,
    ) -> impl Iterator<Item = Self> {
        let rejected = (is_invalid && provider_error.is_none()).then_some(Self::Rejected);
        [Self::ApiError(error, provider_error)].into_iter().chain(rejected)
    }
}
