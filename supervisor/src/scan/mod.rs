//! Reads past conversations on all cores, and adds them up. The names of serialized fields are public interface.

mod conversation;

pub use conversation::ConversationReport;

use conversation::Replay;
use jiff::Timestamp;
use jiff::tz::TimeZone;
use loopwarden_model::{AgentKind, ModelCall, Observation, Usage};
use loopwarden_policies::Policy;
use loopwarden_probes::agents::past::{Conversation, Found, Past};
use loopwarden_probes::shell::{CommandMatcher, Places};
use loopwarden_probes::steps::RecentDigests;
use serde::Serialize;
use std::collections::{BTreeMap, BTreeSet};
use std::sync::mpsc::sync_channel;

const MAX_READERS: usize = 8;
/// How many conversations a reader may be ahead.
const READ_AHEAD: usize = 8;
/// A fork's copied rows are recognised among at least this many of the calls and steps before them.
const IDS_REMEMBERED: usize = 1_000_000;

#[derive(Default, Serialize)]
pub struct Scan {
    pub usage: Usage,
    pub model_calls: u64,
    /// The part of `usage.input_tokens` that was written to the cache.
    pub cache_write_tokens: u64,
    /// Calls that a CLI does not record: those that compact a context.
    pub unmetered_calls: u64,
    pub unpriced_models: BTreeSet<String>,
    /// By local date, by directory and by model.
    pub days: BTreeMap<String, Spending>,
    pub projects: BTreeMap<String, Spending>,
    pub models: BTreeMap<String, Spending>,
    /// For each CLI, how many rows of each kind were not understood.
    pub unknown_rows: BTreeMap<AgentKind, BTreeMap<String, u64>>,
    /// The files and lines that could not be read.
    pub unreadable: Vec<String>,
    pub conversations: Vec<ConversationReport>,
}

#[derive(Default, Serialize)]
pub struct Spending {
    pub usage: Usage,
    /// The conversation with the largest part in it.
    pub top_conversation: String,
    #[serde(skip)]
    top: Usage,
    /// The conversation that is being added, and its part so far.
    #[serde(skip)]
    current: (String, Usage),
}

/// Orders by cost, and by tokens where there is none.
pub fn size(usage: &Usage) -> (f64, u64) {
    (usage.cost.as_ref().map_or(0.0, |cost| cost.amount), usage.tokens.spent())
}

impl Spending {
    fn add(&mut self, conversation: &str, call: &ModelCall) {
        if self.current.0 != conversation {
            self.current = (conversation.to_owned(), Usage::default());
        }
        self.usage += call;
        self.current.1 += call;
        if size(&self.current.1) >= size(&self.top) {
            (self.top_conversation, self.top) = self.current.clone();
        }
    }
}

fn command_matcher(conversation: &Conversation, policy: &Policy) -> Option<CommandMatcher> {
    policy.risk.forbids_commands().then(|| {
        let patterns = policy.risk.commands.clone();
        let is_listed = Box::new(move |command: &str| patterns.matches_text(command));
        let places = conversation.main().directory.as_deref().map(Places::around);
        CommandMatcher::new(is_listed, policy.risk.destructive_commands, places)
    })
}

/// `policy` must have no patience set: a transcript does not show the work that excuses a silence.
pub fn scan(found: Found, policy: &Policy, since: Timestamp, mut on_progress: impl FnMut(u64)) -> Scan {
    let mut scan = Scan { unreadable: found.unreadable, ..Scan::default() };
    let mut seen = RecentDigests::<IDS_REMEMBERED>::default();
    let readers = std::thread::available_parallelism().map_or(1, usize::from).min(MAX_READERS);
    let conversations = &found.conversations;
    std::thread::scope(|scope| {
        let start_reader = |first| {
            let (sender, receiver) = sync_channel(READ_AHEAD);
            let read = |conversation: &Conversation| conversation.read(command_matcher(conversation, policy));
            scope.spawn(move || {
                conversations.iter().skip(first).step_by(readers).try_for_each(|each| sender.send(read(each))).is_ok()
            });
            receiver
        };
        let receivers: Vec<_> = (0..readers).map(start_reader).collect();
        for (conversation, receiver) in conversations.iter().zip(receivers.iter().cycle()) {
            let Ok(mut past) = receiver.recv() else { break };
            past.events.retain(|event| event.at >= since && event.id.is_none_or(|id| !seen.contains(id)));
            for id in past.events.iter().filter_map(|event| event.id) {
                seen.insert(id);
            }
            scan.add(conversation, past, policy);
            on_progress(conversation.bytes());
        }
    });
    if let Some(cost) = &mut scan.usage.cost {
        cost.partial |= scan.unmetered_calls > 0
            || !scan.unreadable.is_empty()
            || scan.conversations.iter().any(|each| each.lacks_sub_agents);
    }
    scan
}

impl Scan {
    fn add(&mut self, conversation: &Conversation, past: Past, policy: &Policy) {
        for (kind, rows) in past.unknown_rows {
            *self.unknown_rows.entry(conversation.kind()).or_default().entry(kind).or_default() += rows;
        }
        let Some(first) = past.events.first() else { return };
        let mut replay = Replay::new(conversation, first.at, policy);
        let zone = TimeZone::system();
        for mut event in past.events {
            policy.add_model_facts(&mut event.observation);
            if let Observation::TokensUsed { call, .. } = &event.observation {
                self.add_call(&replay.report, zone.to_datetime(event.at).date().to_string(), call);
            } else if let Observation::ReadingMissed { reason, .. } = &event.observation
                && self.unreadable.last() != Some(reason)
            {
                self.unreadable.push(reason.clone());
            }
            replay.take(event.at, &event.observation);
        }
        let report = ConversationReport { lacks_sub_agents: past.lacks_sub_agents, ..replay.finish() };
        self.unmetered_calls += report.unmetered_calls;
        if report.model_calls + report.prompts + report.steps > 0 {
            self.conversations.push(report);
        }
    }

    fn add_call(&mut self, conversation: &ConversationReport, day: String, call: &ModelCall) {
        let model = call.model.clone().unwrap_or_else(|| "unnamed".to_owned());
        self.usage += call;
        self.model_calls += call.count();
        self.cache_write_tokens = self.cache_write_tokens.saturating_add(call.cache_write_tokens);
        if call.cost.as_ref().is_none_or(|cost| cost.assumed) {
            self.unpriced_models.insert(model.clone());
        }
        let project = conversation.directory.clone().unwrap_or_else(|| "unknown".to_owned());
        for (groups, key) in [(&mut self.days, day), (&mut self.projects, project), (&mut self.models, model)] {
            groups.entry(key).or_default().add(&conversation.id, call);
        }
    }
}
