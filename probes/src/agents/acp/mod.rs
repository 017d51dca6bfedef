//! Reads the Agent Client Protocol in the output that we relay, and makes an agent of each session in it.
//!
//! An agent prints only its own half of the exchange. A client such as `acpx` prints both halves.
//!
//! The messages are read as plain JSON. The protocol's crate is large, and has usage only among its unstable features.

mod session;
mod tap;

pub use tap::Tap;

use super::adapter::Reading;
use super::agent::{Agent, AgentFlags, AgentRegistry};
use super::running::{RunningAgent, redacted};
use crate::json::{Field, chosen_fields, text};
use crate::redact;
use loopwarden_model::{Activity, AgentKind, Observation, Resource};
use serde_json::Value;
use session::Session;
use std::time::{Duration, Instant};

/// Past this many sessions, the one that has been silent for longest is forgotten.
const MAX_SESSIONS: usize = 256;
const NAME_WIDTH: usize = 40;
/// How often a stream of words is reported as a sign of work.
const STREAM_REPORTED_EVERY: Duration = Duration::from_secs(5);
/// A client answers so to an agent's extension that it does not know.
const METHOD_NOT_FOUND: i64 = -32601;

pub struct Acp {
    tap: Tap,
    /// The agent's `agentInfo`.
    info: Value,
    /// The session that had the last message comes last.
    sessions: Vec<Followed>,
}

struct Followed {
    session: Session,
    /// `None` until the session's first turn.
    reader: Option<Reader>,
}

enum Reader {
    /// An adapter reads the session, and only its requests for permission are taken from here.
    Adapter,
    Protocol {
        agent: Box<Agent>,
        reported: Option<Activity>,
        stream_reported_at: Instant,
    },
}

impl Acp {
    pub fn new(tap: Tap) -> Self {
        Self { tap, info: Value::Null, sessions: Vec::new() }
    }

    pub fn has_agents(&self) -> bool {
        self.sessions.iter().any(|followed| matches!(followed.reader, Some(Reader::Protocol { .. })))
    }

    pub fn forget_sessions(&mut self) {
        self.sessions.clear();
    }

    /// `running` are the agents that have an adapter.
    pub fn read(&mut self, running: &mut [RunningAgent], registry: &mut AgentRegistry) {
        let (messages, has_lost_any) = self.tap.take();
        let lines = messages.split_inclusive(|byte| *byte == b'\n');
        for message in lines.filter_map(|line| chosen_fields(line, |_| Field::Read)) {
            if message["result"]["agentInfo"].is_object() {
                self.info = message["result"]["agentInfo"].clone();
            }
            if let Some(place) = self.place_of(&message, registry) {
                let mut followed = self.sessions.remove(place);
                followed.read(&message, &self.info, running, registry);
                self.sessions.push(followed);
            }
        }
        for followed in &mut self.sessions {
            if let (true, Some(Reader::Protocol { agent, .. })) = (has_lost_any, &mut followed.reader) {
                followed.session.turn.turn_unknown();
                registry.take(agent, Reading::Missed("an ACP message was too long to read".to_owned()));
            }
            followed.report_activity(running, registry);
        }
    }

    /// The session that a message is about. A response names none, and its request may not have been printed.
    fn place_of(&mut self, message: &Value, registry: &mut AgentRegistry) -> Option<usize> {
        if let Some(method) = message["method"].as_str() {
            let id = message["params"]["sessionId"].as_str().filter(|_| method.starts_with("session/"))?;
            return Some(self.place_by_id(id, registry));
        } else if let Some(id) = message["result"]["sessionId"].as_str() {
            let place = self.place_by_id(id, registry);
            self.sessions[place].session.is_new = true;
            return None;
        } else if message["error"]["code"] == METHOD_NOT_FOUND {
            return None;
        }
        let asked = self.sessions.iter().rposition(|followed| followed.session.awaits(&message["id"]));
        asked.or_else(|| self.sessions.iter().rposition(|followed| followed.session.may_await_any()))
    }

    fn place_by_id(&mut self, id: &str, registry: &mut AgentRegistry) -> usize {
        self.sessions.iter().position(|followed| followed.session.id == id).unwrap_or_else(|| {
            if self.sessions.len() == MAX_SESSIONS
                && let Some(Reader::Protocol { agent, .. }) = self.sessions.remove(0).reader
            {
                registry.observations.push(agent.left());
            }
            self.sessions.push(Followed { session: Session::new(id), reader: None });
            self.sessions.len() - 1
        })
    }
}

impl Followed {
    fn read(&mut self, message: &Value, info: &Value, running: &[RunningAgent], registry: &mut AgentRegistry) {
        let readings = self.session.read(message);
        if self.reader.is_none() && !readings.is_empty() {
            self.reader = Some(self.choose_reader(info, running, registry));
        }
        let Some(Reader::Protocol { agent, reported, stream_reported_at }) = &mut self.reader else { return };
        for reading in readings {
            // A whole turn may fit between two looks, and its end must still be reported.
            reported.take_if(|_| matches!(reading, Reading::Prompt(_)));
            registry.take(agent, reading);
        }
        if self.session.activity().is_some_and(|activity| activity.is_at_rest()) {
            registry.report_last_words(agent);
        } else if stream_reported_at.elapsed() >= STREAM_REPORTED_EVERY {
            *stream_reported_at = Instant::now();
            let agent = Some(agent.name.clone());
            registry.observations.push(Observation::WorkSeen {
                agent,
                resource: Resource::Network,
                age: Duration::ZERO,
            });
        }
    }

    /// Chosen before the session's first tool has run, so a CLI that is running now is the agent, and not its tool.
    fn choose_reader(&self, info: &Value, running: &[RunningAgent], registry: &mut AgentRegistry) -> Reader {
        if !running.is_empty() || registry.last_left.as_ref().is_some_and(|(_, id)| *id == self.session.id) {
            return Reader::Adapter;
        }
        let name = redact::quote(info["name"].as_str().unwrap_or("acp"), NAME_WIDTH);
        let mut agent = registry.register(&name, AgentKind::Acp, None, AgentFlags::default());
        let version = info.get("version").map(text);
        registry.take(&mut agent, Reading::Conversation { id: self.session.id.clone(), version });
        Reader::Protocol { agent: Box::new(agent), reported: None, stream_reported_at: Instant::now() }
    }

    fn report_activity(&mut self, running: &mut [RunningAgent], registry: &mut AgentRegistry) {
        match &mut self.reader {
            Some(Reader::Adapter) => {
                let own = running.iter().position(|agent| agent.conversation.as_ref() == Some(&self.session.id));
                if let Some(place) = own.or((running.len() == 1).then_some(0)) {
                    running[place].asked_of_client = running[place].asked_of_client.take().or(self.session.request());
                }
            }
            Some(Reader::Protocol { agent, reported, .. }) => {
                if let Some(activity) = self.session.activity().filter(|now| Some(now) != reported.as_ref()) {
                    *reported = Some(activity.clone());
                    let (agent, activity) = (Some(agent.name.clone()), redacted(activity));
                    registry.observations.push(Observation::ActivityChanged { agent, activity, is_unseen: false });
                }
            }
            None => {}
        }
    }
}
