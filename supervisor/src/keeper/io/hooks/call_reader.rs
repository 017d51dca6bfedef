//! Finds what policy has rules for in the call that a hook announces. The engine decides what follows.

use crate::keeper::Run;
use crate::keeper::workers::probe_setup::command_matcher;
use loopwarden_model::{AgentRequest, ChangedFile, ForbiddenCommand, ProposedCall, Repository, StoredPath};
use loopwarden_policies::{Autonomy, Policy};
use loopwarden_probes::agents::dialogs::{self, RequestIds};
use loopwarden_probes::agents::hooks::{EventKind, HookEvent, ToolCall};
use loopwarden_probes::shell::{Hit, Places, real_path};
use loopwarden_probes::worktree;
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

const GIT_WITHIN: Duration = Duration::from_secs(2);

pub struct CallReader {
    policy: Policy,
    places: Places,
    repository: Option<Repository>,
    ids: RequestIds,
}

impl CallReader {
    pub fn new(run: &Run) -> Self {
        Self {
            policy: run.policy.clone(),
            places: Places::around(&run.opening.directory),
            repository: run.opening.repository.clone(),
            ids: run.connections.request_ids.clone(),
        }
    }

    /// The worktree that `path` is judged in, since an agent may move to another worktree of its repository.
    fn worktree_of(&self, path: &Path) -> PathBuf {
        let is_ours =
            |found: &Repository| self.repository.as_ref().is_some_and(|own| own.common_dir == found.common_dir);
        worktree::discover(path).filter(is_ours).map_or_else(|| self.places.worktree.clone(), |found| found.worktree.0)
    }

    /// Returns the call, and its commands that are in `risk.ask`.
    pub fn read(&self, event: &HookEvent) -> (ProposedCall, Vec<String>) {
        let ToolCall { tool, directory, command, files } = event.call();
        let mut call = ProposedCall { id: self.ids.take(), ..ProposedCall::default() };
        let (risk, line) = (&self.policy.risk, command.unwrap_or_default());
        let check = |patterns, finds_destructive| {
            let places = Places { worktree: self.worktree_of(&directory), ..self.places.clone() };
            command_matcher(places, patterns, finds_destructive).check(&line, Some(&directory))
        };
        let may_ask = !line.is_empty() && !risk.ask.is_empty();
        let asked: Vec<_> =
            if may_ask { check(&risk.ask, false).hits.iter().map(Hit::quote).collect() } else { vec![] };
        if event.kind != EventKind::BeforeCall {
            return (call, asked);
        }
        if !line.is_empty() {
            let checked = check(&risk.commands, risk.destructive_commands);
            let forbidden = |hit: &Hit| ForbiddenCommand { command: hit.quote(), destruction: hit.destruction };
            call.forbidden = checked.hits.iter().map(forbidden).collect();
            call.discards_work = checked.discards_work;
        }
        if !asked.is_empty() {
            let request = AgentRequest { id: call.id, tool: Some(tool), detail: line, ..AgentRequest::default() };
            call.needs_approval = Some(dialogs::redacted(&request));
        }
        if self.policy.limits_paths() {
            call.files = files.iter().filter_map(|(file, is_deleted)| self.changed_file(file, *is_deleted)).collect();
        }
        (call, asked)
    }

    /// `None` for a file that the checks afterwards would not count either: one outside the worktree, or ignored.
    fn changed_file(&self, file: &Path, is_deleted: bool) -> Option<ChangedFile> {
        let file = real_path(file)?;
        let worktree = self.worktree_of(&file);
        let (path, scope) = (file.strip_prefix(&worktree).ok()?, &self.policy.scope);
        let is_out_of_scope = scope.autonomy == Autonomy::Advise || !scope.allow.allows(path);
        let is_ignored = || worktree::is_ignored(&worktree, path, Instant::now() + GIT_WITHIN);
        let counts = self.policy.risk.paths.matches(path) || !is_out_of_scope || !is_ignored();
        counts.then(|| ChangedFile { path: StoredPath(path.to_owned()), is_deleted })
    }
}
