//! Finds where each branch was before the run moved it, and whether it may go back there.

use super::git::{Files, Git};
use super::ownership::Ownership;
use anyhow::Result;
use jiff::SignedDuration;
use loopwarden_model::{HeadMove, MoveKind};
use loopwarden_probes::commits::{self, ReflogEntry};
use std::collections::HashSet;
use std::path::PathBuf;

/// The name that stands for a detached HEAD.
pub const DETACHED: &str = "HEAD";

/// The newest unbroken series of moves that the run made on one branch.
pub struct MovedBranch {
    /// A full ref name, or `DETACHED`.
    pub name: String,
    /// `None` if the branch had no commit.
    pub before: Option<String>,
    pub after: String,
    /// Why the branch must stay where it is.
    pub obstacle: Option<String>,
}

pub struct Branches {
    pub moved: Vec<MovedBranch>,
    /// The commits made while the agent could run that stay, whether or not they are the run's.
    pub remaining_commits: Vec<String>,
}

pub fn find(git: &Git<'_>, ownership: &Ownership) -> Result<Branches> {
    let repository = git.repository;
    let head_log = commits::reflog(&repository.git_dir.join("logs/HEAD"));
    let own = own_moves(ownership, &head_log);
    let current = git.lines(&["symbolic-ref", "-q", "HEAD"]).ok().and_then(|mut lines| lines.pop());
    let mut names = git.lines(&["for-each-ref", "--format=%(refname)", "refs/heads"])?;
    let mut moved = Vec::new();
    if git.has_worktree() && current.is_none() {
        names.push(DETACHED.to_owned());
    }
    for name in names {
        let folder = if name == DETACHED { &repository.git_dir } else { &repository.common_dir };
        let log = commits::reflog(&folder.join("logs").join(&name));
        moved.extend(trace_back(name, &log, &own, ownership));
    }
    let names: Vec<_> = moved.iter().map(|branch| branch.name.clone()).collect();
    let made = |head_move: &&HeadMove| head_move.kind == MoveKind::Commit;
    let own_commits: HashSet<_> = own.iter().filter(made).map(|head_move| head_move.to.as_str()).collect();
    let mut handled = HashSet::new();
    for branch in &mut moved {
        let is_current = git.has_worktree() && branch.name == current.as_deref().unwrap_or(DETACHED);
        branch.obstacle = obstacle(git, ownership, branch, is_current, &own_commits, &names)?;
        handled.extend(git.lines(&["rev-list", &branch.range(), "--"])?);
    }
    let seen = ownership.timeline.moves.iter().filter(made).map(|head_move| &head_move.to);
    let mut remaining_commits: Vec<_> = seen.chain(&ownership.timeline.older_commits).cloned().collect();
    remaining_commits.retain(|commit| {
        let is_on_a_branch =
            || git.lines(&["for-each-ref", "--contains", commit, "refs/heads"]).is_ok_and(|refs| !refs.is_empty());
        handled.insert(commit.clone()) && is_on_a_branch()
    });
    Ok(Branches { moved, remaining_commits })
}

impl MovedBranch {
    fn range(&self) -> String {
        self.before.as_ref().map_or_else(|| self.after.clone(), |before| format!("{before}..{}", self.after))
    }
}

fn own_moves(ownership: &Ownership, head_log: &[ReflogEntry]) -> Vec<HeadMove> {
    let timeline = &ownership.timeline;
    let commits = || head_log.iter().filter(|entry| entry.head_move.kind == MoveKind::Commit);
    let is_active =
        |head_move: &HeadMove| timeline.was_active(&(head_move.at..=head_move.at + SignedDuration::from_secs(1)));
    let older = commits()
        .map(|entry| &entry.head_move)
        .filter(|head_move| timeline.older_commits.contains(&head_move.to) && is_active(head_move));
    let mut own: Vec<_> = timeline.moves.iter().chain(older).cloned().collect();
    own.retain(|head_move| ownership.is_own_move(head_move));
    // Two committers are an agent and a person, and nothing tells which is which.
    let committers: HashSet<_> =
        commits().filter(|entry| own.contains(&entry.head_move)).map(|entry| &entry.committer).collect();
    if committers.len() > 1 { Vec::new() } else { own }
}

/// Walks a branch's reflog backwards, over the moves that the run also made to HEAD.
fn trace_back(name: String, log: &[ReflogEntry], own: &[HeadMove], ownership: &Ownership) -> Option<MovedBranch> {
    let mut unused = own.to_vec();
    let mut take = |entry: &HeadMove| {
        let is_same = |own: &HeadMove| {
            // A rebase moves HEAD step by step, and the branch once at its end.
            let has_same_origin = own.from == entry.from || entry.kind == MoveKind::RebaseEnd;
            // Git writes the two reflogs one after the other, so a second may end in between.
            let is_simultaneous = own.at.duration_since(entry.at).abs() <= SignedDuration::from_secs(1);
            own.kind == entry.kind && own.to == entry.to && has_same_origin && is_simultaneous
        };
        unused.iter().rposition(is_same).map(|place| unused.remove(place))
    };
    let timeline = &ownership.timeline;
    let was_checked_out = name.strip_prefix("refs/heads/").is_some_and(|short| timeline.branches.contains(short));
    let mut span: Option<(Option<String>, String)> = None;
    let mut is_new = false;
    for entry in log.iter().rev().map(|entry| &entry.head_move) {
        if entry.kind == MoveKind::Checkout || entry.from.is_none() && entry.kind != MoveKind::Commit {
            // Here the branch was created, or HEAD was detached. If that was at one of the run's commits, go on below.
            let is_checkout = |own: &HeadMove| own.kind == MoveKind::Checkout && own.to == entry.to;
            is_new =
                if name == DETACHED { take(entry).is_some() } else { was_checked_out && own.iter().any(is_checkout) };
            if is_new {
                span.get_or_insert_with(|| (Some(entry.to.clone()), entry.to.clone()));
            }
            break;
        } else if entry.from.as_ref() == Some(&entry.to) {
            // A stash or a plain reset logs a move that goes nowhere.
        } else if take(entry).is_some() {
            span.get_or_insert_with(|| (None, entry.to.clone())).0.clone_from(&entry.from);
        } else if span.is_some() {
            break;
        }
    }
    let (mut before, after) = span?;
    for earlier in unused.iter().rev().filter(|earlier| is_new && earlier.kind == MoveKind::Commit) {
        if before.as_ref() == Some(&earlier.to) {
            before.clone_from(&earlier.from);
        }
    }
    (before.as_ref() != Some(&after)).then_some(MovedBranch { name, before, after, obstacle: None })
}

/// `moving` are all the branches that the revert may move.
fn obstacle(
    git: &Git<'_>,
    ownership: &Ownership,
    branch: &MovedBranch,
    is_current: bool,
    own_commits: &HashSet<&str>,
    moving: &[String],
) -> Result<Option<String>> {
    let tip = git.resolve(&branch.name);
    if tip != Some(branch.after.clone()) {
        return Ok(Some(if tip == branch.before { "it is there already" } else { "it has moved on since" }.to_owned()));
    }
    if branch.name == DETACHED && branch.before.is_none() {
        return Ok(Some("a detached HEAD needs a commit".to_owned()));
    }
    if !is_current
        && git.lines(&["worktree", "list", "--porcelain"])?.contains(&format!("branch {}", branch.name))
        && git.has_worktree()
    {
        return Ok(Some("it is checked out in another worktree".to_owned()));
    }
    let range = branch.range();
    let unreachable_from = |refs: &[&str]| git.lines(&[&["rev-list", &range, "--not"], refs, &["--"]].concat());
    let unpushed = unreachable_from(&["--remotes"])?;
    if unreachable_from(&[])?.iter().any(|commit| own_commits.contains(commit.as_str()) && !unpushed.contains(commit)) {
        return Ok(Some("its commits were pushed".to_owned()));
    }
    let excluded: Vec<_> =
        moving.iter().filter_map(|name| Some(format!("--exclude={}", name.strip_prefix("refs/heads/")?))).collect();
    let staying: Vec<_> = excluded.iter().map(String::as_str).chain(["--branches", "--tags", "--remotes"]).collect();
    if let Some(commit) = unreachable_from(&staying)?.iter().find(|commit| !own_commits.contains(commit.as_str())) {
        return Ok(Some(format!("no other branch has commit {commit:.7}, which the run did not make")));
    }
    let at_risk = only_copy(git, ownership, branch, is_current, &staying)?;
    Ok(at_risk.map(|path| format!("its commits may hold the only copy of someone else's {}", path.display())))
}

/// An agent's `git add -A` commits other people's files too. If it then overwrites or removes such a file, or checks out
/// another branch, only that commit has it. `staying` selects the refs that the revert does not move.
fn only_copy(
    git: &Git<'_>,
    ownership: &Ownership,
    branch: &MovedBranch,
    is_current: bool,
    staying: &[&str],
) -> Result<Option<PathBuf>> {
    let log = ["log", "--format=", "--no-show-signature", "--name-only", "--no-renames", "--diff-filter=AM", "-z"];
    let committed = git.paths(&[&log[..], &[&branch.range(), "--not"], staying, &["--"]].concat())?;
    let original = git.tree(branch.before.as_deref())?;
    let tip = git.tree(Some(&branch.after))?;
    // A checkpoint would not show the overwriting of a file that it leaves out.
    let listed = committed.iter().filter(|path| ownership.listed_reason(path).is_some());
    let on_disk = if is_current { git.on_disk(listed)? } else { Files::new() };
    let mut seen = HashSet::new();
    let is_at_risk = |path: &&PathBuf| {
        let is_replaced = !seen.insert((*path).clone()) || on_disk.get(*path) != tip.get(*path);
        if is_current && ownership.worktree.join(path).symlink_metadata().is_ok() {
            is_replaced && ownership.listed_reason(path).is_some()
        } else {
            ownership.reason_to_keep(path, &original).is_some()
        }
    };
    Ok(committed.iter().find(is_at_risk).cloned())
}
