//! Adds our hook to the agent's launch, if policy has a use for it.

use crate::gateway;
use crate::keeper::Run;
use crate::store::home::{HOOKS, create_private_folder};
use anyhow::{Context, Result};
use loopwarden_model::{Mode, Observation};
use loopwarden_probes::agents::hooks::{self, Attachment, HookSupport};
use std::time::Duration;

impl Run {
    /// Without hooks the run goes on, and its rules are checked afterwards.
    pub(in crate::keeper) fn attach_hooks(&mut self) {
        let (policy, support) = (&self.policy, hooks::support_of(self.arguments[0].as_ref()));
        let can_hint = policy.stall.hint.0.is_some() && support.is_some_and(|support| !support.is_only_for_rules);
        if self.opening.mode != Mode::Enforce || self.opening.is_job || !policy.has_call_rules() && !can_hint {
            return;
        }
        let problem = match support {
            _ if !policy.hooks.enabled => Some("hooks.enabled is false".to_owned()),
            None => Some("the command is not one of the agent CLIs that can be hooked".to_owned()),
            Some(support) => self.attach(support).err().map(|error| format!("{error:#}")),
        };
        let problem = problem.map(|problem| loopwarden_probes::redact::quote(&problem, 300));
        // A person who counts on being asked must hear at once that nobody will ask.
        if let Some(problem) = problem.as_ref().filter(|_| !self.policy.risk.ask.is_empty()) {
            self.recorder.stderr.print(format!("no command in risk.ask can be held for approval: {problem}"));
        }
        self.recorder.observe(Observation::HooksWanted { problem });
    }

    fn attach(&mut self, support: &HookSupport) -> Result<()> {
        let folder = self.folder().filter(|_| self.connections.listener.is_some()).context("the run has no socket")?;
        let (program, folder) = (std::env::current_exe()?, std::path::absolute(folder)?);
        let hook = [program.to_str(), Some("hook"), folder.to_str()].map(|word| word.map(str::to_owned));
        create_private_folder(&folder.join(HOOKS))?;
        let (routing, is_detached) = (&self.connections.routing, self.opening.detached);
        let variables = |name: &str| {
            let routed = routing.iter().rfind(|(routed, _)| routed == name).map(|(_, value)| value.into());
            routed.or_else(|| gateway::own_variable(name, is_detached))
        };
        let policy = &self.policy;
        let mut attachment = Attachment {
            variables: &variables,
            folder: &folder.join(HOOKS),
            hook: hook
                .into_iter()
                .collect::<Option<_>>()
                .context("the path of loopwarden or its state is not UTF-8")?,
            // A pause stops the time for an answer, but not the CLI's timer, which would let the call through.
            longest_wait: if policy.risk.ask.is_empty() { self.checkpoint_wait() } else { hooks::LONGEST_TIMEOUT },
            arguments: self.arguments.clone(),
            settings: routing.clone(),
        };
        (support.attach)(&mut attachment)?;
        let Attachment { arguments, mut settings, .. } = attachment;
        gateway::note_replaced(&mut settings, is_detached)?;
        (self.arguments, self.connections.routing) = (arguments, settings);
        Ok(())
    }

    /// How long a call waits for the checkpoint before it.
    pub(super) fn checkpoint_wait(&self) -> Duration {
        self.policy.checkpoint.timeout.0
    }

    pub(in crate::keeper) fn remove_hook_folder(&mut self) {
        if let Some(Err(error)) = self.folder().map(|folder| hooks::remove_folder(&folder.join(HOOKS))) {
            self.recorder.stderr.print(format!("{error:#}"));
        }
    }
}
