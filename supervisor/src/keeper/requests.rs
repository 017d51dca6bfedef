//! What the keeper does when it is asked: by a command on its socket, by the daemon, or by the engine between attempts.

use super::conductor::{Conductor, Event, Task};
use super::pause::Pause;
use super::workers::{self, Letter};
use crate::checkpoint::Occasion;
use crate::link::control::{self, Reply, Request};
use crate::link::daemon::Line;
use crate::signals::Arrival;
use jiff::Timestamp;
use loopwarden_model::{AgentId, Answer, Directive, Observation, Process, Word};
use loopwarden_probes::redact;
use nix::libc::SIGCONT;
use std::os::unix::net::UnixStream;
use std::time::{Duration, Instant};

/// The monotonic clock stops while the host sleeps, so a wait for a time of day looks at the wall this often.
const WALL_CLOCK_EVERY: Duration = Duration::from_secs(20);
const ANSWER_WIDTH: usize = 8000;

#[derive(Clone, Copy, PartialEq)]
pub enum Turn {
    NotBefore(Timestamp),
    AskedFor,
}

impl Conductor {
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
            Request::Pause if self.job.is_none() => Err("no agent is running just now".to_owned()),
            Request::Pause => {
                self.freeze(format!("paused{}", by.map(|process| format!(" by {process}")).unwrap_or_default()));
                Ok(())
            }
            Request::Resume => {
                self.turn.take().inspect(|_| self.observe(Observation::TurnCame));
                self.resume();
                // After Ctrl-Z it was the terminal that stopped it, and not we.
                self.pass_on(&Arrival { number: SIGCONT, sender: None, from_kernel: false });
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
            self.crew.checkpoint(Occasion::Routine);
            self.observe(Observation::RunPaused { reason });
        }
    }

    fn type_in(&mut self, agent: Option<AgentId>, text: String, wait: Duration, done: Box<dyn FnOnce(Reply) + Send>) {
        if self.job.is_none() || self.pause.is_some() {
            return done(Err("its agent is not running just now".to_owned()));
        }
        self.crew.ask_watcher(workers::Request::Send(Letter { agent, text, until: Instant::now() + wait, done }));
    }

    /// For the engine, which is told how it went.
    pub fn send(&mut self, agent: Option<AgentId>, text: String) {
        let (events, excerpt) = (self.crew.events.clone(), redact::quote(&text, 200));
        let done = move |sent: Reply| {
            events.offer(Event::Observed(Observation::MessageSent { text: excerpt, problem: sent.err() }));
        };
        self.type_in(agent, text, self.run.policy.quota.confirm.0, Box::new(done));
    }

    pub fn turn_is_due(&self) -> Option<Instant> {
        let Some(Turn::NotBefore(due)) = self.turn else { return None };
        Some(Instant::now() + WALL_CLOCK_EVERY.min(due.duration_since(Timestamp::now()).try_into().unwrap_or_default()))
    }

    pub fn ask_for_turn_if_due(&mut self) {
        if matches!(self.turn, Some(Turn::NotBefore(due)) if due <= Timestamp::now()) {
            self.turn = Some(Turn::AskedFor);
            match &self.run.links.liaison {
                Some(liaison) => liaison.ask_for_turn(),
                None => self.follow(Directive::Go),
            }
        }
    }

    pub fn follow(&mut self, directive: Directive) {
        match directive {
            Directive::Budget { summary, is_spent } => {
                self.run.recorder.voice.say(summary.clone());
                self.observe(Observation::BudgetReached { summary, is_spent, is_shared: true });
            }
            _ if self.turn != Some(Turn::AskedFor) => {}
            Directive::Go => {
                self.turn = None;
                self.observe(Observation::TurnCame);
            }
            Directive::Wait(reason) if self.job.is_none() => {
                self.observe(Observation::RunQueued { reason, process: super::own_process() });
            }
            Directive::Refuse(cause) => self.observe(Observation::LaunchRefused(cause)),
            Directive::Wait(_) | Directive::Call { .. } => {}
        }
    }

    pub fn keep_in_touch(&self, line: Option<Line>) {
        let Some((liaison, events)) = self.run.links.liaison.clone().zip(Some(self.crew.events.clone())) else {
            return;
        };
        let _ = std::thread::Builder::new()
            .spawn(move || liaison.keep(line, |directive| events.send(Event::Directed(directive))));
    }

    /// What the fleet's breakers go by. A gateway tells of its own calls.
    pub fn tell_the_fleet(&mut self, observation: &Observation) {
        let Some(liaison) = &self.run.links.liaison else { return };
        let is_relayed = self.gateway.is_some();
        match observation {
            Observation::TokensUsed { call, .. } if !call.is_relayed => liaison.say(Word::ProviderSaid(None)),
            Observation::ApiFailed { error, trouble: Some(trouble), .. }
                if !is_relayed || !trouble.kind.is_passing() =>
            {
                liaison.say(Word::ProviderSaid(Some((*trouble, error.clone()))));
            }
            Observation::QuotaRead(quota) => liaison.say(Word::QuotaRead(quota.clone())),
            _ => {}
        }
        if matches!(observation, Observation::StepTaken { .. } | Observation::TokensUsed { .. })
            && !std::mem::replace(&mut self.has_progressed, true)
        {
            liaison.say(Word::Progressed);
        }
    }

    pub fn verify(&mut self) {
        let (checks, errand) = (self.run.policy.verify.clone(), self.new_errand());
        let scope = self.crew.scope.clone();
        self.crew.spawn(Task::Errand, move |events| {
            let results = super::scope::excusing(scope.as_ref(), || errand.verify(&checks));
            errand.is_wanted().then(|| events.send(Event::Observed(Observation::Verified { results })));
        });
    }

    pub fn ask_mediator(&mut self, incident: &str) {
        let (settings, errand, report) =
            (self.run.policy.mediator.clone(), self.new_errand(), self.run.recorder.report.clone());
        let Some(incident) = report.incidents.iter().find(|own| own.id == incident).cloned() else { return };
        self.crew.spawn(Task::Errand, move |events| {
            let mediation = super::mediator::ask(&errand, &settings, &report, &incident);
            errand.is_wanted().then(|| events.send(Event::Observed(Observation::MediatorAnswered(mediation))));
        });
    }
}
