//! One live agent CLI: joins what its adapter reads with its screen and its processes into one activity.

use super::accounts::Billing;
use super::adapter::{Adapter, Profile, Reading};
use super::agent::{Agent, AgentFlags, AgentRegistry, QUOTE_WIDTH};
use super::dialogs::{self, Dialogs};
use super::routing;
use super::typing::{self, SendError};
use crate::isolation::Probe;
use crate::processes::{BACKGROUND_NAME, Entry, Tree};
use crate::screen::{Screen, Screens};
use crate::{redact, waiting};
use jiff::Timestamp;
use loopwarden_model::{Activity, AgentId, Answer, BranchRole, Observation, ProcessId};
use std::time::{Duration, Instant};

/// A process that ends sooner, such as `codex --version`, is not reported as an agent.
const MIN_LIFETIME: Duration = Duration::from_millis(1500);
/// If an agent works this long and no conversation is found, we report that we cannot find it.
const CONVERSATION_TIMEOUT: Duration = Duration::from_secs(30);

/// The longest delay between a tool call and our reading it from the transcript.
const TRANSCRIPT_LAG: Duration = Duration::from_secs(3);

pub struct RunningAgent {
    pub profile: &'static Profile,
    /// The launcher comes first.
    pub processes: Vec<ProcessId>,
    pub adapter: Box<dyn Adapter>,
    pub dialogs: Dialogs,
    pub agent: Option<Agent>,
    is_one_shot: bool,
    is_subscription: bool,
    flags: AgentFlags,
    pub conversation: Option<String>,
    /// The request for permission that the agent has sent to its ACP client, while that is unanswered.
    pub asked_of_client: Option<String>,
    account: String,
    found_at: Instant,
    /// Since when the agent has looked busy while its transcript shows no turn.
    unexplained_since: Option<Instant>,
    /// Since when a tool call has been open, without a break.
    calls_since: Option<Instant>,
    adapter_state: AdapterState,
    reported: Option<(Activity, bool)>,
    /// The adapter has panicked and has read nothing since, so its idea of the turn may be out of date.
    is_adapter_stale: bool,
}

#[derive(Clone, Copy, PartialEq)]
enum AdapterState {
    NoTurnYet,
    Followed,
    /// No turn was found, and that has been reported.
    NoConversation,
    UnknownVersion,
}

impl RunningAgent {
    pub fn new(profile: &'static Profile, launcher: &Entry, tree: &Tree, since: Timestamp) -> Self {
        let is_one_shot = (profile.is_one_shot)(launcher);
        let billing = (profile.billing)(&|name| launcher.variable(name));
        Self {
            profile,
            processes: vec![launcher.id],
            adapter: (profile.open)(launcher, since),
            dialogs: Dialogs::default(),
            agent: None,
            is_one_shot,
            is_subscription: matches!(billing, Some(Billing::Subscription(_))),
            flags: AgentFlags {
                is_detached: tree.ancestry(launcher).any(|above| above.name == BACKGROUND_NAME),
                is_interactive: !is_one_shot && launcher.screen_device().is_some(),
            },
            conversation: None,
            asked_of_client: None,
            account: routing::account_of_process(profile, launcher),
            found_at: Instant::now(),
            unexplained_since: None,
            calls_since: None,
            adapter_state: AdapterState::NoTurnYet,
            reported: None,
            is_adapter_stale: false,
        }
    }

    /// Whether to look again soon, so that a short conversation is not missed.
    pub fn expects_rows(&self) -> bool {
        self.is_behind()
            || self.is_one_shot
                && self.adapter_state == AdapterState::NoTurnYet
                && self.found_at.elapsed() < CONVERSATION_TIMEOUT
    }

    pub fn is_behind(&self) -> bool {
        !self.is_adapter_stale && self.adapter.is_behind()
    }

    /// `None` until the agent has been registered.
    pub fn name(&self) -> Option<AgentId> {
        Some(self.agent.as_ref()?.name.clone())
    }

    /// Each CLI gives a tool call a session of its own, and keeps its servers in its own.
    pub fn role_of_child(&self, child: &Entry, parent: &Entry) -> BranchRole {
        let home = |process: &Entry| Some(process.executable()?.parent()?.to_owned());
        let ships_with_it = child.name.starts_with(&self.profile.kind.to_string()) && home(child) == home(parent);
        match self.calls_since {
            _ if child.session == parent.session || ships_with_it || self.adapter_state != AdapterState::Followed => {
                BranchRole::Helper
            }
            Some(since) if child.age() <= since.elapsed() + TRANSCRIPT_LAG => BranchRole::Tool,
            // The call that started it may not have been read yet.
            _ if child.age() < TRANSCRIPT_LAG => BranchRole::Tool,
            _ => BranchRole::Leftover,
        }
    }

    /// `processes` is empty once the agent has ended.
    pub fn read(&mut self, processes: &[&Entry], tree: &Tree, screens: &mut Screens, registry: &mut AgentRegistry) {
        let mut readings = Vec::new();
        let name = self.name();
        let from_adapter = registry.panics.catch_for(Probe::ADAPTER, name.as_ref(), || {
            self.adapter.read(processes, &mut readings);
            self.adapter.activities()
        });
        self.is_adapter_stale = from_adapter.is_none() || self.is_adapter_stale && readings.is_empty();
        let from_adapter = from_adapter.filter(|_| !self.is_adapter_stale).unwrap_or_else(|| vec![Activity::Unknown]);
        // A pane's last capture may be older than the transcript.
        let says_dialog = matches!(from_adapter.first(), Some(Activity::Dialog { .. }));
        screens.must_be_fresh |= if self.dialogs.open.is_some() { !readings.is_empty() } else { says_dialog };
        for reading in &readings {
            if let Reading::Step { call, .. } = reading
                && self.dialogs.open.is_some()
                && let Some(command) = crate::steps::shell_command(&call.input)
            {
                self.dialogs.note_ended_command(&command);
            }
        }
        let now = processes.first().map(|launcher| {
            let read = || {
                let screen = screens.read(processes);
                let (activity, is_unseen) = self.activity(launcher, processes, tree, screen.as_ref(), &from_adapter);
                let title = if let Activity::Dialog { text } = &activity { Some(text.as_str()) } else { None };
                let screen = screen.filter(|screen| title.is_some() && (self.profile.dialog)(screen).is_some());
                let shown = screen.map(|screen| self.profile.dialog_layout.read(&screen));
                self.dialogs.update(title, shown, &registry.request_ids);
                (activity, is_unseen)
            };
            registry.panics.catch_for(Probe::ACTIVITY, name.as_ref(), read).unwrap_or((Activity::Unknown, true))
        });
        self.check_adapter(&mut readings, !from_adapter.is_empty(), now.is_none());
        let is_call = |activity: &Activity| matches!(activity, Activity::RunningTool { .. } | Activity::Dialog { .. });
        let has_call = from_adapter.iter().any(is_call);
        self.calls_since = has_call.then(|| self.calls_since.unwrap_or_else(Instant::now));
        if readings.is_empty() && self.agent.is_none() && (now.is_none() || self.found_at.elapsed() < MIN_LIFETIME) {
            return;
        }
        for reading in &readings {
            if let Reading::Conversation { id, .. } = reading {
                self.conversation = Some(id.clone());
            } else if matches!(reading, Reading::Prompt(_) | Reading::Continued { .. }) {
                // A whole turn may fit between two looks. Report its end although the agent was idle at both.
                self.reported = None;
            }
        }
        let has_ended = now.is_none() && !self.is_behind();
        let unfinished = if has_ended && !self.is_adapter_stale { self.adapter.unfinished_work() } else { Vec::new() };
        let agent = self.register(registry);
        for reading in readings {
            registry.take(agent, reading);
        }
        if has_ended || now.as_ref().is_some_and(|(activity, _)| has_ended_turn(activity)) {
            registry.report_last_words(agent);
        }
        registry.observations.extend(unfinished.iter().map(|work| Observation::WorkLeftUnfinished {
            agent: agent.name.clone(),
            work: redact::quote(work, QUOTE_WIDTH),
        }));
        let agent = agent.name.clone();
        if self.dialogs.take_change() {
            let request = self.dialogs.open.as_ref().map(|open| dialogs::redacted(&open.request));
            registry.observations.push(Observation::DialogChanged { agent: agent.clone(), request });
        }
        if let Some((activity, is_unseen)) = now.filter(|now| self.reported.as_ref() != Some(now)) {
            // The transcript shows a call before its hook has had the chance to refuse it.
            if let (Activity::RunningTool { .. }, Some(Activity::RunningTool { call })) =
                (&activity, from_adapter.first())
                && !registry.is_hooked
            {
                // A title is the tool's name followed by its JSON input.
                let object = call.split_once(' ').map(|(_, input)| input).filter(|input| input.starts_with("{\""));
                registry.check_command_isolated(object.unwrap_or(call));
            }
            self.reported = Some((activity.clone(), is_unseen));
            registry.observations.push(Observation::ActivityChanged { agent: Some(agent), activity, is_unseen });
        }
    }

    pub fn register(&mut self, registry: &mut AgentRegistry) -> &mut Agent {
        let (kind, launcher) = (self.profile.kind, self.processes[0]);
        let agent = self.agent.get_or_insert_with(|| {
            let agent = registry.register_cli(kind, self.conversation.as_ref(), launcher, self.flags);
            let account = Observation::AccountFound { agent: agent.name.clone(), account: self.account.clone() };
            registry.observations.extend((!agent.is_command).then_some(account));
            agent
        });
        agent.is_subscription = self.is_subscription;
        agent
    }

    /// The API error that ended the turn of a headless agent.
    pub fn final_error(&self) -> Option<String> {
        match (!self.is_adapter_stale).then(|| self.adapter.activities())?.into_iter().next() {
            Some(Activity::IdleAfterError { error }) if self.is_one_shot => Some(error),
            _ => None,
        }
    }

    pub fn is_interactive(&self) -> bool {
        self.flags.is_interactive
    }

    /// Whether the agent waits for a prompt, going by its transcript and last reported activity.
    pub fn is_at_rest(&self) -> Result<(), SendError> {
        match self.reported {
            _ if self.adapter_state == AdapterState::UnknownVersion => {
                Err("this version of the agent is not known, so its dialogs cannot be recognised; type at its terminal"
                    .into())
            }
            Some((Activity::Dialog { .. }, _)) => Err(SendError::DialogOpen),
            _ if self.adapter.activities().first().is_none_or(Activity::is_at_rest) => Ok(()),
            _ => Err(SendError::BUSY),
        }
    }

    /// Gives a person's answer to the open dialog, which the caller has just seen. Returns any words that the dialog
    /// could not take, and that are left for the prompt.
    pub fn answer<'a>(
        &mut self,
        answer: &'a Answer,
        tree: &Tree,
        screens: &mut Screens,
    ) -> Result<Option<&'a str>, String> {
        let is_question = self.dialogs.open.as_ref().is_some_and(|open| open.request.is_question);
        if is_question && *answer == Answer::Approve {
            return Err("the agent asks a question; `reply` with a choice or your own words".to_owned());
        }
        if self.dialogs.answer_by_hook(answer) {
            return Ok(None);
        }
        let shown = self.dialogs.open.as_ref().and_then(|open| open.shown.as_ref());
        let shown = shown.ok_or("the dialog cannot be seen, so it can be answered only at the agent's terminal")?;
        // Before the first turn, a dialog asks about trust, a login or an update, and Escape may end the agent.
        if self.adapter_state != AdapterState::Followed {
            return Err("this dialog is not about a call; answer it at the agent's terminal".to_owned());
        }
        // Two requests that differ only in what is hidden cannot be told apart.
        if *answer == Answer::Approve
            && shown.is_cut
            && !self.dialogs.open.as_ref().is_some_and(|open| open.is_announced)
        {
            return Err(
                "the dialog hides a part of its request, so it can be allowed only at the agent's terminal".to_owned()
            );
        }
        let keys = self.profile.dialog_layout.keys(shown, answer)?;
        let pressed = typing::answer_dialog(self.profile, &tree.only(&self.processes), screens, shown, &keys);
        pressed.map_err(|error| format!("{error:#}"))?;
        Ok(if let (Answer::Reply(words), false) = (answer, shown.request.is_question) { Some(words) } else { None })
    }

    /// Falls back on the generic evidence, and says so, when the adapter cannot be relied on.
    fn check_adapter(&mut self, readings: &mut Vec<Reading>, has_turn: bool, has_ended: bool) {
        let (kind, known) = (self.profile.kind, self.profile.major_version);
        let mut versions = readings.iter().filter_map(|reading| match reading {
            Reading::Conversation { version, .. } => version.as_ref(),
            _ => None,
        });
        if let Some(version) = versions.find(|version| version.split('.').next() != Some(known)) {
            let version = redact::quote(version, 40);
            readings.push(Reading::Missed(format!(
                "{kind} {version} is not a known version ({known}.x), so only output, files and resource use show its progress"
            )));
            self.adapter_state = AdapterState::UnknownVersion;
        }
        let is_lost = self.unexplained_since.is_some_and(|since| since.elapsed() > CONVERSATION_TIMEOUT);
        if self.adapter_state == AdapterState::UnknownVersion {
            readings.retain(|reading| !matches!(reading, Reading::Step { .. }));
        } else if has_turn {
            self.adapter_state = AdapterState::Followed;
        } else if self.adapter_state != AdapterState::NoConversation
            && (is_lost || has_ended && self.is_one_shot && self.agent.is_some())
        {
            self.adapter_state = AdapterState::NoConversation;
            readings.push(Reading::Missed(format!(
                "{kind}'s transcript was not found, so only output, files and resource use show its progress"
            )));
        }
    }

    fn activity(
        &mut self,
        launcher: &Entry,
        processes: &[&Entry],
        tree: &Tree,
        screen: Option<&Screen>,
        from_adapter: &[Activity],
    ) -> (Activity, bool) {
        let has_interface = !self.is_one_shot && launcher.screen_device().is_some();
        let screen = screen.filter(|_| has_interface);
        let looks_busy = screen.is_some_and(self.profile.is_busy);
        let mut activities = from_adapter.iter().filter(|_| self.adapter_state != AdapterState::UnknownVersion);
        let from_adapter = activities.next().cloned();
        // Listing its descriptors takes processor time from a CLI that is still loading.
        let is_slow_start = from_adapter.is_none() && self.is_one_shot && self.found_at.elapsed() >= MIN_LIFETIME;
        let reads_stdin = is_slow_start && processes.iter().any(|process| waiting::reads_stdin(process));
        let seems_at_work = from_adapter.is_none() && looks_busy
            || is_slow_start && !reads_stdin && processes.iter().any(|process| has_socket(process));
        self.unexplained_since = seems_at_work.then(|| self.unexplained_since.unwrap_or_else(Instant::now));
        let from_adapter = match from_adapter {
            Some(main) if has_ended_turn(&main) && activities.any(|other| !other.is_at_rest()) => {
                Some(Activity::RunningTool { call: "a sub-agent".to_owned() })
            }
            main => main,
        };
        let announced =
            || self.dialogs.certain().map(loopwarden_model::AgentRequest::summary).or(self.asked_of_client.clone());
        let activity = match (screen.and_then(self.profile.dialog).or_else(announced), from_adapter) {
            (Some(text), Some(Activity::RunningTool { .. } | Activity::Dialog { .. } | Activity::Thinking) | None) => {
                Activity::Dialog { text }
            }
            (_, Some(Activity::RunningTool { call })) => {
                let family = tree.family(|entry| entry.id == launcher.id);
                let tools = family.into_iter().filter(|entry| !self.processes.contains(&entry.id));
                let is_waiting = |tool: &Entry| waiting::is_pager_or_editor(tool) || waiting::reads_terminal(tool);
                waiting::find_blocked(tools, tree, is_waiting).unwrap_or(Activity::RunningTool { call })
            }
            (_, Some(Activity::Idle)) if self.is_one_shot => Activity::Finished { error: None },
            (_, Some(Activity::IdleAfterError { error })) if self.is_one_shot => {
                Activity::Finished { error: Some(error) }
            }
            (_, None) if self.is_one_shot && matches!(self.adapter_state, AdapterState::NoTurnYet) => {
                Activity::Starting { reads_stdin }
            }
            (_, None) if self.is_one_shot || looks_busy => Activity::Unknown,
            (None, Some(Activity::Idle) | None) => match screen.and_then(Screen::typed) {
                Some(text) if !looks_busy => Activity::Unsent { text: text.to_owned() },
                _ => Activity::Idle,
            },
            (_, Some(other)) => other,
        };
        // An interface that does not say that it is busy may be asking something in words that we do not know.
        (redacted(activity), has_interface && !looks_busy)
    }
}

fn has_ended_turn(activity: &Activity) -> bool {
    activity.is_at_rest()
        || matches!(activity, Activity::Unsent { .. } | Activity::Finished { .. } | Activity::AwaitingBackground { .. })
}

fn has_socket(process: &Entry) -> bool {
    process.descriptors().any(|(number, target)| number > 2 && target.to_string_lossy().starts_with("socket:"))
}

pub fn redacted(mut activity: Activity) -> Activity {
    if let Activity::RunningTool { call: text }
    | Activity::AwaitingBackground { command: text }
    | Activity::Retrying { error: text, .. }
    | Activity::Dialog { text }
    | Activity::IdleAfterError { error: text }
    | Activity::Unsent { text }
    | Activity::Finished { error: Some(text) } = &mut activity
    {
        *text = redact::quote(text, QUOTE_WIDTH);
    }
    activity
}
