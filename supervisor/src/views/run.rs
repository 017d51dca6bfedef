//! What happened in one run, the verdict first.

use super::plain;
use anyhow::Result;
use loopwarden_model::text::{bytes, counted, excerpt};
use loopwarden_model::{
    AgentReport, BranchRole, Cause, CauseKind, Confidence, Finding, FindingKind, HookReport, IncidentKind, Mode,
    Outcome, Pane, Process, RoundSource, RunReport, State, Tokens,
};

/// Longer lists are cut, and `--json` has the rest.
const MAX_LISTED: usize = 20;
const FINDINGS_SHOWN: usize = 5;
const ROUNDS_SHOWN: usize = 5;
const OUTPUT_SHOWN: usize = 10;

#[derive(Default)]
struct Page(Vec<[String; 2]>);

impl Page {
    fn add(&mut self, label: &str, lines: impl IntoIterator<Item = String>) {
        let mut lines: Vec<_> = lines.into_iter().collect();
        if lines.len() > MAX_LISTED {
            let more = format!("and {} more, which --json lists", lines.len() - MAX_LISTED);
            lines.splice(MAX_LISTED.., [more]);
        }
        self.add_all(label, lines);
    }

    fn add_all(&mut self, label: &str, lines: impl IntoIterator<Item = String>) {
        let labels = [label].into_iter().chain(std::iter::repeat(""));
        self.0.extend(labels.zip(lines).map(|(label, line)| [label.to_owned(), line]));
    }
}

/// Whether the finding is worth its fix. With no explanation of a failure at all, even an unlikely one is.
fn may_matter(finding: &Finding, run: &RunReport) -> bool {
    let is_explained_by_finding = run.finding_behind_end().is_some();
    match finding.confidence {
        Confidence::High => true,
        Confidence::Medium => run.is_live() || is_explained_by_finding,
        Confidence::Low => {
            let is_exit = |cause: &Cause| matches!(cause.kind, CauseKind::Exited | CauseKind::Crashed);
            let has_failed = run.cause.as_ref().is_some_and(is_exit) && !run.outcome.is_some_and(Outcome::is_success);
            has_failed && run.stated_reason.is_none() && !is_explained_by_finding
        }
    }
}

pub fn text(run: &RunReport) -> Result<String> {
    let mut page = Page::default();
    page.add("run", [format!("{} of task {}", run.id, run.task)]);
    if let Some((outcome, cause)) = run.outcome.zip(run.cause.as_ref()) {
        page.add("outcome", [format!("{outcome} after {}", plain::span(run.started_at, run.ended_at))]);
        page.add("cause", [cause.summary.clone()]);
    } else {
        let since = plain::span(run.status.state_since, None);
        page.add("state", [format!("{} for {since}: {}", run.status.state, run.status.state_reason)]);
    }
    for (request, incident) in run.open_requests() {
        let name = incident.map_or(run.id.as_str(), |incident| &incident.id);
        let verbs = if request.is_question { ["reply", "reject"] } else { ["approve", "reject"] };
        let [yes, no] =
            verbs.map(|verb| format!("`loopwarden {verb} {name}{}`", if verb == "reply" { " TEXT" } else { "" }));
        page.add_all("request", request.lines().into_iter().chain([format!("answer with {yes} or {no}")]));
    }
    page.add("doubts", run.doubts.iter().map(|doubt| format!("{}: {}", doubt.kind, doubt.summary)));
    for (rank, finding) in (1..).zip(&run.findings).take(FINDINGS_SHOWN) {
        let may_matter = may_matter(finding, run);
        let fix = finding.fix.as_ref().filter(|_| may_matter).map(|fix| format!("fix: {fix}"));
        let remark = if may_matter || finding.kind == FindingKind::Changed { "" } else { ", and probably harmless" };
        let summary = format!("{} ({}{remark})", finding.summary, finding.basis);
        page.add(&format!("finding {rank}"), [summary].into_iter().chain(fix));
    }
    let is_the_cause = |summary: &String| run.cause.iter().chain(&run.stopped).any(|cause| cause.summary == *summary);
    let incidents = run.incidents.iter().filter(|incident| incident.kind != IncidentKind::Finding);
    page.add("incidents", incidents.map(|incident| incident.summary.clone()).filter(|summary| !is_the_cause(summary)));
    let at_start = run.verifications_at_start.iter();
    page.add("at the start", at_start.map(|check| format!("`{}` {}", excerpt(&check.command, 100), check.ending)));
    for check in &run.verifications {
        let lines: Vec<_> =
            check.output.redacted().lines().filter(|_| !check.passed).map(|line| excerpt(line, 200)).collect();
        let end = lines[lines.len().saturating_sub(OUTPUT_SHOWN)..].iter().map(|line| format!("| {line}"));
        let verdict = format!("`{}` {}", excerpt(&check.command, 100), check.ending);
        page.add("verification", [verdict].into_iter().chain(end));
    }
    page.add("last message", run.last_message.as_deref().map(message_lines).unwrap_or_default());
    page.add("branch", run.branch.clone());
    let how_to_see =
        |files| if files > 0 { format!("; `loopwarden diff {}` shows them", run.id) } else { String::new() };
    page.add("changes", run.changes.map(|changes| format!("{changes}{}", how_to_see(changes.files))));
    page.add("commits", run.committed.iter().map(|commit| format!("{:.7} {}", commit.id, commit.subject)));
    page.add("tried", run.tried.iter().cloned());
    page.add("refused", run.hooks.iter().flat_map(|hooks| hooks.refused.iter().cloned()));
    page.add("hints", (run.hints.given > 0).then(|| run.hints.to_string()));
    page.add("review", run.review.map(|review| review.to_string()));
    page.add("withheld", run.withheld.iter().map(|cause| format!("policy would have stopped it: {}", cause.summary)));
    page.add("stopped alone", run.stopped.iter().map(|cause| cause.summary.clone()));
    page.add("command", [excerpt(&run.command.join(" "), 400)]);
    page.add("directory", [run.directory.display().to_string()]);
    let how_to_attach = |pane: &Pane| if run.is_live() { format!(": `{}`", pane.attach) } else { String::new() };
    page.add("terminal", run.pane.iter().map(|pane| format!("{pane}{}", how_to_attach(pane))));
    let launcher = run.launcher.as_ref().map(|launcher| format!(" by {launcher}")).unwrap_or_default();
    page.add("started", [format!("{}{launcher}", plain::local_time(run.started_at))]);
    page.add("parent", run.parent.as_ref().map(|parent| format!("run {parent}")));
    let mode = match run.mode {
        Mode::Enforce => "",
        Mode::Child => ", left to the parent run to enforce",
        Mode::WatchOnly => ", watch-only",
    };
    page.add("policy", [format!("{}{mode}", run.policy)]);
    page.add("hooks", run.hooks.as_ref().map(|hooks| describe_hooks(hooks, run)));
    page.add("trace", run.trace_id.clone());
    page.add("agents", run.agents.iter().map(agent));
    page.add("usage", usage(run));
    let checks = run
        .checks
        .iter()
        .map(|check| format!("{} check `{}` is {}: {}", check.kind, check.name, check.health, check.reason));
    page.add("health", checks);
    if let Some((now, peak)) = run.resources.as_ref().zip(run.peak_memory) {
        let now_used = format!("{} in {}, ", bytes(now.memory), counted(now.processes, "process"));
        page.add("memory", [format!("{}at most {}", if run.is_live() { &now_used } else { "" }, bytes(peak))]);
        let leftovers = now.branches.iter().filter(|branch| branch.role == BranchRole::Leftover && run.is_live());
        let leftovers = leftovers.map(|left| {
            let terminal = left.terminal.as_ref().map(|terminal| format!(" on {terminal}")).unwrap_or_default();
            format!("pid {}{terminal}: {}", left.process.pid, left.command)
        });
        page.add("leftovers", leftovers);
    }
    let no_steps = (run.shows_no_steps() && run.model_calls == 0).then(|| super::NO_STEPS.to_owned());
    page.add("not seen", run.blind_spots.iter().cloned().chain(no_steps));
    let signals = run.signals.iter().map(|received| {
        let sender = received.sender.as_ref().map_or("the terminal or the kernel".to_owned(), Process::to_string);
        format!("{} from {sender} at {}", received.signal, plain::local_time(received.at))
    });
    page.add("signals", signals);
    let swept =
        run.swept.iter().map(|receipt| format!("pid {} by {}: {}", receipt.pid, receipt.signal, receipt.command));
    let is_clean = !run.is_live() && run.swept.is_empty() && run.spared.is_empty();
    page.add("swept", swept.chain(is_clean.then(|| "nothing was left running".to_owned())));
    let spared = run.spared.iter().map(|spared| format!("pid {} ({}): {}", spared.pid, spared.reason, spared.command));
    page.add("spared", spared);
    page.add("checkpoint", checkpoint(run));
    page.add("left out", run.left_out.iter().map(|file| format!("{} ({})", file.path, file.reason)));
    add_rounds(&mut page, run);
    plain::aligned(page.0)
}

fn describe_hooks(hooks: &HookReport, run: &RunReport) -> String {
    let has_steps = run.agents.iter().any(|agent| agent.steps > 0);
    let why = match &hooks.problem {
        _ if hooks.is_attached => return "attached, so calls are checked before they run".to_owned(),
        Some(problem) => problem,
        None if has_steps => "no hook has called, and the agent's settings may turn hooks off",
        None => "no hook has called yet",
    };
    format!("not attached, so rules are checked only afterwards and no hint is given: {why}")
}

/// Leaves out the middle of a long message, since its question or conclusion comes last.
fn message_lines(message: &str) -> Vec<String> {
    let lines = message.lines().filter(|line| !line.trim().is_empty());
    let mut lines: Vec<_> = lines.map(|line| line.trim_end().replace('\t', "  ")).collect();
    if lines.len() > MAX_LISTED {
        lines.splice(MAX_LISTED / 2 - 1..lines.len() - MAX_LISTED / 2, ["…".to_owned()]);
    }
    lines
}

fn add_rounds(page: &mut Page, run: &RunReport) {
    for round in &run.rounds[run.rounds.len().saturating_sub(ROUNDS_SHOWN)..] {
        let source = if round.source == RoundSource::Note { "as noted" } else { "as observed" };
        page.add(&format!("attempt {}", round.attempt), [format!("{source} at {}", plain::local_time(round.at))]);
        let note = &round.note;
        let or_none = |items: &[String]| if items.is_empty() { vec!["none".to_owned()] } else { items.to_vec() };
        page.add("  input", or_none(note.input.as_slice()));
        page.add("  action", or_none(note.action.as_slice()));
        page.add("  evidence", or_none(&note.evidence));
        page.add("  unconfirmed", or_none(&note.unconfirmed));
        let next = |continues| if continues { "the work should continue" } else { "nothing; the work ends here" };
        page.add("  next", note.should_continue.map(next).map(str::to_owned));
    }
}

fn usage(run: &RunReport) -> Vec<String> {
    let Some(usage) = &run.usage else { return vec!["unmetered".to_owned()] };
    let hits = run.cache_hit_rate.map(|rate| format!("; {:.0}% cache hits", rate * 100.0)).unwrap_or_default();
    let unpriced = (!run.unpriced_models.is_empty()).then(|| format!("unpriced: {}", run.unpriced_models.join(", ")));
    let unmetered =
        (run.unmetered_calls > 0).then(|| format!("not counted: {}", counted(run.unmetered_calls, "model call")));
    let since_evidence = run.usage_since_evidence.as_ref().filter(|used| used.tokens.spent() > 0).map(|used| {
        let cost = used.cost.as_ref().map(|cost| format!(" and {cost}")).unwrap_or_default();
        format!("{}{cost} since the last evidence", counted(used.tokens.spent(), "token"))
    });
    let quotas =
        run.quotas.iter().map(|quota| format!("{:.0}% of the plan's {} is used", quota.used * 100.0, quota.window));
    let cost = usage.cost.as_ref().map(ToString::to_string);
    let Tokens { input_tokens, cached_tokens, output_tokens } = usage.tokens;
    let tokens = format!("{} in ({cached_tokens} cached), {output_tokens} out{hits}", counted(input_tokens, "token"));
    [Some(tokens), cost, unpriced, unmetered, since_evidence].into_iter().flatten().chain(quotas).collect()
}

fn agent(agent: &AgentReport) -> String {
    let version = agent.version.as_ref().map(|version| format!(" {version}")).unwrap_or_default();
    let conversation = agent.conversation.as_ref().map(|id| format!(", conversation {id}")).unwrap_or_default();
    let status = &agent.status;
    let state = if status.state == State::Ended {
        String::new()
    } else {
        format!("{} for {} ({}), ", status.state, plain::span(status.state_since, None), status.state_reason)
    };
    let last_error = agent.last_api_error.as_ref().map(|last| excerpt(last, 80));
    let errors = last_error.map(|last| format!(", {} (the last: {last})", counted(agent.api_errors, "API error")));
    let steps = counted(agent.steps, "step");
    format!(
        "{}{version}: {state}{steps}{}{}{conversation}",
        agent.name,
        errors.unwrap_or_default(),
        context(agent.context)
    )
}

fn context(context: loopwarden_model::Context) -> String {
    let limit = context.limit.map(|limit| format!(" of {limit}")).unwrap_or_default();
    let used = context.used.map(|used| format!(", {used}{limit} tokens of context"));
    let compactions =
        context.compactions.filter(|count| *count > 0).map(|count| format!(", {}", counted(count, "compaction")));
    used.into_iter().chain(compactions).collect()
}

fn checkpoint(run: &RunReport) -> Vec<String> {
    let Some((reference, newest)) = run.checkpoint.as_ref().zip(run.checkpoints.last()) else {
        let otherwise = if run.is_live() {
            "nothing has been saved yet"
        } else if run.left_out_total > 0 {
            "all its uncommitted work was left out"
        } else {
            "no uncommitted work was found in its worktree"
        };
        return vec![format!("none: {}", run.checkpoint_problem.as_deref().unwrap_or(otherwise))];
    };
    let mut lines =
        vec![format!("{reference}, {} at {}", counted(newest.files, "changed file"), plain::local_time(newest.at))];
    lines.extend(run.checkpoint_problem.as_ref().map(|problem| format!("a later one failed: {problem}")));
    lines.extend((newest.files > 0).then(|| format!("`loopwarden restore {}` brings it back", run.id)));
    if run.checkpoints.len() > 1 {
        lines.push(format!("`loopwarden show {} --json` lists the earlier ones, for `restore --from`", run.id));
    }
    lines
}
