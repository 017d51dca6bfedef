//! What the keeper does when a command on its socket asks, and the same deeds when the engine does.

use super::event_loop::{Event, EventLoop};
use super::process::pause::Pause;
use super::workers::probes::{self, PendingInput};
use crate::checkpoint::Occasion;
use crate::ipc::control::{self, Reply, Request};
use crate::os::signals::ReceivedSignal;
use loopwarden_model::{AgentId, Answer, Observation, Process};
use loopwarden_probes::redact;
use nix::libc::SIGCONT;
use std::os::unix::net::UnixStream;
use std::time::{Duration, Instant};

const ANSWER_WIDTH: usize = 8000;

impl EventLoop {
    pub fn obey(&mut self, request: Request, by: Option<Process>, client: UnixStream) {
        let reply = match request {
            Request::Send { agent, text, wait } => {
                let done = Box::new(move |sent: Reply| drop(control::send(&client, &sent)));
                return self.type_in(agent, text, wait, done);
            }
            Request::Stop => {
                self.observe(Observation::StopRequested { by });
                Ok(())
            }
            Request::Attach => Err("only a run started with --detach or --pty has a terminal to attach to".to_owned()),
            _ if !self.run.recorder.engine.is_running() => Err("the run is ending".to_owned()),
            Request::Pause if self.agent_process.is_none() => Err("no agent is running just now".to_owned()),
            Request::Pause => {
                self.freeze(format!("paused{}", by.map(|process| format!(" by {process}")).unwrap_or_default()));
                Ok(())
            }
            Request::Resume => {
                self.turn.take().inspect(|_| self.observe(Observation::Admitted));
                self.resume();
                // After Ctrl-Z it was the terminal that stopped it, and not we.
                self.pass_on(&ReceivedSignal { number: SIGCONT, sender: None, from_kernel: false });
                Ok(())
            }
            Request::Answer { incident, answer, by } => self.take_answer(incident, answer, by),
            Request::Fail { log } => {
                self.observe(Observation::FailureReported { log });
                Ok(())
            }
        };
        let _ = control::send(&client, &reply);
    }

    fn take_answer(&mut self, incident: String, answer: Answer, by: String) -> Reply {
        let answer = match answer {
            Answer::Reply(text) => {
                self.run.recorder.engine.hinders_reply().map_or(Ok(()), Err)?;
                Answer::Reply(redact::text(&text[..text.floor_char_boundary(ANSWER_WIDTH)]))
            }
            other => other,
        };
        self.observe(Observation::Answered { incident, answer, by });
        Ok(())
    }

    pub fn freeze(&mut self, reason: String) {
        if self.pause.is_none() {
            self.pause = Some(Pause::begin(self.sparing.clone()));
            self.workers.checkpoint(Occasion::Routine);
            self.observe(Observation::RunPaused { reason });
        }
    }

    fn type_in(&mut self, agent: Option<AgentId>, text: String, wait: Duration, done: Box<dyn FnOnce(Reply) + Send>) {
        if self.agent_process.is_none() || self.pause.is_some() {
            return done(Err("its agent is not running just now".to_owned()));
        }
        self.workers.ask_watcher(probes::Request::Send(PendingInput {
            agent,
            text,
            until: Instant::now() + wait,
            done,
        }));
    }

    /// For the engine, which is told how it went.
    pub fn send(&mut self, agent: Option<AgentId>, text: String) {
        let (events, excerpt) = (self.workers.events.clone(), redact::quote(&text, 200));
        let done = move |sent: Reply| {
            events.offer(Event::Observed(Observation::MessageSent { text: excerpt, problem: sent.err() }));
        };
        self.type_in(agent, text, self.run.policy.quota.confirm.0, Box::new(done));
    }
}
