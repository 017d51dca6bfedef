//! Answers the commands that arrive on the run's socket, and types messages at the agent's prompt.

use super::event_loop::EventLoop;
use super::events::Event;
use super::watch::ONLY_WATCHED;
use super::workers::probes::{self, PendingAnswer, PendingInput};
use crate::ipc::control::{Reply, Request};
use crate::ipc::framing;
use crate::os::signals::ReceivedSignal;
use loopwarden_model::text::excerpt;
use loopwarden_model::{AgentId, Answer, Observation, Process, SensitiveText};
use loopwarden_probes::excerpts::sensitive;
use loopwarden_probes::redact;
use std::os::unix::net::UnixStream;
use std::time::{Duration, Instant};

/// What the engine is told of a request. `None` for the requests that do not concern the engine.
pub fn observation_of(request: &Request, by: Option<Process>) -> Option<Observation> {
    Some(match request {
        Request::Stop => Observation::StopRequested { by, person: None },
        Request::Pause => Observation::PauseRequested { by, person: None },
        Request::OnBehalf { person, request } => {
            let mut observation = observation_of(request, by)?;
            if let Observation::StopRequested { person: named, .. }
            | Observation::PauseRequested { person: named, .. } = &mut observation
            {
                *named = Some(redact::quote(person, 200));
            }
            observation
        }
        Request::Resume => Observation::ResumeRequested,
        Request::Answer { incident, answer, by } => {
            Observation::Answered { incident: incident.clone(), answer: answer.with_text(sensitive), by: by.clone() }
        }
        // The sender redacted the log without the variables of this run.
        Request::Fail { log, original } => Observation::FailureReported {
            log: SensitiveText::new(original.as_ref().unwrap_or(log).clone(), redact::text(log)),
        },
        Request::AnswerAgent { request, answer, by } => {
            Observation::RequestAnswered { request: *request, answer: answer.with_text(sensitive), by: by.clone() }
        }
        Request::Attach | Request::Screen | Request::Send { .. } | Request::Hook { .. } => return None,
    })
}

impl EventLoop {
    pub fn take_request(&mut self, request: Request, by: Option<Process>, client: UnixStream) {
        if matches!(request, Request::Screen) && !self.run.is_watched {
            let done =
                move |text| drop(framing::send(&client, &Reply::Ok(())).and_then(|()| framing::send(&client, &text)));
            return self.workers.ask_probes(probes::Request::Screen(Box::new(done)));
        }
        let reply = move |reply: Reply| drop(framing::send(&client, &reply));
        match (observation_of(&request, by), request) {
            (_, Request::Stop) if self.run.is_watched => {
                self.observe(Observation::WatchEnded { has_ended: false });
                reply(Ok(()));
            }
            _ if self.run.is_watched => reply(Err(ONLY_WATCHED.to_owned())),
            (Some(answered), Request::AnswerAgent { request, answer, .. }) => {
                self.answer_request(PendingAnswer { request, answer, answered, done: Box::new(reply) });
            }
            (Some(command), _) => reply(self.take_command(command)),
            (None, Request::Send { agent, text, wait }) => self.type_in(agent, text, wait, Box::new(reply)),
            (None, _) => reply(Err("only a run started with --detach or --pty has a terminal to attach to".to_owned())),
        }
    }

    /// The command has taken effect by the time that its sender gets the reply.
    fn take_command(&mut self, command: Observation) -> Reply {
        self.run.recorder.engine.refusal(&command).map_or(Ok(()), Err)?;
        let is_reply = matches!(command, Observation::Answered { answer: Answer::Reply(_), .. });
        if is_reply && self.agent.is_none() && self.streams.is_none() {
            return Err("this run cannot start its agent again; wait for it to end, and then try again".to_owned());
        }
        self.is_hurried |= matches!(command, Observation::StopRequested { .. });
        let is_resume = command == Observation::ResumeRequested;
        self.observe(command);
        self.carry_out_actions();
        if is_resume {
            // Thawing continues only the processes that we stopped, and job control may have stopped the agent.
            self.pass_on(&ReceivedSignal::CONTINUE);
        }
        Ok(())
    }

    /// The engine decides on a call that it holds. A dialog's answer is observed only once the dialog has taken it.
    fn answer_request(&mut self, pending: PendingAnswer) {
        self.check_held_call(pending.request);
        let engine = &self.run.recorder.engine;
        if engine.holds_call(pending.request) || engine.refusal(&pending.answered).is_some() {
            (pending.done)(self.take_command(pending.answered));
        } else {
            self.workers.ask_probes(probes::Request::Answer(Box::new(pending)));
        }
    }

    fn type_in(&mut self, agent: Option<AgentId>, text: String, wait: Duration, done: Box<dyn FnOnce(Reply) + Send>) {
        if self.agent.is_none() || self.pause.is_some() {
            return done(Err("its agent is not running just now".to_owned()));
        }
        self.workers.ask_probes(probes::Request::Send(PendingInput {
            follows_answer: false,
            agent,
            text,
            until: Instant::now() + wait,
            done,
        }));
    }

    /// Types the engine's message, and tells the engine how that went.
    pub fn send_to_agent(&mut self, agent: Option<AgentId>, text: &SensitiveText) {
        let events = self.workers.events.clone();
        let quote = excerpt(text.redacted(), 200);
        let done = move |sent: Reply| {
            events.send_now(Event::Observed(Observation::MessageSent { text: quote, problem: sent.err() }));
        };
        self.type_in(agent, text.original().to_owned(), self.run.policy.quota.confirm.0, Box::new(done));
    }
}
