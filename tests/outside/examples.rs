//! The files in `examples/`, with the real Claude Code. Agent Orchestrator's is in `orchestrator.rs`.

use crate::agents::{Cli, sandbox};
use crate::pane::Pane;
use crate::provider::{Provider, Turn, shell};
use crate::support::*;

fn scripted(script: impl IntoIterator<Item = Turn>) -> (Sandbox, Provider) {
    let (mut sandbox, provider) = (sandbox(), Provider::start(script));
    sandbox.set("ANTHROPIC_BASE_URL", &provider.url);
    sandbox.set("EXAMPLES", format!("{REPOSITORY}/examples"));
    sandbox.write("../state/policy.toml", "host.load = 'off'");
    (sandbox, provider)
}

#[test]
fn a_shell_loop() {
    let (sandbox, _provider) = scripted([shell("touch half"), Turn::Say("Later."), shell("touch DONE")]);
    sandbox.sh("echo Build it. >PROMPT.md; $EXAMPLES/shell-loop.sh");
    assert_eq!(column(&sandbox.json("ps --all"), "outcome"), ["done"; 2]);
}

#[test]
fn tmux_with_worktrees() {
    let (sandbox, _provider) = scripted([]);
    sandbox.sh("$EXAMPLES/tmux-worktrees.sh 12 15");
    for task in ["issue-12", "issue-15"] {
        assert_eq!(sandbox.run_when(task, "its first model call", |run| run["model_calls"] == 1)["branch"], task);
    }
}

#[test]
fn a_ci_job() {
    let (sandbox, _provider) = scripted([Turn::Say("Done."), shell("echo mended >\"it's\"")]);
    sandbox.sh("$EXAMPLES/ci-job.sh 'Mend it.' \"test -e \\\"it's\\\"\"");
    assert_eq!(sandbox.report()["outcome"], "verified");
    sandbox.sh("grep -q mended ../loopwarden-artifacts/*.patch");
}

#[test]
fn a_pull_requests_failed_checks_with_a_stand_in_for_gh() {
    let (sandbox, provider) = scripted([]);
    sandbox.install(
        "gh",
        "#!/bin/sh\ncase $2 in checks) exit 1;; list) echo 77;; view) echo \"run $3: clippy failed\";; esac",
    );
    sandbox.sh(
        "loopwarden run --task login -- claude -p first-prompt; $EXAMPLES/pr-checks.sh login; loopwarden wait login",
    );
    for part in ["first-prompt", "run 77: clippy failed"] {
        assert!(provider.conversation().contains(part), "the model was not shown {part}");
    }
}

#[test]
fn a_daily_triage_may_write_one_document() {
    let (sandbox, _provider) =
        scripted([shell("mkdir docs; echo flaky >docs/triage.md"), Turn::Say("Done."), shell("touch fix.rs")]);
    sandbox.sh("ln -s $PWD ~/project");
    for outcome in ["verified", "needs_human"] {
        sandbox.sh("loopwarden loop start triage --policy $EXAMPLES/daily-triage.toml");
        sandbox.report_when(outcome, |run| run["outcome"] == outcome || run["state"] == outcome);
    }
    assert_has(&sandbox.report()["state_reason"], "fix.rs is outside scope.allow");
}

#[test]
fn watching_a_pane_that_is_already_at_work() {
    let (sandbox, provider) = scripted([shell("echo one")]);
    let pane = Pane::open(&sandbox, "one", &Cli::Claude.interactive("", &provider));
    pane.submit(Cli::Claude);
    pane.expect("All finished.");
    let mut watch = sandbox.script("exec loopwarden watch one:").spawn().unwrap();
    sandbox.report_when("its history", |run| run["agents"][0]["steps"] == 1 && run["state"] == "idle");
    assert_has(text(&sandbox.loopwarden("watch nowhere:").stderr), "no tmux pane");
    sandbox.sh("tmux kill-server");
    assert!(finish(&mut watch).success());
}
