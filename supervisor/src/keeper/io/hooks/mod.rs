//! Serves the agent's hooks: tells the engine and the probes of each event, and gives the hook the engine's decision.

mod attach;
mod call_reader;
mod connection;

pub use call_reader::CallReader;
pub use connection::{Hook, serve};

use crate::checkpoint::SaveTrigger;
use crate::keeper::event_loop::EventLoop;
use crate::keeper::events::Work;
use crate::keeper::workers::probes::Request;
use loopwarden_model::{Answer, Observation, RequestId};
use loopwarden_probes::agents::HookNews;
use loopwarden_probes::agents::hooks::{self, EventKind, HookOutput, LONGEST_TIMEOUT};
use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

/// A held hook refuses its call by itself this long after the engine should have.
const DECISION_MARGIN: Duration = Duration::from_secs(5);

#[derive(Default)]
pub struct Hooks {
    /// The hooks that wait for the engine.
    waiting: BTreeMap<RequestId, Hook>,
    /// The hooks whose calls may run once the work is saved.
    awaiting_checkpoint: Vec<Hook>,
    /// The commands in `risk.ask` whose last hook got a decision. Any other that runs has got past a dead hook.
    decided: BTreeSet<String>,
}

impl EventLoop {
    pub(in crate::keeper) fn take_hook(&mut self, hook: Hook) {
        if !self.run.recorder.report.hooks.as_ref().is_some_and(|hooks| hooks.is_attached) {
            self.observe(Observation::HooksAttached);
            self.tell_probes(HookNews::Attached, Vec::new());
        }
        match hook.event.kind {
            EventKind::SessionStarted => {
                if let Some((id, transcript)) = hook.event.conversation() {
                    self.tell_probes(HookNews::Conversation { id, transcript }, hook.callers.clone());
                }
            }
            EventKind::BeforeCall => self.take_proposed_call(hook),
            EventKind::AfterCall => self.take_ended_call(hook),
            EventKind::DialogOpened => self.take_dialog(hook),
            EventKind::DialogClosed => {
                self.tell_probes(HookNews::DialogClosed { key: hook.event.dialog_key() }, Vec::new());
            }
        }
    }

    fn tell_probes(&self, news: HookNews, callers: Vec<i32>) {
        self.workers.ask_probes(Request::Hook(Box::new(news), callers));
    }

    fn take_proposed_call(&mut self, hook: Hook) {
        self.hooks.decided.retain(|command| !hook.asked.contains(command) || !hook.is_gone());
        // A hook that has given up on us has let its call through.
        if self.run.recorder.engine.is_concerned_by(&hook.call) && !hook.is_gone() {
            let call = hook.call.clone();
            self.hooks.waiting.insert(call.id, hook);
            self.observe(Observation::CallProposed(call));
        }
    }

    fn take_ended_call(&mut self, hook: Hook) {
        if self.run.recorder.engine.has_interface() {
            self.tell_probes(HookNews::DialogClosed { key: hook.event.dialog_key() }, Vec::new());
        }
        if let Some(command) = hook.asked.iter().find(|command| !self.hooks.decided.contains(*command)) {
            self.observe(Observation::UnapprovedCommandSeen { command: command.clone() });
        } else if self.run.recorder.engine.is_hint_due() && !hook.is_gone() {
            let call = hook.call.id;
            self.hooks.waiting.insert(call, hook);
            self.observe(Observation::CallEnded { call });
        }
    }

    /// Without an interface the CLI settles a request by itself, and must not be kept waiting.
    fn take_dialog(&mut self, hook: Hook) {
        let announcement = hook.event.announcement().filter(|_| self.run.recorder.engine.has_interface());
        let Some(mut announcement) = announcement else { return };
        let callers = hook.callers.clone();
        if hooks::support_of(self.run.arguments[0].as_ref()).is_some_and(|support| support.answers_dialogs) {
            hook.keep_waiting(LONGEST_TIMEOUT, None);
            let mut waiting = Some(hook);
            let answer = move |answer: &Answer| {
                waiting.take().is_some_and(|hook| hook.finish(Some(&HookOutput::Answer(answer))))
            };
            announcement.answer = Some(Box::new(answer));
        }
        self.tell_probes(HookNews::DialogOpened(announcement), callers);
    }

    /// Tells the engine if the hook of this held call has gone.
    pub(in crate::keeper) fn check_held_call(&mut self, call: RequestId) {
        if let Some((_, hook)) = self.hooks.waiting.extract_if(call..=call, |_, hook| hook.is_gone()).next() {
            self.hooks.decided.retain(|command| !hook.asked.contains(command));
            self.observe(Observation::CallWithdrawn { call });
        }
    }

    fn take_decided(&mut self, call: RequestId) -> Option<Hook> {
        let hook = self.hooks.waiting.remove(&call)?;
        self.hooks.decided.extend(hook.asked.iter().cloned());
        Some(hook)
    }

    pub(in crate::keeper) fn finish_hook(&mut self, call: RequestId, output: &HookOutput<'_>) {
        if let Some(hook) = self.take_decided(call) {
            hook.finish(Some(output));
        }
    }

    pub(in crate::keeper) fn hold_call(&self, call: RequestId, otherwise: &str) {
        if let Some(hook) = self.hooks.waiting.get(&call) {
            let at_most = self.run.policy.risk.ask_timeout.0 + DECISION_MARGIN;
            hook.keep_waiting(at_most, Some(&HookOutput::Refusal(otherwise)));
        }
    }

    pub(in crate::keeper) fn allow_call(&mut self, call: RequestId, needs_checkpoint: bool) {
        let Some(hook) = self.take_decided(call) else { return };
        if needs_checkpoint && self.workers.checkpoint(SaveTrigger::Routine) {
            hook.keep_waiting(self.run.checkpoint_wait(), None);
            self.hooks.awaiting_checkpoint.push(hook);
        } else {
            hook.finish(None);
        }
    }

    pub(in crate::keeper) fn release_calls_if_saved(&mut self) {
        if !self.workers.is_busy_with(Work::Checkpoint) {
            self.hooks.awaiting_checkpoint.clear();
        }
    }
}
